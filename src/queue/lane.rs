//! The ready messages of one priority, in order, in memory and on disk.
//!
//! ```text
//! oldest   loose ─▶ front ─▶ on disk ─▶ back   newest
//! ```
//!
//! *Loose* messages have been requeued. Once one message has gone to disk, those after it follow,
//! and are read back ahead of the consumers. While the last of them are being read, new ones wait at
//! the *back*, so that a stream which has caught up leaves the disk.

use super::{Backlog, Budget, Held, NEVER, Parcel, RouteName, Services, Stamp};
use crate::store::{Loaded, LogId, Record, Recovered};
use crate::topology::QueueId;
use ringway_ipc::shm::frame::flag;
use std::collections::BTreeMap;
use std::sync::Arc;

/// How much is read at a time for a consumer: enough to hide the trip to the store's thread.
pub const READ_AHEAD_BYTES: usize = 1 << 20;
/// The same when memory is short, or only the head is of interest.
pub const SHORT_READ_BYTES: usize = 32 << 10;

/// The messages that are on disk alone: the first `count` unsettled ones of the log, from sequence `from` on.
#[derive(Default)]
struct OnDisk {
    from: u64,
    count: u64,
    bytes: usize,
    /// The token of the load that is under way.
    loading: Option<u64>,
    /// That of the first of them, or 0 if that is unknown.
    deadline: u64,
    /// Whether that load is only for those that have expired. The others stay on disk.
    reaping: bool,
    /// Whether all of them have been asked for.
    ending: bool,
}

pub struct Lane {
    pub log: LogId,
    next_sequence: u64,
    /// Each a single message, with its deadline.
    loose: BTreeMap<u64, (Held, u64)>,
    loose_bytes: usize,
    front: Backlog,
    disk: OnDisk,
    back: Backlog,
    /// Of all four parts.
    pub count: u64,
    pub body_bytes: u64,
    /// False only if no message has a deadline.
    pub may_expire: bool,
    /// Messages before this one may have been delivered before the daemon started.
    seen_below: u64,
    /// No inserted message from this one on has left by the head.
    popped_below: u64,
    has_log: bool,
    loads: u32,
}

impl Lane {
    pub fn new(log: LogId) -> Lane {
        Lane {
            log,
            next_sequence: 0,
            loose: BTreeMap::new(),
            loose_bytes: 0,
            front: Backlog::default(),
            disk: OnDisk::default(),
            back: Backlog::default(),
            count: 0,
            body_bytes: 0,
            may_expire: false,
            seen_below: 0,
            popped_below: 0,
            has_log: false,
            loads: 0,
        }
    }

