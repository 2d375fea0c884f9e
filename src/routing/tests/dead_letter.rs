//! The headers of dead letters, with the values and types that RabbitMQ 4.2.5 gave them, and where they go.

use super::{Broker, keys, table};
use crate::routing::Death::{self, Expired, MaxLen, Rejected};
use crate::routing::{DEATH_ALLOWANCE_BYTES, DeadLetter};
use crate::topology::DeadLettering;
use ringway_ipc::properties::without_bcc;
use ringway_ipc::shm::frame::{MAX_PROPERTIES_BYTES, Metadata};
use ringway_ipc::{Binding, Exchange, ExchangeType, Properties, Table, Value};

/// A message that goes from one death to the next. The clock reads 1 at the first, 2 at the second, and so on.
struct Mortal {
    letter: DeadLetter,
    deaths: u64,
}

impl Mortal {
    fn new(exchange: &str, key: &str, properties: &Properties) -> Mortal {
        let properties = &properties.encode().unwrap();
        let metadata = Metadata { exchange: exchange.as_bytes(), key: key.as_bytes(), properties }.to_vec();
        Mortal { letter: DeadLetter { metadata, queues: Vec::new(), has_bcc: false }, deaths: 0 }
    }

    /// Returns the queues that it reaches.
    fn die(&mut self, broker: &mut Broker, queue: &str, death: Death, to: (&str, Option<&str>)) -> Vec<String> {
        let (to, vhost) = (DeadLettering { exchange: to.0.into(), routing_key: to.1.map(Into::into) }, broker.vhost);
        self.deaths += 1;
        self.letter =
            broker.tables().dead_letter(vhost, queue, &to, death, self.deaths, self.metadata(), self.deaths > 1);
        let properties = self.metadata().properties;
        assert_eq!(self.letter.has_bcc, without_bcc(properties) != properties);
        assert!(properties.len() <= MAX_PROPERTIES_BYTES + DEATH_ALLOWANCE_BYTES);
        broker.names(&self.letter.queues)
    }

    fn metadata(&self) -> Metadata<'_> {
        Metadata::parse(&self.letter.metadata).unwrap()
    }

    fn seen(&self) -> Properties {
        Properties::decode(&without_bcc(self.metadata().properties)).unwrap()
    }

    fn header(&self, key: &str) -> Option<Value> {
        self.seen().headers?.get(key)
    }

    fn history(&self) -> Vec<Value> {
        let Some(Value::Array(entries)) = self.header("x-death") else { panic!("{:?}", self.seen()) };
        entries
    }
}

fn entry(count: i64, reason: &str, queue: &str, time: u64, exchange: &str, routing_keys: &[&str]) -> Value {
    Value::Table(table([
        ("count", count.into()),
        ("reason", reason.into()),
        ("queue", queue.into()),
        ("time", Value::Timestamp(time)),
        ("exchange", exchange.into()),
        ("routing-keys", keys(routing_keys)),
    ]))
}

fn with_queues<S: AsRef<str>>(names: &[S]) -> Broker {
    let mut broker = Broker::new();
    names.iter().for_each(|name| broker.bind(Binding::to_queue("amq.direct", name.as_ref(), name.as_ref())));
    broker
}

#[test]
fn a_death_is_recorded_and_the_other_properties_stay() {
    let mut broker = with_queues(&["k"]);
    let sent = Properties {
        priority: Some(3),
        app_id: Some("a".into()),
        ..Properties::with_headers(table([("h", 1.into())]))
    };
    let mut message = Mortal::new("x", "k", &sent);
    assert_eq!(message.die(&mut broker, "q", Rejected, ("amq.direct", None)), ["k"]);
    assert_eq!((message.metadata().exchange, message.metadata().key), (&b"amq.direct"[..], &b"k"[..]));
    let expected = table([
        ("h", Value::I32(1)),
        ("x-death", vec![entry(1, "rejected", "q", 1, "x", &["k"])].into()),
        ("x-first-death-exchange", "x".into()),
        ("x-first-death-queue", "q".into()),
        ("x-first-death-reason", "rejected".into()),
        ("x-last-death-exchange", "x".into()),
        ("x-last-death-queue", "q".into()),
        ("x-last-death-reason", "rejected".into()),
    ]);
    assert_eq!(message.seen().headers.unwrap().sorted(), expected);
    assert_eq!(Properties { headers: sent.headers.clone(), ..message.seen() }, sent);
}

#[test]
fn an_expiration_moves_into_the_record() {
    let mut message = Mortal::new("", "q", &Properties { expiration: Some("20".into()), ..Properties::default() });
    message.die(&mut Broker::new(), "q", Expired, ("", None));
    let [Value::Table(entry)] = &message.history()[..] else { panic!() };
    assert_eq!((entry.get("original-expiration"), message.seen().expiration), (Some("20".into()), None));
}

#[test]
fn a_retry_loop_counts_on_with_the_latest_death_first() {
    let (mut broker, mut message) = (with_queues(&["q", "wait"]), Mortal::new("", "q", &Properties::default()));
    for _ in 0..2 {
        assert_eq!(message.die(&mut broker, "q", Rejected, ("", Some("wait"))), ["wait"]);
        assert_eq!(message.die(&mut broker, "wait", Expired, ("", Some("q"))), ["q"]);
    }
    let history = [entry(2, "expired", "wait", 2, "", &["wait"]), entry(2, "rejected", "q", 1, "", &["q"])];
    assert_eq!(message.history(), history);
    assert_eq!(message.header("x-first-death-queue"), Some("q".into()));
    assert_eq!(message.header("x-last-death-queue"), Some("wait".into()));
    assert_eq!(message.seen().headers.unwrap().iter().count(), 7);
}

