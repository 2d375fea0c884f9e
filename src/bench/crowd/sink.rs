//! One of a crowd's consumers.

use super::Tally;
use crate::bench::payload::{self, LAST};
use anyhow::{Result, ensure};
use ringway_ipc::{Connection, Consumer};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The most that one queue is read before the next gets its turn.
const MESSAGES_PER_POLL: usize = 64;
/// How long a consumer waits for a publisher that may have died.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Incoming {
    pub publishers: usize,
    /// Each queue, and the number of groups that reach it.
    pub queues: Vec<(String, usize)>,
}

/// What one queue has delivered.
struct Stream {
    tally: Tally,
    /// For each publisher, the lowest number that can come next.
    lowest: Vec<u64>,
    closings_left: usize,
}

impl Stream {
    /// Returns false for a closing message.
    #[inline(always)]
    fn check(&mut self, word: u64) -> bool {
        if word == LAST {
            self.closings_left = self.closings_left.checked_sub(1).expect("message repeated");
            return false;
        }
        // The usual case needs no division.
        let publisher = if self.lowest.len() == 1 { 0 } else { word as usize % self.lowest.len() };
        assert!(word >= self.lowest[publisher], "message repeated or out of order");
        self.lowest[publisher] = word + 1;
        self.tally.add(word);
        true
    }
}

pub struct Sink {
    consumers: Vec<Consumer>,
    streams: Vec<Stream>,
}

impl Sink {
    pub fn new(connection: &Connection, Incoming { publishers, queues }: &Incoming) -> Result<Sink> {
        let stream = |groups| Stream {
            tally: Tally::default(),
            lowest: vec![0; *publishers],
            closings_left: groups * publishers,
        };
        Ok(Sink {
            consumers: ringway_ipc::Result::from_iter(queues.iter().map(|(queue, _)| connection.consume(queue)))?,
            streams: queues.iter().map(|&(_, groups)| stream(groups)).collect(),
        })
    }

    /// Checks what has come, and gives each message's number to `arrived`. Returns whether there was anything.
    #[inline(always)]
    pub fn poll(&mut self, mut arrived: impl FnMut(u64)) -> Result<bool> {
        let mut received = 0;
        for (consumer, stream) in self.consumers.iter_mut().zip(&mut self.streams) {
            received += consumer.try_recv_many(MESSAGES_PER_POLL, |message| {
                let word = payload::read(message.body());
                if stream.check(word) {
                    arrived(word);
                }
            })?;
        }
        Ok(received > 0)
    }

    /// Returns whether a message came in time.
    #[inline(always)]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(ringway_ipc::wait_any(&mut self.consumers, timeout)?.is_some())
    }

    /// Fails if nothing comes for far more than `longest_gap`.
    #[inline(always)]
    pub fn wait_for_more(&mut self, longest_gap: Duration) -> Result<()> {
        ensure!(self.wait(longest_gap + PATIENCE)?, "the last message never came");
        Ok(())
    }

    /// Whether a publisher has yet to close a queue.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.streams.iter().any(|stream| stream.closings_left > 0)
    }

    pub fn tallies(&self) -> Vec<(String, Tally)> {
        let queues = self.consumers.iter().zip(&self.streams);
        queues.map(|(consumer, stream)| (consumer.queue().into(), stream.tally)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_publisher_has_its_own_order() {
        let mut stream = Stream { tally: Tally::default(), lowest: vec![0; 2], closings_left: 2 };
        assert!([1, 5, 0, 2].into_iter().all(|word| stream.check(word)) && stream.tally.count == 4);
        assert!(std::panic::catch_unwind(move || stream.check(3)).is_err());
    }
}
