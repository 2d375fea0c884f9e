//! The durable or the spilled messages of one log: segments, then a tail in memory.

use super::block::BLOCK_HEADER_BYTES;
use super::error::had_space;
use super::files::Files;
use super::ranges::RangeSet;
use super::record::{Contents, Records};
use super::segment::{Extent, Kind, Segment, SegmentName};
use super::{Loaded, LogId, Result, Sizes};
use std::collections::VecDeque;
use std::ops::Range;

/// So many of a stream's newest segments stay in the page cache, for a consumer that is not far behind.
const CACHED_SEGMENTS: usize = 4;

/// What all streams share.
pub struct Shelf {
    pub files: Files,
    pub sizes: Sizes,
    pub next_segment: u64,
    /// Whether a durable segment was made since the directory was synced.
    pub has_new_names: bool,
}

/// The records of one future block.
#[derive(Default)]
struct Chunk {
    contents: Contents,
    records: Vec<u8>,
}

pub struct Stream {
    log: LogId,
    kind: Kind,
    /// The unsettled messages. To stay small whatever the gaps between their numbers, it bridges those
    /// of an extent until something in that extent is settled.
    pub live: RangeSet,
    /// The end of the last record.
    pub next: u64,
    /// Each segment and each chunk holds at least one unsettled message.
    pub segments: VecDeque<Segment>,
    tail: VecDeque<Chunk>,
    pub tail_bytes: usize,
}

impl Stream {
    pub fn new(log: LogId, kind: Kind) -> Stream {
        let (segments, tail) = Default::default();
        Stream { log, kind, live: RangeSet::default(), next: 0, segments, tail, tail_bytes: 0 }
    }

    pub fn tail(&self) -> impl Iterator<Item = &[u8]> {
        self.tail.iter().map(|chunk| &chunk.records[..])
    }

    pub fn append(&mut self, shelf: &mut Shelf, records: &[u8]) -> Result<()> {
        // Numbers that follow each other enter the live set together.
        let mut unnoted = self.next..self.next;
        for record in Records(records) {
            assert!(record.sequences.start >= unnoted.end, "the sequences of {:?} went backwards", self.log);
            if record.sequences.start != unnoted.end {
                self.live.insert(std::mem::replace(&mut unnoted, record.sequences.clone()));
            }
            unnoted.end = record.sequences.end;
            if record.bytes.len() >= shelf.sizes.large_record() {
                self.live.insert(unnoted.clone());
                let written =
                    self.flush(shelf).and_then(|()| self.write(shelf, Contents::of(record.bytes), record.bytes));
                if had_space(written)? {
                    continue;
                }
            }
            self.push(shelf.sizes, &record.sequences, record.bytes);
        }
        self.next = unnoted.end;
        self.live.insert(unnoted);
        Ok(())
    }

    /// Adds a record to the tail. The live set is the caller's to update.
    #[inline]
    pub fn push(&mut self, sizes: Sizes, sequences: &Range<u64>, record: &[u8]) {
        match self.tail.back_mut() {
            Some(last) if last.records.len() + record.len() <= sizes.block => {}
            Some(last) => {
                let records = Vec::with_capacity(last.records.len().min(sizes.block).next_power_of_two());
                self.tail.push_back(Chunk { records, contents: Contents::default() });
            }
            None => self.tail.push_back(Chunk::default()),
        }
        let last = self.tail.len() - 1;
        let chunk = &mut self.tail[last];
        chunk.contents.add(sequences);
        chunk.records.extend_from_slice(record);
        self.tail_bytes += record.len();
    }

    /// Drops the settled records of the tail.
    pub fn prune(&mut self) {
        for chunk in &mut self.tail {
            if count(&self.live, &chunk.contents).0 < chunk.contents.messages {
                let old = std::mem::take(chunk);
                for record in Records(&old.records).filter(|record| self.live.overlaps(&record.sequences)) {
                    chunk.contents.add(&record.sequences);
                    chunk.records.extend_from_slice(record.bytes);
                }
                self.tail_bytes -= old.records.len() - chunk.records.len();
            }
        }
    }

    /// Moves the tail to segments, as far as there is space.
    pub fn flush(&mut self, shelf: &mut Shelf) -> Result<()> {
        while let Some(chunk) = self.tail.pop_front() {
            if let Err(error) = self.write(shelf, chunk.contents.clone(), &chunk.records) {
                self.tail.push_front(chunk);
                return Err(error);
            }
            self.tail_bytes -= chunk.records.len();
        }
        Ok(())
    }

    fn write(&mut self, shelf: &mut Shelf, contents: Contents, records: &[u8]) -> Result<()> {
        match self.segments.back_mut() {
            Some(last) if last.file.len + records.len() as u64 <= shelf.sizes.segment => {
                last.append(&shelf.files, records)?
            }
            _ => {
                let name = SegmentName { log: self.log, id: shelf.next_segment, kind: self.kind };
                self.segments.push_back(Segment::create(&shelf.files, name, records)?);
                shelf.next_segment += 1;
                shelf.has_new_names |= self.kind == Kind::Durable;
                // A long backlog must not fill the cache with dirty pages, which count against a cgroup.
                // The first hint starts a segment's writing, and the second finds its pages clean.
                for age in [CACHED_SEGMENTS, 2 * CACHED_SEGMENTS] {
                    if let Some(old) = self.segments.iter().nth_back(age) {
                        shelf.files.evict(&old.file.name);
                    }
                }
            }
        }
        let end = self.segments[self.segments.len() - 1].file.len;
        self.index(shelf.sizes, contents, end - (BLOCK_HEADER_BYTES + records.len()) as u64..end);
        Ok(())
    }

