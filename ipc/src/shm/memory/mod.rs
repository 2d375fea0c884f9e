//! Sealed memfds and every raw access to them.
//!
//! A region cannot shrink, so no access inside it can fault. Its contents are another matter: a
//! peer may write them at any time. Safe code therefore sees shared bytes only as atomics or as a
//! [`Span`], which can be copied but not borrowed.

#![allow(unsafe_code)]

mod atomics;
mod paging;
mod span;

pub use atomics::{SignalsPage, WeakSignalsPage, Words};
pub use paging::{Paging, lock_process_memory};
pub use span::Span;

use super::fork;
use super::frame::{HEADER_BYTES, Header};
use super::signals::Signals;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::fs::File;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{io, slice};

/// What the process that is given a region's descriptor may do with it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Access {
    /// Enforced by `F_SEAL_FUTURE_WRITE`: only the creator's mapping is writable.
    ReadOnly,
    /// Both processes can write.
    ReadWrite,
}

/// One mapping of a sealed memfd. Pages take memory only once they are touched.
pub struct Region {
    map: MmapRaw,
    /// The length of the mapping if it is writable, otherwise 0.
    writable_len: usize,
    /// Whether a forked child gets zeroes in its place, as it does for all that a peer created.
    withheld: bool,
    /// Whether no process can write it any more.
    frozen: bool,
}

/// A zeroed memfd that keeps its size. It can be given further seals.
pub fn create_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&fd, len as u64)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(fd)
}

/// Copies `content` into such a file, which nobody has mapped for writing, and freezes it. Unlike a copy into
/// a mapping, this neither zeroes the pages first nor faults on each.
pub fn fill_and_freeze(file: OwnedFd, content: Span<'_>) -> io::Result<()> {
    let file = File::from(file);
    // SAFETY: Only the kernel reads the slice, so a racing writer can spoil no more than the copy.
    file.write_all_at(unsafe { content.assume_stable() }, 0)?;
    Ok(fs::fcntl_add_seals(&file, SealFlags::WRITE)?)
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.withheld {
            fork::release(self.map.as_ptr());
        }
    }
}

impl Region {
    /// Creates a zeroed region that this process can write, and the descriptor for its peer.
    pub fn create(name: &str, len: usize, peer: Access) -> io::Result<(Region, OwnedFd)> {
        let fd = create_file(name, len)?;
        let map = MmapOptions::new().len(len).map_raw(&fd)?;
        let mut seals = SealFlags::SEAL;
        seals.set(SealFlags::FUTURE_WRITE, peer == Access::ReadOnly);
        fs::fcntl_add_seals(&fd, seals)?;
        Ok((Region::new(map, Access::ReadWrite), fd))
    }

