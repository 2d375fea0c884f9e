//! A publisher that keeps to a schedule, and catches up when it has been held back.

use super::Schedule;
use crate::bench::crowd::{Outgoing, Source, Tally};
use crate::bench::machine::now_ns;
use crate::bench::samples::{self, Samples};
use anyhow::Result;
use hdrhistogram::Histogram;
use ringway_ipc::Connection;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A sleep ends this long before a message is due, as waking can take much of that.
const WAKE_EARLY_NS: u64 = 2_000_000;
/// A publisher that cannot keep up gets as long again as the run, and at least this.
const MIN_OVERTIME_NS: u64 = 2_000_000_000;

#[derive(Serialize, Deserialize)]
pub struct Sending {
    pub schedule: Schedule,
    pub outgoing: Outgoing,
    /// Whether to yield, and not spin, until a message is due.
    pub crowded: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub groups: Vec<Tally>,
    /// How late each measured message's publishing began.
    pub lag: Samples,
}

pub struct Sender {
    task: Sending,
    source: Source,
    lag: Histogram<u64>,
    /// The next message's number, and its time.
    next: u64,
    due_ns: u64,
    warm_up_ns: u64,
    end_ns: u64,
    give_up_ns: u64,
}

/// What a sender does next.
pub enum Step {
    Sent,
    /// Nothing is due for this many nanoseconds.
    Wait(u64),
    Done,
}

impl Sender {
    pub fn new(connection: &Connection, task: Sending) -> Result<Sender> {
        let schedule = task.schedule;
        let mut sender = Sender {
            source: Source::new(connection, &task.outgoing)?,
            lag: samples::histogram(),
            next: 0,
            due_ns: 0,
            warm_up_ns: schedule.warm_up_ns(),
            end_ns: schedule.end_ns(),
            give_up_ns: schedule.end_ns() + schedule.measured_ns().max(MIN_OVERTIME_NS),
            task,
        };
        sender.go_to(sender.task.outgoing.index);
        Ok(sender)
    }

    #[inline(always)]
    fn go_to(&mut self, number: u64) {
        let schedule = &self.task.schedule;
        (self.next, self.due_ns) = (number, if number < schedule.end { schedule.due_ns(number) } else { self.end_ns });
    }

    /// Publishes the next message if it is due. After `Done`, only `finish` may be called.
    #[inline(always)]
    pub fn step(&mut self, origin_ns: u64) -> Result<Step> {
        let (now, Schedule { first_measured, end, .. }) = (now_ns(), self.task.schedule);
        let Some(lag) = now.checked_sub(origin_ns + self.due_ns) else {
            return Ok(Step::Wait(origin_ns + self.due_ns - now));
        };
        if self.next >= end || (now > origin_ns + self.give_up_ns && !self.lag.is_empty()) {
            self.source.close()?;
            return Ok(Step::Done);
        }
        self.source.send(self.next)?;
        let mut stride = self.task.outgoing.publishers;
        if self.next >= first_measured {
            self.lag.saturating_record(lag);
        } else if now > origin_ns + self.warm_up_ns {
            // What is left of the warm-up would delay the measured messages.
            stride = (first_measured - self.next).next_multiple_of(stride);
        }
        self.go_to(self.next + stride);
        Ok(Step::Sent)
    }

    /// Passes some of `time_ns`. If that is long, it does so by `sleep`.
    #[inline(always)]
    pub fn idle(&self, time_ns: u64, sleep: impl FnOnce(Duration) -> Result<()>) -> Result<()> {
        if time_ns > WAKE_EARLY_NS {
            return sleep(Duration::from_nanos(time_ns - WAKE_EARLY_NS));
        }
        if self.task.crowded {
            std::thread::yield_now();
        }
        Ok(())
    }

    pub fn run(mut self, origin_ns: u64) -> Result<Sent> {
        loop {
            match self.step(origin_ns)? {
                Step::Sent => {}
                Step::Wait(time_ns) => self.idle(time_ns, |time| {
                    std::thread::sleep(time);
                    Ok(())
                })?,
                Step::Done => return self.finish(),
            }
        }
    }

    pub fn finish(self) -> Result<Sent> {
        Ok(Sent { groups: self.source.finish()?, lag: Samples::of(&self.lag) })
    }
}
