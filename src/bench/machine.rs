//! The clock, and what the machine did to a run.

use super::cores::Layout;
use super::placement::Placement;
use crate::cli::output::counted;
use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::fs;
use std::hint::black_box;

/// Stolen time shows in p99 from this share on.
const STEAL_PERCENT: f64 = 1.0;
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

/// The stolen and the total clock ticks of `cores`, from the text of `/proc/stat`.
fn ticks(stat: &str, cores: &BTreeSet<usize>) -> [u64; 2] {
    let of_core = |line: &str| {
        let (core, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks = Vec::from_iter(columns.split(' ').take(8).map_while(|column| column.parse::<u64>().ok()));
        cores.contains(&core.parse().ok()?).then_some([*ticks.get(7)?, ticks.iter().sum()])
    };
    stat.lines().filter_map(of_core).fold([0, 0], |sum, core| [sum[0] + core[0], sum[1] + core[1]])
}

/// How often this process's control group has used up its quota.
fn throttlings() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = groups.lines().find_map(|line| line.strip_prefix("0::"))?;
    let stat = fs::read_to_string(format!("/sys/fs/cgroup{group}/cpu.stat")).ok()?;
    stat.lines().find_map(|line| line.strip_prefix("nr_throttled ")?.parse().ok())
}

/// The circumstances of one run.
#[derive(Clone, Default)]
pub struct Conditions {
    /// Before and after. `None` on one core.
    pub placement: Option<(Placement, Placement)>,
    pub clock_ns: f64,
    pub steal_percent: f64,
    pub throttled: bool,
    pub busy_threads: usize,
    pub cores: usize,
}

impl Conditions {
    /// Runs `work`, and looks at the machine before and after.
    pub fn around<T>(layout: &Layout, work: impl FnOnce() -> Result<T>) -> Result<(T, Conditions)> {
        let cores = layout.used();
        let counters = || (ticks(&fs::read_to_string("/proc/stat").unwrap_or_default(), &cores), throttlings());
        let (clock_ns, before) = (clock_cost_ns(), layout.probe());
        let (ticks_before, throttlings_before) = counters();
        let result = work()?;
        let (ticks_after, throttlings_after) = counters();
        let [stolen, total] = [0, 1].map(|index| ticks_after[index].saturating_sub(ticks_before[index]));
        let conditions = Conditions {
            placement: before.zip(layout.probe()),
            clock_ns,
            // A counter can step by one for any amount, however small.
            steal_percent: 100.0 * stolen.saturating_sub(1) as f64 / total.max(1) as f64,
            throttled: throttlings_after > throttlings_before,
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
        warnings.push("the control group used up its CPU quota and was paused: raise cpu.max".into());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cores_in_use_count_towards_steal() {
        let stat = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu0 1 0 1 1 0 0 0 50 0 0\ncpu1 10 0 5 80 0 0 0 5 7 0\nintr 1 2\n";
        assert_eq!(ticks(stat, &[1].into()), [5, 100]);
    }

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
