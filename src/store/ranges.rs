//! A set of sequence numbers, kept as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

/// Maps each range's end to its start. No two ranges touch.
#[derive(Clone, Default)]
pub struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<u64>> {
        self.0.iter().map(|(&end, &start)| start..end)
    }

    /// The parts of the set that lie in `bounds`, in order.
    pub fn within(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = self.0.range(bounds.start.saturating_add(1)..);
        later
            .map(move |(&end, &start)| start.max(bounds.start)..end.min(bounds.end))
            .take_while(|part| !part.is_empty())
    }

    pub fn overlaps(&self, bounds: &Range<u64>) -> bool {
        self.within(bounds.clone()).next().is_some()
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&end, &start)) = self.0.range(range.start..).next().filter(|(_, start)| **start <= range.end) {
            self.0.remove(&end);
            range = start.min(range.start)..end.max(range.end);
        }
        self.0.insert(range.end, range.start);
    }

    /// Returns whether any of `range` was in the set.
    pub fn remove(&mut self, range: Range<u64>) -> bool {
        let mut changed = false;
        while !range.is_empty()
            && let Some((&end, first)) = self.0.range_mut(range.start + 1..).next()
            && *first < range.end
        {
            let start = std::mem::replace(first, range.end);
            if end <= range.end {
                self.0.remove(&end);
            }
            if start < range.start {
                self.0.insert(range.start, start);
            }
            changed = true;
        }
        changed
    }
}
