//! Messages that wait in memory.
//!
//! A run stays a run, so it goes in and comes out in one copy. Each is stored as its header, its
//! stamp, its count and step, the place of its route in the segment's list, its metadata and its bodies.
//! The backlog holds on to the routes, so it outlives the connections that prepared them. A loan
//! has a count of zero and no body here, only a lease.

use super::loans::Lease;
use super::{Parcel, RouteName, Stamp};
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, Run};
use std::collections::VecDeque;
use std::sync::Arc;

/// Segments double from the size of the first run up to this, so a short backlog stays small.
const SEGMENT_BYTES: usize = 128 << 10;
const PREFIX_BYTES: usize = 2 * HEADER_BYTES + 4 * size_of::<u32>();

struct Segment {
    runs: Vec<u8>,
    routes: Vec<Arc<RouteName>>,
    loans: VecDeque<Arc<Lease>>,
    /// Where the first run is that has messages left, and how many of its messages are gone.
    start: usize,
    popped: usize,
}

impl Segment {
    /// The whole first run, and the bytes that it takes here.
    #[inline(always)]
    fn first(&self) -> (Parcel<'_>, Stamp, usize) {
        let (prefix, rest) = self.runs[self.start..].split_at(PREFIX_BYTES);
        let header = Header::from_bytes(prefix.as_chunks().0[0]);
        let [sequence, deadline] = [2, 3].map(|index| u64::from_ne_bytes(prefix.as_chunks().0[index]));
        let [count, step, route, priority] =
            [8, 9, 10, 11].map(|index| u32::from_ne_bytes(prefix.as_chunks().0[index]) as usize);
        let (metadata, rest) = rest.split_at(header.metadata_len());
        let route = if header.route() == 0 { None } else { self.routes.get(route) };
        let stamp = Stamp { sequence, deadline, priority: priority as u8 };
        if count == 0 {
            return (Parcel::loaned(header, metadata, route, &self.loans[0]), stamp, PREFIX_BYTES + metadata.len());
        }
        let bodies = &rest[..(count - 1) * step + header.body_len()];
        let run = Run { header, metadata, bodies: bodies.into(), step, count };
        (Parcel::new(run, route), stamp, PREFIX_BYTES + metadata.len() + bodies.len())
    }

    fn bytes(&self) -> usize {
        self.runs.capacity() + self.routes.len() * size_of::<Arc<RouteName>>()
    }
}

/// A first-in, first-out list of messages.
#[derive(Default)]
pub struct Backlog {
    segments: VecDeque<Segment>,
    count: u64,
    bytes: usize,
}

impl Backlog {
    /// The number of messages.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Copies messages to the back.
    #[inline]
    pub fn push(&mut self, parcel @ Parcel { run, route, loan, .. }: Parcel<'_>, stamp: Stamp) {
        let len = PREFIX_BYTES + run.metadata.len() + parcel.bodies_to_copy().size();
        if self.segments.back().is_none_or(|last| last.runs.capacity() - last.runs.len() < len) {
            let runs = Vec::with_capacity(self.bytes.min(SEGMENT_BYTES).max(len) / len * len);
            self.bytes += runs.capacity();
            self.segments.push_back(Segment { runs, routes: Vec::new(), loans: VecDeque::new(), start: 0, popped: 0 });
        }
        let Segment { runs, routes, loans, .. } = self.segments.back_mut().expect("there is a segment with room");
        if let Some(route) = route
            && !routes.last().is_some_and(|last| Arc::ptr_eq(last, route))
        {
            routes.push(route.clone());
            self.bytes += size_of_val(route);
        }
        loans.extend(loan.cloned());
        let numbers = [
            if loan.is_some() { 0 } else { run.count },
            run.step,
            routes.len().saturating_sub(1),
            stamp.priority.into(),
        ];
        runs.extend_from_slice(&run.header.to_bytes());
        runs.extend_from_slice([stamp.sequence, stamp.deadline].map(u64::to_ne_bytes).as_flattened());
        runs.extend_from_slice(numbers.map(|number| (number as u32).to_ne_bytes()).as_flattened());
        runs.extend_from_slice(run.metadata);
        parcel.bodies_to_copy().append_to(runs);
        self.count += run.count as u64;
    }

    /// The oldest run.
    #[inline(always)]
    pub fn front(&self) -> Option<(Parcel<'_>, Stamp)> {
        let segment = self.segments.front()?;
        let (whole, stamp, _) = segment.first();
        Some((whole.after(segment.popped)?, stamp.after(segment.popped)))
    }

    /// Removes `count` messages of the oldest run, which has that many.
    #[inline(always)]
    pub fn pop(&mut self, count: usize) {
        let Some(segment) = self.segments.front_mut() else { return };
        let (whole, _, len) = segment.first();
        let left = whole.count() - segment.popped;
        if whole.loan.is_some() {
            segment.loans.pop_front();
        }
        self.count -= count as u64;
        segment.popped += count;
        if count == left {
            (segment.start, segment.popped) = (segment.start + len, 0);
            if segment.start == segment.runs.len() {
                self.bytes -= segment.bytes();
                self.segments.pop_front();
            }
        }
    }

    /// Puts all of `newer` at the back.
    pub fn append(&mut self, newer: Backlog) {
        self.count += newer.count;
        self.bytes += newer.bytes;
        self.segments.extend(newer.segments);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringway_ipc::shm::frame::kind;

    /// Message `n` has a body of `n * n` bytes, and comes in a run with two more like it.
    fn push(backlog: &mut Backlog, n: usize) {
        let route = Arc::new(RouteName { exchange: "x".into(), key: n.to_string() });
        let header = Header::new(kind::MESSAGE, 7, 0, 0, n * n);
        let bodies = vec![n as u8; 2 * header.stride() + n * n];
        let run = Run { header, metadata: &[], bodies: bodies.as_slice().into(), step: header.stride(), count: 3 };
        backlog.push(Parcel::new(run, Some(&route)), Stamp { sequence: 3 * n as u64, deadline: 9, priority: 4 });
    }

    #[test]
    fn messages_leave_in_order_with_their_routes_and_give_back_all_memory() {
        let (mut backlog, mut newer) = (Backlog::default(), Backlog::default());
        (0..100).for_each(|n| push(&mut backlog, n));
        (100..300).for_each(|n| push(&mut newer, n));
        backlog.append(newer);
        assert!(backlog.bytes() < (0..300).map(|n| 3 * n * n).sum::<usize>() * 3 / 2);

        for (n, left) in (0..300).flat_map(|n| [(n, 3), (n, 2), (n, 1)]) {
            let ((parcel, stamp), mut body) = (backlog.front().unwrap(), Vec::new());
            parcel.run.body(0).append_to(&mut body);
            assert_eq!((parcel.count(), body), (left, vec![n as u8; n * n]));
            assert_eq!(stamp, Stamp { sequence: (3 * n + 3 - left) as u64, deadline: 9, priority: 4 });
            assert_eq!(parcel.metadata().key, n.to_string().as_bytes());
            backlog.pop(1);
        }
        assert_eq!((backlog.count(), backlog.bytes()), (0, 0));
    }
}
