//! The commands that change and describe the topology.

use crate::common::{Daemon, Place, Process, assert_mentions, closed_output, drain_text, ringway, run};
use serde_json::{Value, json};

/// Runs commands whose arguments hold no spaces.
fn script(daemon: &Daemon, commands: &[&str]) {
    for command in commands {
        daemon.run(&Vec::from_iter(command.split(' '))).success();
    }
}

fn listed(daemon: &Daemon, what: &str, name: &str) -> Option<Value> {
    daemon.json(&["list", what, "--json"]).as_array().unwrap().iter().find(|row| row["name"] == name).cloned()
}

#[test]
fn declared_and_bound_things_route_and_are_listed() {
    let daemon = Daemon::start(&[]);
    script(
        &daemon,
        &[
            "declare exchange logs --type topic --alternate-exchange amq.fanout --transient",
            "declare exchange inner --type headers --internal --auto-delete",
            "declare queue reports",
            "declare queue rest --arg note=1 --arg n:=1",
            "bind amq.fanout rest",
            "bind logs inner report.# --to-exchange",
            "bind inner reports --arg x-match=all --arg pages:=12",
            "publish logs report.new number --header pages:=12",
            "publish logs report.new text --header pages=12",
            "publish logs other unmatched",
        ],
    );
    let expected = json!({
        "name": "logs", "type": "topic", "durable": false, "auto_delete": false, "internal": false,
        "arguments": {"alternate-exchange": "amq.fanout"}, "bindings": 1, "unroutable": 1,
    });
    assert_eq!(listed(&daemon, "exchanges", "logs"), Some(expected));
    let rest = listed(&daemon, "queues", "rest").unwrap();
    assert_eq!([&rest["messages"], &rest["consumers"]], [1, 0]);
    assert_eq!(rest["arguments"], json!({"note": "1", "n": 1}));
    let binding = json!({
        "source": "logs", "destination": "inner", "destination_type": "exchange", "routing_key": "report.#", "arguments": {},
    });
    assert!(daemon.json(&["list", "bindings", "--json"]).as_array().unwrap().contains(&binding));
    assert_eq!(drain_text(&daemon.connect(), "reports"), ["number"]);
    assert_eq!(drain_text(&daemon.connect(), "rest"), ["unmatched"]);

    daemon.run(&["unbind", "inner", "reports"]).warns(&["no binding"]);
    script(&daemon, &["unbind inner reports --arg pages:=12 --arg x-match=all"]);
    assert_eq!(listed(&daemon, "exchanges", "inner"), None);
    daemon.run(&["declare", "exchange", "logs", "--type", "direct"]).fails(&["\"logs\"", "topic"]);
}

#[test]
fn delete_and_purge_say_what_went_and_respect_their_conditions() {
    let daemon = Daemon::start(&[]);
    script(&daemon, &["declare exchange x --type fanout", "declare queue q", "bind x q", "publish x k m"]);
    daemon.run(&["delete", "exchange", "x", "--if-unused"]).fails(&["\"x\""]);
    daemon.run(&["delete", "queue", "q", "--if-empty"]).fails(&["\"q\""]);
    assert_eq!(daemon.run(&["purge", "q"]).success(), "purged 1 message\n");
    script(&daemon, &["publish x k m", "publish x k m", "delete exchange x"]);
    assert_eq!(daemon.run(&["delete", "queue", "q", "--if-unused"]).success(), "deleted queue \"q\" and 2 messages\n");
    for what in ["exchange", "queue", "vhost"] {
        assert_eq!(daemon.run(&["delete", what, "x"]).warns(&["nothing was deleted"]), "");
    }
}

#[test]
fn socket_and_vhost_may_come_before_or_after_the_command() {
    let daemon = Daemon::start(&[]);
    script(&daemon, &["declare vhost v", "--vhost v declare queue a", "declare queue b --vhost v"]);
    let socket = daemon.place.socket();
    let overridden = ["list", "queues", "--vhost", "v", "--socket", socket.to_str().unwrap()];
    assert_eq!(run(&mut ringway(&Place::new().socket(), &overridden)).success().lines().count(), 3);
    assert_eq!(daemon.json(&["list", "queues", "--json"]), json!([]));
    assert_eq!(daemon.run(&["list", "vhosts"]).success(), "NAME\n/\nv\n");
    script(&daemon, &["delete vhost v"]);
    assert_eq!(daemon.json(&["list", "vhosts", "--json"]), json!([{"name": "/"}]));
}

#[test]
fn clients_are_listed_with_what_they_do() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.options().name("worker").open().unwrap();
    connection.declare_queue("q").unwrap();
    let _handles = (connection.publisher().unwrap(), connection.consume("q").unwrap());
    let worker = listed(&daemon, "clients", "worker").unwrap();
    assert_eq!((&worker["pid"], &worker["publishers"]), (&json!(std::process::id()), &json!(1)));
    assert_eq!(worker["consuming"], json!(["q"]));
}

