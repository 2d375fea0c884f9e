//! Messages coming back from consumers: acknowledged, rejected or requeued.

use super::ledger::Portion;
use super::{Held, Outlet, Parcel, Queue, Services, Stamp};
use crate::routing::Death;
use ringway_ipc::control::Mode;
use ringway_ipc::shm::frame::flag;
use ringway_ipc::shm::verdicts::{Outcome, Verdict};

impl<O: Outlet> Queue<O> {
    /// Takes in what consumers have settled, where that matters now. Returns whether there was any.
    #[inline]
    pub(super) fn collect(&mut self, context: &mut O::Context, services: &mut Services) -> bool {
        self.enter_passed();
        let is_followed = |only: &super::Consumer<O>| only.ledger.needs_following() || only.outlet.has_loans();
        let matters = !self.consumers.is_one_without_limit() || is_followed(&self.consumers.all[0]);
        let worked = matters && self.collect_all(context, services);
        self.consumers.strained = self.held_bytes > 0 && self.gauge().budget.is_strained();
        self.consumers.line_up();
        worked
    }

    /// Takes in all that consumers have settled. Returns whether there was any.
    pub(super) fn collect_all(&mut self, context: &mut O::Context, services: &mut Services) -> bool {
        self.enter_passed();
        (0..self.consumers.all.len()).fold(false, |worked, index| self.collect_from(index, context, services) | worked)
    }

    #[inline]
    fn collect_from(&mut self, index: usize, context: &mut O::Context, services: &mut Services) -> bool {
        let consumer = &mut self.consumers.all[index];
        let before = consumer.in_flight();
        let returned = consumer.outlet.has_loans() && consumer.outlet.return_loans(context);
        if before == 0 {
            return returned;
        }
        if consumer.terms.mode == Mode::InOrder {
            let released = consumer.outlet.released(context);
            while let Some(portion) = consumer.ledger.pop_through(released) {
                consumer.acknowledged += portion.count as u64;
                self.books.acknowledge(portion, services);
            }
        } else {
            // A consumer that repeats itself cannot keep the router here.
            for _ in 0..before {
                let Some(verdict) = self.consumers.all[index].outlet.verdict(context) else { break };
                self.obey(index, verdict, services);
            }
        }
        let consumer = &mut self.consumers.all[index];
        if self.books.newest.is_some() {
            let skipped = consumer.outlet.skipped().clamp(consumer.skipped, consumer.acknowledged);
            let newly = skipped - std::mem::replace(&mut consumer.skipped, skipped);
            self.books.counts.settled -= newly;
            self.books.counts.superseded += newly;
        }
        returned || consumer.in_flight() != before
    }

    #[inline(always)]
    fn obey(&mut self, index: usize, Verdict { tag, and_earlier, outcome }: Verdict, services: &mut Services) {
        let (consumer, books, mut requeued) = (&mut self.consumers.all[index], &mut self.books, Vec::new());
        consumer.ledger.close(if and_earlier { 0 } else { tag }, tag, |portion, parcel, _| match outcome {
            Outcome::Ack => {
                consumer.acknowledged += portion.count as u64;
                books.acknowledge(portion, services);
            }
            Outcome::Reject => books.discard(parcel, portion.stamp, Death::Rejected, services),
            Outcome::Requeue => requeued.extend(singly(parcel, portion.stamp, parcel.count())),
        });
        if outcome == Outcome::Requeue {
            self.requeue(requeued, services);
        }
    }

    fn requeue(&mut self, messages: Vec<(Held, Stamp)>, services: &mut Services) {
        for (message, stamp) in messages {
            if self.books.newest.as_ref().is_some_and(|newest| !newest.contains(stamp.sequence)) {
                self.books.supersede(self.books.portion(message.parcel(), stamp), services);
            } else {
                let lane = self.lane_index(stamp.priority);
                self.lanes[lane].insert(message, stamp);
            }
        }
    }

    /// Removes the consumer at `index`, and requeues what it has not settled. The messages with tags
    /// up to `seen` count as redelivered.
    pub fn detach(&mut self, index: usize, seen: u64, context: &mut O::Context, services: &mut Services) -> O {
        self.enter_passed();
        self.collect_from(index, context, services);
        let super::Consumer { mut outlet, mut ledger, terms, .. } = self.consumers.remove(index);
        let mut unsettled = Vec::new();
        let mut keep = |portion: Portion, parcel: Parcel<'_>, tag: u64| {
            unsettled.extend(singly(parcel, portion.stamp, seen.saturating_sub(tag - 1) as usize));
        };
        if terms.mode != Mode::InOrder {
            ledger.close(0, ledger.given, keep);
        } else if ledger.unsettled > 0 {
            let mut tag = ledger.given - ledger.unsettled;
            outlet.read_back(context, |message| {
                tag += 1;
                keep(ledger.pop_through(tag).expect("the ring holds what the ledger does"), message, tag);
            });
        }
        self.requeue(unsettled, services);
        self.take_stock();
        outlet
    }
}

/// A copy of each message. The first `seen` are flagged as redelivered.
fn singly(parcel: Parcel<'_>, stamp: Stamp, seen: usize) -> impl Iterator<Item = (Held, Stamp)> {
    (0..parcel.count()).map(move |index| {
        let flags = if index < seen { flag::REDELIVERED } else { 0 };
        (Held::copy(parcel.part(index, 1).flagged(flags)), stamp.after(index))
    })
}
