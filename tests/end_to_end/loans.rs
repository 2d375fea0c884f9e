//! Loaned buffers, and messages that are larger than a ring.

use crate::common::{Daemon, PATIENCE, Process, assert_mentions, counts, drain, eventually, receive};
use ringway_ipc::{Connection, ConsumeOptions, Envelope, Error, Message, Overflow, Properties, Publisher, Queue};
use rustix::process::Signal;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

with_one_and_three_routers!(
    one_buffer_reaches_every_kind_of_consumer_without_a_copy,
    a_stalled_queue_copies_past_its_quota_and_the_others_go_on_borrowing,
    large_messages_take_every_way_through_a_queue,
    a_loan_is_stored_if_it_is_persistent,
    a_loan_stays_whole_among_messages_that_fill_the_links,
);

const FRAME: usize = 100_000;
const LARGE: usize = (17 << 20) + 1;

/// Bytes that differ from those of any other number, wherever they are cut.
fn body(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    bytes
}

fn lend<'a>(publisher: &mut Publisher, to: impl Into<Envelope<'a>>, number: usize) {
    let mut loan = publisher.loan(FRAME).unwrap();
    loan.copy_from_slice(&body(number, FRAME));
    publisher.publish_loan(to, loan).unwrap();
}

/// Checks a frame, and returns whether it came without a copy.
#[track_caller]
fn is_frame(message: Message<'_>, number: usize) -> bool {
    assert!(message.body() == body(number, FRAME), "this is not frame {number}");
    message.is_loaned()
}

fn fan_out(daemon: &Daemon, queues: impl IntoIterator<Item = Queue>) -> Connection {
    let ringway = daemon.connect();
    for queue in queues {
        let name = ringway.declare_queue(queue).unwrap().name;
        ringway.bind(("amq.fanout", name.as_str(), "")).unwrap();
    }
    ringway
}

/// The memory of each pool that the daemon has.
fn pools(daemon: &Daemon) -> Vec<u64> {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.process.child.id())).unwrap();
    let pools = descriptors.filter_map(|entry| {
        let path = entry.ok()?.path();
        let name = std::fs::read_link(&path).ok()?.to_string_lossy().into_owned();
        let pool = std::fs::metadata(path)
            .ok()
            .filter(|_| name.contains("ringway-loans") || name.contains("ringway-large"))?;
        Some((pool.ino(), pool.blocks() * 512))
    });
    BTreeMap::from_iter(pools).into_values().collect()
}

#[allow(unsafe_code)]
fn one_buffer_reaches_every_kind_of_consumer_without_a_copy(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let queues = [Queue::new("live"), Queue::new("explicit"), Queue::new("got"), Queue::new("newest").keep_newest(1)];
    let ringway = fan_out(&daemon, queues);
    let mut live = ringway.consume("live").unwrap();
    let mut explicit = ringway.consume_explicit("explicit", ConsumeOptions::default()).unwrap();
    let mut publisher = ringway.publisher().unwrap();

    let mut loan = publisher.loan(2 * FRAME).unwrap();
    loan.truncate(FRAME);
    loan.copy_from_slice(&body(1, FRAME));
    let stolen = loan.as_mut_ptr();
    let properties = Properties { message_id: Some("first".into()), ..Properties::default() };
    publisher.publish_loan(Envelope::new("amq.fanout", "camera").properties(&properties), loan).unwrap();
    publisher.wait_for_confirms().unwrap();

    let (mut getter, mut newest) = (ringway.getter("got").unwrap(), ringway.consume("newest").unwrap());
    explicit.recv_timeout(PATIENCE).unwrap().unwrap().requeue();
    let (again, got) = (explicit.recv_timeout(PATIENCE).unwrap().unwrap(), getter.get().unwrap().unwrap());
    assert!(again.redelivered());
    let (first, latest) = (receive(&mut live), receive(&mut newest));
    let messages = [first.message(), again.message(), got.message(), latest.message()];
    for message in messages {
        assert!(is_frame(message, 1));
        assert_eq!(
            (message.routing_key(), message.properties(), message.body_len()),
            ("camera", properties.clone(), FRAME)
        );
    }

    // A publisher that breaks the rules shows that they all read its own bytes, and spoils no safe copy.
    // SAFETY: The publisher keeps the pool mapped, and no slice of it is in use.
    unsafe { stolen.write_bytes(7, FRAME) };
    for message in messages {
        // SAFETY: Nothing writes the buffer any more.
        assert!(unsafe { message.body_in_place() } == [7; FRAME]);
        assert!(is_frame(message, 1) && message.to_owned().body() == body(1, FRAME));
    }
}

