//! A message's frame, checked once so that its parts need no further checks.

#![allow(unsafe_code)]

use super::frame::{HEADER_BYTES, Header};
use super::memory::Span;

/// A header whose lengths add up, and as many bytes as its stride.
#[derive(Clone, Copy)]
pub struct MessageFrame<'a> {
    header: Header,
    bytes: Span<'a>,
}

impl<'a> MessageFrame<'a> {
    /// The frame at the start of `bytes`. `None` unless its lengths add up, and `spare` bytes follow it.
    #[inline(always)]
    pub fn new(header: Header, bytes: Span<'a>, spare: usize) -> Option<MessageFrame<'a>> {
        let fits = header.is_consistent() && header.stride().checked_add(spare)? <= bytes.size();
        fits.then(|| MessageFrame { header, bytes: bytes.slice(0, header.stride()) })
    }

    /// A private copy.
    #[inline(always)]
    pub fn header(self) -> Header {
        self.header
    }

    /// The metadata.
    #[inline(always)]
    pub fn metadata(self) -> Span<'a> {
        // SAFETY: It ends at or before the body's offset, which is at most the stride.
        unsafe { self.bytes.slice_unchecked(HEADER_BYTES, self.header.metadata_len()) }
    }

    /// The metadata with its padding.
    #[inline(always)]
    pub fn padded_metadata(self) -> Span<'a> {
        // SAFETY: It ends at the body's offset, which is at least a header and at most the stride.
        unsafe { self.bytes.slice_unchecked(HEADER_BYTES, self.header.body_offset() - HEADER_BYTES) }
    }

    /// The body.
    #[inline(always)]
    pub fn body(self) -> Span<'a> {
        // SAFETY: With its padding, it ends at the stride.
        unsafe { self.bytes.slice_unchecked(self.header.body_offset(), self.header.body_len()) }
    }
}
