//! The steps of consumers and getters.

use super::consumer::Consumer;
use super::letter::Letter;
use super::model::{Holder, Standing};
use super::plan::{QUEUES, one_in, pick};
use super::world::World;
use crate::queue::Terms;
use crate::router::{ClientId, HandleId};
use ringway_ipc::control::{Mode, Reply, Request};
use ringway_ipc::shm::frame::flag;
use ringway_ipc::shm::verdicts::Verdict;
use ringway_ipc::{ConsumeOptions, Outcome};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

const MAX_CONSUMERS: usize = 7;

/// A connection with one consumer or getter.
pub struct Subscriber {
    pub client: ClientId,
    pub queue: usize,
    pub ring: Consumer,
    mode: Mode,
    /// The tags that it has read, and given no verdict on.
    open: BTreeSet<u64>,
}

impl Subscriber {
    fn judge(&mut self, verdict @ Verdict { tag, and_earlier, .. }: Verdict) {
        self.open.retain(|&open| open > tag || open < tag && !and_earlier);
        self.ring.judge(verdict);
    }
}

impl World {
    fn any_subscriber(&mut self, is_fit: impl Fn(Mode) -> bool) -> Option<HandleId> {
        let fit = self.subscribers.iter().filter(|(_, subscriber)| is_fit(subscriber.mode));
        self.random.choice(Vec::from_iter(fit.map(|(&id, _)| id)))
    }

    pub fn attach(&mut self) {
        let Some(queue) = self.any_queue().filter(|_| self.subscribers.len() < MAX_CONSUMERS) else { return };
        let mode =
            pick(&mut self.random, &[Mode::InOrder, Mode::InOrder, Mode::Explicit, Mode::Explicit, Mode::Getter]);
        let prefetch = (mode != Mode::Getter && self.random.bool()).then(|| pick(&mut self.random, &[1, 3, 20, 200]));
        let priority = pick(&mut self.random, &[0, 0, 0, 1]);
        self.subscribe(queue, Terms { mode, options: ConsumeOptions { prefetch, priority, exclusive: false } });
    }

    pub fn subscribe(&mut self, queue: usize, terms @ Terms { mode, options }: Terms) {
        let (client, mut doorbells) = self.connect();
        let request = Request::OpenConsumer { queue: QUEUES[queue].into(), options, mode };
        let (reply, descriptors) = self.try_call(client, request).unwrap();
        let Reply::Consumer { id, router, .. } = reply else { panic!("{reply:?}") };
        let budget = self.broker().fleet.budget.clone();
        let ring = Consumer::open(descriptors.into_iter(), doorbells.remove(router as usize), budget);
        self.subscribers.insert(id, Subscriber { client, queue, ring, mode, open: BTreeSet::new() });
        self.model.queues.get_mut(&queue).unwrap().holders.insert(id, Holder::new(terms));
    }

    pub fn receive(&mut self) {
        let Some(id) = self.any_subscriber(|mode| mode != Mode::Getter) else { return };
        let most = pick(&mut self.random, &[1, 3, 20, usize::MAX]);
        let count = self.read(id, most);
        self.note(format!("consumer {id} reads {count}"));
    }

    /// Returns how many messages it read.
    pub fn read(&mut self, id: HandleId, most: usize) -> usize {
        let subscriber = self.subscribers.get_mut(&id).unwrap();
        let queue = self.model.queues.get_mut(&subscriber.queue).unwrap();
        let (holder, mut count) = (queue.holders.get_mut(&id).unwrap(), 0);
        while count < most
            && let Some((tag, is_superseded)) = subscriber.ring.receive(|parcel, is_superseded| {
                let letter = Letter::read(parcel).next().unwrap();
                (holder.read(&letter, parcel.has(flag::REDELIVERED), is_superseded), is_superseded)
            })
        {
            count += 1;
            subscriber.open.extend((subscriber.mode != Mode::InOrder).then_some(tag));
            if is_superseded && subscriber.mode != Mode::Getter {
                subscriber.ring.signals().skipped.0.fetch_add(1, Relaxed);
                queue.skipped += 1;
                self.model.commons.reach("skipped");
                if subscriber.mode == Mode::Explicit {
                    subscriber.judge(Verdict { tag, and_earlier: false, outcome: Outcome::Ack });
                }
            }
        }
        if subscriber.mode != Mode::InOrder {
            subscriber.ring.release();
        }
        count
    }

    pub fn settle(&mut self) {
        let Some(id) = self.any_subscriber(|_| true) else { return };
        if self.subscribers[&id].mode == Mode::InOrder {
            self.note(format!("consumer {id} settles what it has read"));
            return self.release(id);
        }
        for _ in 0..self.random.usize(1..8) {
            let subscriber = self.subscribers.get_mut(&id).unwrap();
            let Some(&tag) = self.random.choice(&subscriber.open) else { return };
            let outcome = pick(&mut self.random, &[Outcome::Ack, Outcome::Ack, Outcome::Requeue, Outcome::Reject]);
            let verdict = Verdict { tag, and_earlier: one_in(&mut self.random, 4), outcome };
            subscriber.judge(verdict);
            self.note(format!("consumer {id}: {verdict:?}"));
        }
    }

    pub fn release(&mut self, id: HandleId) {
        self.subscribers.get_mut(&id).unwrap().ring.release();
        let holder = self.model.holder(id);
        holder.released = holder.read;
    }

    pub fn get(&mut self) {
        let Some(id) = self.any_subscriber(|mode| mode == Mode::Getter) else { return };
        let Subscriber { client, queue: index, .. } = self.subscribers[&id];
        let queue = self.model.queues.get_mut(&index).unwrap();
        queue.ran_empty = queue.ready.is_empty();
        self.model.holder(id).standing = Standing::Getting;
        let Reply::Got(left) = self.call(client, Request::Get(id)) else { panic!("no answer to a get") };
        self.check();
        self.model.holder(id).standing = Standing::Passive;
        assert_eq!(self.read(id, usize::MAX), left.iter().len(), "the messages in a getter's ring");
        let may_be_empty = self.model.queues[&index].ran_empty || self.model.commons.has_store_failed;
        assert!(left.is_some() || may_be_empty, "a get found nothing in {}", QUEUES[index]);
        self.model.commons.reach(if left.is_some() { "got" } else { "got nothing" });
    }

    pub fn cancel(&mut self) {
        let Some(id) = self.any_subscriber(|mode| mode != Mode::Getter) else { return };
        if self.model.holder(id).standing == Standing::Subscribed {
            self.model.holder(id).standing = Standing::Leaving;
            self.call(self.subscribers[&id].client, Request::Cancel(id));
            self.follow();
            self.model.holder(id).standing = Standing::Passive;
        }
    }

    pub fn close_consumer(&mut self) {
        let Some(id) = self.any_subscriber(|_| true) else { return };
        let is_killed = self.random.bool();
        self.unsubscribe(id, is_killed);
    }

    pub fn unsubscribe(&mut self, id: HandleId, is_killed: bool) {
        let (Subscriber { client, ring, .. }, holder) = (self.subscribers.remove(&id).unwrap(), self.model.holder(id));
        (holder.standing, holder.is_killed) = (Standing::Leaving, is_killed);
        if !is_killed {
            self.call(client, Request::CloseConsumer { id, unseen_from: Some(ring.reader.position()) });
        }
        self.note(format!("consumer {id} disconnects"));
        self.broker().disconnect(client);
    }
}
