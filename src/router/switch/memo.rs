//! Where recent messages went, by their whole metadata.
//!
//! Traffic repeats its keys. One look-up on exchange, key and properties together then stands in for
//! copying, checking and matching them, and for following any chain of exchanges. The look-up reads
//! bytes that the publisher can change, but only to choose an entry: what is routed and delivered is
//! the entry's own, checked copy.
//!
//! An entry is good until a change to the tables may concern it. Traffic that does not repeat is detected, and
//! passes it by for a while.
//!
//! Entries lie end to end, behind an open-addressed index that is small enough to stay in the cache. So a
//! look-up soon knows which line holds the answer, and that line can be fetched while other messages are looked up.

use crate::routing::{ChangeLog, Footprint, Resolution};
use crate::topology::{QueueId, VhostId};
use foldhash::fast::{FoldHasher, RandomState};
use ringway_ipc::shm::frame::{ALIGN, align};
use ringway_ipc::shm::memory::Span;
use ringway_ipc::shm::ring::CACHE_LINE_BYTES;
use rkyv::util::AlignedVec;
use std::array;
use std::hash::{BuildHasher, Hasher};

const LEN_BITS: u32 = 10;
const MAX_METADATA_BYTES: usize = (1 << LEN_BITS) - 1;
/// The index starts small, and grows eightfold.
const MIN_SLOTS: usize = 1 << 10;
const MAX_SLOTS: usize = 512 << 10;
/// So that the first slot tried is usually right.
const SLOTS_PER_ENTRY: usize = 4;
/// A slot has an entry's line in these bits, and bits of its hash in the others. Line 0 is no entry's.
const LINE_MASK: u32 = (MAX_LINES - 1) as u32;
const MAX_LINES: usize = 128 << 10;
const MAX_LISTED_QUEUES: usize = 256 << 10;
/// After filling up with little use, it sits out this many messages for each entry that it had.
const BYPASS_MESSAGES_PER_ENTRY: usize = 64;

/// Starts an entry. The metadata follows, padded with zeros, so that up to 48 bytes of it share this line.
#[derive(Clone, Copy)]
struct Head {
    /// The virtual host, and the length of the metadata.
    tag: u32,
    /// When it was last known to hold.
    epoch: u32,
    queue_count: u32,
    /// Its only queue. If it has more, their place in `Memo::queues`.
    queue: u32,
}

impl Head {
    #[inline(always)]
    fn read(bytes: &[u8; ALIGN]) -> Head {
        let [tag, epoch, queue_count, queue] = array::from_fn(|at| u32::from_ne_bytes(bytes.as_chunks().0[at]));
        Head { tag, epoch, queue_count, queue }
    }
}

#[derive(Clone, Copy)]
pub enum Queues<'a> {
    One(QueueId),
    Many(&'a [QueueId]),
}

/// The entry that some metadata probably has.
#[derive(Clone, Copy)]
pub struct Probe {
    tag: u32,
    line: u32,
}

impl Probe {
    #[inline(always)]
    fn start(self) -> usize {
        self.line as usize * CACHE_LINE_BYTES
    }
}

/// Starts look-ups for one virtual host.
pub struct Index<'a> {
    slots: &'a [u32],
    entries: &'a [u8],
    hasher: FoldHasher<'static>,
    vhost_tag: u32,
}

impl Index<'_> {
    /// The slot where some metadata is or belongs, that slot's bits of its hash, and what the slot leads to.
    #[inline(always)]
    fn slot(&self, len: usize, padded: Span<'_>) -> (usize, u32, Probe) {
        let mut hasher = self.hasher.clone();
        let mut chunks = padded.chunks();
        // Written out, as a loop would be unrolled for lengths that are rare.
        if let Some(first) = chunks.next() {
            hasher.write_u128(first);
            if let Some(second) = chunks.next() {
                hasher.write_u128(second);
                if let Some(third) = chunks.next() {
                    hasher.write_u128(third);
                    chunks.for_each(|chunk| hasher.write_u128(chunk));
                }
            }
        }
        let hash = hasher.finish();
        let (mut slot, hash_bits) = (hash as usize, (hash >> 32) as u32 & !LINE_MASK);
        loop {
            slot &= self.slots.len() - 1;
            let held = self.slots[slot];
            if held & !LINE_MASK == hash_bits || held == 0 {
                return (slot, hash_bits, Probe { tag: self.vhost_tag | len as u32, line: held & LINE_MASK });
            }
            slot += 1;
        }
    }

    /// Starts a look-up for `len` bytes of metadata. Clients zero their padding.
    #[inline(always)]
    pub fn probe(&self, len: usize, padded: Span<'_>) -> Option<Probe> {
        if len > MAX_METADATA_BYTES {
            return None;
        }
        let (.., probe) = self.slot(len, padded);
        Span::from(self.entries).prefetch_at(probe.start());
        (probe.line != 0).then_some(probe)
    }
}

