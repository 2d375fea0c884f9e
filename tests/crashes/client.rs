//! The publishers and consumers. Each is this binary, run again with a [`Plan`].

use crate::body::{self, MessageId};
use crate::common::{PATIENCE, eventually};
use crate::doom::{self, Doom, Point};
use crate::journal::{Event, Journal};
use crate::rig::{EXCHANGE, QUEUES, Readers};
use fastrand::Rng;
use ringway_ipc::{
    Connection, ConsumeOptions, Envelope, Error, ExchangeType, Message, Outcome, Publisher, Queue, Refusal, Result, Tag,
};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const PLAN_VARIABLE: &str = "RINGWAY_TEST_PLAN";
pub const ARGUMENTS: [&str; 4] = ["--exact", "client::process", "--ignored", "--nocapture"];

#[derive(Clone, Copy, PartialEq, Debug, Serialize, Deserialize)]
pub enum Role {
    Publisher,
    /// Of the queue at this place in [`QUEUES`].
    Consumer(usize),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub id: u32,
    pub role: Role,
    pub seed: u64,
    pub doom: Option<Doom>,
    /// If so, it reconnects, and all that it publishes is persistent.
    pub daemon_dies: bool,
}

#[test]
#[ignore = "the other tests run this as their clients"]
fn process() {
    let Ok(plan) = std::env::var(PLAN_VARIABLE) else { return };
    let plan: Plan = serde_json::from_str(&plan).unwrap();
    let client = Client { plan, random: Rng::with_seed(plan.seed), journal: Journal::inherited(plan.id), handled: 0 };
    panic!("{plan:?} ended with {:?}", client.run());
}

struct Client {
    plan: Plan,
    random: Rng,
    journal: Journal,
    handled: u32,
}

impl Client {
    fn run(mut self) -> Result<()> {
        self.reach(Point::Connecting);
        let ringway = self.connect()?;
        self.reach(Point::Declaring);
        ringway.declare_exchange((EXCHANGE, ExchangeType::Fanout))?;
        let own = ringway.declare_queue(Queue::temporary().max_length(10))?.name;
        if self.plan.doom.is_some() {
            ringway.bind((EXCHANGE, &*own, ""))?;
        }
        self.reach(Point::Opening);
        match self.plan.role {
            Role::Publisher => self.publish(&ringway),
            Role::Consumer(queue) => loop {
                let (name, readers) = (QUEUES[queue].name, QUEUES[queue].readers);
                let prefetch = [None, None, Some(7), Some(300)][self.random.usize(..4)];
                let options = ConsumeOptions { prefetch, exclusive: readers == Readers::One, ..Default::default() };
                let outcome = match readers == Readers::Rejecting || self.random.bool() {
                    true => self.consume_explicitly(&ringway, name, options, readers),
                    false => self.consume_in_order(&ringway, name, options),
                };
                // The daemon may not have seen the last consumer die yet.
                if !matches!(outcome, Err(Error::Refused(Refusal::InUse(_)))) {
                    return outcome;
                }
            },
        }
    }

    fn connect(&self) -> Result<Connection> {
        let options = Connection::options().name(self.plan.id.to_string());
        if !self.plan.daemon_dies {
            return options.open();
        }
        let (options, mut outcome) = (options.reconnect(PATIENCE), Err(Error::Disconnected));
        eventually("a daemon answers", || {
            outcome = options.open();
            !matches!(outcome, Err(Error::NoDaemon { .. } | Error::Disconnected))
        });
        outcome
    }

    fn reach(&self, point: Point) {
        self.journal.note([Event::Reached(point)]);
        if let Some(Doom::After(fatal, delay)) = self.plan.doom
            && fatal == point
        {
            doom::die_after(delay);
        }
    }

    fn mid_message(&mut self) {
        if matches!(self.plan.doom, Some(Doom::MidMessage(count)) if count <= self.handled) {
            self.reach(Point::MidMessage);
            doom::die();
        }
        self.handled += 1;
    }

    fn publish(&mut self, ringway: &Connection) -> Result<()> {
        let (mut publisher, route) = (ringway.publisher()?, ringway.prepare(EXCHANGE, "prepared")?);
        publisher.set_timeout(Duration::MAX);
        let window = 1 << self.random.u8(3..10);
        self.reach(Point::Working);
        loop {
            let to = if self.random.bool() { Envelope::from(&route) } else { Envelope::new(EXCHANGE, "named") };
            let to = if self.plan.daemon_dies || self.random.bool() { to.persistent() } else { to };
            let confirmed = self.publish_some(&mut publisher, to).and_then(|()| {
                self.journal.note([Event::Committed(publisher.published() as u32)]);
                publisher.wait_for_confirms_up_to(publisher.published().saturating_sub(window))?;
                publisher.poll_confirms()
            });
            match confirmed {
                Err(Error::Unconfirmed { sequences }) => {
                    self.journal.note(sequences.map(|sequence| Event::InDoubt(sequence as u32)))
                }
                confirmed => self.journal.note([Event::Confirmed(confirmed? as u32)]),
            }
        }
    }

