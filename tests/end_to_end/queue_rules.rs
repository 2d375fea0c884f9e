//! Limits, times to live, dead letters, priorities and policies, under traffic and across routers.

use crate::common::{Daemon, PATIENCE, Process, counts, drain, eventually, receive};
use ringway_ipc::{
    Connection, ConsumeOptions, Envelope, Error, ExchangeType, Fullness, Message, Overflow, Properties, Publisher,
    Queue, Refusal, Value,
};
use rustix::process::Signal;
use serde_json::json;
use std::ops::Range;
use std::time::{Duration, Instant};

with_one_and_three_routers!(
    a_blocking_queue_passes_all_that_several_publishers_send,
    a_blocking_queue_of_no_length_confirms_only_what_a_consumer_has,
    queues_that_reject_each_keep_their_own_share_and_the_publisher_hears_once,
    what_drop_head_pushes_out_arrives_as_dead_letters_in_order,
    a_backlog_on_disk_expires_into_dead_letters_in_order,
    arguments_policies_and_operator_policies_combine_as_in_rabbitmq,
    a_new_policy_acts_on_the_messages_that_wait,
    a_policy_starts_and_ends_blocking_and_rejecting_for_a_publisher_that_is_open,
    a_policy_time_to_live_spares_the_messages_that_came_before_it,
    x_death_counts_every_round_of_a_retry_loop,
    a_full_dead_letter_queue_holds_back_the_publishers_of_its_source_and_loses_nothing,
    a_dead_letter_queue_that_rejects_counts_what_it_refused_and_holds_nobody_back,
    messages_expire_behind_a_consumer_that_has_stalled,
    a_higher_priority_overtakes_all_but_what_a_consumer_holds,
    a_queue_expires_only_once_it_is_left_alone,
    an_auto_delete_queue_goes_when_its_consumer_is_killed,
);

const HOUR: Duration = Duration::from_secs(3600);
const NONE: [u64; 0] = [];

fn with_queues<const N: usize>(daemon: &Daemon, queues: [Queue; N]) -> Connection {
    let ringway = daemon.connect();
    queues.into_iter().for_each(|queue| drop(ringway.declare_queue(queue).unwrap()));
    ringway
}

fn dying_into(queue: &str, dead: &str) -> Queue {
    Queue::new(queue).dead_letter_exchange("").dead_letter_routing_key(dead)
}

/// Returns the numbers that were refused.
fn publish<'a>(ringway: &Connection, to: impl Into<Envelope<'a>> + Copy, numbers: Range<u64>) -> Vec<u64> {
    publish_on(&mut ringway.publisher().unwrap(), to, numbers)
}

fn publish_on<'a>(publisher: &mut Publisher, to: impl Into<Envelope<'a>> + Copy, numbers: Range<u64>) -> Vec<u64> {
    publisher.set_collect_rejections(true);
    numbers.for_each(|number| publisher.publish(to, number.to_ne_bytes()).unwrap());
    publisher.wait_for_confirms().unwrap();
    let returned = std::iter::from_fn(|| publisher.take_returned().unwrap());
    let refused = returned.inspect(|returned| assert!(matches!(returned.reason, Refusal::QueueFull(_))));
    refused.map(|returned| u64::from_ne_bytes(returned.body.try_into().unwrap())).collect()
}

fn number(message: Message<'_>) -> u64 {
    u64::from_ne_bytes(message.body().try_into().unwrap())
}

/// Waits until a queue holds as many messages as `expected`, and takes them.
#[track_caller]
fn assert_holds(ringway: &Connection, queue: &str, expected: impl IntoIterator<Item = u64>) {
    let expected = Vec::from_iter(expected);
    eventually("the messages are there", || counts(ringway, queue).messages() >= expected.len() as u64);
    let found = drain(ringway, queue, number);
    let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
    assert_eq!((found.len(), difference), (expected.len(), None), "in queue {queue:?}");
}

