//! What a child of `fork` is left with.
//!
//! Before `fork` returns in the child, a handler closes its copies of the connections' sockets, and
//! puts private zeroed pages in place of every region that a daemon shared. Inherited handles then
//! find their rings closed. They can touch nothing of the parent's, and no fast path has to ask
//! which process it is in.

#![allow(unsafe_code)]

use super::os;
use super::signals::{Signals, notice};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// What a child must not share.
struct Withheld {
    /// By address.
    mappings: BTreeMap<usize, Mapping>,
    sockets: BTreeSet<RawFd>,
}

struct Mapping {
    len: usize,
    holds_signals: bool,
}

static WITHHELD: Mutex<Withheld> = Mutex::new(Withheld { mappings: BTreeMap::new(), sockets: BTreeSet::new() });
/// How many forks lie between the first process and this one. It changes only while there is one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The lock, while this thread forks.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Withheld>>>> = const { Cell::new(None) };
}

fn lock() -> MutexGuard<'static, Withheld> {
    WITHHELD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A `Once` could be inherited half done. Racing threads may install the handlers twice, which they allow for.
fn install_handlers() -> io::Result<()> {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    // ORDERING(handlers): pairs with the Release store below.
    if !INSTALLED.load(Acquire) {
        // SAFETY: The handlers take no lock but their own, and do not allocate.
        match unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } {
            0 => INSTALLED.store(true, Release),
            code => return Err(io::Error::from_raw_os_error(code)),
        }
    }
    Ok(())
}

extern "C" fn before_fork() {
    HELD.set(Some(HELD.take().unwrap_or_else(|| ManuallyDrop::new(lock()))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut withheld) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(1, Relaxed);
    os::forget_barrier_registration();
    for &socket in &withheld.sockets {
        // SAFETY: Its `Socket` is of an earlier generation now, so it neither lends nor closes it.
        unsafe { rustix::io::close(socket) };
    }
    // Freeing is not safe in every allocator at this point.
    std::mem::forget(std::mem::take(&mut withheld.sockets));
    for (&address, mapping) in &withheld.mappings {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE);
        // SAFETY: The range is a live region's, as `withhold` demands, and it stays mapped.
        let Ok(pages) = (unsafe { mmap_anonymous(address as *mut _, mapping.len, access, flags) }) else {
            // Going on would let the child write its parent's rings.
            std::process::abort()
        };
        if mapping.holds_signals {
            // SAFETY: The pages are large enough, aligned and writable, and zeroes are valid signals.
            unsafe { &*pages.cast::<Signals>() }.notify(notice::CLOSED);
        }
    }
}

/// Keeps a mapping from children, until [`release`].
///
/// # Safety
/// The range must be a whole mapping of the caller's, which it releases before unmapping. If
/// `holds_signals`, it must be large enough for [`Signals`].
pub(super) unsafe fn withhold(start: *const u8, len: usize, holds_signals: bool) -> io::Result<()> {
    install_handlers()?;
    lock().mappings.insert(start as usize, Mapping { len, holds_signals });
    Ok(())
}

/// Undoes [`withhold`].
pub(super) fn release(start: *const u8) {
    lock().mappings.remove(&(start as usize));
}

/// Tells the process that made a value from the children that inherit it.
#[derive(Clone, Copy, PartialEq)]
pub struct Generation(u64);

impl Generation {
    /// This process's. Forks are counted once there has been a [`Socket`].
    #[inline(always)]
    pub fn current() -> Generation {
        Generation(GENERATION.load(Relaxed))
    }

    /// Whether this is still that process.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self == Generation::current()
    }
}

/// A Unix stream socket that no child keeps open.
pub struct Socket {
    stream: ManuallyDrop<UnixStream>,
    generation: Generation,
}

impl Socket {
    /// A socket that is not yet connected.
    pub fn new() -> io::Result<Socket> {
        install_handlers()?;
        // Under the lock, so that no fork comes between making it and listing it.
        let mut withheld = lock();
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        withheld.sockets.insert(socket.as_raw_fd());
        Ok(Socket { stream: ManuallyDrop::new(socket.into()), generation: Generation::current() })
    }

    /// The socket, or `None` in a child that inherited this value.
    #[inline]
    pub fn get(&self) -> Option<&UnixStream> {
        self.generation.is_current().then_some(&self.stream)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.get().is_some() {
            let mut withheld = lock();
            withheld.sockets.remove(&self.stream.as_raw_fd());
            // SAFETY: It is not used again.
            unsafe { ManuallyDrop::drop(&mut self.stream) };
        }
    }
}
