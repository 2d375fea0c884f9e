//! Telling cheaply that a change cannot have altered where a message goes, so that a cached answer outlives it.
//!
//! A binding takes a message only if the message visits its exchange and, for direct and topic, has all the words
//! that the binding spells out. Once it is there, the message also reaches its queue. A footprint has a few bits for
//! each of those exchanges, words and queues. So a change is of no concern to a message that lacks one of its bits.

use super::message::Message;
use super::tables::Resolution;
use super::topic::spelt_out;
use crate::topology::{ExchangeId, QueueId};
use foldhash::fast::FixedState;
use ringway_ipc::shm::frame::Metadata;
use std::hash::BuildHasher;
use std::ops::BitOr;

const WORD_BITS: u32 = 64;
const EXCHANGE_BITS: u32 = 16;
const QUEUE_BITS: u32 = u128::BITS - WORD_BITS - EXCHANGE_BITS;
/// The log has this many changes, and this many blocks of as many changes each.
const LOG_LEN: u64 = 64;

/// What a message has, or what a change needs of the messages that it concerns. The default needs nothing.
#[derive(Clone, Copy, Default)]
pub struct Footprint(u128);

impl Footprint {
    /// That of a message which was resolved so.
    pub fn of_message(metadata: Metadata<'_>, resolution: &Resolution<'_>) -> Footprint {
        let every_exchange = Footprint(((1 << EXCHANGE_BITS) - 1) << WORD_BITS);
        let exchanges =
            if resolution.is_one_hop { Footprint::of_exchange(resolution.exchange) } else { every_exchange };
        let words = Message::queued(metadata).keys().map(Footprint::of_words);
        words.chain(resolution.queues.iter().copied().map(Footprint::of_queue)).fold(exchanges, BitOr::bitor)
    }

    pub(super) fn of_exchange(id: ExchangeId) -> Footprint {
        Footprint(1 << (WORD_BITS + id.0 % EXCHANGE_BITS))
    }

    pub(super) fn of_queue(id: QueueId) -> Footprint {
        Footprint(1 << (WORD_BITS + EXCHANGE_BITS + id.0 % QUEUE_BITS))
    }

    /// That of a routing key or a pattern. `*` and `#` count in neither.
    pub(super) fn of_words(key: &[u8]) -> Footprint {
        let bit = |hash: u64| 1 << (hash as u32 % WORD_BITS);
        let hashes = spelt_out(key).map(|word| FixedState::default().hash_one(word));
        Footprint(hashes.fold(0u64, |bits, hash| bits | bit(hash) | bit(hash >> 32)).into())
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
    changes: [u128; LOG_LEN as usize],
    /// The bits that all the changes of a block have, as those of a deleted queue's bindings do.
    blocks: [u128; LOG_LEN as usize],
}

impl Default for ChangeLog {
    fn default() -> ChangeLog {
        ChangeLog { epoch: 1, changes: [0; _], blocks: [0; _] }
    }
}

impl ChangeLog {
    /// Counts changes, from 1.
    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn note(&mut self, Footprint(change): Footprint) {
        self.changes[(self.epoch % LOG_LEN) as usize] = change;
        let block = &mut self.blocks[(self.epoch / LOG_LEN % LOG_LEN) as usize];
        *block = if self.epoch.is_multiple_of(LOG_LEN) { change } else { *block & change };
        self.epoch += 1;
    }

    /// Whether a message surely still goes where it did `age` changes ago.
    #[inline]
    pub fn spares(&self, Footprint(message): Footprint, age: u64) -> bool {
        let (first, end) = (self.epoch - age, self.epoch);
        let (log, mut entries) = match age {
            ..=LOG_LEN => (&self.changes, first..end),
            _ => (&self.blocks, first / LOG_LEN..end.div_ceil(LOG_LEN)),
        };
        entries.end - entries.start <= LOG_LEN && entries.all(|entry| log[(entry % LOG_LEN) as usize] & !message != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_never_overlooked_however_old() {
        let (message, other) = (Footprint::of_queue(QueueId(1)), Footprint::of_queue(QueueId(2)));
        for before in [0, 62, 63, 64, 5000] {
            let mut log = ChangeLog::default();
            (0..before).for_each(|_| log.note(other));
            log.note(message);
            for later in 0..5000 {
                assert!(!log.spares(message, later + 1));
                assert!(later < 200 || log.spares(message, (later - LOG_LEN).min(4000)));
                log.note(other);
            }
        }
    }
}
