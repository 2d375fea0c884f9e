//! Queues coming and going, on the routers.
//!
//! A queue opens on its router before any table leads to it, and closes after the last one has stopped
//! doing so. Each job starts by draining the links, so no message is on its way to a queue whose id is given out again.

use super::broker::Broker;
use crate::queue::{Held, Identity, Queue};
use crate::router::{ClientId, Router, Slot};
use crate::routing::Sieve;
use crate::topology::{Change, Declared, Edge, QueueId, Target, VhostId};
use ringway_ipc::control::Mode;
use ringway_ipc::{DeclaredQueue, DeleteIf, Refusal};
use std::sync::Arc;
use std::time::Instant;

impl Broker {
    /// The router that a queue lives on.
    pub fn home(&self, queue: QueueId) -> usize {
        self.homes[queue.0 as usize]
    }

    /// Opens those that `changes` add.
    pub fn open_queues(&mut self, changes: &[Change]) {
        let mut slots = Vec::from_iter((0..self.fleet.len()).map(|_| Vec::new()));
        for change in changes {
            let Change::AddQueue { id, vhost, ref name, ref rules, store_id, durable } = *change else { continue };
            let index = id.0 as usize;
            self.homes.resize(self.homes.len().max(index + 1), 0);
            self.homes[index] = self.topology.wanted_router(id).unwrap_or(index) % self.fleet.len();
            let gauge = self.fleet.budget.gauge();
            let identity = Arc::new(Identity { id, vhost, name: name.clone(), store_id, durable, gauge });
            let found = self.storage.recovered.remove(&store_id).unwrap_or_default();
            for (router, slots) in slots.iter_mut().enumerate() {
                slots.push(match self.home(id) {
                    home if home == router => (id, Slot::here(Queue::new(identity.clone(), rules.clone(), &found))),
                    home => (id, Slot::Elsewhere { router: home, identity: identity.clone() }),
                });
            }
        }
        if !slots[0].is_empty() {
            self.fleet.on_each(|index| {
                let slots = std::mem::take(&mut slots[index]);
                move |router: &mut Router| slots.into_iter().for_each(|(id, slot)| router.add_queue(id, slot))
            });
        }
    }

    /// Returns how many ready messages went with them.
    pub fn close_queues(&mut self, queues: &[QueueId]) -> u64 {
        let closed = self.fleet.on_each(|_| {
            let queues = queues.to_vec();
            move |router: &mut Router| Vec::from_iter(queues.into_iter().map(|id| router.remove_queue(id)))
        });
        let mut dropped = 0;
        for (outlets, remains) in closed.into_iter().flatten() {
            dropped += remains.count;
            for outlet in outlets {
                let client = self.client(outlet.client);
                client.consumers.remove(&outlet.id);
                client.orphans.insert(outlet.id, outlet);
            }
        }
        for &queue in queues {
            self.consumers.remove(&queue);
            self.expiry.set(queue, None);
        }
        dropped
    }

    pub fn declare_queue(
        &mut self,
        client: ClientId,
        vhost: VhostId,
        queue: ringway_ipc::Queue,
    ) -> Result<DeclaredQueue, Refusal> {
        let Declared { id, name, mut warnings } =
            self.change(|topology| topology.declare_queue(vhost, queue, client))?;
        self.note_use(id);
        let (home, routers) = (self.home(id), self.fleet.len());
        if let Some(wanted) = self.topology.wanted_router(id).filter(|&wanted| wanted != home) {
            let remedy = if wanted < routers { "restart the daemon to move it" } else { "raise --routers" };
            warnings.push(format!("queue {name:?} is on router {home}, not {wanted}: {remedy}"));
        }
        Ok(DeclaredQueue { name, warnings })
    }

    /// Starts the time of a queue with an `x-expires` afresh. It runs only while there is no consumer.
    pub fn note_use(&mut self, id: QueueId) {
        let is_unused = self.topology.queue(id).is_some() && !self.consumers.contains_key(&id);
        self.expiry.set(id, is_unused.then(|| self.topology.queue_rules(id).expires_ms).flatten());
    }

    /// Deletes the queues whose time is up, and returns when the next one's will be.
    pub fn expire_queues(&mut self) -> Option<Instant> {
        loop {
            match self.expiry.first()? {
                (due, id) if due <= Instant::now() => self.change_unasked(|topology| topology.delete_queue(id)),
                (due, _) => return Some(due),
            }
        }
    }

    pub fn delete_queue(
        &mut self,
        client: ClientId,
        vhost: VhostId,
        name: &str,
        only_if: DeleteIf,
    ) -> Result<u64, Refusal> {
        let id = match self.topology.queue_for(vhost, name, client) {
            Err(Refusal::NoSuchQueue(_)) => return Ok(0),
            found => found?,
        };
        self.topology.check_consumable(id)?;
        if only_if.unused && self.consumers.contains_key(&id) {
            return Err(Refusal::Conflict(format!("queue {name:?} has consumers: stop them, or delete it regardless")));
        }
        // No message may slip in between the look and the deletion.
        self.paused_if(only_if.empty, |broker| {
            if let Some(held @ 1..) = only_if.empty.then(|| broker.unclaimed_messages(id)) {
                return Err(Refusal::Conflict(format!(
                    "queue {name:?} holds {held} messages: consume them, or delete it regardless"
                )));
            }
            broker.topology.delete_queue(id);
            broker.propagate()
        })
    }

    /// Those that are ready, and those in the rings of consumers that settle in order, which may not have read them.
    fn unclaimed_messages(&self, id: QueueId) -> u64 {
        let (counts, holdings) = self.fleet.on(self.home(id), move |router| router.inspect(id));
        let in_order = holdings.iter().filter(|holding| holding.terms.mode == Mode::InOrder);
        counts.ready + in_order.map(|holding| holding.in_flight).sum::<u64>()
    }

    pub fn purge(&self, client: ClientId, vhost: VhostId, name: &str) -> Result<u64, Refusal> {
        let id = self.topology.queue_for(vhost, name, client)?;
        let purged = self.fleet.on(self.home(id), move |router| router.purge(id)).count;
        self.storage.wait_for_sync(self.home(id));
        Ok(purged)
    }

    /// The queue with the messages that a new binding is due, and the queue that it leads to.
    pub fn retained_for(&self, edge: &Edge) -> Option<(QueueId, QueueId)> {
        let Target::Queue(target) = edge.target else { return None };
        Some((self.topology.retainer(edge.source)?, target))
    }

    /// The retained messages that `edges`, from one exchange, bring to `target`. The routers are paused, and
    /// do not have these bindings yet.
    pub fn retained_due(&self, retainer: QueueId, target: QueueId, edges: &[&Edge]) -> Vec<Held> {
        let source = edges[0].source;
        let mut sieve = Sieve::new(source, self.topology.exchange_kind(source), target, edges);
        self.fleet.on(self.home(retainer), move |router| router.retained(retainer, &mut sieve))
    }
}
