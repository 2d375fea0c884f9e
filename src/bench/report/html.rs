//! The report as one page, which has no scripts and loads nothing.

use super::hdr::TICKS_PER_HALF;
use super::plot::{Axis, Line, Plot};
use super::{Case, Report, units};
use serde_json::Value;
use std::collections::BTreeSet;

const LATENCY: Axis = Axis { title: "One-way latency", show: units::time };
const DELIVERIES: Axis = Axis { title: "Deliveries", show: units::rate };
const BANDWIDTH: Axis = Axis { title: "Bodies", show: |bytes| units::bandwidth(bytes / 1e9) };
const RATE: Axis = Axis { title: "Planned rate", show: units::rate };
const SIZE: Axis = Axis { title: "Body size", show: units::size };
const PERCENTILE: Axis = Axis { title: "Percentile", show: percentile };
const TAIL: &[(&str, &str)] = &[("p50", "p50_ns"), ("p99", "p99_ns"), ("p99.9", "p999_ns")];

/// Makes text safe in an element, or in an attribute between double quotes.
pub fn escape(text: &str) -> String {
    let text = crate::cli::output::escape(text);
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// The percentile above which one sample in `one_in` lies.
fn percentile(one_in: f64) -> String {
    let decimals = (one_in.log10().round() as usize).saturating_sub(2);
    format!("{:.decimals$}%", 100.0 - 100.0 / one_in)
}

fn by_percentile(cases: &[Case]) -> Plot {
    // Where both are swept, a size keeps its colour and a rate its dashes.
    let rates = cases.iter().filter(|case| case.point.size == cases[0].point.size).count();
    let per_colour = if rates < cases.len() { rates } else { 1 };
    let line = |(nth, case): (usize, &Case)| {
        let latencies = case.latencies();
        // The line ends at the slowest sample.
        let point = |quantile: f64, value: u64| [(1.0 / (1.0 - quantile)).min(latencies.len() as f64), value as f64];
        let steps = latencies.iter_quantiles(2 * TICKS_PER_HALF);
        let points = steps.map(|step| point(step.quantile_iterated_to(), step.value_iterated_to())).collect();
        Line { name: case.point.to_string(), colour: nth / per_colour, style: nth % per_colour, points }
    };
    let lines = cases.iter().enumerate().map(line).collect();
    Plot { title: "Latency by percentile", axes: [PERCENTILE, LATENCY], lines, dots: false }
}

/// Lines for `figures` against the key `swept`, one set for each value of `held`. Empty unless `swept` varies.
fn sweep(cases: &[Value], swept: &str, (held, show): (&str, fn(f64) -> String), figures: &[(&str, &str)]) -> Vec<Line> {
    let values = |key: &str| BTreeSet::from_iter(cases.iter().map(|case| case[key].as_u64()));
    let mut lines = Vec::new();
    for (set, value) in values(held).into_iter().enumerate().filter(|_| values(swept).len() > 1) {
        for (nth, &(name, key)) in figures.iter().enumerate() {
            let members = cases.iter().filter(|case| case[held].as_u64() == value);
            let mut points =
                Vec::from_iter(members.filter_map(|case| Some([case[swept].as_f64()?, case[key].as_f64()?])));
            points.sort_by(|left, right| left[0].total_cmp(&right[0]));
            let name = value.map_or(name.into(), |value| format!("{name}, {}", show(value as f64)));
            let (colour, style) = if values(held).len() > 1 { (set, nth) } else { (nth, 0) };
            lines.push(Line { name, colour, style, points });
        }
    }
    lines.retain(|line| !line.points.is_empty());
    lines
}

fn plots(report: &Report) -> Vec<Plot> {
    let by_size = |figures| sweep(&report.figures, "size", ("rate", units::rate), figures);
    let by_rate = sweep(&report.figures, "rate", ("size", units::size), TAIL);
    let deliveries = || by_size(&[("median run", "deliveries_per_s")]);
    let mut bytes = deliveries();
    bytes.iter_mut().flat_map(|line| &mut line.points).for_each(|[size, rate]| *rate *= *size);
    let mut plots = vec![
        by_percentile(&report.cases),
        Plot { title: "Latency against rate", axes: [RATE, LATENCY], lines: by_rate, dots: true },
        Plot { title: "Latency against size", axes: [SIZE, LATENCY], lines: by_size(TAIL), dots: true },
        Plot { title: "Throughput against size", axes: [SIZE, DELIVERIES], lines: deliveries(), dots: true },
        Plot { title: "Bandwidth against size", axes: [SIZE, BANDWIDTH], lines: bytes, dots: true },
    ];
    plots.retain(|plot| plot.lines.iter().any(|line| !line.points.is_empty()));
    plots
}

fn element(tag: &str, text: &str) -> String {
    format!("<{tag}>{}</{tag}>", escape(text))
}

/// The entries of a JSON object that are set.
fn definition_list(object: &Value) -> String {
    let unset = |value: &Value| ["null", "false", "[]", "{}"].contains(&value.to_string().as_str());
    let entries = object.as_object().into_iter().flatten().filter(|(_, value)| !unset(value));
    let entries = entries.map(|(name, value)| {
        element("dt", name) + &element("dd", &value.as_str().map_or_else(|| value.to_string(), String::from))
    });
    format!("<dl>{}</dl>", String::from_iter(entries))
}

/// Without those that had no effect.
fn options_in_force(options: &Value) -> Value {
    let mut options = options.clone();
    if options["exchange"].is_null() {
        (options["bindings"], options["keys"]) = (Value::Null, Value::Null);
    }
    options
}

pub fn page(report: &Report) -> String {
    let title = format!("Ringway {} {}", env!("CARGO_PKG_VERSION"), report.benchmark);
    let arguments = std::env::args_os().skip(1).map(|argument| format!(" {}", argument.to_string_lossy()));
    let command = element("code", &format!("ringway{}", String::from_iter(arguments)));
    let warnings =
        report.warnings.iter().map(|warning| format!("<p class=\"warning\">Warning: {}</p>\n", escape(warning)));
    let rows = report.rows().into_iter().enumerate().map(|(nth, row)| {
        let cells = row.iter().map(|cell| element(if nth == 0 { "th" } else { "td" }, cell));
        format!("<tr>{}</tr>\n", String::from_iter(cells))
    });
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n<p>{command}</p>\n{warnings}\
         <h2>Results</h2>\n<div class=\"scroll\"><table>\n{rows}</table></div>\n{notes}\n{plots}\
         <h2>Machine</h2>\n{machine}\n<h2>Options</h2>\n{options}\n</html>\n",
        style = include_str!("page.css"),
        warnings = String::from_iter(warnings),
        rows = String::from_iter(rows),
        notes = element("p", &report.notes().join(" ")),
        plots = String::from_iter(plots(report).iter().map(Plot::to_html)),
        machine = definition_list(&report.machine),
        options = definition_list(&options_in_force(&report.options)),
    )
}
