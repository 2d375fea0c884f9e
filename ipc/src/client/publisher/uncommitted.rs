//! Messages that are in the ring, but not yet handed over.

use super::Publisher;
use crate::shm::frame::Header;
use std::ops::{Deref, DerefMut};

/// Room for one body in the ring. It holds old bytes until written. Dropping it publishes nothing.
#[must_use = "nothing is published until the claim is committed"]
pub struct Claim<'a> {
    pub(super) publisher: &'a mut Publisher,
    pub(super) header: Header,
}

impl Claim<'_> {
    /// The body, to be written. It starts on a multiple of 16.
    #[inline(always)]
    pub fn body(&mut self) -> &mut [u8] {
        self.publisher.writer.claim_body(self.header)
    }

    /// Publishes the message.
    #[inline(always)]
    pub fn commit(self) {
        let publisher = self.publisher;
        publisher.published += 1;
        if publisher.batching {
            publisher.writer.append(self.header);
        } else {
            publisher.writer.append_committed(self.header);
            publisher.after_commit();
        }
    }

    #[inline(always)]
    pub(super) fn fill(mut self, body: &[u8]) {
        self.body().copy_from_slice(body);
        self.commit();
    }
}

/// A [`Publisher`] that hands its messages over when the batch is committed or dropped.
///
/// It is no transaction: when the ring fills or wraps, what the batch holds so far goes early.
pub struct Batch<'a> {
    pub(super) publisher: &'a mut Publisher,
    pub(super) nested: bool,
}

impl Batch<'_> {
    /// Hands the messages over.
    #[inline(always)]
    pub fn commit(self) {}
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.nested {
            self.publisher.batching = false;
            self.publisher.hand_over();
        }
    }
}

impl Deref for Batch<'_> {
    type Target = Publisher;

    fn deref(&self) -> &Publisher {
        self.publisher
    }
}

impl DerefMut for Batch<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Publisher {
        self.publisher
    }
}
