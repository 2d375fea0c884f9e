//! Finding the consumers that hold messages and settle none.

use anyhow::Result;
use ringway_ipc::{Connection, ConsumerStatus, QueueStatus};
use std::collections::HashSet;
use std::time::Duration;

/// Longer than a working consumer goes without a core, and too short to keep a user waiting.
const WATCH: Duration = Duration::from_millis(100);

/// The queues, and which of their consumers lag.
pub struct Watched {
    pub queues: Vec<QueueStatus>,
    /// Of each consumer that held messages a moment earlier: its queue, its client and how many it had settled.
    earlier: HashSet<(String, u64, u64)>,
}

impl Watched {
    /// Looks twice if any consumer holds a message.
    pub fn look(connection: &Connection) -> Result<Watched> {
        let mut queues = connection.queues()?;
        let earlier = HashSet::from_iter(queues.iter().flat_map(|status| {
            status.consumers.iter().filter(|consumer| consumer.in_flight > 0).map(|consumer| key(status, consumer))
        }));
        if !earlier.is_empty() {
            std::thread::sleep(WATCH);
            queues = connection.queues()?;
        }
        Ok(Watched { queues, earlier })
    }

    pub fn lags(&self, status: &QueueStatus, consumer: &ConsumerStatus) -> bool {
        consumer.in_flight > 0 && self.earlier.contains(&key(status, consumer))
    }
}

fn key(status: &QueueStatus, consumer: &ConsumerStatus) -> (String, u64, u64) {
    (status.queue.name.clone(), consumer.client, consumer.settled)
}
