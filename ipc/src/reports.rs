//! What the daemon tells about itself.

use crate::declarations::{Binding, Destination, Exchange, ExchangeType, Queue};
use rkyv::{Archive, Deserialize, Serialize};

/// A queue's message counts. `routed = settled + ready + in_flight + purged`, always.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct QueueCounts {
    /// All that ever entered the queue.
    pub routed: u64,
    /// Those that a consumer is done with.
    pub settled: u64,
    /// Those in the backlog, waiting for a consumer.
    pub ready: u64,
    /// Those in a consumer's ring.
    pub in_flight: u64,
    /// Those removed by a purge.
    pub purged: u64,
    /// The number of consumers.
    pub consumers: u64,
    /// The memory that the backlog takes.
    pub backlog_bytes: u64,
    /// Whether it holds back its publishers.
    pub full: bool,
}

impl QueueCounts {
    /// The messages that the queue holds: ready or in flight.
    pub fn messages(&self) -> u64 {
        self.ready + self.in_flight
    }
}

/// A queue and its state.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct QueueStatus {
    /// As it was declared.
    pub queue: Queue,
    /// The router that it lives on, counted from 0.
    pub router: u32,
    /// Its messages and consumers.
    pub counts: QueueCounts,
}

/// An exchange and its state.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct ExchangeStatus {
    /// As it was declared.
    pub exchange: Exchange,
    /// The number of its outgoing bindings.
    pub bindings: u64,
    /// The messages published to it that reached no queue.
    pub unroutable: u64,
}

/// A connection to the daemon.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct ClientStatus {
    /// Unique while the daemon runs.
    pub id: u64,
    /// What it calls itself.
    pub name: String,
    /// Its process, if the daemon can see it.
    pub pid: Option<u32>,
    /// Its virtual host.
    pub vhost: String,
    /// The number of its open publishers.
    pub publishers: u64,
    /// The queues that it consumes.
    pub consuming: Vec<String>,
    /// The full queues that hold its publishers back.
    pub blocked_by: Vec<String>,
}

/// The outcome of importing definitions.
#[derive(Clone, Default, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct ImportReport {
    /// The exchanges of the file that now exist.
    pub exchanges: u64,
    /// Likewise its queues.
    pub queues: u64,
    /// Likewise its bindings.
    pub bindings: u64,
    /// Each thing that was skipped or is not enforced.
    pub warnings: Vec<String>,
}

/// The way that a message would take.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Explanation {
    /// The exchanges that it would visit, each once, starting with the one it is published to.
    pub hops: Vec<Hop>,
    /// The queues that it would reach, in name order.
    pub queues: Vec<String>,
}

/// What one exchange would do with a message.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Hop {
    /// Its name.
    pub exchange: String,
    /// Its type.
    pub kind: ExchangeType,
    /// The bindings that match.
    pub matched: Vec<Binding>,
    /// The alternate exchange that takes the message, if none match.
    pub alternate: Option<Destination>,
    /// If the message reaches no queue at all: the bindings that come closest, best first.
    pub near_misses: Vec<NearMiss>,
}

/// A binding that almost matches.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct NearMiss {
    /// The binding.
    pub binding: Binding,
    /// What stands in the way.
    pub reason: String,
}
