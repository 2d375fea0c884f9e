//! Consumers and getters coming and going, and what that does to their queues.

use super::broker::Broker;
use super::clients::{Answer, out_of_resources};
use crate::queue::Terms;
use crate::router::{ClientId, HandleId, MAX_LAP_BYTES, MIN_LAP_BYTES, Outlet, Router};
use crate::topology::QueueId;
use ringway_ipc::Refusal;
use ringway_ipc::control::{Mode, Reply};
use ringway_ipc::shm::verdicts::Verdicts;

/// A client's consumer or getter.
#[derive(Clone, Copy)]
pub struct Consuming {
    pub queue: QueueId,
    pub mode: Mode,
    /// Whether it counts as one of its queue's consumers.
    pub subscribed: bool,
}

/// How much of its ring is worth prefaulting. A getter makes a call for each message anyway.
pub fn max_lap_bytes(mode: Mode) -> usize {
    if mode == Mode::Getter { 0 } else { MAX_LAP_BYTES }
}

impl Broker {
    pub fn open_consumer(&mut self, client: ClientId, queue: &str, terms: Terms) -> Result<Answer, Refusal> {
        let (origin, fence) = (self.clients[&client].origin, self.clients[&client].fence);
        let queue = self.topology.queue_for(origin.vhost, queue, client)?;
        self.topology.check_consumable(queue)?;
        self.check_ring_count()?;
        let max_lap_bytes = max_lap_bytes(terms.mode);
        self.check_prefaulted(max_lap_bytes)?;
        let (writer, ring) = self.ring_sizes.delivery(max_lap_bytes).map_err(out_of_resources)?;
        let verdicts = terms
            .max_verdicts()
            .map(|most| Verdicts::create(most, self.ring_sizes.paging))
            .transpose()
            .map_err(out_of_resources)?;
        let (verdicts, verdicts_descriptor) = verdicts.unzip();
        let (id, router) = (self.new_id(), self.home(queue));
        let pool = self.fleet.pool(router).map_err(out_of_resources)?;
        let outlet = Outlet::new(writer, verdicts, fence, client, id);
        let added = self.fleet.on(router, move |router| router.add_consumer(queue, outlet, terms));
        added.map_err(|(refusal, _outlet)| refusal)?;

        let subscribed = terms.mode != Mode::Getter;
        if subscribed {
            *self.consumers.entry(queue).or_default() += 1;
        }
        self.note_use(queue);
        self.client(client).consumers.insert(id, Consuming { queue, mode: terms.mode, subscribed });
        let reply = Reply::Consumer {
            id,
            router: router as u32,
            lap_bytes: MIN_LAP_BYTES as u64,
            max_lap_bytes: max_lap_bytes as u64,
        };
        Ok(Answer { reply, descriptors: ring.into_iter().chain([pool]).chain(verdicts_descriptor).collect() })
    }

    /// A getter whose queue has been deleted gets nothing, and learns why from its ring.
    pub fn get(&mut self, client: ClientId, id: HandleId) -> Result<Option<u64>, Refusal> {
        let Some(&Consuming { queue, .. }) = self.clients[&client].consumers.get(&id) else { return Ok(None) };
        self.note_use(queue);
        self.fleet.poll(self.home(queue), Router::get(queue, id))
    }

    pub fn cancel_consumer(&mut self, client: ClientId, id: HandleId) {
        let Some(consuming) = self.client(client).consumers.get_mut(&id) else { return };
        let before = std::mem::replace(consuming, Consuming { subscribed: false, ..*consuming });
        self.fleet.on(self.home(before.queue), move |router| router.cancel_consumer(before.queue, id));
        self.unsubscribe(before);
    }

    pub fn close_consumer(&mut self, client: ClientId, id: HandleId, unseen_from: Option<u64>) {
        self.client(client).orphans.remove(&id);
        let Some(consuming @ Consuming { queue, .. }) = self.client(client).consumers.remove(&id) else { return };
        self.fleet.on(self.home(queue), move |router| router.remove_consumer(queue, id, unseen_from));
        self.unsubscribe(consuming);
    }

    fn unsubscribe(&mut self, Consuming { queue, subscribed, .. }: Consuming) {
        let Some(consumers) = self.consumers.get_mut(&queue).filter(|_| subscribed) else { return };
        *consumers -= 1;
        if *consumers == 0 {
            self.consumers.remove(&queue);
            self.note_use(queue);
            if self.topology.queue(queue).is_some_and(|queue| queue.auto_delete) {
                self.change_unasked(|topology| topology.delete_queue(queue));
            }
        }
    }
}
