//! Clients' pools of loans coming and going.

use super::broker::Broker;
use super::clients::{Answer, out_of_resources};
use crate::queue::loans::Pool;
use crate::router::{ClientId, Router};
use crate::settings::Limits;
use ringway_ipc::control::Reply;
use ringway_ipc::shm::loans::MAX_SLOTS;
use ringway_ipc::{Limit, Refusal};
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Far more than a client asks for, and little enough that no client uses up the daemon's address space.
const MAX_POOL_BYTES: usize = 8 * Limits::LARGEST_MESSAGE;

impl Broker {
    pub fn open_pool(&mut self, client: ClientId, slot_bytes: usize, slots: usize) -> Result<Answer, Refusal> {
        self.check_ring_count()?;
        let is_whole_pages = slot_bytes.is_power_of_two() && slot_bytes >= rustix::param::page_size();
        if !is_whole_pages || !(1..=MAX_SLOTS).contains(&slots) || slot_bytes > MAX_POOL_BYTES / slots {
            return Err(Refusal::Invalid(format!("a pool cannot have {slots} slots of {slot_bytes} bytes")));
        }
        let (pool, descriptors) = self.fleet.budget.loans.open(slot_bytes, slots).map_err(out_of_resources)?;
        Ok(self.give_pool(client, pool, descriptors.into()))
    }

    pub fn open_single_pool(&mut self, client: ClientId, len: usize) -> Result<Answer, Refusal> {
        self.check_ring_count()?;
        Limit::check("the message's size in bytes", len, self.limits.max_message_bytes, "--max-message-bytes")?;
        let (pool, file) = self.fleet.budget.loans.open_single(len.max(1)).map_err(out_of_resources)?;
        Ok(self.give_pool(client, pool, vec![file]))
    }

    fn give_pool(&mut self, client: ClientId, pool: Arc<Pool>, descriptors: Vec<OwnedFd>) -> Answer {
        self.fleet.on_each(|_| {
            let pool = pool.clone();
            move |router: &mut Router| router.add_pool(client, pool)
        });
        let reply = Reply::Pool(pool.id);
        self.client(client).pools.insert(pool.id, pool);
        Answer { reply, descriptors }
    }

    /// The client's frames have been flushed, so none that is still to be routed is from this pool.
    pub fn close_pool(&mut self, client: ClientId, id: u64) {
        let Some(pool) = self.client(client).pools.remove(&id) else { return };
        self.fleet.on_each(|_| move |router: &mut Router| router.remove_pool(id));
        self.fleet.budget.loans.close(&pool);
    }

    pub fn map_pool(&self, id: u64, mut known: Vec<u64>) -> Result<Answer, Refusal> {
        let pools = &self.fleet.budget.loans;
        let pool = pools.get(id).ok_or_else(|| Refusal::Invalid(format!("there is no pool {id}")))?;
        let descriptor = pool.descriptor.try_clone().map_err(out_of_resources)?;
        known.push(id);
        known.retain(|&id| pools.get(id).is_none_or(|pool| !pool.is_reused()));
        Ok(Answer {
            reply: Reply::Mapped { slot_bytes: pool.slot_bytes as u64, closed: known },
            descriptors: vec![descriptor],
        })
    }
}
