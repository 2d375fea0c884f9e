//! The rules of a queue, and how its arguments and its policies combine to give them.

use super::arguments::{self, is_set};
use ringway_ipc::{Overflow, Table};
use std::sync::{Arc, LazyLock};

/// All that makes a queue differ from a plain one.
#[derive(Clone, Default, PartialEq, Eq, Debug)]
pub struct QueueRules {
    /// How long a message may wait: at most ten years.
    pub message_ttl_ms: Option<u64>,
    /// How long the queue may be unused before it is deleted: at most ten years.
    pub expires_ms: Option<u64>,
    /// The most messages that may wait.
    pub max_length: Option<u64>,
    /// The most bytes that their bodies may take.
    pub max_length_bytes: Option<u64>,
    /// What happens at those limits.
    pub overflow: Overflow,
    /// Where messages go that are rejected, expire or overflow.
    pub dead_letter: Option<DeadLettering>,
    /// The highest priority, or 0 if this is not a priority queue.
    pub max_priority: u8,
    /// Only one consumer at a time gets messages.
    pub single_active: bool,
    /// Only this many of the newest messages stay: 1 or more. With it, there are no priorities and no other overflow.
    pub keep_newest: Option<u64>,
    /// Only the newest message of each routing key stays. With it, there are no priorities and no other overflow.
    pub newest_per_key: bool,
}

/// Where a queue's dead letters go.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct DeadLettering {
    /// It need not exist. `""` is the default exchange.
    pub exchange: Arc<str>,
    /// Replaces all of a message's own keys.
    pub routing_key: Option<Arc<str>>,
}

static NO_RULES: LazyLock<Arc<QueueRules>> = LazyLock::new(Arc::default);

impl QueueRules {
    /// The rules of a queue with these checked arguments, whose policies come to `policies`.
    pub(super) fn new(arguments: &Table, policies: Terms) -> Arc<QueueRules> {
        let terms = Terms::read(arguments).over(policies);
        let keep_newest = number(arguments, arguments::KEEP_NEWEST);
        let newest_per_key = is_set(arguments, arguments::NEWEST_PER_KEY);
        let routing_key = terms.dead_letter_key;
        let rules = QueueRules {
            message_ttl_ms: terms.message_ttl_ms,
            expires_ms: terms.expires_ms,
            max_length: terms.max_length,
            max_length_bytes: terms.max_length_bytes,
            overflow: terms.overflow.filter(|_| keep_newest.is_none() && !newest_per_key).unwrap_or_default(),
            dead_letter: terms.dead_letter_exchange.map(|exchange| DeadLettering { exchange, routing_key }),
            max_priority: number(arguments, arguments::MAX_PRIORITY).unwrap_or(0) as u8,
            single_active: is_set(arguments, arguments::SINGLE_ACTIVE),
            keep_newest,
            newest_per_key,
        };
        if rules == **NO_RULES { NO_RULES.clone() } else { Arc::new(rules) }
    }
}

/// The rules that policies can set as well as arguments.
#[derive(Clone, Default)]
pub(super) struct Terms {
    message_ttl_ms: Option<u64>,
    expires_ms: Option<u64>,
    max_length: Option<u64>,
    max_length_bytes: Option<u64>,
    overflow: Option<Overflow>,
    dead_letter_exchange: Option<Arc<str>>,
    dead_letter_key: Option<Arc<str>>,
    pub router: Option<u64>,
}

impl Terms {
    pub fn read(arguments: &Table) -> Terms {
        let text = |key| Some(Arc::<str>::from(arguments.get(key)?.as_str()?));
        Terms {
            message_ttl_ms: number(arguments, arguments::MESSAGE_TTL),
            expires_ms: number(arguments, arguments::EXPIRES),
            max_length: number(arguments, arguments::MAX_LENGTH),
            max_length_bytes: number(arguments, arguments::MAX_LENGTH_BYTES),
            overflow: text(arguments::OVERFLOW).and_then(|name| name.parse().ok()),
            dead_letter_exchange: text(arguments::DEAD_LETTER_EXCHANGE),
            dead_letter_key: text(arguments::DEAD_LETTER_KEY),
            router: number(arguments, arguments::ROUTER),
        }
    }

    /// Of two limits the lower counts. Of two other values, this one's does.
    pub fn over(self, weaker: Terms) -> Terms {
        let lower = |first: Option<u64>, second| first.into_iter().chain(second).min();
        Terms {
            message_ttl_ms: lower(self.message_ttl_ms, weaker.message_ttl_ms),
            expires_ms: lower(self.expires_ms, weaker.expires_ms),
            max_length: lower(self.max_length, weaker.max_length),
            max_length_bytes: lower(self.max_length_bytes, weaker.max_length_bytes),
            overflow: self.overflow.or(weaker.overflow),
            dead_letter_exchange: self.dead_letter_exchange.or(weaker.dead_letter_exchange),
            dead_letter_key: self.dead_letter_key.or(weaker.dead_letter_key),
            router: self.router.or(weaker.router),
        }
    }

    /// Just the limits on the age, number and size of messages.
    pub fn limits_only(self) -> Terms {
        let Terms { message_ttl_ms, max_length, max_length_bytes, .. } = self;
        Terms { message_ttl_ms, max_length, max_length_bytes, ..Terms::default() }
    }
}

fn number(arguments: &Table, key: &str) -> Option<u64> {
    arguments.get(key)?.as_integer()?.try_into().ok()
}
