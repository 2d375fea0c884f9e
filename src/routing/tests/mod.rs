//! What the tests of the matchers share.

mod broker;
mod dead_letter;
mod footprints;
mod retained;
mod rules;

use super::targets::Targets;
use crate::topology::{Edge, ExchangeId, QueueId, Target};
use broker::{Broker, keys};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use ringway_ipc::{Table, Value};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

pub fn table<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Table {
    fields.into_iter().fold(Table::new(), |table, (name, value)| table.with(name, value).unwrap())
}

/// Sorted, with any repeats left in.
pub fn listed(targets: Targets<'_>) -> Vec<Target> {
    let queues = targets.queues.iter().copied().map(Target::Queue);
    let mut list = Vec::from_iter(queues.chain(targets.exchanges.iter().copied().map(Target::Exchange)));
    list.sort();
    list
}

/// Few enough that bindings often share one.
pub fn target() -> impl Strategy<Value = Target> {
    (0..8u32).prop_map(|id| if id < 6 { Target::Queue(QueueId(id)) } else { Target::Exchange(ExchangeId(id - 6)) })
}

#[derive(Clone, Debug)]
pub enum Step<B> {
    Bind(B),
    /// One of the bindings that exist, if any do.
    Unbind(Index),
}

pub fn steps<B: Strategy<Value: Clone>>(binding: B) -> impl Strategy<Value = Vec<Step<B::Value>>> {
    let step = prop_oneof![3 => binding.prop_map(Step::Bind), 2 => any::<Index>().prop_map(Step::Unbind)];
    proptest::collection::vec(step, 1..50)
}

/// A change to an index, and the bindings that it then holds.
pub struct Turn {
    pub binds: bool,
    pub edge: Edge,
    pub bound: Vec<Edge>,
}

/// Plays `steps`, then unbinds all that is left.
pub fn churn<B>(steps: Vec<Step<B>>, edge_of: impl Fn(B) -> Edge) -> Vec<Turn> {
    let (mut turns, mut bound) = (Vec::new(), Vec::new());
    for step in steps {
        let (binds, edge) = match step {
            Step::Bind(binding) => (true, edge_of(binding)),
            Step::Unbind(_) if bound.is_empty() => continue,
            Step::Unbind(which) => (false, bound.remove(which.index(bound.len()))),
        };
        bound.extend(binds.then(|| edge.clone()));
        turns.push(Turn { binds, edge, bound: bound.clone() });
    }
    while let Some(edge) = bound.pop() {
        turns.push(Turn { binds: false, edge, bound: bound.clone() });
    }
    turns
}
