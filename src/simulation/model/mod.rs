//! What the daemon must hold, kept in plain maps, one message at a time.
//!
//! The model does not choose when things happen or whose turn it is. It is told each event, fails
//! unless the rules allow it, and keeps its own counts.

mod durability;
mod holder;
mod queue;
mod transit;

pub use durability::{Ending, Place};
pub use holder::{Holder, Standing};
pub use queue::Queue;
pub use transit::{Binding, Due, Source};

use super::Reached;
use super::letter::Letter;
use crate::queue::witness::Event;
use crate::router::HandleId;
use crate::topology::QueueId;
use durability::Durability;
use std::collections::BTreeMap;
use std::rc::Rc;
use transit::Transit;

/// One queue's copy of a message.
#[derive(Clone, Debug)]
pub struct Item {
    pub letter: Rc<Letter>,
    /// The earliest time at which it may expire.
    deadline: Option<u64>,
    redelivered: Due,
    /// Whether a newer message has replaced it while a consumer holds it.
    is_replaced: bool,
    /// Where it and the messages that it is the dead letter of were stored. `None` unless all were.
    homes: Option<Vec<Place>>,
}

/// What became of a published message.
#[derive(Default)]
pub struct Fate {
    pub publisher: HandleId,
    pub was_routed: bool,
    pub was_refused: bool,
    /// Whether it came to a durable queue, to be stored, after the store had failed.
    pub is_doomed: bool,
    pub is_confirmed: bool,
}

/// All that the queues share.
#[derive(Default)]
pub struct Commons {
    pub now_ms: u64,
    pub has_store_failed: bool,
    /// By the letters' ids.
    pub fates: Vec<Fate>,
    pub transit: Transit,
    pub durability: Durability,
    pub reached: Reached,
}

impl Commons {
    pub fn reach(&mut self, what: &'static str) {
        *self.reached.entry(what).or_default() += 1;
    }
}

#[derive(Default)]
pub struct Model {
    pub queues: BTreeMap<usize, Queue>,
    pub commons: Commons,
    /// How many it has followed.
    pub events: usize,
}

impl Model {
    pub fn publish(&mut self, publisher: HandleId, letter: Letter) {
        assert_eq!(letter.id as usize, self.commons.fates.len());
        self.commons.fates.push(Fate { publisher, ..Fate::default() });
        self.commons.transit.send(Source::Publisher(publisher), letter, Some(Vec::new()));
    }

    pub fn holder(&mut self, consumer: HandleId) -> &mut Holder {
        self.queues.values_mut().find_map(|queue| queue.holders.get_mut(&consumer)).unwrap()
    }

    pub fn follow(&mut self, mut events: Vec<Event>) {
        self.events += events.len();
        for index in 0..events.len() {
            if matches!(events[index], Event::Passed(..)) {
                events.swap(index - 1, index);
            }
        }
        events.into_iter().for_each(|event| self.judge(event));
        self.queues.values().for_each(|queue| assert!(queue.offered.is_empty(), "{} lost a message", queue.name()));
    }

    fn judge(&mut self, event: Event) {
        let has_id = |queue: &Queue, id: QueueId| queue.id == Some(id);
        let concerns = |queue: &&mut Queue| match event {
            Event::Offered(id, _) | Event::Passed(id, _) | Event::Refused(id, _) => has_id(queue, id),
            Event::Discarded(id, ..) | Event::Ruled(id, _) | Event::Restored(id, _) | Event::Purged(id) => {
                has_id(queue, id)
            }
            Event::Given(id, _) | Event::Released(id, _) | Event::Judged(id, _) | Event::Closed(id) => {
                queue.holders.contains_key(&id)
            }
        };
        // A publisher's ring of returns belongs to no queue.
        let (Some(queue), commons) = (self.queues.values_mut().find(concerns), &mut self.commons) else { return };
        match event {
            Event::Offered(_, held) | Event::Passed(_, held) => {
                Letter::read(held.parcel()).for_each(|letter| queue.offer(&letter, commons));
            }
            Event::Refused(_, count) => queue.take_all_but(count, commons),
            Event::Given(consumer, count) => (0..count).for_each(|_| queue.give(consumer, commons)),
            Event::Released(consumer, tag) => queue.release(consumer, tag, commons),
            Event::Judged(consumer, verdict) => queue.obey(consumer, verdict, commons),
            Event::Closed(consumer) => queue.detach(consumer, commons),
            Event::Discarded(_, stamp, count, death) => {
                (0..count).for_each(|index| queue.discard(stamp.after(index).into(), death, commons));
            }
            Event::Restored(_, stamp) => queue.restore(stamp.into(), commons),
            Event::Purged(_) => queue.purge(commons),
            Event::Ruled(_, rules) => {
                queue.set_rules(&rules);
                commons.transit.complete_import();
            }
        }
        queue.unblock();
    }
}
