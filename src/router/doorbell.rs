//! How a sleeping router is woken.
//!
//! Each client gets an eventfd of its own, so none can hide another's wake-up. The router watches
//! them edge-triggered and never reads them, so a client cannot block it either. The daemon does
//! not even keep them open: a watch lasts for as long as the client holds its descriptor.

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// Where one router sleeps.
pub struct Porch(OwnedFd);

impl Porch {
    pub fn new() -> io::Result<Porch> {
        Ok(Porch(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// A new eventfd. A write to it wakes the router.
    pub fn add_doorbell(&self) -> io::Result<OwnedFd> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&self.0, &doorbell, epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        Ok(doorbell)
    }

    /// Sleeps for at most `limit`. Returns false if that time passed with no ring.
    pub fn wait(&self, limit: Duration) -> bool {
        let mut events = [MaybeUninit::uninit(); 32];
        let outcome = epoll::wait(&self.0, &mut events, Timespec::try_from(limit).ok().as_ref());
        !outcome.is_ok_and(|(rung, _)| rung.is_empty())
    }
}

/// The doorbell that the daemon's own threads use.
#[derive(Clone)]
pub struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    pub fn new(porch: &Porch) -> io::Result<Doorbell> {
        Ok(Doorbell(Arc::new(porch.add_doorbell()?)))
    }

    pub fn ring(&self) {
        // It fails only after 2^64 rings.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}