/// The queue, reason and count of each entry of `x-death`.
fn deaths(message: Message<'_>) -> Vec<(String, String, i64)> {
    let Some(Value::Array(deaths)) = message.properties().headers.and_then(|headers| headers.get("x-death")) else {
        return Vec::new();
    };
    let summary = |death: &Value| {
        let Value::Table(death) = death else { panic!("{death:?}") };
        let text = |key| death.get(key).unwrap().as_str().unwrap().to_string();
        (text("queue"), text("reason"), death.get("count").unwrap().as_integer().unwrap())
    };
    deaths.iter().map(summary).collect()
}

/// Adds or replaces the policy of the queue `q`.
fn set_policy(ringway: &Connection, definition: serde_json::Value) {
    let policy = json!({"name": "p", "pattern": "^q$", "definition": definition});
    ringway.import(json!({"policies": [policy]}).to_string(), "/", false).unwrap();
}

/// Checks that a message is held back, and why.
#[track_caller]
fn assert_blocked(publisher: &mut Publisher, queue: &str, reason: Fullness) {
    publisher.set_timeout(Duration::from_millis(50));
    let mut outcome = Err(Error::TimedOut);
    eventually("the daemon answers", || {
        outcome = publisher.wait_for_confirms();
        !matches!(outcome, Err(Error::TimedOut))
    });
    let Err(Error::Blocked { queues }) = outcome else { panic!("{outcome:?}") };
    assert_eq!(Vec::from_iter(queues.iter().map(|full| (&*full.queue, full.reason))), [(queue, reason)]);
    publisher.set_timeout(PATIENCE);
}

fn a_blocking_queue_passes_all_that_several_publishers_send(routers: usize) {
    const EACH: u64 = 5_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, [Queue::new("q").max_length_bytes(400).overflow(Overflow::Block)]);
    let mut next = [0, EACH, 2 * EACH];
    std::thread::scope(|scope| {
        for first in next {
            let ringway = daemon.connect();
            scope.spawn(move || assert_eq!(publish(&ringway, ("", "q"), first..first + EACH), NONE));
        }
        eventually("the queue is full", || counts(&ringway, "q").full == Some(Fullness::Limit));
        let mut consumer = ringway.consume("q").unwrap();
        for _ in 0..3 * EACH {
            let number = number(receive(&mut consumer).message());
            assert_eq!(number, std::mem::replace(&mut next[(number / EACH) as usize], number + 1));
        }
    });
    let counts = counts(&ringway, "q");
    assert_eq!((counts.routed, counts.dropped(), counts.refused, counts.full), (3 * EACH, 0, 0, None));
}

fn a_blocking_queue_of_no_length_confirms_only_what_a_consumer_has(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, ["other".into(), Queue::new("q").max_length(0).overflow(Overflow::Block)]);
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(("", "q"), "first").unwrap();
    assert_blocked(&mut publisher, "q", Fullness::Limit);
    assert_eq!(publish(&ringway, ("", "other"), 0..10), NONE);
    assert_eq!(ringway.get("q").unwrap().unwrap().body(), b"first");
    publisher.wait_for_confirms().unwrap();
}

fn queues_that_reject_each_keep_their_own_share_and_the_publisher_hears_once(routers: usize) {
    const COUNT: u64 = 10_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let short = dying_into("short", "dead").max_length(10).overflow(Overflow::RejectPublish);
    let long = dying_into("long", "dead").max_length(500).overflow(Overflow::RejectPublishDlx);
    let ringway = with_queues(&daemon, [short, long, "plain".into(), "dead".into()]);
    ["short", "long", "plain"].iter().for_each(|queue| ringway.bind(("amq.fanout", *queue, "")).unwrap());
    // Publishers take the routers in turn.
    for mut publisher in [(); 3].map(|()| ringway.publisher().unwrap()) {
        let route = ringway.prepare("amq.fanout", "k").unwrap();
        let mut refused = publish_on(&mut publisher, &route, 0..COUNT);
        refused.sort();
        assert!(refused.iter().copied().eq(10..COUNT), "{} were refused", refused.len());
        let first = deaths(receive(&mut ringway.consume("dead").unwrap()).message());
        assert_eq!(first, [("long".into(), "maxlen".into(), 1)]);
        for (queue, kept) in [("short", 0..10), ("long", 0..500), ("plain", 0..COUNT), ("dead", 500..COUNT)] {
            assert_holds(&ringway, queue, kept);
            ringway.purge(queue).unwrap();
        }
    }
}

