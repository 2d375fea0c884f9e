//! A client's end of a delivery ring. Unlike the library's, it never waits and never looks at the real clock.

use crate::queue::{Budget, Parcel, RouteName};
use ringway_ipc::shm::frame::{Metadata, PooledRun, Run, align, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::memory::{Region, SignalsPage};
use ringway_ipc::shm::ring::Reader;
use ringway_ipc::shm::signals::{Signals, SleepFlag};
use ringway_ipc::shm::verdicts::{Verdict, Verdicts};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Wakes the router if it has asked for that.
pub fn wake(flag: &SleepFlag, doorbell: &OwnedFd) {
    if flag.take() {
        rustix::io::write(doorbell, &1u64.to_ne_bytes()).unwrap();
    }
}

pub struct Consumer {
    pub reader: Reader,
    pool: Option<Region>,
    /// What is left of the run that is being read in the pool.
    pooled: PooledRun,
    routes: BTreeMap<u32, Arc<RouteName>>,
    verdicts: Option<Verdicts>,
    doorbell: OwnedFd,
    released: u64,
    /// Where the daemon's pools of loans are.
    budget: Arc<Budget>,
}

impl Consumer {
    /// Takes the last descriptors of a reply.
    pub fn open(mut descriptors: impl Iterator<Item = OwnedFd>, doorbell: OwnedFd, budget: Arc<Budget>) -> Consumer {
        let frames = Region::open_read_only(descriptors.next().unwrap()).unwrap();
        let reader = Reader::new(frames, SignalsPage::open(descriptors.next().unwrap()).unwrap());
        let pool = descriptors.next().map(|pool| Region::open_read_only(pool).unwrap());
        let verdicts = descriptors.next().map(|verdicts| Verdicts::open(verdicts, Default::default()).unwrap());
        let (pooled, routes) = Default::default();
        Consumer { released: reader.position(), reader, pool, pooled, routes, verdicts, doorbell, budget }
    }

    pub fn signals(&self) -> &Signals {
        self.reader.signals()
    }

    fn has_frame(&self) -> bool {
        self.pooled.count > 0 || self.reader.has_frame()
    }

    /// Whether it has read and released all that is in its ring.
    pub fn is_idle(&self) -> bool {
        !self.has_frame() && self.released == self.reader.position()
    }

    /// Whether it has a frame to read, and has not been woken since it last found none.
    pub fn oversleeps(&self) -> bool {
        self.has_frame() && self.signals().attention.0.reader_asleep.is_raised()
    }

    /// Shows `read` the next message and whether it is superseded. Falls asleep if there is none.
    pub fn receive<T>(&mut self, read: impl FnOnce(Parcel<'_>, bool) -> T) -> Option<T> {
        let mut loan = None;
        let (header, content) = loop {
            if let (Some(pool), run @ PooledRun { count: 1.., .. }) = (&self.pool, self.pooled) {
                self.pooled.skip(1);
                break (run.header, pool.span(run.at, run.extent(1)));
            }
            let Some(header) = self.reader.peek().unwrap() else {
                self.signals().attention.0.reader_asleep.set(true);
                return None;
            };
            let frame = self.reader.frame(header);
            match header.kind() {
                kind::MESSAGE | kind::SUPERSEDED => break (header, frame.content()),
                kind::POOLED => self.pooled = frame.pooled_run(self.pool.as_ref().unwrap().size()).unwrap(),
                kind::WRAP => self.reader.wrap(),
                kind::MISSED => self.reader.advance(header.stride()),
                kind::LOAN => {
                    loan = Place::read(frame.body());
                    self.reader.advance(header.stride());
                }
                kind::ROUTE => {
                    let mut names = Vec::new();
                    frame.metadata().append_to(&mut names);
                    let Metadata { exchange, key, .. } = Metadata::parse(&names).unwrap();
                    let [exchange, key] = [exchange, key].map(|name| String::from_utf8_lossy(name).into());
                    self.routes.insert(header.route(), Arc::new(RouteName { exchange, key }));
                    self.reader.advance(header.stride());
                }
                other => panic!("a frame of kind {other} in a delivery ring"),
            }
        };
        let mut metadata = Vec::new();
        content.slice(0, header.metadata_len()).append_to(&mut metadata);
        assert_eq!(loan.is_some(), header.flags() & flag::LOANED != 0);
        let loan = loan.map(|place| (place, self.map(place)));
        let body = match &loan {
            Some((place, (pool, slot_bytes))) => pool.span(place.slot as usize * slot_bytes, place.len as usize),
            None => content.slice(align(metadata.len()), header.body_len()),
        };
        let run = Run::single(kind::MESSAGE, header.route(), header.flags(), &metadata, body);
        let outcome = read(Parcel::new(run, self.routes.get(&header.route())), header.kind() == kind::SUPERSEDED);
        self.reader.advance(header.stride());
        Some(outcome)
    }

    /// The pool of a loan, and the size of its slots.
    fn map(&self, place: Place) -> (Region, usize) {
        let pool = self.budget.loans.get(place.pool).expect("a loan has outlived its pool");
        (Region::open_read_only(pool.descriptor.try_clone().unwrap()).unwrap(), pool.slot_bytes)
    }

    /// Gives back all that it has read.
    pub fn release(&mut self) {
        if std::mem::replace(&mut self.released, self.reader.position()) != self.released {
            self.reader.release();
            wake(&self.signals().writer_asleep.0, &self.doorbell);
        }
    }

    pub fn judge(&mut self, verdict: Verdict) {
        self.verdicts.as_mut().unwrap().write(verdict);
        wake(&self.signals().writer_asleep.0, &self.doorbell);
    }
}
