//! `declare`, `bind`, `unbind`, `delete` and `purge`.

use super::Target;
use super::output::{counted, print, warn};
use super::queue_rules::QueueRules;
use super::values::{Field, table_of};
use crate::topology::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, unenforced_on_exchange};
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use ringway_ipc::{Binding, Connection, DeleteIf, Error, Exchange, ExchangeType, Queue, Refusal, Table, Value};

#[derive(Subcommand)]
pub enum Declare {
    /// Create an exchange, or check that it exists with these settings
    #[command(after_help = "Example:\n  ringway declare exchange logs --type topic --alternate-exchange unrouted")]
    Exchange {
        /// At most 255 bytes
        name: String,
        /// How it routes: direct, topic, fanout or headers
        #[arg(long = "type", value_name = "TYPE")]
        kind: ExchangeType,
        /// Send messages that match no binding to this exchange
        #[arg(long, value_name = "EXCHANGE")]
        alternate_exchange: Option<String>,
        /// Take messages from other exchanges only
        #[arg(long)]
        internal: bool,
        /// Keep the last message of each routing key, and hand it to queues that bind later
        #[arg(long)]
        retain: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Create a queue, or check that it exists with these settings
    #[command(after_help = "Examples:
  ringway declare queue jobs --max-length 10000 --overflow block --message-ttl 5m --dead-letter-exchange failed
  ringway declare queue prices --newest-per-key --transient")]
    Queue {
        /// At most 255 bytes. Without one, the daemon makes one up, which is printed
        name: Option<String>,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        rules: QueueRules,
    },
    /// Create a virtual host
    Vhost {
        /// At most 255 bytes
        name: String,
    },
}

#[derive(Args)]
pub struct Options {
    /// Delete it once it has had, and lost, consumers (a queue) or bindings (an exchange)
    #[arg(long)]
    auto_delete: bool,
    /// Keep it across restarts. This is the default
    #[arg(long, conflicts_with = "transient")]
    durable: bool,
    /// Let it end with the daemon
    #[arg(long)]
    transient: bool,
    /// An argument: KEY=TEXT, or KEY:=JSON for another type. May be repeated
    #[arg(long = "arg", value_name = "K=V")]
    arguments: Vec<Field>,
}

impl Options {
    /// Those of `--arg`, and those that other flags stand for.
    fn arguments_with(&self, from_flags: &Table) -> Result<Table> {
        let mut arguments = table_of(&self.arguments)?;
        for (key, value) in from_flags.iter() {
            ensure!(arguments.get(&key).is_none(), "argument {key} is set by --arg and by its own flag: keep one");
            arguments.push(&key, value)?;
        }
        Ok(arguments)
    }
}

/// Naming an exchange that comes later is allowed, but a mistyped name would lose messages in silence.
fn warn_if_missing(connection: &Connection, arguments: &Table, key: &str, messages: &str) -> Result<()> {
    if let Some(Value::String(name)) = arguments.get(key)
        && !has_exchange(connection, &name)?
    {
        warn(format_args!("there is no exchange {name:?} yet: {messages} are dropped until it is declared"));
    }
    Ok(())
}

fn has_exchange(connection: &Connection, name: &str) -> Result<bool> {
    Ok(connection.exchanges()?.iter().any(|status| status.exchange.name == name))
}

impl Declare {
    pub fn run(self, target: &Target) -> Result<()> {
        match self {
            Declare::Exchange { name, kind, alternate_exchange, internal, retain, options } => {
                let mut exchange = Exchange::new(name, kind);
                if let Some(alternate) = alternate_exchange {
                    exchange.arguments.push(ALTERNATE_EXCHANGE, alternate)?;
                }
                let exchange = if retain { exchange.retaining() } else { exchange };
                let (durable, auto_delete) = (!options.transient, options.auto_delete);
                let arguments = options.arguments_with(&exchange.arguments)?;
                let exchange = Exchange { durable, auto_delete, internal, arguments, ..exchange };
                let connection = target.connect()?;
                connection.declare_exchange(exchange.clone())?;
                unenforced_on_exchange(&exchange.arguments)
                    .for_each(|warning| warn(format_args!("exchange {:?}: {warning}", exchange.name)));
                warn_if_missing(&connection, &exchange.arguments, ALTERNATE_EXCHANGE, "unmatched messages")?;
            }
            Declare::Queue { name, options, rules } => {
                let queue = rules.apply(Queue::new(name.unwrap_or_default()));
                let arguments = options.arguments_with(&queue.arguments)?;
                let queue = Queue { durable: !options.transient, auto_delete: options.auto_delete, arguments, ..queue };
                let connection = target.connect()?;
                let declared = connection.declare_queue(queue.clone())?;
                declared.warnings.iter().for_each(warn);
                warn_if_missing(&connection, &queue.arguments, DEAD_LETTER_EXCHANGE, "dead letters")?;
                if queue.name.is_empty() {
                    print(&declared.name)?;
                }
            }
            Declare::Vhost { name } => target.connect_to_root()?.declare_vhost(&name)?,
        }
        Ok(())
    }
}

pub const BIND_EXAMPLES: &str = "Examples:
  ringway bind logs errors '#.error'
  ringway bind logs archive '#' --to-exchange
  ringway bind amq.headers reports --arg x-match=any --arg format=pdf --arg pages:=12";

#[derive(Args)]
pub struct BindingArgs {
    /// The exchange that messages come from
    exchange: String,
    /// The queue that they go to
    destination: String,
    /// The routing key, or a topic exchange's pattern
    #[arg(default_value = "")]
    key: String,
    /// The destination is an exchange
    #[arg(long)]
    to_exchange: bool,
    /// An argument, such as a header to match: KEY=TEXT, or KEY:=JSON for another type. May be repeated
    #[arg(long = "arg", value_name = "K=V")]
    arguments: Vec<Field>,
}

impl BindingArgs {
    fn binding(&self) -> Result<Binding> {
        let new = if self.to_exchange { Binding::to_exchange } else { Binding::to_queue };
        Ok(new(&self.exchange, &self.destination, &self.key).with_arguments(table_of(&self.arguments)?))
    }

