//! Exchanges that retain the last message of each key, and queues that bind to them late.

use crate::common::{Daemon, counts, drain, drain_text, eventually, receive};
use ringway_ipc::{Binding, Connection, Envelope, Exchange, ExchangeType, Properties, Table};
use serde_json::json;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

with_one_and_three_routers!(
    a_late_queue_gets_the_last_of_each_key_that_it_matches_in_the_order_published,
    a_queue_that_binds_amid_traffic_gets_each_key_without_a_gap_or_a_repeat,
    bindings_that_overlap_hand_over_each_message_once,
    a_retained_message_that_has_expired_is_not_handed_over,
);

const RETAINER: &str = "amq.retained.x";

fn with_exchange(daemon: &Daemon, kind: ExchangeType, queues: &[&str]) -> Connection {
    let ringway = daemon.connect();
    ringway.declare_exchange(Exchange::new("x", kind).retaining()).unwrap();
    queues.iter().for_each(|queue| drop(ringway.declare_queue(*queue).unwrap()));
    ringway
}

/// Each message is written `KEY=VALUE`, and has that for its body.
fn publish(ringway: &Connection, messages: &[&str]) {
    let mut publisher = ringway.publisher().unwrap();
    for message in messages {
        publisher.publish(("x", message.split_once('=').unwrap().0), message).unwrap();
    }
    publisher.wait_for_confirms().unwrap();
}

fn a_late_queue_gets_the_last_of_each_key_that_it_matches_in_the_order_published(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_exchange(&daemon, ExchangeType::Topic, &["metals", "all", "after-purge"]);
    publish(&ringway, &["metal.gold=1", "metal.tin=1", "grain.rye=1", "metal.gold=2"]);
    let mut waiting = ringway.consume("metals").unwrap();
    ringway.bind(("x", "metals", "metal.*")).unwrap();
    for expected in ["metal.tin=1", "metal.gold=2"] {
        let delivery = receive(&mut waiting);
        assert_eq!((delivery.body(), delivery.exchange(), delivery.redelivered()), (expected.as_bytes(), "x", false));
    }
    assert!(waiting.try_recv().unwrap().is_none());

    ringway.bind(("x", "all", "#")).unwrap();
    ringway.bind(("x", "all", "#")).unwrap();
    publish(&ringway, &["metal.tin=2"]);
    assert_eq!(drain_text(&ringway, "all"), ["metal.tin=1", "grain.rye=1", "metal.gold=2", "metal.tin=2"]);

    assert_eq!(ringway.purge(RETAINER).unwrap(), 3);
    ringway.bind(("x", "after-purge", "#")).unwrap();
    assert_eq!(counts(&ringway, "after-purge").routed, 0);
}

