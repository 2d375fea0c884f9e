//! Messages that wait in memory.
//!
//! A run stays a run, so it goes in and comes out in one copy. Each is stored as its header, its
//! count and step, the place of its route in the segment's list, its metadata and its bodies. The backlog
//! holds on to the routes, so it outlives the connections that prepared them.

use super::{Parcel, RouteName};
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, Run};
use std::collections::VecDeque;
use std::sync::Arc;

/// Segments double from the size of the first run up to this, so a short backlog stays small.
const SEGMENT_BYTES: usize = 128 << 10;
const PREFIX_BYTES: usize = HEADER_BYTES + 3 * size_of::<u32>();

struct Segment {
    runs: Vec<u8>,
    routes: Vec<Arc<RouteName>>,
    /// Where the first run is that has messages left, and how many of its messages are gone.
    start: usize,
    popped: usize,
}

impl Segment {
    /// The whole first run, and the bytes that it takes here.
    #[inline(always)]
    fn first(&self) -> (Parcel<'_>, usize) {
        let (prefix, rest) = self.runs[self.start..].split_at(PREFIX_BYTES);
        let header = Header::from_bytes(prefix.as_chunks().0[0]);
        let [count, step, route] =
            [0, 1, 2].map(|index| u32::from_ne_bytes(prefix[HEADER_BYTES..].as_chunks().0[index]) as usize);
        let (metadata, rest) = rest.split_at(header.metadata_len());
        let bodies = &rest[..(count - 1) * step + header.body_len()];
        let route = if header.route() == 0 { None } else { self.routes.get(route) };
        let run = Run { header, metadata, bodies: bodies.into(), step, count };
        (Parcel::new(run, route), PREFIX_BYTES + metadata.len() + bodies.len())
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
    pub fn push(&mut self, Parcel { run, route, .. }: Parcel<'_>) {
        let len = PREFIX_BYTES + run.metadata.len() + run.bodies.size();
        if self.segments.back().is_none_or(|last| last.runs.capacity() - last.runs.len() < len) {
            let runs = Vec::with_capacity(self.bytes.min(SEGMENT_BYTES).max(len) / len * len);
            self.bytes += runs.capacity();
            self.segments.push_back(Segment { runs, routes: Vec::new(), start: 0, popped: 0 });
        }
        let Segment { runs, routes, .. } = self.segments.back_mut().expect("there is a segment with room");
        if let Some(route) = route
            && !routes.last().is_some_and(|last| Arc::ptr_eq(last, route))
        {
            routes.push(route.clone());
            self.bytes += size_of_val(route);
        }
        runs.extend_from_slice(&run.header.to_bytes());
        runs.extend_from_slice(&(run.count as u32).to_ne_bytes());
        runs.extend_from_slice(&(run.step as u32).to_ne_bytes());
        runs.extend_from_slice(&(routes.len().saturating_sub(1) as u32).to_ne_bytes());
        runs.extend_from_slice(run.metadata);
        run.bodies.append_to(runs);
        self.count += run.count as u64;
    }

    /// Shows `take` the oldest messages, and removes as many as it says that it took. Returns
    /// their number and their size as frames.
    #[inline(always)]
    pub fn take_front(&mut self, take: impl FnOnce(Parcel<'_>) -> usize) -> (usize, usize) {
        let Some(segment) = self.segments.front_mut() else { return (0, 0) };
        let (whole, len) = segment.first();
        let (left, stride) = (whole.count() - segment.popped, whole.run.header.stride());
        let taken = take(whole.part(segment.popped, left));
        self.count -= taken as u64;
        segment.popped += taken;
        if taken == left {
            (segment.start, segment.popped) = (segment.start + len, 0);
            if segment.start == segment.runs.len() {
                self.bytes -= segment.bytes();
                self.segments.pop_front();
            }
        }
        (taken, taken * stride)
    }

    /// Puts all of `older` in front.
    pub fn prepend(&mut self, older: Backlog) {
        self.count += older.count;
        self.bytes += older.bytes;
        older.segments.into_iter().rev().for_each(|segment| self.segments.push_front(segment));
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
        backlog.push(Parcel::new(run, Some(&route)));
    }

    #[test]
    fn messages_leave_in_order_with_their_routes_and_give_back_all_memory() {
        let (mut older, mut backlog) = (Backlog::default(), Backlog::default());
        (0..100).for_each(|n| push(&mut older, n));
        (100..300).for_each(|n| push(&mut backlog, n));
        backlog.prepend(older);
        assert!(backlog.bytes() < (0..300).map(|n| 3 * n * n).sum::<usize>() * 3 / 2);

        for (n, left) in (0..300).flat_map(|n| [(n, 3), (n, 2), (n, 1)]) {
            backlog.take_front(|parcel| {
                let mut body = Vec::new();
                parcel.run.body(0).append_to(&mut body);
                assert_eq!((parcel.count(), body), (left, vec![n as u8; n * n]));
                assert_eq!(parcel.metadata().unwrap().key, n.to_string().as_bytes());
                1
            });
        }
        assert_eq!((backlog.count(), backlog.bytes()), (0, 0));
    }
}
