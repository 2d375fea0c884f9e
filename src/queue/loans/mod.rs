//! Bodies that a queue borrows from their publisher, where it would otherwise copy them.
//!
//! Each queue has a quota of loans, ready and in flight together. Past it, the queue copies, so one that has
//! stalled keeps neither a publisher's buffers nor the other queues from being quick.

mod pools;

pub use pools::{Buffer, Pool, Pools};

use super::Gauge;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const QUOTA_LOANS: usize = 32;
/// A queue can always borrow `MIN_LOANS`, however large they are.
const QUOTA_BYTES: usize = 128 << 20;
const MIN_LOANS: usize = 3;

/// What one queue has borrowed. The numbers only steer, so they need no ordering.
#[derive(Default)]
pub struct Quota {
    loans: AtomicUsize,
    bytes: AtomicUsize,
}

impl Quota {
    fn allows(&self, len: usize) -> bool {
        let loans = self.loans.load(Relaxed);
        loans < MIN_LOANS || loans < QUOTA_LOANS && self.bytes.load(Relaxed) + len <= QUOTA_BYTES
    }
}

impl Gauge {
    pub(super) fn may_borrow(&self, len: usize) -> bool {
        self.quota.allows(len) && !self.budget.loans.are_too_many()
    }
}

/// Keeps a body in its pool.
pub struct Lease {
    pub buffer: Arc<Buffer>,
    /// That of the queue whose quota it takes. A message on its way to its queues takes none.
    borrower: Option<Arc<Gauge>>,
}

impl Lease {
    pub fn new(buffer: Buffer) -> Arc<Lease> {
        Arc::new(Lease { buffer: Arc::new(buffer), borrower: None })
    }

    /// Another lease on the same body, for the queue of `gauge`, if its quota allows.
    pub(super) fn share_with(&self, gauge: &Arc<Gauge>) -> Option<Arc<Lease>> {
        let len = self.buffer.place.len as usize;
        gauge.may_borrow(len).then(|| {
            gauge.quota.loans.fetch_add(1, Relaxed);
            gauge.quota.bytes.fetch_add(len, Relaxed);
            Arc::new(Lease { buffer: self.buffer.clone(), borrower: Some(gauge.clone()) })
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(gauge) = &self.borrower {
            gauge.quota.loans.fetch_sub(1, Relaxed);
            gauge.quota.bytes.fetch_sub(self.buffer.place.len as usize, Relaxed);
        }
    }
}
