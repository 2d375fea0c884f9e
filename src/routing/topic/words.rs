//! The words of routing keys and patterns. The empty key has none; otherwise empty words count.

use crate::routing::byte_map::Key;
use wide::u8x16;

/// How many bytes [`dots`] looks at.
pub const BLOCK_BYTES: usize = 64;

pub fn words(pattern: &[u8]) -> impl Iterator<Item = &[u8]> {
    pattern.split(|&byte| byte == b'.').skip(pattern.is_empty().into())
}

/// Those that are no `*` or `#`.
pub fn spelt_out(pattern: &[u8]) -> impl Iterator<Item = Key<'_>> {
    words(pattern).filter(|word| !matches!(word, [b'*' | b'#'])).map(Key::from)
}

/// A bit for each byte that is a dot.
#[inline(always)]
pub fn dots(block: &[u8; BLOCK_BYTES]) -> u64 {
    let in_chunk = |&chunk: &[u8; 16]| u8x16::from_array(chunk).simd_eq(u8x16::splat(b'.')).to_bitmask();
    block.as_chunks().0.iter().rfold(0, |bits, chunk| bits << 16 | u64::from(in_chunk(chunk)))
}
