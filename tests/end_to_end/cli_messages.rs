//! `publish` and `consume`.

use crate::common::{Daemon, Process, closed_output, counts, drain, drain_text, eventually, receive};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

with_one_and_three_routers!(drain_prints_a_backlog_of_many_rings_and_count_takes_no_more_than_asked);

fn line(queue: &str, body: impl ToString) -> String {
    format!("{}\n", json!({"exchange": "", "routing_key": queue, "body": body.to_string()}))
}

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn one_message_takes_its_body_from_the_argument_or_from_stdin() {
    let daemon = Daemon::start(&[]);
    daemon.with_queues(&["q"]);
    let flags = ["--header", "n:=1", "--property", "type=note", "--property", "priority:=5", "--persistent"];
    daemon.run(&[&["publish", "", "q", "-1"][..], &flags].concat()).success();
    daemon.run_with_input(&["publish", "", "q"], b"\xff\n").success();
    daemon.run(&["publish", "", "q", "", "--property", "priority=high"]).fails(&["priority", "high"]);
    let expected = [
        json!({
            "exchange": "", "routing_key": "q", "headers": {"n": 1}, "body": "-1", "redelivered": false,
            "properties": {"delivery_mode": 2, "priority": 5, "type": "note"},
        }),
        json!({"exchange": "", "routing_key": "q", "body_base64": "/wo=", "redelivered": false}),
    ];
    assert_eq!(parse_lines(&daemon.run(&["consume", "q", "--jsonl", "--drain"]).success()), expected);
}

#[test]
fn what_consume_prints_publish_reads_back_unchanged() {
    let daemon = Daemon::start(&[]);
    daemon.with_queues(&["q"]).bind(("amq.fanout", "q", "")).unwrap();
    let messages = [
        json!({"exchange": "amq.fanout", "routing_key": "é\"", "body": "a\n\u{0}\\ 注", "redelivered": false}),
        json!({"exchange": "", "routing_key": "q", "headers": {}, "body_base64": "gAA=", "redelivered": false}),
        json!({
            "exchange": "", "routing_key": "q", "body": "", "redelivered": false,
            "headers": {"void": null, "big": i64::MIN, "float": 1.0, "nested": [{"a": true}], "raw": {"$bytes": "ff"}},
            "properties": {"content_type": "text/plain", "timestamp": 1_700_000_000, "reply_to": "r"},
        }),
    ];
    let mut text = String::from_iter(messages.iter().map(|message| format!("{message}\n")));
    for _ in 0..2 {
        daemon.run_with_input(&["publish", "--jsonl"], text).success();
        text = daemon.run(&["consume", "q", "--jsonl", "--drain"]).success();
        assert_eq!(parse_lines(&text), messages);
    }
}

#[test]
fn lines_may_have_a_bom_crlf_blanks_and_no_last_newline() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let text = format!("\u{feff}{}\n  \n{}", line("q", 1), line("q", 2).trim_end()).replace('\n', "\r\n");
    daemon.run_with_input(&["publish", "--jsonl", "--persistent"], text).success();
    let received = drain(&connection, "q", |message| (message.body()[0], message.properties().delivery_mode));
    assert_eq!(received, [(b'1', Some(2)), (b'2', Some(2))]);
}

