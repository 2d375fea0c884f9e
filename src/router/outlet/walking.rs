//! Finding the messages that are in a delivery ring, from a checkpoint on.

use super::{Checkpoint, Context, Outlet};
use crate::queue::RouteName;
use crate::router::pool::Pool;
use ringway_ipc::shm::frame::{Header, PooledRun, kind};
use ringway_ipc::shm::memory::Span;
use ringway_ipc::shm::ring::before;
use std::sync::Arc;

impl Outlet {
    /// The number of messages before a position that the consumer names.
    pub fn messages_before(&mut self, position: u64, context: &Context) -> u64 {
        self.walk_to(position, &context.pool).1
    }

    /// The last frame boundary at or before `position`, which may be any number, and the number of messages before that position.
    #[inline]
    pub(super) fn walk_to(&mut self, position: u64, pool: &Pool) -> (Checkpoint, u64) {
        self.commit();
        if !before(position, self.writer.position()) {
            return (Checkpoint { position: self.writer.position(), taken: self.taken }, self.taken);
        }
        let mut at = self.passed;
        while before(at.position, position) && at.position != self.writer.position() {
            let (frame, after) = self.writer.frame_at(at.position);
            let (count, stride) = match frame.header.kind() {
                kind::POOLED => {
                    let run = frame.pooled_run(pool.region().size()).expect("this router wrote the frame");
                    (run.count as u64, run.header.stride())
                }
                other => (is_message(other).into(), frame.header.stride()),
            };
            if before(position, after) {
                return (at, at.taken + count.min(position.wrapping_sub(at.position) / stride.max(1) as u64));
            }
            at = Checkpoint { position: after, taken: at.taken + count };
        }
        (at, at.taken)
    }

    pub(super) fn route_at(&self, position: u64, id: u32) -> Option<&Arc<RouteName>> {
        let ended_earlier = self.former_routes.partition_point(|&(end, ..)| !before(position, end));
        let former = self.former_routes.range(ended_earlier..).find(|&&(_, former_id, _)| former_id == id);
        former.map(|(.., name)| name).or_else(|| self.routes.get(&id))
    }

    /// The messages from the last passed checkpoint on, each with its position, header and content.
    /// All are committed.
    pub(super) fn messages<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = (u64, Header, Span<'a>)> {
        let (mut next, mut pooled) = (self.passed.position, PooledRun::default());
        let frames = std::iter::from_fn(move || {
            let position = Some(next).filter(|&position| position != self.writer.position())?;
            if pooled.count == 0 {
                let (frame, after) = self.writer.frame_at(position);
                if frame.header.kind() != kind::POOLED {
                    next = after;
                    return Some((position, frame.header, frame.content()));
                }
                pooled = frame.pooled_run(pool.region().size()).expect("this router wrote the frame");
            }
            let content = pool.region().span(pooled.at, pooled.extent(1));
            pooled.skip(1);
            next = position.wrapping_add(pooled.header.stride() as u64);
            Some((position, pooled.header, content))
        });
        frames.filter(|(_, header, _)| is_message(header.kind()))
    }
}

/// Whether a frame of this kind has a tag.
#[inline(always)]
fn is_message(kind: u8) -> bool {
    matches!(kind, kind::MESSAGE | kind::SUPERSEDED)
}