    /// Maps a region that the peer created, and closes the descriptor.
    ///
    /// # Safety
    /// If `access` is `ReadWrite`, nobody else may write the bytes that [`Region::bytes_mut`] lends.
    pub unsafe fn open(fd: OwnedFd, access: Access) -> io::Result<Region> {
        let seals = fs::fcntl_get_seals(&fd)?;
        if !seals.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared region is not sealed against shrinking"));
        }
        let map = match access {
            Access::ReadOnly => MmapOptions::new().map_raw_read_only(&fd)?,
            Access::ReadWrite => MmapOptions::new().map_raw(&fd)?,
        };
        let mut region = Region::new(map, access);
        region.frozen = seals.contains(SealFlags::WRITE);
        region.withhold(false)?;
        Ok(region)
    }

    fn withhold(&mut self, holds_signals: bool) -> io::Result<()> {
        assert!(!holds_signals || self.size() >= size_of::<Signals>());
        // SAFETY: This is the whole mapping, `drop` releases it, and its size was just checked.
        unsafe { fork::withhold(self.map.as_ptr(), self.size(), holds_signals) }?;
        self.withheld = true;
        Ok(())
    }

    /// Maps a region for reading only, and closes the descriptor.
    pub fn open_read_only(fd: OwnedFd) -> io::Result<Region> {
        // SAFETY: The access is not `ReadWrite`.
        unsafe { Region::open(fd, Access::ReadOnly) }
    }

    fn new(map: MmapRaw, access: Access) -> Region {
        // A core dump would fill in every page that was never touched.
        let _ = map.advise(Advice::DontDump);
        Region {
            writable_len: if access == Access::ReadWrite { map.len() } else { 0 },
            map,
            withheld: false,
            frozen: false,
        }
    }

    /// The size in bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.map.len()
    }

    /// Faults in the first `len` bytes now, so that the first messages do not. Best effort.
    pub fn prefault(&self, len: usize) {
        self.prefault_at(0, len);
    }

    /// Likewise from `offset` on.
    pub fn prefault_at(&self, offset: usize, len: usize) {
        if len > 0 {
            let _ = self.populate(offset, len.min(self.size().saturating_sub(offset)));
        }
    }

    fn populate(&self, offset: usize, len: usize) -> io::Result<()> {
        let advice = if self.writable_len > 0 { Advice::PopulateWrite } else { Advice::PopulateRead };
        self.map.advise_range(advice, offset, len)
    }

    /// Frees whole pages of a region that its peer can write too. They then read as zeroes, in every process.
    pub fn discard(&self, bytes: Range<usize>) -> io::Result<()> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.writable_len);
        // A process that locks all its memory has locked this too, and locked pages cannot be freed.
        self.map.unlock()?;
        // SAFETY: In bounds. To this process it is like a write by the peer, and `bytes_mut` lends nothing meanwhile.
        unsafe { self.map.unchecked_advise_range(UncheckedAdvice::Remove, bytes.start, bytes.len()) }
    }

    /// Bytes that the peer may be changing.
    #[inline(always)]
    pub fn span(&self, offset: usize, len: usize) -> Span<'_> {
        Span { start: self.map.as_ptr(), len: self.size(), owner: PhantomData }.slice(offset, len)
    }

    /// The same as a slice, if the region was frozen before it was opened.
    pub fn frozen(&self, offset: usize, len: usize) -> Option<&[u8]> {
        // SAFETY: The kernel grants `F_SEAL_WRITE` only while there is no writable mapping, and then allows no write.
        self.frozen.then(|| unsafe { self.span(offset, len).assume_stable() })
    }

    /// Loads the word at `offset` with Acquire ordering.
    #[inline(always)]
    pub fn load_acquire(&self, offset: usize) -> u64 {
        // Only a Relaxed load is guaranteed to work on a read-only mapping.
        let value = self.load(offset);
        fence(Ordering::Acquire);
        value
    }

    /// Loads the word at `offset` with Relaxed ordering.
    #[inline(always)]
    pub fn load(&self, offset: usize) -> u64 {
        assert!(offset | 7 < self.size());
        // SAFETY: In bounds, and aligned, as the mapping starts on a page.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset & !7).cast()) }.load(Ordering::Relaxed)
    }

    /// Stores the word at `offset`.
    #[inline(always)]
    pub fn store(&mut self, offset: usize, value: u64, ordering: Ordering) {
        assert!(offset | 7 < self.writable_len);
        // SAFETY: In bounds, writable, and aligned, as the mapping starts on a page.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset & !7).cast()) }.store(value, ordering);
    }

    /// Copies `source` to `offset`.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, source: Span<'_>) {
        // SAFETY: The target is in bounds and writable. `source` cannot borrow from `self`, which
        // is held exclusively, so the two ranges do not overlap.
        unsafe { source.copy_to_raw(self.writable(offset, source.len)) };
    }

    /// Writes all of a frame but its mark, with one check of the bounds.
    #[inline(always)]
    pub(super) fn write_frame(&mut self, offset: usize, header: Header, metadata: Span<'_>, body: Span<'_>) {
        assert!(metadata.len <= header.body_offset() - HEADER_BYTES);
        let start = self.writable(offset & !7, header.body_offset() + body.len);
        // SAFETY: The header and the metadata end at or before the body's offset, so all is in bounds and writable.
        // The word is aligned, as the mapping starts on a page. As in `write`, no source overlaps this region.
        unsafe {
            metadata.copy_to_raw(start.add(HEADER_BYTES));
            body.copy_to_raw(start.add(header.body_offset()));
            AtomicU64::from_ptr(start.add(8).cast()).store(header.detail, Ordering::Relaxed);
        }
    }

    /// Lends bytes to be written in place. For the one party that writes this region's frames.
    #[inline(always)]
    pub(super) fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: In bounds, writable and initialised. Only a ring's writer calls this. It either
        // created the region read-only for its peer, or took on this promise in `Region::open`.
        unsafe { slice::from_raw_parts_mut(self.writable(offset, len), len) }
    }

    /// The address of bytes that are in bounds and writable.
    #[inline(always)]
    pub(crate) fn writable(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.writable_len && len <= self.writable_len - offset);
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// Starts to fetch the cache line at `offset`, which may be out of bounds.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        prefetch(self.map.as_ptr().wrapping_add(offset));
    }
}

/// Starts to fetch a value of up to a cache line, which may lie across two.
#[inline(always)]
pub fn prefetch_value<T>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    prefetch(start);
    prefetch(start.wrapping_add(size_of::<T>()).wrapping_sub(1));
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: A prefetch is a hint that never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_can_neither_resize_a_region_nor_write_a_read_only_one() {
        let (mut region, fd) = Region::create("test", 4096, Access::ReadOnly).unwrap();
        assert!(fs::ftruncate(&fd, 0).is_err());
        assert!(fs::ftruncate(&fd, 8192).is_err());
        assert!(rustix::io::pwrite(&fd, b"x", 0).is_err());
        assert!(MmapOptions::new().map_raw(&fd).is_err());

        let peer = Region::open_read_only(fd).unwrap();
        region.store(8, 7, Ordering::Release);
        assert_eq!(peer.load_acquire(8), 7);
    }

    #[test]
    fn an_unsealed_region_is_refused() {
        let fd = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&fd, 4096).unwrap();
        assert!(SignalsPage::open(fd).is_err());
    }

    #[test]
    fn long_copies_are_exact_wherever_they_lie_in_their_pages() {
        let [(mut source, _), (mut target, _)] =
            [(); 2].map(|()| Region::create("test", 16384, Access::ReadOnly).unwrap());
        let bytes = Vec::from_iter((0..9000u32).map(|index| (index % 251) as u8));
        source.write(0, bytes.as_slice().into());
        for (offset, len) in [(0, 2048), (16, 8999), (63, 4097), (64, 9000), (4000, 5000)] {
            target.write(0, [0xff; 16384].as_slice().into());
            target.write(offset, source.span(0, len));
            assert_eq!(target.span(offset, len + 1).to_aligned()[..], [&bytes[..len], &[0xff]].concat());
        }
    }

    #[test]
    fn copies_of_every_small_size_are_exact() {
        let source = Vec::from_iter(1..=100u8);
        for len in 0..=source.len() {
            let mut copy = vec![0];
            Span::from(&source[..len]).append_to(&mut copy);
            assert_eq!(copy[1..], source[..len]);
        }
    }
}
