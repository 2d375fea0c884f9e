//! Consumers that check each message, and time it from when it was due.

use super::{Schedule, Tally};
use crate::bench::machine::now_ns;
use crate::bench::payload::{self, LAST};
use crate::bench::samples::{self, Samples};
use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use ringway_ipc::{Connection, Consumer};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The most that one queue is read before the next gets its turn.
const MESSAGES_PER_POLL: usize = 64;
/// How much longer than the whole schedule a consumer waits for a publisher that may have died.
const PATIENCE: Duration = Duration::from_secs(60);
/// Each interval has its histogram ready before the run, at a quarter of a megabyte.
const MAX_INTERVALS: u64 = 60;

#[derive(Serialize, Deserialize)]
pub struct Receiving {
    pub schedule: Schedule,
    pub publishers: usize,
    /// Each queue, and the number of groups that reach it.
    pub queues: Vec<(String, usize)>,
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

/// What one queue has delivered.
struct Stream {
    tally: Tally,
    /// For each publisher, the lowest number that can come next.
    lowest: Vec<u64>,
    closings_left: usize,
}

impl Stream {
    /// Returns false for a closing message.
    #[inline(always)]
    fn check(&mut self, word: u64) -> bool {
        if word == LAST {
            self.closings_left = self.closings_left.checked_sub(1).expect("message repeated");
            return false;
        }
        let publisher = word as usize % self.lowest.len();
        assert!(word >= self.lowest[publisher], "message repeated or out of order");
        self.lowest[publisher] = word + 1;
        self.tally.add(word);
        true
    }
}

pub struct Receiver {
    consumers: Vec<Consumer>,
    streams: Vec<Stream>,
    stopwatch: Stopwatch,
}

impl Receiver {
    pub fn new(connection: &Connection, Receiving { schedule, publishers, queues }: Receiving) -> Result<Receiver> {
        let stream = |groups| Stream {
            tally: Tally::default(),
            lowest: vec![0; publishers],
            closings_left: groups * publishers,
        };
        Ok(Receiver {
            consumers: ringway_ipc::Result::from_iter(queues.iter().map(|(queue, _)| connection.consume(queue)))?,
            streams: queues.iter().map(|&(_, groups)| stream(groups)).collect(),
            stopwatch: Stopwatch::new(schedule),
        })
    }

    /// Takes what has come. Returns whether there was anything.
    #[inline(always)]
    pub fn poll(&mut self, origin_ns: u64) -> Result<bool> {
        let mut received = 0;
        for (consumer, stream) in self.consumers.iter_mut().zip(&mut self.streams) {
            received += consumer.try_recv_many(MESSAGES_PER_POLL, |message| {
                let word = payload::read(message.body());
                let now = now_ns();
                if stream.check(word) {
                    self.stopwatch.record(word, now - origin_ns);
                }
            })?;
        }
        Ok(received > 0)
    }

    /// Returns whether a message came in time.
    #[inline(always)]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(ringway_ipc::wait_any(&mut self.consumers, timeout)?.is_some())
    }

    /// Receives until every publisher has closed every queue.
    pub fn run(mut self, origin_ns: u64) -> Result<Received> {
        let patience = PATIENCE + Duration::from_nanos(self.stopwatch.schedule.end_ns());
        while self.streams.iter().any(|stream| stream.closings_left > 0) {
            ensure!(self.poll(origin_ns)? || self.wait(patience)?, "the last message never came");
        }
        let queues = self.consumers.iter().zip(self.streams);
        Ok(Received {
            queues: queues.map(|(consumer, stream)| (consumer.queue().into(), stream.tally)).collect(),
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

    #[test]
    fn each_publisher_has_its_own_order() {
        let mut stream = Stream { tally: Tally::default(), lowest: vec![0; 2], closings_left: 2 };
        assert!([1, 5, 0, 2].into_iter().all(|word| stream.check(word)) && stream.tally.count == 4);
        assert!(std::panic::catch_unwind(move || stream.check(3)).is_err());
    }
}
