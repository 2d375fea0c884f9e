//! What the user can set, and the defaults.

mod memory;

use std::path::PathBuf;

/// How to run a daemon.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The control socket.
    pub socket: PathBuf,
    /// The id of a group whose members may connect too. Without it, only the daemon's user may.
    pub socket_group: Option<u32>,
    /// Where durable topology, persistent messages and long backlogs go. `None` is this user's default.
    pub data_dir: Option<PathBuf>,
    /// Whether to start with what can be read of a damaged data directory.
    pub salvage: bool,
    /// The number of router threads: 1 to [`MAX_ROUTERS`].
    pub routers: usize,
    /// Where they run.
    pub cores: Cores,
    /// How they wait for work.
    pub wait: ringway_ipc::WaitStrategy,
    /// When rings and the routers' pools get their pages. To lock the rest of the process as
    /// `serve --mlock` does, call [`ringway_ipc::lock_process_memory`] first.
    pub paging: ringway_ipc::Paging,
    /// What the daemon refuses to go beyond.
    pub limits: Limits,
}

/// A client gets a doorbell for each router, in one reply.
pub const MAX_ROUTERS: usize = ringway_ipc::control::MAX_DESCRIPTORS;

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            socket: ringway_ipc::control::default_socket(),
            socket_group: None,
            data_dir: None,
            salvage: false,
            routers: 1,
            cores: Cores::Automatic,
            wait: Default::default(),
            paging: Default::default(),
            limits: Limits::default(),
        }
    }
}

/// Where the routers run.
#[derive(Clone, PartialEq, Eq, Debug)]
pub enum Cores {
    /// Each on the highest allowed core that no other router on this machine has. Unpinned if none is left.
    Automatic,
    /// On these cores in turn, which must be allowed.
    Listed(Vec<usize>),
    /// Wherever the scheduler puts them.
    Unpinned,
}

/// Each is the flag of `ringway serve` with the same name, and errors name it.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest body: at most [`Limits::LARGEST_MESSAGE`].
    pub max_message_bytes: usize,
    /// The backlog, in memory and on disk, at which one queue holds back its publishers.
    pub max_queue_bytes: usize,
    /// The memory of all backlogs, beyond which they go to disk.
    pub max_backlog_bytes: usize,
    /// The memory of all queues, with what waits to be written, beyond which messages are sent back.
    pub max_memory_bytes: usize,
    /// The free space below which the queues that need the disk hold back their publishers.
    pub min_free_disk_bytes: usize,
    /// The total to which rings may grow beyond their smallest size.
    pub max_ring_bytes: usize,
    /// Each router's cache of topic states.
    pub max_topic_cache_bytes: usize,
    /// The largest control request, and so the largest definitions file.
    pub max_request_bytes: usize,
    /// Connections.
    pub max_clients: usize,
    /// Publishers, consumers and pools of loans, together. The default fits Linux's 65,530 mappings a process.
    pub max_rings: usize,
    /// Prepared routes: under 2^24.
    pub max_routes: usize,
    /// Virtual hosts.
    pub max_vhosts: usize,
    /// Exchanges in all virtual hosts.
    pub max_exchanges: usize,
    /// Queues in all virtual hosts.
    pub max_queues: usize,
    /// Bindings in all virtual hosts.
    pub max_bindings: usize,
}

impl Limits {
    /// The most that `max_message_bytes` can be.
    pub const LARGEST_MESSAGE: usize = 1 << 30;
}

impl Default for Limits {
    fn default() -> Limits {
        let whole_mebibytes = |bytes: usize| bytes >> 20 << 20;
        Limits {
            max_message_bytes: 256 << 20,
            max_queue_bytes: 16 << 30,
            max_backlog_bytes: whole_mebibytes(memory::available_bytes() / 4).min(256 << 20),
            max_memory_bytes: whole_mebibytes(memory::available_bytes() / 4 * 3),
            min_free_disk_bytes: 256 << 20,
            max_ring_bytes: 256 << 20,
            max_topic_cache_bytes: 16 << 20,
            max_request_bytes: 256 << 20,
            max_clients: 10_000,
            max_rings: 15_000,
            max_routes: 1_000_000,
            max_vhosts: 10_000,
            max_exchanges: 1_000_000,
            max_queues: 1_000_000,
            max_bindings: 10_000_000,
        }
    }
}
