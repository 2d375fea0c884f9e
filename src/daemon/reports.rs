//! Requests that only look.

use super::broker::{Broker, SLICE};
use crate::router::{ClientId, HandleId, Holding, Router};
use crate::routing;
use crate::topology::{QueueId, VhostId};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{
    Blockage, ClientStatus, ConsumerStatus, ExchangeStatus, Explanation, Fullness, Limit, Properties, QueueStatus,
    Refusal, RouterStatus, Table,
};
use std::collections::{BTreeMap, BTreeSet};

impl Broker {
    pub fn list_exchanges(&self, vhost: VhostId) -> Vec<ExchangeStatus> {
        let exchanges = Vec::from_iter(self.topology.exchanges(vhost));
        let mut list = Vec::new();
        for slice in exchanges.chunks(SLICE) {
            let unroutable = self.fleet.on_each(|_| {
                let ids = Vec::from_iter(slice.iter().map(|&(id, _)| id));
                move |router: &mut Router| Vec::from_iter(ids.into_iter().map(|id| router.unroutable(id)))
            });
            list.extend(slice.iter().enumerate().map(|(index, &(id, exchange))| ExchangeStatus {
                exchange: exchange.clone(),
                bindings: self.topology.edges_from(id).len() as u64,
                unroutable: unroutable.iter().map(|counts| counts[index]).sum(),
            }));
        }
        list
    }

    pub fn list_queues(&self, vhost: VhostId, only: Option<&str>) -> Result<Vec<QueueStatus>, Refusal> {
        let ids = match only {
            Some(name) => vec![self.topology.queue_id(vhost, name)?],
            None => self.topology.queues(vhost).map(|(id, _)| id).collect(),
        };
        let mut list = Vec::new();
        for slice in ids.chunks(SLICE) {
            let mut inspections = self.fleet.on_each(|_| {
                let ids = slice.to_vec();
                move |router: &mut Router| Vec::from_iter(ids.into_iter().map(|id| router.inspect(id)))
            });
            list.extend(slice.iter().enumerate().filter_map(|(index, &id)| {
                let (counts, holdings) = std::mem::take(&mut inspections[self.home(id)][index]);
                let (policy, operator_policy) = self.topology.queue_policies(id);
                Some(QueueStatus {
                    queue: self.topology.queue(id)?.clone(),
                    policy: policy.map(String::from),
                    operator_policy: operator_policy.map(String::from),
                    router: self.home(id) as u32,
                    counts,
                    consumers: holdings.into_iter().map(|holding| self.consumer_status(holding)).collect(),
                })
            }));
        }
        Ok(list)
    }

    fn consumer_status(&self, Holding { client, terms, active, in_flight, settled }: Holding) -> ConsumerStatus {
        let (name, pid) = (self.clients[&client].name.clone(), self.clients[&client].pid);
        ConsumerStatus { client, name, pid, options: terms.options, active, in_flight, settled }
    }

    pub fn list_routers(&mut self, client: ClientId) -> Vec<RouterStatus> {
        let mut seen = std::mem::take(&mut self.client(client).pauses_seen);
        seen.resize(self.fleet.len(), 0);
        let mut list = Vec::new();
        for (index, core) in self.fleet.cores().into_iter().enumerate() {
            let pauses = self.fleet.pauses(index).borrow();
            list.push(RouterStatus {
                core: core.map(|core| core as u32),
                publishers: self.publishers[index] as u64,
                longest_pause: pauses.longest_from(0),
                recent_pause: pauses.longest_from(std::mem::replace(&mut seen[index], pauses.count())),
            });
        }
        self.client(client).pauses_seen = seen;
        list
    }

    pub fn list_clients(&self) -> Vec<ClientStatus> {
        let blockages = self.blockages();
        let status = |(&id, client): (&ClientId, &super::clients::Client)| ClientStatus {
            id,
            name: client.name.clone(),
            pid: client.pid,
            vhost: client.vhost.clone(),
            publishers: client.publishers.len() as u64,
            publisher_routers: client.publishers.values().map(|&router| router as u32).collect(),
            consuming: self.queue_names(client.consumers.values().map(|consuming| consuming.queue)),
            blocked_by: self.named(blockages.iter().filter(|blockage| blockage.0 == id).map(|blockage| blockage.2)),
        };
        self.clients.iter().map(status).collect()
    }

    pub fn why_blocked(&self, publisher: HandleId) -> Result<Vec<Blockage>, Refusal> {
        let queues = self
            .named(self.blockages().into_iter().filter(|blockage| blockage.1 == publisher).map(|blockage| blockage.2));
        if queues.is_empty() && self.storage.status.is_low() {
            let advice = "timed out, and the data directory's disk is full: consume, or free some space";
            return Err(Refusal::Resources(advice.into()));
        }
        Ok(queues)
    }

    pub fn explain(
        &self,
        vhost: VhostId,
        exchange: String,
        key: String,
        headers: Table,
    ) -> Result<Explanation, Refusal> {
        Limit::check_name(&exchange)?;
        Limit::check_key(&key)?;
        let properties =
            Properties::with_headers(headers).encode().map_err(|error| Refusal::Invalid(error.to_string()))?;
        let metadata = Metadata { exchange: exchange.as_bytes(), key: key.as_bytes(), properties: &properties };
        let encoded = metadata.to_vec();
        let trace =
            self.fleet.on(0, move |router| router.tables().trace(vhost, Metadata::parse(&encoded).unwrap_or_default()));
        Ok(routing::explain(&self.topology, &trace.map_err(|refusal| *refusal)?, metadata))
    }

    fn blockages(&self) -> Vec<(ClientId, HandleId, (QueueId, Fullness))> {
        self.fleet.on_each(|_| |router: &mut Router| router.blockages()).concat()
    }

    fn named(&self, full: impl Iterator<Item = (QueueId, Fullness)>) -> Vec<Blockage> {
        let named = full.filter_map(|(id, reason)| Some((self.topology.queue(id)?.name.clone(), reason)));
        BTreeMap::from_iter(named).into_iter().map(|(queue, reason)| Blockage { queue, reason }).collect()
    }

    fn queue_names(&self, ids: impl Iterator<Item = QueueId>) -> Vec<String> {
        let names = ids.filter_map(|id| self.topology.queue(id)).map(|queue| queue.name.clone());
        BTreeSet::from_iter(names).into_iter().collect()
    }
}
