//! The command line. Every command but `serve` is an ordinary client of the daemon.

mod consume;
mod content;
mod declare;
pub(crate) mod definitions;
mod demo;
mod explain;
mod get;
#[cfg(target_env = "gnu")]
mod heap;
mod json_line;
mod laggards;
mod list;
pub(crate) mod output;
mod paging;
mod printer;
mod publish;
mod queue_rules;
mod request;
mod serve;
pub(crate) mod values;

pub(crate) use paging::PagingFlags;
pub(crate) use serve::raise_open_file_limit;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use ringway_ipc::Connection;
use std::path::PathBuf;
use std::process::ExitCode;

/// A routing daemon over shared memory, with RabbitMQ's exchanges and bindings
#[derive(Parser)]
#[command(name = "ringway", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  ringway serve &
  ringway declare exchange logs --type topic
  ringway declare queue errors
  ringway bind logs errors '#.error'
  ringway publish logs db.error 'disk full'
  ringway consume errors --drain";

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Serve(serve::Serve),
    /// Create an exchange, a queue or a virtual host
    #[command(subcommand)]
    Declare(declare::Declare),
    /// Bind a queue or an exchange to an exchange
    #[command(after_help = declare::BIND_EXAMPLES)]
    Bind(declare::BindingArgs),
    /// Remove the binding that has exactly this key and these arguments
    Unbind(declare::BindingArgs),
    /// Delete an exchange, a queue, a policy or a virtual host
    #[command(subcommand)]
    Delete(declare::Delete),
    /// Drop the messages that wait in a queue
    Purge(declare::Purge),
    /// Add what a RabbitMQ definitions file declares
    Import(definitions::Import),
    /// Print the definitions of every virtual host, as RabbitMQ's JSON
    Export,
    /// Show exchanges, queues, consumers, bindings, clients or virtual hosts
    List(list::List),
    /// Show the path that a message would take, or why it has none
    Explain(explain::Explain),
    /// Publish one message, or one for each line of JSON
    Publish(publish::Publish),
    /// Print a queue's messages
    Consume(consume::Consume),
    /// Print a queue's next message, without waiting or becoming a consumer
    Get(get::Get),
    /// Publish a request, and print its reply
    Request(request::Request),
    /// Route a small example between real processes, and show this machine's speed
    Demo,
    /// Measure throughput or latency, or compare two results
    #[command(subcommand)]
    Bench(crate::bench::Bench),
}

/// Which daemon a command is for, and which of its virtual hosts.
#[derive(Args)]
pub(crate) struct Target {
    /// The daemon's socket [default: $RINGWAY_SOCKET, or else /tmp/ringway-UID/ringway.sock]
    #[arg(long, global = true, value_name = "PATH", help_heading = "Connection")]
    pub socket: Option<PathBuf>,
    /// The virtual host
    #[arg(long, global = true, value_name = "NAME", default_value = ROOT_VHOST, help_heading = "Connection")]
    pub vhost: String,
}

const ROOT_VHOST: &str = "/";

impl Target {
    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(ringway_ipc::control::default_socket)
    }

    fn connect(&self) -> Result<Connection> {
        self.connect_to(&self.vhost)
    }

    /// For commands that concern the whole daemon, and so work before `--vhost` exists.
    fn connect_to_root(&self) -> Result<Connection> {
        self.connect_to(ROOT_VHOST)
    }

    fn connect_to(&self, vhost: &str) -> Result<Connection> {
        Ok(Connection::options().socket(self.socket()).vhost(vhost).open()?)
    }
}

impl Command {
    fn run(self, target: &Target) -> Result<()> {
        match self {
            Command::Serve(serve) => serve.run(target),
            Command::Declare(declare) => declare.run(target),
            Command::Bind(binding) => binding.bind(target),
            Command::Unbind(binding) => binding.unbind(target),
            Command::Delete(delete) => delete.run(target),
            Command::Purge(purge) => purge.run(target),
            Command::Import(import) => import.run(target),
            Command::Export => definitions::export(target),
            Command::List(list) => list.run(target),
            Command::Explain(explain) => explain.run(target),
            Command::Publish(publish) => publish.run(target),
            Command::Consume(consume) => consume.run(target),
            Command::Get(get) => get.run(target),
            Command::Request(request) => request.run(target),
            Command::Demo => demo::run(target),
            Command::Bench(bench) => bench.run(target),
        }
    }
}

/// Runs the command that the process's arguments name. Bad usage exits with 2, and failure with 1.
pub fn main() -> ExitCode {
    let Cli { target, command } = Cli::parse();
    match command.run(&target) {
        Err(error) if !error.is::<output::ReaderGone>() => {
            output::report("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_of_every_command_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
