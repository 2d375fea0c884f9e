//! Messages whose keys no cache knows. They are looked up together, so that their cache misses overlap.

use super::{Known, Switch};
use crate::router::Inlet;
use crate::routing::Ticket;
use ringway_ipc::shm::frame::{Header, MAX_METADATA_BYTES, Metadata};
use ringway_ipc::shm::ring::Corrupt;

const MAX_MESSAGES: usize = 64;
/// This many in a row that the memo knows are a sign that it will know the next ones too.
const TELLING_HITS: usize = 4;
/// Traffic for other kinds of exchange is not worth a second look each time.
const RESTS_AFTER_FAILURE: usize = 15;

#[derive(Default)]
pub struct Together {
    /// How many to take next time. They all pass the memo by, so this grows only while that keeps missing.
    wanted: usize,
    /// How many more times not to try.
    rests: usize,
    messages: Vec<(Header, usize, Ticket)>,
}

impl Together {
    #[inline(always)]
    pub fn note_remembered(&mut self, count: usize) {
        if count >= TELLING_HITS {
            self.wanted = 0;
        }
    }
}

impl Switch {
    /// Routes some frames, if they name a topic exchange. Whatever stops it is left for `route_batch`. Returns the bytes routed.
    #[inline(never)]
    pub(super) fn route_together(&mut self, inlet: &mut Inlet, max_bytes: usize) -> Result<usize, Corrupt> {
        let Together { wanted, rests, messages } = &mut self.together;
        if *rests > 0 {
            *rests -= 1;
            return Ok(0);
        }
        *wanted = (2 * *wanted).clamp(1, MAX_MESSAGES);
        messages.clear();
        self.metadata.clear();
        self.tables.start_batch();
        let mut end = 0;
        while messages.len() < *wanted
            && end < max_bytes
            && let Some(frame) = inlet.reader.message_ahead(end)
            && frame.header().route() == 0
            && frame.header().metadata_len() <= MAX_METADATA_BYTES
        {
            let at = self.metadata.len();
            frame.metadata().append_to(&mut self.metadata);
            let metadata = Metadata::parse(&self.metadata[at..]);
            let Some(ticket) = metadata.and_then(|metadata| self.tables.add_to_batch(inlet.origin.vhost, metadata))
            else {
                break;
            };
            if end > 0 {
                inlet.reader.read_ahead(end);
            }
            messages.push((frame.header(), at, ticket));
            end += frame.header().stride();
        }
        if messages.is_empty() {
            *rests = RESTS_AFTER_FAILURE;
            return Ok(0);
        }
        self.tables.finish_batch();
        let mut bytes = 0;
        for index in 0..messages.len() {
            let (header, at, ticket) = self.together.messages[index];
            let Some(len) = self.route_run(inlet, header, Known::Ticket(at, ticket))? else { break };
            bytes += len;
        }
        Ok(bytes)
    }
}
