//! Rebuilds the logs from the journal and the segments that it names.

use super::block::{BLOCK_HEADER_BYTES, Block, BlockFile, FILE_HEADER_BYTES, FileHeader, Scan, warn_of_torn_tail};
use super::entry::Entry;
use super::files::{Files, Salvage, keep_copy};
use super::journal::{self, Journal};
use super::logs::Logs;
use super::ranges::RangeSet;
use super::record::{Contents, Records, Stored};
use super::segment::{Kind, Segment, SegmentName};
use super::stream::{Shelf, Stream};
use super::{LogId, Result, Sizes, seen};
use std::collections::{BTreeMap, BTreeSet};

/// So many segments are on their way from the disk while one is checked.
const SEGMENTS_AHEAD: usize = 3;

/// A log that has unsettled messages from an earlier run.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Recovered {
    /// Which one.
    pub log: LogId,
    /// The number of unsettled messages.
    pub messages: u64,
    /// The sum of their bodies' lengths.
    pub body_bytes: u64,
    /// What they take as frames.
    pub stored_bytes: u64,
    /// The least number that the next record may have.
    pub next_sequence: u64,
    /// No consumer has seen a message from this one on.
    pub seen_below: u64,
    /// Whether any of the messages has a deadline.
    pub may_expire: bool,
}

/// What the journal says of one log.
#[derive(Default)]
struct Journalled<'a> {
    /// Their lengths, by id. A segment that only salvage found has none.
    segments: BTreeMap<u64, Option<u64>>,
    tail: Vec<&'a [u8]>,
    live: RangeSet,
    /// The end of the last record at the snapshot.
    next_at_snapshot: u64,
}

pub fn recover(
    files: &Files,
    sizes: Sizes,
    salvage: &mut Salvage,
    keep: &dyn Fn(u64) -> bool,
) -> Result<(Logs, Vec<Recovered>)> {
    let (current, is_header_lost) = choose_journal(files, salvage)?;
    let name = journal::NAMES[current];
    let bytes = files.read_start(name, u64::MAX)?;
    let mut scan = Scan::of(files, name, bytes.as_deref(), None)?;
    let mut journalled = replay(&mut scan);
    salvage.admit(files, name, &scan.damage)?;
    // The zeros of a journal that was never used look like the start of blocks with its tag.
    if scan.is_torn && scan.tag != journal::UNUSED {
        warn_of_torn_tail(files, name, scan.end);
    }
    if bytes.is_some() {
        // After a kill it may be in the page cache only, and files are about to be deleted on its word.
        files.sync(name)?;
    }

    let names = files.list()?;
    let present = BTreeSet::from_iter(names.iter().filter_map(|name| SegmentName::parse(name)));
    if is_header_lost || !scan.damage.is_empty() {
        adopt_segments(&mut journalled, &present);
    }
    let named = |log, journalled: &Journalled| Vec::from_iter(journalled.segments.keys().map(|&id| (log, id)));
    let named = BTreeSet::from_iter(journalled.iter().flat_map(|(&log, journalled)| named(log, journalled)));
    let last_id = present.iter().map(|name| name.id).chain(named.iter().map(|(_, id)| *id)).max().unwrap_or(0);

    let mut restorer = Restorer { files, sizes, salvage, present: &present, leftovers: Vec::new(), buffer: Vec::new() };
    let (mut streams, mut recovered) = (BTreeMap::new(), Vec::new());
    for (&log, journalled) in journalled.iter().filter(|(log, _)| keep(log.queue)) {
        let (stream, summary) = restorer.restore(log, journalled)?;
        if summary.messages > 0 {
            streams.insert(log, stream);
            recovered.push(summary);
        }
    }

    // Nothing is deleted or cut before everything has been found sound.
    let leftovers = restorer.leftovers;
    let used = BTreeSet::from_iter(streams.values().flat_map(|stream| &stream.segments).map(|segment| segment.name));
    if salvage.found_damage && journalled.keys().any(|log| !keep(log.queue)) {
        tracing::warn!("salvage: some stored messages belong to no known queue");
        keep_copy(files, name)?;
    }
    let mut released = Vec::new();
    for name in present.difference(&used) {
        if salvage.found_damage && name.kind == Kind::Durable && !keep(name.log.queue) {
            keep_copy(files, &name.to_string())?;
        }
        if name.kind != Kind::Spilled && named.contains(&(name.log, name.id)) {
            released.push(*name);
        } else {
            files.remove(&name.to_string())?;
        }
    }
    leftovers.iter().try_for_each(|(name, len)| files.truncate(name, *len))?;
    for name in journal::NAMES.into_iter().filter(|name| !names.iter().any(|present| present == name)) {
        files.create(name)?;
    }
    let marks = seen::take(files)?;
    for summary in &mut recovered {
        summary.seen_below = summary.next_sequence.min(marks.get(&summary.log).copied().unwrap_or(u64::MAX));
    }

    let shelf = Shelf { files: files.clone(), sizes, next_segment: last_id + 1, has_new_names: salvage.found_damage };
    let mut logs = Logs::new(shelf, Journal::resume(files, current, scan.tag)?, streams, released);
    // A bad header stays until the new snapshot is safe, so that an interrupted salvage is not forgotten.
    if logs.commit(true)? && is_header_lost {
        logs.renew_spare_journal()?;
    }
    logs.tidy()?;
    Ok((logs, recovered))
}

