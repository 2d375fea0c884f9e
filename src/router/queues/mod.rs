//! Every queue as one router sees it: its own in full, the others as a link and a gauge.

mod attending;
mod delivering;

use super::agenda::{self, Agenda};
use super::confirms::Trail;
use super::link::LinkOut;
use super::outlet::{Context, Outlet};
use super::replies::Sender;
use crate::queue::{Gauge, Identity, Queue, Services};
use crate::topology::{Overflow, QueueId, QueueRules};
use foldhash::HashSet;
use std::sync::Arc;

/// A queue that lives on this router.
pub struct Resident {
    pub queue: Queue<Outlet>,
    /// Whether it is listed in `Queues::touched`.
    touched: bool,
    entry: agenda::Entry,
}

impl Resident {
    #[inline(always)]
    fn touch(&mut self, id: QueueId, touched: &mut Vec<QueueId>) {
        if !self.touched {
            self.touched = true;
            touched.push(id);
        }
    }
}

/// Where a queue is.
#[derive(Default)]
pub enum Slot {
    #[default]
    Vacant,
    Here(Box<Resident>),
    Elsewhere {
        router: usize,
        identity: Arc<Identity>,
    },
}

impl Slot {
    pub fn here(queue: Queue<Outlet>) -> Slot {
        Slot::Here(Box::new(Resident { queue, touched: false, entry: agenda::Entry::default() }))
    }
}

/// A full queue that holds back a publisher.
pub type Obstacle = (QueueId, Arc<Gauge>);

pub struct Queues {
    slots: Vec<Slot>,
    /// Those that have been offered messages since the last commit.
    touched: Vec<QueueId>,
    agenda: Agenda,
    /// Those, on any router, that may have a [`Reply`] for a publisher.
    replying: HashSet<QueueId>,
    /// Whose the parcel in hand is, if it goes to one of those.
    sender: Option<Sender>,
    /// The queue that has refused the most of that parcel, and how many messages it took.
    refusal: Option<(Arc<str>, usize)>,
    /// How often the pool was full since leases were last collected.
    pool_misses: usize,
    /// What messages with several queues have come to in all of them, since the router last gave way.
    pub spread_bytes: usize,
    /// One for each router. Our own is `None`.
    pub links: Vec<Option<LinkOut>>,
    /// The full queues that were given messages, for the publisher that is being served.
    pub obstacles: Vec<Obstacle>,
    /// Whether any message was sent over a link, likewise.
    crossed: bool,
    pub context: Context,
    pub services: Services,
}

impl Queues {
    pub fn new(links: Vec<Option<LinkOut>>, context: Context, services: Services) -> Queues {
        Queues {
            slots: Vec::new(),
            touched: Vec::new(),
            agenda: Agenda::default(),
            replying: HashSet::default(),
            sender: None,
            refusal: None,
            pool_misses: 0,
            spread_bytes: 0,
            links,
            obstacles: Vec::new(),
            crossed: false,
            context,
            services,
        }
    }

    /// Puts `slot` in the place of `id`, and returns what was there.
    pub fn replace(&mut self, id: QueueId, slot: Slot) -> Slot {
        let index = id.0 as usize;
        self.slots.resize_with(self.slots.len().max(index + 1), Slot::default);
        let mut former = std::mem::replace(&mut self.slots[index], slot);
        if let Slot::Here(resident) = &mut former {
            self.agenda.forget(id, &mut resident.entry);
        }
        self.replying.remove(&id);
        former
    }

    /// Follows the rules of a queue on any router.
    pub fn set_rules(&mut self, id: QueueId, rules: &Arc<QueueRules>) {
        self.replying.remove(&id);
        self.replying.extend((rules.overflow != Overflow::DropHead).then_some(id));
        self.with(id, |queue, _, _| queue.set_rules(rules.clone()));
    }

    /// Runs `action` on a queue of this router, then serves it.
    pub fn with<T>(
        &mut self,
        id: QueueId,
        action: impl FnOnce(&mut Queue<Outlet>, &mut Context, &mut Services) -> T,
    ) -> Option<T> {
        let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { return None };
        let outcome = action(&mut resident.queue, &mut self.context, &mut self.services);
        self.serve(id);
        self.services.store.submit();
        Some(outcome)
    }

    /// The queues of this router.
    pub fn residents(&mut self) -> (impl Iterator<Item = &mut Queue<Outlet>>, &mut Context, &mut Services) {
        let queues = self.slots.iter_mut().filter_map(|slot| match slot {
            Slot::Here(resident) => Some(&mut resident.queue),
            _ => None,
        });
        (queues, &mut self.context, &mut self.services)
    }

    /// What the messages that were delivered since the last call have to wait for.
    #[inline(always)]
    pub fn take_trail(&mut self) -> Trail {
        Trail { crossed: std::mem::take(&mut self.crossed), stored: std::mem::take(&mut self.services.stored) }
    }
}

/// A publisher that is held back by this many queues learns nothing from one more.
const MAX_OBSTACLES: usize = 16;

#[inline]
pub fn note_if_full(obstacles: &mut Vec<Obstacle>, id: QueueId, gauge: &Arc<Gauge>) {
    if gauge.is_full()
        && obstacles.len() < MAX_OBSTACLES
        && obstacles.iter().all(|(_, known)| !Arc::ptr_eq(known, gauge))
    {
        obstacles.push((id, gauge.clone()));
    }
}
