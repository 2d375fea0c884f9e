//! Whether to [disown](ringway_ipc::shm::ring::Reader::disown_lines) the lines that one publisher's frames were in.
//!
//! It spends the router's time to save the publisher's, so it is left out while the publisher waits for the router.
//! With large frames it can also cost the publisher: it gains a third between cores that share no cache, and loses as
//! much between cores that do. Nothing tells which they are, so both ways are tried now and then.

use ringway_ipc::shm::ring::LARGE_FRAME_BYTES;
use ringway_ipc::shm::signals::Signals;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Seeing whether the publisher has stalled is a cache miss.
const BYTES_PER_LOOK: usize = 256 << 10;
/// A few laps. A change takes one to show.
const BYTES_PER_SPELL: usize = 8 << 20;
const SPELLS_PER_TRIAL: u32 = 32;

#[derive(Default)]
pub struct Disowning {
    unlooked_bytes: usize,
    /// The publisher's word for its stalls as it was last seen, and whether it had changed.
    stalls: u64,
    has_stalled: bool,
    trial: Trial,
}

impl Disowning {
    /// For a batch of `messages` in `bytes`.
    #[inline(always)]
    pub fn pays(&mut self, messages: u64, bytes: usize, signals: &Signals) -> bool {
        if bytes >= LARGE_FRAME_BYTES * messages.max(1) as usize {
            return self.trial.advance(bytes, Instant::now);
        }
        self.unlooked_bytes += bytes;
        if self.unlooked_bytes >= BYTES_PER_LOOK {
            let stalls = signals.stalls.0.load(Relaxed);
            (self.has_stalled, self.stalls, self.unlooked_bytes) = (stalls != self.stalls, stalls, 0);
        }
        !self.has_stalled
    }
}

/// Times spells of so many bytes. It switches after the second, and switches back if the fourth is slower than that was.
#[derive(Default)]
struct Trial {
    is_on: bool,
    bytes: usize,
    spell: u32,
    began: Option<Instant>,
    time_to_beat: Duration,
}

impl Trial {
    #[inline(always)]
    fn advance(&mut self, bytes: usize, now: impl FnOnce() -> Instant) -> bool {
        self.bytes += bytes;
        if self.bytes >= BYTES_PER_SPELL {
            let now = now();
            let took = now - self.began.replace(now).unwrap_or(now);
            (self.bytes, self.spell) = (0, (self.spell + 1) % SPELLS_PER_TRIAL);
            match self.spell {
                2 => (self.is_on, self.time_to_beat) = (!self.is_on, took),
                4 => self.is_on ^= took > self.time_to_beat,
                _ => {}
            }
        }
        self.is_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_mostly_keeps_to_whichever_way_is_quicker_now() {
        let (mut trial, mut now) = (Trial::default(), Instant::now());
        for quicker in [true, false, true] {
            let ways = (0..10 * SPELLS_PER_TRIAL).map(|_| {
                now += Duration::from_millis(if trial.is_on == quicker { 3 } else { 4 });
                trial.advance(BYTES_PER_SPELL, || now)
            });
            assert!(ways.filter(|&way| way == quicker).count() >= 9 * SPELLS_PER_TRIAL as usize);
        }
    }
}