pub struct Memo {
    slots: Vec<u32>,
    entries: AlignedVec<CACHE_LINE_BYTES>,
    /// For each line that starts an entry.
    footprints: Vec<Footprint>,
    queues: Vec<QueueId>,
    hasher: RandomState,
    /// The entries made, and the messages that they have served, since it last started afresh.
    used: usize,
    hits: usize,
    bypass: usize,
}

impl Default for Memo {
    fn default() -> Memo {
        // Only address space until it is used. Growing would be a long copy.
        let (entries, footprints) =
            (AlignedVec::with_capacity(MAX_LINES * CACHE_LINE_BYTES), Vec::with_capacity(MAX_LINES));
        let (slots, queues, hasher) = Default::default();
        let mut memo = Memo { slots, entries, footprints, queues, hasher, used: 0, hits: 0, bypass: 0 };
        memo.restart(MIN_SLOTS);
        memo
    }
}

impl Memo {
    /// Entries keep only 32 bits of an epoch.
    pub fn note_change(&mut self, changes: &ChangeLog) {
        if changes.epoch() as u32 == 0 {
            self.restart(MIN_SLOTS);
        }
    }

    fn restart(&mut self, slots: usize) {
        self.slots = vec![0; slots];
        self.entries.clear();
        self.entries.resize(CACHE_LINE_BYTES, 0);
        self.footprints.clear();
        self.queues.clear();
        (self.used, self.hits) = (0, 0);
    }

