//! Which messages still count, in a queue that keeps only the newest.

use foldhash::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The messages, ready or in flight, that nothing has replaced, by sequence number.
#[derive(Default)]
pub struct Newest {
    live: BTreeMap<u64, Option<Arc<[u8]>>>,
    by_key: HashMap<Arc<[u8]>, u64>,
}

impl Newest {
    /// Adds a message. If another has the same `key`, the older of the two is taken out and returned.
    pub fn add(&mut self, sequence: u64, key: Option<&[u8]>) -> Option<u64> {
        let Some(key) = key else { return self.live.insert(sequence, None).and(None) };
        match self.by_key.get_mut(key) {
            Some(other) if *other > sequence => Some(sequence),
            Some(other) => {
                let key = self.live.remove(other).flatten();
                self.live.insert(sequence, key);
                Some(std::mem::replace(other, sequence))
            }
            None => {
                let key = Arc::<[u8]>::from(key);
                self.by_key.insert(key.clone(), sequence);
                self.live.insert(sequence, Some(key)).and(None)
            }
        }
    }

    pub fn remove(&mut self, sequence: u64) {
        if let Some(Some(key)) = self.live.remove(&sequence) {
            self.by_key.remove(&key);
        }
    }

    /// Takes out the oldest, if there are more than `most`.
    pub fn pop_beyond(&mut self, most: u64) -> Option<u64> {
        let (&oldest, _) = self.live.first_key_value().filter(|_| self.live.len() as u64 > most)?;
        self.remove(oldest);
        Some(oldest)
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.live.contains_key(&sequence)
    }
}
