//! A model of shared memory. Each word is an atomic, for marks, and a cell, through which loom
//! reports a plain access or a store that races with another.

#![allow(unsafe_code)]

use crate::frame::{HEADER_BYTES, Header};
use crate::signals::Signals;
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering, fence};
use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

/// What an atomic load finds where a body was written. As a mark, it is corrupt.
const JUNK: u64 = u64::MAX;

/// Loom runs all of its threads on one real thread, so `Rc` and `Cell` will do.
pub type SignalsPage = Rc<Signals>;

#[derive(Clone)]
pub struct Region {
    words: Rc<[(AtomicU64, UnsafeCell<()>)]>,
    bytes: Rc<[Cell<u8>]>,
}

impl Region {
    pub fn new(len: usize) -> Region {
        Region {
            words: (0..len / 8).map(|_| (AtomicU64::new(0), UnsafeCell::new(()))).collect(),
            bytes: vec![Cell::new(0); len].into(),
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn span(&self, offset: usize, len: usize) -> Span<'_> {
        Span { source: Source::Shared(self), offset: 0, len: self.size() }.slice(offset, len)
    }

    pub fn load_acquire(&self, offset: usize) -> u64 {
        let value = self.load(offset);
        fence(Ordering::Acquire);
        value
    }

    pub fn load(&self, offset: usize) -> u64 {
        self.words[offset / 8].0.load(Ordering::Relaxed)
    }

    pub fn store(&mut self, offset: usize, value: u64, ordering: Ordering) {
        let (atomic, cell) = &self.words[offset / 8];
        cell.with_mut(|_| ());
        self.bytes[offset..].iter().zip(value.to_le_bytes()).for_each(|(byte, value)| byte.set(value));
        atomic.store(value, ordering);
    }

    pub fn write(&mut self, offset: usize, source: Span<'_>) {
        self.bytes_mut(offset, source.len).copy_from_slice(&source.to_vec());
    }

    pub fn write_frame(&mut self, offset: usize, header: Header, metadata: Span<'_>, body: Span<'_>) {
        self.write(offset + HEADER_BYTES, metadata);
        self.write(offset + header.body_offset(), body);
        self.store(offset + 8, header.detail, Ordering::Relaxed);
    }

    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        for (atomic, cell) in &self.words[words_of(offset, len)] {
            cell.with_mut(|_| ());
            atomic.store(JUNK, Ordering::Relaxed);
        }
        let bytes = &self.bytes[offset..offset + len];
        // SAFETY: Cells may be written through a shared pointer. Callers fill the slice and drop it
        // before their next loom operation, so no other thread runs while it is in use.
        unsafe { std::slice::from_raw_parts_mut(bytes.as_ptr().cast_mut().cast(), len) }
    }

    pub fn prefetch(&self, _offset: usize) {}
}

fn words_of(offset: usize, len: usize) -> Range<usize> {
    offset / 8..(offset + len).div_ceil(8)
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Private(&'a [u8]),
    Shared(&'a Region),
}

#[derive(Clone, Copy)]
pub struct Span<'a> {
    source: Source<'a>,
    offset: usize,
    len: usize,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Span { source: Source::Private(bytes), offset: 0, len: bytes.len() }
    }
}

impl<'a> Span<'a> {
    pub fn size(self) -> usize {
        self.len
    }

    pub fn slice(self, offset: usize, len: usize) -> Span<'a> {
        assert!(offset + len <= self.len);
        Span { offset: self.offset + offset, len, ..self }
    }

    #[allow(unsafe_code)]
    pub unsafe fn slice_unchecked(self, offset: usize, len: usize) -> Span<'a> {
        self.slice(offset, len)
    }

    pub fn chunks(self) -> impl Iterator<Item = u128> {
        self.to_vec().as_chunks().0.to_vec().into_iter().map(u128::from_le_bytes)
    }

    pub fn to_vec(self) -> Vec<u8> {
        let range = self.offset..self.offset + self.len;
        match self.source {
            Source::Private(bytes) => bytes[range].into(),
            Source::Shared(region) => {
                region.words[words_of(self.offset, self.len)].iter().for_each(|(_, cell)| cell.with(|_| ()));
                region.bytes[range].iter().map(Cell::get).collect()
            }
        }
    }
}
