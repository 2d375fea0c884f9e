//! A consumer that times each message from when it was due.

use super::Schedule;
use super::stopwatch::Stopwatch;
use crate::bench::crowd::{Incoming, Sink, Tally};
use crate::bench::machine::now_ns;
use crate::bench::samples::Samples;
use anyhow::Result;
use ringway_ipc::Connection;
use serde::{Deserialize, Serialize};
use std::time::Duration;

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
