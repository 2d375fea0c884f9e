//! Small numbers for the words and headers that bindings mention.

use super::byte_map::{ByteMap, Key, Short};
use slab::Slab;

/// Counts the uses of each entry, and reuses its id once the last is released. `Extra` lies beside the id.
#[derive(Default)]
pub struct Interner<Extra = ()> {
    entries: ByteMap<(u32, Extra)>,
    uses: Slab<u32>,
}

impl<Extra: Default> Interner<Extra> {
    #[inline(always)]
    pub fn get(&self, key: Key<'_>) -> Option<u32> {
        self.entry(key).map(|entry| entry.0)
    }

    #[inline(always)]
    pub fn entry(&self, key: Key<'_>) -> Option<&(u32, Extra)> {
        self.entries.get(key)
    }

    /// That of a key which is in use.
    pub fn extra_mut(&mut self, key: Key<'_>) -> &mut Extra {
        &mut self.entries.get_or_insert_with(key, || unreachable!("it was acquired")).1
    }

    pub fn uses(&self, id: u32) -> u32 {
        self.uses[id as usize]
    }

    #[inline(always)]
    pub fn prefetch(&self, key: Short) {
        self.entries.prefetch(key);
    }

    pub fn acquire(&mut self, key: Key<'_>) -> u32 {
        let (id, _) = self.entries.get_or_insert_with(key, || (self.uses.insert(0) as u32, Extra::default()));
        self.uses[*id as usize] += 1;
        *id
    }

    /// Undoes one [`Interner::acquire`], and returns the id that it gave.
    pub fn release(&mut self, key: Key<'_>) -> u32 {
        let id = self.get(key).expect("only what was acquired is released");
        self.uses[id as usize] -= 1;
        if self.uses[id as usize] == 0 {
            self.uses.remove(id as usize);
            self.entries.remove(key);
        }
        id
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.entries.len() == 0 && self.uses.is_empty()
    }
}
