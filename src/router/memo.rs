//! Where recent messages went, by their whole metadata.
//!
//! Traffic repeats its keys. One look-up on exchange, key and properties together then stands in for
//! checking them, matching them and following any chain of exchanges. An entry is good until the
//! tables next change. Traffic that does not repeat is detected, and goes straight to the tables.

use super::scratch::Scratch;
use crate::routing::{Resolution, Tables};
use crate::topology::{ExchangeId, QueueId, VhostId};
use hashbrown::HashTable;
use ringway_ipc::Refusal;
use ringway_ipc::shm::frame::Metadata;
use std::hash::{BuildHasher, Hasher};

/// Beyond these the memo would outgrow the cache, and be no quicker than the tables.
const MAX_ENTRIES: usize = 28 << 10;
const MAX_METADATA_BYTES: usize = 256;
const MAX_LISTED_QUEUES: usize = 256 << 10;
/// After filling up with little use, it sits out this many look-ups.
const BYPASS_LOOKUPS: u32 = 1 << 20;

struct Entry {
    /// Its metadata is at this place in `Memo::keys`.
    key_at: u32,
    len: u32,
    vhost: VhostId,
    exchange: ExchangeId,
    /// Its queues are at this place in `Memo::queues`.
    queues_at: u32,
    queue_count: u32,
    epoch: u64,
}

#[derive(Default)]
pub struct Memo {
    entries: HashTable<Entry>,
    keys: Vec<[u8; 16]>,
    queues: Vec<QueueId>,
    hasher: foldhash::fast::RandomState,
    /// Since it was last cleared.
    hits: usize,
    bypass: u32,
}

#[inline(always)]
fn hash(hasher: &impl BuildHasher, chunks: &[[u8; 16]]) -> u64 {
    let mut hasher = hasher.build_hasher();
    chunks.iter().for_each(|&chunk| hasher.write_u128(u128::from_ne_bytes(chunk)));
    hasher.finish()
}

impl Entry {
    #[inline(always)]
    fn key<'a>(&self, keys: &'a [[u8; 16]]) -> &'a [[u8; 16]] {
        &keys[self.key_at as usize..][..(self.len as usize).div_ceil(16)]
    }

    #[inline(always)]
    fn is_for(&self, vhost: VhostId, metadata: &Scratch, keys: &[[u8; 16]]) -> bool {
        let difference = |(&a, &b): (&[u8; 16], &[u8; 16])| u128::from_ne_bytes(a) != u128::from_ne_bytes(b);
        self.len as usize == metadata.bytes().len()
            && self.vhost == vhost
            && !self.key(keys).iter().zip(metadata.chunks()).any(difference)
    }
}

impl Memo {
    /// What `tables`, now at `epoch`, say of this metadata. `None` if it is cut short.
    #[inline(always)]
    pub fn resolve<'a>(
        &'a mut self,
        tables: &'a mut Tables,
        epoch: u64,
        vhost: VhostId,
        metadata: &Scratch,
    ) -> Option<Result<Resolution<'a>, Box<Refusal>>> {
        if self.bypass > 0 || metadata.bytes().len() > MAX_METADATA_BYTES {
            self.bypass = self.bypass.saturating_sub(1);
            return Some(tables.resolve(vhost, Metadata::parse(metadata.bytes())?));
        }
        let hash = hash(&self.hasher, metadata.chunks());
        match self.entries.find(hash, |entry| entry.is_for(vhost, metadata, &self.keys)) {
            Some(entry) if entry.epoch == epoch => {
                self.hits += 1;
                let (exchange, at, count) = (entry.exchange, entry.queues_at as usize, entry.queue_count as usize);
                Some(Ok(Resolution { exchange, queues: &self.queues[at..at + count], has_bcc: false }))
            }
            _ => {
                let resolution = tables.resolve(vhost, Metadata::parse(metadata.bytes())?);
                if let Ok(resolution @ Resolution { has_bcc: false, .. }) = &resolution {
                    self.remember(hash, epoch, vhost, metadata, resolution);
                }
                Some(resolution)
            }
        }
    }

    #[inline(never)]
    fn remember(&mut self, key_hash: u64, epoch: u64, vhost: VhostId, metadata: &Scratch, resolution: &Resolution<'_>) {
        let Memo { entries, keys, queues, hasher, .. } = self;
        if entries.len() >= MAX_ENTRIES || queues.len() >= MAX_LISTED_QUEUES {
            self.bypass = if self.hits < entries.len() { BYPASS_LOOKUPS } else { 0 };
            self.hits = 0;
            entries.clear();
            keys.clear();
            return queues.clear();
        }
        let found =
            entries.entry(key_hash, |entry| entry.is_for(vhost, metadata, keys), |entry| hash(hasher, entry.key(keys)));
        let (exchange, len) = (resolution.exchange, metadata.bytes().len() as u32);
        let mut entry = found.or_insert_with(|| {
            let key_at = keys.len() as u32;
            keys.extend_from_slice(metadata.chunks());
            Entry { key_at, len, vhost, exchange, queues_at: 0, queue_count: 0, epoch }
        });
        let entry = entry.get_mut();
        (entry.exchange, entry.epoch) = (exchange, epoch);
        if queues[entry.queues_at as usize..][..entry.queue_count as usize] != *resolution.queues {
            (entry.queues_at, entry.queue_count) = (queues.len() as u32, resolution.queues.len() as u32);
            queues.extend_from_slice(resolution.queues);
        }
    }
}
