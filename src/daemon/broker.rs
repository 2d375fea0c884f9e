//! The topology, and keeping the routers in step with it.
//!
//! A change returns only once it is stored and every router has applied it.

use super::StartError;
use super::clients::{Answer, Client};
use super::expiry::Expiry;
use super::fleet::{Berths, Fleet};
use super::host::Host;
use super::slices;
use super::storage::{Restored, Storage};
use crate::queue::Terms;
use crate::router::{ClientId, Fault, RingSizes, Router};
use crate::settings::{Limits, Settings};
use crate::store::StoreError;
use crate::topology::{Change, QueueId, Topology};
use foldhash::{HashMap, HashSet};
use ringway_ipc::Refusal;
use ringway_ipc::control::{Reply, Request};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::mpsc::UnboundedSender;

/// The most queues or routes that a router takes between two batches of messages.
/// A simulation has few, so its slices are short.
pub const SLICE: usize = if cfg!(test) { 4 } else { 256 };

pub struct Broker {
    pub topology: Topology,
    /// Before `storage`, as the routers hand it their last words when they stop.
    pub fleet: Fleet,
    pub storage: Storage,
    pub expiry: Expiry,
    pub limits: Limits,
    pub ring_sizes: RingSizes,
    pub clients: BTreeMap<ClientId, Client>,
    /// The number of consumers of each queue that has any.
    pub consumers: HashMap<QueueId, usize>,
    /// The router of each queue, by its id. It is chosen when the queue opens.
    pub homes: Vec<usize>,
    /// The route ids in use, less one.
    pub routes: slab::Slab<()>,
    /// The number of publishers on each router.
    pub publishers: Vec<usize>,
    pub last_id: u64,
    pub stopping: bool,
}

impl Broker {
    /// Opens the data directory, and starts the store and the routers with what it holds.
    pub fn start(
        settings: &Settings,
        host: Rc<dyn Host>,
        faults: &UnboundedSender<Fault>,
    ) -> Result<Broker, StartError> {
        let (restored, limits) = (Restored::open(settings, &*host)?, settings.limits);
        let berths = Berths::choose(settings)?;
        let (storage, store_clients, topology, changes) = restored.start(host.clone(), &berths.doorbells)?;
        let fleet = Fleet::start(settings, host, berths, store_clients, faults)?;
        let mut broker = Broker {
            topology,
            publishers: vec![0; fleet.len()],
            fleet,
            storage,
            expiry: Expiry::default(),
            limits,
            ring_sizes: RingSizes::new(&limits, settings.paging),
            clients: BTreeMap::new(),
            consumers: HashMap::default(),
            homes: Vec::new(),
            routes: slab::Slab::new(),
            last_id: 0,
            stopping: false,
        };
        // A message that expired meanwhile must find the bindings of its dead-letter exchange.
        broker.paused_if(true, |broker| broker.apply(changes));
        Ok(broker)
    }

