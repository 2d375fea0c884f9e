//! Giving routers a long list of changes without starving their traffic.

use super::fleet::Fleet;
use crate::router::Router;
use crate::topology::Change;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A router goes back to its rings after about this long. A simulation must not depend on the clock.
const SLICE_TIME: Duration = if cfg!(test) { Duration::ZERO } else { Duration::from_micros(200) };
const CHANGES_PER_CLOCK_READ: usize = if cfg!(test) { 4 } else { 8 };
/// What a busy router gets to itself between two slices: three quarters of its time.
const REST: Duration = Duration::from_micros(600);

/// Returns once every router has applied them all.
pub fn apply(fleet: &Fleet, changes: &Arc<Vec<Change>>) {
    let mut progress = vec![(0, false); fleet.len()];
    while progress.iter().any(|&(applied, _)| applied < changes.len()) {
        if progress.iter().any(|&(_, busy)| busy) {
            fleet.host.rest(REST);
        }
        let outcomes = fleet.on_each(|index| {
            let (changes, applied) = (changes.clone(), progress[index].0);
            move |router: &mut Router| {
                let applied = applied + apply_slice(router, &changes[applied..]);
                ((applied, router.is_busy()), router.tables().take_litter())
            }
        });
        progress = outcomes.into_iter().map(|(progress, _freed_here)| progress).collect();
    }
}

/// Returns how many there was time for.
fn apply_slice(router: &mut Router, changes: &[Change]) -> usize {
    let (began, mut applied) = (Instant::now(), 0);
    for some in changes.chunks(CHANGES_PER_CLOCK_READ) {
        router.apply(some);
        applied += some.len();
        if began.elapsed() >= SLICE_TIME {
            break;
        }
    }
    applied
}
