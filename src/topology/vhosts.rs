//! Virtual hosts.

use super::policies::Policy;
use super::stored::Event;
use super::{DEFAULT_VHOST, ExchangeId, QueueId, Result, Topology, VhostId};
use ringway_ipc::{Exchange, ExchangeType, Limit, Refusal};
use std::collections::BTreeMap;
use std::sync::Arc;

const PREDECLARED: [(&str, ExchangeType); 6] = [
    ("", ExchangeType::Direct),
    ("amq.direct", ExchangeType::Direct),
    ("amq.fanout", ExchangeType::Fanout),
    ("amq.headers", ExchangeType::Headers),
    ("amq.match", ExchangeType::Headers),
    ("amq.topic", ExchangeType::Topic),
];

#[derive(Clone, Default)]
pub(super) struct Vhost {
    pub name: String,
    pub exchanges: BTreeMap<Arc<str>, ExchangeId>,
    pub queues: BTreeMap<Arc<str>, QueueId>,
    /// By tier, then by name.
    pub policies: [BTreeMap<String, Arc<Policy>>; 2],
}

impl Topology {
    /// The id of a virtual host.
    pub fn vhost_id(&self, name: &str) -> Result<VhostId> {
        Limit::check_name(name)?;
        self.vhost_ids.get(name).copied().ok_or_else(|| Refusal::NoSuchVhost(name.into()))
    }

    /// The names of all virtual hosts, in order.
    pub fn vhost_names(&self) -> Vec<String> {
        self.vhost_ids.keys().cloned().collect()
    }

    /// Adds a virtual host with the default exchange and `amq.*`, unless it exists.
    pub fn declare_vhost(&mut self, name: &str) -> Result<()> {
        Limit::check_name(name)?;
        if name.is_empty() {
            return Err(Refusal::Invalid("a virtual host needs a name: the default one is \"/\"".into()));
        }
        if !self.vhost_ids.contains_key(name) {
            Limit::check("the number of virtual hosts", self.vhosts.len() + 1, self.limits.max_vhosts, "--max-vhosts")?;
            let id = self.add_vhost(name);
            self.store_vhost(id, Event::Added);
        }
        Ok(())
    }

    /// Deletes a virtual host and all that is in it, if it exists.
    pub fn delete_vhost(&mut self, name: &str) -> Result<()> {
        if name == DEFAULT_VHOST {
            return Err(Refusal::Reserved("the virtual host \"/\" always exists: delete what is in it instead".into()));
        }
        let Some(id) = self.vhost_ids.remove(name) else { return Ok(()) };
        while let Some((_, &exchange)) = self.vhost(id).exchanges.first_key_value() {
            self.remove_exchanges(vec![exchange]);
        }
        while let Some((_, &queue)) = self.vhost(id).queues.first_key_value() {
            self.delete_queue(queue);
        }
        self.forget_records(|key| key.is_in(name));
        self.store_vhost(id, Event::Removed);
        self.vhosts.remove(id.0 as usize);
        Ok(())
    }

    pub(super) fn add_vhost(&mut self, name: &str) -> VhostId {
        let id = VhostId(self.vhosts.insert(Vhost { name: name.into(), ..Vhost::default() }) as u32);
        self.vhost_ids.insert(name.into(), id);
        for exchange in PREDECLARED {
            self.add_exchange(id, Exchange::from(exchange), None);
        }
        id
    }

    /// The number of exchanges that were declared, as opposed to coming with a virtual host.
    pub(super) fn declared_exchange_count(&self) -> usize {
        self.exchanges.len() - self.vhosts.len() * PREDECLARED.len()
    }

    pub(super) fn vhost(&self, id: VhostId) -> &Vhost {
        &self.vhosts[id.0 as usize]
    }

    pub(super) fn vhost_mut(&mut self, id: VhostId) -> &mut Vhost {
        &mut self.vhosts[id.0 as usize]
    }
}
