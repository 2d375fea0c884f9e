//! The timing loops that every peer runs. `ringway bench` runs loops of the same shape on the same payload code.

use crate::fixed_rate;
use crate::harness::{Run, Shape, Side};
pub use crate::payload::{Check, fill};
use crate::payload::{LAST, START, rate, warm_up};
use hdrhistogram::Histogram;
use serde_json::{Value, json};
use std::os::fd::AsRawFd;
use std::time::Instant;

/// What a receiver does with the messages of one subscription.
pub trait Reader {
    fn message(&mut self, payload: &[u8]);
    /// Whether the last message has come.
    fn done(&self) -> bool;
}

impl Reader for Check {
    #[inline(always)]
    fn message(&mut self, payload: &[u8]) {
        Check::message(self, payload);
    }

    fn done(&self) -> bool {
        Check::done(self)
    }
}

/// One process's end of a transport.
pub trait Endpoint {
    /// Sends one message written with [`fill`], waiting for room if need be.
    fn send(&mut self, word: u64);
    /// Makes everything sent so far visible.
    fn flush(&mut self) {}
    /// Gives what has arrived on subscription `i` to `readers[i]`. May block.
    fn poll<R: Reader>(&mut self, readers: &mut [R]);
    /// Whether `poll` would return at once. Only a client that both sends and receives at a fixed rate asks.
    fn has_input(&self) -> bool {
        true
    }
    /// Background work to do while waiting for the other process.
    fn idle(&mut self) {}
}

/// Runs one side of the scenario. The side that holds the stopwatch returns the figures.
pub fn play(run: &Run, side: Side, end: &mut impl Endpoint) -> Option<Value> {
    match (run.shape, side) {
        (Shape::Latency, Side::A) => Some(ping(run, end)),
        (Shape::Latency, Side::B) => {
            pong(end);
            None
        }
        (Shape::FixedRate, _) => fixed_rate::play(run, side, end),
        (_, Side::A) => {
            produce(run, end);
            None
        }
        (_, Side::B) => Some(consume(run, end)),
    }
}

/// A sample is the time from one send to the next: one full round trip. The clock is read while
/// the message is in flight, so that reading it adds next to nothing.
#[inline(never)]
fn ping(run: &Run, end: &mut impl Endpoint) -> Value {
    let mut round_trips = Histogram::<u64>::new_with_bounds(1, 60_000_000_000, 3).unwrap();
    let mut check = [Check::default()];
    let mut previous = Instant::now();
    let from = previous + warm_up(run.duration);
    let until = from + run.duration;
    loop {
        let seq = check[0].next;
        let last = previous >= until;
        end.send(if last { seq | LAST } else { seq });
        end.flush();
        let now = Instant::now();
        if now >= from {
            round_trips.saturating_record((now - previous).as_nanos() as u64);
        }
        previous = now;
        while check[0].next == seq {
            end.poll(&mut check);
        }
        if last {
            break;
        }
    }
    let one_way = |quantile| round_trips.value_at_quantile(quantile) as f64 / 2.0;
    json!({
        "p50_ns": one_way(0.5),
        "p99_ns": one_way(0.99),
        "p999_ns": one_way(0.999),
        "mean_ns": round_trips.mean() / 2.0,
    })
}

#[inline(never)]
fn pong(end: &mut impl Endpoint) {
    let mut check = [Check::default()];
    while !check[0].done() {
        let seq = check[0].next;
        while check[0].next == seq {
            end.poll(&mut check);
        }
        end.send(seq);
        end.flush();
    }
}

#[inline(never)]
fn produce(run: &Run, end: &mut impl Endpoint) {
    let between_clock_reads = ((1 << 20) / run.len).min(4096);
    let mut seq = 1;
    for (duration, flag) in [(warm_up(run.duration), START), (run.duration, LAST)] {
        let until = Instant::now() + duration;
        while Instant::now() < until {
            for _ in 0..between_clock_reads {
                end.send(seq);
                seq += 1;
            }
        }
        end.send(seq | flag);
        seq += 1;
    }
    end.flush();
}

#[inline(never)]
fn consume(run: &Run, end: &mut impl Endpoint) -> Value {
    let mut checks = vec![Check::default(); run.subscribers()];
    let backoff = run.knobs.number_or("backoff", 0);
    while !checks.iter().all(Check::done) {
        let before = checks[0].next;
        end.poll(&mut checks);
        // A consumer on the producer's heels steals the cache lines it is still writing.
        if checks[0].next - before < 16 {
            pause(backoff);
        }
    }
    let rate = rate(&checks).unwrap();
    json!({ "deliveries_per_s": rate.round(), "gb_per_s": rate * run.len as f64 / 1e9 })
}

#[inline(always)]
pub fn pause(times: usize) {
    for _ in 0..times {
        std::hint::spin_loop();
    }
}

pub fn is_readable(socket: &impl AsRawFd) -> bool {
    let mut wanted = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it points to the one entry that the count promises.
    unsafe { libc::poll(&mut wanted, 1, 0) > 0 }
}
