//! Latency at a fixed rate, with the schedule, pacer and stopwatch of `ringway bench latency --rate`.
//!
//! A message holds its number, and its latency counts from when that number was due.

use crate::harness::{Run, Side};
use crate::pacer::{Pacer, Step, nap};
use crate::payload::{self, LAST, warm_up};
use crate::samples::Samples;
use crate::schedule::{Schedule, parse_rate};
use crate::stopwatch::Stopwatch;
use crate::workload::{Endpoint, Reader};
use serde_json::{Value, json};
use std::sync::atomic::Ordering::SeqCst;
use std::{slice, thread};

#[inline(always)]
fn now_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it points to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

struct Sender {
    pacer: Pacer,
    origin_ns: u64,
    sent: u64,
    /// Whether another of the case's threads needs this core.
    crowded: bool,
}

impl Sender {
    /// Starts the schedule.
    fn new(run: &Run, schedule: Schedule) -> Sender {
        let (pacer, origin_ns) = (Pacer::new(schedule, 0, 1), now_ns());
        run.origin_ns().store(origin_ns, SeqCst);
        Sender { pacer, origin_ns, sent: 0, crowded: run.knobs.number_or("crowded", 0) == 1 }
    }

    /// Sends what is due, or passes a moment. Returns false after the closing message, which holds the count.
    #[inline(always)]
    fn step(&mut self, end: &mut impl Endpoint, may_sleep: bool) -> bool {
        let now = now_ns() - self.origin_ns;
        match self.pacer.step(now) {
            Step::Send(number) => {
                end.send(number);
                self.pacer.sent(now);
                self.sent += 1;
                // Messages that are due together may share a write.
                if !matches!(self.pacer.step(now), Step::Send(_)) {
                    end.flush();
                }
            }
            Step::Wait(time_ns) => match nap(time_ns).filter(|_| may_sleep) {
                Some(time) => thread::sleep(time),
                None if self.crowded => thread::yield_now(),
                None => {}
            },
            Step::Done => {
                end.send(LAST | self.sent);
                end.flush();
                return false;
            }
        }
        true
    }
}

struct Receiver {
    stopwatch: Stopwatch,
    origin_ns: u64,
    next: u64,
    received: u64,
    closed: bool,
}

impl Reader for Receiver {
    #[inline(always)]
    fn message(&mut self, payload: &[u8]) {
        let number = payload::read(payload);
        let arrived_ns = now_ns() - self.origin_ns;
        if number & LAST != 0 {
            assert_eq!(number ^ LAST, self.received, "message lost");
            self.closed = true;
            return;
        }
        // A sender that is late leaves out the rest of the warm-up.
        let skipped = self.next < number && number == self.stopwatch.schedule.first_measured;
        assert!(number == self.next || skipped, "message lost or out of order");
        (self.next, self.received) = (number + 1, self.received + 1);
        self.stopwatch.record(number, arrived_ns);
    }

    fn done(&self) -> bool {
        self.closed
    }
}

impl Receiver {
    fn figures(&self) -> Value {
        let Stopwatch { schedule, intervals, done_ns, .. } = &self.stopwatch;
        let latencies = Samples::from_iter(&Vec::from_iter(intervals.iter().map(Samples::of))).histogram();
        json!({
            "p50_ns": latencies.value_at_quantile(0.5),
            "p99_ns": latencies.value_at_quantile(0.99),
            "p999_ns": latencies.value_at_quantile(0.999),
            "max_ns": latencies.max(),
            "samples": latencies.len(),
            "achieved_rate": schedule.achieved_rate(latencies.len(), *done_ns),
            "unsent": schedule.end - schedule.first_measured - latencies.len(),
        })
    }
}

/// Waits for the sender to start the schedule, and returns when it did.
pub fn wait_for_origin(run: &Run) -> u64 {
    while run.origin_ns().load(SeqCst) == 0 {
        thread::yield_now();
    }
    run.origin_ns().load(SeqCst)
}

/// Runs one side. The one that receives returns the figures.
#[inline(never)]
pub fn play(run: &Run, side: Side, end: &mut impl Endpoint) -> Option<Value> {
    let rate = parse_rate(run.knobs.text("rate")).expect("the rate was checked");
    let schedule = Schedule::new(rate, 1, warm_up(run.duration), run.duration);
    if run.receives_on(side).is_none() {
        let mut sender = Sender::new(run, schedule);
        while sender.step(end, true) {}
        return None;
    }
    let stopwatch = Stopwatch::new(schedule);
    let sender = run.loops_back().then(|| Sender::new(run, schedule));
    let mut receiver = Receiver { stopwatch, origin_ns: wait_for_origin(run), next: 0, received: 0, closed: false };
    if let Some(mut sender) = sender {
        while sender.step(end, false) {
            // Asking costs a system call, which would make the next message late.
            if receiver.received < sender.sent && end.has_input() {
                end.poll(slice::from_mut(&mut receiver));
            }
        }
    }
    while !receiver.closed {
        end.poll(slice::from_mut(&mut receiver));
    }
    Some(receiver.figures())
}
