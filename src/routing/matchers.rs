//! One hop: which of an exchange's bindings take a message.

use super::byte_map::ByteMap;
use super::headers::HeadersIndex;
use super::message::Message;
use super::targets::{TargetSet, Targets, Union};
use super::topic::TopicIndex;
use crate::topology::{Edge, ExchangeId};
use ringway_ipc::ExchangeType;

/// An exchange's bindings, unless they are in the index that its type shares.
pub enum Matcher {
    Direct(ByteMap<TargetSet>),
    Fanout(TargetSet),
    Topic(ExchangeId),
    Headers(ExchangeId),
}

/// What the exchanges of a type share.
pub struct Indexes {
    pub topic: TopicIndex,
    headers: HeadersIndex,
    /// Indexes that have emptied. A large one is slow to free.
    pub litter: Vec<Box<dyn Send>>,
}

impl Indexes {
    pub fn new(max_topic_cache_bytes: usize) -> Indexes {
        Indexes { topic: TopicIndex::new(max_topic_cache_bytes), headers: HeadersIndex::default(), litter: Vec::new() }
    }
}

impl Matcher {
    pub fn new(exchange: ExchangeId, kind: ExchangeType) -> Matcher {
        match kind {
            ExchangeType::Direct => Matcher::Direct(ByteMap::default()),
            ExchangeType::Fanout => Matcher::Fanout(TargetSet::Empty),
            ExchangeType::Topic => Matcher::Topic(exchange),
            ExchangeType::Headers => Matcher::Headers(exchange),
        }
    }

    pub fn bind(&mut self, indexes: &mut Indexes, edge: &Edge) {
        match self {
            Matcher::Direct(keys) => keys.get_or_insert_with((*edge.key).into(), TargetSet::default).add(edge.target),
            Matcher::Fanout(targets) => targets.add(edge.target),
            Matcher::Topic(_) => indexes.topic.bind(edge),
            Matcher::Headers(_) => indexes.headers.bind(edge),
        }
    }

    pub fn unbind(&mut self, indexes: &mut Indexes, edge: &Edge) {
        match self {
            Matcher::Direct(keys) => {
                let key = (*edge.key).into();
                let targets = keys.get_or_insert_with(key, TargetSet::default);
                targets.remove(edge.target);
                if targets.is_empty() {
                    keys.remove(key);
                }
            }
            Matcher::Fanout(targets) => targets.remove(edge.target),
            Matcher::Topic(_) => {
                indexes.topic.unbind(edge);
                if let Some(emptied) = indexes.topic.take_if_empty() {
                    indexes.litter.push(Box::new(emptied));
                }
            }
            Matcher::Headers(_) => {
                indexes.headers.unbind(edge);
                if indexes.headers.is_empty() {
                    indexes.litter.push(Box::new(std::mem::take(&mut indexes.headers)));
                }
            }
        }
    }

    /// The targets for one routing key.
    #[inline(always)]
    pub fn targets<'a>(&'a self, indexes: &'a mut Indexes, key: &[u8], headers: &[u8]) -> Targets<'a> {
        match self {
            Matcher::Direct(keys) => keys.get(key.into()).map(TargetSet::view).unwrap_or_default(),
            Matcher::Fanout(targets) => targets.view(),
            Matcher::Topic(exchange) => indexes.topic.targets(*exchange, key),
            Matcher::Headers(exchange) => indexes.headers.targets(*exchange, headers),
        }
    }

    /// Adds the targets for all of a message's keys to `reached`, and says whether there were any.
    pub fn collect(&self, indexes: &mut Indexes, message: &Message<'_>, reached: &mut Union) -> bool {
        let mut add = |key| {
            let targets = self.targets(indexes, key, message.headers);
            reached.add(targets);
            !targets.is_empty()
        };
        if message.has_copies && matches!(self, Matcher::Direct(_) | Matcher::Topic(_)) {
            message.keys().fold(false, |matched, key| add(key) | matched)
        } else {
            add(message.key)
        }
    }
}
