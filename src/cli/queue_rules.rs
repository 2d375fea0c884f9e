//! The flags of `declare queue` that stand for `x-` arguments.

use super::values;
use bytesize::ByteSize;
use clap::Args;
use ringway_ipc::{Overflow, Queue};
use std::time::Duration;

#[derive(Args)]
#[command(next_help_heading = "Rules")]
pub struct QueueRules {
    /// Drop or dead-letter a message that has waited this long, such as 500ms, 30s or 2h
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    message_ttl: Option<Duration>,
    /// Delete the queue once it has been unused for this long
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    expires: Option<Duration>,
    /// The most messages that may wait in it
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// The most bytes of bodies that may wait in it, such as 64MiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_length_bytes: Option<ByteSize>,
    /// What happens at a limit: drop-head (the default), reject-publish, reject-publish-dlx or block
    #[arg(long, value_name = "HOW")]
    overflow: Option<Overflow>,
    /// Send messages that are rejected, expire or overflow to this exchange
    #[arg(long, value_name = "EXCHANGE")]
    dead_letter_exchange: Option<String>,
    /// Give them this routing key instead of their own
    #[arg(long, value_name = "KEY")]
    dead_letter_routing_key: Option<String>,
    /// Deliver messages of a higher priority first, up to this one
    #[arg(long, value_name = "N")]
    max_priority: Option<u8>,
    /// Deliver to one consumer alone, and to the next when that one goes
    #[arg(long)]
    single_active_consumer: bool,
    /// Keep only this many of the newest messages, and never hold up a publisher
    #[arg(long, value_name = "N")]
    keep_newest: Option<u64>,
    /// Keep only the newest message of each routing key, and never hold up a publisher
    #[arg(long)]
    newest_per_key: bool,
    /// Put it on this router, counting from 0
    #[arg(long, value_name = "N")]
    router: Option<u32>,
}

impl QueueRules {
    pub fn apply(&self, queue: Queue) -> Queue {
        // An option folds to the queue as it was, or with the one rule set.
        let queue = self.message_ttl.into_iter().fold(queue, Queue::message_ttl);
        let queue = self.expires.into_iter().fold(queue, Queue::expires);
        let queue = self.max_length.into_iter().fold(queue, Queue::max_length);
        let queue = self.max_length_bytes.map(|size| size.as_u64()).into_iter().fold(queue, Queue::max_length_bytes);
        let queue = self.overflow.into_iter().fold(queue, Queue::overflow);
        let queue = self.dead_letter_exchange.as_deref().into_iter().fold(queue, Queue::dead_letter_exchange);
        let queue = self.dead_letter_routing_key.as_deref().into_iter().fold(queue, Queue::dead_letter_routing_key);
        let queue = self.max_priority.into_iter().fold(queue, Queue::max_priority);
        let queue = self.keep_newest.into_iter().fold(queue, Queue::keep_newest);
        let queue = self.router.into_iter().fold(queue, Queue::router);
        let queue = if self.single_active_consumer { queue.single_active_consumer() } else { queue };
        if self.newest_per_key { queue.newest_per_key() } else { queue }
    }
}
