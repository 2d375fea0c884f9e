//! One of a crowd's publishers.

use super::Tally;
use super::routes::Menu;
use crate::bench::payload::LAST;
use crate::bench::sources::send;
use crate::bench::traffic::Sample;
use anyhow::Result;
use ringway_ipc::{Connection, Envelope, Publisher, Route};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Outgoing {
    pub menu: Menu,
    pub size: usize,
    /// Its first message's number.
    pub index: u64,
    pub publishers: u64,
}

pub struct Source {
    publisher: Publisher,
    size: usize,
    exchange: String,
    samples: Vec<Sample>,
    route: Option<Route>,
    random: fastrand::Rng,
    groups: Vec<Tally>,
}

impl Source {
    pub fn new(connection: &Connection, outgoing: &Outgoing) -> Result<Source> {
        let (exchange, samples) = outgoing.menu.samples()?;
        Ok(Source {
            publisher: connection.publisher()?,
            size: outgoing.size,
            route: samples.is_empty().then(|| connection.prepare(&exchange, "")).transpose()?,
            exchange,
            samples,
            random: fastrand::Rng::with_seed(outgoing.index),
            groups: vec![Tally::default(); outgoing.menu.groups()],
        })
    }

    /// Returns the message's group.
    #[inline(always)]
    fn publish(&mut self, sample: usize, word: u64) -> ringway_ipc::Result<usize> {
        if let Some(route) = &self.route {
            return send(&mut self.publisher, route, self.size, word).map(|()| 0);
        }
        let sample = &self.samples[sample];
        let envelope = Envelope::new(&self.exchange, &sample.key).encoded_properties(&sample.encoded_properties);
        send(&mut self.publisher, envelope, self.size, word).map(|()| sample.group)
    }

    /// Publishes to a random destination.
    #[inline(always)]
    pub fn send(&mut self, number: u64) -> ringway_ipc::Result<()> {
        let sample = self.random.usize(..self.samples.len().max(1));
        self.publish(sample, number).map(|group| self.groups[group].add(number))
    }

    /// Sends a closing message to every group.
    pub fn close(&mut self) -> ringway_ipc::Result<()> {
        (0..self.groups.len()).try_for_each(|sample| self.publish(sample, LAST).map(drop))
    }

    /// What it sent to each group.
    pub fn finish(mut self) -> Result<Vec<Tally>> {
        self.publisher.wait_for_confirms()?;
        Ok(self.groups)
    }
}
