//! `ringway bench`: real processes, a private daemon with default settings, and every message checked.

mod helper;
mod latency;
mod payload;
mod placement;
mod run;
mod throughput;
mod traffic;
mod workers;

pub use helper::{Helper, PrivateDaemon};
pub use run::{Latency, Throughput};

use anyhow::Result;
use clap::Subcommand;

/// What to measure.
#[derive(Subcommand)]
pub enum Bench {
    /// Deliveries a second from one publishing process to one consuming process
    Throughput(run::Throughput),
    /// One-way latency, with one message in flight
    Latency(run::Latency),
    #[command(hide = true)]
    Daemon { core: Option<usize> },
    #[command(hide = true)]
    Peer { socket: std::path::PathBuf, role: String },
}

impl Bench {
    /// Measures, and prints the result.
    pub fn run(self) -> Result<()> {
        match self {
            Bench::Throughput(throughput) => throughput.measure()?.print(throughput.common.json),
            Bench::Latency(latency) => latency.measure()?.print(latency.common.json),
            Bench::Daemon { core } => PrivateDaemon::serve(core),
            Bench::Peer { socket, role } => run::play(&socket, serde_json::from_str(&role)?),
        }
    }
}
