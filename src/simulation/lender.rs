//! A publisher's pool of loans.

use super::plan::MAX_BODY_BYTES;
use super::publisher::map_writable;
use ringway_ipc::shm::loans::{self, Place};
use ringway_ipc::shm::memory::{Region, SignalsPage};
use std::os::fd::OwnedFd;

/// Whole pages, whatever their size.
pub const SLOT_BYTES: usize = 64 << 10;
/// More than one queue may borrow.
pub const SLOTS: u32 = 48;
const _: () = assert!(MAX_BODY_BYTES <= SLOT_BYTES);

pub struct Lender {
    id: u64,
    slots: Region,
    signals: SignalsPage,
    free: Vec<u32>,
}

impl Lender {
    pub fn open(id: u64, descriptors: Vec<OwnedFd>) -> Lender {
        let (slots, signals) = map_writable(&mut descriptors.into_iter());
        Lender { id, slots, signals, free: (0..SLOTS).collect() }
    }

    pub fn lend(&mut self, body: &[u8]) -> Option<Place> {
        let slot = self.free.pop()?;
        self.slots.write(slot as usize * SLOT_BYTES, body.into());
        Some(Place { pool: self.id, slot, len: body.len() as u32 })
    }

    /// Spoils the slots that have come back, so that anybody who still reads one finds out.
    pub fn collect(&mut self) {
        let returned = loans::collect(&self.signals);
        for slot in (0..SLOTS).filter(|slot| returned & 1 << slot != 0) {
            assert!(!self.free.contains(&slot), "slot {slot} came back twice");
            self.slots.write(slot as usize * SLOT_BYTES, [0xff; 8].as_slice().into());
            self.free.push(slot);
        }
    }

    pub fn has_all_slots(&self) -> bool {
        self.free.len() == SLOTS as usize
    }
}