#[test]
fn an_export_imports_to_the_same_definitions() {
    let (first, second) = (Daemon::start(&[]), Daemon::start(&[]));
    let definitions = json!({
        "exchanges": [{"name": "logs", "type": "topic"}],
        "queues": [{"name": "errors"}],
        "bindings": [{"source": "logs", "destination": "errors", "destination_type": "queue", "routing_key": "#"}],
    });
    let file = first.place.file("saved.json", format!("\u{feff}{definitions:#}\n\n").replace('\n', "\r\n"));
    let summary = first.run(&["import", &file, "--vhost", "new"]).success();
    assert_eq!(summary, "imported 1 exchange, 1 queue and 1 binding\n");

    let exported = first.run(&["export"]).success();
    second.run_with_input(&["import", "-", "--strict"], &exported).success();
    assert_eq!(second.run(&["export"]).success(), exported);
    assert_eq!(second.json(&["explain", "logs", "k", "--vhost", "new", "--json"])["queues"], json!(["errors"]));
}

#[test]
fn an_import_warns_of_what_it_skips_and_a_refused_one_adds_nothing() {
    let daemon = Daemon::start(&[]);
    let dangling = json!({
        "queues": [{"name": "q"}],
        "bindings": [{"source": "amq.topic", "destination": "ghost", "destination_type": "queue", "routing_key": ""}],
    });
    let file = daemon.place.file("dangling.json", dangling.to_string());
    daemon.run(&["import", &file, "--strict"]).fails(&["dangling.json", "ghost"]);
    daemon.run(&["import", &format!("{file}.absent")]).fails(&["dangling.json.absent", "No such file"]);
    daemon.run_with_input(&["import", "-"], b"\xff\xfe{\0}\0").fails(&["stdin", "UTF-8"]);
    assert_eq!(listed(&daemon, "queues", "q"), None);
    daemon.run(&["import", &file]).warns(&["ghost"]);
    assert!(listed(&daemon, "queues", "q").is_some());
}

#[test]
fn explain_shows_the_path_or_the_nearest_misses() {
    let daemon = Daemon::start(&[]);
    script(&daemon, &["declare queue q", "bind amq.topic amq.match db.* --to-exchange", "bind amq.match q --arg a=b"]);
    let expected = r#"exchange "amq.topic" (topic)
  matches "db.*" -> exchange "amq.match"
exchange "amq.match" (headers)
  matches "" {"a":"b"} -> queue "q"
reaches 1 queue: "q"
"#;
    assert_eq!(daemon.run(&["explain", "amq.topic", "db.error", "--header", "a=b"]).success(), expected);
    let missed = daemon.run(&["explain", "amq.topic", "db.error.disk"]).success();
    assert_mentions(missed, &["no binding matches", "near miss \"db.*\"", "reaches no queue"]);
}

#[test]
fn names_reach_the_terminal_as_text() {
    let daemon = Daemon::start(&[]);
    let name = "a\x1b[2J\u{9b}\u{202e}b";
    daemon.run(&["declare", "queue", name]).success();
    daemon.run(&["bind", "amq.direct", name, name]).success();
    for command in [
        &["list", "queues"][..],
        &["list", "bindings"],
        &["list", "queues", "--json"],
        &["export"],
        &["explain", "amq.direct", name],
        &["publish", name, "", ""],
    ] {
        let outcome = daemon.run(command);
        let shown = outcome.stdout + &outcome.stderr;
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\u{9b}', '\u{202e}']), "{command:?}: {shown:?}");
    }
    assert!(listed(&daemon, "queues", name).is_some());
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    let daemon = Daemon::start(&[]);
    for command in [&["list", "exchanges"][..], &["export"], &["explain", "", "k"]] {
        let outcome = Process::spawn_with(&mut daemon.command(command), |it| it.stdout(closed_output())).finish();
        assert_eq!((outcome.status.code(), &*outcome.stderr), (Some(0), ""));
    }
}

#[test]
fn bad_usage_exits_with_2_and_prints_nothing_on_stdout() {
    for (command, hint) in [
        ("frobnicate", "Usage"),
        ("declare exchange x", "--type"),
        ("declare exchange x --type round", "direct, topic, fanout or headers"),
        ("bind x q --arg novalue", "KEY=TEXT"),
        ("publish x", "<KEY>"),
        ("publish x k --jsonl", "--jsonl"),
        ("consume q --timeout soon", "seconds"),
        ("serve --cores 3-1", "lower core"),
        ("serve --max-queue-bytes lots", "64KiB"),
    ] {
        let outcome = run(&mut ringway(&Place::new().socket(), &Vec::from_iter(command.split(' '))));
        assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(2), ""), "{command}");
        assert_mentions(outcome.stderr, &[hint]);
    }
}
