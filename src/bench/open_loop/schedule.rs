//! When each message is due. It follows from the message's number alone, so a consumer knows it too.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Messages a second from 1 to `1000M`, such as `500`, `20k` or `1.5M`.
pub fn parse_rate(text: &str) -> Option<u64> {
    let scaled = |(suffix, scale)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * scale);
    let rate = [("k", 1e3), ("M", 1e6), ("", 1.0)].into_iter().find_map(scaled)?;
    (1.0..=1e9).contains(&rate).then(|| rate.round() as u64)
}

/// Messages are numbered from 0 over all publishers, who take turns. Times count from the start of the warm-up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Schedule {
    /// Messages a second, between pauses.
    pub rate: u64,
    /// This many are due at the same instant.
    pub burst: u64,
    /// Whether each is put off by a random part of half the gap, so as to fit no timer's rhythm.
    pub irregular: bool,
    /// The silence before each measured second.
    pub pause_ns: u64,
    /// The number of the first message after the warm-up.
    pub first_measured: u64,
    /// The number after the last message's.
    pub end: u64,
}

impl Schedule {
    /// A regular schedule with no pauses. Both of its parts are whole bursts.
    pub fn new(rate: u64, burst: u64, warm_up: Duration, measured: Duration) -> Schedule {
        let count = |time: Duration| ((time.as_secs_f64() * rate as f64).round() as u64).next_multiple_of(burst);
        let first_measured = count(warm_up);
        let end = first_measured + count(measured).max(burst);
        Schedule { rate, burst, irregular: false, pause_ns: 0, first_measured, end }
    }

    fn between_pauses(&self) -> u64 {
        self.rate.next_multiple_of(self.burst)
    }

    /// The time that `messages` take at the rate.
    #[inline(always)]
    pub fn span_ns(&self, messages: u64) -> u64 {
        (messages as f64 * 1e9 / self.rate as f64) as u64
    }

    #[inline(always)]
    fn paused_ns(&self, number: u64) -> u64 {
        match number.checked_sub(self.first_measured) {
            Some(measured) if self.pause_ns > 0 => (measured / self.between_pauses() + 1) * self.pause_ns,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn due_ns(&self, number: u64) -> u64 {
        let leader = if self.burst == 1 { number } else { number - number % self.burst };
        let delay = if self.irregular { fastrand::Rng::with_seed(leader).u64(..=self.span_ns(1) / 2) } else { 0 };
        self.span_ns(leader) + delay + self.paused_ns(number)
    }

    #[inline(always)]
    pub fn follows_pause(&self, number: u64) -> bool {
        self.pause_ns > 0
            && number.checked_sub(self.first_measured).is_some_and(|nth| nth.is_multiple_of(self.between_pauses()))
    }

    pub fn warm_up_ns(&self) -> u64 {
        self.span_ns(self.first_measured)
    }

    /// When the last message's turn is over.
    pub fn end_ns(&self) -> u64 {
        self.span_ns(self.end) + self.paused_ns(self.end - 1)
    }

    /// The measured time, pauses included.
    pub fn measured_ns(&self) -> u64 {
        self.end_ns() - self.warm_up_ns()
    }

    /// The messages a second, if `count` measured ones had all arrived at `done_ns`.
    pub fn achieved_rate(&self, count: u64, done_ns: u64) -> f64 {
        let overtime_ns = done_ns.saturating_sub(self.end_ns());
        count as f64 * 1e9 / (self.span_ns(self.end - self.first_measured) + overtime_ns) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn millis(schedule: Schedule) -> Vec<u64> {
        (0..schedule.end).map(|number| schedule.due_ns(number) / 1_000_000).collect()
    }

    #[test]
    fn bursts_keep_the_average_rate() {
        assert_eq!(millis(Schedule::new(4, 1, SECOND / 2, SECOND)), [0, 250, 500, 750, 1000, 1250]);
        assert_eq!(millis(Schedule::new(4, 2, SECOND / 2, SECOND)), [0, 0, 500, 500, 1000, 1000]);
    }

    #[test]
    fn a_pause_comes_before_each_measured_second_and_does_not_lower_the_rate() {
        let schedule = Schedule { pause_ns: 3_000_000_000, ..Schedule::new(2, 1, SECOND / 2, 2 * SECOND) };
        assert_eq!(millis(schedule), [0, 3500, 4000, 7500, 8000]);
        assert_eq!(Vec::from_iter((0..5).filter(|&number| schedule.follows_pause(number))), [1, 3]);
        assert_eq!([8_000_000_000, 10_500_000_000].map(|done| schedule.achieved_rate(4, done)), [2.0, 1.0]);
    }

    #[test]
    fn irregular_gaps_vary_by_half() {
        let times = millis(Schedule { irregular: true, ..Schedule::new(50, 1, SECOND, SECOND) });
        let gaps = std::collections::BTreeSet::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        assert!(gaps.len() > 10 && gaps.iter().all(|gap| (10..=30).contains(gap)), "{gaps:?}");
    }
}
