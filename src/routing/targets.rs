//! Sets of queues and exchanges.

use super::split_map::SplitMap;
use crate::topology::{ExchangeId, QueueId, Target};
use std::slice;

/// Where some bindings lead. Neither list repeats an id.
#[derive(Clone, Copy, Default)]
pub struct Targets<'a> {
    pub queues: &'a [QueueId],
    pub exchanges: &'a [ExchangeId],
}

impl Targets<'_> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.exchanges.is_empty()
    }
}

/// The targets of the bindings that match the same messages. Each is counted, as bindings that
/// differ only in what their exchange ignores may share one.
#[derive(Default)]
pub enum TargetSet {
    #[default]
    Empty,
    Queue(QueueId),
    Exchange(ExchangeId),
    Many(Box<Many>),
}

const _: () = assert!(size_of::<TargetSet>() == 16);

#[derive(Default)]
pub struct Many {
    queues: Vec<QueueId>,
    exchanges: Vec<ExchangeId>,
    places: SplitMap<Target, Place>,
}

struct Place {
    /// In `queues` or `exchanges`.
    index: u32,
    bindings: u32,
}

impl TargetSet {
    #[inline(always)]
    pub fn view(&self) -> Targets<'_> {
        match self {
            TargetSet::Empty => Targets::default(),
            TargetSet::Queue(queue) => Targets { queues: slice::from_ref(queue), exchanges: &[] },
            TargetSet::Exchange(exchange) => Targets { queues: &[], exchanges: slice::from_ref(exchange) },
            TargetSet::Many(many) => Targets { queues: &many.queues, exchanges: &many.exchanges },
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self, TargetSet::Empty)
    }

    pub fn add(&mut self, target: Target) {
        *self = match (&mut *self, target) {
            (TargetSet::Many(many), _) => return many.add(target),
            (TargetSet::Empty, Target::Queue(queue)) => TargetSet::Queue(queue),
            (TargetSet::Empty, Target::Exchange(exchange)) => TargetSet::Exchange(exchange),
            (TargetSet::Queue(first), _) => TargetSet::pair(Target::Queue(*first), target),
            (TargetSet::Exchange(first), _) => TargetSet::pair(Target::Exchange(*first), target),
        };
    }

    fn pair(first: Target, second: Target) -> TargetSet {
        let mut many = Box::<Many>::default();
        many.add(first);
        many.add(second);
        TargetSet::Many(many)
    }

    /// Undoes one [`TargetSet::add`].
    pub fn remove(&mut self, target: Target) {
        if let TargetSet::Many(many) = self {
            many.remove(target);
            if many.places.len() > 0 {
                return;
            }
        }
        *self = TargetSet::Empty;
    }
}

impl Many {
    fn add(&mut self, target: Target) {
        let place = self.places.get_or_insert_with(target, || {
            let index = match target {
                Target::Queue(queue) => push(&mut self.queues, queue),
                Target::Exchange(exchange) => push(&mut self.exchanges, exchange),
            };
            Place { index, bindings: 0 }
        });
        place.bindings += 1;
    }

    fn remove(&mut self, target: Target) {
        let place = self.places.get_mut(&target).expect("only what was added is removed");
        place.bindings -= 1;
        if place.bindings > 0 {
            return;
        }
        let index = place.index;
        self.places.remove(&target);
        let moved = match target {
            Target::Queue(_) => fill_gap(&mut self.queues, index).map(Target::Queue),
            Target::Exchange(_) => fill_gap(&mut self.exchanges, index).map(Target::Exchange),
        };
        if let Some(place) = moved.and_then(|moved| self.places.get_mut(&moved)) {
            place.index = index;
        }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> u32 {
    list.push(item);
    list.len() as u32 - 1
}

/// Removes an item, and returns the one that took its place.
fn fill_gap<T: Copy>(list: &mut Vec<T>, index: u32) -> Option<T> {
    list.swap_remove(index as usize);
    list.get(index as usize).copied()
}

/// Merges targets in the order of their first appearance. Clearing it takes constant time.
#[derive(Default)]
pub struct Union {
    queues: Distinct<QueueId>,
    exchanges: Distinct<ExchangeId>,
}

impl Union {
    #[inline]
    pub fn clear(&mut self) {
        self.queues.items.clear();
        self.exchanges.items.clear();
    }

    #[inline]
    pub fn add(&mut self, targets: Targets<'_>) {
        targets.queues.iter().for_each(|&queue| self.add_queue(queue));
        targets.exchanges.iter().for_each(|&exchange| self.add_exchange(exchange));
    }

    #[inline]
    pub fn add_queue(&mut self, queue: QueueId) {
        self.queues.add(queue, queue.0);
    }

    #[inline]
    pub fn add_exchange(&mut self, exchange: ExchangeId) {
        self.exchanges.add(exchange, exchange.0);
    }

    #[inline]
    pub fn view(&self) -> Targets<'_> {
        Targets { queues: &self.queues.items, exchanges: &self.exchanges.items }
    }

    /// All that is in `sets`. A lone set is not copied.
    #[inline]
    pub fn of<'a>(&'a mut self, sets: impl Iterator<Item = &'a TargetSet>) -> Targets<'a> {
        let mut sets = sets.filter(|set| !set.is_empty());
        let Some(first) = sets.next() else { return Targets::default() };
        let Some(second) = sets.next() else { return first.view() };
        self.clear();
        [first, second].into_iter().chain(sets).for_each(|set| self.add(set.view()));
        self.view()
    }
}

/// A sparse set: an item is present if `items` holds it where `places` says.
struct Distinct<T> {
    items: Vec<T>,
    places: Vec<u32>,
}

impl<T> Default for Distinct<T> {
    fn default() -> Distinct<T> {
        Distinct { items: Vec::new(), places: Vec::new() }
    }
}

impl<T: PartialEq> Distinct<T> {
    #[inline]
    fn add(&mut self, item: T, id: u32) {
        if id as usize >= self.places.len() {
            self.places.resize(id as usize + 1, 0);
        }
        let place = &mut self.places[id as usize];
        if self.items.get(*place as usize) != Some(&item) {
            *place = push(&mut self.items, item);
        }
    }
}
