//! One queue's state machine, with RabbitMQ's rules. It has no threads and no I/O: consumers are
//! behind [`Outlet`], and the clock, the store and dead-letter routing behind [`Services`].
//!
//! A message goes straight to a consumer if none is waiting and one has room. Otherwise it waits in
//! the lane of its priority. Each consumer's ledger says what it holds, and the books count what leaves.
//! A queue refuses a message only by its own rules: when it is full, the router holds back its publishers.
//!
//! A plain queue with one consumer and no backlog is *direct*: it only counts what passes through,
//! and every other operation starts by entering those messages in the ledger.

mod arriving;
mod backlog;
mod books;
mod budget;
mod consumers;
mod lane;
mod ledger;
pub mod loans;
mod newest;
mod parcel;
mod services;
mod serving;
mod settling;
#[cfg(test)]
pub mod witness;

pub use backlog::Backlog;
pub use budget::{Budget, Gauge};
pub use consumers::{Consumer, Outlet, Terms};
pub use lane::Lane;
pub use parcel::{Held, NEVER, Parcel, Pooled, RouteName, Stamp};
pub use services::{Clock, Dying, Services};
pub use serving::Got;

/// Tells a simulation of a `witness::Event`. Outside tests it is nothing.
macro_rules! note {
    ($($event:tt)*) => {
        #[cfg(test)]
        crate::queue::witness::EVENTS.with_borrow_mut(|events| events.push(crate::queue::witness::Event::$($event)*));
    };
}
pub(crate) use note;

use crate::store::Recovered;
use crate::topology::{Overflow, QueueId, QueueRules, VhostId};
use books::Books;
use budget::Reading;
use consumers::Consumers;
use ledger::Portion;
use ringway_ipc::shm::frame::flag;
use ringway_ipc::{QueueCounts, Refusal};
use std::sync::Arc;

/// What never changes about a queue.
pub struct Identity {
    pub id: QueueId,
    pub vhost: VhostId,
    pub name: Arc<str>,
    pub store_id: u64,
    pub durable: bool,
    pub gauge: Arc<Gauge>,
}

/// A queue.
pub struct Queue<O> {
    direct: bool,
    /// The flags of messages that must not pass directly.
    attended_flags: u8,
    /// The messages that have passed directly, and are not yet in the ledger.
    passed: u64,
    consumers: Consumers<O>,
    /// Set from the first arrival that is not direct until [`Queue::serve`].
    stirred: bool,
    /// Whether the latest such arrival went to the store.
    writes: bool,
    /// The memory of the consumers' ledgers, when they were last served.
    held_bytes: usize,
    /// By rising priority. Each is made when it is first needed.
    lanes: Vec<Lane>,
    books: Books,
}

/// Messages that have left a queue, for the caller to free where that holds nobody up.
#[derive(Default)]
pub struct Remains {
    pub count: u64,
    _lanes: Vec<Lane>,
}

impl<O: Outlet> Queue<O> {
    /// A queue with the messages that the store `found` for it.
    pub fn new(identity: Arc<Identity>, rules: Arc<QueueRules>, found: &[Recovered]) -> Self {
        let mut lanes = Vec::from_iter(found.iter().map(Lane::recovered));
        lanes.sort_by_key(|lane| lane.log.priority);
        let newest = (rules.keep_newest.is_some() || rules.newest_per_key).then(Box::default);
        let counts = QueueCounts { routed: found.iter().map(|log| log.messages).sum(), ..QueueCounts::default() };
        let mut queue = Queue {
            direct: false,
            attended_flags: flag::EXPIRES | if identity.durable { flag::PERSISTENT } else { 0 },
            passed: 0,
            consumers: Consumers::new(rules.single_active),
            stirred: false,
            writes: false,
            held_bytes: 0,
            lanes,
            books: Books { identity, rules: rules.clone(), counts, newest, missed: 0 },
        };
        queue.set_rules(rules);
        queue
    }

    pub fn identity(&self) -> &Arc<Identity> {
        &self.books.identity
    }

    /// How full it is, for any thread to read.
    #[inline(always)]
    pub fn gauge(&self) -> &Arc<Gauge> {
        &self.books.identity.gauge
    }

    /// Follows a change of policy. Messages keep the deadlines that they have.
    pub fn set_rules(&mut self, rules: Arc<QueueRules>) {
        self.enter_passed();
        note!(Ruled(self.books.identity.id, rules.clone()));
        self.books.rules = rules;
        self.consumers.ruled = self.is_limited()
            || self.books.rules.message_ttl_ms.is_some()
            || self.books.rules.max_priority > 0
            || self.books.newest.is_some();
        self.take_stock();
    }

    /// Its consumers and getters. Their counts are up to date after [`Queue::serve`] or [`Queue::counts`].
    #[inline(always)]
    pub fn consumers(&mut self) -> &mut [Consumer<O>] {
        &mut self.consumers.all
    }

    /// Adds a consumer or a getter, or gives it back if it may not join.
    pub fn attach(&mut self, outlet: O, terms: Terms) -> Result<(), (Refusal, Box<O>)> {
        if let Err(refusal) = self.consumers.check_may_join(&self.books.identity.name, terms) {
            return Err((refusal, Box::new(outlet)));
        }
        self.enter_passed();
        self.consumers.add(outlet, if self.books.newest.is_some() { terms.for_newest() } else { terms });
        self.take_stock();
        Ok(())
    }

