//! Matching for all topic exchanges: `patterns` holds the truth, and `dfa` caches it.

mod dfa;
mod patterns;
#[cfg(test)]
mod tests;
mod words;

use super::targets::{Targets, Union};
use super::trie::{Label, NodeId};
use crate::topology::{Edge, ExchangeId};
use dfa::{Dfa, NO_MATCH, START, StateId};
use patterns::{Patterns, sort_into_set};
use words::Words;

pub struct TopicIndex {
    patterns: Patterns,
    dfa: Dfa,
    // Scratch space.
    live: Vec<NodeId>,
    next_live: Vec<NodeId>,
    union: Union,
}

impl TopicIndex {
    pub fn new(max_cache_bytes: usize) -> TopicIndex {
        TopicIndex {
            patterns: Patterns::default(),
            dfa: Dfa::new(max_cache_bytes),
            live: Vec::new(),
            next_live: Vec::new(),
            union: Union::default(),
        }
    }

    pub fn bind(&mut self, edge: &Edge) {
        let edit = self.patterns.add(edge);
        // Below the first new branch, all nodes are new, and so in no state.
        match edit.branches.first() {
            Some(&branch) => self.dfa.note_branch(branch),
            None => self.dfa.retire_holders_of(edit.end),
        }
    }

    pub fn unbind(&mut self, edge: &Edge) {
        let edit = self.patterns.remove(edge);
        self.dfa.retire_holders_of(edit.end);
        edit.branches.iter().for_each(|pruned| self.dfa.retire_holders_of(pruned.child));
        if self.patterns.is_empty() {
            self.dfa.clear();
        }
    }

    #[inline]
    pub fn targets(&mut self, exchange: ExchangeId, key: &[u8]) -> Targets<'_> {
        let mut words = Words::new(key);
        let (mut state, mut label) = (START, exchange.0);
        loop {
            let Some(next) = self.dfa.next(state, label).or_else(|| self.learn(state, label)) else {
                return self.finish_in_trie(words);
            };
            state = next;
            match words.next() {
                Some(word) if state != NO_MATCH => label = self.patterns.label(word),
                _ => return self.dfa.targets(state),
            }
        }
    }

    /// Takes one step in the trie, into `self.live`, and caches it if the cache wants it.
    #[cold]
    fn learn(&mut self, from: StateId, label: Label) -> Option<StateId> {
        self.patterns.step(self.dfa.nodes(from), label, &mut self.live);
        if !self.dfa.wants_more() {
            return None;
        }
        sort_into_set(&mut self.live);
        self.dfa.learn((from, label), &self.live, || self.patterns.targets(&self.live, &mut self.union))
    }

    #[cold]
    fn finish_in_trie(&mut self, words: Words<'_>) -> Targets<'_> {
        self.dfa.note_overflow();
        for word in words {
            self.patterns.step(&self.live, self.patterns.label(word), &mut self.next_live);
            std::mem::swap(&mut self.live, &mut self.next_live);
        }
        self.patterns.targets(&self.live, &mut self.union)
    }
}
