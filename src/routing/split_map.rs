//! The hash map of the routing tables.
//!
//! It never rehashes much at once, so a router that changes it never pauses for long. And a hash alone says which
//! cache line holds an entry, so that line can be fetched ahead. A general-purpose map offers neither.

use foldhash::fast::RandomState;
use ringway_ipc::shm::memory::prefetch_value;
use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::iter;

/// It is one part up to this many entries, and until it is down to a quarter of them again.
const MAX_UNSPLIT: usize = 2048;
const PARTS: usize = 256;

/// A table with linear probing. Its slots are a power of two, and at most half are used.
struct Part<K, V> {
    slots: Box<[Option<(K, V)>]>,
    len: usize,
}

impl<K: Hash + Eq, V> Part<K, V> {
    fn with_room(entries: usize) -> Part<K, V> {
        Part { slots: iter::repeat_with(|| None).take((2 * entries).next_power_of_two()).collect(), len: 0 }
    }

    #[inline(always)]
    fn wrapped(&self, slot: usize) -> usize {
        slot & (self.slots.len() - 1)
    }

    /// The slot that holds `key`, or else the vacant one where it belongs, and its value.
    #[inline(always)]
    fn find<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> (usize, Option<&V>)
    where
        K: Borrow<Q>,
    {
        let mut slot = self.wrapped(hash as usize);
        loop {
            match &self.slots[slot] {
                Some((held, value)) if held.borrow() == key => return (slot, Some(value)),
                Some(_) => slot = self.wrapped(slot + 1),
                None => return (slot, None),
            }
        }
    }

    /// Adds a new key.
    fn add(&mut self, entry: (K, V), hasher: &RandomState) -> &mut V {
        if 2 * (self.len + 1) > self.slots.len() {
            self.rebuild(self.len + 1, hasher);
        }
        self.len += 1;
        let (slot, _) = self.find(hasher.hash_one(&entry.0), &entry.0);
        &mut self.slots[slot].insert(entry).1
    }

    fn rebuild(&mut self, room: usize, hasher: &RandomState) {
        for entry in std::mem::replace(self, Part::with_room(room)).slots.into_iter().flatten() {
            self.add(entry, hasher);
        }
    }

    /// Closes the gap, so that no later entry is cut off from where its search starts.
    fn remove(&mut self, mut gap: usize, hasher: &RandomState) {
        self.slots[gap] = None;
        self.len -= 1;
        let mut slot = self.wrapped(gap + 1);
        while let Some((key, _)) = &self.slots[slot] {
            let way_to_slot = |from: usize| self.wrapped(slot.wrapping_sub(from));
            if way_to_slot(hasher.hash_one(key) as usize) >= way_to_slot(gap) {
                self.slots.swap(gap, slot);
                gap = slot;
            }
            slot = self.wrapped(slot + 1);
        }
        // Rarely enough that the removals since the last time pay for it.
        if self.len <= self.slots.len() / 16 {
            self.rebuild(2 * self.len, hasher);
        }
    }
}

/// A map whose parts each grow and shrink by themselves.
pub struct SplitMap<K, V> {
    /// One, or [`PARTS`].
    parts: Box<[Part<K, V>]>,
    len: usize,
    hasher: RandomState,
}

impl<K: Hash + Eq, V> Default for SplitMap<K, V> {
    fn default() -> SplitMap<K, V> {
        SplitMap { parts: Box::new([Part::with_room(0)]), len: 0, hasher: RandomState::default() }
    }
}

impl<K: Hash + Eq, V> SplitMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn place<Q: Hash + ?Sized>(&self, key: &Q) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        ((hash >> 56) as usize & (self.parts.len() - 1), hash)
    }

    #[inline(always)]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (part, hash) = self.place(key);
        self.parts[part].find(hash, key).1
    }

    /// Starts to fetch the slot where the search for `key` starts, unless the map is small enough to stay in the cache.
    #[inline(always)]
    pub fn prefetch(&self, key: &K) {
        if self.parts.len() != PARTS {
            return;
        }
        let (part, hash) = self.place(key);
        let part = &self.parts[part];
        prefetch_value(&part.slots[part.wrapped(hash as usize)]);
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (part, hash) = self.place(key);
        let (slot, _) = self.parts[part].find(hash, key);
        self.parts[part].slots[slot].as_mut().map(|entry| &mut entry.1)
    }

    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        if self.get(&key).is_some() {
            return self.get_mut(&key).expect("it was just found");
        }
        self.add(key, make())
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        if let Some(held) = self.get_mut(&key) {
            return Some(std::mem::replace(held, value));
        }
        self.add(key, value);
        None
    }

    fn add(&mut self, key: K, value: V) -> &mut V {
        if self.len == MAX_UNSPLIT && self.parts.len() == 1 {
            self.deal_into(PARTS);
        }
        self.len += 1;
        let (part, _) = self.place(&key);
        self.parts[part].add((key, value), &self.hasher)
    }

    /// Gives memory back too.
    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let (part, hash) = self.place(key);
        let (slot, Some(_)) = self.parts[part].find(hash, key) else { return };
        self.parts[part].remove(slot, &self.hasher);
        self.len -= 1;
        if self.len == MAX_UNSPLIT / 4 && self.parts.len() > 1 {
            self.deal_into(1);
        }
    }

    fn deal_into(&mut self, parts: usize) {
        let empty = (0..parts).map(|_| Part::with_room(self.len / parts)).collect();
        for entry in std::mem::replace(&mut self.parts, empty).into_iter().flat_map(|part| part.slots).flatten() {
            let (part, _) = self.place(&entry.0);
            self.parts[part].add(entry, &self.hasher);
        }
    }

    #[cfg(test)]
    pub fn allocated_bytes(&self) -> usize {
        self.parts.iter().map(|part| size_of_val(&*part.slots)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashMap;

    #[test]
    fn it_agrees_with_a_plain_map_as_it_splits_and_joins_and_ends_with_no_memory() {
        let (mut map, mut plain, mut random) = (SplitMap::default(), HashMap::new(), fastrand::Rng::with_seed(1));
        for _ in 0..2 {
            for value in 0..20_000u32 {
                let key = random.u32(..30_000);
                assert_eq!(map.insert(key, value), plain.insert(key, value));
            }
            let largest = map.parts.iter().map(|part| part.len).max();
            assert!(largest < Some(MAX_UNSPLIT / 10), "{largest:?}");
            for key in 0..30_000 {
                assert_eq!((map.get(&key), map.len()), (plain.get(&key), plain.len()));
                map.remove(&key);
                plain.remove(&key);
            }
            assert_eq!((map.parts.len(), map.parts[0].slots.len()), (1, 1));
        }
    }
}
