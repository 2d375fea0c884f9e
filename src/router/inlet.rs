//! The router's end of an ingress ring, and what it owes that publisher.
//!
//! Committed frames are always read. A publisher that feeds a full queue is held back only by being told
//! so, and by not being given ring space or confirms, so its control calls and its death never wait for a consumer.

use super::confirms::Confirms;
use super::disowning::Disowning;
use super::outlet::{Context, Outlet};
use super::pace::Pace;
use super::queues::{Obstacle, Queues, note_if_full};
use super::replies::{Replies, Reply};
use super::returns::Returns;
use super::{ClientId, HandleId};
use crate::queue::loans::Lease;
use crate::topology::{QueueId, VhostId};
use ringway_ipc::Fullness;
use ringway_ipc::shm::ring::Reader;
use ringway_ipc::shm::signals::{Fence, notice};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Who publishes on a ring.
#[derive(Clone, Copy)]
pub struct Origin {
    pub client: ClientId,
    pub vhost: VhostId,
}

pub struct Inlet {
    pub reader: Reader,
    pub origin: Origin,
    /// The number of messages routed.
    pub routed: u64,
    /// The number of them that came before the first to meet a queue that is still full.
    unobstructed: u64,
    pub obstacles: Vec<Obstacle>,
    /// That of its next frame, while that waits for room in a link.
    pub waiting_loan: Option<Arc<Lease>>,
    pub returns: Returns,
    pub replies: Replies,
    /// The messages that a queue has refused, and one on another router still may.
    refused: BTreeSet<u64>,
    /// Set while anything is owed that `settle_up` may now be able to give.
    pub owed: bool,
    /// Set once it has written junk. It is then ignored until it is closed.
    pub corrupt: bool,
    pub idle_turns: u32,
    /// Whether its latest run had several messages. Looking for a lone one would then only delay the read-ahead.
    pub sends_runs: bool,
    pub pace: Pace,
    pub disowning: Disowning,
    pub confirms: Confirms,
    /// What the publisher has been told.
    pub released: u64,
    confirmed: u64,
    held_back: bool,
    announced_returns: u64,
    fence: Fence,
    pub id: HandleId,
}

impl Inlet {
    pub fn new(reader: Reader, returns: Outlet, origin: Origin, fence: Fence, id: HandleId) -> Inlet {
        Inlet {
            released: reader.position(),
            reader,
            origin,
            routed: 0,
            unobstructed: 0,
            obstacles: Vec::new(),
            waiting_loan: None,
            returns: Returns::new(returns),
            replies: Replies::default(),
            refused: BTreeSet::new(),
            owed: false,
            corrupt: false,
            idle_turns: 0,
            sends_runs: false,
            pace: Pace::default(),
            disowning: Disowning::default(),
            confirms: Confirms::default(),
            confirmed: 0,
            held_back: false,
            announced_returns: 0,
            fence,
            id,
        }
    }

    /// Counts messages as routed, of which the first `clear` came before any obstacle.
    #[inline(always)]
    pub fn note_routed(&mut self, count: usize, clear: usize) {
        self.routed += count as u64;
        self.unobstructed += clear as u64;
    }

    /// Whether there are frames to route.
    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.reader.has_frame() && !self.corrupt
    }

    /// Lends its list of obstacles to the queues for a batch, or takes it back.
    #[inline(always)]
    pub fn swap_obstacles(&mut self, queues: &mut Queues) {
        if !(self.obstacles.is_empty() && queues.obstacles.is_empty()) {
            std::mem::swap(&mut self.obstacles, &mut queues.obstacles);
        }
    }

    /// The full queues that hold it back.
    pub fn blocked_by(&self) -> impl Iterator<Item = (QueueId, Fullness)> {
        self.obstacles.iter().filter_map(|(id, gauge)| Some((*id, gauge.fullness()?)))
    }

    /// Gives the publisher the returns, confirms and ring space that it is due. Everything routed is
    /// committed. Returns whether there was any.
    #[inline]
    pub fn settle_up(&mut self, queues: &mut Queues) -> bool {
        let safe = self.confirms.advance(self.routed, queues);
        if !self.replies.is_empty() {
            self.read_replies(safe, &mut queues.context);
        }
        let returned = (self.returns.posted != self.announced_returns || self.returns.is_pending())
            && self.send_returns(&mut queues.context);
        let held_back = !self.obstacles.is_empty() && self.is_still_obstructed();
        if !held_back {
            self.unobstructed = self.routed;
        }
        let confirmed = safe.min(self.unobstructed).max(self.confirmed);
        let released = if held_back || self.returns.is_full() { self.released } else { self.reader.position() };
        self.owed = held_back || self.confirms.is_waiting() || self.returns.is_pending();
        if (confirmed, released, held_back) == (self.confirmed, self.released, self.held_back) {
            return returned;
        }
        if held_back != self.held_back {
            self.tell_held_back(held_back);
        }
        (self.confirmed, self.released) = (confirmed, released);
        // First, so that a publisher which has all its confirms finds its ring empty.
        self.reader.release_to(released);
        // ORDERING(receipts): pairs with the publisher's Acquire loads of `confirmed`.
        self.reader.signals().receipts.0.confirmed.store(confirmed, Release);
        self.wake();
        true
    }

    #[cold]
    fn is_still_obstructed(&mut self) -> bool {
        self.obstacles.retain(|(_, gauge)| gauge.is_full());
        !self.obstacles.is_empty()
    }

    #[cold]
    fn tell_held_back(&mut self, held_back: bool) {
        self.held_back = held_back;
        self.reader.signals().receipts.0.held_back.store(held_back.into(), Relaxed);
        if held_back {
            self.reader.signals().notify(notice::HELD_BACK);
        }
    }

    /// No further reply will come for the messages up to number `safe`.
    #[cold]
    fn read_replies(&mut self, safe: u64, context: &mut Context) {
        while let Some(reply) = self.replies.pop() {
            match reply {
                Reply::Refused(returned) if self.refused.insert(returned.sequence) => {
                    self.returns.post(&returned, context);
                }
                Reply::Refused(_) => {}
                Reply::Blocks(sequence, (id, gauge)) => {
                    self.unobstructed = self.unobstructed.min(sequence - 1);
                    note_if_full(&mut self.obstacles, id, &gauge);
                }
            }
        }
        self.refused = self.refused.split_off(&(safe + 1));
    }

    #[cold]
    fn send_returns(&mut self, context: &mut Context) -> bool {
        let moved = self.returns.send(context);
        let posted = std::mem::replace(&mut self.announced_returns, self.returns.posted) != self.returns.posted;
        if moved || posted {
            // ORDERING(receipts): pairs with the publisher's Acquire load of `returned`.
            self.reader.signals().receipts.0.returned.store(self.returns.posted, Release);
            self.reader.signals().notify(notice::RETURNS);
        }
        moved || posted
    }

    #[inline(always)]
    fn wake(&self) {
        self.fence.after_work();
        self.reader.signals().writer_asleep.0.wake();
    }

    /// Asks the publisher to ring the doorbell when it commits, or makes room for waiting returns.
    pub fn set_router_asleep(&mut self, asleep: bool) {
        self.reader.signals().attention.0.reader_asleep.set(asleep);
        if self.returns.is_pending() {
            self.returns.outlet.set_router_asleep(asleep);
        }
    }
}

/// A publisher must not write to a ring that nobody reads any more.
impl Drop for Inlet {
    fn drop(&mut self) {
        self.reader.signals().notify(notice::CLOSED);
        self.wake();
    }
}
