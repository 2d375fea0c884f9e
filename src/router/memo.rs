//! Where recent messages went, by their whole metadata.
//!
//! Traffic repeats its keys. One look-up on exchange, key and properties together then stands in for
//! copying, checking and matching them, and for following any chain of exchanges. The look-up reads
//! bytes that the publisher can change, but only to choose an entry: what is routed and delivered is
//! the entry's own, checked copy.
//!
//! An entry is good until the tables next change. Traffic that does not repeat is detected, and goes
//! straight to the tables.
//!
//! The table is open-addressed with keys inline, so that a hash alone says which cache line holds
//! the answer, and that line can be fetched while other messages are looked up.

use crate::routing::Resolution;
use crate::topology::{QueueId, VhostId};
use ringway_ipc::shm::frame::{ALIGN, align};
use ringway_ipc::shm::memory::Span;
use std::hash::{BuildHasher, Hasher};

const KEY_CHUNKS: usize = 7;
const MAX_METADATA_BYTES: usize = KEY_CHUNKS * ALIGN;
/// It starts small and grows fourfold, to 4 MiB. Beyond that it would be no quicker than the tables.
const MIN_SLOTS: usize = 128;
const MAX_SLOTS: usize = 32 << 10;
/// Until it is at its largest, it has this many slots an entry, so that the first slot tried is right.
const SLOTS_PER_ENTRY: usize = 4;
const MAX_LISTED_QUEUES: usize = 256 << 10;
/// After filling up with little use, it sits out this many messages.
const BYPASS_MESSAGES: u32 = 1 << 20;

/// An entry with metadata of up to 48 bytes takes one cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Entry {
    /// The length of the metadata, which is never 0 in an entry that is used, and the virtual host.
    tag: u32,
    epoch: u32,
    queue_count: u32,
    /// Its only queue. If it has more, their place in `Memo::queues`.
    queue: [QueueId; 1],
    /// The metadata, padded with zeros.
    key: [[u8; ALIGN]; KEY_CHUNKS],
}

const VACANT: Entry = Entry { tag: 0, epoch: 0, queue_count: 0, queue: [QueueId(0)], key: [[0; ALIGN]; KEY_CHUNKS] };

/// Where to look for some metadata.
#[derive(Clone, Copy)]
pub struct Probe {
    tag: u32,
    slot: usize,
}

pub struct Memo {
    slots: Vec<Entry>,
    used: usize,
    queues: Vec<QueueId>,
    epoch: u32,
    hasher: foldhash::fast::RandomState,
    /// Since it was last cleared.
    hits: usize,
    bypass: u32,
}

impl Default for Memo {
    fn default() -> Memo {
        let (slots, hasher) = (vec![VACANT; MIN_SLOTS], Default::default());
        Memo { slots, used: 0, queues: Vec::new(), epoch: 0, hasher, hits: 0, bypass: 0 }
    }
}

impl Memo {
    /// Makes every entry stale.
    pub fn invalidate(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        if self.epoch == 0 {
            self.restart(MIN_SLOTS);
        }
    }

    fn restart(&mut self, slots: usize) {
        self.slots.clear();
        self.slots.resize(slots, VACANT);
        self.queues.clear();
        (self.used, self.hits) = (0, 0);
    }

    /// Starts a look-up. `content` starts with `len` bytes of metadata and their padding, which clients zero.
    #[inline(always)]
    pub fn probe(&self, vhost: VhostId, len: usize, content: Span<'_>) -> Option<Probe> {
        if self.bypass > 0 || !(1..=MAX_METADATA_BYTES).contains(&len) || vhost.0 >> 24 != 0 {
            return None;
        }
        let mut hasher = self.hasher.build_hasher();
        chunks(content, len).for_each(|chunk| hasher.write_u128(chunk));
        let slot = (hasher.finish() ^ u64::from(vhost.0)) as usize & (self.slots.len() - 1);
        Span::from(self.slots[slot].key.as_flattened()).prefetch();
        Some(Probe { tag: vhost.0 << 8 | len as u32, slot })
    }

    /// The slot that holds this metadata, or else the vacant one where it belongs.
    #[inline(always)]
    fn slot(&self, Probe { tag, mut slot }: Probe, content: Span<'_>) -> usize {
        loop {
            let entry = &self.slots[slot];
            let pairs = chunks(content, (tag as u8).into()).zip(&entry.key);
            let difference = pairs.fold(0, |sum, (theirs, &ours)| sum | theirs ^ u128::from_ne_bytes(ours));
            if entry.tag == tag && difference == 0 || entry.tag == 0 {
                return slot;
            }
            slot = (slot + 1) & (self.slots.len() - 1);
        }
    }

    /// The checked metadata and the queues of a message, if the like was seen since the last change.
    #[inline(always)]
    pub fn find(&mut self, probe: Probe, content: Span<'_>) -> Option<(&[u8], &[QueueId])> {
        let entry = &self.slots[self.slot(probe, content)];
        if entry.tag == 0 || entry.epoch != self.epoch {
            return None;
        }
        self.hits += 1;
        Some((&entry.key.as_flattened()[..probe.tag as u8 as usize], entry.queues(&self.queues)))
    }

