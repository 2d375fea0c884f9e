//! Learning what became of the messages that were published.

use super::Publisher;
use super::progress::{self, Progress};
use crate::client::message::Returned;
use crate::client::wait::Deadline;
use crate::error::Result;

#[cfg(doc)]
use crate::error::Error;

impl Publisher {
    /// How many messages have been published, which is also the last one's sequence number.
    pub fn published(&self) -> u64 {
        self.published
    }

    /// How many of them are confirmed: in every queue that they are routed to, unroutable, or sent back.
    pub fn confirmed(&self) -> u64 {
        progress::confirmed(&self.writer)
    }

    /// Waits until all that was published is confirmed. If the daemon could not accept a message,
    /// this fails with [`Error::Rejected`], once for each. Afterwards every mandatory message that
    /// reached no queue is ready for [`Publisher::take_returned`].
    pub fn wait_for_confirms(&mut self) -> Result<()> {
        self.wait_for_confirms_up_to(self.published)
    }

    /// Like [`Publisher::wait_for_confirms`], for the messages numbered up to `sequence`. Passing
    /// `published().saturating_sub(1000)` keeps a thousand in flight.
    pub fn wait_for_confirms_up_to(&mut self, sequence: u64) -> Result<()> {
        self.hand_over();
        let sequence = sequence.min(self.published);
        let mut deadline = Deadline::after(self.timeout);
        loop {
            let progress = Progress::of(self);
            let noticed = self.read_notices();
            if progress.confirmed >= sequence && self.returns.collected >= progress::returned(&self.writer) {
                return self.returns.check_rejected();
            }
            noticed?;
            self.wait_for(progress, &mut deadline)?;
        }
    }

    /// With `true`, a message that the daemon does not accept comes back through
    /// [`Publisher::take_returned`], and no call fails with [`Error::Rejected`]. That suits a queue
    /// whose overflow is `reject-publish`, where rejections are routine.
    pub fn set_collect_rejections(&mut self, collect: bool) {
        self.returns.set_collect_rejections(collect);
    }

    /// The next mandatory message that reached no queue, if one has come back. See also
    /// [`Publisher::set_collect_rejections`]. It is cheap enough to call after each publish.
    #[inline]
    pub fn take_returned(&mut self) -> Result<Option<Returned>> {
        self.collect_returns()?;
        Ok(self.returns.take())
    }

    #[inline]
    pub(super) fn collect_returns(&mut self) -> Result<()> {
        if self.returns.inbox.has_frame() { self.collect_waiting_returns() } else { Ok(()) }
    }

    #[cold]
    fn collect_waiting_returns(&mut self) -> Result<()> {
        // So that the next claim reports what is collected here.
        self.writer.restrict_room(0);
        self.returns.collect(|changed_exchange| {
            self.known_exchanges.remove(changed_exchange);
            self.last_exchange.clear();
        })
    }
}
