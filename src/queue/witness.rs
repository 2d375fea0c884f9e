//! Tells a simulation in which order things happened within a router's turn. Its model judges each event.

use super::{Held, Stamp};
use crate::routing::Death;
use crate::topology::QueueId;
use ringway_ipc::shm::verdicts::Verdict;
use std::cell::RefCell;

/// A number that comes first is a consumer's id.
pub enum Event {
    /// Messages come to a queue.
    Offered(QueueId, Held),
    /// Likewise for one that the event before this has given to a consumer.
    Passed(QueueId, Held),
    /// Of the messages on offer, the queue has refused the last so many and taken the others.
    Refused(QueueId, usize),
    /// So many messages go into a consumer's ring.
    Given(u64, usize),
    /// The router finds that a consumer has settled in order, up to this tag.
    Released(u64, u64),
    Judged(u64, Verdict),
    Closed(u64),
    /// So many ready messages expire or overflow.
    Discarded(QueueId, Stamp, usize, Death),
    /// A queue that keeps only the newest has read back a message.
    Restored(QueueId, Stamp),
    Purged(QueueId),
}

thread_local! {
    pub static EVENTS: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}
