//! The steps that change the topology, or purge.

use super::model::{Binding, Due, Ending, Queue, Source};
use super::plan::{EXCHANGES, KEYS, QUEUES, any_policy, one_in, pick, queue_named};
use super::world::World;
use crate::topology::DEFAULT_VHOST;
use ringway_ipc::control::{Reply, Request};
use ringway_ipc::shm::signals::notice;
use ringway_ipc::{DeleteIf, Refusal};
use serde_json::json;

impl World {
    pub fn any_queue(&mut self) -> Option<usize> {
        self.random.choice(self.model.queues.keys().copied())
    }

    /// Makes a call that changes `bindings`, on a publisher's connection or on one of its own.
    /// Gives no reply if the change holds but could not be stored.
    fn change(&mut self, bindings: &[Binding], request: Request) -> Option<Reply> {
        let caller = self.any_sender().filter(|_| self.random.bool());
        let client = caller.map(|id| self.senders[&id].client).unwrap_or_else(|| self.connect().0);
        for &binding in bindings {
            self.model.commons.transit.unsettle(binding, caller.map(Source::Publisher));
        }
        let outcome = self.try_call(client, request);
        if caller.is_none() {
            self.broker().disconnect(client);
        }
        self.follow();
        match outcome {
            Err(Refusal::Resources(_)) if self.is_disk_troubled => None,
            outcome => Some(outcome.unwrap().0),
        }
    }

    /// Tells the model the ids that the daemon has given its queues, and what policies make of their rules.
    pub fn identify_queues(&mut self) {
        for (identity, _) in self.machine.tallies() {
            let queue = self.model.queues.get_mut(&queue_named(&identity.name)).unwrap();
            (queue.id, queue.store_id) = (Some(identity.id), identity.store_id);
            let topology = &self.broker.as_ref().unwrap().topology;
            if topology.queue_policies(identity.id).0.is_some() {
                queue.rules = (**topology.queue_rules(identity.id)).clone();
            }
        }
    }

    pub fn declare_queue(&mut self) {
        let Some(index) = (0..self.plan.queues.len()).find(|index| !self.model.queues.contains_key(index)) else {
            return;
        };
        let plan = self.plan.queues[index].clone();
        self.change(&[], Request::DeclareQueue(plan.declaration(QUEUES[index])));
        self.model.queues.insert(index, Queue::new(index, 0, plan));
        self.identify_queues();
        (0..4).for_each(|_| self.set_binding(index, true));
    }

    pub fn bind_or_unbind(&mut self) {
        let Some(queue) = self.any_queue() else { return };
        let binds = self.random.bool();
        self.set_binding(queue, binds);
    }

    fn any_binding(&mut self, queue: usize) -> Binding {
        (pick(&mut self.random, &EXCHANGES), pick(&mut self.random, &KEYS), queue)
    }

    fn set_binding(&mut self, queue: usize, binds: bool) {
        let binding @ (exchange, key, _) = self.any_binding(queue);
        if self.model.commons.transit.bindings.contains_key(&binding) != binds {
            let request = if binds { Request::Bind } else { Request::Unbind };
            self.change(&[binding], request((exchange, QUEUES[queue], key).into()));
            self.model.commons.transit.bindings.remove(&binding);
            self.model.commons.transit.bindings.extend(binds.then_some((binding, Due::Yes)));
        }
    }

    /// Replaces the policy of one queue and adds a binding, while messages come and go.
    pub fn set_policy(&mut self) {
        let Some(queue) = self.any_queue().filter(|_| self.plan.has_policies) else { return };
        let (name, definition) = (QUEUES[queue], any_policy(&mut self.random));
        let policy = json!({ "name": name, "pattern": name, "apply-to": "queues", "definition": definition });
        let binding @ (exchange, key, bound) = self.any_queue().map(|bound| self.any_binding(bound)).unwrap();
        let entry = json!({ "source": exchange, "destination": QUEUES[bound], "destination_type": "queue", "routing_key": key });
        let json = json!({ "policies": [policy], "bindings": [entry] }).to_string();
        self.model.commons.transit.imported = Some(binding);
        self.change(&[binding], Request::Import { json, vhost: DEFAULT_VHOST.into(), strict: false });
        self.model.commons.transit.complete_import();
        self.model.queues[&queue].has_new_rules.then(|| self.model.commons.reach("new rules"));
    }

    pub fn purge(&mut self) {
        let Some(queue) = self.any_queue() else { return };
        let reply = self.change(&[], Request::Purge(QUEUES[queue].into()));
        let count = self.model.commons.durability.purged.len() as u64;
        assert!(matches!(reply, Some(Reply::Count(purged)) if purged == count), "{reply:?} for a purge of {count}");
        if !self.is_disk_troubled {
            self.model.note_purge_synced();
        }
        self.model.commons.reach("purged");
        if count > 0 && one_in(&mut self.random, 3) {
            self.check();
            self.restart_after(Ending::PowerCut);
        }
    }

    pub fn delete_queue(&mut self) {
        let Some(index) = self.any_queue() else { return };
        let bound = self.model.commons.transit.bindings.keys().copied().filter(|&(.., queue)| queue == index);
        let request = Request::DeleteQueue(QUEUES[index].into(), DeleteIf::default());
        let reply = self.change(&Vec::from_iter(bound), request);
        self.model.commons.transit.remove_queue(index);
        let queue = self.model.queues.remove(&index).unwrap();
        if let Some(Reply::Count(dropped)) = reply {
            assert_eq!(dropped, queue.ready.len() as u64, "the messages that went with {}", queue.name());
        }
        for id in queue.holders.keys() {
            let subscriber = self.subscribers.remove(id).unwrap();
            assert_ne!(subscriber.ring.signals().notices() & notice::QUEUE_DELETED, 0, "consumer {id} was not told");
            self.broker().disconnect(subscriber.client);
        }
        self.model.commons.reach("deleted");
    }
}
