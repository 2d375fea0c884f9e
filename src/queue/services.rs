//! What a queue needs of the world besides its consumers. Nothing here waits or does I/O.

use super::Identity;
use crate::routing::Death;
use crate::store::{self, LogId};
use crate::topology::DeadLettering;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

/// Milliseconds since 1970.
#[derive(Clone)]
pub enum Clock {
    /// The time of day at the start, and the time since. Setting the system's clock expires nothing.
    Running { start_ms: u64, started: Instant },
    #[cfg(test)]
    Manual(Arc<std::sync::atomic::AtomicU64>),
}

impl Clock {
    pub fn start() -> Clock {
        let start_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Clock::Running { start_ms, started: Instant::now() }
    }

    pub fn now_ms(&self) -> u64 {
        match self {
            Clock::Running { start_ms, started } => start_ms + started.elapsed().as_millis() as u64,
            #[cfg(test)]
            Clock::Manual(now) => now.load(std::sync::atomic::Ordering::Relaxed),
        }
    }
}

/// A message on its way from a queue to that queue's dead-letter exchange.
pub struct Dying {
    pub queue: Arc<Identity>,
    pub to: DeadLettering,
    pub death: Death,
    pub flags: u8,
    /// Exchange, key and properties, with the `BCC` header if there was one.
    pub metadata: Vec<u8>,
    pub body: Vec<u8>,
    /// Its place in the store. It is settled there only once the dead letter is safe.
    pub stored: Option<(LogId, u64)>,
}

/// Shared by the queues of one router.
pub struct Services {
    pub clock: Clock,
    pub store: store::Client,
    /// Set by each append that a confirm must wait for.
    pub stored: bool,
    /// For the router to route, in order.
    pub dying: std::collections::VecDeque<Dying>,
}

impl Services {
    pub fn new(clock: Clock, store: store::Client) -> Services {
        Services { clock, store, stored: false, dying: Default::default() }
    }
}
