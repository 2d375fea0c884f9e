//! Measures each (peer, scenario), then prints Ringway beside the best peer. See README.md.

mod aeron;
mod amqp;
mod cases;
mod disk;
mod fixed_rate;
mod floor;
mod harness;
mod iceoryx;
mod nats;
mod noise;
mod rabbitmq;
mod rates;
mod ringway;
mod targets;
mod trial;
mod workload;
mod zeromq;

/// The code that `ringway bench` runs too.
#[allow(dead_code)]
#[path = "../../../src/bench"]
mod shared {
    #[path = "open_loop/pacer.rs"]
    pub mod pacer;
    pub mod payload;
    pub mod placement;
    pub mod samples;
    #[path = "open_loop/schedule.rs"]
    pub mod schedule;
    #[path = "open_loop/stopwatch.rs"]
    pub mod stopwatch;
    #[path = "report/units.rs"]
    pub mod units;
}

use cases::Case;
use harness::Knobs;
use shared::{pacer, payload, placement, samples, schedule, stopwatch, units};
use std::process::ExitCode;
use std::time::Duration;
use trial::{PLACEMENTS, Trial};

const USAGE: &str = "usage: run [--list] [--all] [--peer NAME,..] [--scenario NAME,..] [--reps N] [--seconds S] \
                     [--placement near|far] [--set KNOB=VALUE,..]...\nA name that ends in * matches by prefix.";

/// The most repetitions that a case gains so as to meet its rivals in one placement, for each of `--reps`.
const MAKE_UPS: usize = 2;

struct Options {
    list: bool,
    /// Whether to run only the cases that the two tables need.
    targets_only: bool,
    peers: String,
    scenarios: String,
    reps: usize,
    duration: Duration,
    placement: Option<String>,
    overrides: Vec<(String, String)>,
}

fn options() -> Option<Options> {
    let mut options = Options {
        list: false,
        targets_only: true,
        peers: "*".into(),
        scenarios: "*".into(),
        reps: 3,
        duration: Duration::from_secs(1),
        placement: None,
        overrides: Vec::new(),
    };
    let mut args = std::env::args().skip(1);
    while let Some(flag) = args.next() {
        match flag.as_str() {
            "--list" => options.list = true,
            "--all" => options.targets_only = false,
            "--peer" => (options.peers, options.targets_only) = (args.next()?, false),
            "--scenario" => options.scenarios = args.next()?,
            "--reps" => options.reps = args.next()?.parse().ok().filter(|&reps| reps > 0)?,
            "--seconds" => options.duration = Duration::try_from_secs_f64(args.next()?.parse().ok()?).ok()?,
            "--placement" => options.placement = Some(args.next().filter(|p| p == "near" || p == "far")?),
            "--set" => options.overrides.push(args.next()?.split_once('=').map(|(k, v)| (k.into(), v.into()))?),
            _ => return None,
        }
    }
    Some(options)
}

fn selected(patterns: &str, name: &str) -> bool {
    patterns
        .split(',')
        .any(|pattern| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start)))
}

/// Every combination of the values of this case's knobs, with `overrides` in place of its own.
fn variants(case: &Case, overrides: &[(String, String)]) -> Vec<Knobs> {
    let mut variants = vec![case.knobs.clone()];
    for (key, own) in &case.knobs.0 {
        let values = overrides.iter().rfind(|(name, _)| name == key).map_or(own, |(_, values)| values);
        let with = |knobs: &Knobs, value: &str| {
            let mut knobs = knobs.clone();
            knobs.0.insert(key.clone(), value.into());
            knobs
        };
        variants = variants.iter().flat_map(|knobs| values.split(',').map(move |value| with(knobs, value))).collect();
    }
    variants
}

/// The cases take turns, so that a spell in one placement, or of noise, falls on all alike.
fn measure(trials: &mut [Trial], options: &Options) {
    // Where the cores were last seen.
    let mut latest = PLACEMENTS[0];
    for round in 0..(1 + MAKE_UPS) * options.reps {
        for index in 0..trials.len() {
            let trial = &trials[index];
            let is_short = match &options.placement {
                Some(placement) => trial.reps_in(placement).len() < options.reps,
                None => {
                    2 * trial.reps_in(latest).len() <= options.reps
                        && targets::is_unmatched(trial, trials, options.reps)
                }
            };
            if trial.error.is_none() && (round < options.reps || is_short) {
                let trial = &mut trials[index];
                trial.repeat(options.duration, options.placement.clone());
                eprintln!("[{}] {trial}", round + 1);
                let seen = trial.reps.last().map(trial::placement);
                latest = PLACEMENTS[..3].iter().find(|&&name| seen == Some(name)).unwrap_or(&latest);
            }
        }
    }
}

fn main() -> ExitCode {
    let Some(options) = options() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let mut cases = cases::all();
    cases.retain(|case| selected(&options.peers, case.peer) && selected(&options.scenarios, &case.scenario));
    cases.retain(|case| !options.targets_only || rates::shows(case) || targets::needs(case.peer, &case.scenario));
    if cases.is_empty() {
        eprintln!("nothing matches: see --list");
        return ExitCode::from(2);
    }
    if let Some((key, _)) = options.overrides.iter().find(|(key, _)| !cases.iter().any(|c| c.knobs.0.contains_key(key)))
    {
        eprintln!("no selected case has the knob {key}: see --list");
        return ExitCode::from(2);
    }
    let mut trials = Vec::new();
    for case in &cases {
        trials.extend(variants(case, &options.overrides).into_iter().map(|knobs| Trial::new(case, knobs)));
    }
    if let Some(rate) = trials.iter().filter(|trial| trial.rate().is_none()).find_map(|trial| trial.knobs.0.get("rate"))
    {
        eprintln!("rate={rate}: give messages a second from 1 to 1000M, such as 500, 20k or 1.5M");
        return ExitCode::from(2);
    }
    if !options.list {
        measure(&mut trials, &options);
    }
    trials.iter().for_each(|trial| println!("{}", trial.to_json()));
    eprint!("{}{}", rates::table(&trials, options.reps), targets::table(&trials, options.reps));
    if trials.iter().any(|trial| trial.error.is_some()) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
