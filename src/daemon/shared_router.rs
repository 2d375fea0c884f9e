//! A router that an application's threads turn while they care to, and its own thread otherwise.
//!
//! The router's own thread stands by while turns keep coming. It takes over when the application
//! stands aside, or has made no turn for a whole [`LAPSE`], and gives way at the next turn. So
//! nothing that the application does between turns can stall the router for long, and only the
//! router's own thread ever puts it to sleep.

use crate::router::{Doorbell, Porch, Router};
use ringway_ipc::shm::fork::{Generation, Socket};
use ringway_ipc::{HostedRouter, WaitStrategy};
use std::io;
use std::panic::{AssertUnwindSafe, RefUnwindSafe};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread::{self, Thread};
use std::time::Duration;
use try_lock::{Locked, TryLock};

/// How often the thread that stands by looks. Each look takes some core a few microseconds.
const LAPSE: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_micros(20);

/// The router's own thread runs it.
const LEFT: u8 = 0;
/// The application has turned it since the last look.
const TURNED: u8 = 1;
/// It has not, and loses the router at the next look.
const QUIET: u8 = 2;

pub struct SharedRouter {
    /// Unlike a mutex, it is released by a plain store, which a message need not wait for. `None` after the end.
    router: TryLock<Option<Router>>,
    /// Whose go it is. It only steers: the lock orders the turns.
    state: AtomicU8,
    ended: AtomicBool,
    doorbell: Doorbell,
    own_thread: OnceLock<Thread>,
    generation: Generation,
}

/// A panic in a turn aborts the process.
impl RefUnwindSafe for SharedRouter {}

impl SharedRouter {
    pub fn new(router: Router, porch: &Porch) -> io::Result<SharedRouter> {
        // Forks are counted only from the first socket, and the application may never connect.
        Socket::new()?;
        Ok(SharedRouter {
            router: TryLock::new(Some(router)),
            state: LEFT.into(),
            ended: false.into(),
            doorbell: Doorbell::new(porch)?,
            own_thread: OnceLock::new(),
            generation: Generation::current(),
        })
    }

    /// The life of the router's own thread. It runs the first job, so it is known before anyone wakes it.
    pub fn stand_by(&self, porch: &Porch, wait: WaitStrategy) {
        self.own_thread.get_or_init(thread::current);
        let is_left = || self.state.load(Relaxed) == LEFT;
        while !self.ended.load(SeqCst) {
            if is_left()
                && let Some(router) = &mut *self.lock()
            {
                router.run(porch, wait, is_left);
            }
            thread::park_timeout(LAPSE);
            let _ = self.state.fetch_update(SeqCst, SeqCst, |state| Some(if state == TURNED { QUIET } else { LEFT }));
        }
    }

    /// Frees a router that has stopped, and ends [`SharedRouter::stand_by`].
    pub fn end(&self) {
        self.lock().take();
        self.ended.store(true, SeqCst);
        self.wake_own_thread();
    }

    /// A forked child has none of the daemon's threads, and its copy of the router is stale.
    #[inline(always)]
    pub fn is_in_this_process(&self) -> bool {
        self.generation.is_current()
    }

    /// Waits out a turn of the application's.
    fn lock(&self) -> Locked<'_, Option<Router>> {
        loop {
            match self.router.try_lock() {
                Some(router) => return router,
                None => thread::sleep(RETRY),
            }
        }
    }

    fn wake_own_thread(&self) {
        self.own_thread.get().map(Thread::unpark);
    }

    #[cold]
    fn claim(&self) {
        if self.state.swap(TURNED, SeqCst) == LEFT {
            // It may be asleep with the lock. The kernel orders the ring after the swap.
            self.doorbell.ring();
        }
    }
}

impl HostedRouter for SharedRouter {
    fn turn(&self) -> bool {
        if !self.is_in_this_process() {
            return false;
        }
        if self.state.load(Relaxed) != TURNED {
            self.claim();
        }
        let Some(mut router) = self.router.try_lock() else { return false };
        router.as_mut().is_some_and(|router| !router.has_stopped() && or_abort(|| router.turn()))
    }

    fn stand_aside(&self) {
        if self.state.swap(LEFT, SeqCst) != LEFT {
            self.wake_own_thread();
        }
    }
}

impl std::fmt::Debug for SharedRouter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SharedRouter").finish_non_exhaustive()
    }
}

/// Does a router's `work`. Without one of its routers, a daemon would look alive and route nothing.
#[inline(always)]
pub fn or_abort<T>(work: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort())
}
