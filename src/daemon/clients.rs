//! What each connection holds, and giving it all back when the connection ends.

use super::broker::{Broker, SLICE};
use super::consumers::{Consuming, max_lap_bytes};
use crate::queue::RouteName;
use crate::queue::loans::Pool;
use crate::router::{
    ClientId, Fault, HandleId, INGRESS_LAP_BYTES, Inlet, LARGE_INGRESS_LAP_BYTES, MAX_LAP_BYTES, Origin, Outlet, Router,
};
use foldhash::HashSet;
use ringway_ipc::control::{Mode, Reply};
use ringway_ipc::shm::signals::Fence;
use ringway_ipc::{Limit, Paging, Refusal};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use tokio::sync::Notify;

pub struct Client {
    pub origin: Origin,
    pub name: String,
    pub vhost: String,
    pub pid: Option<u32>,
    /// Each with its router.
    pub publishers: BTreeMap<HandleId, usize>,
    /// The router that it wants them on.
    pub router: Option<usize>,
    pub consumers: BTreeMap<HandleId, Consuming>,
    /// Consumers whose queue was deleted. They may still be reading the pool, so their leases stay.
    pub orphans: BTreeMap<HandleId, Outlet>,
    pub pools: BTreeMap<u64, Arc<Pool>>,
    routes: HashSet<u32>,
    pub fence: Fence,
    /// Each router's count of pauses when this client last listed them.
    pub pauses_seen: Vec<u64>,
    evicted: Rc<Notify>,
}

/// A reply, and the descriptors that go with it.
pub struct Answer {
    pub reply: Reply,
    pub descriptors: Vec<OwnedFd>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Answer {
        Answer { reply, descriptors: Vec::new() }
    }
}

pub fn out_of_resources(error: std::io::Error) -> Refusal {
    if error.kind() == std::io::ErrorKind::QuotaExceeded {
        return Refusal::Resources(format!("the daemon {error}"));
    }
    Refusal::Resources(format!("the daemon is out of resources: {error}; check its `ulimit -n` and vm.max_map_count"))
}

impl Broker {
    pub fn connect(
        &mut self,
        vhost: &str,
        name: String,
        pid: Option<u32>,
        membarrier: bool,
        evicted: Rc<Notify>,
    ) -> Result<(ClientId, Answer), Refusal> {
        Limit::check("the number of clients", self.clients.len() + 1, self.limits.max_clients, "--max-clients")?;
        let origin = Origin { vhost: self.topology.vhost_id(vhost)?, client: self.new_id() };
        let descriptors = self.fleet.doorbells().map_err(out_of_resources)?;
        let membarrier = membarrier && self.fleet.fence == Fence::Asymmetric;
        let (publishers, consumers, orphans, pools, routes) = Default::default();
        let fence = Fence::asymmetric_if(membarrier);
        let client = Client {
            origin,
            name,
            vhost: vhost.into(),
            pid,
            publishers,
            router: None,
            consumers,
            orphans,
            pools,
            routes,
            fence,
            pauses_seen: Vec::new(),
            evicted,
        };
        self.clients.insert(origin.client, client);
        let reply = Reply::Opened {
            max_message_bytes: self.limits.max_message_bytes as u64,
            max_request_bytes: self.limits.max_request_bytes as u64,
            membarrier,
            prefaults: self.ring_sizes.paging != Paging::OnDemand,
        };
        Ok((origin.client, Answer { reply, descriptors }))
    }

    /// Routes what the client had committed, requeues what it had not settled, and deletes its exclusive queues.
    pub fn disconnect(&mut self, id: ClientId) {
        if self.stopping {
            // The client is still there, and nothing that it may be reading must be reused.
            return;
        }
        self.flush(id);
        let client = &self.clients[&id];
        let routes = Vec::from_iter(client.routes.iter().copied());
        let (publishers, consumers) = (client.publishers.clone(), client.consumers.clone());
        publishers.into_keys().for_each(|publisher| self.close_publisher(id, publisher));
        consumers.into_keys().for_each(|consumer| self.close_consumer(id, consumer, None));
        Vec::from_iter(self.clients[&id].pools.keys().copied()).into_iter().for_each(|pool| self.close_pool(id, pool));
        self.drop_routes(id, routes);
        self.change_unasked(|topology| topology.delete_queues_of(id));
        self.clients.remove(&id);
    }

    /// Ends the connection of a client that wrote junk.
    pub fn evict(&self, fault: &Fault) {
        if let Some(client) = self.clients.get(&fault.client) {
            tracing::warn!("dropping client {} ({:?}): {}", fault.client, client.name, fault.corrupt);
            client.evicted.notify_one();
        }
    }

