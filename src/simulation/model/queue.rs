//! One queue, and its rules.

use super::{Commons, Due, Holder, Item, Place, Source, Standing};
use crate::queue::Stamp;
use crate::router::HandleId;
use crate::routing::Death;
use crate::simulation::letter::Letter;
use crate::simulation::plan::{QUEUES, QueuePlan};
use crate::store::LogId;
use crate::topology::{Overflow, QueueId, QueueRules};
use ringway_ipc::shm::verdicts::Verdict;
use ringway_ipc::{Outcome, QueueCounts};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// Messages leave in this order: by priority, and within one as they came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Position(pub Reverse<u8>, pub u64);

impl From<Stamp> for Position {
    fn from(stamp: Stamp) -> Position {
        Position(Reverse(stamp.priority), stamp.sequence)
    }
}

#[derive(Default)]
pub struct Queue {
    index: usize,
    pub id: Option<QueueId>,
    pub store_id: u64,
    pub durable: bool,
    pub rules: QueueRules,
    /// Those that the queue has yet to take or refuse.
    pub offered: VecDeque<Item>,
    pub ready: BTreeMap<Position, Item>,
    /// Those of them that were found at the start, and have yet to replace older ones.
    pub unrestored: BTreeSet<Position>,
    /// By priority.
    pub next_sequences: BTreeMap<u8, u64>,
    pub holders: BTreeMap<HandleId, Holder>,
    /// Only those that count messages coming and going.
    pub counts: QueueCounts,
    /// The superseded messages that consumers have skipped. They count as settled here.
    pub skipped: u64,
    /// Set whenever a message leaves, and no other is ready.
    pub ran_empty: bool,
    /// The letters that must not be confirmed, as the queue has been over a limit that blocks since they came.
    pub blocked: Vec<u32>,
    /// Whether messages that were routed under its earlier rules may still come. It takes those regardless.
    pub has_new_rules: bool,
}

impl Queue {
    pub fn new(index: usize, store_id: u64, QueuePlan { durable, rules }: QueuePlan) -> Queue {
        Queue { index, store_id, durable, rules, ..Queue::default() }
    }

    pub fn set_rules(&mut self, rules: &QueueRules) {
        self.has_new_rules |= self.rules != *rules;
        self.rules = rules.clone();
    }

    pub fn blocks(&self) -> bool {
        self.rules.overflow == Overflow::Block && self.is_over_limit(None)
    }

    pub fn unblock(&mut self) {
        if !self.blocked.is_empty() && !self.blocks() {
            self.blocked.clear();
        }
    }

