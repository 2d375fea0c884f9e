//! The store's only way to the file system.

use super::{Result, StoreError};
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, IoSlice};
use std::num::NonZeroU64;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// One flat directory of files.
pub trait Disk: Send + Sync + 'static {
    /// Where the directory is, for messages.
    fn path(&self) -> &Path;
    /// The names of the files, in any order.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Makes an empty file, or empties the one that is there.
    fn create(&self, name: &str) -> io::Result<()>;
    /// The length of a file.
    fn size(&self, name: &str) -> io::Result<u64>;
    /// Fills the whole of `target`.
    fn read(&self, name: &str, offset: u64, target: &mut [u8]) -> io::Result<()>;
    /// Writes `parts` end to end. After an error, some of them may be written.
    fn write(&self, name: &str, offset: u64, parts: &[&[u8]]) -> io::Result<()>;
    /// Shortens a file.
    fn truncate(&self, name: &str, len: u64) -> io::Result<()>;
    /// Renames a file in one step, replacing any other of the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Deletes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes a file's bytes and length survive a power cut.
    fn sync(&self, name: &str) -> io::Result<()>;
    /// Makes the names survive a power cut.
    fn sync_directory(&self) -> io::Result<()>;
    /// A hint: start to write the file's dirty pages, and drop its clean ones from the cache.
    fn evict(&self, _name: &str) {}
    /// A hint: start to read the whole file into the cache.
    fn prefetch(&self, _name: &str) {}
    /// The space that is left for this user.
    fn free_bytes(&self) -> io::Result<u64>;
}

/// `$XDG_STATE_HOME/ringway`, or else `~/.local/state/ringway`.
pub fn default_data_dir() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir().filter(|path| path.is_absolute())?.join(".local/state")));
    Ok(state.ok_or(StoreError::NoDefaultDirectory)?.join("ringway"))
}

/// Few beside the usual limit of 1,024 descriptors. Opening a file again costs a microsecond or two.
const MAX_OPEN_FILES: usize = 32;
/// The kernel cuts each such hint down to the device's read-ahead, which is seldom less than this.
const PREFETCH_STEP_BYTES: NonZeroU64 = NonZeroU64::new(128 << 10).unwrap();

/// A directory of the real file system, locked against other daemons for as long as this lives.
pub struct RealDisk {
    path: PathBuf,
    directory: File,
    _lock: File,
    /// The most recently used is last.
    open_files: Mutex<Vec<(String, Arc<File>)>>,
}

impl RealDisk {
    /// Makes the directory, for its owner alone, if it is not there, and locks it.
    pub fn open(path: impl AsRef<Path>) -> Result<RealDisk> {
        let unusable = |cause| StoreError::Unusable { directory: path.as_ref().into(), cause };
        let path = std::path::absolute(&path).map_err(unusable)?;
        make_directory(&path).map_err(unusable)?;
        let lock = options().create(true).open(path.join("lock")).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(StoreError::Locked { directory: path }),
            Err(TryLockError::Error(cause)) => return Err(unusable(cause)),
        }
        let directory = File::open(&path).map_err(unusable)?;
        Ok(RealDisk { path, directory, _lock: lock, open_files: Mutex::default() })
    }

    fn open_files(&self) -> MutexGuard<'_, Vec<(String, Arc<File>)>> {
        self.open_files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file(&self, name: &str) -> io::Result<Arc<File>> {
        let mut files = self.open_files();
        let entry = match files.iter().rposition(|(open, _)| open == name) {
            Some(index) => files.remove(index),
            None => {
                if files.len() == MAX_OPEN_FILES {
                    files.remove(0);
                }
                (name.to_owned(), Arc::new(options().open(self.path.join(name))?))
            }
        };
        let file = entry.1.clone();
        files.push(entry);
        Ok(file)
    }
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// Also syncs each new directory's name, without which nothing inside it is durable.
fn make_directory(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

impl Disk for RealDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn create(&self, name: &str) -> io::Result<()> {
        options().create(true).truncate(true).open(self.path.join(name)).map(drop)
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.file(name)?.metadata()?.len())
    }

    fn read(&self, name: &str, offset: u64, target: &mut [u8]) -> io::Result<()> {
        self.file(name)?.read_exact_at(target, offset)
    }

    fn write(&self, name: &str, mut offset: u64, parts: &[&[u8]]) -> io::Result<()> {
        let file = self.file(name)?;
        let mut slices = Vec::from_iter(parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)));
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(&file, rest, offset))?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += written as u64;
            IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    fn truncate(&self, name: &str, len: u64) -> io::Result<()> {
        self.file(name)?.set_len(len)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        // Held throughout, so that no other thread opens the file that is being replaced.
        let mut files = self.open_files();
        files.retain(|(open, _)| open != from && open != to);
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.open_files().retain(|(open, _)| open != name);
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.file(name)?.sync_data()
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.directory.sync_all()
    }

    fn evict(&self, name: &str) {
        if let Ok(file) = self.file(name) {
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    fn prefetch(&self, name: &str) {
        let (Ok(file), Ok(size)) = (self.file(name), self.size(name)) else { return };
        for offset in (0..size).step_by(PREFETCH_STEP_BYTES.get() as usize) {
            let _ = rustix::fs::fadvise(&file, offset, Some(PREFETCH_STEP_BYTES), rustix::fs::Advice::WillNeed);
        }
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let space = rustix::fs::fstatvfs(&self.directory)?;
        // Some file systems, such as ramfs, report no size at all.
        Ok(if space.f_blocks == 0 { u64::MAX } else { space.f_bavail.saturating_mul(space.f_frsize) })
    }
}
