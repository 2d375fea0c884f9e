//! What a blocked publisher waits for.

use super::Publisher;
use crate::client::inbox::Inbox;
use crate::client::wait::Condition;
use crate::shm::ring::{Corrupt, Writer};
use crate::shm::signals::{SleepFlag, notice};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// How many messages the router has confirmed.
pub fn confirmed(writer: &Writer) -> u64 {
    // ORDERING(receipts): pairs with the router's Release store of `confirmed`.
    writer.signals().receipts.0.confirmed.load(Acquire)
}

/// How many messages the router has sent back.
pub fn returned(writer: &Writer) -> u64 {
    // ORDERING(receipts): pairs with the router's Release store of `returned`.
    writer.signals().receipts.0.returned.load(Acquire)
}

/// How far the router has come.
#[derive(Clone, Copy, PartialEq)]
pub struct Progress {
    pub released: Result<u64, Corrupt>,
    pub confirmed: u64,
    /// Whether a full queue wants no more from this publisher for now.
    pub held_back: bool,
}

impl Progress {
    pub fn of(publisher: &Publisher) -> Progress {
        Progress::read(&publisher.writer)
    }

    fn read(writer: &Writer) -> Progress {
        let held_back = writer.signals().receipts.0.held_back.load(Relaxed) != 0;
        Progress { released: writer.released(), confirmed: confirmed(writer), held_back }
    }
}

/// Holds once the router has done anything since `seen`.
pub struct Change<'a> {
    pub writer: &'a Writer,
    pub returns: &'a Inbox,
    pub seen: Progress,
}

impl Condition for Change<'_> {
    fn holds(&self) -> bool {
        Progress::read(self.writer) != self.seen
            || self.writer.signals().notices() & notice::CLOSED != 0
            || self.returns.has_frame()
    }

    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag> {
        [&self.writer.signals().writer_asleep.0, &self.returns.signals().attention.0.reader_asleep].into_iter()
    }
}
