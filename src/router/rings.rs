//! Creating rings. That takes system calls, so the control thread does it.

use super::laps::MIN_LAP_BYTES;
use crate::settings::Limits;
use ringway_ipc::shm::frame::{MAX_INLINE_BYTES, MAX_METADATA_BYTES};
use ringway_ipc::shm::memory::{Access, Paging, Region, SignalsPage};
use ringway_ipc::shm::ring::{Reader, Writer};
use std::io;
use std::os::fd::OwnedFd;

/// The lap to which a publisher may grow its ring. Its lap is about what it overshoots a full queue by.
pub const INGRESS_LAP_BYTES: usize = 1 << 20;
/// For large frames. It is no power of two, as copies are slow between rings that stay in step.
pub const LARGE_INGRESS_LAP_BYTES: usize = 2_000_000;
const LINK_LAP_BYTES: usize = 512 << 10;
/// Covers headers, padding, and what dead-lettering adds.
const SLACK_BYTES: usize = 16 << 10;

/// The capacities of a daemon's rings. They are address space: only a ring's lap takes memory.
#[derive(Clone, Copy)]
pub struct RingSizes {
    capacity: usize,
    link_capacity: usize,
    pub paging: Paging,
}

impl RingSizes {
    pub fn new(limits: &Limits, paging: Paging) -> RingSizes {
        // Metadata with hidden keys has the properties twice.
        let largest_frame = MAX_INLINE_BYTES + 2 * MAX_METADATA_BYTES + SLACK_BYTES;
        // A large frame may start anywhere before its own size.
        let capacity_for = |frame: usize| (2 * frame).next_multiple_of(4096);
        let all_targets = limits.max_queues * size_of::<u32>();
        RingSizes {
            capacity: capacity_for(largest_frame),
            link_capacity: capacity_for(largest_frame + all_targets),
            paging,
        }
    }

    /// A ring that a client writes, and the descriptors to give it.
    pub fn ingress(&self) -> io::Result<(Reader, [OwnedFd; 2])> {
        let (frames, signals, descriptors) =
            self.create("ringway-ingress", self.capacity, Access::ReadWrite, INGRESS_LAP_BYTES)?;
        Ok((Reader::new(frames, signals), descriptors))
    }

    /// A ring that a consumer reads, and the descriptors to give it.
    pub fn delivery(&self, max_lap_bytes: usize) -> io::Result<(Writer, [OwnedFd; 2])> {
        let (frames, signals, descriptors) =
            self.create("ringway-delivery", self.capacity, Access::ReadOnly, max_lap_bytes)?;
        frames.prefault(MIN_LAP_BYTES);
        Ok((Writer::new(frames, signals, MIN_LAP_BYTES), descriptors))
    }

    /// A ring for a publisher's returns, and the descriptors to give it. Most are never touched.
    pub fn returns(&self) -> io::Result<(Writer, [OwnedFd; 2])> {
        let (frames, signals, descriptors) = self.create("ringway-returns", self.capacity, Access::ReadOnly, 0)?;
        Ok((Writer::new(frames, signals, MIN_LAP_BYTES), descriptors))
    }

    /// Both ends of a ring between two routers.
    pub(super) fn link(&self) -> io::Result<(Writer, Reader)> {
        let (frames, signals, [frames_fd, signals_fd]) =
            self.create("ringway-link", self.link_capacity, Access::ReadOnly, LINK_LAP_BYTES)?;
        let (far_frames, far_signals) = (Region::open_read_only(frames_fd)?, SignalsPage::open(signals_fd)?);
        self.hold(&far_frames, &far_signals, LINK_LAP_BYTES)?;
        Ok((Writer::new(frames, signals, LINK_LAP_BYTES), Reader::new(far_frames, far_signals)))
    }

    fn create(
        &self,
        name: &str,
        capacity: usize,
        peer: Access,
        held_bytes: usize,
    ) -> io::Result<(Region, SignalsPage, [OwnedFd; 2])> {
        let ((frames, frames_fd), (signals, signals_fd)) =
            (Region::create(name, capacity, peer)?, SignalsPage::create()?);
        self.hold(&frames, &signals, held_bytes)?;
        Ok((frames, signals, [frames_fd, signals_fd]))
    }

    fn hold(&self, frames: &Region, signals: &SignalsPage, bytes: usize) -> io::Result<()> {
        frames.hold(bytes, self.paging)?;
        signals.hold(self.paging)
    }
}
