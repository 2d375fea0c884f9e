//! Every queue as one router sees it: its own in full, the others as a link and a gauge.

use super::BATCH_BYTES;
use super::link::LinkOut;
use super::outlet::{Context, Outlet};
use super::pool::Pool;
use crate::queue::{Budget, Gauge, Parcel, Queue};
use crate::topology::QueueId;
use ringway_ipc::Limit;
use ringway_ipc::shm::frame::{Header, Run};
use ringway_ipc::shm::memory::Span;
use std::sync::Arc;

/// Queues whose consumers are full get this many looks a turn between them, however many they are.
const WAITING_VISITS_PER_TURN: usize = 4;

/// More than a turn can add, so that a backlog empties once its consumer is quick enough.
const DRAIN_BYTES: usize = 4 * BATCH_BYTES;

/// A queue that lives on this router.
pub struct Resident {
    pub queue: Queue<Outlet>,
    /// Whether it is listed in `Queues::touched`, and in `Queues::waiting`.
    touched: bool,
    waiting: bool,
}

/// Where a queue is.
#[derive(Default)]
pub enum Slot {
    #[default]
    Vacant,
    Here(Box<Resident>),
    Elsewhere {
        router: usize,
        gauge: Arc<Gauge>,
    },
}

impl Slot {
    pub fn here(queue: Queue<Outlet>) -> Slot {
        Slot::Here(Box::new(Resident { queue, touched: false, waiting: false }))
    }
}

/// A full queue that holds back a publisher.
pub type Obstacle = (QueueId, Arc<Gauge>);

pub struct Queues {
    slots: Vec<Slot>,
    budget: Arc<Budget>,
    /// Those that have been offered messages since the last commit.
    touched: Vec<QueueId>,
    /// Those that have both a backlog and consumers.
    waiting: Vec<QueueId>,
    next_waiting: usize,
    /// How often the pool was full since leases were last collected.
    pool_misses: usize,
    /// One for each router. Our own is `None`.
    pub links: Vec<Option<LinkOut>>,
    /// The full queues that were given messages, for the publisher that is being served.
    pub obstacles: Vec<Obstacle>,
    /// Whether any message was sent over a link, likewise.
    pub crossed: bool,
    pub context: Context,
}

impl Queues {
    pub fn new(links: Vec<Option<LinkOut>>, budget: Arc<Budget>, context: Context) -> Queues {
        let (touched, waiting, obstacles) = Default::default();
        Queues {
            slots: Vec::new(),
            budget,
            touched,
            waiting,
            next_waiting: 0,
            pool_misses: 0,
            links,
            obstacles,
            crossed: false,
            context,
        }
    }

    /// Puts `slot` in the place of `id`, and returns what was there.
    pub fn replace(&mut self, id: QueueId, slot: Slot) -> Slot {
        let index = id.0 as usize;
        self.slots.resize_with(self.slots.len().max(index + 1), Slot::default);
        let former = std::mem::replace(&mut self.slots[index], slot);
        if matches!(&former, Slot::Here(resident) if resident.waiting) {
            self.waiting.retain(|&waiting| waiting != id);
        }
        former
    }

    /// Runs `action` on a queue of this router, then commits whatever it delivered.
    pub fn with<T>(&mut self, id: QueueId, action: impl FnOnce(&mut Queue<Outlet>, &mut Context) -> T) -> Option<T> {
        let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { return None };
        let outcome = action(&mut resident.queue, &mut self.context);
        finish(id, resident, &mut self.waiting);
        Some(outcome)
    }

    /// Fails if the daemon cannot afford to give `bytes` to each of `targets`.
    #[inline(always)]
    pub fn admit(&self, bytes: usize, targets: &[QueueId]) -> Result<(), Limit> {
        let is_full = |id: &QueueId| match self.slots.get(id.0 as usize) {
            Some(Slot::Here(resident)) => resident.queue.gauge().is_full(),
            Some(Slot::Elsewhere { gauge, .. }) => gauge.is_full(),
            _ => false,
        };
        self.budget.admit(bytes, targets.len(), || targets.iter().any(is_full))
    }

    /// Gives `parcel` to all of `targets`, or to none if a link that it needs has no room.
    #[inline(always)]
    pub fn deliver(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) -> bool {
        if self.links.len() > 1 && !self.forward(parcel, targets) {
            return false;
        }
        self.deliver_here(parcel, targets);
        true
    }

