//! Sealed memfds and every raw access to them.
//!
//! A region cannot shrink, so no access inside it can fault. Its contents are another matter: a
//! peer may write them at any time. Safe code therefore sees shared bytes only as atomics or as a
//! [`Span`], which can be copied but not borrowed.

#![allow(unsafe_code)]

use super::fork;
use super::signals::Signals;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use rkyv::util::AlignedVec;
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::fs::File;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};
use std::sync::{Arc, Weak};
use std::{io, ptr, slice};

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
        let advice = if self.writable_len > 0 { Advice::PopulateWrite } else { Advice::PopulateRead };
        if len > 0 {
            let _ = self.map.advise_range(advice, offset, len.min(self.size().saturating_sub(offset)));
        }
    }

    /// Frees whole pages of a region that its peer can write too. They then read as zeroes, in every process.
    pub fn discard(&self, bytes: Range<usize>) -> io::Result<()> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.writable_len);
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
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.writable_len));
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// Starts to fetch the cache line at `offset`, which may be out of bounds.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        prefetch(self.map.as_ptr().wrapping_add(offset));
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: A prefetch is a hint that never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// A range of bytes that another process may be writing. It can be copied, never borrowed, so a
/// racing writer can spoil the copy but cannot change bytes that were already checked.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    owner: PhantomData<&'a [u8]>,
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
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len));
        Span { start: self.start.wrapping_add(offset), len, owner: PhantomData }
    }

    /// The spans of `len` bytes that start `step` apart, `count` of them, with one check for all.
    #[inline(always)]
    pub fn strided(self, len: usize, step: usize, count: usize) -> impl Iterator<Item = Span<'a>> {
        let end = step.checked_mul(count.saturating_sub(1)).and_then(|last| last.checked_add(len));
        assert!(end.is_some_and(|end| end <= self.len));
        (0..count).map(move |index| Span { start: self.start.wrapping_add(index * step), len, owner: PhantomData })
    }

    /// Starts to fetch the first cache line.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(self.start);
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
    unsafe fn copy_to_raw(self, target: *mut u8) {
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
                _ => ptr::copy_nonoverlapping(self.start, target, self.len),
            }
        }
    }
}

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
    fn copies_of_every_small_size_are_exact() {
        let source = Vec::from_iter(1..=100u8);
        for len in 0..=source.len() {
            let mut copy = vec![0];
            Span::from(&source[..len]).append_to(&mut copy);
            assert_eq!(copy[1..], source[..len]);
        }
    }
}
