//! Start-up, the control socket, and the connections on it.

mod broker;
mod clients;
mod connection;
mod consumers;
mod cores;
mod embedded;
mod expiry;
mod fleet;
mod host;
mod listener;
mod loans;
mod pauses;
mod queues;
mod reports;
mod shared_router;
mod slices;
mod storage;

pub use embedded::Embedded;
#[cfg(test)]
pub(crate) use host::{Ending, Host};

use crate::settings::{Limits, MAX_ROUTERS, Settings};
use crate::store::StoreError;
pub(crate) use broker::Broker;
use listener::Listener;
use ringway_ipc::shm::frame::MAX_ROUTE_ID;
use ringway_ipc::{ImportReport, Refusal};
use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::mpsc;

/// After a failed `accept`, which mostly means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Why a daemon did not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("another daemon is already listening on {0:?}: stop it, or choose another socket with --socket")]
    AlreadyRunning(PathBuf),
    #[error("cannot listen on {socket:?}: {cause}")]
    Socket { socket: PathBuf, cause: io::Error },
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot restore the topology in {directory:?}: {cause}")]
    Topology { directory: PathBuf, cause: Refusal },
    #[error("cannot set up the routers' shared memory: {0}")]
    Memory(io::Error),
    #[error("cannot start the daemon's threads: {0}")]
    Threads(#[from] io::Error),
}

/// A daemon whose routers are running. Dropping it stops them and removes its socket.
pub struct Daemon {
    listener: Listener,
    broker: Broker,
    faults: mpsc::UnboundedReceiver<crate::router::Fault>,
}

impl Daemon {
    /// Takes the socket and the data directory, and starts the routers. Clients are answered once [`Daemon::serve`] runs.
    pub fn bind(settings: Settings) -> Result<Daemon, StartError> {
        Daemon::bind_on(Rc::new(host::Threads { wait: settings.wait, shared: None }), settings)
    }

    fn bind_on(host: Rc<host::Threads>, settings: Settings) -> Result<Daemon, StartError> {
        check(&settings)?;
        let listener = Listener::bind(&settings.socket, settings.socket_group)?;
        let (report_fault, faults) = mpsc::unbounded_channel();
        Ok(Daemon { listener, broker: Broker::start(&settings, host, &report_fault)?, faults })
    }

    /// Adds what a RabbitMQ definitions file declares: all of it or, on an error, none.
    pub fn import(&mut self, json: &str, default_vhost: &str, strict: bool) -> Result<ImportReport, Refusal> {
        self.broker.change(|topology| topology.import(json, default_vhost, strict))
    }

    /// The core that each router is pinned to.
    pub fn router_cores(&self) -> Vec<Option<usize>> {
        self.broker.fleet.cores()
    }

    /// Keeps this thread, which is to [`serve`](Daemon::serve), off the routers' cores if it may use another.
    /// Calls then take less from the traffic.
    pub fn avoid_router_cores(&mut self) {
        self.broker.fleet.avoid_cores();
    }

    /// Tells, on any thread, how many bytes of messages wait in memory.
    pub fn backlog_meter(&self) -> impl Fn() -> usize + Send + Sync + use<> {
        let budget = self.broker.fleet.budget.clone();
        move || budget.taken_bytes()
    }

    /// Answers clients until `shutdown` completes, or fails if the disk does. It needs a tokio runtime
    /// with I/O and timers, and blocks that thread while routers carry out a request.
    pub async fn serve(mut self, shutdown: impl Future<Output = ()>) -> io::Result<()> {
        let socket = self.listener.to_tokio()?;
        let store_failed = self.broker.storage.failed.clone();
        let budget = self.broker.fleet.budget.clone();
        let broker = Rc::new(RefCell::new(self.broker));
        let accept = async {
            loop {
                tokio::select! {
                    accepted = socket.accept() => match accepted {
                        Ok((stream, _)) => drop(tokio::task::spawn_local(connection::serve(stream, broker.clone()))),
                        Err(error) => {
                            tracing::warn!("cannot accept a client: {error}");
                            tokio::time::sleep(ACCEPT_PAUSE).await;
                        }
                    },
                    Some(fault) = self.faults.recv() => broker.borrow().evict(&fault),
                    () = budget.loans.needs_sweeping.notified() => budget.loans.sweep(),
                }
            }
        };
        let run = async {
            tokio::select! {
                () = accept => {}
                () = expire_queues(&broker) => {}
                () = store_failed.notified() => {}
                () = shutdown => {}
            }
        };
        Connections { tasks: tokio::task::LocalSet::new(), broker: &broker }.tasks.run_until(run).await;
        let broker = Rc::into_inner(broker).expect("only connections share the broker");
        broker.into_inner().stop().map_err(io::Error::other)
    }
}

/// Ends the connections as those of a daemon that stops, also if [`Daemon::serve`] is cancelled. Their clients are not dead.
struct Connections<'a> {
    tasks: tokio::task::LocalSet,
    broker: &'a RefCell<Broker>,
}

impl Drop for Connections<'_> {
    fn drop(&mut self) {
        self.broker.borrow_mut().stopping = true;
    }
}

async fn expire_queues(broker: &RefCell<Broker>) {
    let changed = broker.borrow().expiry.changed.clone();
    loop {
        let next = broker.borrow_mut().expire_queues();
        match next {
            Some(due) => drop(tokio::time::timeout_at(due.into(), changed.notified()).await),
            None => changed.notified().await,
        }
    }
}

fn check(settings: &Settings) -> Result<(), StartError> {
    let limits = &settings.limits;
    for (flag, value, range) in [
        ("--routers", settings.routers, 1..=MAX_ROUTERS),
        ("--max-message-bytes", limits.max_message_bytes, 1..=Limits::LARGEST_MESSAGE),
        ("--max-request-bytes", limits.max_request_bytes, 4096..=Limits::LARGEST_MESSAGE),
        ("--max-routes", limits.max_routes, 0..=MAX_ROUTE_ID as usize),
        // A frame between routers must be able to list them all.
        ("--max-queues", limits.max_queues, 0..=100_000_000),
    ] {
        if !range.contains(&value) {
            let (least, most) = range.into_inner();
            return Err(StartError::Setting(format!("{flag} is {value}, but must be from {least} to {most}")));
        }
    }
    Ok(())
}