    /// [`Queues::admit`] and [`Queues::deliver`] for one message without a route id. Its usual way calls nothing, so that
    /// the caller's loop keeps its state in registers.
    #[inline(always)]
    pub fn deliver_one(&mut self, header: Header, metadata: &[u8], body: Span<'_>, targets: &[QueueId]) -> bool {
        let run = Run::one(header, metadata, body);
        if let [id] = *targets
            && let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize)
            && resident.touched
            && resident.queue.pass_through(|outlet| outlet.take_at_once(&run))
        {
            return true;
        }
        self.deliver_out_of_line(header, metadata, body, targets)
    }

    #[inline(never)]
    fn deliver_out_of_line(&mut self, header: Header, metadata: &[u8], body: Span<'_>, targets: &[QueueId]) -> bool {
        self.admit(header.stride(), targets).is_ok()
            && self.deliver(Parcel::new(Run::one(header, metadata, body), None), targets)
    }

    /// Gives `parcel` to those of `targets` that live on this router.
    #[inline(always)]
    pub fn deliver_here(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        if Pool::suits(&parcel.run, targets.len()) {
            self.deliver_through_pool(parcel, targets);
        } else {
            self.enqueue(parcel, targets);
        }
    }

    #[inline(never)]
    fn deliver_through_pool(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        let pooled = self.context.pool.add(&parcel.run);
        self.enqueue(Parcel { pooled: pooled.as_ref(), ..parcel }, targets);
        self.pool_misses += usize::from(pooled.is_none());
        // Consumers that have gone quiet keep their leases until they are asked. Asking them all is
        // spread over so many misses that it adds a constant to each.
        if self.pool_misses > self.slots.len() {
            self.pool_misses = 0;
            for slot in &mut self.slots {
                let Slot::Here(resident) = slot else { continue };
                resident.queue.outlets().iter_mut().for_each(|outlet| outlet.return_leases(&mut self.context));
            }
        }
    }

    #[inline(always)]
    fn enqueue(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        for &id in targets {
            let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { continue };
            if resident.queue.has_backlog() {
                note_if_full(&mut self.obstacles, id, resident.queue.gauge());
            }
            if resident.queue.enqueue(parcel, &mut self.context) {
                self.context.congested |= resident.queue.awaits_room();
            }
            if !resident.touched {
                resident.touched = true;
                self.touched.push(id);
            }
        }
    }

    #[inline(never)]
    fn forward(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) -> bool {
        self.links.iter_mut().flatten().for_each(|link| link.staged.clear());
        for &id in targets {
            if let Some(Slot::Elsewhere { router, gauge }) = self.slots.get(id.0 as usize)
                && let Some(link) = &mut self.links[*router]
            {
                link.staged.push(id);
                note_if_full(&mut self.obstacles, id, gauge);
            }
        }
        if !self.links.iter_mut().flatten().all(|link| link.staged.is_empty() || link.reserve(&parcel.run)) {
            return false;
        }
        for link in self.links.iter_mut().flatten().filter(|link| !link.staged.is_empty()) {
            link.send(&parcel.run);
            self.crossed = true;
        }
        true
    }

    /// Shows consumers and other routers all that was delivered.
    #[inline(always)]
    pub fn commit(&mut self) {
        for id in self.touched.drain(..) {
            if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
                resident.touched = false;
                // Waiting for its turn, a backlog that is one of many would fill faster than it drains.
                if resident.queue.awaits_room() {
                    resident.queue.drain(DRAIN_BYTES, &mut self.context);
                }
                finish(id, resident, &mut self.waiting);
            }
        }
        self.links.iter_mut().flatten().for_each(LinkOut::commit);
    }

    /// Moves backlog to consumers that have made room: of a few queues, or of all. Returns the number of messages.
    #[inline(always)]
    pub fn drain_backlogs(&mut self, all: bool) -> usize {
        let visits = if all { self.waiting.len() } else { self.waiting.len().min(WAITING_VISITS_PER_TURN) };
        (0..visits).map(|_| self.drain_next_backlog()).sum()
    }

    fn drain_next_backlog(&mut self) -> usize {
        // Going backwards, a removal moves only entries that have had their look.
        let index = self.next_waiting.checked_sub(1).filter(|&index| index < self.waiting.len());
        self.next_waiting = index.unwrap_or(self.waiting.len() - 1);
        let Slot::Here(resident) = &mut self.slots[self.waiting[self.next_waiting].0 as usize] else { return 0 };
        let count = resident.queue.drain(DRAIN_BYTES, &mut self.context);
        resident.queue.outlets().iter_mut().for_each(Outlet::commit);
        if !resident.queue.awaits_room() {
            resident.waiting = false;
            self.waiting.remove(self.next_waiting);
        }
        count
    }

    /// Asks the consumers that a backlog waits for to ring the doorbell.
    pub fn set_router_asleep(&mut self, asleep: bool) {
        for id in &self.waiting {
            if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
                resident.queue.outlets().iter().for_each(|outlet| outlet.set_router_asleep(asleep));
            }
        }
    }
}

#[inline(always)]
fn finish(id: QueueId, resident: &mut Resident, waiting: &mut Vec<QueueId>) {
    resident.queue.outlets().iter_mut().for_each(Outlet::commit);
    if resident.queue.awaits_room() && !resident.waiting {
        resident.waiting = true;
        waiting.push(id);
    }
}

/// A publisher that is held back by this many queues learns nothing from one more.
const MAX_OBSTACLES: usize = 16;

#[inline]
fn note_if_full(obstacles: &mut Vec<Obstacle>, id: QueueId, gauge: &Arc<Gauge>) {
    if gauge.is_full()
        && obstacles.len() < MAX_OBSTACLES
        && obstacles.iter().all(|(_, known)| !Arc::ptr_eq(known, gauge))
    {
        obstacles.push((id, gauge.clone()));
    }
}
