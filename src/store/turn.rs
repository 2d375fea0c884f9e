//! The store as a value: each turn takes the clients' batches, commits them together, and reports.

use super::bell::Bell;
use super::catalog::{self, CatalogFile};
use super::client::{Batch, Lane, Request};
use super::error::had_space;
use super::logs::Logs;
use super::{Callback, Client, Loaded, Result, Status, StoreError, seen};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A turn takes batches from a client until they and their loads come to this, so that one client's
/// flood delays another's confirms by a few milliseconds.
const TURN_BYTES: usize = 4 << 20;
/// With more than this pending, a router may be waiting for it to fall.
const HIGH_PENDING_BYTES: usize = 8 << 20;

struct Peer {
    lane: Arc<Lane>,
    waker: Callback,
    /// How many batches that need a sync were taken.
    taken: u64,
}

/// Does the disk's work for all clients.
pub struct Store {
    logs: Logs,
    catalog: Arc<CatalogFile>,
    peers: Vec<Peer>,
    status: Arc<Status>,
    pub(super) bell: Arc<Bell>,
    on_failure: Callback,
    reserve_bytes: u64,
    marks: seen::Marks,
    has_new_marks: bool,
    is_catalog_waiting: bool,
    /// The memory of batches taken in this turn.
    taken_bytes: usize,
    /// The part of `pending_bytes` that stands for tails that wait for space.
    waiting_bytes: usize,
    /// Whether `pending_bytes` has been high since it was last zero.
    was_pending_high: bool,
    /// The durable messages that were taken and are not yet synced.
    unsynced_messages: u64,
    /// After a sync: what the bell will have counted if each message that it confirmed brings another.
    pub(super) expected_messages: Option<u64>,
    /// Whether the last turn synced the catalog.
    pub(super) has_synced_edits: bool,
}

impl Store {
    pub(super) fn new(
        logs: Logs,
        catalog: Arc<CatalogFile>,
        bell: Arc<Bell>,
        reserve_bytes: u64,
        wakers: Vec<Callback>,
        on_failure: Callback,
    ) -> (Store, Vec<Client>) {
        let status = Arc::new(Status::new(wakers.len()));
        let peers =
            Vec::from_iter(wakers.into_iter().map(|waker| Peer { lane: Arc::new(Lane::new()), waker, taken: 0 }));
        let client =
            |(index, peer): (usize, &Peer)| Client::new(index, peer.lane.clone(), status.clone(), bell.clone());
        let clients = peers.iter().enumerate().map(client).collect();
        let store = Store {
            logs,
            catalog,
            peers,
            status,
            bell,
            on_failure,
            reserve_bytes,
            marks: seen::Marks::new(),
            has_new_marks: false,
            is_catalog_waiting: false,
            taken_bytes: 0,
            waiting_bytes: 0,
            was_pending_high: false,
            unsynced_messages: 0,
            expected_messages: None,
            has_synced_edits: false,
        };
        (store, clients)
    }

    /// The status that its clients share.
    pub fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// Does a bounded amount of work, and returns whether there was any. A write that is tried again
    /// and still finds no space does not count.
    pub fn turn(&mut self) -> bool {
        self.try_turn().unwrap_or_else(|error| {
            self.fail(&error);
            self.report_pending();
            true
        })
    }

    /// Writes and syncs all that was submitted. Fails if there is no space for the durable part.
    pub fn stop(mut self) -> Result<()> {
        while self.turn() {}
        if let Some(failure) = self.status.failure() {
            return Err(StoreError::Failed(failure));
        }
        if !self.logs.commit(true)? || self.is_catalog_waiting {
            return Err(StoreError::Full { file: self.logs.files().path("") });
        }
        self.logs.close()?;
        self.logs.files().sync(catalog::NAME)
    }

    pub(super) fn try_turn(&mut self) -> Result<bool> {
        let mut worked = false;
        for client in 0..self.peers.len() {
            worked |= self.take_batches(client);
        }
        if !self.has_failed() {
            worked |= self.commit()?;
            self.logs.tidy()?;
            if std::mem::take(&mut self.has_new_marks) {
                // Without the marks, messages are merely flagged as redelivered.
                had_space(seen::save(self.logs.files(), &self.marks))?;
            }
            if !worked {
                self.logs.rest(self.status.is_low())?;
            }
            worked |= self.report_space()?;
        }
        self.report_pending();
        Ok(worked)
    }

