//! What every kind of consumer shares: its ring, how it waits for a message, and how it ends.

use super::dialer::Dialer;
use super::inbox::Inbox;
use super::session::unexpected;
use super::subscription::Subscription;
use super::tags::Tag;
use super::wait::{Condition, Deadline, Waiter};
use crate::consume_options::ConsumeOptions;
use crate::control::{Mode, Reply, Request};
use crate::error::{Error, Result};
use crate::shm::frame::Header;
use crate::shm::signals::{SleepFlag, notice};
use crate::shm::verdicts::Outcome;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long even a poll waits for the message that replaced those it skipped: a few time slices.
const REPLACEMENT_WAIT: Duration = Duration::from_millis(20);
/// A wait for a replacement that took this long was itself stalled, so what it found may be stale.
const STALL: Duration = Duration::from_millis(100);
/// The pause between polls while there is no ring to sleep on.
const ADRIFT_PAUSE: Duration = Duration::from_millis(5);

pub struct Feed {
    pub inbox: Inbox,
    waiter: Waiter,
    id: u64,
    cancelled: bool,
    /// Whether the ring is closed, and a new daemon is awaited.
    adrift: bool,
    has_reconnected: bool,
    subscription: Subscription,
}

impl Feed {
    pub fn open(dialer: &Arc<Dialer>, queue: &str, options: ConsumeOptions, mode: Mode) -> Result<Feed> {
        let (subscription, inbox, id) = Subscription::open(dialer, queue, options, mode)?;
        let waiter = Waiter::new(&inbox.session);
        Ok(Feed { inbox, waiter, id, cancelled: false, adrift: false, has_reconnected: false, subscription })
    }

    pub fn queue(&self) -> &str {
        &self.subscription.queue
    }

    /// Like [`Feed::try_next`], waiting for at most `timeout`.
    #[inline(always)]
    pub fn next_within(&mut self, timeout: Duration) -> Result<Option<Header>> {
        let mut deadline = Deadline::after(timeout);
        loop {
            if let Some(header) = self.try_next()? {
                return Ok(Some(header));
            }
            let in_time =
                if self.adrift { deadline.pause(ADRIFT_PAUSE) } else { self.waiter.wait(&self.inbox, &mut deadline) };
            if !in_time {
                return Ok(None);
            }
        }
    }

    /// Likewise, for as long as it takes.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Header> {
        loop {
            if let Some(header) = self.next_within(Duration::MAX)? {
                return Ok(header);
            }
        }
    }

    /// Asks for one message. Gives it, and the number that are still ready.
    pub fn get(&mut self) -> Result<Option<(Header, u64)>> {
        self.inbox.settle();
        // One that came after its call had timed out.
        if let Some(header) = self.inbox.peek_even_superseded()? {
            return Ok(Some((header, 0)));
        }
        let reply = match self.inbox.session.call(&Request::Get(self.id)) {
            Err(Error::Disconnected) => {
                self.reopen_within(Duration::MAX)?;
                self.inbox.session.call(&Request::Get(self.id))?
            }
            reply => reply?,
        };
        match reply {
            Reply::Got(None) => Ok(None),
            Reply::Got(Some(left)) => match self.inbox.peek_even_superseded()? {
                Some(header) => Ok(Some((header, left))),
                None => Err(Error::Protocol("the message that was got is not in the ring".into())),
            },
            other => Err(unexpected(&other)),
        }
    }

    pub fn cancel(&mut self) -> Result<()> {
        if !self.cancelled {
            match self.inbox.session.call(&Request::Cancel(self.id)) {
                // It is enough not to consume again.
                Err(Error::Disconnected) if self.subscription.dialer.reconnects() => {}
                outcome => drop(outcome?),
            }
            self.cancelled = true;
            self.subscription.end();
        }
        Ok(())
    }

    /// Gives a verdict by tag, or says why that settled nothing.
    #[inline(always)]
    pub fn judge(&mut self, tag: Tag, and_earlier: bool, outcome: Outcome) -> Result<()> {
        let was_open = self.inbox.judge(tag, and_earlier, outcome);
        if was_open && !self.inbox.is_closed() { Ok(()) } else { self.explain_verdict(tag, was_open) }
    }

    #[cold]
    fn explain_verdict(&self, tag: Tag, was_open: bool) -> Result<()> {
        if !was_open {
            let stale = self.has_reconnected && !self.inbox.has_issued(tag);
            return Err(if stale { Error::StaleTag(tag) } else { Error::UnknownTag(tag) });
        }
        match self.inbox.session.closed_error() {
            _ if self.inbox.signals().notices() & notice::QUEUE_DELETED != 0 => Ok(()),
            Error::Disconnected if self.subscription.dialer.reconnects() => Err(Error::StaleTag(tag)),
            error => Err(error),
        }
    }

    /// Releases what was received, then finds the next message, if there is one. Fails if none will ever come.
    #[inline(always)]
    pub fn try_next(&mut self) -> Result<Option<Header>> {
        if let Some(header) = self.inbox.settle_and_peek()? {
            return Ok(Some(header));
        }
        if self.inbox.replacement_is_due()
            && let Some(header) = self.wait_for_replacement()?
        {
            return Ok(Some(header));
        }
        let notices = self.inbox.signals().notices();
        // A frame may have come between the empty poll and the notice.
        if (notices & notice::CLOSED == 0 && !self.cancelled) || self.inbox.has_frame() {
            Ok(None)
        } else {
            self.go_on_or_fail(notices)
        }
    }

    /// The newest message was waiting for the room that the skipped ones took, so it is on its way. It is
    /// taken even if it is superseded in turn, or a quick publisher on this core would starve the consumer.
    #[cold]
    fn wait_for_replacement(&mut self) -> Result<Option<Header>> {
        self.inbox.forget_replacement();
        let (mut began, mut deadline) = (Instant::now(), Deadline::after(REPLACEMENT_WAIT));
        while !self.cancelled && self.waiter.wait(&self.inbox, &mut deadline) && self.inbox.has_frame() {
            let found = if began.elapsed() < STALL {
                self.inbox.peek_even_superseded()?
            } else {
                (began, deadline) = (Instant::now(), Deadline::after(REPLACEMENT_WAIT));
                self.inbox.peek()?
            };
            self.inbox.settle();
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// For a ring that is empty for good.
    #[cold]
    fn go_on_or_fail(&mut self, notices: u32) -> Result<Option<Header>> {
        if self.cancelled {
            Err(Error::Cancelled(self.queue().into()))
        } else if notices & notice::QUEUE_DELETED != 0 {
            Err(Error::QueueDeleted(self.queue().into()))
        } else if self.reopen(&mut Deadline::after(Duration::ZERO))? {
            self.inbox.peek()
        } else {
            Ok(None)
        }
    }

    /// Waits for a new daemon, if the connection reconnects, and moves to it.
    #[cold]
    pub fn reopen_within(&mut self, timeout: Duration) -> Result<()> {
        let mut deadline = Deadline::after(timeout);
        while !self.reopen(&mut deadline)? {
            if !deadline.pause(ADRIFT_PAUSE) {
                return Err(Error::TimedOut);
            }
        }
        Ok(())
    }

    /// Moves to a new daemon, if the connection reconnects. Returns whether there was one in time.
    fn reopen(&mut self, deadline: &mut Deadline) -> Result<bool> {
        self.adrift = true;
        let Some((mut inbox, id)) = self.subscription.reopen(&self.inbox.session, deadline)? else { return Ok(false) };
        inbox.succeed(&self.inbox);
        (self.inbox, self.id, self.adrift, self.has_reconnected) = (inbox, id, false, true);
        Ok(true)
    }
}

/// Puts back what is not settled. Only messages that were received count as redelivered.
impl Drop for Feed {
    fn drop(&mut self) {
        let unseen_from = Some(self.inbox.position());
        self.inbox.session.close_handle(&Request::CloseConsumer { id: self.id, unseen_from });
    }
}

impl std::fmt::Debug for Feed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.queue().fmt(formatter)
    }
}

