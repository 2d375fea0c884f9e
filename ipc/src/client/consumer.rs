//! Receiving from a queue, and settling in order.

use super::Connection;
use super::feed::{Feed, HasFeed, Sealed};
use super::inbox::Inbox;
use super::message::Message;
use crate::consume_options::ConsumeOptions;
use crate::control::Mode;
use crate::error::Result;
use crate::properties::Properties;
use crate::shm::frame::Header;
use rkyv::Archive;
use rkyv::api::high::HighValidator;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use std::time::Duration;

impl Connection {
    /// Like [`Connection::consume`], with a prefetch, a priority, or as the only consumer.
    pub fn consume_with(&self, queue: &str, options: ConsumeOptions) -> Result<Consumer> {
        Ok(Consumer { feed: Feed::open(&self.dialer, queue, options, Mode::InOrder)? })
    }
}

/// Reads one queue through a ring of its own.
///
/// A message is *settled*, and leaves the queue for good, by an `ack` or by the next call that
/// receives or waits. Dropping never settles: if the program panics or dies, the message that it
/// was working on goes back to the queue and is redelivered. To settle in any order, requeue or
/// reject, use an [`ExplicitConsumer`](crate::ExplicitConsumer).
#[derive(Debug)]
pub struct Consumer {
    pub(super) feed: Feed,
}

impl Consumer {
    /// The name of the queue.
    pub fn queue(&self) -> &str {
        self.feed.queue()
    }

    /// The next message, if there is one. If all that it finds is superseded, it waits up to
    /// 20 ms for the replacement.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<Delivery<'_>>> {
        Ok(self.feed.try_next()?.map(|header| Delivery::take(&mut self.feed, header)))
    }

    /// Waits for the next message.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Delivery<'_>> {
        self.feed.next().map(|header| Delivery::take(&mut self.feed, header))
    }

    /// Waits for the next message, for at most `timeout`.
    #[inline(always)]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Delivery<'_>>> {
        Ok(self.feed.next_within(timeout)?.map(|header| Delivery::take(&mut self.feed, header)))
    }

    /// Hands `handle` the messages that are there, up to `max`, and returns their number. This is
    /// the quickest way to receive. They are settled together, by [`Consumer::ack`] or the next receive.
    #[inline(always)]
    pub fn try_recv_many(&mut self, max: usize, mut handle: impl FnMut(Message<'_>)) -> Result<usize> {
        let (mut next, mut count) = (self.feed.try_next()?, 0);
        while let Some(header) = next.filter(|_| count < max) {
            count += self.feed.inbox.read_some(header, max - count, &mut handle);
            next = self.feed.inbox.peek()?;
        }
        Ok(count)
    }

    /// Waits until there is a message to receive, for at most `timeout`. Returns whether there is.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.feed.next_within(timeout)?.is_some())
    }

    /// Settles every message that has been received.
    #[inline]
    pub fn ack(&mut self) {
        self.feed.inbox.settle();
    }

    /// Stops deliveries. What is already on its way can still be received; after that, a receive
    /// fails with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&mut self) -> Result<()> {
        self.feed.cancel()
    }

    /// How many messages it has missed so far, because its queue keeps only the newest.
    pub fn missed(&self) -> u64 {
        self.feed.inbox.missed()
    }
}

impl HasFeed for Consumer {
    #[inline(always)]
    fn feed(&self) -> Sealed<&Feed> {
        Sealed(&self.feed)
    }

    #[inline(always)]
    fn feed_mut(&mut self) -> Sealed<&mut Feed> {
        Sealed(&mut self.feed)
    }
}

/// A received message, borrowed from its consumer's ring.
pub struct Delivery<'a> {
    pub(super) inbox: &'a mut Inbox,
    header: Header,
}

impl<'a> Delivery<'a> {
    /// Moves past the message that the feed has just found.
    #[inline(always)]
    pub(super) fn take(feed: &'a mut Feed, header: Header) -> Delivery<'a> {
        feed.inbox.advance(1, header.stride());
        Delivery { inbox: &mut feed.inbox, header }
    }

    /// The whole message: exchange, routing key, properties and body.
    #[inline(always)]
    pub fn message(&self) -> Message<'_> {
        self.inbox.message(self.header)
    }

    /// See [`Message::body`].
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

    /// See [`Message::persistent`].
    pub fn persistent(&self) -> bool {
        self.message().persistent()
    }

    /// See [`Message::missed`].
    pub fn missed(&self) -> u64 {
        self.message().missed()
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
