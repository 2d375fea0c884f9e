//! The publisher's side of the client.

use crate::common::{Daemon, counts, drain, drain_text, receive};
use ringway_ipc::{Envelope, Error, ExchangeType, Properties, Refusal, Table, Value};

with_one_and_three_routers!(
    a_prepared_route_follows_the_bindings,
    a_reused_route_id_takes_its_new_meaning,
    properties_arrive_as_they_were_sent,
    a_mandatory_message_that_reaches_no_queue_comes_back_whole,
    bcc_routes_and_is_then_removed,
    a_message_to_a_deleted_exchange_is_rejected_and_comes_back,
    bodies_of_every_size_arrive_intact_and_in_order,
    a_confirmed_message_is_in_every_queue,
);

fn a_prepared_route_follows_the_bindings(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["a", "b"]);
    ringway.declare_exchange(("x", ExchangeType::Topic)).unwrap();
    let route = ringway.prepare("x", "db.error").unwrap();
    let mut publisher = ringway.publisher().unwrap();

    publisher.publish(&route, "nowhere").unwrap();
    ringway.bind(("x", "a", "db.*")).unwrap();
    publisher.publish(&route, "a").unwrap();
    ringway.bind(("x", "b", "#")).unwrap();
    publisher.publish(&route, "both").unwrap();
    assert!(ringway.unbind(("x", "a", "db.*")).unwrap());
    publisher.publish(&route, "b").unwrap();
    ringway.delete_exchange("x").unwrap();
    ringway.declare_exchange(("x", ExchangeType::Fanout)).unwrap();
    ringway.bind(("x", "a", "")).unwrap();
    publisher.publish(&route, "a again").unwrap();
    publisher.wait_for_confirms().unwrap();

    assert_eq!(drain_text(&ringway, "a"), ["a", "both", "a again"]);
    assert_eq!(drain_text(&ringway, "b"), ["both", "b"]);
}

fn a_reused_route_id_takes_its_new_meaning(routers: usize) {
    let daemon = Daemon::with_routers(routers, &["--max-routes", "4"]);
    let ringway = daemon.with_queues(&["live", "backlog", "odd"]);
    ringway.bind(("amq.topic", "live", "#")).unwrap();
    ringway.bind(("amq.topic", "backlog", "#")).unwrap();
    ringway.bind(("amq.topic", "odd", "1.*")).unwrap();
    let mut consumer = ringway.consume("live").unwrap();
    let mut publisher = ringway.publisher().unwrap();
    let keys = Vec::from_iter((0..100).map(|number| format!("{}.{number}", number % 2)));
    for key in &keys {
        publisher.publish(&ringway.prepare("amq.topic", key).unwrap(), key).unwrap();
    }
    publisher.wait_for_confirms().unwrap();

    for key in &keys {
        let delivery = receive(&mut consumer);
        assert_eq!((delivery.routing_key(), delivery.body()), (key.as_str(), key.as_bytes()));
    }
    assert_eq!(drain(&ringway, "backlog", |message| message.routing_key().to_owned()), keys);
    assert_eq!(drain_text(&ringway, "odd"), Vec::from_iter(keys.into_iter().skip(1).step_by(2)));
}

#[test]
fn a_route_works_on_its_own_connection_only() {
    let daemon = Daemon::start(&[]);
    let route = daemon.connect().prepare("amq.direct", "k").unwrap();
    assert!(matches!(daemon.connect().publisher().unwrap().publish(&route, ""), Err(Error::ForeignRoute)));
}

#[test]
fn a_claim_is_published_only_if_it_is_committed() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    publisher.claim(("", "q"), 500).unwrap().body().fill(0xff);
    assert_eq!(counts(&ringway, "q").routed, 0);
    let mut claim = publisher.try_claim(("", "q"), 4).unwrap();
    claim.body().copy_from_slice(b"kept");
    claim.commit();
    publisher.try_publish(("", "q"), "next").unwrap();
    assert_eq!(drain_text(&ringway, "q"), ["kept", "next"]);
}

