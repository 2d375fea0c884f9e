//! Latency at a fixed rate.
//!
//! A message is timed from when it was due, and not from when it was sent. Whatever stalls, be it
//! the publisher, the router or a consumer, every message that was due meanwhile shows its share.

mod receiver;
mod routes;
mod schedule;
mod sender;

pub use receiver::{Receiver, Receiving};
pub use routes::{FEED, Routes};
pub use schedule::Schedule;
pub use sender::{Sender, Sending};

use super::cores::{Layout, on_core};
use super::machine::{Conditions, now_ns};
use super::peer::{Peer, Role};
use super::report::{Interval, Measured, Pace};
use super::stage::Address;
use anyhow::{Result, ensure};
use receiver::Received;
use sender::{Sent, Step};
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

/// The time for every process to hear when the run starts.
const NOTICE: Duration = Duration::from_millis(20);

/// Some messages' count, and the sum of their numbers. As none may repeat, a loss changes the first and a swap the second.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    count: u64,
    sum: u64,
}

impl Tally {
    #[inline(always)]
    fn add(&mut self, number: u64) {
        *self = self.merge(Tally { count: 1, sum: number });
    }

    #[inline(always)]
    fn merge(self, other: Tally) -> Tally {
        Tally { count: self.count + other.count, sum: self.sum.wrapping_add(other.sum) }
    }
}

/// One run.
pub struct OpenLoop<'a> {
    pub address: &'a Address,
    pub layout: &'a Layout,
    pub routes: Routes,
    pub schedule: Schedule,
    pub size: usize,
    pub publishers: usize,
}

impl OpenLoop<'_> {
    fn sending(&self, index: usize) -> Sending {
        Sending {
            schedule: self.schedule,
            menu: self.routes.menu.clone(),
            size: self.size,
            index: index as u64,
            publishers: self.publishers as u64,
            crowded: self.layout.is_crowded(index),
        }
    }

    fn receiving(&self, index: usize, consumers: usize) -> Receiving {
        let queues = self.routes.queues.iter().skip(index).step_by(consumers);
        let queues = queues.map(|(queue, groups)| (queue.clone(), groups.len())).collect();
        Receiving { schedule: self.schedule, publishers: self.publishers, queues }
    }

    /// One thread publishes and consumes.
    pub fn in_one_client(&self) -> Result<(Measured, Conditions)> {
        let connection = self.address.connect()?;
        let mut sender = Sender::new(&connection, self.sending(0))?;
        let mut receiver = Receiver::new(&connection, self.receiving(0, 1))?;
        let play = || {
            let (began, origin_ns) = (SystemTime::now(), now_ns());
            loop {
                match (sender.step(origin_ns)?, receiver.poll(origin_ns)?) {
                    (Step::Wait(time_ns), false) => sender.idle(time_ns, |time| receiver.wait(time).map(drop))?,
                    (Step::Done, _) => break,
                    _ => {}
                }
            }
            let received = receiver.run(origin_ns)?;
            self.combine(began, &[sender.finish()?], &[received])
        };
        Conditions::around(self.layout, || on_core(self.layout.publisher(0), play))
    }

    /// Each publisher is a process, and `consumers` processes share out the queues.
    pub fn between_processes(&self, consumers: usize) -> Result<(Measured, Conditions)> {
        let queues = self.routes.queues.len();
        ensure!(
            consumers <= queues,
            "--consumers is {consumers}, but each needs a queue and there are {queues}: raise --fanout"
        );
        let receiver =
            |nth| Peer::start(self.address, self.layout.consumer(nth), Role::Receive(self.receiving(nth, consumers)));
        let sender = |nth| Peer::start(self.address, self.layout.publisher(nth), Role::Send(self.sending(nth)));
        let mut receivers = Result::<Vec<_>>::from_iter((0..consumers).map(receiver))?;
        let mut senders = Result::<Vec<_>>::from_iter((0..self.publishers).map(sender))?;
        Conditions::around(self.layout, || {
            let (began, origin_ns) = (SystemTime::now() + NOTICE, now_ns() + NOTICE.as_nanos() as u64);
            receivers.iter_mut().chain(&mut senders).try_for_each(|peer| peer.tell(&origin_ns))?;
            let sent = Result::<Vec<_>>::from_iter(senders.iter_mut().map(Peer::hear))?;
            self.combine(began, &sent, &Result::<Vec<_>>::from_iter(receivers.iter_mut().map(Peer::hear))?)
        })
    }

    /// Checks that each queue delivered just what was sent to it.
    fn combine(&self, began: SystemTime, sent: &[Sent], received: &[Received]) -> Result<Measured> {
        for (queue, delivered) in received.iter().flat_map(|received| &received.queues) {
            let parts =
                self.routes.queues[queue].iter().flat_map(|&group| sent.iter().map(move |sent| sent.groups[group]));
            let expected = parts.fold(Tally::default(), Tally::merge);
            ensure!(
                *delivered == expected,
                "queue {queue:?} did not deliver what was sent to it, but {} messages for {}: if it has a rule that drops some, remove that",
                delivered.count,
                expected.count
            );
        }
        let (schedule, length_ns) = (&self.schedule, receiver::interval_ns(&self.schedule));
        let interval = |index: usize| Interval {
            began: began + Duration::from_nanos(schedule.warm_up_ns() + index as u64 * length_ns),
            length: Duration::from_nanos(length_ns.min(schedule.measured_ns() - index as u64 * length_ns)),
            samples: received.iter().map(|received| &received.intervals[index]).collect(),
        };
        let lag: super::samples::Samples = sent.iter().map(|sent| &sent.lag).collect();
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
