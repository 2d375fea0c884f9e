//! The cache of topic states: a deterministic automaton that is built as keys arrive.
//!
//! A *state* is the set of trie nodes that are live after some words, with their targets merged. A
//! *transition* leads from a state, by a word's label, to the next. So a warm key costs two hash
//! lookups for each word, one for the label and one for the transition, whatever the number of
//! bindings. Words that no pattern mentions share a label, so ids in keys do not fill the cache.
//!
//! # Size
//!
//! The whole automaton can be exponential: `n` patterns `#.wN.#` have `2^n` states. So only what
//! keys reach is built, within one budget for all exchanges. A key that leaves the cache finishes in
//! the trie. That is quicker than a cache which has outgrown the processor's, unless many nodes are live. So
//! beyond its first megabytes, the cache takes only steps from large states. When enough keys have left it to pay
//! for a rebuild, it starts afresh, and so follows the traffic.
//!
//! # Changes
//!
//! Each node lists the states that hold it, and a change touches only those. A new literal branch
//! cuts their transitions on that word. A new wildcard, a pruned node or changed targets *retire*
//! them. Transitions into a retired state are not sought out: taking one counts as a miss. The
//! cache starts afresh when most of its states are retired.
//!
//! # Worst cases
//!
//! - A key takes at most its words times the live nodes, with a sort of those for each word. A
//!   pattern without `#` has one live node at most, and any other one for each of its words.
//! - A change cuts at most [`MAX_CUTS`] transitions. It may retire many states, as a change to a
//!   leading `#` does, but each only once and for less than it cost to build.

use super::patterns::{HASH, STAR};
use crate::routing::split_map::SplitMap;
use crate::routing::targets::Targets;
use crate::routing::trie::{Branch, Label, NodeId, ROOT, Way};
use crate::topology::{ExchangeId, QueueId};
use foldhash::fast::RandomState;
use std::hash::BuildHasher;
use std::iter;
use std::num::NonZeroU32;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StateId(NonZeroU32);

impl StateId {
    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as usize
    }
}

/// Retired from the outset. Transitions that were cut lead here.
const CUT: StateId = StateId(NonZeroU32::MIN);
/// Only the root is live. The first label to read is the exchange's id.
pub const START: StateId = StateId(NonZeroU32::new(2).unwrap());

/// Beyond this many, retiring a node's states is cheaper than visiting them for each new branch.
const MAX_CUTS: usize = 1024;
/// Fewer retired states than this are not worth a rebuild.
const MIN_RETIRED: usize = 4096;
const EAGER_BYTES: usize = 2 << 20;
/// Beyond those, only steps from a state with more nodes than this are learnt.
const QUICKLY_WALKED_NODES: usize = 16;
/// Building a transition costs several walks of a whole key. With this many for each, a rebuild is a small part of the work.
const OVERFLOWS_PER_TRANSITION: usize = 1024;
/// Keeps every index within a `u32`.
const MAX_BUDGET_BYTES: usize = 16 << 30;

// Charges allow for the most room that an item can come with: a vector may be half empty, and a
// map three quarters.
const fn in_vec<T>() -> usize {
    2 * size_of::<T>()
}
const fn in_map<K, V>() -> usize {
    4 * size_of::<Option<(K, V)>>()
}
const TRANSITION_BYTES: usize = in_map::<Way, StateId>();
const STATE_BYTES: usize = in_vec::<State>() + in_vec::<bool>() + in_map::<u64, StateId>();
const MEMBER_BYTES: usize = in_vec::<NodeId>() + in_vec::<Holder>() + in_map::<NodeId, u32>();
const TARGET_BYTES: usize = in_vec::<QueueId>();

/// Ranges of the lists of the same names in [`Dfa`].
#[derive(Default)]
struct State {
    nodes: Range<u32>,
    queues: Range<u32>,
    exchanges: Range<u32>,
}

/// A link in the list of the states that hold a node.
struct Holder {
    state: StateId,
    next: u32,
}

const END_OF_LIST: u32 = u32::MAX;

#[derive(Default)]
pub struct Dfa {
    transitions: SplitMap<Way, StateId>,
    /// For each state. Apart from `states`, as it is read for every word.
    is_current: Vec<bool>,
    states: Vec<State>,
    nodes: Vec<NodeId>,
    queues: Vec<QueueId>,
    exchanges: Vec<ExchangeId>,
    /// By the hash of their nodes. A collision only costs a duplicate state.
    known_states: SplitMap<u64, StateId>,
    hasher: RandomState,
    first_holders: SplitMap<NodeId, u32>,
    holders: Vec<Holder>,
    retired: usize,
    budget_bytes: usize,
    spent_bytes: usize,
    is_full: bool,
    /// The keys that have had to finish in the trie.
    overflows: usize,
}

impl Dfa {
    pub fn new(budget_bytes: usize) -> Dfa {
        let mut dfa = Dfa { budget_bytes: budget_bytes.min(MAX_BUDGET_BYTES), ..Dfa::default() };
        // No state has the id 0.
        dfa.is_current.push(false);
        dfa.states.push(State::default());
        for nodes in [&[][..], &[ROOT]] {
            dfa.push_state(nodes, Targets::default());
        }
        dfa.is_current[CUT.index()] = false;
        dfa
    }

    pub fn budget_bytes(&self) -> usize {
        self.budget_bytes
    }

    fn clear(&mut self) {
        *self = Dfa::new(self.budget_bytes);
    }

