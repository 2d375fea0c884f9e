//! A consumer's view of a body that is still in its publisher's pool.

use super::lock;
use super::session::{Session, unexpected};
use crate::control::{Reply, Request};
use crate::error::{Error, Result};
use crate::shm::loans::Place;
use crate::shm::memory::{Region, Span};
use crate::shm::ring::Corrupt;
use foldhash::HashMap;
use rkyv::util::AlignedVec;
use std::sync::{Arc, Mutex, OnceLock};

struct MappedPool {
    region: Region,
    slot_bytes: usize,
}

/// The pools that a connection's consumers have met. The daemon frees a pool's memory when it is done
/// with it, so one that lingers here is only address space.
#[derive(Default)]
pub struct MappedPools(Mutex<HashMap<u64, Arc<MappedPool>>>);

impl MappedPools {
    fn get(&self, session: &Session, id: u64) -> Result<Arc<MappedPool>> {
        let known = match &*lock(&self.0) {
            pools if pools.contains_key(&id) => return Ok(pools[&id].clone()),
            pools => pools.keys().copied().collect(),
        };
        let (reply, mut descriptors) = session.call_for_descriptors(&Request::MapPool { id, known })?;
        let Reply::Mapped { slot_bytes, closed } = reply else { return Err(unexpected(&reply)) };
        let descriptor = descriptors.pop().ok_or_else(|| Error::Protocol("a pool's descriptor is missing".into()))?;
        let pool =
            Arc::new(MappedPool { region: Region::open_read_only(descriptor)?, slot_bytes: slot_bytes as usize });
        let mut pools = lock(&self.0);
        pools.insert(id, pool.clone());
        closed.iter().for_each(|id| drop(pools.remove(id)));
        Ok(pool)
    }
}

/// One loaned body.
pub struct Borrowed {
    pool: Arc<MappedPool>,
    offset: usize,
    len: usize,
    copy: OnceLock<AlignedVec>,
}

impl Borrowed {
    /// The first loan from each pool takes a call to the daemon.
    pub fn at(place: Place, session: &Session) -> Result<Borrowed> {
        let pool = session.loan_pools.get(session, place.pool)?;
        let offset =
            place.offset(pool.slot_bytes, pool.region.size()).ok_or(Corrupt("a loan lies outside its pool"))?;
        Ok(Borrowed { pool, offset, len: place.len as usize, copy: OnceLock::new() })
    }

    /// The body, where its publisher can still change it.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.pool.region.span(self.offset, self.len)
    }

    /// The body as it was when this was first called.
    #[cold]
    pub fn stable(&self) -> &[u8] {
        let frozen = self.pool.region.frozen(self.offset, self.len);
        frozen.unwrap_or_else(|| self.copy.get_or_init(|| self.span().to_aligned()))
    }
}
