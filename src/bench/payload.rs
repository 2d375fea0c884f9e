//! What a benchmark's messages hold, and the check on them. `benches/peers` runs this same code for every peer.

use std::time::{Duration, Instant};

/// The smallest payload: one sequence word.
pub const MIN_BYTES: usize = 8;
/// A flag in the sequence word of the message that ends the warm-up.
pub const START: u64 = 1 << 62;
/// A flag in the sequence word of the last message.
pub const LAST: u64 = 1 << 63;

/// Writes every byte of a payload.
#[inline(always)]
pub fn fill(payload: &mut [u8], word: u64) {
    let bytes = word.to_ne_bytes();
    // The commonest size needs no loop.
    if payload.len() == 32 {
        return payload.as_chunks_mut().0.fill(bytes);
    }
    let (words, rest) = payload.as_chunks_mut();
    words.fill(bytes);
    rest.fill(bytes[0]);
}

/// The sequence word of a payload, having checked it in every cache line.
#[inline(always)]
pub fn read(payload: &[u8]) -> u64 {
    let (words, _) = payload.as_chunks::<8>();
    let word = words[0];
    assert!(words[words.len() - 1] == word, "torn payload");
    let mut index = 8;
    while index < words.len() {
        assert!(words[index] == word, "torn payload");
        index += 8;
    }
    u64::from_ne_bytes(word)
}

/// Verifies one subscription: nothing lost, repeated, reordered or torn.
#[derive(Clone)]
pub struct Check {
    /// The sequence number that comes next.
    pub next: u64,
    start: Option<(u64, Instant)>,
    end: Option<Instant>,
}

impl Default for Check {
    fn default() -> Self {
        Check { next: 1, start: None, end: None }
    }
}

impl Check {
    /// Whether the last message has come.
    pub fn done(&self) -> bool {
        self.end.is_some()
    }

    /// Checks a whole payload.
    #[inline(always)]
    pub fn message(&mut self, payload: &[u8]) {
        self.word(read(payload));
    }

    /// Checks a bare sequence word.
    #[inline(always)]
    pub fn word(&mut self, word: u64) {
        if word != self.next {
            self.flagged(word);
        }
        self.next += 1;
    }

    #[cold]
    fn flagged(&mut self, word: u64) {
        assert_eq!(word & !(START | LAST), self.next, "message lost or out of order");
        if word & START != 0 {
            self.start = Some((self.next, Instant::now()));
        } else {
            self.end = Some(Instant::now());
        }
    }
}

/// The messages a second that all of `checks` saw between their `START` and `LAST`.
pub fn rate(checks: &[Check]) -> Option<f64> {
    let deliveries: Option<u64> = checks.iter().map(|check| Some(check.next - 1 - check.start?.0)).sum();
    let from = checks.iter().filter_map(|check| check.start).map(|(_, at)| at).min()?;
    let until = checks.iter().filter_map(|check| check.end).max()?;
    Some(deliveries? as f64 / (until - from).as_secs_f64())
}

/// The time that is run before `measured`, and not counted.
pub fn warm_up(measured: Duration) -> Duration {
    measured / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(word: u64) -> [u8; 250] {
        let mut payload = [0; 250];
        fill(&mut payload, word);
        payload
    }

    #[test]
    fn accepts_a_whole_stream() {
        let mut check = Check::default();
        for word in [1, 2 | START, 3, 4 | LAST] {
            assert!(!check.done());
            check.message(&payload(word));
        }
        assert!(check.done());
    }

    #[test]
    #[should_panic(expected = "lost")]
    fn notices_a_gap() {
        Check::default().message(&payload(2));
    }

    #[test]
    #[should_panic(expected = "torn")]
    fn notices_a_stale_cache_line() {
        let mut torn = payload(1);
        torn[128..192].fill(0);
        Check::default().message(&torn);
    }
}
