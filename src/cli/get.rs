//! `get`.

use super::Target;
use super::printer::{Fate, Printer};
use anyhow::{Result, ensure};
use clap::Args;

#[derive(Args)]
#[command(after_help = "It never waits, and fails if the queue has no ready message.

Examples:
  ringway get jobs
  ringway get jobs --requeue --count 10 --jsonl")]
pub struct Get {
    /// The queue
    queue: String,
    /// Print each whole message as a line of JSON, and not just its body
    #[arg(long)]
    jsonl: bool,
    /// Take up to this many messages, at most 65535
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    #[command(flatten)]
    fate: Fate,
}

impl Get {
    pub fn run(self, target: &Target) -> Result<()> {
        let mut printer = Printer::open(self.jsonl)?;
        let mut getter = target.connect()?.getter(&self.queue)?;
        for taken in 0..self.count {
            let Some(delivery) = getter.get()? else {
                ensure!(taken > 0, "queue {:?} has no ready message: `ringway consume` waits for one", self.queue);
                break;
            };
            printer.add(delivery.message());
            printer.flush()?;
            if let Some(outcome) = self.fate.verdict() {
                delivery.settle(outcome);
            }
        }
        Ok(())
    }
}
