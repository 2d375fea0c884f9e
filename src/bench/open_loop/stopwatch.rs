//! Times each message from when it was due. `benches/peers` runs this same code for every peer.

use super::samples;
use super::schedule::Schedule;
use hdrhistogram::Histogram;

/// Each interval has its histogram ready before the run, at a quarter of a megabyte.
const MAX_INTERVALS: u64 = 60;

/// Whole seconds.
pub fn interval_ns(schedule: &Schedule) -> u64 {
    schedule.measured_ns().div_ceil(MAX_INTERVALS).next_multiple_of(1_000_000_000)
}

pub struct Stopwatch {
    pub schedule: Schedule,
    warm_up_ns: u64,
    interval_ns: u64,
    pub intervals: Vec<Histogram<u64>>,
    pub after_pause: Histogram<u64>,
    pub done_ns: u64,
}

impl Stopwatch {
    pub fn new(schedule: Schedule) -> Stopwatch {
        let (warm_up_ns, interval_ns) = (schedule.warm_up_ns(), interval_ns(&schedule));
        let last = (schedule.due_ns(schedule.end - 1) - warm_up_ns) / interval_ns;
        let intervals = (0..=last).map(|_| samples::histogram()).collect();
        Stopwatch { schedule, warm_up_ns, interval_ns, intervals, after_pause: samples::histogram(), done_ns: 0 }
    }

    #[inline(always)]
    pub fn record(&mut self, number: u64, arrived_ns: u64) {
        if number < self.schedule.first_measured {
            return;
        }
        let due_ns = self.schedule.due_ns(number);
        let latency = arrived_ns.checked_sub(due_ns).expect("a message came before it was due");
        self.intervals[((due_ns - self.warm_up_ns) / self.interval_ns) as usize].saturating_record(latency);
        if self.schedule.follows_pause(number) {
            self.after_pause.saturating_record(latency);
        }
        self.done_ns = arrived_ns;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_stall_weighs_as_much_as_the_messages_that_were_due_in_it() {
        let second = Duration::from_secs(1);
        let schedule = Schedule::new(10_000, 1, second, 2 * second);
        let (mut stopwatch, stall) = (Stopwatch::new(schedule), 2_500_000_000..2_600_000_000);
        for number in 0..schedule.end {
            let due_ns = schedule.due_ns(number);
            stopwatch.record(number, if stall.contains(&due_ns) { stall.end } else { due_ns + 500 });
        }
        let [calm, stalled] = &stopwatch.intervals[..] else { panic!("two seconds are two intervals") };
        assert_eq!((calm.len(), calm.max(), stalled.len()), (10_000, 500, 10_000));
        let millis = [0.9, 0.95, 0.99, 1.0].map(|quantile| stalled.value_at_quantile(quantile) / 1_000_000);
        assert_eq!(millis, [0, 50, 90, 100]);
    }
}
