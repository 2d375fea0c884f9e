//! `consume`.

use super::Target;
use super::json_line::Line;
use super::output::{Stdout, counted, escape};
use super::values;
use anyhow::{Result, ensure};
use clap::Args;
use ringway_ipc::{Connection, Consumer, Message};
use std::time::{Duration, Instant};

/// Enough to make a write cheap, and few enough that the router refills the ring meanwhile.
const MESSAGES_PER_WRITE: u64 = 1024;
/// How often `--drain` looks whether other consumers have emptied the queue.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(after_help = "A message leaves the queue only once it has been written out.

Examples:
  ringway consume errors
  ringway consume errors --count 1 --timeout 5
  ringway consume errors --jsonl --drain > errors.jsonl")]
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
    /// Exit once no message has come for this long. It is a failure if --count is not yet reached
    #[arg(long, value_name = "SECONDS", default_value = "none", value_parser = values::timeout)]
    timeout: Duration,
}

impl Consume {
    pub fn run(self, target: &Target) -> Result<()> {
        let mut stdout = Stdout::open()?;
        let on_terminal = stdout.is_terminal();
        let connection = target.connect()?;
        let mut consumer = connection.consume(&self.queue)?;
        let mut text = Vec::new();
        let mut written = 0;
        while self.count != Some(written) {
            let wanted = self.count.map_or(u64::MAX, |count| count - written).min(MESSAGES_PER_WRITE);
            let mut formatted = Ok(());
            text.clear();
            let received = consumer.try_recv_many(wanted as usize, |message| {
                if formatted.is_ok() {
                    formatted = self.format(message, on_terminal, &mut text);
                }
            })?;
            // A receive would settle these messages, so an error must leave without another.
            formatted?;
            stdout.write(&text)?;
            consumer.ack();
            written += received as u64;
            if received == 0 && !self.wait_for_more(&connection, &mut consumer, written)? {
                break;
            }
        }
        Ok(())
    }

    fn format(&self, message: Message<'_>, on_terminal: bool, text: &mut Vec<u8>) -> Result<()> {
        let start = text.len();
        if self.jsonl {
            serde_json::to_writer(&mut *text, &Line::of(message))?;
        } else {
            text.extend_from_slice(message.body());
        }
        if on_terminal {
            let raw = text.split_off(start);
            text.extend_from_slice(escape(&String::from_utf8_lossy(&raw)).as_bytes());
        }
        text.push(b'\n');
        Ok(())
    }

    /// Returns false when it is time to exit.
    fn wait_for_more(&self, connection: &Connection, consumer: &mut Consumer, written: u64) -> Result<bool> {
        let began = Instant::now();
        let interval = if self.drain { DRAIN_CHECK_INTERVAL } else { Duration::MAX };
        loop {
            // In this order, because the last of the backlog may just have moved into the ring.
            if self.drain && connection.queue(&self.queue)?.counts.ready == 0 {
                return Ok(consumer.wait(Duration::ZERO)?);
            }
            if consumer.wait(self.timeout.saturating_sub(began.elapsed()).min(interval))? {
                return Ok(true);
            }
            if began.elapsed() >= self.timeout {
                ensure!(
                    self.count.is_none(),
                    "timed out after {}: raise --timeout, or check the bindings with `ringway explain`",
                    counted(written, "message")
                );
                return Ok(false);
            }
        }
    }
}
