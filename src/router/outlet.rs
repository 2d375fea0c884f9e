//! The router's end of a delivery ring.
//!
//! For a consumer that settles in order, the ring has the only copy of what is unsettled: the consumer
//! cannot write it, and if the consumer goes, the router reads the frames back. The consumer's released position is not trusted
//! to lie on a frame boundary. The router notes boundaries of its own as it writes, reuses space
//! only up to such a checkpoint, and starts every walk from one.

use super::laps::{Lap, Laps};
use super::pool::Pool;
use super::{ClientId, Fault, HandleId};
use crate::queue::loans::{Buffer, Lease};
use crate::queue::{self, Budget, Parcel, Pooled, RouteName, note};
use foldhash::HashMap;
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, MAX_INLINE_BYTES, PooledRun, Run, align, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::memory::Span;
use ringway_ipc::shm::ring::{Corrupt, Writer, before};
use ringway_ipc::shm::signals::{Fence, notice};
use ringway_ipc::shm::verdicts::{Verdict, Verdicts};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A lap has about this many checkpoints. Space comes back in steps of that size.
const CHECKPOINTS_PER_LAP: usize = 8;
/// A consumer that holds this many loans is not given a copy of a body that is too large for its ring.
const LOANS_BEFORE_A_LARGE_COPY: usize = 2;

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
    /// The route that the last frame came by. It is in `routes`, so no other has its address.
    last_route: usize,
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
            last_route: 0,
            routes: HashMap::default(),
            former_routes: VecDeque::new(),
            leases: VecDeque::new(),
            loans: VecDeque::new(),
            ahead: VecDeque::with_capacity(8 * CHECKPOINTS_PER_LAP),
            released: 0,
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

    /// The number of messages before a position that the consumer names.
    pub fn messages_before(&mut self, position: u64, context: &Context) -> u64 {
        self.walk_to(position, &context.pool).1
    }

    /// The last frame boundary at or before `position`, which may be any number, and the number of messages before that position.
    #[inline]
    fn walk_to(&mut self, position: u64, pool: &Pool) -> (Checkpoint, u64) {
        self.commit();
        if !before(position, self.writer.position()) {
            return (Checkpoint { position: self.writer.position(), taken: self.taken }, self.taken);
        }
        let mut at = self.passed;
        while before(at.position, position) && at.position != self.writer.position() {
            let (frame, after) = self.writer.frame_at(at.position);
            let (count, stride) = match frame.header.kind() {
                kind::POOLED => {
                    let run = frame.pooled_run(pool.region().size()).expect("this router wrote the frame");
                    (run.count as u64, run.header.stride())
                }
                other => (is_message(other).into(), frame.header.stride()),
            };
            if before(position, after) {
                return (at, at.taken + count.min(position.wrapping_sub(at.position) / stride.max(1) as u64));
            }
            at = Checkpoint { position: after, taken: at.taken + count };
        }
        (at, at.taken)
    }

    fn route_at(&self, position: u64, id: u32) -> Option<&Arc<RouteName>> {
        let ended_earlier = self.former_routes.partition_point(|&(end, ..)| !before(position, end));
        let former = self.former_routes.range(ended_earlier..).find(|&&(_, former_id, _)| former_id == id);
        former.map(|(.., name)| name).or_else(|| self.routes.get(&id))
    }

    /// The messages from the last passed checkpoint on, each with its position, header and content.
    /// All are committed.
    fn messages<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = (u64, Header, Span<'a>)> {
        let (mut next, mut pooled) = (self.passed.position, PooledRun::default());
        let frames = std::iter::from_fn(move || {
            let position = Some(next).filter(|&position| position != self.writer.position())?;
            if pooled.count == 0 {
                let (frame, after) = self.writer.frame_at(position);
                if frame.header.kind() != kind::POOLED {
                    next = after;
                    return Some((position, frame.header, frame.content()));
                }
                pooled = frame.pooled_run(pool.region().size()).expect("this router wrote the frame");
            }
            let content = pool.region().span(pooled.at, pooled.extent(1));
            pooled.skip(1);
            next = position.wrapping_add(pooled.header.stride() as u64);
            Some((position, pooled.header, content))
        });
        frames.filter(|(_, header, _)| is_message(header.kind()))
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
        let has_room = frame.bytes() <= self.writer.room() || self.refill(frame.bytes(), context);
        if has_room {
            self.writer.append_run(frame);
        }
        has_room
    }

    /// Tries to get room for a frame of `stride` bytes.
    #[inline(never)]
    fn refill(&mut self, stride: usize, context: &mut Context) -> bool {
        self.checkpoint();
        if self.catch_up_or_report(context).is_none() {
            return false;
        }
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

    /// Makes sure that the consumer knows what `id` means. Fails if there is no room to tell it.
    #[inline(never)]
    fn introduce(&mut self, id: u32, route: &Arc<RouteName>, context: &mut Context) -> bool {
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
        self.last_route = Arc::as_ptr(route).addr();
        true
    }

    /// Points the consumer at a run in the pool, if there is room for all of it.
    #[inline(never)]
    fn offer_pooled(&mut self, pooled: &Pooled, run: Run<'_>, context: &mut Context) -> bool {
        if run.bytes() > self.writer.room() && !self.refill(run.bytes(), context) {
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
    fn offer_loan(&mut self, run: Run<'_>, loan: Option<&Arc<Lease>>, context: &mut Context) -> bool {
        let nothing = Span::from([].as_slice());
        let message = Run::one(run.header.recast(kind::MESSAGE, 0).with_flags(flag::LOANED), run.metadata, nothing);
        let bytes = 2 * HEADER_BYTES + Place::BYTES + message.bytes();
        if bytes > self.writer.room() && !self.refill(bytes, context) {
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
    fn offer_in_parts(&mut self, run: Run<'_>, context: &mut Context) -> usize {
        if run.header.body_len() > MAX_INLINE_BYTES {
            return self.offer_loan(run.part(0, 1), None, context).into();
        }
        let (stride, mut accepted) = (run.header.stride(), 0);
        while accepted < run.count && (stride <= self.writer.room() || self.refill(stride, context)) {
            let count = (self.writer.room() / stride).min(run.count - accepted);
            self.writer.append_run(&run.part(accepted, count));
            self.count_taken(count);
            accepted += count;
        }
        accepted
    }
}

impl queue::Outlet for Outlet {
    type Context = Context;

    #[inline(always)]
    fn offer(&mut self, parcel: Parcel<'_>, context: &mut Context) -> usize {
        if let Some(route) = parcel.route
            && self.last_route != Arc::as_ptr(route).addr()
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

/// Whether a frame of this kind has a tag.
#[inline(always)]
fn is_message(kind: u8) -> bool {
    matches!(kind, kind::MESSAGE | kind::SUPERSEDED)
}

/// A consumer must not wait for a ring that nobody writes any more.
impl Drop for Outlet {
    fn drop(&mut self) {
        self.writer.signals().notify(notice::CLOSED);
        self.wake();
    }
}
