//! All the logs, and when their changes reach the disk.

use super::entry::Entry;
use super::error::had_space;
use super::files::Files;
use super::journal::Journal;
use super::segment::{Kind, SegmentName};
use super::stream::{Shelf, Stream};
use super::{Loaded, LogId, Result};
use std::collections::BTreeMap;
use std::ops::Range;

pub struct Logs {
    shelf: Shelf,
    journal: Journal,
    durable: BTreeMap<LogId, Stream>,
    spilled: BTreeMap<LogId, Stream>,
    spilled_tail_bytes: usize,
    /// Durable segments that can go as soon as the journal on disk no longer names them.
    released: Vec<SegmentName>,
    /// What the last snapshot took besides its records.
    index_bytes: usize,
    /// Whether a durable segment was deleted since the journal last gave back its space.
    had_backlog: bool,
    /// The last checkpoint, or the last writing of spilled tails, found no space.
    is_checkpoint_waiting: bool,
    is_spill_waiting: bool,
}

impl Logs {
    pub fn new(shelf: Shelf, journal: Journal, durable: BTreeMap<LogId, Stream>, released: Vec<SegmentName>) -> Logs {
        Logs {
            shelf,
            journal,
            durable,
            spilled: BTreeMap::new(),
            spilled_tail_bytes: 0,
            released,
            index_bytes: 0,
            had_backlog: false,
            is_checkpoint_waiting: false,
            is_spill_waiting: false,
        }
    }

    pub fn files(&self) -> &Files {
        &self.shelf.files
    }

    /// A checkpoint may sync a file for each busy log, so more logs get a longer journal.
    fn journal_bytes(&self) -> usize {
        let base = self.shelf.sizes.journal;
        base + base / 16 * self.durable.len().saturating_sub(16).min(112)
    }

    fn note(&mut self, log: LogId, entry: Entry) {
        self.journal.note(log, entry, self.journal_bytes());
    }

    pub fn append(&mut self, log: LogId, durable: bool, records: &[u8]) -> Result<()> {
        if durable {
            self.durable
                .entry(log)
                .or_insert_with(|| Stream::new(log, Kind::Durable))
                .append(&mut self.shelf, records)?;
            if records.len() >= self.shelf.sizes.large_record() {
                self.journal.demand_snapshot();
            }
            self.note(log, Entry::Records(records));
            return Ok(());
        }
        let stream = self.spilled.entry(log).or_insert_with(|| Stream::new(log, Kind::Spilled));
        self.spilled_tail_bytes -= stream.tail_bytes;
        stream.append(&mut self.shelf, records)?;
        // A tail of some length spares a log whose consumer is close behind from having files at all.
        if stream.tail_bytes >= self.shelf.sizes.journal / 8 && !self.is_spill_waiting {
            self.is_spill_waiting = !had_space(stream.flush(&mut self.shelf))?;
        }
        self.spilled_tail_bytes += stream.tail_bytes;
        Ok(())
    }

    pub fn settle(&mut self, log: LogId, sequences: Range<u64>) -> Result<()> {
        let mut released = Vec::new();
        if let Some(stream) = self.spilled.get_mut(&log) {
            self.spilled_tail_bytes -= stream.tail_bytes;
            stream.settle(&self.shelf.files, &sequences, &mut released)?;
            self.spilled_tail_bytes += stream.tail_bytes;
            if stream.live.is_empty() {
                self.spilled.remove(&log);
            }
            released.drain(..).try_for_each(|name| self.shelf.files.remove(&name.to_string()))?;
        }
        if let Some(stream) = self.durable.get_mut(&log)
            && stream.settle(&self.shelf.files, &sequences, &mut released)?
        {
            self.note(log, Entry::Settled(sequences));
            released.iter().for_each(|name| self.note(log, Entry::Released(name.id)));
            self.released.append(&mut released);
        }
        Ok(())
    }

    pub fn delete(&mut self, log: LogId) -> Result<()> {
        self.settle(log, 0..u64::MAX)?;
        if self.durable.remove(&log).is_some() {
            self.note(log, Entry::Deleted);
        }
        Ok(())
    }

    pub fn load(&self, from: u64, max_bytes: usize, loaded: &mut Loaded) -> Result<()> {
        let (log, max_bytes) = (loaded.log, max_bytes.max(1));
        let mut streams = [self.durable.get(&log), self.spilled.get(&log)];
        // The stream that starts first may fill the answer, and spare the other a read.
        streams.sort_by_key(|stream| stream.and_then(|stream| stream.first_live(from)));
        let mut end = u64::MAX;
        for stream in streams.into_iter().flatten() {
            end = stream.load(&self.shelf, from..end, max_bytes, loaded)?;
        }
        loaded.merge(end, max_bytes);
        Ok(())
    }

    /// Writes the changes so far, and syncs the durable ones if asked to. Returns false if those must
    /// wait for space.
    pub fn commit(&mut self, must_sync: bool) -> Result<bool> {
        self.journal.write(&self.shelf.files)?;
        if self.journal.needs_snapshot() {
            let is_done = had_space(self.checkpoint())? || (self.make_space()? && had_space(self.checkpoint())?);
            if std::mem::replace(&mut self.is_checkpoint_waiting, !is_done) && is_done {
                // The old journal may hold all the space that the new one needs.
                self.journal.trim(&self.shelf.files, 0)?;
            }
        } else if must_sync || !self.released.is_empty() {
            self.journal.sync(&self.shelf.files)?;
        }
        Ok(!self.is_checkpoint_waiting)
    }

