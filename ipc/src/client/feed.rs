//! What every kind of consumer shares: its ring, how it waits for a message, and how it ends.

use super::inbox::Inbox;
use super::session::{Session, unexpected};
use super::wait::{Condition, Deadline, Waiter};
use crate::consume_options::ConsumeOptions;
use crate::control::{Mode, Reply, Request};
use crate::error::{Error, Result};
use crate::shm::frame::Header;
use crate::shm::signals::{SleepFlag, notice};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long even a poll waits for the message that replaced those it skipped: a few time slices.
const REPLACEMENT_WAIT: Duration = Duration::from_millis(20);
/// A wait for a replacement that took this long was itself stalled, so what it found may be stale.
const STALL: Duration = Duration::from_millis(100);

pub struct Feed {
    pub inbox: Inbox,
    waiter: Waiter,
    id: u64,
    cancelled: bool,
    pub queue: String,
}

impl Feed {
    pub fn open(session: Arc<Session>, queue: &str, options: ConsumeOptions, mode: Mode) -> Result<Feed> {
        let (reply, descriptors) =
            session.call_for_descriptors(&Request::OpenConsumer { queue: queue.into(), options, mode })?;
        let Reply::Consumer { id, router, lap_bytes } = reply else { return Err(unexpected(&reply)) };
        let prefault_bytes = if mode == Mode::Getter { 0 } else { lap_bytes as usize };
        let inbox = Inbox::open(session.clone(), router, &mut descriptors.into_iter(), prefault_bytes)
            .inspect_err(|_| session.abandon(&reply))?;
        Ok(Feed { inbox, waiter: Waiter::new(&session), id, cancelled: false, queue: queue.into() })
    }

    /// Releases what was received, then finds the next message, if there is one.
    #[inline(always)]
    pub fn try_next(&mut self) -> Result<Option<Header>> {
        let found = self.poll()?;
        if found.is_none() && self.waiter.liveness_is_due() && !self.inbox.has_frame() {
            self.waiter.check_liveness(|| self.inbox.session.check_alive())?;
        }
        Ok(found)
    }

    /// Likewise, waiting for at most `timeout`.
    #[inline(always)]
    pub fn next_within(&mut self, timeout: Duration) -> Result<Option<Header>> {
        let mut deadline = Deadline::after(timeout);
        loop {
            if let Some(header) = self.poll()? {
                return Ok(Some(header));
            }
            if !self.waiter.wait(&self.inbox, &mut deadline)? {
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
        match self.inbox.session.call(&Request::Get(self.id))? {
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
            self.inbox.session.call(&Request::Cancel(self.id))?;
            self.cancelled = true;
        }
        Ok(())
    }

    /// Fails if there is no message and none will ever come.
    #[inline(always)]
    fn poll(&mut self) -> Result<Option<Header>> {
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
            Err(self.why_closed(notices))
        }
    }

    /// The newest message was waiting for the room that the skipped ones took, so it is on its way. It is
    /// taken even if it is superseded in turn, or a quick publisher on this core would starve the consumer.
    #[cold]
    fn wait_for_replacement(&mut self) -> Result<Option<Header>> {
        self.inbox.forget_replacement();
        let (mut began, mut deadline) = (Instant::now(), Deadline::after(REPLACEMENT_WAIT));
        while !self.cancelled && self.waiter.wait(&self.inbox, &mut deadline)? && self.inbox.has_frame() {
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

    #[cold]
    fn why_closed(&self, notices: u32) -> Error {
        if self.cancelled {
            Error::Cancelled(self.queue.clone())
        } else if notices & notice::QUEUE_DELETED != 0 {
            Error::QueueDeleted(self.queue.clone())
        } else {
            Error::Disconnected
        }
    }
}

/// Puts back what is not settled. Only messages that were received count as redelivered.
impl Drop for Feed {
    fn drop(&mut self) {
        let _ =
            self.inbox.session.call(&Request::CloseConsumer { id: self.id, unseen_from: Some(self.inbox.position()) });
    }
}

impl std::fmt::Debug for Feed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.queue.fmt(formatter)
    }
}

impl Condition for Inbox {
    #[inline(always)]
    fn holds(&self) -> bool {
        self.has_frame() || self.signals().notices() & notice::CLOSED != 0
    }

    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag> {
        std::iter::once(&self.signals().attention.0.reader_asleep)
    }

    fn check_alive(&self) -> Result<()> {
        self.session.check_alive()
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

    fn check_alive(&self) -> Result<()> {
        let mut previous = std::ptr::null();
        let mut sessions = self.inboxes().map(|inbox| &*inbox.session);
        sessions.try_for_each(|session| {
            if std::mem::replace(&mut previous, session) == session { Ok(()) } else { session.check_alive() }
        })
    }
}

/// Waits until one of `consumers` has a message, for at most `timeout`, and returns the index of
/// the first that does. Like a receive, it settles what each [`Consumer`](crate::Consumer) has received.
pub fn wait_any(consumers: &mut [impl Waitable], timeout: Duration) -> Result<Option<usize>> {
    let mut deadline = Deadline::after(timeout);
    loop {
        consumers.iter_mut().for_each(|consumer| consumer.feed_mut().0.inbox.settle());
        for (index, consumer) in consumers.iter_mut().enumerate() {
            if consumer.feed_mut().0.poll()?.is_some() {
                return Ok(Some(index));
            }
        }
        let Some((first, others)) = consumers.split_first_mut() else { return Ok(None) };
        let first = first.feed_mut().0;
        if !first.waiter.wait(&AnyOf(&first.inbox, others), &mut deadline)? {
            return Ok(None);
        }
    }
}
