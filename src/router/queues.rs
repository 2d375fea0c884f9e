//! Every queue as one router sees it: its own in full, the others as a link and a gauge.

use super::agenda::{self, Agenda};
use super::confirms::Trail;
use super::link::LinkOut;
use super::outlet::{Context, Outlet};
use super::pool::Pool;
use super::replies::{self, Reply, Sender};
use crate::queue::{Gauge, Identity, Lane, Parcel, Queue, Services, note};
use crate::topology::{Overflow, QueueId, QueueRules};
use foldhash::HashSet;
use ringway_ipc::shm::frame::{Header, Run, flag};
use ringway_ipc::shm::memory::Span;
use ringway_ipc::{Limit, Refusal};
use std::sync::Arc;

/// Queues that wait for their consumers get this many looks a turn between them, however many they are.
const VISITS_PER_TURN: usize = 4;

/// A queue that lives on this router.
pub struct Resident {
    pub queue: Queue<Outlet>,
    /// Whether it is listed in `Queues::touched`.
    touched: bool,
    entry: agenda::Entry,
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

    /// Fails if the daemon cannot afford to give `bytes` to each of `targets`.
    #[inline(always)]
    pub fn admit(&self, bytes: usize, targets: &[QueueId]) -> Result<(), Limit> {
        let is_full = |id| self.identity(id).is_some_and(|queue| queue.gauge.is_full());
        self.context.budget.admit(bytes, targets.len(), || targets.iter().any(is_full))
    }

    /// Likewise for a loan, which costs nothing more in the queues that borrow it.
    pub fn admit_loan(&self, parcel: Parcel<'_>, targets: &[QueueId]) -> Result<(), Limit> {
        let copies = |id: &&QueueId| {
            let (len, is_direct) = (parcel.run.header.body_len(), self.is_direct(id));
            self.identity(id).is_some_and(|queue| {
                queue.durable && parcel.has(flag::PERSISTENT) || !queue.gauge.would_borrow(len, is_direct)
            })
        };
        let copiers = targets.iter().filter(copies).count();
        // The loan itself is in the budget already, and is held to the ceiling too.
        self.context.budget.admit(parcel.run.bytes() * copiers, targets.len().min(1), || true)
    }

    #[inline(always)]
    fn identity(&self, id: &QueueId) -> Option<&Identity> {
        match self.slots.get(id.0 as usize)? {
            Slot::Here(resident) => Some(resident.queue.identity()),
            Slot::Elsewhere { identity, .. } => Some(identity),
            Slot::Vacant => None,
        }
    }

    #[inline(always)]
    fn is_direct(&self, id: &QueueId) -> bool {
        matches!(self.slots.get(id.0 as usize), Some(Slot::Here(here)) if here.queue.is_direct())
    }

