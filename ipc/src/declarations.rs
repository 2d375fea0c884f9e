//! Exchanges, queues and bindings, as they are declared.

use crate::error::Refusal;
use crate::table::{Table, Value};
use rkyv::{Archive, Deserialize, Serialize};
use std::{fmt, str::FromStr, time::Duration};

/// How an exchange chooses among its bindings.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub enum ExchangeType {
    /// Those whose key equals the routing key.
    Direct,
    /// Those whose pattern matches it: `*` is one dot-separated word, `#` any number.
    Topic,
    /// All of them.
    Fanout,
    /// Those whose arguments match the message's headers.
    Headers,
}

impl ExchangeType {
    /// The name that AMQP gives it.
    pub fn as_str(self) -> &'static str {
        match self {
            ExchangeType::Direct => "direct",
            ExchangeType::Topic => "topic",
            ExchangeType::Fanout => "fanout",
            ExchangeType::Headers => "headers",
        }
    }
}

impl fmt::Display for ExchangeType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl FromStr for ExchangeType {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<ExchangeType, Refusal> {
        let all = [ExchangeType::Direct, ExchangeType::Topic, ExchangeType::Fanout, ExchangeType::Headers];
        all.into_iter().find(|kind| kind.as_str() == name).ok_or_else(|| {
            Refusal::Invalid(format!("unknown exchange type {name:?}: use direct, topic, fanout or headers"))
        })
    }
}

/// An exchange to declare.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Exchange {
    /// At most 255 bytes. Names that start with `amq.` are reserved.
    pub name: String,
    /// How it routes.
    pub kind: ExchangeType,
    /// It survives a restart of the daemon.
    pub durable: bool,
    /// Delete it when its last outgoing binding goes.
    pub auto_delete: bool,
    /// Only other exchanges may route to it.
    pub internal: bool,
    /// `alternate-exchange` names where messages go that match no binding.
    pub arguments: Table,
}

impl Exchange {
    /// A durable exchange with no other options.
    pub fn new(name: impl Into<String>, kind: ExchangeType) -> Exchange {
        Exchange {
            name: name.into(),
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Table::new(),
        }
    }

    /// It keeps the last message of each routing key, and hands those that match to a queue that binds later.
    pub fn retaining(mut self) -> Exchange {
        self.arguments.set("x-retain", true).expect(FITS);
        self
    }
}

const FITS: &str = "a name is shorter than 4 GiB";

impl From<(&str, ExchangeType)> for Exchange {
    fn from((name, kind): (&str, ExchangeType)) -> Exchange {
        Exchange::new(name, kind)
    }
}

/// What a queue does with a message that would take it over a length limit.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub enum Overflow {
    /// Drops or dead-letters its oldest messages to make room.
    #[default]
    DropHead,
    /// Turns the new message down.
    RejectPublish,
    /// Turns the new message down, and dead-letters it.
    RejectPublishDlx,
    /// Makes the publisher wait. RabbitMQ lacks this.
    Block,
}

impl Overflow {
    const ALL: [Overflow; 4] =
        [Overflow::DropHead, Overflow::RejectPublish, Overflow::RejectPublishDlx, Overflow::Block];

    /// The values of `x-overflow`.
    pub const NAMES: [&str; 4] = ["drop-head", "reject-publish", "reject-publish-dlx", "block"];

    /// Its value of `x-overflow`.
    pub fn as_str(self) -> &'static str {
        Overflow::NAMES[self as usize]
    }
}

impl FromStr for Overflow {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<Overflow, Refusal> {
        Overflow::ALL.into_iter().find(|overflow| overflow.as_str() == name).ok_or_else(|| {
            Refusal::Invalid(format!("unknown overflow {name:?}: use one of {}", Overflow::NAMES.join(", ")))
        })
    }
}

/// A queue to declare.
///
/// ```
/// use ringway_ipc::{Overflow, Queue};
///
/// let jobs = Queue::new("jobs").max_length(10_000).overflow(Overflow::Block).dead_letter_exchange("failed");
/// assert_eq!(jobs.arguments.get("x-overflow"), Some("block".into()));
/// ```
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Queue {
    /// At most 255 bytes. Names that start with `amq.` are reserved. If it is empty, the daemon makes one up.
    pub name: String,
    /// It survives a restart of the daemon, with its persistent messages. An exclusive queue never does.
    pub durable: bool,
    /// Delete it, with its messages, when its last consumer goes.
    pub auto_delete: bool,
    /// Other connections may only publish to it, and it is deleted when this one closes.
    pub exclusive: bool,
    /// RabbitMQ's `x-` arguments, which the methods set.
    pub arguments: Table,
}

impl Queue {
    /// A durable queue with no other options.
    pub fn new(name: impl Into<String>) -> Queue {
        Queue { name: name.into(), durable: true, auto_delete: false, exclusive: false, arguments: Table::new() }
    }

    /// An exclusive queue that the daemon names.
    pub fn temporary() -> Queue {
        Queue::new("").transient().exclusive()
    }

    /// It is gone after a restart of the daemon.
    pub fn transient(self) -> Queue {
        Queue { durable: false, ..self }
    }

    /// It is deleted, with its messages, when its last consumer goes.
    pub fn auto_delete(self) -> Queue {
        Queue { auto_delete: true, ..self }
    }

