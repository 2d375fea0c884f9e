//! Where topic patterns are kept: in a trie, which is read as a nondeterministic automaton, or on shelves.

use super::shelves::{MAX_PER_SHELF, Shelf, Shelved, Shelves};
use super::words::{spelt_out, words};
use crate::routing::byte_map::Key;
use crate::routing::interner::Interner;
use crate::routing::trie::{Edit, Label, Node, NodeId, Trie};
use crate::topology::Edge;

/// `*`: exactly one word.
pub const STAR: Label = Label::MAX;
/// `#`: any number of words.
pub const HASH: Label = Label::MAX - 1;
/// Stands for every word that no pattern mentions.
pub const UNKNOWN: Label = Label::MAX - 2;

/// Follows a key's last word.
pub const END: Label = Label::MAX - 3;

/// Spares lookups, which in a large trie are cache misses.
#[derive(Default)]
pub struct Shortcuts {
    pub star: Option<NodeId>,
    pub hash: Option<NodeId>,
    /// The [`word_bit`] of each word that the node has, or has had, a branch for, besides its first.
    pub words: u16,
    pub is_hash: bool,
}

#[inline(always)]
pub fn word_bit(label: Label) -> u16 {
    u16::from(label != UNKNOWN) << (label % u16::BITS)
}

/// A trie of fewer patterns than this has an automaton that is quicker than any shelf.
pub const SMALL_TRIE_PATTERNS: usize = 256;

#[derive(Clone, Copy, Default)]
pub struct Word {
    pub shelf: Shelf,
    /// To the trie and its automaton, a word with none is [`UNKNOWN`].
    pub uses_in_trie: u32,
}

impl Word {
    pub const UNUSED: Word = Word { shelf: Shelf::EMPTY, uses_in_trie: 0 };
}

#[derive(Default)]
pub struct Patterns {
    pub words: Interner<Word>,
    pub trie: Trie<Shortcuts>,
    pub shelves: Shelves,
    in_trie: usize,
}

impl Patterns {
    /// `None` if it went on a shelf, which it may once the trie has `small_trie` patterns.
    pub fn add(&mut self, edge: &Edge, small_trie: usize) -> Option<Edit> {
        let path = path(edge, |word| self.words.acquire(word));
        if self.in_trie >= small_trie
            && let Some(pattern) = Shelved::new(edge, &path[1..])
            && let Some(word) = self.rarest_word(edge)
        {
            self.shelves.add(&mut self.words.extra_mut(word).shelf, pattern);
            return None;
        }
        self.in_trie += 1;
        spelt_out(edge.key.as_bytes()).for_each(|word| self.words.extra_mut(word).uses_in_trie += 1);
        let edit = self.trie.add(&path, edge.target);
        for branch in &edit.branches {
            self.trie[branch.child].extra.is_hash = branch.label == HASH;
            self.note_branch(branch.parent, branch.label, Some(branch.child));
        }
        Some(edit)
    }

    /// The word whose shelf the fewest other patterns' keys would search in vain, if any is rare enough.
    fn rarest_word<'a>(&self, edge: &'a Edge) -> Option<Key<'a>> {
        let rare = spelt_out(edge.key.as_bytes()).filter_map(|key| {
            let (label, word) = self.words.entry(key)?;
            let uses = self.words.uses(*label);
            (uses <= MAX_PER_SHELF).then_some((uses - word.shelf.len, key))
        });
        rare.min_by_key(|&(uses_elsewhere, _)| uses_elsewhere).map(|(_, key)| key)
    }

    /// `None` if it was on a shelf.
    pub fn remove(&mut self, edge: &Edge) -> Option<Edit> {
        let path = path(edge, |word| self.words.get(word).expect("only what was added is removed"));
        let was_shelved = Shelved::new(edge, &path[1..]).is_some_and(|pattern| {
            spelt_out(edge.key.as_bytes())
                .any(|word| self.shelves.remove(&mut self.words.extra_mut(word).shelf, pattern))
        });
        for word in spelt_out(edge.key.as_bytes()) {
            self.words.extra_mut(word).uses_in_trie -= u32::from(!was_shelved);
            self.words.release(word);
        }
        if was_shelved {
            return None;
        }
        self.in_trie -= 1;
        let edit = self.trie.remove(&path, edge.target);
        if let Some(topmost) = edit.branches.last() {
            self.note_branch(topmost.parent, topmost.label, None);
        }
        Some(edit)
    }

    fn note_branch(&mut self, parent: NodeId, label: Label, child: Option<NodeId>) {
        let Node { extra: shortcuts, first, .. } = &mut self.trie[parent];
        match label {
            STAR => shortcuts.star = child,
            HASH => shortcuts.hash = child,
            word if child.is_some() && child != first.1 => shortcuts.words |= word_bit(word),
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.trie.is_empty() && self.shelves.is_empty()
    }

    #[cfg(test)]
    pub fn items(&self) -> usize {
        usize::from(!self.words.is_empty()) + self.trie.items()
    }
}

/// `#.#` becomes `#`, which means the same. So no `#` node has a `#` child.
fn path(edge: &Edge, mut label: impl FnMut(Key<'_>) -> Label) -> Vec<Label> {
    let mut path = Vec::with_capacity(edge.key.len() + 2);
    path.push(edge.source.0);
    for word in words(edge.key.as_bytes()) {
        if word == b"*" {
            path.push(STAR);
        } else if word != b"#" {
            path.push(label(word.into()));
        } else if path.last() != Some(&HASH) {
            path.push(HASH);
        }
    }
    path
}