    /// Deals nothing more to the consumer at `index`. It can still settle what it has.
    pub fn cancel(&mut self, index: usize) {
        self.enter_passed();
        self.consumers.cancel(index);
        self.take_stock();
    }

    /// The number of consumers, without getters and those that are cancelled.
    pub fn subscribers(&self) -> usize {
        self.consumers.subscribed().count()
    }

    /// Takes out the ready messages.
    pub fn purge(&mut self, context: &mut O::Context, services: &mut Services) -> Remains {
        self.collect_all(context, services);
        let (count, mut newest) = (self.ready(), self.books.newest.as_mut());
        let mut forget = |sequence| newest.iter_mut().for_each(|newest| newest.remove(sequence));
        let lanes = self.lanes.iter_mut().map(|lane| lane.purge(services, &mut forget)).collect();
        self.books.counts.purged += count;
        note!(Purged(self.books.identity.id));
        self.writes = false;
        self.take_stock();
        Remains { count, _lanes: lanes }
    }

    /// Ends the queue, and returns its consumers and its ready messages.
    pub fn dissolve(self, services: &mut Services) -> (Vec<O>, Remains) {
        self.lanes.iter().for_each(|lane| lane.delete_log(services));
        self.gauge().set(Reading { never_full: true, ..Reading::default() });
        let remains = Remains { count: self.ready(), _lanes: self.lanes };
        (self.consumers.all.into_iter().map(|consumer| consumer.outlet).collect(), remains)
    }

    /// Tells the store all that it needs for the next start.
    pub fn wind_up(&mut self, context: &mut O::Context, services: &mut Services) {
        self.collect_all(context, services);
        self.lanes.iter().for_each(|lane| lane.mark_seen(self.books.newest.is_some(), services));
    }

    /// The ready messages of a queue that keeps only the newest, without those that have expired behind its head.
    pub fn newest(&self, now_ms: u64) -> impl Iterator<Item = Parcel<'_>> {
        self.lanes.iter().flat_map(move |lane| lane.inserted(now_ms))
    }

    /// The counts, as of now.
    pub fn counts(&mut self, context: &mut O::Context, services: &mut Services) -> QueueCounts {
        self.collect_all(context, services);
        self.serve(context, services);
        self.tally()
    }

    /// The counts, without what consumers have settled since the last look.
    pub fn tally(&self) -> QueueCounts {
        QueueCounts {
            routed: self.books.counts.routed + self.passed,
            ready: self.ready(),
            in_flight: self.consumers.all.iter().map(Consumer::in_flight).sum::<u64>() + self.passed,
            consumers: self.subscribers() as u64,
            backlog_bytes: self.lanes.iter().map(Lane::memory_bytes).sum::<usize>() as u64,
            disk_bytes: self.lanes.iter().map(Lane::disk_bytes).sum::<usize>() as u64,
            full: self.gauge().fullness(),
            ..self.books.counts
        }
    }

    #[inline(always)]
    fn ready(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.count).sum()
    }

    #[inline(always)]
    fn is_limited(&self) -> bool {
        self.books.rules.max_length.is_some() || self.books.rules.max_length_bytes.is_some()
    }

    /// How far the ready messages are below the limits: in number, and in the bytes of their bodies.
    #[inline]
    fn headroom(&self) -> (i64, i64) {
        let left = |limit: Option<u64>, used: u64| limit.map_or(i64::MAX, |limit| limit as i64 - used as i64);
        let body_bytes = self.lanes.iter().map(|lane| lane.body_bytes).sum();
        (left(self.books.rules.max_length, self.ready()), left(self.books.rules.max_length_bytes, body_bytes))
    }

    #[inline(always)]
    fn is_over_limit(&self, overflow: Overflow) -> bool {
        self.is_limited() && self.books.rules.overflow == overflow && matches!(self.headroom(), (..0, _) | (_, ..0))
    }

    /// The place in `lanes` of the lane for `priority`.
    #[inline(always)]
    fn lane_index(&mut self, priority: u8) -> usize {
        self.lanes.binary_search_by_key(&priority, |lane| lane.log.priority).unwrap_or_else(|index| {
            self.lanes.reserve_exact(1);
            self.lanes.insert(index, Lane::new(self.books.log(priority)));
            index
        })
    }

    /// Enters the messages that passed directly in the books, as if each had been dealt.
    #[inline(always)]
    fn enter_passed(&mut self) {
        if let count @ 1.. = std::mem::take(&mut self.passed) {
            let index = self.lane_index(0);
            let stamp = self.lanes[index].next_stamp(NEVER);
            self.lanes[index].number(count);
            self.books.counts.routed += count;
            self.consumers.all[0].ledger.add(Portion { stamp, count: count as usize, logged: false }, None);
        }
    }

    /// Ends every operation. Returns whether the queue has taken more memory.
    #[inline]
    fn take_stock(&mut self) -> bool {
        let mut reading = Reading {
            over_limit: self.is_over_limit(Overflow::Block),
            writes: self.writes,
            never_full: self.books.newest.is_some(),
            ..Reading::default()
        };
        for lane in &self.lanes {
            reading.memory_bytes += lane.memory_bytes();
            reading.backlog_bytes += lane.memory_bytes() + lane.disk_bytes();
            reading.awaits_reading |= lane.awaits_reading();
        }
        reading.memory_bytes += self.held_bytes;
        self.direct = self.consumers.is_one_without_limit() && self.ready() == 0;
        self.gauge().set(reading)
    }
}