fn what_drop_head_pushes_out_arrives_as_dead_letters_in_order(routers: usize) {
    const COUNT: u64 = 30_000;
    let daemon = Daemon::with_routers(routers, &[]);
    let chain =
        [dying_into("q", "next").max_length(100), dying_into("next", "last").max_length_bytes(80), "last".into()];
    let ringway = with_queues(&daemon, chain);
    assert_eq!(publish(&ringway, ("", "q"), 0..COUNT), NONE);
    assert_holds(&ringway, "last", 0..COUNT - 110);
    assert_holds(&ringway, "next", COUNT - 110..COUNT - 100);
    assert_holds(&ringway, "q", COUNT - 100..COUNT);
}

fn a_backlog_on_disk_expires_into_dead_letters_in_order(routers: usize) {
    const COUNT: u64 = 30_000;
    let daemon = Daemon::with_routers(routers, &["--max-backlog-bytes", "0"]);
    let ringway = with_queues(&daemon, [dying_into("q", "dead"), "dead".into()]);
    let expiring = |ms: &str| Properties { expiration: Some(ms.into()), ..Properties::default() };
    // The head outlives the others, and so keeps them in the queue until it is taken.
    publish(&ringway, Envelope::new("", "q").properties(&expiring("3600000")), 0..1);
    publish(&ringway, Envelope::new("", "q").properties(&expiring("1")), 1..COUNT);
    assert!(counts(&ringway, "q").disk_bytes > 0);
    assert_eq!(number(ringway.get("q").unwrap().unwrap().message()), 0);
    assert_holds(&ringway, "dead", 1..COUNT);
    let counts = counts(&ringway, "q");
    assert_eq!((counts.expired, counts.messages(), counts.disk_bytes), (COUNT - 1, 0, 0));
}

fn arguments_policies_and_operator_policies_combine_as_in_rabbitmq(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let dead_letters = |key| json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": key});
    let file = json!({
        "queues": [
            {"name": "dead"}, {"name": "own-dead"},
            {"name": "job.plain"},
            {"name": "job.lower", "arguments": {"x-max-length": 2}},
            {"name": "job.higher", "arguments": {"x-max-length": 8}},
            {"name": "job.own", "arguments": dead_letters("own-dead")},
            {"name": "job.urgent"},
            {"name": "job.capped"},
            {"name": "job.capped.own", "arguments": {"x-overflow": "drop-head"}},
        ],
        "policies": [
            {"name": "jobs", "pattern": "^job", "definition":
                {"max-length": 5, "overflow": "drop-head", "dead-letter-exchange": "", "dead-letter-routing-key": "dead"}},
            {"name": "urgent", "pattern": "urgent", "priority": 1, "definition": {"max-length": 7}},
        ],
        "parameters": [{"component": "operator_policy", "name": "cap", "value":
            {"pattern": "capped", "definition": {"max-length": 3, "overflow": "reject-publish"}}}],
    });
    daemon.run(&["import", "--strict", &daemon.place.file("rules.json", file.to_string())]).success();
    let ringway = daemon.with_queues(&["job.later"]);
    for (queue, kept, refused, dead, dead_queue) in [
        ("job.plain", 5..10, 0..0, 0..5, "dead"),
        ("job.later", 5..10, 0..0, 0..5, "dead"),
        ("job.lower", 8..10, 0..0, 0..8, "dead"),
        ("job.higher", 5..10, 0..0, 0..5, "dead"),
        ("job.own", 5..10, 0..0, 0..5, "own-dead"),
        ("job.urgent", 3..10, 0..0, 0..0, "dead"),
        ("job.capped", 0..3, 3..10, 0..0, "dead"),
        ("job.capped.own", 7..10, 0..0, 0..7, "dead"),
    ] {
        assert_eq!(publish(&ringway, ("", queue), 0..10), Vec::from_iter(refused), "{queue}");
        assert_holds(&ringway, queue, kept);
        assert_holds(&ringway, dead_queue, dead);
    }
}

