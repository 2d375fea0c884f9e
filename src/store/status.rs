//! What any thread can see of the store.

use crossbeam::utils::CachePadded;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::thread::Thread;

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

/// Wakes the store's thread, once there is one.
#[derive(Default)]
pub struct Bell(OnceLock<Thread>);

impl Bell {
    /// Called by the store's thread before it first looks for work.
    pub fn listen(&self) {
        self.0.get_or_init(std::thread::current);
        // ORDERING(store-listens): pairs with the fence in `ring`. Either the thread or the work is seen.
        fence(SeqCst);
    }

    pub fn ring(&self) {
        let after_fence = || {
            // ORDERING(store-listens): pairs with the fence in `listen`.
            fence(SeqCst);
            self.0.get()
        };
        if let Some(thread) = self.0.get().or_else(after_fence) {
            thread.unpark();
        }
    }
}
