//! Owning the socket's path.

use super::StartError;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A listening socket, whose file goes when it is dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Listener {
    /// Listens on `path`, taking over from a dead daemon but not from a live one.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Listener, StartError> {
        Listener::try_bind(path, group).map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => StartError::AlreadyRunning(path.into()),
            _ => StartError::Socket { socket: path.into(), cause },
        })
    }

    fn try_bind(path: &Path, group: Option<u32>) -> io::Result<Listener> {
        let address = SocketAddrUnix::new(path).map_err(|_| {
            io::Error::other("a socket's path is at most 107 bytes: choose a shorter one with --socket")
        })?;
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        create_directories(directory, if group.is_some() { 0o755 } else { 0o700 })?;
        ringway_ipc::control::check_private_directory(path)?;
        let _turn = take_turn(directory);
        remove_if_dead(path, &address)?;

        let socket = new_socket()?;
        net::bind(&socket, &address)?;
        let inode = fs::symlink_metadata(path)?.ino();
        let listener = Listener { socket: socket.into(), path: std::path::absolute(path)?, inode };
        // Nobody can connect before `listen`, so the mode is right before it matters.
        std::os::unix::fs::chown(path, None, group)?;
        fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
        net::listen(&listener.socket, i32::MAX)?;
        if let Some(closed) = group.and_then(|group| closed_directory(directory, group)) {
            tracing::warn!("the socket's group cannot enter {closed:?}: change its mode, or choose another --socket");
        }
        Ok(listener)
    }

    pub fn to_tokio(&self) -> io::Result<tokio::net::UnixListener> {
        tokio::net::UnixListener::from_std(self.socket.try_clone()?)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The file may have been removed, and the path taken by another daemon.
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Creates those that are missing with exactly `mode`. A umask would keep the socket's group out.
fn create_directories(directory: &Path, mode: u32) -> io::Result<()> {
    let missing = Vec::from_iter(directory.ancestors().take_while(|path| *path != Path::new("") && !path.exists()));
    for path in missing.into_iter().rev() {
        match DirBuilder::new().mode(mode).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => created.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))?,
        }
    }
    Ok(())
}

/// The nearest of `directory` and those above it whose mode keeps `group` out.
fn closed_directory(directory: &Path, group: u32) -> Option<PathBuf> {
    let is_closed = |found: fs::Metadata| found.mode() & if found.gid() == group { 0o010 } else { 0o001 } == 0;
    directory.canonicalize().ok()?.ancestors().find(|path| fs::metadata(path).is_ok_and(is_closed)).map(PathBuf::from)
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// Locks the directory, so that two daemons that start together do not both take a dead one's place.
/// Other programs lock directories too, some for good, so it goes on without the lock after a second.
fn take_turn(directory: &Path) -> Option<File> {
    let directory = File::open(directory).ok()?;
    for _ in 0..100 {
        if directory.try_lock().is_ok() {
            return Some(directory);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    None
}

fn remove_if_dead(path: &Path, address: &SocketAddrUnix) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Ok(file) if !file.file_type().is_socket() => {
            return Err(io::Error::other("something that is no socket is there: move it, or choose another --socket"));
        }
        found => found?,
    };
    match net::connect(new_socket()?, address) {
        Err(rustix::io::Errno::CONNREFUSED) => fs::remove_file(path),
        Ok(()) | Err(rustix::io::Errno::AGAIN) => Err(ErrorKind::AddrInUse.into()),
        Err(other) => Err(other.into()),
    }
}
