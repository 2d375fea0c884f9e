//! When a backlog goes to disk, and when a queue counts as full.
//!
//! These numbers only steer back-pressure, and publish no other data, so they need no ordering.

use super::loans::{Pools, Quota};
use crate::settings::Limits;
use crate::store::Status;
use crossbeam::utils::CachePadded;
use ringway_ipc::{Fullness, Limit};
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// A queue with no more backlog than this has the last eighth of the budget to itself, and is not held to the
/// disk's reserve. So one queue that has taken all there is cannot stop its own worker from publishing onward.
const ALWAYS_ALLOWED_BYTES: usize = 64 << 10;

/// Once this much waits to be written, the queues that write hold back their publishers.
const MAX_UNWRITTEN_BYTES: usize = 32 << 20;

/// The memory of all backlogs and loans, and its limits.
pub struct Budget {
    used_bytes: CachePadded<AtomicUsize>,
    store: Arc<Status>,
    limits: Limits,
    pub loans: Pools,
}

impl Budget {
    /// With nothing used.
    pub fn new(limits: &Limits, store: Arc<Status>) -> Arc<Budget> {
        Arc::new(Budget { used_bytes: CachePadded::default(), store, limits: *limits, loans: Pools::default() })
    }

    /// What backlogs and loans take, and what waits to be written.
    #[inline(always)]
    pub fn taken_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed) + self.store.pending_bytes()
    }

    /// Checks that copying `bytes` to each of `queues` is safe.
    ///
    /// Holding publishers back cannot stop one large message for a thousand queues, nor a stream of
    /// new publishers while the disk takes nothing. So past the ceiling, only small messages for
    /// queues that are not full are taken, and the others are sent back.
    #[inline(always)]
    pub fn admit(&self, bytes: usize, queues: usize, any_is_full: impl FnOnce() -> bool) -> Result<(), Limit> {
        let needed = self.taken_bytes() + bytes * queues;
        let ceiling = self.limits.max_memory_bytes;
        if needed <= ceiling || queues == 0 || bytes <= ALWAYS_ALLOWED_BYTES && !any_is_full() {
            return Ok(());
        }
        Limit::check("the memory of all queues with this message", needed, ceiling, "--max-memory-bytes")
    }

    /// Whether a backlog of `bytes` in memory may take `more` there.
    #[inline]
    pub(super) fn has_room(&self, bytes: usize, more: usize) -> bool {
        let (needed, is_small) = (self.used_bytes.load(Relaxed) + more, bytes + more <= ALWAYS_ALLOWED_BYTES);
        needed <= self.common_bytes() || is_small && (needed <= self.limits.max_backlog_bytes || self.store.is_low())
    }

    /// Whether a loan that has to wait may stay where it is.
    pub(super) fn is_kept(&self) -> bool {
        self.used_bytes.load(Relaxed) <= self.common_bytes()
    }

    /// The part of the budget that backlogs of any size may take.
    #[inline]
    fn common_bytes(&self) -> usize {
        self.limits.max_backlog_bytes - self.limits.max_backlog_bytes / 8
    }

    /// Whether consumers that hold much should be given no more, whatever their prefetch. That cannot go to disk.
    #[inline]
    pub(super) fn is_strained(&self) -> bool {
        self.used_bytes.load(Relaxed) > self.limits.max_memory_bytes / 2
    }

    /// Counts something that takes `now` bytes, and took `before`.
    #[inline]
    pub fn charge(&self, now: usize, before: usize) {
        self.used_bytes.fetch_add(now.wrapping_sub(before), Relaxed);
    }

    /// The most that a queue may hold which keeps only the newest, and so never uses the disk for room.
    pub(super) fn max_newest_bytes(&self) -> usize {
        self.limits.max_backlog_bytes.max(ALWAYS_ALLOWED_BYTES)
    }

    #[cfg(test)]
    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// A gauge for a new queue.
    pub fn gauge(self: &Arc<Self>) -> Arc<Gauge> {
        let (memory_bytes, state, jam, quota) = Default::default();
        Arc::new(Gauge { memory_bytes, state, jam, quota, budget: self.clone() })
    }
}

/// What a queue tells its gauge.
#[derive(Default)]
pub(super) struct Reading {
    pub memory_bytes: usize,
    /// The backlog, wherever it is.
    pub backlog_bytes: usize,
    pub over_limit: bool,
    /// Whether its latest message went to the store.
    pub writes: bool,
    /// Whether messages pile up in memory behind others that are being read back.
    pub awaits_reading: bool,
    pub never_full: bool,
}

