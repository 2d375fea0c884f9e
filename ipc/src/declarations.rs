//! Exchanges, queues and bindings, as they are declared.

use crate::error::Refusal;
use crate::table::Table;
use rkyv::{Archive, Deserialize, Serialize};
use std::{fmt, str::FromStr};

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
    /// Recorded, compared on redeclaring, and exported.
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
}

impl From<(&str, ExchangeType)> for Exchange {
    fn from((name, kind): (&str, ExchangeType)) -> Exchange {
        Exchange::new(name, kind)
    }
}

/// A queue to declare.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Queue {
    /// At most 255 bytes. Names that start with `amq.` are reserved.
    pub name: String,
    /// Recorded, compared on redeclaring, and exported.
    pub durable: bool,
    /// Delete it, with its messages, when its last consumer goes.
    pub auto_delete: bool,
    /// RabbitMQ's `x-` arguments.
    pub arguments: Table,
}

impl Queue {
    /// A durable queue with no other options.
    pub fn new(name: impl Into<String>) -> Queue {
        Queue { name: name.into(), durable: true, auto_delete: false, arguments: Table::new() }
    }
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