    /// The work that no confirm waits for. It follows a commit.
    pub fn tidy(&mut self) -> Result<()> {
        if !self.is_checkpoint_waiting {
            self.had_backlog |= !self.released.is_empty();
            self.released.drain(..).try_for_each(|name| self.shelf.files.remove(&name.to_string()))?;
        }
        if self.is_spill_waiting || self.spilled_tail_bytes >= self.shelf.sizes.journal {
            let flushed = self.spilled.values_mut().try_for_each(|stream| stream.flush(&mut self.shelf));
            self.spilled_tail_bytes = tail_bytes(&self.spilled);
            self.is_spill_waiting = !had_space(flushed)?;
        }
        Ok(())
    }

    /// The work for a turn that has no other. The journal keeps its space for the sake of quick syncs,
    /// unless space is low or a backlog has just been drained.
    pub fn rest(&mut self, is_low: bool) -> Result<()> {
        let is_drained = self.had_backlog && self.durable.values().all(|stream| stream.live.is_empty());
        if (is_low || is_drained) && !self.is_checkpoint_waiting {
            self.had_backlog = false;
            let needed = self.index_bytes + tail_bytes(&self.durable);
            if self.journal.bytes() > (2 * needed + 16 * self.shelf.sizes.block) as u64 && had_space(self.checkpoint())?
            {
                self.journal.trim(&self.shelf.files, 0)?;
            }
        }
        self.journal.vouch(&self.shelf.files)
    }

    pub fn renew_spare_journal(&mut self) -> Result<()> {
        self.journal.renew_spare(&self.shelf.files)
    }

    /// Follows the last commit. Spilled messages die with the daemon, so their space is given back.
    pub fn close(&mut self) -> Result<()> {
        self.journal.close(&self.shelf.files)?;
        let mut spilled = self.spilled.values().flat_map(|stream| &stream.segments);
        spilled.try_for_each(|segment| self.shelf.files.remove(&segment.file.name))
    }

    pub fn is_waiting_for_space(&self) -> bool {
        self.is_checkpoint_waiting || self.is_spill_waiting
    }

    /// The memory of the tails that cannot be written.
    pub fn waiting_bytes(&self) -> usize {
        let durable = if self.is_checkpoint_waiting { tail_bytes(&self.durable) } else { 0 };
        durable + if self.is_spill_waiting { self.spilled_tail_bytes } else { 0 }
    }

    fn checkpoint(&mut self) -> Result<()> {
        let max_bytes = self.journal_bytes();
        self.durable.retain(|_, stream| !stream.live.is_empty());
        self.durable.values_mut().for_each(Stream::prune);
        // Short tails move to the new journal, so that logs whose consumers keep up never have files.
        if tail_bytes(&self.durable) >= self.journal_bytes() / 4 {
            self.durable.values_mut().try_for_each(|stream| stream.flush(&mut self.shelf))?;
        }
        self.sync_segments()?;
        let snapshot = self.snapshot();
        self.journal.restart(&self.shelf.files, &snapshot)?;
        self.index_bytes = snapshot.iter().map(Vec::len).sum::<usize>() - tail_bytes(&self.durable);
        self.journal.trim(&self.shelf.files, (max_bytes + max_bytes / 4) as u64)
    }

    fn sync_segments(&mut self) -> Result<()> {
        let files = &self.shelf.files;
        let segments = self.durable.values_mut().flat_map(|stream| &mut stream.segments);
        let dirty = Vec::from_iter(segments.map(|segment| &mut segment.file).filter(|file| file.is_dirty()));
        // With all the writes under way at once, the later syncs have little left to wait for.
        dirty.iter().skip(1).for_each(|file| files.evict(&file.name));
        dirty.into_iter().try_for_each(|file| file.sync(files))?;
        if std::mem::take(&mut self.shelf.has_new_names) { files.sync_directory() } else { Ok(()) }
    }

    /// The payloads of a snapshot's blocks.
    fn snapshot(&self) -> Vec<Vec<u8>> {
        let (mut blocks, mut block) = (Vec::new(), Vec::new());
        for (&log, stream) in &self.durable {
            let segments = stream.segments.iter().map(|segment| (segment.name.id, segment.file.len)).collect();
            let live = stream.live.iter().map(|range| (range.start, range.end)).collect();
            for entry in stream.tail().map(Entry::Records).chain([Entry::State { next: stream.next, segments, live }]) {
                entry.encode(log, &mut block);
                if block.len() >= self.shelf.sizes.block {
                    blocks.push(std::mem::take(&mut block));
                }
            }
        }
        blocks.extend((!block.is_empty()).then_some(block));
        blocks
    }

    /// Empties the released segments while the journal cannot say that they are released. A new name
    /// says it instead. Returns whether there were any.
    fn make_space(&mut self) -> Result<bool> {
        let (files, mut renamed) = (&self.shelf.files, Vec::new());
        for name in self.released.iter_mut().filter(|name| name.kind == Kind::Durable) {
            let settled = SegmentName { kind: Kind::Settled, ..*name };
            if had_space(files.rename(&name.to_string(), &settled.to_string()))? {
                *name = settled;
                renamed.push(settled.to_string());
            }
        }
        if !renamed.is_empty() {
            files.sync_directory()?;
        }
        renamed.iter().try_for_each(|name| had_space(files.truncate(name, 0)).map(drop))?;
        Ok(!renamed.is_empty())
    }
}

fn tail_bytes(streams: &BTreeMap<LogId, Stream>) -> usize {
    streams.values().map(|stream| stream.tail_bytes).sum()
}