/// The bits of `Gauge::state`.
mod state {
    pub const OVER_LIMIT: u8 = 1;
    pub const OVER_QUOTA: u8 = 2;
    pub const WRITES: u8 = 4;
    pub const SIZEABLE: u8 = 8;
    pub const AWAITS_READING: u8 = 16;
    pub const NEVER_FULL: u8 = 32;
    /// Its dead letters have met a full queue.
    pub const JAMMED: u8 = 64;
}

/// How full one queue is. Its own router sets it, and any may read it.
pub struct Gauge {
    memory_bytes: AtomicUsize,
    state: AtomicU8,
    /// The full queue in which its dead letters end up.
    jam: Mutex<Weak<Gauge>>,
    pub(super) quota: Quota,
    pub(super) budget: Arc<Budget>,
}

impl Gauge {
    /// Returns whether the memory grew.
    #[inline]
    pub(super) fn set(&self, reading: Reading) -> bool {
        let bits = [
            (state::OVER_LIMIT, reading.over_limit),
            (state::OVER_QUOTA, reading.backlog_bytes > self.budget.limits.max_queue_bytes),
            (state::WRITES, reading.writes),
            (state::SIZEABLE, reading.backlog_bytes > ALWAYS_ALLOWED_BYTES),
            (state::AWAITS_READING, reading.awaits_reading),
            (state::NEVER_FULL, reading.never_full),
        ];
        let before = self.state.load(Relaxed);
        let jammed = if before & state::JAMMED != 0 && self.jammed_by().is_some() { state::JAMMED } else { 0 };
        let now = bits.into_iter().fold(jammed, |sum, (bit, set)| sum | (bit * u8::from(set)));
        if now != before {
            self.state.store(now, Relaxed);
        }
        let (before, now) = (self.memory_bytes.load(Relaxed), reading.memory_bytes);
        if now != before {
            self.memory_bytes.store(now, Relaxed);
            self.budget.charge(now, before);
        }
        now > before
    }

    /// Whether the publishers that feed this queue must wait.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.state.load(Relaxed) & !state::SIZEABLE != 0 && self.fullness().is_some()
    }

    /// Whether it has more than a length limit with the overflow `block` allows.
    #[inline]
    pub fn is_over_limit(&self) -> bool {
        self.state.load(Relaxed) & state::OVER_LIMIT != 0
    }

    /// Whether it is likely to take a loan of `len` bytes without a copy.
    pub fn would_borrow(&self, len: usize, deals_at_once: bool) -> bool {
        let has_backlog = self.state.load(Relaxed) & (state::SIZEABLE | state::WRITES) != 0;
        self.may_borrow(len) && (deals_at_once || !has_backlog && self.budget.is_kept())
    }

    /// Why they must.
    pub fn fullness(&self) -> Option<Fullness> {
        self.own_fullness().or_else(|| self.jammed_by().map(|_| Fullness::DeadLetters))
    }

    fn own_fullness(&self) -> Option<Fullness> {
        let (bits, store) = (self.state.load(Relaxed), &self.budget.store);
        let has = |bit: u8| bits & bit != 0;
        let disk_lags = || has(state::WRITES) && store.pending_bytes() > MAX_UNWRITTEN_BYTES;
        match () {
            _ if has(state::NEVER_FULL) && !disk_lags() => None,
            _ if has(state::OVER_LIMIT) => Some(Fullness::Limit),
            _ if has(state::OVER_QUOTA) => Some(Fullness::Quota),
            _ if has(state::WRITES) && store.is_low() && (has(state::SIZEABLE) || disk_lags()) => {
                Some(Fullness::DiskSpace)
            }
            _ => (has(state::AWAITS_READING) || disk_lags()).then_some(Fullness::DiskSpeed),
        }
    }

    fn jammed_by(&self) -> Option<Arc<Gauge>> {
        let jammed = self.state.load(Relaxed) & (state::JAMMED | state::NEVER_FULL) == state::JAMMED;
        jammed.then(|| self.jam().upgrade())?.filter(|cause| cause.own_fullness().is_some())
    }

    /// Makes this queue full for as long as `target` is, which took its dead letter. Only the queue
    /// at the end of a chain is noted, so a cycle cannot keep itself full. Called by its own router.
    pub fn jam_behind(&self, target: &Arc<Gauge>) {
        *self.jam() = Arc::downgrade(&target.jammed_by().unwrap_or_else(|| target.clone()));
        self.state.fetch_or(state::JAMMED, Relaxed);
    }

    fn jam(&self) -> MutexGuard<'_, Weak<Gauge>> {
        self.jam.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
