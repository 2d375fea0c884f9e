//! The ways in which a lone publisher makes its messages. Each is a type, so that it gets a loop of its own.

use super::payload;
use super::traffic::{EXCHANGE, Sample};
use anyhow::{Context, Result};
use ringway_ipc::shm::frame::MAX_INLINE_BYTES;
use ringway_ipc::shm::memory::prefetch_value;
use ringway_ipc::{Envelope, Properties, Publisher, Route};

/// Picks each message's envelope and sequence word.
pub trait Source {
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

pub struct OneRoute {
    pub route: Route,
    pub sent: u64,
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

/// [`OneRoute`] for bodies from [`WIDE_BYTES`] to what a ring takes, committed singly.
pub struct Wide(pub OneRoute);

impl Source for Wide {
    #[inline(always)]
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        self.0.sent += 1;
        let mut claim = publisher.claim(&self.0.route, size)?;
        fill_wide(claim.body(), self.0.sent | flag);
        claim.commit();
        Ok(())
    }
}

pub struct Loaned(pub Route);

impl Source for Loaned {
    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        let mut loan = publisher.loan(size)?;
        fill_wide(&mut loan, (publisher.published() + 1) | flag);
        Ok(publisher.publish_loan(&self.0, loan)?)
    }
}

/// From here on, writing the body is much of a publisher's work.
pub const WIDE_BYTES: usize = 256;

/// The peers are built for the machine that they run on, and this gives [`payload::fill`] the same instructions.
fn fill_wide(body: &mut [u8], word: u64) {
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

pub struct Persistent {
    pub route: Route,
    pub in_flight: u64,
    /// As of the last look.
    pub confirmed: u64,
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

pub struct RandomKeys<const IDS: bool> {
    samples: Vec<Sample>,
    /// For each group.
    sent: Vec<u64>,
    random: fastrand::Rng,
    /// The next draws, so that a million samples do not make this a benchmark of the publisher's cache misses.
    upcoming: [usize; DRAWN_AHEAD],
    turn: usize,
}

const DRAWN_AHEAD: usize = 16;

impl<const IDS: bool> RandomKeys<IDS> {
    pub fn new(samples: Vec<Sample>, groups: usize) -> Self {
        RandomKeys { samples, sent: vec![0; groups], random: fastrand::Rng::with_seed(1), upcoming: [0; _], turn: 0 }
    }

    #[inline(always)]
    fn send_sample(
        &mut self,
        publisher: &mut Publisher,
        size: usize,
        index: usize,
        flag: u64,
    ) -> ringway_ipc::Result<()> {
        let sample = &mut self.samples[index];
        if IDS {
            renew_id(sample, publisher);
        }
        self.sent[sample.group] += 1;
        let envelope = Envelope::new(EXCHANGE, &sample.key).encoded_properties(&sample.encoded_properties);
        send(publisher, envelope, size, self.sent[sample.group] | flag)
    }
}

impl<const IDS: bool> Source for RandomKeys<IDS> {
    #[inline(always)]
    fn send(&mut self, publisher: &mut Publisher, size: usize) -> ringway_ipc::Result<()> {
        let drawn = self.random.usize(..self.samples.len());
        let index = std::mem::replace(&mut self.upcoming[self.turn % DRAWN_AHEAD], drawn);
        self.turn += 1;
        prefetch_value(&self.samples[drawn]);
        let sooner = &self.samples[self.upcoming[(self.turn + DRAWN_AHEAD / 2) % DRAWN_AHEAD]];
        let ends = [sooner.key.as_bytes().first(), sooner.key.as_bytes().last(), sooner.encoded_properties.first()];
        ends.into_iter().flatten().for_each(prefetch_value);
        self.send_sample(publisher, size, index, 0)
    }

    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        // The first samples are one for each group.
        (0..self.sent.len()).try_for_each(|index| self.send_sample(publisher, size, index, flag))
    }
}

/// Prepared routes that take turns, so that no two neighbouring messages are alike.
pub struct Interleaved<const IDS: bool> {
    routes: Vec<(Route, Sample)>,
    /// For each group.
    sent: Vec<u64>,
    next: usize,
}

impl<const IDS: bool> Interleaved<IDS> {
    pub fn new(routes: Vec<(Route, Sample)>, groups: usize) -> Self {
        Interleaved { routes, sent: vec![0; groups], next: 0 }
    }

    #[inline(always)]
    fn send_next(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        let index = self.next;
        self.next = if index + 1 == self.routes.len() { 0 } else { index + 1 };
        let (route, sample) = &mut self.routes[index];
        if IDS {
            renew_id(sample, publisher);
        }
        self.sent[sample.group] += 1;
        let word = self.sent[sample.group] | flag;
        match &sample.encoded_properties[..] {
            [] => send(publisher, &*route, size, word),
            encoded => send(publisher, Envelope::from(&*route).encoded_properties(encoded), size, word),
        }
    }
}

impl<const IDS: bool> Source for Interleaved<IDS> {
    #[inline(always)]
    fn send(&mut self, publisher: &mut Publisher, size: usize) -> ringway_ipc::Result<()> {
        self.send_next(publisher, size, 0)
    }

    fn send_flag(&mut self, publisher: &mut Publisher, size: usize, flag: u64) -> ringway_ipc::Result<()> {
        self.next = 0;
        (0..self.sent.len()).try_for_each(|_| self.send_next(publisher, size, flag))
    }
}

const ID_BYTES: usize = 16;

/// Gives it a message id, which is encoded last of the properties that samples have.
pub fn add_id(sample: &mut Sample) -> Result<()> {
    let known = Properties::decode(&sample.encoded_properties).context("a sample's properties are malformed")?;
    let message_id = Some("0".repeat(ID_BYTES));
    sample.encoded_properties = Properties { message_id, ..known }.encode()?.into();
    Ok(())
}

/// Spells the message's number in its id, with a letter for every four bits.
#[inline(always)]
fn renew_id(sample: &mut Sample, publisher: &Publisher) {
    let letters = |bits: u64| u128::from((bits & 0x0f0f_0f0f_0f0f_0f0f) + u64::from_ne_bytes([b'a'; 8]));
    let number = publisher.published();
    if let Some(id) = sample.encoded_properties.last_chunk_mut::<ID_BYTES>() {
        *id = (letters(number) << 64 | letters(number >> 4)).to_ne_bytes();
    }
}

/// Another source's messages, each of which draws its size.
pub struct MixedSizes<'a, S> {
    pub source: S,
    pub sizes: &'a [usize],
    pub random: fastrand::Rng,
}

impl<S: Source> Source for MixedSizes<'_, S> {
    #[inline(always)]
    fn send(&mut self, publisher: &mut Publisher, _: usize) -> ringway_ipc::Result<()> {
        self.source.send(publisher, self.sizes[self.random.usize(..self.sizes.len())])
    }

    fn send_flag(&mut self, publisher: &mut Publisher, _: usize, flag: u64) -> ringway_ipc::Result<()> {
        self.source.send_flag(publisher, self.sizes[0], flag)
    }
}
