//! A topology with the tables that follow it.

use super::table;
use crate::routing::{Tables, explain};
use crate::settings::Limits;
use crate::topology::{DEFAULT_VHOST, QueueId, Topology, VhostId};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{Binding, Destination, Exchange, ExchangeType, Explanation, Properties, Refusal, Table, Value};

pub struct Broker {
    pub topology: Topology,
    pub vhost: VhostId,
    tables: Tables,
}

impl Broker {
    pub fn new() -> Broker {
        let topology = Topology::new(Limits::default());
        Broker { vhost: topology.vhost_id(DEFAULT_VHOST).unwrap(), topology, tables: Tables::new(1 << 20) }
    }

    pub fn declare(&mut self, name: &str, kind: ExchangeType, alternate: Option<&str>) {
        let arguments = table(alternate.map(|name| ("alternate-exchange", name.into())));
        self.topology.declare_exchange(self.vhost, Exchange { arguments, ..Exchange::new(name, kind) }).unwrap();
    }

    pub fn bind(&mut self, binding: Binding) {
        if let Destination::Queue(name) = &binding.destination {
            self.topology.declare_queue(self.vhost, name.into(), 0).unwrap();
        }
        self.topology.bind(self.vhost, binding, 0).unwrap();
    }

    /// Brings the tables up to date.
    pub fn tables(&mut self) -> &mut Tables {
        self.topology.take_changes().iter().for_each(|change| self.tables.apply(change));
        &mut self.tables
    }

    /// Sorted.
    pub fn names(&self, queues: &[QueueId]) -> Vec<String> {
        let mut names = Vec::from_iter(queues.iter().map(|&id| self.topology.queue(id).unwrap().name.clone()));
        names.sort();
        names
    }

    /// Also checks that routing reaches the queues that the explanation names.
    pub fn explain(&mut self, exchange: &str, key: &str, headers: Table) -> Result<Explanation, Box<Refusal>> {
        self.tables();
        let properties = Properties::with_headers(headers).encode().unwrap();
        let metadata = Metadata { exchange: exchange.as_bytes(), key: key.as_bytes(), properties: &properties };
        let explanation = explain(&self.topology, &self.tables.trace(self.vhost, metadata)?, metadata);
        let queues = self.tables.resolve(self.vhost, metadata)?.queues.to_vec();
        assert_eq!(self.names(&queues), explanation.queues);
        Ok(explanation)
    }

    pub fn send(&mut self, exchange: &str, key: &str) -> Explanation {
        self.explain(exchange, key, Table::new()).unwrap()
    }
}

pub fn keys(keys: &[&str]) -> Value {
    Value::Array(keys.iter().map(|&key| key.into()).collect())
}
