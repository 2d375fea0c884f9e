//! `request`.

use super::Target;
use super::content::Content;
use super::printer::Printer;
use super::values;
use anyhow::{Result, bail, ensure};
use clap::Args;
use ringway_ipc::{Envelope, Error};
use std::time::Duration;

#[derive(Args)]
#[command(
    after_help = "The server publishes its reply to the exchange '', with the request's reply_to as the key, and \
with its correlation_id.

Example:
  ringway request '' shout 'hello' --timeout 2"
)]
pub struct Request {
    /// The exchange, or '' to send to the queue that the key names
    exchange: String,
    /// The routing key
    key: String,
    #[command(flatten)]
    content: Content,
    /// Print the whole reply as a line of JSON, and not just its body
    #[arg(long)]
    jsonl: bool,
    /// Fail if no reply has come after this long, or `none`
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = values::timeout)]
    timeout: Duration,
}

impl Request {
    pub fn run(self, target: &Target) -> Result<()> {
        let Request { exchange, key, content, jsonl, timeout } = self;
        let mut printer = Printer::open(jsonl)?;
        let properties = content.properties()?;
        ensure!(
            properties.reply_to.is_none() && properties.correlation_id.is_none(),
            "a request gets a reply_to and a correlation_id of its own: leave them out, or use `ringway publish`"
        );
        let connection = target.connect()?;
        let body = content.body(connection.max_message_bytes())?;
        let mut requester = connection.requester()?;
        match requester.request(Envelope::new(&exchange, &key).properties(&properties), body, timeout) {
            Err(Error::Rejected(returned)) => {
                bail!("the request to exchange {exchange:?} with key {key:?} came back: {}", returned.reason)
            }
            reply => printer.add(reply?),
        }
        printer.flush()
    }
}
