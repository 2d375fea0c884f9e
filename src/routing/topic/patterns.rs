//! Topic patterns as a trie, which is read as a nondeterministic automaton.

use super::words::Words;
use crate::routing::byte_map::Key;
use crate::routing::interner::Interner;
use crate::routing::targets::{Targets, Union};
use crate::routing::trie::{Edit, Label, NodeId, Trie};
use crate::topology::Edge;

/// `*`: exactly one word.
pub const STAR: Label = Label::MAX;
/// `#`: any number of words.
pub const HASH: Label = Label::MAX - 1;
/// Stands for every word that no pattern mentions.
const UNKNOWN: Label = Label::MAX - 2;

/// Among more live nodes than this, repeats are taken out, so that they cannot multiply.
const MAX_UNSORTED_NODES: usize = 16;

pub fn sort_into_set(nodes: &mut Vec<NodeId>) {
    nodes.sort_unstable();
    nodes.dedup();
}

/// Spares lookups, which in a large trie are cache misses.
#[derive(Default)]
struct Shortcuts {
    star: Option<NodeId>,
    hash: Option<NodeId>,
    /// The [`word_bit`] of each word that the node has, or has had, a branch for.
    words: u16,
    is_hash: bool,
}

#[inline(always)]
fn word_bit(label: Label) -> u16 {
    1 << (label % u16::BITS)
}

#[derive(Default)]
pub struct Patterns {
    words: Interner,
    trie: Trie<Shortcuts>,
}

impl Patterns {
    pub fn add(&mut self, edge: &Edge) -> Edit {
        let edit = self.trie.add(&path(edge, |word| self.words.acquire(word)), edge.target);
        for branch in &edit.branches {
            self.trie[branch.child].extra.is_hash = branch.label == HASH;
            self.note_branch(branch.parent, branch.label, Some(branch.child));
        }
        edit
    }

    pub fn remove(&mut self, edge: &Edge) -> Edit {
        let edit = self.trie.remove(&path(edge, |word| self.words.release(word)), edge.target);
        if let Some(topmost) = edit.branches.last() {
            self.note_branch(topmost.parent, topmost.label, None);
        }
        edit
    }

    fn note_branch(&mut self, parent: NodeId, label: Label, child: Option<NodeId>) {
        let shortcuts = &mut self.trie[parent].extra;
        match label {
            STAR => shortcuts.star = child,
            HASH => shortcuts.hash = child,
            word => shortcuts.words |= word_bit(word),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.trie.is_empty()
    }

    /// The label of a word in a routing key, where `*` and `#` are ordinary.
    #[inline(always)]
    pub fn label(&self, word: Key<'_>) -> Label {
        self.words.get(word).unwrap_or(UNKNOWN)
    }

    /// Fills `to` with the nodes that are live after reading `label` at `from`. A few of them may be there twice.
    #[inline]
    pub fn step(&self, from: &[NodeId], label: Label, to: &mut Vec<NodeId>) {
        to.clear();
        let bit = if label == UNKNOWN { 0 } else { word_bit(label) };
        for &id in from {
            let node = &self.trie[id].extra;
            to.extend(node.is_hash.then_some(id));
            to.extend(node.star);
            if node.words & bit != 0 {
                to.extend(self.trie.child(id, label));
            }
        }
        // As `#` may stand for no word, a node's `#` child is live as soon as the node is. This is a loop of
        // its own so that the cache misses of the one above overlap.
        for index in 0..to.len() {
            to.extend(self.trie[to[index]].extra.hash);
        }
        if to.len() > MAX_UNSORTED_NODES {
            sort_into_set(to);
        }
    }

    /// Where a key goes that ends at `nodes`.
    pub fn targets<'a>(&'a self, nodes: &[NodeId], union: &'a mut Union) -> Targets<'a> {
        union.of(nodes.iter().map(|&node| &self.trie[node].targets))
    }

    #[cfg(test)]
    pub fn capacity(&self) -> usize {
        self.words.capacity() + self.trie.capacity()
    }
}

/// `#.#` becomes `#`, which means the same. So no `#` node has a `#` child.
fn path(edge: &Edge, mut label: impl FnMut(Key<'_>) -> Label) -> Vec<Label> {
    let mut path = vec![edge.source.0];
    for word in Words::new(edge.key.as_bytes()) {
        if word == "*".into() {
            path.push(STAR);
        } else if word != "#".into() {
            path.push(label(word));
        } else if path.last() != Some(&HASH) {
            path.push(HASH);
        }
    }
    path
}
