//! How many of one sender's messages are safe: in their queues, on whichever router, and on disk if they must be.
//!
//! A message that crossed a link waits until the other router has released that part of the link.
//! By then that router has handed it to the store, so it is on disk once the store has synced all
//! that any router had handed over at that moment.

use super::link::LinkOut;
use super::queues::Queues;
use crate::store::Status;
use std::collections::VecDeque;

/// What a span of messages has to wait for.
#[derive(Clone, Copy, Default)]
pub struct Trail {
    pub crossed: bool,
    pub stored: bool,
}

#[derive(Default)]
pub struct Confirms {
    safe: u64,
    /// That of the messages routed since those of `crossing`.
    trail: Trail,
    /// The messages up to this number wait for the links to deliver up to `positions`.
    crossing: Option<(u64, Trail)>,
    positions: Vec<u64>,
    /// The messages up to each number wait for the next `tickets`, one for each router.
    syncing: VecDeque<u64>,
    tickets: VecDeque<u64>,
}

impl Confirms {
    /// Whether it waits for another router, which rings no doorbell for that.
    #[inline(always)]
    pub fn awaits_links(&self) -> bool {
        self.crossing.is_some()
    }

    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.awaits_links() || !self.syncing.is_empty()
    }

    /// Notes what the latest messages have to wait for, before another sender's are delivered.
    #[inline(always)]
    pub fn take_up_trail(&mut self, queues: &mut Queues) {
        let Trail { crossed, stored } = queues.take_trail();
        self.trail = Trail { crossed: self.trail.crossed | crossed, stored: self.trail.stored | stored };
    }

    /// The number that are safe of `routed`, which are all committed.
    #[inline(always)]
    pub fn advance(&mut self, routed: u64, queues: &mut Queues) -> u64 {
        self.take_up_trail(queues);
        if self.trail.crossed || self.trail.stored || self.is_waiting() {
            self.follow(routed, &queues.links, queues.services.store.status());
        } else {
            self.safe = routed;
        }
        self.safe
    }

    #[inline(never)]
    fn follow(&mut self, routed: u64, links: &[Option<LinkOut>], store: &Status) {
        let delivered = || links.iter().flatten().zip(&self.positions).all(|(link, &at)| link.has_delivered(at));
        if let Some((count, trail)) = self.crossing.filter(|_| delivered()) {
            self.crossing = None;
            self.arrive(count, trail, store);
        }
        if self.crossing.is_none() {
            let trail = std::mem::take(&mut self.trail);
            if trail.crossed {
                self.crossing = Some((routed, trail));
                self.positions.clear();
                self.positions.extend(links.iter().flatten().map(LinkOut::position));
            } else {
                self.arrive(routed, trail, store);
            }
        }
        while let Some(&count) = self.syncing.front()
            && (0..store.clients()).all(|router| store.synced(router) >= self.tickets[router])
        {
            self.safe = count;
            self.syncing.pop_front();
            self.tickets.drain(..store.clients());
        }
    }

    /// The messages up to number `count` are in their queues.
    fn arrive(&mut self, count: u64, trail: Trail, store: &Status) {
        if trail.stored {
            self.syncing.push_back(count);
            self.tickets.extend((0..store.clients()).map(|router| store.submitted(router)));
        } else {
            *self.syncing.back_mut().unwrap_or(&mut self.safe) = count;
        }
    }
}
