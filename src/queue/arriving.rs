//! Messages entering a queue.

use super::ledger::Portion;
use super::{Held, NEVER, Outlet, Parcel, Queue, Services, Stamp, note};
use crate::routing::Death;
use crate::store::Loaded;
use crate::topology::Overflow;
use ringway_ipc::properties;
use ringway_ipc::shm::frame::flag;

/// What became of a parcel.
pub struct Admission {
    /// The number of leading messages that the queue took. It refused the others.
    pub accepted: usize,
    /// Whether its backlog took more memory while it has a consumer, which therefore lags.
    pub lagging: bool,
}

impl<O: Outlet> Queue<O> {
    /// Whether [`Queue::pass`] offers messages to a consumer.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// The commonest case: nothing waits, and the only consumer takes the one message that `give`
    /// has for it, which is neither persistent nor expiring. Returns false, having done nothing, in any other.
    #[inline(always)]
    pub fn pass_one(&mut self, give: impl FnOnce(&mut O) -> bool) -> bool {
        let passed = self.direct && self.consumers.all.first_mut().is_some_and(|only| give(&mut only.outlet));
        self.passed += u64::from(passed);
        passed
    }

    /// Likewise for the leading messages of any parcel. Returns their number: the others go to [`Queue::admit`].
    #[inline(always)]
    pub fn pass(&mut self, parcel: Parcel<'_>, context: &mut O::Context) -> usize {
        match self.consumers.all.first_mut() {
            Some(only) if self.direct && !parcel.has(self.attended_flags) && parcel.loan.is_none() => {
                let count = only.outlet.offer(parcel, context);
                self.passed += count as u64;
                count
            }
            _ => 0,
        }
    }

    /// Adds messages. Unless it `may_refuse`, it takes them all. The caller calls [`Queue::serve`] after its batch.
    pub fn admit(
        &mut self,
        parcel: Parcel<'_>,
        may_refuse: bool,
        context: &mut O::Context,
        services: &mut Services,
    ) -> Admission {
        self.enter_passed();
        self.consumers.ruled |= parcel.has(flag::EXPIRES);
        let time_to_live = self.time_to_live(parcel);
        // No message is dropped or refused while a consumer has room that the queue has not heard of.
        let is_at_stake = self.is_limited() && self.room_for(parcel) < parcel.count() || time_to_live == Some(0);
        if !self.stirred || is_at_stake {
            self.collect(context, services);
            if is_at_stake {
                self.advance(context, services);
            }
            self.stirred = true;
        }
        let lease = parcel.loan.and_then(|loan| loan.share_with(self.gauge()));
        let parcel = Parcel { loan: lease.as_ref(), ..parcel };
        // The clock is up to a millisecond behind, and nothing may expire early.
        let deadline = time_to_live.map_or(NEVER, |ms| services.clock.now_ms().saturating_add(ms + ms.min(1)));
        let index = self.lane_index(self.priority(parcel));
        let stamp = self.lanes[index].next_stamp(deadline);
        let accepted = if self.books.newest.is_some() {
            self.admit_newest(parcel, stamp, context, services)
        } else {
            self.admit_in_order(parcel, stamp, index, may_refuse, context, services)
        };
        note!(Refused(self.books.identity.id, parcel.count() - accepted));
        self.lanes[index].number(accepted as u64);
        self.books.counts.routed += accepted as u64;
        if let Some(refused) = parcel.after(accepted) {
            self.books.counts.refused += refused.count() as u64;
            if self.books.rules.overflow == Overflow::RejectPublishDlx {
                self.books.dead_letter(refused, None, Death::MaxLen, services);
            }
        }
        if is_at_stake {
            self.advance(context, services);
        }
        Admission { accepted, lagging: self.take_stock() && self.consumers.any_active() }
    }

    #[inline(always)]
    fn time_to_live(&self, parcel: Parcel<'_>) -> Option<u64> {
        let own = parcel.has(flag::EXPIRES).then(|| properties::expiration_ms(parcel.metadata().properties)).flatten();
        [own, self.books.rules.message_ttl_ms].into_iter().flatten().min()
    }

    #[inline(always)]
    fn priority(&self, parcel: Parcel<'_>) -> u8 {
        match self.books.rules.max_priority {
            0 => 0,
            highest => properties::priority(parcel.metadata().properties).min(highest),
        }
    }

    /// How many messages like those of `parcel` fit within the limits.
    fn room_for(&self, parcel: Parcel<'_>) -> usize {
        let (messages, bytes) = self.headroom();
        let by_bytes = if bytes < 0 { Some(0) } else { bytes.checked_div(parcel.run.header.body_len() as i64) };
        messages.min(by_bytes.unwrap_or(i64::MAX)).max(0) as usize
    }

