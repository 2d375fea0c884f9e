//! Which queues a message goes to.
//!
//! Each router owns a [`Tables`] and keeps it up to date with the topology's changes, so nothing
//! here is shared, locked or does I/O. Once warm, resolving a message allocates nothing.

mod byte_map;
mod explain;
mod headers;
mod interner;
mod matchers;
mod message;
mod near_miss;
mod tables;
mod targets;
#[cfg(test)]
mod tests;
mod topic;
mod trie;

pub use explain::explain;
pub use message::without_bcc;
pub use tables::{Resolution, Tables, Trace};
