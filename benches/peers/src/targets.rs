//! Ringway's speed targets, and how a run compares with them.

use crate::PLACEMENTS;
use serde_json::Value;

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
    Target { label: "loop, p50 ns", scenario: "latency-32-loop", metric: "p50_ns", rivals: aeron!("latency-32"), must: 2.5, goal: 2.0 },
    Target { label: "loop, p99 ns", scenario: "latency-32-loop", metric: "p99_ns", rivals: aeron!("latency-32"), must: 3.0, goal: 2.0 },
    Target { label: "relay, p50 ns", scenario: "latency-32-relay", metric: "p50_ns", rivals: &[("floor-yield", "latency-same-core")], must: 2.0, goal: 1.1 },
    Target { label: "relay beside a hog, p50 ns", scenario: "latency-32-hog", metric: "p50_ns", rivals: &[("nats", "latency-32-hog"), ("nats", "latency-32-hog-pinned")], must: 0.5, goal: 0.2 },
    Target { label: "idle, % of a core", scenario: "idle", metric: "cpu_percent", rivals: &[], must: 0.1, goal: 0.1 },
    Target { label: "idle, MiB with its rings", scenario: "idle", metric: "rss_mib", rivals: &[], must: 15.0, goal: 15.0 },
];

/// Whether any target needs this case. Disks differ so much that a persistent rate needs its floor beside it.
pub fn needs(peer: &str, scenario: &str) -> bool {
    peer == "floor-sync"
        || TARGETS
            .iter()
            .any(|target| (peer, scenario) == ("ringway", target.scenario) || target.rivals.contains(&(peer, scenario)))
}

impl Target {
    /// The medians of a case in one placement. A case that is not pinned fits every placement.
    fn figures<'a>(
        &self,
        lines: &'a [Value],
        case: (&'a str, &'a str),
        placement: &'a str,
    ) -> impl Iterator<Item = f64> + 'a {
        let metric = self.metric;
        let lines = lines.iter().filter(move |line| line["peer"] == case.0 && line["scenario"] == case.1);
        lines.filter_map(move |line| [placement, "any"].iter().find_map(|group| line[group][metric]["median"].as_f64()))
    }

    fn is_as_good(&self, figure: f64, other: f64) -> bool {
        if self.metric == RATE { figure >= other } else { figure <= other }
    }

    /// `None` unless Ringway and every rival were measured in this placement.
    fn row(&self, lines: &[Value], placement: &str) -> Option<String> {
        let best = |a: f64, b: f64| if self.is_as_good(a, b) { a } else { b };
        let ours = self.figures(lines, ("ringway", self.scenario), placement).reduce(best)?;
        let rivals = self.rivals.iter().map(|&case| Some((case.0, self.figures(lines, case, placement).reduce(best)?)));
        let rival = Option::<Vec<_>>::from_iter(rivals)?
            .into_iter()
            .reduce(|a, b| if self.is_as_good(a.1, b.1) { a } else { b });

        let show = |figure: f64| match self.metric {
            RATE if figure < 1e6 => format!("{:.1} k/s", figure / 1e3),
            RATE => format!("{:.1} M/s", figure / 1e6),
            _ => format!("{figure:.2}"),
        };
        let score = ours / rival.map_or(1.0, |(_, figure)| figure);
        let verdict = match [self.goal, self.must].map(|bound| self.is_as_good(score, bound)) {
            [true, _] => "goal met",
            [_, true] => "must met",
            _ => "MISSED",
        };
        let against = rival.map_or(String::new(), |(peer, figure)| format!("{peer} {}", show(figure)));
        let probed = lines
            .iter()
            .any(|line| line["peer"] == "ringway" && line["scenario"] == self.scenario && line[placement].is_object());
        let (label, ours, must, goal, cores) =
            (self.label, show(ours), self.must, self.goal, if probed { placement } else { "any" });
        Some(format!("{label:<28}{ours:>11}  {against:<26}{score:>6.2}{must:>6}{goal:>6}  {cores:<8}{verdict}\n"))
    }
}

/// One row for each target of which Ringway's side was measured.
pub fn table(lines: &[Value]) -> String {
    let measured =
        |target: &&Target| lines.iter().any(|line| line["peer"] == "ringway" && line["scenario"] == target.scenario);
    let row = |target: &Target| {
        let row = PLACEMENTS.iter().find_map(|placement| target.row(lines, placement));
        row.unwrap_or_else(|| format!("{:<28} not measured beside its rivals in one placement\n", target.label))
    };
    let heading =
        format!("\n{:<28}{:>11}  {:<26}{:>6}{:>6}{:>6}  cores\n", "", "Ringway", "best peer", "ratio", "must", "goal");
    heading + &String::from_iter(TARGETS.iter().filter(measured).map(row))
}
