//! Telling cheaply that a change cannot have altered where a message goes, so that a cached answer outlives it.
//!
//! A binding takes a message only if the message visits its exchange and, for direct and topic, has all the words
//! that the binding spells out. A footprint has a few bits for each of those exchanges and words. So a change is of no
//! concern to a message that lacks one of its bits.

use super::topic::spelt_out;
use crate::topology::ExchangeId;
use foldhash::fast::FixedState;
use std::hash::BuildHasher;
use std::ops::BitOr;

const EXCHANGE_BITS: u32 = 8;
const WORD_BITS: u32 = u64::BITS - EXCHANGE_BITS;
/// An answer that is older than this many changes is worked out again.
const REMEMBERED_CHANGES: u64 = 64;

/// What a message has, or what a change needs of the messages that it concerns. The default needs nothing.
#[derive(Clone, Copy, Default)]
pub struct Footprint(u64);

impl Footprint {
    /// That of a message which every change concerns.
    pub const ANY_MESSAGE: Footprint = Footprint(u64::MAX);
    pub(super) const EVERY_EXCHANGE: Footprint = Footprint(((1 << EXCHANGE_BITS) - 1) << WORD_BITS);

    pub(super) fn of_exchange(id: ExchangeId) -> Footprint {
        Footprint(1 << (WORD_BITS + id.0 % EXCHANGE_BITS))
    }

    /// That of a routing key or a pattern. `*` and `#` count in neither.
    pub(super) fn of_words(key: &[u8]) -> Footprint {
        let bit = |hash: u32| 1 << ((u64::from(hash) * u64::from(WORD_BITS)) >> 32);
        let hashes = spelt_out(key).map(|word| FixedState::default().hash_one(word));
        Footprint(hashes.fold(0, |bits, hash| bits | bit(hash as u32) | bit((hash >> 32) as u32)))
    }
}

impl BitOr for Footprint {
    type Output = Footprint;

    fn bitor(self, other: Footprint) -> Footprint {
        Footprint(self.0 | other.0)
    }
}

/// The footprints of the latest changes to some tables.
pub struct ChangeLog {
    epoch: u64,
    footprints: [Footprint; REMEMBERED_CHANGES as usize],
}

impl Default for ChangeLog {
    fn default() -> ChangeLog {
        ChangeLog { epoch: 1, footprints: [Footprint::default(); _] }
    }
}

impl ChangeLog {
    /// Counts changes, from 1. No answer from epoch 0 holds.
    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn note(&mut self, change: Footprint) {
        self.footprints[(self.epoch % REMEMBERED_CHANGES) as usize] = change;
        self.epoch += 1;
    }

    /// Whether a message surely still goes where it did `age` changes ago.
    #[inline]
    pub fn spares(&self, message: Footprint, age: u64) -> bool {
        let lacks_a_bit_of = |epoch: u64| self.footprints[(epoch % REMEMBERED_CHANGES) as usize].0 & !message.0 != 0;
        age <= REMEMBERED_CHANGES && (self.epoch - age..self.epoch).all(lacks_a_bit_of)
    }
}
