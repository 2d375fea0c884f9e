//! A router's end of the store.

use super::bell::Bell;
use super::{Loaded, LogId, Record, Status};
use crossbeam::queue::{ArrayQueue, SegQueue};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Spent batches go back to their client, up to this many of this size, so that it seldom allocates.
const SPARE_BATCHES: usize = 16;
const SPARE_BATCH_BYTES: usize = 128 << 10;

pub enum Request {
    /// The records lie at `bytes` in the batch.
    Append {
        durable: bool,
        bytes: Range<usize>,
    },
    Settle(Range<u64>),
    Load {
        token: u64,
        from: u64,
        max_bytes: usize,
    },
    MarkSeen(u64),
    Delete,
}

#[derive(Default)]
pub struct Batch {
    pub requests: Vec<(LogId, Request)>,
    pub records: Vec<u8>,
    pub needs_sync: bool,
    pub durable_messages: u64,
}

impl Batch {
    pub fn bytes(&self) -> usize {
        size_of::<Batch>() + size_of_val(&self.requests[..]) + self.records.len()
    }
}

/// The queues between one client and the store.
pub struct Lane {
    pub batches: SegQueue<Batch>,
    pub loaded: SegQueue<Loaded>,
    spares: ArrayQueue<Batch>,
}

impl Lane {
    pub fn new() -> Lane {
        Lane { batches: SegQueue::new(), loaded: SegQueue::new(), spares: ArrayQueue::new(SPARE_BATCHES) }
    }

    pub fn recycle(&self, mut batch: Batch) {
        if batch.records.capacity() + batch.requests.capacity() * size_of::<(LogId, Request)>() <= SPARE_BATCH_BYTES {
            batch.requests.clear();
            batch.records.clear();
            (batch.needs_sync, batch.durable_messages) = (false, 0);
            let _ = self.spares.push(batch);
        }
    }
}

/// Gathers one router's requests into batches, which the store carries out in order. No method waits.
pub struct Client {
    open: Batch,
    lane: Arc<Lane>,
    status: Arc<Status>,
    bell: Arc<Bell>,
    index: usize,
}

impl Client {
    pub(super) fn new(index: usize, lane: Arc<Lane>, status: Arc<Status>, bell: Arc<Bell>) -> Client {
        Client { open: Batch::default(), lane, status, bell, index }
    }

    /// Copies a record to the end of a log. A durable one makes the batch need a sync.
    pub fn append(&mut self, log: LogId, record: Record<'_>) {
        let start = self.open.records.len();
        record.encode(&mut self.open.records);
        let end = self.open.records.len();
        if record.durable {
            self.open.needs_sync = true;
            self.open.durable_messages += record.run.count as u64;
        }
        match self.open.requests.last_mut() {
            Some((last, Request::Append { durable, bytes })) if *last == log && *durable == record.durable => {
                bytes.end = end;
            }
            _ => self.open.requests.push((log, Request::Append { durable: record.durable, bytes: start..end })),
        }
    }

    /// Forgets those messages appended so far that have these numbers. This is written soon, but not
    /// synced for its own sake.
    pub fn settle(&mut self, log: LogId, sequences: Range<u64>) {
        match self.open.requests.last_mut() {
            _ if sequences.is_empty() => {}
            Some((last, Request::Settle(open)))
                if *last == log && sequences.start <= open.end && open.start <= sequences.end =>
            {
                *open = open.start.min(sequences.start)..open.end.max(sequences.end);
            }
            _ => self.open.requests.push((log, Request::Settle(sequences))),
        }
    }

    /// Asks for the unsettled messages from sequence `from` on: about `max_bytes` of them as frames,
    /// and at least one if there is any. One [`Loaded`] answers.
    pub fn load(&mut self, log: LogId, token: u64, from: u64, max_bytes: usize) {
        self.open.requests.push((log, Request::Load { token, from, max_bytes }));
    }

    /// Tells the next run that no consumer saw a message from `below` on. Only for a clean stop.
    pub fn mark_seen(&mut self, log: LogId, below: u64) {
        self.open.requests.push((log, Request::MarkSeen(below)));
    }

    /// Forgets a whole log.
    pub fn delete(&mut self, log: LogId) {
        self.open.requests.push((log, Request::Delete));
    }

    /// Makes the open batch need a sync, even if it has no durable record.
    pub fn request_sync(&mut self) {
        self.open.needs_sync = true;
    }

    /// Hands the open batch to the store.
    #[inline(always)]
    pub fn submit(&mut self) {
        if !self.open.requests.is_empty() || self.open.needs_sync {
            self.hand_over();
        }
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        let batch = std::mem::replace(&mut self.open, self.lane.spares.pop().unwrap_or_default());
        if batch.needs_sync {
            self.status.count_submitted(self.index);
        }
        self.status.pending_bytes.fetch_add(batch.bytes(), Relaxed);
        let messages = batch.durable_messages;
        self.lane.batches.push(batch);
        self.bell.announce(messages);
    }

    /// Unlike `take_loaded`, this costs no fence.
    #[inline(always)]
    pub fn has_loaded(&self) -> bool {
        !self.lane.loaded.is_empty()
    }

    /// The next answer, in the order of the loads.
    pub fn take_loaded(&mut self) -> Option<Loaded> {
        self.lane.loaded.pop()
    }

    /// The status that all clients share.
    #[inline(always)]
    pub fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// This client's number in the [`Status`].
    #[inline(always)]
    pub fn index(&self) -> usize {
        self.index
    }
}
