//! Bodies that stay where their publisher wrote them.
//!
//! A *pool* is a region of equal *slots*, which one client writes and consumers map read-only. Rings carry
//! only a [`Place`] in it. A slot is the client's until it publishes that place, and then the daemon's until
//! no queue or consumer needs it. A pool has [`Signals`] of its own, whose `released` word has a bit for each
//! slot that has come back and has not been collected.

use super::memory::Span;
use super::signals::{Fence, Signals};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most slots in a pool. A set of them fits in a word, with a bit to spare.
pub const MAX_SLOTS: usize = 63;

/// Where a body lies.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Place {
    /// Never reused by a daemon.
    pub pool: u64,
    /// The body starts at the start of this slot.
    pub slot: u32,
    /// The length of the body.
    pub len: u32,
}

impl Place {
    /// The size of a place in a frame.
    pub const BYTES: usize = 16;

    /// The place as it lies in a frame.
    pub fn to_bytes(self) -> [u8; Place::BYTES] {
        (u128::from(self.pool) | u128::from(self.slot) << 64 | u128::from(self.len) << 96).to_le_bytes()
    }

    /// Reads the body of a frame, once. `None` if it is too short.
    pub fn read(body: Span<'_>) -> Option<Place> {
        let bits = body.chunks().next()?;
        Some(Place { pool: bits as u64, slot: (bits >> 64) as u32, len: (bits >> 96) as u32 })
    }

    /// Its offset in a pool of `pool_bytes` with slots of `slot_bytes`, if it fits there.
    pub fn offset(self, slot_bytes: usize, pool_bytes: usize) -> Option<usize> {
        let (slot, slots) = (self.slot as usize, pool_bytes.checked_div(slot_bytes)?);
        (slot < slots && self.len as usize <= slot_bytes).then(|| slot * slot_bytes)
    }
}

/// Gives a slot back to the client that writes its pool.
pub fn give_back(pool: &Signals, slot: u32) {
    // ORDERING(slot-back): pairs with the Acquire swap in `collect`.
    pool.released.0.fetch_or(1 << slot, Release);
    Fence::Symmetric.after_work();
    pool.writer_asleep.0.wake();
}

/// Whether [`collect`] would find any.
pub fn has_come_back(pool: &Signals) -> bool {
    pool.released.0.load(Relaxed) != 0
}

/// Takes the set of slots that have come back.
pub fn collect(pool: &Signals) -> u64 {
    // ORDERING(slot-back): pairs with the Release in `give_back`.
    pool.released.0.swap(0, Acquire)
}