    /// Notes what the tables said of `metadata`, if it needs nothing but delivering.
    pub fn remember(&mut self, vhost: VhostId, metadata: &[u8], resolution: &Resolution<'_>) {
        self.bypass = self.bypass.saturating_sub(1);
        if self.bypass > 0 || metadata.len() > MAX_METADATA_BYTES || resolution.has_bcc || resolution.queues.is_empty()
        {
            return;
        }
        self.make_room();
        let mut key = VACANT.key;
        key.as_flattened_mut()[..metadata.len()].copy_from_slice(metadata);
        let padded = key.as_flattened().into();
        let Some(probe) = self.probe(vhost, metadata.len(), padded) else { return };
        let slot = self.slot(probe, padded);
        let entry = &mut self.slots[slot];
        self.used += usize::from(entry.tag == 0);
        (entry.tag, entry.epoch, entry.key) = (probe.tag, self.epoch, key);
        if entry.queues(&self.queues) != resolution.queues {
            entry.queue_count = resolution.queues.len() as u32;
            entry.queue = resolution.queues.try_into().unwrap_or_else(|_| {
                self.queues.extend_from_slice(resolution.queues);
                [QueueId((self.queues.len() - resolution.queues.len()) as u32)]
            });
        }
    }

    /// Growing starts afresh: entries come back with their next message.
    fn make_room(&mut self) {
        let slots = self.slots.len();
        if slots < MAX_SLOTS && self.used * SLOTS_PER_ENTRY > slots {
            self.restart(4 * slots);
        } else if self.used > slots / 2 || self.queues.len() > MAX_LISTED_QUEUES {
            self.bypass = if self.hits < self.used { BYPASS_MESSAGES } else { 0 };
            self.restart(slots);
        }
    }
}

/// The chunks of `len` bytes of metadata, with their padding.
#[inline(always)]
fn chunks(content: Span<'_>, len: usize) -> impl Iterator<Item = u128> {
    content.slice(0, align(len)).chunks()
}

impl Entry {
    #[inline(always)]
    fn queues<'a>(&'a self, listed: &'a [QueueId]) -> &'a [QueueId] {
        match self.queue_count {
            1 => &self.queue,
            count => &listed[self.queue[0].0 as usize..][..count as usize],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::ExchangeId;

    const VHOST: VhostId = VhostId(0);

    fn remember(memo: &mut Memo, key: &[u8], queues: &[u32]) {
        let queues = Vec::from_iter(queues.iter().map(|&id| QueueId(id)));
        memo.remember(VHOST, key, &Resolution { exchange: ExchangeId(0), queues: &queues, has_bcc: false, flags: 0 });
    }

    fn find(memo: &mut Memo, vhost: VhostId, key: &[u8]) -> Option<Vec<u32>> {
        let mut padded = key.to_vec();
        padded.resize(align(key.len()), 0);
        let probe = memo.probe(vhost, key.len(), padded.as_slice().into())?;
        let (metadata, queues) = memo.find(probe, padded.as_slice().into())?;
        assert_eq!(metadata, key);
        Some(queues.iter().map(|queue| queue.0).collect())
    }

    #[test]
    fn an_entry_holds_for_one_key_and_one_vhost_until_the_tables_change() {
        let mut memo = Memo::default();
        for queues in [&[7][..], &[1, 2, 3], &[1, 2], &[0]] {
            remember(&mut memo, b"a.b", queues);
            assert_eq!(find(&mut memo, VHOST, b"a.b").unwrap(), queues);
            assert_eq!(find(&mut memo, VHOST, b"a.b\0"), None);
            assert_eq!(find(&mut memo, VhostId(1), b"a.b"), None);
            memo.invalidate();
            assert_eq!(find(&mut memo, VHOST, b"a.b"), None);
        }
    }

    #[test]
    fn it_grows_to_hold_keys_that_repeat() {
        let mut memo = Memo::default();
        for key in (0..5000u32).cycle().take(20_000) {
            if find(&mut memo, VHOST, &key.to_ne_bytes()).is_none() {
                remember(&mut memo, &key.to_ne_bytes(), &[key]);
            }
        }
        assert!((0..5000u32).all(|key| find(&mut memo, VHOST, &key.to_ne_bytes()) == Some(vec![key])));
    }

    #[test]
    fn keys_that_never_repeat_switch_it_off_for_a_while() {
        let mut memo = Memo::default();
        (0..MAX_SLOTS).for_each(|key| remember(&mut memo, &key.to_ne_bytes(), &[1]));
        assert_eq!(memo.used, 0);
        (0..BYPASS_MESSAGES).for_each(|_| remember(&mut memo, b"again", &[2]));
        assert_eq!(find(&mut memo, VHOST, b"again"), Some(vec![2]));
    }
}
