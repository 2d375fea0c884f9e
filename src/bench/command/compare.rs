//! `bench compare`.

use super::flags::number;
use crate::bench::report::{COLUMNS, Point, median};
use crate::cli::output::{self, counted};
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

const LOWER_IS_BETTER: [&str; 7] =
    ["p50_ns", "p90_ns", "p99_ns", "p999_ns", "p9999_ns", "max_ns", "after_pause_p50_ns"];
const HIGHER_IS_BETTER: [&str; 2] = ["deliveries_per_s", "achieved_rate"];
const BY_DEFAULT: [&str; 3] = ["p50_ns", "p99_ns", "deliveries_per_s"];

#[derive(Args)]
#[command(after_help = "Each figure is the median of a case's runs, so save both with --repeat.

Example:
  ringway bench latency --rate 100k --repeat 5 --save new.json
  ringway bench compare old.json new.json --tolerance 20")]
pub struct Compare {
    /// The result to hold the other to
    baseline: PathBuf,
    /// The result to judge. It must have every case of the baseline
    candidate: PathBuf,
    /// By how many percent a figure may be worse
    #[arg(long, value_name = "PERCENT", default_value_t = 10.0, value_parser = number(0.0..=1e6))]
    tolerance: f64,
    /// The figures to judge [default: p50_ns,p99_ns or deliveries_per_s]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = [&LOWER_IS_BETTER[..], &HIGHER_IS_BETTER].concat())]
    figures: Vec<String>,
}

#[derive(Deserialize)]
struct Saved {
    options: Map<String, Value>,
    machine: Option<Value>,
    #[serde(default)]
    cases: Vec<SavedCase>,
}

#[derive(Deserialize)]
struct SavedCase {
    #[serde(flatten)]
    point: Point,
    placement: Option<String>,
    runs: Vec<Value>,
}

impl Saved {
    fn read(path: &Path) -> Result<Saved> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        Saved::parse(&bytes).with_context(|| format!("{path:?} is not what `ringway bench --json` prints"))
    }

    fn parse(bytes: &[u8]) -> serde_json::Result<Saved> {
        let whole: Value = serde_json::from_slice(bytes)?;
        let mut saved = Saved::deserialize(&whole)?;
        if saved.cases.is_empty() {
            let (point, placement) =
                (Point::deserialize(&whole["options"])?, whole["placement"].as_str().map(String::from));
            saved.cases.push(SavedCase { point, placement, runs: vec![whole] });
        }
        Ok(saved)
    }

    fn benchmark(&self) -> &'static str {
        if self.cases[0].median("deliveries_per_s").is_some() { "throughput" } else { "latency" }
    }

    /// Says why a difference may not be the code's.
    fn warn_if_unlike(&self, other: &Saved) {
        if let Some((old, new)) = self.machine.as_ref().zip(other.machine.as_ref()).filter(|(old, new)| old != new) {
            output::warn(format_args!("the machines differ: {old} and {new}"));
        }
        for (name, old) in self.options.iter().filter(|(name, _)| !["size", "rate", "repeat"].contains(&name.as_str()))
        {
            if let Some(new) = other.options.get(name).filter(|new| *new != old) {
                output::warn(format_args!("the option {name} differs: {old} and {new}"));
            }
        }
    }
}

impl SavedCase {
    fn median(&self, figure: &str) -> Option<f64> {
        median(Option::<Vec<f64>>::from_iter(self.runs.iter().map(|run| run[figure].as_f64()))?)
    }
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let (baseline, candidate) = (Saved::read(&self.baseline)?, Saved::read(&self.candidate)?);
        let kinds = [baseline.benchmark(), candidate.benchmark()];
        ensure!(kinds[0] == kinds[1], "cannot compare {} with {}", kinds[0], kinds[1]);
        baseline.warn_if_unlike(&candidate);
        let mut rows = vec![["CASE", "FIGURE", "BASELINE", "CANDIDATE", "CHANGE", ""].map(String::from).to_vec()];
        let mut worse = 0;
        for old in &baseline.cases {
            let name = old.point.to_string();
            let new = candidate.cases.iter().find(|case| case.point == old.point).with_context(|| {
                format!("{:?} lacks the case {name:?}: run it with the baseline's --size and --rate", self.candidate)
            })?;
            if let Some((before, after)) = old.placement.as_ref().zip(new.placement.as_ref()).filter(|(a, b)| a != b) {
                output::warn(format_args!(
                    "{name}: the cores were {before} in the baseline and {after} in the candidate"
                ));
            }
            let columns = Vec::from_iter(COLUMNS.iter().filter(|column| self.judges(column.key, old)));
            ensure!(!columns.is_empty(), "{:?} has no figures for {name:?}", self.baseline);
            for column in columns {
                let key = column.key;
                let figures = old.median(key).zip(new.median(key)).filter(|(before, _)| *before > 0.0);
                let (before, after) = figures.with_context(|| format!("both files must have {key} for {name:?}"))?;
                let change = 100.0 * (after - before) / before;
                let loss = if HIGHER_IS_BETTER.contains(&key) { -change } else { change };
                worse += u64::from(loss > self.tolerance);
                let verdict = if loss > self.tolerance {
                    "WORSE"
                } else if -loss > self.tolerance {
                    "better"
                } else {
                    ""
                };
                let [before, after] = [before, after].map(column.show);
                rows.push(vec![name.clone(), key.into(), before, after, format!("{change:+.1}%"), verdict.into()]);
            }
        }

        // The verdict stands even if nobody reads the table.
        let printed = output::print(&output::table(rows));
        ensure!(
            worse == 0,
            "{} got worse by more than the --tolerance of {}%",
            counted(worse, "figure"),
            self.tolerance
        );
        printed
    }

    fn judges(&self, key: &str, baseline: &SavedCase) -> bool {
        match self.figures.is_empty() {
            true => BY_DEFAULT.contains(&key) && baseline.median(key).is_some(),
            false => self.figures.iter().any(|figure| figure == key),
        }
    }
}
