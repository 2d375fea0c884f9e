//! What can go wrong with the data directory.

use super::block::VERSION;
use std::io;
use std::path::PathBuf;

/// Why the store cannot open or go on. The text names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StoreError {
    #[error("there is no default data directory, as neither XDG_STATE_HOME nor HOME is set: name one with --data-dir")]
    NoDefaultDirectory,
    #[error("cannot use the data directory {directory:?}: {cause}; choose another with --data-dir")]
    Unusable { directory: PathBuf, cause: io::Error },
    #[error("another daemon is using the data directory {directory:?}: stop it, or choose another with --data-dir")]
    Locked { directory: PathBuf },
    #[error(
        "{file:?} is in format {version}, and this Ringway reads up to format {VERSION}: \
         run a newer Ringway, or choose another directory with --data-dir"
    )]
    NewerFormat { file: PathBuf, version: u32 },
    #[error(
        "{file:?} is damaged at byte {offset}: {problem}. Restore the directory from a backup, or run \
         `ringway serve --salvage`, which keeps all that can be read and a copy of the damaged file"
    )]
    Damaged { file: PathBuf, offset: u64, problem: &'static str },
    #[error("there is no space to write {file:?}: free some on its disk, or consume or purge stored messages")]
    Full { file: PathBuf },
    #[error("cannot {action} {file:?}: {cause}")]
    Io { action: &'static str, file: PathBuf, cause: io::Error },
    #[error("one change to the durable topology may take at most 2 GiB: make it in parts")]
    TooLarge,
    /// The text of an earlier error, after which nothing more is written.
    #[error("{0}")]
    Failed(String),
}

/// Turns a lack of space, which may pass, into `Ok(false)`.
pub(super) fn had_space(result: Result<(), StoreError>) -> Result<bool, StoreError> {
    match result {
        Err(StoreError::Full { .. }) => Ok(false),
        other => other.map(|()| true),
    }
}
