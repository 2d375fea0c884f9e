//! When a consumer got its deliveries.

use std::ops::Range;

/// Notes are at least this far apart.
const STEP_NS: u64 = 250_000;

#[derive(Default)]
pub struct Timeline {
    /// Times, each with the deliveries until then.
    notes: Vec<(u64, u64)>,
    deliveries: u64,
    latest_ns: u64,
    /// Gaps that begin before this are not counted.
    start_ns: u64,
    pub longest_gap_ns: u64,
}

impl Timeline {
    pub fn measuring_from(start_ns: u64) -> Timeline {
        Timeline { start_ns, ..Timeline::default() }
    }

    #[inline(always)]
    pub fn add(&mut self, now_ns: u64, deliveries: usize) {
        if self.latest_ns >= self.start_ns {
            self.longest_gap_ns = self.longest_gap_ns.max(now_ns - self.latest_ns);
        }
        (self.latest_ns, self.deliveries) = (now_ns, self.deliveries + deliveries as u64);
        if self.notes.last().is_none_or(|note| now_ns >= note.0 + STEP_NS) {
            self.notes.push((now_ns, self.deliveries));
        }
    }

    /// The deliveries a second between the notes on either side of `span_ns`, as far as the traffic lasted.
    pub fn rate(&self, span_ns: &Range<u64>) -> Option<f64> {
        let from = self.notes.iter().rfind(|note| note.0 <= span_ns.start).or(self.notes.first())?;
        let until = self.notes.iter().find(|note| note.0 >= span_ns.end).or(self.notes.last())?;
        (until.0 > from.0).then(|| (until.1 - from.1) as f64 * 1e9 / (until.0 - from.0) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_shows_as_a_gap_and_in_the_rate_of_its_own_span() {
        const MS: u64 = 1_000_000;
        let mut timeline = Timeline::measuring_from(50 * MS);
        [1, 50, 51, 52, 62, 63].into_iter().for_each(|ms| timeline.add(ms * MS, 10));
        assert_eq!(timeline.longest_gap_ns, 10 * MS);
        let rates = [50..52, 53..60, 70..80].map(|ms| timeline.rate(&(ms.start * MS..ms.end * MS)));
        assert_eq!(rates, [Some(10_000.0), Some(1000.0), None]);
    }
}
