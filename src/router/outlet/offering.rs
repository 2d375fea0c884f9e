//! The ways to write messages into a delivery ring, other than as one copy that fits.

use super::{Context, Outlet, RECENT_ROUTES};
use crate::queue::loans::Lease;
use crate::queue::{Pooled, RouteName};
use ringway_ipc::shm::frame::{HEADER_BYTES, MAX_INLINE_BYTES, Run, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::memory::Span;
use std::sync::Arc;

/// A consumer that holds this many loans is not given a copy of a body that is too large for its ring.
const LOANS_BEFORE_A_LARGE_COPY: usize = 2;

impl Outlet {
    /// Makes sure that the consumer knows what `id` means. Fails if there is no room to tell it.
    #[inline(never)]
    pub(super) fn introduce(&mut self, id: u32, route: &Arc<RouteName>, context: &mut Context) -> bool {
        if !self.routes.get(&id).is_some_and(|known| Arc::ptr_eq(known, route)) {
            let names = route.with(&[]).to_vec();
            let definition = Run::single(kind::ROUTE, id, 0, &names, [].as_slice().into());
            if !self.tell(&definition, context) {
                return false;
            }
            if let Some(former) = self.routes.insert(id, route.clone()) {
                self.former_routes.push_back((self.writer.position(), id, former));
            }
        }
        self.recent_routes[id as usize % RECENT_ROUTES] = Arc::as_ptr(route).addr();
        true
    }

    /// Points the consumer at a run in the pool, if there is room for all of it.
    #[inline(never)]
    pub(super) fn offer_pooled(&mut self, pooled: &Pooled, run: Run<'_>, context: &mut Context) -> bool {
        if !self.has_room(run.bytes(), context) {
            return false;
        }
        self.writer.append_pooled(pooled.place);
        self.count_taken(run.count);
        match self.leases.back_mut() {
            Some((end, lease)) if Arc::ptr_eq(lease, &pooled.lease) => *end = self.writer.position(),
            _ => self.leases.push_back((self.writer.position(), pooled.lease.clone())),
        }
        true
    }

    /// Points the consumer at the body of a single message, if there is room.
    #[inline(never)]
    pub(super) fn offer_loan(&mut self, run: Run<'_>, loan: Option<&Arc<Lease>>, context: &mut Context) -> bool {
        let nothing = Span::from([].as_slice());
        let message = Run::one(run.header.recast(kind::MESSAGE, 0).with_flags(flag::LOANED), run.metadata, nothing);
        let bytes = 2 * HEADER_BYTES + Place::BYTES + message.bytes();
        if !self.has_room(bytes, context) {
            return false;
        }
        let may_copy = self.loans.len() < LOANS_BEFORE_A_LARGE_COPY;
        let Some(loan) = loan.cloned().or_else(|| may_copy.then(|| context.lend_copy(run.bodies))?) else {
            return false;
        };
        self.writer.append_run(&Run::single(kind::LOAN, 0, 0, &[], loan.buffer.place.to_bytes().as_slice().into()));
        self.writer.append_run(&message);
        self.count_taken(1);
        self.checkpoint();
        self.loans.push_back((self.writer.position(), loan));
        // At this frame, the consumer drops any copy that it has made.
        self.writer.append_run(&Run::single(kind::LOAN, 0, 0, &[], nothing));
        true
    }

    #[inline(never)]
    pub(super) fn offer_in_parts(&mut self, run: Run<'_>, context: &mut Context) -> usize {
        if run.header.body_len() > MAX_INLINE_BYTES {
            return self.offer_loan(run.part(0, 1), None, context).into();
        }
        let (stride, mut accepted) = (run.header.stride(), 0);
        while accepted < run.count && self.has_room(stride, context) {
            let count = (self.writer.room() / stride).min(run.count - accepted);
            self.writer.append_run(&run.part(accepted, count));
            self.count_taken(count);
            accepted += count;
        }
        accepted
    }
}
