//! The rings between routers.
//!
//! A message for another router's queues crosses once, already resolved: a `TARGETS` frame names
//! the queues of the messages after it. A router drains its incoming links on every turn, whatever
//! state its queues are in, so two routers never wait for each other.

use super::replies::Sender;
use super::rings::RingSizes;
use super::{BATCH_BYTES, Doorbell};
use crate::queue::Parcel;
use crate::queue::loans::Lease;
use crate::topology::QueueId;
use crossbeam::queue::SegQueue;
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, Run, kind};
use ringway_ipc::shm::ring::{Reader, Writer, before};
use ringway_ipc::shm::signals::Fence;
use std::io;
use std::sync::Arc;

/// Creates a link to the router that `doorbell` wakes.
pub fn link(sizes: &RingSizes, doorbell: Doorbell, fence: Fence) -> io::Result<(LinkOut, LinkIn)> {
    let (writer, reader) = sizes.link()?;
    let beside = Arc::<Beside>::default();
    Ok((
        LinkOut { writer, doorbell, fence, current: Vec::new(), staged: Vec::new(), beside: beside.clone() },
        LinkIn { reader, targets: Vec::new(), encoded_targets: Vec::new(), beside, sender: None },
    ))
}

/// What cannot go through a ring.
#[derive(Default)]
struct Beside {
    /// One for each `SENDER` frame.
    senders: SegQueue<Sender>,
    /// One for each `LOAN` frame, which has no body.
    loans: SegQueue<Arc<Lease>>,
}

/// The frames that stand for `parcel` in a link.
fn frames(parcel: Parcel<'_>) -> Run<'_> {
    match parcel.loan {
        Some(_) => Run::one(parcel.run.header.recast(kind::LOAN, 0), parcel.run.metadata, parcel.bodies_to_copy()),
        None => parcel.run,
    }
}

/// The sending end.
pub struct LinkOut {
    writer: Writer,
    doorbell: Doorbell,
    fence: Fence,
    /// The targets that the other router has been told.
    current: Vec<QueueId>,
    /// The other router's share of the targets of the run in hand.
    pub staged: Vec<QueueId>,
    beside: Arc<Beside>,
}

impl LinkOut {
    fn targets_header(&self) -> Header {
        Header::new(kind::TARGETS, 0, 0, 0, self.staged.len() * size_of::<u32>())
    }

    /// Whether `parcel` can go to the staged targets now.
    pub fn reserve(&mut self, parcel: Parcel<'_>) -> bool {
        let bytes = self.targets_header().stride() + HEADER_BYTES + frames(parcel).bytes();
        bytes <= self.writer.room() || {
            let has_room = self.writer.make_room(bytes, self.released());
            self.writer.commit();
            self.wake();
            has_room
        }
    }

    /// Sends `parcel` to the staged targets, after a successful [`LinkOut::reserve`].
    pub fn send(&mut self, parcel: Parcel<'_>, sender: Option<&Sender>) {
        if self.staged != self.current {
            let header = self.targets_header();
            let (slots, _) = self.writer.claim_body(header).as_chunks_mut();
            slots.iter_mut().zip(&self.staged).for_each(|(slot, queue)| *slot = queue.0.to_ne_bytes());
            self.writer.append(header);
            self.current.clone_from(&self.staged);
        }
        if let Some(sender) = sender {
            self.beside.senders.push(sender.clone());
            self.writer.append(Header::new(kind::SENDER, 0, 0, 0, 0));
        }
        if let Some(loan) = parcel.loan {
            self.beside.loans.push(loan.clone());
        }
        self.writer.append_run(&frames(parcel));
    }

    pub fn commit(&mut self) {
        if self.writer.has_uncommitted() {
            self.writer.commit();
            self.wake();
        }
    }

    fn wake(&self) {
        self.fence.after_work();
        if self.writer.signals().attention.0.reader_asleep.take() {
            self.doorbell.ring();
        }
    }

    /// The position after all that has been sent.
    pub fn position(&self) -> u64 {
        self.writer.position()
    }

    /// Whether all before `position` is in its queues.
    pub fn has_delivered(&self, position: u64) -> bool {
        !before(self.released(), position)
    }

    fn released(&self) -> u64 {
        self.writer.released().expect("only routers write a link")
    }
}

/// The receiving end.
pub struct LinkIn {
    pub reader: Reader,
    pub targets: Vec<QueueId>,
    encoded_targets: Vec<u8>,
    beside: Arc<Beside>,
    /// Whose the next run is.
    pub sender: Option<Sender>,
}

impl LinkIn {
    /// Acts on the next frame if it is no message.
    pub fn obey(&mut self, header: Header) {
        match header.kind() {
            kind::WRAP => return self.reader.wrap(),
            kind::SENDER => self.sender = self.beside.senders.pop(),
            _ => {
                self.encoded_targets.clear();
                self.reader.frame(header).body().append_to(&mut self.encoded_targets);
                self.targets.clear();
                let ids = self.encoded_targets.as_chunks().0.iter();
                self.targets.extend(ids.map(|&bytes| QueueId(u32::from_ne_bytes(bytes))));
            }
        }
        self.reader.advance(header.stride());
    }

    /// The lease that came with the next frame, if that is a loan.
    #[inline(always)]
    pub fn take_loan(&self, header: Header) -> Option<Arc<Lease>> {
        (header.kind() == kind::LOAN).then(|| self.beside.loans.pop())?
    }

    /// The most bytes of the next run: those of its sender's messages, if it has one.
    pub fn max_run_bytes(&self, header: Header) -> usize {
        self.sender.as_ref().map_or(BATCH_BYTES, |sender| sender.count * header.stride())
    }
}
