//! A disk in memory that fills up, fails and loses power on request.

use super::Disk;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

/// What a power cut keeps or loses as a whole.
const SECTOR_BYTES: usize = 512;

/// The calls that can be made to fail.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fault {
    /// A read fails.
    Read,
    /// A write fails half done.
    Write,
    /// The sync of a file or the directory fails.
    Sync,
    /// The process dies before a call that changes anything, or in the middle of a write. Every call
    /// fails from then until [`SimulatedDisk::kill`] or [`SimulatedDisk::power_cut`].
    Crash,
}

#[derive(Clone, Default)]
struct File {
    bytes: Vec<u8>,
    synced: Vec<u8>,
    /// Where `bytes` may first differ from `synced`.
    dirty_from: usize,
    /// Its contents at some moments since the last sync, of which the disk may hold any sector.
    versions: Vec<Vec<u8>>,
}

/// Names that change in one step, each to a file or to none.
type NameChange = Vec<(String, Option<usize>)>;

#[derive(Clone)]
struct State {
    random: fastrand::Rng,
    capacity: u64,
    files: BTreeMap<usize, File>,
    created: usize,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    name_changes: Vec<NameChange>,
    /// Each fault, and how many more calls of its kind succeed.
    faults: Vec<(Fault, u64)>,
    has_crashed: bool,
    syncs: u64,
}

/// A handle to a seeded disk. Clones share it.
#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

impl SimulatedDisk {
    /// An empty disk without a limit.
    pub fn new(seed: u64) -> SimulatedDisk {
        let (files, created, names, synced_names, name_changes, faults, has_crashed, syncs) = Default::default();
        let (random, capacity) = (fastrand::Rng::with_seed(seed), u64::MAX);
        let state =
            State { random, capacity, files, created, names, synced_names, name_changes, faults, has_crashed, syncs };
        SimulatedDisk(Arc::new(Mutex::new(state)))
    }

    /// Another disk, which starts out the same.
    pub fn copy(&self) -> SimulatedDisk {
        SimulatedDisk(Arc::new(Mutex::new(self.state().clone())))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Files cannot grow once they take this much together.
    pub fn set_capacity(&self, bytes: u64) {
        self.state().capacity = bytes;
    }

    /// What the files take together.
    pub fn used_bytes(&self) -> u64 {
        self.state().used_bytes()
    }

    /// How many files were ever made.
    pub fn files_created(&self) -> usize {
        self.state().created
    }

    /// How many syncs were ever asked for.
    pub fn syncs(&self) -> u64 {
        self.state().syncs
    }

    /// Lets `calls` more calls of this kind succeed, and fails the next.
    pub fn fail_after(&self, fault: Fault, calls: u64) {
        self.state().faults.push((fault, calls));
    }

    /// The process dies: what it wrote stays, synced or not. Drop its store without turning it again.
    /// Faults that have not struck are forgotten.
    pub fn kill(&self) {
        let mut state = self.state();
        state.faults.clear();
        state.has_crashed = false;
    }

    /// Like `kill`, but each unsynced sector, length and change of name is kept or lost at random.
    pub fn power_cut(&self) {
        self.kill();
        let state = &mut *self.state();
        let random = &mut state.random;
        let keep_percent = [0, 50, 90, 100][random.usize(..4)];
        state.names = state.synced_names.clone();
        for change in state.name_changes.iter().filter(|_| random.u8(..100) < keep_percent) {
            change_names(&mut state.names, change);
        }
        for file in state.files.values_mut() {
            let mut versions = std::mem::take(&mut file.versions);
            versions.push(std::mem::take(&mut file.bytes));
            let pick = |random: &mut fastrand::Rng| match random.u8(..100) < keep_percent {
                true => &versions[random.usize(..versions.len())],
                false => &file.synced,
            };
            let (one, other) = (pick(random).len(), pick(random).len());
            let mut bytes = vec![0; if random.bool() { one } else { random.usize(one.min(other)..=one.max(other)) }];
            for (index, sector) in bytes.chunks_mut(SECTOR_BYTES).enumerate() {
                for source in [&file.synced, pick(random)] {
                    let source = source.get(index * SECTOR_BYTES..).unwrap_or_default();
                    let len = source.len().min(sector.len());
                    sector[..len].copy_from_slice(&source[..len]);
                }
            }
            *file = File { synced: bytes.clone(), dirty_from: bytes.len(), bytes, versions: Vec::new() };
        }
        state.sync_names();
    }
}

fn change_names(names: &mut BTreeMap<String, usize>, change: &NameChange) {
    for (name, file) in change {
        match file {
            Some(file) => names.insert(name.clone(), *file),
            None => names.remove(name),
        };
    }
}

impl State {
    fn used_bytes(&self) -> u64 {
        self.names.values().map(|file| self.files[file].bytes.len() as u64).sum()
    }

