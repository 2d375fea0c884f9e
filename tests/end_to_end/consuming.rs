//! The consumer's side of the client, and the life of queues.

use crate::common::{Daemon, PATIENCE, Process, counts, drain, drain_text, eventually, receive};
use ringway_ipc::{DeleteIf, Error, ExchangeType, Queue, Refusal, wait_any};
use std::time::{Duration, Instant};

with_one_and_three_routers!(
    a_sleeping_consumer_is_woken_through_a_sleeping_router,
    wait_any_names_the_consumer_that_has_a_message,
    only_what_was_received_and_not_settled_is_flagged_as_redelivered,
    several_consumers_share_a_queue,
    an_auto_delete_queue_goes_with_its_last_consumer,
    a_consumer_is_told_that_its_queue_was_deleted,
    virtual_hosts_share_nothing,
);

const MOMENT: Duration = Duration::from_millis(30);

#[test]
fn an_empty_queue_gives_nothing_once_the_timeout_is_over() {
    let daemon = Daemon::start(&[]);
    let mut consumer = daemon.with_queues(&["q"]).consume("q").unwrap();
    assert!(consumer.try_recv().unwrap().is_none());
    assert_eq!(consumer.try_recv_many(10, |_| panic!("there is no message")).unwrap(), 0);
    let began = Instant::now();
    assert!(consumer.recv_timeout(MOMENT).unwrap().is_none());
    assert!(!consumer.wait(MOMENT).unwrap());
    assert!(began.elapsed() >= 2 * MOMENT);
}

fn a_sleeping_consumer_is_woken_through_a_sleeping_router(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["a", "b", "c"]);
    let mut publisher = ringway.publisher().unwrap();
    for queue in ["a", "b", "c"] {
        let mut consumer = ringway.consume(queue).unwrap();
        let waiting = std::thread::spawn(move || (receive(&mut consumer).body().to_vec(), consumer));
        std::thread::sleep(MOMENT);
        publisher.publish(("", queue), "wake up").unwrap();
        assert_eq!(waiting.join().unwrap().0, b"wake up");
    }
}

fn wait_any_names_the_consumer_that_has_a_message(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let queues = ["a", "b", "c"];
    let ringway = daemon.with_queues(&queues);
    let mut consumers = queues.map(|queue| ringway.consume(queue).unwrap());
    let mut publisher = ringway.publisher().unwrap();
    for index in [2, 0, 1] {
        assert_eq!(wait_any(&mut consumers, MOMENT).unwrap(), None);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(MOMENT);
                publisher.publish(("", queues[index]), "m").unwrap();
            });
            assert_eq!(wait_any(&mut consumers, PATIENCE).unwrap(), Some(index));
        });
        assert_eq!(consumers[index].recv().unwrap().routing_key(), queues[index]);
    }
}

fn only_what_was_received_and_not_settled_is_flagged_as_redelivered(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let route = ringway.prepare("", "q").unwrap();
    let mut publisher = ringway.publisher().unwrap();
    let mut consumer = ringway.consume("q").unwrap();
    (0..6u8).for_each(|number| publisher.publish(&route, [number]).unwrap());
    eventually("all are in the ring", || counts(&ringway, "q").in_flight == 6);

    receive(&mut consumer).ack();
    assert_eq!(counts(&ringway, "q").settled, 1);
    assert_eq!(receive(&mut consumer).body(), [1]);
    assert_eq!(consumer.try_recv_many(2, |_| ()).unwrap(), 2);
    drop(consumer);
    let left = drain(&ringway, "q", |message| {
        assert_eq!(message.routing_key(), "q");
        (message.body()[0], message.redelivered())
    });
    assert_eq!(left, [(2, true), (3, true), (4, false), (5, false)]);
}

