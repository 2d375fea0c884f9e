//! What a thread does between finding no work and going to sleep.
//!
//! On a core of its own, spinning is quickest. On a core shared with the other party, spinning
//! keeps that party from running, and a yield hands over in about a microsecond. On a core shared
//! with an unrelated busy process, a yield loses a whole time slice, and only a real sleep gets the
//! core back promptly. How long yields take tells the three apart.

use std::time::{Duration, Instant};

/// How a thread waits when it has nothing to do.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub enum WaitStrategy {
    /// Spins or yields, whichever suits the core, and sleeps after 2 ms.
    #[default]
    Adaptive,
    /// Never gives up the core. Only for a thread that has one to itself.
    Spin,
}

/// A yield that switches to another thread and back takes longer than this. One that does not, less.
const SHARED_YIELD: Duration = Duration::from_micros(1);
/// This many quick yields in a row show that the core is no longer shared.
const QUICK_YIELDS_TO_SPIN: u8 = 4;
/// A yield this long was lost to a whole time slice. Busy peers give way well before that.
const HOG_YIELD: Duration = Duration::from_millis(2);
const MIN_HOG_PENALTY: Duration = Duration::from_millis(20);
const MAX_HOG_PENALTY: Duration = Duration::from_secs(1);
/// The spin between yields on a core that seems free.
const SPIN: Duration = Duration::from_micros(5);
/// On a shared core, the spin before the first yield, where that has been paying: about two switches.
const SHORT_SPIN: Duration = Duration::from_micros(2);
/// Where it has not, it is tried again after this many waits. Odd, so as to fit no rhythm.
const WAITS_BETWEEN_TRIALS: u8 = 127;
const MAX_SPIN_CREDIT: u8 = 8;
const SLEEP_AFTER: Duration = Duration::from_millis(2);
/// Reading the clock takes as long as many polls, and a reply often comes within this many.
const POLLS_PER_CLOCK_READ: u32 = 64;

/// What [`Backoff::snooze`] did.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Snooze {
    /// Poll again.
    Poll,
    /// Poll again. The clock was read, so this is a cheap moment to check a deadline.
    PollAt(Instant),
    /// Nothing has come for a while: sleep.
    Sleep,
}

/// Guesses whether, on a shared core, the next work will come from another core and soon.
///
/// A router that shares its core with one side of a conversation hears from the two sides in turn.
/// A yield for the far one wastes two switches, and a spin for the near one keeps it waiting.
#[derive(Debug, Default)]
struct SpinForecast {
    /// Whether the last wait ended within a short spin.
    last_paid: bool,
    /// After each such outcome: how many more spins in vain it takes to give up.
    credit_after: [u8; 2],
    waits: u8,
}

impl SpinForecast {
    fn should_spin(&mut self) -> bool {
        self.waits = (self.waits + 1) % WAITS_BETWEEN_TRIALS;
        self.credit_after[usize::from(self.last_paid)] > 0 || self.waits == 0
    }

    fn note(&mut self, paid: bool) {
        let credit = &mut self.credit_after[usize::from(self.last_paid)];
        *credit = if paid { (*credit + 1).min(MAX_SPIN_CREDIT) } else { credit.saturating_sub(1) };
        self.last_paid = paid;
    }
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    began: Instant,
    yield_at: Instant,
    has_yielded: bool,
}

/// One thread's knowledge of its core, and the state of its current wait.
#[derive(Debug)]
pub struct Backoff {
    strategy: WaitStrategy,
    polls: u32,
    waiting: Option<Wait>,
    forecast: SpinForecast,
    /// Nonzero while the core counts as shared.
    quick_yields_needed: u8,
    /// One bit for each of the last 16 yields: whether it went to a hog.
    hog_history: u16,
    avoid_yields_until: Option<Instant>,
    hog_penalty: Duration,
}

impl Backoff {
    /// Starts out assuming a free core.
    pub fn new(strategy: WaitStrategy) -> Backoff {
        Backoff {
            strategy,
            polls: 0,
            waiting: None,
            forecast: SpinForecast::default(),
            quick_yields_needed: 0,
            hog_history: 0,
            avoid_yields_until: None,
            hog_penalty: MIN_HOG_PENALTY,
        }
    }

