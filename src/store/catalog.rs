//! A durable map of bytes: a file of edits, written again when most of them are outdated.

use super::bell::Bell;
use super::block::{BlockFile, Fields, FileHeader, Scan, put_counted, replacement_name, warn_of_torn_tail};
use super::error::had_space;
use super::files::{Files, Salvage};
use super::{Result, Sizes, StoreError};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const NAME: &str = "catalog";
const MAX_APPLY_BYTES: usize = 2 << 30;
const DELETE: u8 = 0;
const PUT: u8 = 1;

/// A key and its value.
pub type CatalogEntry = (Vec<u8>, Vec<u8>);
/// A key and its new value, or `None` to delete it.
pub type CatalogEdit = (Vec<u8>, Option<Vec<u8>>);
type Edit<'a> = (&'a [u8], Option<&'a [u8]>);
type Map<'a> = BTreeMap<&'a [u8], &'a [u8]>;

/// Keeps the durable topology, as opaque keys and values.
pub struct Catalog {
    pub(super) file: Arc<CatalogFile>,
    pub(super) bell: Arc<Bell>,
}

impl Catalog {
    /// Writes edits, of which all or none survive a crash. The store syncs them soon, and before any
    /// later batch counts as synced. After [`StoreError::Full`] they are kept, and tried again.
    pub fn apply(&mut self, edits: Vec<CatalogEdit>) -> Result<()> {
        let mut encoded = Vec::new();
        edits.iter().for_each(|(key, value)| encode(&mut encoded, key, value.as_deref()));
        if encoded.len() > MAX_APPLY_BYTES {
            return Err(StoreError::TooLarge);
        }
        let result = self.file.with_state(|state| {
            state.unwritten.append(&mut encoded);
            state.write(&self.file.files)?;
            state.compact_if_due(&self.file.files, self.file.sizes)
        });
        self.bell.ring_for_edit();
        result
    }
}

/// Written by the control thread, and synced by the store's.
pub struct CatalogFile {
    files: Files,
    sizes: Sizes,
    state: Mutex<State>,
}

struct State {
    file: BlockFile,
    unwritten: Vec<u8>,
    /// The length at which to see how much is outdated. It doubles, so the cost for each edit is constant.
    review_at: u64,
    failure: Option<String>,
}

impl CatalogFile {
    pub fn create(files: &Files) -> Result<()> {
        rewrite(files, Sizes::NORMAL, &Map::new()).map(drop)
    }

    pub fn open(files: &Files, sizes: Sizes, salvage: &mut Salvage) -> Result<CatalogFile> {
        let bytes = files.read_start(NAME, u64::MAX)?;
        let mut scan = Scan::of(files, NAME, bytes.as_deref(), None)?;
        let map = fold(&mut scan);
        salvage.admit(files, NAME, &scan.damage)?;
        let file = if scan.damage.is_empty() {
            if bytes.as_ref().is_some_and(|bytes| bytes.len() as u64 > scan.end) {
                warn_of_torn_tail(files, NAME, scan.end);
                files.truncate(NAME, scan.end)?;
            }
            files.remove(&replacement_name(NAME))?;
            files.sync(NAME)?;
            BlockFile::resume(NAME.into(), scan.tag, scan.end)
        } else {
            rewrite(files, sizes, &map)?
        };
        let state = State { file, unwritten: Vec::new(), review_at: review_at(sizes, live_bytes(&map)), failure: None };
        Ok(CatalogFile { files: files.clone(), sizes, state: Mutex::new(state) })
    }

