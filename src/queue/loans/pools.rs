//! The pools that loaned bodies lie in, and freeing their memory.
//!
//! A pool is *open* while its client may write it. Once it is closed, each slot's pages are freed as soon as no
//! lease needs them. That can take milliseconds, so a router only asks for it, and the control thread does it.

use crate::queue::Budget;
use crossbeam::queue::SegQueue;
use foldhash::HashMap;
use ringway_ipc::shm::loans::{self, MAX_SLOTS, Place};
use ringway_ipc::shm::memory::{Access, Region, SignalsPage, Span, create_file, fill_and_freeze};
use ringway_ipc::shm::ring::Corrupt;
use rustix::fs::{Mode, OFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Notify;

const CLOSED: u64 = 1 << MAX_SLOTS;
/// Each pool takes a descriptor and two mappings. While this many linger for their last loans, queues borrow no more.
const MAX_CLOSED_POOLS: usize = 512;

pub struct Pool {
    pub id: u64,
    pub slot_bytes: usize,
    region: Region,
    /// Read-only, for consumers.
    pub descriptor: OwnedFd,
    /// Its client's, unless it is for a single body.
    signals: Option<SignalsPage>,
    /// The slots that are lent, and [`CLOSED`]. Its users order themselves by `ORDERING(slot-state)`.
    state: AtomicU64,
    /// The length of the body in each lent slot.
    lens: [AtomicU32; MAX_SLOTS],
}

impl Pool {
    /// Whether further loans may come from it, so that it pays a consumer to keep it mapped.
    pub fn is_reused(&self) -> bool {
        self.signals.is_some() && self.state.load(Relaxed) & CLOSED == 0
    }
}

fn read_only(file: &OwnedFd) -> io::Result<OwnedFd> {
    rustix::fs::fchmod(file, Mode::RUSR)?;
    Ok(rustix::fs::open(
        format!("/proc/self/fd/{}", file.as_raw_fd()),
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// All pools of a daemon.
#[derive(Default)]
pub struct Pools {
    /// A router takes this lock only to copy a body that is too large for a ring.
    all: Mutex<HashMap<u64, Arc<Pool>>>,
    last_id: AtomicU64,
    /// How many of them are closed. It only steers.
    closed: AtomicUsize,
    /// Closed pools with pages to free, and the call to [`Pools::sweep`].
    spent: SegQueue<u64>,
    pub needs_sweeping: Notify,
    frozen: AtomicBool,
}

impl Pools {
    fn all(&self) -> MutexGuard<'_, HashMap<u64, Arc<Pool>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, region: Region, descriptor: OwnedFd, slot_bytes: usize, signals: Option<SignalsPage>) -> Arc<Pool> {
        let id = self.last_id.fetch_add(1, Relaxed) + 1;
        let (state, lens) = (AtomicU64::new(0), std::array::from_fn(|_| AtomicU32::new(0)));
        let pool = Arc::new(Pool { id, slot_bytes, region, descriptor, signals, state, lens });
        self.all().insert(id, pool.clone());
        pool
    }

    /// A pool for a client to write, and the descriptors to give it.
    pub fn open(&self, slot_bytes: usize, slots: usize) -> io::Result<(Arc<Pool>, [OwnedFd; 2])> {
        let (region, writable) = Region::create("ringway-loans", slots * slot_bytes, Access::ReadWrite)?;
        let (signals, signals_descriptor) = SignalsPage::create()?;
        // A seal against writing would also keep its pages from being freed.
        Ok((self.add(region, read_only(&writable)?, slot_bytes, Some(signals)), [writable, signals_descriptor]))
    }

    /// A pool for one body of `len` bytes, and the file for [`fill_and_freeze`].
    pub fn open_single(&self, len: usize) -> io::Result<(Arc<Pool>, OwnedFd)> {
        let writable = create_file("ringway-large", len)?;
        let descriptor = read_only(&writable)?;
        Ok((self.add(Region::open_read_only(descriptor.try_clone()?)?, descriptor, len, None), writable))
    }

    pub fn get(&self, id: u64) -> Option<Arc<Pool>> {
        self.all().get(&id).cloned()
    }

    pub fn are_too_many(&self) -> bool {
        self.closed.load(Relaxed) >= MAX_CLOSED_POOLS
    }

    /// Nobody writes the pool any more, and no router lends from it.
    pub fn close(&self, pool: &Pool) {
        // ORDERING(slot-state): either `Buffer::drop` sees this, or the sweep sees that slot free.
        pool.state.fetch_or(CLOSED, AcqRel);
        self.closed.fetch_add(1, Relaxed);
        self.ask_for_sweep(pool);
    }

    fn ask_for_sweep(&self, pool: &Pool) {
        self.spent.push(pool.id);
        self.needs_sweeping.notify_one();
    }

    /// Frees what closed pools no longer need.
    pub fn sweep(&self) {
        while let Some(id) = self.spent.pop() {
            let Some(pool) = self.get(id) else { continue };
            // ORDERING(slot-state): pairs with `Buffer::drop`, after which no router reads that slot.
            let state = pool.state.load(Acquire);
            // Consumers may keep their mapping for long after, unless it was for a single body.
            let slots = if pool.signals.is_some() { pool.region.size() / pool.slot_bytes } else { 0 };
            for slot in 0..slots {
                let len = if state & 1 << slot == 0 { 0 } else { pool.lens[slot].load(Relaxed) as usize };
                let (start, kept) = (slot * pool.slot_bytes, len.next_multiple_of(rustix::param::page_size()));
                if let Err(error) = pool.region.discard(start + kept..start + pool.slot_bytes) {
                    tracing::warn!("cannot free the memory of a loan: {error}");
                }
            }
            if state == CLOSED {
                self.all().remove(&id);
                self.closed.fetch_sub(1, Relaxed);
            }
        }
    }

    /// For a daemon that stops: its consumers may still be reading, so no slot goes back from now on.
    pub fn freeze(&self) {
        // A router calls this before it drops anything, and it publishes nothing else.
        self.frozen.store(true, Relaxed);
    }
}

/// One body in a pool. It counts against the budget once, however many queues have it.
pub struct Buffer {
    pool: Arc<Pool>,
    pub place: Place,
    budget: Arc<Budget>,
}

impl Buffer {
    /// Takes over the slot that a publisher names.
    pub fn at(place: Place, pool: &Arc<Pool>, budget: &Arc<Budget>) -> Result<Buffer, Corrupt> {
        place.offset(pool.slot_bytes, pool.region.size()).ok_or(Corrupt("a loan lies outside its pool"))?;
        // No part of such a pool can be freed, so all of it must be charged.
        if pool.signals.is_none() && place.len as usize != pool.slot_bytes {
            return Err(Corrupt("a large message does not fill its pool"));
        }
        // ORDERING(slot-state): pairs with `Buffer::drop`, which comes before the slot's return.
        if pool.state.fetch_or(1 << place.slot, AcqRel) & 1 << place.slot != 0 {
            return Err(Corrupt("it published a loan twice"));
        }
        // The sweep reads this only once the pool is closed, which waits for a job on every router.
        pool.lens[place.slot as usize].store(place.len, Relaxed);
        budget.charge(place.len as usize, 0);
        Ok(Buffer { pool: pool.clone(), place, budget: budget.clone() })
    }

    /// Copies a body into a closed pool of its own.
    pub fn copy(body: Span<'_>, budget: &Arc<Budget>) -> io::Result<Buffer> {
        let (pool, file) = budget.loans.open_single(body.size())?;
        let buffer = Buffer::at(Place { pool: pool.id, slot: 0, len: body.size() as u32 }, &pool, budget);
        budget.loans.close(&pool);
        fill_and_freeze(file, body)?;
        buffer.map_err(io::Error::other)
    }

    pub fn body(&self) -> Span<'_> {
        self.pool.region.span(self.place.slot as usize * self.pool.slot_bytes, self.place.len as usize)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let pools = &self.budget.loans;
        self.budget.charge(0, self.place.len as usize);
        if pools.frozen.load(Relaxed) {
            return;
        }
        // ORDERING(slot-state): see `Pools::close` and `Pools::sweep`.
        if self.pool.state.fetch_and(!(1 << self.place.slot), AcqRel) & CLOSED != 0 {
            pools.ask_for_sweep(&self.pool);
        } else if let Some(signals) = &self.pool.signals {
            loans::give_back(signals, self.place.slot);
        }
    }
}
