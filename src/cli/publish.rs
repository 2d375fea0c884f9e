//! `publish`.

use super::Target;
use super::content::Content;
use super::json_line::{Line, PERSISTENT};
use super::output::{counted, warn};
use super::values;
use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use ringway_ipc::{Envelope, Error, Properties, Publisher, Returned};
use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

const INPUT_BUFFER_BYTES: usize = 64 << 10;
/// JSON may spell one byte of a body as `\u0000`.
const LONGEST_ESCAPE_BYTES: usize = 6;
/// What a line may hold beside its body.
const LINE_OVERHEAD_BYTES: usize = 1 << 20;
/// A wait for a full queue is explained once it has lasted this long.
const EXPLAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(after_help = r#"Exits with 0 only once the daemon has confirmed every message.

Examples:
  ringway publish logs db.error 'disk full'
  ringway publish '' reports --header pages:=12 --property content_type=application/pdf < report.pdf
  echo '{"exchange":"logs","routing_key":"db.error","body":"disk full"}' | ringway publish --jsonl"#)]
pub struct Publish {
    /// The exchange, or '' to send to the queue that the key names
    #[arg(required_unless_present = "jsonl")]
    exchange: Option<String>,
    /// The routing key
    #[arg(required_unless_present = "jsonl")]
    key: Option<String>,
    #[command(flatten)]
    content: Content,
    /// Read a message from each line of stdin: exchange, routing_key, headers, properties, and body or body_base64
    #[arg(long, conflicts_with_all = ["exchange", "headers", "properties"])]
    jsonl: bool,
    /// Fail if a message reaches no queue
    #[arg(long)]
    mandatory: bool,
    /// Set delivery_mode to 2, so that a durable queue has each message on disk before it is confirmed
    #[arg(long)]
    persistent: bool,
    /// Fail once a full queue has held the messages back for this long, or `none`
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = values::timeout)]
    timeout: Duration,
}

impl Publish {
    pub fn run(self, target: &Target) -> Result<()> {
        let connection = target.connect()?;
        let mut publisher = connection.publisher()?;
        publisher.set_timeout(self.timeout.min(EXPLAIN_AFTER));
        let mut sender = Sender::new(&self)?;
        let sent = if self.jsonl {
            sender.send_lines(&mut publisher, connection.max_message_bytes())
        } else {
            self.send_one(&mut sender, &mut publisher, connection.max_message_bytes())
        };
        // After a bad line, what came before is still confirmed. After a timeout, one wait was enough.
        let stalled = sent.as_ref().is_err_and(|error| {
            matches!(error.downcast_ref(), Some(Error::Blocked { .. } | Error::TimedOut | Error::Disconnected))
        });
        let confirmed = if stalled { Ok(()) } else { sender.confirm(&mut publisher) };
        sender.conclude(&publisher, sent.and(confirmed))
    }

    fn send_one(&self, sender: &mut Sender, publisher: &mut Publisher, max_bytes: usize) -> Result<()> {
        let mut properties = self.content.properties()?;
        let body = self.content.body(max_bytes)?;
        let to = Envelope::new(self.exchange.as_deref().unwrap_or_default(), self.key.as_deref().unwrap_or_default());
        sender.send(publisher, to, Some(&mut properties), &body)
    }
}

/// Waits out `--timeout` in two parts, to say between them why.
struct Patience {
    timeout: Duration,
    has_explained: bool,
}

impl Patience {
    fn attempt(
        &mut self,
        publisher: &mut Publisher,
        call: impl Fn(&mut Publisher) -> Result<(), Error>,
    ) -> Result<(), Error> {
        match call(publisher) {
            Err(Error::Blocked { queues }) if self.timeout > EXPLAIN_AFTER => {
                if let Some(blockage) = queues.first().filter(|_| !self.has_explained) {
                    warn(format_args!("waiting, because {blockage}"));
                    self.has_explained = true;
                }
            }
            Err(Error::TimedOut) if self.timeout > EXPLAIN_AFTER => {}
            outcome => return outcome,
        }
        publisher.set_timeout(self.timeout - EXPLAIN_AFTER);
        let outcome = call(publisher);
        publisher.set_timeout(EXPLAIN_AFTER);
        outcome
    }
}

/// Applies the flags to each message, and keeps count of those that come back.
struct Sender {
    mandatory: bool,
    persistent: bool,
    patience: Patience,
    /// The encoded properties of a message that has none of its own.
    bare_properties: Vec<u8>,
    returned: u64,
    first_returned: Option<Returned>,
}

