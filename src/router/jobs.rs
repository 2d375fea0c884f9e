//! What the control thread can have a router do.
//!
//! Whatever is slow to free, such as a mapping or a backlog, is handed back and freed there.

use super::{ClientId, HandleId, Inlet, Origin, Outlet, Router, Slot};
use crate::queue::{Backlog, RouteName};
use crate::routing::Tables;
use crate::topology::{Change, ExchangeId, QueueId};
use ringway_ipc::QueueCounts;
use ringway_ipc::shm::signals::notice;
use std::sync::Arc;

impl Router {
    /// A job that ends once all that `client` has committed by now is routed.
    pub fn flush(client: ClientId) -> impl FnMut(&mut Router) -> Option<()> + Send {
        // A ring is done when it is found empty, or a whole ring further on.
        let mut starts: Option<Vec<(HandleId, u64)>> = None;
        move |router| {
            let inlets = || router.inlets.iter().filter(|inlet| inlet.origin.client == client && inlet.has_frames());
            let starts =
                starts.get_or_insert_with(|| inlets().map(|inlet| (inlet.id, inlet.reader.position())).collect());
            starts.retain(|&(id, start)| inlets().any(|inlet| inlet.id == id && !inlet.reader.is_a_ring_past(start)));
            router.warm_up(if starts.is_empty() { 0 } else { usize::MAX });
            starts.is_empty().then_some(())
        }
    }

    /// Stops or resumes reading from publishers.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    /// Ends [`Router::run`].
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    pub fn apply(&mut self, changes: &[Change]) {
        changes.iter().for_each(|change| self.switch.apply(change));
    }

    pub fn tables(&mut self) -> &mut Tables {
        &mut self.switch.tables
    }

    pub fn unroutable(&self, exchange: ExchangeId) -> u64 {
        self.switch.unroutable(exchange)
    }

    /// Defines a route id, or with `None` frees it.
    pub fn set_route(&mut self, id: u32, route: Option<(Arc<RouteName>, Origin)>) {
        self.switch.set_route(id, route);
    }

    pub fn add_publisher(&mut self, inlet: Box<Inlet>) {
        self.inlets.push(inlet);
    }

    pub fn remove_publisher(&mut self, id: HandleId) -> Option<Box<Inlet>> {
        let index = self.inlets.iter().position(|inlet| inlet.id == id)?;
        self.hot -= usize::from(index < self.hot);
        let mut inlet = self.inlets.remove(index);
        inlet.close(&mut self.switch.queues.context);
        Some(inlet)
    }

    /// Each publisher that a full queue holds back, with that queue.
    pub fn blockages(&self) -> Vec<(ClientId, HandleId, QueueId)> {
        let blockages =
            |inlet: &Inlet| Vec::from_iter(inlet.blocked_by().map(|queue| (inlet.origin.client, inlet.id, queue)));
        self.inlets.iter().flat_map(|inlet| blockages(inlet)).collect()
    }

    pub fn add_queue(&mut self, id: QueueId, slot: Slot) {
        self.switch.queues.replace(id, slot);
    }

    /// Tells the queue's consumers, and returns them and its backlog.
    pub fn remove_queue(&mut self, id: QueueId) -> (Vec<Outlet>, Backlog) {
        let Slot::Here(resident) = self.switch.queues.replace(id, Slot::Vacant) else { return Default::default() };
        let (mut outlets, backlog) = resident.queue.dissolve();
        outlets.iter_mut().for_each(|outlet| outlet.close(notice::QUEUE_DELETED, &mut self.switch.queues.context));
        (outlets, backlog)
    }

    pub fn purge(&mut self, id: QueueId) -> Backlog {
        self.switch.queues.with(id, |queue, _| queue.purge()).unwrap_or_default()
    }

    pub fn counts(&mut self, id: QueueId) -> QueueCounts {
        self.switch.queues.with(id, |queue, context| queue.counts(context)).unwrap_or_default()
    }

    /// Adds a consumer, and gives it a first batch, so that its first poll finds what was waiting.
    pub fn add_consumer(&mut self, id: QueueId, outlet: Outlet) {
        self.switch.queues.with(id, |queue, context| {
            queue.attach(outlet);
            queue.drain(super::BATCH_BYTES, context);
        });
    }

    /// Removes a consumer and requeues what it has not settled. It saw nothing from `unseen_from` on.
    pub fn remove_consumer(&mut self, id: QueueId, consumer: HandleId, unseen_from: Option<u64>) -> Option<Outlet> {
        self.switch.queues.with(id, |queue, context| {
            let index = queue.outlets().iter().position(|outlet| outlet.id == consumer)?;
            let mut outlet = queue.detach(index, context, |outlet| outlet.unsettled(unseen_from, context));
            outlet.close(0, context);
            Some(outlet)
        })?
    }
}
