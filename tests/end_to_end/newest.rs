//! What consumers see of queues that keep only the newest messages.

use crate::common::{Daemon, PATIENCE, counts, eventually, receive};
use ringway_ipc::{Connection, ConsumeOptions, Message, Queue};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

with_one_and_three_routers!(
    a_consumer_that_stalls_resumes_with_the_newest_and_knows_what_it_missed,
    each_key_gives_its_newest,
    an_explicit_consumer_owes_no_verdict_on_what_it_missed,
    a_quick_publisher_starves_no_consumer_and_every_message_is_accounted_for,
);

/// Declares `q`, bound to `amq.fanout`.
fn with_queue(daemon: &Daemon, rule: impl FnOnce(Queue) -> Queue) -> Connection {
    let ringway = daemon.connect();
    ringway.declare_queue(rule(Queue::new("q"))).unwrap();
    ringway.bind(("amq.fanout", "q", "")).unwrap();
    ringway
}

/// The key of each number is its last digit.
fn publish(ringway: &Connection, numbers: Range<u64>) {
    let mut publisher = ringway.publisher().unwrap();
    for number in numbers {
        publisher.publish(("amq.fanout", &(number % 10).to_string()), number.to_le_bytes()).unwrap();
    }
    publisher.wait_for_confirms().unwrap();
}

fn number(message: Message<'_>) -> u64 {
    u64::from_le_bytes(message.body().try_into().unwrap())
}

fn a_consumer_that_stalls_resumes_with_the_newest_and_knows_what_it_missed(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queue(&daemon, |queue| queue.keep_newest(2));
    let mut consumer = ringway.consume("q").unwrap();
    let mut start = 0;
    for burst in [2, 5, 31, 32, 33, 34, 10_000, 3] {
        let end = start + burst;
        publish(&ringway, start..end);
        let received = [(); 2].map(|()| {
            let delivery = receive(&mut consumer);
            (number(delivery.message()), delivery.missed())
        });
        assert_eq!(received.map(|(number, _)| number), [end - 2, end - 1]);
        assert_eq!(received[0].1 + received[1].1, burst - 2);
        assert!(consumer.try_recv().unwrap().is_none());
        start = end;
    }
    let counts = counts(&ringway, "q");
    assert_eq!((consumer.missed(), counts.superseded, counts.settled), (start - 16, start - 16, 16));
}

#[test]
fn one_poll_finds_the_newest_although_the_ring_was_full_of_stale_messages() {
    let daemon = Daemon::start(&[]);
    let ringway = with_queue(&daemon, |queue| queue.keep_newest(1));
    let mut consumer = ringway.consume("q").unwrap();
    let mut end = 0;
    // On a loaded machine the router may miss the brief wait, but not every time.
    eventually("one poll is enough", || {
        publish(&ringway, end..end + 100);
        end += 100;
        let mut polled = None;
        consumer.try_recv_many(10, |message| polled = Some((number(message), message.missed()))).unwrap();
        match polled {
            Some(polled) => assert_eq!(polled, (end - 1, 99)),
            None => assert_eq!(number(receive(&mut consumer).message()), end - 1),
        }
        consumer.ack();
        polled.is_some()
    });
}

fn each_key_gives_its_newest(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queue(&daemon, Queue::newest_per_key);
    let mut consumer = ringway.consume("q").unwrap();
    publish(&ringway, 0..1000);
    let (mut numbers, mut missed) = (Vec::new(), 0);
    while numbers.len() < 10 {
        assert!(consumer.wait(PATIENCE).unwrap());
        let note = |message: Message<'_>| {
            numbers.push(number(message));
            missed += message.missed();
        };
        consumer.try_recv_many(4, note).unwrap();
    }
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(990..1000));
    assert_eq!((missed, consumer.missed()), (990, 990));
}

fn an_explicit_consumer_owes_no_verdict_on_what_it_missed(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queue(&daemon, |queue| queue.keep_newest(1));
    let mut consumer =
        ringway.consume_explicit("q", ConsumeOptions { prefetch: Some(4), ..Default::default() }).unwrap();
    for start in [0, 100, 200] {
        publish(&ringway, start..start + 100);
        let delivery = consumer.recv_timeout(PATIENCE).unwrap().unwrap();
        assert_eq!((number(delivery.message()), delivery.missed()), (start + 99, 99));
        delivery.ack();
        assert_eq!(consumer.unsettled(), 0);
    }
    let counts = counts(&ringway, "q");
    assert_eq!((counts.settled, counts.superseded, counts.in_flight), (3, 297, 0));
}

fn a_quick_publisher_starves_no_consumer_and_every_message_is_accounted_for(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queue(&daemon, |queue| queue.keep_newest(1));
    let mut consumer = ringway.consume("q").unwrap();
    let (stop, mut numbers) = (AtomicBool::new(false), Vec::new());
    let last = std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let (mut publisher, began) = (ringway.publisher().unwrap(), std::time::Instant::now());
            while !stop.load(Relaxed) {
                assert!(began.elapsed() < PATIENCE, "the consumer starved");
                publisher.publish(("", "q"), publisher.published().to_le_bytes()).unwrap();
            }
            publisher.publish(("", "q"), publisher.published().to_le_bytes()).unwrap();
            publisher.published() - 1
        });
        numbers.extend((0..50).map(|_| number(receive(&mut consumer).message())));
        stop.store(true, Relaxed);
        flood.join().unwrap()
    });
    while numbers.last() != Some(&last) {
        numbers.push(number(receive(&mut consumer).message()));
    }
    assert!(consumer.try_recv().unwrap().is_none());
    assert!(numbers.is_sorted_by(|earlier, later| earlier < later));
    let (received, counts) = (numbers.len() as u64, counts(&ringway, "q"));
    assert_eq!(received + consumer.missed(), last + 1);
    assert_eq!((counts.settled, counts.superseded), (received, consumer.missed()));
}
