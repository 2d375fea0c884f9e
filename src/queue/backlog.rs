//! Messages that wait in memory.
//!
//! They are frames like those in a ring, but always with exchange and key spelled out, so that a
//! backlog outlives the prepared routes that its messages came by.

use super::Parcel;
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, Run, kind};
use std::collections::VecDeque;

/// Segments double from the size of the first message up to this, so a short backlog stays small.
const SEGMENT_BYTES: usize = 64 << 10;

struct Segment {
    frames: Vec<u8>,
    /// Where the first frame is that has not been popped.
    start: usize,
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

    /// Copies messages to the back, with `extra_flags` set.
    pub fn push(&mut self, parcel: &Parcel<'_>, extra_flags: u8) {
        let metadata = parcel.metadata().unwrap_or_default();
        let original = parcel.run.header;
        let flags = original.flags() | extra_flags;
        let header = Header::new(kind::MESSAGE, 0, flags, metadata.encoded_len(), original.body_len());
        for index in 0..parcel.count() {
            let frames = self.room_for(header.stride());
            let start = frames.len();
            frames.extend_from_slice(&header.to_bytes());
            frames.resize(start + header.body_offset(), 0);
            metadata.encode_into(&mut frames[start + HEADER_BYTES..][..header.metadata_len()]);
            parcel.run.body(index).append_to(frames);
            frames.resize(start + header.stride(), 0);
        }
        self.count += parcel.count() as u64;
    }

    fn room_for(&mut self, stride: usize) -> &mut Vec<u8> {
        let last = self.segments.back().map(|segment| &segment.frames);
        if last.is_none_or(|frames| frames.capacity() - frames.len() < stride) {
            let frames = Vec::with_capacity(self.bytes.min(SEGMENT_BYTES).max(stride) / stride * stride);
            self.bytes += frames.capacity();
            self.segments.push_back(Segment { frames, start: 0 });
        }
        &mut self.segments.back_mut().expect("a segment was just added").frames
    }

    /// The oldest message.
    #[inline]
    pub fn front(&self) -> Option<Parcel<'_>> {
        let segment = self.segments.front()?;
        let frame = &segment.frames[segment.start..];
        let header = Header::from_bytes(*frame.first_chunk()?);
        let metadata = &frame[HEADER_BYTES..][..header.metadata_len()];
        let bodies = frame[header.body_offset()..][..header.body_len()].into();
        Some(Parcel { run: Run { header, metadata, bodies, count: 1 }, route: None })
    }

    /// Removes the oldest message, if any.
    #[inline]
    pub fn pop(&mut self) {
        let Some(stride) = self.front().map(|parcel| parcel.run.bytes()) else { return };
        let segment = &mut self.segments[0];
        segment.start += stride;
        self.count -= 1;
        if segment.start == segment.frames.len() {
            self.bytes -= segment.frames.capacity();
            self.segments.pop_front();
        }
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
    use crate::queue::RouteName;
    use ringway_ipc::shm::frame::flag;
    use std::sync::Arc;

    fn push(backlog: &mut Backlog, body: &[u8], flags: u8) {
        let route = Arc::new(RouteName { exchange: "x".into(), key: "a.b".into() });
        backlog.push(&Parcel { run: Run::single(kind::MESSAGE, 7, 0, &[], body.into()), route: Some(&route) }, flags);
    }

    #[test]
    fn messages_leave_in_order_with_their_names_and_give_back_all_memory() {
        let bodies = Vec::from_iter((0..300).map(|n| vec![n as u8; n * n]));
        let (mut older, mut backlog) = (Backlog::default(), Backlog::default());
        bodies[..100].iter().for_each(|body| push(&mut older, body, flag::REDELIVERED));
        bodies[100..].iter().for_each(|body| push(&mut backlog, body, 0));
        backlog.prepend(older);
        assert!(backlog.bytes() < bodies.concat().len() * 3 / 2);

        for (index, body) in bodies.iter().enumerate() {
            let parcel = backlog.front().unwrap();
            let mut found = Vec::new();
            parcel.run.body(0).append_to(&mut found);
            assert_eq!(&found, body);
            assert_eq!(parcel.metadata().unwrap().key, b"a.b");
            assert_eq!(parcel.run.header.flags() == flag::REDELIVERED, index < 100);
            backlog.pop();
        }
        assert_eq!((backlog.count(), backlog.bytes()), (0, 0));
    }
}
