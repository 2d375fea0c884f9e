//! The keys of one batch, from bytes to labels.
//!
//! Each stage takes all the keys, and starts to fetch what the next one will read.

use super::patterns::{END, Patterns, UNKNOWN, Word};
use super::shelves::{LANES, Outline, Shelf};
use super::words::{BLOCK_BYTES, dots};
use crate::routing::byte_map::{Key, Short};
use crate::routing::trie::Label;
use crate::topology::ExchangeId;
use std::ops::Range;

/// Ranges of the lists of the same names in [`Keys`].
pub struct Entry {
    exchange: ExchangeId,
    text: Range<usize>,
    /// Also of both lists of labels.
    pub words: Range<usize>,
    shelves: Range<usize>,
}

/// The lists only grow, so that filling them is plain stores.
#[derive(Default)]
pub struct Keys {
    pub entries: Vec<Entry>,
    /// Each word with a dot after it. More bytes follow, so that a block can be read from anywhere.
    text: Vec<u8>,
    /// Each unless it is long, and its length.
    words: Vec<(Option<Short>, usize)>,
    /// The words as the trie knows them. Each key has its exchange before them, and [`END`] and its number after.
    pub for_trie: Vec<Label>,
    for_shelves: Vec<Label>,
    /// Those that words of the keys have.
    shelves: Vec<Shelf>,
}

#[inline(always)]
fn grown<T: Clone + Default>(list: &mut Vec<T>, len: usize) -> &mut [T] {
    if list.len() < len {
        list.resize(2 * len, T::default());
    }
    list
}

impl Keys {
    /// Returns its number.
    #[inline(always)]
    pub fn add(&mut self, exchange: ExchangeId, key: &[u8]) -> u32 {
        let start = self.entries.last().map_or(0, |last| last.text.end);
        let text = &mut grown(&mut self.text, start + key.len() + BLOCK_BYTES)[start..];
        text[..key.len()].copy_from_slice(key);
        text[key.len()] = b'.';
        let end = start + key.len() + usize::from(!key.is_empty());
        self.entries.push(Entry { exchange, text: start..end, words: 0..0, shelves: 0..0 });
        self.entries.len() as u32 - 1
    }

    /// Finds the words.
    #[inline(never)]
    pub fn split(&mut self, patterns: &Patterns) {
        // There are no more words than bytes, and lanes reach beyond them on both sides.
        let room = self.entries.last().map_or(0, |last| last.text.end) + 3 * self.entries.len() + 2 * LANES;
        let (text, words, mut at) = (&self.text[..], grown(&mut self.words, room), LANES);
        grown(&mut self.for_trie, room);
        grown(&mut self.for_shelves, room);
        grown(&mut self.shelves, room);
        for entry in &mut self.entries {
            let (first, Range { mut start, end }) = (at, entry.text.clone());
            let mut block = start;
            while block < end {
                let beyond_end = (block + BLOCK_BYTES).saturating_sub(end);
                let mut dots = dots(from(text, block)) & u64::MAX >> beyond_end;
                while dots != 0 {
                    let len = block + dots.trailing_zeros() as usize - start;
                    let short = Short::prefix(from(text, start), len);
                    if let Some(short) = short {
                        patterns.words.prefetch(short);
                    }
                    words[at] = (short, len);
                    (at, start, dots) = (at + 1, start + len + 1, dots & (dots - 1));
                }
                block += BLOCK_BYTES;
            }
            entry.words = first..at;
            at += 3;
        }
    }

    /// Gives the words their labels.
    #[inline(never)]
    pub fn label(&mut self, patterns: &Patterns) {
        let (shelves, mut found) = (&mut self.shelves[..], 0);
        for (number, entry) in (0..).zip(&mut self.entries) {
            let (range, first_shelf, mut start) = (entry.words.clone(), found, entry.text.start);
            let [exchange, for_trie @ .., end, end_number] = &mut self.for_trie[range.start - 1..range.end + 2] else {
                unreachable!("the range has three labels besides the words");
            };
            (*exchange, *end, *end_number) = (entry.exchange.0, END, number);
            let labels = for_trie.iter_mut().zip(&mut self.for_shelves[range.clone()]);
            for (&(short, len), (for_trie, for_shelves)) in self.words[range].iter().zip(labels) {
                let known = match short {
                    Some(short) => patterns.words.entry(Key::Short(short)),
                    None => look_up_long(&self.text[start..][..len], patterns),
                };
                let (label, word) = known.unwrap_or(&(UNKNOWN, Word::UNUSED));
                (*for_shelves, *for_trie) = (*label, if word.uses_in_trie > 0 { *label } else { UNKNOWN });
                shelves[found] = word.shelf;
                found += usize::from(word.shelf.len > 0);
                start += len + 1;
            }
            entry.shelves = first_shelf..found;
        }
        shelves[..found].iter().for_each(|&shelf| patterns.shelves.prefetch(shelf));
    }

    /// The shelves that a key has to search.
    #[inline(always)]
    pub fn shelves(&self, number: u32) -> &[Shelf] {
        &self.shelves[self.entries[number as usize].shelves.clone()]
    }

    #[inline(always)]
    pub fn outline(&self, number: u32) -> Outline {
        let Entry { exchange, words, .. } = &self.entries[number as usize];
        let lanes_from = |at: usize| (*from::<_, LANES>(&self.for_shelves, at)).into();
        let (first, last) = (lanes_from(words.start), lanes_from(words.end - LANES));
        Outline { exchange: *exchange, words: words.end - words.start, first, last }
    }
}

#[inline(never)]
fn look_up_long<'a>(word: &[u8], patterns: &'a Patterns) -> Option<&'a (Label, Word)> {
    patterns.words.entry(Key::Long(word))
}

#[inline(always)]
fn from<T, const LEN: usize>(list: &[T], at: usize) -> &[T; LEN] {
    list[at..].first_chunk().expect("the list has room beyond every key")
}