#[test]
fn a_bad_line_stops_publishing_and_says_how_far_it_came() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    for (bad, cause) in [
        (r#"{"exchange":"","routing_key":"q","bdoy":""}"#, "unknown field `bdoy`"),
        (r#"{"exchange":"","body":""}"#, "missing field `routing_key`"),
        (r#"{"exchange":"","routing_key":"q","body":"","body_base64":""}"#, "keep one"),
        (r#"{"exchange":"","routing_key":"q","body_base64":"!"}"#, "not base64"),
        (r#"{"exchange":"","routing_key":"q","properties":{"colour":1}}"#, "unknown field `colour`"),
        (r#"{"exchange":"nope","routing_key":"q"}"#, "no exchange \"nope\""),
        (r#"{"exchange":"","routing_key":"q","properties":{"priority":"2"}}"#, "`properties.priority`"),
        (r#"{"exchange":"","routing_key":"q",}"#, "not valid JSON: trailing comma at column 34"),
        ("{\"exchange\":\"\",\"routing_key\":\"q\"}\r{}", "LF or CRLF"),
        ("[", "one a line"),
    ] {
        let text = format!("{}\n{}{bad}\n{}", line("q", 1), line("q", 2), line("q", 3));
        daemon.run_with_input(&["publish", "--jsonl"], text).fails(&["line 4: ", cause, "2 messages published"]);
        assert_eq!(drain_text(&connection, "q"), ["1", "2"]);
    }
}

#[test]
fn a_line_is_published_without_waiting_for_more_input() {
    let daemon = Daemon::start(&[]);
    let mut consumer = daemon.with_queues(&["q"]).consume("q").unwrap();
    let mut publisher = Process::spawn(daemon.command(&["publish", "--jsonl"]).stdin(Stdio::piped()));
    let mut stdin = publisher.child.stdin.take().unwrap();
    let text = line("q", 1) + &line("q", 2);
    let (first, rest) = text.split_at(text.len() - 10);
    for (part, body) in [(first, b"1"), (rest, b"2")] {
        stdin.write_all(part.as_bytes()).unwrap();
        assert_eq!(receive(&mut consumer).body(), body);
    }
    drop(stdin);
    publisher.finish().success();
}

#[test]
fn a_message_that_comes_back_is_a_failure() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    daemon.run(&["publish", "", "absent", "m"]).success();
    daemon.run(&["publish", "", "absent", "m", "--mandatory"]).fails(&["\"absent\"", "reached no queue"]);
    let text = line("q", 1) + &line("absent", 2).repeat(20_000) + &line("q", 3);
    daemon.run_with_input(&["publish", "--jsonl", "--mandatory"], text).fails(&["20000 of 20002", "message 2 "]);
    daemon.run(&["publish", "", "q", "m", "--header", "CC=no array"]).fails(&["came back", "CC"]);
    assert_eq!(drain_text(&connection, "q"), ["1", "3"]);
}

fn drain_prints_a_backlog_of_many_rings_and_count_takes_no_more_than_asked(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let connection = daemon.with_queues(&["q"]);
    let bodies = Vec::from_iter((0..100_000).map(|number| format!("{number:0200}")));
    let text = String::from_iter(bodies.iter().map(|body| line("q", body)));
    daemon.run_with_input(&["publish", "--jsonl"], text).success();

    assert_eq!(daemon.run(&["consume", "q", "--count", "0"]).success(), "");
    assert!(daemon.run(&["consume", "q", "--count", "1500"]).success().lines().eq(&bodies[..1500]));
    assert_eq!(daemon.json(&["consume", "q", "--count", "1", "--jsonl"])["redelivered"], false);
    assert!(daemon.run(&["consume", "q", "--drain"]).success().lines().eq(&bodies[1501..]));
    assert_eq!(counts(&connection, "q").settled, 100_000);
    assert_eq!(daemon.run(&["consume", "q", "--drain"]).success(), "");
}

#[test]
fn consume_times_out_and_fails_only_if_it_was_counting() {
    let daemon = Daemon::start(&[]);
    daemon.with_queues(&["q"]);
    daemon.run(&["consume", "q", "--timeout", "0.05"]).success();
    daemon.run(&["consume", "q", "--timeout", "0.05", "--count", "1"]).fails(&["timed out after 0 messages"]);
}

#[test]
fn a_message_that_could_not_be_written_stays_in_the_queue() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    daemon.run(&["publish", "", "q", "precious"]).success();
    let consume_into = |stdout: Stdio| {
        Process::spawn_with(&mut daemon.command(&["consume", "q", "--drain"]), |command| command.stdout(stdout))
            .finish()
    };
    consume_into(File::create("/dev/full").unwrap().into()).fails(&["cannot write to stdout", "No space"]);
    let outcome = consume_into(closed_output());
    assert_eq!((outcome.status.code(), &*outcome.stderr), (Some(0), ""));
    assert_eq!(drain_text(&connection, "q"), ["precious"]);
}

#[test]
fn a_body_is_escaped_for_a_terminal_and_exact_elsewhere() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let body = "a\x1b[2J\nb";
    daemon.run(&["publish", "", "q", body]).success();
    assert_eq!(daemon.run(&["consume", "q", "--drain"]).success(), format!("{body}\n"));

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let _consumer = Process::spawn_with(&mut daemon.command(&["consume", "q"]), |command| command.stdout(terminal));
    daemon.run(&["publish", "", "q", body]).success();
    eventually("it is written and settled", || counts(&connection, "q").settled == 2);
    let mut shown = String::new();
    BufReader::new(File::from(screen)).read_line(&mut shown).unwrap();
    assert_eq!(shown, "a\\u001b[2J\\nb\r\n");
}
