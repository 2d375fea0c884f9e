//! A queue keeps a backlog, and when that is full it holds back those who feed it, and nobody else.

use crate::common::{Daemon, PATIENCE, assert_mentions, counts, drain_text, eventually, receive};
use ringway_ipc::{Connection, Error, Publisher};
use std::time::Duration;

with_one_and_three_routers!(
    a_full_queue_blocks_only_its_publishers_and_loses_nothing,
    a_blocked_publisher_can_purge_or_delete_the_queue,
    a_message_for_a_full_queue_is_confirmed_once_there_is_room,
    a_slow_consumer_gets_everything_through_a_small_queue,
    with_no_memory_or_disk_to_spare_an_empty_queue_still_accepts,
);

const SMALL_QUEUES: [&str; 2] = ["--max-queue-bytes", "256KiB"];
const SHORT: Duration = Duration::from_millis(100);
/// Far more than a small queue and a ring hold together.
const TOO_MANY: u64 = 100_000;

fn body(sequence: u64) -> String {
    format!("{sequence:01000}")
}

/// Publishes to `queue` until it blocks.
fn blocked_publisher(ringway: &Connection, queue: &str) -> Publisher {
    blocked_publisher_told(ringway, queue, "--max-queue-bytes")
}

fn blocked_publisher_told(ringway: &Connection, queue: &str, advice: &str) -> Publisher {
    let mut publisher = ringway.publisher().unwrap();
    publisher.set_timeout(SHORT);
    while publisher.published() < TOO_MANY {
        match publisher.publish(("", queue), body(publisher.published())) {
            // A timeout with no queue to blame means that the machine is busy.
            Ok(()) | Err(Error::TimedOut) => {}
            Err(error) => {
                assert!(
                    matches!(&error, Error::Blocked { queues } if queues.len() == 1 && queues[0].queue == queue),
                    "{error}"
                );
                assert_mentions(error, &[queue, advice]);
                publisher.set_timeout(PATIENCE);
                return publisher;
            }
        }
    }
    panic!("the queue never blocked its publisher");
}

fn passes_freely(ringway: &Connection, queue: &str) {
    let (mut publisher, mut consumer) = (ringway.publisher().unwrap(), ringway.consume(queue).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..20_000).for_each(|sequence| publisher.publish(("", queue), body(sequence)).unwrap());
            publisher.wait_for_confirms().unwrap();
        });
        for sequence in 0..20_000 {
            let delivery = receive(&mut consumer);
            assert!(delivery.body() == body(sequence).as_bytes(), "message {sequence}");
            delivery.ack();
        }
    });
}

fn a_full_queue_blocks_only_its_publishers_and_loses_nothing(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_QUEUES);
    let ringway = daemon.with_queues(&["a", "b", "c", "free"]);
    for queue in ["a", "b", "c"] {
        let mut publisher = blocked_publisher(&ringway, queue);
        let full = (0..TOO_MANY).find_map(|_| publisher.try_publish(("", queue), body(publisher.published())).err());
        assert!(matches!(full, Some(Error::Full)));
        assert!(counts(&ringway, queue).full.is_some());
        assert_eq!(ringway.clients().unwrap()[0].blocked_by[0].queue, queue);
        passes_freely(&ringway, "free");

        assert!(drain_text(&ringway, queue).into_iter().eq((0..publisher.published()).map(body)));
        publisher.publish(("", queue), "more").unwrap();
        publisher.wait_for_confirms().unwrap();
        assert_eq!(counts(&ringway, queue).full, None);
    }
}

fn a_blocked_publisher_can_purge_or_delete_the_queue(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_QUEUES);
    let ringway = daemon.with_queues(&["purged", "deleted", "next"]);
    for (queue, empty) in [("purged", Connection::purge as fn(&_, &_) -> _), ("deleted", Connection::delete_queue)] {
        let mut publisher = blocked_publisher(&ringway, queue);
        assert_eq!(empty(&ringway, queue).unwrap(), publisher.published());
        publisher.publish(("", "next"), body(0)).unwrap();
        publisher.wait_for_confirms().unwrap();
    }
    assert_eq!(counts(&ringway, "next").ready, 2);
}

fn a_message_for_a_full_queue_is_confirmed_once_there_is_room(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_QUEUES);
    let ringway = daemon.with_queues(&["q"]);
    let filled = blocked_publisher(&ringway, "q").published();
    assert_eq!(counts(&ringway, "q").ready, filled, "a blocked publisher can leave, and its messages stay");

    let mut latecomers = [(); 3].map(|()| ringway.publisher().unwrap());
    for publisher in &mut latecomers {
        publisher.set_timeout(SHORT);
        publisher.publish(("", "q"), "late").unwrap();
        eventually("it is blocked", || match publisher.wait_for_confirms() {
            Err(Error::TimedOut) => false,
            Err(Error::Blocked { queues }) => queues[0].queue == "q",
            other => panic!("{other:?}"),
        });
        assert_eq!(publisher.confirmed(), 0);
    }
    daemon.run(&["publish", "", "q", "late", "--timeout", "1"]).fails(&["\"q\" is full", "0 confirmed"]);

    assert_eq!(drain_text(&ringway, "q")[filled as usize..], ["late"; 4]);
    for publisher in &mut latecomers {
        publisher.set_timeout(PATIENCE);
        publisher.wait_for_confirms().unwrap();
    }
}

fn a_slow_consumer_gets_everything_through_a_small_queue(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_QUEUES);
    let ringway = daemon.with_queues(&["q"]);
    let mut consumer = ringway.consume("q").unwrap();
    let mut publisher = blocked_publisher(&ringway, "q");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (publisher.published()..TOO_MANY).for_each(|number| publisher.publish(("", "q"), body(number)).unwrap());
        });
        for sequence in 0..TOO_MANY {
            assert!(receive(&mut consumer).body() == body(sequence).as_bytes(), "message {sequence}");
        }
    });
}

fn with_no_memory_or_disk_to_spare_an_empty_queue_still_accepts(routers: usize) {
    let daemon = Daemon::with_routers(routers, &["--max-backlog-bytes", "2MiB", "--min-free-disk-bytes", "1000TiB"]);
    let ringway = daemon.with_queues(&["hog", "free"]);
    let _blocked = blocked_publisher_told(&ringway, "hog", "disk, which is nearly full");
    let hog = counts(&ringway, "hog");
    assert!(hog.backlog_bytes + hog.disk_bytes < 32 << 20, "{hog:?}");
    passes_freely(&ringway, "free");
}
