//! Messages that repeat their exchange and key but not their properties, as those with ids or timestamps do.
//!
//! They switch the memo off. While it is, a second one knows them by their names alone.

use super::memo::{Memo, Queues};
use super::{Switch, suits_a_memo};
use crate::router::Inlet;
use crate::routing::{Footprint, Resolution, Tables};
use crate::topology::VhostId;
use ringway_ipc::shm::frame::{MAX_METADATA_BYTES, Metadata, align};

#[derive(Default)]
pub struct ByNames {
    pub memo: Memo,
    /// The names in hand.
    padded: Vec<u8>,
}

/// The encoded exchange and key, if there are properties and they matter neither to queues nor to an exchange that
/// reads no headers.
#[inline(always)]
fn names(metadata: &[u8]) -> Option<&[u8]> {
    let properties = Metadata::parse(metadata)?.properties;
    (!properties.is_empty() && Tables::flags_alone(properties, false) == Some(0))
        .then(|| &metadata[..metadata.len() - properties.len()])
}

impl ByNames {
    #[inline(never)]
    pub fn remember(&mut self, vhost: VhostId, metadata: &[u8], resolution: &Resolution<'_>, epoch: u64) {
        if !resolution.may_read_headers
            && self.memo.wants(&[], resolution)
            && let Some(names) = names(metadata)
            && let Some(parsed) = Metadata::parse(names)
        {
            self.memo.remember(vhost, names, resolution.queues, epoch, Footprint::of_message(parsed, resolution));
        }
    }
}

impl Switch {
    /// Routes frames for as long as their names are known. Whatever stops it is left for `route_batch`. Returns the bytes routed.
    #[inline(never)]
    pub(super) fn route_by_names(&mut self, inlet: &mut Inlet, max_bytes: usize) -> usize {
        let (ByNames { memo, padded }, mut bytes, mut count) = (&mut self.by_names, 0, 0);
        while bytes < max_bytes
            && let Some(index) = memo.index(inlet.origin.vhost)
            && let Some(frame) = inlet.reader.message_ahead(0)
            && let header = frame.header()
            && header.metadata_len() <= MAX_METADATA_BYTES
            && suits_a_memo(header, self.max_inline_bytes)
        {
            self.metadata.clear();
            frame.metadata().append_to(&mut self.metadata);
            let Some(names) = names(&self.metadata) else { break };
            names.clone_into(padded);
            padded.resize(align(names.len()), 0);
            let probe = index.probe(names.len(), padded[..].into());
            let Some((_, queues)) = probe.and_then(|probe| memo.find(probe, padded[..].into(), self.tables.changes()))
            else {
                break;
            };
            let queues = match &queues {
                Queues::One(queue) => &[*queue],
                Queues::Many(queues) => *queues,
            };
            if !self.queues.deliver_one::<false>(header, None, &self.metadata, frame.body(), queues) {
                break;
            }
            inlet.reader.read_ahead(0);
            inlet.reader.advance(header.stride());
            inlet.note_routed(1, self.queues.obstacles.is_empty().into());
            (bytes, count) = (bytes + header.stride(), count + 1);
        }
        memo.count_hits(count);
        self.memo.sit_out(count);
        self.together.note_remembered(count);
        bytes
    }
}
