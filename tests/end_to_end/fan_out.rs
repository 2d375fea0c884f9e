//! Runs of messages on their way through the router's pool, and the memory that fan-out takes.

use crate::common::{Daemon, PATIENCE, assert_mentions, counts, drain, receive};
use ringway_ipc::{Connection, Consumer, Error, ExchangeType, Publisher, Route};

with_one_and_three_routers!(
    consumers_that_come_and_go_in_the_middle_of_runs_lose_and_repeat_nothing,
    stalled_consumers_that_hold_the_whole_pool_harm_no_other,
    a_consumer_can_finish_its_ring_after_its_queue_is_deleted,
    memory_that_back_pressure_cannot_bound_has_a_ceiling,
    routes_that_are_dropped_inside_a_batch_keep_their_meaning,
    many_messages_of_any_size_arrive_one_by_one_live_or_from_the_backlog,
    a_message_larger_than_a_lap_finds_room_in_an_empty_ring,
);

fn fan_out(daemon: &Daemon, queues: usize) -> (Connection, Vec<String>) {
    let (connection, names) = (daemon.connect(), Vec::from_iter((0..queues).map(|index| format!("q{index}"))));
    connection.declare_exchange(("x", ExchangeType::Fanout)).unwrap();
    for name in &names {
        connection.declare_queue(name).unwrap();
        connection.bind(("x", name.as_str(), "")).unwrap();
    }
    (connection, names)
}

/// Publishes `numbers` as one batch, packed if they are a multiple of three. A body is its number, `words` times.
fn publish(publisher: &mut Publisher, route: &Route, numbers: std::ops::Range<u64>, words: usize) {
    let (count, mut bodies) = (numbers.clone().count(), numbers.map(|number| number.to_le_bytes().repeat(words)));
    if count % 3 == 0 {
        return publisher
            .publish_many(route, 8 * words, count, |body| body.copy_from_slice(&bodies.next().unwrap()))
            .unwrap();
    }
    let mut batch = publisher.batch();
    bodies.for_each(|body| batch.publish(route, body).unwrap());
}

/// Receives `count` messages, which must be the next numbers, and shows each to `also`.
fn expect(consumer: &mut Consumer, next: &mut u64, count: u64, mut also: impl FnMut(u64, ringway_ipc::Message<'_>)) {
    let mut left = count as usize;
    while left > 0 {
        assert!(consumer.wait(PATIENCE).unwrap());
        let check = |message: ringway_ipc::Message<'_>| {
            assert!(message.body().chunks(8).all(|word| word == next.to_le_bytes()), "message {next} is wrong");
            also(*next, message);
            *next += 1;
        };
        left -= consumer.try_recv_many(left.min(1000), check).unwrap();
    }
}

fn consumers_that_come_and_go_in_the_middle_of_runs_lose_and_repeat_nothing(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, names) = fan_out(&daemon, 6);
    let mut random = fastrand::Rng::with_seed(routers as u64);
    let mut consumers = Vec::from_iter(names.iter().map(|name| Some(connection.consume(name).unwrap())));
    let (mut publisher, mut keys) = (connection.publisher().unwrap(), Vec::new());
    // For each queue: the next number, and the first that no consumer has seen.
    let mut progress = vec![(0, 0); names.len()];

    for round in 0..300 {
        // Each round's route takes over the id of the one before, while its frames are still in rings.
        let route = connection.prepare("x", &round.to_string()).unwrap();
        let numbers = keys.len() as u64..(keys.len() + random.usize(1..1500)) as u64;
        keys.resize(numbers.end as usize, round.to_string());
        publish(&mut publisher, &route, numbers, random.usize(1..20));
        publisher.wait_for_confirms().unwrap();

        for ((name, slot), (next, unseen)) in names.iter().zip(&mut consumers).zip(&mut progress) {
            let consumer = slot.as_mut().unwrap();
            expect(consumer, next, random.u64(..=keys.len() as u64 - *next), |number, message| {
                assert_eq!((message.routing_key(), message.redelivered()), (&*keys[number as usize], number < *unseen));
            });
            consumer.ack();
            assert_eq!(counts(&connection, name).settled, *next);
            if random.u8(..10) == 0 {
                *unseen = (*unseen).max(*next + u64::from(consumer.try_recv().unwrap().is_some()));
                *slot = None;
                *slot = Some(connection.consume(name).unwrap());
            }
        }
    }
}

