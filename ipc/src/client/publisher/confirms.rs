//! Learning what became of the messages that were published.

use super::Publisher;
use super::progress::{self, Progress};
use crate::client::message::Returned;
use crate::client::wait::Deadline;
use crate::error::{Error, Result};
use crate::shm::signals::notice;
use std::ops::Range;

impl Publisher {
    /// How many messages have been published, which is also the last one's sequence number.
    pub fn published(&self) -> u64 {
        self.published
    }

    /// How many of them are confirmed: in every queue that they are routed to, unroutable, or sent back.
    /// Those that [`Error::Unconfirmed`] has reported count too. To poll, use [`Publisher::poll_confirms`].
    pub fn confirmed(&self) -> u64 {
        self.written_off.max(self.earlier + progress::confirmed(&self.writer))
    }

    /// The sequence numbers of the messages whose fate is not yet known. After
    /// [`Error::Disconnected`], these are the ones to publish again.
    pub fn unconfirmed(&self) -> Range<u64> {
        let confirmed = self.confirmed();
        // A rejection that has not come may be of any message since all had last come.
        let known = if self.has_all_returns() { confirmed } else { self.accounted.max(self.written_off) };
        known + 1..self.published + 1
    }

    /// Like [`Publisher::confirmed`], but fails if a message was rejected or the daemon has gone.
    pub fn poll_confirms(&mut self) -> Result<u64> {
        let noticed = self.read_notices();
        self.returns.check_rejected()?;
        self.go_on_after(noticed)?;
        Ok(self.accounted.max(self.written_off))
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
            if self.accounted.max(self.written_off) >= sequence {
                return self.returns.check_rejected();
            }
            let waited = noticed.and_then(|()| self.wait_for(progress, &mut deadline));
            self.go_on_after(waited)?;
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
        let returned = self.returns.take();
        if returned.is_none() && self.writer.signals().notices() & notice::CLOSED != 0 {
            let noticed = self.read_notices();
            return self.returns.take().map_or_else(|| self.go_on_after(noticed).map(|()| None), |late| Ok(Some(late)));
        }
        Ok(returned)
    }

    /// A publisher that reconnects needs no new ring until it has something to publish.
    fn go_on_after(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(Error::Disconnected) if self.dialer.reconnects() => self.write_off(),
            outcome => outcome,
        }
    }

    /// Read after the confirms, it covers them: the router counts a return before it confirms the message.
    pub(super) fn has_all_returns(&self) -> bool {
        self.returns.collected >= progress::returned(&self.writer)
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
