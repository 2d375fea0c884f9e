//! Ringway's speed targets, and how a run compares with them.

use crate::trial::{PLACEMENTS, Trial, median, values};
use crate::units;

/// A figure of Ringway's, as a multiple of the best of its rivals' in the same run.
struct Target {
    label: &'static str,
    scenario: &'static str,
    metric: &'static str,
    /// Peers, and their scenarios. With none, `must` is the figure itself.
    rivals: &'static [(&'static str, &'static str)],
    must: f64,
    goal: f64,
}

const RATE: &str = "deliveries_per_s";
const AERON_RATE: &[(&str, &str)] =
    &[("aeron", "throughput-32"), ("aeron-embedded", "throughput-32"), ("aeron-embedded", "throughput-32-long-term")];
const NATS_RATE: &[(&str, &str)] = &[("nats", "throughput-32")];

macro_rules! aeron {
    ($scenario:literal) => {
        &[("aeron", $scenario), ("aeron-embedded", $scenario)]
    };
}

#[rustfmt::skip]
const TARGETS: &[Target] = &[
    Target { label: "32 B, committed singly", scenario: "throughput-32", metric: RATE, rivals: AERON_RATE, must: 1.0, goal: 2.0 },
    Target { label: "32 B, batches of 64", scenario: "throughput-32-batched", metric: RATE, rivals: AERON_RATE, must: 1.5, goal: 3.0 },
    Target { label: "256 B", scenario: "throughput-256", metric: RATE, rivals: aeron!("throughput-256"), must: 0.7, goal: 2.0 },
    Target { label: "4 KiB", scenario: "throughput-4096", metric: RATE, rivals: aeron!("throughput-4096"), must: 0.7, goal: 1.3 },
    Target { label: "1 MiB loaned", scenario: "throughput-1048576", metric: RATE, rivals: &[("iceoryx2", "throughput-1048576")], must: 0.9, goal: 1.1 },
    Target { label: "1 MiB loaned, to 8 queues", scenario: "fanout-1048576", metric: RATE, rivals: &[("iceoryx2", "fanout-1048576")], must: 0.9, goal: 1.1 },
    Target { label: "1 to 8 queues, 32 B", scenario: "fanout-32", metric: RATE, rivals: aeron!("fanout-32"), must: 1.0, goal: 2.0 },
    Target { label: "1 to 8 queues, 256 B", scenario: "fanout-256", metric: RATE, rivals: aeron!("fanout-256"), must: 0.7, goal: 1.5 },
    Target { label: "topic, 1,000 bindings", scenario: "throughput-32-topic", metric: RATE, rivals: NATS_RATE, must: 8.0, goal: 20.0 },
    Target { label: "topic, 100,000 bindings", scenario: "throughput-32-topic-large", metric: RATE, rivals: NATS_RATE, must: 1.0, goal: 3.0 },
    Target { label: "headers, 1,000 bindings", scenario: "throughput-32-headers", metric: RATE, rivals: NATS_RATE, must: 2.0, goal: 5.0 },
    Target { label: "4 workers with acks", scenario: "throughput-32-workers", metric: RATE, rivals: NATS_RATE, must: 3.0, goal: 3.0 },
    Target { label: "persistent with confirms", scenario: "throughput-32-persistent", metric: RATE, rivals: &[("rabbitmq", "throughput-32-persistent")], must: 10.0, goal: 30.0 },
    Target { label: "embedded, p50", scenario: "latency-32-embedded", metric: "p50_ns", rivals: aeron!("latency-32"), must: 1.6, goal: 1.0 },
    Target { label: "embedded, p99", scenario: "latency-32-embedded", metric: "p99_ns", rivals: aeron!("latency-32"), must: 2.4, goal: 1.0 },
    Target { label: "loop, p50", scenario: "latency-32-loop", metric: "p50_ns", rivals: aeron!("latency-32"), must: 2.5, goal: 2.0 },
    Target { label: "loop, p99", scenario: "latency-32-loop", metric: "p99_ns", rivals: aeron!("latency-32"), must: 3.0, goal: 2.0 },
    Target { label: "relay, p50", scenario: "latency-32-relay", metric: "p50_ns", rivals: &[("floor-yield", "latency-same-core")], must: 2.0, goal: 1.1 },
    Target { label: "relay beside a hog, p50", scenario: "latency-32-hog", metric: "p50_ns", rivals: &[("nats", "latency-32-hog"), ("nats", "latency-32-hog-pinned")], must: 0.5, goal: 0.2 },
    Target { label: "bindings under traffic", scenario: "throughput-32-churn", metric: "binds_per_s", rivals: &[("rabbitmq", "bind-32")], must: 10.0, goal: 50.0 },
    Target { label: "idle, % of a core", scenario: "idle", metric: "cpu_percent", rivals: &[], must: 0.1, goal: 0.1 },
    Target { label: "idle, MiB with its rings", scenario: "idle", metric: "rss_mib", rivals: &[], must: 15.0, goal: 15.0 },
];

/// Whether any target needs this case. Disks differ so much that a persistent rate needs its floor beside it.
pub fn needs(peer: &str, scenario: &str) -> bool {
    peer == "floor-sync" || TARGETS.iter().flat_map(Target::cases).any(|case| case == (peer, scenario))
}

