//! Requests and replies, by AMQP's convention: `reply_to` names a queue, and `correlation_id` comes back unchanged.

use super::envelope::{Envelope, PropertySource};
use super::feed::Feed;
use super::message::{Message, OwnedMessage, Returned};
use super::{Connection, Publisher};
use crate::declarations::Queue;
use crate::error::{Error, Result};
use crate::properties::{self, Properties};
use crate::shm::frame::Header;
use foldhash::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// Until a request is confirmed, the wait for its reply stops this often to see whether it came back. A
/// quick reply is there before the first look, and so pays for none.
const FIRST_LOOK: Duration = Duration::from_micros(200);
const SLOWEST_LOOKS: Duration = Duration::from_millis(50);

impl Connection {
    /// Opens a requester, with a temporary queue for its replies. Keep it for many requests.
    pub fn requester(&self) -> Result<Requester> {
        let mut publisher = self.publisher()?;
        publisher.set_collect_rejections(true);
        let queue = self.declare_queue(Queue::temporary().auto_delete())?.name;
        Ok(Requester {
            publisher,
            replies: self.consume(&queue)?.feed,
            id_offset: RandomState::new().hash_one(&queue),
            in_flight: HashMap::default(),
            lent: None,
            own_properties: Vec::new(),
            properties: Vec::new(),
        })
    }
}

/// Sends requests and waits for their replies, which a server gives with [`Publisher::reply`].
///
/// A request to a known exchange or a prepared route allocates nothing and makes no call to the daemon.
pub struct Requester {
    publisher: Publisher,
    replies: Feed,
    /// A correlation id is the request's sequence number plus this, so that no foreign one fits by chance.
    id_offset: u64,
    /// By sequence number, with the answer if that came while another request was waited for.
    in_flight: HashMap<u64, Option<Answer>>,
    /// The last such reply that was handed out.
    lent: Option<OwnedMessage>,
    own_properties: Vec<u8>,
    properties: Vec<u8>,
}

enum Answer {
    /// It was just received, and is still in the ring.
    InRing(Header),
    Copied(OwnedMessage),
    CameBack(Box<Returned>),
}

/// A request in flight. Give it to [`Requester::wait`] or [`Requester::forget`].
#[derive(Debug)]
#[must_use = "the requester keeps the reply until it is waited for or forgotten"]
pub struct Pending {
    correlation_id: u64,
}

