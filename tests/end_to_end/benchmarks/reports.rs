//! Sweeps, the files that they write, and `compare`.

use super::{figures, run};
use crate::common::{Outcome, Place, assert_mentions};
use base64::prelude::*;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::{Value, json};
use std::fs;

#[test]
fn every_format_of_a_sweep_holds_the_same_samples() {
    let place = Place::new();
    let [html, hgrm, hlog] = ["<b>.html", "out.hgrm", "out.hlog"].map(|name| place.file(name, ""));
    let report =
        figures(&format!("latency --size 32,1KiB --rate 1k,4k --repeat 2 --html {html} --hgrm {hgrm} --hlog {hlog}"));
    let cases = report["cases"].as_array().unwrap();
    let names = Vec::from_iter(cases.iter().map(|case| case["name"].as_str().unwrap()));
    assert_eq!(names, ["32 B at 1 k/s", "32 B at 4 k/s", "1 KiB at 1 k/s", "1 KiB at 4 k/s"]);

    let log = fs::read(hlog).unwrap();
    for case in cases {
        let [samples, p99, max] = ["samples", "p99_ns", "max_ns"].map(|name| case[name].as_u64().unwrap());
        let runs = case["runs"].as_array().unwrap();
        assert_eq!((runs.len(), runs.iter().map(|run| run["samples"].as_u64().unwrap()).sum()), (2, samples));

        let (tag, mut logged) = (format!("{}B-at-{}", case["size"], case["rate"]), Histogram::<u64>::new(3).unwrap());
        for entry in IntervalLogIterator::new(&log) {
            if let LogEntry::Interval(line) = entry.unwrap()
                && line.tag().unwrap().as_str() == tag
            {
                let bytes = BASE64_STANDARD.decode(line.encoded_histogram()).unwrap();
                logged += Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap();
            }
        }
        assert_eq!([logged.len(), logged.value_at_quantile(0.99), logged.max()], [samples, p99, max]);

        let percentiles = fs::read_to_string(hgrm.replace("out.hgrm", &format!("out.{tag}.hgrm"))).unwrap();
        let last = percentiles.lines().rfind(|line| !line.starts_with('#')).unwrap();
        let last = Vec::from_iter(last.split_whitespace().map(|cell| cell.parse::<f64>().unwrap()));
        assert_eq!(last, [max as f64 / 1e3, 1.0, samples as f64]);
    }

    let page = fs::read_to_string(html).unwrap();
    assert_mentions(
        &page,
        &["Latency by percentile", "Latency against rate", "Latency against size", "&lt;b&gt;.html"],
    );
    assert_mentions(&page, &[">4 k/s</text>", ">32 B</text>"]);
    assert_eq!(page.matches("<polyline").count(), 4 + 6 + 6);
    assert!(["<b>", "<script", "src=", "href=", "NaN", "<dt>bindings"].iter().all(|part| !page.contains(part)));
}

#[test]
fn a_sweep_shows_its_progress_and_then_a_row_for_each_case() {
    let outcome = run("bench throughput --size 32,4KiB --repeat 2 --seconds 0.02");
    assert_mentions(&outcome.stderr, &["[1/4] 32 B: ", "[2/4] 4 KiB: ", "[3/4] 32 B: ", "[4/4] 4 KiB: "]);
    assert_mentions(outcome.success(), &["DELIVERIES BY RUN\n32 B ", "\n4 KiB "]);
}

#[test]
fn a_file_that_cannot_be_written_is_found_before_the_run() {
    let path = Place::new().socket().join("report.html");
    run(&format!("bench latency --seconds 1000 --html {}", path.display())).fails(&["cannot write", "report.html"]);
}

/// `report`, with a run for each of `values` of `figure`.
fn with_runs(report: &Value, figure: &str, values: &[u64]) -> Value {
    let mut report = report.clone();
    let mut run = report.clone();
    let runs = values.iter().map(|&value| {
        run[figure] = json!(value);
        run.clone()
    });
    report["cases"] = json!([{ "size": 32, "runs": Vec::from_iter(runs) }]);
    report
}

fn compare(baseline: &Value, candidate: &Value, flags: &str) -> Outcome {
    let place = Place::new();
    let (baseline, candidate) = (place.file("old", baseline.to_string()), place.file("new", candidate.to_string()));
    run(&format!("bench compare {baseline} {candidate} {flags}"))
}

#[test]
fn a_comparison_fails_if_the_median_run_is_worse_by_more_than_the_tolerance() {
    let (latency, throughput) = (figures("latency"), figures("throughput"));
    let p99 = |values: &[u64]| with_runs(&latency, "p99_ns", values);
    assert_mentions(compare(&p99(&[1000]), &p99(&[900, 9000, 1090]), "").success(), &["p50_ns", "+9.0%"]);
    compare(&p99(&[1000]), &p99(&[900, 1200, 1110]), "").fails(&["1 figure got worse", "10%"]);
    compare(&latency, &p99(&[u64::MAX]), "").fails(&["got worse"]);
    compare(&p99(&[1000]), &p99(&[1110]), "--tolerance 12").success();
    compare(&p99(&[1000]), &p99(&[5000]), "--figures p50_ns,max_ns").success();

    let rate = |value| with_runs(&throughput, "deliveries_per_s", &[value]);
    assert_mentions(compare(&rate(1000), &rate(2000), "").success(), &["better"]);
    compare(&rate(1000), &rate(890), "").fails(&["got worse"]);
    compare(&latency, &throughput, "").fails(&["cannot compare latency with throughput"]);
}

#[test]
fn a_comparison_never_passes_for_want_of_figures() {
    let baseline = figures("latency");
    compare(&baseline, &figures("latency --size 64"), "").fails(&["lacks the case \"32 B\""]);
    compare(&baseline, &with_runs(&baseline, "p99_ns", &[]), "").fails(&["both files must have p50_ns"]);
    compare(&baseline, &baseline, "--figures achieved_rate").fails(&["both files must have achieved_rate"]);
    compare(&json!([]), &baseline, "").fails(&["is not what `ringway bench --json` prints"]);
    compare(&with_runs(&baseline, "p99_ns", &[]), &baseline, "").fails(&["has no figures"]);
}

#[test]
fn a_comparison_warns_of_other_machines_and_options() {
    let file = Place::new();
    let path = file.file("saved.json", "");
    assert_mentions(run(&format!("bench latency --seconds 0.02 --save {path}")).success(), &["P99"]);
    let baseline: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let mut other = baseline.clone();
    other["machine"]["cores"] = json!(0);
    other["options"]["path"] = json!("relay");
    compare(&baseline, &other, "").warns(&["the option path differs", "the machines differ"]);
}
