//! Explicit acknowledgements, consumer options, cancelling and getting.

use crate::common::{Daemon, PATIENCE, assert_mentions, counts, drain, eventually, receive};
use ringway_ipc::{
    Connection, ConsumeOptions, Envelope, Error, ExplicitConsumer, ExplicitDelivery, Outcome, Properties, Queue,
    Refusal, Tag, Waitable, wait_any,
};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

with_one_and_three_routers!(
    messages_are_acknowledged_requeued_and_rejected_in_any_order,
    one_held_message_does_not_jam_the_ring,
    workers_that_requeue_at_times_acknowledge_each_message_once,
    a_cancelled_consumer_reads_and_settles_what_it_has_and_then_fails,
    wait_any_takes_both_kinds_and_gives_no_verdict,
);

const MOMENT: Duration = Duration::from_millis(30);

fn prefetch(prefetch: u16) -> ConsumeOptions {
    ConsumeOptions { prefetch: Some(prefetch), ..ConsumeOptions::default() }
}

/// Publishes the messages `[0]` to `[count - 1]` to queue `q`.
fn fill(ringway: &Connection, count: u8) {
    let mut publisher = ringway.publisher().unwrap();
    (0..count).for_each(|number| publisher.publish(("", "q"), [number]).unwrap());
    publisher.wait_for_confirms().unwrap();
}

#[track_caller]
fn next(consumer: &mut ExplicitConsumer) -> ExplicitDelivery<'_> {
    consumer.recv_timeout(PATIENCE).unwrap().expect("a message should have come")
}

fn tags<const N: usize>(consumer: &mut ExplicitConsumer) -> [Tag; N] {
    std::array::from_fn(|_| next(consumer).tag())
}

/// The number of each message that is left, and whether it is flagged.
fn left(ringway: &Connection, queue: &str) -> Vec<(u8, bool)> {
    drain(ringway, queue, |message| (message.body()[0], message.redelivered()))
}

fn messages_are_acknowledged_requeued_and_rejected_in_any_order(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["dead"]);
    ringway.declare_queue(Queue::new("q").dead_letter_exchange("").dead_letter_routing_key("dead")).unwrap();
    fill(&ringway, 6);
    let mut consumer = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    let tags: [Tag; 6] = tags(&mut consumer);
    consumer.ack(tags[4]).unwrap();
    consumer.reject(tags[1]).unwrap();
    consumer.requeue(tags[3]).unwrap();
    let again = next(&mut consumer);
    assert_eq!((again.body(), again.redelivered(), again.tag().number()), (&[3][..], true, 7));
    again.reject();
    consumer.settle_through(tags[2], Outcome::Ack).unwrap();
    assert_eq!(consumer.unsettled(), 1);
    drop(consumer);

    let counts_of_q = counts(&ringway, "q");
    assert_eq!((counts_of_q.settled, counts_of_q.rejected), (3, 2));
    assert_eq!(left(&ringway, "q"), [(5, true)]);
    eventually("the dead letters arrive", || counts(&ringway, "dead").ready == 2);
    assert_eq!(left(&ringway, "dead"), [(1, false), (3, false)]);
}

#[test]
fn a_tag_that_is_not_open_is_an_error_that_harms_nothing() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    fill(&ringway, 4);
    let [mut ours, mut theirs] = [(); 2].map(|()| ringway.consume_explicit("q", prefetch(2)).unwrap());
    let ([first, second], [foreign]) = (tags(&mut ours), tags(&mut theirs));
    ours.ack(second).unwrap();
    for tag in [second, foreign] {
        let error = ours.settle_through(tag, Outcome::Reject).unwrap_err();
        assert!(matches!(error, Error::UnknownTag(unknown) if unknown == tag), "{error}");
    }
    ours.ack(first).unwrap();
    let counts = counts(&ringway, "q");
    assert_eq!((counts.settled, counts.rejected, counts.in_flight), (2, 0, 2));
}

#[test]
fn dropping_acknowledges_nothing_and_flags_only_what_was_received() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    fill(&ringway, 4);
    let mut consumer = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    let _: [Tag; 2] = tags(&mut consumer);
    drop(consumer);
    assert_eq!(left(&ringway, "q"), [(0, true), (1, true), (2, false), (3, false)]);
}

#[test]
fn the_options_reach_the_queue() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    fill(&ringway, 5);
    assert_mentions(ringway.consume_with("q", prefetch(0)).unwrap_err(), &["prefetch"]);
    let options = ConsumeOptions { prefetch: Some(2), exclusive: true, priority: -3 };
    let mut consumer = ringway.consume_with("q", options).unwrap();
    assert!(matches!(ringway.consume("q"), Err(Error::Refused(Refusal::InUse(_)))));
    receive(&mut consumer).ack();
    eventually("it holds its prefetch", || counts(&ringway, "q").ready == 2);
    let status = ringway.queue("q").unwrap().consumers.remove(0);
    assert_eq!((status.options, status.in_flight, status.settled), (options, 2, 1));
}

fn one_held_message_does_not_jam_the_ring(routers: usize) {
    const COUNT: usize = 20_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    fill(&ringway, 1);
    let mut consumer = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    let [held] = tags(&mut consumer);
    let route = ringway.prepare("", "q").unwrap();
    ringway.publisher().unwrap().publish_many(&route, 2000, COUNT, |body| body.fill(9)).unwrap();
    let mut received = 0;
    while received < COUNT {
        assert!(consumer.wait(PATIENCE).unwrap());
        received += consumer.try_recv_many(100, |delivery| delivery.ack()).unwrap();
    }
    consumer.requeue(held).unwrap();
    assert_eq!(next(&mut consumer).body(), [0]);
    assert_eq!(counts(&ringway, "q").settled, COUNT as u64);
}

