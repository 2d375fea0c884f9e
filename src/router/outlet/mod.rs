//! The router's end of a delivery ring.
//!
//! For a consumer that settles in order, the ring has the only copy of what is unsettled: the consumer
//! cannot write it, and if the consumer goes, the router reads the frames back. The consumer's released position is not trusted
//! to lie on a frame boundary. The router notes boundaries of its own as it writes, reuses space
//! only up to such a checkpoint, and starts every walk from one.

mod offering;
mod walking;

use super::laps::{Lap, Laps};
use super::pool::Pool;
use super::{ClientId, Fault, HandleId};
use crate::queue::loans::{Buffer, Lease};
use crate::queue::{self, Budget, Parcel, RouteName, note};
use foldhash::HashMap;
use ringway_ipc::shm::frame::{Run, align, kind};
use ringway_ipc::shm::memory::Span;
use ringway_ipc::shm::ring::{Corrupt, Writer, before};
use ringway_ipc::shm::signals::{Fence, notice};
use ringway_ipc::shm::verdicts::{Verdict, Verdicts};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A lap has about this many checkpoints. Space comes back in steps of that size.
const CHECKPOINTS_PER_LAP: usize = 8;
const RECENT_ROUTES: usize = 16;

/// What the outlets of one router share.
pub struct Context {
    pub laps: Laps,
    pub pool: Pool,
    pub budget: Arc<Budget>,
    /// Set when a consumer is found to lag, for the publisher that is being served to hear of.
    pub congested: bool,
    pub faults: Vec<Fault>,
}

impl Context {
    /// A loan with a copy of a body that is too large for a ring, unless the system has run out of something.
    #[cold]
    pub fn lend_copy(&self, body: Span<'_>) -> Option<Arc<Lease>> {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let warn =
            |error| tracing::warn!("a large message has to wait: {error}; check `ulimit -n` and vm.max_map_count");
        Buffer::copy(body, &self.budget).map_err(|error| WARNING.call_once(|| warn(error))).ok().map(Lease::new)
    }
}

/// A frame boundary, and the number of messages before it.
#[derive(Clone, Copy)]
struct Checkpoint {
    position: u64,
    taken: u64,
}

pub struct Outlet {
    writer: Writer,
    taken: u64,
    fence: Fence,
    /// The addresses of routes that frames came by lately, by id. They are in `routes`, so no other has one of them.
    recent_routes: [usize; RECENT_ROUTES],
    /// What the consumer takes each route id to mean.
    routes: HashMap<u32, Arc<RouteName>>,
    /// Earlier meanings that frames in the ring may still have: where each ended, its id, the name.
    former_routes: VecDeque<(u64, u32, Arc<RouteName>)>,
    /// Leases on the pool, each with the position after the last frame that needs it.
    leases: VecDeque<(u64, Arc<()>)>,
    /// Likewise on loans, each with the position after its message.
    loans: VecDeque<(u64, Arc<Lease>)>,
    /// The last checkpoint that the consumer is known to have passed, and those after it.
    passed: Checkpoint,
    ahead: VecDeque<Checkpoint>,
    /// The most messages that the consumer has been found to have released.
    released: u64,
    /// Its position at the last refill.
    last_released: u64,
    verdicts: Option<Verdicts>,
    lap: Lap,
    has_wrapped: bool,
    has_lagged: bool,
    corrupt: bool,
    pub client: ClientId,
    pub id: HandleId,
}

impl Outlet {
    pub fn new(writer: Writer, verdicts: Option<Verdicts>, fence: Fence, client: ClientId, id: HandleId) -> Outlet {
        Outlet {
            passed: Checkpoint { position: writer.position(), taken: 0 },
            writer,
            taken: 0,
            fence,
            recent_routes: [0; RECENT_ROUTES],
            routes: HashMap::default(),
            former_routes: VecDeque::new(),
            leases: VecDeque::new(),
            loans: VecDeque::new(),
            ahead: VecDeque::with_capacity(8 * CHECKPOINTS_PER_LAP),
            released: 0,
            last_released: 0,
            verdicts,
            lap: Lap::default(),
            has_wrapped: false,
            has_lagged: false,
            corrupt: false,
            client,
            id,
        }
    }