fn a_new_policy_acts_on_the_messages_that_wait(routers: usize) {
    const COUNT: u64 = 30_000;
    let daemon = Daemon::with_routers(routers, &["--max-backlog-bytes", "0"]);
    let ringway = daemon.with_queues(&["dead", "q"]);
    publish(&ringway, ("", "q"), 0..COUNT);
    assert!(counts(&ringway, "q").disk_bytes > 0);
    let mut getter = ringway.getter("q").unwrap();
    let held = getter.get().unwrap().unwrap().tag();

    set_policy(&ringway, json!({"max-length": 10, "overflow": "reject-publish"}));
    assert_eq!(publish(&ringway, ("", "q"), 7..8), [7]);
    assert_eq!(counts(&ringway, "q").ready, COUNT - 1);

    set_policy(&ringway, json!({"max-length": 10, "dead-letter-exchange": "", "dead-letter-routing-key": "dead"}));
    assert_holds(&ringway, "dead", 1..COUNT - 10);
    getter.reject(held).unwrap();
    assert_holds(&ringway, "dead", [0]);

    set_policy(&ringway, json!({"max-length": 20}));
    publish(&ringway, ("", "q"), COUNT..COUNT + 15);
    assert_holds(&ringway, "q", COUNT - 5..COUNT + 15);
    assert_eq!(counts(&ringway, "dead").routed, COUNT - 10);
}

fn a_policy_starts_and_ends_blocking_and_rejecting_for_a_publisher_that_is_open(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["other", "q"]);
    let (mut publisher, route) = (ringway.publisher().unwrap(), ringway.prepare("", "q").unwrap());
    assert_eq!(publish_on(&mut publisher, &route, 0..5), NONE);
    set_policy(&ringway, json!({"max-length": 6, "overflow": "reject-publish"}));
    assert_eq!(publish_on(&mut publisher, &route, 5..8), [6, 7]);
    set_policy(&ringway, json!({"max-length": 6, "overflow": "block"}));
    publisher.publish(&route, 6u64.to_ne_bytes()).unwrap();
    assert_blocked(&mut publisher, "q", Fullness::Limit);
    set_policy(&ringway, json!({"max-length": 100}));
    assert_eq!(publish_on(&mut publisher, &route, 7..10), NONE);
    assert_holds(&ringway, "q", 0..10);
}

fn a_policy_time_to_live_spares_the_messages_that_came_before_it(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, ["dead".into(), dying_into("q", "dead").message_ttl(HOUR)]);
    publish(&ringway, ("", "q"), 0..3);
    set_policy(&ringway, json!({"message-ttl": 1}));
    publish(&ringway, ("", "q"), 3..6);
    std::thread::sleep(Duration::from_millis(20));
    for expected in 0..3 {
        assert_eq!(number(ringway.get("q").unwrap().unwrap().message()), expected);
    }
    assert_holds(&ringway, "dead", 3..6);
}

