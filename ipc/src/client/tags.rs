//! Which of its messages a consumer with explicit acknowledgements has yet to settle.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Names a received message to the consumer or getter that received it, until it is settled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct Tag {
    number: u64,
    issuer: u64,
}

impl Tag {
    /// Its place among that consumer's messages, counting from 1.
    pub fn number(self) -> u64 {
        self.number
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(formatter)
    }
}

/// A bit for each open tag, in words of 64. Only words with a bit set are kept, so memory follows
/// what is open, however old that is.
pub struct OpenTags {
    /// Unique in this process.
    issuer: u64,
    last: u64,
    /// The word that `last` is in.
    newest: u64,
    /// By `number / 64`.
    older: BTreeMap<u64, u64>,
}

impl OpenTags {
    pub fn new() -> OpenTags {
        static ISSUERS: AtomicU64 = AtomicU64::new(0);
        OpenTags { issuer: ISSUERS.fetch_add(1, Relaxed), last: 0, newest: 0, older: BTreeMap::new() }
    }

    pub fn has_issued(&self, tag: Tag) -> bool {
        tag.issuer == self.issuer
    }

    pub fn count(&self) -> usize {
        self.older.values().chain([&self.newest]).map(|word| word.count_ones() as usize).sum()
    }

    /// Opens the next tag.
    #[inline(always)]
    pub fn issue(&mut self) -> Tag {
        self.last += 1;
        if self.last.is_multiple_of(64) && self.newest != 0 {
            self.older.insert(self.last / 64 - 1, std::mem::take(&mut self.newest));
        }
        self.newest |= 1 << (self.last % 64);
        Tag { number: self.last, issuer: self.issuer }
    }

    /// Closes `tag`, and with `and_earlier` all before it. False, and nothing changes, unless `tag` is open.
    #[inline(always)]
    pub fn close(&mut self, tag: Tag, and_earlier: bool) -> bool {
        let (index, bit) = (tag.number / 64, 1 << (tag.number % 64));
        let is_newest = index == self.last / 64;
        let word = if is_newest { Some(&mut self.newest) } else { self.older.get_mut(&index) };
        let Some(word) = word.filter(|word| **word & bit != 0 && tag.issuer == self.issuer) else { return false };
        *word &= !if and_earlier { bit | (bit - 1) } else { bit };
        if !is_newest && *word == 0 {
            self.older.remove(&index);
        }
        while and_earlier && let Some(earlier) = self.older.first_entry().filter(|entry| *entry.key() < index) {
            earlier.remove();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::collections::BTreeSet;

    #[test]
    fn one_old_message_does_not_make_later_ones_take_memory() {
        let mut tags = OpenTags::new();
        let old = tags.issue();
        for _ in 0..10_000 {
            let tag = tags.issue();
            assert!(tags.close(tag, false));
        }
        assert_eq!((tags.count(), tags.older.len()), (1, 1));
        assert!(tags.close(old, false) && tags.older.is_empty());
    }

    #[test]
    fn another_consumers_tag_is_not_open() {
        let (mut ours, mut theirs) = (OpenTags::new(), OpenTags::new());
        let (_, foreign) = (ours.issue(), theirs.issue());
        assert!(!ours.close(foreign, true));
        assert_eq!(ours.count(), 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_plain_set(steps in prop::collection::vec((0..40, 0..200usize, 0..8), 0..100)) {
            let (mut tags, mut model, mut issued) = (OpenTags::new(), BTreeSet::new(), Vec::new());
            for (new, age, kind) in steps {
                for _ in 0..new {
                    issued.push(tags.issue());
                    model.extend(issued.last().copied());
                }
                let Some(&tag) = issued.iter().nth_back(age) else { continue };
                let (and_earlier, was_open) = (kind == 0, model.remove(&tag));
                model.retain(|&other| !(was_open && and_earlier && other < tag));
                prop_assert_eq!(tags.close(tag, and_earlier), was_open);
                prop_assert_eq!(tags.count(), model.len());
            }
        }
    }
}
