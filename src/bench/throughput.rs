//! One process publishes as fast as it can, and another checks every delivery.

use super::payload::{self, Check, LAST, START};
use super::traffic::{EXCHANGE, Traffic};
use anyhow::{Context, Result, ensure};
use ringway_ipc::shm::frame::MAX_INLINE_BYTES;
use ringway_ipc::{Connection, Consumer, Envelope, Publisher};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The most that one consumer is read before the next gets its turn.
const MESSAGES_PER_POLL: usize = 256;
/// How long the consumer waits for a publisher that may have died.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the publisher sends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub traffic: Traffic,
    pub size: usize,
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

/// Picks each message's envelope and sequence word.
trait Source {
    #[inline(always)]
    fn send(&mut self, publisher: &mut Publisher, size: usize) -> ringway_ipc::Result<()> {
        self.send_flag(publisher, size, 0)
    }
    fn send_batch(&mut self, publisher: &mut Publisher, size: usize, count: usize) -> ringway_ipc::Result<()> {
        let mut batch = publisher.batch();
        (0..count).try_for_each(|_| self.send(&mut batch, size))
    }
    /// Sends a message with `flag` to every group of queues.
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()>;
}

#[inline(always)]
pub fn send<'a>(
    publisher: &mut Publisher,
    to: impl Into<Envelope<'a>>,
    size: usize,
    word: u64,
) -> ringway_ipc::Result<()> {
    if size > MAX_INLINE_BYTES {
        return publisher.publish_many(to, size, 1, |body| payload::fill(body, word));
    }
    let mut claim = publisher.claim(to, size)?;
    payload::fill(claim.body(), word);
    claim.commit();
    Ok(())
}

struct OneRoute {
    route: ringway_ipc::Route,
    sent: u64,
}

impl Source for OneRoute {
    #[inline(always)]
    fn send_batch(&mut self, publisher: &mut Publisher, size: usize, count: usize) -> ringway_ipc::Result<()> {
        publisher.publish_many(&self.route, size, count, |body| {
            self.sent += 1;
            payload::fill(body, self.sent);
        })
    }

    #[inline(always)]
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        self.sent += 1;
        send(publisher, &self.route, size, self.sent | flag)
    }
}

struct Loaned(ringway_ipc::Route);

impl Source for Loaned {
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        let mut loan = publisher.loan(size)?;
        fill_loan(&mut loan, (publisher.published() + 1) | flag);
        Ok(publisher.publish_loan(&self.0, loan)?)
    }
}

/// Writing is nearly all of this benchmark. The peers are built for the machine that they run on, and
/// this gives [`payload::fill`] the same instructions as theirs.
fn fill_loan(body: &mut [u8], word: u64) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn fill_widely(body: &mut [u8], word: u64) {
            payload::fill(body, word);
        }
        #[allow(unsafe_code)]
        // SAFETY: The processor has AVX2.
        return unsafe { fill_widely(body, word) };
    }
    payload::fill(body, word);
}

struct Persistent {
    route: ringway_ipc::Route,
    in_flight: u64,
    /// As of the last look.
    confirmed: u64,
}

impl Source for Persistent {
    #[inline(always)]
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        let sequence = publisher.published() + 1;
        if sequence > self.confirmed + self.in_flight {
            publisher.wait_for_confirms_up_to(sequence - self.in_flight)?;
            self.confirmed = publisher.confirmed();
        }
        send(publisher, Envelope::from(&self.route).persistent(), size, sequence | flag)
    }
}

struct RandomKeys {
    samples: Vec<super::traffic::Sample>,
    /// For each group.
    sent: Vec<u64>,
    random: fastrand::Rng,
}

impl RandomKeys {
    #[inline(always)]
    fn send_sample(
        &mut self,
        publisher: &mut Publisher,
        size: usize,
        index: usize,
        flag: u64,
    ) -> ringway_ipc::Result<()> {
        let sample = &self.samples[index];
        self.sent[sample.group] += 1;
        let envelope = Envelope::new(EXCHANGE, &sample.key).encoded_properties(&sample.encoded_properties);
        send(publisher, envelope, size, self.sent[sample.group] | flag)
    }
}

impl Source for RandomKeys {
    #[inline(always)]
    fn send(&mut self, publisher: &mut Publisher, size: usize) -> ringway_ipc::Result<()> {
        let index = self.random.usize(..self.samples.len());
        self.send_sample(publisher, size, index, 0)
    }

    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        // The first samples are one for each group.
        (0..self.sent.len()).try_for_each(|index| self.send_sample(publisher, size, index, flag))
    }
}

impl Load {
    /// Gets ready, calls `ready`, and publishes until the time is up.
    pub fn publish(&self, connection: &Connection, ready: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut publisher = connection.publisher()?;
        if self.traffic.exchange.is_none() {
            let route = connection.prepare(EXCHANGE, "")?;
            ready()?;
            return match self.in_flight {
                Some(most) => {
                    self.publish_from(Persistent { route, in_flight: most as u64, confirmed: 0 }, &mut publisher)
                }
                None if self.loan => self.publish_from(Loaned(route), &mut publisher),
                None => self.publish_from(OneRoute { route, sent: 0 }, &mut publisher),
            };
        }
        let (samples, sent) = (self.traffic.samples()?, vec![0; self.traffic.groups()]);
        ready()?;
        self.publish_from(RandomKeys { samples, sent, random: fastrand::Rng::with_seed(1) }, &mut publisher)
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
        return consume_by(consumers, |consumer, check| {
            consumer.try_recv_many(MESSAGES_PER_POLL, |message| check.message(message.body()))
        });
    }
    // One at a time, so that the next consumer finds the buffer in the cache, and the publisher soon has it back.
    consume_by(consumers, |consumer, check| {
        let Some(delivery) = consumer.try_recv()? else { return Ok(0) };
        #[allow(unsafe_code)]
        // SAFETY: The publisher is this program, which leaves a buffer alone once it is published.
        check.message(unsafe { delivery.message().body_in_place() });
        delivery.ack();
        Ok(1)
    })
}

#[inline(never)]
fn consume_by(
    consumers: &mut [Consumer],
    mut poll: impl FnMut(&mut Consumer, &mut Check) -> ringway_ipc::Result<usize>,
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
        }
    }
}
