//! Bytes that are not ours alone.

use super::prefetch;
use crate::shm::ring::{CACHE_LINE_BYTES, READ_AHEAD_BYTES};
use rkyv::util::AlignedVec;
use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};
use std::{ptr, slice};

/// A long `memcpy` runs at as little as a third of its speed if the target is only just further into its page than the
/// source. Two rings that carry the same frames can stay like that for good.
const LONG_COPY_BYTES: usize = 2048;
const ALIASING_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;

/// A range of bytes that another process may be writing. It can be copied, never borrowed, so a
/// racing writer can spoil the copy but cannot change bytes that were already checked.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(super) start: *const u8,
    pub(super) len: usize,
    pub(super) owner: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Span { start: bytes.as_ptr(), len: bytes.len(), owner: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// The size in bytes.
    #[inline(always)]
    pub fn size(self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, which the caller has checked to be inside.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Span<'a> {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: Just checked.
        unsafe { self.slice_unchecked(offset, len) }
    }

    /// # Safety
    /// The `len` bytes at `offset` must be inside.
    #[inline(always)]
    pub(crate) unsafe fn slice_unchecked(self, offset: usize, len: usize) -> Span<'a> {
        debug_assert!(offset + len <= self.len);
        Span { start: self.start.wrapping_add(offset), len, owner: PhantomData }
    }

    /// The spans of `len` bytes that start `step` apart, `count` of them, with one check for all.
    #[inline(always)]
    pub fn strided(self, len: usize, step: usize, count: usize) -> impl Iterator<Item = Span<'a>> {
        let end = step.checked_mul(count.saturating_sub(1)).and_then(|last| last.checked_add(len));
        assert!(end.is_some_and(|end| end <= self.len));
        (0..count).map(move |index| Span { start: self.start.wrapping_add(index * step), len, owner: PhantomData })
    }

    /// Starts to fetch the cache line at `offset`, which may be out of bounds.
    #[inline(always)]
    pub fn prefetch_at(self, offset: usize) {
        prefetch(self.start.wrapping_add(offset));
    }

    /// The whole 16-byte chunks, each read once as it is asked for.
    #[inline(always)]
    pub fn chunks(self) -> impl Iterator<Item = u128> {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Unaligned(u64);
        (0..self.len / 16).map(move |index| {
            // SAFETY: Both words lie within `len`. Any bytes are valid, and they need no alignment.
            let word = |half: usize| unsafe { self.start.cast::<Unaligned>().add(2 * index + half).read_volatile() }.0;
            u128::from(word(0)) | u128::from(word(1)) << 64
        })
    }

    /// Appends a private copy to `target`.
    #[inline(always)]
    pub fn append_to(self, target: &mut Vec<u8>) {
        target.reserve(self.len);
        // SAFETY: The spare capacity has room for the copy, which initialises it.
        unsafe {
            self.copy_to_raw(target.as_mut_ptr().add(target.len()));
            target.set_len(target.len() + self.len);
        }
        // Keeps the compiler from reading the original in place of the copy.
        compiler_fence(Ordering::SeqCst);
    }

    /// A private copy that starts on a multiple of 16.
    pub fn to_aligned(self) -> AlignedVec {
        let mut copy = AlignedVec::with_capacity(self.len);
        // SAFETY: It has room for the copy, which initialises it.
        unsafe {
            self.copy_to_raw(copy.as_mut_ptr());
            copy.set_len(self.len);
        }
        // As in `append_to`.
        compiler_fence(Ordering::SeqCst);
        copy
    }

    /// Borrows the bytes.
    ///
    /// # Safety
    /// Nobody may write them while the slice is in use.
    #[inline(always)]
    pub unsafe fn assume_stable(self) -> &'a [u8] {
        // SAFETY: The range is valid for 'a, and the caller rules out writes.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// `target` must be writable for `self.len` bytes, and must not overlap `self`.
    #[inline(always)]
    pub(super) unsafe fn copy_to_raw(self, target: *mut u8) {
        // SAFETY: Each copy lies within `self.len` bytes of both starts.
        unsafe {
            // Two moves that may overlap are quicker than a call, for the commonest small sizes.
            let ends = |part: usize| {
                ptr::copy_nonoverlapping(self.start, target, part);
                ptr::copy_nonoverlapping(self.start.add(self.len - part), target.add(self.len - part), part);
            };
            match self.len {
                16..=32 => ends(16),
                33..=64 => ends(32),
                0 => {}
                LONG_COPY_BYTES.. if target.addr().wrapping_sub(self.start.addr()) % PAGE_BYTES < ALIASING_BYTES => {
                    self.copy_line_by_line(target);
                }
                _ => ptr::copy_nonoverlapping(self.start, target, self.len),
            }
        }
    }

    /// # Safety
    /// As for [`Span::copy_to_raw`].
    #[inline(never)]
    unsafe fn copy_line_by_line(self, target: *mut u8) {
        let whole_lines = self.len - self.len % CACHE_LINE_BYTES;
        // SAFETY: Each copy lies within `self.len` bytes of both starts.
        unsafe {
            for at in (0..whole_lines).step_by(CACHE_LINE_BYTES) {
                self.prefetch_at(at + READ_AHEAD_BYTES);
                ptr::copy_nonoverlapping(self.start.add(at), target.add(at), CACHE_LINE_BYTES);
            }
            ptr::copy_nonoverlapping(self.start.add(whole_lines), target.add(whole_lines), self.len - whole_lines);
        }
    }
}
