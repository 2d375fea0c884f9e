//! How a consumer wants its messages.

use rkyv::{Archive, Deserialize, Serialize};

/// How to consume a queue. The default shares it with others.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct ConsumeOptions {
    /// The most messages that it holds unsettled: 1 to 65,535. By default the daemon chooses: few if
    /// the queue has rules or other consumers, and otherwise as many as fit the ring.
    pub prefetch: Option<u16>,
    /// Whether it must be the queue's only consumer.
    pub exclusive: bool,
    /// Those of a higher priority get every message that they have room for.
    pub priority: i32,
}
