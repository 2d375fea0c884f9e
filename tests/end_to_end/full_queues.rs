//! What a publisher sees of a queue at its length limit.

use crate::common::{Daemon, drain, drain_text, eventually};
use ringway_ipc::{Connection, Error, Overflow, Queue, Refusal};
use std::time::Duration;

const LIMIT: u64 = 10;

fn with_limited_queue(daemon: &Daemon, overflow: Overflow) -> Connection {
    let ringway = daemon.connect();
    ringway.declare_queue(Queue::new("q").max_length(LIMIT).overflow(overflow)).unwrap();
    ringway
}

fn number(body: &[u8]) -> u64 {
    u64::from_ne_bytes(body.try_into().unwrap())
}

fn a_full_queue_holds_a_publisher_back_although_its_ring_has_room(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_limited_queue(&daemon, Overflow::Block);
    let mut publisher = ringway.publisher().unwrap();
    eventually("the publisher is held back", || {
        // A call returns once all before it is routed.
        ringway.queues().unwrap();
        matches!(publisher.try_publish(("", "q"), "early"), Err(Error::Full))
    });
    let published = publisher.published();
    assert!((LIMIT..5 * LIMIT).contains(&published), "{published}");
    publisher.set_timeout(Duration::from_millis(50));
    assert!(matches!(publisher.publish(("", "q"), "late"), Err(Error::Blocked { .. })));
    assert_eq!(publisher.published(), published);

    publisher.set_timeout(Duration::MAX);
    std::thread::scope(|scope| {
        scope.spawn(|| publisher.publish(("", "q"), "late").and_then(|()| publisher.wait_for_confirms()).unwrap());
        assert!(ringway.purge("q").unwrap() >= LIMIT);
    });
    assert_eq!(drain_text(&ringway, "q").last().unwrap(), "late");
}

fn every_rejection_is_told_once_as_an_error_or_a_return(routers: usize) {
    const COUNT: u64 = 20_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_limited_queue(&daemon, Overflow::RejectPublish);
    for collect in [false, true] {
        let (mut publisher, mut rejected) = (ringway.publisher().unwrap(), Vec::new());
        publisher.set_collect_rejections(collect);
        loop {
            let next = publisher.published() + 1;
            let outcome = if next <= COUNT {
                publisher.publish(("", "q"), next.to_ne_bytes())
            } else {
                publisher.wait_for_confirms()
            };
            rejected.extend(std::iter::from_fn(|| publisher.take_returned().unwrap()));
            match outcome {
                Ok(()) if next > COUNT => break,
                Ok(()) => {}
                Err(Error::Rejected(earlier)) if !collect => rejected.push(*earlier),
                Err(error) => panic!("{error}"),
            }
        }
        let full = Refusal::QueueFull("q".into());
        assert!(rejected.iter().all(|message| message.reason == full && number(&message.body) == message.sequence));
        assert!(rejected.iter().map(|message| message.sequence).eq(LIMIT + 1..=COUNT));
        assert_eq!(drain(&ringway, "q", |message| number(message.body())), Vec::from_iter(1..=LIMIT));
    }
}

with_one_and_three_routers!(
    a_full_queue_holds_a_publisher_back_although_its_ring_has_room,
    every_rejection_is_told_once_as_an_error_or_a_return,
);
