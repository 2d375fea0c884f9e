//! What any thread can see of the store.

use crossbeam::utils::CachePadded;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// The store's progress and health.
pub struct Status {
    clients: Box<[Progress]>,
    pub(super) pending_bytes: CachePadded<AtomicUsize>,
    pub(super) is_low: AtomicBool,
    pub(super) is_full: AtomicBool,
    pub(super) failure: OnceLock<String>,
}

#[derive(Default)]
struct Progress {
    submitted: CachePadded<AtomicU64>,
    synced: CachePadded<AtomicU64>,
}

impl Status {
    pub(super) fn new(clients: usize) -> Status {
        Status {
            clients: (0..clients).map(|_| Progress::default()).collect(),
            pending_bytes: CachePadded::default(),
            is_low: AtomicBool::new(false),
            is_full: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    /// The number of clients.
    pub fn clients(&self) -> usize {
        self.clients.len()
    }

    /// How many batches that need a sync this client has submitted.
    #[inline]
    pub fn submitted(&self, client: usize) -> u64 {
        // ORDERING(batch-submitted): pairs with the Release store in `count_submitted`.
        self.clients[client].submitted.load(Acquire)
    }

    /// How many of those are on disk, with every catalog edit made before them.
    #[inline]
    pub fn synced(&self, client: usize) -> u64 {
        // ORDERING(batch-synced): pairs with the Release store in `set_synced`.
        self.clients[client].synced.load(Acquire)
    }

    /// The memory held by what is submitted and not yet written.
    #[inline]
    pub fn pending_bytes(&self) -> usize {
        self.pending_bytes.load(Relaxed)
    }

    /// Whether the free space is under the reserve, or a write is waiting for space.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.is_low.load(Relaxed)
    }

    /// Whether `synced` cannot move for now: the disk is full, or the store has failed.
    pub fn is_stalled(&self) -> bool {
        self.is_full.load(Relaxed) || self.failure.get().is_some()
    }

    /// Why the store has stopped for good, if it has. From then on `synced` never moves.
    pub fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }

    pub(super) fn count_submitted(&self, client: usize) {
        let submitted = &self.clients[client].submitted;
        // ORDERING(batch-submitted): pairs with the Acquire load in `submitted`.
        submitted.store(submitted.load(Relaxed) + 1, Release);
    }

    pub(super) fn set_synced(&self, client: usize, batches: u64) {
        // ORDERING(batch-synced): pairs with the Acquire load in `synced`.
        self.clients[client].synced.store(batches, Release);
    }
}
