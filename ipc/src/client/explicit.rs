//! Receiving with explicit acknowledgements: in any order, and with the choice to requeue or reject.

use super::feed::{Feed, HasFeed, Sealed};
use super::message::OwnedMessage;
use super::tags::Tag;
use super::{Connection, Delivery};
use crate::consume_options::ConsumeOptions;
use crate::control::Mode;
use crate::error::Result;
use crate::shm::frame::Header;
use crate::shm::verdicts::Outcome;
use std::ops::Deref;
use std::time::Duration;

impl Connection {
    /// Starts to consume a queue, settling each message by itself. The prefetch is 256 by default.
    pub fn consume_explicit(&self, queue: &str, options: ConsumeOptions) -> Result<ExplicitConsumer> {
        Ok(ExplicitConsumer { feed: Feed::open(&self.dialer, queue, options, Mode::Explicit)? })
    }

    /// Opens a queue, to ask it for one message at a time.
    pub fn getter(&self, queue: &str) -> Result<Getter> {
        let feed = Feed::open(&self.dialer, queue, ConsumeOptions::default(), Mode::Getter)?;
        Ok(Getter { feed, ready: 0 })
    }

    /// Takes a queue's next message out for good, if it has one. A [`Getter`] is quicker for
    /// several, and can keep each in the queue until it is dealt with.
    pub fn get(&self, queue: &str) -> Result<Option<OwnedMessage>> {
        Ok(self.getter(queue)?.get()?.map(|delivery| {
            let message = delivery.message().to_owned();
            delivery.ack();
            message
        }))
    }
}

/// The calls that settle by tag.
macro_rules! settling {
    () => {
        /// Acknowledges a message, which leaves the queue. Like the other calls that take a tag,
        /// it fails with [`Error::UnknownTag`](crate::Error::UnknownTag) unless this received the message
        /// and has not settled it, and with another error if the daemon that gave the message has gone.
        #[inline]
        pub fn ack(&mut self, tag: Tag) -> Result<()> {
            self.settle(tag, Outcome::Ack)
        }

        /// Puts a message back in its old position, flagged as redelivered.
        pub fn requeue(&mut self, tag: Tag) -> Result<()> {
            self.settle(tag, Outcome::Requeue)
        }

        /// Drops a message, or dead-letters it if the queue has a dead-letter exchange.
        pub fn reject(&mut self, tag: Tag) -> Result<()> {
            self.settle(tag, Outcome::Reject)
        }

        /// Acknowledges, requeues or rejects a message.
        #[inline]
        pub fn settle(&mut self, tag: Tag, outcome: Outcome) -> Result<()> {
            self.feed.judge(tag, false, outcome)
        }

        /// Does so to a message and to every earlier one that is unsettled.
        #[inline]
        pub fn settle_through(&mut self, tag: Tag, outcome: Outcome) -> Result<()> {
            self.feed.judge(tag, true, outcome)
        }

        /// How many messages it has received and not settled.
        pub fn unsettled(&self) -> usize {
            self.feed.inbox.open_tags()
        }

        /// See [`Consumer::missed`](crate::Consumer::missed).
        pub fn missed(&self) -> u64 {
            self.feed.inbox.missed()
        }

        /// The name of the queue.
        pub fn queue(&self) -> &str {
            self.feed.queue()
        }
    };
}

/// Reads one queue, and holds each message until it is acknowledged, requeued or rejected.
///
/// It is given no more while it holds its prefetch. What it holds goes back to the queue when it is
/// dropped or its process dies.
#[derive(Debug)]
pub struct ExplicitConsumer {
    feed: Feed,
}

