//! The daemon's host: a clock that is set by hand, a disk in memory, and turns in place of threads.
//!
//! A router sleeps as it would on its thread, so a wake-up that is lost leaves work undone.

use super::plan::one_in;
use crate::daemon::{Ending, Host};
use crate::queue::{Clock, Identity};
use crate::router::{Porch, Router};
use crate::store::{Opening, SimulatedDisk, Store, StoreError};
use fastrand::Rng;
use ringway_ipc::QueueCounts;
use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// Far more turns than any step needs.
const PATIENCE: u32 = 200_000;

struct Seat {
    router: Router,
    porch: Arc<Porch>,
    is_asleep: bool,
}

impl Seat {
    /// Returns whether the router did any work.
    fn step(&mut self, is_tired: bool) -> bool {
        if self.is_asleep {
            if !(self.porch.wait(Duration::ZERO) || self.router.is_alarmed() || self.router.owes_a_publisher()) {
                return false;
            }
            self.router.get_up(&self.porch);
            self.is_asleep = false;
        }
        let mut worked = self.router.turn_without_rests();
        if !worked && is_tired {
            (worked, self.is_asleep) = self.router.doze(&self.porch);
            if !self.is_asleep {
                self.router.get_up(&self.porch);
            }
        }
        worked
    }
}

pub struct Machine {
    pub disk: SimulatedDisk,
    pub now_ms: Arc<AtomicU64>,
    has_tiny_files: bool,
    random: RefCell<Rng>,
    seats: Rc<RefCell<Vec<Seat>>>,
    store: Rc<RefCell<Option<Store>>>,
    /// The router, or after the last one the store, that gets few turns.
    pub laggard: Cell<Option<usize>>,
    /// The turns that the step in hand has taken.
    pub turns: Cell<u32>,
}

impl Machine {
    pub fn new(disk: SimulatedDisk, random: Rng, has_tiny_files: bool) -> Machine {
        let (seats, store, laggard, turns) = Default::default();
        let now_ms = Arc::new(AtomicU64::new(1_000_000));
        Machine { disk, now_ms, has_tiny_files, random: random.into(), seats, store, laggard, turns }
    }

    /// Gives a turn to a router, or to the store.
    pub fn turn_any(&self) {
        let (mut random, routers) = (self.random.borrow_mut(), self.seats.borrow().len());
        let actor = random.usize(..=routers);
        if self.laggard.get() != Some(actor) || one_in(&mut random, 20) {
            self.turn(actor, random.bool());
        }
    }

    fn turn(&self, actor: usize, is_tired: bool) -> bool {
        assert!(self.turns.replace(self.turns.get() + 1) < PATIENCE, "the daemon is stuck or spins");
        match self.seats.borrow_mut().get_mut(actor) {
            Some(seat) => seat.step(is_tired),
            None => self.store.borrow_mut().as_mut().is_some_and(Store::turn),
        }
    }

    /// Gives all but one router enough turns to empty a publisher's ring.
    pub fn run_without(&self, stalled: usize) {
        let others = (0..=self.seats.borrow().len()).filter(|&actor| actor != stalled);
        others.cycle().take(120).for_each(|actor| _ = self.turn(actor, false));
    }

    /// Gives everybody a turn. Returns whether all are asleep, and had no work.
    pub fn is_at_rest_after_a_round(&self) -> bool {
        let mut actors = Vec::from_iter(0..=self.seats.borrow().len());
        self.random.borrow_mut().shuffle(&mut actors);
        let were_asleep = self.are_all_asleep();
        let worked = actors.into_iter().fold(false, |worked, actor| self.turn(actor, true) | worked);
        were_asleep && !worked && self.are_all_asleep()
    }

    fn are_all_asleep(&self) -> bool {
        self.seats.borrow().iter().all(|seat| seat.is_asleep)
    }

    /// Whether a sleeping router finds work if it is woken for no reason.
    pub fn has_overslept(&self) -> bool {
        self.seats.borrow_mut().iter_mut().any(|seat| seat.router.doze(&seat.porch).0)
    }

    pub fn tallies(&self) -> Vec<(Arc<Identity>, QueueCounts)> {
        self.seats.borrow_mut().iter_mut().flat_map(|seat| seat.router.tallies()).collect()
    }

    /// From now on nothing reaches the disk.
    pub fn kill_store(&self) {
        self.store.take();
    }

    pub fn opening(&self, disk: &SimulatedDisk, reserve_bytes: u64) -> Result<Opening, StoreError> {
        let opening = Opening::new(disk.clone(), reserve_bytes)?;
        Ok(if self.has_tiny_files { opening.tiny() } else { opening })
    }
}

impl Host for Machine {
    fn clock(&self) -> Clock {
        Clock::Manual(self.now_ms.clone())
    }

    fn open(&self, _: &Path, reserve_bytes: u64) -> Result<Opening, StoreError> {
        self.opening(&self.disk, reserve_bytes)
    }

    fn run_store(&self, store: Store) -> io::Result<Ending<Result<(), StoreError>>> {
        self.store.replace(Some(store));
        let running = self.store.clone();
        Ok(Box::new(move || running.take().unwrap().stop()))
    }

    fn run_router(&self, _: usize, router: Router, porch: Arc<Porch>, _: Option<usize>) -> io::Result<Ending<()>> {
        self.seats.borrow_mut().push(Seat { router, porch, is_asleep: false });
        let seats = self.seats.clone();
        Ok(Box::new(move || drop(seats.take())))
    }

    fn park(&self, _: Option<Duration>) {
        self.turns.set(self.turns.get() + 1);
        self.turn_any();
    }
}
