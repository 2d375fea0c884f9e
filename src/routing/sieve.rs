//! A queue's new bindings on their own, to pick out the retained messages that they would have taken.

use super::Tables;
use super::matchers::{Indexes, Matcher};
use super::message::Message;
use super::targets::Union;
use crate::topology::{Edge, ExchangeId, QueueId, Target};
use ringway_ipc::ExchangeType;
use ringway_ipc::shm::frame::Metadata;

/// Ample for the states of a few patterns.
const TOPIC_CACHE_BYTES: usize = 256 << 10;

/// Tells the messages that new bindings from one exchange bring to one queue from the rest.
pub struct Sieve {
    exchange: ExchangeId,
    queue: QueueId,
    matcher: Matcher,
    indexes: Indexes,
    reached: Union,
}

impl Sieve {
    /// For `edges`, which all lead from `exchange`, of this type, to `queue`.
    pub fn new(exchange: ExchangeId, kind: ExchangeType, queue: QueueId, edges: &[&Edge]) -> Sieve {
        // Tables are as long as the highest id in them.
        let (source, target) = (ExchangeId(0), Target::Queue(QueueId(0)));
        let (mut matcher, mut indexes) = (Matcher::new(source, kind), Indexes::new(TOPIC_CACHE_BYTES));
        edges.iter().for_each(|&edge| matcher.bind(&mut indexes, &Edge { source, target, ..edge.clone() }));
        Sieve { exchange, queue, matcher, indexes, reached: Union::default() }
    }

    /// Whether the new bindings take this message, which comes from a queue. One that an older binding
    /// in `before` takes does not count, as the queue has had it.
    pub fn matches(&mut self, metadata: Metadata<'_>, before: &mut Tables) -> bool {
        let message = Message::queued(metadata);
        self.matcher.collect(&mut self.indexes, &message, &mut self.reached)
            && !before.binds(self.exchange, self.queue, &message)
    }
}
