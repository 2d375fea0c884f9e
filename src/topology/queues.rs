//! Declaring and deleting queues.

use super::arguments::{self, difference};
use super::bindings::Edges;
use super::policies::Governance;
use super::stored::Event;
use super::{Change, QueueId, Result, Topology, VhostId, check_not_reserved, check_same, clean_name, is_retainer_name};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ringway_ipc::{Limit, Queue, Refusal};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct QueueNode {
    pub vhost: VhostId,
    /// Not durable if it is exclusive.
    pub declared: Queue,
    /// The connection that it is exclusive to.
    pub owner: Option<u64>,
    pub store_id: u64,
    pub governance: Governance,
    pub incoming: Edges,
}

/// A queue that exists now.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct Declared {
    /// Its id.
    pub id: QueueId,
    /// Its name, which the daemon may have made up.
    pub name: String,
    /// One for each argument that has no effect.
    pub warnings: Vec<String>,
}

impl Topology {
    /// Adds a queue for the connection `owner`, unless it exists with the same settings. An empty name gets a new one.
    pub fn declare_queue(&mut self, vhost: VhostId, queue: Queue, owner: u64) -> Result<Declared> {
        let id = self.ensure_queue(vhost, &queue, Some(owner))?;
        let name = self.queue_node(id).declared.name.clone();
        let unenforced = arguments::unenforced_on_queue(&queue.arguments);
        Ok(Declared { id, warnings: unenforced.map(|warning| format!("queue {name:?}: {warning}")).collect(), name })
    }

    /// An import has no `caller`.
    pub(super) fn ensure_queue(&mut self, vhost: VhostId, queue: &Queue, caller: Option<u64>) -> Result<QueueId> {
        let mut name = clean_name(&queue.name)?.into_owned();
        check_not_reserved(&name)?;
        if name.is_empty() {
            caller.ok_or_else(|| Refusal::Invalid("a queue needs a name: give one of 1 to 255 bytes".into()))?;
            let random = [random(), random()].map(u64::to_le_bytes);
            name = format!("amq.gen-{}", BASE64_URL_SAFE_NO_PAD.encode(random.as_flattened()));
        }
        arguments::check_queue(&queue.arguments)?;
        let queue = Queue { name, durable: queue.durable && !queue.exclusive, ..queue.clone() };
        if let Some(&id) = self.vhost(vhost).queues.get(queue.name.as_str()) {
            self.check_access(id, caller)?;
            let old = &self.queue_node(id).declared;
            check_same("queue", &queue.name, difference("exclusive", old.exclusive, queue.exclusive))
                .map_err(|conflict| Refusal::Locked(conflict.to_string()))?;
            let difference = difference("durable", old.durable, queue.durable)
                .or_else(|| difference("auto-delete", old.auto_delete, queue.auto_delete))
                .or_else(|| arguments::queue_difference(&old.arguments, &queue.arguments));
            return check_same("queue", &queue.name, difference).map(|()| id);
        }
        let owner = caller.filter(|_| queue.exclusive);
        let node = self.plan_queue(vhost, queue)?;
        Ok(self.add_queue(QueueNode { owner, ..node }))
    }

    /// The part of adding a queue that can fail.
    pub(super) fn plan_queue(&self, vhost: VhostId, declared: Queue) -> Result<QueueNode> {
        Limit::check("the number of queues", self.queues.len() + 1, self.limits.max_queues, "--max-queues")?;
        let governance = self.governance_for(vhost, &declared)?;
        Ok(QueueNode { vhost, declared, owner: None, store_id: random(), governance, incoming: Edges::new() })
    }

    pub(super) fn add_queue(&mut self, node: QueueNode) -> QueueId {
        let QueueNode { vhost, owner, store_id, .. } = node;
        let (name, durable) = (Arc::<str>::from(node.declared.name.as_str()), node.declared.durable);
        let rules = node.governance.rules.clone();
        let id = QueueId(self.queues.insert(node) as u32);
        self.vhost_mut(vhost).queues.insert(name.clone(), id);
        self.owned.extend(owner.map(|owner| (owner, id)));
        self.changes.push(Change::AddQueue { id, vhost, name, rules, store_id, durable });
        self.store_queue(id, Event::Added);
        id
    }

    /// Deletes a queue, its bindings, and the auto-delete exchanges that this leaves without any.
    ///
    /// A queue of retained messages stays: [`Topology::check_consumable`] has the words for that.
    pub fn delete_queue(&mut self, id: QueueId) {
        if self.queue(id).is_some_and(|queue| !is_retainer_name(&queue.name)) {
            self.remove_queue(id);
        }
    }

    /// Deletes the exclusive queues of a connection.
    pub fn delete_queues_of(&mut self, owner: u64) {
        while let Some(&(_, id)) = self.owned.range((owner, QueueId(0))..=(owner, QueueId(u32::MAX))).next() {
            self.remove_queue(id);
        }
    }

    pub(super) fn remove_queue(&mut self, id: QueueId) {
        let unused = self.remove_edges(Vec::from_iter(self.queue_node(id).incoming.iter().cloned()));
        self.store_queue(id, Event::Removed);
        let QueueNode { vhost, declared, owner, .. } = self.queues.remove(id.0 as usize);
        self.vhost_mut(vhost).queues.remove(declared.name.as_str());
        if let Some(owner) = owner {
            self.owned.remove(&(owner, id));
        }
        self.changes.push(Change::RemoveQueue { id, vhost, name: declared.name.into() });
        self.remove_exchanges(unused);
    }

    /// Like [`Topology::queue_id`], but fails if the queue is exclusive to a connection other than `caller`.
    pub fn queue_for(&self, vhost: VhostId, name: &str, caller: u64) -> Result<QueueId> {
        let id = self.queue_id(vhost, name)?;
        self.check_access(id, Some(caller)).map(|()| id)
    }

    pub(super) fn check_access(&self, id: QueueId, caller: Option<u64>) -> Result<()> {
        let QueueNode { owner, declared, .. } = self.queue_node(id);
        if owner.is_some() && *owner != caller {
            return Err(Refusal::Locked(format!(
                "queue {:?} is exclusive to another connection: use it there, or use another queue",
                declared.name
            )));
        }
        Ok(())
    }

    /// The id of a queue. Line breaks in the name are dropped, as they are in declaring.
    pub fn queue_id(&self, vhost: VhostId, name: &str) -> Result<QueueId> {
        let name = clean_name(name)?;
        self.vhost(vhost).queues.get(&*name).copied().ok_or_else(|| Refusal::NoSuchQueue(name.into()))
    }

    /// A queue, as it was declared.
    pub fn queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(id.0 as usize).map(|node| &node.declared)
    }

    /// The queues of a virtual host, in name order.
    pub fn queues(&self, vhost: VhostId) -> impl Iterator<Item = (QueueId, &Queue)> {
        self.vhost(vhost).queues.values().map(|&id| (id, &self.queue_node(id).declared))
    }

    pub(super) fn queue_node(&self, id: QueueId) -> &QueueNode {
        &self.queues[id.0 as usize]
    }
}

/// Each `RandomState` has a key of its own, derived from the operating system's randomness. A simulation seeds its own.
fn random() -> u64 {
    if cfg!(test) { fastrand::u64(..) } else { RandomState::new().hash_one(()) }
}