    /// Routes what publishers have committed, stops the routers, and puts all that is to be kept on disk.
    pub fn stop(self) -> Result<(), StoreError> {
        self.clients.keys().for_each(|&client| self.flush(client));
        self.fleet.on_each(|_| |router: &mut Router| router.set_paused(true));
        (0..self.fleet.len()).for_each(|router| self.fleet.poll(router, Router::finish_dead_letters()));
        drop(self.fleet);
        self.storage.stop()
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
            Request::DeclareQueue(queue) => self.declare_queue(client, vhost, queue).map(Reply::Declared),
            Request::DeleteQueue(name, only_if) => self.delete_queue(client, vhost, &name, only_if).map(Reply::Count),
            Request::Purge(name) => self.purge(client, vhost, &name).map(Reply::Count),
            Request::Bind(binding) => self.change(|topology| topology.bind(vhost, binding, client)).map(done),
            Request::Unbind(binding) => {
                self.change(|topology| topology.unbind(vhost, binding, client)).map(|found| Reply::Count(found.into()))
            }
            // The closure owns the text, so that it is freed before the routers' tables grow.
            Request::Import { json, vhost, strict } => {
                self.change(move |topology| topology.import(&json, &vhost, strict)).map(Reply::Imported)
            }
            Request::DeletePolicy { name, operator } => self
                .change(|topology| topology.delete_policy(vhost, &name, operator))
                .map(|found| Reply::Count(found.into())),
            Request::Export => Ok(Reply::Text(self.topology.export())),
            Request::ListVhosts => Ok(Reply::Names(self.topology.vhost_names())),
            Request::ListExchanges => Ok(Reply::Exchanges(self.list_exchanges(vhost))),
            Request::ListQueues(name) => self.list_queues(vhost, name.as_deref()).map(Reply::Queues),
            Request::ListBindings => Ok(Reply::Bindings(self.topology.bindings(vhost))),
            Request::ListClients => Ok(Reply::Clients(self.list_clients())),
            Request::ListRouters => Ok(Reply::Routers(self.list_routers(client))),
            Request::Explain { exchange, key, headers } => {
                self.explain(vhost, exchange, key, headers).map(Reply::Explained)
            }
            Request::PrepareRoute { exchange, key, dropped } => {
                self.drop_routes(client, dropped);
                self.prepare_route(client, exchange, key).map(Reply::Route)
            }
            Request::PlacePublishers(router) => {
                self.client(client).router = Some(router as usize % self.fleet.len());
                Ok(Reply::Done)
            }
            Request::OpenPublisher => return self.open_publisher(client),
            Request::ClosePublisher(id) => {
                self.close_publisher(client, id);
                Ok(Reply::Done)
            }
            Request::WhyBlocked(id) => self.why_blocked(id).map(Reply::Blocked),
            Request::OpenPool { slot_bytes, slots } => {
                return self.open_pool(client, slot_bytes as usize, slots as usize);
            }
            Request::OpenSinglePool(len) => return self.open_single_pool(client, len as usize),
            Request::ClosePool(id) => {
                self.close_pool(client, id);
                Ok(Reply::Done)
            }
            Request::MapPool { id, known } => return self.map_pool(id, known),
            Request::OpenConsumer { queue, options, mode } => {
                return self.open_consumer(client, &queue, Terms { mode, options });
            }
            Request::Get(id) => self.get(client, id).map(Reply::Got),
            Request::Cancel(id) => {
                self.cancel_consumer(client, id);
                Ok(Reply::Done)
            }
            Request::CloseConsumer { id, unseen_from } => {
                self.close_consumer(client, id, unseen_from);
                Ok(Reply::Done)
            }
        };
        reply.map(Answer::from)
    }

    /// Changes the topology, and returns once that is stored and holds on every router.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Topology) -> Result<T, Refusal>) -> Result<T, Refusal> {
        let outcome = change(&mut self.topology)?;
        self.propagate().map(|_| outcome)
    }

    /// Likewise for a change that no client waits for.
    pub fn change_unasked(&mut self, change: impl FnOnce(&mut Topology)) {
        change(&mut self.topology);
        if let Err(unstored) = self.propagate() {
            tracing::warn!("{unstored}");
        }
    }

    /// Stores and applies what has changed. Returns how many ready messages went with deleted queues.
    pub fn propagate(&mut self) -> Result<u64, Refusal> {
        // First, so that no message is stored for a queue that a restart would not know.
        let saved = self.storage.save(&mut self.topology);
        let changes = self.topology.take_changes();
        let dropped = self.apply(changes);
        saved.map(|()| dropped)
    }

    fn apply(&mut self, changes: Vec<Change>) -> u64 {
        let changes = Arc::new(changes);
        let (mut added, mut removed, mut late) = (HashSet::default(), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for change in changes.iter() {
            match change {
                Change::AddQueue { id, .. } => {
                    added.insert(*id);
                    self.note_use(*id);
                }
                Change::SetQueueRules { id, .. } => self.note_use(*id),
                Change::RemoveQueue { id, .. } => removed.push(*id),
                Change::Bind(edge) => {
                    if let Some(queues) = self.retained_for(edge).filter(|(from, _)| !added.contains(from)) {
                        late.entry(queues).or_default().push(&**edge);
                    }
                }
                _ => {}
            }
        }
        changes.chunks(SLICE).for_each(|slice| self.open_queues(slice));
        // No live message may overtake a retained one, or come twice.
        // And what new rules drop must find the bindings that came with them.
        let sets_rules = changes.iter().any(|change| matches!(change, Change::SetQueueRules { .. }));
        self.paused_if(!late.is_empty() || sets_rules, |broker| {
            for (&(retainer, target), edges) in &late {
                let messages = broker.retained_due(retainer, target, edges);
                broker.fleet.on(broker.home(target), move |router| router.hand_over(target, &messages));
            }
            slices::apply(&broker.fleet, &changes);
        });
        removed.chunks(SLICE).map(|queues| self.close_queues(queues)).sum()
    }

    /// Runs `action`, if `pause` is set while no router routes.
    pub fn paused_if<T>(&mut self, pause: bool, action: impl FnOnce(&mut Broker) -> T) -> T {
        if !pause {
            return action(self);
        }
        let began = Instant::now();
        self.fleet.on_each(|_| |router: &mut Router| router.set_paused(true));
        let outcome = action(self);
        self.fleet.on_each(|_| |router: &mut Router| router.set_paused(false));
        // At the start there is nobody to hold up.
        if !self.clients.is_empty() {
            (0..self.fleet.len()).for_each(|router| self.fleet.pauses(router).borrow_mut().add(began.elapsed()));
        }
        outcome
    }

    fn delete_vhost(&mut self, name: &str) -> Result<(), Refusal> {
        let vhosts_in_use = HashSet::from_iter(self.clients.values().map(|client| client.origin.vhost));
        if name != "/" && self.topology.vhost_id(name).is_ok_and(|id| vhosts_in_use.contains(&id)) {
            return Err(Refusal::Conflict(format!("virtual host {name:?} has clients: stop them first")));
        }
        self.change(|topology| topology.delete_vhost(name))
    }
}
