//! Keeping off a busy publisher's heels.
//!
//! A reader that polls the line that a writer is filling takes that line away from it, and the two
//! then move one message for each crossing between their cores. So a router that has caught up with
//! a stream leaves that ring alone for a moment. The rest starts short, and grows only for as long as
//! the stream stays dense: a lone message is never delayed, and a short burst hardly.

use std::time::{Duration, Instant};

const FIRST_REST_NANOS: u32 = 500;
const LONGEST_REST_NANOS: u32 = 16_000;
/// A stream slower than one message in this long loses nothing by being polled closely.
const DENSE_NANOS_PER_MESSAGE: u32 = 200;

/// When to poll one ring next.
#[derive(Default)]
pub struct Pace {
    rest_nanos: u32,
    until: Option<Instant>,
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

    /// Notes that a poll found `messages`, and then no more.
    #[inline(always)]
    pub fn caught_up(&mut self, messages: u64) {
        if messages < 2.max(self.rest_nanos / DENSE_NANOS_PER_MESSAGE).into() {
            self.rest_nanos = 0;
            return;
        }
        self.rest_nanos = (2 * self.rest_nanos).clamp(FIRST_REST_NANOS, LONGEST_REST_NANOS);
        self.until = Some(Instant::now() + Duration::from_nanos(self.rest_nanos.into()));
    }
}
