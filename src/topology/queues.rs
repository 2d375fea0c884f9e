//! Declaring and deleting queues.

use super::arguments::{self, difference};
use super::bindings::Edges;
use super::{Change, QueueId, Result, Topology, VhostId, check_not_reserved, check_same, clean_name};
use ringway_ipc::{Limit, Queue, Refusal};
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct QueueNode {
    pub vhost: VhostId,
    pub declared: Queue,
    pub incoming: Edges,
}

impl Topology {
    /// Adds a queue, unless it exists with the same settings. Returns a warning for each argument that has no effect.
    pub fn declare_queue(&mut self, vhost: VhostId, queue: Queue) -> Result<Vec<String>> {
        self.ensure_queue(vhost, &queue)?;
        let unenforced = arguments::unenforced_on_queue(&queue.arguments);
        Ok(unenforced.map(|warning| format!("queue {:?}: {warning}", queue.name)).collect())
    }

    pub(super) fn ensure_queue(&mut self, vhost: VhostId, queue: &Queue) -> Result<()> {
        let name = Arc::<str>::from(clean_name(&queue.name)?);
        if name.is_empty() {
            return Err(Refusal::Invalid("a queue needs a name: give one of 1 to 255 bytes".into()));
        }
        check_not_reserved(&name)?;
        arguments::check_queue(&queue.arguments)?;
        if let Some(&id) = self.vhost(vhost).queues.get(&name) {
            let old = &self.queue_node(id).declared;
            let difference = difference("durable", old.durable, queue.durable)
                .or_else(|| difference("auto-delete", old.auto_delete, queue.auto_delete))
                .or_else(|| arguments::queue_difference(&old.arguments, &queue.arguments));
            return check_same("queue", &name, difference);
        }
        Limit::check("the number of queues", self.queues.len() + 1, self.limits.max_queues, "--max-queues")?;
        let declared = Queue { name: name.to_string(), ..queue.clone() };
        let id = QueueId(self.queues.insert(QueueNode { vhost, declared, incoming: Edges::new() }) as u32);
        self.vhost_mut(vhost).queues.insert(name.clone(), id);
        self.changes.push(Change::AddQueue { id, vhost, name });
        Ok(())
    }

    /// Deletes a queue, its bindings, and the auto-delete exchanges that this leaves without any.
    pub fn delete_queue(&mut self, id: QueueId) {
        let Some(node) = self.queues.get(id.0 as usize) else { return };
        let unused = self.remove_edges(Vec::from_iter(node.incoming.iter().cloned()));
        let QueueNode { vhost, declared, .. } = self.queues.remove(id.0 as usize);
        self.vhost_mut(vhost).queues.remove(declared.name.as_str());
        self.changes.push(Change::RemoveQueue { id, vhost, name: declared.name.into() });
        self.remove_exchanges(unused);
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
