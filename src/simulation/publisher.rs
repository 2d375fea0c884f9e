//! A client's end of an ingress ring. Unlike the library's, it never waits.

use super::consumer::{Consumer, wake};
use super::lender::Lender;
use super::letter::Letter;
use crate::queue::Budget;
use ringway_ipc::shm::frame::{Header, Metadata, Run, align, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::memory::{Access, Region, SignalsPage};
use ringway_ipc::shm::ring::Writer;
use ringway_ipc::{Returned, control};
use rkyv::util::AlignedVec;
use std::os::fd::OwnedFd;
use std::sync::Arc;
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

/// Maps a region that the client writes, and its signals.
pub fn map_writable(descriptors: &mut impl Iterator<Item = OwnedFd>) -> (Region, SignalsPage) {
    // SAFETY: The daemon only reads it, and runs on this thread.
    #[allow(unsafe_code)]
    let region = unsafe { Region::open(descriptors.next().unwrap(), Access::ReadWrite) }.unwrap();
    (region, SignalsPage::open(descriptors.next().unwrap()).unwrap())
}

impl Publisher {
    pub fn open(descriptors: Vec<OwnedFd>, doorbell: OwnedFd, lap_bytes: usize, budget: Arc<Budget>) -> Publisher {
        let mut descriptors = descriptors.into_iter();
        let (frames, signals) = map_writable(&mut descriptors);
        let returns = Consumer::open(descriptors, doorbell.try_clone().unwrap(), budget);
        Publisher { writer: Writer::new(frames, signals, lap_bytes), returns, doorbell }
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
    /// differ only in their ids. A single one is loaned if `lender` has a slot. Returns false if there is no room.
    pub fn append(&mut self, letters: &[Letter], route: u32, is_mandatory: bool, lender: Option<&mut Lender>) -> bool {
        let first = &letters[0];
        let flags = (flag::PERSISTENT * u8::from(first.persistent)) | (flag::MANDATORY * u8::from(is_mandatory));
        let (exchange, key, properties) = (first.exchange.as_bytes(), first.key.as_bytes(), first.properties());
        let (kind, metadata, mut body) = match (letters, route) {
            ([_], 0) => (kind::MESSAGE, Metadata { exchange, key, properties: &properties }.to_vec(), first.body()),
            ([_], _) => (kind::MESSAGE, properties, first.body()),
            _ => {
                let padding = vec![0; align(first.len) - first.len];
                let bodies = letters.iter().flat_map(|letter| [letter.body(), padding.clone()].concat());
                (kind::PACKED, (first.len as u32).to_ne_bytes().into(), bodies.collect())
            }
        };
        let mut header = Header::new(kind, route, flags, metadata.len(), body.len());
        let has_room = self.writer.make_room(header.stride(), self.writer.released().unwrap());
        if has_room {
            let place = lender.filter(|_| kind == kind::MESSAGE).and_then(|lender| lender.lend(&body));
            if let Some(place) = place {
                (header, body) = (header.recast(kind::LOAN, Place::BYTES), place.to_bytes().into());
            }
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
