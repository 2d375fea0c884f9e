//! What runs measured, and the figures that follow from it.

use super::units;
use crate::bench::machine::Conditions;
use crate::bench::samples::Samples;
use hdrhistogram::Histogram;
use serde_json::{Map, Value, json};
use std::fmt;
use std::time::{Duration, SystemTime};

const PERCENTILES: [(&str, f64); 6] =
    [("p50_ns", 0.5), ("p90_ns", 0.9), ("p99_ns", 0.99), ("p999_ns", 0.999), ("p9999_ns", 0.9999), ("max_ns", 1.0)];

/// What a sweep varies.
#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
pub struct Point {
    pub size: usize,
    pub rate: Option<u64>,
}

impl Point {
    /// For a file's name or a log's tag.
    pub fn tag(self) -> String {
        format!("{}B{}", self.size, self.rate.map_or(String::new(), |rate| format!("-at-{rate}")))
    }
}

impl fmt::Display for Point {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&units::size(self.size as f64))?;
        self.rate.map_or(Ok(()), |rate| write!(formatter, " at {}", units::exact_rate(rate)))
    }
}

pub struct Interval {
    pub began: SystemTime,
    pub length: Duration,
    pub samples: Samples,
}

/// How well a run kept to its rate.
pub struct Pace {
    pub achieved_rate: f64,
    pub unsent: u64,
    pub lag: Samples,
    pub after_pause: Samples,
}

/// The result of one run.
pub enum Measured {
    /// The further figures come with their names.
    Throughput {
        deliveries_per_s: f64,
        further: Vec<(&'static str, f64)>,
    },
    Latency {
        intervals: Vec<Interval>,
        pace: Option<Pace>,
    },
}

impl Measured {
    pub fn intervals(&self) -> &[Interval] {
        if let Measured::Latency { intervals, .. } = self { intervals } else { &[] }
    }

    fn pace(&self) -> Option<&Pace> {
        if let Measured::Latency { pace, .. } = self { pace.as_ref() } else { None }
    }

    fn deliveries_per_s(&self) -> Option<f64> {
        if let Measured::Throughput { deliveries_per_s, .. } = self { Some(*deliveries_per_s) } else { None }
    }

    fn further(&self) -> &[(&'static str, f64)] {
        if let Measured::Throughput { further, .. } = self { further } else { &[] }
    }

    /// In one line.
    pub fn summary(&self, point: Point) -> String {
        let Some(rate) = self.deliveries_per_s() else {
            let latencies = pool([self]);
            let [p50, p99, p999, max] =
                [0.5, 0.99, 0.999, 1.0].map(|quantile| units::time(latencies.value_at_quantile(quantile) as f64));
            return format!("one way: p50 {p50}, p99 {p99}, p99.9 {p999}, max {max}");
        };
        let bandwidth = units::bandwidth(rate * point.size as f64 / 1e9);
        match rate / 1e6 {
            millions @ 1.0.. => format!("{millions:.1} million deliveries a second, {bandwidth}"),
            _ => format!("{rate:.0} deliveries a second, {bandwidth}"),
        }
    }
}

fn pool<'a>(runs: impl IntoIterator<Item = &'a Measured>) -> Histogram<u64> {
    Samples::from_iter(runs.into_iter().flat_map(Measured::intervals).map(|interval| &interval.samples)).histogram()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// All runs of one point: one at least.
pub struct Case {
    pub point: Point,
    pub runs: Vec<(Measured, Conditions)>,
}

impl Case {
    /// The samples of all runs.
    pub fn latencies(&self) -> Histogram<u64> {
        pool(self.runs.iter().map(|run| &run.0))
    }

    /// The figures of all runs together, and under `runs` those of each.
    pub fn to_json(&self) -> Value {
        let mut case = json!({ "name": self.point.to_string(), "size": self.point.size, "rate": self.point.rate });
        for (key, value) in figures(self.point, &self.runs) {
            case[key] = value;
        }
        case["runs"] = self.runs.chunks(1).map(|run| Value::from(figures(self.point, run))).collect();
        case
    }
}

/// Percentiles are of all the runs' samples, so that a stall in one is not hidden. Rates are medians.
pub fn figures(point: Point, runs: &[(Measured, Conditions)]) -> Map<String, Value> {
    let mut figures = Map::new();
    let mut put = |key: &str, value: Value| drop(figures.insert(key.into(), value));
    let (measured, conditions): (Vec<_>, Vec<_>) = runs.iter().map(|run| (&run.0, &run.1)).unzip();

    if let Some(rate) = median(measured.iter().filter_map(|run| run.deliveries_per_s())) {
        put("deliveries_per_s", json!(rate.round() as u64));
        put("gb_per_s", json!(rate * point.size as f64 / 1e9));
        let further = || measured.iter().flat_map(|run| run.further());
        for &(key, _) in further() {
            let values = further().filter(|figure| figure.0 == key).map(|figure| figure.1);
            put(key, json!(median(values).map(|value| value.round() as u64)));
        }
    } else {
        let latencies = pool(measured.iter().copied());
        PERCENTILES.iter().for_each(|&(key, quantile)| put(key, json!(latencies.value_at_quantile(quantile))));
        put("samples", json!(latencies.len()));
    }

    let paces = Vec::from_iter(measured.iter().filter_map(|run| run.pace()));
    if let Some(rate) = median(paces.iter().map(|pace| pace.achieved_rate)) {
        put("achieved_rate", json!((rate * 100.0).round() / 100.0));
        put("unsent", json!(paces.iter().map(|pace| pace.unsent).sum::<u64>()));
        let lag = Samples::from_iter(paces.iter().map(|pace| &pace.lag)).histogram();
        put("send_lag_p99_ns", json!(lag.value_at_quantile(0.99)));
        let after_pause = Samples::from_iter(paces.iter().map(|pace| &pace.after_pause)).histogram();
        if !after_pause.is_empty() {
            put("after_pause_p50_ns", json!(after_pause.value_at_quantile(0.5)));
            put("after_pause_max_ns", json!(after_pause.max()));
            put("after_pause_samples", json!(after_pause.len()));
        }
    }

    let (first, last) = (conditions[0], conditions[conditions.len() - 1]);
    let ends = [first.placement.map(|both| both.0), last.placement.map(|both| both.1)];
    put("floor_line_ns", json!(ends.map(|end| end.map(|end| end.line_ns.round()))));
    put("floor_block_ns", json!(ends.map(|end| end.map(|end| end.block_ns.round()))));
    let alike = conditions.iter().all(|run| run.placement_name() == first.placement_name());
    put("placement", json!(if alike { first.placement_name() } else { Some("mixed") }));
    put("clock_ns", json!(median(conditions.iter().map(|run| run.clock_ns)).map(f64::round)));
    let steal = conditions.iter().map(|run| run.steal_percent).fold(0.0, f64::max);
    put("steal_percent", json!((steal * 10.0).round() / 10.0));
    put("others_percent", json!(conditions.iter().map(|run| run.others_percent).fold(0.0, f64::max).round()));
    figures
}
