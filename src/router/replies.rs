//! What a queue with a length limit says back to the publisher of a message, on whichever router.

use super::queues::Obstacle;
use crossbeam::queue::SegQueue;
use ringway_ipc::shm::frame::{Metadata, Run};
use ringway_ipc::{Refusal, Returned};
use std::sync::Arc;

pub enum Reply {
    /// Its overflow is `reject-publish`.
    Refused(Returned),
    /// Its overflow is `block`, and it has been over its limit since the message with this number.
    Blocks(u64, Obstacle),
}

/// One publisher's replies. They are all here before the messages that they are about count as arrived.
pub type Replies = Arc<SegQueue<Reply>>;

/// Whose a run is.
#[derive(Clone)]
pub struct Sender {
    pub replies: Replies,
    /// The number of its first message, among that publisher's.
    pub sequence: u64,
    pub count: usize,
}

/// Copies of the messages of `run` to send back, of which the first has the number `sequence`.
pub fn returned(
    run: Run<'_>,
    metadata: Metadata<'_>,
    sequence: u64,
    reason: Refusal,
) -> impl Iterator<Item = Returned> {
    (0..run.count).map(move |index| {
        let mut body = Vec::new();
        run.body(index).append_to(&mut body);
        Returned {
            sequence: sequence + index as u64,
            reason: reason.clone(),
            exchange: String::from_utf8_lossy(metadata.exchange).into(),
            routing_key: String::from_utf8_lossy(metadata.key).into(),
            encoded_properties: metadata.properties.into(),
            body,
        }
    })
}