#[test]
fn a_batch_is_handed_over_together_and_may_outgrow_the_ring() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    let mut batch = publisher.batch();
    batch.publish(("", "q"), "one").unwrap();
    batch.publish(("", "q"), "two").unwrap();
    assert_eq!(counts(&ringway, "q").routed, 0);
    batch.commit();
    assert_eq!(drain_text(&ringway, "q"), ["one", "two"]);

    let bodies = Vec::from_iter((0..20_000).map(|number| format!("{number:01000}")));
    let mut batch = publisher.batch();
    bodies.iter().for_each(|body| batch.publish(("", "q"), body).unwrap());
    drop(batch);
    assert!(drain_text(&ringway, "q") == bodies);
}

#[test]
fn an_rkyv_payload_is_read_in_place_and_junk_is_an_error() {
    #[derive(rkyv::Archive, rkyv::Serialize)]
    struct Quote {
        symbol: String,
        prices: Vec<u128>,
    }
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish_archived(("", "q"), &Quote { symbol: "a long symbol".into(), prices: vec![7, 8] }).unwrap();
    publisher.publish(("", "q"), [0xff; 16]).unwrap();

    let mut consumer = ringway.consume("q").unwrap();
    let delivery = receive(&mut consumer);
    let quote = delivery.archived::<Quote>().unwrap();
    assert_eq!((quote.symbol.as_str(), quote.prices[1].to_native()), ("a long symbol", 8));
    assert!(delivery.body().as_ptr_range().contains(&quote.symbol.as_ptr()));
    assert!(matches!(receive(&mut consumer).archived::<Quote>(), Err(Error::Payload(_))));
}

fn properties_arrive_as_they_were_sent(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let text = |text: &str| Some(text.to_owned());
    let properties = Properties {
        content_type: text("text/plain"),
        content_encoding: text("gzip"),
        headers: Some(Table::new().with("z", 1u8).unwrap().with("a", vec![Value::Void, 1.5.into()]).unwrap()),
        delivery_mode: Some(2),
        priority: Some(9),
        correlation_id: text("c"),
        reply_to: text("r"),
        expiration: text("60000"),
        message_id: text("m"),
        timestamp: Some(1_700_000_000),
        message_type: text("t"),
        user_id: text("u"),
        app_id: text("a"),
        cluster_id: text("l"),
    };
    let (route, encoded) = (ringway.prepare("", "q").unwrap(), properties.encode().unwrap());
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(Envelope::new("", "q").properties(&properties), "").unwrap();
    publisher.publish(&route, "").unwrap();
    publisher.publish(Envelope::from(&route).encoded_properties(&encoded), "").unwrap();
    let expected = [properties.clone(), Properties::default(), properties];
    assert_eq!(drain(&ringway, "q", |message| message.properties()), expected);
}

fn a_mandatory_message_that_reaches_no_queue_comes_back_whole(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    ringway.bind(("amq.direct", "q", "bound")).unwrap();
    let properties = Properties { message_id: Some("id".into()), ..Properties::default() };
    let route = ringway.prepare("amq.direct", "loose").unwrap();
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(Envelope::new("amq.direct", "bound").mandatory(), "routed").unwrap();
    publisher.publish(("amq.direct", "loose"), "only counted").unwrap();
    // Together they are more than a ring of returns holds.
    let body = |sequence: u64| vec![sequence as u8; sequence as usize * 97];
    for sequence in 3..500 {
        let to = if sequence % 2 == 0 { Envelope::from(&route) } else { Envelope::new("amq.direct", "loose") };
        publisher.publish(to.properties(&properties).mandatory(), body(sequence)).unwrap();
    }
    publisher.wait_for_confirms().unwrap();

    for sequence in 3..500 {
        let returned = publisher.take_returned().unwrap().unwrap();
        assert_eq!((returned.sequence, returned.reason), (sequence, Refusal::Unroutable));
        assert_eq!((&*returned.exchange, &*returned.routing_key), ("amq.direct", "loose"));
        assert_eq!(Properties::decode(&returned.encoded_properties).as_ref(), Some(&properties));
        assert!(returned.body == body(sequence));
    }
    assert_eq!(publisher.take_returned().unwrap(), None);
    let exchanges = ringway.exchanges().unwrap();
    assert_eq!(exchanges.iter().find(|status| status.exchange.name == "amq.direct").unwrap().unroutable, 498);
}

