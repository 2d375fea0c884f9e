//! A [`Disk`] whose errors name the file, and what is done about damage.

use super::{Disk, Result, StoreError};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone)]
pub struct Files(pub Arc<dyn Disk>);

impl Files {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn error(&self, action: &'static str, name: &str, cause: io::Error) -> StoreError {
        StoreError::Io { action, file: self.path(name), cause }
    }

    /// For the calls that can be tried again once there is space. A sync cannot: its pages may be gone.
    fn space_error(&self, action: &'static str, name: &str, cause: io::Error) -> StoreError {
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StoreError::Full { file: self.path(name) },
            _ => self.error(action, name, cause),
        }
    }

    pub fn damaged(&self, name: &str, offset: u64, problem: &'static str) -> StoreError {
        StoreError::Damaged { file: self.path(name), offset, problem }
    }

    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.0.list().map_err(|cause| self.error("list", "", cause))?;
        names.sort_unstable();
        Ok(names)
    }

    pub fn create(&self, name: &str) -> Result<()> {
        self.0.create(name).map_err(|cause| self.space_error("create", name, cause))
    }

    /// `None` if there is no such file.
    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        match self.0.size(name) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some).map_err(|cause| self.error("open", name, cause)),
        }
    }

    pub fn read(&self, name: &str, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(name, offset, &mut bytes).map(|()| bytes)
    }

    pub fn read_into(&self, name: &str, offset: u64, target: &mut [u8]) -> Result<()> {
        self.0.read(name, offset, target).map_err(|cause| self.error("read", name, cause))
    }

    /// The first `max_len` bytes, or as many as there are. `None` if there is no such file.
    pub fn read_start(&self, name: &str, max_len: u64) -> Result<Option<Vec<u8>>> {
        self.size(name)?.map(|size| self.read(name, 0, size.min(max_len) as usize)).transpose()
    }

    pub fn write(&self, name: &str, offset: u64, parts: &[&[u8]]) -> Result<()> {
        self.0.write(name, offset, parts).map_err(|cause| self.space_error("write", name, cause))
    }

    pub fn truncate(&self, name: &str, len: u64) -> Result<()> {
        self.0.truncate(name, len).map_err(|cause| self.space_error("shorten", name, cause))
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0.rename(from, to).map_err(|cause| self.space_error("rename", from, cause))
    }

    /// A file that is already gone is no error.
    pub fn remove(&self, name: &str) -> Result<()> {
        match self.0.remove(name) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(self.error("delete", name, cause)),
            _ => Ok(()),
        }
    }

    pub fn sync(&self, name: &str) -> Result<()> {
        self.0.sync(name).map_err(|cause| self.error("sync", name, cause))
    }

    pub fn sync_directory(&self) -> Result<()> {
        self.0.sync_directory().map_err(|cause| self.error("sync", "", cause))
    }

    pub fn evict(&self, name: &str) {
        self.0.evict(name);
    }

    pub fn prefetch(&self, name: &str) {
        self.0.prefetch(name);
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.0.free_bytes().map_err(|cause| self.error("measure the free space of", "", cause))
    }
}

/// A stretch of a file that should be readable and is not.
pub struct Damage {
    pub offset: u64,
    pub len: u64,
    pub problem: &'static str,
}

/// Decides whether damage stops the start.
#[derive(Default)]
pub struct Salvage {
    pub is_allowed: bool,
    pub found_damage: bool,
}

impl Salvage {
    /// Fails on any damage, unless salvage is allowed: then logs it and keeps a copy of the file.
    pub fn admit(&mut self, files: &Files, name: &str, damage: &[Damage]) -> Result<()> {
        let Some(first) = damage.first() else { return Ok(()) };
        if !self.is_allowed {
            return Err(files.damaged(name, first.offset, first.problem));
        }
        self.found_damage = true;
        for Damage { offset, len, problem } in damage {
            tracing::warn!("salvage: lost {len} bytes of {:?} from byte {offset}: {problem}", files.path(name));
        }
        keep_copy(files, name)
    }
}

/// Copies a file, if it exists, to a name that the store never touches again.
pub fn keep_copy(files: &Files, name: &str) -> Result<()> {
    let Some(bytes) = files.read_start(name, u64::MAX)? else { return Ok(()) };
    let mut number = 1;
    let copy = loop {
        let copy = format!("{name}.saved-{number}");
        if files.size(&copy)?.is_none() {
            break copy;
        }
        number += 1;
    };
    files.create(&copy)?;
    files.write(&copy, 0, &[&bytes])?;
    files.sync(&copy)?;
    tracing::warn!("salvage: kept a copy as {:?}", files.path(&copy));
    files.sync_directory()
}
