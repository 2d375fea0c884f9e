//! What must hold after every step, whenever the daemon is at rest, and at the end.

use super::lender::Lender;
use super::model::Queue;
use super::plan::one_in;
use super::world::World;
use crate::queue::Terms;
use crate::store::Disk;
use crate::topology::Overflow;
use ringway_ipc::control::Mode;
use ringway_ipc::{Fullness, QueueCounts};
use std::iter::repeat;

impl World {
    pub fn check(&mut self) {
        self.follow();
        for (index, counts) in self.tallies() {
            check_counts(&self.model.queues[&index], counts);
            let commons = &mut self.model.commons;
            (counts.disk_bytes > 0).then(|| commons.reach("backlog on disk"));
            counts.full.inspect(|full| commons.reach(full.as_str()));
        }
        self.check_receipts();
        for (queue, &letter) in self.model.queues.values().flat_map(|queue| repeat(queue).zip(&queue.blocked)) {
            assert!(!self.model.commons.fates[letter as usize].is_confirmed, "{} did not block {letter}", queue.name());
        }
        self.senders.values_mut().flat_map(|sender| &mut sender.lender).for_each(Lender::collect);
        self.broker().fleet.budget.loans.sweep();
        for (id, subscriber) in &self.subscribers {
            assert!(!subscriber.ring.oversleeps(), "consumer {id} was not woken for a message");
        }
        self.faults.1.try_recv().expect_err("a router took a ring for corrupt");
        if let Some(failure) = self.broker().storage.status.failure() {
            assert!(failure.contains("simulated fault"), "the store failed by itself: {failure}");
            self.model.commons.has_store_failed = true;
            self.model.commons.reach("store failed");
        }
    }

    pub fn check_receipts(&mut self) {
        self.senders.iter_mut().for_each(|(&id, sender)| sender.check_receipts(id, &mut self.model.commons));
    }

    /// The daemon's counts for each of the model's queues.
    fn tallies(&self) -> Vec<(usize, QueueCounts)> {
        let tallies = self.machine.tallies();
        assert_eq!(tallies.len(), self.model.queues.len(), "the number of queues");
        let counts = |queue: &Queue| tallies.iter().find(|(identity, _)| Some(identity.id) == queue.id).unwrap().1;
        self.model.queues.iter().map(|(&index, queue)| (index, counts(queue))).collect()
    }

    /// Lets the daemon work until it sleeps, and checks that it has left nothing undone.
    pub fn rest(&mut self) {
        self.note("the daemon runs until it sleeps".into());
        while !self.machine.is_at_rest_after_a_round() {
            if self.broker().storage.status.failure().is_some() {
                return self.check();
            }
        }
        assert!(!self.machine.has_overslept(), "a router sleeps, and has work");
        self.check();
        self.model.commons.transit.rest();
        self.model.queues.values_mut().for_each(|queue| queue.has_new_rules = false);
        if self.model.commons.has_store_failed {
            return;
        }
        let (tallies, is_disk_low) = (self.tallies(), self.broker().storage.status.is_low());
        tallies.iter().for_each(|&(index, counts)| self.check_at_rest(&self.model.queues[&index], counts));
        if !is_disk_low {
            self.model.note_all_written();
        }
        for (id, sender) in self.senders.iter().filter(|_| tallies.iter().all(|(_, counts)| counts.full.is_none())) {
            assert!(!sender.receipts.held_back, "publisher {id} is held back, and no queue is full");
            let is_confirmed = sender.receipts.confirmed == sender.sent.len() as u64;
            assert!(is_confirmed || is_disk_low, "publisher {id} still waits for confirms");
        }
    }

    fn check_at_rest(&self, queue: &Queue, counts: QueueCounts) {
        let (name, overflow, is_over_limit) = (queue.name(), queue.rules.overflow, queue.is_over_limit(None));
        assert!(!(is_over_limit && overflow == Overflow::DropHead), "{name} stays over its limit");
        assert_eq!(counts.full == Some(Fullness::Limit), queue.blocks(), "{name} blocks");
        assert!(queue.overdue(self.model.commons.now_ms).is_none(), "{name} keeps a message that has expired");
        for (&id, holder) in &queue.holders {
            let is_waiting = queue.is_active(id) && holder.has_credit() && self.subscribers[&id].ring.is_idle();
            assert!(!is_waiting || queue.ready.is_empty(), "{name} has messages, and consumer {id} waits");
        }
    }

    /// Consumes everything, and checks that nothing is left anywhere.
    pub fn drain(&mut self) {
        self.machine.disk.set_capacity(u64::MAX);
        // No further fault strikes, and the store hears of one that struck the control thread.
        self.machine.disk.kill();
        self.rest();
        if self.model.commons.has_store_failed || one_in(&mut self.random, 4) {
            self.restart();
            self.check();
        }
        while let Some(&id) = self.subscribers.keys().next() {
            self.unsubscribe(id, false);
            self.check();
        }
        for queue in Vec::from_iter(self.model.queues.keys().copied()) {
            self.subscribe(queue, Terms { mode: Mode::InOrder, options: Default::default() });
            self.check();
        }
        while self.drain_rings() {}

        for (index, counts) in self.tallies() {
            let queue = &self.model.queues[&index];
            assert!(queue.ready.is_empty() && counts.full.is_none(), "{} is stuck: {counts:?}", queue.name());
        }
        for (id, sender) in &self.senders {
            assert_eq!(sender.receipts.confirmed, sender.sent.len() as u64, "the confirms of publisher {id}");
            assert_eq!(sender.came_back, sender.due_back, "the returns of publisher {id}");
            assert!(sender.lender.iter().all(Lender::has_all_slots), "publisher {id} has lost a slot");
        }
        assert_eq!(self.broker().fleet.budget.used_bytes(), 0, "the memory of empty queues");
        assert_eq!(self.broker().storage.status.pending_bytes(), 0, "the memory of an idle store");
        let files = self.machine.disk.list().unwrap();
        assert!(!files.iter().any(|name| name.starts_with("queue-")), "empty queues keep files: {files:?}");
    }

    /// Returns whether any client had anything to read.
    fn drain_rings(&mut self) -> bool {
        self.machine.turns.set(0);
        self.rest();
        let mut has_read = false;
        for id in Vec::from_iter(self.subscribers.keys().copied()) {
            has_read |= !self.subscribers[&id].ring.is_idle();
            self.read(id, usize::MAX);
            self.release(id);
        }
        for sender in self.senders.values_mut() {
            has_read |= !sender.ring.returns.is_idle();
            sender.take_returns(&mut self.model.commons);
        }
        has_read
    }
}

/// The daemon's counts add up, and are the model's.
fn check_counts(queue: &Queue, counts: QueueCounts) {
    assert_eq!(counts.routed, counts.settled + counts.ready + counts.in_flight + counts.dropped(), "{counts:?}");
    // The daemon learns only later that a message which a consumer settled was skipped.
    let skipped = counts.superseded.saturating_sub(queue.counts.superseded).min(queue.skipped);
    let expected = QueueCounts {
        ready: queue.ready.len() as u64,
        in_flight: queue.holders.values().map(|holder| holder.held.len() as u64).sum(),
        settled: queue.counts.settled - skipped,
        superseded: queue.counts.superseded + skipped,
        ..queue.counts
    };
    let counts = QueueCounts { consumers: 0, backlog_bytes: 0, disk_bytes: 0, full: None, ..counts };
    assert_eq!(counts, expected, "the counts of {}, and the model's", queue.name());
}
