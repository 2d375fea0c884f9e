//! One binding on its own, to pick out the retained messages that it would have taken.

use super::matchers::{Indexes, Matcher};
use super::message::Message;
use super::targets::Union;
use crate::topology::{Edge, ExchangeId, QueueId, Target};
use ringway_ipc::ExchangeType;
use ringway_ipc::shm::frame::Metadata;

/// Ample for the states of one pattern.
const TOPIC_CACHE_BYTES: usize = 256 << 10;

/// Tells the messages that one binding matches from the rest.
pub struct Sieve {
    matcher: Matcher,
    indexes: Indexes,
    reached: Union,
}

impl Sieve {
    /// For a binding of an exchange of this type.
    pub fn new(kind: ExchangeType, edge: &Edge) -> Sieve {
        // Tables are as long as the highest id in them.
        let edge = Edge { source: ExchangeId(0), target: Target::Queue(QueueId(0)), ..edge.clone() };
        let (mut matcher, mut indexes) = (Matcher::new(edge.source, kind), Indexes::new(TOPIC_CACHE_BYTES));
        matcher.bind(&mut indexes, &edge);
        Sieve { matcher, indexes, reached: Union::default() }
    }

    /// Whether the binding takes this message, which comes from a queue.
    pub fn matches(&mut self, metadata: Metadata<'_>) -> bool {
        self.matcher.collect(&mut self.indexes, &Message::queued(metadata), &mut self.reached)
    }
}
