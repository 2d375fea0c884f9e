//! Patterns that are filed under a rare word of theirs, and not in the trie.
//!
//! A large table is mostly patterns for one symbol, device or user. Only a key with that word can match them, and
//! comparing it with those few, which lie side by side, is several times quicker than a walk in a large trie.

use super::patterns::{HASH, STAR};
use crate::routing::growth::make_room;
use crate::routing::targets::Union;
use crate::routing::trie::Label;
use crate::topology::{Edge, ExchangeId, Target};
use ringway_ipc::shm::memory::prefetch_value;
use std::ops::Range;
use wide::u32x8;

/// The most words of a pattern, besides one `#`.
pub const LANES: usize = 8;
/// The most patterns under one word. A power of two.
pub const MAX_PER_SHELF: u32 = 8;
const ONES_THEN_ZEROS: [u32; 2 * LANES] = [!0, !0, !0, !0, !0, !0, !0, !0, 0, 0, 0, 0, 0, 0, 0, 0];

/// A binding, laid out to be compared with a key in a few vector instructions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shelved {
    /// The words before any `#` are at the start, and those after it at the end. The other lanes are [`STAR`].
    lanes: [Label; LANES],
    source: ExchangeId,
    target: Target,
    words_before_hash: u8,
    fewest_words: u8,
    has_hash: bool,
}

impl Shelved {
    /// `None` if the pattern has too many words, or a second `#`.
    pub fn new(edge: &Edge, words: &[Label]) -> Option<Shelved> {
        let mut parts = words.split(|&word| word == HASH);
        let (before, after) = (parts.next()?, parts.next());
        let (has_hash, after) = (after.is_some(), after.unwrap_or_default());
        if parts.next().is_some() || before.len() + after.len() > LANES {
            return None;
        }
        let mut lanes = [STAR; LANES];
        lanes[..before.len()].copy_from_slice(before);
        lanes[LANES - after.len()..].copy_from_slice(after);
        let (words_before_hash, fewest_words) = (before.len() as u8, (before.len() + after.len()) as u8);
        Some(Shelved { lanes, source: edge.source, target: edge.target, words_before_hash, fewest_words, has_hash })
    }

    #[inline(always)]
    fn matches(&self, key: &Outline) -> bool {
        let lanes = u32x8::from_array(self.lanes);
        let from_start = u32x8::from_array(
            *ONES_THEN_ZEROS[LANES - usize::from(self.words_before_hash)..].first_chunk().unwrap_or(&[0; _]),
        );
        let words = key.last ^ (key.first ^ key.last) & from_start;
        let has_the_words = (words.simd_eq(lanes) | lanes.simd_eq(u32x8::splat(STAR))).all();
        let fewest = usize::from(self.fewest_words);
        let has_the_length = (key.words == fewest) | self.has_hash & (key.words > fewest);
        has_the_words & has_the_length & (self.source == key.exchange)
    }
}

/// All that a [`Shelved`] pattern needs of a key. Lanes beyond its words may hold anything.
pub struct Outline {
    pub exchange: ExchangeId,
    pub words: usize,
    pub first: u32x8,
    pub last: u32x8,
}

/// Where one word's patterns are.
#[derive(Clone, Copy, Default)]
pub struct Shelf {
    start: u32,
    pub len: u32,
}

impl Shelf {
    pub const EMPTY: Shelf = Shelf { start: 0, len: 0 };

    #[inline(always)]
    fn range(self) -> Range<usize> {
        self.start as usize..(self.start + self.len) as usize
    }

    /// It has room for two to this power.
    fn size_class(self) -> Option<usize> {
        (self.len > 0).then(|| self.len.next_power_of_two().ilog2() as usize)
    }
}

#[derive(Default)]
pub struct Shelves {
    patterns: Vec<Shelved>,
    /// The starts of vacant shelves, by size class.
    vacant: [Vec<u32>; MAX_PER_SHELF.ilog2() as usize + 1],
    len: usize,
}

impl Shelves {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds the targets of the patterns on `shelf` that match `key`.
    #[inline(always)]
    pub fn search(&self, shelf: Shelf, key: &Outline, union: &mut Union) {
        // A branch on each comparison would mostly be mispredicted.
        let (patterns, mut matches) = (self.on(shelf), 0u32);
        for pattern in patterns.iter().rev() {
            matches = matches << 1 | u32::from(pattern.matches(key));
        }
        while matches != 0 {
            match patterns[matches.trailing_zeros() as usize].target {
                Target::Queue(queue) => union.add_queue(queue),
                Target::Exchange(exchange) => union.add_exchange(exchange),
            }
            matches &= matches - 1;
        }
    }

    #[inline(always)]
    fn on(&self, shelf: Shelf) -> &[Shelved] {
        &self.patterns[shelf.range()]
    }

    #[inline(always)]
    pub fn prefetch(&self, shelf: Shelf) {
        self.on(shelf).iter().for_each(prefetch_value);
    }

    pub fn add(&mut self, shelf: &mut Shelf, pattern: Shelved) {
        self.resize(shelf, shelf.len + 1, pattern);
        self.patterns[shelf.range().end - 1] = pattern;
        self.len += 1;
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, shelf: &mut Shelf, pattern: Shelved) -> bool {
        let Some(index) = self.on(*shelf).iter().position(|held| *held == pattern) else { return false };
        self.patterns[shelf.range()].swap(index, shelf.len as usize - 1);
        self.resize(shelf, shelf.len - 1, pattern);
        self.len -= 1;
        true
    }

    fn resize(&mut self, shelf: &mut Shelf, len: u32, filler: Shelved) {
        let former = std::mem::replace(shelf, Shelf { len, ..*shelf });
        if shelf.size_class() == former.size_class() {
            return;
        }
        if let Some(class) = shelf.size_class() {
            shelf.start = self.vacant[class].pop().unwrap_or_else(|| {
                make_room(&mut self.patterns);
                let start = self.patterns.len();
                self.patterns.resize(start + (1 << class), filler);
                start as u32
            });
            self.patterns.copy_within(Shelf { len: len.min(former.len), ..former }.range(), shelf.start as usize);
        }
        if let Some(class) = former.size_class() {
            make_room(&mut self.vacant[class]);
            self.vacant[class].push(former.start);
        }
    }
}
