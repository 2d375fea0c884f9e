//! Splits a routing key at its dots, sixteen bytes at a time.

use crate::routing::byte_map::{Key, Short, load_padded};

/// The words of a key. The empty key has none; otherwise empty words count.
#[derive(Clone)]
pub struct Words<'a> {
    key: &'a [u8],
    /// Where the next word starts. Past the key's end if there is none.
    at: usize,
    /// The key from `tail_at` on: its last 16 bytes, or all of a shorter one. Words near the end are
    /// shifted out of it, as loading them from a padded copy would stall on the copy's stores.
    tail: u128,
    tail_at: usize,
}

impl<'a> Words<'a> {
    #[inline(always)]
    pub fn new(key: &'a [u8]) -> Words<'a> {
        let tail = key.last_chunk().map_or_else(|| load_padded(key), |&last| u128::from_le_bytes(last));
        Words { key, at: key.is_empty().into(), tail, tail_at: key.len().saturating_sub(16) }
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = Key<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Key<'a>> {
        let rest = self.key.get(self.at..)?;
        let window = match rest.first_chunk() {
            Some(&first) => u128::from_le_bytes(first),
            // The shift wraps only if nothing is left, and then no byte of the window is used.
            None => self.tail.wrapping_shr(8 * (self.at - self.tail_at) as u32),
        };
        let len = first_dot(window).min(rest.len());
        if len > Short::MAX_BYTES {
            let len = rest.iter().position(|&byte| byte == b'.').unwrap_or(rest.len());
            self.at += len + 1;
            return Some(Key::Long(&rest[..len]));
        }
        self.at += len + 1;
        Some(Key::Short(Short::prefix(window, len)))
    }
}

/// The index of the first dot, or 16.
#[inline(always)]
fn first_dot(window: u128) -> usize {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // Sets the top bit of the first byte that is a dot, and of none before it.
    let mark_dot = |half: u64| {
        let zero_at_dots = half ^ (ONES * u64::from(b'.'));
        zero_at_dots.wrapping_sub(ONES) & !zero_at_dots & (ONES << 7)
    };
    let marks = u128::from(mark_dot(window as u64)) | u128::from(mark_dot((window >> 64) as u64)) << 64;
    marks.trailing_zeros() as usize / 8
}
