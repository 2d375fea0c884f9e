//! A client's end of an ingress ring. Unlike the library's, it never waits.

use super::consumer::{Consumer, wake};
use super::letter::Letter;
use ringway_ipc::shm::frame::{Header, Metadata, Run, align, flag, kind};
use ringway_ipc::shm::memory::{Access, Region, SignalsPage};
use ringway_ipc::shm::ring::Writer;
use ringway_ipc::{Returned, control};
use rkyv::util::AlignedVec;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

pub struct Publisher {
    writer: Writer,
    pub returns: Consumer,
    doorbell: OwnedFd,
}

/// What the router has told a publisher.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Receipts {
    pub confirmed: u64,
    pub returned: u64,
    pub held_back: bool,
}

impl Publisher {
    pub fn open(descriptors: Vec<OwnedFd>, doorbell: OwnedFd, lap_bytes: usize) -> Publisher {
        let mut descriptors = descriptors.into_iter();
        // SAFETY: The router only reads this ring, and runs on this thread.
        #[allow(unsafe_code)]
        let frames = unsafe { Region::open(descriptors.next().unwrap(), Access::ReadWrite) }.unwrap();
        let writer = Writer::new(frames, SignalsPage::open(descriptors.next().unwrap()).unwrap(), lap_bytes);
        Publisher { writer, returns: Consumer::open(descriptors, doorbell.try_clone().unwrap()), doorbell }
    }

    pub fn receipts(&self) -> Receipts {
        let receipts = &self.writer.signals().receipts.0;
        let [confirmed, returned, held_back] =
            [&receipts.confirmed, &receipts.returned, &receipts.held_back].map(|word| word.load(Relaxed));
        Receipts { confirmed, returned, held_back: held_back != 0 }
    }

    /// Whether it has been woken since the last call.
    pub fn was_woken(&self) -> bool {
        let asleep = &self.writer.signals().writer_asleep.0;
        let was_woken = !asleep.is_raised();
        asleep.set(true);
        was_woken
    }

    /// Appends one frame, on the prepared `route` unless that is 0. Several letters are packed, and
    /// differ only in their ids. Returns false if there is no room.
    pub fn append(&mut self, letters: &[Letter], route: u32, is_mandatory: bool) -> bool {
        let first = &letters[0];
        let flags = (flag::PERSISTENT * u8::from(first.persistent)) | (flag::MANDATORY * u8::from(is_mandatory));
        let (exchange, key, properties) = (first.exchange.as_bytes(), first.key.as_bytes(), first.properties());
        let (kind, metadata, body) = match (letters, route) {
            ([_], 0) => (kind::MESSAGE, Metadata { exchange, key, properties: &properties }.to_vec(), first.body()),
            ([_], _) => (kind::MESSAGE, properties, first.body()),
            _ => {
                let padding = vec![0; align(first.len) - first.len];
                let bodies = letters.iter().flat_map(|letter| [letter.body(), padding.clone()].concat());
                (kind::PACKED, (first.len as u32).to_ne_bytes().into(), bodies.collect())
            }
        };
        let header = Header::new(kind, route, flags, metadata.len(), body.len());
        let has_room = self.writer.make_room(header.stride(), self.writer.released().unwrap());
        if has_room {
            self.writer.append_run(&Run::one(header, &metadata, body.as_slice().into()));
        }
        has_room
    }

    pub fn commit(&mut self) {
        self.writer.commit();
        wake(&self.writer.signals().attention.0.reader_asleep, &self.doorbell);
    }

    pub fn take_returned(&mut self) -> Option<Returned> {
        let returned = self.returns.receive(|parcel, _| {
            let (mut body, mut aligned) = (Vec::new(), AlignedVec::<16>::new());
            parcel.run.body(0).append_to(&mut body);
            aligned.extend_from_slice(&body);
            control::decode(&aligned).unwrap()
        });
        self.returns.release();
        returned
    }
}
