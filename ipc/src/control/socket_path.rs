//! Where the daemon is, when nobody says.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The environment variable that names the socket.
pub const SOCKET_VARIABLE: &str = "RINGWAY_SOCKET";

fn private_directory() -> PathBuf {
    // Not XDG_RUNTIME_DIR: cron jobs and services lack it, and would miss a daemon started from a login.
    PathBuf::from(format!("/tmp/ringway-{}", rustix::process::geteuid().as_raw()))
}

/// `$RINGWAY_SOCKET`, or else `/tmp/ringway-UID/ringway.sock`.
pub fn default_socket() -> PathBuf {
    let chosen = env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    chosen.map_or_else(|| private_directory().join("ringway.sock"), PathBuf::from)
}

/// Refuses a socket in the default directory if another user could have put it there.
pub fn check_private_directory(socket: &Path) -> io::Result<()> {
    let directory = private_directory();
    if socket.parent() != Some(&directory) {
        return Ok(());
    }
    let metadata = fs::symlink_metadata(&directory)?;
    if !metadata.is_dir() || metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("its directory is not this user's alone: remove it, or choose another socket"));
    }
    Ok(())
}
