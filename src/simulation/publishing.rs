//! The steps of publishers, and the checks of what they are told.

use super::lender::{Lender, SLOT_BYTES, SLOTS};
use super::letter::{Letter, MIN_BODY_BYTES};
use super::model::Commons;
use super::plan::{EXCHANGES, KEYS, MAX_BODY_BYTES, one_in, pick};
use super::publisher::{Publisher, Receipts};
use super::world::World;
use crate::router::{ClientId, HandleId};
use ringway_ipc::Refusal;
use ringway_ipc::control::{Reply, Request};
use ringway_ipc::shm::frame::{MAX_PACKED_BYTES, align};
use std::collections::BTreeSet;

const MAX_PUBLISHERS: usize = 3;

/// A connection with one publisher.
pub struct Sender {
    pub client: ClientId,
    pub ring: Publisher,
    pub lender: Option<Lender>,
    /// Its one prepared route: exchange, key and id.
    route: Option<(&'static str, &'static str, u32)>,
    /// The id of each letter that it has published, and whether that was mandatory.
    pub sent: Vec<(u32, bool)>,
    pub receipts: Receipts,
    /// The sequence numbers of the confirmed messages that must come back, and of those that have.
    pub due_back: BTreeSet<u64>,
    pub came_back: BTreeSet<u64>,
}

impl Sender {
    /// Checks the confirms that have come since the last call.
    pub fn check_receipts(&mut self, id: HandleId, commons: &mut Commons) {
        let (receipts, was_woken) = (self.ring.receipts(), self.ring.was_woken());
        let before = std::mem::replace(&mut self.receipts, receipts);
        let has_news = (receipts.confirmed, receipts.held_back) != (before.confirmed, before.held_back);
        assert!(was_woken || !has_news, "publisher {id} was not woken for {receipts:?}");
        assert!(!self.ring.returns.oversleeps(), "publisher {id} was not woken for a return");
        let confirmed = &self.sent[before.confirmed as usize..receipts.confirmed as usize];
        confirmed.last().inspect(|&&(last, _)| commons.transit.check_arrived(id, last));
        for (sequence, &(letter, is_mandatory)) in (before.confirmed + 1..).zip(confirmed) {
            let fate = &mut commons.fates[letter as usize];
            assert!(!fate.is_doomed, "letter {letter} was confirmed after the store had failed");
            fate.is_confirmed = true;
            self.due_back.extend((fate.was_refused || is_mandatory && !fate.was_routed).then_some(sequence));
        }
        assert!(receipts.returned >= self.due_back.len() as u64, "publisher {id} got a confirm before a return");
        if receipts.held_back && !before.held_back {
            commons.reach("publisher held back");
        }
    }

    pub fn take_returns(&mut self, commons: &mut Commons) {
        while let Some(returned) = self.ring.take_returned() {
            let (letter, is_mandatory) = self.sent[returned.sequence as usize - 1];
            let fate = &commons.fates[letter as usize];
            let is_due = match returned.reason {
                Refusal::Unroutable => is_mandatory && !fate.was_routed,
                Refusal::QueueFull(_) => fate.was_refused,
                _ => false,
            };
            assert!(is_due && returned.body.starts_with(&letter.to_le_bytes()), "{returned:?} came back");
            assert!(self.came_back.insert(returned.sequence), "{returned:?} came back twice");
            commons.reach("returned");
        }
    }
}

impl World {
    pub fn any_sender(&mut self) -> Option<HandleId> {
        self.random.choice(self.senders.keys().copied())
    }

    fn open_publisher(&mut self) {
        let (client, mut doorbells) = self.connect();
        let (reply, descriptors) = self.try_call(client, Request::OpenPublisher).unwrap();
        let Reply::Publisher { id, router, lap_bytes, .. } = reply else { panic!("{reply:?}") };
        let lap_bytes = pick(&mut self.random, &[64 << 10, lap_bytes as usize]);
        let budget = self.broker().fleet.budget.clone();
        let ring = Publisher::open(descriptors, doorbells.remove(router as usize), lap_bytes, budget);
        let lender = self.plan.has_loans.then(|| self.open_pool(client));
        let (route, sent, receipts, due_back, came_back) = Default::default();
        self.senders.insert(id, Sender { client, ring, lender, route, sent, receipts, due_back, came_back });
    }

    fn open_pool(&mut self, client: ClientId) -> Lender {
        let request = Request::OpenPool { slot_bytes: SLOT_BYTES as u64, slots: SLOTS };
        let (reply, descriptors) = self.try_call(client, request).unwrap();
        let Reply::Pool(id) = reply else { panic!("{reply:?}") };
        Lender::open(id, descriptors)
    }

