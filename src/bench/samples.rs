//! Latencies in nanoseconds, to three significant figures.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

const SIGNIFICANT_FIGURES: u8 = 3;
/// A longer latency is counted as this, which is over half an hour.
const MAX_NS: u64 = 1 << 41;

/// An empty histogram whose pages are in memory, so that recording neither allocates nor faults.
pub fn histogram() -> Histogram<u64> {
    let mut histogram = Histogram::new_with_max(MAX_NS, SIGNIFICANT_FIGURES).expect("the bounds are valid");
    std::hint::black_box(&mut histogram).clear();
    histogram
}

/// Values and their counts: a histogram in the form in which it is kept, merged and sent between processes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Samples(Vec<(u64, u64)>);

impl Samples {
    pub fn of(histogram: &Histogram<u64>) -> Samples {
        Samples(histogram.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value())).collect())
    }

    /// One way, from round trips.
    pub fn halved(self) -> Samples {
        Samples(self.0.into_iter().map(|(value, count)| (value / 2, count)).collect())
    }

    pub fn histogram(&self) -> Histogram<u64> {
        let mut histogram = histogram();
        self.0.iter().for_each(|&(value, count)| histogram.saturating_record_n(value, count));
        histogram
    }
}

impl<'a> FromIterator<&'a Samples> for Samples {
    fn from_iter<I: IntoIterator<Item = &'a Samples>>(parts: I) -> Samples {
        Samples(parts.into_iter().flat_map(|part| part.0.iter().copied()).collect())
    }
}
