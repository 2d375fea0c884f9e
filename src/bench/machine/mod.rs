//! The clock, and what the machine did to a run.

mod usage;

use super::cores::Layout;
use super::placement::Placement;
use crate::cli::output::counted;
use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::hint::black_box;
use usage::Usage;

/// Stolen time shows in p99 from this share on.
const STEAL_PERCENT: f64 = 1.0;
/// A smaller share is within the error of the kernel's sampling.
const OTHERS_PERCENT: f64 = 10.0;
/// A clock that takes this long is a system call or an emulated device, and not a counter in the processor.
const SLOW_CLOCK_NS: f64 = 200.0;

/// The time on the clock that all processes share.
#[inline(always)]
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The best of several batches, as any one may be interrupted.
fn clock_cost_ns() -> f64 {
    const READS: u32 = 500;
    let batch = |_| {
        let from = now_ns();
        (0..READS).fold(from, |_, _| black_box(now_ns())) - from
    };
    (0..9).map(batch).min().unwrap_or(0) as f64 / f64::from(READS)
}

pub fn describe() -> Value {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let cores = core_affinity::get_core_ids().map(|cores| cores.len());
    json!({ "cpu": model, "cores": cores, "kernel": rustix::system::uname().release().to_string_lossy() })
}

/// The circumstances of one run.
#[derive(Clone, Default)]
pub struct Conditions {
    /// Before and after. `None` on one core.
    pub placement: Option<(Placement, Placement)>,
    pub clock_ns: f64,
    pub steal_percent: f64,
    /// The share of the cores' time that went to processes outside the benchmark.
    pub others_percent: f64,
    pub throttled: bool,
    pub busy_threads: usize,
    pub cores: usize,
}

impl Conditions {
    /// Runs `work`, and looks at the machine before and after.
    pub fn around<T>(layout: &Layout, work: impl FnOnce() -> Result<T>) -> Result<(T, Conditions)> {
        let cores = layout.used();
        let (clock_ns, before) = (clock_cost_ns(), layout.probe());
        let earlier = Usage::now(&cores);
        let result = work()?;
        let usage = Usage::now(&cores).since(earlier);
        let conditions = Conditions {
            placement: before.zip(layout.probe()),
            clock_ns,
            steal_percent: usage.steal_percent(),
            others_percent: usage.others_percent(),
            throttled: usage.throttlings > 0,
            busy_threads: layout.busy_threads(),
            cores: cores.len(),
        };
        Ok((result, conditions))
    }

    pub fn placement_name(&self) -> Option<&'static str> {
        self.placement.map(|(before, after)| before.name_until(after))
    }
}

/// What spoils the result of runs that are reported together.
pub fn warnings(runs: &[&Conditions]) -> Vec<String> {
    let worst = |figure: fn(&Conditions) -> f64| runs.iter().map(|run| figure(run)).fold(0.0, f64::max);
    let mut warnings = Vec::new();
    if let Some(run) = runs.iter().find(|run| run.busy_threads > run.cores) {
        warnings.push(format!(
            "{} busy threads share {}, so the figures include their waits for each other",
            run.busy_threads,
            counted(run.cores as u64, "core")
        ));
    }
    if let steal @ STEAL_PERCENT.. = worst(|run| run.steal_percent) {
        warnings
            .push(format!("the hypervisor stole {steal:.1}% of the cores' time in a run, which lengthens the tail"));
    }
    if runs.iter().any(|run| run.throttled) {
        warnings.push("the control group used up its CPU quota and was paused: raise the quota".into());
    }
    let placements = BTreeSet::from_iter(runs.iter().filter_map(|run| run.placement_name()));
    if placements.len() > 1 || placements.contains("mixed") {
        warnings.push("the cores moved relative to each other, which changes every figure: run it again".into());
    }
    if let cost @ SLOW_CLOCK_NS.. = worst(|run| run.clock_ns) {
        warnings.push(format!("reading the clock takes {cost:.0} ns: check the kernel's clock source"));
    }
    warnings
}

/// A warning, if other processes competed for the cores.
pub fn rivals(runs: &[&Conditions]) -> Option<String> {
    let others = runs.iter().map(|run| run.others_percent).fold(0.0, f64::max);
    (others >= OTHERS_PERCENT)
        .then(|| format!("other processes took {others:.0}% of the cores' time in a run, which spoils every figure"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thing_that_spoils_a_run_has_its_warning() {
        let [near, far] = [40.0, 200.0].map(|line_ns| Placement { line_ns, block_ns: 900.0 });
        let good = Conditions { placement: Some((near, near)), busy_threads: 2, cores: 2, ..Default::default() };
        assert!(warnings(&[&good, &good]).is_empty());
        for (spoiled, word) in [
            (Conditions { busy_threads: 3, ..good }, "3 busy threads share 2 cores"),
            (Conditions { steal_percent: 4.0, ..good }, "stole 4.0%"),
            (Conditions { throttled: true, ..good }, "quota"),
            (Conditions { placement: Some((near, far)), ..good }, "moved"),
            (Conditions { placement: Some((far, far)), ..good }, "moved"),
            (Conditions { clock_ns: 900.0, ..good }, "900 ns"),
        ] {
            assert!(matches!(&warnings(&[&good, &spoiled])[..], [only] if only.contains(word)), "{word}");
        }
    }
}
