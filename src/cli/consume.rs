//! `consume`.

use super::Target;
use super::output::counted;
use super::printer::{Fate, Printer};
use super::values;
use anyhow::{Result, bail, ensure};
use clap::Args;
use ringway_ipc::{Connection, ConsumeOptions, Consumer, ExplicitConsumer, Outcome};
use std::time::{Duration, Instant};

/// Enough to make a write cheap, and few enough that the router refills the ring meanwhile.
const MESSAGES_PER_WRITE: u64 = 1024;
/// A `--count` up to this is also the prefetch, which leaves the rest to other consumers and to the queue's rules.
const SMALL_COUNT: u64 = 32;
/// `--drain` asks whether the queue is empty once the ring has not been refilled for this long.
const FIRST_DRAIN_CHECK: Duration = Duration::from_millis(1);
/// It then asks again this often, as the messages may expire or go to other consumers.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(after_help = "A message leaves the queue only once it has been written out.

Examples:
  ringway consume errors
  ringway consume errors --count 1 --timeout 5
  ringway consume errors --jsonl --drain > errors.jsonl
  ringway consume errors --drain --requeue")]
pub struct Consume {
    /// The queue
    queue: String,
    /// Print each whole message as a line of JSON, and not just its body
    #[arg(long)]
    jsonl: bool,
    /// Exit after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit once the queue is empty
    #[arg(long)]
    drain: bool,
    /// Exit once no message has come for this long. It is a failure if --count or --drain is not yet reached
    #[arg(long, value_name = "SECONDS", default_value = "none", value_parser = values::timeout)]
    timeout: Duration,
    #[command(flatten)]
    fate: Fate,
    /// Hold at most this many unsettled messages, up to 65535
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: Option<u16>,
    /// Be the queue's only consumer
    #[arg(long)]
    exclusive: bool,
    /// Consumers of a higher priority get every message that they have room for
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    priority: i32,
}

enum Source {
    InOrder(Consumer),
    /// With the verdict on what is written out, or none if that is held until the end.
    Explicit(ExplicitConsumer, Option<Outcome>),
}

impl Source {
    /// Writes out the messages that are there, up to `max`, then settles them. Returns their number.
    fn print(&mut self, max: usize, printer: &mut Printer) -> Result<usize> {
        // Another receive may settle these messages, so an error must leave without one.
        match self {
            Source::InOrder(consumer) => {
                let count = consumer.try_recv_many(max, |message| printer.add(message))?;
                printer.flush()?;
                consumer.ack();
                Ok(count)
            }
            Source::Explicit(consumer, verdict) => {
                let mut last = None;
                let count = consumer.try_recv_many(max, |delivery| {
                    printer.add(delivery.message());
                    last = Some(delivery.tag());
                })?;
                printer.flush()?;
                if let Some((tag, outcome)) = last.zip(*verdict) {
                    consumer.settle_through(tag, outcome)?;
                }
                Ok(count)
            }
        }
    }

    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        Ok(match self {
            Source::InOrder(consumer) => consumer.wait(timeout)?,
            Source::Explicit(consumer, _) => consumer.wait(timeout)?,
        })
    }
}

impl Consume {
    pub fn run(self, target: &Target) -> Result<()> {
        let mut printer = Printer::open(self.jsonl)?;
        let connection = target.connect()?;
        ensure!(
            !(self.fate.requeue && connection.queue(&self.queue)?.queue.auto_delete),
            "queue {:?} is auto-delete, and would go with its last consumer: look with `ringway get --requeue`",
            self.queue
        );
        let options = ConsumeOptions { prefetch: self.prefetch(), exclusive: self.exclusive, priority: self.priority };
        let mut source = match self.fate.verdict() {
            Some(Outcome::Ack) => Source::InOrder(connection.consume_with(&self.queue, options)?),
            verdict => Source::Explicit(connection.consume_explicit(&self.queue, options)?, verdict),
        };
        let mut written = 0;
        while self.count != Some(written) {
            if self.fate.requeue && options.prefetch.map(u64::from) == Some(written) {
                ensure!(
                    self.drain && self.ready(&connection)? == 0,
                    "stopped after {}, as --requeue holds them all and the prefetch allows no more: give a --count",
                    counted(written, "message")
                );
                break;
            }
            let wanted = self.count.map_or(u64::MAX, |count| count - written).min(MESSAGES_PER_WRITE);
            let printed = source.print(wanted as usize, &mut printer)?;
            written += printed as u64;
            if printed == 0 && !self.wait_for_more(&connection, &mut source, &mut printer, written)? {
                break;
            }
        }
        Ok(())
    }

    fn prefetch(&self) -> Option<u16> {
        let needed = match self.count {
            count if self.fate.requeue => Some(count.unwrap_or(u64::MAX)),
            count => count.filter(|&count| count <= SMALL_COUNT),
        };
        self.prefetch.or(needed.map(|count| count.clamp(1, u16::MAX.into()) as u16))
    }

    /// The messages that no consumer has yet, in memory or on disk.
    fn ready(&self, connection: &Connection) -> Result<u64> {
        Ok(connection.queue(&self.queue)?.counts.ready)
    }

    /// Returns false when it is time to exit.
    fn wait_for_more(
        &self,
        connection: &Connection,
        source: &mut Source,
        printer: &mut Printer,
        written: u64,
    ) -> Result<bool> {
        let began = Instant::now();
        let mut interval = if self.drain { FIRST_DRAIN_CHECK } else { Duration::MAX };
        loop {
            if source.wait(self.timeout.saturating_sub(began.elapsed()).min(interval).min(printer.report_due_in()))? {
                return Ok(true);
            }
            printer.flush()?;
            // In this order, because the last of the backlog may just have moved into the ring.
            if self.drain && self.ready(connection)? == 0 {
                return source.wait(Duration::ZERO);
            }
            if began.elapsed() >= self.timeout {
                let remedy = match (self.drain, self.count) {
                    (true, _) => "see in `ringway list consumers` who gets the rest",
                    (false, Some(_)) => "check the bindings with `ringway explain`",
                    (false, None) => return Ok(false),
                };
                bail!("timed out after {}: raise --timeout, or {remedy}", counted(written, "message"));
            }
            interval = interval.max(DRAIN_CHECK_INTERVAL);
        }
    }
}