    /// A lane whose messages are those that the store found at the start.
    pub fn recovered(found: &Recovered) -> Lane {
        Lane {
            next_sequence: found.next_sequence,
            disk: OnDisk { count: found.messages, bytes: found.stored_bytes as usize, ..OnDisk::default() },
            count: found.messages,
            body_bytes: found.body_bytes,
            may_expire: found.may_expire,
            seen_below: found.seen_below,
            has_log: true,
            ..Lane::new(found.log)
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.loose_bytes + self.front.bytes() + self.back.bytes()
    }

    pub fn disk_bytes(&self) -> usize {
        self.disk.bytes
    }

    /// Whether much has piled up behind a read that is slow in coming.
    pub fn awaits_reading(&self) -> bool {
        self.back.bytes() > 4 * READ_AHEAD_BYTES
    }

    /// The stamp of the next message to arrive.
    pub fn next_stamp(&self, deadline: u64) -> Stamp {
        Stamp { sequence: self.next_sequence, deadline, priority: self.log.priority }
    }

    /// Uses up the numbers of `count` messages that have arrived.
    pub fn number(&mut self, count: u64) {
        self.next_sequence += count;
    }

    /// Appends messages to the log.
    pub fn write(&mut self, parcel: Parcel<'_>, stamp: Stamp, durable: bool, services: &mut Services) {
        let names = parcel.route.map(|route| (route.exchange.as_str(), route.key.as_str()));
        let record = Record { sequence: stamp.sequence, deadline: stamp.deadline, durable, run: parcel.run, names };
        services.store.append(self.log, record);
        services.stored |= durable;
        self.has_log = true;
    }

    /// Adds the newest messages, which are in the log already if `logged`. Returns whether they are on disk alone.
    #[inline]
    pub fn push(
        &mut self,
        parcel: Parcel<'_>,
        stamp: Stamp,
        logged: bool,
        budget: &Budget,
        services: &mut Services,
    ) -> bool {
        self.add_to_totals(parcel, stamp);
        if self.disk.ending {
            self.back.push(parcel, stamp);
            return false;
        }
        if self.disk.count == 0 {
            let fits = match parcel.loan {
                Some(_) => budget.is_kept(),
                None => budget.has_room(self.front.bytes(), parcel.run.bytes()),
            };
            if fits {
                self.front.push(parcel, stamp);
                return false;
            }
            (self.disk.from, self.disk.deadline) = (stamp.sequence, stamp.deadline);
        }
        if !logged {
            self.write(parcel, stamp, false, services);
        }
        self.disk.count += parcel.count() as u64;
        self.disk.bytes += parcel.run.bytes();
        true
    }

    /// Adds one message at the position that its stamp gives, before all that were pushed.
    pub fn insert(&mut self, message: Held, stamp: Stamp) {
        self.add_to_totals(message.parcel(), stamp);
        self.loose_bytes += message.footprint();
        self.loose.insert(stamp.sequence, (message, stamp.deadline));
    }

    #[inline(always)]
    fn add_to_totals(&mut self, parcel: Parcel<'_>, stamp: Stamp) {
        self.may_expire = self.may_expire && self.count > 0 || stamp.deadline != NEVER;
        self.count += parcel.count() as u64;
        self.body_bytes += (parcel.count() * parcel.run.header.body_len()) as u64;
    }

    /// Takes out a message that was inserted.
    pub fn remove(&mut self, sequence: u64) -> Option<Held> {
        let (message, _) = self.loose.remove(&sequence)?;
        self.loose_bytes -= message.footprint();
        self.count -= 1;
        self.body_bytes -= message.parcel().run.header.body_len() as u64;
        Some(message)
    }

    /// The messages that were inserted, in order.
    pub fn inserted(&self, now_ms: u64) -> impl Iterator<Item = Parcel<'_>> {
        self.loose.values().filter(move |&&(_, deadline)| deadline > now_ms).map(|(message, _)| message.parcel())
    }

    /// The oldest run, if that is in memory.
    #[inline(always)]
    pub fn head(&self) -> Option<(Parcel<'_>, Stamp)> {
        match self.loose.first_key_value() {
            Some((&sequence, (message, deadline))) => {
                Some((message.parcel(), Stamp { sequence, deadline: *deadline, priority: self.log.priority }))
            }
            None => self.front.front(),
        }
    }

    /// Removes `count` messages, at least 1, of the head, whose bodies are `body_len` long.
    #[inline(always)]
    pub fn pop(&mut self, count: usize, body_len: usize) {
        if let Some((&sequence, _)) = self.loose.first_key_value() {
            self.popped_below = self.popped_below.max(sequence + 1);
            self.remove(sequence);
            return;
        }
        self.front.pop(count);
        self.count -= count as u64;
        self.body_bytes -= (count * body_len) as u64;
    }

    /// Whether any message is on disk alone.
    #[inline(always)]
    pub fn is_on_disk(&self) -> bool {
        self.disk.count > 0
    }

    /// Asks for the next `bytes` from disk, unless as much is at the front or on its way.
    pub fn read_ahead(&mut self, bytes: usize, queue: QueueId, services: &mut Services) {
        if self.is_on_disk() && self.disk.loading.is_none() && self.front.bytes() < bytes {
            self.load(bytes, false, queue, services);
        }
    }

    /// When its head may expire, unless that is being read.
    pub fn next_deadline(&self) -> u64 {
        match self.head() {
            Some((_, stamp)) => stamp.deadline,
            None if self.is_on_disk() && self.disk.loading.is_none() => self.disk.deadline,
            None => NEVER,
        }
    }

    /// Asks for a head on disk that may have expired.
    pub fn read_expired(&mut self, queue: QueueId, services: &mut Services) {
        if self.head().is_none() && self.next_deadline() <= services.clock.now_ms() {
            self.load(SHORT_READ_BYTES, true, queue, services);
        }
    }

    fn load(&mut self, bytes: usize, reaping: bool, queue: QueueId, services: &mut Services) {
        self.loads = self.loads.wrapping_add(1);
        let token = u64::from(queue.0) << 32 | u64::from(self.loads);
        services.store.load(self.log, token, self.disk.from, bytes);
        (self.disk.loading, self.disk.reaping) = (Some(token), reaping);
        self.disk.ending |= !reaping && self.disk.bytes <= bytes;
    }

