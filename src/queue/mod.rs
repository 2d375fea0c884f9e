//! One queue's state machine. It has no threads and no I/O: consumers are behind [`Outlet`].
//!
//! A message goes straight to a consumer if the backlog is empty and one has room. Otherwise it
//! joins the backlog, so order is kept. A queue never refuses a message: when it is full, the router
//! holds back the publishers that feed it.

mod backlog;
mod budget;
mod parcel;

pub use backlog::Backlog;
pub use budget::{Budget, Gauge};
pub use parcel::{Parcel, Pooled, RouteName};

use ringway_ipc::QueueCounts;
use std::sync::Arc;

/// The unsettled messages that each consumer may hold while a queue has several. Enough to hide the
/// trip to the router, and few enough that a slow worker does not hoard jobs.
const SHARED_CREDIT: u64 = 32;

/// One consumer, as its queue sees it.
pub trait Outlet {
    /// What the outlets of one router share.
    type Context;

    /// Takes as many leading messages of `parcel` as it has room for, and returns their number.
    fn offer(&mut self, parcel: Parcel<'_>, context: &mut Self::Context) -> usize;
    /// Takes the one message of `parcel` if it has room and holds fewer than `credit` unsettled.
    fn offer_within(&mut self, credit: u64, parcel: Parcel<'_>, context: &mut Self::Context) -> bool;
    /// How many messages it has taken, and how many of those are settled.
    fn taken_and_settled(&mut self, context: &Self::Context) -> (u64, u64);
}

/// A queue.
pub struct Queue<O> {
    outlets: Vec<O>,
    /// Whose turn it is.
    next_outlet: usize,
    backlog: Backlog,
    gauge: Arc<Gauge>,
    routed: u64,
    purged: u64,
    settled_by_former_outlets: u64,
}

impl<O: Outlet> Queue<O> {
    /// An empty queue that reports the size of its backlog to `gauge`.
    pub fn new(gauge: Arc<Gauge>) -> Self {
        Queue {
            outlets: Vec::new(),
            next_outlet: 0,
            backlog: Backlog::default(),
            gauge,
            routed: 0,
            purged: 0,
            settled_by_former_outlets: 0,
        }
    }

    /// The size of the backlog, for any thread to read.
    pub fn gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    /// The consumers.
    #[inline(always)]
    pub fn outlets(&mut self) -> &mut [O] {
        &mut self.outlets
    }

    /// Whether any message is waiting.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.backlog.count() > 0
    }

    /// Whether messages are waiting for a consumer to make room.
    #[inline(always)]
    pub fn awaits_room(&self) -> bool {
        self.has_backlog() && !self.outlets.is_empty()
    }

    /// [`Queue::enqueue`] for the commonest case: nothing waits, and the only consumer takes the one
    /// message that `give` has for it. Returns false, having done nothing, in any other.
    #[inline(always)]
    pub fn pass_through(&mut self, give: impl FnOnce(&mut O) -> bool) -> bool {
        let passed = self.outlets.len() == 1 && !self.has_backlog() && give(&mut self.outlets[0]);
        self.routed += u64::from(passed);
        passed
    }

    /// Adds messages. Returns whether the backlog took more memory for them.
    #[inline(always)]
    pub fn enqueue(&mut self, parcel: Parcel<'_>, context: &mut O::Context) -> bool {
        self.routed += parcel.count() as u64;
        let dealt =
            if self.has_backlog() { 0 } else { deal(&mut self.outlets, &mut self.next_outlet, parcel, context) };
        dealt < parcel.count() && self.hold(parcel.part(dealt, parcel.count() - dealt))
    }

    #[inline(never)]
    fn hold(&mut self, parcel: Parcel<'_>) -> bool {
        self.backlog.push(parcel);
        self.gauge.set(self.backlog.bytes())
    }

    /// Moves about `max_bytes` at most from the backlog to consumers. Returns the number of messages.
    pub fn drain(&mut self, max_bytes: usize, context: &mut O::Context) -> usize {
        let (mut bytes, mut count) = (0, 0);
        while bytes < max_bytes {
            match self.backlog.take_front(|parcel| deal(&mut self.outlets, &mut self.next_outlet, parcel, context)) {
                (0, _) => break,
                (taken, taken_bytes) => (count, bytes) = (count + taken, bytes + taken_bytes),
            }
        }
        self.gauge.set(self.backlog.bytes());
        count
    }

    /// Adds a consumer.
    pub fn attach(&mut self, outlet: O) {
        self.outlets.push(outlet);
    }

    /// Removes the consumer at `index`. What `unsettled` finds in it goes to the front of the queue.
    pub fn detach(&mut self, index: usize, context: &O::Context, unsettled: impl FnOnce(&mut O) -> Backlog) -> O {
        let mut outlet = self.outlets.remove(index);
        let unsettled = unsettled(&mut outlet);
        self.settled_by_former_outlets += outlet.taken_and_settled(context).0 - unsettled.count();
        self.backlog.prepend(unsettled);
        self.gauge.set(self.backlog.bytes());
        outlet
    }

    /// Takes out the backlog, for the caller to free where that holds nobody up.
    pub fn purge(&mut self) -> Backlog {
        self.purged += self.backlog.count();
        self.gauge.set(0);
        std::mem::take(&mut self.backlog)
    }

    /// Ends the queue, and returns its consumers and its backlog.
    pub fn dissolve(mut self) -> (Vec<O>, Backlog) {
        let backlog = self.purge();
        (self.outlets, backlog)
    }

    /// The counts, as of now.
    pub fn counts(&mut self, context: &O::Context) -> QueueCounts {
        let (taken, settled) = (self.outlets.iter_mut().map(|outlet| outlet.taken_and_settled(context)))
            .fold((0, 0), |sum, (taken, settled)| (sum.0 + taken, sum.1 + settled));
        QueueCounts {
            routed: self.routed,
            settled: self.settled_by_former_outlets + settled,
            ready: self.backlog.count(),
            in_flight: taken - settled,
            purged: self.purged,
            consumers: self.outlets.len() as u64,
            backlog_bytes: self.backlog.bytes() as u64,
            full: self.gauge.is_full().then_some(ringway_ipc::Fullness::Quota),
            ..Default::default()
        }
    }
}

/// Gives leading messages of `parcel` to consumers, and returns their number.
#[inline(always)]
fn deal<O: Outlet>(outlets: &mut [O], next: &mut usize, parcel: Parcel<'_>, context: &mut O::Context) -> usize {
    match outlets {
        [only] => only.offer(parcel, context),
        _ => deal_in_turn(outlets, next, parcel, context),
    }
}

#[inline(never)]
fn deal_in_turn<O: Outlet>(outlets: &mut [O], next: &mut usize, parcel: Parcel<'_>, context: &mut O::Context) -> usize {
    let (mut dealt, mut refusals) = (0, 0);
    while dealt < parcel.count() && refusals < outlets.len() {
        let turn = if *next < outlets.len() { *next } else { 0 };
        *next = turn + 1;
        if outlets[turn].offer_within(SHARED_CREDIT, parcel.part(dealt, 1), context) {
            (dealt, refusals) = (dealt + 1, 0);
        } else {
            refusals += 1;
        }
    }
    dealt
}
