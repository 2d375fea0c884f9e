//! A message's way through several exchanges, and how it is explained.

use super::{Broker, keys, table};
use ringway_ipc::ExchangeType::{Direct, Fanout};
use ringway_ipc::properties::{self, without_bcc};
use ringway_ipc::shm::frame::{Metadata, flag};
use ringway_ipc::{Binding, Destination, Explanation, Properties, Refusal, Value};

fn misses(explanation: &Explanation) -> Vec<(&str, &str)> {
    let misses = explanation.hops.iter().flat_map(|hop| &hop.near_misses);
    misses.map(|miss| (&*miss.binding.routing_key, &*miss.reason)).collect()
}

#[test]
fn a_cycle_visits_each_exchange_once_and_each_queue_gets_one_copy() {
    let mut broker = Broker::new();
    ["a", "b"].into_iter().for_each(|name| broker.declare(name, Fanout, None));
    for (source, destination) in [("a", "a"), ("a", "b"), ("b", "a")] {
        broker.bind(Binding::to_exchange(source, destination, ""));
        broker.bind(Binding::to_queue(source, "q", ""));
    }
    let explanation = broker.send("a", "k");
    assert_eq!(Vec::from_iter(explanation.hops.iter().map(|hop| &hop.exchange)), ["a", "b"]);
    assert_eq!(explanation.queues, ["q"]);
}

#[test]
fn an_alternate_takes_what_no_binding_matches_while_it_exists() {
    let mut broker = Broker::new();
    broker.declare("x", Direct, Some("spare"));
    broker.bind(Binding::to_queue("x", "q", "k"));
    broker.bind(Binding::to_exchange("x", "amq.fanout", "dead end"));
    assert_eq!(broker.send("x", "other").hops[0].alternate, None);
    broker.declare("spare", Direct, Some("x"));
    broker.bind(Binding::to_queue("spare", "rest", "other"));
    broker.bind(Binding::to_queue("spare", "rest", "dead end"));
    let explanation = broker.send("x", "other");
    assert_eq!(explanation.hops[0].alternate, Some(Destination::Exchange("spare".into())));
    assert_eq!(explanation.queues, ["rest"]);
    assert_eq!(broker.send("x", "k").queues, ["q"]);
    assert!(broker.send("x", "dead end").queues.is_empty());
    assert_eq!(broker.send("x", "round and round").hops.len(), 2);
    broker.topology.delete_exchange(broker.vhost, "spare", false).unwrap();
    assert!(broker.send("x", "other").queues.is_empty());
}

#[test]
fn cc_and_bcc_keys_apply_at_every_hop() {
    let mut broker = Broker::new();
    broker.bind(Binding::to_exchange("amq.direct", "amq.topic", "hidden"));
    broker.bind(Binding::to_queue("amq.topic", "q", "copy.*"));
    let headers = table([("CC", Value::Array(vec![7.into(), "copy.1".into()])), ("BCC", keys(&["hidden"]))]);
    let explanation = broker.explain("amq.direct", "k", headers).unwrap();
    assert_eq!(explanation.hops[1].matched, [Binding::to_queue("amq.topic", "q", "copy.*")]);
    assert_eq!(explanation.queues, ["q"]);
    let refusal = broker.explain("amq.direct", "k", table([("CC", "hidden".into())])).unwrap_err();
    assert!(refusal.to_string().contains("the CC header is not an array"), "{refusal}");
}

#[test]
fn only_bcc_is_removed_from_the_headers() {
    let encode = |fields: &[(&str, Value)]| Properties::with_headers(table(fields.to_vec())).encode().unwrap();
    let (cc, other) = (("CC", keys(&["a"])), ("n", Value::from(1)));
    assert_eq!(without_bcc(&encode(&[cc.clone(), ("BCC", keys(&["b"])), other.clone()])), encode(&[cc, other]));
}

#[test]
fn an_explanation_names_just_the_bindings_that_match() {
    let mut broker = Broker::new();
    let to = |(queue, pattern)| Binding::to_queue("amq.topic", queue, pattern);
    [("z", "#"), ("a", "db.*"), ("a", "web.*"), ("a", "*.error")].into_iter().for_each(|pair| broker.bind(to(pair)));
    let explanation = broker.send("amq.topic", "db.error");
    assert_eq!(explanation.hops[0].matched, [("a", "*.error"), ("a", "db.*"), ("z", "#")].map(to));
    assert_eq!(explanation.queues, ["a", "z"]);
    assert_eq!(misses(&explanation), []);
}

#[test]
fn the_default_exchange_has_a_binding_for_each_queue() {
    let mut broker = Broker::new();
    broker.topology.declare_queue(broker.vhost, "orders".into(), 0).unwrap();
    assert_eq!(broker.send("", "orders").hops[0].matched, [Binding::to_queue("", "orders", "orders")]);
    let reason = r#"the key is "Orders", not "orders" (letter case counts)"#;
    assert_eq!(misses(&broker.send("", "Orders")), [("orders", reason)]);
}

#[test]
fn a_near_miss_names_the_header_at_fault() {
    let mut broker = Broker::new();
    broker.bind(Binding::to_queue("amq.match", "q", "").with_arguments(table([("n", 1.into())])));
    let explanation = broker.explain("amq.match", "", table([("n", "1".into())])).unwrap();
    assert_eq!(misses(&explanation), [("", r#"header "n" is the string "1", not the integer 1"#)]);
}

#[test]
fn the_nearest_miss_is_found_among_a_hundred_thousand_bindings() {
    let mut broker = Broker::new();
    (0..100_000).for_each(|n| broker.bind(Binding::to_queue("amq.topic", "q", &format!("orders.{n}.*.paid"))));
    assert_eq!(broker.send("amq.topic", "orders.73519.eu.paid").hops[0].matched.len(), 1);
    let explanation = broker.send("amq.topic", "orders.73519.eu.piad");
    assert_eq!(misses(&explanation).len(), 3);
    assert_eq!(misses(&explanation)[0], ("orders.73519.*.paid", r#"word 4 is "piad", not "paid""#));
}

#[test]
fn properties_give_the_flags_and_a_bad_expiration_is_refused() {
    let mut broker = Broker::new();
    let mut flags = |delivery_mode, expiration: Option<&str>| {
        let sent = Properties { delivery_mode, expiration: expiration.map(Into::into), ..Properties::default() };
        let (vhost, properties) = (broker.vhost, &sent.encode().unwrap());
        broker.tables().resolve(vhost, Metadata { properties, ..Metadata::default() }).map(|found| found.flags)
    };
    assert_eq!((flags(None, None), flags(Some(1), None)), (Ok(0), Ok(0)));
    assert_eq!((flags(Some(2), None), flags(None, Some("0"))), (Ok(flag::PERSISTENT), Ok(flag::EXPIRES)));
    assert_eq!(flags(Some(2), Some("315360000000")), Ok(flag::PERSISTENT | flag::EXPIRES));
    for bad in ["soon", "-1", "1.5", "", "315360000001"] {
        let refusal = *flags(None, Some(bad)).unwrap_err();
        assert!(matches!(&refusal, Refusal::Invalid(text) if text.contains(&format!("{bad:?}"))), "{refusal}");
    }
}

#[test]
fn priority_and_expiration_are_read_in_place() {
    let read = |encoded: &[u8]| (properties::priority(encoded), properties::expiration_ms(encoded));
    let sent = Properties { priority: Some(7), expiration: Some("60".into()), ..Properties::with_headers(table([])) };
    assert_eq!((read(&sent.encode().unwrap()), read(&[])), ((7, Some(60)), (0, None)));
}