    fn take_batches(&mut self, client: usize) -> bool {
        let mut bytes = 0;
        while bytes < TURN_BYTES
            && let Some(batch) = self.peers[client].lane.batches.pop()
        {
            bytes += batch.bytes() + self.carry_out(client, &batch);
            self.taken_bytes += batch.bytes();
            self.peers[client].taken += u64::from(batch.needs_sync);
            self.unsynced_messages += batch.durable_messages;
            self.peers[client].lane.recycle(batch);
        }
        bytes > 0
    }

    /// Returns how much the batch loaded.
    fn carry_out(&mut self, client: usize, batch: &Batch) -> usize {
        let mut loaded_bytes = 0;
        for &(log, ref request) in &batch.requests {
            match *request {
                Request::Append { durable, ref bytes } => {
                    self.attempt(|logs| logs.append(log, durable, &batch.records[bytes.clone()]));
                }
                Request::Settle(ref sequences) => self.attempt(|logs| logs.settle(log, sequences.clone())),
                Request::Delete => self.attempt(|logs| logs.delete(log)),
                Request::MarkSeen(below) => {
                    self.marks.insert(log, below);
                    self.has_new_marks = true;
                }
                Request::Load { token, from, max_bytes } => {
                    let mut loaded = Loaded::new(log, token);
                    self.attempt(|logs| logs.load(from, max_bytes, &mut loaded));
                    loaded_bytes += max_bytes.min(TURN_BYTES);
                    let peer = &self.peers[client];
                    peer.lane.loaded.push(if self.has_failed() { Loaded::new(log, token) } else { loaded });
                    (peer.waker)();
                }
            }
        }
        loaded_bytes
    }

    fn attempt(&mut self, action: impl FnOnce(&mut Logs) -> Result<()>) {
        if !self.has_failed()
            && let Err(error) = action(&mut self.logs)
        {
            self.fail(&error);
        }
    }

    /// Returns whether the catalog was synced, or any `synced` moved.
    fn commit(&mut self) -> Result<bool> {
        // After the batches were taken, so that it covers every edit made before them.
        let mut worked = false;
        self.is_catalog_waiting = !had_space(self.catalog.sync().map(|synced| worked = synced))?;
        self.has_synced_edits = worked;
        let is_owed = self.peers.iter().enumerate().any(|(client, peer)| peer.taken != self.status.synced(client));
        let is_full = !self.logs.commit(is_owed)? || self.is_catalog_waiting;
        if is_full != self.status.is_full.load(Relaxed) {
            self.status.is_full.store(is_full, Relaxed);
        }
        if is_owed && !is_full {
            self.expected_messages = Some(self.bell.messages() + std::mem::take(&mut self.unsynced_messages));
            self.peers.iter().enumerate().for_each(|(client, peer)| self.status.set_synced(client, peer.taken));
            self.wake_all();
            worked = true;
        }
        Ok(worked)
    }

    /// Returns whether `is_low` changed.
    fn report_space(&mut self) -> Result<bool> {
        let is_waiting = self.is_catalog_waiting || self.logs.is_waiting_for_space();
        let is_low = is_waiting || self.logs.files().free_bytes()? < self.reserve_bytes;
        let has_changed = is_low != self.status.is_low();
        if has_changed {
            self.status.is_low.store(is_low, Relaxed);
            self.wake_all();
        }
        Ok(has_changed)
    }

    fn report_pending(&mut self) {
        let waiting_bytes = self.logs.waiting_bytes();
        let counted = std::mem::take(&mut self.taken_bytes) + std::mem::replace(&mut self.waiting_bytes, waiting_bytes);
        if counted != waiting_bytes {
            let before = self.status.pending_bytes.fetch_add(waiting_bytes.wrapping_sub(counted), Relaxed);
            self.was_pending_high |= before > HIGH_PENDING_BYTES;
            if self.was_pending_high && waiting_bytes < counted {
                self.was_pending_high = before + waiting_bytes > counted;
                self.wake_all();
            }
        }
    }

    fn has_failed(&self) -> bool {
        self.status.failure.get().is_some()
    }

    /// Whether a turn may have work to do although nobody rang.
    pub(super) fn needs_polling(&self) -> bool {
        self.status.is_low() && !self.has_failed()
    }

    pub(super) fn fail(&mut self, error: &StoreError) {
        let text = error.to_string();
        self.catalog.fail(&text);
        if self.status.failure.set(text).is_ok() {
            (self.on_failure)();
            self.wake_all();
        }
    }

    fn wake_all(&self) {
        self.peers.iter().for_each(|peer| (peer.waker)());
    }
}
