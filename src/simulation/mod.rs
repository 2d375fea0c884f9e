//! Runs the whole daemon on one thread, with a fake clock and a failing disk, against a model.
//!
//! A seed picks a [`Plan`] and every step. Clients write and read real rings, and the broker answers their
//! requests. The routers report in which order they did things, and the model says whether each was allowed.
//!
//! `RINGWAY_SEED=n` replays one run and prints its steps. `RINGWAY_SIMULATIONS=n` runs so many seeds, from that one on.

mod checks;
mod consumer;
mod consuming;
mod declaring;
mod lender;
mod letter;
mod machine;
mod model;
mod plan;
mod publisher;
mod publishing;
mod restarting;
mod survey;
mod world;

use plan::Plan;
use std::collections::BTreeMap;
use world::World;

const DEFAULT_RUNS: u64 = 250;

/// What that many runs reach, or they show little.
const MUST_REACH: &[&str] = &[
    "backlog on disk",
    "dead letter",
    "dead letter of a dead letter",
    "dead-letters",
    "deleted",
    "disk-space",
    "expired",
    "got",
    "kill",
    "limit",
    "loan",
    "new rules",
    "overflowed",
    "power cut",
    "publisher held back",
    "publisher killed",
    "purged",
    "quota",
    "recovered",
    "refused",
    "requeued",
    "requeued unseen",
    "returned",
    "skipped",
    "start on a full disk",
    "stop",
    "store failed",
];

/// How often each interesting thing happened.
type Reached = BTreeMap<&'static str, u64>;

/// Returns the steps, and what they reached.
fn simulate(seed: u64) -> (Vec<String>, Reached) {
    // The thread's name puts the seed in the message of any panic.
    let thread = std::thread::Builder::new().name(format!("seed {seed}"));
    let run = thread.spawn(move || World::new(Plan::new(seed)).run()).unwrap();
    run.join().unwrap_or_else(|_| panic!("replay with: RINGWAY_SEED={seed} cargo test --lib simulation"))
}

fn variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}, but must be a whole number")))
}

#[test]
fn the_daemon_agrees_with_its_model() {
    let (first, runs) = match (variable("RINGWAY_SEED"), variable("RINGWAY_SIMULATIONS")) {
        (Some(seed), None) => return println!("{}", simulate(seed).0.join("\n")),
        (first, runs) => (first.unwrap_or(0), runs.unwrap_or(DEFAULT_RUNS)),
    };
    let mut reached = Reached::new();
    for (what, count) in (first..first + runs).flat_map(|seed| simulate(seed).1) {
        *reached.entry(what).or_default() += count;
    }
    println!("{reached:#?}");
    let missed = Vec::from_iter(MUST_REACH.iter().filter(|&what| !reached.contains_key(what)));
    assert!(missed.is_empty() || runs < DEFAULT_RUNS, "no run reached {missed:?}");
}

#[test]
fn a_seed_replays_identically() {
    for seed in 0..variable("RINGWAY_SIMULATIONS").unwrap_or(DEFAULT_RUNS) / 20 {
        let (first, second) = (simulate(seed), simulate(seed));
        first.0.iter().zip(&second.0).for_each(|(first, second)| assert_eq!(first, second, "seed {seed}"));
        assert_eq!(first.1, second.1, "seed {seed}");
    }
    assert_ne!(simulate(0).1, simulate(1).1);
}
