//! Which queues a message goes to.
//!
//! Each router owns a [`Tables`] and keeps it up to date with the topology's changes, so nothing
//! here is shared, locked or does I/O. Once warm, resolving a message allocates nothing.

mod byte_map;
mod dead_letter;
mod explain;
mod footprint;
mod growth;
mod headers;
mod interner;
mod matchers;
mod message;
mod near_miss;
mod sieve;
mod split_map;
mod tables;
mod targets;
#[cfg(test)]
mod tests;
mod topic;
mod trie;

pub use dead_letter::{DEATH_ALLOWANCE_BYTES, DeadLetter, Death};
pub use explain::explain;
pub use footprint::{ChangeLog, Footprint};
pub use sieve::Sieve;
pub use tables::{Resolution, Tables, Ticket, Trace};
