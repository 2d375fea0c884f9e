//! Giving routed messages to their queues, here or over a link.

use super::{Queues, Slot, note_if_full};
use crate::queue::{Identity, Parcel, Queue, RouteName, note};
use crate::router::BATCH_BYTES;
use crate::router::pool::Pool;
use crate::router::replies::{self, Reply, Sender};
use crate::topology::QueueId;
use ringway_ipc::shm::frame::{Header, Run, flag};
use ringway_ipc::shm::memory::Span;
use ringway_ipc::{Limit, Refusal};
use std::sync::Arc;

/// However small a run is, it costs a queue as much as this many bytes of a long one.
const MIN_DELIVERY_BYTES: usize = 128;

impl Queues {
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

    /// [`Queues::admit`] and [`Queues::deliver`] for one message that is neither persistent nor expiring.
    /// Its usual way calls nothing, so that the caller's loop keeps its state in registers. If `URGENT`, that way
    /// also commits at once, and finds room for the next such message while none waits.
    #[inline(always)]
    pub fn deliver_one<const URGENT: bool>(
        &mut self,
        header: Header,
        route: Option<&Arc<RouteName>>,
        metadata: &[u8],
        body: Span<'_>,
        targets: &[QueueId],
    ) -> bool {
        let run = Run::one(header, metadata, body);
        if let [id] = *targets
            && let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize)
            && resident.queue.pass_one(
                #[inline(always)]
                |outlet| {
                    let knows_route = route.is_none_or(|route| outlet.knows(header.route(), route));
                    let taken = knows_route && outlet.take_at_once(&run);
                    if URGENT && taken {
                        outlet.commit();
                        outlet.has_room(run.bytes(), &mut self.context);
                    }
                    taken
                },
            )
        {
            note!(Passed(id, crate::queue::Held::copy(Parcel::new(run, route))));
            if !URGENT {
                resident.touch(id, &mut self.touched);
            }
            return true;
        }
        self.deliver_out_of_line(header, route, metadata, body, targets)
    }

    /// [`Queues::deliver_one`] without its usual way.
    #[inline(never)]
    pub fn deliver_out_of_line(
        &mut self,
        header: Header,
        route: Option<&Arc<RouteName>>,
        metadata: &[u8],
        body: Span<'_>,
        targets: &[QueueId],
    ) -> bool {
        self.deliver_checked(Parcel::new(Run::one(header, metadata, body), route), targets)
    }

    /// [`Queues::admit`] and [`Queues::deliver`] for a run that is no loan, and whose properties call for no flag.
    /// If it returns false, it has done nothing.
    #[inline(always)]
    pub fn deliver_plain(&mut self, run: Run<'_>, route: Option<&Arc<RouteName>>, targets: &[QueueId]) -> bool {
        match run.count {
            1 if run.header.flags() & flag::PERSISTENT == 0 => {
                self.deliver_one::<false>(run.header, route, run.metadata, run.bodies, targets)
            }
            _ => self.deliver_checked(Parcel::new(run, route), targets),
        }
    }

    #[inline(always)]
    fn deliver_checked(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) -> bool {
        !self.may_reply(targets) && self.admit(parcel.run.bytes(), targets).is_ok() && self.deliver(parcel, targets)
    }

    /// Gives `parcel` to those of `targets` that live on this router.
    #[inline(always)]
    pub fn deliver_here(&mut self, parcel: Parcel<'_>, targets: &[QueueId]) {
        if targets.len() > 1 {
            let bytes = parcel.run.bytes().clamp(MIN_DELIVERY_BYTES, BATCH_BYTES);
            self.spread_bytes = self.spread_bytes.wrapping_add(targets.len() * bytes);
        }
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
            resident.touch(id, &mut self.touched);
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
}