    /// Other connections may only publish to it, and it is deleted when this one closes.
    pub fn exclusive(self) -> Queue {
        Queue { exclusive: true, ..self }
    }

    /// A message that has waited this long is dropped or dead-lettered.
    pub fn message_ttl(self, ttl: Duration) -> Queue {
        self.with("x-message-ttl", milliseconds(ttl))
    }

    /// It is deleted once it has been unused for this long.
    pub fn expires(self, unused_for: Duration) -> Queue {
        self.with("x-expires", milliseconds(unused_for))
    }

    /// The most messages that may wait in it. See [`Queue::overflow`].
    pub fn max_length(self, messages: u64) -> Queue {
        self.with("x-max-length", whole(messages))
    }

    /// The most bytes of bodies that may wait in it. See [`Queue::overflow`].
    pub fn max_length_bytes(self, bytes: u64) -> Queue {
        self.with("x-max-length-bytes", whole(bytes))
    }

    /// What happens at a length limit.
    pub fn overflow(self, overflow: Overflow) -> Queue {
        self.with("x-overflow", overflow.as_str())
    }

    /// Where messages go that are rejected, expire or overflow.
    pub fn dead_letter_exchange(self, exchange: &str) -> Queue {
        self.with("x-dead-letter-exchange", exchange)
    }

    /// The routing key that they get instead of their own. It needs [`Queue::dead_letter_exchange`].
    pub fn dead_letter_routing_key(self, key: &str) -> Queue {
        self.with("x-dead-letter-routing-key", key)
    }

    /// Messages of a higher priority, up to this one, go first.
    pub fn max_priority(self, highest: u8) -> Queue {
        self.with("x-max-priority", whole(highest))
    }

    /// One consumer gets all the messages, and the next takes over when it goes.
    pub fn single_active_consumer(self) -> Queue {
        self.with("x-single-active-consumer", true)
    }

    /// It keeps only this many of the newest messages, and never holds up a publisher.
    pub fn keep_newest(self, messages: u64) -> Queue {
        self.with("x-keep-newest", whole(messages))
    }

    /// It keeps only the newest message of each routing key, and never holds up a publisher.
    pub fn newest_per_key(self) -> Queue {
        self.with("x-newest-per-key", true)
    }

    /// It lives on this router, counting from 0. A daemon with fewer routers counts round them.
    pub fn router(self, router: u32) -> Queue {
        self.with("x-router", whole(router))
    }

    fn with(mut self, argument: &str, value: impl Into<Value>) -> Queue {
        self.arguments.set(argument, value).expect(FITS);
        self
    }
}

fn whole(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Rounded up, as zero has a meaning of its own.
fn milliseconds(duration: Duration) -> i64 {
    whole(duration.as_nanos().div_ceil(1_000_000))
}

impl<S: AsRef<str> + ?Sized> From<&S> for Queue {
    fn from(name: &S) -> Queue {
        Queue::new(name.as_ref())
    }
}

/// Where a binding leads.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug, Archive, Serialize, Deserialize)]
pub enum Destination {
    /// To a queue.
    Queue(String),
    /// On to another exchange.
    Exchange(String),
}

impl Destination {
    /// The name of the queue or exchange.
    pub fn name(&self) -> &str {
        let (Destination::Queue(name) | Destination::Exchange(name)) = self;
        name
    }

    /// `queue` or `exchange`.
    pub fn type_name(&self) -> &'static str {
        if matches!(self, Destination::Queue(_)) { "queue" } else { "exchange" }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.type_name(), self.name())
    }
}

/// A binding. All four fields make up its identity.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug, Archive, Serialize, Deserialize)]
pub struct Binding {
    /// The exchange that it belongs to.
    pub source: String,
    /// Where matching messages go.
    pub destination: Destination,
    /// The key or topic pattern.
    pub routing_key: String,
    /// For a headers exchange: the headers to match, and `x-match`.
    pub arguments: Table,
}

impl Binding {
    /// From `exchange` to `queue`.
    pub fn to_queue(exchange: &str, queue: &str, routing_key: &str) -> Binding {
        Binding {
            source: exchange.into(),
            destination: Destination::Queue(queue.into()),
            routing_key: routing_key.into(),
            arguments: Table::new(),
        }
    }

    /// From the exchange `source` to the exchange `destination`.
    pub fn to_exchange(source: &str, destination: &str, routing_key: &str) -> Binding {
        Binding { destination: Destination::Exchange(destination.into()), ..Binding::to_queue(source, "", routing_key) }
    }

    /// The same, with arguments.
    pub fn with_arguments(self, arguments: Table) -> Binding {
        Binding { arguments, ..self }
    }
}

/// Exchange, queue and routing key.
impl From<(&str, &str, &str)> for Binding {
    fn from((exchange, queue, routing_key): (&str, &str, &str)) -> Binding {
        Binding::to_queue(exchange, queue, routing_key)
    }
}

/// When a deletion may go ahead. The default is always.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct DeleteIf {
    /// Only if the queue has no consumers, or the exchange no outgoing bindings.
    pub unused: bool,
    /// Only if the queue holds no messages.
    pub empty: bool,
}
