//! The steps by which the routers' tables follow the topology.
//!
//! Ids are small, dense and daemon-wide. One is reused only by a later operation than the one that
//! freed it, and by then every router has applied the removal. A binding is always removed before
//! its source or its target, and everything in a virtual host before the virtual host.

use super::QueueRules;
use ringway_ipc::{ExchangeType, Table};
use std::sync::Arc;

/// Names a virtual host.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct VhostId(pub u32);

/// Names an exchange.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct ExchangeId(pub u32);

/// Names a queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct QueueId(pub u32);

/// Where a binding leads.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
#[allow(missing_docs)]
pub enum Target {
    Queue(QueueId),
    Exchange(ExchangeId),
}

/// A binding whose ends are known to exist. All four fields make up its identity.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct Edge {
    /// The exchange that it belongs to.
    pub source: ExchangeId,
    /// Where it leads.
    pub target: Target,
    /// The routing key or pattern: at most 255 bytes.
    pub key: Box<str>,
    /// Well formed and sorted by key. On a headers exchange, `x-match` is absent or valid.
    pub arguments: Table,
}

/// One step.
#[derive(Clone, PartialEq, Eq, Debug)]
#[allow(missing_docs)]
pub enum Change {
    /// The name `""` adds the default exchange, which routes to the queue that the key names.
    AddExchange {
        id: ExchangeId,
        vhost: VhostId,
        name: Arc<str>,
        kind: ExchangeType,
        internal: bool,
    },
    /// By name, as the alternate exchange may come and go. It is never the default exchange.
    SetAlternate {
        id: ExchangeId,
        alternate: Option<Arc<str>>,
    },
    /// All that visits the exchange also goes to this queue. It comes once, and the queue outlives the exchange.
    SetRetainer {
        id: ExchangeId,
        queue: QueueId,
    },
    RemoveExchange(ExchangeId),
    AddQueue {
        id: QueueId,
        vhost: VhostId,
        name: Arc<str>,
        rules: Arc<QueueRules>,
        /// Names its files. Unlike `id`, it outlasts a restart and is never reused.
        store_id: u64,
        /// Declared durable, and not exclusive.
        durable: bool,
    },
    /// Policies have changed the rules of a queue that exists.
    SetQueueRules {
        id: QueueId,
        rules: Arc<QueueRules>,
    },
    RemoveQueue {
        id: QueueId,
        vhost: VhostId,
        name: Arc<str>,
    },
    /// Never repeats a binding that exists.
    Bind(Arc<Edge>),
    /// Only of a binding that exists.
    Unbind(Arc<Edge>),
}
