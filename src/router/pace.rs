//! How a router keeps in step with one publisher: when it polls, and how much it takes.
//!
//! A reader that polls the line that a writer is filling takes that line away from it, and the two
//! then move one message for each crossing between their cores. So a router that has caught up with
//! a stream leaves that ring alone for a moment. The rest starts short, and grows only for as long as
//! the stream stays dense: a lone message is never delayed, and a short burst hardly.

use super::BATCH_BYTES;
use std::time::{Duration, Instant};

const FIRST_REST_NANOS: u32 = 500;
const LONGEST_REST_NANOS: u32 = 16_000;
/// A stream slower than one message in this long loses nothing by being polled closely.
const DENSE_NANOS_PER_MESSAGE: u32 = 200;

/// About the most that a batch may come to in all its queues together. Consumers on the router's core get their turn
/// after this much, while it is still in the cache and before their rings are full.
pub const SPREAD_BYTES: usize = 3 << 20;
const MIN_BATCH_BYTES: usize = 512;

pub struct Pace {
    pub batch_bytes: usize,
    /// Since the ring was last found empty.
    messages: u64,
    rest_nanos: u32,
    until: Option<Instant>,
}

impl Default for Pace {
    fn default() -> Pace {
        Pace { batch_bytes: BATCH_BYTES, messages: 0, rest_nanos: 0, until: None }
    }
}

impl Pace {
    /// Whether the ring should be left alone for now.
    #[inline(always)]
    pub fn is_resting(&mut self) -> bool {
        if self.until.is_some_and(|until| Instant::now() < until) {
            return true;
        }
        self.until = None;
        false
    }

    /// Notes a message that was routed by itself, and may be the first of a stream.
    #[inline(always)]
    pub fn note_first(&mut self) {
        (self.messages, self.rest_nanos) = (1, 0);
    }

    #[inline(always)]
    pub fn note_silence(&mut self) {
        self.messages = 0;
    }

    /// Notes a batch of `messages` in `bytes`. Those of them that had several queues came to `spread_bytes` there.
    #[inline(always)]
    pub fn note_batch(&mut self, messages: u64, bytes: usize, spread_bytes: usize) {
        self.messages += messages;
        if bytes < self.batch_bytes {
            self.caught_up();
        }
        self.batch_bytes = match spread_bytes {
            0 => BATCH_BYTES,
            _ => (SPREAD_BYTES * bytes / spread_bytes).clamp(MIN_BATCH_BYTES, BATCH_BYTES),
        };
    }

    #[inline(always)]
    fn caught_up(&mut self) {
        let messages = std::mem::take(&mut self.messages);
        if messages < 2.max(self.rest_nanos / DENSE_NANOS_PER_MESSAGE).into() {
            self.rest_nanos = 0;
            return;
        }
        self.rest_nanos = (2 * self.rest_nanos).clamp(FIRST_REST_NANOS, LONGEST_REST_NANOS);
        self.until = Some(Instant::now() + Duration::from_nanos(self.rest_nanos.into()));
    }
}
