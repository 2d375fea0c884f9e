//! The results of a series of runs, as a table, JSON, a page, or HdrHistogram's files.

mod hdr;
mod html;
mod plot;
mod progress;
mod results;
mod units;

pub use progress::Progress;
pub use results::{Case, Interval, Measured, Pace, Point, median};

use super::machine;
use crate::cli::output;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::fs;
use std::path::Path;

/// A run that delivers less than this share of its rate has not kept up.
const KEPT_UP: f64 = 0.95;
/// When a message takes no longer than this many reads of the clock, timing it is most of the work.
const CLOCK_BOUND_READS: f64 = 5.0;

/// A figure that tables show, if a case has it.
pub struct Column {
    pub key: &'static str,
    heading: &'static str,
    pub show: fn(f64) -> String,
}

pub const COLUMNS: &[Column] = &[
    Column { key: "size", heading: "SIZE", show: units::size },
    Column { key: "rate", heading: "RATE", show: units::rate },
    Column { key: "achieved_rate", heading: "ACHIEVED", show: units::rate },
    Column { key: "deliveries_per_s", heading: "DELIVERIES", show: units::rate },
    Column { key: "gb_per_s", heading: "BODIES", show: units::bandwidth },
    Column { key: "binds_per_s", heading: "BINDS", show: units::rate },
    Column { key: "bind_p50_ns", heading: "BIND P50", show: units::time },
    Column { key: "delete_ns", heading: "DELETE", show: units::time },
    Column { key: "deliveries_per_s_in_delete", heading: "MEANWHILE", show: units::rate },
    Column { key: "router_pause_ns", heading: "ROUTER PAUSE", show: units::time },
    Column { key: "consumer_gap_ns", heading: "CONSUMER GAP", show: units::time },
    Column { key: "p50_ns", heading: "P50", show: units::time },
    Column { key: "p90_ns", heading: "P90", show: units::time },
    Column { key: "p99_ns", heading: "P99", show: units::time },
    Column { key: "p999_ns", heading: "P99.9", show: units::time },
    Column { key: "p9999_ns", heading: "P99.99", show: units::time },
    Column { key: "max_ns", heading: "MAX", show: units::time },
    Column { key: "after_pause_p50_ns", heading: "AFTER PAUSE", show: units::time },
    Column { key: "send_lag_p99_ns", heading: "SEND LAG", show: units::time },
    Column { key: "samples", heading: "SAMPLES", show: |count| count.to_string() },
];

#[derive(Clone, Copy)]
pub enum Format {
    Saved,
    Html,
    Percentiles,
    Log,
}

/// Finds a mistake in a file's name before the runs, and changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    let check = || -> Result<()> {
        ensure!(!path.is_dir() && !path.as_os_str().as_encoded_bytes().ends_with(b"/"), "give the name of a file");
        match path.exists() {
            true => Ok(rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?),
            false => Ok(tempfile::tempfile_in(std::path::absolute(path)?.with_file_name("")).map(drop)?),
        }
    };
    check().with_context(|| format!("cannot write {path:?}"))
}

pub struct Report {
    benchmark: &'static str,
    options: Value,
    machine: Value,
    cases: Vec<Case>,
    /// Each case's.
    figures: Vec<Value>,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn new(benchmark: &'static str, options: Value, cases: Vec<Case>) -> Report {
        let figures = Vec::from_iter(cases.iter().map(Case::to_json));
        let runs = Vec::from_iter(cases.iter().flat_map(|case| &case.runs).map(|run| &run.1));
        let mut warnings = machine::warnings(&runs);
        // A daemon that was already running would count as another process.
        warnings.extend(machine::rivals(&runs).filter(|_| options["existing"] != true));
        warnings.extend(cases.iter().zip(&figures).filter_map(|(case, figures)| overload(case.point, figures)));
        if cfg!(debug_assertions) {
            warnings.push("this is a debug build, which is several times slower: build with --release".into());
        }
        Report { benchmark, options, machine: machine::describe(), cases, figures, warnings }
    }

    /// The first case's figures and options. If there was more than one run, `cases` has them all.
    pub fn to_json(&self) -> Value {
        let first = &self.cases[0];
        let mut report = Value::from(results::figures(first.point, &first.runs));
        report["options"] = self.options.clone();
        report["options"]["size"] = json!(first.point.size);
        report["options"]["rate"] = json!(first.point.rate);
        if self.cases.len() > 1 || first.runs.len() > 1 {
            report["cases"] = json!(self.figures);
        }
        report
    }

    /// With all that a later reader needs to judge the figures.
    fn to_saved(&self) -> Value {
        let mut report = self.to_json();
        report["version"] = json!(env!("CARGO_PKG_VERSION"));
        report["machine"] = self.machine.clone();
        report["warnings"] = json!(self.warnings);
        report
    }