fn x_death_counts_every_round_of_a_retry_loop(routers: usize) {
    const JOBS: u64 = 50;
    const ROUNDS: i64 = 20;
    let daemon = Daemon::with_routers(routers, &[]);
    let wait = dying_into("wait", "q").message_ttl(Duration::from_millis(1));
    let ringway = with_queues(&daemon, [dying_into("q", "wait"), wait]);
    publish(&ringway, Envelope::new("", "q").persistent(), 0..JOBS);
    let mut worker = ringway.consume_explicit("q", ConsumeOptions::default()).unwrap();
    for (round, job) in (0..=ROUNDS).flat_map(|round| (0..JOBS).map(move |job| (round, job))) {
        let held = worker.recv_timeout(PATIENCE).unwrap().unwrap();
        let expected = [("wait".into(), "expired".into(), round), ("q".into(), "rejected".into(), round)];
        assert_eq!(deaths(held.message()), expected[..if round == 0 { 0 } else { 2 }]);
        assert_eq!((number(held.message()), held.persistent(), held.redelivered()), (job, true, false));
        if round < ROUNDS { held.reject() } else { held.ack() }
    }
    let [queue, wait] = ["q", "wait"].map(|queue| counts(&ringway, queue));
    assert_eq!((queue.settled, queue.messages(), wait.expired, wait.messages()), (JOBS, 0, JOBS * ROUNDS as u64, 0));
}

fn a_full_dead_letter_queue_holds_back_the_publishers_of_its_source_and_loses_nothing(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let dead = Queue::new("dead").max_length(5).overflow(Overflow::Block);
    let ringway = with_queues(&daemon, [dying_into("q", "dead").max_length(2), dead]);
    let mut publisher = ringway.publisher().unwrap();
    let mut publish_next = || publisher.try_publish(("", "q"), publisher.published().to_ne_bytes());
    eventually("the queue is full", || {
        publish_next().unwrap();
        counts(&ringway, "q").full == Some(Fullness::DeadLetters)
    });
    assert!(matches!(publish_next(), Ok(()) | Err(Error::Full)));
    assert_blocked(&mut publisher, "q", Fullness::DeadLetters);

    let (total, mut consumer) = (publisher.published() + 2_000, ringway.consume("dead").unwrap());
    std::thread::scope(|scope| {
        let rest = publisher.published()..total;
        scope.spawn(|| assert_eq!(publish_on(&mut publisher, ("", "q"), rest), NONE));
        (0..total - 2).for_each(|expected| assert_eq!(number(receive(&mut consumer).message()), expected));
    });
    assert_holds(&ringway, "q", total - 2..total);
}

fn a_dead_letter_queue_that_rejects_counts_what_it_refused_and_holds_nobody_back(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let dead = Queue::new("dead").max_length(5).overflow(Overflow::RejectPublish);
    let ringway = with_queues(&daemon, [dying_into("q", "dead").max_length(0), dead]);
    assert_eq!(publish(&ringway, Envelope::new("", "q").persistent(), 0..1_000), NONE);
    eventually("the rest is refused", || counts(&ringway, "dead").refused == 995);
    assert_holds(&ringway, "dead", 0..5);
}

fn messages_expire_behind_a_consumer_that_has_stalled(routers: usize) {
    const TTL: Duration = Duration::from_millis(200);
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, ["dead".into(), dying_into("q", "dead").message_ttl(TTL)]);
    let (mut stalled, mut mourner) = (ringway.consume("q").unwrap(), ringway.consume("dead").unwrap());
    let began = Instant::now();
    publish(&ringway, ("", "q"), 0..100);
    // Nothing calls the daemon now, so only its own clock can bring these.
    for expected in 32..100 {
        let letter = receive(&mut mourner);
        assert!(began.elapsed() >= TTL);
        assert_eq!(
            (number(letter.message()), deaths(letter.message())),
            (expected, vec![("q".into(), "expired".into(), 1)])
        );
    }
    (0..10).for_each(|expected| assert_eq!(number(receive(&mut stalled).message()), expected));
    stalled.ack();
    drop(stalled);
    (10..32).for_each(|expected| assert_eq!(number(receive(&mut mourner).message()), expected));
}

