//! What the broker needs of the machine: a clock, a disk and threads. A simulation has its own.

use crate::queue::Clock;
use crate::router::{Porch, Router};
use crate::store::{Opening, RealDisk, Store, StoreError};
use ringway_ipc::WaitStrategy;
use std::io;
use std::panic::AssertUnwindSafe;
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
}

/// The real machine, with a thread for each router and one for the store.
pub struct Threads(pub WaitStrategy);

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
        router: Router,
        porch: Arc<Porch>,
        core: Option<usize>,
    ) -> io::Result<Ending<()>> {
        let wait = self.0;
        let thread = thread::Builder::new().name(format!("router-{index}")).spawn(move || {
            if let Some(id) = core.filter(|&id| !core_affinity::set_for_current(core_affinity::CoreId { id })) {
                tracing::warn!("a router could not be pinned to core {id}, and runs unpinned");
            }
            // Without one of its routers, a daemon would look alive and route nothing.
            if std::panic::catch_unwind(AssertUnwindSafe(|| router.run(&porch, wait))).is_err() {
                std::process::abort();
            }
        })?;
        Ok(Box::new(|| drop(thread.join())))
    }

    fn park(&self, limit: Option<Duration>) {
        limit.map_or_else(thread::park, thread::park_timeout);
    }
}