fn a_stalled_queue_copies_past_its_quota_and_the_others_go_on_borrowing(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = fan_out(&daemon, ["quick", "stalled", "unread"].map(Queue::new));
    let (mut quick, mut stalled) = (ringway.consume("quick").unwrap(), ringway.consume("stalled").unwrap());
    let (mut publisher, route) = (ringway.publisher().unwrap(), ringway.prepare("amq.fanout", "key").unwrap());
    for number in 0..300 {
        lend(&mut publisher, &route, number);
        // A router that lags would keep buffers too.
        publisher.wait_for_confirms().unwrap();
        assert!(is_frame(receive(&mut quick).message(), number));
    }
    assert!(matches!(pools(&daemon)[..], [bytes] if bytes < 64 * FRAME as u64));

    // What the first consumer had is given to the next, still on loan.
    assert!(is_frame(receive(&mut stalled).message(), 0));
    drop((stalled, publisher, quick));
    for queue in ["stalled", "unread"] {
        let mut numbers = 0..;
        let loaned = drain(&ringway, queue, |message| is_frame(message, numbers.next().unwrap()));
        assert_eq!(loaned, Vec::from_iter((0..300).map(|number| number < 32)));
    }
    ringway.purge("quick").unwrap();
    eventually("the pool is freed", || pools(&daemon).is_empty());
}

#[test]
fn a_loan_outlives_its_publisher_and_a_killed_reader_frees_its_share() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["frames", "other"]);
    let reader = Process::spawn(&mut daemon.command(&["consume", "other"]));
    eventually("the reader is there", || counts(&ringway, "other").consumers == 1);
    reader.signal(Signal::STOP);
    {
        let mut publisher = daemon.connect().publisher().unwrap();
        lend(&mut publisher, ("", "frames"), 0);
        (1..20).for_each(|number| lend(&mut publisher, ("", "other"), number));
    }
    assert_eq!(counts(&ringway, "other").in_flight, 19);
    assert!(pools(&daemon)[0] >= 20 * FRAME as u64);

    drop(reader);
    eventually("the reader's messages are back", || counts(&ringway, "other").ready == 19);
    ringway.purge("other").unwrap();
    eventually("only one buffer is left", || pools(&daemon)[0] < 2 * FRAME as u64);
    let mut consumer = ringway.consume("frames").unwrap();
    let delivery = receive(&mut consumer);
    ringway.delete_queue("frames").unwrap();
    assert!(is_frame(delivery.message(), 0));
    drop(consumer);
    eventually("the pool is freed", || pools(&daemon).is_empty());
}

#[test]
fn loans_can_be_many_unpublished_small_or_foreign_and_come_back_from_an_error() {
    let daemon = Daemon::start(&["--max-message-bytes", "1MiB"]);
    let ringway = daemon.with_queues(&["q"]);
    let (mut publisher, mut foreign) = (ringway.publisher().unwrap(), daemon.connect().publisher().unwrap());
    assert_mentions(publisher.loan((1 << 20) + 1).unwrap_err(), &["1048577", "--max-message-bytes"]);
    (0..200).for_each(|_| drop(publisher.loan(FRAME).unwrap()));
    assert!(matches!(pools(&daemon)[..], [bytes] if bytes < 2 * FRAME as u64));

    let sizes = Vec::from_iter([0, 1, 1000, 1 << 20].into_iter().chain([FRAME; 150]));
    let mut loans = Vec::from_iter(sizes.iter().map(|&len| publisher.loan(len).unwrap()));
    loans.iter_mut().zip(0..).for_each(|(loan, number)| loan.copy_from_slice(&body(number, sizes[number])));
    for (loan, number) in loans.into_iter().zip(0..) {
        let through = if number % 10 == 9 { &mut foreign } else { &mut publisher };
        let unpublished = through.publish_loan(("nowhere", "q"), loan).unwrap_err();
        assert_mentions(&unpublished, &["nowhere"]);
        through.try_publish_loan(("", "q"), unpublished.loan).unwrap();
        through.wait_for_confirms().unwrap();
    }
    let bodies = drain(&ringway, "q", |message| message.body().to_vec());
    assert!(bodies == Vec::from_iter(sizes.iter().zip(0..).map(|(&len, number)| body(number, len))));
}

#[test]
fn a_stalled_consumer_of_the_newest_frame_resumes_with_it() {
    let daemon = Daemon::start(&[]);
    let ringway = fan_out(&daemon, [Queue::new("newest").keep_newest(1)]);
    let (mut consumer, mut publisher) = (ringway.consume("newest").unwrap(), ringway.publisher().unwrap());
    for last in [99, 199] {
        (last - 99..=last).for_each(|number| lend(&mut publisher, ("amq.fanout", ""), number));
        publisher.wait_for_confirms().unwrap();
        let delivery = receive(&mut consumer);
        is_frame(delivery.message(), last);
        assert_eq!(delivery.missed(), 99);
    }
}

