//! Queues behave as RabbitMQ's do: every recorded script, through the real client.

mod channel;
mod content;
mod script;

use crate::common::{Daemon, PATIENCE};
use script::{Script, Step};
use serde::Deserialize;
use std::time::{Duration, Instant};

with_one_and_three_routers!(every_step_has_the_outcome_that_it_had_in_rabbitmq);

/// The cases that are about AMQP itself, and so are left to an AMQP listener.
const WIRE_CASES: [(&str, &str); 13] = [
    ("confirm-and-tx-exclude-each-other", "a channel's modes"),
    ("consumer-tags", "a channel names its consumers"),
    ("direct-reply-to", "a pseudo-queue of a channel"),
    ("direct-reply-to-misuse", "a pseudo-queue of a channel"),
    ("empty-name-means-last-declared", "a channel remembers its last queue"),
    ("prefetch-global", "a prefetch for a whole channel"),
    ("prefetch-size-and-flow", "methods that RabbitMQ does not implement"),
    ("publish-immediate", "a flag that RabbitMQ does not implement"),
    ("publish-user-id-must-match", "only AMQP clients log in"),
    ("tx-ack", "transactions"),
    ("tx-not-selected", "transactions"),
    ("tx-publish", "transactions"),
    ("tx-routes-at-publish", "transactions"),
];

/// Likewise single steps, counted from 0. The rest of their cases is played.
const WIRE_STEPS: [(&str, usize, &str); 2] = [
    ("exchange-passive", 4, "the client lists the default exchange like any other"),
    ("recover", 9, "a flag that RabbitMQ does not implement"),
];

/// How long a timed script may take between its sleeps. Its shortest time that must not run out is 400 ms.
const LEEWAY: Duration = Duration::from_millis(300);
const THREADS: usize = 4;

#[derive(Deserialize)]
struct Case {
    name: String,
    tags: Vec<String>,
    steps: Vec<Step>,
}

enum Failure {
    /// The machine is too busy for the script's times.
    Stalled,
    Mismatch(String),
}

fn every_step_has_the_outcome_that_it_had_in_rabbitmq(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let lines = include_str!("../../data/behaviour.jsonl").lines();
    let (left, cases): (Vec<Case>, Vec<Case>) = lines
        .map(|line| serde_json::from_str(line).unwrap())
        .partition(|case: &Case| WIRE_CASES.iter().any(|(name, _)| *name == case.name));
    assert_eq!((cases.len(), left.len()), (116, WIRE_CASES.len()));

    let mismatches = std::thread::scope(|scope| {
        let (daemon, cases) = (&daemon, &cases);
        let threads = Vec::from_iter((0..THREADS).map(|first| {
            let share = cases.iter().skip(first).step_by(THREADS);
            scope.spawn(move || Vec::from_iter(share.filter_map(|case| mismatch(daemon, case))))
        }));
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

/// A timed script that stalls is played again with its times stretched. One that mismatches is not.
fn mismatch(daemon: &Daemon, case: &Case) -> Option<String> {
    let leeway = if case.tags.iter().any(|tag| tag == "timed") { LEEWAY } else { Duration::MAX };
    for (stretch, leeway) in [(1, leeway), (4, leeway.saturating_mul(4)), (16, Duration::MAX)] {
        match play(daemon, case, stretch, leeway) {
            Ok(()) => break,
            Err(Failure::Stalled) => {}
            Err(Failure::Mismatch(text)) => return Some(format!("{}, {text}", case.name)),
        }
    }
    None
}

fn play(daemon: &Daemon, case: &Case, stretch: u32, leeway: Duration) -> Result<(), Failure> {
    let vhost = format!("{} {stretch}", case.name);
    daemon.connect().declare_vhost(&vhost).unwrap();
    let mut script = Script::new(daemon.options().vhost(vhost), stretch);
    let mut busy = Duration::ZERO;
    for (index, step) in case.steps.iter().enumerate() {
        if WIRE_STEPS.iter().any(|&(name, left, _)| (name, left) == (&case.name, index)) {
            continue;
        }
        if step.op == "sleep" {
            std::thread::sleep(Duration::from_millis(step.ms) * stretch);
            continue;
        }
        let began = Instant::now();
        loop {
            let (outcome, cause) = script.play(step);
            if busy + began.elapsed() > leeway {
                return Err(Failure::Stalled);
            }
            if outcome == step.expect {
                break;
            }
            // Counts and automatic deletions may lag, in RabbitMQ too.
            if !step.passive || began.elapsed() > PATIENCE {
                let Step { op, expect, .. } = step;
                return Err(Failure::Mismatch(format!("step {index}, {op}: {outcome} {cause}\n  and not {expect}")));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        busy += began.elapsed();
    }
    Ok(())
}