    /// Returns once all that the client has committed is routed, and its verdicts are obeyed.
    pub fn flush(&self, client: ClientId) {
        let judged = self.clients[&client].consumers.values().filter(|consuming| consuming.mode != Mode::InOrder);
        let judged = BTreeSet::from_iter(judged.map(|consuming| consuming.queue));
        for router in BTreeSet::from_iter(judged.iter().map(|&queue| self.home(queue))) {
            let queues = Vec::from_iter(judged.iter().copied());
            self.fleet.on(router, move |router| router.flush_verdicts(&queues));
        }
        for &router in BTreeSet::from_iter(self.clients[&client].publishers.values()) {
            self.fleet.poll(router, Router::flush(client));
        }
    }

    pub fn open_publisher(&mut self, client: ClientId) -> Result<Answer, Refusal> {
        self.check_ring_count()?;
        self.check_prefaulted(INGRESS_LAP_BYTES)?;
        let (reader, ingress) = self.ring_sizes.ingress().map_err(out_of_resources)?;
        let (writer, returned) = self.ring_sizes.returns().map_err(out_of_resources)?;
        let (id, Client { origin, fence, .. }) = (self.new_id(), &self.clients[&client]);
        let returns = Outlet::new(writer, None, *fence, client, id);
        let inlet = Box::new(Inlet::new(reader, returns, *origin, *fence, id));

        let least_loaded = (0..self.fleet.len()).min_by_key(|&router| self.publishers[router]);
        let router = self.clients[&client].router.or(least_loaded).unwrap_or(0);
        self.fleet.on(router, |router| router.add_publisher(inlet));
        self.publishers[router] += 1;
        self.client(client).publishers.insert(id, router);
        let is_prefaulted = self.ring_sizes.paging != Paging::OnDemand;
        let large_lap_bytes = if is_prefaulted { INGRESS_LAP_BYTES } else { LARGE_INGRESS_LAP_BYTES } as u64;
        let reply =
            Reply::Publisher { id, router: router as u32, lap_bytes: INGRESS_LAP_BYTES as u64, large_lap_bytes };
        Ok(Answer { reply, descriptors: ingress.into_iter().chain(returned).collect() })
    }

    pub fn close_publisher(&mut self, client: ClientId, id: HandleId) {
        let Some(router) = self.client(client).publishers.remove(&id) else { return };
        self.publishers[router] -= 1;
        let inlet = self.fleet.on(router, move |router| router.remove_publisher(id));
        if let Some(rejected @ 1..) = inlet.map(|inlet| inlet.returns.rejected) {
            tracing::warn!("rejected {rejected} of the messages of client {client} ({:?})", self.clients[&client].name);
        }
    }

    pub fn prepare_route(&mut self, client: ClientId, exchange: String, key: String) -> Result<u32, Refusal> {
        let origin = self.clients[&client].origin;
        Limit::check_name(&exchange)?;
        Limit::check_key(&key)?;
        self.topology.check_publishable(origin.vhost, &exchange)?;
        Limit::check("the number of prepared routes", self.routes.len() + 1, self.limits.max_routes, "--max-routes")?;
        let id = self.routes.insert(()) as u32 + 1;
        let name = Arc::new(RouteName { exchange, key });
        self.fleet.on_each(|_| {
            let name = name.clone();
            move |router: &mut Router| router.set_route(id, Some((name, origin)))
        });
        self.client(client).routes.insert(id);
        Ok(id)
    }

    /// The client's frames have been flushed, so none that is still to be routed has these ids.
    pub fn drop_routes(&mut self, client: ClientId, mut ids: Vec<u32>) {
        ids.retain(|id| self.client(client).routes.remove(id));
        for slice in ids.chunks(SLICE) {
            self.fleet.on_each(|_| {
                let slice = slice.to_vec();
                move |router: &mut Router| slice.into_iter().for_each(|id| router.set_route(id, None))
            });
        }
        ids.into_iter().for_each(|id| self.routes.remove(id as usize - 1));
    }

    pub fn check_ring_count(&self) -> Result<(), Limit> {
        let rings: usize = self
            .clients
            .values()
            .map(|client| client.publishers.len() + client.consumers.len() + client.orphans.len() + client.pools.len())
            .sum();
        Limit::check(
            "the number of publishers, consumers and pools of loans",
            rings + 1,
            self.limits.max_rings,
            "--max-rings",
        )
    }

    /// Prefaulted rings are fully grown from the start, so a new one of `bytes` must fit the limit at once.
    pub fn check_prefaulted(&self, bytes: usize) -> Result<(), Limit> {
        if self.ring_sizes.paging == Paging::OnDemand {
            return Ok(());
        }
        let rings_of = |client: &Client| {
            let consumers: usize = client.consumers.values().map(|consuming| max_lap_bytes(consuming.mode)).sum();
            client.publishers.len() * INGRESS_LAP_BYTES + consumers + client.orphans.len() * MAX_LAP_BYTES
        };
        let total = bytes + self.clients.values().map(rings_of).sum::<usize>();
        Limit::check("the size of all prefaulted rings in bytes", total, self.limits.max_ring_bytes, "--max-ring-bytes")
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn client(&mut self, id: ClientId) -> &mut Client {
        self.clients.get_mut(&id).expect("a client's handles close before it does")
    }
}