fn large_messages_take_every_way_through_a_queue(routers: usize) {
    let daemon = Daemon::with_routers(routers, &["--max-backlog-bytes", "40MiB"]);
    let ringway = daemon.with_queues(&["dead"]);
    ringway.declare_queue(Queue::new("q").dead_letter_exchange("").dead_letter_routing_key("dead")).unwrap();
    let mut publisher = ringway.publisher().unwrap();
    let sizes = [LARGE, 10, LARGE, LARGE, LARGE, 10, LARGE];
    sizes.iter().zip(0..).for_each(|(&len, number)| publisher.publish(("", "q"), body(number, len)).unwrap());
    publisher.wait_for_confirms().unwrap();
    assert!(counts(&ringway, "q").disk_bytes > 2 * LARGE as u64);

    let mut consumer = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    for (&len, number) in sizes.iter().zip(0..) {
        let delivery = consumer.recv_timeout(PATIENCE).unwrap().unwrap();
        assert!(delivery.body() == body(number, len), "message {number}");
        delivery.reject();
    }
    drop(consumer);
    eventually("all are dead", || counts(&ringway, "dead").ready == 7);
    let mut consumer = ringway.consume("dead").unwrap();
    for (&len, number) in sizes.iter().zip(0..) {
        assert!(receive(&mut consumer).body() == body(number, len), "dead letter {number}");
    }
    consumer.ack();

    publisher.publish(Envelope::new("", "nowhere").mandatory(), body(9, LARGE)).unwrap();
    publisher.wait_for_confirms().unwrap();
    assert!(publisher.take_returned().unwrap().unwrap().body == body(9, LARGE));
    eventually("the memory is back, with all clients still there", || pools(&daemon).is_empty());
}

fn a_loan_is_stored_if_it_is_persistent(routers: usize) {
    let mut daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.options().reconnect(PATIENCE).open().unwrap();
    ringway.declare_queue("q").unwrap();
    let (mut consumer, mut publisher) = (ringway.consume("q").unwrap(), ringway.publisher().unwrap());
    let to = Envelope::new("", "q").persistent();
    lend(&mut publisher, to, 0);
    publisher.publish(to, body(1, LARGE)).unwrap();
    publisher.wait_for_confirms().unwrap();
    let mut unpublished = publisher.loan(FRAME).unwrap();
    unpublished.copy_from_slice(&body(2, FRAME));

    // The consumer has not mapped the pool, so its ring ends at the first loan. The limit is lower now, too.
    daemon.process.kill();
    let _daemon = Daemon::launch(&daemon.place, &mut daemon.place.serve(&["--max-message-bytes", "1MiB"]));
    eventually("the connection has noticed", || ringway.queue("q").is_ok());
    publisher.publish_loan(to, unpublished).unwrap();
    lend(&mut publisher, to, 3);
    for (number, len) in [FRAME, LARGE, FRAME, FRAME].into_iter().enumerate() {
        assert!(receive(&mut consumer).body() == body(number, len), "message {number}");
    }
}

#[test]
fn a_full_queue_holds_back_loans_too() {
    let daemon = Daemon::start(&[]);
    let ringway = fan_out(&daemon, [Queue::new("q").max_length(2).overflow(Overflow::Block)]);
    let mut publisher = ringway.publisher().unwrap();
    publisher.set_timeout(Duration::from_millis(500));
    let error = (0..100).find_map(|_| {
        let loan = publisher.loan(FRAME).ok()?;
        publisher
            .publish_loan(("", "q"), loan)
            .err()
            .filter(|unpublished| !matches!(unpublished.error, Error::TimedOut))
    });
    assert!(matches!(error.unwrap().error, Error::Blocked { .. }));
    assert!(counts(&ringway, "q").ready < 30);
}

#[test]
fn a_message_of_256_mebibytes_arrives_and_a_longer_one_is_refused() {
    let daemon = Daemon::start(&["--max-memory-bytes", "1GiB"]);
    let ringway = daemon.with_queues(&["q"]);
    let (mut consumer, mut publisher) = (ringway.consume("q").unwrap(), ringway.publisher().unwrap());
    let bytes = body(1, (256 << 20) + 1);
    assert_mentions(publisher.publish(("", "q"), &bytes).unwrap_err(), &["268435457", "--max-message-bytes"]);
    assert_mentions(publisher.claim(("", "q"), LARGE).err().unwrap(), &["claim", "loan", "16777216"]);
    publisher.publish(("", "q"), &bytes[1..]).unwrap();
    let delivery = receive(&mut consumer);
    assert!(delivery.body() == &bytes[1..]);
    // A copy would start a few bytes into its pages.
    assert_eq!(delivery.body().as_ptr().addr() % 4096, 0);
    consumer.ack();
    eventually("its memory is back", || pools(&daemon).is_empty());
}

fn a_loan_stays_whole_among_messages_that_fill_the_links(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = fan_out(&daemon, ["a", "b", "c"].map(Queue::new));
    let (mut publisher, filler) = (ringway.publisher().unwrap(), vec![0; 600 << 10]);
    for number in 0..30 {
        publisher.publish(("amq.fanout", ""), &filler).unwrap();
        lend(&mut publisher, ("amq.fanout", ""), number);
    }
    for queue in ["a", "b", "c"] {
        let mut numbers = 0..;
        let check = |message: Message<'_>| message.body_len() != FRAME || is_frame(message, numbers.next().unwrap());
        assert_eq!(drain(&ringway, queue, check), [true; 60]);
    }
}
