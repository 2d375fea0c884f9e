//! Declaring and deleting exchanges.

use super::arguments::{self, difference};
use super::bindings::Edges;
use super::stored::Event;
use super::{Change, ExchangeId, QueueId, Result, Topology, VhostId, check_not_reserved, check_same, clean_name};
use ringway_ipc::{Exchange, ExchangeType, Limit, Refusal};
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct ExchangeNode {
    pub vhost: VhostId,
    pub declared: Exchange,
    /// The one that the routers were told of.
    pub alternate: Option<Arc<str>>,
    pub retainer: Option<QueueId>,
    pub outgoing: Edges,
    pub incoming: Edges,
}

impl Topology {
    /// Adds an exchange, unless it exists with the same settings.
    pub fn declare_exchange(&mut self, vhost: VhostId, mut exchange: Exchange) -> Result<()> {
        exchange.name = clean_name(&exchange.name)?.into_owned();
        check_not_default(&exchange.name)?;
        arguments::check_exchange(&exchange.arguments)?;
        if let Ok(id) = self.exchange_id(vhost, &exchange.name) {
            let old = &self.exchange_node(id).declared;
            let difference = difference("type", old.kind.as_str(), exchange.kind.as_str())
                .or_else(|| difference("durable", old.durable, exchange.durable))
                .or_else(|| difference("auto-delete", old.auto_delete, exchange.auto_delete))
                .or_else(|| difference("internal", old.internal, exchange.internal))
                .or_else(|| arguments::exchange_difference(&old.arguments, &exchange.arguments));
            return check_same("exchange", &exchange.name, difference);
        }
        check_not_reserved(&exchange.name)?;
        let count = self.declared_exchange_count() + 1;
        Limit::check("the number of exchanges", count, self.limits.max_exchanges, "--max-exchanges")?;
        let alternate = self.alternate_for(vhost, &exchange)?;
        let retainer = self.plan_retainer(vhost, &exchange)?;
        let id = self.add_exchange(vhost, exchange, alternate);
        if let Some(retainer) = retainer {
            self.add_retainer(id, retainer);
        }
        Ok(())
    }

    /// Deletes an exchange and the bindings from and to it, if it exists.
    pub fn delete_exchange(&mut self, vhost: VhostId, name: &str, if_unused: bool) -> Result<()> {
        let name = clean_name(name)?;
        check_not_default(&name)?;
        check_not_reserved(&name)?;
        let Ok(id) = self.exchange_id(vhost, &name) else { return Ok(()) };
        if if_unused && !self.exchange_node(id).outgoing.is_empty() {
            return Err(Refusal::Conflict(format!(
                "exchange {name:?} is in use: remove its bindings first, or delete it without \"if unused\""
            )));
        }
        self.remove_exchanges(vec![id]);
        Ok(())
    }

    /// Fails unless a client may publish to this exchange.
    pub fn check_publishable(&self, vhost: VhostId, name: &str) -> Result<()> {
        if self.exchange_node(self.exchange_id(vhost, name)?).declared.internal {
            return Err(Refusal::InternalExchange(name.into()));
        }
        Ok(())
    }

    /// The id of the exchange with exactly this name.
    pub fn exchange_id(&self, vhost: VhostId, name: &str) -> Result<ExchangeId> {
        Limit::check_name(name)?;
        self.vhost(vhost).exchanges.get(name).copied().ok_or_else(|| Refusal::NoSuchExchange(name.into()))
    }

    /// An exchange, as it was declared.
    pub fn exchange(&self, id: ExchangeId) -> Option<&Exchange> {
        self.exchanges.get(id.0 as usize).map(|node| &node.declared)
    }

    /// The type of an exchange that exists.
    pub fn exchange_kind(&self, id: ExchangeId) -> ExchangeType {
        self.exchange_node(id).declared.kind
    }

    /// The exchanges of a virtual host in name order, predeclared ones included.
    pub fn exchanges(&self, vhost: VhostId) -> impl Iterator<Item = (ExchangeId, &Exchange)> {
        self.vhost(vhost).exchanges.values().map(|&id| (id, &self.exchange_node(id).declared))
    }

    pub(super) fn add_exchange(
        &mut self,
        vhost: VhostId,
        declared: Exchange,
        alternate: Option<Arc<str>>,
    ) -> ExchangeId {
        let (name, kind, internal) = (Arc::<str>::from(declared.name.as_str()), declared.kind, declared.internal);
        let node = ExchangeNode {
            vhost,
            declared,
            alternate: None,
            retainer: None,
            outgoing: Edges::new(),
            incoming: Edges::new(),
        };
        let id = ExchangeId(self.exchanges.insert(node) as u32);
        self.vhost_mut(vhost).exchanges.insert(name.clone(), id);
        self.changes.push(Change::AddExchange { id, vhost, name, kind, internal });
        self.set_alternate(id, alternate);
        self.store_exchange(id, Event::Added);
        id
    }

    /// Removes these exchanges, then each auto-delete exchange that this leaves without bindings.
    pub(super) fn remove_exchanges(&mut self, mut doomed: Vec<ExchangeId>) {
        while let Some(id) = doomed.pop() {
            // A cycle of auto-delete exchanges leads back to one that is already gone.
            let Some(node) = self.exchanges.get(id.0 as usize) else { continue };
            let edges = Vec::from_iter(node.outgoing.union(&node.incoming).cloned());
            doomed.extend(self.remove_edges(edges));
            self.store_exchange(id, Event::Removed);
            let node = self.exchanges.remove(id.0 as usize);
            self.vhost_mut(node.vhost).exchanges.remove(node.declared.name.as_str());
            self.changes.push(Change::RemoveExchange(id));
            if let Some(retainer) = node.retainer {
                self.remove_queue(retainer);
            }
        }
    }

    pub(super) fn set_alternate(&mut self, id: ExchangeId, alternate: Option<Arc<str>>) {
        let node = self.exchange_node_mut(id);
        if node.alternate != alternate {
            node.alternate = alternate.clone();
            self.changes.push(Change::SetAlternate { id, alternate });
        }
    }

    pub(super) fn exchange_node(&self, id: ExchangeId) -> &ExchangeNode {
        &self.exchanges[id.0 as usize]
    }

    pub(super) fn exchange_node_mut(&mut self, id: ExchangeId) -> &mut ExchangeNode {
        &mut self.exchanges[id.0 as usize]
    }
}

pub(super) fn check_not_default(name: &str) -> Result<()> {
    if name.is_empty() {
        return Err(Refusal::Reserved(
            "the default exchange \"\" reaches every queue by its name and cannot be changed: name another exchange"
                .into(),
        ));
    }
    Ok(())
}
