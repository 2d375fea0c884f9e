//! Creating rings. That takes system calls, so the control thread does it.

use super::laps::MIN_LAP_BYTES;
use crate::settings::Limits;
use ringway_ipc::shm::frame::{MAX_INLINE_BYTES, MAX_METADATA_BYTES};
use ringway_ipc::shm::memory::{Access, Region, SignalsPage};
use ringway_ipc::shm::ring::{Reader, Writer};
use std::io;
use std::os::fd::OwnedFd;

/// The lap to which a publisher may grow its ring, and so about what it overshoots a full queue by.
pub const INGRESS_LAP_BYTES: usize = 1 << 20;
const LINK_LAP_BYTES: usize = 512 << 10;
/// Covers headers, padding, and what dead-lettering adds.
const SLACK_BYTES: usize = 16 << 10;

/// The capacities of a daemon's rings. They are address space: only a ring's lap takes memory.
#[derive(Clone, Copy)]
pub struct RingSizes {
    capacity: usize,
    link_capacity: usize,
}

impl RingSizes {
    pub fn new(limits: &Limits) -> RingSizes {
        // Metadata with hidden keys has the properties twice.
        let largest_frame = MAX_INLINE_BYTES + 2 * MAX_METADATA_BYTES + SLACK_BYTES;
        // A large frame may start anywhere before its own size.
        let capacity_for = |frame: usize| (2 * frame).next_multiple_of(4096);
        let all_targets = limits.max_queues * size_of::<u32>();
        RingSizes { capacity: capacity_for(largest_frame), link_capacity: capacity_for(largest_frame + all_targets) }
    }

    /// A ring that a client writes, and the descriptors to give it.
    pub fn ingress(&self) -> io::Result<(Reader, [OwnedFd; 2])> {
        let (frames, frames_fd) = Region::create("ringway-ingress", self.capacity, Access::ReadWrite)?;
        let (signals, signals_fd) = SignalsPage::create()?;
        Ok((Reader::new(frames, signals), [frames_fd, signals_fd]))
    }

    /// A ring that a consumer reads, and the descriptors to give it.
    pub fn delivery(&self) -> io::Result<(Writer, [OwnedFd; 2])> {
        outgoing("ringway-delivery", self.capacity, MIN_LAP_BYTES, MIN_LAP_BYTES)
    }

    /// A ring for a publisher's returns, and the descriptors to give it. Most are never touched.
    pub fn returns(&self) -> io::Result<(Writer, [OwnedFd; 2])> {
        outgoing("ringway-returns", self.capacity, MIN_LAP_BYTES, 0)
    }

    /// Both ends of a ring between two routers.
    pub(super) fn link(&self) -> io::Result<(Writer, Reader)> {
        let (writer, [frames, signals]) = outgoing("ringway-link", self.link_capacity, LINK_LAP_BYTES, 0)?;
        Ok((writer, Reader::new(Region::open_read_only(frames)?, SignalsPage::open(signals)?)))
    }
}

fn outgoing(name: &str, capacity: usize, lap: usize, prefault: usize) -> io::Result<(Writer, [OwnedFd; 2])> {
    let (frames, frames_fd) = Region::create(name, capacity, Access::ReadOnly)?;
    let (signals, signals_fd) = SignalsPage::create()?;
    frames.prefault(prefault);
    Ok((Writer::new(frames, signals, lap), [frames_fd, signals_fd]))
}
