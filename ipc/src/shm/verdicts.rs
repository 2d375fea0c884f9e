//! What a consumer with explicit acknowledgements says of its messages.
//!
//! Verdicts have a ring of their own, so they never wait behind a publish. It has a word for each
//! message that the consumer may hold. Each verdict settles at least one, and the router reads it
//! before it delivers another in its place, so the ring is never full.

use super::memory::{Paging, Words};
use super::ring::Corrupt;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// The most messages that one consumer can hold unsettled: AMQP's largest prefetch.
pub const MAX_PREFETCH: u32 = u16::MAX as u32;

/// The first word counts the verdicts, and has its cache lines to itself.
const FIRST_SLOT: usize = 16;

/// What is to become of a message.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Outcome {
    /// It leaves the queue.
    Ack = 1,
    /// It goes back to its old position, flagged as redelivered.
    Requeue = 2,
    /// It leaves the queue, for the dead-letter exchange if there is one.
    Reject = 3,
}

/// One word of the ring.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Verdict {
    /// Which of the consumer's messages, counting from 1. Superseded ones count too.
    pub tag: u64,
    /// Whether it also holds for every earlier message that is unsettled.
    pub and_earlier: bool,
    /// What becomes of them.
    pub outcome: Outcome,
}

/// One end of the ring.
pub struct Verdicts {
    words: Words,
    /// The number that this end has written or read.
    count: u64,
    /// The number that the reader last found written.
    written: u64,
    slots: u64,
}

impl Verdicts {
    /// The router's end, for a consumer that holds `prefetch` messages at most, and the descriptor for the other.
    pub fn create(prefetch: u32, paging: Paging) -> io::Result<(Verdicts, OwnedFd)> {
        let (words, descriptor) =
            Words::create("ringway-verdicts", FIRST_SLOT + prefetch.next_power_of_two() as usize)?;
        Ok((Verdicts::new(words, paging)?, descriptor))
    }

    /// The consumer's end.
    pub fn open(descriptor: OwnedFd, paging: Paging) -> io::Result<Verdicts> {
        Verdicts::new(Words::open(descriptor)?, paging)
    }

    fn new(words: Words, paging: Paging) -> io::Result<Verdicts> {
        words.hold(paging)?;
        let slots = words.count().saturating_sub(FIRST_SLOT) as u64;
        if !slots.is_power_of_two() {
            return Err(io::Error::other("the ring of verdicts has an impossible size"));
        }
        Ok(Verdicts { words, count: 0, written: 0, slots })
    }

    #[inline(always)]
    fn next_slot(&mut self) -> usize {
        self.count += 1;
        FIRST_SLOT + ((self.count - 1) & (self.slots - 1)) as usize
    }

    /// Adds a verdict on a message that is unsettled. The caller then wakes the router.
    #[inline]
    pub fn write(&mut self, Verdict { tag, and_earlier, outcome }: Verdict) {
        let slot = self.next_slot();
        self.words.store(slot, tag << 3 | u64::from(and_earlier) << 2 | outcome as u64, Relaxed);
        // ORDERING(verdict): pairs with the Acquire load in `read`.
        self.words.store(0, self.count, Release);
    }

    /// The next verdict, if there is one.
    #[inline]
    pub fn read(&mut self) -> Result<Option<Verdict>, Corrupt> {
        if self.count == self.written {
            // ORDERING(verdict): pairs with the Release store in `write`.
            let written = self.words.load_acquire(0);
            match written.wrapping_sub(self.count) {
                0 => return Ok(None),
                unread if unread > self.slots => return Err(Corrupt("it gave more verdicts than it has messages")),
                _ => self.written = written,
            }
        }
        let slot = self.next_slot();
        let word = self.words.load_acquire(slot);
        let outcome = match word & 3 {
            0 => return Err(Corrupt("a verdict is blank")),
            1 => Outcome::Ack,
            2 => Outcome::Requeue,
            _ => Outcome::Reject,
        };
        Ok(Some(Verdict { tag: word >> 3, and_earlier: word & 4 != 0, outcome }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_come_out_as_they_went_in_and_an_overrun_is_junk() {
        let (mut router, descriptor) = Verdicts::create(3, Paging::OnDemand).unwrap();
        let mut consumer = Verdicts::open(descriptor, Paging::OnDemand).unwrap();
        let verdict = |tag: u64| Verdict {
            tag,
            and_earlier: tag.is_multiple_of(2),
            outcome: [Outcome::Ack, Outcome::Requeue, Outcome::Reject][tag as usize % 3],
        };
        for first in (1..30).step_by(3) {
            (first..first + 3).for_each(|tag| consumer.write(verdict(tag)));
            (first..first + 3).for_each(|tag| assert_eq!(router.read(), Ok(Some(verdict(tag)))));
            assert_eq!(router.read(), Ok(None));
        }
        (0..5).for_each(|tag| consumer.write(verdict(tag)));
        assert!(router.read().is_err());
    }
}
