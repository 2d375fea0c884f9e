//! A backlog takes memory up to a budget, then disk up to a quota and a reserve, and gives both back.

use crate::common::{Daemon, PATIENCE, Process, assert_mentions, counts, drain, eventually, receive};
use ringway_ipc::{Blockage, Connection, Envelope, Error, Fullness, Properties, Publisher, Queue};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::ops::Range;
use std::time::Duration;

with_one_and_three_routers!(
    a_backlog_of_any_messages_goes_to_disk_and_drains_in_order,
    priorities_hold_on_disk,
    a_backlog_stays_in_order_while_it_is_fed_and_drained_at_once,
    a_consumer_that_dies_in_a_backlog_loses_none_of_it,
    purge_and_delete_give_the_disk_back,
    the_quota_and_the_reserve_hold_back_one_queues_publishers_and_say_why,
    one_stopped_consumer_of_eight_delays_no_other_and_is_named,
);

const MIB: u64 = 1 << 20;
const SMALL_BUDGET: [&str; 2] = ["--max-backlog-bytes", "1MiB"];

/// A body that tells its number throughout.
pub fn body(number: u64, len: usize) -> Vec<u8> {
    let mut body = number.to_le_bytes().repeat(len.div_ceil(8));
    body.truncate(len);
    body
}

/// The number of a body of at least eight bytes, having checked the whole.
#[track_caller]
pub fn number(bytes: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == body(number, bytes.len()), "message {number} is torn");
    number
}

/// Publishes numbered messages, and waits for their confirms.
pub fn publish<'a>(ringway: &Connection, to: impl Into<Envelope<'a>>, numbers: Range<u64>, len: usize) {
    let (mut publisher, to) = (ringway.publisher().unwrap(), to.into());
    numbers.for_each(|number| publisher.publish(to, body(number, len)).unwrap());
    publisher.wait_for_confirms().unwrap();
}

/// Takes these messages, which must be the next of the queue.
#[track_caller]
pub fn expect(ringway: &Connection, queue: &str, numbers: Range<u64>) {
    let mut consumer = ringway.consume(queue).unwrap();
    for expected in numbers {
        assert_eq!(number(receive(&mut consumer).body()), expected, "in queue {queue:?}");
    }
    consumer.ack();
}

/// Repeats a publisher's call until it succeeds, or a queue holds it back for more than the disk's speed.
pub fn attempt(publisher: &mut Publisher, call: impl Fn(&mut Publisher) -> Result<(), Error>) -> Option<Blockage> {
    let mut blockage = None;
    publisher.set_timeout(Duration::from_millis(100));
    eventually("the call succeeds or is blocked", || match call(publisher) {
        Ok(()) => true,
        Err(Error::TimedOut) => false,
        Err(Error::Blocked { queues }) => {
            blockage = queues.into_iter().find(|blockage| blockage.reason != Fullness::DiskSpeed);
            blockage.is_some()
        }
        Err(error) => panic!("{error}"),
    });
    publisher.set_timeout(PATIENCE);
    blockage
}

/// Publishes messages of 1 KiB, numbered from 0, until a queue holds them back.
pub fn publish_until_blocked(publisher: &mut Publisher, to: Envelope<'_>) -> Blockage {
    let next = |publisher: &mut Publisher| publisher.publish(to, body(publisher.published(), 1024));
    (0..200_000).find_map(|_| attempt(publisher, next)).expect("the publisher should have been blocked")
}

/// The length of the files that hold queues' messages.
fn segment_bytes(daemon: &Daemon) -> u64 {
    daemon.place.data_files().iter().filter(|(name, _)| name.starts_with("queue-")).map(|(_, len)| len).sum()
}

#[track_caller]
fn await_spill(daemon: &Daemon, ringway: &Connection, queue: &str) {
    let held = counts(ringway, queue);
    assert!(held.backlog_bytes < 2 * MIB && held.disk_bytes > 4 * MIB, "{held:?}");
    eventually("it is in files", || segment_bytes(daemon) > 2 * MIB);
}

#[track_caller]
fn await_space_given_back(daemon: &Daemon) {
    eventually("the segments are deleted", || segment_bytes(daemon) == 0);
}

