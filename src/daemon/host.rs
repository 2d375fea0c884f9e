//! What the broker needs of the machine: a clock, a disk and threads. A simulation has its own.

use super::shared_router::{SharedRouter, or_abort};
use crate::queue::Clock;
use crate::router::{Porch, Router};
use crate::store::{Opening, RealDisk, Store, StoreError};
use ringway_ipc::WaitStrategy;
use std::cell::OnceCell;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// Returns once something that was started has ended.
pub type Ending<T> = Box<dyn FnOnce() -> T>;

pub trait Host {
    fn clock(&self) -> Clock;
    fn open(&self, directory: &Path, reserve_bytes: u64) -> Result<Opening, StoreError>;
    /// Keeps turning `store`, until the result is called or dropped.
    fn run_store(&self, store: Store) -> io::Result<Ending<Result<(), StoreError>>>;
    /// Keeps turning `router`, until [`Router::stop`].
    fn run_router(
        &self,
        index: usize,
        router: Router,
        porch: Arc<Porch>,
        core: Option<usize>,
    ) -> io::Result<Ending<()>>;
    /// Lets them work until this thread is unparked, for about `limit` at most.
    fn park(&self, limit: Option<Duration>);
    /// Lets them work for `time`.
    fn rest(&self, time: Duration) {
        self.park(Some(time));
    }
}

/// The real machine, with a thread for each router and one for the store.
pub struct Threads {
    pub wait: WaitStrategy,
    /// Where the first router is put, if other threads may turn it too.
    pub shared: Option<OnceCell<Arc<SharedRouter>>>,
}

impl Host for Threads {
    fn clock(&self) -> Clock {
        Clock::start()
    }

    fn open(&self, directory: &Path, reserve_bytes: u64) -> Result<Opening, StoreError> {
        Opening::new(RealDisk::open(directory)?, reserve_bytes)
    }

    fn run_store(&self, store: Store) -> io::Result<Ending<Result<(), StoreError>>> {
        let thread = store.spawn()?;
        Ok(Box::new(|| thread.stop()))
    }

    fn run_router(
        &self,
        index: usize,
        mut router: Router,
        porch: Arc<Porch>,
        core: Option<usize>,
    ) -> io::Result<Ending<()>> {
        let wait = self.wait;
        let Some(place) = self.shared.as_ref().filter(|_| index == 0) else {
            let thread = spawn_router(index, core, move || router.run(&porch, wait, || true))?;
            return Ok(Box::new(|| drop(thread.join())));
        };
        let shared = Arc::new(SharedRouter::new(router, &porch)?);
        let standing_by = place.get_or_init(|| shared.clone()).clone();
        let thread = spawn_router(index, core, move || standing_by.stand_by(&porch, wait))?;
        Ok(Box::new(move || {
            shared.end();
            drop(thread.join());
        }))
    }

    fn park(&self, limit: Option<Duration>) {
        limit.map_or_else(thread::park, thread::park_timeout);
    }

    fn rest(&self, time: Duration) {
        thread::sleep(time);
    }
}

fn spawn_router(
    index: usize,
    core: Option<usize>,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(format!("router-{index}")).spawn(move || {
        if let Some(id) = core.filter(|&id| !core_affinity::set_for_current(core_affinity::CoreId { id })) {
            tracing::warn!("a router could not be pinned to core {id}, and runs unpinned");
        }
        or_abort(run);
    })
}
