//! What a queue with a length limit says back to the publisher of a message, on whichever router.

use super::queues::Obstacle;
use crate::queue::{Budget, Parcel};
use crossbeam::queue::SegQueue;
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

/// Sending a message back takes this many copies of it at once.
const COPIES_OF_A_RETURN: usize = 3;

/// Copies of the messages to send back, of which the first has the number `sequence`. No ring limits how much a
/// publisher has on loan, so a loan that the daemon cannot afford to copy goes back without its body.
pub fn returned<'a>(
    parcel: Parcel<'a>,
    sequence: u64,
    reason: Refusal,
    budget: &Budget,
) -> impl Iterator<Item = Returned> + use<'a> {
    let (run, metadata) = (parcel.run, parcel.visible_metadata());
    let has_body = parcel.loan.is_none() || budget.admit(run.bytes(), COPIES_OF_A_RETURN, || true).is_ok();
    (0..run.count).map(move |index| {
        let mut body = Vec::new();
        if has_body {
            run.body(index).append_to(&mut body);
        }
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
