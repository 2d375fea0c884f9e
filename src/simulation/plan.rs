//! What a seed fixes for a whole run: the daemon's settings and the queues' rules.

use crate::settings::{Cores, Limits, Settings};
use crate::topology::{DeadLettering, Overflow, QueueRules};
use fastrand::Rng;
use ringway_ipc::Queue;
use serde_json::{Map, Value, json};
use std::time::Duration;

/// Keys are single words, so both exchanges route by equality.
pub const EXCHANGES: [&str; 2] = ["amq.direct", "amq.topic"];
pub const KEYS: [&str; 4] = ["a", "b", "c", "d"];
/// The model knows a queue by its place here.
pub const QUEUES: [&str; 5] = ["q0", "q1", "q2", "q3", "q4"];
/// Small enough that a queue which keeps the newest never drops one for lack of memory.
pub const MAX_BODY_BYTES: usize = 9000;

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

pub fn one_in(random: &mut Rng, odds: u32) -> bool {
    random.u32(..odds) == 0
}

pub fn known(names: &[&'static str], name: &[u8]) -> &'static str {
    names.iter().find(|known| known.as_bytes() == name).expect("an exchange or key that nobody used")
}

pub fn queue_named(name: &str) -> usize {
    QUEUES.iter().position(|&known| known == name).expect("an unknown queue")
}

/// The definition of a policy.
pub fn any_policy(random: &mut Rng) -> Map<String, Value> {
    let mut terms = [
        ("max-length", json!(pick(random, &[0, 3, 50]))),
        ("max-length-bytes", json!(pick(random, &[500, 50_000]))),
        ("overflow", json!(pick(random, &Overflow::NAMES))),
        ("message-ttl", json!(pick(random, &[0, 50]))),
        ("dead-letter-exchange", json!(pick(random, &EXCHANGES))),
    ];
    random.shuffle(&mut terms);
    terms.into_iter().take(random.usize(1..=3)).map(|(key, value)| (key.into(), value)).collect()
}

pub struct Plan {
    pub random: Rng,
    pub settings: Settings,
    pub queues: Vec<QueuePlan>,
    pub has_tiny_files: bool,
    /// Whether messages have properties. Without them, plain queues stay on their fast path.
    pub has_properties: bool,
    pub has_policies: bool,
    pub has_loans: bool,
    pub persistent_percent: u8,
}

#[derive(Clone, Debug)]
pub struct QueuePlan {
    pub durable: bool,
    pub rules: QueueRules,
}

impl Plan {
    pub fn new(seed: u64) -> Plan {
        let random = &mut Rng::with_seed(seed);
        let limits = Limits {
            max_message_bytes: MAX_BODY_BYTES,
            max_queue_bytes: pick(random, &[20 << 10, 200 << 10, 1 << 30, 1 << 30]),
            max_backlog_bytes: pick(random, &[0, 0, 200 << 10, 2 << 20]),
            max_memory_bytes: 1 << 30,
            min_free_disk_bytes: pick(random, &[0, 16 << 10]),
            max_ring_bytes: pick(random, &[0, 256 << 10, 16 << 20]),
            max_queues: QUEUES.len(),
            ..Limits::default()
        };
        let (routers, data_dir) = (random.usize(1..=3), Some("simulated".into()));
        Plan {
            settings: Settings { routers, data_dir, limits, cores: Cores::Unpinned, ..Settings::default() },
            queues: (0..random.usize(1..=QUEUES.len())).map(|_| QueuePlan::new(random)).collect(),
            has_tiny_files: !one_in(random, 5),
            has_properties: !one_in(random, 3),
            has_policies: one_in(random, 3),
            has_loans: one_in(random, 3),
            persistent_percent: pick(random, &[0, 50, 50, 100]),
            random: random.fork(),
        }
    }
}

impl QueuePlan {
    fn new(random: &mut Rng) -> QueuePlan {
        let (durable, mut rules) = (!one_in(random, 4), QueueRules::default());
        if one_in(random, 4) {
            return QueuePlan { durable, rules };
        }
        rules.message_ttl_ms = one_in(random, 4).then(|| pick(random, &[0, 5, 100, 1000]));
        rules.single_active = one_in(random, 6);
        rules.dead_letter = random.bool().then(|| DeadLettering {
            exchange: pick(random, &EXCHANGES).into(),
            routing_key: random.bool().then(|| pick(random, &KEYS).into()),
        });
        if one_in(random, 5) {
            rules.newest_per_key = random.bool();
            rules.keep_newest = (!rules.newest_per_key || random.bool()).then(|| random.u64(1..=4));
            return QueuePlan { durable, rules };
        }
        rules.max_length = one_in(random, 3).then(|| pick(random, &[0, 1, 5, 40, 300]));
        rules.max_length_bytes = one_in(random, 4).then(|| pick(random, &[100, 10_000, 150_000]));
        rules.overflow = pick(random, &Overflow::NAMES).parse().unwrap();
        rules.max_priority = pick(random, &[0, 0, 0, 1, 3]);
        QueuePlan { durable, rules }
    }

    pub fn declaration(&self, name: &str) -> Queue {
        fn with<T>(queue: Queue, value: Option<T>, set: impl Fn(Queue, T) -> Queue) -> Queue {
            value.into_iter().fold(queue, set)
        }
        let (rules, to) = (&self.rules, self.rules.dead_letter.as_ref());
        let mut queue = Queue { durable: self.durable, ..Queue::new(name) };
        queue = with(queue, rules.message_ttl_ms.map(Duration::from_millis), Queue::message_ttl);
        queue = with(queue, rules.max_length, Queue::max_length);
        queue = with(queue, rules.max_length_bytes, Queue::max_length_bytes);
        queue = with(queue, Some(rules.overflow).filter(|&kind| kind != Overflow::DropHead), Queue::overflow);
        queue = with(queue, to.map(|to| &*to.exchange), Queue::dead_letter_exchange);
        queue = with(queue, to.and_then(|to| to.routing_key.as_deref()), Queue::dead_letter_routing_key);
        queue = with(queue, Some(rules.max_priority).filter(|&highest| highest > 0), Queue::max_priority);
        queue = with(queue, rules.keep_newest, Queue::keep_newest);
        queue = if rules.newest_per_key { queue.newest_per_key() } else { queue };
        if rules.single_active { queue.single_active_consumer() } else { queue }
    }
}
