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

/// Spares the lookups that would find nothing.
#[derive(Default)]
struct Wildcards {
    has_star: bool,
    has_hash: bool,
    is_hash: bool,
}

#[derive(Default)]
pub struct Patterns {
    words: Interner,
    trie: Trie<Wildcards>,
}

impl Patterns {
    pub fn add(&mut self, edge: &Edge) -> Edit {
        let edit = self.trie.add(&path(edge, |word| self.words.acquire(word)), edge.target);
        for branch in &edit.branches {
            self.trie[branch.child].extra.is_hash = branch.label == HASH;
            self.note_wildcard(branch.parent, branch.label, true);
        }
        edit
    }

    pub fn remove(&mut self, edge: &Edge) -> Edit {
        let edit = self.trie.remove(&path(edge, |word| self.words.release(word)), edge.target);
        if let Some(topmost) = edit.branches.last() {
            self.note_wildcard(topmost.parent, topmost.label, false);
        }
        edit
    }

    fn note_wildcard(&mut self, parent: NodeId, label: Label, present: bool) {
        match label {
            STAR => self.trie[parent].extra.has_star = present,
            HASH => self.trie[parent].extra.has_hash = present,
            _ => {}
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

    /// Fills `to` with the nodes that are live after reading `label` at `from`, sorted.
    pub fn step(&self, from: &[NodeId], label: Label, to: &mut Vec<NodeId>) {
        to.clear();
        for &id in from {
            let node = &self.trie[id];
            if node.extra.is_hash {
                to.push(id);
            }
            if node.extra.has_star {
                self.enter(id, STAR, to);
            }
            if node.children > 0 && label != UNKNOWN {
                self.enter(id, label, to);
            }
        }
        to.sort_unstable();
        to.dedup();
    }

    /// As `#` may stand for no word, a node's `#` child is live as soon as the node is.
    #[inline]
    fn enter(&self, parent: NodeId, label: Label, to: &mut Vec<NodeId>) {
        let Some(child) = self.trie.child(parent, label) else { return };
        to.push(child);
        if self.trie[child].extra.has_hash {
            to.extend(self.trie.child(child, HASH));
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
