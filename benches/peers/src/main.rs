//! Measures each (peer, scenario), then prints Ringway beside the best peer. See README.md.

mod aeron;
mod amqp;
mod cases;
mod disk;
mod floor;
mod harness;
mod iceoryx;
mod nats;
mod noise;
#[allow(dead_code)]
#[path = "../../../src/bench/payload.rs"]
mod payload;
#[path = "../../../src/bench/placement.rs"]
mod placement;
mod rabbitmq;
mod ringway;
mod targets;
mod workload;
mod zeromq;

use cases::Case;
use harness::{Knobs, Run};
use noise::Noise;
use serde_json::{Map, Value, json};
use std::process::ExitCode;
use std::time::Duration;

const USAGE: &str = "usage: run [--list] [--all] [--peer NAME,..] [--scenario NAME,..] [--reps N] [--seconds S] \
                     [--placement near|far] [--set KNOB=VALUE,..]...\nA name that ends in * matches by prefix.";

/// In the order in which comparisons prefer them.
const PLACEMENTS: [&str; 5] = ["near", "far", "sibling", "any", "mixed"];

struct Options {
    list: bool,
    /// Whether to run only the cases that a target needs.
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

/// Every combination of the values given for the knobs that this case has.
fn variants(case: &Case, overrides: &[(String, String)]) -> Vec<Knobs> {
    let mut variants = vec![case.knobs.clone()];
    for (key, values) in overrides.iter().filter(|(key, _)| case.knobs.0.contains_key(key)) {
        let with = |knobs: &Knobs, value: &str| {
            let mut knobs = knobs.clone();
            knobs.0.insert(key.clone(), value.into());
            knobs
        };
        variants = variants.iter().flat_map(|knobs| values.split(',').map(move |value| with(knobs, value))).collect();
    }
    variants
}

/// Median, extremes and all values of each figure, over repetitions with the same placement.
fn summarise(reps: &[&Value]) -> Value {
    let mut summary = Map::new();
    for metric in reps[0].as_object().unwrap().keys().filter(|key| *key != "placement") {
        let round = |value: f64| (value * 1e3).round() / 1e3;
        let runs: Vec<f64> = reps.iter().map(|rep| round(rep[metric].as_f64().unwrap())).collect();
        let mut sorted = runs.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = round((sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0);
        summary
            .insert(metric.clone(), json!({ "median": median, "min": sorted[0], "max": sorted[last], "runs": runs }));
    }
    summary.into()
}

fn measure(case: &Case, knobs: &Knobs, options: &Options) -> Result<Map<String, Value>, String> {
    let mut reps: Vec<Value> = Vec::new();
    let mut counted = 0;
    // With a wanted placement, repetitions that miss it are reported too, and made up for.
    while counted < options.reps && reps.len() < 2 * options.reps {
        let run = Run::new(case.shape, case.len, knobs.clone(), options.duration, options.placement.clone());
        let (noise, hog) = (Noise::now(), run.hog());
        let mut figures = (case.run)(&run)?;
        if hog.is_some_and(|hog| !hog.is_running()) {
            return Err("the hog ended early".into());
        }
        noise.add_to(&mut figures);
        let missed = options.placement.as_deref().zip(figures["placement"].as_str()).is_some_and(|(a, b)| a != b);
        counted += usize::from(!missed);
        reps.push(figures);
    }
    let group = |name: &str| {
        let reps = Vec::from_iter(reps.iter().filter(|rep| rep["placement"].as_str().unwrap_or("any") == name));
        (!reps.is_empty()).then(|| (name.to_string(), summarise(&reps)))
    };
    Ok(PLACEMENTS.into_iter().filter_map(group).collect())
}

fn main() -> ExitCode {
    let Some(options) = options() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let mut cases = cases::all();
    cases.retain(|case| selected(&options.peers, case.peer) && selected(&options.scenarios, &case.scenario));
    cases.retain(|case| !options.targets_only || targets::needs(case.peer, &case.scenario));
    if cases.is_empty() {
        eprintln!("nothing matches: see --list");
        return ExitCode::from(2);
    }
    if let Some((key, _)) = options.overrides.iter().find(|(key, _)| !cases.iter().any(|c| c.knobs.0.contains_key(key)))
    {
        eprintln!("no selected case has the knob {key}: see --list");
        return ExitCode::from(2);
    }
    let mut exit = ExitCode::SUCCESS;
    let mut lines = Vec::new();
    for case in &cases {
        for knobs in variants(case, &options.overrides) {
            let mut line =
                json!({ "peer": case.peer, "scenario": case.scenario, "version": (case.version)(), "config": knobs.0 });
            if !options.list {
                match measure(case, &knobs, &options) {
                    Ok(summary) => line.as_object_mut().unwrap().extend(summary),
                    Err(error) => {
                        line["error"] = error.into();
                        exit = ExitCode::FAILURE;
                    }
                }
            }
            println!("{line}");
            lines.push(line);
        }
    }
    if !options.list {
        eprint!("{}", targets::table(&lines));
    }
    exit
}