    /// The queue that asked for `loaded`.
    pub fn reader_of(loaded: &Loaded) -> QueueId {
        QueueId((loaded.token >> 32) as u32)
    }

    /// Puts what was read at the front, unless it has been purged meanwhile.
    pub fn receive(&mut self, loaded: &Loaded, services: &mut Services) {
        if self.disk.loading.take_if(|token| *token == loaded.token).is_none() {
            return;
        }
        let mut route: Option<(u32, Arc<RouteName>)> = None;
        let wanted_until = if self.disk.reaping { services.clock.now_ms() } else { NEVER };
        // What follows the messages that are on disk alone is at the back as well.
        for record in loaded.records() {
            let count = record.run.count.min(self.disk.count as usize);
            if count == 0 || record.deadline > wanted_until {
                self.disk.deadline = record.deadline;
                break;
            }
            self.disk.deadline = 0;
            if let Some((exchange, key)) = record.names
                && !route.as_ref().is_some_and(|(id, name)| {
                    *id == record.run.header.route() && name.exchange == exchange && name.key == key
                })
            {
                let name = RouteName { exchange: exchange.into(), key: key.into() };
                route = Some((record.run.header.route(), Arc::new(name)));
            }
            let name = record.names.and(route.as_ref()).map(|(_, name)| name);
            let parcel = Parcel::new(record.run, name).first(count);
            let stamp = Stamp { sequence: record.sequence, deadline: record.deadline, priority: self.log.priority };
            self.restore(parcel, stamp);
            if !record.durable {
                services.store.settle(self.log, stamp.sequence..self.disk.from);
            }
        }
        if self.disk.count == 0 {
            self.disk = OnDisk::default();
            self.front.append(std::mem::take(&mut self.back));
        } else if self.disk.ending {
            self.load(READ_AHEAD_BYTES, false, Lane::reader_of(loaded), services);
        }
    }

    fn restore(&mut self, parcel: Parcel<'_>, stamp: Stamp) {
        let seen = self.seen_below.saturating_sub(stamp.sequence).min(parcel.count() as u64) as usize;
        if seen > 0 {
            self.front.push(parcel.first(seen).flagged(flag::REDELIVERED), stamp);
        }
        if let Some(unseen) = parcel.after(seen) {
            self.front.push(unseen, stamp.after(seen));
        }
        self.disk.from = stamp.after(parcel.count()).sequence;
        self.disk.count -= parcel.count() as u64;
        self.disk.bytes = self.disk.bytes.saturating_sub(parcel.run.bytes());
    }

    /// Takes out all that is at the front, to be inserted.
    pub fn take_front(&mut self, mut each: impl FnMut(Parcel<'_>, Stamp)) {
        while let Some((parcel, stamp)) = self.front.front() {
            let (count, body_len) = (parcel.count(), parcel.run.header.body_len());
            each(parcel, stamp);
            self.front.pop(count);
            self.count -= count as u64;
            self.body_bytes -= (count * body_len) as u64;
        }
    }

    /// The first sequence number that has never left the lane.
    fn first_untouched(&self) -> u64 {
        match self.front.front() {
            Some((_, stamp)) => stamp.sequence,
            None if self.is_on_disk() => self.disk.from,
            None => self.next_sequence,
        }
    }

    /// Settles every message in the store, tells `forget` of those that were inserted, and takes them all out.
    pub fn purge(&mut self, services: &mut Services, mut forget: impl FnMut(u64)) -> Lane {
        self.loose.keys().for_each(|&sequence| forget(sequence));
        if self.has_log {
            self.loose.keys().for_each(|&sequence| services.store.settle(self.log, sequence..sequence + 1));
            services.store.settle(self.log, self.first_untouched()..self.next_sequence);
            services.store.request_sync();
        }
        let Lane { next_sequence, popped_below, has_log, loads, .. } = *self;
        std::mem::replace(self, Lane { next_sequence, popped_below, has_log, loads, ..Lane::new(self.log) })
    }

    pub fn delete_log(&self, services: &mut Services) {
        if self.has_log {
            services.store.delete(self.log);
        }
    }

    /// Notes for the next start which messages no consumer has seen. With `inserts_all`, new messages are
    /// inserted too, and not only requeued ones.
    pub fn mark_seen(&self, inserts_all: bool, services: &mut Services) {
        if self.has_log {
            let first_unseen = if inserts_all { self.popped_below } else { self.first_untouched() };
            services.store.mark_seen(self.log, first_unseen.max(self.seen_below));
        }
    }
}