impl Requester {
    /// Sends a request and waits for its reply: [`Requester::send`], then [`Requester::wait`].
    pub fn request<'a>(
        &mut self,
        to: impl Into<Envelope<'a>>,
        body: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<Message<'_>> {
        let (pending, began) = self.send_within(to.into(), body.as_ref(), timeout)?;
        self.wait_since(pending, began, timeout)
    }

    /// Publishes a request, as mandatory and with its own `reply_to` and `correlation_id`. Any number may be
    /// in flight. If a full queue holds it back for `timeout`, this fails with [`Error::Blocked`].
    pub fn send<'a>(
        &mut self,
        to: impl Into<Envelope<'a>>,
        body: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<Pending> {
        Ok(self.send_within(to.into(), body.as_ref(), timeout)?.0)
    }

    /// The first reply to a request. Fails with [`Error::Rejected`] as soon as the request turns out to
    /// reach no queue or is refused by one, and with [`Error::NoReply`] after `timeout`. Later replies are ignored.
    pub fn wait(&mut self, pending: Pending, timeout: Duration) -> Result<Message<'_>> {
        self.wait_since(pending, Instant::now(), timeout)
    }

    /// Gives up on a request. Its reply is ignored.
    pub fn forget(&mut self, pending: Pending) {
        self.in_flight.remove(&self.sequence_of(pending.correlation_id));
    }

    /// The name of the queue that replies come to.
    pub fn reply_queue(&self) -> &str {
        self.replies.queue()
    }

    /// Also gives the time at which it began.
    fn send_within(&mut self, to: Envelope<'_>, body: &[u8], timeout: Duration) -> Result<(Pending, Instant)> {
        let began = Instant::now();
        self.collect_returned()?;
        // A new daemon gives the queue of replies a new name.
        if self.replies.inbox.session.watch.is_closed() {
            self.replies.reopen_within(timeout)?;
        }
        let sequence = self.publisher.published() + 1;
        let correlation_id = sequence.wrapping_add(self.id_offset);
        let own = match to.properties {
            PropertySource::Encoded(encoded) => encoded,
            PropertySource::Plain(plain) => {
                plain.encode_into(&mut self.own_properties).map(|()| &self.own_properties)?
            }
        };
        let reply_to = Some(self.replies.queue().as_bytes());
        properties::correlate(own, Some(&spell(correlation_id)), reply_to, &mut self.properties)?;
        self.publisher.set_timeout(timeout);
        self.publisher.publish(to.encoded_properties(&self.properties).mandatory(), body)?;
        self.in_flight.insert(sequence, None);
        Ok((Pending { correlation_id }, began))
    }

    fn wait_since(&mut self, pending: Pending, began: Instant, timeout: Duration) -> Result<Message<'_>> {
        let sequence = self.sequence_of(pending.correlation_id);
        let answer = match self.in_flight.remove(&sequence).ok_or(Error::ForeignRequest)? {
            Some(answer) => answer,
            None => self.receive(sequence, began, timeout)?,
        };
        match answer {
            Answer::InRing(header) => Ok(self.replies.inbox.message(header)),
            Answer::Copied(reply) => Ok(self.lent.insert(reply).message()),
            Answer::CameBack(returned) => Err(Error::Rejected(returned)),
        }
    }

    /// Receives until the request numbered `wanted` has its answer, and keeps those of others.
    fn receive(&mut self, wanted: u64, began: Instant, timeout: Duration) -> Result<Answer> {
        let (mut look_after, mut left) = (FIRST_LOOK, timeout.saturating_sub(began.elapsed()));
        loop {
            if let Some(header) = self.replies.next_within(look_after.min(left))? {
                self.replies.inbox.advance(1, header.stride());
                let reply = self.replies.inbox.message(header);
                let sequence = reply.correlation_id().and_then(read).map(|id| self.sequence_of(id));
                if sequence == Some(wanted) {
                    return Ok(Answer::InRing(header));
                }
                if let Some(answer @ None) = sequence.and_then(|sequence| self.in_flight.get_mut(&sequence)) {
                    *answer = Some(Answer::Copied(reply.to_owned()));
                    // Only so many requests are in flight, so this cannot put off the timeout for long.
                    left = timeout.saturating_sub(began.elapsed());
                    continue;
                }
            }
            // In this order, as a message comes back before it is confirmed.
            let confirmed = self.publisher.confirmed() >= wanted;
            self.in_flight.insert(wanted, None);
            let collected = self.collect_returned();
            if let Some(Some(answer)) = self.in_flight.remove(&wanted) {
                return Ok(answer);
            }
            collected?;
            look_after = if confirmed { Duration::MAX } else { look_after.saturating_mul(2).min(SLOWEST_LOOKS) };
            left = timeout.saturating_sub(began.elapsed());
            if left.is_zero() {
                return Err(Error::NoReply(timeout));
            }
        }
    }

    fn collect_returned(&mut self) -> Result<()> {
        while let Some(returned) = self.publisher.take_returned()? {
            if let Some(answer @ None) = self.in_flight.get_mut(&returned.sequence) {
                *answer = Some(Answer::CameBack(Box::new(returned)));
            }
        }
        Ok(())
    }

    fn sequence_of(&self, correlation_id: u64) -> u64 {
        correlation_id.wrapping_sub(self.id_offset)
    }
}

impl std::fmt::Debug for Requester {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Requester").field("reply_queue", &self.reply_queue()).finish_non_exhaustive()
    }
}

/// A correlation id as text.
fn spell(id: u64) -> [u8; 16] {
    std::array::from_fn(|digit| b"0123456789abcdef"[(id >> (60 - 4 * digit)) as usize & 15])
}

fn read(text: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok()
}

impl Publisher {
    /// Answers a request: publishes `body` to the queue that its `reply_to` names, with its
    /// `correlation_id`. If the requester has gone, the reply is dropped.
    pub fn reply(&mut self, request: Message<'_>, body: impl AsRef<[u8]>) -> Result<()> {
        let to = Envelope::new("", request.reply_to().ok_or(Error::NoReplyTo)?);
        let mut buffer = [0; _];
        self.publish(
            to.encoded_properties(properties::only_correlation_id(request.correlation_id(), &mut buffer)),
            body,
        )
    }

    /// Like [`Publisher::reply`], with further properties.
    pub fn reply_with(&mut self, request: Message<'_>, properties: &Properties, body: impl AsRef<[u8]>) -> Result<()> {
        let to = Envelope::new("", request.reply_to().ok_or(Error::NoReplyTo)?);
        let mut encoded = Vec::new();
        properties::correlate(&properties.encode()?, request.correlation_id(), None, &mut encoded)?;
        self.publish(to.encoded_properties(&encoded), body)
    }
}
