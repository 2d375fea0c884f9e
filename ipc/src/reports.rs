//! What the daemon tells about itself.

use crate::consume_options::ConsumeOptions;
use crate::declarations::{Binding, Destination, Exchange, ExchangeType, Queue};
use rkyv::{Archive, Deserialize, Serialize};
use std::fmt;

/// A queue's message counts since the daemon started. `routed = settled + ready + in_flight + dropped()`, always.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct QueueCounts {
    /// All that entered the queue, or were found in it at the start.
    pub routed: u64,
    /// Those that a consumer acknowledged.
    pub settled: u64,
    /// Those in the backlog, waiting for a consumer.
    pub ready: u64,
    /// Those that a consumer has been given, and has not settled.
    pub in_flight: u64,
    /// Those removed by a purge.
    pub purged: u64,
    /// Those whose time to live ran out.
    pub expired: u64,
    /// Those dropped from the head for a length limit.
    pub overflowed: u64,
    /// Those that a consumer rejected.
    pub rejected: u64,
    /// Those that a newer message replaced.
    pub superseded: u64,
    /// Those that never entered, because the overflow is `reject-publish`.
    pub refused: u64,
    /// The number of consumers.
    pub consumers: u64,
    /// The memory that the backlog takes.
    pub backlog_bytes: u64,
    /// The size of the backlog that is on disk alone.
    pub disk_bytes: u64,
    /// Why it holds back its publishers, if it does.
    pub full: Option<Fullness>,
}

impl QueueCounts {
    /// The messages that the queue holds: ready or in flight.
    pub fn messages(&self) -> u64 {
        self.ready + self.in_flight
    }

    /// The messages that left by a purge, a rejection or a rule of the queue. Dead letters are among them.
    pub fn dropped(&self) -> u64 {
        self.purged + self.expired + self.overflowed + self.rejected + self.superseded
    }
}

/// Why a queue holds back its publishers.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub enum Fullness {
    /// It is at its length limit, and its overflow is `block`.
    Limit,
    /// Its backlog is over `--max-queue-bytes`.
    Quota,
    /// It needs the disk, which has less than `--min-free-disk-bytes` free.
    DiskSpace,
    /// It needs the disk, which is slower than its publishers.
    DiskSpeed,
    /// A queue that takes its dead letters is full.
    DeadLetters,
}

impl Fullness {
    /// A word for tables and JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Fullness::Limit => "limit",
            Fullness::Quota => "quota",
            Fullness::DiskSpace => "disk-space",
            Fullness::DiskSpeed => "disk-speed",
            Fullness::DeadLetters => "dead-letters",
        }
    }
}

/// A full queue that holds back a publisher. It prints as the cause and the remedy.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Blockage {
    /// The queue's name.
    pub queue: String,
    /// Why it is full.
    pub reason: Fullness,
}

impl fmt::Display for Blockage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match self.reason {
            Fullness::Limit => "is at its length limit: consume from it, purge it, or raise the limit",
            Fullness::Quota => "is full: consume from it, purge it, or raise --max-queue-bytes",
            Fullness::DiskSpace => "needs the data directory's disk, which is nearly full: consume, or free some space",
            Fullness::DiskSpeed => "waits for the data directory's disk: publish more slowly, or use a quicker disk",
            Fullness::DeadLetters => "sends its dead letters to a full queue: consume from that one",
        };
        write!(formatter, "queue {:?} {advice}", self.queue)
    }
}

/// A queue and its state.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct QueueStatus {
    /// As it was declared.
    pub queue: Queue,
    /// The policy that applies to it.
    pub policy: Option<String>,
    /// The operator policy that applies to it.
    pub operator_policy: Option<String>,
    /// The router that it lives on, counted from 0.
    pub router: u32,
    /// Its messages.
    pub counts: QueueCounts,
    /// Its consumers, and the getters and cancelled consumers that still hold messages.
    pub consumers: Vec<ConsumerStatus>,
}

/// One consumer of a queue.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct ConsumerStatus {
    /// The id of its connection.
    pub client: u64,
    /// What that calls itself.
    pub name: String,
    /// Its process, if the daemon can see it.
    pub pid: Option<u32>,
    /// What it asked for.
    pub options: ConsumeOptions,
    /// False for a getter, for a cancelled consumer, and for one that waits behind a single active one.
    pub active: bool,
    /// The messages that it has been given, and has not settled.
    pub in_flight: u64,
    /// Those that it has settled, one way or another.
    pub settled: u64,
}

/// A queue that has been declared.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct DeclaredQueue {
    /// Its name, which the daemon chose if it was declared without one.
    pub name: String,
    /// A sentence for each argument that is recorded but not enforced.
    pub warnings: Vec<String>,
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
    /// The router of each, oldest first.
    pub publisher_routers: Vec<u32>,
    /// The queues that it consumes.
    pub consuming: Vec<String>,
    /// The full queues that hold its publishers back.
    pub blocked_by: Vec<Blockage>,
}

/// One of the daemon's router threads.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct RouterStatus {
    /// The core that it is pinned to.
    pub core: Option<u32>,
    /// The number of publishers that it reads.
    pub publishers: u64,
    /// The longest that a call, such as a bind or a deletion, has kept it from routing. This is its own
    /// processor time, or the time that passed if the call made it stand still.
    pub longest_pause: std::time::Duration,
    /// The same since this connection last asked.
    pub recent_pause: std::time::Duration,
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