    fn publish_some(&mut self, publisher: &mut Publisher, to: Envelope<'_>) -> Result<()> {
        let (mut sequence, lends) = (publisher.published() as u32, self.random.u8(..25) == 0);
        let len = if lends { self.random.usize(20 << 10..150 << 10) } else { body::random_len(&mut self.random) };
        let (way, count) = (self.random.u8(..4), self.random.usize(1..20));
        let mut write = |body: &mut [u8]| {
            sequence += 1;
            body[..len / 2].fill(0xff);
            self.mid_message();
            body::fill(body, MessageId { publisher: self.plan.id, sequence });
            self.journal.note([Event::Committing(sequence)]);
        };
        let mut claim = |publisher: &mut Publisher| {
            let mut claim = publisher.claim(to, len)?;
            write(claim.body());
            claim.commit();
            Ok(())
        };
        match way {
            _ if lends => {
                let mut loan = publisher.loan(len)?;
                write(&mut loan);
                publisher.publish_loan(to, loan).map_err(|unpublished| unpublished.error)
            }
            0 if len < 4096 => publisher.publish_many(to, len, count, write),
            1 if len < 4096 => {
                let mut batch = publisher.batch();
                (0..count).try_for_each(|_| claim(&mut batch))
            }
            _ if way == 2 || len > 4 << 20 => {
                let mut body = vec![0; len];
                write(&mut body);
                publisher.publish(to, body)
            }
            _ => claim(publisher),
        }
    }

    fn receive(&mut self, message: Message<'_>) -> MessageId {
        // SAFETY: No publisher here writes to a loan that it has published.
        #[allow(unsafe_code)]
        let body = if self.random.bool() { unsafe { message.body_in_place() } } else { message.body() };
        let Some(id) = body::identify(body) else {
            self.journal.note([Event::Torn]);
            panic!("a message of {} bytes is torn", body.len());
        };
        self.journal.note([if message.redelivered() { Event::Redelivered(id) } else { Event::Received(id) }]);
        if message.is_loaned() {
            // Its publisher gets a chance to use the buffer again, were it given back too soon.
            std::thread::yield_now();
            self.journal.note([if body::identify(body) == Some(id) { Event::ReadLoan } else { Event::Torn }]);
        }
        self.mid_message();
        id
    }

    fn settle(&self, ids: &[MessageId], settle: impl FnOnce() -> Result<()>) -> Result<()> {
        self.journal.note(ids.iter().copied().map(Event::Settling));
        self.unless_stale(settle())?;
        self.journal.note(ids.iter().copied().map(Event::Settled));
        Ok(())
    }

    fn unless_stale(&self, verdict: Result<()>) -> Result<()> {
        match verdict {
            Err(Error::StaleTag(_) | Error::Disconnected) if self.plan.daemon_dies => Ok(()),
            verdict => verdict,
        }
    }

    fn consume_in_order(&mut self, ringway: &Connection, queue: &str, options: ConsumeOptions) -> Result<()> {
        let mut consumer = ringway.consume_with(queue, options)?;
        self.reach(Point::Working);
        loop {
            let mut ids = Vec::new();
            if self.random.bool() {
                ids.push(self.receive(consumer.recv()?.message()));
            } else {
                consumer.try_recv_many(self.random.usize(1..100), |message| ids.push(self.receive(message)))?;
            }
            self.settle(&ids, || {
                consumer.ack();
                Ok(())
            })?;
        }
    }

    fn consume_explicitly(
        &mut self,
        ringway: &Connection,
        queue: &str,
        options: ConsumeOptions,
        readers: Readers,
    ) -> Result<()> {
        let mut consumer = ringway.consume_explicit(queue, options)?;
        let outcome = if readers == Readers::Rejecting { Outcome::Reject } else { Outcome::Ack };
        let mut held: Vec<(Tag, MessageId)> = Vec::new();
        self.reach(Point::Working);
        loop {
            if held.is_empty() {
                consumer.wait(PATIENCE)?;
            }
            let most = self.random.usize(..10);
            consumer.try_recv_many(most, |delivery| held.push((delivery.tag(), self.receive(delivery.message()))))?;
            let Some(chosen) = self.random.choice(0..held.len()) else { continue };
            let tag = held[chosen].0;
            match self.random.u8(..10) {
                0..3 => {
                    let ids = Vec::from_iter(held.drain(..=chosen).map(|(_, id)| id));
                    self.settle(&ids, || consumer.settle_through(tag, outcome))?;
                }
                3 if readers != Readers::One => self.unless_stale(consumer.requeue(held.remove(chosen).0))?,
                _ => self.settle(&[held.remove(chosen).1], || consumer.settle(tag, outcome))?,
            }
        }
    }
}
