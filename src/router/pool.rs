//! One copy of a run, which needs no headers, for however many consumers it goes to.
//!
//! The router copies the bodies into a region that its consumers map read-only, and each delivery
//! ring gets a single frame that points at them. A chunk of the region is reused once no ring holds a
//! lease on it. If none is free, runs are copied into each ring as frames, so a stalled consumer that
//! keeps chunks costs the others some speed and nothing else.

use crate::queue::Pooled;
use ringway_ipc::shm::frame::{PooledRun, Run, align};
use ringway_ipc::shm::memory::{Access, Region};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS: usize = 64;
/// Below this, copying into each ring is as quick as following a pointer.
const MIN_RUN_BYTES: usize = 512;
/// For one queue, only not having a header for each message pays for the pointer.
const MIN_UNSHARED_MESSAGES: usize = 16;

pub struct Pool {
    region: Region,
    /// A chunk is free when the pool's is its only lease.
    leases: Vec<Arc<()>>,
    /// The chunk that is being filled, and the offset in the region of its first free byte.
    chunk: usize,
    offset: usize,
}

impl Pool {
    /// An empty pool, and the descriptor for consumers.
    pub fn new() -> io::Result<(Pool, OwnedFd)> {
        let (region, descriptor) = Region::create("ringway-pool", CHUNKS * CHUNK_BYTES, Access::ReadOnly)?;
        Ok((Pool { region, leases: (0..CHUNKS).map(|_| Arc::default()).collect(), chunk: 0, offset: 0 }, descriptor))
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Whether sharing `run` among `queues` saves anything.
    #[inline(always)]
    pub fn suits(run: &Run<'_>, queues: usize) -> bool {
        (queues > 1 || run.count >= MIN_UNSHARED_MESSAGES) && (MIN_RUN_BYTES..=CHUNK_BYTES).contains(&run.bytes())
    }

    /// Copies in a run that [`Pool::suits`], unless every chunk is leased.
    pub fn add(&mut self, run: &Run<'_>) -> Option<Pooled> {
        let mut place = PooledRun { header: run.header, at: 0, step: run.step, count: run.count };
        let len = align(place.extent(run.count));
        if self.offset + len > (self.chunk + 1) * CHUNK_BYTES {
            // The lowest, so that consumers that keep up touch the same few chunks again and again.
            self.chunk = self.leases.iter_mut().position(|lease| Arc::get_mut(lease).is_some())?;
            self.offset = self.chunk * CHUNK_BYTES;
        }
        place.at = self.offset;
        self.region.write(place.at, run.metadata.into());
        self.region.write(place.at + align(run.metadata.len()), run.bodies);
        self.offset += len;
        Some(Pooled { place, lease: self.leases[self.chunk].clone() })
    }
}
