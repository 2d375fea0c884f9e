//! A publisher that keeps to a schedule, and catches up when it has been held back.

use super::Schedule;
use super::pacer::{Pacer, Step, nap};
use crate::bench::crowd::{Outgoing, Source, Tally};
use crate::bench::machine::now_ns;
use crate::bench::samples::Samples;
use anyhow::Result;
use ringway_ipc::Connection;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Sending {
    pub schedule: Schedule,
    pub outgoing: Outgoing,
    /// Whether to yield, and not spin, until a message is due.
    pub crowded: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub groups: Vec<Tally>,
    /// How late each measured message's publishing began.
    pub lag: Samples,
}

pub struct Sender {
    source: Source,
    pacer: Pacer,
    crowded: bool,
}

impl Sender {
    pub fn new(connection: &Connection, Sending { schedule, outgoing, crowded }: Sending) -> Result<Sender> {
        let pacer = Pacer::new(schedule, outgoing.index, outgoing.publishers);
        Ok(Sender { source: Source::new(connection, &outgoing)?, pacer, crowded })
    }

    /// Takes the step that is due, and returns it. After `Done`, only `finish` may be called.
    #[inline(always)]
    pub fn step(&mut self, origin_ns: u64) -> Result<Step> {
        let now = now_ns();
        let Some(now) = now.checked_sub(origin_ns) else { return Ok(Step::Wait(origin_ns - now)) };
        let step = self.pacer.step(now);
        match step {
            Step::Send(number) => {
                self.source.send(number)?;
                self.pacer.sent(now);
            }
            Step::Wait(_) => {}
            Step::Done => self.source.close()?,
        }
        Ok(step)
    }

    /// Passes some of `time_ns`. If that is long, it does so by `sleep`.
    #[inline(always)]
    pub fn idle(&self, time_ns: u64, sleep: impl FnOnce(Duration) -> Result<()>) -> Result<()> {
        if let Some(time) = nap(time_ns) {
            return sleep(time);
        }
        if self.crowded {
            std::thread::yield_now();
        }
        Ok(())
    }

    pub fn run(mut self, origin_ns: u64) -> Result<Sent> {
        loop {
            match self.step(origin_ns)? {
                Step::Send(_) => {}
                Step::Wait(time_ns) => self.idle(time_ns, |time| {
                    std::thread::sleep(time);
                    Ok(())
                })?,
                Step::Done => return self.finish(),
            }
        }
    }

    pub fn finish(self) -> Result<Sent> {
        Ok(Sent { groups: self.source.finish()?, lag: Samples::of(&self.pacer.lag) })
    }
}