impl ExplicitConsumer {
    /// The next message, if there is one.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<ExplicitDelivery<'_>>> {
        Ok(self.feed.try_next()?.map(|header| ExplicitDelivery::take(&mut self.feed, header)))
    }

    /// Waits for the next message.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<ExplicitDelivery<'_>> {
        self.feed.next().map(|header| ExplicitDelivery::take(&mut self.feed, header))
    }

    /// Waits for the next message, for at most `timeout`.
    #[inline(always)]
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<ExplicitDelivery<'_>>> {
        Ok(self.feed.next_within(timeout)?.map(|header| ExplicitDelivery::take(&mut self.feed, header)))
    }

    /// Hands `handle` the messages that are there, up to `max`, and returns their number. This is
    /// the quickest way to receive.
    #[inline(always)]
    pub fn try_recv_many(&mut self, max: usize, mut handle: impl FnMut(ExplicitDelivery<'_>)) -> Result<usize> {
        let (mut next, mut count) = (self.feed.try_next()?, 0);
        while let Some(header) = next.filter(|_| count < max) {
            handle(ExplicitDelivery::take(&mut self.feed, header));
            count += 1;
            next = self.feed.inbox.peek()?;
        }
        // Nothing is borrowed any more, so the router need not wait for the room.
        self.feed.inbox.settle();
        Ok(count)
    }

    /// Waits until there is a message to receive, for at most `timeout`. Returns whether there is.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(self.feed.next_within(timeout)?.is_some())
    }

    /// See [`Consumer::cancel`](crate::Consumer::cancel). What it holds can still be settled.
    pub fn cancel(&mut self) -> Result<()> {
        self.feed.cancel()
    }

    settling!();
}

impl HasFeed for ExplicitConsumer {
    #[inline(always)]
    fn feed(&self) -> Sealed<&Feed> {
        Sealed(&self.feed)
    }

    #[inline(always)]
    fn feed_mut(&mut self) -> Sealed<&mut Feed> {
        Sealed(&mut self.feed)
    }
}

/// Asks a queue for one message at a time, and settles like an [`ExplicitConsumer`].
///
/// It does not count as a consumer, and is given nothing that it has not asked for. Each `get` is a
/// call to the daemon. It can hold 65,535 messages.
#[derive(Debug)]
pub struct Getter {
    feed: Feed,
    ready: u64,
}

impl Getter {
    /// The queue's next ready message, if it has one.
    pub fn get(&mut self) -> Result<Option<ExplicitDelivery<'_>>> {
        let got = self.feed.get()?;
        self.ready = got.map_or(0, |(_, left)| left);
        Ok(got.map(|(header, _)| ExplicitDelivery::take(&mut self.feed, header)))
    }

    /// How many ready messages the last [`Getter::get`] left in the queue.
    pub fn ready(&self) -> u64 {
        self.ready
    }

    settling!();
}

/// A received message that waits for a verdict. It reads like a [`Delivery`].
///
/// Dropping it settles nothing. To settle later, keep its [`tag`](ExplicitDelivery::tag), and
/// `message().to_owned()` if the content is needed too.
#[derive(Debug)]
#[must_use = "the message stays unsettled until it is acknowledged, requeued or rejected"]
pub struct ExplicitDelivery<'a> {
    delivery: Delivery<'a>,
    tag: Tag,
}

impl<'a> ExplicitDelivery<'a> {
    #[inline(always)]
    fn take(feed: &'a mut Feed, header: Header) -> ExplicitDelivery<'a> {
        ExplicitDelivery { tag: feed.inbox.issue_tag(), delivery: Delivery::take(feed, header) }
    }

    /// Names the message to its consumer.
    #[inline(always)]
    pub fn tag(&self) -> Tag {
        self.tag
    }

    /// Acknowledges the message, which leaves the queue.
    #[inline(always)]
    pub fn ack(self) {
        self.settle(Outcome::Ack);
    }

    /// Puts the message back in its old position, flagged as redelivered.
    pub fn requeue(self) {
        self.settle(Outcome::Requeue);
    }

    /// Drops the message, or dead-letters it if the queue has a dead-letter exchange.
    pub fn reject(self) {
        self.settle(Outcome::Reject);
    }

    /// Acknowledges, requeues or rejects the message.
    #[inline(always)]
    pub fn settle(self, outcome: Outcome) {
        // The tag is open, as the delivery has had its consumer to itself.
        self.delivery.inbox.judge(self.tag, false, outcome);
    }
}

impl<'a> Deref for ExplicitDelivery<'a> {
    type Target = Delivery<'a>;

    #[inline(always)]
    fn deref(&self) -> &Delivery<'a> {
        &self.delivery
    }
}
