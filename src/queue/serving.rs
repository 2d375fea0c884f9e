//! Messages leaving the head of a queue: for a consumer, or because a rule says so.

use super::lane::{Lane, READ_AHEAD_BYTES, SHORT_READ_BYTES};
use super::ledger::Portion;
use super::{NEVER, Outlet, Parcel, Queue, Services, Stamp, note};
use crate::routing::Death;
use crate::topology::Overflow;
use ringway_ipc::control::Mode;
use ringway_ipc::{Limit, Refusal};

/// The most that one call moves. It is more than a router's turn can add, so that a backlog
/// empties once its consumer is quick enough.
const SERVE_BYTES: usize = 128 << 10;

/// The answer to a get.
pub enum Got {
    /// A message is in the getter's ring, and so many are left.
    Message {
        left: u64,
    },
    Nothing,
    /// The head is on its way from disk: ask again.
    NotYet,
}

impl<O: Outlet> Queue<O> {
    /// Whether [`Queue::admit`] has been called since [`Queue::serve`].
    #[inline(always)]
    pub fn is_stirred(&self) -> bool {
        self.stirred
    }

    /// Takes in what consumers have settled, applies the rules, and deals some of what is ready.
    /// Returns whether anything happened.
    pub fn serve(&mut self, context: &mut O::Context, services: &mut Services) -> bool {
        self.stirred = false;
        let worked = self.collect(context, services) | self.advance(context, services);
        self.held_bytes = self.consumers.all.iter().map(|consumer| consumer.ledger.bytes).sum();
        self.take_stock();
        worked
    }

    /// Whether [`Queue::serve`] may find work with no new message, deadline or load.
    pub fn needs_visits(&self) -> bool {
        let is_awaited = |consumer: &super::Consumer<O>| match consumer.terms.mode {
            Mode::InOrder => consumer.ledger.has_logged(),
            Mode::Explicit | Mode::Getter => consumer.in_flight() > 0,
        };
        self.consumers.any_active() && self.ready() > 0
            || self.is_over_limit(Overflow::DropHead)
            || self.consumers.all.iter().any(|consumer| is_awaited(consumer) || consumer.outlet.has_loans())
    }

    /// When it must next be served, for a message to expire.
    pub fn next_deadline(&self) -> u64 {
        self.lanes.iter().filter(|lane| lane.may_expire).map(Lane::next_deadline).min().unwrap_or(NEVER)
    }

    /// Returns whether any message left.
    pub(super) fn advance(&mut self, context: &mut O::Context, services: &mut Services) -> bool {
        let mut bytes = 0;
        let now = self.now_if_needed(services);
        for lane in 0..self.lanes.len() {
            while bytes < SERVE_BYTES
                && self.lanes[lane].may_expire
                && let expired @ 1.. = self.drop_expired(lane, now, services)
            {
                bytes += expired;
            }
        }
        while bytes < SERVE_BYTES
            && let Some(lane) = self.head_lane()
        {
            let moved = match self.drop_head(lane, now, services) {
                0 => self.take_head(lane, |queue, parcel, portion| {
                    queue.consumers.deal(parcel, portion, queue.missed, context)
                }),
                dropped => dropped,
            };
            if moved == 0 {
                break;
            }
            bytes += moved;
        }
        self.read_ahead(false, services);
        bytes > 0
    }

    #[inline(always)]
    fn now_if_needed(&self, services: &Services) -> u64 {
        if self.lanes.iter().any(|lane| lane.may_expire && lane.count > 0) { services.clock.now_ms() } else { 0 }
    }

    /// The lane that the next message comes from. A queue that keeps the newest has none until it has read them all.
    #[inline(always)]
    fn head_lane(&self) -> Option<usize> {
        let lane = self.lanes.iter().rposition(|lane| lane.count > 0)?;
        (self.books.newest.is_none() || !self.lanes[lane].is_on_disk()).then_some(lane)
    }

    /// Shows `take` the head of a lane, and removes as many messages as it says. Returns their size as frames.
    #[inline(always)]
    fn take_head(&mut self, lane: usize, take: impl FnOnce(Dealer<'_, O>, Parcel<'_>, Portion) -> usize) -> usize {
        let Some((parcel, stamp)) = self.lanes[lane].head() else { return 0 };
        let (header, portion) = (parcel.run.header, self.books.portion(parcel, stamp));
        let count = take(Dealer { consumers: &mut self.consumers, missed: &mut self.books.missed }, parcel, portion);
        if count > 0 {
            self.lanes[lane].pop(count, header.body_len());
        }
        count * header.stride()
    }

