//! Latency at a fixed rate.
//!
//! A message is timed from when it was due, and not from when it was sent. Whatever stalls, be it
//! the publisher, the router or a consumer, every message that was due meanwhile shows its share.

mod pacer;
mod receiver;
mod schedule;
mod sender;
mod stopwatch;

pub use receiver::{Receiver, Receiving};
pub use schedule::{Schedule, parse_rate};
pub use sender::{Sender, Sending};

use super::cores::on_core;
use super::crowd::Crowd;
use super::machine::{Conditions, now_ns};
use super::peer::Role;
use super::report::{Interval, Measured, Pace};
use super::samples::{self, Samples};
use anyhow::Result;
use pacer::Step;
use receiver::Received;
use sender::Sent;
use std::time::{Duration, SystemTime};

/// One run.
pub struct OpenLoop<'a> {
    pub crowd: Crowd<'a>,
    pub schedule: Schedule,
}

impl OpenLoop<'_> {
    fn sending(&self, index: usize) -> Sending {
        Sending {
            schedule: self.schedule,
            outgoing: self.crowd.outgoing(index),
            crowded: self.crowd.layout.is_crowded(index),
        }
    }

    fn receiving(&self, index: usize) -> Receiving {
        Receiving { schedule: self.schedule, incoming: self.crowd.incoming(index) }
    }

    /// One thread publishes and consumes.
    pub fn in_one_client(&self) -> Result<(Measured, Conditions)> {
        let connection = self.crowd.address.connect()?;
        let mut sender = Sender::new(&connection, self.sending(0))?;
        let mut receiver = Receiver::new(&connection, self.receiving(0))?;
        let play = || {
            let (began, origin_ns) = (SystemTime::now(), now_ns());
            loop {
                match (sender.step(origin_ns)?, receiver.poll(origin_ns)?) {
                    (Step::Wait(time_ns), false) => sender.idle(time_ns, |time| receiver.sink.wait(time).map(drop))?,
                    (Step::Done, _) => break,
                    _ => {}
                }
            }
            let received = receiver.run(origin_ns)?;
            self.combine(began, &[sender.finish()?], &[received])
        };
        Conditions::around(self.crowd.layout, || on_core(self.crowd.layout.publisher(0), play))
    }

    pub fn between_processes(&self) -> Result<(Measured, Conditions)> {
        let (sender, receiver) = (|nth| Role::Send(self.sending(nth)), |nth| Role::Receive(self.receiving(nth)));
        self.crowd.run(sender, receiver, |began, sent, received| self.combine(began, sent, received))
    }

    fn combine(&self, began: SystemTime, sent: &[Sent], received: &[Received]) -> Result<Measured> {
        self.crowd
            .check(sent.iter().map(|sent| &sent.groups), received.iter().flat_map(|received| &received.queues))?;
        let (schedule, length_ns) = (&self.schedule, stopwatch::interval_ns(&self.schedule));
        let interval = |index: usize| Interval {
            began: began + Duration::from_nanos(schedule.warm_up_ns() + index as u64 * length_ns),
            length: Duration::from_nanos(length_ns.min(schedule.measured_ns() - index as u64 * length_ns)),
            samples: received.iter().map(|received| &received.intervals[index]).collect(),
        };
        let lag: Samples = sent.iter().map(|sent| &sent.lag).collect();
        let count = lag.histogram().len();
        let pace = Pace {
            achieved_rate: schedule.achieved_rate(count, received.iter().map(|each| each.done_ns).fold(0, u64::max)),
            unsent: schedule.end - schedule.first_measured - count,
            lag,
            after_pause: received.iter().map(|received| &received.after_pause).collect(),
        };
        Ok(Measured::Latency { intervals: (0..received[0].intervals.len()).map(interval).collect(), pace: Some(pace) })
    }
}
