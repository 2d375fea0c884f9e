//! When a queue counts as full.
//!
//! These numbers only steer back-pressure, and publish no other data, so they need no ordering.

use crate::settings::Limits;
use crossbeam::utils::CachePadded;
use ringway_ipc::Limit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A queue with no more backlog than this is not held to the total. So one queue that has taken the
/// whole budget cannot stop its own worker from publishing onward.
const ALWAYS_ALLOWED_BYTES: usize = 64 << 10;

/// Room for the ordinary overshoot of blocked publishers, however small the budget is.
const CEILING_SLACK_BYTES: usize = 64 << 20;

/// The memory of all backlogs, and its limits.
pub struct Budget {
    used_bytes: CachePadded<AtomicUsize>,
    max_bytes: usize,
    ceiling_bytes: usize,
    max_queue_bytes: usize,
}

impl Budget {
    /// With nothing used.
    pub fn new(limits: &Limits) -> Arc<Budget> {
        let Limits { max_backlog_bytes: max_bytes, max_queue_bytes, .. } = *limits;
        let ceiling_bytes =
            max_bytes.saturating_mul(2).saturating_add(CEILING_SLACK_BYTES.max(2 * limits.max_message_bytes));
        Arc::new(Budget { used_bytes: CachePadded::default(), max_bytes, ceiling_bytes, max_queue_bytes })
    }

    /// Checks that copying `bytes` to each of `queues` is safe.
    ///
    /// Holding publishers back cannot stop a stream of new ones, nor large messages for many queues
    /// that are not yet full. So past twice the budget, only small messages for queues that are not
    /// full are taken, and the others are sent back.
    #[inline(always)]
    pub fn admit(&self, bytes: usize, queues: usize, any_is_full: impl FnOnce() -> bool) -> Result<(), Limit> {
        let (needed, ceiling) = (self.used_bytes.load(Relaxed) + bytes * queues, self.ceiling_bytes);
        if needed <= ceiling || queues == 0 || bytes <= ALWAYS_ALLOWED_BYTES && !any_is_full() {
            return Ok(());
        }
        Limit::check("the memory of all backlogs with this message", needed, ceiling, "--max-backlog-bytes")
    }

    /// A gauge for a new queue.
    pub fn gauge(self: &Arc<Self>) -> Arc<Gauge> {
        Arc::new(Gauge { bytes: AtomicUsize::new(0), budget: self.clone() })
    }
}

/// The memory of one backlog. Its own router sets it, and any may read it.
pub struct Gauge {
    bytes: AtomicUsize,
    budget: Arc<Budget>,
}

impl Gauge {
    /// Returns whether it grew.
    #[inline]
    pub(super) fn set(&self, bytes: usize) -> bool {
        let before = self.bytes.load(Relaxed);
        if bytes != before {
            self.bytes.store(bytes, Relaxed);
            self.budget.used_bytes.fetch_add(bytes.wrapping_sub(before), Relaxed);
        }
        bytes > before
    }

    /// Whether the publishers that feed this queue must wait.
    #[inline]
    pub fn is_full(&self) -> bool {
        let (bytes, budget) = (self.bytes.load(Relaxed), &self.budget);
        bytes > budget.max_queue_bytes
            || (bytes > ALWAYS_ALLOWED_BYTES && budget.used_bytes.load(Relaxed) > budget.max_bytes)
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_ceiling_only_small_messages_for_open_queues_are_taken() {
        let budget = Budget::new(&Limits::default());
        let hog = budget.gauge();
        hog.set(budget.ceiling_bytes);
        let takes = |bytes, queues, full| budget.admit(bytes, queues, || full).is_ok();
        assert!(takes(100, 1000, false) && takes(1 << 20, 0, false));
        assert!(!takes(100, 1, true) && !takes(1 << 20, 1, false));
    }

    #[test]
    fn a_spent_budget_spares_small_queues_and_frees_the_others_when_it_recovers() {
        let budget = Budget::new(&Limits { max_backlog_bytes: 1 << 20, ..Limits::default() });
        let (hog, middling, small) = (budget.gauge(), budget.gauge(), budget.gauge());
        hog.set(1 << 20);
        middling.set(ALWAYS_ALLOWED_BYTES + 1);
        small.set(ALWAYS_ALLOWED_BYTES);
        assert!(hog.is_full() && middling.is_full() && !small.is_full());
        drop(hog);
        assert!(!middling.is_full());
    }
}
