//! What outlives the daemon, and what does not fit in its memory. `docs/storage.md` has the formats.
//!
//! A *log* holds the messages of one queue and priority as two *streams*: the durable and the spilled.
//! A stream's newest records are its *tail*, in memory, and the older ones lie in *segment* files.
//! Every change to a durable stream goes to the one *journal* that all logs share, so one sync of one
//! file commits them all. When the journal is full, a *checkpoint* moves the tails to segments, syncs
//! those, and starts the journal again with a *snapshot* of what every stream holds.
//!
//! After a crash the journal alone says what exists: whatever it does not name is deleted or cut off.
//! The store assumes that a sync means what it says, and that a power cut leaves each 512-byte sector
//! as it was before a write or after it.

mod bell;
mod block;
mod catalog;
mod client;
mod disk;
mod entry;
mod error;
mod files;
mod journal;
mod loaded;
mod logs;
mod opening;
mod ranges;
mod record;
mod recovery;
mod seen;
mod segment;
#[cfg(test)]
mod simulated;
mod status;
mod stream;
#[cfg(test)]
mod tests;
mod thread;
mod turn;

pub use catalog::{Catalog, CatalogEdit, CatalogEntry};
pub use client::Client;
pub use disk::{Disk, RealDisk, default_data_dir};
pub use error::StoreError;
pub use loaded::Loaded;
pub use opening::{Callback, Opening};
pub use record::Record;
pub use recovery::Recovered;
#[cfg(test)]
pub use simulated::{Fault, SimulatedDisk};
pub use status::Status;
pub use thread::StoreThread;
pub use turn::Store;

type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Names the log of one queue and priority.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Debug)]
pub struct LogId {
    /// Never reused, also across restarts.
    pub queue: u64,
    /// The priority of the messages.
    pub priority: u8,
}

/// The sizes, in bytes, at which the store moves on to the next of each thing.
#[derive(Clone, Copy)]
struct Sizes {
    /// The unit of reading, checking and indexing.
    block: usize,
    /// The unit in which space is given back.
    segment: u64,
    /// The journal when there are few logs. Also the most that the spilled tails take together.
    journal: usize,
}

impl Sizes {
    const NORMAL: Sizes = Sizes { block: 64 << 10, segment: 8 << 20, journal: 8 << 20 };

    /// A record this long goes straight to a segment, with no copy in a tail or the journal.
    fn large_record(self) -> usize {
        self.journal / 4
    }
}
