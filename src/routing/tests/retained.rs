//! Exchanges that retain messages.

use super::{Broker, keys, table};
use crate::routing::Sieve;
use crate::topology::{Edge, QueueId, Target};
use ringway_ipc::ExchangeType::{Direct, Fanout, Headers, Topic};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{Binding, Exchange, Properties};

#[test]
fn all_that_visits_the_exchange_is_retained_and_the_alternate_still_takes_the_rest() {
    let mut broker = Broker::new();
    let arguments = table([("alternate-exchange", "amq.fanout".into())]);
    broker.topology.declare_exchange(broker.vhost, Exchange { arguments, ..("x", Topic).into() }.retaining()).unwrap();
    broker.bind(Binding::to_queue("x", "q", "a.*"));
    broker.bind(Binding::to_queue("amq.fanout", "rest", ""));
    broker.bind(Binding::to_exchange("amq.direct", "x", "a.b"));
    assert_eq!(broker.send("x", "a.b").queues, ["amq.retained.x", "q"]);
    assert_eq!(broker.send("amq.direct", "a.b").queues, ["amq.retained.x", "q"]);
    assert_eq!(broker.send("x", "b").queues, ["amq.retained.x", "rest"]);
    let by_name = broker.send("", "amq.retained.x");
    assert!(by_name.queues.is_empty() && by_name.hops[0].matched.is_empty());
    broker.topology.delete_exchange(broker.vhost, "x", false).unwrap();
    broker.declare("x", Topic, None);
    assert!(broker.send("x", "a.b").queues.is_empty());
}

#[test]
fn a_message_that_is_only_retained_is_explained_with_its_near_misses() {
    let mut broker = Broker::new();
    broker.topology.declare_exchange(broker.vhost, Exchange::new("x", Direct).retaining()).unwrap();
    broker.bind(Binding::to_queue("x", "q", "price"));
    let explanation = broker.send("x", "prices");
    assert_eq!(explanation.queues, ["amq.retained.x"]);
    assert_eq!((explanation.hops[0].matched.len(), explanation.hops[0].near_misses.len()), (0, 1));
}

#[test]
fn a_sieve_matches_as_the_exchange_would() {
    let messages = [("a.b", table([])), ("c", table([("n", 1.into())])), ("c", table([("BCC", keys(&["a.*"]))]))];
    let messages = messages.map(|(key, headers)| (key, Properties::with_headers(headers).encode().unwrap()));
    for (kind, expected) in [
        (Direct, [false, false, true]),
        (Topic, [true, false, true]),
        (Fanout, [true; 3]),
        (Headers, [false, true, false]),
    ] {
        let mut broker = Broker::new();
        broker.declare("x", kind, None);
        let (source, queue) = (broker.topology.exchange_id(broker.vhost, "x").unwrap(), QueueId(u32::MAX));
        let edge =
            Edge { source, target: Target::Queue(queue), key: "a.*".into(), arguments: table([("n", 1.into())]) };
        let mut sieve = Sieve::new(source, kind, queue, &[&edge]);
        let matches = |(key, properties): &(&str, Vec<u8>)| {
            sieve.matches(Metadata { exchange: b"x", key: key.as_bytes(), properties }, broker.tables())
        };
        assert_eq!(messages.each_ref().map(matches), expected, "{kind}");
    }
}
