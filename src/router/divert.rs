//! The slow way from the tables to the queues.

use super::queues::Queues;
use super::replies::{self, Replies, Sender};
use super::returns::Returns;
use crate::queue::Parcel;
use crate::routing::Resolution;
use ringway_ipc::Refusal;
use ringway_ipc::properties::without_bcc;
use ringway_ipc::shm::frame::{Metadata, Run, flag, kind};

/// Deals with messages that need more than delivering: those that are refused, reach no queue, are loans, have
/// properties that matter to queues, or go to a queue that may reply. Returns false if a link has no room.
#[inline(never)]
pub fn divert(
    parcel: Parcel<'_>,
    resolution: Result<Resolution<'_>, Box<Refusal>>,
    queues: &mut Queues,
    unroutable: &mut [u64],
    returns: &mut Returns,
    replies: &Replies,
    sequence: u64,
) -> bool {
    let resolution = resolution.and_then(|resolution| {
        let admitted = match parcel.loan {
            Some(_) => queues.admit_loan(parcel.flagged(resolution.flags), resolution.queues),
            None => queues.admit(parcel.run.bytes(), resolution.queues),
        };
        admitted.map(|()| resolution).map_err(|limit| Box::new(limit.into()))
    });
    let mut send_back = |parcel: Parcel<'_>, reason: Refusal| {
        replies::returned(parcel, sequence, reason, &queues.context.budget)
            .for_each(|returned| returns.post(&returned, &mut queues.context));
    };
    let resolution = match resolution {
        Ok(resolution) => resolution,
        Err(refusal) => {
            send_back(parcel, *refusal);
            return true;
        }
    };
    let mut parcel = parcel.flagged(resolution.flags);
    let metadata = resolution.has_bcc.then(|| with_hidden_keys(parcel.metadata()));
    if let Some(metadata) = &metadata {
        // Having properties, the run is a single message.
        let flags = parcel.run.header.flags() | flag::HIDDEN_KEYS;
        parcel =
            Parcel { run: Run::single(kind::MESSAGE, 0, flags, metadata, parcel.run.body(0)), route: None, ..parcel };
    }
    if resolution.queues.is_empty() {
        unroutable[resolution.exchange.0 as usize] += parcel.count() as u64;
        if parcel.has(flag::MANDATORY) {
            send_back(parcel, Refusal::Unroutable);
        }
        return true;
    }
    let sender = || Sender { replies: replies.clone(), sequence, count: parcel.count() };
    queues.deliver_from(sender, parcel, resolution.queues)
}

/// The metadata of a frame with [`flag::HIDDEN_KEYS`], for a message that has a `BCC` header.
pub fn with_hidden_keys(metadata: Metadata<'_>) -> Vec<u8> {
    let visible = Metadata { properties: &without_bcc(metadata.properties), ..metadata }.to_vec();
    [&visible, metadata.properties, &(metadata.properties.len() as u32).to_le_bytes()].concat()
}