fn a_higher_priority_overtakes_all_but_what_a_consumer_holds(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, ["other".into(), Queue::new("q").max_priority(5)]);
    let mut consumer = ringway.consume("q").unwrap();
    for (priority, numbers) in [(1, 0..1_000), (9, 1_000..1_100), (3, 1_100..1_200), (5, 1_200..1_300)] {
        let properties = Properties { priority: Some(priority), ..Properties::default() };
        publish(&ringway, Envelope::new("", "q").properties(&properties), numbers);
    }
    for expected in [0..32, 1_000..1_100, 1_200..1_300, 1_100..1_150].into_iter().flatten() {
        assert_eq!(number(receive(&mut consumer).message()), expected);
    }
    // What it held goes back to its place among its own priority.
    drop(consumer);
    assert_holds(&ringway, "q", (1_149..1_200).chain(32..1_000));
}

fn a_queue_expires_only_once_it_is_left_alone(routers: usize) {
    const EXPIRES: Duration = Duration::from_millis(100);
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = with_queues(&daemon, ["dead".into(), dying_into("q", "dead").expires(HOUR)]);
    publish(&ringway, ("", "q"), 0..100);
    let consumer = ringway.consume("q").unwrap();
    set_policy(&ringway, json!({"expires": EXPIRES.as_millis()}));
    std::thread::sleep(3 * EXPIRES);
    assert_eq!(counts(&ringway, "q").messages(), 100);

    let (mut publisher, left) = (ringway.publisher().unwrap(), Instant::now());
    drop(consumer);
    // Neither publishing nor looking counts as use.
    eventually("the queue is gone", || {
        publish_on(&mut publisher, ("", "q"), 0..1);
        matches!(ringway.queue("q"), Err(Error::Refused(Refusal::NoSuchQueue(_))))
    });
    assert!(left.elapsed() >= EXPIRES);
    assert_eq!(counts(&ringway, "dead").routed, 0);
}

fn an_auto_delete_queue_goes_when_its_consumer_is_killed(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway =
        with_queues(&daemon, ["other".into(), Queue::new("q").auto_delete().max_length(0).overflow(Overflow::Block)]);
    ringway.declare_exchange(("x", ExchangeType::Fanout)).unwrap();
    ringway.bind(("x", "q", "")).unwrap();
    let mut consumer = Process::spawn(&mut daemon.command(&["consume", "q", "--prefetch", "1"]));
    eventually("it consumes", || counts(&ringway, "q").consumers == 1);
    consumer.signal(Signal::STOP);
    let mut publisher = ringway.publisher().unwrap();
    eventually("the queue is full", || {
        publisher.publish(("x", ""), "job").unwrap();
        counts(&ringway, "q").full.is_some()
    });
    assert_blocked(&mut publisher, "q", Fullness::Limit);
    consumer.kill();
    publisher.wait_for_confirms().unwrap();
    assert_eq!((ringway.queues().unwrap().len(), ringway.bindings().unwrap()), (1, Vec::new()));
}

#[test]
fn a_deleted_policy_gives_way_to_the_next_and_stays_gone_after_a_restart() {
    let mut daemon = Daemon::start(&[]);
    let policy = |name, length| json!({"name": name, "pattern": "", "definition": {"max-length": length}});
    let operator = json!({"component": "operator_policy", "name": "a", "value": policy("a", 2)});
    let file =
        json!({"queues": [{"name": "q"}], "policies": [policy("a", 4), policy("b", 6)], "parameters": [operator]});
    let ringway = daemon.connect();
    ringway.import(file.to_string(), "/", false).unwrap();
    for (arguments, kept) in [(&["a", "--operator"][..], 4), (&["a"], 6)] {
        assert_eq!(daemon.run(&[&["delete", "policy"], arguments].concat()).stderr, "");
        publish(&ringway, ("", "q"), 0..10);
        assert_eq!(ringway.purge("q").unwrap(), kept);
    }
    daemon.run(&["delete", "policy", "b", "--operator"]).warns(&["no operator policy \"b\""]);

    daemon.process.kill();
    let daemon = Daemon::launch(&daemon.place, &mut daemon.place.serve(&[]));
    let status = daemon.connect().queue("q").unwrap();
    assert_eq!((status.policy.as_deref(), status.operator_policy), (Some("b"), None));
}
