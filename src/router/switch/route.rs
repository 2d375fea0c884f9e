//! A prepared route, and where it leads.

use crate::queue::RouteName;
use crate::router::Origin;
use crate::routing::{Footprint, Resolution, Tables};
use crate::topology::{ExchangeId, QueueId};
use ringway_ipc::Refusal;
use std::sync::Arc;

pub struct Route {
    pub name: Arc<RouteName>,
    pub owner: Origin,
    /// When the rest was last known to hold, or 0.
    pub epoch: u64,
    pub queues: Vec<QueueId>,
    exchange: ExchangeId,
    is_one_hop: bool,
    may_read_headers: bool,
    footprint: Footprint,
}

impl Route {
    pub fn new(name: Arc<RouteName>, owner: Origin) -> Route {
        let (queues, is_one_hop, may_read_headers, footprint) = Default::default();
        Route { name, owner, epoch: 0, queues, exchange: ExchangeId(0), is_one_hop, may_read_headers, footprint }
    }

    /// Only some headers, and a change to the tables, can change where a route leads.
    #[inline(always)]
    pub fn resolve<'a>(
        &'a mut self,
        properties: &[u8],
        tables: &'a mut Tables,
    ) -> (&'a Arc<RouteName>, Result<Resolution<'a>, Box<Refusal>>) {
        if self.epoch != tables.changes().epoch()
            && let Err(refusal) = self.catch_up(tables)
        {
            return (&self.name, Err(refusal));
        }
        let Route { exchange, is_one_hop, may_read_headers, .. } = *self;
        let flags = if properties.is_empty() { Some(0) } else { Tables::flags_alone(properties, may_read_headers) };
        let resolution = match flags {
            Some(flags) => {
                Ok(Resolution { exchange, queues: &self.queues, has_bcc: false, flags, is_one_hop, may_read_headers })
            }
            None => tables.resolve(self.owner.vhost, self.name.with(properties)),
        };
        (&self.name, resolution)
    }

    #[cold]
    fn catch_up(&mut self, tables: &mut Tables) -> Result<(), Box<Refusal>> {
        let epoch = tables.changes().epoch();
        if self.epoch == 0 || !tables.changes().spares(self.footprint, epoch - self.epoch) {
            let resolution = tables.resolve(self.owner.vhost, self.name.with(&[]))?;
            resolution.queues.clone_into(&mut self.queues);
            Resolution {
                exchange: self.exchange,
                is_one_hop: self.is_one_hop,
                may_read_headers: self.may_read_headers,
                ..
            } = resolution;
            self.footprint = Footprint::of_message(self.name.with(&[]), &resolution);
        }
        self.epoch = epoch;
        Ok(())
    }
}
