//! The answer to a load.

use super::record::Stored;
use super::{LogId, Record};
use ringway_ipc::shm::frame::{ALIGN, Header, Run, align};
use std::ops::Range;

/// Unsettled messages of one log, in order. There are none if the log has no more, or if the store
/// has [failed](super::Status::failure).
pub struct Loaded {
    /// The log that was asked for.
    pub log: LogId,
    /// The token of the request.
    pub token: u64,
    parts: Vec<Part>,
    /// The first holds copies of small records. Each other one is a large record as it was read.
    buffers: Vec<Vec<u8>>,
}

/// A run whose exchange, key, metadata and bodies lie end to end in a buffer.
struct Part {
    sequence: u64,
    deadline: u64,
    durable: bool,
    header: Header,
    exchange_len: u8,
    key_len: u8,
    count: usize,
    buffer: usize,
    at: usize,
}

impl Part {
    /// Bodies are as far apart as in a ring or a packed frame, so that one copy keeps them aligned.
    fn step(&self) -> usize {
        if self.count == 1 { self.header.stride() } else { align(self.header.body_len()).max(ALIGN) }
    }
}

impl Loaded {
    pub(super) fn new(log: LogId, token: u64) -> Loaded {
        Loaded { log, token, parts: Vec::new(), buffers: vec![Vec::new()] }
    }

    /// The messages.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.parts.iter().map(|part| {
            let Part { sequence, deadline, durable, header, count, .. } = *part;
            let (exchange, rest) = self.buffers[part.buffer][part.at..].split_at(part.exchange_len.into());
            let (key, rest) = rest.split_at(part.key_len.into());
            let (metadata, rest) = rest.split_at(header.metadata_len());
            let step = part.step();
            let run =
                Run { header, metadata, bodies: rest[..(count - 1) * step + header.body_len()].into(), step, count };
            let text = |name| str::from_utf8(name).unwrap_or_default();
            Record {
                sequence,
                deadline,
                durable,
                run,
                names: (header.route() != 0).then(|| (text(exchange), text(key))),
            }
        })
    }

    fn add_part(&mut self, record: &Stored, sequences: &Range<u64>, durable: bool, buffer: usize, at: usize) {
        let Stored { deadline, header, exchange_len, key_len, .. } = *record;
        let (sequence, count) = (sequences.start, (sequences.end - sequences.start) as usize);
        self.parts.push(Part { sequence, deadline, durable, header, exchange_len, key_len, count, buffer, at });
    }

    /// Copies some of a record's messages.
    pub(super) fn push(&mut self, record: &Stored, sequences: &Range<u64>, durable: bool) {
        self.add_part(record, sequences, durable, 0, self.buffers[0].len());
        let (part, target) = (&self.parts[self.parts.len() - 1], &mut self.buffers[0]);
        let (len, step) = (record.header.body_len(), part.step());
        let bodies = &record.bodies[(sequences.start - record.sequences.start) as usize * len..][..part.count * len];
        target.extend_from_slice(record.prefix);
        if part.count == 1 || step == len {
            target.extend_from_slice(bodies);
        } else {
            let start = target.len();
            target.resize(start + part.count * step, 0);
            for (slot, body) in target[start..].chunks_exact_mut(step).zip(bodies.chunks_exact(len.max(1))) {
                slot[..len].copy_from_slice(body);
            }
        }
    }

    /// Adds a record of one message without a copy. It ends at `end` in the next buffer to be adopted.
    pub(super) fn push_in_place(&mut self, record: &Stored, end: usize, durable: bool) {
        let at = end - record.bodies.len() - record.prefix.len();
        self.add_part(record, &record.sequences, durable, self.buffers.len(), at);
    }

    pub(super) fn adopt(&mut self, buffer: Vec<u8>) {
        self.buffers.push(buffer);
    }

    /// Puts the parts of two streams in order, and drops those that start at `end` or beyond the budget.
    pub(super) fn merge(&mut self, end: u64, max_bytes: usize) {
        self.parts.sort_by_key(|part| part.sequence);
        let mut bytes = 0;
        self.parts.retain(|part| {
            let fits = part.sequence < end && bytes < max_bytes;
            bytes += part.count * part.header.stride();
            fits
        });
    }
}