    /// Ends the current wait.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.polls = 0;
        if let Some(wait) = self.waiting.take() {
            self.forecast.note(!wait.has_yielded);
        }
    }

    /// Call after each poll that found nothing.
    #[inline(always)]
    pub fn snooze(&mut self) -> Snooze {
        self.polls = self.polls.wrapping_add(1);
        if self.quick_yields_needed == 0 && !self.polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
            std::hint::spin_loop();
            return Snooze::Poll;
        }
        self.snooze_by_the_clock()
    }

    fn snooze_by_the_clock(&mut self) -> Snooze {
        let now = Instant::now();
        if self.strategy == WaitStrategy::Spin {
            return Snooze::PollAt(now);
        }
        let wait = *self.waiting.get_or_insert_with(|| {
            let spin = match self.quick_yields_needed {
                0 => SPIN,
                _ if self.forecast.should_spin() => SHORT_SPIN,
                _ => Duration::ZERO,
            };
            Wait { began: now, yield_at: now + spin, has_yielded: false }
        });
        if self.beside_a_hog(now) || now - wait.began > SLEEP_AFTER {
            return Snooze::Sleep;
        }
        if now < wait.yield_at {
            return Snooze::PollAt(now);
        }
        let after = self.timed_yield(now);
        let yield_at = if self.quick_yields_needed == 0 { after + SPIN } else { after };
        self.waiting = Some(Wait { yield_at, has_yielded: true, ..wait });
        Snooze::PollAt(after)
    }

    /// Lets a peer that shares this core run, unless the core would go to a hog.
    pub fn give_way(&mut self) {
        let now = Instant::now();
        if self.strategy == WaitStrategy::Adaptive && !self.beside_a_hog(now) {
            self.timed_yield(now);
        }
    }

    fn beside_a_hog(&self, now: Instant) -> bool {
        self.avoid_yields_until.is_some_and(|until| now < until)
    }

    fn timed_yield(&mut self, before: Instant) -> Instant {
        std::thread::yield_now();
        let after = Instant::now();
        self.learn(after - before, after);
        after
    }

    fn learn(&mut self, yield_took: Duration, now: Instant) {
        self.quick_yields_needed =
            if yield_took > SHARED_YIELD { QUICK_YIELDS_TO_SPIN } else { self.quick_yields_needed.saturating_sub(1) };
        self.hog_history = self.hog_history << 1 | u16::from(yield_took > HOG_YIELD);
        // One long yield may be an accident, such as the hypervisor taking the core.
        if yield_took > HOG_YIELD && self.hog_history.count_ones() >= 2 {
            let relapse = self.avoid_yields_until.is_some_and(|until| now < until + MAX_HOG_PENALTY);
            self.hog_penalty = if relapse { (self.hog_penalty * 2).min(MAX_HOG_PENALTY) } else { MIN_HOG_PENALTY };
            self.avoid_yields_until = Some(now + self.hog_penalty);
            self.quick_yields_needed = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_nanos(200);
    const SLICE: Duration = Duration::from_millis(3);

    #[test]
    fn a_slow_yield_means_a_shared_core_until_four_are_quick() {
        let (mut backoff, now) = (Backoff::new(WaitStrategy::Adaptive), Instant::now());
        backoff.learn(Duration::from_micros(3), now);
        for _ in 0..4 {
            assert!(backoff.quick_yields_needed > 0);
            backoff.learn(QUICK, now);
        }
        assert_eq!(backoff.quick_yields_needed, 0);
    }

    #[test]
    fn the_forecast_learns_a_conversation_that_alternates_between_cores() {
        let mut forecast = SpinForecast::default();
        let mut wrong = 0;
        for (turn, far) in [true, false].into_iter().cycle().take(1300).enumerate() {
            let spun = forecast.should_spin();
            forecast.note(spun && far);
            wrong += usize::from(turn >= 300 && spun != far);
        }
        assert!(wrong < 10, "{wrong} of 1000");
    }

    #[test]
    fn two_lost_time_slices_stop_yields_for_a_time_that_grows() {
        let (mut backoff, now) = (Backoff::new(WaitStrategy::Adaptive), Instant::now());
        backoff.learn(SLICE, now);
        assert!(!backoff.beside_a_hog(now));
        backoff.learn(SLICE, now);
        assert!(backoff.beside_a_hog(now));

        let later = now + MIN_HOG_PENALTY;
        assert!(!backoff.beside_a_hog(later));
        backoff.learn(SLICE, later);
        assert!(backoff.beside_a_hog(later + MIN_HOG_PENALTY));
    }
}
