//! Small numbers for the words and headers that bindings mention.

use super::byte_map::{ByteMap, Key};
use slab::Slab;

/// Counts the uses of each entry, and reuses its id once the last is released.
#[derive(Default)]
pub struct Interner {
    ids: ByteMap<u32>,
    uses: Slab<u32>,
}

impl Interner {
    #[inline(always)]
    pub fn get(&self, key: Key<'_>) -> Option<u32> {
        self.ids.get(key).copied()
    }

    pub fn acquire(&mut self, key: Key<'_>) -> u32 {
        let id = *self.ids.get_or_insert_with(key, || self.uses.insert(0) as u32);
        self.uses[id as usize] += 1;
        id
    }

    /// Undoes one [`Interner::acquire`], and returns the id that it gave.
    pub fn release(&mut self, key: Key<'_>) -> u32 {
        let id = self.get(key).expect("only what was acquired is released");
        self.uses[id as usize] -= 1;
        if self.uses[id as usize] == 0 {
            self.uses.remove(id as usize);
            self.ids.remove(key);
        }
        if self.uses.is_empty() {
            self.uses = Slab::new();
        }
        id
    }

    #[cfg(test)]
    pub fn capacity(&self) -> usize {
        self.ids.capacity() + self.uses.capacity()
    }
}
