//! How much of each delivery ring is in use.
//!
//! A long lap rides out a consumer's pauses, but the laps of all busy rings must fit in the cache
//! together. So a ring starts short, and once its consumer has lagged it gets an equal share.

/// The lap of a ring whose consumer keeps up.
pub const MIN_LAP_BYTES: usize = 64 << 10;
/// The longest lap of any ring.
pub const MAX_LAP_BYTES: usize = 4 << 20;
/// Large frames, and those that only point into the pool, get this many whatever their share.
const MIN_FRAMES_PER_LAP: usize = 64;
/// Rings count as busy if they were refilled during the last one or two spans of this many refills.
const REFILLS_PER_EPOCH: u32 = 4096;

/// One router's account of its rings.
pub struct Laps {
    /// What rings may still grow by. Pages that were touched stay until the ring closes.
    spare_bytes: usize,
    epoch: u32,
    refills: u32,
    busy_now: usize,
    busy_before: usize,
}

/// One ring's entry in that account.
pub struct Lap {
    longest_bytes: usize,
    epoch: u32,
}

impl Default for Lap {
    fn default() -> Lap {
        Lap { longest_bytes: MIN_LAP_BYTES, epoch: 0 }
    }
}

impl Laps {
    pub fn new(spare_bytes: usize) -> Laps {
        Laps { spare_bytes, epoch: 1, refills: 0, busy_now: 0, busy_before: 0 }
    }

    /// The lap for a ring that is being refilled with frames of `stride` bytes.
    pub fn share(&mut self, lap: &mut Lap, stride: usize) -> usize {
        self.refills += 1;
        if self.refills == REFILLS_PER_EPOCH {
            (self.epoch, self.refills) = (self.epoch.wrapping_add(1), 0);
            self.busy_before = std::mem::take(&mut self.busy_now);
        }
        self.busy_now += usize::from(std::mem::replace(&mut lap.epoch, self.epoch) != self.epoch);
        let share = MAX_LAP_BYTES / self.busy_now.max(self.busy_before).max(1);
        let wanted = share.max(MIN_FRAMES_PER_LAP * stride).clamp(MIN_LAP_BYTES, MAX_LAP_BYTES);
        let growth = wanted.saturating_sub(lap.longest_bytes).min(self.spare_bytes);
        self.spare_bytes -= growth;
        lap.longest_bytes += growth;
        wanted.min(lap.longest_bytes)
    }

    /// Takes back what a closed ring had grown by.
    pub fn close(&mut self, lap: &mut Lap) {
        self.spare_bytes += std::mem::take(lap).longest_bytes - MIN_LAP_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_rings_share_the_cache_and_never_outgrow_the_budget() {
        let mut laps = Laps::new(64 << 20);
        let mut rings = Vec::from_iter((0..8).map(|_| Lap::default()));
        rings.iter_mut().for_each(|ring| _ = laps.share(ring, 48));
        assert_eq!(laps.share(&mut rings[0], 48), MAX_LAP_BYTES / 8);

        let mut laps = Laps::new(MIN_LAP_BYTES);
        let (mut first, mut second) = (Lap::default(), Lap::default());
        assert_eq!(laps.share(&mut first, 48), 2 * MIN_LAP_BYTES);
        assert_eq!(laps.share(&mut second, 48), MIN_LAP_BYTES);
        laps.close(&mut first);
        assert_eq!(laps.share(&mut second, 48), 2 * MIN_LAP_BYTES);
    }
}
