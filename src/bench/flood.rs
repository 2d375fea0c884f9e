//! The throughput of a crowd: every publisher sends as fast as it can.

use super::crowd::{Crowd, Outgoing, Sink, Source, Tally};
use super::machine::{Conditions, now_ns};
use super::peer::Role;
use super::report::Measured;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Times count from the start of the warm-up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flood {
    warm_up_ns: u64,
    end_ns: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Drained {
    queues: Vec<(String, Tally)>,
    /// Those after the warm-up, and when the last came.
    deliveries: u64,
    done_ns: u64,
}

impl Flood {
    pub fn new(warm_up: Duration, measured: Duration) -> Flood {
        Flood { warm_up_ns: warm_up.as_nanos() as u64, end_ns: (warm_up + measured).as_nanos() as u64 }
    }

    /// The time to drain a backlog counts, so the rate is one that the consumers can keep up.
    pub fn measure(self, crowd: &Crowd<'_>) -> Result<(Measured, Conditions)> {
        let combine = |_, sent: &[Vec<Tally>], drained: &[Drained]| {
            crowd.check(sent.iter(), drained.iter().flat_map(|drained| &drained.queues))?;
            let deliveries: u64 = drained.iter().map(|drained| drained.deliveries).sum();
            let done_ns = drained.iter().map(|drained| drained.done_ns).fold(self.end_ns, u64::max);
            let deliveries_per_s = deliveries as f64 * 1e9 / (done_ns - self.warm_up_ns) as f64;
            Ok(Measured::Throughput { deliveries_per_s, further: Vec::new() })
        };
        crowd.run(|nth| Role::Pour(self, crowd.outgoing(nth)), |nth| Role::Drain(self, crowd.incoming(nth)), combine)
    }

    pub fn pour(self, mut source: Source, outgoing: &Outgoing, origin_ns: u64) -> Result<Vec<Tally>> {
        let between_clock_reads = ((1 << 16) / outgoing.size).max(1);
        let (mut numbers, mut over) = ((outgoing.index..).step_by(outgoing.publishers as usize), false);
        while !over {
            over = now_ns() >= origin_ns + self.end_ns;
            numbers.by_ref().take(between_clock_reads).try_for_each(|number| source.send(number))?;
        }
        source.close()?;
        source.finish()
    }

    pub fn drain(self, mut sink: Sink, origin_ns: u64) -> Result<Drained> {
        let (mut deliveries, mut done_ns) = (0, 0);
        while sink.is_open() {
            let mut arrived = 0;
            if !sink.poll(|_| arrived += 1)? {
                sink.wait_for_more(Duration::ZERO)?;
                continue;
            }
            done_ns = now_ns().saturating_sub(origin_ns);
            if done_ns > self.warm_up_ns {
                deliveries += arrived;
            }
        }
        Ok(Drained { queues: sink.tallies(), deliveries, done_ns })
    }
}
