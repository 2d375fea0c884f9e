//! Wakes the store's thread, and lets it gather messages for its next sync.
//!
//! A publisher with a window of unconfirmed messages sends as many more as a sync has just confirmed.
//! A store that started the next sync at once would miss those, and the window would go round in two
//! parts for ever, at two syncs a lap. So the store waits a little for them.

use crossbeam::utils::CachePadded;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::thread::{self, Thread};
use std::time::Instant;

#[derive(Default)]
pub struct Bell {
    thread: OnceLock<Thread>,
    /// The durable messages that all clients have submitted.
    messages: CachePadded<AtomicU64>,
    /// A batch rings only once `messages` has reached this.
    goal: AtomicU64,
    /// While this is set, an edit of the catalog does not ring.
    ignores_edits: AtomicBool,
}

impl Bell {
    /// Called by the store's thread before it first looks for work.
    pub fn listen(&self) {
        self.thread.get_or_init(thread::current);
        // ORDERING(store-listens): pairs with the fence in `ring`. Either the thread or the work is seen.
        fence(SeqCst);
    }

    pub fn ring(&self) {
        let after_fence = || {
            // ORDERING(store-listens): pairs with the fence in `listen`.
            fence(SeqCst);
            self.thread.get()
        };
        if let Some(thread) = self.thread.get().or_else(after_fence) {
            thread.unpark();
        }
    }

    /// Follows an edit of the catalog.
    pub fn ring_for_edit(&self) {
        // The catalog's lock orders this: either the next turn finds the edit, or the edit finds this cleared.
        if !self.ignores_edits.load(Relaxed) {
            self.ring();
        }
    }

    /// Sleeps until `deadline` or until `is_needed`, whatever edits are made. A turn must follow.
    pub fn gather_edits(&self, deadline: Instant, is_needed: impl Fn() -> bool) {
        self.ignores_edits.store(true, Relaxed);
        sleep_until(deadline, is_needed);
        self.ignores_edits.store(false, Relaxed);
    }

    /// Follows the submission of a batch with so many durable messages.
    pub fn announce(&self, messages: u64) {
        // ORDERING(store-gathers): pairs with the end of `gather`. Either the batch is seen, or that the goal is gone.
        if self.messages.fetch_add(messages, SeqCst) + messages >= self.goal.load(SeqCst) {
            self.ring();
        }
    }

    pub fn messages(&self) -> u64 {
        self.messages.load(Relaxed)
    }

    /// Sleeps until `goal` messages have been submitted in all, or until `deadline`. A turn must follow.
    pub fn gather(&self, goal: u64, deadline: Instant) {
        self.goal.store(goal, Relaxed);
        sleep_until(deadline, || self.messages() >= goal);
        // ORDERING(store-gathers): pairs with `announce`.
        self.goal.store(0, SeqCst);
        self.messages.load(SeqCst);
    }
}

fn sleep_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done()
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        thread::park_timeout(left);
    }
}
