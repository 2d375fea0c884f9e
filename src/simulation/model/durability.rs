//! What must be on the disk after the daemon has ended, and what must not.

use super::queue::Position;
use super::{Due, Item, Model, Queue};
use crate::simulation::plan::QueuePlan;
use crate::simulation::survey::Survey;
use crate::store::LogId;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A log, and a sequence number in it.
pub type Place = (LogId, u64);

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Ending {
    /// A clean stop that reported no error.
    Stop,
    Kill,
    PowerCut,
}

#[derive(Default)]
pub struct Durability {
    /// All that a start may find.
    pub stored: BTreeMap<Place, Item>,
    /// Those of them that had left their queue when all was last written. Only a power cut brings them back.
    buried: BTreeSet<Place>,
    /// Those that a consumer has been given.
    pub dealt: BTreeSet<Place>,
    /// Those that have a dead letter. They stay until it is safe.
    pub dead: BTreeSet<Place>,
    /// What the last purge took.
    pub purged: Vec<Place>,
}

impl Model {
    fn present(&self) -> BTreeMap<Place, &Item> {
        let items =
            self.queues.values().map(|queue| queue.items().map(|(position, item)| (queue.place(position), item)));
        items.flatten().collect()
    }

    /// The daemon is at rest, and its disk has room.
    pub fn note_all_written(&mut self) {
        let present = self.present();
        let gone = self.commons.durability.stored.keys().filter(|place| !present.contains_key(place));
        self.commons.durability.buried = gone.copied().collect();
    }

    /// The last purge is on disk.
    pub fn note_purge_synced(&mut self) {
        let Durability { stored, purged, .. } = &mut self.commons.durability;
        purged.iter().for_each(|place| drop(stored.remove(place)));
    }

    /// Fails if a message is missing that was promised to last. A dead letter may be found as its original instead.
    fn check_survivors(&self, ending: Ending, survey: &Survey) {
        let is_durable = |queue| self.queues.get(&queue).is_some_and(|queue| queue.durable);
        let trips = self.commons.transit.trips().filter(|trip| {
            !trip.letter.deaths.is_empty()
                && (0..).zip(trip.due).any(|(queue, due)| due == Due::Yes && is_durable(queue))
        });
        let items = self.queues.values().flat_map(Queue::items).map(|(_, item)| (&item.letter, &item.homes));
        for (letter, homes) in items.chain(trips.map(|trip| (&trip.letter, &trip.homes))) {
            let Some(homes) = homes else { continue };
            let is_promised = ending == Ending::Stop || self.commons.fates[letter.id as usize].is_confirmed;
            let is_deleted = |(log, _): &Place| self.queues.values().all(|queue| queue.store_id != log.queue);
            let is_excused = homes.iter().any(|home| survey.letters.contains_key(home) || is_deleted(home));
            assert!(!is_promised || is_excused, "{letter:?}, stored at {homes:?}, is lost");
        }
    }

    /// Checks what the next start finds, and starts from that. `has_marks` if a stop could say what was seen.
    pub fn recover(&mut self, ending: Ending, has_marks: bool, survey: &Survey, plans: &[QueuePlan]) {
        self.check_survivors(ending, survey);
        let (before, present) = (&self.commons.durability, self.present());
        let mut queues = BTreeMap::new();
        let mut stored = BTreeMap::new();
        for (&index, &store_id) in &survey.queues {
            let mut queue = Queue::new(index, store_id, plans[index].clone());
            let logs = survey.logs.iter().filter(|found| found.log.queue == store_id);
            queue.next_sequences = logs.map(|found| (found.log.priority, found.next_sequence)).collect();
            for (place @ (log, sequence), letter) in survey.letters.iter().filter(|((log, _), _)| log.queue == store_id)
            {
                let item = before.stored.get(place).unwrap_or_else(|| panic!("{letter:?} appeared at {place:?}"));
                assert_eq!(*letter, *item.letter, "the message at {place:?}");
                let may_return = match ending {
                    Ending::Stop if item.homes.is_some() && !before.dead.contains(place) => present.contains_key(place),
                    Ending::Stop | Ending::Kill => !before.buried.contains(place),
                    Ending::PowerCut => true,
                };
                assert!(may_return, "{letter:?} has come back to {place:?}");
                let redelivered = match present.get(place) {
                    _ if before.dealt.contains(place) => Due::Yes,
                    Some(item) if has_marks && !queue.keeps_newest() => item.redelivered,
                    Some(Item { redelivered: Due::Yes, .. }) => Due::Yes,
                    _ => Due::Maybe,
                };
                let item = Item { redelivered, homes: item.homes.as_ref().map(|_| vec![*place]), ..item.clone() };
                queue.ready.insert(Position(Reverse(log.priority), *sequence), item.clone());
                stored.insert(*place, item);
            }
            queue.counts.routed = queue.ready.len() as u64;
            queue.unrestored = queue.ready.keys().copied().filter(|_| queue.keeps_newest()).collect();
            queues.insert(index, queue);
        }
        self.queues = queues;
        self.commons.durability = Durability { stored, ..Durability::default() };
        self.commons.transit = Default::default();
        self.commons.has_store_failed = false;
    }
}