    /// Reads `labels` for as long as it knows the way. Returns where that ends, and the labels that are left.
    #[inline(always)]
    pub fn follow<'a>(&self, mut state: StateId, mut labels: &'a [Label]) -> (StateId, &'a [Label]) {
        while let [label, later @ ..] = labels
            && let Some(&next) = self.transitions.get(&Way::new(state.0.get(), *label))
            && self.is_current[next.index()]
        {
            (state, labels) = (next, later);
        }
        (state, labels)
    }

    #[inline(always)]
    pub fn targets(&self, state: StateId) -> Targets<'_> {
        let state = &self.states[state.index()];
        Targets { queues: part(&self.queues, &state.queues), exchanges: part(&self.exchanges, &state.exchanges) }
    }

    #[inline(always)]
    pub fn nodes(&self, state: StateId) -> &[NodeId] {
        part(&self.nodes, &self.states[state.index()].nodes)
    }

    /// Whether to cache a step from `state` that was missed.
    #[inline(always)]
    pub fn wants_more(&self, state: StateId) -> bool {
        !self.is_full && (self.spent_bytes < EAGER_BYTES || self.nodes(state).len() > QUICKLY_WALKED_NODES)
    }

    /// Records that `label` leads from a state to `nodes`. `None` if the budget is spent.
    pub fn learn<'a>(
        &mut self,
        (from, label): (StateId, Label),
        nodes: &[NodeId],
        targets: impl FnOnce() -> Targets<'a>,
    ) -> Option<StateId> {
        let known = self.known_states.get(&self.hasher.hash_one(nodes)).copied();
        let to = match known.filter(|&state| self.is_current[state.index()] && self.nodes(state) == nodes) {
            Some(state) => state,
            None => {
                let targets = targets();
                let target_count = targets.queues.len() + targets.exchanges.len();
                self.spend(STATE_BYTES + nodes.len() * MEMBER_BYTES + target_count * TARGET_BYTES)?;
                self.push_state(nodes, targets)
            }
        };
        if self.transitions.get(&Way::new(from.0.get(), label)).is_none() {
            self.spend(TRANSITION_BYTES)?;
        }
        self.transitions.insert(Way::new(from.0.get(), label), to);
        Some(to)
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        let fits = self.spent_bytes + bytes <= self.budget_bytes;
        // An empty cache is not full: that state was too large, and others may fit.
        self.is_full = !fits && self.spent_bytes > 0;
        fits.then(|| self.spent_bytes += bytes)
    }

    fn push_state(&mut self, nodes: &[NodeId], targets: Targets<'_>) -> StateId {
        let state = StateId(NonZeroU32::new(self.states.len() as u32).expect("0 is taken"));
        self.is_current.push(true);
        self.states.push(State {
            nodes: append(&mut self.nodes, nodes),
            queues: append(&mut self.queues, targets.queues),
            exchanges: append(&mut self.exchanges, targets.exchanges),
        });
        self.known_states.insert(self.hasher.hash_one(nodes), state);
        for &node in nodes {
            let next = self.first_holders.insert(node, self.holders.len() as u32).unwrap_or(END_OF_LIST);
            self.holders.push(Holder { state, next });
        }
        state
    }

    /// Counts keys that did not fit. This may void every [`StateId`] but the constants.
    pub fn note_overflows(&mut self, keys: usize) {
        self.overflows += if self.is_full || self.spent_bytes >= EAGER_BYTES { keys } else { 0 };
        if self.overflows > OVERFLOWS_PER_TRANSITION * self.transitions.len() {
            self.clear();
        }
    }

    /// Forgets what a new branch makes untrue.
    pub fn note_branch(&mut self, Branch { parent, label, .. }: Branch) {
        let Some(&first) = self.first_holders.get(&parent) else { return };
        if label == STAR || label == HASH || list(&self.holders, first).nth(MAX_CUTS).is_some() {
            return self.retire_holders_of(parent);
        }
        for state in list(&self.holders, first) {
            if let Some(to) = self.transitions.get_mut(&Way::new(state.0.get(), label)) {
                *to = CUT;
            }
        }
    }

    /// Forgets the states that hold `node`, which is not the root.
    pub fn retire_holders_of(&mut self, node: NodeId) {
        let Some(first) = self.first_holders.get_mut(&node) else { return };
        for state in list(&self.holders, std::mem::replace(first, END_OF_LIST)) {
            self.retired += usize::from(std::mem::take(&mut self.is_current[state.index()]));
        }
        if self.retired > MIN_RETIRED.max(self.states.len() / 2) {
            self.clear();
        }
    }

    /// What the allocator has handed out, as opposed to what was charged.
    #[cfg(test)]
    pub fn allocated_bytes(&self) -> usize {
        fn of_vec<T>(vec: &Vec<T>) -> usize {
            vec.capacity() * size_of::<T>()
        }
        let maps = self.transitions.allocated_bytes()
            + self.known_states.allocated_bytes()
            + self.first_holders.allocated_bytes();
        let states = of_vec(&self.is_current) + of_vec(&self.states) + of_vec(&self.holders);
        maps + states + of_vec(&self.nodes) + of_vec(&self.queues) + of_vec(&self.exchanges)
    }

    #[cfg(test)]
    pub fn states_built(&self) -> usize {
        self.states.len()
    }
}

fn list(holders: &[Holder], first: u32) -> impl Iterator<Item = StateId> {
    iter::successors(holders.get(first as usize), |holder| holders.get(holder.next as usize)).map(|holder| holder.state)
}

fn append<T: Copy>(all: &mut Vec<T>, items: &[T]) -> Range<u32> {
    let start = all.len() as u32;
    all.extend_from_slice(items);
    start..all.len() as u32
}

#[inline(always)]
fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}
