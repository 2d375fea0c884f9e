//! Regions that both sides write, and that are therefore seen only as atomics.

use super::{Access, Paging, Region};
use crate::shm::signals::Signals;
use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

/// A ring's [`Signals`], in a region that both sides can write.
pub struct SignalsPage {
    /// The start of the region, which saves the fast paths a load.
    signals: *const Signals,
    region: Arc<Region>,
}

// SAFETY: The pointer stands for a `&Signals` into the region, and both are `Send` and `Sync`.
unsafe impl Send for SignalsPage {}
// SAFETY: Likewise.
unsafe impl Sync for SignalsPage {}

/// Reaches a [`SignalsPage`] without keeping it mapped.
pub struct WeakSignalsPage(Weak<Region>);

impl WeakSignalsPage {
    /// Whether the page is still there.
    pub fn is_mapped(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// The page, if it is still there.
    pub fn upgrade(&self) -> Option<SignalsPage> {
        self.0.upgrade().map(SignalsPage::new)
    }
}

impl SignalsPage {
    fn new(region: Arc<Region>) -> SignalsPage {
        SignalsPage { signals: region.map.as_ptr().cast(), region }
    }

    /// A handle for another thread.
    pub fn downgrade(&self) -> WeakSignalsPage {
        WeakSignalsPage(Arc::downgrade(&self.region))
    }

    /// See [`Region::hold`].
    pub fn hold(&self, paging: Paging) -> io::Result<()> {
        self.region.hold(usize::MAX, paging)
    }

    /// Creates zeroed signals, and the descriptor for the peer.
    pub fn create() -> io::Result<(SignalsPage, OwnedFd)> {
        let (region, fd) = Region::create("ringway-signals", size_of::<Signals>(), Access::ReadWrite)?;
        Ok((SignalsPage::new(Arc::new(region)), fd))
    }

    /// Maps the signals that the peer created.
    pub fn open(fd: OwnedFd) -> io::Result<SignalsPage> {
        // SAFETY: This type never calls `bytes_mut`.
        let mut region = unsafe { Region::open(fd, Access::ReadWrite) }?;
        if region.size() < size_of::<Signals>() {
            return Err(io::Error::other("the signals region is too small"));
        }
        region.withhold(true)?;
        Ok(SignalsPage::new(Arc::new(region)))
    }
}

impl Deref for SignalsPage {
    type Target = Signals;

    #[inline(always)]
    fn deref(&self) -> &Signals {
        // SAFETY: `self` keeps the mapping, which is page-aligned, writable and large enough. `Signals` is made of
        // atomics alone, so any bytes are valid and concurrent writes are allowed.
        unsafe { &*self.signals }
    }
}

/// An array of atomic words, in a region that both sides can write.
pub struct Words(Region);

impl Words {
    /// Creates `count` zeroed words, and the descriptor for the peer.
    pub fn create(name: &str, count: usize) -> io::Result<(Words, OwnedFd)> {
        let (region, fd) = Region::create(name, count * size_of::<u64>(), Access::ReadWrite)?;
        Ok((Words(region), fd))
    }

    /// Maps the words that the peer created.
    pub fn open(fd: OwnedFd) -> io::Result<Words> {
        // SAFETY: This type never calls `bytes_mut`.
        unsafe { Region::open(fd, Access::ReadWrite) }.map(Words)
    }

    /// See [`Region::hold`].
    pub fn hold(&self, paging: Paging) -> io::Result<()> {
        self.0.hold(usize::MAX, paging)
    }

    /// The number of words.
    pub fn count(&self) -> usize {
        self.0.size() / size_of::<u64>()
    }

    /// Loads a word with Acquire ordering.
    #[inline(always)]
    pub fn load_acquire(&self, index: usize) -> u64 {
        self.0.load_acquire(index * size_of::<u64>())
    }

    /// Stores a word.
    #[inline(always)]
    pub fn store(&mut self, index: usize, value: u64, ordering: Ordering) {
        self.0.store(index * size_of::<u64>(), value, ordering);
    }
}