    /// `None` while it is switched off.
    #[inline(always)]
    pub fn index(&self, vhost: VhostId) -> Option<Index<'_>> {
        let mut hasher = self.hasher.build_hasher();
        hasher.write_u128(vhost.0.into());
        let is_on = self.bypass == 0 && vhost.0 <= u32::MAX >> LEN_BITS && !self.slots.is_empty();
        is_on.then(|| Index { slots: &self.slots, entries: &self.entries, hasher, vhost_tag: vhost.0 << LEN_BITS })
    }

    /// The head of the probe's entry, if that is really the one for this metadata.
    #[inline(always)]
    fn head(&self, probe: Probe, padded: Span<'_>) -> Option<Head> {
        let (head, ours) = self.entries.get(probe.start()..)?.split_first_chunk()?;
        let mut pairs = padded.chunks().zip(ours.get(..padded.size())?.as_chunks().0);
        let head = Head::read(head);
        (head.tag == probe.tag && pairs.all(|(theirs, &ours)| theirs == u128::from_le_bytes(ours))).then_some(head)
    }

    /// The checked metadata and the queues of a message, if the like was seen and no change since concerns it.
    #[inline(always)]
    pub fn find(&mut self, probe: Probe, padded: Span<'_>, changes: &ChangeLog) -> Option<(&[u8], Queues<'_>)> {
        let head = self.head(probe, padded)?;
        if head.epoch != changes.epoch() as u32 && !self.renew(probe, head, changes) {
            return None;
        }
        let queues = match head.queue_count {
            1 => Queues::One(QueueId(head.queue)),
            count => Queues::Many(&self.queues[head.queue as usize..][..count as usize]),
        };
        let start = probe.start() + ALIGN;
        Some((&self.entries[start..start + (probe.tag as usize & MAX_METADATA_BYTES)], queues))
    }

    /// Brings an entry from an earlier epoch into this one, unless a change since concerns it.
    #[inline(never)]
    fn renew(&mut self, probe: Probe, head: Head, changes: &ChangeLog) -> bool {
        let epoch = changes.epoch() as u32;
        let is_spared = changes.spares(self.footprints[probe.line as usize], (epoch - head.epoch).into());
        if is_spared {
            self.write_head(probe, Head { epoch, ..head });
        }
        is_spared
    }

    fn write_head(&mut self, probe: Probe, Head { tag, epoch, queue_count, queue }: Head) {
        let words = [tag, epoch, queue_count, queue].map(u32::to_ne_bytes);
        self.entries[probe.start()..][..ALIGN].copy_from_slice(words.as_flattened());
    }

    #[inline(always)]
    pub fn count_hits(&mut self, hits: usize) {
        self.hits += hits;
    }

    #[inline(always)]
    pub fn is_off(&self) -> bool {
        self.bypass > 0
    }

    /// Counts messages that went another way.
    #[inline(always)]
    pub fn sit_out(&mut self, messages: usize) {
        self.bypass = self.bypass.saturating_sub(messages);
    }

    /// Counts a message that the tables had to resolve, and says whether to [`Memo::remember`] it.
    #[inline(always)]
    pub fn wants(&mut self, metadata: &[u8], resolution: &Resolution<'_>) -> bool {
        self.sit_out(1);
        self.bypass == 0
            && metadata.len() <= MAX_METADATA_BYTES
            && !resolution.has_bcc
            && resolution.flags == 0
            && !resolution.queues.is_empty()
    }

    /// Notes the queues of `metadata`, which it wants, as of `epoch`.
    pub fn remember(&mut self, vhost: VhostId, metadata: &[u8], queues: &[QueueId], epoch: u64, footprint: Footprint) {
        self.make_room();
        // It is written as a new entry first, for the padding.
        let line = self.entries.len() / CACHE_LINE_BYTES;
        let (start, end) = (self.entries.len(), self.entries.len() + ALIGN + metadata.len());
        self.entries.resize(end.next_multiple_of(CACHE_LINE_BYTES), 0);
        self.entries[start + ALIGN..end].copy_from_slice(metadata);
        let padded = Span::from(&self.entries[start + ALIGN..align(end)]);
        let Some((slot, hash_bits, mut probe)) = self.index(vhost).map(|index| index.slot(metadata.len(), padded))
        else {
            return self.entries.resize(start, 0);
        };
        let former = self.head(probe, padded);
        if former.is_some() {
            self.entries.resize(start, 0);
        } else {
            (probe.line, self.slots[slot]) = (line as u32, line as u32 | hash_bits);
            self.footprints.resize(line + 1, footprint);
            self.used += 1;
        }
        let listed_at =
            |head: &Head| self.queues.get(head.queue as usize..).is_some_and(|list| list.starts_with(queues));
        let queue = match (queues, former.filter(|head| head.queue_count > 1).filter(listed_at)) {
            ([only], _) => only.0,
            (_, Some(unchanged)) => unchanged.queue,
            (_, None) => {
                self.queues.extend_from_slice(queues);
                (self.queues.len() - queues.len()) as u32
            }
        };
        let head = Head { tag: probe.tag, epoch: epoch as u32, queue_count: queues.len() as u32, queue };
        self.write_head(probe, head);
        self.footprints[probe.line as usize] = footprint;
    }

    /// Growing starts afresh: entries come back with their next message.
    fn make_room(&mut self) {
        let (slots, is_crowded) = (self.slots.len(), self.used * SLOTS_PER_ENTRY >= self.slots.len());
        let is_full = self.entries.len() + ALIGN + MAX_METADATA_BYTES > MAX_LINES * CACHE_LINE_BYTES;
        if is_crowded && slots < MAX_SLOTS {
            self.restart(8 * slots);
        } else if is_crowded || is_full || self.queues.len() > MAX_LISTED_QUEUES {
            self.bypass = if self.hits < self.used { BYPASS_MESSAGES_PER_ENTRY * self.used } else { 0 };
            self.restart(slots);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::Tables;
    use crate::topology::{Change, Edge, ExchangeId, Target};
    use ringway_ipc::shm::frame::Metadata;
    use ringway_ipc::{ExchangeType, Table};

    const VHOST: VhostId = VhostId(0);
    const EXCHANGE: ExchangeId = ExchangeId(0);

    /// Returns whether the memo wanted it.
    fn remember(memo: &mut Memo, key: &[u8], queues: &[u32], changes: &ChangeLog) -> bool {
        let queues = &Vec::from_iter(queues.iter().map(|&id| QueueId(id)));
        let resolution = Resolution {
            exchange: EXCHANGE,
            queues,
            has_bcc: false,
            flags: 0,
            is_one_hop: true,
            may_read_headers: false,
        };
        let footprint = Footprint::of_message(Metadata { key, ..Metadata::default() }, &resolution);
        memo.wants(key, &resolution).then(|| memo.remember(VHOST, key, queues, changes.epoch(), footprint)).is_some()
    }

    fn find(memo: &mut Memo, vhost: VhostId, key: &[u8], changes: &ChangeLog) -> Option<Vec<u32>> {
        let mut padded = key.to_vec();
        padded.resize(align(key.len()), 0);
        let probe = memo.index(vhost)?.probe(key.len(), padded.as_slice().into())?;
        let (metadata, queues) = memo.find(probe, padded.as_slice().into(), changes)?;
        assert_eq!(metadata, key);
        Some(match queues {
            Queues::One(queue) => vec![queue.0],
            Queues::Many(queues) => queues.iter().map(|queue| queue.0).collect(),
        })
    }

    #[test]
    fn an_entry_holds_for_one_key_and_one_vhost_until_a_change_concerns_it() {
        let (mut memo, mut tables) = (Memo::default(), Tables::new(0));
        let (name, kind) = ("x".into(), ExchangeType::Topic);
        tables.apply(&Change::AddExchange { id: EXCHANGE, vhost: VHOST, name, kind, internal: false });
        let bind = |key: &str, queue| {
            let target = Target::Queue(QueueId(queue));
            Change::Bind(Edge { source: EXCHANGE, target, key: key.into(), arguments: Table::new() }.into())
        };
        for (round, queues) in (0..).zip([&[7][..], &[1, 2, 3], &[1, 2], &[1, 2], &[0]]) {
            remember(&mut memo, b"a.b", queues, tables.changes());
            tables.apply(&bind("a.other.words", round));
            assert_eq!(find(&mut memo, VHOST, b"a.b", tables.changes()).unwrap(), queues);
            assert_eq!(find(&mut memo, VHOST, b"a.b\0", tables.changes()), None);
            assert_eq!(find(&mut memo, VhostId(1), b"a.b", tables.changes()), None);
            tables.apply(&bind("*.b", round));
            assert_eq!(find(&mut memo, VHOST, b"a.b", tables.changes()), None);
        }
        assert_eq!(memo.used, 1);
    }

    #[test]
    fn it_grows_to_hold_keys_of_any_length_that_repeat() {
        let (mut memo, changes) = (Memo::default(), &ChangeLog::default());
        let key = |number: u32| number.to_ne_bytes().repeat(1 + number as usize % 255);
        for number in (0..5000).cycle().take(20_000) {
            if find(&mut memo, VHOST, &key(number), changes).is_none() {
                remember(&mut memo, &key(number), &[number], changes);
            }
        }
        let found = (0..5000).filter_map(|number| Some((number, find(&mut memo, VHOST, &key(number), changes)?)));
        // Now and then two keys have one slot and the same bits of hash.
        assert!(found.inspect(|(number, queues)| assert_eq!(queues, &[*number])).count() > 4990);
    }

    #[test]
    fn keys_that_never_repeat_switch_it_off_for_a_while() {
        let (mut memo, changes) = (Memo::default(), &ChangeLog::default());
        let learnt = (0..2 * MAX_LINES).take_while(|key| remember(&mut memo, &key.to_ne_bytes(), &[1], changes));
        assert!((MAX_LINES..2 * MAX_LINES).contains(&learnt.count()));
        let passed = (0..).take_while(|_| !remember(&mut memo, b"again", &[2], changes));
        assert!((MAX_LINES..=BYPASS_MESSAGES_PER_ENTRY * MAX_LINES).contains(&passed.count()));
        assert_eq!(find(&mut memo, VHOST, b"again", changes), Some(vec![2]));
    }
}