fn a_backlog_of_any_messages_goes_to_disk_and_drains_in_order(routers: usize) {
    const COUNT: u64 = 6_000;
    let len = |n: u64| if n % 2000 == 1999 { 3 << 20 } else { [0, 1, 32, 32, 32, 1000, 4099, 20_000][n as usize % 8] };
    let properties =
        |n: u64| Properties { message_id: n.is_multiple_of(7).then(|| n.to_string()), ..Default::default() };
    let (key, is_persistent) = (|n: u64| format!("key.{}", n / 5 % 3), |n: u64| n % 11 < 4);

    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.with_queues(&["q"]);
    ringway.bind(("amq.topic", "q", "#")).unwrap();
    {
        // The routes end with their connection, long before their messages are read back.
        let passer_by = daemon.connect();
        let routes = [0, 5].map(|n| passer_by.prepare("amq.topic", &key(n)).unwrap());
        let mut publisher = passer_by.publisher().unwrap();
        for n in 0..COUNT {
            let (key, properties) = (key(n), properties(n));
            let to = routes.get(n as usize / 5 % 3).map_or(Envelope::new("amq.topic", &key), Envelope::from);
            let to = if is_persistent(n) { to.persistent() } else { to };
            publisher.publish(to.properties(&properties), body(n, len(n))).unwrap();
        }
        publisher.wait_for_confirms().unwrap();
    }
    let _reused_ids = ["other", "keys"].map(|key| ringway.prepare("amq.direct", key).unwrap());
    await_spill(&daemon, &ringway, "q");

    let mut numbers = 0..COUNT;
    drain(&ringway, "q", |message| {
        let n = numbers.next().unwrap();
        assert!(message.body() == body(n, len(n)), "message {n}");
        assert_eq!((message.exchange(), message.routing_key()), ("amq.topic", &*key(n)));
        assert_eq!(message.properties().message_id, properties(n).message_id);
        assert_eq!((message.persistent(), message.redelivered()), (is_persistent(n), false));
    });
    assert!(numbers.is_empty());
    await_space_given_back(&daemon);
    assert_eq!(counts(&ringway, "q").disk_bytes, 0);
}

fn priorities_hold_on_disk(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.connect();
    ringway.declare_queue(Queue::new("q").max_priority(3)).unwrap();
    let priority = |n: u64| (n * 7 % 4) as u8;
    let mut publisher = ringway.publisher().unwrap();
    for n in 0..3_000 {
        let properties = Properties { priority: Some(priority(n)), ..Properties::default() };
        publisher.publish(Envelope::new("", "q").properties(&properties), body(n, 4096)).unwrap();
    }
    publisher.wait_for_confirms().unwrap();
    await_spill(&daemon, &ringway, "q");

    let mut expected = Vec::from_iter(0..3_000);
    expected.sort_by_key(|&n| std::cmp::Reverse(priority(n)));
    assert_eq!(drain(&ringway, "q", |message| number(message.body())), expected);
    await_space_given_back(&daemon);
}

fn a_backlog_stays_in_order_while_it_is_fed_and_drained_at_once(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.with_queues(&["q"]);
    publish(&ringway, ("", "q"), 0..20_000, 500);
    await_spill(&daemon, &ringway, "q");
    std::thread::scope(|scope| {
        scope.spawn(|| (20..80).for_each(|part| publish(&ringway, ("", "q"), part * 1000..part * 1000 + 1000, 500)));
        (0..8).for_each(|part| expect(&ringway, "q", part * 10_000..part * 10_000 + 10_000));
    });
    await_space_given_back(&daemon);
    assert_eq!(counts(&ringway, "q").settled, 80_000);
}