    pub fn name(&self) -> &'static str {
        QUEUES[self.index]
    }

    pub fn keeps_newest(&self) -> bool {
        self.rules.keep_newest.is_some() || self.rules.newest_per_key
    }

    pub fn place(&self, Position(Reverse(priority), sequence): Position) -> Place {
        (LogId { queue: self.store_id, priority }, sequence)
    }

    /// The messages that are ready or in flight.
    pub fn items(&self) -> impl Iterator<Item = (Position, &Item)> {
        let held = self.holders.values().flat_map(|holder| holder.held.values());
        self.ready
            .iter()
            .map(|(&position, item)| (position, item))
            .chain(held.map(|(position, item)| (*position, item)))
    }

    /// Whether the ready messages, and `extra` if there is one, are more than the limits allow.
    pub fn is_over_limit(&self, extra: Option<&Item>) -> bool {
        let bytes = || self.ready.values().chain(extra).map(|item| item.letter.len as u64).sum::<u64>();
        self.rules.max_length.is_some_and(|most| (self.ready.len() + extra.iter().len()) as u64 > most)
            || self.rules.max_length_bytes.is_some_and(|most| bytes() > most)
    }

    /// Whether `consumer` may be given messages.
    pub fn is_active(&self, consumer: HandleId) -> bool {
        let is_first = || self.holders.range(..consumer).all(|(_, earlier)| earlier.standing != Standing::Subscribed);
        match self.holders[&consumer].standing {
            Standing::Subscribed | Standing::Leaving => !self.rules.single_active || is_first(),
            Standing::Passive => false,
            Standing::Getting => true,
        }
    }

    /// The first message of any priority that should have expired by now.
    pub fn overdue(&self, now_ms: u64) -> Option<&Item> {
        let head = |&priority| self.ready.range(Position(Reverse(priority), 0)..).next().map(|(_, item)| item);
        self.next_sequences.keys().filter_map(head).find(|item| item.deadline.is_some_and(|time| time < now_ms))
    }

    pub fn offer(&mut self, letter: &Letter, commons: &mut Commons) {
        let fate = &mut commons.fates[letter.id as usize];
        let source =
            letter.deaths.first().map_or(Source::Publisher(fate.publisher), |death| Source::DeadLetters(death.0));
        fate.was_routed = true;
        let trip = commons.transit.arrive(source, letter, self.index);
        let ttl_ms = letter.ttl_ms.into_iter().chain(self.rules.message_ttl_ms).min();
        self.offered.push_back(Item {
            letter: trip.letter.clone(),
            deadline: ttl_ms.map(|ms| commons.now_ms + ms),
            redelivered: Due::No,
            is_replaced: false,
            homes: trip.homes.clone().filter(|_| self.durable && letter.persistent),
        });
    }

    /// Takes the next message that is on offer.
    fn take(&mut self, commons: &mut Commons) -> (Position, Item) {
        let mut item = self.offered.pop_front().unwrap_or_else(|| panic!("{} made up a message", self.name()));
        let priority = item.letter.priority.unwrap_or(0).min(self.rules.max_priority);
        let next = self.next_sequences.entry(priority).or_default();
        let position = Position(Reverse(priority), std::mem::replace(next, *next + 1));
        self.counts.routed += 1;
        if self.durable && item.letter.persistent {
            item.homes.iter_mut().for_each(|homes| homes.push(self.place(position)));
            commons.durability.stored.insert(self.place(position), item.clone());
            commons.fates[item.letter.id as usize].is_doomed |=
                commons.has_store_failed && item.letter.deaths.is_empty();
        }
        (position, item)
    }

    pub fn take_all_but(&mut self, refused: usize, commons: &mut Commons) {
        let refuses = matches!(self.rules.overflow, Overflow::RejectPublish | Overflow::RejectPublishDlx);
        while self.offered.len() > refused {
            let (position, item) = self.take(commons);
            let must_refuse = refuses && !self.has_new_rules && self.is_over_limit(Some(&item));
            assert!(!must_refuse, "{} had no room for {item:?}", self.name());
            let awaited = (item.letter.deaths.is_empty() && !self.has_new_rules).then_some(item.letter.id);
            self.ready.insert(position, item);
            self.blocked.extend(awaited.filter(|_| self.blocks()));
            self.keep_newest(commons);
        }
        while let Some(item) = self.offered.pop_front() {
            assert!(refuses && self.is_over_limit(Some(&item)), "{} had room for {item:?}", self.name());
            self.counts.refused += 1;
            commons.reach("refused");
            commons.fates[item.letter.id as usize].was_refused |= item.letter.deaths.is_empty();
            if self.rules.overflow == Overflow::RejectPublishDlx {
                self.dead_letter(Item { homes: None, ..item }, Death::MaxLen, commons);
            }
        }
    }

    pub fn restore(&mut self, position: Position, commons: &mut Commons) {
        assert!(self.unrestored.remove(&position), "{} read back {position:?}, which it did not store", self.name());
        self.keep_newest(commons);
    }

    fn keep_newest(&mut self, commons: &mut Commons) {
        if !self.keeps_newest() {
            return;
        }
        let counting = self.items().filter(|(position, item)| !item.is_replaced && !self.unrestored.contains(position));
        let (mut keys, mut kept) = (BTreeSet::new(), 0);
        for (position, key) in BTreeMap::from_iter(counting.map(|(at, item)| (at, item.letter.key))).into_iter().rev() {
            if (keys.insert(key) || !self.rules.newest_per_key) && kept < self.rules.keep_newest.unwrap_or(u64::MAX) {
                kept += 1;
                continue;
            }
            commons.reach("superseded");
            self.counts.superseded += u64::from(self.ready.remove(&position).is_some());
            let held = self.holders.values_mut().flat_map(|holder| holder.held.values_mut());
            held.for_each(|(at, item)| item.is_replaced |= *at == position);
        }
    }

    pub fn give(&mut self, consumer: HandleId, commons: &mut Commons) {
        assert!(self.is_active(consumer), "{} dealt to consumer {consumer}, which is not active", self.name());
        let (position, item) = self.ready.pop_first().unwrap_or_else(|| self.take(commons));
        assert!(item.deadline.is_none_or(|time| commons.now_ms <= time), "{item:?} was dealt after it expired");
        self.ran_empty |= self.ready.is_empty();
        commons.durability.dealt.insert(self.place(position));
        let holder = self.holders.get_mut(&consumer).unwrap();
        holder.given += 1;
        holder.held.insert(holder.given, (position, item));
        let prefetch = holder.terms.options.prefetch.map_or(usize::MAX, usize::from);
        assert!(holder.held.len() <= prefetch, "consumer {consumer} holds more than its prefetch");
    }

    pub fn release(&mut self, consumer: HandleId, tag: u64, commons: &mut Commons) {
        assert_eq!(tag, self.holders[&consumer].released, "what consumer {consumer} has settled");
        self.obey(consumer, Verdict { tag, and_earlier: true, outcome: Outcome::Ack }, commons);
    }

    pub fn obey(&mut self, consumer: HandleId, Verdict { tag, and_earlier, outcome }: Verdict, commons: &mut Commons) {
        let held = &mut self.holders.get_mut(&consumer).unwrap().held;
        let first = if and_earlier { 0 } else { tag };
        for (_, (position, item)) in Vec::from_iter(held.extract_if(first..=tag, |_, _| true)) {
            match outcome {
                Outcome::Ack => self.counts.settled += 1,
                Outcome::Requeue => self.requeue(position, item, true, commons),
                Outcome::Reject => {
                    self.counts.rejected += 1;
                    self.dead_letter(item, Death::Rejected, commons);
                }
            }
        }
    }

    pub fn detach(&mut self, consumer: HandleId, commons: &mut Commons) {
        // A queue that is being deleted closes its consumers, and requeues nothing.
        if self.holders[&consumer].standing == Standing::Leaving {
            let holder = self.holders.remove(&consumer).unwrap();
            for (tag, (position, item)) in holder.held {
                self.requeue(position, item, holder.is_killed || tag <= holder.read, commons);
            }
        }
    }

    fn requeue(&mut self, position: Position, item: Item, was_seen: bool, commons: &mut Commons) {
        commons.reach(if was_seen { "requeued" } else { "requeued unseen" });
        if item.is_replaced {
            self.counts.superseded += 1;
        } else {
            self.ready
                .insert(position, Item { redelivered: if was_seen { Due::Yes } else { item.redelivered }, ..item });
        }
    }

    pub fn discard(&mut self, position: Position, death: Death, commons: &mut Commons) {
        let may_overflow = self.rules.overflow == Overflow::DropHead
            && self.ready.keys().next() == Some(&position)
            && self.is_over_limit(None);
        let item = self.ready.remove(&position).unwrap_or_else(|| panic!("{} has no {position:?}", self.name()));
        if death == Death::Expired {
            assert!(item.deadline.is_some_and(|time| time <= commons.now_ms), "{item:?} expired early");
            self.counts.expired += 1;
            commons.reach("expired");
        } else {
            assert!(may_overflow, "{} dropped {item:?} without need, or before its head", self.name());
            self.counts.overflowed += 1;
            commons.reach("overflowed");
        }
        self.ran_empty |= self.ready.is_empty();
        self.dead_letter(item, death, commons);
    }

    fn dead_letter(&self, Item { letter, homes, .. }: Item, death: Death, commons: &mut Commons) {
        if let Some(to) = &self.rules.dead_letter {
            commons.reach(if letter.deaths.is_empty() { "dead letter" } else { "dead letter of a dead letter" });
            commons.durability.dead.extend(homes.iter().flatten());
            commons.transit.send(Source::DeadLetters(self.index), letter.dead(self.index, death, to), homes);
        }
    }

    pub fn purge(&mut self, commons: &mut Commons) {
        commons.durability.purged = self.ready.keys().map(|&position| self.place(position)).collect();
        self.counts.purged += self.ready.len() as u64;
        self.ready.clear();
        self.unrestored.clear();
    }
}
