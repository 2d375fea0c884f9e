//! Queue rules, verdicts and laggards on the command line.

use crate::common::{
    Daemon, PATIENCE, Process, assert_mentions, counts, drain, drain_text, eventually, input, receive,
};
use ringway_ipc::{Connection, ConsumeOptions};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs::File;
use std::ops::Range;

with_one_and_three_routers!(drain_prints_a_backlog_that_is_on_disk);

fn words(line: &str) -> Vec<&str> {
    line.split(' ').map(|word| if word == "''" { "" } else { word }).collect()
}

#[track_caller]
fn succeed(daemon: &Daemon, line: &str) -> String {
    daemon.run(&words(line)).success()
}

fn publish(ringway: &Connection, numbers: Range<u32>) {
    let mut publisher = ringway.publisher().unwrap();
    numbers.for_each(|number| publisher.publish(("", "q"), number.to_string()).unwrap());
    publisher.wait_for_confirms().unwrap();
}

#[track_caller]
fn listed(daemon: &Daemon, what: &str, name: &str) -> Value {
    let rows = daemon.json(&["list", what, "--json"]);
    rows.as_array().unwrap().iter().find(|row| row["name"] == name).expect("it should be listed").clone()
}

#[test]
fn each_rule_has_a_flag() {
    let daemon = Daemon::start(&[]);
    let rules = "--message-ttl 1.5s --expires 2h --max-length 10 --max-length-bytes 1KiB --overflow block \
                 --dead-letter-exchange '' --dead-letter-routing-key dead --max-priority 5 --single-active-consumer";
    assert_eq!(succeed(&daemon, &format!("declare queue q {rules}")), "");
    let expected = json!({
        "x-message-ttl": 1500, "x-expires": 7_200_000, "x-max-length": 10, "x-max-length-bytes": 1024,
        "x-overflow": "block", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-max-priority": 5,
        "x-single-active-consumer": true,
    });
    assert_eq!(listed(&daemon, "queues", "q")["arguments"], expected);
    let name = succeed(&daemon, "declare queue --keep-newest 3");
    assert_eq!(listed(&daemon, "queues", name.trim_end())["arguments"], json!({"x-keep-newest": 3}));

    let ambiguous = daemon.run(&words("declare queue other --message-ttl 30"));
    assert_eq!(ambiguous.status.code(), Some(2));
    assert_mentions(ambiguous.stderr, &["--message-ttl", "unit"]);
}

#[test]
fn a_late_queue_gets_what_an_exchange_retained() {
    let daemon = Daemon::start(&[]);
    for line in [
        "declare exchange prices --type topic --retain",
        "publish prices gold 1",
        "publish prices gold 2",
        "declare queue q --newest-per-key",
        "bind prices q #",
    ] {
        succeed(&daemon, line);
    }
    assert_eq!(succeed(&daemon, "consume q --count 1"), "2\n");
}

#[test]
fn get_and_consume_take_peek_or_reject() {
    for command in ["get", "consume"] {
        let daemon = Daemon::start(&[]);
        let ringway = daemon.with_queues(&["dead"]);
        succeed(&daemon, "declare queue q --dead-letter-exchange '' --dead-letter-routing-key dead");
        publish(&ringway, 0..5);
        assert_eq!(succeed(&daemon, &format!("{command} q --count 1")), "0\n");
        assert_eq!(succeed(&daemon, &format!("{command} q --count 3 --requeue")), "1\n2\n3\n");
        assert_eq!(succeed(&daemon, &format!("{command} q --count 1 --reject")), "1\n");
        let left = drain(&ringway, "q", |message| (message.body()[0], message.redelivered()));
        assert_eq!(left, [(b'2', true), (b'3', true), (b'4', false)]);
        assert_eq!(succeed(&daemon, "consume dead --count 1"), "1\n");
    }
}

#[test]
fn get_fails_on_an_empty_queue_and_stops_at_its_end() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    daemon.run(&words("get q")).fails(&["\"q\"", "no ready message"]);
    publish(&ringway, 0..2);
    assert_eq!(succeed(&daemon, "get q --count 9"), "0\n1\n");
}

#[test]
fn what_could_not_be_written_gets_no_verdict() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    publish(&ringway, 0..1);
    for line in ["get q", "get q --reject", "consume q --drain --reject"] {
        let full = File::create("/dev/full").unwrap();
        Process::spawn_with(&mut daemon.command(&words(line)), |it| it.stdout(full)).finish().fails(&["No space"]);
    }
    assert_eq!(drain_text(&ringway, "q"), ["0"]);
}