    /// Notes a block of the last segment, whose unsettled messages are in the live set.
    pub fn index(&mut self, sizes: Sizes, contents: Contents, bytes: Range<u64>) {
        let (messages, ranges) = count(&self.live, &contents);
        let hides_gaps = messages == contents.messages && ranges > 1;
        if hides_gaps {
            self.live.insert(contents.sequences.clone());
        }
        let last = self.segments.len() - 1;
        self.segments[last].index(Extent { sequences: contents.sequences, bytes, hides_gaps }, sizes.block);
    }

    /// Returns whether anything changed. Adds the segments that are now of no use to `released`.
    pub fn settle(&mut self, files: &Files, sequences: &Range<u64>, released: &mut Vec<SegmentName>) -> Result<bool> {
        if !self.live.remove(sequences.clone()) {
            return Ok(false);
        }
        let mut at = self.tail.partition_point(|chunk| chunk.contents.sequences.end <= sequences.start);
        while let Some(chunk) = self.tail.get(at).filter(|chunk| chunk.contents.sequences.start < sequences.end) {
            if self.live.overlaps(&chunk.contents.sequences) {
                at += 1;
            } else {
                self.tail_bytes -= chunk.records.len();
                self.tail.remove(at);
            }
        }
        let mut at = self.segments.partition_point(|segment| segment.sequences().end <= sequences.start);
        while let Some(segment) = self.segments.get_mut(at).filter(|segment| segment.sequences().start < sequences.end)
        {
            for index in segment.extents_of(sequences) {
                let extent = &segment.extents[index];
                if extent.hides_gaps && self.live.overlaps(&extent.sequences) {
                    let (buffer, records) = segment.read(files, extent)?;
                    let mut end = extent.sequences.start;
                    for record in Records(&buffer[records]) {
                        self.live.remove(std::mem::replace(&mut end, record.sequences.end)..record.sequences.start);
                    }
                }
                segment.extents[index].hides_gaps = false;
            }
            if self.live.overlaps(&segment.sequences()) {
                at += 1;
            } else {
                released.push(segment.name);
                self.segments.remove(at);
            }
        }
        Ok(true)
    }

    /// The first number from `from` on that may be unsettled.
    pub fn first_live(&self, from: u64) -> Option<u64> {
        self.live.within(from..u64::MAX).next().map(|range| range.start)
    }

    /// Adds the unsettled messages in `wanted` to `loaded`, until they take `max_bytes`. Returns the
    /// number before which none was left out.
    pub fn load(&self, shelf: &Shelf, wanted: Range<u64>, max_bytes: usize, loaded: &mut Loaded) -> Result<u64> {
        let mut picker = Picker { stream: self, wanted, room: max_bytes, loaded };
        while let Some(next) = self.live.within(picker.wanted.clone()).next() {
            let segment =
                self.segments.get(self.segments.partition_point(|segment| segment.sequences().end <= next.start));
            let end = if let Some(segment) = segment {
                let extent = &segment.extents[segment.extents_of(&next).start];
                let (buffer, records) = segment.read(&shelf.files, extent)?;
                match Records(&buffer[records.clone()]).next() {
                    Some(only)
                        if only.bodies.len() >= shelf.sizes.block && only.sequences.end - only.sequences.start == 1 =>
                    {
                        picker.loaded.push_in_place(&only, records.end, self.kind == Kind::Durable);
                        picker.spend(only.header.stride(), only.sequences.end);
                        picker.loaded.adopt(buffer);
                    }
                    _ => picker.pick(&buffer[records]),
                }
                extent.sequences.end
            } else {
                let chunk = &self.tail[self.tail.partition_point(|chunk| chunk.contents.sequences.end <= next.start)];
                picker.pick(&chunk.records);
                chunk.contents.sequences.end
            };
            picker.wanted.start = end;
        }
        Ok(picker.wanted.end)
    }
}

/// How many of these messages are unsettled, and in how many ranges.
fn count(live: &RangeSet, contents: &Contents) -> (u64, usize) {
    let parts = live.within(contents.sequences.clone());
    parts.fold((0, 0), |(messages, ranges), part| (messages + part.end - part.start, ranges + 1))
}

/// A load in progress.
struct Picker<'a> {
    stream: &'a Stream,
    /// Ends early once the room is used up.
    wanted: Range<u64>,
    room: usize,
    loaded: &'a mut Loaded,
}

impl Picker<'_> {
    fn pick(&mut self, records: &[u8]) {
        let mut live = self.stream.live.within(self.wanted.clone()).peekable();
        for record in Records(records) {
            while let Some(range) = live.peek().filter(|range| range.start < record.sequences.end) {
                let (start, end) = (range.start.max(record.sequences.start), range.end.min(record.sequences.end));
                if start < end {
                    let stride = record.header.stride();
                    let count = ((end - start) as usize).min(self.room.div_ceil(stride));
                    let part = start..start + count as u64;
                    self.loaded.push(&record, &part, self.stream.kind == Kind::Durable);
                    self.spend(count * stride, part.end);
                    if self.room == 0 {
                        return;
                    }
                }
                if range.end > record.sequences.end {
                    break;
                }
                live.next();
            }
        }
    }

    fn spend(&mut self, bytes: usize, reached: u64) {
        self.room = self.room.saturating_sub(bytes);
        if self.room == 0 {
            self.wanted.end = reached;
        }
    }
}
