//! `bench` and `demo` work and tidy up. How fast they go is not for tests to judge.

mod fixed_rate;
mod reports;
mod running_daemon;

use crate::common::{BINARY, Outcome, Process, assert_mentions, eventually};
use serde_json::Value;
use std::process::Command;
use tempfile::TempDir;

fn start(arguments: &str) -> (Process, TempDir) {
    let scratch = TempDir::new().unwrap();
    (Process::spawn(Command::new(BINARY).env("TMPDIR", scratch.path()).args(arguments.split_whitespace())), scratch)
}

fn entries(scratch: &TempDir) -> usize {
    scratch.path().read_dir().unwrap().count()
}

fn run(arguments: &str) -> Outcome {
    let (mut process, scratch) = start(arguments);
    let outcome = process.finish();
    assert_eq!(entries(&scratch), 0, "`{arguments}` left files behind");
    outcome
}

fn figures(arguments: &str) -> Value {
    let figures: Value =
        serde_json::from_str(&run(&format!("bench {arguments} --seconds 0.05 --json")).success()).unwrap();
    assert_eq!(figures["floor_line_ns"].as_array().unwrap().len(), 2);
    figures
}

#[test]
fn every_kind_of_throughput_run_delivers_all_its_messages_in_order() {
    for options in [
        "",
        "--batch 64 --size 13",
        "--fanout 8 --size 256",
        "--size 3000000",
        "--persistent --in-flight 50 --fanout 2",
        "--workers 3",
        "--publishers 3",
        "--publishers 2 --consumers 3 --exchange topic --bindings 50 --size 100000",
        "--routers 2 --fanout 2 --cores none --warmup 0",
        "--loan --size 1000000 --fanout 3",
        "--size 17000000",
        "--exchange direct --bindings 1 --keys 5",
        "--exchange topic --fanout 2 --bindings 200",
        "--exchange fanout --fanout 3",
        "--exchange headers --bindings 100 --keys 1",
        "--mixed-sizes 8,32,1000,70000 --batch 3",
        "--routes 2 --chain 3",
        "--routes 20 --exchange headers --bindings 50 --message-ids --chain 1",
        "--message-ids --mixed-sizes 13,40",
        "--persistent --transient",
        "--exchange topic --bindings 50 --key-bytes 255 --chain 2 --message-ids",
        "--exchange direct --bindings 50 --key-bytes 64 --chain 2 --publishers 2",
        "--idle-publishers 5 --idle-consumers 20",
    ] {
        assert!(figures(&format!("throughput {options}"))["deliveries_per_s"].as_u64().unwrap() > 0, "{options}");
    }
}

#[test]
fn bindings_that_come_and_go_leave_the_traffic_whole_and_are_timed() {
    for (options, names) in [
        ("--exchange topic --churn max", &["binds_per_s", "bind_p50_ns", "router_pause_ns"][..]),
        ("--exchange headers --churn 500 --chain 1", &["binds_per_s", "bind_p50_ns", "router_pause_ns"]),
        ("--exchange direct --delete-bindings 600 --routes 3", &["delete_ns", "router_pause_ns"]),
    ] {
        let figures = figures(&format!("throughput --bindings 50 {options}"));
        assert!(names.iter().all(|&name| figures[name].as_u64().unwrap() > 0), "{figures}");
        assert!(figures["consumer_gap_ns"].is_u64(), "{figures}");
    }
    run("bench throughput --exchange fanout --churn 1").fails(&["fanout", "--exchange"]);
}

#[test]
fn latency_percentiles_are_in_order() {
    for path in [
        "embedded",
        "embedded --cores none --size 1MiB",
        "loop",
        "relay",
        "oneway",
        "loop --wait spin",
        "relay --cores none --size 1KiB",
    ] {
        let figures = figures(&format!("latency --path {path}"));
        let percentiles = ["p50_ns", "p99_ns", "p999_ns", "max_ns"].map(|name| figures[name].as_u64().unwrap());
        assert!(percentiles[0] > 0 && percentiles.is_sorted(), "{figures}");
    }
}

#[test]
fn flags_that_cannot_be_met_are_refused() {
    for (flags, cause) in [
        ("--rate 0", "from 1 to"),
        ("--rate NaN", "from 1 to"),
        ("--size 32,4", "from 8 to"),
        ("--path relay --rate 10", "ping-pong"),
        ("--path embedded --rate 10", "ping-pong"),
        ("--path embedded --existing", "--existing"),
        ("--path relay --fanout 2", "ping-pong"),
        ("--path loop --publishers 2", "--path oneway"),
        ("--traffic steady --burst 5", "--traffic bursty"),
        ("--scenario feed --fanout 2", "--fanout"),
        ("--existing --definitions file --to x", "--existing"),
    ] {
        let outcome = run(&format!("bench latency {flags}"));
        assert_eq!(outcome.status.code(), Some(2), "{flags}");
        assert_mentions(outcome.stderr, &[cause]);
    }
    assert_eq!(run("bench throughput --publishers 2 --batch 8").status.code(), Some(2));
    run("bench latency --consumers 2").fails(&["--consumers is 2", "--fanout"]);
    run("bench latency --cores 0,0").fails(&["three of the allowed cores"]);
}

#[test]
fn a_killed_benchmark_takes_its_daemon_along() {
    let (mut process, scratch) = start("bench throughput --seconds 100");
    eventually("its daemon is there", || entries(&scratch) == 1);
    process.kill();
    eventually("its daemon has gone", || entries(&scratch) == 0);
}

#[test]
fn the_demo_shows_where_each_message_went() {
    let shown = run("demo").success().split_whitespace().collect::<Vec<_>>().join(" ");
    let arrivals = ["eu.payment.failed -> europe, payments, failures us.", "asia.order.created -> unmatched Speed"];
    assert_mentions(shown, &[&arrivals[..], &["deliveries a second", "p50"]].concat());
}
