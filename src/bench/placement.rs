//! Where the two cores are relative to each other, right now.
//!
//! A hypervisor moves virtual cores about. Which caches they share changes every shared-memory
//! figure severalfold, so each run is labelled with what it ran on. `benches/peers` uses this same probe.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Instant;

/// One cache line takes longer than this between cores that share no last-level cache.
const FAR_LINE_NS: f64 = 80.0;
/// A block takes less than this between two hardware threads of one physical core.
const SIBLING_BLOCK_NS: f64 = 300.0;
const BLOCK_LINES: usize = 256;

#[repr(C, align(64))]
struct Line(AtomicU64);

/// Where two threads or processes play. All zeros is a new one.
#[repr(C)]
pub struct Court {
    ball: Line,
    verdict: Line,
    block: [Line; BLOCK_LINES],
}

/// One-way times for a cache line, and for a 16 KiB block.
#[derive(Clone, Copy)]
pub struct Placement {
    pub line_ns: f64,
    pub block_ns: f64,
}

impl Placement {
    /// `sibling` for two threads of one physical core, `near` if they share a cache, or `far`.
    pub fn name(self) -> &'static str {
        if self.line_ns >= FAR_LINE_NS {
            "far"
        } else if self.block_ns < SIBLING_BLOCK_NS {
            "sibling"
        } else {
            "near"
        }
    }

    /// The name of a run that began with this placement and ended with `after`.
    pub fn name_until(self, after: Placement) -> &'static str {
        if self.name() == after.name() { self.name() } else { "mixed" }
    }
}

impl Default for Court {
    fn default() -> Court {
        let line = || Line(AtomicU64::new(0));
        Court { ball: line(), verdict: line(), block: std::array::from_fn(|_| line()) }
    }
}

impl Court {
    /// Both players call this together, one of them serving, and both get the same answer.
    pub fn probe(&self, serves: bool, count: &mut u64) -> Placement {
        Placement { line_ns: self.rally(serves, count, 200, 0), block_ns: self.rally(serves, count, 20, BLOCK_LINES) }
    }

    /// The clock is read once for many trips, since a read costs about as much as a near trip.
    fn rally(&self, serves: bool, count: &mut u64, trips: u64, lines: usize) -> f64 {
        let hit = |value| {
            self.block[..lines].iter().for_each(|line| line.0.store(value, Relaxed));
            // ORDERING(ball): pairs with the other player's Acquire load in `wait`.
            self.ball.0.store(value, Release);
        };
        let wait = |value| {
            while self.ball.0.load(Acquire) != value {
                spin_loop();
            }
            black_box(self.block[..lines].iter().fold(0, |sum, line| sum ^ line.0.load(Relaxed)));
        };
        let mut trip = || {
            if serves {
                hit(*count + 1);
                wait(*count + 2);
            } else {
                wait(*count + 1);
                hit(*count + 2);
            }
            *count += 2;
        };
        let mut batches = [(); 9].map(|_| {
            let from = Instant::now();
            (0..trips).for_each(|_| trip());
            from.elapsed().as_nanos() as f64 / (2 * trips) as f64
        });
        if serves {
            batches.sort_by(f64::total_cmp);
            self.verdict.0.store(batches[4].to_bits(), Relaxed);
        }
        trip();
        f64::from_bits(self.verdict.0.load(Relaxed))
    }
}