impl Sender {
    fn new(&Publish { mandatory, persistent, timeout, .. }: &Publish) -> Result<Sender> {
        let bare = Properties { delivery_mode: persistent.then_some(PERSISTENT), ..Properties::default() };
        let patience = Patience { timeout, has_explained: false };
        Ok(Sender {
            mandatory,
            persistent,
            patience,
            bare_properties: bare.encode()?,
            returned: 0,
            first_returned: None,
        })
    }

    fn send(
        &mut self,
        publisher: &mut Publisher,
        to: Envelope<'_>,
        properties: Option<&mut Properties>,
        body: &[u8],
    ) -> Result<()> {
        let envelope = match properties {
            Some(properties) => {
                if self.persistent {
                    properties.delivery_mode = Some(PERSISTENT);
                }
                to.properties(properties)
            }
            None => to.encoded_properties(&self.bare_properties),
        };
        let envelope = if self.mandatory { envelope.mandatory() } else { envelope };
        match self.patience.attempt(publisher, |publisher| publisher.publish(envelope, body)) {
            Err(Error::Rejected(rejected)) => {
                self.note(*rejected);
                bail!("stopped, as an earlier message came back")
            }
            outcome => Ok(outcome?),
        }
    }

    fn send_lines(&mut self, publisher: &mut Publisher, max_body_bytes: usize) -> Result<()> {
        let max_line_bytes = max_body_bytes * LONGEST_ESCAPE_BYTES + LINE_OVERHEAD_BYTES;
        let mut input = BufReader::with_capacity(INPUT_BUFFER_BYTES, io::stdin().lock());
        let mut line = Vec::new();
        let mut batch = publisher.batch();
        for number in 1u64.. {
            // The next read may wait, and no message waits with it.
            if !input.buffer().contains(&b'\n') {
                batch.commit();
                self.collect_returns(publisher)?;
                batch = publisher.batch();
            }
            line.clear();
            let mut bounded = input.by_ref().take(max_line_bytes as u64 + 1);
            match bounded.read_until(b'\n', &mut line).context("cannot read stdin")? {
                0 => break,
                len if len > max_line_bytes => bail!(
                    "line {number} is over the limit of {max_line_bytes} bytes: write one message a line, or raise \
                     --max-message-bytes of `ringway serve`"
                ),
                _ => self.send_line(&mut batch, &line).with_context(|| format!("line {number}"))?,
            }
        }
        Ok(())
    }

    fn send_line(&mut self, publisher: &mut Publisher, text: &[u8]) -> Result<()> {
        let Some(mut line) = Line::parse(text)? else { return Ok(()) };
        let mut properties = line.take_properties()?;
        let to = Envelope::new(&line.exchange, &line.routing_key);
        self.send(publisher, to, properties.as_mut().map(|json| &mut json.0), &line.body()?)
    }

    fn note(&mut self, returned: Returned) {
        self.returned += 1;
        self.first_returned.get_or_insert(returned);
    }

    fn collect_returns(&mut self, publisher: &mut Publisher) -> Result<()> {
        while let Some(returned) = publisher.take_returned()? {
            self.note(returned);
        }
        Ok(())
    }

    fn confirm(&mut self, publisher: &mut Publisher) -> Result<()> {
        loop {
            match self.patience.attempt(publisher, Publisher::wait_for_confirms) {
                Ok(()) => return self.collect_returns(publisher),
                Err(Error::Rejected(rejected)) => self.note(*rejected),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Puts all that went wrong into one message, which says how far publishing came.
    fn conclude(self, publisher: &Publisher, outcome: Result<()>) -> Result<()> {
        let (published, confirmed) = (publisher.published(), publisher.confirmed());
        let mut parts = Vec::new();
        if let Err(error) = outcome {
            parts.push(format!("{error:#}"));
            parts.push(match published {
                0 => "nothing was published".into(),
                _ if confirmed == published => format!("{} published before that", counted(published, "message")),
                _ => format!("{} published before that, {confirmed} confirmed", counted(published, "message")),
            });
        }
        if let Some(Returned { sequence, exchange, routing_key, reason, .. }) = &self.first_returned {
            let place = format!("to exchange {exchange:?} with key {routing_key:?}");
            parts.push(match (self.returned, published) {
                (_, 1) => format!("the message {place} came back: {reason}"),
                (count, _) => format!("{count} of {published} came back, first message {sequence} {place}: {reason}"),
            });
        }
        if parts.is_empty() { Ok(()) } else { Err(anyhow!(parts.join("; "))) }
    }
}
