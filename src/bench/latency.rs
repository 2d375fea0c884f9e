//! One message in flight, timed from each send to the next.

use super::payload::{Check, LAST};
use super::sources::send;
use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use ringway_ipc::{Connection, Consumer, Publisher, Route};
use std::time::{Duration, Instant};

/// The queue that the timing side reads, and the one that the echoing side reads.
pub const QUEUES: [&str; 2] = ["bench-ping", "bench-pong"];
/// How long one side waits for another that may have died.
const PATIENCE: Duration = Duration::from_secs(60);

/// One process's end of a ping-pong.
pub struct Player {
    publisher: Publisher,
    route: Route,
    consumer: Consumer,
    check: Check,
    size: usize,
}

impl Player {
    pub fn new(connection: &Connection, from_queue: &str, to_queue: &str, size: usize) -> Result<Player> {
        let (publisher, route) = (connection.publisher()?, connection.prepare("", to_queue)?);
        Ok(Player { publisher, route, consumer: connection.consume(from_queue)?, check: Check::default(), size })
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<()> {
        let delivery = self.consumer.recv_timeout(PATIENCE)?.context("the other side stopped early")?;
        self.check.message(delivery.body());
        Ok(())
    }

    /// Returns the round trips, in nanoseconds. The clock is read while the message is in flight,
    /// so that reading it adds next to nothing.
    #[inline(never)]
    pub fn ping(&mut self, warm_up: Duration, duration: Duration) -> Result<Histogram<u64>> {
        let mut round_trips = Histogram::new_with_max(2 * PATIENCE.as_nanos() as u64, 3)?;
        let mut previous = Instant::now();
        let from = previous + warm_up;
        let until = from + duration;
        while !self.check.done() {
            let flag = if previous >= until { LAST } else { 0 };
            send(&mut self.publisher, &self.route, self.size, self.check.next | flag)?;
            let now = Instant::now();
            if now >= from {
                round_trips.saturating_record((now - previous).as_nanos() as u64);
            }
            previous = now;
            self.receive()?;
        }
        Ok(round_trips)
    }

    /// Answers every message, up to the last.
    #[inline(never)]
    pub fn pong(&mut self) -> Result<()> {
        while !self.check.done() {
            self.receive()?;
            let flag = if self.check.done() { LAST } else { 0 };
            send(&mut self.publisher, &self.route, self.size, (self.check.next - 1) | flag)?;
            self.publisher.turn();
        }
        Ok(())
    }
}