fn stalled_consumers_that_hold_the_whole_pool_harm_no_other(routers: usize) {
    const ROUND: u64 = 100;
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, names) = fan_out(&daemon, 3);
    let mut busy = Vec::from_iter(names.iter().map(|name| (connection.consume(name).unwrap(), 0)));
    let (mut publisher, route) = (connection.publisher().unwrap(), connection.prepare("x", "").unwrap());
    let mut stalled = Vec::new();

    // Each newcomer is given a little of every stretch of the pool, and reads none of it.
    for round in 0..200 {
        let (name, first) = (format!("stalled{round}"), 21 * round * ROUND);
        connection.declare_queue(&name).unwrap();
        connection.bind(("x", name.as_str(), "")).unwrap();
        stalled.push((connection.consume(&name).unwrap(), first));
        publish(&mut publisher, &route, first..first + ROUND, 16);
        connection.unbind(("x", name.as_str(), "")).unwrap();
        publish(&mut publisher, &route, first + ROUND..first + 21 * ROUND, 16);
        busy.iter_mut().for_each(|(consumer, next)| expect(consumer, next, 21 * ROUND, |_, _| {}));
    }
    stalled.iter_mut().for_each(|(consumer, next)| expect(consumer, next, ROUND, |_, _| {}));
}

fn a_consumer_can_finish_its_ring_after_its_queue_is_deleted(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, names) = fan_out(&daemon, 9);
    let mut consumers = Vec::from_iter(names.iter().map(|name| (connection.consume(name).unwrap(), 0)));
    let (mut publisher, route) = (connection.publisher().unwrap(), connection.prepare("x", "").unwrap());
    let (mut orphan, _) = consumers.remove(0);
    publish(&mut publisher, &route, 0..100, 16);
    connection.delete_queue(&names[0]).unwrap();
    for round in 1..200 {
        publish(&mut publisher, &route, round * 100..round * 100 + 100, 16);
        consumers.iter_mut().for_each(|(consumer, next)| expect(consumer, next, 100, |_, _| {}));
    }
    expect(&mut orphan, &mut 0, 100, |_, _| {});
    assert!(matches!(orphan.try_recv(), Err(Error::QueueDeleted(_))));
}

fn memory_that_back_pressure_cannot_bound_has_a_ceiling(routers: usize) {
    let daemon = Daemon::with_routers(routers, &["--max-memory-bytes", "66MiB"]);
    let (connection, names) = fan_out(&daemon, 20);
    let body = vec![7; 8 << 20];
    let mut publisher = connection.publisher().unwrap();
    publisher.publish(("x", ""), &body).unwrap();
    let Err(Error::Rejected(returned)) = publisher.wait_for_confirms() else { panic!("160 MiB were accepted") };
    assert_mentions(&returned.reason, &["--max-memory-bytes"]);
    assert!(returned.body == body);

    // Each new publisher has an empty ring, so none of them is ever held back.
    (0..20).for_each(|_| connection.publisher().unwrap().publish(("", &names[0]), &body).unwrap());
    assert!((8..=9).contains(&counts(&connection, &names[0]).ready));
    publisher.publish(("", &names[1]), "another queue still takes messages").unwrap();
    publisher.wait_for_confirms().unwrap();
}

fn routes_that_are_dropped_inside_a_batch_keep_their_meaning(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, names) = fan_out(&daemon, 1);
    let (mut publisher, keys) = (connection.publisher().unwrap(), ["a", "b", "c", "d"]);
    let mut batch = publisher.batch();
    keys.iter().for_each(|key| batch.publish(&connection.prepare("x", key).unwrap(), "").unwrap());
    batch.commit();
    assert_eq!(drain(&connection, &names[0], |message| message.routing_key().to_owned()), keys);
}

fn a_message_larger_than_a_lap_finds_room_in_an_empty_ring(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, _) = fan_out(&daemon, 3);
    let mut publisher = connection.publisher().unwrap();
    for len in [10 << 10, 60 << 10, 100, 3 << 20, 3 << 20, 3 << 20, 10, 16 << 20, 5, 16 << 20] {
        publisher.try_publish(("x", ""), vec![0; len]).unwrap();
        publisher.wait_for_confirms().unwrap();
    }
}

fn many_messages_of_any_size_arrive_one_by_one_live_or_from_the_backlog(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let (connection, names) = fan_out(&daemon, 2);
    let (mut publisher, route) = (connection.publisher().unwrap(), connection.prepare("x", "k").unwrap());
    let mut live = connection.consume(&names[0]).unwrap();
    let mut sent = Vec::new();
    for (len, count) in [(0, 3), (1, 2000), (16, 1), (17, 2), (32, 0), (4096, 5), (4097, 5), (100, 500)] {
        let fill = |body: &mut [u8]| {
            body.fill(sent.len() as u8);
            sent.push(body.to_vec());
        };
        publisher.publish_many(&route, len, count, fill).unwrap();
    }
    publisher.wait_for_confirms().unwrap();
    assert_eq!((publisher.confirmed(), sent.len()), (2516, 2516));
    sent.iter().for_each(|body| assert_eq!(receive(&mut live).body(), body));
    assert_eq!(drain(&connection, &names[1], |message| message.body().to_vec()), sent);

    connection.delete_exchange("x").unwrap();
    publisher.publish_many(&route, 1, 2, |body| body[0] = 9).unwrap();
    for sequence in [2517, 2518] {
        let Err(Error::Rejected(returned)) = publisher.wait_for_confirms() else { panic!("it was accepted") };
        assert_eq!((returned.sequence, returned.body), (sequence, vec![9]));
    }
}