    pub fn to_text(&self) -> String {
        format!("{}\n{}\n", output::table(self.rows()), self.notes().join("\n"))
    }

    /// The headings, and a row for each case.
    fn rows(&self) -> Vec<Vec<String>> {
        let columns = Vec::from_iter(COLUMNS.iter().filter(|column| self.figures[0][column.key].is_number()));
        let repeated = self.cases[0].runs.len() > 1;
        let telling = columns.iter().find(|column| ["p99_ns", "deliveries_per_s"].contains(&column.key));
        let spread = telling.filter(|_| repeated);
        let row = |case: &Value| {
            let cells = columns.iter().map(|column| case[column.key].as_f64().map(column.show).unwrap_or_default());
            let runs = case["runs"].as_array().into_iter().flatten();
            let spread = spread.map(|column| span(runs.map(|run| &run[column.key]), column.show).unwrap_or_default());
            cells.chain(spread).collect()
        };
        let headings = columns.iter().map(|column| column.heading.to_string());
        let headings = headings.chain(spread.map(|column| format!("{} BY RUN", column.heading)));
        std::iter::once(headings.collect()).chain(self.figures.iter().map(row)).collect()
    }

    /// Sentences on how the figures came about.
    fn notes(&self) -> Vec<String> {
        let runs = || self.figures.iter().flat_map(|case| case["runs"].as_array()).flatten();
        let cores =
            ["publisher", "consumer", "router"].iter().zip(self.options["cores"].as_array().into_iter().flatten());
        let cores =
            Vec::from_iter(cores.filter(|(_, core)| !core.is_null()).map(|(kind, core)| format!("{kind} {core}")));
        let floors = runs().flat_map(|run| run["floor_line_ns"].as_array()).flatten();
        let mut notes = vec![
            if cores.is_empty() { "Nothing was pinned.".into() } else { format!("Cores: {}.", cores.join(", ")) },
            span(floors, units::time).map_or("Everything ran on one core.".into(), |floor| {
                format!("A bare cache line crossed the cores in {floor}.")
            }),
        ];
        let clock = span(runs().map(|run| &run["clock_ns"]), units::time).filter(|_| self.benchmark == "latency");
        notes.extend(clock.map(|cost| format!("Reading the clock takes {cost}.")));
        if self.cases[0].point.rate.is_some() {
            notes.push(
                "Latency counts from when a message was due. SEND LAG is the p99 of how late it was sent.".into(),
            );
        }
        if self.figures[0]["after_pause_p50_ns"].is_number() {
            notes.push("AFTER PAUSE is the p50 of the first message after each silence.".into());
        }
        notes
    }

    pub fn write(&self, format: Format, path: &Path) -> Result<()> {
        let write =
            |path: &Path, bytes: &[u8]| fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"));
        match format {
            Format::Saved => write(path, format!("{:#}\n", self.to_saved()).as_bytes()),
            Format::Html => write(path, html::page(self).as_bytes()),
            Format::Log => write(path, &hdr::log(&self.cases)?),
            Format::Percentiles => self.cases.iter().try_for_each(|case| {
                let mut own = path.to_owned();
                if self.cases.len() > 1 {
                    own.set_extension(case.point.tag());
                    own.add_extension(path.extension().unwrap_or_default());
                }
                write(&own, hdr::percentiles(&case.latencies()).as_bytes())
            }),
        }
    }
}

/// From the least of `values` to the greatest.
fn span<'a>(values: impl Iterator<Item = &'a Value>, show: fn(f64) -> String) -> Option<String> {
    let values = Vec::from_iter(values.filter_map(Value::as_f64));
    let [least, greatest] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).map(show));
    if least == greatest { least } else { Some(format!("{} to {}", least?, greatest?)) }
}

/// A warning, if a case did not keep to its rate.
fn overload(point: Point, figures: &Value) -> Option<String> {
    let (achieved, unsent) = (figures["achieved_rate"].as_f64()?, figures["unsent"].as_u64()?);
    let clock_bound = 1e9 / achieved < CLOCK_BOUND_READS * figures["clock_ns"].as_f64()?;
    let cause = if clock_bound { " (about the most at which every message can be timed)" } else { "" };
    let fell_behind = format!("{point} reached only {}{cause}", units::rate(achieved));
    if unsent > 0 {
        return Some(format!(
            "{fell_behind} and was cut short with {unsent} messages unsent: its true latency is higher"
        ));
    }
    (achieved < KEPT_UP * point.rate? as f64)
        .then(|| format!("{fell_behind}, so its latency grows with the run's length"))
}
