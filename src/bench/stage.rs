//! The daemon that a run uses: one of its own, or a virtual host of its own in one that is running.

use super::helper::Helper;
use super::peer::{Peer, Role};
use crate::cli::PagingFlags;
use crate::daemon::Daemon;
use crate::settings::{Cores, Settings};
use anyhow::Result;
use clap::ValueEnum;
use ringway_ipc::{Connection, WaitStrategy};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;
use tempfile::TempDir;

#[derive(Clone, Copy, Default, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    /// Spin or yield while there is traffic, and sleep when idle
    #[default]
    Adaptive,
    /// Never give up the core
    Spin,
}

impl From<Wait> for WaitStrategy {
    fn from(wait: Wait) -> WaitStrategy {
        match wait {
            Wait::Adaptive => WaitStrategy::Adaptive,
            Wait::Spin => WaitStrategy::Spin,
        }
    }
}

/// All that a client needs to take part.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    /// Not a `PathBuf`, which serialises only if it is UTF-8.
    socket: OsString,
    pub vhost: String,
    wait: Wait,
    paging: PagingFlags,
}

impl Address {
    pub fn connect(&self) -> Result<Connection> {
        let options = Connection::options().socket(&self.socket).vhost(&self.vhost).name("ringway bench");
        Ok(options.wait_strategy(self.wait.into()).paging(self.paging.paging()).open()?)
    }
}

/// Dropping it removes all that the run declared. Another process sees to that, even if this one is killed.
pub struct Stage {
    pub address: Address,
    _keeper: Helper,
}

impl Stage {
    /// With `echo_size`, the daemon is embedded in a process that answers pings of that size.
    pub fn private(routers: &Routers, echo_size: Option<usize>) -> Result<Stage> {
        let PrivateDaemon { socket, process } = PrivateDaemon::start_with(routers, echo_size)?;
        Ok(Stage {
            address: Address { socket: socket.into(), vhost: "/".into(), wait: routers.wait, paging: routers.paging },
            _keeper: process,
        })
    }

    pub fn within(socket: PathBuf, wait: Wait, paging: PagingFlags) -> Result<Stage> {
        let root = Address { socket: socket.into(), vhost: "/".into(), wait, paging };
        let vhost = format!("ringway-bench-{:016x}", fastrand::u64(..));
        let keeper = Peer::start(&root, None, Role::KeepVhost(vhost.clone()))?;
        Ok(Stage { address: Address { vhost, ..root }, _keeper: keeper.process })
    }
}

/// How a private daemon differs from `ringway serve`.
#[derive(Default, Serialize, Deserialize)]
pub struct Routers {
    pub count: Option<usize>,
    /// An empty list leaves them unpinned.
    pub cores: Option<Vec<usize>>,
    pub wait: Wait,
    pub paging: PagingFlags,
}

impl Routers {
    /// Those of a daemon in a new temporary directory.
    pub(super) fn settings(&self) -> Result<(TempDir, Settings)> {
        let (directory, defaults) = (tempfile::Builder::new().prefix("ringway-").tempdir()?, Settings::default());
        let settings = Settings {
            socket: directory.path().join("socket"),
            data_dir: Some(directory.path().join("data")),
            routers: self.count.unwrap_or(defaults.routers),
            cores: match self.cores.clone() {
                None => Cores::Automatic,
                Some(cores) if cores.is_empty() => Cores::Unpinned,
                Some(cores) => Cores::Listed(cores),
            },
            wait: self.wait.into(),
            paging: self.paging.for_daemon()?,
            ..defaults
        };
        Ok((directory, settings))
    }
}

/// A daemon of this run's own, in another process.
pub struct PrivateDaemon {
    pub socket: PathBuf,
    process: Helper,
}

impl PrivateDaemon {
    pub fn start(routers: &Routers) -> Result<PrivateDaemon> {
        PrivateDaemon::start_with(routers, None)
    }

    fn start_with(routers: &Routers, echo_size: Option<usize>) -> Result<PrivateDaemon> {
        let (routers, size) = (serde_json::to_string(routers)?, echo_size.map(|size| size.to_string()));
        let mut process = Helper::start(["bench", "daemon", &routers].into_iter().chain(size.as_deref()))?;
        Ok(PrivateDaemon { socket: process.read_line()?.into(), process })
    }

    /// The other side of `start`: it serves in a temporary directory, until standard input closes.
    pub fn serve(routers: Routers) -> Result<()> {
        crate::cli::raise_open_file_limit();
        let (_directory, settings) = routers.settings()?;
        let (socket, mut daemon) = (settings.socket.clone(), Daemon::bind(settings)?);
        daemon.avoid_router_cores();
        crate::cli::output::print(&format!("{}\n", socket.display()))?;
        let parent_gone = async {
            let _ = tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await;
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(daemon.serve(parent_gone))?)
    }
}
