//! How publishers and consumers block.

use super::session::Session;
use crate::shm::backoff::{Backoff, Snooze};
use crate::shm::os;
use crate::shm::signals::{self, Fence, SleepFlag, Sleeper};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Something to wait for.
pub trait Condition {
    /// Whether the wait may be over. A ring that is closed must end it.
    fn holds(&self) -> bool;
    /// The flags through which the router ends the wait.
    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag>;
}

/// A router in this process, which a thread that waits can turn instead of only polling.
pub trait HostedRouter: Send + Sync + std::panic::RefUnwindSafe + std::fmt::Debug {
    /// Does a bounded amount of its work, without waiting. Returns whether there was any.
    fn turn(&self) -> bool;
    /// Leaves it to its own thread, as the caller is about to block.
    fn stand_aside(&self);
}

/// A point in time that is worked out only once a wait has gone on for a while, as reading the
/// clock takes a good part of a message's trip.
pub struct Deadline {
    timeout: Duration,
    began: Option<Instant>,
}

impl Deadline {
    /// `Duration::MAX` never comes.
    #[inline(always)]
    pub fn after(timeout: Duration) -> Deadline {
        Deadline { timeout, began: None }
    }

    /// Sleeps for `pause`, or what is left of the time. Returns false if none was left.
    #[cold]
    pub fn pause(&mut self, pause: Duration) -> bool {
        let remaining = self.remaining(Instant::now());
        std::thread::sleep(remaining.min(pause));
        !remaining.is_zero()
    }

    /// The clock starts with the first call.
    pub fn remaining(&mut self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now - *self.began.get_or_insert(now))
    }
}

/// One handle's way of waiting.
pub struct Waiter {
    pub backoff: Backoff,
    hosted: Option<Arc<dyn HostedRouter>>,
}

impl Waiter {
    pub fn new(session: &Session) -> Waiter {
        Waiter { backoff: Backoff::new(session.wait), hosted: session.hosted.clone() }
    }

    /// Returns whether there is a hosted router, and it had work.
    #[inline(always)]
    pub fn turn(&self) -> bool {
        self.hosted.as_ref().is_some_and(|router| router.turn())
    }

    /// Returns true when `condition` holds, and false at the deadline.
    #[inline(always)]
    pub fn wait(&mut self, condition: &impl Condition, deadline: &mut Deadline) -> bool {
        self.backoff.reset();
        while !condition.holds() {
            if self.turn() && condition.holds() {
                break;
            }
            let now = match self.backoff.snooze() {
                Snooze::Poll => continue,
                Snooze::PollAt(now) => now,
                Snooze::Sleep => {
                    self.hosted.iter().for_each(|router| router.stand_aside());
                    // Whatever each connection agreed on, the best that this process can do covers it.
                    signals::sleep(&mut Asleep { condition, deadline }, Fence::available(), Duration::MAX);
                    Instant::now()
                }
            };
            if condition.holds() {
                break;
            }
            if deadline.remaining(now).is_zero() {
                return false;
            }
        }
        true
    }
}

struct Asleep<'a, C> {
    condition: &'a C,
    deadline: &'a mut Deadline,
}

impl<C: Condition> Sleeper for Asleep<'_, C> {
    fn set_flags(&mut self, raised: bool) {
        self.condition.flags().for_each(|flag| flag.set(raised));
    }

    fn poll(&mut self) -> bool {
        self.condition.holds()
    }

    fn block(&mut self, limit: Duration) -> bool {
        let remaining = self.deadline.remaining(Instant::now());
        let mut words = self.condition.flags().map(|flag| &flag.0);
        match (words.len(), remaining.min(limit)) {
            (1, timeout) => words.by_ref().for_each(|word| os::futex_wait(word, SleepFlag::RAISED, timeout)),
            (_, timeout) => os::futex_wait_any(words, SleepFlag::RAISED, timeout),
        }
        self.condition.flags().any(|flag| !flag.is_raised()) || self.deadline.remaining(Instant::now()).is_zero()
    }
}
