//! A consumer that times each message from when it was due.

use super::Schedule;
use crate::bench::crowd::{Incoming, Sink, Tally};
use crate::bench::machine::now_ns;
use crate::bench::samples::{self, Samples};
use anyhow::Result;
use hdrhistogram::Histogram;
use ringway_ipc::Connection;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Each interval has its histogram ready before the run, at a quarter of a megabyte.
const MAX_INTERVALS: u64 = 60;

#[derive(Serialize, Deserialize)]
pub struct Receiving {
    pub schedule: Schedule,
    pub incoming: Incoming,
}

#[derive(Serialize, Deserialize)]
pub struct Received {
    pub queues: Vec<(String, Tally)>,
    /// By when the messages were due.
    pub intervals: Vec<Samples>,
    pub after_pause: Samples,
    /// When the last measured message came.
    pub done_ns: u64,
}

/// Whole seconds.
pub fn interval_ns(schedule: &Schedule) -> u64 {
    schedule.measured_ns().div_ceil(MAX_INTERVALS).next_multiple_of(1_000_000_000)
}

struct Stopwatch {
    schedule: Schedule,
    warm_up_ns: u64,
    interval_ns: u64,
    intervals: Vec<Histogram<u64>>,
    after_pause: Histogram<u64>,
    done_ns: u64,
}

impl Stopwatch {
    fn new(schedule: Schedule) -> Stopwatch {
        let (warm_up_ns, interval_ns) = (schedule.warm_up_ns(), interval_ns(&schedule));
        let last = (schedule.due_ns(schedule.end - 1) - warm_up_ns) / interval_ns;
        let intervals = (0..=last).map(|_| samples::histogram()).collect();
        Stopwatch { schedule, warm_up_ns, interval_ns, intervals, after_pause: samples::histogram(), done_ns: 0 }
    }

    #[inline(always)]
    fn record(&mut self, number: u64, arrived_ns: u64) {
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

pub struct Receiver {
    pub sink: Sink,
    stopwatch: Stopwatch,
}

impl Receiver {
    pub fn new(connection: &Connection, Receiving { schedule, incoming }: Receiving) -> Result<Receiver> {
        Ok(Receiver { sink: Sink::new(connection, &incoming)?, stopwatch: Stopwatch::new(schedule) })
    }

    /// Takes what has come. Returns whether there was anything.
    #[inline(always)]
    pub fn poll(&mut self, origin_ns: u64) -> Result<bool> {
        self.sink.poll(|number| self.stopwatch.record(number, now_ns() - origin_ns))
    }

    /// Receives until every publisher has closed every queue.
    pub fn run(mut self, origin_ns: u64) -> Result<Received> {
        let longest_gap = Duration::from_nanos(self.stopwatch.schedule.end_ns());
        while self.sink.is_open() {
            if !self.poll(origin_ns)? {
                self.sink.wait_for_more(longest_gap)?;
            }
        }
        Ok(Received {
            queues: self.sink.tallies(),
            intervals: self.stopwatch.intervals.iter().map(Samples::of).collect(),
            after_pause: Samples::of(&self.stopwatch.after_pause),
            done_ns: self.stopwatch.done_ns,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
