//! One case with one value for each knob, and its repetitions.

use crate::cases::Case;
use crate::harness::{Knobs, Outcome, Run};
use crate::noise::Noise;
use crate::schedule::parse_rate;
use serde_json::{Map, Value, json};
use std::fmt;
use std::time::Duration;

/// In the order in which comparisons prefer them.
pub const PLACEMENTS: [&str; 5] = ["near", "far", "sibling", "any", "mixed"];

pub struct Trial<'a> {
    pub case: &'a Case,
    pub knobs: Knobs,
    pub reps: Vec<Value>,
    pub error: Option<String>,
}

pub fn placement(rep: &Value) -> &str {
    rep["placement"].as_str().unwrap_or("any")
}

/// The values that `reps` have for `metric`.
pub fn values(reps: &[&Value], metric: &str) -> Vec<f64> {
    reps.iter().filter_map(|rep| rep[metric].as_f64()).collect()
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

/// Median, extremes and all values of each figure.
fn summarise(reps: &[&Value]) -> Value {
    let mut summary = Map::new();
    for metric in reps[0].as_object().unwrap().keys().filter(|key| reps[0][key].is_number()) {
        let round = |value: f64| (value * 1e3).round() / 1e3;
        let runs = Vec::from_iter(values(reps, metric).into_iter().map(round));
        let [min, max] = [f64::min, f64::max].map(|pick| runs.iter().copied().reduce(pick));
        let median = median(runs.clone()).map(round);
        summary.insert(metric.clone(), json!({ "median": median, "min": min, "max": max, "runs": runs }));
    }
    summary.into()
}

impl<'a> Trial<'a> {
    pub fn new(case: &'a Case, knobs: Knobs) -> Self {
        Trial { case, knobs, reps: Vec::new(), error: None }
    }

    pub fn rate(&self) -> Option<u64> {
        parse_rate(self.knobs.0.get("rate")?)
    }

    pub fn is_pinned(&self) -> bool {
        self.reps.iter().any(|rep| placement(rep) != "any")
    }

    /// A case that is not pinned fits every placement.
    pub fn reps_in(&self, wanted: &str) -> Vec<&Value> {
        self.reps.iter().filter(|rep| [wanted, "any"].contains(&placement(rep))).collect()
    }

    /// The knobs in which it differs from other trials of its case, apart from the rate.
    pub fn variant(&self, trials: &[Trial]) -> String {
        let others = || trials.iter().filter(|other| std::ptr::eq(other.case, self.case));
        let swept = self.knobs.0.iter().filter(|&(key, value)| others().any(|other| other.knobs.text(key) != value));
        swept.filter(|(key, _)| *key != "rate").map(|(key, value)| format!(" {key}={value}")).collect()
    }

    pub fn repeat(&mut self, duration: Duration, wanted: Option<String>) {
        match self.once(Run::new(self.case.shape, self.case.len, self.knobs.clone(), duration, wanted)) {
            Ok(figures) => self.reps.push(figures),
            Err(error) => self.error = Some(error),
        }
    }

    fn once(&self, run: Run) -> Outcome {
        let (noise, hog) = (Noise::now(), run.hog());
        let mut figures = (self.case.run)(&run)?;
        if hog.is_some_and(|hog| !hog.is_running()) {
            return Err("the hog ended early".into());
        }
        noise.add_to(&mut figures);
        Ok(figures)
    }

    pub fn to_json(&self) -> Value {
        let Case { peer, scenario, version, .. } = self.case;
        let mut line = json!({ "peer": peer, "scenario": scenario, "version": version(), "config": self.knobs.0 });
        for name in PLACEMENTS {
            let reps = Vec::from_iter(self.reps.iter().filter(|rep| placement(rep) == name));
            if !reps.is_empty() {
                line[name] = summarise(&reps);
            }
        }
        if let Some(error) = &self.error {
            line["error"] = json!(error);
        }
        line
    }
}

/// How its last repetition went.
impl fmt::Display for Trial<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = self.error.as_deref().or(self.reps.last().map(placement)).unwrap_or_default();
        let rate = self.knobs.0.get("rate").map_or(String::new(), |rate| format!(" at {rate}"));
        write!(formatter, "{} {}{rate}: {outcome}", self.case.peer, self.case.scenario)
    }
}