impl Condition for Inbox {
    #[inline(always)]
    fn holds(&self) -> bool {
        self.has_frame() || self.is_closed()
    }

    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag> {
        std::iter::once(&self.signals().attention.0.reader_asleep)
    }
}

/// What [`wait_any`] takes: either kind of consumer, or `&mut dyn Waitable` to mix them.
pub trait Waitable: HasFeed {}

impl<T: HasFeed + ?Sized> Waitable for T {}

/// Not exported, which seals [`Waitable`].
pub trait HasFeed {
    #[doc(hidden)]
    fn feed(&self) -> Sealed<&Feed>;
    #[doc(hidden)]
    fn feed_mut(&mut self) -> Sealed<&mut Feed>;
}

/// Keeps a feed from users, who can call a trait's methods without naming it.
pub struct Sealed<T>(pub(super) T);

impl<T: HasFeed + ?Sized> HasFeed for &mut T {
    #[inline(always)]
    fn feed(&self) -> Sealed<&Feed> {
        (**self).feed()
    }

    #[inline(always)]
    fn feed_mut(&mut self) -> Sealed<&mut Feed> {
        (**self).feed_mut()
    }
}

struct AnyOf<'a, C>(&'a Inbox, &'a [C]);

impl<C: Waitable> AnyOf<'_, C> {
    #[inline(always)]
    fn inboxes(&self) -> impl ExactSizeIterator<Item = &Inbox> {
        (0..1 + self.1.len()).map(|index| index.checked_sub(1).map_or(self.0, |other| &self.1[other].feed().0.inbox))
    }
}

impl<C: Waitable> Condition for AnyOf<'_, C> {
    #[inline(always)]
    fn holds(&self) -> bool {
        self.inboxes().any(Inbox::holds)
    }

    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag> {
        self.inboxes().map(|inbox| &inbox.signals().attention.0.reader_asleep)
    }
}

/// Waits until one of `consumers` has a message, for at most `timeout`, and returns the index of
/// the first that does. Like a receive, it settles what each [`Consumer`](crate::Consumer) has received.
pub fn wait_any(consumers: &mut [impl Waitable], timeout: Duration) -> Result<Option<usize>> {
    let mut deadline = Deadline::after(timeout);
    loop {
        consumers.iter_mut().for_each(|consumer| consumer.feed_mut().0.inbox.settle());
        for (index, consumer) in consumers.iter_mut().enumerate() {
            if consumer.feed_mut().0.try_next()?.is_some() {
                return Ok(Some(index));
            }
        }
        let adrift = consumers.iter().any(|consumer| consumer.feed().0.adrift);
        let Some((first, others)) = consumers.split_first_mut() else { return Ok(None) };
        let first = first.feed_mut().0;
        let in_time = if adrift {
            deadline.pause(ADRIFT_PAUSE)
        } else {
            first.waiter.wait(&AnyOf(&first.inbox, others), &mut deadline)
        };
        if !in_time {
            return Ok(None);
        }
    }
}
