//! Every peer's latency at each fixed rate, side by side.

use crate::cases::Case;
use crate::trial::{PLACEMENTS, Trial, median, values};
use crate::{targets, units};
use std::collections::BTreeSet;

/// A run that delivers less than this share of its rate has not kept up.
const KEPT_UP: f64 = 0.95;

pub fn shows(case: &Case) -> bool {
    case.scenario.starts_with("rate-")
}

/// The measured trials at each rate.
pub fn groups<'a, 'b>(trials: &'a [Trial<'b>]) -> impl Iterator<Item = (u64, Vec<&'a Trial<'b>>)> {
    let measured = || trials.iter().filter(|trial| shows(trial.case) && !trial.reps.is_empty());
    let rates = BTreeSet::from_iter(measured().filter_map(Trial::rate));
    rates.into_iter().map(move |rate| (rate, measured().filter(|trial| trial.rate() == Some(rate)).collect()))
}

/// Its p50, and its row. A trial that never ran in `placement` shows its commonest one.
fn row(trial: &Trial, name: &str, rate: u64, placement: &str) -> Option<(f64, String)> {
    let own = PLACEMENTS.into_iter().rev().max_by_key(|placement| trial.reps_in(placement).len())?;
    let placement = if trial.reps_in(placement).is_empty() { own } else { placement };
    let reps = trial.reps_in(placement);
    let figure = |metric| median(values(&reps, metric));
    let (p50, achieved) = (figure("p50_ns")?, figure("achieved_rate")?);
    let max = values(&reps, "max_ns").into_iter().reduce(f64::max)?;
    let times = [p50, figure("p99_ns")?, figure("p999_ns")?, max].map(|time| format!("{:>10}", units::time(time)));
    let behind = achieved < KEPT_UP * rate as f64 || figure("unsent")? > 0.0;
    let (cores, note) = (if trial.is_pinned() { placement } else { "any" }, if behind { "  fell behind" } else { "" });
    Some((p50, format!("{:>10}{}{:>6}  {cores:<8}{name}{note}\n", units::rate(achieved), times.concat(), reps.len())))
}

/// A block for each rate, quickest first. Percentiles are medians of the runs, and the maximum is that of all.
pub fn table(trials: &[Trial], reps: usize) -> String {
    let mut text = String::new();
    for (rate, group) in groups(trials) {
        let placement = targets::placements(&group, reps).first().copied().unwrap_or(PLACEMENTS[0]);
        let name = |trial: &Trial| format!("{} {}{}", trial.case.peer, trial.case.scenario, trial.variant(trials));
        let mut rows = Vec::from_iter(group.iter().filter_map(|trial| row(trial, &name(trial), rate, placement)));
        rows.sort_by(|left, right| left.0.total_cmp(&right.0));
        let headings = ["achieved", "p50", "p99", "p99.9", "max"].map(|heading| format!("{heading:>10}")).concat();
        text +=
            &format!("\nAt {}, from when each message was due:\n{headings}  runs  cores\n", units::exact_rate(rate));
        text.extend(rows.into_iter().map(|(_, row)| row));
    }
    text
}
