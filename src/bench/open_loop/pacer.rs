//! Tells a publisher what is due, and lets it catch up. `benches/peers` runs this same code for every peer.

use super::samples;
use super::schedule::Schedule;
use hdrhistogram::Histogram;
use std::time::Duration;

/// A sleep ends this long before a message is due, as waking can take much of that.
const WAKE_EARLY_NS: u64 = 2_000_000;
/// A publisher that cannot keep up gets as long again as the run, and at least this.
const MIN_OVERTIME_NS: u64 = 2_000_000_000;

/// What a publisher does next.
pub enum Step {
    /// The message with this number is due.
    Send(u64),
    /// Nothing is due for this many nanoseconds.
    Wait(u64),
    Done,
}

/// Its times count from the start of the warm-up.
pub struct Pacer {
    schedule: Schedule,
    publishers: u64,
    /// How late each measured message's publishing began.
    pub lag: Histogram<u64>,
    /// The next message's number, and its time.
    next: u64,
    due_ns: u64,
    warm_up_ns: u64,
    end_ns: u64,
    give_up_ns: u64,
}

impl Pacer {
    /// For the publisher with this `index`, of several that take turns.
    pub fn new(schedule: Schedule, index: u64, publishers: u64) -> Pacer {
        let mut pacer = Pacer {
            schedule,
            publishers,
            lag: samples::histogram(),
            next: 0,
            due_ns: 0,
            warm_up_ns: schedule.warm_up_ns(),
            end_ns: schedule.end_ns(),
            give_up_ns: schedule.end_ns() + schedule.measured_ns().max(MIN_OVERTIME_NS),
        };
        pacer.go_to(index);
        pacer
    }

    #[inline(always)]
    fn go_to(&mut self, number: u64) {
        self.next = number;
        self.due_ns = if number < self.schedule.end { self.schedule.due_ns(number) } else { self.end_ns };
    }

    #[inline(always)]
    pub fn step(&self, now_ns: u64) -> Step {
        if now_ns < self.due_ns {
            Step::Wait(self.due_ns - now_ns)
        } else if self.next >= self.schedule.end || (now_ns > self.give_up_ns && !self.lag.is_empty()) {
            Step::Done
        } else {
            Step::Send(self.next)
        }
    }

    /// Goes on to the next message. `now_ns` is the time for which `step` said to send.
    #[inline(always)]
    pub fn sent(&mut self, now_ns: u64) {
        let (first_measured, mut stride) = (self.schedule.first_measured, self.publishers);
        if self.next >= first_measured {
            self.lag.saturating_record(now_ns - self.due_ns);
        } else if now_ns > self.warm_up_ns {
            // What is left of the warm-up would delay the measured messages.
            stride = (first_measured - self.next).next_multiple_of(stride);
        }
        self.go_to(self.next + stride);
    }
}

/// The part of a wait that can be slept. The rest is spun or yielded.
#[inline(always)]
pub fn nap(wait_ns: u64) -> Option<Duration> {
    wait_ns.checked_sub(WAKE_EARLY_NS).map(Duration::from_nanos)
}
