//! Clients that have handled one message and then do nothing, beside the ones that are measured.

use super::stage::Address;
use anyhow::Result;
use ringway_ipc::Queue;
use serde::{Deserialize, Serialize};
use std::thread;

/// Each has a connection of its own, and each consumer a thread and a queue.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Idlers {
    pub publishers: usize,
    pub consumers: usize,
}

impl Idlers {
    /// Opens them, calls `ready`, and keeps them until the process ends.
    pub fn idle(self, address: &Address, ready: impl FnOnce() -> Result<()>) -> Result<()> {
        crate::cli::raise_open_file_limit();
        let connection = address.connect()?;
        let declare = |name: &str| connection.declare_queue(Queue::new(format!("bench-idle-{name}")).transient());
        for index in 0..self.consumers {
            let queue = declare(&index.to_string())?.name;
            let mut consumer = address.connect()?.consume(&queue)?;
            connection.publisher()?.publish(("", &queue), b"only")?;
            consumer.recv()?;
            thread::Builder::new().spawn(move || drop(consumer.recv()))?;
        }
        let (unread, mut publishers) = (declare("unread")?.name, Vec::new());
        for _ in 0..self.publishers {
            let mut publisher = address.connect()?.publisher()?;
            publisher.publish(("", &unread), b"only")?;
            publisher.wait_for_confirms()?;
            publishers.push(publisher);
        }
        ready()?;
        loop {
            thread::park();
        }
    }
}
