//! Receiving from a queue.

use super::inbox::Inbox;
use super::message::Message;
use super::session::{Session, unexpected};
use super::wait::{Condition, Deadline, Waiter};
use crate::control::{Mode, Reply, Request};
use crate::error::{Error, Result};
use crate::properties::Properties;
use crate::shm::frame::Header;
use crate::shm::signals::{SleepFlag, notice};
use rkyv::Archive;
use rkyv::api::high::HighValidator;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use std::sync::Arc;
use std::time::Duration;

/// Reads one queue through a ring of its own.
///
/// A message is *settled*, and leaves the queue for good, by an `ack` or by the next call that
/// receives or waits. Dropping never settles: if the program panics or dies, the message that it
/// was working on goes back to the queue and is redelivered.
pub struct Consumer {
    inbox: Inbox,
    waiter: Waiter,
    id: u64,
    queue: String,
}

impl Consumer {
    pub(super) fn open(session: Arc<Session>, queue: &str) -> Result<Consumer> {
        let (reply, descriptors) = session.call_for_descriptors(&Request::OpenConsumer {
            queue: queue.into(),
            options: Default::default(),
            mode: Mode::InOrder,
        })?;
        let Reply::Consumer { id, router, lap_bytes } = reply else { return Err(unexpected(&reply)) };
        let inbox = Inbox::open(session.clone(), router, &mut descriptors.into_iter(), lap_bytes as usize)
            .inspect_err(|_| session.abandon(&reply))?;
        Ok(Consumer { inbox, waiter: Waiter::new(&session), id, queue: queue.into() })
    }

    /// The name of the queue.
    pub fn queue(&self) -> &str {
        &self.queue
    }

    /// The next message, if there is one.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<Delivery<'_>>> {
        match self.inbox.settle_and_peek()? {
            Some(header) => Ok(Some(self.deliver(header))),
            None => self.check_open().map(|()| None),
        }
    }

    /// Waits for the next message.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Delivery<'_>> {
        loop {
            if let Some(header) = self.next_within(Duration::MAX)? {
                return Ok(self.deliver(header));
            }
        }
    }

    /// Waits for the next message, for at most `timeout`.
    #[inline(always)]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Delivery<'_>>> {
        Ok(self.next_within(timeout)?.map(|header| self.deliver(header)))
    }

    /// Hands `handle` the messages that are there, up to `max`, and returns their number. This is
    /// the quickest way to receive. They are settled together, by [`Consumer::ack`] or the next receive.
    #[inline(always)]
    pub fn try_recv_many(&mut self, max: usize, mut handle: impl FnMut(Message<'_>)) -> Result<usize> {
        let mut next = self.inbox.settle_and_peek()?;
        if next.is_none() {
            self.check_open()?;
        }
        let mut count = 0;
        while next.is_some() && count < max {
            count += self.inbox.read_some(max - count, &mut handle);
            next = self.inbox.peek()?;
        }
        Ok(count)
    }

    /// Waits until there is a message to receive, for at most `timeout`. Returns whether there is.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.next_within(timeout)?.is_some())
    }

    /// Settles every message that has been received.
    #[inline]
    pub fn ack(&mut self) {
        self.inbox.settle();
    }

    #[inline(always)]
    fn deliver(&mut self, header: Header) -> Delivery<'_> {
        self.inbox.advance(1, header.stride());
        Delivery { inbox: &mut self.inbox, header }
    }

    #[inline(always)]
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Header>> {
        let mut deadline = Deadline::after(timeout);
        loop {
            if let Some(header) = self.inbox.settle_and_peek()? {
                return Ok(Some(header));
            }
            self.check_notices()?;
            if !self.waiter.wait(&self.inbox, &mut deadline)? {
                return Ok(None);
            }
        }
    }

    /// After an empty poll: fails if nothing more will ever come.
    #[inline(always)]
    fn check_open(&mut self) -> Result<()> {
        self.check_notices()?;
        if self.waiter.liveness_is_due() && !self.inbox.has_frame() {
            self.waiter.check_liveness(|| self.inbox.session.check_alive())?;
        }
        Ok(())
    }

    #[inline(always)]
    fn check_notices(&self) -> Result<()> {
        let notices = self.inbox.signals().notices();
        // A frame may have come between the empty poll and the notice.
        if notices & notice::CLOSED == 0 || self.inbox.has_frame() {
            Ok(())
        } else if notices & notice::QUEUE_DELETED != 0 {
            Err(Error::QueueDeleted(self.queue.clone()))
        } else {
            Err(Error::Disconnected)
        }
    }
}

/// Puts back what is not settled. Only messages that were received count as redelivered.
impl Drop for Consumer {
    fn drop(&mut self) {
        let _ =
            self.inbox.session.call(&Request::CloseConsumer { id: self.id, unseen_from: Some(self.inbox.position()) });
    }
}

impl std::fmt::Debug for Consumer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Consumer").field("queue", &self.queue).finish_non_exhaustive()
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

struct AnyOf<'a>(&'a Inbox, &'a [Consumer]);

impl AnyOf<'_> {
    #[inline(always)]
    fn inboxes(&self) -> impl ExactSizeIterator<Item = &Inbox> {
        (0..1 + self.1.len()).map(|index| index.checked_sub(1).map_or(self.0, |other| &self.1[other].inbox))
    }
}

impl Condition for AnyOf<'_> {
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
/// the first that does. Like a receive, it settles what they have received.
pub fn wait_any(consumers: &mut [Consumer], timeout: Duration) -> Result<Option<usize>> {
    let mut deadline = Deadline::after(timeout);
    loop {
        consumers.iter_mut().for_each(Consumer::ack);
        for (index, consumer) in consumers.iter_mut().enumerate() {
            if consumer.inbox.settle_and_peek()?.is_some() {
                return Ok(Some(index));
            }
            consumer.check_notices()?;
        }
        let Some((first, others)) = consumers.split_first_mut() else { return Ok(None) };
        if !first.waiter.wait(&AnyOf(&first.inbox, others), &mut deadline)? {
            return Ok(None);
        }
    }
}

/// A received message, borrowed from its consumer's ring.
pub struct Delivery<'a> {
    inbox: &'a mut Inbox,
    header: Header,
}

impl Delivery<'_> {
    /// The whole message: exchange, routing key, properties and body.
    #[inline(always)]
    pub fn message(&self) -> Message<'_> {
        self.inbox.message(self.header)
    }

    /// The body. It starts on a multiple of 16.
    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        self.message().body()
    }

    /// See [`Message::archived`].
    pub fn archived<T: Archive>(&self) -> Result<&T::Archived>
    where
        T::Archived: for<'v> CheckBytes<HighValidator<'v, BoxedError>>,
    {
        self.message().archived::<T>()
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> &str {
        self.message().exchange()
    }

    /// Its routing key.
    pub fn routing_key(&self) -> &str {
        self.message().routing_key()
    }

    /// Its properties and headers, decoded.
    pub fn properties(&self) -> Properties {
        self.message().properties()
    }

    /// See [`Message::redelivered`].
    pub fn redelivered(&self) -> bool {
        self.message().redelivered()
    }

    /// Settles the message now, and not at the next receive.
    #[inline(always)]
    pub fn ack(self) {
        self.inbox.settle();
    }
}

impl std::fmt::Debug for Delivery<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.message().fmt(formatter)
    }
}
