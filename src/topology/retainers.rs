//! The queues in which exchanges retain the last message of each routing key.

use super::arguments::{RETAIN, is_set};
use super::queues::QueueNode;
use super::{Change, ExchangeId, QueueId, Result, Topology, VhostId};
use ringway_ipc::shm::frame::MAX_NAME_BYTES;
use ringway_ipc::{Exchange, Queue, Refusal};

const PREFIX: &str = "amq.retained.";

/// No client can declare a queue with such a name.
pub fn is_retainer_name(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl Topology {
    /// The queue that holds an exchange's retained messages, if it retains them.
    pub fn retainer(&self, exchange: ExchangeId) -> Option<QueueId> {
        self.exchanges.get(exchange.0 as usize)?.retainer
    }

    /// Fails for a queue of retained messages, which clients may not consume, bind or delete.
    pub fn check_consumable(&self, id: QueueId) -> Result<()> {
        match self.queue(id) {
            Some(Queue { name, .. }) if is_retainer_name(name) => Err(Refusal::Reserved(format!(
                "queue {name:?} holds an exchange's retained messages, and can only be purged: bind your own queue \
                 to the exchange to get them, or delete the exchange to delete the queue"
            ))),
            _ => Ok(()),
        }
    }

    /// The retainer of an exchange that is about to be added, if it asks for one.
    pub(super) fn plan_retainer(&self, vhost: VhostId, exchange: &Exchange) -> Result<Option<QueueNode>> {
        if !is_set(&exchange.arguments, RETAIN) {
            return Ok(None);
        }
        // A name that is too long is cut, and a number tells it from others that begin alike.
        let whole = format!("{PREFIX}{}", exchange.name);
        let (mut name, mut number) = (whole.clone(), self.exchanges.vacant_key());
        while name.len() > MAX_NAME_BYTES || self.vhost(vhost).queues.contains_key(name.as_str()) {
            let suffix = format!("~{number}");
            name = format!("{}{suffix}", &whole[..whole.floor_char_boundary(MAX_NAME_BYTES - suffix.len())]);
            number += 1;
        }
        self.plan_queue(vhost, Queue::new(name).transient().newest_per_key()).map(Some)
    }

    pub(super) fn add_retainer(&mut self, id: ExchangeId, retainer: QueueNode) {
        let queue = self.add_queue(retainer);
        self.exchange_node_mut(id).retainer = Some(queue);
        self.changes.push(Change::SetRetainer { id, queue });
    }
}
