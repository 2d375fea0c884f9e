//! When each unused queue with an `x-expires` is to be deleted.

use crate::topology::QueueId;
use foldhash::HashMap;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Expiry {
    deadlines: HashMap<QueueId, Instant>,
    in_order: BTreeSet<(Instant, QueueId)>,
    /// Notified when a deadline is set.
    pub changed: Rc<Notify>,
}

impl Expiry {
    /// Starts a queue's time afresh, or with `None` stops it.
    pub fn set(&mut self, queue: QueueId, after_ms: Option<u64>) {
        if let Some(deadline) = self.deadlines.remove(&queue) {
            self.in_order.remove(&(deadline, queue));
        }
        if let Some(deadline) = after_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))) {
            self.deadlines.insert(queue, deadline);
            self.in_order.insert((deadline, queue));
            self.changed.notify_one();
        }
    }

    /// The queue that is due first.
    pub fn first(&self) -> Option<(Instant, QueueId)> {
        self.in_order.first().copied()
    }
}