/// The placements in which each of `trials` ran for most of its `reps`, or else the one that comes nearest to that.
pub fn placements(trials: &[&Trial], reps: usize) -> Vec<&'static str> {
    let pinned = trials.iter().any(|trial| trial.is_pinned());
    let candidates = PLACEMENTS.into_iter().filter(|&placement| (placement != "any") == pinned && placement != "mixed");
    let sound = Vec::from_iter(candidates.clone().filter(|placement| 2 * fewest_reps(trials, placement) > reps));
    let nearest = candidates.rev().max_by_key(|placement| fewest_reps(trials, placement));
    if sound.is_empty() { nearest.into_iter().collect() } else { sound }
}

fn fewest_reps(trials: &[&Trial], placement: &str) -> usize {
    trials.iter().map(|trial| trial.reps_in(placement).len()).min().unwrap_or(0)
}

/// Whether `trial` is compared with others, and they have yet to meet in one placement.
pub fn is_unmatched(trial: &Trial, trials: &[Trial], reps: usize) -> bool {
    let compared = TARGETS.iter().filter_map(|target| target.trials(trials));
    let groups = compared.chain(crate::rates::groups(trials).map(|(_, group)| group));
    let mut own = groups.filter(|group| group.iter().any(|&other| std::ptr::eq(other, trial)));
    own.any(|group| 2 * fewest_reps(&group, placements(&group, reps)[0]) <= reps)
}

impl Target {
    fn cases(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        std::iter::once(("ringway", self.scenario)).chain(self.rivals.iter().copied())
    }

    /// `None` unless Ringway and every rival were measured.
    fn trials<'a, 'b>(&self, trials: &'a [Trial<'b>]) -> Option<Vec<&'a Trial<'b>>> {
        let of_case = |case| Some(Vec::from_iter(measured(trials, case))).filter(|found| !found.is_empty());
        Option::<Vec<_>>::from_iter(self.cases().map(of_case)).map(|found| found.concat())
    }

    fn is_rate(&self) -> bool {
        self.metric.ends_with("_per_s")
    }

    fn is_as_good(&self, figure: f64, other: f64) -> bool {
        if self.is_rate() { figure >= other } else { figure <= other }
    }

    fn show(&self, figure: f64) -> String {
        match self.metric {
            _ if self.is_rate() => units::rate(figure),
            metric if metric.ends_with("_ns") => units::time(figure),
            _ => format!("{figure:.2}"),
        }
    }

    /// `None` unless all of `trials` ran in this placement.
    fn row(&self, trials: &[&Trial], placement: &str) -> Option<String> {
        let figure = |trial: &&Trial| Some((trial.case.peer, median(values(&trial.reps_in(placement), self.metric))?));
        let figures = Option::<Vec<_>>::from_iter(trials.iter().map(figure))?;
        let best = |ours: bool| {
            let side = figures.iter().filter(|(peer, _)| (*peer == "ringway") == ours);
            side.copied().reduce(|a, b| if self.is_as_good(a.1, b.1) { a } else { b })
        };
        let ((_, ours), rival) = (best(true)?, best(false));
        let score = ours / rival.map_or(1.0, |(_, figure)| figure);
        let verdict = match [self.goal, self.must].map(|bound| self.is_as_good(score, bound)) {
            [true, _] => "goal met",
            [_, true] => "must met",
            _ => "MISSED",
        };
        let against = rival.map_or(String::new(), |(peer, figure)| format!("{peer} {}", self.show(figure)));
        let (Target { label, must, goal, .. }, ours, runs) = (self, self.show(ours), fewest_reps(trials, placement));
        Some(format!(
            "{label:<28}{ours:>11}  {against:<26}{score:>6.2}{must:>6}{goal:>6}{runs:>6}  {placement:<8}{verdict}\n"
        ))
    }

    fn rows(&self, trials: &[Trial], reps: usize) -> String {
        let rows = self.trials(trials).and_then(|trials| {
            Option::from_iter(placements(&trials, reps).iter().map(|placement| self.row(&trials, placement)))
        });
        rows.unwrap_or_else(|| format!("{:<28} not measured beside its rivals in one placement\n", self.label))
    }
}

fn measured<'a, 'b>(trials: &'a [Trial<'b>], case: (&str, &str)) -> impl Iterator<Item = &'a Trial<'b>> {
    trials.iter().filter(move |trial| (trial.case.peer, &*trial.case.scenario) == case && !trial.reps.is_empty())
}

/// The rows of each target of which Ringway's side was measured.
pub fn table(trials: &[Trial], reps: usize) -> String {
    let targets = TARGETS.iter().filter(|target| measured(trials, ("ringway", target.scenario)).next().is_some());
    let rows = String::from_iter(targets.map(|target| target.rows(trials, reps)));
    let numbers = ["ratio", "must", "goal", "runs"].map(|heading| format!("{heading:>6}")).concat();
    if rows.is_empty() {
        rows
    } else {
        format!("\n{:<28}{:>11}  {:<26}{numbers}  cores\n{rows}", "", "Ringway", "best peer")
    }
}
