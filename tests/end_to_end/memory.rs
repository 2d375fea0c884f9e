//! No way of using a queue takes a backlog back into memory past the daemon's limits.

use crate::backlog::{expect, number, publish};
use crate::common::{Daemon, PATIENCE, assert_mentions, counts, eventually, receive};
use ringway_ipc::{ConsumeOptions, Envelope, Properties, Queue};
use std::time::Duration;

const MIB: usize = 1 << 20;

#[test]
fn no_prefetch_lets_a_consumer_or_a_getter_hold_more_than_half_the_ceiling() {
    let daemon = Daemon::start(&["--max-backlog-bytes", "1MiB", "--max-memory-bytes", "64MiB"]);
    let ringway = daemon.with_queues(&["q"]);
    (0..100).for_each(|number| publish(&ringway, ("", "q"), number..number + 1, MIB));

    let mut consumer =
        ringway.consume_explicit("q", ConsumeOptions { prefetch: Some(1000), ..Default::default() }).unwrap();
    let mut tags = Vec::new();
    while let Some(held) =
        consumer.recv_timeout(if tags.len() < 25 { PATIENCE } else { Duration::from_millis(500) }).unwrap()
    {
        tags.push(held.tag());
    }
    assert!(tags.len() < 40, "it holds {}", tags.len());
    tags.iter().for_each(|&tag| consumer.ack(tag).unwrap());
    assert_eq!(number(consumer.recv_timeout(PATIENCE).unwrap().unwrap().body()), tags.len() as u64);
    drop(consumer);

    let mut getter = ringway.getter("q").unwrap();
    let refusal = (0..40).find_map(|_| getter.get().err());
    assert_mentions(refusal.unwrap(), &["settle", "--max-memory-bytes"]);
}

#[test]
fn a_head_on_disk_stays_there_until_it_expires() {
    let daemon = Daemon::start(&["--max-backlog-bytes", "1MiB"]);
    let ringway = daemon.with_queues(&["dead"]);
    ringway.declare_queue(Queue::new("q").dead_letter_exchange("").dead_letter_routing_key("dead")).unwrap();
    for (numbers, milliseconds) in [(0..2, "300"), (2..4, "3600000")] {
        let properties = Properties { expiration: Some(milliseconds.into()), ..Properties::default() };
        publish(&ringway, Envelope::new("", "q").properties(&properties), numbers, 4 * MIB);
    }
    expect(&ringway, "dead", 0..2);
    // Long enough for the next head to have been read.
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!((counts(&ringway, "q").ready, counts(&ringway, "q").backlog_bytes), (2, 0));
    expect(&ringway, "q", 2..4);
}

#[test]
fn a_loan_that_cannot_be_afforded_comes_back_without_its_body() {
    let daemon = Daemon::start(&["--max-memory-bytes", "16MiB"]);
    let mut publisher = daemon.connect().publisher().unwrap();
    for (len, returned_len) in [(MIB, MIB), (8 * MIB, 0)] {
        let loan = publisher.loan(len).unwrap();
        publisher.publish_loan(Envelope::new("", "nowhere").mandatory(), loan).unwrap();
        publisher.wait_for_confirms().unwrap();
        assert_eq!(publisher.take_returned().unwrap().unwrap().body.len(), returned_len);
    }
}

#[test]
fn publishers_that_each_leave_a_loan_behind_keep_few_descriptors() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", daemon.process.child.id())).unwrap().count();
    let (before, queues) = (descriptors(), Vec::from_iter((0..30).map(|queue| queue.to_string())));
    for queue in &queues {
        ringway.declare_queue(queue).unwrap();
        for _ in 0..25 {
            let mut publisher = ringway.publisher().unwrap();
            let loan = publisher.loan(32 << 10).unwrap();
            publisher.publish_loan(("", queue.as_str()), loan).unwrap();
        }
    }
    assert!((500..550).contains(&(descriptors() - before)), "{}", descriptors());
    queues.iter().for_each(|queue| assert_eq!(ringway.purge(queue).unwrap(), 25));
    eventually("the pools are closed", || descriptors() < before + 10);
}

#[test]
fn a_loan_counts_once_against_the_ceiling_unless_queues_have_to_copy_it() {
    let daemon = Daemon::start(&["--max-backlog-bytes", "1MiB", "--max-memory-bytes", "16MiB"]);
    let queues = Vec::from_iter((0..20).map(|queue| queue.to_string()));
    let ringway = daemon.with_queues(&Vec::from_iter(queues.iter().map(String::as_str)));
    queues.iter().for_each(|queue| ringway.bind(("amq.fanout", queue.as_str(), "")).unwrap());
    let mut publisher = ringway.publisher().unwrap();
    let mut lend = || {
        let loan = publisher.loan(4 * MIB)?;
        publisher.publish_loan(("amq.fanout", ""), loan)?;
        publisher.wait_for_confirms()
    };
    assert_mentions(lend().unwrap_err(), &["--max-memory-bytes"]);
    let mut consumers = Vec::from_iter(queues.iter().map(|queue| ringway.consume(queue).unwrap()));
    lend().unwrap();
    consumers.iter_mut().for_each(|consumer| assert_eq!(receive(consumer).message().body_len(), 4 * MIB));
}
