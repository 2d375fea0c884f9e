//! `ringway bench`: real processes, a daemon with default settings, and every message checked.

mod churn;
mod command;
mod cores;
mod crowd;
mod embedded;
mod flood;
mod helper;
mod idlers;
mod latency;
mod machine;
mod open_loop;
mod payload;
mod peer;
mod placement;
mod report;
mod samples;
mod sources;
mod stage;
mod throughput;
mod timeline;
mod traffic;
mod workers;

pub(crate) use command::Benchmark;
pub use command::{Latency, Throughput};
pub use helper::Helper;
pub use stage::PrivateDaemon;

use crate::cli::Target;
use anyhow::Result;
use clap::Subcommand;

/// What to measure.
#[derive(Subcommand)]
pub enum Bench {
    /// Deliveries a second from publishing processes to consuming ones
    Throughput(Box<Throughput>),
    /// One-way latency, with one message in flight or at a fixed rate
    Latency(Box<Latency>),
    /// Compare two results that were saved with --save or --json, and fail if the second is worse
    Compare(command::Compare),
    #[command(hide = true)]
    Daemon { routers: String, echo_size: Option<usize> },
    #[command(hide = true)]
    Peer,
}

impl Bench {
    /// Measures, and prints the result.
    pub(crate) fn run(self, target: &Target) -> Result<()> {
        match self {
            Bench::Throughput(throughput) => throughput.run(target),
            Bench::Latency(latency) => latency.settled().run(target),
            Bench::Compare(compare) => compare.run(),
            Bench::Daemon { routers, echo_size: None } => PrivateDaemon::serve(serde_json::from_str(&routers)?),
            Bench::Daemon { routers, echo_size: Some(size) } => embedded::host(serde_json::from_str(&routers)?, size),
            Bench::Peer => peer::play(),
        }
    }
}
