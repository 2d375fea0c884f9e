//! Names the bindings along a [`Trace`]. This runs off the router's thread, so it may take its time.

use super::matchers::{Indexes, Matcher};
use super::message::Message;
use super::near_miss::{self, Likeness};
use super::tables::{Trace, Visit, default_binding};
use super::targets::Union;
use crate::topology::{Edge, ExchangeId, QueueId, Target, Topology, is_retainer_name};
use foldhash::HashSet;
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{Binding, Destination, Exchange, ExchangeType, Explanation, Hop, NearMiss};
use std::borrow::Cow;

const MAX_NEAR_MISSES: usize = 3;
/// Measuring a gap is slow, so all hops together measure only about this many: the likeliest.
const MAX_GAPS: usize = 2000;
const IN_STEP: &str = "a trace is explained by the topology that it was taken from";

/// Explains the `trace` of a message with that `metadata`. The topology has not changed since.
pub fn explain(topology: &Topology, trace: &Trace, metadata: Metadata<'_>) -> Explanation {
    let message = Message::check(metadata).expect("a message that was traced is well formed");
    let queues = trace.queues.iter().map(|&queue| Target::Queue(queue));
    let reached = queues.chain(trace.visits.iter().map(|visit| Target::Exchange(visit.exchange))).collect();
    let mut queues = Vec::from_iter(trace.queues.iter().map(|&id| topology.queue(id).expect(IN_STEP).name.clone()));
    queues.sort_unstable();
    let is_lost = queues.iter().all(|name| is_retainer_name(name));
    let explainer = Explainer { topology, trace, likeness: Likeness::new(&message), message, reached, is_lost };
    Explanation { hops: trace.visits.iter().map(|&visit| explainer.hop(visit)).collect(), queues }
}

struct Explainer<'a> {
    topology: &'a Topology,
    trace: &'a Trace,
    message: Message<'a>,
    likeness: Likeness,
    reached: HashSet<Target>,
    /// Whether no binding leads it to a queue. It may still be retained.
    is_lost: bool,
}

impl Explainer<'_> {
    fn exchange(&self, id: ExchangeId) -> &Exchange {
        self.topology.exchange(id).expect(IN_STEP)
    }

    fn hop(&self, visit: Visit) -> Hop {
        let Exchange { name, kind, .. } = self.exchange(visit.exchange);
        let edges = self.edges(visit.exchange);
        let matches = self.matches(visit.exchange, *kind, &edges);
        let with_outcome =
            |wanted| edges.iter().zip(&matches).filter(move |pair| *pair.1 == wanted).map(|pair| &**pair.0);
        let mut matched = Vec::from_iter(with_outcome(true).map(|edge| self.topology.binding(edge)));
        matched.sort_unstable();
        Hop {
            exchange: name.clone(),
            kind: *kind,
            matched,
            alternate: visit.alternate.map(|id| Destination::Exchange(self.exchange(id).name.clone())),
            near_misses: if self.is_lost { self.near_misses(*kind, with_outcome(false).collect()) } else { Vec::new() },
        }
    }

    /// An exchange's bindings, with the default exchange's implicit ones.
    fn edges(&self, source: ExchangeId) -> Vec<Cow<'_, Edge>> {
        if !self.exchange(source).name.is_empty() {
            return self.topology.edges_from(source).map(|edge| Cow::Borrowed(&**edge)).collect();
        }
        let queues = self.topology.queues(self.trace.vhost).filter(|(_, queue)| !is_retainer_name(&queue.name));
        queues.map(|(id, queue)| Cow::Owned(Edge { source, ..default_binding(id, &queue.name) })).collect()
    }

    /// Whether each edge matches. Matchers know only targets, so in a new one each edge leads to its own index.
    fn matches(&self, source: ExchangeId, kind: ExchangeType, edges: &[Cow<'_, Edge>]) -> Vec<bool> {
        let (mut matcher, mut indexes, mut found) = (Matcher::new(source, kind), Indexes::new(0), Union::default());
        // An edge whose target was not reached cannot have matched.
        for (edge, index) in edges.iter().zip(0..).filter(|(edge, _)| self.reached.contains(&edge.target)) {
            matcher.bind(&mut indexes, &Edge { target: Target::Queue(QueueId(index)), ..Edge::clone(edge) });
        }
        matcher.collect(&mut indexes, &self.message, &mut found);
        let mut matches = vec![false; edges.len()];
        found.view().queues.iter().for_each(|index| matches[index.0 as usize] = true);
        matches
    }

    fn near_misses(&self, kind: ExchangeType, mut missed: Vec<&Edge>) -> Vec<NearMiss> {
        missed.sort_by_cached_key(|edge| self.likeness.rough_distance(kind, edge));
        missed.truncate((MAX_GAPS / self.trace.visits.len()).max(MAX_NEAR_MISSES));
        let measure = |edge: &Edge| Some((near_miss::gap(kind, edge, &self.message)?, self.topology.binding(edge)));
        let mut gaps: Vec<(_, Binding)> = missed.into_iter().filter_map(measure).collect();
        gaps.sort_unstable();
        gaps.into_iter().take(MAX_NEAR_MISSES).map(|(gap, binding)| NearMiss { binding, reason: gap.reason }).collect()
    }
}