    /// Discards as many messages from the head of a lane as `doomed` says. Returns their size as frames.
    #[inline(always)]
    fn discard_head(
        &mut self,
        lane: usize,
        death: Death,
        services: &mut Services,
        doomed: impl FnOnce(Parcel<'_>, Stamp) -> usize,
    ) -> usize {
        let Some((parcel, stamp)) = self.lanes[lane].head() else { return 0 };
        let (header, count) = (parcel.run.header, doomed(parcel, stamp).min(parcel.count()));
        if count > 0 {
            note!(Discarded(self.books.identity.id, stamp, count, death));
            self.books.discard(parcel.first(count), stamp, death, services);
            self.lanes[lane].pop(count, header.body_len());
        }
        count * header.stride()
    }

    fn drop_expired(&mut self, lane: usize, now: u64, services: &mut Services) -> usize {
        self.discard_head(lane, Death::Expired, services, |_, stamp| if stamp.deadline <= now { usize::MAX } else { 0 })
    }

    /// Drops what no consumer may have from the head of the queue. Returns its size as frames.
    #[inline(always)]
    fn drop_head(&mut self, lane: usize, now: u64, services: &mut Services) -> usize {
        if self.lanes[lane].may_expire
            && let expired @ 1.. = self.drop_expired(lane, now, services)
        {
            return expired;
        }
        if !self.is_over_limit(Overflow::DropHead) {
            return 0;
        }
        let (messages, bytes) = self.headroom();
        let over = |headroom: i64| headroom.min(0).unsigned_abs() as usize;
        self.discard_head(lane, Death::MaxLen, services, |parcel, _| {
            over(messages).max(over(bytes).div_ceil(parcel.run.header.body_len().max(1)))
        })
    }

    /// Asks the store for the heads that will be needed, or that a get is `waiting` for.
    #[inline(always)]
    fn read_ahead(&mut self, waiting: bool, services: &mut Services) {
        if !self.lanes.iter().any(|lane| lane.is_on_disk()) {
            return;
        }
        let (id, budget) = (self.books.identity.id, &self.books.identity.gauge.budget);
        let streams = self.consumers.any_active() || self.books.newest.is_some();
        let streams = streams || self.is_over_limit(Overflow::DropHead);
        let head = self.lanes.iter().rposition(|lane| lane.count > 0);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let is_head = Some(index) == head;
            if is_head && streams && budget.has_room(0, READ_AHEAD_BYTES) {
                lane.read_ahead(READ_AHEAD_BYTES, id, services);
            } else if is_head && (streams || waiting) {
                lane.read_ahead(SHORT_READ_BYTES, id, services);
            } else if lane.may_expire {
                lane.read_expired(id, services);
            }
        }
    }

    /// Gives the next message to the getter at `index`, whatever the consumers are doing.
    pub fn get(&mut self, index: usize, context: &mut O::Context, services: &mut Services) -> Result<Got, Refusal> {
        self.collect_all(context, services);
        self.advance(context, services);
        let getter = &self.consumers.all[index];
        let most = getter.terms.max_verdicts().filter(|_| getter.terms.mode == Mode::Getter);
        let most = most.ok_or_else(|| Refusal::Invalid("only a getter can get: a consumer receives".into()))?;
        let held = getter.in_flight() as usize + 1;
        Limit::check_fixed("the number of messages that a getter has not settled", held, most as usize)?;
        if getter.holds_much() && self.gauge().budget.is_strained() {
            let remedy = "settle some of what the getter holds, or raise --max-memory-bytes of `ringway serve`";
            return Err(Refusal::Resources(format!("the daemon is short of memory: {remedy}")));
        }
        if self.ready() == 0 {
            return Ok(Got::Nothing);
        }
        self.read_ahead(true, services);
        let now = self.now_if_needed(services);
        let Some(lane) = self.head_lane().filter(|&lane| self.lanes[lane].head().is_some()) else {
            return Ok(Got::NotYet);
        };
        if self.drop_head(lane, now, services) > 0 {
            return Ok(Got::NotYet);
        }
        let given = self.take_head(lane, |queue, parcel, portion| {
            queue.consumers.all[index].give(parcel, Portion { count: 1, ..portion }, queue.missed, context)
        });
        match given {
            0 => Err(Refusal::Conflict("the getter's ring is full: read the messages that it was given".into())),
            _ => Ok(Got::Message { left: self.ready() }),
        }
    }
}

/// The parts of a queue that dealing changes, while a lane lends its head.
struct Dealer<'a, O> {
    consumers: &'a mut super::Consumers<O>,
    missed: &'a mut u64,
}