/// Finds which file is the journal, and whether salvage had to guess.
fn choose_journal(files: &Files, salvage: &mut Salvage) -> Result<(usize, bool)> {
    let (mut tags, mut damage) = ([0; 2], Vec::new());
    for (tag, name) in tags.iter_mut().zip(journal::NAMES) {
        let start = files.read_start(name, (FILE_HEADER_BYTES + BLOCK_HEADER_BYTES) as u64)?;
        let scan = Scan::of(files, name, start.as_deref(), None)?;
        *tag = scan.tag;
        damage.push(scan.damage.into_iter().find(|damage| damage.offset == 0));
    }
    let current = usize::from(tags[1] > tags[0]);
    let is_header_lost = damage.iter().any(Option::is_some);
    if let Some(damage) = damage[1 - current].take() {
        salvage.admit(files, journal::NAMES[1 - current], &[damage])?;
    }
    Ok((current, is_header_lost))
}

/// Plays the entries. A malformed block is added to the damage.
fn replay<'a>(scan: &mut Scan<'a>) -> BTreeMap<LogId, Journalled<'a>> {
    let mut logs = BTreeMap::<LogId, Journalled>::new();
    let is_sound =
        |(_, entry): &(LogId, Entry)| !matches!(entry, Entry::Records(bytes) if !Records(bytes).are_sound(0));
    for block in &scan.blocks {
        let Some(entries) = Entry::parse_all(block.payload).filter(|entries| entries.iter().all(is_sound)) else {
            scan.damage.push(block.malformed());
            continue;
        };
        for (id, entry) in entries {
            let log = logs.entry(id).or_default();
            match entry {
                Entry::Records(records) => {
                    Records(records).for_each(|record| log.live.insert(record.sequences));
                    log.tail.push(records);
                }
                Entry::Settled(sequences) => drop(log.live.remove(sequences)),
                Entry::Deleted => drop(logs.remove(&id)),
                Entry::Released(segment) => drop(log.segments.remove(&segment)),
                Entry::State { next, segments, live } => {
                    log.next_at_snapshot = next;
                    log.segments = segments.into_iter().map(|(id, len)| (id, Some(len))).collect();
                    log.live = RangeSet::default();
                    live.into_iter().for_each(|(start, end)| log.live.insert(start..end));
                }
            }
        }
    }
    logs
}

/// With a damaged journal, takes every segment for what it holds. A message that no snapshot speaks of
/// counts as unsettled: better twice than never.
fn adopt_segments(logs: &mut BTreeMap<LogId, Journalled>, present: &BTreeSet<SegmentName>) {
    for name in present.iter().filter(|name| name.kind == Kind::Durable) {
        logs.entry(name.log).or_default().segments.insert(name.id, None);
    }
}

struct Restorer<'a> {
    files: &'a Files,
    sizes: Sizes,
    salvage: &'a mut Salvage,
    present: &'a BTreeSet<SegmentName>,
    /// Segments that hold more than the journal knows of, and their right lengths.
    leftovers: Vec<(String, u64)>,
    /// For each segment in turn. New pages would cost more than checking it does.
    buffer: Vec<u8>,
}

