//! A queue's consumers: whose turn it is, and how much each may hold.

use super::ledger::{Ledger, MAX_HELD_MESSAGES, Portion};
use super::{Held, Parcel};
use ringway_ipc::control::Mode;
use ringway_ipc::shm::verdicts::{MAX_PREFETCH, Verdict};
use ringway_ipc::{ConsumeOptions, Refusal};
use std::collections::VecDeque;

/// The default credit in a queue that has rules or, for settling in order, several consumers. Enough to
/// hide the trip to the router, and few enough that a slow worker hoards no jobs and little escapes the rules.
const SMALL_PREFETCH: u32 = 32;
/// The default otherwise, with explicit acknowledgements. It holds only as far as the copies fit in so many bytes.
const EXPLICIT_PREFETCH: u32 = 256;
const EXPLICIT_PREFETCH_BYTES: usize = 16 << 20;
/// The most for a queue that keeps only the newest, which searches a consumer's ring for what it replaces.
const MAX_NEWEST_PREFETCH: u16 = 256;
/// A long run is dealt in slices, so that each consumer gets about this many turns from it.
const TURNS_PER_RUN: usize = 2;

/// One consumer's ring, as its queue sees it. Tags count the messages that it has taken, from 1.
pub trait Outlet {
    /// What the outlets of one router share.
    type Context;

