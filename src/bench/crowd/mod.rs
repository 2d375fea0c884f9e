//! Any number of publishing and consuming processes on any topology, with every delivery accounted for.
//!
//! Publishers take turns at the message numbers, so a number tells whose it is.

mod routes;
mod sink;
mod source;

pub use routes::{FEED, Routes};
pub use sink::{Incoming, Sink};
pub use source::{Outgoing, Source};

use super::cores::Layout;
use super::machine::{Conditions, now_ns};
use super::peer::{Peer, Role};
use super::report::Measured;
use super::stage::Address;
use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

/// The time for every process to hear when the run starts.
const NOTICE: Duration = Duration::from_millis(20);

/// Some messages' count, and the sum of their numbers. A loss changes the first, and a swap the second.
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

pub struct Crowd<'a> {
    pub address: &'a Address,
    pub layout: &'a Layout,
    pub routes: Routes,
    pub size: usize,
    pub publishers: usize,
    /// They share out the queues.
    pub consumers: usize,
}

impl Crowd<'_> {
    pub fn outgoing(&self, index: usize) -> Outgoing {
        Outgoing {
            menu: self.routes.menu.clone(),
            size: self.size,
            index: index as u64,
            publishers: self.publishers as u64,
        }
    }

    pub fn incoming(&self, index: usize) -> Incoming {
        let queues = self.routes.queues.iter().skip(index).step_by(self.consumers);
        let queues = queues.map(|(queue, groups)| (queue.clone(), groups.len())).collect();
        Incoming { publishers: self.publishers, queues }
    }

    /// Starts every process in its role, tells them all when the run begins, and gives their results to `combine`.
    pub fn run<S: DeserializeOwned, R: DeserializeOwned>(
        &self,
        publisher: impl Fn(usize) -> Role,
        consumer: impl Fn(usize) -> Role,
        combine: impl FnOnce(SystemTime, &[S], &[R]) -> Result<Measured>,
    ) -> Result<(Measured, Conditions)> {
        let (consumers, queues) = (self.consumers, self.routes.queues.len());
        ensure!(
            consumers <= queues,
            "--consumers is {consumers}, but each needs a queue and there are {queues}: raise --fanout"
        );
        let receiver = |nth| Peer::start(self.address, self.layout.consumer(nth), consumer(nth));
        let sender = |nth| Peer::start(self.address, self.layout.publisher(nth), publisher(nth));
        let mut receivers = Result::<Vec<_>>::from_iter((0..consumers).map(receiver))?;
        let mut senders = Result::<Vec<_>>::from_iter((0..self.publishers).map(sender))?;
        Conditions::around(self.layout, || {
            let (began, origin_ns) = (SystemTime::now() + NOTICE, now_ns() + NOTICE.as_nanos() as u64);
            receivers.iter_mut().chain(&mut senders).try_for_each(|peer| peer.tell(&origin_ns))?;
            let sent = Result::<Vec<_>>::from_iter(senders.iter_mut().map(Peer::hear))?;
            combine(began, &sent, &Result::<Vec<_>>::from_iter(receivers.iter_mut().map(Peer::hear))?)
        })
    }

    /// Checks that each queue delivered just what was sent to it. `sent` has each publisher's tallies by group.
    pub fn check<'t>(
        &self,
        sent: impl Iterator<Item = &'t Vec<Tally>> + Clone,
        delivered: impl Iterator<Item = &'t (String, Tally)>,
    ) -> Result<()> {
        for (queue, delivered) in delivered {
            let parts = self.routes.queues[queue].iter().flat_map(|&group| sent.clone().map(move |sent| sent[group]));
            let expected = parts.fold(Tally::default(), Tally::merge);
            ensure!(
                *delivered == expected,
                "queue {queue:?} did not deliver what was sent to it, but {} messages for {}: \
                 if it has a rule that drops some, remove that",
                delivered.count,
                expected.count
            );
        }
        Ok(())
    }
}
