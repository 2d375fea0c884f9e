//! A router on a thread of its own: turns while there is work, and sleep when there is none.

use super::pace::SPREAD_BYTES;
use super::{Porch, Router};
use ringway_ipc::WaitStrategy;
use ringway_ipc::shm::backoff::{Backoff, Snooze};
use ringway_ipc::shm::signals::{self, Sleeper};
use std::time::{Duration, Instant};

/// A queue on another router rings no doorbell when it stops being full, so a router that holds
/// back a publisher looks this often.
const BLOCKED_TICK: Duration = Duration::from_millis(20);

/// A consumer that shares this core and waits longer for it takes the router for a hog, and sleeps. Waking it
/// after every batch then costs a quarter of the core.
const LONGEST_STINT: Duration = Duration::from_micros(700);

/// Turns in a row that all had work.
#[derive(Default)]
struct Stint {
    turns: u32,
    began: Option<Instant>,
}

impl Stint {
    /// Counts a turn. The clock is left alone for a lone message, and mostly for short turns.
    #[inline(always)]
    fn is_over(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        self.turns.is_multiple_of(4) && {
            let now = Instant::now();
            now - *self.began.get_or_insert(now) > LONGEST_STINT
        }
    }
}

impl Router {
    /// Runs until [`Router::stop`], or until `goes_on` fails. Whoever makes it fail then rings a doorbell.
    pub fn run(&mut self, porch: &Porch, wait: WaitStrategy, goes_on: impl Fn() -> bool) {
        let mut backoff = Backoff::new(wait);
        let mut stint = Stint::default();
        while !self.stopping && goes_on() {
            if self.turn() {
                backoff.reset();
                let has_spread = self.switch.queues.spread_bytes >= SPREAD_BYTES - SPREAD_BYTES / 8;
                if std::mem::take(&mut self.congested) || has_spread || stint.is_over() {
                    backoff.give_way();
                    (stint, self.switch.queues.spread_bytes) = Default::default();
                }
                continue;
            }
            (stint, self.switch.queues.spread_bytes) = Default::default();
            if backoff.snooze() == Snooze::Sleep && self.sleep(porch) {
                backoff.reset();
            }
        }
    }

    /// Whether it must not be turned again.
    pub fn has_stopped(&self) -> bool {
        self.stopping
    }

    /// Whether a job, a frame or a confirm is held up by a link. No doorbell says when that ends.
    fn waits_for_a_router(&self) -> bool {
        self.job.is_some()
            || !self.paused
                && !self.links.is_empty()
                && (self.inlets.iter().any(|inlet| inlet.has_frames() || inlet.confirms.awaits_links())
                    || self.dead_letters.confirms.awaits_links()
                    || !self.switch.queues.services.dying.is_empty())
    }

    /// Whether it looks for work every [`BLOCKED_TICK`] of its sleep.
    pub fn owes_a_publisher(&self) -> bool {
        self.inlets.iter().any(|inlet| inlet.owed)
    }

    /// Returns whether it did any work.
    #[inline(never)]
    fn sleep(&mut self, porch: &Porch) -> bool {
        if self.waits_for_a_router() {
            // Routers are never long, and this one may share its core with the other.
            std::thread::yield_now();
            return self.turn_visiting(true);
        }
        let (blocked, fence) = (self.owes_a_publisher(), self.fence);
        let mut asleep = Asleep { router: self, porch, worked: false };
        signals::sleep(&mut asleep, fence, if blocked { BLOCKED_TICK } else { Duration::MAX });
        asleep.worked
    }
}

pub(super) struct Asleep<'a> {
    pub router: &'a mut Router,
    pub porch: &'a Porch,
    pub worked: bool,
}

impl Sleeper for Asleep<'_> {
    fn set_flags(&mut self, raised: bool) {
        self.router.inlets.iter_mut().for_each(|inlet| inlet.set_router_asleep(raised));
        self.router.links.iter().for_each(|link| link.reader.signals().attention.0.reader_asleep.set(raised));
        self.router.switch.queues.set_router_asleep(raised);
    }

    fn poll(&mut self) -> bool {
        self.worked |= self.router.turn_visiting(true);
        self.worked || self.router.waits_for_a_router()
    }

    fn block(&mut self, limit: Duration) -> bool {
        let until_alarm = self.router.switch.queues.until_alarm().map_or(limit, Duration::from_millis);
        let rung = self.porch.wait(limit.min(until_alarm));
        if rung {
            // The message goes first. Lowering every flag can wait.
            self.poll();
        }
        rung
    }
}
