//! A publisher that keeps to a schedule, and catches up when it has been held back.

use super::routes::Menu;
use super::{Schedule, Tally};
use crate::bench::machine::now_ns;
use crate::bench::payload::LAST;
use crate::bench::samples::{self, Samples};
use crate::bench::throughput::send;
use crate::bench::traffic::Sample;
use anyhow::Result;
use hdrhistogram::Histogram;
use ringway_ipc::{Connection, Envelope, Publisher, Route};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A sleep ends this long before a message is due, as waking can take much of that.
const WAKE_EARLY_NS: u64 = 2_000_000;
/// A publisher that cannot keep up gets as long again as the run, and at least this.
const MIN_OVERTIME_NS: u64 = 2_000_000_000;

#[derive(Serialize, Deserialize)]
pub struct Sending {
    pub schedule: Schedule,
    pub menu: Menu,
    pub size: usize,
    pub index: u64,
    pub publishers: u64,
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
    publisher: Publisher,
    exchange: String,
    samples: Vec<Sample>,
    route: Option<Route>,
    random: fastrand::Rng,
    groups: Vec<Tally>,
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
        let ((exchange, samples), schedule) = (task.menu.samples()?, task.schedule);
        let mut sender = Sender {
            publisher: connection.publisher()?,
            route: samples.is_empty().then(|| connection.prepare(&exchange, "")).transpose()?,
            exchange,
            samples,
            random: fastrand::Rng::with_seed(task.index),
            groups: vec![Tally::default(); task.menu.groups()],
            lag: samples::histogram(),
            next: 0,
            due_ns: 0,
            warm_up_ns: schedule.warm_up_ns(),
            end_ns: schedule.end_ns(),
            give_up_ns: schedule.end_ns() + schedule.measured_ns().max(MIN_OVERTIME_NS),
            task,
        };
        sender.go_to(sender.task.index);
        Ok(sender)
    }

    #[inline(always)]
    fn go_to(&mut self, number: u64) {
        let schedule = &self.task.schedule;
        (self.next, self.due_ns) = (number, if number < schedule.end { schedule.due_ns(number) } else { self.end_ns });
    }

    /// Returns the message's group.
    #[inline(always)]
    fn publish(&mut self, sample: usize, word: u64) -> ringway_ipc::Result<usize> {
        if let Some(route) = &self.route {
            return send(&mut self.publisher, route, self.task.size, word).map(|()| 0);
        }
        let sample = &self.samples[sample];
        let envelope = Envelope::new(&self.exchange, &sample.key).encoded_properties(&sample.encoded_properties);
        send(&mut self.publisher, envelope, self.task.size, word).map(|()| sample.group)
    }

    /// Publishes the next message if it is due. After `Done`, only `finish` may be called.
    #[inline(always)]
    pub fn step(&mut self, origin_ns: u64) -> Result<Step> {
        let (now, Schedule { first_measured, end, .. }) = (now_ns(), self.task.schedule);
        let Some(lag) = now.checked_sub(origin_ns + self.due_ns) else {
            return Ok(Step::Wait(origin_ns + self.due_ns - now));
        };
        if self.next >= end || (now > origin_ns + self.give_up_ns && !self.lag.is_empty()) {
            // A closing message for every group.
            (0..self.groups.len()).try_for_each(|sample| self.publish(sample, LAST).map(drop))?;
            return Ok(Step::Done);
        }
        let sample = self.random.usize(..self.samples.len().max(1));
        let group = self.publish(sample, self.next)?;
        self.groups[group].add(self.next);
        let mut stride = self.task.publishers;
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

    pub fn finish(mut self) -> Result<Sent> {
        self.publisher.wait_for_confirms()?;
        Ok(Sent { groups: self.groups, lag: Samples::of(&self.lag) })
    }
}