    pub fn bind(self, target: &Target) -> Result<()> {
        Ok(target.connect()?.bind(self.binding()?)?)
    }

    pub fn unbind(self, target: &Target) -> Result<()> {
        if !target.connect()?.unbind(self.binding()?)? {
            warn("no binding has exactly this key and these arguments: see `ringway list bindings`");
        }
        Ok(())
    }
}

#[derive(Subcommand)]
pub enum Delete {
    /// Delete an exchange and its bindings
    Exchange {
        name: String,
        /// Fail if anything is bound to it
        #[arg(long)]
        if_unused: bool,
    },
    /// Delete a queue, its bindings and its messages
    Queue {
        name: String,
        /// Fail if it has consumers
        #[arg(long)]
        if_unused: bool,
        /// Fail if it holds messages
        #[arg(long)]
        if_empty: bool,
    },
    /// Delete a policy that was imported
    Policy {
        name: String,
        /// It is an operator policy
        #[arg(long)]
        operator: bool,
    },
    /// Delete a virtual host and all that is in it
    Vhost { name: String },
}

impl Delete {
    /// Deleting what is absent succeeds, as in RabbitMQ. The warning is for the user who mistyped a name.
    pub fn run(self, target: &Target) -> Result<()> {
        let absent = |what: &str, name: &str| warn(format_args!("there is no {what} {name:?}, so nothing was deleted"));
        match self {
            Delete::Exchange { name, if_unused } => {
                let connection = target.connect()?;
                let existed = has_exchange(&connection, &name)?;
                connection.delete_exchange_if(&name, DeleteIf { unused: if_unused, empty: false })?;
                if !existed {
                    absent("exchange", &name);
                }
            }
            Delete::Queue { name, if_unused, if_empty } => {
                let connection = target.connect()?;
                let existed = !matches!(connection.queue(&name), Err(Error::Refused(Refusal::NoSuchQueue(_))));
                let messages = connection.delete_queue_if(&name, DeleteIf { unused: if_unused, empty: if_empty })?;
                if existed {
                    print(&format!("deleted queue {name:?} and {}", counted(messages, "message")))?;
                } else {
                    absent("queue", &name);
                }
            }
            Delete::Policy { name, operator } => {
                if !target.connect()?.delete_policy(&name, operator)? {
                    absent(if operator { "operator policy" } else { "policy" }, &name);
                }
            }
            Delete::Vhost { name } => {
                let connection = target.connect_to_root()?;
                if connection.vhosts()?.contains(&name) {
                    connection.delete_vhost(&name)?;
                } else {
                    absent("virtual host", &name);
                }
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Purge {
    /// The queue. Messages that a consumer already holds stay
    queue: String,
}

impl Purge {
    pub fn run(self, target: &Target) -> Result<()> {
        print(&format!("purged {}", counted(target.connect()?.purge(&self.queue)?, "message")))
    }
}
