//! The topology, and keeping the routers in step with it.
//!
//! A change returns only once every router has applied it. A queue opens on its router before any
//! table leads to it, and closes after the last one has stopped doing so. Each job starts by draining
//! the links, so no message is on its way to a queue whose id is given out again.

use super::clients::{Answer, Client};
use super::fleet::Fleet;
use crate::queue::Queue;
use crate::router::{ClientId, RingSizes, Router, Slot};
use crate::settings::Limits;
use crate::topology::{Change, Declared, QueueId, Topology, VhostId};
use foldhash::{HashMap, HashSet};
use ringway_ipc::control::{Reply, Request};
use ringway_ipc::{DeleteIf, Refusal};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The most changes, queues or routes that a router takes between two batches of messages.
pub const SLICE: usize = 256;

pub struct Broker {
    pub topology: Topology,
    pub fleet: Fleet,
    pub limits: Limits,
    pub ring_sizes: RingSizes,
    pub clients: BTreeMap<ClientId, Client>,
    /// The number of consumers of each queue that has any.
    pub consumers: HashMap<QueueId, usize>,
    /// The route ids in use, less one.
    pub routes: slab::Slab<()>,
    /// The number of publishers on each router.
    pub publishers: Vec<usize>,
    pub last_id: u64,
    pub stopping: bool,
}

impl Broker {
    pub fn new(fleet: Fleet, limits: Limits) -> Broker {
        let mut broker = Broker {
            topology: Topology::new(limits),
            publishers: vec![0; fleet.len()],
            fleet,
            limits,
            ring_sizes: RingSizes::new(&limits),
            clients: BTreeMap::new(),
            consumers: HashMap::default(),
            routes: slab::Slab::new(),
            last_id: 0,
            stopping: false,
        };
        broker.propagate();
        broker
    }

    /// Carries out one request, after routing all that the client has published before it.
    pub fn handle(&mut self, client: ClientId, request: Request) -> Result<Answer, Refusal> {
        self.flush(client);
        let vhost = self.clients[&client].origin.vhost;
        let done = |()| Reply::Done;
        let reply = match request {
            Request::Open { .. } => Err(Refusal::Invalid("the connection is already open".into())),
            Request::DeclareVhost(name) => self.change(|topology| topology.declare_vhost(&name)).map(done),
            Request::DeleteVhost(name) => self.delete_vhost(&name).map(done),
            Request::DeclareExchange(exchange) => {
                self.change(|topology| topology.declare_exchange(vhost, exchange)).map(done)
            }
            Request::DeleteExchange(name, only_if) => {
                self.change(|topology| topology.delete_exchange(vhost, &name, only_if.unused)).map(done)
            }
            Request::CheckExchange(name) => self.topology.check_publishable(vhost, &name).map(done),
            Request::DeclareQueue(queue) => {
                let declared = self.change(|topology| topology.declare_queue(vhost, queue, client));
                declared.map(|Declared { name, warnings, .. }| {
                    Reply::Declared(ringway_ipc::DeclaredQueue { name, warnings })
                })
            }
            Request::DeleteQueue(name, only_if) => self.delete_queue(vhost, &name, only_if).map(Reply::Count),
            Request::Purge(name) => self.purge(vhost, &name).map(Reply::Count),
            Request::Bind(binding) => self.change(|topology| topology.bind(vhost, binding, client)).map(done),
            Request::Unbind(binding) => {
                self.change(|topology| topology.unbind(vhost, binding, client)).map(|found| Reply::Count(found.into()))
            }
            // The closure owns the text, so that it is freed before the routers' tables grow.
            Request::Import { json, vhost, strict } => {
                self.change(move |topology| topology.import(&json, &vhost, strict)).map(Reply::Imported)
            }
            Request::Export => Ok(Reply::Text(self.topology.export())),
            Request::ListVhosts => Ok(Reply::Names(self.topology.vhost_names())),
            Request::ListExchanges => Ok(Reply::Exchanges(self.list_exchanges(vhost))),
            Request::ListQueues(name) => self.list_queues(vhost, name.as_deref()).map(Reply::Queues),
            Request::ListBindings => Ok(Reply::Bindings(self.topology.bindings(vhost))),
            Request::ListClients => Ok(Reply::Clients(self.list_clients())),
            Request::Explain { exchange, key, headers } => {
                self.explain(vhost, exchange, key, headers).map(Reply::Explained)
            }
            Request::PrepareRoute { exchange, key, dropped } => {
                self.drop_routes(client, dropped);
                self.prepare_route(client, exchange, key).map(Reply::Route)
            }
            Request::OpenPublisher => return self.open_publisher(client),
            Request::ClosePublisher(id) => {
                self.close_publisher(client, id);
                Ok(Reply::Done)
            }
            Request::WhyBlocked(id) => Ok(Reply::Blocked(self.why_blocked(id))),
            Request::OpenConsumer { queue, mode: ringway_ipc::control::Mode::InOrder, .. } => {
                return self.open_consumer(client, &queue);
            }
            Request::OpenConsumer { .. } | Request::Get(_) | Request::Cancel(_) => {
                Err(Refusal::Invalid("this daemon settles in order only".into()))
            }
            Request::CloseConsumer { id, unseen_from } => {
                self.close_consumer(client, id, unseen_from);
                Ok(Reply::Done)
            }
        };
        reply.map(Answer::from)
    }

