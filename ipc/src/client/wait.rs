//! How publishers and consumers block.

use super::session::Session;
use crate::error::Result;
use crate::shm::backoff::{Backoff, Snooze};
use crate::shm::os;
use crate::shm::signals::{self, Fence, SleepFlag, Sleeper};
use std::time::{Duration, Instant};

/// How often a waiting client looks whether the daemon is still there.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);

/// Something to wait for.
pub trait Condition {
    /// Whether the wait may be over.
    fn holds(&self) -> bool;
    /// The flags through which the router ends the wait.
    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag>;
    /// Fails if there is no router left to do so.
    fn check_alive(&self) -> Result<()>;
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

    fn remaining(&mut self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now - *self.began.get_or_insert(now))
    }
}

/// One handle's way of waiting.
pub struct Waiter {
    pub backoff: Backoff,
    /// In coarse milliseconds.
    liveness_due: u64,
}

impl Waiter {
    pub fn new(session: &Session) -> Waiter {
        Waiter { backoff: Backoff::new(session.wait), liveness_due: 0 }
    }

    /// Whether it is time to look at the socket again.
    #[inline]
    pub fn liveness_is_due(&mut self) -> bool {
        os::coarse_millis() >= self.liveness_due
    }

    /// Runs `check`, and if the daemon is alive, puts off the next look.
    #[cold]
    pub fn check_liveness(&mut self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        check()?;
        self.liveness_due = os::coarse_millis() + LIVENESS_INTERVAL.as_millis() as u64;
        Ok(())
    }

    /// Returns true when `condition` holds, and false at the deadline.
    #[inline(always)]
    pub fn wait(&mut self, condition: &impl Condition, deadline: &mut Deadline) -> Result<bool> {
        self.backoff.reset();
        while !condition.holds() {
            let now = match self.backoff.snooze() {
                Snooze::Poll => continue,
                Snooze::PollAt(now) => now,
                Snooze::Sleep => {
                    // Whatever each connection agreed on, the best that this process can do covers it.
                    signals::sleep(&mut Asleep { condition, deadline }, Fence::available(), LIVENESS_INTERVAL);
                    Instant::now()
                }
            };
            if condition.holds() {
                break;
            }
            if self.liveness_is_due() {
                self.check_liveness(|| condition.check_alive())?;
            }
            if deadline.remaining(now).is_zero() {
                return Ok(false);
            }
        }
        Ok(true)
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
        remaining <= limit
            || self.condition.flags().any(|flag| !flag.is_raised())
            || self.condition.check_alive().is_err()
    }
}