#[test]
fn drain_with_requeue_shows_each_message_once_or_says_why_not() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    publish(&ringway, 0..3000);
    assert_eq!(succeed(&daemon, "consume q --drain --requeue").lines().count(), 3000);
    assert_eq!(succeed(&daemon, "consume q --drain --requeue --prefetch 3000").lines().count(), 3000);
    daemon.run(&words("consume q --drain --requeue --prefetch 10")).fails(&["after 10 messages", "--count"]);
    assert!(drain_text(&ringway, "q").into_iter().eq((0..3000).map(|number| number.to_string())));
}

fn drain_prints_a_backlog_that_is_on_disk(routers: usize) {
    let daemon = Daemon::with_routers(routers, &["--max-backlog-bytes", "1MiB"]);
    let ringway = daemon.with_queues(&["q"]);
    let bodies = Vec::from_iter((0..20_000).map(|number| format!("{number:01000}")));
    let mut publisher = ringway.publisher().unwrap();
    bodies.iter().for_each(|body| publisher.publish(("", "q"), body).unwrap());
    eventually("most of it is on disk", || counts(&ringway, "q").disk_bytes > 10 << 20);
    assert_mentions(succeed(&daemon, "list queues"), &["MiB on disk"]);
    assert!(succeed(&daemon, "consume q --count 9000").lines().eq(&bodies[..9000]));
    assert!(succeed(&daemon, "get q --count 2000").lines().eq(&bodies[9000..11_000]));
    assert!(succeed(&daemon, "consume q --drain").lines().eq(&bodies[11_000..]));
}

#[test]
fn drain_ends_when_the_rest_is_held_by_others_or_expires_and_fails_while_it_waits() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let two = ConsumeOptions { prefetch: Some(2), ..ConsumeOptions::default() };
    let other = ringway.consume_with("q", two).unwrap();
    publish(&ringway, 0..5);
    assert_eq!(succeed(&daemon, "consume q --drain"), "2\n3\n4\n");
    drop(other);

    ringway.delete_queue("q").unwrap();
    succeed(&daemon, "declare queue q --single-active-consumer");
    let _active = ringway.consume_with("q", two).unwrap();
    publish(&ringway, 0..2);
    succeed(&daemon, "publish '' q brief --property expiration=200");
    assert_eq!(succeed(&daemon, "consume q --drain"), "");
    publish(&ringway, 0..1);
    daemon.run(&words("consume q --drain --timeout 0.05")).fails(&["timed out after 0 messages", "list consumers"]);
}

#[test]
fn consume_says_what_it_missed() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    succeed(&daemon, "declare queue q --keep-newest 1");
    let mut consumer = Process::spawn(&mut daemon.command(&words("consume q --jsonl --count 1")));
    eventually("it consumes", || counts(&ringway, "q").consumers == 1);
    consumer.signal(Signal::STOP);
    eventually("it has stopped", || {
        std::fs::read_to_string(format!("/proc/{}/status", consumer.child.id())).unwrap().contains("stopped")
    });
    publish(&ringway, 0..100);
    consumer.signal(Signal::CONT);
    let line = consumer.finish().warns(&["missed 99 messages"]);
    let message: Value = serde_json::from_str(&line).unwrap();
    assert_eq!((&message["body"], &message["missed"]), (&json!("99"), &json!(99)));
    daemon.run_with_input(&["publish", "--jsonl"], line).success();
}

#[test]
fn the_lists_name_the_consumer_that_holds_messages_and_settles_none() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    assert!(!succeed(&daemon, "list queues").contains("LAGGARDS"));
    let options = ConsumeOptions { prefetch: Some(3), priority: 1, ..ConsumeOptions::default() };
    let _stuck = daemon.options().name("stuck").open().unwrap().consume_with("q", options).unwrap();
    let working = Process::spawn(&mut daemon.command(&words("consume q --prefetch 7 --priority -2")));
    publish(&ringway, 0..100);
    eventually("the other has done the rest", || counts(&ringway, "q").settled == 97);

    let stuck = listed(&daemon, "consumers", "stuck");
    assert_eq!(
        [&stuck["pid"], &stuck["in_flight"], &stuck["lagging"]],
        [&json!(std::process::id()), &json!(3), &json!(true)]
    );
    assert_eq!(listed(&daemon, "queues", "q")["laggards"], json!([stuck]));
    assert_mentions(succeed(&daemon, "list queues"), &["LAGGARDS", &format!("stuck (pid {})", std::process::id())]);
    let other = listed(&daemon, "consumers", "ringway");
    let fields = ["pid", "prefetch", "priority", "settled", "lagging"].map(|field| &other[field]);
    assert_eq!(json!(fields), json!([working.child.id(), 7, -2, 97, false]));
    daemon.run(&words("consume q --exclusive")).fails(&["\"q\"", "exclusive"]);
}