fn workers_that_requeue_at_times_acknowledge_each_message_once(routers: usize) {
    const COUNT: u32 = 30_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    let done = AtomicUsize::new(0);
    let work = |held: u16| {
        let mut consumer = daemon.connect().consume_explicit("q", prefetch(held)).unwrap();
        let (mut numbers, began) = (Vec::new(), std::time::Instant::now());
        while done.load(Relaxed) < COUNT as usize && began.elapsed() < PATIENCE {
            let Some(delivery) = consumer.recv_timeout(MOMENT).unwrap() else { continue };
            let number = u32::from_le_bytes(delivery.body().try_into().unwrap());
            if number.is_multiple_of(7) && !delivery.redelivered() {
                delivery.requeue();
            } else {
                delivery.ack();
                numbers.push(number);
                done.fetch_add(1, Relaxed);
            }
        }
        numbers
    };
    let mut numbers = std::thread::scope(|scope| {
        let workers = [1, 3, 64, 1000].map(|held| scope.spawn(move || work(held)));
        let mut publisher = ringway.publisher().unwrap();
        (0..COUNT).for_each(|number| publisher.publish(("", "q"), number.to_le_bytes()).unwrap());
        workers.map(|worker| worker.join().unwrap()).concat()
    });
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..COUNT));
    assert_eq!(counts(&ringway, "q").settled, u64::from(COUNT));
}

fn a_cancelled_consumer_reads_and_settles_what_it_has_and_then_fails(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["q"]);
    fill(&ringway, 6);
    let mut explicit = ringway.consume_explicit("q", prefetch(2)).unwrap();
    let mut in_order = ringway.consume_with("q", prefetch(2)).unwrap();
    eventually("both hold their prefetch", || counts(&ringway, "q").in_flight == 4);
    explicit.cancel().unwrap();
    in_order.cancel().unwrap();
    assert_eq!(counts(&ringway, "q").consumers, 0);

    let [first, second] = tags(&mut explicit);
    explicit.ack(first).unwrap();
    assert!(matches!(explicit.recv_timeout(PATIENCE), Err(Error::Cancelled(queue)) if queue == "q"));
    explicit.requeue(second).unwrap();
    assert_eq!([(); 2].map(|()| receive(&mut in_order).body()[0]), [2, 3]);
    assert!(matches!(in_order.try_recv(), Err(Error::Cancelled(_))));
    assert_eq!(left(&ringway, "q"), [(1, true), (4, false), (5, false)]);
}

fn wait_any_takes_both_kinds_and_gives_no_verdict(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["other", "q"]);
    let mut in_order = ringway.consume("other").unwrap();
    let mut explicit = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    fill(&ringway, 1);
    assert_eq!(wait_any(&mut [&mut in_order as &mut dyn Waitable, &mut explicit], PATIENCE).unwrap(), Some(1));
    let _: [Tag; 1] = tags(&mut explicit);
    assert_eq!(wait_any(std::slice::from_mut(&mut explicit), MOMENT).unwrap(), None);
    assert_eq!(counts(&ringway, "q").in_flight, 1);
}

#[test]
fn a_getter_takes_only_what_it_asks_for() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut getter = ringway.getter("q").unwrap();
    assert!(getter.get().unwrap().is_none());
    fill(&ringway, 4);
    let first = getter.get().unwrap().unwrap().tag();
    assert_eq!((getter.ready(), counts(&ringway, "q").consumers), (3, 0));
    getter.get().unwrap().unwrap().ack();
    getter.requeue(first).unwrap();
    let again = getter.get().unwrap().unwrap();
    assert_eq!((again.body(), again.redelivered()), (&[0][..], true));
    assert_eq!(ringway.get("q").unwrap().unwrap().body(), [2]);
    drop(getter);
    assert_eq!(left(&ringway, "q"), [(0, true), (3, false)]);
}

#[test]
fn a_getter_gets_the_largest_messages_one_after_another() {
    let daemon = Daemon::start(&["--max-message-bytes", "1MiB"]);
    let ringway = daemon.with_queues(&["q"]);
    let sizes = [1 << 20, 10, 1 << 20, 1 << 20, 700_000, 1 << 20, 0, 1 << 20];
    let mut publisher = ringway.publisher().unwrap();
    sizes.iter().for_each(|&size| publisher.publish(("", "q"), vec![7; size]).unwrap());
    let mut getter = ringway.getter("q").unwrap();
    assert_eq!(sizes.map(|_| getter.get().unwrap().unwrap().body().len()), sizes);
}

#[test]
fn a_copy_has_all_of_a_message_and_outlives_its_ring() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    ringway.bind(("amq.direct", "q", "key")).unwrap();
    let route = ringway.prepare("amq.direct", "key").unwrap();
    let properties = Properties { app_id: Some("test".into()), ..Properties::default() };
    let envelope = Envelope::from(&route).properties(&properties);
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish_archived(envelope.persistent(), &vec![1u128, 2]).unwrap();
    publisher.publish(envelope, "").unwrap();

    let [copy, plain] = [(); 2].map(|()| ringway.get("q").unwrap().unwrap());
    let message = copy.message();
    assert_eq!((message.exchange(), message.routing_key()), ("amq.direct", "key"));
    assert_eq!(message.properties().app_id, properties.app_id);
    assert_eq!(message.archived::<Vec<u128>>().unwrap()[1], 2);
    assert!(message.persistent() && !plain.message().persistent());
    assert!(ringway.get("q").unwrap().is_none());
    assert_eq!(counts(&ringway, "q").settled, 2);
}