fn bcc_routes_and_is_then_removed(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["to", "cc", "bcc"]);
    let visible = Table::new().with("CC", vec![Value::from("cc")]).unwrap();
    let sent = Properties::with_headers(visible.clone().with("BCC", vec![Value::from("bcc")]).unwrap());
    let seen = Properties::with_headers(visible);
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(Envelope::new("", "to").properties(&sent), "body").unwrap();
    publisher.publish(Envelope::new("amq.direct", "to").properties(&sent).mandatory(), "").unwrap();
    publisher.wait_for_confirms().unwrap();

    for queue in ["to", "cc", "bcc"] {
        let received = drain(&ringway, queue, |message| (message.properties(), message.body().to_vec()));
        assert_eq!(received, [(seen.clone(), b"body".to_vec())]);
    }
    let returned = publisher.take_returned().unwrap().unwrap();
    assert_eq!(Properties::decode(&returned.encoded_properties), Some(seen));
}

fn a_message_to_a_deleted_exchange_is_rejected_and_comes_back(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    ringway.declare_exchange(("x", ExchangeType::Fanout)).unwrap();
    let route = ringway.prepare("x", "k").unwrap();
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(("x", "k"), "early").unwrap();
    ringway.delete_exchange("x").unwrap();

    for (sequence, to) in [(2, Envelope::new("x", "k")), (3, Envelope::from(&route))] {
        publisher.publish(to, "late").unwrap();
        let Err(Error::Rejected(rejected)) = publisher.wait_for_confirms() else { panic!("it was not rejected") };
        assert_eq!((rejected.sequence, &rejected.body[..]), (sequence, &b"late"[..]));
        assert_eq!(rejected.reason, Refusal::NoSuchExchange("x".into()));
    }
    assert!(matches!(publisher.publish(("x", "k"), ""), Err(Error::Refused(Refusal::NoSuchExchange(_)))));
    publisher.publish(("", "q"), "it goes on").unwrap();
    publisher.wait_for_confirms().unwrap();
    assert_eq!(drain_text(&ringway, "q"), ["it goes on"]);
}

fn bodies_of_every_size_arrive_intact_and_in_order(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["live", "backlog"]);
    ringway.bind(("amq.fanout", "live", "")).unwrap();
    ringway.bind(("amq.fanout", "backlog", "")).unwrap();
    assert_eq!(ringway.max_message_bytes(), 256 << 20);

    let mut random = fastrand::Rng::with_seed(1);
    let mut sizes = Vec::from_iter((0..=22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]));
    sizes.extend([16 << 20, (16 << 20) - 1]);
    sizes.extend((0..500).map(|_| random.usize(..3000)));
    random.shuffle(&mut sizes);
    let mut noise = vec![0; (16 << 20) + sizes.len()];
    random.fill(&mut noise);
    let bodies = Vec::from_iter(sizes.iter().enumerate().map(|(start, size)| &noise[start..start + size]));

    let check = |mut consumer| {
        for (index, body) in bodies.iter().enumerate() {
            assert!(receive(&mut consumer).body() == *body, "message {index}, of {} bytes", body.len());
        }
    };
    std::thread::scope(|scope| {
        let live = ringway.consume("live").unwrap();
        scope.spawn(|| check(live));
        let mut publisher = ringway.publisher().unwrap();
        bodies.iter().for_each(|body| publisher.publish(("amq.fanout", ""), body).unwrap());
        publisher.wait_for_confirms().unwrap();
    });
    check(ringway.consume("backlog").unwrap());
}

fn a_confirmed_message_is_in_every_queue(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let queues = ["a", "b", "c"];
    let observer = daemon.with_queues(&queues);
    queues.iter().for_each(|queue| observer.bind(("amq.fanout", *queue, "")).unwrap());
    let mut publisher = daemon.connect().publisher().unwrap();
    for round in 1..=50 {
        (0..1000).for_each(|_| publisher.publish(("amq.fanout", ""), "m").unwrap());
        publisher.wait_for_confirms().unwrap();
        assert_eq!((publisher.published(), publisher.confirmed()), (round * 1000, round * 1000));
        assert_eq!(queues.map(|queue| counts(&observer, queue).ready), [round * 1000; 3]);
    }
}