impl Restorer<'_> {
    fn restore(&mut self, log: LogId, journalled: &Journalled) -> Result<(Stream, Recovered)> {
        let mut stream = Stream::new(log, Kind::Durable);
        let mut summary = Recovered {
            log,
            messages: 0,
            body_bytes: 0,
            stored_bytes: 0,
            next_sequence: 0,
            seen_below: 0,
            may_expire: false,
        };
        let mut adopted_live = None;
        let name_of = |id| SegmentName { log, id, kind: Kind::Durable };
        let mut ahead = journalled.segments.keys().map(|&id| name_of(id).to_string());
        ahead.by_ref().take(SEGMENTS_AHEAD).for_each(|name| self.files.prefetch(&name));
        for (&id, &len) in &journalled.segments {
            let name = name_of(id);
            ahead.next().inspect(|name| self.files.prefetch(name));
            if self.present.contains(&SegmentName { kind: Kind::Settled, ..name }) {
                continue;
            }
            let live = match len {
                Some(_) => &journalled.live,
                None => adopted_live.get_or_insert_with(|| {
                    let mut live = journalled.live.clone();
                    live.insert(journalled.next_at_snapshot..u64::MAX);
                    live
                }),
            };
            self.restore_segment(&mut stream, &mut summary, name, len, live)?;
        }
        for record in journalled.tail.iter().flat_map(|records| Records(records)) {
            // An adopted segment may hold the same records as the journal.
            if record.sequences.start >= stream.next && revive(&mut stream, &mut summary, &record, &journalled.live) {
                stream.push(self.sizes, &record.sequences, record.bytes);
            }
        }
        summary.next_sequence = stream.next.max(journalled.next_at_snapshot);
        if self.salvage.found_damage {
            tracing::warn!(
                "salvage: queue {} keeps {} messages of priority {}",
                log.queue,
                summary.messages,
                log.priority
            );
        }
        Ok((stream, summary))
    }

    fn restore_segment(
        &mut self,
        stream: &mut Stream,
        summary: &mut Recovered,
        name: SegmentName,
        len: Option<u64>,
        live: &RangeSet,
    ) -> Result<()> {
        let (files, text) = (self.files, name.to_string());
        let found = files.size(&text)?;
        let size = found.unwrap_or_default();
        let len = len.unwrap_or(size);
        self.buffer.resize(size.min(len) as usize, 0);
        found.map(|_| files.read_into(&text, 0, &mut self.buffer)).transpose()?;
        let bytes = found.map(|_| &self.buffer[..]);
        let mut scan = Scan::of(files, &text, bytes, Some(FileHeader { tag: name.id, committed: len }))?;
        let (mut blocks, mut next) = (Vec::<(Block, Contents)>::new(), stream.next);
        for block in scan.blocks {
            if !block.payload.is_empty() && Records(block.payload).are_sound(next) {
                let contents = Contents::of(block.payload);
                next = contents.sequences.end;
                blocks.push((block, contents));
            } else {
                scan.damage.push(block.malformed());
            }
        }
        self.salvage.admit(files, &text, &scan.damage)?;
        if blocks.is_empty() {
            return Ok(());
        }
        let file = if scan.damage.is_empty() {
            if self.salvage.found_damage {
                files.sync(&text)?;
            }
            BlockFile::resume(text, name.id, len)
        } else {
            BlockFile::replace(files, &text, name.id, blocks.iter().map(|(block, _)| block.payload))?
        };
        let leftover = (scan.damage.is_empty() && size > len).then(|| (file.name.clone(), len));
        stream.segments.push_back(Segment { name, file, extents: Vec::new() });
        let (mut offset, mut is_used) = (FILE_HEADER_BYTES as u64, false);
        for (block, contents) in blocks {
            Records(block.payload).for_each(|record| is_used |= revive(stream, summary, &record, live));
            let end = offset + (BLOCK_HEADER_BYTES + block.payload.len()) as u64;
            stream.index(self.sizes, contents, std::mem::replace(&mut offset, end)..end);
        }
        if is_used {
            self.leftovers.extend(leftover);
        } else {
            stream.segments.pop_back();
        }
        Ok(())
    }
}

/// Counts those of a record's messages that are `live` into the stream. Returns whether there are any.
fn revive(stream: &mut Stream, summary: &mut Recovered, record: &Stored, live: &RangeSet) -> bool {
    let mut messages = 0;
    for part in live.within(record.sequences.clone()) {
        messages += part.end - part.start;
        stream.live.insert(part);
    }
    stream.next = record.sequences.end;
    summary.messages += messages;
    summary.body_bytes += messages * record.header.body_len() as u64;
    summary.stored_bytes += messages * record.header.stride() as u64;
    summary.may_expire |= messages > 0 && record.deadline != u64::MAX;
    messages > 0
}