fn several_consumers_share_a_queue(routers: usize) {
    const MESSAGES: u32 = 90_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut consumers = [(); 3].map(|()| daemon.connect().consume("q").unwrap());
    assert_eq!(counts(&ringway, "q").consumers, 3);
    let mut publisher = ringway.publisher().unwrap();
    let mut shares = [const { Vec::new() }; 3];
    let mut take = |count: usize| {
        while shares.iter().map(Vec::len).sum::<usize>() < count {
            wait_any(&mut consumers, PATIENCE).unwrap().expect("a message should have come");
            for (consumer, share) in consumers.iter_mut().zip(&mut shares) {
                let number = |body: &[u8]| u32::from_le_bytes(body.try_into().unwrap());
                consumer.try_recv_many(100, |message| share.push(number(message.body()))).unwrap();
            }
        }
        shares.clone()
    };

    (0..3u32).for_each(|number| publisher.publish(("", "q"), number.to_le_bytes()).unwrap());
    assert_eq!(take(3).map(|share| share.len()), [1, 1, 1], "idle consumers take turns");
    (3..MESSAGES).for_each(|number| publisher.publish(("", "q"), number.to_le_bytes()).unwrap());
    let shares = take(MESSAGES as usize);
    assert!(shares.iter().all(|share| share.len() > 1 && share.is_sorted()));
    let mut all = shares.concat();
    all.sort();
    assert!(all.into_iter().eq(0..MESSAGES));
}

fn an_auto_delete_queue_goes_with_its_last_consumer(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.connect();
    ringway.declare_queue(Queue { auto_delete: true, ..Queue::new("q") }).unwrap();
    ringway.bind(("amq.fanout", "q", "")).unwrap();
    let mut other = Process::spawn(&mut daemon.command(&["consume", "q"]));
    eventually("the other process consumes", || counts(&ringway, "q").consumers == 1);
    drop(ringway.consume("q").unwrap());
    assert_eq!(counts(&ringway, "q").consumers, 1);
    other.kill();
    eventually("the queue is gone", || ringway.queues().unwrap().is_empty());
    assert_eq!(ringway.bindings().unwrap(), []);

    ringway.declare_queue(Queue { auto_delete: true, ..Queue::new("q") }).unwrap();
    drop(ringway.consume("q").unwrap());
    assert_eq!(ringway.queues().unwrap(), []);
}

fn a_consumer_is_told_that_its_queue_was_deleted(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut consumer = ringway.consume("q").unwrap();
    let in_use = ringway.delete_queue_if("q", DeleteIf { unused: true, empty: false });
    assert!(matches!(in_use, Err(Error::Refused(Refusal::Conflict(_)))));
    ringway.delete_queue("q").unwrap();
    assert!(matches!(consumer.recv_timeout(PATIENCE), Err(Error::QueueDeleted(queue)) if queue == "q"));

    // The old consumer has no hold on a new queue of that name.
    ringway.declare_queue("q").unwrap();
    ringway.publisher().unwrap().publish(("", "q"), "new").unwrap();
    drop(consumer);
    assert_eq!(drain_text(&ringway, "q"), ["new"]);
}

fn virtual_hosts_share_nothing(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let root = daemon.with_queues(&["q"]);
    assert!(matches!(daemon.options().vhost("other").open(), Err(Error::Refused(Refusal::NoSuchVhost(_)))));
    root.declare_vhost("other").unwrap();
    let other = daemon.options().vhost("other").open().unwrap();
    other.declare_queue("q").unwrap();
    for (connection, body) in [(&root, "root"), (&other, "other")] {
        connection.bind(("amq.direct", "q", "k")).unwrap();
        let mut publisher = connection.publisher().unwrap();
        publisher.publish(("", "q"), body).unwrap();
        publisher.publish(&connection.prepare("amq.direct", "k").unwrap(), body).unwrap();
    }
    assert_eq!(drain_text(&root, "q"), ["root"; 2]);
    assert_eq!(drain_text(&other, "q"), ["other"; 2]);
    root.declare_exchange(("x", ExchangeType::Fanout)).unwrap();
    assert!(matches!(other.prepare("x", ""), Err(Error::Refused(Refusal::NoSuchExchange(_)))));

    assert!(matches!(root.delete_vhost("other"), Err(Error::Refused(Refusal::Conflict(_)))));
    drop(other);
    eventually("the unused virtual host can be deleted", || root.delete_vhost("other").is_ok());
    assert_eq!(root.vhosts().unwrap(), ["/"]);
}
