//! One copy of a run for all the consumers that it fans out to.
//!
//! The router writes the run into a region that its consumers map read-only, and each delivery ring
//! gets a single frame that points at it. A chunk of the region is reused once no ring holds a lease
//! on it. If none is free, runs are copied into each ring as usual, so a stalled consumer that keeps
//! chunks costs the others some speed and nothing else.

use crate::queue::Pooled;
use ringway_ipc::shm::frame::Run;
use ringway_ipc::shm::memory::{Access, Region};
use ringway_ipc::shm::ring::write_run;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS: usize = 64;
/// Below this, copying into each ring is as quick as following a pointer.
const MIN_RUN_BYTES: usize = 512;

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
        queues > 1 && (MIN_RUN_BYTES..=CHUNK_BYTES).contains(&run.bytes())
    }

    /// Copies in a run that [`Pool::suits`], unless every chunk is leased.
    pub fn add(&mut self, run: &Run<'_>) -> Option<Pooled> {
        if self.offset + run.bytes() > (self.chunk + 1) * CHUNK_BYTES {
            // The lowest, so that consumers that keep up touch the same few chunks again and again.
            self.chunk = self.leases.iter_mut().position(|lease| Arc::get_mut(lease).is_some())?;
            self.offset = self.chunk * CHUNK_BYTES;
        }
        let offset = self.offset;
        write_run(&mut self.region, offset, run);
        self.offset += run.bytes();
        Some(Pooled { offset, lease: self.leases[self.chunk].clone() })
    }
}
