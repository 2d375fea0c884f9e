//! Walks the trie for several keys at once, a word at a time.
//!
//! In a large trie nearly every step is a cache miss, and one key's misses each wait for the last. Those of
//! different keys can overlap. So a step is several short loops over the live nodes of all the keys, and each
//! starts to fetch what the next will read.

use super::patterns::{END, Shortcuts, word_bit};
use crate::routing::trie::{Label, NodeId, ROOT, Trie};
use std::iter;

/// With more live nodes a key than this, repeats are taken out, so that they cannot multiply.
const MAX_UNSORTED_NODES: usize = 16;
const END_OF_LIST: u32 = u32::MAX;

/// A node that a key has reached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Live {
    /// Where that key's next label is.
    at: u32,
    node: NodeId,
}

/// Fills a buffer without a branch.
struct Filler<'a> {
    slots: &'a mut [Live],
    len: usize,
}

impl Filler<'_> {
    #[inline(always)]
    fn new(buffer: &mut Vec<Live>, room: usize) -> Filler<'_> {
        if buffer.len() < room {
            buffer.resize(room, Live { at: 0, node: ROOT });
        }
        Filler { slots: buffer, len: 0 }
    }

    #[inline(always)]
    fn push_if(&mut self, wanted: bool, at: u32, node: NodeId) {
        self.slots[self.len] = Live { at, node };
        self.len += usize::from(wanted);
    }

    #[inline(always)]
    fn push(&mut self, at: u32, node: Option<NodeId>) {
        self.push_if(node.is_some(), at, node.unwrap_or(ROOT));
    }
}

#[derive(Default)]
pub struct Walk {
    live: Vec<Live>,
    /// The nodes with targets at which keys have ended, each with the one before it for the same key.
    ends: Vec<(NodeId, u32)>,
    /// For each key, the last of those.
    last_ends: Vec<u32>,
    // Scratch space.
    next: Vec<Live>,
    probes: Vec<Live>,
}

impl Walk {
    /// Adds a key that has reached `nodes`, and whose next label is `at`.
    #[inline(always)]
    pub fn add(&mut self, nodes: &[NodeId], at: usize) {
        self.live.extend(nodes.iter().map(|&node| Live { at: at as u32, node }));
    }

    /// Reads all that is left of the keys that were added. `labels` are those of [`Keys`](super::keys::Keys), `keys` of them.
    pub fn finish(&mut self, labels: &[Label], keys: usize, trie: &Trie<Shortcuts>) {
        self.ends.clear();
        self.last_ends.clear();
        self.last_ends.resize(keys, END_OF_LIST);
        while !self.live.is_empty() {
            self.step(labels, trie);
            if self.live.len() > MAX_UNSORTED_NODES * keys {
                self.sort_into_set();
            }
        }
    }

    /// The nodes with targets at which a finished key ended.
    #[inline(always)]
    pub fn ends(&self, key: u32) -> impl Iterator<Item = NodeId> {
        let end = |index: u32| self.ends.get(index as usize);
        iter::successors(end(self.last_ends[key as usize]), move |&&(_, before)| end(before)).map(|&(node, _)| node)
    }

    /// For an empty walk: the nodes that are live after reading `label` at `nodes`, in order and each once.
    pub fn follow(&mut self, nodes: &[NodeId], label: Label, trie: &Trie<Shortcuts>) -> impl Iterator<Item = NodeId> {
        self.add(nodes, 0);
        self.step(&[label], trie);
        self.sort_into_set();
        self.live.drain(..).map(|live| live.node)
    }

    fn sort_into_set(&mut self) {
        self.live.sort_unstable();
        self.live.dedup();
    }

    /// Reads one label of each key. A node may then be live twice for one key.
    fn step(&mut self, labels: &[Label], trie: &Trie<Shortcuts>) {
        // A node leads to itself, its `*` child and one word's, and each of those has one `#` child at most.
        let mut next = Filler::new(&mut self.next, 6 * self.live.len() + 1);
        let mut probes = Filler::new(&mut self.probes, self.live.len());
        for &Live { at, node: id } in &self.live {
            let (label, node) = (labels[at as usize], &trie[id]);
            if label == END {
                if !node.targets.is_empty() {
                    let last = &mut self.last_ends[labels[at as usize + 1] as usize];
                    let before = std::mem::replace(last, self.ends.len() as u32);
                    self.ends.push((id, before));
                }
                continue;
            }
            let (first_label, first_child) = node.first;
            next.push_if(node.extra.is_hash, at + 1, id);
            next.push(at + 1, node.extra.star);
            next.push_if((first_label == label) & first_child.is_some(), at + 1, first_child.unwrap_or(ROOT));
            probes.push_if(node.extra.words & word_bit(label) != 0, at, id);
        }
        probes.slots[..probes.len].iter().for_each(|live| trie.prefetch_branch(live.node, labels[live.at as usize]));
        for &Live { at, node } in &probes.slots[..probes.len] {
            next.push(at + 1, trie.further_child(node, labels[at as usize]));
        }
        next.slots[..next.len].iter().for_each(|live| trie.prefetch(live.node));
        // As `#` may stand for no word, a node's `#` child is live as soon as the node is.
        let reached = next.len;
        for index in 0..reached {
            let Live { at, node } = next.slots[index];
            next.push(at, trie[node].extra.hash);
        }
        next.slots[reached..next.len].iter().for_each(|live| trie.prefetch(live.node));
        self.live.clear();
        self.live.extend_from_slice(&next.slots[..next.len]);
    }
}
