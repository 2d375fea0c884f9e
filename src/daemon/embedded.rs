//! The daemon inside an application.

use super::host::Threads;
use super::shared_router::SharedRouter;
use super::{Daemon, StartError};
use crate::settings::Settings;
use ringway_ipc::shm::os::spawn_without_signals;
use ringway_ipc::{ConnectOptions, Connection, HostedRouter, Paging};
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use tokio::sync::oneshot;

/// A daemon in this process. Other processes connect to it as to any other. Dropping it stops it cleanly.
///
/// It runs on background threads. For the lowest latency, a thread of the application can do the first
/// router's work between its own polls, with [`Embedded::turn`] or [`Embedded::turning_options`].
///
/// ```
/// use ringway::{Embedded, Settings};
///
/// # let directory = tempfile::tempdir()?;
/// # let (socket, data_dir) = (directory.path().join("socket"), Some(directory.path().join("data")));
/// let daemon = Embedded::start(Settings { socket, data_dir, ..Settings::default() })?;
/// let ringway = daemon.options().open()?;
/// ringway.declare_queue("jobs")?;
/// ringway.publisher()?.publish(("", "jobs"), "resize")?;
/// assert_eq!(ringway.consume("jobs")?.recv()?.body(), b"resize");
/// daemon.stop()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Embedded {
    socket: PathBuf,
    paging: Paging,
    router: Arc<SharedRouter>,
    /// `None` once it has been stopped.
    control: Option<Control>,
}

/// The thread that answers clients.
#[derive(Debug)]
struct Control {
    thread: JoinHandle<()>,
    /// Dropping it stops the daemon.
    running: oneshot::Sender<()>,
    outcome: oneshot::Receiver<io::Result<()>>,
}

impl Embedded {
    /// Takes the socket and the data directory, and returns once clients can connect.
    pub fn start(settings: Settings) -> Result<Embedded, StartError> {
        let (socket, paging) = (settings.socket.clone(), settings.paging);
        let (report_start, started) = mpsc::channel();
        let ((running, shutdown), (report_outcome, outcome)) = (oneshot::channel(), oneshot::channel());
        // The daemon's other threads inherit this one's signal mask.
        let thread = spawn_without_signals("ringway-control", move || match bind(settings) {
            Ok((runtime, daemon, router)) => {
                let _ = report_start.send(Ok(router));
                let served = runtime.block_on(daemon.serve(async { drop(shutdown.await) }));
                let _ = report_outcome.send(served);
            }
            Err(error) => drop(report_start.send(Err(error))),
        })?;
        let router = started.recv().map_err(|_| panicked())??;
        Ok(Embedded { socket, paging, router, control: Some(Control { thread, running, outcome }) })
    }

    /// Options for an ordinary connection to this daemon, with its paging.
    pub fn options(&self) -> ConnectOptions {
        Connection::options().socket(&self.socket).paging(self.paging)
    }

    /// Options for a connection whose publishers and consumers [`turn`](Embedded::turn) while they wait,
    /// and [`stand_aside`](Embedded::stand_aside) before they sleep or call the daemon.
    pub fn turning_options(&self) -> ConnectOptions {
        self.options().turning(self.router.clone())
    }

    /// Does a bounded amount of the first router's work on this thread, and never waits. Returns whether
    /// it did any, which it cannot while another thread is at it.
    ///
    /// The router's own thread rests for as long as turns keep coming, and takes over 2 to 4 ms after the last.
    #[inline]
    pub fn turn(&self) -> bool {
        self.router.turn()
    }

    /// Has the router's own thread take over at once, until the next turn. Call it before blocking.
    pub fn stand_aside(&self) {
        self.router.stand_aside();
    }

    /// Whether it still serves. It stops by itself only if its disk fails, and [`Embedded::stop`] then says how.
    pub fn is_running(&self) -> bool {
        self.router.is_in_this_process() && self.control.as_ref().is_some_and(|control| !control.thread.is_finished())
    }

    /// Routes what has been committed, puts all that is to be kept on disk, and removes the socket.
    /// Unlike dropping, this reports a failure.
    pub fn stop(mut self) -> io::Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> io::Result<()> {
        if !self.router.is_in_this_process() {
            // The daemon is the parent's.
            std::mem::forget((self.control.take(), self.router.clone()));
        }
        let Some(Control { thread, running, mut outcome }) = self.control.take() else { return Ok(()) };
        self.stand_aside();
        drop(running);
        drop(thread.join());
        outcome.try_recv().map_err(|_| panicked())?
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("the daemon did not stop cleanly: {error}");
        }
    }
}

fn bind(settings: Settings) -> Result<(tokio::runtime::Runtime, Daemon, Arc<SharedRouter>), StartError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let host = Rc::new(Threads { wait: settings.wait, shared: Some(Default::default()) });
    let mut daemon = Daemon::bind_on(host.clone(), settings)?;
    daemon.avoid_router_cores();
    let router = host.shared.as_ref().and_then(|place| place.get()).expect("a daemon has a first router");
    Ok((runtime, daemon, router.clone()))
}

fn panicked() -> io::Error {
    io::Error::other("the daemon's control thread panicked")
}
