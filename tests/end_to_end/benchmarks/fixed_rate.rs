//! Every planned message is sent, checked and counted once for each queue that it reaches.

use super::{figures, run};
use crate::common::{Place, assert_mentions};
use serde_json::{Value, json};

/// Checks that `planned` messages each gave `deliveries` samples. A starved machine may have given up on some.
#[track_caller]
fn assert_samples(figures: &Value, planned: u64, deliveries: u64) {
    let sent = planned - figures["unsent"].as_u64().unwrap();
    assert!(sent > 0 && figures["samples"] == sent * deliveries, "{figures}");
}

#[test]
fn each_delivery_after_the_warm_up_is_one_sample() {
    for (flags, planned, deliveries) in [
        ("--rate 2k", 100, 1),
        ("--rate 2k --path oneway --size 100000", 100, 1),
        ("--rate 2k --burst 30 --fanout 3", 120, 3),
        ("--traffic sparse --path oneway", 5, 1),
        ("--rate 2k --publishers 3 --consumers 2 --fanout 4 --routers 2", 100, 4),
        ("--rate 2k --exchange topic --bindings 100 --fanout 2 --consumers 3 --publishers 2", 100, 2),
        ("--rate 2k --exchange headers --bindings 20 --warmup 0", 100, 1),
        ("--rate 1 --publishers 2", 1, 1),
    ] {
        assert_samples(&figures(&format!("latency {flags}")), planned, deliveries);
    }
}

#[test]
fn a_rate_that_cannot_be_reached_is_cut_short_and_said_to_be() {
    let outcome = run("bench latency --rate 1000M --size 64KiB --seconds 0.05 --json");
    let figures: Value = serde_json::from_str(&outcome.warns(&["reached only", "unsent"])).unwrap();
    assert!(figures["unsent"].as_u64().unwrap() > 0 && figures["achieved_rate"].as_f64().unwrap() < 1e8, "{figures}");
    assert!(figures["max_ns"].as_u64().unwrap() > 1_000_000_000, "{figures}");
    assert_samples(&figures, 50_000_000, 1);
}

#[test]
fn the_feed_reports_the_first_message_after_a_pause() {
    let figures = figures("latency --scenario feed --pause 0.05");
    assert_eq!((&figures["options"]["consumers"], &figures["options"]["path"]), (&json!(5), &json!("oneway")));
    let [first, slowest, max] =
        ["after_pause_samples", "after_pause_max_ns", "max_ns"].map(|name| figures[name].as_u64().unwrap());
    assert!((1..=4).contains(&first) && (1..=max).contains(&slowest), "{figures}");
}

#[test]
fn more_busy_threads_than_cores_is_a_warning() {
    let core = rustix::thread::sched_getcpu();
    let flags = format!("bench latency --path oneway --rate 1k --seconds 0.02 --cores {core},{core},{core}");
    let table = run(&flags).warns(&["3 busy threads share 1 core"]);
    assert_mentions(table, &["ACHIEVED", "P99.9", "Everything ran on one core", "Reading the clock takes"]);
}

#[test]
fn another_process_on_the_same_core_is_a_warning() {
    let core = rustix::thread::sched_getcpu();
    let flags = format!("bench latency --rate 100 --seconds 1 --cores {core},{core},{core}");
    std::thread::scope(|scope| {
        let benchmark = scope.spawn(|| run(&flags));
        scope.spawn(move || {
            assert!(core_affinity::set_for_current(core_affinity::CoreId { id: core }));
            while !benchmark.is_finished() {
                std::hint::spin_loop();
            }
            benchmark.join().unwrap().warns(&["other processes took"]);
        });
    });
}

fn definitions(place: &Place, arguments: Value) -> String {
    let queue = |name| json!({ "name": name, "durable": true, "arguments": arguments });
    let binding = |queue, key| json!({ "source": "orders", "destination": queue, "destination_type": "queue", "routing_key": key });
    let file = json!({
        "exchanges": [{ "name": "orders", "type": "topic" }],
        "queues": (["all", "europe", "america", "idle"].map(queue)),
        "bindings": [binding("all", "*.*"), binding("europe", "eu.*"), binding("america", "us.*")],
    });
    format!("--definitions {} --to orders", place.file("definitions.json", file.to_string()))
}

#[test]
fn the_users_definitions_decide_which_queues_are_timed() {
    let place = Place::new();
    let flags = definitions(&place, json!({}));
    let figures =
        figures(&format!("latency {flags} --key eu.a --key us.b --rate 2k --consumers 3 --vhost shop --repeat 2"));
    assert_samples(&figures, 200, 2);
    run(&format!("bench throughput {flags} --key eu.a --seconds 0.02")).success();
    run(&format!("bench latency {flags} --key nowhere")).fails(&["\"nowhere\" reaches no queue"]);
}

#[test]
fn a_lost_message_fails_the_run() {
    let place = Place::new();
    let flags = definitions(&place, json!({ "x-max-length": 1 }));
    for benchmark in ["latency --burst 5000 --path oneway", "throughput"] {
        run(&format!("bench {benchmark} {flags} --key eu.a --seconds 0.05")).fails(&["did not deliver"]);
    }
}
