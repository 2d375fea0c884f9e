//! `serve`.

use super::output::{print, warn};
use super::{PagingFlags, Target, definitions, values};
use crate::daemon::Daemon;
use crate::settings::{Cores, Limits, Settings};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use ringway_ipc::WaitStrategy;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::path::PathBuf;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

#[derive(Args)]
#[command(after_help = "Prints a line that starts with `ready` once clients can connect. SIGTERM or SIGINT stops it.

Examples:
  ringway serve --definitions definitions.json
  ringway serve --routers 2 --cores 6-7 --wait spin --max-queue-bytes 100GiB --max-backlog-bytes 8GiB")]
pub struct Serve {
    /// Load this RabbitMQ definitions file first, or - for stdin
    #[arg(long, value_name = "FILE")]
    definitions: Option<PathBuf>,
    /// Refuse the definitions if any of them would be skipped or not enforced
    #[arg(long, requires = "definitions")]
    strict: bool,
    /// Where durable queues and long backlogs are kept [default: $XDG_STATE_HOME/ringway or ~/.local/state/ringway]
    #[arg(long, value_name = "DIR", env = "RINGWAY_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// Start even if the data directory is damaged: keep what can be read, and log what is lost
    #[arg(long)]
    salvage: bool,
    /// The number of router threads
    #[arg(long, value_name = "N", default_value_t = Settings::default().routers)]
    routers: usize,
    /// The cores to pin the routers to, such as 2,4-6, or `none` [default: the highest that no other router has]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// How routers wait for work
    #[arg(long, value_name = "HOW", default_value = "adaptive")]
    wait: Wait,
    #[command(flatten)]
    paging: PagingFlags,
    /// Let the members of this group connect too [default: only the daemon's user]
    #[arg(long, value_name = "NAME|GID", value_parser = values::group)]
    socket_group: Option<u32>,
    /// What to log on stderr: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wait {
    /// Spin while there is traffic, and sleep when idle
    Adaptive,
    /// Never sleep, for routers that have cores of their own
    Spin,
}

/// Writes a flag for each field of [`Limits`], so that none can be forgotten or given another's value.
macro_rules! limit_flags {
    (sizes { $($size:ident: $size_help:literal,)* } counts { $($count:ident: $count_help:literal,)* }) => {
        #[derive(Args)]
        #[command(next_help_heading = "Limits")]
        struct LimitFlags {
            $(
                #[arg(long, help = $size_help, value_name = "SIZE", value_parser = values::size)]
                #[arg(default_value_t = ByteSize(Limits::default().$size as u64))]
                $size: ByteSize,
            )*
            $(
                #[arg(long, help = $count_help, value_name = "N", default_value_t = Limits::default().$count)]
                $count: usize,
            )*
        }

        impl LimitFlags {
            fn limits(&self) -> Limits {
                Limits { $($size: self.$size.as_u64() as usize,)* $($count: self.$count,)* }
            }
        }
    };
}

limit_flags! {
    sizes {
        max_message_bytes: "The largest body",
        max_queue_bytes: "The backlog, in memory and on disk, at which a queue holds back its publishers",
        max_backlog_bytes: "The memory of all backlogs, beyond which they go to disk",
        max_memory_bytes: "The memory of all queues, beyond which large messages and those for full queues are sent back",
        min_free_disk_bytes: "The free space below which the queues that need the disk hold back their publishers",
        max_ring_bytes: "The total to which rings may grow beyond their smallest size",
        max_topic_cache_bytes: "Each router's cache of topic states",
        max_request_bytes: "The largest control request, and so the largest definitions file",
    }
    counts {
        max_clients: "Connections",
        max_rings: "Publishers and consumers, together",
        max_routes: "Prepared routes",
        max_vhosts: "Virtual hosts",
        max_exchanges: "Exchanges in all virtual hosts",
        max_queues: "Queues in all virtual hosts",
        max_bindings: "Bindings in all virtual hosts",
    }
}

impl Serve {
    pub fn run(self, target: &Target) -> Result<()> {
        // The subscriber would report a closed stderr on stderr, and panic.
        let logger = tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).log_internal_errors(false);
        logger.with_target(false).with_max_level(self.log_level).init();
        raise_open_file_limit();
        #[cfg(target_env = "gnu")]
        super::heap::fix_thresholds();
        let settings = self.settings(target)?;
        let definitions = match &self.definitions {
            Some(path) => Some((path, definitions::read(path, settings.limits.max_request_bytes)?)),
            None => None,
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            // Before the socket exists, so that no signal can leave it behind.
            let shutdown = shutdown_signal()?;
            let mut daemon = Daemon::bind(settings)?;
            daemon.avoid_router_cores();
            if let Some((path, json)) = definitions {
                let imported = daemon.import(&json, &target.vhost, self.strict);
                let report = imported.with_context(|| definitions::cannot_import(path))?;
                report.warnings.iter().for_each(warn);
                tracing::info!("{}", definitions::summary(&report));
            }
            // Clients are served whether or not anyone reads this.
            let _ = print(&format!("ready on {:?}, {}", target.socket(), describe_routers(&daemon.router_cores())));
            #[cfg(target_env = "gnu")]
            tokio::spawn(super::heap::trim_when_calm(daemon.backlog_meter()));
            Ok(daemon.serve(shutdown).await?)
        })
    }

    fn settings(&self, target: &Target) -> Result<Settings> {
        Ok(Settings {
            socket: target.socket(),
            socket_group: self.socket_group,
            data_dir: self.data_dir.clone(),
            salvage: self.salvage,
            routers: self.routers,
            cores: self.cores.clone().unwrap_or(Cores::Automatic),
            wait: match self.wait {
                Wait::Adaptive => WaitStrategy::Adaptive,
                Wait::Spin => WaitStrategy::Spin,
            },
            paging: self.paging.for_daemon()?,
            limits: self.limits.limits(),
        })
    }
}

/// Each client takes descriptors, and the usual soft limit of 1024 exists only for programs that use `select`.
pub fn raise_open_file_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn(format_args!("cannot raise the limit on open files ({error}): raise `ulimit -n` to serve many clients"));
    }
}

fn shutdown_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn describe_routers(cores: &[Option<usize>]) -> String {
    let places = cores.iter().map(|core| core.map_or("unpinned".into(), |core| format!("core {core}")));
    format!("routers: {}", Vec::from_iter(places).join(", "))
}