    /// Whether a message for `targets` must go by [`Queues::deliver_from`].
    #[inline(always)]
    pub fn may_reply(&self, targets: &[QueueId]) -> bool {
        !self.replying.is_empty() && targets.iter().any(|id| self.replying.contains(id))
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

    /// [`Queues::deliver`], with somebody to reply to.
    pub fn deliver_from(&mut self, sender: impl FnOnce() -> Sender, parcel: Parcel<'_>, targets: &[QueueId]) -> bool {
        let sender = self.may_reply(targets).then(sender);
        self.replying_to(sender, parcel, |queues| queues.deliver(parcel, targets))
    }

    /// Runs `deliver` for `parcel`. Without a `sender` to tell, no queue refuses it.
    #[inline(always)]
    pub fn replying_to<T>(
        &mut self,
        sender: Option<Sender>,
        parcel: Parcel<'_>,
        deliver: impl FnOnce(&mut Queues) -> T,
    ) -> T {
        self.sender = sender;
        let outcome = deliver(self);
        if let Some(Sender { replies, sequence, .. }) = self.sender.take()
            && let Some((queue, accepted)) = self.refusal.take()
            && let Some(refused) = parcel.after(accepted)
        {
            let (sequence, reason) = (sequence + accepted as u64, Refusal::QueueFull(queue.to_string()));
            replies::returned(refused, sequence, reason, &self.context.budget)
                .for_each(|returned| replies.push(Reply::Refused(returned)));
        }
        outcome
    }

    /// [`Queues::admit`] and [`Queues::deliver`] for one plain message without a route id. Its usual way calls
    /// nothing, so that the caller's loop keeps its state in registers.
    #[inline(always)]
    pub fn deliver_one(&mut self, header: Header, metadata: &[u8], body: Span<'_>, targets: &[QueueId]) -> bool {
        let run = Run::one(header, metadata, body);
        if let [id] = *targets
            && let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize)
            && resident.touched
            && resident.queue.pass_one(|outlet| outlet.take_at_once(&run))
        {
            note!(Passed(id, crate::queue::Held::copy(Parcel::new(run, None))));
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
        if parcel.loan.is_none() && Pool::suits(&parcel.run, targets.len()) {
            self.deliver_through_pool(parcel, targets);
        } else {
            self.enqueue(parcel, targets);
        }
    }

    #[inline(never)]
    fn deliver_through_pool(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        if !targets.iter().any(|id| self.is_direct(id)) {
            return self.enqueue(parcel, targets);
        }
        let pooled = self.context.pool.add(&parcel.run);
        self.enqueue(Parcel { pooled: pooled.as_ref(), ..parcel }, targets);
        self.pool_misses += usize::from(pooled.is_none());
        // Consumers that have gone quiet keep their leases until they are asked. Asking them all is
        // spread over so many misses that it adds a constant to each.
        if self.pool_misses > self.slots.len() {
            self.pool_misses = 0;
            let (queues, context, _) = self.residents();
            queues.flat_map(Queue::consumers).for_each(|consumer| consumer.outlet.return_leases(context));
        }
    }

    #[inline(always)]
    fn enqueue(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        for &id in targets {
            let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { continue };
            if !resident.touched {
                resident.touched = true;
                self.touched.push(id);
            }
            note!(Offered(id, crate::queue::Held::copy(Parcel::new(parcel.run, parcel.route))));
            let passed = resident.queue.pass(parcel, &mut self.context);
            if passed < parcel.count() {
                self.enqueue_by_the_rules(id, parcel, passed);
            }
        }
    }

    #[inline(never)]
    fn enqueue_by_the_rules(&mut self, id: QueueId, parcel: Parcel<'_>, passed: usize) {
        let (Slot::Here(resident), Some(rest)) = (&mut self.slots[id.0 as usize], parcel.after(passed)) else { return };
        let queue = &mut resident.queue;
        note_if_full(&mut self.obstacles, id, queue.gauge());
        let admission = queue.admit(rest, self.sender.is_some(), &mut self.context, &mut self.services);
        self.context.congested |= admission.lagging;
        let Some(sender) = &self.sender else { return };
        let accepted = passed + admission.accepted;
        if accepted < self.refusal.as_ref().map_or(parcel.count(), |&(_, fewest)| fewest) {
            self.refusal = Some((queue.identity().name.clone(), accepted));
        }
        if queue.gauge().is_over_limit() {
            sender.replies.push(Reply::Blocks(sender.sequence, (id, queue.gauge().clone())));
        }
    }

    #[inline(never)]
    fn forward(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) -> bool {
        self.links.iter_mut().flatten().for_each(|link| link.staged.clear());
        let mut durable = false;
        for &id in targets {
            if let Some(Slot::Elsewhere { router, identity }) = self.slots.get(id.0 as usize)
                && let Some(link) = &mut self.links[*router]
            {
                link.staged.push(id);
                durable |= identity.durable;
                note_if_full(&mut self.obstacles, id, &identity.gauge);
            }
        }
        if !self.links.iter_mut().flatten().all(|link| link.staged.is_empty() || link.reserve(parcel)) {
            return false;
        }
        for link in self.links.iter_mut().flatten().filter(|link| !link.staged.is_empty()) {
            link.send(parcel, self.sender.as_ref());
            self.crossed = true;
        }
        self.services.stored |= durable && parcel.has(flag::PERSISTENT);
        true
    }

    /// What the messages that were delivered since the last call have to wait for.
    #[inline(always)]
    pub fn take_trail(&mut self) -> Trail {
        Trail { crossed: std::mem::take(&mut self.crossed), stored: std::mem::take(&mut self.services.stored) }
    }

    /// Shows consumers, other routers and the store all that was delivered.
    #[inline(always)]
    pub fn commit(&mut self) {
        for index in 0..self.touched.len() {
            let id = self.touched[index];
            let Slot::Here(resident) = &mut self.slots[id.0 as usize] else { continue };
            resident.touched = false;
            // Waiting for its visit, a backlog that is one of many would fill faster than it drains.
            if resident.queue.is_stirred() {
                self.serve(id);
            } else {
                commit_outlets(&mut resident.queue);
            }
        }
        self.touched.clear();
        self.links.iter_mut().flatten().for_each(LinkOut::commit);
        self.services.store.submit();
    }

    /// Returns whether anything happened.
    #[inline(never)]
    fn serve(&mut self, id: QueueId) -> bool {
        let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { return false };
        let worked = resident.queue.serve(&mut self.context, &mut self.services);
        commit_outlets(&mut resident.queue);
        self.agenda.file(id, &mut resident.entry, &resident.queue);
        worked
    }

    /// Serves the queues that wait for a consumer (a few, or all), for the clock or for the store.
    /// Returns whether anything happened.
    #[inline(always)]
    pub fn attend(&mut self, all: bool) -> bool {
        let waiting = self.agenda.visited.len();
        let mut worked = false;
        for _ in 0..if all { waiting } else { waiting.min(VISITS_PER_TURN) } {
            worked |= self.visit();
        }
        if self.agenda.first_alarm().is_some() {
            worked |= self.ring_alarm();
        }
        if self.services.store.has_loaded() {
            worked |= self.take_loaded();
        }
        worked
    }

    fn visit(&mut self) -> bool {
        let id = self.agenda.next_visit();
        let worked = self.serve(id);
        if let Slot::Here(resident) = &mut self.slots[id.0 as usize]
            && !resident.queue.needs_visits()
        {
            self.agenda.end_visits(&mut resident.entry);
        }
        worked
    }

    #[inline(never)]
    fn ring_alarm(&mut self) -> bool {
        let now = self.services.clock.now_ms();
        let Some((_, id)) = self.agenda.first_alarm().filter(|&(due, _)| due <= now) else { return false };
        if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
            self.agenda.silence(id, &mut resident.entry);
        }
        self.serve(id);
        true
    }

    /// The milliseconds until a message may expire.
    pub fn until_alarm(&self) -> Option<u64> {
        self.agenda.first_alarm().map(|(due, _)| due.saturating_sub(self.services.clock.now_ms()))
    }

    #[inline(never)]
    fn take_loaded(&mut self) -> bool {
        let Some(loaded) = self.services.store.take_loaded() else { return false };
        self.with(Lane::reader_of(&loaded), |queue, context, services| queue.receive(&loaded, context, services));
        true
    }

    /// Asks the consumers that a queue waits for to ring the doorbell.
    pub fn set_router_asleep(&mut self, asleep: bool) {
        for id in &self.agenda.visited {
            if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
                resident.queue.consumers().iter().for_each(|consumer| consumer.outlet.set_router_asleep(asleep));
            }
        }
    }
}

#[inline(always)]
fn commit_outlets(queue: &mut Queue<Outlet>) {
    queue.consumers().iter_mut().for_each(|consumer| consumer.outlet.commit());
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