    /// Counts a call that any of these faults can strike.
    fn call(&mut self, kinds: &[Fault]) -> io::Result<()> {
        let mut has_failed = false;
        self.faults.retain_mut(|(fault, calls)| {
            let strikes = kinds.contains(fault) && std::mem::replace(calls, calls.saturating_sub(1)) == 0;
            has_failed |= strikes;
            self.has_crashed |= strikes && *fault == Fault::Crash;
            !strikes
        });
        if has_failed || self.has_crashed { Err(io::Error::other("simulated fault")) } else { Ok(()) }
    }

    fn id(&self, name: &str) -> io::Result<usize> {
        self.names.get(name).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        let id = self.id(name)?;
        Ok(self.files.get_mut(&id).unwrap())
    }

    /// A file that is about to change from byte `from` on.
    fn change(&mut self, name: &str, from: usize) -> io::Result<&mut Vec<u8>> {
        let is_written_back = self.random.u8(..8) == 0;
        let file = self.file(name)?;
        if is_written_back && file.versions.len() < 3 && file.bytes.len() < 1 << 16 {
            file.versions.push(file.bytes.clone());
        }
        file.dirty_from = file.dirty_from.min(from).min(file.bytes.len());
        Ok(&mut file.bytes)
    }

    fn change_names(&mut self, change: NameChange) {
        change_names(&mut self.names, &change);
        self.name_changes.push(change);
    }

    fn sync_names(&mut self) {
        self.synced_names = self.names.clone();
        self.name_changes.clear();
        let mut files = std::mem::take(&mut self.files);
        for &id in self.names.values() {
            self.files.extend(files.remove_entry(&id));
        }
    }
}

impl Disk for SimulatedDisk {
    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn create(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[Fault::Crash])?;
        if state.names.contains_key(name) {
            return state.change(name, 0).map(Vec::clear);
        }
        state.created += 1;
        let id = state.created;
        state.files.insert(id, File::default());
        state.change_names(vec![(name.into(), Some(id))]);
        Ok(())
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.state().file(name)?.bytes.len() as u64)
    }

    fn read(&self, name: &str, offset: u64, target: &mut [u8]) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[Fault::Read])?;
        let source = state.file(name)?.bytes.get(offset as usize..offset as usize + target.len());
        target.copy_from_slice(source.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, name: &str, offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[])?;
        let (offset, mut data) = (offset as usize, parts.concat());
        let mut result = state.call(&[Fault::Write, Fault::Crash]);
        if result.is_err() {
            let end = offset + state.random.usize(..=data.len());
            data.truncate((end - end % SECTOR_BYTES).saturating_sub(offset));
        }
        let free = state.capacity.saturating_sub(state.used_bytes());
        let bytes = state.change(name, offset)?;
        let room = (bytes.len() as u64).saturating_add(free).saturating_sub(offset as u64);
        if data.len() as u64 > room {
            data.truncate(room as usize);
            result = result.and(Err(ErrorKind::StorageFull.into()));
        }
        if !data.is_empty() {
            bytes.resize(bytes.len().max(offset + data.len()), 0);
            bytes[offset..][..data.len()].copy_from_slice(&data);
        }
        result
    }

    fn truncate(&self, name: &str, len: u64) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[Fault::Crash])?;
        state.change(name, len as usize).map(|bytes| bytes.truncate(len as usize))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[Fault::Crash])?;
        let id = state.id(from)?;
        state.change_names(vec![(from.into(), None), (to.into(), Some(id))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.call(&[Fault::Crash])?;
        state.id(name)?;
        state.change_names(vec![(name.into(), None)]);
        Ok(())
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.syncs += 1;
        state.call(&[Fault::Sync, Fault::Crash])?;
        let file = state.file(name)?;
        file.synced.truncate(file.dirty_from);
        file.synced.extend_from_slice(&file.bytes[file.dirty_from..]);
        file.dirty_from = file.bytes.len();
        file.versions.clear();
        Ok(())
    }

    fn sync_directory(&self) -> io::Result<()> {
        let mut state = self.state();
        state.syncs += 1;
        state.call(&[Fault::Sync, Fault::Crash])?;
        state.sync_names();
        Ok(())
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let state = self.state();
        Ok(state.capacity.saturating_sub(state.used_bytes()))
    }
}