fn a_consumer_that_dies_in_a_backlog_loses_none_of_it(routers: usize) {
    const COUNT: u64 = 20_000;
    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.with_queues(&["q"]);
    publish(&ringway, ("", "q"), 0..COUNT, 1024);
    await_spill(&daemon, &ringway, "q");
    expect(&ringway, "q", 0..7_000);

    // Nobody reads its output, so it stalls with messages in hand.
    let mut doomed = Process::spawn_with(&mut daemon.command(&["consume", "q", "--prefetch", "3000"]), |command| {
        command.stdout(std::process::Stdio::piped())
    });
    eventually("it holds some that were on disk", || counts(&ringway, "q").in_flight > 0);
    doomed.kill();
    eventually("it is gone", || counts(&ringway, "q").consumers == 0);

    let first = counts(&ringway, "q").settled;
    let rest = drain(&ringway, "q", |message| (number(message.body()), message.redelivered()));
    assert!(rest.iter().map(|(number, _)| *number).eq(first..COUNT));
    assert!(rest[0].1 && !rest[3000].1 && rest.is_sorted_by_key(|(_, redelivered)| !redelivered));
    await_space_given_back(&daemon);
}

fn purge_and_delete_give_the_disk_back(routers: usize) {
    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.connect();
    for to in [Envelope::new("", "q"), Envelope::new("", "q").persistent()] {
        for empty in [Connection::purge as fn(&_, &_) -> _, Connection::delete_queue] {
            ringway.declare_queue("q").unwrap();
            publish(&ringway, to, 0..3_000, 4096);
            await_spill(&daemon, &ringway, "q");
            expect(&ringway, "q", 0..500);
            assert_eq!(empty(&ringway, "q").unwrap(), 2_500);
            await_space_given_back(&daemon);

            ringway.declare_queue("q").unwrap();
            publish(&ringway, to, 5_000..5_500, 4096);
            assert!(drain(&ringway, "q", |message| number(message.body())).into_iter().eq(5_000..5_500));
        }
    }
}

fn the_quota_and_the_reserve_hold_back_one_queues_publishers_and_say_why(routers: usize) {
    for (limit, reason, advice) in [
        (["--max-queue-bytes", "8MiB"], Fullness::Quota, "raise --max-queue-bytes"),
        (["--min-free-disk-bytes", "1000TiB"], Fullness::DiskSpace, "disk, which is nearly full"),
    ] {
        let daemon = Daemon::with_routers(routers, &[SMALL_BUDGET, limit].concat());
        let ringway = daemon.with_queues(&["hog", "other"]);
        let mut publisher = ringway.publisher().unwrap();
        let blockage = publish_until_blocked(&mut publisher, Envelope::new("", "hog"));
        assert_eq!(blockage, Blockage { queue: "hog".into(), reason });
        assert_mentions(daemon.run(&["list", "clients"]).success(), &["\"hog\"", advice]);
        let listed = daemon.json(&["list", "queues", "--json"]);
        assert_eq!(json!([listed[0]["full_reason"], listed[1]["full_reason"]]), json!([reason.as_str(), null]));
        let hog = counts(&ringway, "hog");
        let least = if reason == Fullness::Quota { 8 * MIB } else { MIB / 2 };
        assert!((least..least + 8 * MIB).contains(&(hog.backlog_bytes + hog.disk_bytes)), "{hog:?}");

        for to in [Envelope::new("", "other"), Envelope::new("", "other").persistent()] {
            std::thread::scope(|scope| {
                scope.spawn(|| publish(&ringway, to, 0..3_000, 1024));
                expect(&ringway, "other", 0..3_000);
            });
        }
        assert!(publisher.confirmed() < publisher.published());
        expect(&ringway, "hog", 0..publisher.published());
        publisher.wait_for_confirms().unwrap();
    }
}

