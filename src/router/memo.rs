//! Where recent messages went, by their whole metadata.
//!
//! Traffic repeats its keys. One look-up on exchange, key and properties together then stands in for
//! copying, checking and matching them, and for following any chain of exchanges. The look-up reads
//! bytes that the publisher can change, but only to choose an entry: what is routed and delivered is
//! the entry's own, checked copy.
//!
//! An entry is good until the tables next change. Traffic that does not repeat is detected, and goes
//! straight to the tables.

use crate::routing::Resolution;
use crate::topology::{QueueId, VhostId};
use hashbrown::HashTable;
use ringway_ipc::shm::frame::{ALIGN, align};
use ringway_ipc::shm::memory::Span;
use std::hash::{BuildHasher, Hasher};

/// Beyond these the memo would outgrow the cache, and be no quicker than the tables.
const MAX_ENTRIES: usize = 28 << 10;
const MAX_METADATA_BYTES: usize = 256;
const MAX_LISTED_QUEUES: usize = 256 << 10;
/// After filling up with little use, it sits out this many messages.
const BYPASS_MESSAGES: u32 = 1 << 20;

struct Entry {
    /// The virtual host and the length of the metadata.
    tag: u64,
    epoch: u64,
    /// Its metadata is at this place in `Memo::keys`, padded with zeros.
    key_at: u32,
    /// Its queues, of which there is one at least, are at this place in `Memo::queues`.
    queues_at: u32,
    queue_count: u32,
}

#[derive(Default)]
pub struct Memo {
    entries: HashTable<Entry>,
    keys: Vec<[u8; ALIGN]>,
    queues: Vec<QueueId>,
    hasher: foldhash::fast::RandomState,
    /// Since it was last cleared.
    hits: usize,
    bypass: u32,
}

#[inline(always)]
fn tag(vhost: VhostId, len: usize) -> u64 {
    u64::from(vhost.0) << 32 | len as u64
}

#[inline(always)]
fn hash(hasher: &impl BuildHasher, tag: u64, padded: Span<'_>) -> u64 {
    let mut hasher = hasher.build_hasher();
    padded.chunks().for_each(|chunk| hasher.write_u128(chunk));
    hasher.finish() ^ tag >> 32
}

impl Entry {
    #[inline(always)]
    fn key<'a>(&self, keys: &'a [[u8; ALIGN]]) -> &'a [[u8; ALIGN]] {
        &keys[self.key_at as usize..][..(self.tag as u32 as usize).div_ceil(ALIGN)]
    }

    #[inline(always)]
    fn is_for(&self, tag: u64, padded: Span<'_>, keys: &[[u8; ALIGN]]) -> bool {
        self.tag == tag
            && self.key(keys).iter().zip(padded.chunks()).all(|(&ours, theirs)| u128::from_ne_bytes(ours) == theirs)
    }
}

impl Memo {
    /// The checked metadata and the queues of a message, if the like was seen at this `epoch`.
    /// `padded` is its `len` bytes of metadata with their padding, which clients zero.
    #[inline(always)]
    pub fn find(&mut self, epoch: u64, vhost: VhostId, len: usize, padded: Span<'_>) -> Option<(&[u8], &[QueueId])> {
        if self.bypass > 0 || len > MAX_METADATA_BYTES {
            return None;
        }
        let tag = tag(vhost, len);
        let entry =
            self.entries.find(hash(&self.hasher, tag, padded), |entry| entry.is_for(tag, padded, &self.keys))?;
        if entry.epoch != epoch {
            return None;
        }
        self.hits += 1;
        let queues = &self.queues[entry.queues_at as usize..][..entry.queue_count as usize];
        Some((&entry.key(&self.keys).as_flattened()[..len], queues))
    }

    /// Notes what the tables said of `metadata`, if it needs nothing but delivering.
    pub fn remember(&mut self, epoch: u64, vhost: VhostId, metadata: &[u8], resolution: &Resolution<'_>) {
        if self.bypass > 0 {
            self.bypass -= 1;
            return;
        }
        if metadata.len() > MAX_METADATA_BYTES || resolution.has_bcc || resolution.queues.is_empty() {
            return;
        }
        let Memo { entries, keys, queues, hasher, .. } = self;
        if entries.len() >= MAX_ENTRIES || queues.len() >= MAX_LISTED_QUEUES {
            self.bypass = if self.hits < entries.len() { BYPASS_MESSAGES } else { 0 };
            self.hits = 0;
            entries.clear();
            keys.clear();
            return queues.clear();
        }
        let mut padded = [0; MAX_METADATA_BYTES];
        padded[..metadata.len()].copy_from_slice(metadata);
        let (tag, padded) = (tag(vhost, metadata.len()), &padded[..align(metadata.len())]);
        let found = entries.entry(
            hash(hasher, tag, padded.into()),
            |entry| entry.is_for(tag, padded.into(), keys),
            |entry| hash(hasher, entry.tag, entry.key(keys).as_flattened().into()),
        );
        let entry = found
            .or_insert_with(|| {
                let key_at = keys.len() as u32;
                keys.extend_from_slice(padded.as_chunks().0);
                Entry { tag, epoch, key_at, queues_at: 0, queue_count: 0 }
            })
            .into_mut();
        entry.epoch = epoch;
        if queues[entry.queues_at as usize..][..entry.queue_count as usize] != *resolution.queues {
            (entry.queues_at, entry.queue_count) = (queues.len() as u32, resolution.queues.len() as u32);
            queues.extend_from_slice(resolution.queues);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::ExchangeId;

    const VHOST: VhostId = VhostId(0);

    fn remember(memo: &mut Memo, epoch: u64, key: &[u8], queue: u32) {
        memo.remember(
            epoch,
            VHOST,
            key,
            &Resolution { exchange: ExchangeId(0), queues: &[QueueId(queue)], has_bcc: false },
        );
    }

    fn find(memo: &mut Memo, epoch: u64, vhost: VhostId, key: &[u8]) -> Option<u32> {
        let mut padded = key.to_vec();
        padded.resize(align(key.len()), 0);
        memo.find(epoch, vhost, key.len(), padded.as_slice().into()).map(|(_, queues)| queues[0].0)
    }

    #[test]
    fn an_entry_holds_for_one_key_one_vhost_and_one_epoch() {
        let mut memo = Memo::default();
        remember(&mut memo, 1, b"a.b", 7);
        assert_eq!(find(&mut memo, 1, VHOST, b"a.b"), Some(7));
        assert_eq!(find(&mut memo, 1, VHOST, b"a.b\0"), None);
        assert_eq!(find(&mut memo, 1, VhostId(1), b"a.b"), None);
        assert_eq!(find(&mut memo, 2, VHOST, b"a.b"), None);
        remember(&mut memo, 2, b"a.b", 8);
        assert_eq!(find(&mut memo, 2, VHOST, b"a.b"), Some(8));
    }

    #[test]
    fn keys_that_never_repeat_switch_it_off_for_a_while() {
        let mut memo = Memo::default();
        (0..=MAX_ENTRIES).for_each(|key| remember(&mut memo, 1, &key.to_ne_bytes(), 1));
        (0..BYPASS_MESSAGES).for_each(|_| remember(&mut memo, 1, b"again", 2));
        assert!(memo.entries.is_empty());
        remember(&mut memo, 1, b"again", 2);
        assert_eq!(find(&mut memo, 1, VHOST, b"again"), Some(2));
    }
}
