//! Competing consumers, each a process that acknowledges every message by itself.

use super::machine::now_ns;
use super::payload::{self, LAST, START};
use anyhow::{Context, Result, ensure};
use ringway_ipc::ExplicitConsumer;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What one worker saw. Each mark is a sequence number and the time on the clock that all processes share.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    count: u64,
    sum: u64,
    latest: u64,
    start: Option<(u64, Duration)>,
    end: Option<(u64, Duration)>,
}

impl Tally {
    #[inline(always)]
    fn add(&mut self, word: u64) {
        let sequence = word & !(START | LAST);
        assert!(sequence > self.latest, "message repeated or out of order");
        (self.count, self.sum, self.latest) = (self.count + 1, self.sum.wrapping_add(sequence), sequence);
        if sequence != word {
            let mark = Some((sequence, Duration::from_nanos(now_ns())));
            *if word & START != 0 { &mut self.start } else { &mut self.end } = mark;
        }
    }
}

/// Works until it has had one of the last messages, of which there is one for each worker.
#[inline(never)]
pub fn work(consumer: &mut ExplicitConsumer) -> ringway_ipc::Result<Tally> {
    let mut tally = Tally::default();
    while tally.end.is_none() {
        let delivery = consumer.recv()?;
        tally.add(payload::read(delivery.body()));
        delivery.ack();
    }
    Ok(tally)
}

/// The messages a second, having checked that the workers had each one once between them.
pub fn rate(tallies: &[Tally]) -> Result<f64> {
    let (first, from) = tallies.iter().find_map(|tally| tally.start).context("no worker saw the start of the run")?;
    let ends = || tallies.iter().filter_map(|tally| tally.end);
    let (last, until) = ends().map(|end| end.0).max().zip(ends().map(|end| end.1).max()).context("no worker ended")?;
    let seen = tallies.iter().fold((0, 0u64), |(count, sum), tally| (count + tally.count, sum.wrapping_add(tally.sum)));
    ensure!(seen == (last, (u128::from(last) * u128::from(last + 1) / 2) as u64), "a message was lost or repeated");
    Ok((last - first) as f64 / (until - from).as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_two_workers_had_does_not_make_up_for_one_that_none_had() {
        let tallies = |words: [&[u64]; 2]| {
            words.map(|words| {
                let mut tally = Tally::default();
                words.iter().for_each(|&word| tally.add(word));
                tally
            })
        };
        assert!(rate(&tallies([&[1 | START, 3, 4 | LAST], &[2, 5 | LAST]])).is_ok());
        assert!(rate(&tallies([&[1 | START, 3, 4 | LAST], &[3, 5 | LAST]])).is_err());
    }
}