    fn any_letter(&mut self) -> Letter {
        let (random, plan) = (&mut self.random, &self.plan);
        let longest = pick(random, &[16, 100, 1500, MAX_BODY_BYTES]);
        Letter {
            id: self.model.commons.fates.len() as u32,
            len: random.usize(MIN_BODY_BYTES..=longest),
            exchange: pick(random, &EXCHANGES),
            key: pick(random, &KEYS),
            persistent: random.u8(..100) < plan.persistent_percent,
            priority: (plan.has_properties && one_in(random, 3)).then(|| random.u8(..5)),
            ttl_ms: (plan.has_properties && one_in(random, 6)).then(|| pick(random, &[0, 5, 100, 1000])),
            deaths: Vec::new(),
        }
    }

    /// Gives `letter` the publisher's route, and returns its id. A new route frees the id of the last.
    fn prepare(&mut self, id: HandleId, letter: &mut Letter) -> u32 {
        let Sender { client, route, .. } = self.senders[&id];
        if let Some((exchange, key, route)) = route.filter(|_| !one_in(&mut self.random, 4)) {
            (letter.exchange, letter.key) = (exchange, key);
            return route;
        }
        let dropped = route.iter().map(|&(.., route)| route).collect();
        let request = Request::PrepareRoute { exchange: letter.exchange.into(), key: letter.key.into(), dropped };
        let Reply::Route(route) = self.call(client, request) else { panic!("no route") };
        self.senders.get_mut(&id).unwrap().route = Some((letter.exchange, letter.key, route));
        self.check();
        route
    }

    pub fn publish(&mut self) {
        if self.random.usize(..MAX_PUBLISHERS * 4) < MAX_PUBLISHERS - self.senders.len() {
            return self.open_publisher();
        }
        let (letter, most) = (self.any_letter(), pick(&mut self.random, &[1, 1, 1, 4, 4, 20, 20, 90]));
        let count = self.random.u32(1..=most);
        self.send(letter, count);
    }

    /// Publishes more than a link between routers holds, while one of them stalls.
    pub fn flood(&mut self) {
        let letter = Letter { len: MAX_BODY_BYTES, ..self.any_letter() };
        self.send(letter, 100);
        let stalled = self.random.usize(..self.plan.settings.routers);
        self.note(format!("router {stalled} stalls"));
        self.machine.run_without(stalled);
    }

    /// Publishes `count` like `letter`, as far as there is room.
    fn send(&mut self, mut letter: Letter, count: u32) {
        let Some(id) = self.any_sender().filter(|id| !self.senders[id].receipts.held_back) else { return };
        let route = if self.random.bool() { self.prepare(id, &mut letter) } else { 0 };
        let is_mandatory = one_in(&mut self.random, 4);
        let is_packed = route != 0 && letter.properties().is_empty() && self.random.bool();
        let is_loaned = self.plan.has_loans && !is_packed && self.random.bool();
        is_loaned.then(|| self.model.commons.reach("loan"));
        self.note(format!("publisher {id}: {count} {letter:?}, route {route}, packed {is_packed}, loaned {is_loaned}"));

        let letters = Vec::from_iter((letter.id..letter.id + count).map(|id| Letter { id, ..letter.clone() }));
        let sender = self.senders.get_mut(&id).unwrap();
        for frame in letters.chunks(if is_packed { (MAX_PACKED_BYTES / align(letter.len)).max(1) } else { 1 }) {
            if !sender.ring.append(frame, route, is_mandatory, sender.lender.as_mut().filter(|_| is_loaned)) {
                break;
            }
            sender.sent.extend(frame.iter().map(|letter| (letter.id, is_mandatory)));
            frame.iter().for_each(|letter| self.model.publish(id, letter.clone()));
        }
        sender.ring.commit();
    }

    pub fn take_returns(&mut self) {
        let Some(id) = self.any_sender() else { return };
        self.note(format!("publisher {id} takes its returns"));
        self.senders.get_mut(&id).unwrap().take_returns(&mut self.model.commons);
    }

    /// It dies with a frame that it has not committed, which must never be seen.
    pub fn close_publisher(&mut self) {
        let Some(id) = self.any_sender() else { return };
        self.note(format!("publisher {id} is killed"));
        let (letter, mut sender) = (self.any_letter(), self.senders.remove(&id).unwrap());
        sender.ring.append(&[letter], 0, false, sender.lender.as_mut());
        self.broker().disconnect(sender.client);
        self.model.commons.reach("publisher killed");
    }
}
