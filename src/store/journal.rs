//! The journal: two files that take turns, each overwritten in place.
//!
//! A sync of space that was written before changes no metadata, so it costs one flush of the device
//! and never waits for the file system's own journal.

use super::block::{BLOCK_HEADER_BYTES, BlockFile, FileHeader};
use super::entry::Entry;
use super::error::had_space;
use super::files::Files;
use super::{LogId, Result};

pub const NAMES: [&str; 2] = ["journal-0", "journal-1"];
/// The tag of a file that has never been the journal.
pub const UNUSED: u64 = 0;
/// Each file keeps this much, so that a store that is nearly empty can go on whatever else fills the disk.
const MIN_FILE_BYTES: u64 = 1 << 10;
/// A file that is too short doubles, but by no more than this at a time.
const MAX_GROWTH_BYTES: u64 = 1 << 20;
static ZEROS: [u8; 16 << 10] = [0; _];

pub struct Journal {
    file: BlockFile,
    /// The position of `file` in `NAMES`.
    current: usize,
    sizes: [u64; 2],
    /// Entries that are not yet written.
    entries: Vec<u8>,
    /// The file lacks some change, so nothing may be added to it.
    needs_snapshot: bool,
}

impl Journal {
    pub fn create_file(files: &Files, name: &str) -> Result<()> {
        files.create(name)?;
        files.write(name, 0, &[&ZEROS[..MIN_FILE_BYTES as usize]])?;
        FileHeader { tag: UNUSED, committed: 0 }.write(files, name)?;
        files.sync(name)
    }

    /// Goes on after the file that was replayed, which is never written again under that tag.
    pub fn resume(files: &Files, current: usize, tag: u64) -> Result<Journal> {
        let size = |name| files.size(name).map(Option::unwrap_or_default);
        let (file, sizes) = (BlockFile::start(NAMES[current].into(), tag), [size(NAMES[0])?, size(NAMES[1])?]);
        Ok(Journal { file, current, sizes, entries: Vec::new(), needs_snapshot: true })
    }

    pub fn needs_snapshot(&self) -> bool {
        self.needs_snapshot
    }

    /// Notes a change, unless it is as cheap to take a snapshot: when the file would pass `max_bytes`,
    /// or when so much comes at once that writing it twice would cost more than the extra syncs.
    pub fn note(&mut self, log: LogId, entry: Entry, max_bytes: usize) {
        let bytes = self.entries.len() + if let Entry::Records(records) = entry { records.len() } else { 0 };
        if bytes >= max_bytes / 4 || self.file.len as usize + bytes > max_bytes {
            self.demand_snapshot();
        }
        if !self.needs_snapshot {
            entry.encode(log, &mut self.entries);
        }
    }

    pub fn demand_snapshot(&mut self) {
        self.needs_snapshot = true;
        self.entries.clear();
    }

    /// Writes the noted entries as one block.
    pub fn write(&mut self, files: &Files) -> Result<()> {
        if self.entries.is_empty() {
            return Ok(());
        }
        if !had_space(self.file.append(files, &self.entries))? {
            self.demand_snapshot();
            return Ok(());
        }
        self.entries.clear();
        self.grow(files)
    }

    /// Writes zeros ahead, if there is space.
    fn grow(&mut self, files: &Files) -> Result<()> {
        let size = &mut self.sizes[self.current];
        if *size < self.file.len + BLOCK_HEADER_BYTES as u64 {
            *size = self.file.len + self.file.len.min(MAX_GROWTH_BYTES);
            for offset in (self.file.len..*size).step_by(ZEROS.len()) {
                let zeros = &ZEROS[..ZEROS.len().min((*size - offset) as usize)];
                if !had_space(files.write(&self.file.name, offset, &[zeros]))? {
                    break;
                }
            }
        }
        Ok(())
    }

    pub fn sync(&mut self, files: &Files) -> Result<()> {
        self.file.sync(files)
    }

    pub fn vouch(&mut self, files: &Files) -> Result<()> {
        if self.needs_snapshot { Ok(()) } else { self.file.vouch(files) }
    }

    pub fn close(&mut self, files: &Files) -> Result<()> {
        self.vouch(files)?;
        files.sync(&self.file.name)
    }

    /// Starts the other file with a snapshot. Its header is written last, and makes it the journal.
    pub fn restart(&mut self, files: &Files, snapshot: &[Vec<u8>]) -> Result<()> {
        // The later file has the greater tag. No publisher can guess one, and an attempt that was cut
        // short leaves no blocks that pass for those of the next.
        let tag = self.file.tag + fastrand::u64(1..if self.file.tag == UNUSED { 1 << 62 } else { 1 << 24 });
        let other = 1 - self.current;
        let mut file = BlockFile::start(NAMES[other].into(), tag);
        snapshot.iter().try_for_each(|payload| file.append(files, payload))?;
        file.sync(files)?;
        FileHeader { tag, committed: file.len }.write(files, &file.name)?;
        files.sync(&file.name)?;
        self.sizes[other] = self.sizes[other].max(file.len);
        (self.file, self.current, self.needs_snapshot) = (BlockFile::resume(file.name, tag, file.len), other, false);
        Ok(())
    }

    /// The space that the two files take.
    pub fn bytes(&self) -> u64 {
        self.sizes[0] + self.sizes[1]
    }

    /// Gives back the unused space that either file has beyond `max_bytes`.
    pub fn trim(&mut self, files: &Files, max_bytes: u64) -> Result<()> {
        for (index, size) in self.sizes.iter_mut().enumerate() {
            let wanted = max_bytes.max(MIN_FILE_BYTES).max(if index == self.current { self.file.len } else { 0 });
            if *size > wanted {
                // The last growth may have found less space than it wanted.
                *size = files.size(NAMES[index])?.unwrap_or_default().min(wanted);
                had_space(files.truncate(NAMES[index], *size))?;
            }
        }
        Ok(())
    }

    pub fn renew_spare(&mut self, files: &Files) -> Result<()> {
        self.sizes[1 - self.current] = MIN_FILE_BYTES;
        Journal::create_file(files, NAMES[1 - self.current])
    }
}
