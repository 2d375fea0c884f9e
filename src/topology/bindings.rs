//! Binding and unbinding.

use super::exchanges::check_not_default;
use super::stored::Event;
use super::{Change, Edge, ExchangeId, Result, Target, Topology, VhostId, arguments, clean_name};
use ringway_ipc::{Binding, Destination, ExchangeType, Limit, Refusal};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Each binding is in its source's set and in its target's, so deleting either end finds it without a search.
pub(super) type Edges = BTreeSet<Arc<Edge>>;

static NO_EDGES: Edges = Edges::new();

impl Topology {
    /// Adds a binding for the connection `caller`, unless it exists.
    pub fn bind(&mut self, vhost: VhostId, binding: Binding, caller: u64) -> Result<()> {
        self.ensure_binding(vhost, &binding, Some(caller))
    }

    /// An import has no `caller`.
    pub(super) fn ensure_binding(&mut self, vhost: VhostId, binding: &Binding, caller: Option<u64>) -> Result<()> {
        let edge = self.resolve(vhost, binding, caller)?;
        let source = self.exchange_node(edge.source);
        if source.declared.kind == ExchangeType::Headers {
            arguments::check_headers_binding(&edge.arguments)?;
        }
        if source.outgoing.contains(&edge) {
            return Ok(());
        }
        Limit::check("the number of bindings", self.binding_count + 1, self.limits.max_bindings, "--max-bindings")?;
        let edge = Arc::new(edge);
        self.exchange_node_mut(edge.source).outgoing.insert(edge.clone());
        self.edges_into(edge.target).insert(edge.clone());
        self.binding_count += 1;
        self.store_binding(&edge, Event::Added);
        self.changes.push(Change::Bind(edge));
        Ok(())
    }

    /// Removes a binding, and says whether it existed. An auto-delete exchange goes with its last binding.
    pub fn unbind(&mut self, vhost: VhostId, binding: Binding, caller: u64) -> Result<bool> {
        let edge = match self.resolve(vhost, &binding, Some(caller)) {
            Err(Refusal::NoSuchExchange(_) | Refusal::NoSuchQueue(_)) => return Ok(false),
            resolved => resolved?,
        };
        let Some(edge) = self.exchange_node(edge.source).outgoing.get(&edge).cloned() else { return Ok(false) };
        let unused = self.remove_edges(vec![edge]);
        self.remove_exchanges(unused);
        Ok(true)
    }

    /// The bindings that belong to an exchange.
    pub fn edges_from(&self, id: ExchangeId) -> impl ExactSizeIterator<Item = &Arc<Edge>> {
        self.exchanges.get(id.0 as usize).map_or(&NO_EDGES, |node| &node.outgoing).iter()
    }

    /// A binding with its ends named. Both must still exist.
    pub fn binding(&self, edge: &Edge) -> Binding {
        Binding {
            source: self.exchange_node(edge.source).declared.name.clone(),
            destination: match edge.target {
                Target::Queue(id) => Destination::Queue(self.queue_node(id).declared.name.clone()),
                Target::Exchange(id) => Destination::Exchange(self.exchange_node(id).declared.name.clone()),
            },
            routing_key: edge.key.to_string(),
            arguments: edge.arguments.clone(),
        }
    }

    /// The bindings of a virtual host, sorted.
    pub fn bindings(&self, vhost: VhostId) -> Vec<Binding> {
        self.sorted_bindings(vhost, |_| true).collect()
    }

    /// Like [`Topology::bindings`], for the `wanted` targets, holding only one exchange's at a time.
    pub(super) fn sorted_bindings(
        &self,
        vhost: VhostId,
        wanted: impl Fn(Target) -> bool,
    ) -> impl Iterator<Item = Binding> {
        self.exchanges(vhost).flat_map(move |(id, _)| {
            let edges = self.edges_from(id).filter(|edge| wanted(edge.target));
            let mut bindings = Vec::from_iter(edges.map(|edge| self.binding(edge)));
            bindings.sort_unstable();
            bindings
        })
    }

    /// Removes bindings that exist. Returns the auto-delete exchanges that are left with none.
    pub(super) fn remove_edges(&mut self, edges: Vec<Arc<Edge>>) -> Vec<ExchangeId> {
        let mut unused = Vec::new();
        for edge in edges {
            let source = self.exchange_node_mut(edge.source);
            source.outgoing.remove(&edge);
            if source.declared.auto_delete && source.outgoing.is_empty() {
                unused.push(edge.source);
            }
            self.edges_into(edge.target).remove(&edge);
            self.binding_count -= 1;
            self.store_binding(&edge, Event::Removed);
            self.changes.push(Change::Unbind(edge));
        }
        unused
    }

    fn resolve(&self, vhost: VhostId, binding: &Binding, caller: Option<u64>) -> Result<Edge> {
        Limit::check_key(&binding.routing_key)?;
        arguments::check_table(&binding.arguments)?;
        let (source, destination) = (clean_name(&binding.source)?, clean_name(binding.destination.name())?);
        check_not_default(&source)?;
        if let Destination::Exchange(_) = binding.destination {
            check_not_default(&destination)?;
        }
        Ok(Edge {
            source: self.exchange_id(vhost, &source)?,
            target: match binding.destination {
                Destination::Queue(_) => {
                    let id = self.queue_id(vhost, &destination)?;
                    self.check_access(id, caller)?;
                    self.check_consumable(id)?;
                    Target::Queue(id)
                }
                Destination::Exchange(_) => Target::Exchange(self.exchange_id(vhost, &destination)?),
            },
            key: binding.routing_key.as_str().into(),
            arguments: binding.arguments.sorted(),
        })
    }

    fn edges_into(&mut self, target: Target) -> &mut Edges {
        match target {
            Target::Queue(id) => &mut self.queues[id.0 as usize].incoming,
            Target::Exchange(id) => &mut self.exchange_node_mut(id).incoming,
        }
    }
}
