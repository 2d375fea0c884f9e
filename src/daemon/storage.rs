//! The data directory, as the control thread sees it.

use super::StartError;
use super::host::{Ending, Host};
use crate::router::Doorbell;
use crate::settings::Settings;
use crate::store::{self, Callback, Catalog, Opening, Recovered, Status, StoreError};
use crate::topology::{Change, Topology};
use foldhash::{HashMap, HashSet};
use ringway_ipc::Refusal;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

/// How often a call that waits for the disk looks.
const SYNC_POLL: Duration = Duration::from_micros(200);

/// A data directory that is locked, and whose topology has been read.
pub struct Restored {
    opening: Opening,
    catalog: Catalog,
    pub topology: Topology,
    /// Those that build the topology.
    pub changes: Vec<Change>,
}

impl Restored {
    pub fn open(settings: &Settings, host: &dyn Host) -> Result<Restored, StartError> {
        let directory = settings.data_dir.clone().map_or_else(store::default_data_dir, Ok)?;
        let reserve_bytes = settings.limits.min_free_disk_bytes as u64;
        let mut opening = host.open(&directory, reserve_bytes)?.salvage(settings.salvage);
        let (catalog, entries) = opening.catalog()?;
        let mut topology =
            Topology::restore(settings.limits, entries).map_err(|cause| StartError::Topology { directory, cause })?;
        Ok(Restored { opening, catalog, changes: topology.take_changes(), topology })
    }

    /// Reads the logs and starts the store's thread, with a client for each router that `doorbells` wake.
    pub fn start(
        self,
        host: Rc<dyn Host>,
        doorbells: &[Doorbell],
    ) -> Result<(Storage, Vec<store::Client>, Topology, Vec<Change>), StartError> {
        let stored = HashSet::from_iter(self.changes.iter().filter_map(|change| match change {
            Change::AddQueue { store_id, durable: true, .. } => Some(*store_id),
            _ => None,
        }));
        let wakers = doorbells.iter().cloned().map(|doorbell| Box::new(move || doorbell.ring()) as Callback).collect();
        let failed = Arc::new(Notify::new());
        let notify = failed.clone();
        let (store, clients, logs) =
            self.opening.finish(|id| stored.contains(&id), wakers, Box::new(move || notify.notify_one()))?;
        let mut recovered = HashMap::<u64, Vec<Recovered>>::default();
        logs.into_iter().for_each(|log| recovered.entry(log.log.queue).or_default().push(log));
        let status = clients[0].status().clone();
        let storage =
            Storage { catalog: self.catalog, recovered, status, failed, ending: host.run_store(store)?, host };
        Ok((storage, clients, self.topology, self.changes))
    }
}

pub struct Storage {
    catalog: Catalog,
    /// The logs of each queue that has messages from before the start, and is not yet open.
    pub recovered: HashMap<u64, Vec<Recovered>>,
    pub status: Arc<Status>,
    /// Notified if the store fails for good.
    pub failed: Arc<Notify>,
    ending: Ending<Result<(), StoreError>>,
    host: Rc<dyn Host>,
}

impl Storage {
    /// Stores what has changed, so that it survives the death of the daemon.
    pub fn save(&mut self, topology: &mut Topology) -> Result<(), Refusal> {
        let edits = topology.take_edits();
        if edits.is_empty() {
            return Ok(());
        }
        let unstored = |cause| format!("the change has been made, but would not yet survive a restart: {cause}");
        self.catalog.apply(edits).map_err(|cause| Refusal::Resources(unstored(cause)))
    }

    /// Returns once all that a router has asked to be synced is, or cannot be for now.
    pub fn wait_for_sync(&self, router: usize) {
        let (status, wanted) = (&self.status, self.status.submitted(router));
        while status.synced(router) < wanted && !status.is_stalled() {
            self.host.park(Some(SYNC_POLL));
        }
    }

    /// Writes and syncs all that the routers, which have stopped, handed over.
    pub fn stop(self) -> Result<(), StoreError> {
        (self.ending)()
    }
}