#[test]
fn a_publishers_own_record_is_replaced() {
    let forged = vec![entry(5, "rejected", "q", 9, "", &["q"]), entry(1, "expired", "r", 9, "", &[])];
    let headers = table([("x-death", forged.into()), ("x-first-death-queue", "r".into())]);
    let mut message = Mortal::new("", "q", &Properties::with_headers(headers));
    message.die(&mut Broker::new(), "q", Rejected, ("", None));
    assert_eq!(message.history(), [entry(1, "rejected", "q", 1, "", &["q"])]);
    assert_eq!(message.seen().headers.unwrap().iter().count(), 7);
}

#[test]
fn cc_and_bcc_keys_apply_until_a_dead_letter_key_replaces_them() {
    let mut broker = with_queues(&["b", "c", "dead", "q"]);
    let sent = Properties::with_headers(table([("CC", keys(&["c"])), ("BCC", keys(&["b"]))]));
    let mut message = Mortal::new("", "q", &sent);
    assert_eq!(message.die(&mut broker, "q", Rejected, ("", None)), ["b", "c", "q"]);
    assert_eq!(message.die(&mut broker, "b", Rejected, ("", None)), ["b", "c", "q"]);
    assert_eq!(message.die(&mut broker, "c", Rejected, ("", Some("dead"))), ["dead"]);
    assert_eq!(message.history()[0], entry(1, "rejected", "c", 3, "", &["q", "c"]));
    assert_eq!(message.die(&mut broker, "dead", Rejected, ("", None)), ["dead"]);
    assert_eq!(message.history()[0], entry(1, "rejected", "dead", 4, "", &["dead"]));
    assert_eq!((message.header("CC"), message.header("BCC")), (Some(keys(&["c"])), None));
}

#[test]
fn a_cycle_with_no_rejection_is_cut_and_other_queues_are_still_reached() {
    let (mut broker, mut message) = (Broker::new(), Mortal::new("", "a", &Properties::default()));
    ["a", "b", "c"].into_iter().for_each(|queue| broker.bind(Binding::to_queue("amq.fanout", queue, "")));
    assert_eq!(message.die(&mut broker, "a", Expired, ("amq.fanout", None)), ["b", "c"]);
    assert_eq!(message.die(&mut broker, "b", MaxLen, ("amq.fanout", None)), ["c"]);
    assert_eq!(message.die(&mut broker, "c", Rejected, ("amq.fanout", None)), ["a", "b", "c"]);
    assert_eq!(message.die(&mut broker, "a", Expired, ("amq.fanout", None)), ["b", "c"]);
}

#[test]
fn a_dead_letter_may_enter_an_internal_exchange_and_its_headers_can_be_matched() {
    let (mut broker, mut message) = (Broker::new(), Mortal::new("", "q", &Properties::default()));
    assert!(message.die(&mut broker, "q", Rejected, ("x", None)).is_empty());
    let exchange = Exchange { internal: true, ..Exchange::new("x", ExchangeType::Headers) };
    broker.topology.declare_exchange(broker.vhost, exchange).unwrap();
    for reason in ["maxlen", "rejected"] {
        let wanted = table([("x-match", "all-with-x".into()), ("x-last-death-reason", reason.into())]);
        broker.bind(Binding::to_queue("x", reason, "").with_arguments(wanted));
    }
    assert_eq!(message.die(&mut broker, "q", MaxLen, ("x", None)), ["maxlen"]);
}

/// Properties of the greatest size, with these headers among them.
fn largest(headers: Table) -> Properties {
    let filled = |len| Properties::with_headers(headers.clone().with("fill", "f".repeat(len)).unwrap());
    filled(MAX_PROPERTIES_BYTES - filled(0).encode().unwrap().len())
}

#[test]
fn the_largest_message_loses_old_entries_and_a_cycle_of_them_still_ends() {
    let names = Vec::from_iter((0..8).map(|index| index.to_string().repeat(255)));
    let mut broker = with_queues(&names);
    let mut message = Mortal::new(&names[0], &names[0], &largest(Table::new()));
    let mut step = |index: usize, death| {
        let reached = message.die(&mut broker, &names[index % 8], death, ("", Some(&names[(index + 1) % 8])));
        let [Value::Table(latest), older @ ..] = &message.history()[..] else { panic!() };
        assert_eq!((latest.get("queue"), older.len() < 7), (Some(names[index % 8].as_str().into()), true));
        reached.len()
    };
    assert!((0..200).all(|index| step(index, if index % 50 == 49 { Rejected } else { Expired }) == 1));
    assert!((200..400).any(|index| step(index, Expired) == 0));
}

#[test]
fn cc_keys_that_do_not_fit_in_the_record_still_route() {
    let copies = Vec::from_iter((0..10_000).map(|index| Value::from(index.to_string())));
    let mut message = Mortal::new("", "q", &largest(table([("CC", copies.into())])));
    assert_eq!(message.die(&mut with_queues(&["9999"]), "q", Expired, ("", None)), ["9999"]);
    assert_eq!(message.history().len(), 1);
}
