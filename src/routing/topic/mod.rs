//! Matching for all topic exchanges. `patterns` holds the truth, in a trie and on `shelves`. `walk` reads the trie, and
//! `dfa` caches that.

mod dfa;
mod keys;
mod patterns;
mod shelves;
#[cfg(test)]
mod tests;
mod walk;
mod words;

use super::targets::{Targets, Union};
use super::trie::{Label, NodeId};
use crate::topology::{Edge, ExchangeId};
use dfa::{Dfa, START, StateId};
use keys::{Entry, Keys};
use patterns::{Patterns, SMALL_TRIE_PATTERNS};
use walk::Walk;
pub use words::spelt_out;

pub struct TopicIndex {
    patterns: Patterns,
    small_trie: usize,
    dfa: Dfa,
    // The latest batch.
    keys: Keys,
    /// Where each key ended, unless it left the cache.
    states: Vec<Option<StateId>>,
    overflows: usize,
    walk: Walk,
    // Scratch space.
    learner: Learner,
    union: Union,
}

impl TopicIndex {
    pub fn new(max_cache_bytes: usize) -> TopicIndex {
        TopicIndex {
            patterns: Patterns::default(),
            small_trie: SMALL_TRIE_PATTERNS,
            dfa: Dfa::new(max_cache_bytes),
            keys: Keys::default(),
            states: Vec::new(),
            overflows: 0,
            walk: Walk::default(),
            learner: Learner::default(),
            union: Union::default(),
        }
    }

    pub fn bind(&mut self, edge: &Edge) {
        let Some(edit) = self.patterns.add(edge, self.small_trie) else { return };
        // Below the first new branch, all nodes are new, and so in no state.
        match edit.branches.first() {
            Some(&branch) => self.dfa.note_branch(branch),
            None => self.dfa.retire_holders_of(edit.end),
        }
    }

    pub fn unbind(&mut self, edge: &Edge) {
        let Some(edit) = self.patterns.remove(edge) else { return };
        self.dfa.retire_holders_of(edit.end);
        edit.branches.iter().for_each(|pruned| self.dfa.retire_holders_of(pruned.child));
    }

    /// If no pattern is left, starts afresh, and returns the memory that it had grown to.
    pub fn take_if_empty(&mut self) -> Option<TopicIndex> {
        self.patterns.is_empty().then(|| std::mem::replace(self, TopicIndex::new(self.dfa.budget_bytes())))
    }

    /// A batch of one key.
    #[inline]
    pub fn targets(&mut self, exchange: ExchangeId, key: &[u8]) -> Targets<'_> {
        self.start_batch();
        let number = self.add_to_batch(exchange, key);
        self.finish_batch();
        self.found(number)
    }

    #[inline(always)]
    pub fn start_batch(&mut self) {
        self.keys.entries.clear();
    }

    /// Returns the key's number in the batch.
    #[inline(always)]
    pub fn add_to_batch(&mut self, exchange: ExchangeId, key: &[u8]) -> u32 {
        self.keys.add(exchange, key)
    }

    #[inline(always)]
    pub fn finish_batch(&mut self) {
        self.keys.split(&self.patterns);
        self.keys.label(&self.patterns);
        self.search_trie();
    }

    /// Follows each key as far as the cache goes, and from there all together in the trie.
    #[inline(never)]
    fn search_trie(&mut self) {
        let TopicIndex { patterns, dfa, keys, states, overflows, walk, learner, union, .. } = self;
        if *overflows > 0 {
            dfa.note_overflows(std::mem::take(overflows));
        }
        states.clear();
        for Entry { words, .. } in &keys.entries {
            let (mut state, mut rest) = dfa.follow(START, &keys.for_trie[words.start - 1..words.end]);
            while let [label, later @ ..] = rest
                && dfa.wants_more(state)
                && let Some(next) = learner.learn(dfa, (state, *label), patterns, union)
            {
                (state, rest) = dfa.follow(next, later);
            }
            if !rest.is_empty() {
                walk.add(dfa.nodes(state), words.end - rest.len());
                *overflows += 1;
            }
            states.push(rest.is_empty().then_some(state));
        }
        if *overflows > 0 {
            walk.finish(&keys.for_trie, states.len(), &patterns.trie);
        }
    }

    /// The targets of a key of the finished batch.
    #[inline(always)]
    pub fn found(&mut self, number: u32) -> Targets<'_> {
        let (state, shelves) = (self.states[number as usize], self.keys.shelves(number));
        let ends = || self.walk.ends(number).map(|node| &self.patterns.trie[node].targets);
        if shelves.is_empty() {
            return state.map_or_else(|| self.union.of(ends()), |state| self.dfa.targets(state));
        }
        self.union.clear();
        match state {
            Some(state) => self.union.add(self.dfa.targets(state)),
            None => ends().for_each(|set| self.union.add(set.view())),
        }
        let key = self.keys.outline(number);
        for &shelf in shelves {
            self.patterns.shelves.search(shelf, &key, &mut self.union);
        }
        self.union.view()
    }
}

/// Scratch space for adding to the cache.
#[derive(Default)]
struct Learner {
    walk: Walk,
    nodes: Vec<NodeId>,
}

impl Learner {
    /// Takes one step in the trie and caches it, if it fits.
    #[cold]
    fn learn(
        &mut self,
        dfa: &mut Dfa,
        step: (StateId, Label),
        patterns: &Patterns,
        union: &mut Union,
    ) -> Option<StateId> {
        self.nodes.clear();
        self.nodes.extend(self.walk.follow(dfa.nodes(step.0), step.1, &patterns.trie));
        dfa.learn(step, &self.nodes, || union.of(self.nodes.iter().map(|&node| &patterns.trie[node].targets)))
    }
}
