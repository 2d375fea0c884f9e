//! Turns a [`Store`] on a thread of its own.

use super::{Result, Store, StoreError};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How often to look whether something else has freed space.
const LOW_SPACE_INTERVAL: Duration = Duration::from_millis(50);
/// After a sync the store gathers messages for half as long as that took, but no longer than this.
const MAX_GATHERING: Duration = Duration::from_millis(1);
/// Edits that no confirm waits for are synced at most this often. A sync for each would halve their rate.
const EDIT_SYNC_INTERVAL: Duration = Duration::from_millis(20);
/// With this much waiting, a sync costs little beside the writing, and gathering would only idle the disk.
const ENOUGH_BYTES: usize = 1 << 20;

/// A running store. Dropping it stops it.
pub struct StoreThread {
    handle: Option<JoinHandle<Result<()>>>,
    is_stopping: Arc<AtomicBool>,
}

impl Store {
    /// Starts a thread that sleeps whenever there is nothing to do.
    pub fn spawn(mut self) -> std::io::Result<StoreThread> {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let flag = is_stopping.clone();
        let handle = thread::Builder::new().name("ringway-store".into()).spawn(move || {
            self.bell.listen();
            // Confirms must not wait for ever on a thread that is gone.
            while catch_unwind(AssertUnwindSafe(|| self.run(&flag))).is_err() {
                self.fail(&panicked());
            }
            self.stop()
        })?;
        Ok(StoreThread { handle: Some(handle), is_stopping })
    }

    fn run(&mut self, is_stopping: &AtomicBool) {
        // ORDERING(store-stops): pairs with the Release store in `join`, so the last batches are seen.
        while !is_stopping.load(Acquire) {
            let began = Instant::now();
            match self.turn() {
                true => self.gather(began),
                false if self.needs_polling() => thread::park_timeout(LOW_SPACE_INTERVAL),
                false => thread::park(),
            }
        }
    }

    fn gather(&mut self, turn_began: Instant) {
        if let Some(goal) = self.expected_messages.take().filter(|_| self.status().pending_bytes() < ENOUGH_BYTES) {
            let now = Instant::now();
            self.bell.gather(goal, now + MAX_GATHERING.min((now - turn_began) / 2));
        } else if self.has_synced_edits {
            self.bell.gather_edits(Instant::now() + EDIT_SYNC_INTERVAL, || self.status().pending_bytes() > 0);
        }
    }
}

fn panicked() -> StoreError {
    StoreError::Failed("the store's thread panicked".into())
}

impl StoreThread {
    /// Writes and syncs all that was submitted. Fails if the store had failed, or if the disk is full.
    pub fn stop(mut self) -> Result<()> {
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        // ORDERING(store-stops): pairs with the Acquire load in `run`.
        self.is_stopping.store(true, Release);
        handle.thread().unpark();
        handle.join().unwrap_or_else(|_| Err(panicked()))
    }
}

impl Drop for StoreThread {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            tracing::error!("{error}");
        }
    }
}