    /// Takes as many leading messages of `parcel` as it has room for, and returns their number.
    fn offer(&mut self, parcel: Parcel<'_>, context: &mut Self::Context) -> usize;
    /// The tag of the last message whose space the consumer has released.
    fn released(&mut self, context: &mut Self::Context) -> u64;
    /// The next verdict, with explicit acknowledgements.
    fn verdict(&mut self, context: &mut Self::Context) -> Option<Verdict>;
    /// Shows `each` message after the tag that `released` last gave.
    fn read_back(&mut self, context: &Self::Context, each: impl FnMut(Parcel<'_>));
    /// Whether its ring points at any loan.
    fn has_loans(&self) -> bool;
    /// Ends the leases that the consumer is done with. Returns whether there were any.
    fn return_loans(&mut self, context: &mut Self::Context) -> bool;
    /// Tells the consumer to skip a message, if it has not yet come to it.
    fn withdraw(&mut self, tag: u64, context: &Self::Context);
    /// How many messages the consumer says that it has skipped.
    fn skipped(&self) -> u64;
    /// Tells the consumer of messages that it was never offered. Fails if there is no room.
    fn report_missed(&mut self, count: u64, context: &mut Self::Context) -> bool;
}

/// What a consumer asked for.
#[derive(Clone, Copy)]
pub struct Terms {
    pub mode: Mode,
    pub options: ConsumeOptions,
}

impl Terms {
    /// As they hold in a queue that keeps only the newest.
    pub(super) fn for_newest(mut self) -> Terms {
        if self.mode != Mode::Getter {
            self.options.prefetch = self.options.prefetch.map(|prefetch| prefetch.min(MAX_NEWEST_PREFETCH));
        }
        self
    }

    /// The most messages that such a consumer ever holds, if it gives verdicts.
    pub fn max_verdicts(&self) -> Option<u32> {
        let default = match self.mode {
            Mode::InOrder => return None,
            Mode::Explicit => EXPLICIT_PREFETCH,
            Mode::Getter => MAX_PREFETCH,
        };
        Some(self.options.prefetch.map_or(default, u32::from))
    }
}

pub struct Consumer<O> {
    pub outlet: O,
    pub terms: Terms,
    /// False for a getter, and once it is cancelled.
    subscribed: bool,
    /// Whether it is dealt messages.
    pub active: bool,
    in_line: bool,
    pub(super) ledger: Ledger,
    /// The messages that it settled by an acknowledgement, and how many of those it had in fact skipped.
    pub(super) acknowledged: u64,
    pub(super) skipped: u64,
}

impl<O: Outlet> Consumer<O> {
    pub fn in_flight(&self) -> u64 {
        self.ledger.unsettled
    }

    pub fn settled(&self) -> u64 {
        self.ledger.given - self.ledger.unsettled
    }

    fn prefetch(&self, ruled: bool, shared: bool) -> Option<u32> {
        match (self.terms.options.prefetch, self.terms.mode) {
            (None, Mode::InOrder) => (ruled || shared).then_some(SMALL_PREFETCH),
            (None, Mode::Explicit) if self.holds_much() => Some(0),
            (None, Mode::Explicit) if ruled => Some(SMALL_PREFETCH),
            (None, _) => self.terms.max_verdicts(),
            (Some(prefetch), _) => Some(prefetch.into()),
        }
    }

    /// Whether the router's copies of what it has not settled take much memory.
    #[inline(always)]
    pub(super) fn holds_much(&self) -> bool {
        self.ledger.bytes > EXPLICIT_PREFETCH_BYTES
    }

    /// How many more messages it may be given.
    #[inline(always)]
    fn credit(&self, ruled: bool, shared: bool, strained: bool) -> usize {
        if strained && self.holds_much() {
            return 0;
        }
        self.prefetch(ruled, shared)
            .map_or(usize::MAX, |most| u64::from(most).saturating_sub(self.in_flight()) as usize)
    }

    /// Gives it up to `portion.count` leading messages of `parcel`, after the news of any that were `missed`.
    #[inline(always)]
    pub(super) fn give(
        &mut self,
        parcel: Parcel<'_>,
        portion: Portion,
        missed: &mut u64,
        context: &mut O::Context,
    ) -> usize {
        if *missed > 0 && !self.outlet.report_missed(*missed, context) {
            return 0;
        }
        *missed = 0;
        let count = self.outlet.offer(parcel.first(portion.count), context);
        if count > 0 {
            let copy = (self.terms.mode != Mode::InOrder).then(|| Held::copy(parcel.first(count)));
            self.ledger.add(Portion { count, ..portion }, copy);
        }
        count
    }
}

/// Takes turns as RabbitMQ does: a consumer that is served goes to the back of the line for its
/// priority, and one that has no room leaves the line until it has.
pub struct Consumers<O> {
    /// In the order in which they came.
    pub all: Vec<Consumer<O>>,
    /// Places in `all`.
    line: VecDeque<usize>,
    active: usize,
    single_active: bool,
    /// Whether the queue has rules that messages in flight escape.
    pub ruled: bool,
    /// Whether the daemon is short of memory.
    pub strained: bool,
}

impl<O: Outlet> Consumers<O> {
    pub fn new(single_active: bool) -> Self {
        Consumers { all: Vec::new(), line: VecDeque::new(), active: 0, single_active, ruled: false, strained: false }
    }

    pub fn subscribed(&self) -> impl Iterator<Item = &Consumer<O>> {
        self.all.iter().filter(|consumer| consumer.subscribed)
    }

    #[inline(always)]
    pub fn any_active(&self) -> bool {
        self.active > 0
    }

    /// Whether there is one consumer, whose ring is its only limit.
    #[inline(always)]
    pub fn is_one_without_limit(&self) -> bool {
        matches!(&self.all[..], [only] if only.active && only.prefetch(self.ruled, false).is_none())
    }

    /// Fails if a consumer on these terms may not join the queue `name`.
    pub fn check_may_join(&self, name: &str, Terms { mode, options }: Terms) -> Result<(), Refusal> {
        let problem = match () {
            _ if options.prefetch == Some(0) => {
                return Err(Refusal::Invalid("a prefetch of 0 would deliver nothing: use 1 or more, or none".into()));
            }
            _ if mode == Mode::Getter => return Ok(()),
            _ if options.exclusive && self.single_active => "has a single active consumer: consume without exclusive",
            _ if options.exclusive && self.any_active() => "has consumers: stop them, or consume without exclusive",
            _ if self.subscribed().any(|other| other.terms.options.exclusive) => "has an exclusive consumer: stop it",
            _ => return Ok(()),
        };
        Err(Refusal::InUse(format!("queue {name:?} {problem}")))
    }

    pub fn add(&mut self, outlet: O, terms: Terms) {
        let (subscribed, ledger) = (terms.mode != Mode::Getter, Ledger::default());
        let consumer =
            Consumer { outlet, terms, subscribed, active: false, in_line: false, ledger, acknowledged: 0, skipped: 0 };
        self.all.push(consumer);
        self.choose_active();
    }

    pub fn cancel(&mut self, index: usize) {
        self.all[index].subscribed = false;
        self.line.retain(|&waiting| waiting != index);
        self.choose_active();
    }

    pub fn remove(&mut self, index: usize) -> Consumer<O> {
        self.cancel(index);
        self.line.iter_mut().for_each(|waiting| *waiting -= usize::from(*waiting > index));
        self.all.remove(index)
    }

    fn choose_active(&mut self) {
        self.active = 0;
        for consumer in &mut self.all {
            consumer.active = consumer.subscribed && !(self.single_active && self.active > 0);
            self.active += usize::from(consumer.active);
        }
    }

    /// Brings back to the line those that may have room again.
    #[inline]
    pub fn line_up(&mut self) {
        if self.line.len() == self.active {
            return;
        }
        for index in 0..self.all.len() {
            let consumer = &self.all[index];
            if consumer.active && !consumer.in_line && consumer.credit(self.ruled, self.active > 1, self.strained) > 0 {
                self.join_line(index);
            }
        }
    }

    #[inline(always)]
    fn join_line(&mut self, index: usize) {
        let priority = |index: usize| self.all[index].terms.options.priority;
        let stays_ahead = |&waiting: &usize| priority(waiting) >= priority(index);
        if self.line.back().is_none_or(stays_ahead) {
            self.line.push_back(index);
        } else {
            self.line.insert(self.line.partition_point(stays_ahead), index);
        }
        self.all[index].in_line = true;
    }

    /// Gives leading messages of `parcel`, all of which `portion` describes, and returns their number.
    #[inline]
    pub fn deal(&mut self, parcel: Parcel<'_>, portion: Portion, missed: &mut u64, context: &mut O::Context) -> usize {
        let slice = match self.line.len() {
            0 => return 0,
            1 => usize::MAX,
            waiting => (parcel.count() / (TURNS_PER_RUN * waiting)).max(1),
        };
        let mut dealt = 0;
        while let Some(rest) = parcel.after(dealt)
            && let Some(index) = self.line.pop_front()
        {
            let consumer = &mut self.all[index];
            let most = if consumer.terms.mode == Mode::InOrder { slice } else { slice.min(MAX_HELD_MESSAGES) };
            let count = rest.count().min(most).min(consumer.credit(self.ruled, self.active > 1, self.strained));
            let portion = Portion { stamp: portion.stamp.after(dealt), count, ..portion };
            let given = if count == 0 { 0 } else { consumer.give(rest, portion, missed, context) };
            dealt += given;
            consumer.in_line = false;
            if given == count && count > 0 {
                self.join_line(index);
            }
        }
        dealt
    }
}
