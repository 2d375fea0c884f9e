//! One process publishes as fast as it can, and another checks every delivery.

use super::machine::now_ns;
use super::payload::{self, Check, LAST, START};
use super::sources::{
    Interleaved, Loaned, MixedSizes, OneRoute, Persistent, RandomKeys, Source, WIDE_BYTES, Wide, add_id,
};
use super::timeline::Timeline;
use super::traffic::{EXCHANGE, Sample, Traffic};
use anyhow::{Context, Result, ensure};
use ringway_ipc::shm::frame::MAX_INLINE_BYTES;
use ringway_ipc::{Connection, Consumer, Publisher};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The most that one consumer is read before the next gets its turn.
const MESSAGES_PER_POLL: usize = 256;
/// How long the consumer waits for a publisher that may have died.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the publisher sends.
#[derive(Clone, Serialize, Deserialize)]
pub struct Load {
    pub traffic: Traffic,
    pub size: usize,
    /// If there are any, each message draws one in place of `size`.
    pub mixed_sizes: Vec<usize>,
    /// Whether the traffic's keys are prepared routes.
    pub prepared: bool,
    pub message_ids: bool,
    pub batch: usize,
    pub warm_up: Duration,
    pub duration: Duration,
    /// Whether bodies are written and read in place, in loaned buffers.
    pub loan: bool,
    /// With persistent messages: the most that are unconfirmed at a time.
    pub in_flight: Option<usize>,
    /// The number of competing consumers, or 1.
    pub last_messages: usize,
}

impl Load {
    /// Gets ready, calls `ready`, and publishes until the time is up.
    pub fn publish(&self, connection: &Connection, ready: impl FnOnce() -> Result<()>) -> Result<()> {
        let publisher = &mut connection.publisher()?;
        if self.message_ids {
            return self.publish_samples::<true>(connection, publisher, ready);
        }
        if self.traffic.exchange.is_some() {
            return self.publish_samples::<false>(connection, publisher, ready);
        }
        let route = connection.prepare(EXCHANGE, "")?;
        ready()?;
        let is_wide =
            (WIDE_BYTES..=MAX_INLINE_BYTES).contains(&self.size) && self.batch == 1 && self.mixed_sizes.is_empty();
        match self.in_flight {
            Some(most) => self.publish_sizes(Persistent { route, in_flight: most as u64, confirmed: 0 }, publisher),
            None if self.loan => self.publish_sizes(Loaned(route), publisher),
            None if is_wide => self.publish_from(Wide(OneRoute { route, sent: 0 }), publisher),
            None => self.publish_sizes(OneRoute { route, sent: 0 }, publisher),
        }
    }

    fn publish_samples<const IDS: bool>(
        &self,
        connection: &Connection,
        publisher: &mut Publisher,
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (mut samples, groups) = (self.traffic.samples()?, self.traffic.groups());
        if IDS {
            samples.iter_mut().try_for_each(add_id)?;
        }
        if !self.prepared {
            ready()?;
            return self.publish_sizes(RandomKeys::<IDS>::new(samples, groups), publisher);
        }
        let prepare = |sample: Sample| Ok((connection.prepare(EXCHANGE, &sample.key)?, sample));
        let routes = Result::<_>::from_iter(samples.into_iter().map(prepare))?;
        ready()?;
        self.publish_sizes(Interleaved::<IDS>::new(routes, groups), publisher)
    }

    fn publish_sizes(&self, source: impl Source, publisher: &mut Publisher) -> Result<()> {
        match &self.mixed_sizes[..] {
            [] => self.publish_from(source, publisher),
            sizes => self.publish_from(MixedSizes { source, sizes, random: fastrand::Rng::with_seed(2) }, publisher),
        }
    }

    #[inline(never)]
    fn publish_from(&self, mut source: impl Source, publisher: &mut Publisher) -> Result<()> {
        let Load { size, batch, .. } = *self;
        let between_clock_reads =
            ((1 << 20) / size).clamp(1, self.in_flight.unwrap_or(usize::MAX).min(4096)).div_ceil(batch);
        for (duration, flag, times) in [(self.warm_up, START, 1), (self.duration, LAST, self.last_messages)] {
            let until = Instant::now() + duration;
            while Instant::now() < until {
                if batch == 1 {
                    for _ in 0..between_clock_reads {
                        source.send(publisher, size)?;
                    }
                    continue;
                }
                for _ in 0..between_clock_reads {
                    source.send_batch(publisher, size, batch)?;
                }
            }
            (0..times).try_for_each(|_| source.send_flag(publisher, size, flag))?;
        }
        Ok(publisher.wait_for_confirms()?)
    }
}

/// Receives until every queue has had its last message. Returns deliveries a second.
pub fn consume(consumers: &mut [Consumer], in_place: bool) -> Result<f64> {
    if !in_place {
        return consume_by(consumers, poll, |_| ());
    }
    // One at a time, so that the next consumer finds the buffer in the cache, and the publisher soon has it back.
    consume_by(
        consumers,
        |consumer, check| {
            let Some(delivery) = consumer.try_recv()? else { return Ok(0) };
            #[allow(unsafe_code)]
            // SAFETY: The publisher is this program, which leaves a buffer alone once it is published.
            check.message(unsafe { delivery.message().body_in_place() });
            delivery.ack();
            Ok(1)
        },
        |_| (),
    )
}

/// The same, at the cost of reading the clock after each round of the queues.
pub fn consume_timed(consumers: &mut [Consumer], timeline: &mut Timeline) -> Result<f64> {
    consume_by(consumers, poll, |deliveries| timeline.add(now_ns(), deliveries))
}

#[inline(always)]
fn poll(consumer: &mut Consumer, check: &mut Check) -> ringway_ipc::Result<usize> {
    consumer.try_recv_many(MESSAGES_PER_POLL, |message| check.message(message.body()))
}

#[inline(never)]
fn consume_by(
    consumers: &mut [Consumer],
    mut poll: impl FnMut(&mut Consumer, &mut Check) -> ringway_ipc::Result<usize>,
    mut after_round: impl FnMut(usize),
) -> Result<f64> {
    let mut checks = vec![Check::default(); consumers.len()];
    loop {
        let mut received = 0;
        for (consumer, check) in consumers.iter_mut().zip(&mut checks) {
            received += poll(consumer, check)?;
        }
        if received == 0 {
            if checks.iter().all(Check::done) {
                return payload::rate(&checks).context("a queue missed the start of the run");
            }
            ensure!(ringway_ipc::wait_any(consumers, PATIENCE)?.is_some(), "the publisher stopped early");
        } else {
            after_round(received);
        }
    }
}
