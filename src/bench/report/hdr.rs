//! HdrHistogram's two text formats.

use super::Case;
use anyhow::Result;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use std::time::SystemTime;

/// The rows for each halving of the distance to 100%, as in HdrHistogram's own output.
pub const TICKS_PER_HALF: u32 = 5;

/// A `.hgrm` file, in microseconds.
pub fn percentiles(latencies: &Histogram<u64>) -> String {
    let mut text = format!("{:>12} {:>14} {:>10} {:>14}\n\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)");
    let mut total = 0;
    for step in latencies.iter_quantiles(TICKS_PER_HALF) {
        total += step.count_since_last_iteration();
        let (micros, quantile) = (step.value_iterated_to() as f64 / 1e3, step.quantile_iterated_to());
        let one_in = if quantile < 1.0 { format!(" {:14.2}", 1.0 / (1.0 - quantile)) } else { String::new() };
        text += &format!("{micros:12.3} {quantile:.12} {total:10}{one_in}\n");
    }
    let [mean, deviation, max] = [latencies.mean(), latencies.stdev(), latencies.max() as f64].map(|nanos| nanos / 1e3);
    let buckets = usize::from(latencies.buckets());
    let sub_buckets = 2 * latencies.distinct_values() / (buckets + 1);
    text + &format!(
        "#[Mean    = {mean:12.3}, StdDeviation   = {deviation:12.3}]\n\
         #[Max     = {max:12.3}, Total count    = {total:12}]\n\
         #[Buckets = {buckets:12}, SubBuckets     = {sub_buckets:12}]\n"
    )
}

/// An interval log, in order of time. Only a sweep's lines are tagged, as readers skip those unless asked.
pub fn log(cases: &[Case]) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    for case in cases {
        lines.extend(case.runs.iter().flat_map(|run| run.0.intervals()).map(|interval| (interval, case.point.tag())));
    }
    lines.sort_by_key(|(interval, _)| interval.began);
    let start = lines.first().map_or_else(SystemTime::now, |(interval, _)| interval.began);
    let (mut bytes, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("ringway bench: values are in nanoseconds, and each line's maximum in milliseconds")
        .with_start_time(start)
        .with_base_time(start)
        .with_max_value_divisor(1e6)
        .begin_log_with(&mut bytes, &mut serializer)?;
    for (interval, tag) in &lines {
        let (offset, tag) = (interval.began.duration_since(start)?, Tag::new(tag).filter(|_| cases.len() > 1));
        writer.write_histogram(&interval.samples.histogram(), offset, interval.length, tag)?;
    }
    Ok(bytes)
}