    /// The router that a queue lives on.
    pub fn home(&self, queue: QueueId) -> usize {
        queue.0 as usize % self.fleet.len()
    }

    /// Changes the topology, and returns once that holds on every router.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Topology) -> T) -> T {
        let outcome = change(&mut self.topology);
        self.propagate();
        outcome
    }

    /// Returns how many ready messages went with deleted queues.
    fn propagate(&mut self) -> u64 {
        let changes = Arc::new(self.topology.take_changes());
        let (mut added, mut removed) = (Vec::new(), Vec::new());
        for change in changes.iter() {
            match *change {
                Change::AddQueue { id, .. } => added.push(id),
                Change::RemoveQueue { id, .. } => removed.push(id),
                _ => {}
            }
        }
        added.chunks(SLICE).for_each(|queues| self.open_queues(queues));
        for start in (0..changes.len()).step_by(SLICE) {
            self.fleet.on_each(|_| {
                let changes = changes.clone();
                move |router: &mut Router| router.apply(&changes[start..changes.len().min(start + SLICE)])
            });
        }
        removed.chunks(SLICE).map(|queues| self.close_queues(queues)).sum()
    }

    fn open_queues(&self, queues: &[QueueId]) {
        let gauges = Vec::from_iter(queues.iter().map(|_| self.fleet.budget.gauge()));
        self.fleet.on_each(|index| {
            let slots =
                Vec::from_iter(queues.iter().zip(gauges.iter().cloned()).map(|(&id, gauge)| match self.home(id) {
                    home if home == index => (id, Slot::here(Queue::new(gauge))),
                    home => (id, Slot::Elsewhere { router: home, gauge }),
                }));
            move |router: &mut Router| slots.into_iter().for_each(|(id, slot)| router.add_queue(id, slot))
        });
    }

    fn close_queues(&mut self, queues: &[QueueId]) -> u64 {
        let remains = self.fleet.on_each(|_| {
            let queues = queues.to_vec();
            move |router: &mut Router| Vec::from_iter(queues.into_iter().map(|id| router.remove_queue(id)))
        });
        let mut dropped = 0;
        for (outlets, backlog) in remains.into_iter().flatten() {
            dropped += backlog.count();
            for outlet in outlets {
                let client = self.clients.get_mut(&outlet.client).expect("a consumer closes before its client");
                client.consumers.remove(&outlet.id);
                client.orphans.insert(outlet.id, outlet);
            }
        }
        queues.iter().for_each(|queue| _ = self.consumers.remove(queue));
        dropped
    }

    fn delete_vhost(&mut self, name: &str) -> Result<(), Refusal> {
        let vhosts_in_use = HashSet::from_iter(self.clients.values().map(|client| client.origin.vhost));
        if name != "/" && self.topology.vhost_id(name).is_ok_and(|id| vhosts_in_use.contains(&id)) {
            return Err(Refusal::Conflict(format!("virtual host {name:?} has clients: stop them first")));
        }
        self.change(|topology| topology.delete_vhost(name))
    }

    fn delete_queue(&mut self, vhost: VhostId, name: &str, only_if: DeleteIf) -> Result<u64, Refusal> {
        let id = match self.topology.queue_id(vhost, name) {
            Err(Refusal::NoSuchQueue(_)) => return Ok(0),
            found => found?,
        };
        if only_if.unused && self.consumers.contains_key(&id) {
            return Err(Refusal::Conflict(format!("queue {name:?} has consumers: stop them, or delete it regardless")));
        }
        if !only_if.empty {
            return Ok(self.remove_queue(id));
        }
        // No message may slip in between the look and the deletion.
        self.fleet.on_each(|_| |router: &mut Router| router.set_paused(true));
        let outcome = match self.fleet.on(self.home(id), move |router| router.counts(id)).messages() {
            0 => Ok(self.remove_queue(id)),
            held => Err(Refusal::Conflict(format!(
                "queue {name:?} holds {held} messages: consume them, or delete it regardless"
            ))),
        };
        self.fleet.on_each(|_| |router: &mut Router| router.set_paused(false));
        outcome
    }

    /// Returns how many ready messages went with it.
    pub fn remove_queue(&mut self, id: QueueId) -> u64 {
        self.topology.delete_queue(id);
        self.propagate()
    }

    fn purge(&self, vhost: VhostId, name: &str) -> Result<u64, Refusal> {
        let id = self.topology.queue_id(vhost, name)?;
        Ok(self.fleet.on(self.home(id), move |router| router.purge(id)).count())
    }
}