fn a_queue_that_binds_amid_traffic_gets_each_key_without_a_gap_or_a_repeat(routers: usize) {
    const KEYS: u64 = 5;
    const PUBLISHERS: u64 = 3;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_exchange(&daemon, ExchangeType::Fanout, &[]);
    let done = AtomicBool::new(false);
    let publish_rounds = |source: u64| {
        let mut publisher = daemon.connect().publisher().unwrap();
        for number in (0u64..).take_while(|_| !done.load(Relaxed)) {
            let key = format!("{source}.{}", number % KEYS);
            publisher.publish(("x", &*key), [source, number].map(u64::to_ne_bytes).concat()).unwrap();
            publisher.wait_for_confirms_up_to(number.saturating_sub(200)).unwrap();
        }
    };
    let bind_late = || {
        eventually("every key is retained", || counts(&ringway, RETAINER).ready == KEYS * PUBLISHERS);
        for queue in (0..12).map(|index| format!("q{index}")) {
            ringway.declare_queue(&queue).unwrap();
            ringway.bind(("x", &*queue, "")).unwrap();
            eventually("live messages follow", || counts(&ringway, &queue).ready > 10 * KEYS * PUBLISHERS);
            ringway.unbind(("x", &*queue, "")).unwrap();
            let got = drain(&ringway, &queue, |message| {
                [0, 1].map(|index| u64::from_ne_bytes(message.body().as_chunks().0[index]))
            });
            for source in 0..PUBLISHERS {
                // A publisher's last message of each key, and all after them, are one unbroken series.
                let numbers = Vec::from_iter(got.iter().filter(|[from, _]| *from == source).map(|[_, number]| *number));
                assert!(numbers.len() as u64 >= KEYS, "{numbers:?}");
                assert_eq!(numbers.windows(2).find(|pair| pair[0] + 1 != pair[1]), None);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..PUBLISHERS).for_each(|source| drop(scope.spawn(move || publish_rounds(source))));
        let outcome = scope.spawn(bind_late).join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn bindings_that_overlap_hand_over_each_message_once(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_exchange(&daemon, ExchangeType::Topic, &["in-turn", "at-once"]);
    publish(&ringway, &["a.b=1", "c.b=2", "a.c=3", "c.c=4"]);
    ringway.bind(("x", "in-turn", "a.*")).unwrap();
    ringway.bind(("x", "in-turn", "*.b")).unwrap();
    assert_eq!(drain_text(&ringway, "in-turn"), ["a.b=1", "a.c=3", "c.b=2"]);

    let bindings = ["a.*", "*.b"].map(|key| json!({"source": "x", "destination": "at-once", "routing_key": key}));
    ringway.import(json!({"bindings": bindings}).to_string(), "/", true).unwrap();
    assert_eq!(drain_text(&ringway, "at-once"), ["a.b=1", "c.b=2", "a.c=3"]);
}

fn a_retained_message_that_has_expired_is_not_handed_over(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_exchange(&daemon, ExchangeType::Fanout, &["q"]);
    publish(&ringway, &["lasting=1"]);
    let (mut publisher, brief) = (ringway.publisher().unwrap(), Some("50".into()));
    let brief = Properties { expiration: brief, ..Properties::default() };
    publisher.publish(Envelope::new("x", "brief").properties(&brief), "brief=1").unwrap();
    publisher.wait_for_confirms().unwrap();
    std::thread::sleep(Duration::from_millis(100));
    ringway.bind(("x", "q", "")).unwrap();
    assert_eq!(counts(&ringway, "q").routed, 1);
    assert_eq!(drain_text(&ringway, "q"), ["lasting=1"]);
}

#[test]
fn a_headers_binding_picks_retained_messages_by_their_headers_also_from_a_prepared_route() {
    let daemon = Daemon::start(&[]);
    let ringway = with_exchange(&daemon, ExchangeType::Headers, &["q"]);
    let format = |name: &str| Table::new().with("format", name).unwrap();
    let mut publisher = ringway.publisher().unwrap();
    for (key, name) in [("report", "pdf"), ("photo", "png")] {
        let (route, properties) = (ringway.prepare("x", key).unwrap(), Properties::with_headers(format(name)));
        publisher.publish(Envelope::from(&route).properties(&properties), "").unwrap();
    }
    ringway.bind(Binding::to_queue("x", "q", "").with_arguments(format("pdf"))).unwrap();
    let got = drain(&ringway, "q", |message| (message.routing_key().to_string(), message.properties().headers));
    assert_eq!(got, [("report".into(), Some(format("pdf")))]);
}

#[test]
fn the_command_line_lists_and_purges_retained_messages_and_cannot_take_them() {
    let daemon = Daemon::start(&[]);
    let ringway = with_exchange(&daemon, ExchangeType::Direct, &["q"]);
    publish(&ringway, &["a=1", "b=1", "a=2"]);
    let listed = &daemon.json(&["list", "queues", "--json"])[0];
    assert_eq!(json!([listed["name"], listed["messages"], listed["superseded"]]), json!([RETAINER, 2, 1]));
    for refused in [&["get", RETAINER][..], &["consume", RETAINER], &["delete", "queue", RETAINER]] {
        daemon.run(refused).fails(&["retained messages", "bind your own queue"]);
    }
    daemon.run(&["bind", "x", "q", "a"]).success();
    assert_eq!(daemon.run(&["purge", RETAINER]).success(), "purged 2 messages\n");
    daemon.run(&["bind", "x", "q", "b"]).success();
    assert_eq!(daemon.run(&["consume", "q", "--drain"]).success(), "a=2\n");
    daemon.run(&["delete", "exchange", "x"]).success();
    assert_eq!(ringway.queues().unwrap().len(), 1);
}
