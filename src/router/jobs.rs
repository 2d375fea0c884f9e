//! What the control thread can have a router do.
//!
//! Whatever is slow to free, such as a mapping or a backlog, is handed back and freed there.

use super::{ClientId, HandleId, Inlet, Origin, Outlet, Router, Slot};
use crate::queue::loans::Pool;
use crate::queue::{Got, Held, Queue, Remains, RouteName, Terms};
use crate::routing::{Sieve, Tables};
use crate::topology::{Change, ExchangeId, QueueId};
use ringway_ipc::shm::signals::notice;
use ringway_ipc::{Fullness, QueueCounts, Refusal};
use std::sync::Arc;

/// A publisher that has been silent for fewer turns than this counts as busy.
const BUSY_TURNS: u32 = 64;

/// One consumer of a queue, as of now.
pub struct Holding {
    pub client: ClientId,
    pub terms: Terms,
    pub active: bool,
    pub in_flight: u64,
    pub settled: u64,
}

fn position_of(queue: &mut Queue<Outlet>, consumer: HandleId) -> Option<usize> {
    queue.consumers().iter().position(|candidate| candidate.outlet.id == consumer)
}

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

    /// Acts on the verdicts that the consumers of `queues` have given by now.
    pub fn flush_verdicts(&mut self, queues: &[QueueId]) {
        queues.iter().for_each(|&id| _ = self.switch.queues.with(id, |_, _, _| ()));
        self.dead_letters.work(&mut self.switch);
    }

    /// Stops or resumes routing, of dead letters too.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        // A paused router serves no publisher, and may be about to stop.
        for inlet in self.inlets[..self.hot].iter_mut().filter(|inlet| inlet.owed) {
            inlet.settle_up(&mut self.switch.queues);
        }
    }

    /// A job for a paused router, done once its dead letters so far are safe and their originals settled.
    /// A stop before that would leave both copies.
    pub fn finish_dead_letters() -> impl FnMut(&mut Router) -> Option<()> {
        let mut last = None;
        move |Router { dead_letters, switch, .. }| {
            let last = *last.get_or_insert_with(|| dead_letters.last(switch));
            dead_letters.finish(switch, last).then_some(())
        }
    }

    /// Tells the store what consumers have settled and seen, and ends [`Router::run`].
    pub fn stop(&mut self) {
        let (queues, context, services) = self.switch.queues.residents();
        context.budget.loans.freeze();
        queues.for_each(|queue| queue.wind_up(context, services));
        services.store.submit();
        self.stopping = true;
    }

    pub fn apply(&mut self, changes: &[Change]) {
        changes.iter().for_each(|change| self.switch.apply(change));
    }

    /// Whether a publisher has had something routed just now.
    pub fn is_busy(&self) -> bool {
        !self.paused && self.inlets[..self.hot].iter().any(|inlet| inlet.idle_turns < BUSY_TURNS)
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

    /// Lets a client publish from a pool of loans.
    pub fn add_pool(&mut self, client: ClientId, pool: Arc<Pool>) {
        self.switch.loan_pools.insert(pool.id, (client, pool));
    }

    pub fn remove_pool(&mut self, id: u64) {
        self.switch.loan_pools.remove(&id);
    }

    pub fn add_publisher(&mut self, inlet: Box<Inlet>) {
        self.inlets.push(inlet);
    }

    pub fn remove_publisher(&mut self, id: HandleId) -> Option<Box<Inlet>> {
        let index = self.inlets.iter().position(|inlet| inlet.id == id)?;
        self.hot -= usize::from(index < self.hot);
        let mut inlet = self.inlets.remove(index);
        inlet.returns.close(&mut self.switch.queues.context);
        Some(inlet)
    }

    /// Each publisher that a full queue holds back, with that queue.
    pub fn blockages(&self) -> Vec<(ClientId, HandleId, (QueueId, Fullness))> {
        let blockages =
            |inlet: &Inlet| Vec::from_iter(inlet.blocked_by().map(|queue| (inlet.origin.client, inlet.id, queue)));
        self.inlets.iter().flat_map(|inlet| blockages(inlet)).collect()
    }

    pub fn add_queue(&mut self, id: QueueId, slot: Slot) {
        self.switch.queues.replace(id, slot);
    }

    /// Tells the queue's consumers, and returns them and its ready messages.
    pub fn remove_queue(&mut self, id: QueueId) -> (Vec<Outlet>, Remains) {
        let queues = &mut self.switch.queues;
        let Slot::Here(resident) = queues.replace(id, Slot::Vacant) else { return Default::default() };
        let (mut outlets, remains) = resident.queue.dissolve(&mut queues.services);
        outlets.iter_mut().for_each(|outlet| outlet.close(notice::QUEUE_DELETED, &mut queues.context));
        queues.services.store.submit();
        (outlets, remains)
    }

    pub fn purge(&mut self, id: QueueId) -> Remains {
        self.switch.queues.with(id, Queue::purge).unwrap_or_default()
    }

    pub fn inspect(&mut self, id: QueueId) -> (QueueCounts, Vec<Holding>) {
        let inspection = self.switch.queues.with(id, |queue, context, services| {
            let counts = queue.counts(context, services);
            let holdings = queue.consumers().iter().map(|consumer| Holding {
                client: consumer.outlet.client,
                terms: consumer.terms,
                active: consumer.active,
                in_flight: consumer.in_flight(),
                settled: consumer.settled(),
            });
            (counts, holdings.collect())
        });
        inspection.unwrap_or_default()
    }

    /// Copies of the messages in a queue of retained ones that pass `sieve`.
    pub fn retained(&mut self, id: QueueId, sieve: &mut Sieve) -> Vec<Held> {
        let copies = self.switch.queues.with(id, |queue, _, services| {
            let alive = queue.newest(services.clock.now_ms());
            alive.filter(|parcel| sieve.matches(parcel.metadata(), &mut self.switch.tables)).map(Held::copy).collect()
        });
        copies.unwrap_or_default()
    }

    /// Puts messages that no publisher waits for in a queue of this router.
    pub fn hand_over(&mut self, id: QueueId, messages: &[Held]) {
        let queues = &mut self.switch.queues;
        queues.with(id, |queue, context, services| {
            messages.iter().for_each(|message| _ = queue.admit(message.parcel(), true, context, services));
        });
        queues.take_trail();
    }

    /// Adds a consumer, and gives it a first batch, so that its first poll finds what was waiting in memory.
    pub fn add_consumer(&mut self, id: QueueId, outlet: Outlet, terms: Terms) -> Result<(), (Refusal, Box<Outlet>)> {
        let attached = self.switch.queues.with(id, |queue, _, _| queue.attach(outlet, terms));
        attached.expect("a consumer is added on its queue's router")
    }

    /// Deals nothing more to a consumer.
    pub fn cancel_consumer(&mut self, id: QueueId, consumer: HandleId) {
        self.switch.queues.with(id, |queue, _, _| position_of(queue, consumer).map(|index| queue.cancel(index)));
    }

    /// Removes a consumer and requeues what it has not settled. It saw nothing from `unseen_from` on.
    pub fn remove_consumer(&mut self, id: QueueId, consumer: HandleId, unseen_from: Option<u64>) -> Option<Outlet> {
        self.switch.queues.with(id, |queue, context, services| {
            let index = position_of(queue, consumer)?;
            let outlet = &mut queue.consumers()[index].outlet;
            let seen = unseen_from.map_or(u64::MAX, |position| outlet.messages_before(position, context));
            let mut outlet = queue.detach(index, seen, context, services);
            outlet.close(0, context);
            Some(outlet)
        })?
    }

    /// A job that puts the next message in a getter's ring, and gives the number that are left. `None` if there is none.
    pub fn get(
        id: QueueId,
        getter: HandleId,
    ) -> impl FnMut(&mut Router) -> Option<Result<Option<u64>, Refusal>> + Send {
        move |router| {
            let got = router.switch.queues.with(id, |queue, context, services| {
                position_of(queue, getter).map_or(Ok(Got::Nothing), |index| queue.get(index, context, services))
            });
            match got.unwrap_or(Ok(Got::Nothing)) {
                Ok(Got::NotYet) if router.switch.queues.services.store.status().failure().is_none() => None,
                Ok(Got::Message { left }) => Some(Ok(Some(left))),
                Ok(_) => Some(Ok(None)),
                Err(refusal) => Some(Err(refusal)),
            }
        }
    }
}
