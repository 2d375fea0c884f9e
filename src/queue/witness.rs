//! Tells a simulation in which order things happened within a router's turn. Its model judges each event.

use super::{Held, Stamp};
use crate::routing::Death;
use crate::topology::{QueueId, QueueRules};
use ringway_ipc::shm::verdicts::Verdict;
use std::cell::RefCell;
use std::sync::Arc;

/// A number that comes first is a consumer's id.
pub enum Event {
    /// Messages come to a queue. The copy holds no loan.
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
    /// A queue follows these rules from now on.
    Ruled(QueueId, Arc<QueueRules>),
}

thread_local! {
    pub static EVENTS: RefCell<Vec<Event>> = const { RefCell::new(Vec::new()) };
}
