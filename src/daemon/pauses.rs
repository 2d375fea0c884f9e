//! How long the control thread has kept a router away from its rings.

use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// Runs `work`, and gives the processor time that it took. Unlike the time of day, that leaves out other threads.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let began = now();
    (work(), now().saturating_sub(began))
}

/// One router's pauses, numbered from 0.
#[derive(Default)]
pub struct Pauses {
    count: u64,
    /// Each that is longer than all later ones, with its number. There are about `ln(count)`.
    records: Vec<(u64, Duration)>,
}

impl Pauses {
    pub fn add(&mut self, length: Duration) {
        self.records.truncate(self.records.partition_point(|record| record.1 > length));
        self.records.push((self.count, length));
        self.count += 1;
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn longest_from(&self, number: u64) -> Duration {
        self.records.iter().find(|record| record.0 >= number).map_or(Duration::ZERO, |record| record.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_pause_is_known_from_any_point_on() {
        let mut pauses = Pauses::default();
        [3, 9, 2, 5, 5, 1].map(Duration::from_secs).into_iter().for_each(|length| pauses.add(length));
        assert_eq!(Vec::from_iter((0..7).map(|from| pauses.longest_from(from).as_secs())), [9, 9, 5, 5, 5, 1, 0]);
    }
}
