//! Going on with a new ring after the daemon has restarted.

use super::{Publisher, Rings};
use crate::client::wait::Deadline;
use crate::error::{Error, Result};
use std::time::Duration;

impl Publisher {
    /// Does `work`, and again on a new session for as long as it finds the daemon gone.
    pub(super) fn reconnecting<T>(
        &mut self,
        blocking: bool,
        mut work: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        loop {
            match work(self) {
                Err(Error::Disconnected) if self.dialer.reconnects() => self.reopen(blocking)?,
                outcome => return outcome,
            }
        }
    }

    /// Once the session is over: reports, once, the messages whose fate will never be known.
    pub(super) fn write_off(&mut self) -> Result<()> {
        self.session.watch.close();
        self.collect_returns()?;
        let sequences = self.unconfirmed();
        self.written_off = self.published;
        if sequences.is_empty() { Ok(()) } else { Err(Error::Unconfirmed { sequences }) }
    }

    #[cold]
    fn reopen(&mut self, blocking: bool) -> Result<()> {
        self.write_off()?;
        let mut deadline = Deadline::after(if blocking { Duration::MAX } else { Duration::ZERO });
        let (session, Rings { writer, returns, id, router, max_lap_bytes }) = loop {
            let session = self.dialer.successor(&self.session, &mut deadline)?.ok_or(Error::Full)?;
            match Rings::open(&session) {
                Err(Error::Disconnected) => {}
                rings => break (session, rings?),
            }
        };
        (self.writer, self.id, self.router, self.max_lap_bytes) = (writer, id, router, max_lap_bytes);
        (self.max_inline_bytes, self.fence, self.stamp) = (session.max_inline_bytes(), session.fence, session.stamp);
        self.session = session;
        self.lender = None;
        self.earlier = self.published;
        self.returns.move_to(returns, self.earlier);
        self.known_exchanges.clear();
        self.last_exchange.clear();
        self.batch_routes.clear();
        self.last_batch_route = 0;
        Ok(())
    }
}