    /// Takes a run whose route, if any, the consumer knows, if that needs no look at the consumer.
    #[inline(always)]
    pub fn take_at_once(&mut self, run: &Run<'_>) -> bool {
        let fits = run.bytes() <= self.writer.room();
        if fits {
            self.writer.append_run(run);
            self.count_taken(run.count);
        }
        fits
    }

    #[inline(always)]
    fn count_taken(&mut self, count: usize) {
        note!(Given(self.id, count));
        self.taken += count as u64;
    }

    /// Whether the consumer surely takes `id` to mean `route`.
    #[inline(always)]
    pub fn knows(&self, id: u32, route: &Arc<RouteName>) -> bool {
        self.recent_routes[id as usize % RECENT_ROUTES] == Arc::as_ptr(route).addr()
    }

    /// Shows the consumer what has been offered.
    #[inline(always)]
    pub fn commit(&mut self) {
        if self.writer.has_uncommitted() {
            self.writer.commit();
            self.wake();
        }
    }

    #[inline(always)]
    fn wake(&self) {
        self.fence.after_work();
        self.writer.signals().attention.0.reader_asleep.wake();
    }

    /// Asks the consumer to ring the doorbell when it next makes room or gives a verdict.
    pub fn set_router_asleep(&self, asleep: bool) {
        self.writer.signals().writer_asleep.0.set(asleep);
    }

    /// Tells the consumer that nothing more will come, with `reason` as further notice bits.
    pub fn close(&mut self, reason: u32, context: &mut Context) {
        self.writer.commit();
        self.writer.signals().notify(notice::CLOSED | reason);
        self.wake();
        note!(Closed(self.id));
        context.laps.close(&mut self.lap);
    }

    /// Gives up the leases that the consumer is done with, if it holds any.
    pub fn return_leases(&mut self, context: &mut Context) {
        if !self.leases.is_empty() {
            self.checkpoint();
            self.catch_up_or_report(context);
        }
    }

    fn checkpoint(&mut self) {
        let position = self.writer.position();
        if self.ahead.back().unwrap_or(&self.passed).position != position {
            self.ahead.push_back(Checkpoint { position, taken: self.taken });
        }
    }

    /// Reads the consumer's position, and drops what is needed only for frames before it.
    fn catch_up(&mut self) -> Result<u64, Corrupt> {
        let released = self.writer.released()?;
        while let Some(&checkpoint) = self.ahead.front().filter(|next| !before(released, next.position)) {
            self.passed = checkpoint;
            self.ahead.pop_front();
        }
        while self.former_routes.front().is_some_and(|&(end, ..)| !before(self.passed.position, end)) {
            self.former_routes.pop_front();
        }
        while self.leases.front().is_some_and(|&(end, _)| !before(self.passed.position, end)) {
            self.leases.pop_front();
        }
        while self.loans.front().is_some_and(|&(end, _)| !before(self.passed.position, end)) {
            self.loans.pop_front();
        }
        Ok(released)
    }

    /// Like `catch_up`, but reports a corrupt ring, once.
    #[inline]
    fn catch_up_or_report(&mut self, context: &mut Context) -> Option<u64> {
        let released = (!self.corrupt).then(|| self.catch_up())?;
        released.map_err(|corrupt| self.report(corrupt, context)).ok()
    }

    #[cold]
    fn report(&mut self, corrupt: Corrupt, context: &mut Context) {
        self.corrupt = true;
        self.writer.restrict_room(0);
        context.faults.push(Fault { client: self.client, corrupt });
    }

    /// Appends a frame that is no message. Fails if there is no room.
    fn tell(&mut self, frame: &Run<'_>, context: &mut Context) -> bool {
        let has_room = self.has_room(frame.bytes(), context);
        if has_room {
            self.writer.append_run(frame);
        }
        has_room
    }

    /// Whether there is room for `bytes`, after a look at the consumer if need be.
    #[inline(always)]
    pub fn has_room(&mut self, bytes: usize, context: &mut Context) -> bool {
        bytes <= self.writer.room() || self.refill(bytes, context)
    }