fn one_stopped_consumer_of_eight_delays_no_other_and_is_named(routers: usize) {
    const COUNT: u64 = 8_000;
    let line = |n: u64| format!("{n:01000}");
    let daemon = Daemon::with_routers(routers, &SMALL_BUDGET);
    let ringway = daemon.connect();
    let mut consumers = Vec::from_iter((0..8).map(|index| {
        let queue = ringway.declare_queue(&format!("q{index}")).unwrap().name;
        ringway.bind(("amq.fanout", &*queue, "")).unwrap();
        let consumer = Process::spawn(&mut daemon.command(&["consume", &queue, "--count", &COUNT.to_string()]));
        eventually("it consumes", || counts(&ringway, &queue).consumers == 1);
        consumer
    }));
    let mut stopped = consumers.remove(3);
    stopped.signal(Signal::STOP);

    let mut publisher = ringway.publisher().unwrap();
    (0..COUNT).for_each(|n| publisher.publish(("amq.fanout", ""), line(n)).unwrap());
    publisher.wait_for_confirms().unwrap();
    let got_all = |consumer: &mut Process| consumer.finish().success().lines().eq((0..COUNT).map(line));
    assert!(consumers.iter_mut().all(got_all));
    assert!(counts(&ringway, "q3").disk_bytes > 0);

    let table = daemon.run(&["list", "queues"]).success();
    let named = Vec::from_iter(table.lines().filter(|row| row.contains("(pid ")));
    assert_eq!(named.len(), 1, "{table}");
    assert_mentions(named[0], &["q3", &format!("(pid {})", stopped.child.id())]);

    stopped.signal(Signal::CONT);
    assert!(got_all(&mut stopped));
    await_space_given_back(&daemon);
}

#[test]
fn a_thousand_backlogs_share_one_budget_before_and_after_a_restart() {
    const BUDGET: [&str; 2] = ["--max-backlog-bytes", "4MiB"];
    let daemon = Daemon::start(&BUDGET);
    let names = Vec::from_iter((0..1000).map(|index| format!("q{index}")));
    let queues = names.iter().map(|name| json!({"name": name, "durable": true}));
    let bindings = names.iter().map(
        |name| json!({"source": "amq.fanout", "destination": name, "destination_type": "queue", "routing_key": ""}),
    );
    let definitions = json!({"queues": Value::from_iter(queues), "bindings": Value::from_iter(bindings)});
    let check_memory = |ringway: &Connection| {
        let counts = Vec::from_iter(ringway.queues().unwrap().into_iter().map(|status| status.counts));
        assert!(counts.len() == 1000 && counts.iter().all(|counts| counts.ready == 50));
        let memory: u64 = counts.iter().map(|counts| counts.backlog_bytes).sum();
        assert!(memory < 5 * MIB, "the backlogs take {memory} bytes");
    };

    let ringway = daemon.connect();
    ringway.import(definitions.to_string(), "/", true).unwrap();
    publish(&ringway, Envelope::new("amq.fanout", "").persistent(), 0..50, 1024);
    check_memory(&ringway);

    let daemon = daemon.restart(Signal::KILL, &BUDGET);
    let ringway = daemon.connect();
    names
        .iter()
        .step_by(100)
        .for_each(|name| assert_eq!(number(ringway.getter(name).unwrap().get().unwrap().unwrap().body()), 0));
    check_memory(&ringway);
    names.iter().step_by(10).for_each(|name| expect(&ringway, name, 0..50));
}

/// Fills a queue of a daemon that has the default limits, and drains it.
fn a_long_backlog_drains_in_order_within_512_mib(bytes: u64, len: usize, persistent: bool) {
    let daemon = Daemon::start(&[]);
    let (ringway, count, to) = (daemon.with_queues(&["q"]), bytes / len as u64, Envelope::new("", "q"));
    publish(&ringway, if persistent { to.persistent() } else { to }, 0..count, len);
    assert!(segment_bytes(&daemon) > bytes - 512 * MIB);
    expect(&ringway, "q", 0..count);
    eventually("the space is given back", || daemon.place.data_files().values().sum::<u64>() < 2 * MIB);
    let peak = daemon.peak_resident_bytes();
    println!("{count} messages of {len} bytes, persistent: {persistent}; {} MiB resident at most", peak / MIB);
    assert!(peak < 512 * MIB);
}

#[test]
#[ignore = "writes 5 GiB"]
fn five_gib_of_transient_messages() {
    a_long_backlog_drains_in_order_within_512_mib(5 << 30, 4096, false);
}

#[test]
#[ignore = "writes 5 GiB"]
fn five_gib_of_persistent_messages() {
    a_long_backlog_drains_in_order_within_512_mib(5 << 30, 4096, true);
}

#[test]
#[ignore = "writes 1 GiB"]
fn one_gib_of_tiny_messages() {
    a_long_backlog_drains_in_order_within_512_mib(1 << 30, 32, false);
}
