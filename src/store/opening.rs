//! Opens a data directory, step by step: the catalog says which queues exist before their logs are read.

use super::bell::Bell;
use super::block::{FILE_HEADER_BYTES, FileHeader};
use super::catalog::{self, CatalogFile};
use super::files::{Files, Salvage};
use super::journal::{self, Journal};
use super::segment::SegmentName;
use super::{Catalog, CatalogEntry, Client, Disk, Recovered, Result, Sizes, Store, recovery};
use std::sync::Arc;

/// Called on the store's thread. It must not wait.
pub type Callback = Box<dyn Fn() + Send>;

/// A data directory that is ours, in a format that we read.
pub struct Opening {
    files: Files,
    sizes: Sizes,
    reserve_bytes: u64,
    salvage: Salvage,
    catalog: Option<Arc<CatalogFile>>,
    bell: Arc<Bell>,
}

impl Opening {
    /// Checks the format, or sets up a new directory. With less than `reserve_bytes` free, the store
    /// will report that space [is low](super::Status::is_low).
    pub fn new(disk: impl Disk, reserve_bytes: u64) -> Result<Opening> {
        let files = Files(Arc::new(disk));
        let names = files.list()?;
        // The catalog is made last, so a directory without one is new unless something else was used.
        let mut is_used = names.iter().any(|name| name == catalog::NAME || SegmentName::parse(name).is_some());
        for name in [catalog::NAME, journal::NAMES[0], journal::NAMES[1]] {
            let start = files.read_start(name, FILE_HEADER_BYTES as u64)?.unwrap_or_default();
            is_used |= FileHeader::parse(&files, name, &start)?.is_some_and(|header| header.tag != journal::UNUSED);
        }
        if !is_used {
            journal::NAMES.iter().try_for_each(|name| Journal::create_file(&files, name))?;
            files.sync_directory()?;
            CatalogFile::create(&files)?;
        }
        // The last run may have been killed between changing a name and syncing it.
        files.sync_directory()?;
        let (salvage, catalog, bell) = Default::default();
        Ok(Opening { files, sizes: Sizes::NORMAL, reserve_bytes, salvage, catalog, bell })
    }

    /// Whether to get past damage: keep a copy of the file, keep all that can be read, and log the rest.
    #[must_use]
    pub fn salvage(mut self, is_allowed: bool) -> Opening {
        self.salvage.is_allowed = is_allowed;
        self
    }

    /// Makes blocks, segments and the journal so small that a few messages fill them.
    #[cfg(test)]
    #[must_use]
    pub fn tiny(mut self) -> Opening {
        self.sizes = Sizes { block: 256, segment: 1 << 10, journal: 4 << 10 };
        self
    }

    fn catalog_file(&mut self) -> Result<Arc<CatalogFile>> {
        let file = match self.catalog.take() {
            Some(file) => file,
            None => Arc::new(CatalogFile::open(&self.files, self.sizes, &mut self.salvage)?),
        };
        Ok(self.catalog.insert(file).clone())
    }

    /// The catalog, and its entries in the order of their keys.
    pub fn catalog(&mut self) -> Result<(Catalog, Vec<CatalogEntry>)> {
        let file = self.catalog_file()?;
        let entries = file.entries()?;
        Ok((Catalog { file, bell: self.bell.clone() }, entries))
    }

    /// Reads the logs of the queues to `keep`, and deletes the others and all that was not durable.
    /// Returns the logs that still hold messages, in order, and one client for each waker.
    ///
    /// A waker is called when its client has a [`Loaded`](super::Loaded). All are called when `synced`
    /// moves, `is_low` changes, `pending_bytes` falls from over 8 MiB, or the store fails.
    pub fn finish(
        mut self,
        keep: impl Fn(u64) -> bool,
        wakers: Vec<Callback>,
        on_failure: Callback,
    ) -> Result<(Store, Vec<Client>, Vec<Recovered>)> {
        let catalog = self.catalog_file()?;
        let (logs, recovered) = recovery::recover(&self.files, self.sizes, &mut self.salvage, &keep)?;
        let (mut store, clients) = Store::new(logs, catalog, self.bell, self.reserve_bytes, wakers, on_failure);
        store.try_turn()?;
        Ok((store, clients, recovered))
    }
}
