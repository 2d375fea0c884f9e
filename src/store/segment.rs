//! One file of a stream, and its sparse index.

use super::block::{BLOCK_HEADER_BYTES, BlockFile, FileHeader, parse_block};
use super::files::Files;
use super::{LogId, Result};
use std::fmt;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Durable,
    Spilled,
    /// An emptied durable segment, which says so itself because the journal had no space to.
    Settled,
}

const EXTENSIONS: [(Kind, &str); 3] = [(Kind::Durable, "log"), (Kind::Spilled, "spill"), (Kind::Settled, "settled")];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub log: LogId,
    /// Rises from each segment to the next. Also the file's tag.
    pub id: u64,
    pub kind: Kind,
}

impl SegmentName {
    pub fn parse(text: &str) -> Option<SegmentName> {
        let (stem, extension) = text.split_once('.')?;
        let mut numbers = stem.strip_prefix("queue-")?.split('-');
        let log = LogId { queue: numbers.next()?.parse().ok()?, priority: numbers.next()?.parse().ok()? };
        let kind = EXTENSIONS.iter().find(|(_, known)| *known == extension)?.0;
        Some(SegmentName { log, id: numbers.next()?.parse().ok()?, kind }).filter(|name| name.to_string() == text)
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue-{}-{}-{}.{}", self.log.queue, self.log.priority, self.id, EXTENSIONS[self.kind as usize].1)
    }
}

/// Neighbouring blocks that are read together.
pub struct Extent {
    pub sequences: Range<u64>,
    pub bytes: Range<u64>,
    /// The stream's live set also has numbers in `sequences` that no record here holds.
    pub hides_gaps: bool,
}

pub struct Segment {
    pub name: SegmentName,
    pub file: BlockFile,
    /// Empty only while the first block is being written.
    pub extents: Vec<Extent>,
}

impl Segment {
    /// Makes a file of one block, or none at all.
    pub fn create(files: &Files, name: SegmentName, payload: &[u8]) -> Result<Segment> {
        let mut file = BlockFile::start(name.to_string(), name.id);
        let written = (files.create(&file.name))
            .and_then(|()| FileHeader { tag: name.id, committed: 0 }.write(files, &file.name))
            .and_then(|()| file.append(files, payload));
        if written.is_err() {
            files.remove(&file.name)?;
        }
        written.map(|()| Segment { name, file, extents: Vec::new() })
    }

    /// Adds a block, or takes no space.
    pub fn append(&mut self, files: &Files, payload: &[u8]) -> Result<()> {
        self.file.append(files, payload).or_else(|error| files.truncate(&self.file.name, self.file.len).and(Err(error)))
    }

    pub fn index(&mut self, extent: Extent, max_bytes: usize) {
        match self.extents.last_mut() {
            Some(last) if extent.bytes.end - last.bytes.start <= max_bytes as u64 => {
                (last.sequences.end, last.bytes.end) = (extent.sequences.end, extent.bytes.end);
                last.hides_gaps |= extent.hides_gaps;
            }
            _ => self.extents.push(extent),
        }
    }

    pub fn sequences(&self) -> Range<u64> {
        self.extents[0].sequences.start..self.extents[self.extents.len() - 1].sequences.end
    }

    /// The positions of the extents that may hold any of `sequences`.
    pub fn extents_of(&self, sequences: &Range<u64>) -> Range<usize> {
        let first = self.extents.partition_point(|extent| extent.sequences.end <= sequences.start);
        first..self.extents.partition_point(|extent| extent.sequences.start < sequences.end)
    }

    /// Reads and checks an extent. Returns a buffer, and where in it the records lie end to end.
    pub fn read(&self, files: &Files, extent: &Extent) -> Result<(Vec<u8>, Range<usize>)> {
        let mut bytes =
            files.read(&self.file.name, extent.bytes.start, (extent.bytes.end - extent.bytes.start) as usize)?;
        let (mut at, mut end) = (0, BLOCK_HEADER_BYTES);
        while at < bytes.len() {
            let offset = extent.bytes.start + at as u64;
            let damaged = || files.damaged(&self.file.name, offset, "a block fails its checksum");
            let len = parse_block(self.file.tag, offset, &bytes[at..]).ok_or_else(damaged)?.len();
            at += BLOCK_HEADER_BYTES;
            if at != end {
                bytes.copy_within(at..at + len, end);
            }
            (at, end) = (at + len, end + len);
        }
        Ok((bytes, BLOCK_HEADER_BYTES..end))
    }
}
