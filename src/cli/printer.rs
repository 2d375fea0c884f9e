//! Writing received messages to stdout, and what becomes of them afterwards.

use super::json_line::Line;
use super::output::{Stdout, counted, escape, warn};
use anyhow::Result;
use clap::Args;
use ringway_ipc::{Message, Outcome};
use std::time::{Duration, Instant};

/// A slow reader of a quick queue misses something before every message.
const MISSED_REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args, Clone, Copy)]
pub struct Fate {
    /// Leave the messages in the queue. They go back on exit, flagged as redelivered
    #[arg(long, conflicts_with = "reject")]
    pub requeue: bool,
    /// Reject the messages, so that they go to the queue's dead-letter exchange if it has one
    #[arg(long)]
    pub reject: bool,
}

impl Fate {
    /// The verdict on what has been written out. What is to be requeued gets none, or it would come again at once.
    pub fn verdict(self) -> Option<Outcome> {
        (!self.requeue).then_some(if self.reject { Outcome::Reject } else { Outcome::Ack })
    }
}

/// Gathers messages, and writes them together.
pub struct Printer {
    stdout: Stdout,
    jsonl: bool,
    on_terminal: bool,
    text: Vec<u8>,
    formatted: serde_json::Result<()>,
    unreported_missed: u64,
    next_report: Instant,
}

impl Printer {
    pub fn open(jsonl: bool) -> Result<Printer> {
        let stdout = Stdout::open()?;
        Ok(Printer {
            on_terminal: stdout.is_terminal(),
            stdout,
            jsonl,
            text: Vec::new(),
            formatted: Ok(()),
            unreported_missed: 0,
            next_report: Instant::now(),
        })
    }

    pub fn add(&mut self, message: Message<'_>) {
        let start = self.text.len();
        if !self.jsonl {
            self.text.extend_from_slice(message.body());
        } else if self.formatted.is_ok() {
            self.formatted = serde_json::to_writer(&mut self.text, &Line::of(message));
        }
        if self.on_terminal {
            let raw = self.text.split_off(start);
            self.text.extend_from_slice(escape(&String::from_utf8_lossy(&raw)).as_bytes());
        }
        self.text.push(b'\n');
        self.unreported_missed += message.missed();
    }

    /// Once this succeeds, all that was added is written out.
    pub fn flush(&mut self) -> Result<()> {
        std::mem::replace(&mut self.formatted, Ok(()))?;
        self.stdout.write(&self.text)?;
        self.text.clear();
        if self.report_due_in().is_zero() {
            self.report_missed();
        }
        Ok(())
    }

    /// How long it is until a flush has missed messages to report.
    pub fn report_due_in(&self) -> Duration {
        match self.unreported_missed {
            0 => Duration::MAX,
            _ => self.next_report.saturating_duration_since(Instant::now()),
        }
    }

    fn report_missed(&mut self) {
        if let missed @ 1.. = std::mem::take(&mut self.unreported_missed) {
            warn(format_args!("missed {}, as the queue keeps only the newest", counted(missed, "message")));
            self.next_report = Instant::now() + MISSED_REPORT_INTERVAL;
        }
    }
}

impl Drop for Printer {
    fn drop(&mut self) {
        self.report_missed();
    }
}
