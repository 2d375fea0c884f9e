//! Definitions files, through the real binary.

mod common;

use common::{Daemon, Place, assert_mentions, drain_text, run};
use serde_json::json;
use std::path::Path;

const LOGS: &str = r##"{
  "exchanges": [{"name": "logs", "type": "topic"}],
  "queues": [{"name": "errors"}],
  "bindings": [{"source": "logs", "destination": "errors", "routing_key": "#.error"}]
}"##;

/// Each file that loads, with its exchanges, queues and bindings, and words of its warnings.
const SAMPLES: [(&str, [usize; 3], &[&str]); 14] = [
    ("census-no-version", [9, 33, 26], &["Field.other", "Field.refusals", "password hash"]),
    ("missing-arguments", [1, 2, 2], &["users are kept but not enforced"]),
    ("overflow-no-vhost-list", [2, 12, 12], &[]),
    ("v2.8-tutorial-e2e", [6, 9, 13], &["unusable password hash"]),
    ("v3.6-federation", [1, 1, 1], &["federation is kept", "federation-upstream-set", "virtual host is not declared"]),
    ("v3.6-policies", [1, 0, 0], &["mirroring"]),
    ("v3.6-publishing", [4, 13, 24], &["mirroring", "user is not declared"]),
    ("v3.7-four-vhosts", [20, 32, 2], &["virtual host limits", "amq.gen-"]),
    ("v3.11-streams-ae-policy", [2, 14, 13], &["shovels", "\"stream\""]),
    ("v3.12-trading", [5, 14, 14], &["unusable password hash"]),
    ("v3.12-ttl-policy", [2, 12, 12], &["users are kept"]),
    ("v3.13-quorum-dlx", [2, 18, 20], &["\"quorum\"", "\"description\""]),
    ("v4.0-single-vhost-export", [0, 3, 0], &["virtual host limits", "\"quorum\"", "\"stream\""]),
    ("v4.2-operator-policy", [0, 0, 0], &["users are kept"]),
];

/// The path of a published definitions file. They are under other licences, and so lie outside the repository.
fn sample(name: &str) -> Option<String> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/samples/definitions");
    if !directory.is_dir() {
        // Written directly, as the test harness would swallow `eprintln!`.
        let note = format!("skipped: {name} needs ../shared/samples/definitions\n");
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
        return None;
    }
    Some(format!("{}/{name}.json", directory.display()))
}

#[test]
fn published_files_load_with_their_warnings_and_survive_a_round_trip() {
    for (name, counts, warnings) in SAMPLES {
        let Some(path) = sample(name) else { return };
        let daemon = Daemon::start(&[]);
        let outcome = daemon.run(&["import", &path]);
        assert!(!outcome.stderr.contains("PLACEHOLDER"), "{name}: a secret is in {}", outcome.stderr);
        let skipped_bindings = outcome.stderr.lines().filter(|line| line.contains("queue is not declared")).count();
        assert_eq!(skipped_bindings, if name.starts_with("census") { 8 } else { 0 }, "{name}");
        assert_mentions(&outcome.stderr, warnings);
        assert_eq!(outcome.stderr.is_empty(), warnings.is_empty(), "{name}: {}", outcome.stderr);
        for enforced in ["message-ttl", "max-length", "overflow", "expires", "dead-letter-exchange"] {
            assert!(!outcome.stderr.contains(enforced), "{name}: {}", outcome.stderr);
        }
        outcome.success();

        let export = daemon.json(&["export"]);
        assert_eq!(["exchanges", "queues", "bindings"].map(|list| export[list].as_array().unwrap().len()), counts);
        let second = Daemon::start(&[]);
        second.run_with_input(&["import", "-"], export.to_string()).success();
        assert_eq!(second.run(&["export"]).success(), daemon.run(&["export"]).success(), "{name}");
    }
}

#[test]
fn broken_published_files_are_refused_whole_with_file_place_and_cause() {
    for (name, place, cause) in [
        ("broken-trailing-comma", "line 65 column 5", "trailing comma"),
        ("unknown-exchange-type", "line 12, exchanges[1]", "unknown exchange type \"breaker\""),
    ] {
        let Some(path) = sample(name) else { return };
        let daemon = Daemon::start(&[]);
        let before = daemon.json(&["export"]);
        daemon.run(&["import", &path]).fails(&[name, place, cause]);
        assert_eq!(daemon.json(&["export"]), before);
    }
}

#[test]
fn a_file_saved_on_windows_routes_from_the_start() {
    let place = Place::new();
    let path = place.file("logs.json", format!("\u{feff}{}\r\n\r\n", LOGS.replace('\n', "\r\n")));
    let daemon = Daemon::launch(&place, &mut place.serve(&["--definitions", &path]));
    let connection = daemon.connect();
    let mut publisher = connection.publisher().unwrap();
    publisher.publish(("logs", "db.info"), "fine").unwrap();
    publisher.publish(("logs", "db.error"), "disk full").unwrap();
    assert_eq!(drain_text(&connection, "errors"), ["disk full"]);
}

#[test]
fn a_daemon_does_not_start_on_a_bad_file() {
    let place = Place::new();
    let path = place.file("bad.json", LOGS.replace("topic", "fan"));
    run(&mut place.serve(&["--definitions", &path])).fails(&["bad.json", "line 2", "\"logs\"", "\"fan\""]);
}

#[test]
fn strict_refuses_what_a_plain_import_warns_of() {
    let daemon = Daemon::start(&[]);
    let file = LOGS.replace(r#""destination": "errors""#, r#""destination": "erors""#);
    let outcome = daemon.run_with_input(&["import", "-", "--strict"], &file);
    assert_mentions(&outcome.stderr, &["\"erors\""]);
    outcome.fails(&["strict"]);
    assert_eq!(daemon.json(&["export"])["queues"], json!([]));
    daemon.run_with_input(&["import", "-"], &file).warns(&["\"erors\""]);
}

#[test]
fn a_policy_sends_unmatched_messages_to_its_alternate_exchange() {
    let daemon = Daemon::start(&[]);
    daemon.run_with_input(&["import", "-", "--strict"], LOGS).success();
    let policy = json!({
        "policies": [{"name": "rest", "pattern": "^logs$", "definition": {"alternate-exchange": "amq.fanout"}}],
        "queues": [{"name": "rest"}],
        "bindings": [{"source": "amq.fanout", "destination": "rest"}],
    });
    daemon.run_with_input(&["import", "-", "--strict"], policy.to_string()).success();
    let connection = daemon.connect();
    let mut publisher = connection.publisher().unwrap();
    publisher.publish(("logs", "db.error"), "matched").unwrap();
    publisher.publish(("logs", "db.info"), "unmatched").unwrap();
    assert_eq!(drain_text(&connection, "rest"), ["unmatched"]);
}