    /// Tries to get room for a frame of `stride` bytes.
    #[inline(never)]
    fn refill(&mut self, stride: usize, context: &mut Context) -> bool {
        self.checkpoint();
        let Some(released) = self.catch_up_or_report(context) else { return false };
        self.writer.reader_is_elsewhere = std::mem::replace(&mut self.last_released, released) != released;
        let position = self.writer.position();
        let has_room = self.writer.make_room(stride, self.passed.position);
        if self.writer.position() != position {
            // It wrapped, which commits.
            self.wake();
            self.has_wrapped = true;
        }
        let lagging = self.ahead.len() > CHECKPOINTS_PER_LAP / 2;
        // A slow worker that has only just come is not handed a whole backlog that others could share.
        let starts_to_lag = (lagging || !has_room) && !self.has_lagged && self.has_wrapped;
        if starts_to_lag || has_room && self.has_lagged {
            self.has_lagged = true;
            self.writer.set_lap_bytes(context.laps.share(&mut self.lap, stride));
        }
        if has_room {
            self.writer.restrict_room(stride.max(self.writer.lap_bytes() / CHECKPOINTS_PER_LAP));
            context.congested |= lagging;
        }
        has_room
    }
}

impl queue::Outlet for Outlet {
    type Context = Context;

    #[inline(always)]
    fn offer(&mut self, parcel: Parcel<'_>, context: &mut Context) -> usize {
        if let Some(route) = parcel.route
            && !self.knows(parcel.run.header.route(), route)
            && !self.introduce(parcel.run.header.route(), route, context)
        {
            return 0;
        }
        if parcel.loan.is_some() {
            return self.offer_loan(parcel.run, parcel.loan, context).into();
        }
        if parcel.pooled.is_some_and(|pooled| self.offer_pooled(pooled, parcel.run, context)) {
            return parcel.count();
        }
        if self.take_at_once(&parcel.run) { parcel.count() } else { self.offer_in_parts(parcel.run, context) }
    }

    #[inline]
    fn released(&mut self, context: &mut Context) -> u64 {
        if let Some(position) =
            self.catch_up_or_report(context).filter(|&position| before(self.passed.position, position))
        {
            let (boundary, count) = self.walk_to(position, &context.pool);
            (self.passed, self.released) = (boundary, self.released.max(count));
        }
        self.released = self.released.max(self.passed.taken);
        note!(Released(self.id, self.released));
        self.released
    }

    #[inline]
    fn verdict(&mut self, context: &mut Context) -> Option<Verdict> {
        let verdict = self.verdicts.as_mut().filter(|_| !self.corrupt)?.read();
        let verdict = verdict.map_err(|corrupt| self.report(corrupt, context)).ok()??;
        note!(Judged(self.id, verdict));
        Some(verdict)
    }

    fn read_back(&mut self, context: &Context, mut each: impl FnMut(Parcel<'_>)) {
        self.commit();
        let mut metadata = Vec::new();
        for (position, header, content) in
            self.messages(&context.pool).skip((self.released - self.passed.taken) as usize)
        {
            metadata.clear();
            content.slice(0, header.metadata_len()).append_to(&mut metadata);
            let (route, end) = (self.route_at(position, header.route()), position.wrapping_add(header.stride() as u64));
            let body = content.slice(align(metadata.len()), header.body_len());
            each(match self.loans.iter().find(|loan| loan.0 == end) {
                Some((_, loan)) => Parcel::loaned(header, &metadata, route, loan),
                None => Parcel::new(Run::one(header.recast(kind::MESSAGE, body.size()), &metadata, body), route),
            });
        }
    }

    #[inline(always)]
    fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    fn return_loans(&mut self, context: &mut Context) -> bool {
        let before = self.loans.len();
        self.catch_up_or_report(context);
        self.loans.len() != before
    }

    fn withdraw(&mut self, tag: u64, context: &Context) {
        self.commit();
        let index = tag.checked_sub(self.passed.taken + 1);
        let found = index.and_then(|index| self.messages(&context.pool).nth(index as usize));
        if let Some((position, ..)) = found {
            self.writer.supersede(position);
        }
    }

    fn skipped(&self) -> u64 {
        // Only a count, which the queue clamps.
        self.writer.signals().skipped.0.load(Relaxed)
    }

    fn report_missed(&mut self, count: u64, context: &mut Context) -> bool {
        self.tell(&Run::single(kind::MISSED, 0, 0, &[], count.to_ne_bytes().as_slice().into()), context)
    }
}

/// A consumer must not wait for a ring that nobody writes any more.
impl Drop for Outlet {
    fn drop(&mut self) {
        self.writer.signals().notify(notice::CLOSED);
        self.wake();
    }
}