    #[inline(always)]
    fn admit_in_order(
        &mut self,
        parcel: Parcel<'_>,
        stamp: Stamp,
        lane: usize,
        may_refuse: bool,
        context: &mut O::Context,
        services: &mut Services,
    ) -> usize {
        let refuses = matches!(self.books.rules.overflow, Overflow::RejectPublish | Overflow::RejectPublishDlx);
        let room = if refuses && may_refuse { self.room_for(parcel) } else { usize::MAX };
        if room == 0 {
            return 0;
        }
        let portion @ Portion { logged, .. } = self.books.portion(parcel, stamp);
        let dealt = if self.ready() == 0 { self.consumers.deal(parcel, portion, &mut 0, context) } else { 0 };
        let (parcel, lane) = (parcel.first(dealt.saturating_add(room)), &mut self.lanes[lane]);
        if logged {
            lane.write(parcel, stamp, true, services);
        }
        let budget = &self.books.identity.gauge.budget;
        let spilled = parcel.after(dealt).is_some_and(|rest| {
            // The ceiling has let this loan in on the word that a direct queue would not copy it.
            if self.direct && rest.loan.is_some() {
                lane.insert(Held::copy(rest), stamp);
                return false;
            }
            lane.push(rest, stamp.after(dealt), logged, budget, services)
        });
        self.writes = logged || spilled;
        parcel.count()
    }

    /// Such a queue deals only after the batch, so that no consumer is given what that batch replaces.
    fn admit_newest(
        &mut self,
        parcel: Parcel<'_>,
        stamp: Stamp,
        context: &O::Context,
        services: &mut Services,
    ) -> usize {
        let rules = &self.books.rules;
        let kept = if rules.newest_per_key { 1 } else { rules.keep_newest.unwrap_or(u64::MAX) as usize };
        let stale = parcel.count().saturating_sub(kept);
        self.books.counts.superseded += stale as u64;
        self.books.missed += stale as u64;
        let (fresh, stamp) = (parcel.part(stale, parcel.count() - stale), stamp.after(stale));
        self.writes = self.books.portion(fresh, stamp).logged;
        if self.writes {
            self.lanes[0].write(fresh, stamp, true, services);
        }
        (0..fresh.count())
            .for_each(|index| self.keep(Held::copy(fresh.part(index, 1)), stamp.after(index), context, services));
        parcel.count()
    }

    /// Adds a message to a queue that keeps only the newest, and drops those that it replaces.
    fn keep(&mut self, message: Held, stamp: Stamp, context: &O::Context, services: &mut Services) {
        let (rules, Some(newest)) = (&self.books.rules, &mut self.books.newest) else { return };
        let most = rules.keep_newest.unwrap_or(u64::MAX);
        let mut replaced = newest.add(stamp.sequence, rules.newest_per_key.then(|| message.parcel().metadata().key));
        self.lanes[0].insert(message, stamp);
        while let Some(sequence) = replaced.take().or_else(|| {
            let too_large = self.lanes[0].memory_bytes() > self.gauge().budget.max_newest_bytes();
            self.books.newest.as_mut()?.pop_beyond(if too_large { 1 } else { most })
        }) {
            self.supersede(sequence, context, services);
        }
    }

    fn supersede(&mut self, sequence: u64, context: &O::Context, services: &mut Services) {
        if let Some(message) = self.lanes[0].remove(sequence) {
            let portion = self.books.portion(message.parcel(), Stamp { sequence, ..Stamp::default() });
            return self.books.supersede(portion, services);
        }
        for consumer in &mut self.consumers.all {
            if let Some(tag) = consumer.ledger.tag_of(sequence) {
                consumer.outlet.withdraw(tag, context);
            }
        }
    }

    /// Takes in what the store has read back.
    pub fn receive(&mut self, loaded: &Loaded, context: &O::Context, services: &mut Services) {
        let Some(lane) = self.lanes.iter_mut().find(|lane| lane.log == loaded.log) else { return };
        lane.receive(loaded, services);
        self.writes &= lane.is_on_disk();
        if self.books.newest.is_some() {
            let mut messages = Vec::new();
            lane.take_front(|parcel, stamp| {
                messages
                    .extend((0..parcel.count()).map(|index| (Held::copy(parcel.part(index, 1)), stamp.after(index))));
            });
            for (message, stamp) in messages {
                note!(Restored(self.books.identity.id, stamp));
                self.keep(message, stamp, context, services);
            }
        }
    }
}
