//! The ways out of a queue. Each is counted here, so that the counts always add up.

use super::ledger::Portion;
use super::newest::Newest;
use super::{Dying, Identity, Parcel, Services, Stamp};
use crate::routing::Death;
use crate::store::LogId;
use crate::topology::QueueRules;
use ringway_ipc::QueueCounts;
use ringway_ipc::shm::frame::flag;
use std::sync::Arc;

pub struct Books {
    pub identity: Arc<Identity>,
    pub rules: Arc<QueueRules>,
    /// Only those that count messages coming and going.
    pub counts: QueueCounts,
    pub newest: Option<Box<Newest>>,
    /// The messages that such a queue has dropped, and has told no consumer of.
    pub missed: u64,
}

impl Books {
    pub fn log(&self, priority: u8) -> LogId {
        LogId { queue: self.identity.store_id, priority }
    }

    /// Describes all of `parcel`.
    #[inline(always)]
    pub fn portion(&self, parcel: Parcel<'_>, stamp: Stamp) -> Portion {
        Portion { stamp, count: parcel.count(), logged: self.identity.durable && parcel.has(flag::PERSISTENT) }
    }

    #[inline]
    pub fn acknowledge(&mut self, portion: Portion, services: &mut Services) {
        self.counts.settled += portion.count as u64;
        self.retire(portion, services);
    }

    /// For messages that no consumer holds.
    pub fn supersede(&mut self, portion: Portion, services: &mut Services) {
        self.counts.superseded += portion.count as u64;
        self.missed += portion.count as u64;
        self.retire(portion, services);
    }

    /// Drops messages, or sends them to the dead-letter exchange.
    pub fn discard(&mut self, parcel: Parcel<'_>, stamp: Stamp, death: Death, services: &mut Services) {
        let portion = self.portion(parcel, stamp);
        *match death {
            Death::Rejected => &mut self.counts.rejected,
            Death::Expired => &mut self.counts.expired,
            Death::MaxLen => &mut self.counts.overflowed,
        } += portion.count as u64;
        if self.newest.is_some() && death != Death::Rejected {
            self.missed += portion.count as u64;
        }
        let sent = self.dead_letter(parcel, portion.logged.then_some(stamp), death, services);
        self.retire(Portion { logged: portion.logged && !sent, ..portion }, services);
    }

    /// Returns false if there is no dead-letter exchange. `logged` is where the messages are in the store.
    pub fn dead_letter(
        &self,
        parcel: Parcel<'_>,
        logged: Option<Stamp>,
        death: Death,
        services: &mut Services,
    ) -> bool {
        let Some(to) = &self.rules.dead_letter else { return false };
        services.dying.extend((0..parcel.count()).map(|index| {
            let mut body = Vec::new();
            parcel.run.body(index).append_to(&mut body);
            Dying {
                queue: self.identity.clone(),
                to: to.clone(),
                death,
                flags: parcel.run.header.flags(),
                metadata: parcel.metadata().to_vec(),
                body,
                stored: logged.map(|stamp| (self.log(stamp.priority), stamp.after(index).sequence)),
            }
        }));
        true
    }

    #[inline(always)]
    fn retire(&mut self, Portion { stamp, count, logged }: Portion, services: &mut Services) {
        let sequences = stamp.sequence..stamp.after(count).sequence;
        if logged {
            services.store.settle(self.log(stamp.priority), sequences.clone());
        }
        if let Some(newest) = &mut self.newest {
            sequences.for_each(|sequence| newest.remove(sequence));
        }
    }
}
