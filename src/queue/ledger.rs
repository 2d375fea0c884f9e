//! The messages that one consumer has been given, and has not settled.

use super::{Held, Parcel, Stamp};
use std::collections::VecDeque;

/// A flight with a copy has a bit for each message.
pub const MAX_HELD_MESSAGES: usize = u64::BITS as usize;

/// Messages with neighbouring tags and sequence numbers.
struct Flight {
    /// That of the first.
    tag: u64,
    count: usize,
    stamp: Stamp,
    logged: bool,
    /// For explicit acknowledgements: a copy, as the ring moves on, and which messages are unsettled.
    copy: Option<Held>,
    open: u64,
}

/// Messages that leave a ledger together.
#[derive(Clone, Copy)]
pub struct Portion {
    pub stamp: Stamp,
    pub count: usize,
    /// Whether they are in the store, and must be settled there.
    pub logged: bool,
}

#[derive(Default)]
pub struct Ledger {
    flights: VecDeque<Flight>,
    /// How many of them have been settled in full, behind one that has not.
    spent: usize,
    /// The number of messages ever given, and so the last one's tag.
    pub given: u64,
    pub unsettled: u64,
    /// How many of the flights are logged.
    logged: usize,
    /// The memory of the copies.
    pub bytes: usize,
}

impl Ledger {
    /// Whether the consumer's progress must be followed: for the store's sake, or to keep this short.
    pub fn needs_following(&self) -> bool {
        self.logged > 0 || self.flights.len() > 1
    }

    pub fn has_logged(&self) -> bool {
        self.logged > 0
    }

    /// Adds messages. With a `copy`, they are at most [`MAX_HELD_MESSAGES`].
    #[inline]
    pub fn add(&mut self, Portion { stamp, count, logged }: Portion, copy: Option<Held>) {
        match self.flights.back_mut() {
            Some(last) if copy.is_none() && last.stamp.after(last.count) == stamp && last.logged == logged => {
                last.count += count;
            }
            _ => {
                self.logged += usize::from(logged);
                self.bytes += copy.as_ref().map_or(0, Held::footprint);
                let open = if copy.is_some() { u64::MAX >> (MAX_HELD_MESSAGES - count) } else { 0 };
                self.flights.push_back(Flight { tag: self.given + 1, count, stamp, logged, copy, open });
            }
        }
        self.given += count as u64;
        self.unsettled += count as u64;
    }

    /// For settling in order: takes out the oldest messages whose tags are at most `last`.
    #[inline]
    pub fn pop_through(&mut self, last: u64) -> Option<Portion> {
        let flight = self.flights.front_mut().filter(|flight| flight.tag <= last)?;
        let count = flight.count.min((last - flight.tag + 1) as usize);
        let portion = Portion { stamp: flight.stamp, count, logged: flight.logged };
        (flight.tag, flight.count, flight.stamp) =
            (flight.tag + count as u64, flight.count - count, flight.stamp.after(count));
        self.unsettled -= count as u64;
        if flight.count == 0 {
            self.logged -= usize::from(flight.logged);
            self.flights.pop_front();
        }
        Some(portion)
    }

    /// For explicit acknowledgements: takes out the unsettled messages with tags from `first` to
    /// `last`, and shows `each` of them with its copy and the tag that it starts at.
    #[inline]
    pub fn close(&mut self, first: u64, last: u64, mut each: impl FnMut(Portion, Parcel<'_>, u64)) {
        let ends_before = |flight: &Flight| flight.tag + flight.count as u64 <= first;
        let start = match self.flights.front() {
            Some(oldest) if ends_before(oldest) => self.flights.partition_point(ends_before),
            _ => 0,
        };
        for flight in self.flights.range_mut(start..).take_while(|flight| flight.tag <= last) {
            let Some(copy) = &flight.copy else { continue };
            let (low, high) = (first.saturating_sub(flight.tag), (last - flight.tag).min(u64::from(u64::BITS) - 1));
            let mut closing = flight.open & u64::MAX << low & u64::MAX >> (u64::from(u64::BITS) - 1 - high);
            flight.open &= !closing;
            self.unsettled -= u64::from(closing.count_ones());
            while closing != 0 {
                let index = closing.trailing_zeros() as usize;
                let count = (closing >> index).trailing_ones() as usize;
                closing &= u64::MAX.checked_shl((index + count) as u32).unwrap_or(0);
                let portion = Portion { stamp: flight.stamp.after(index), count, logged: flight.logged };
                each(portion, copy.parcel().part(index, count), flight.tag + index as u64);
            }
            if flight.open == 0 {
                self.bytes -= copy.footprint();
                self.logged -= usize::from(flight.logged);
                self.spent += 1;
                flight.copy = None;
            }
        }
        self.sweep();
    }

    #[inline(always)]
    fn sweep(&mut self) {
        while self.spent > 0 && self.flights.front().is_some_and(|oldest| oldest.open == 0) {
            self.flights.pop_front();
            self.spent -= 1;
        }
        if self.spent > self.flights.len() / 2 {
            self.flights.retain(|flight| flight.open != 0);
            self.spent = 0;
        }
    }

    /// The tag under which the message with this sequence number was last given.
    pub fn tag_of(&self, sequence: u64) -> Option<u64> {
        self.flights.iter().rev().find_map(|flight| {
            let index = sequence.checked_sub(flight.stamp.sequence).filter(|&index| index < flight.count as u64)?;
            Some(flight.tag + index)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringway_ipc::shm::frame::{Header, Run, kind};

    #[test]
    fn one_message_held_for_ever_keeps_nothing_else() {
        let (header, bodies) = (Header::new(kind::MESSAGE, 0, 0, 0, 0), [0; 16 * 63]);
        let run = Run { header, metadata: &[], bodies: bodies.as_slice().into(), step: 16, count: 64 };
        let (mut ledger, mut closed) = (Ledger::default(), Vec::new());
        for round in 0..1000 {
            let stamp = Stamp { sequence: ledger.given, ..Stamp::default() };
            ledger.add(Portion { stamp, count: 64, logged: true }, Some(Held::copy(Parcel::new(run, None))));
            ledger.close(64 * round + 7, 64 * round + 7, |portion, _, _| closed.push(portion.stamp.sequence));
            ledger.close(2, ledger.given, |portion, _, _| {
                closed.extend((0..portion.count).map(|index| portion.stamp.after(index).sequence));
            });
            assert!(ledger.flights.len() <= 2);
        }
        closed.sort_unstable();
        assert_eq!((closed, ledger.unsettled), (Vec::from_iter(1..64_000), 1));
    }
}
