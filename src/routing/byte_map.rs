//! A hash map for names, keys and words, which are nearly always short.

use super::split_map::SplitMap;
use std::num::NonZeroU64;

/// Up to 15 bytes, then zeros, then one more than their number in the last byte. It is hashed with one
/// multiplication and compared without following a pointer.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct Short(u64, NonZeroU64);

impl Short {
    pub const MAX_BYTES: usize = 15;

    #[inline(always)]
    pub fn new(bytes: &[u8]) -> Option<Short> {
        (bytes.len() <= Short::MAX_BYTES).then(|| Short::with_len(load_padded(bytes), bytes.len()))?
    }

    /// The first `len` bytes of `window`, if they are few enough.
    #[inline(always)]
    pub fn prefix(window: &[u8; 16], len: usize) -> Option<Short> {
        const MASKS: [u128; 16] = {
            let mut masks = [0; 16];
            let mut len = 0;
            while len < 16 {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        Short::with_len(u128::from_le_bytes(*window) & MASKS.get(len)?, len)
    }

    #[inline(always)]
    fn with_len(padded: u128, len: usize) -> Option<Short> {
        NonZeroU64::new((padded >> 64) as u64 | (len as u64 + 1) << 56).map(|last| Short(padded as u64, last))
    }
}

/// Fewer than 16 bytes as a little-endian number. Two overlapping loads spare a call to `memcpy`.
#[inline(always)]
fn load_padded(bytes: &[u8]) -> u128 {
    let len = bytes.len();
    if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let beyond_first = u64::from_le_bytes(last) >> 8 >> (8 * (15 - len));
        u128::from(u64::from_le_bytes(first)) | u128::from(beyond_first) << 64
    } else if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        (u64::from(u32::from_le_bytes(first)) | u64::from(u32::from_le_bytes(last)) << (8 * (len - 4))).into()
    } else {
        bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte)).into()
    }
}

/// Bytes, in the form that a [`ByteMap`] looks them up in.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub enum Key<'a> {
    Short(Short),
    Long(&'a [u8]),
}

impl<'a> From<&'a [u8]> for Key<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Key<'a> {
        Short::new(bytes).map_or(Key::Long(bytes), Key::Short)
    }
}

impl<'a> From<&'a str> for Key<'a> {
    fn from(text: &'a str) -> Key<'a> {
        text.as_bytes().into()
    }
}

/// A map from bytes to `V` that shrinks as it empties.
pub struct ByteMap<V> {
    short: SplitMap<Short, V>,
    long: SplitMap<Box<[u8]>, V>,
}

impl<V> Default for ByteMap<V> {
    fn default() -> ByteMap<V> {
        ByteMap { short: SplitMap::default(), long: SplitMap::default() }
    }
}

impl<V> ByteMap<V> {
    #[inline(always)]
    pub fn get(&self, key: Key<'_>) -> Option<&V> {
        match key {
            Key::Short(short) => self.short.get(&short),
            Key::Long(bytes) => self.long.get(bytes),
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, key: Short) {
        self.short.prefetch(&key);
    }

    pub fn get_or_insert_with(&mut self, key: Key<'_>, make: impl FnOnce() -> V) -> &mut V {
        match key {
            Key::Short(short) => self.short.get_or_insert_with(short, make),
            Key::Long(bytes) => self.long.get_or_insert_with(bytes.into(), make),
        }
    }

    pub fn insert(&mut self, key: Key<'_>, value: V) {
        match key {
            Key::Short(short) => self.short.insert(short, value),
            Key::Long(bytes) => self.long.insert(bytes.into(), value),
        };
    }

    pub fn remove(&mut self, key: Key<'_>) {
        match key {
            Key::Short(short) => self.short.remove(&short),
            Key::Long(bytes) => self.long.remove(bytes),
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.short.len() + self.long.len()
    }
}
