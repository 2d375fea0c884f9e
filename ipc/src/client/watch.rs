//! Noticing that the daemon has gone.
//!
//! A daemon that is killed tells nobody, but its socket closes. A thread sleeps on that, and then
//! marks each ring closed, as the daemon would have. So no fast path reads a clock, and an idle
//! client never wakes.

use super::lock;
use crate::error::{Error, Result};
use crate::shm::fork::Socket;
use crate::shm::memory::{SignalsPage, WeakSignalsPage};
use crate::shm::os;
use crate::shm::signals::{Fence, Signals, notice};
use rustix::event::{PollFd, PollFlags};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

/// A connection's socket, and the rings whose life depends on it.
pub struct Watch(Arc<Shared>);

struct Shared {
    socket: Socket,
    /// Set with `rings` locked.
    closed: AtomicBool,
    rings: Mutex<Vec<WeakSignalsPage>>,
    /// Started with the first ring.
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Watch {
    pub fn new(socket: Socket) -> Watch {
        Watch(Arc::new(Shared { socket, closed: false.into(), rings: Mutex::default(), thread: Mutex::default() }))
    }

    /// Fails in a forked child, which must then take none of the connection's locks.
    pub fn socket(&self) -> Result<&UnixStream> {
        self.0.socket.get().ok_or(Error::Forked)
    }

    /// Whether the connection is known to be over.
    pub fn is_closed(&self) -> bool {
        self.0.closed.load(Relaxed)
    }

    /// Has the ring marked closed when the connection ends.
    pub fn add(&self, ring: &SignalsPage) -> Result<()> {
        let mut thread = lock(&self.0.thread);
        if thread.is_none() {
            let shared = self.0.clone();
            *thread = Some(os::spawn_without_signals("ringway-watch", move || shared.watch())?);
        }
        let mut rings = lock(&self.0.rings);
        if self.is_closed() {
            close_ring(ring);
        }
        if rings.len() == rings.capacity() {
            rings.retain(WeakSignalsPage::is_mapped);
            let live = rings.len();
            rings.reserve(live);
        }
        rings.push(ring.downgrade());
        Ok(())
    }

    /// Marks every ring closed. The socket stays open: its closing tells the daemon that no ring is being read.
    pub fn close(&self) {
        self.0.close();
    }
}

impl Shared {
    fn watch(&self) {
        let Some(socket) = self.socket.get() else { return };
        while !matches!(rustix::event::poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], None), Ok(1..)) {
            // The kernel is short of memory, or a debugger has been here.
            std::thread::sleep(Duration::from_millis(10));
        }
        self.close();
    }

    fn close(&self) {
        let mut rings = lock(&self.rings);
        self.closed.store(true, Relaxed);
        rings.drain(..).filter_map(|ring| ring.upgrade()).for_each(|ring| close_ring(&ring));
    }
}

fn close_ring(signals: &Signals) {
    signals.notify(notice::CLOSED);
    Fence::Symmetric.after_work();
    for flag in [&signals.attention.0.reader_asleep, &signals.writer_asleep.0] {
        // Raised or not: the router may have died between lowering it and the wake-up.
        flag.set(false);
        os::futex_wake(&flag.0);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Ok(socket) = self.socket() else { return };
        if socket.shutdown(Shutdown::Both).is_ok()
            && let Some(thread) = lock(&self.0.thread).take()
        {
            let _ = thread.join();
        }
    }
}
