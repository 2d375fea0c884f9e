//! Buffers in shared memory that a publisher fills, and consumers read where they are.
//!
//! A [`Loan`] lends out its slot as a slice. That is sound because a slot has one owner at a time: the
//! lender's set of free slots, then one loan, then the daemon, which never writes a slot and frees its
//! pages only once the pool is closed. Each loan keeps its pool open.

#![allow(unsafe_code)]

use super::session::{Session, unexpected};
use crate::control::{Reply, Request};
use crate::error::{Error, Result};
use crate::shm::loans::{self, Place};
use crate::shm::memory::{Access, Region, SignalsPage};
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// A pool of this connection's.
pub struct Pool {
    region: Region,
    pub signals: SignalsPage,
    pub slot_bytes: usize,
    pub handle: PoolHandle,
}

/// Keeps a pool open in the daemon.
pub struct PoolHandle {
    pub session: Arc<Session>,
    pub id: u64,
}

impl PoolHandle {
    pub fn open<const N: usize>(session: &Arc<Session>, request: &Request) -> Result<(PoolHandle, [OwnedFd; N])> {
        let (reply, descriptors) = session.call_for_descriptors(request)?;
        let Reply::Pool(id) = reply else { return Err(unexpected(&reply)) };
        let handle = PoolHandle { session: session.clone(), id };
        Ok((handle, descriptors.try_into().map_err(|_| Error::Protocol("a pool's descriptors are missing".into()))?))
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        self.session.close_handle(&Request::ClosePool(self.id));
    }
}

/// The slots of a pool that its lender owns.
pub struct Stock {
    pub pool: Arc<Pool>,
    free: u64,
    /// Those that have been loaned before, and so have their pages.
    used: u64,
}

impl Stock {
    /// A new pool, with all its slots free.
    pub fn open(session: &Arc<Session>, slot_bytes: usize, slots: usize) -> Result<Stock> {
        let request = Request::OpenPool { slot_bytes: slot_bytes as u64, slots: slots as u32 };
        let (handle, [region, signals]) = PoolHandle::open(session, &request)?;
        // SAFETY: `bytes_mut` is never called on it.
        let region = unsafe { Region::open(region, Access::ReadWrite) }?;
        let pool = Arc::new(Pool { region, signals: SignalsPage::open(signals)?, slot_bytes, handle });
        Ok(Stock { pool, free: (1 << slots) - 1, used: 0 })
    }

    /// Takes in the slots that have come back. Returns all that are free.
    pub fn collect(&mut self) -> u64 {
        self.free |= loans::collect(&self.pool.signals);
        self.free
    }

    /// The lowest free slot, so that the same few are used again and again.
    pub fn loan(&mut self, len: usize) -> Option<Loan> {
        let slot = (self.free != 0 && len <= self.pool.slot_bytes).then(|| self.free.trailing_zeros())?;
        self.free &= !(1 << slot);
        if self.used & 1 << slot == 0 {
            self.used |= 1 << slot;
            self.pool.region.prefault_at(slot as usize * self.pool.slot_bytes, len);
        }
        Some(Loan { pool: self.pool.clone(), slot, len, published: false })
    }
}

/// A buffer from [`Publisher::loan`](crate::Publisher::loan), to fill and then publish. It is a byte slice that
/// starts on a multiple of 4,096, and holds old bytes until written. Dropping it publishes nothing.
#[must_use = "nothing is published until the loan is passed to `publish_loan`"]
pub struct Loan {
    pub(super) pool: Arc<Pool>,
    slot: u32,
    len: usize,
    published: bool,
}

impl Loan {
    /// Shortens it to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives up the slot. The caller commits a frame with its place before the pool can close.
    pub(super) fn hand_over(&mut self) -> Place {
        self.published = true;
        Place { pool: self.pool.handle.id, slot: self.slot, len: std::mem::take(&mut self.len) as u32 }
    }

    fn start(&self) -> *mut u8 {
        self.pool.region.writable(self.slot as usize * self.pool.slot_bytes, self.len)
    }
}

impl Deref for Loan {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: In bounds and mapped, and the slot is this loan's alone: see the top of this file.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Loan {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: Likewise, and it is writable.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.published {
            loans::give_back(&self.pool.signals, self.slot);
        }
    }
}

impl std::fmt::Debug for Loan {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}

/// A loan that could not be published, and why. `?` turns it into its [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Unpublished {
    /// What went wrong.
    pub error: Error,
    /// The loan, unchanged, for another try.
    pub loan: Loan,
}

impl From<Unpublished> for Error {
    fn from(unpublished: Unpublished) -> Error {
        unpublished.error
    }
}