#[test]
fn publish_reports_a_refusal_and_the_list_shows_the_policy_behind_it() {
    let daemon = Daemon::start(&[]);
    let definition = json!({"max-length": 1, "overflow": "reject-publish"});
    let policy =
        json!({"vhost": "/", "name": "short", "pattern": "^q$", "apply-to": "queues", "definition": definition});
    daemon.with_queues(&["q"]);
    daemon.run_with_input(&["import", "-"], json!({"policies": [policy]}).to_string()).success();
    let first = daemon.run(&words("publish '' q first --persistent"));
    assert_eq!((first.status.code(), &*first.stderr), (Some(0), ""));
    daemon.run(&words("publish '' q second")).fails(&["came back", "\"q\" is at its length limit"]);
    let queue = listed(&daemon, "queues", "q");
    assert_eq!(json!([queue["policy"], queue["refused"], queue["messages"]]), json!(["short", 1, 1]));
    assert_mentions(succeed(&daemon, "list queues"), &["POLICY", "short"]);
    assert_eq!(drain(&daemon.connect(), "q", |message| message.persistent()), [true]);
}

#[test]
fn a_blocked_publish_says_why_and_so_do_the_lists() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    succeed(&daemon, "declare queue q --max-length 1 --overflow block");
    let lines = format!("{}\n", json!({"exchange": "", "routing_key": "q"})).repeat(3);
    let mut publisher = Process::spawn(daemon.command(&["publish", "--jsonl"]).stdin(input(lines)));
    eventually("it explains itself", || publisher.stderr().contains("waiting, because queue \"q\" is at its length"));
    assert_eq!(listed(&daemon, "queues", "q")["full_reason"], "limit");
    assert_mentions(succeed(&daemon, "list clients"), &["queue \"q\" is at its length limit"]);
    daemon.run(&words("publish '' q m --timeout 0.05")).fails(&["timed out", "length limit"]);
    let mut consumer = ringway.consume("q").unwrap();
    (0..4).for_each(|_| receive(&mut consumer).ack());
    publisher.finish().success();
}

#[test]
fn request_prints_the_reply_or_says_why_there_is_none() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    let mut client = Process::spawn(&mut daemon.command(&words("request '' q hello --header n:=1 --timeout 1m")));
    let mut requests = ringway.consume("q").unwrap();
    let request = requests.recv_timeout(PATIENCE).unwrap().unwrap();
    assert_eq!(request.properties().headers.unwrap().get("n"), Some(1i64.into()));
    ringway.publisher().unwrap().reply(request.message(), request.body().to_ascii_uppercase()).unwrap();
    assert_eq!(client.finish().success(), "HELLO\n");

    daemon.run(&words("request '' absent m --timeout none")).fails(&["\"absent\"", "reached no queue"]);
    daemon.run(&words("request '' q m --timeout 50ms")).fails(&["no reply came within 50ms"]);
    daemon.run(&words("request '' q m --property reply_to=r")).fails(&["reply_to", "leave them out"]);
    assert_eq!(ringway.queues().unwrap().len(), 1);
}

#[test]
fn declare_warns_of_what_would_lose_messages_or_do_nothing_and_refuses_a_rule_given_twice() {
    let daemon = Daemon::start(&[]);
    let run = |line: &str| daemon.run(&words(line));
    run("declare queue q --dead-letter-exchange x").warns(&["no exchange \"x\"", "dead letters are dropped"]);
    run("declare exchange x --type topic --alternate-exchange y --arg n=1")
        .warns(&["no exchange \"y\"", "not enforced"]);
    for quiet in ["declare queue q --durable --dead-letter-exchange x", "declare queue r --dead-letter-exchange ''"] {
        assert_eq!(run(quiet).stderr, "");
    }
    run("declare queue s --max-length 3 --arg x-max-length:=5").fails(&["x-max-length", "keep one"]);
}

#[test]
fn peeking_never_deletes_an_auto_delete_queue() {
    let daemon = Daemon::start(&[]);
    succeed(&daemon, "declare queue q --auto-delete");
    succeed(&daemon, "publish '' q kept");
    daemon.run(&words("consume q --drain --requeue")).fails(&["auto-delete", "get --requeue"]);
    assert_eq!(succeed(&daemon, "get q --requeue"), "kept\n");
    assert_eq!(listed(&daemon, "queues", "q")["messages"], 1);
}

#[test]
fn properties_are_read_as_their_types_and_a_line_says_that_its_message_is_persistent() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    succeed(&daemon, "publish '' q m --property priority=5 --property expiration:=600000");
    ringway.publisher().unwrap().publish(ringway_ipc::Envelope::new("", "q").persistent(), "m").unwrap();
    for expected in [json!({"priority": 5, "expiration": "600000"}), json!({"delivery_mode": 2})] {
        assert_eq!(daemon.json(&words("get q --jsonl"))["properties"], expected);
    }
}