    pub fn entries(&self) -> Result<Vec<CatalogEntry>> {
        self.with_state(|state| {
            state.read(&self.files, |map| Ok(map.iter().map(|(key, value)| (key.to_vec(), value.to_vec())).collect()))
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Any error but a lack of space is the answer from then on, on both threads.
    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.lock();
        if let Some(failure) = &state.failure {
            return Err(StoreError::Failed(failure.clone()));
        }
        action(&mut state).inspect_err(|error| {
            if !matches!(error, StoreError::Full { .. }) {
                state.failure = Some(error.to_string());
            }
        })
    }

    /// Refuses all further edits, which nobody would sync.
    pub fn fail(&self, failure: &str) {
        self.lock().failure.get_or_insert_with(|| failure.into());
    }

    /// Puts all edits so far on disk. Returns whether there were any.
    pub fn sync(&self) -> Result<bool> {
        let dirty = self.with_state(|state| {
            state.write(&self.files)?;
            Ok(state.file.is_dirty().then_some((state.file.tag, state.file.len)))
        })?;
        let Some((tag, len)) = dirty else { return Ok(false) };
        // Without the lock, so that edits go on meanwhile.
        self.files.sync(NAME)?;
        self.with_state(|state| {
            if state.file.tag == tag {
                state.file.note_synced(len);
                state.file.vouch(&self.files)?;
            }
            Ok(true)
        })
    }
}

impl State {
    fn write(&mut self, files: &Files) -> Result<()> {
        if !self.unwritten.is_empty() {
            self.file.append(files, &self.unwritten)?;
            self.unwritten = Vec::new();
        }
        Ok(())
    }

    fn read<T>(&self, files: &Files, action: impl FnOnce(&Map) -> Result<T>) -> Result<T> {
        let bytes = files.read(NAME, 0, self.file.len as usize)?;
        let known = FileHeader { tag: self.file.tag, committed: self.file.len };
        let mut scan = Scan::of(files, NAME, Some(&bytes), Some(known))?;
        let map = fold(&mut scan);
        Salvage::default().admit(files, NAME, &scan.damage)?;
        action(&map)
    }

    fn compact_if_due(&mut self, files: &Files, sizes: Sizes) -> Result<()> {
        if self.file.len >= self.review_at {
            let is_mostly_dead = |map: &Map| live_bytes(map) <= self.file.len / 2;
            let rewritten = self.read(files, |map| is_mostly_dead(map).then(|| rewrite(files, sizes, map)).transpose());
            had_space(rewritten.map(|file| file.into_iter().for_each(|file| self.file = file)))?;
            self.review_at = review_at(sizes, self.file.len);
        }
        Ok(())
    }
}

fn review_at(sizes: Sizes, len: u64) -> u64 {
    2 * len + 4 * sizes.block as u64
}

fn live_bytes(map: &Map) -> u64 {
    map.iter().map(|(key, value)| (9 + key.len() + value.len()) as u64).sum()
}

fn encode(target: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
    target.push(if value.is_some() { PUT } else { DELETE });
    [key].into_iter().chain(value).for_each(|bytes| put_counted(target, bytes));
}

fn parse(payload: &[u8]) -> Option<Vec<Edit<'_>>> {
    let (mut fields, mut edits) = (Fields(payload), Vec::new());
    while let Some(kind) = fields.u8() {
        edits.push(match kind {
            PUT => (fields.counted()?, Some(fields.counted()?)),
            DELETE => (fields.counted()?, None),
            _ => return None,
        });
    }
    Some(edits)
}

/// Plays the edits. A malformed block is added to the damage.
fn fold<'a>(scan: &mut Scan<'a>) -> Map<'a> {
    let mut map = Map::new();
    for block in &scan.blocks {
        let Some(edits) = parse(block.payload) else {
            scan.damage.push(block.malformed());
            continue;
        };
        for (key, value) in edits {
            match value {
                Some(value) => map.insert(key, value),
                None => map.remove(key),
            };
        }
    }
    map
}

fn rewrite(files: &Files, sizes: Sizes, map: &Map) -> Result<BlockFile> {
    let mut blocks = vec![Vec::new()];
    for (key, value) in map {
        if blocks[blocks.len() - 1].len() >= sizes.block {
            blocks.push(Vec::new());
        }
        let last = blocks.len() - 1;
        encode(&mut blocks[last], key, Some(value));
    }
    BlockFile::replace(files, NAME, fastrand::u64(1..), blocks.iter().map(Vec::as_slice))
}
