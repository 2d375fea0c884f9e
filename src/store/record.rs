//! A run of messages, as the queue sees it and as it is stored.

use super::block::Fields;
use ringway_ipc::shm::frame::{Header, MAX_ROUTE_ID, Run, flag, kind};
use std::ops::Range;

/// A run of messages, numbered `sequence..sequence + run.count`.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// The number of the first message. Within a log these strictly increase.
    pub sequence: u64,
    /// When the messages expire, in Unix milliseconds, or `u64::MAX`.
    pub deadline: u64,
    /// Whether the messages outlive the daemon.
    pub durable: bool,
    /// The messages. Their route id, flags, metadata and bodies are kept.
    pub run: Run<'a>,
    /// The exchange and key, exactly if the run has a route id.
    pub names: Option<(&'a str, &'a str)>,
}

// Flags are stored under these values. Should a ring ever use others, translate them here.
const _: () = {
    assert!(flag::MANDATORY == 1 && flag::REDELIVERED == 2 && flag::PERSISTENT == 4);
    assert!(flag::EXPIRES == 16 && flag::HIDDEN_KEYS == 32 && flag::HAS_DIED == 64);
};

const FIXED_BYTES: usize = 35;
/// Twice the largest message, and far enough from 4 GiB that a frame's stride cannot overflow.
const MAX_BODY_BYTES: u32 = 1 << 31;

impl Record<'_> {
    #[inline]
    pub(super) fn encode(&self, target: &mut Vec<u8>) {
        let Run { header, metadata, bodies, step, count } = self.run;
        let (exchange, key) = self.names.unwrap_or_default();
        debug_assert!(self.names.is_some() == (header.route() != 0) && exchange.len().max(key.len()) <= 255);
        let mut fixed = [0; FIXED_BYTES];
        fixed[..8].copy_from_slice(&self.sequence.to_le_bytes());
        fixed[8..16].copy_from_slice(&self.deadline.to_le_bytes());
        fixed[16..20].copy_from_slice(&(count as u32).to_le_bytes());
        fixed[20..24].copy_from_slice(&(header.body_len() as u32).to_le_bytes());
        fixed[24..28].copy_from_slice(&(metadata.len() as u32).to_le_bytes());
        fixed[28..32].copy_from_slice(&header.route().to_le_bytes());
        fixed[32..].copy_from_slice(&[header.flags(), exchange.len() as u8, key.len() as u8]);
        target.reserve(FIXED_BYTES + exchange.len() + key.len() + metadata.len() + count * header.body_len());
        for part in [&fixed, exchange.as_bytes(), key.as_bytes(), metadata] {
            target.extend_from_slice(part);
        }
        if step == header.body_len() {
            bodies.slice(0, count * step).append_to(target);
        } else {
            (0..count).for_each(|index| self.run.body(index).append_to(target));
        }
    }
}

/// An encoded record, taken apart.
#[derive(Clone)]
pub struct Stored<'a> {
    /// The whole encoding.
    pub bytes: &'a [u8],
    pub sequences: Range<u64>,
    pub deadline: u64,
    pub header: Header,
    pub exchange_len: u8,
    pub key_len: u8,
    /// The exchange, the key and the metadata.
    pub prefix: &'a [u8],
    /// With nothing between them.
    pub bodies: &'a [u8],
}

impl<'a> Stored<'a> {
    #[inline]
    fn parse(bytes: &'a [u8]) -> Option<Stored<'a>> {
        let mut fields = Fields(bytes);
        let (sequence, deadline, count) = (fields.u64()?, fields.u64()?, fields.u32()?);
        let (body_len, metadata_len, route) = (fields.u32()?, fields.u32()?, fields.u32()?);
        let (flags, exchange_len, key_len) = (fields.u8()?, fields.u8()?, fields.u8()?);
        if count == 0 || body_len > MAX_BODY_BYTES || metadata_len >= 1 << 24 || route > MAX_ROUTE_ID {
            return None;
        }
        let prefix = fields.bytes(usize::from(exchange_len) + usize::from(key_len) + metadata_len as usize)?;
        let bodies = fields.bytes((count as usize).checked_mul(body_len as usize)?)?;
        Some(Stored {
            bytes: &bytes[..bytes.len() - fields.0.len()],
            sequences: sequence..sequence.checked_add(count.into())?,
            deadline,
            header: Header::new(kind::MESSAGE, route, flags, metadata_len as usize, body_len as usize),
            exchange_len,
            key_len,
            prefix,
            bodies,
        })
    }
}

/// The records that lie end to end in a slice. It stops at one that is malformed.
pub struct Records<'a>(pub &'a [u8]);

impl Records<'_> {
    /// Whether there are only whole records, in order, from sequence `next` on.
    pub fn are_sound(mut self, mut next: u64) -> bool {
        self.all(|record| std::mem::replace(&mut next, record.sequences.end) <= record.sequences.start)
            && self.0.is_empty()
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Stored<'a>;

    #[inline]
    fn next(&mut self) -> Option<Stored<'a>> {
        let record = Stored::parse(self.0)?;
        self.0 = &self.0[record.bytes.len()..];
        Some(record)
    }
}

/// Which messages some records hold.
#[derive(Clone, Default)]
pub struct Contents {
    /// From the first message to the last, gaps included.
    pub sequences: Range<u64>,
    pub messages: u64,
}

impl Contents {
    pub fn of(records: &[u8]) -> Contents {
        let mut contents = Contents::default();
        Records(records).for_each(|record| contents.add(&record.sequences));
        contents
    }

    #[inline]
    pub fn add(&mut self, sequences: &Range<u64>) {
        if self.messages == 0 {
            self.sequences.start = sequences.start;
        }
        self.sequences.end = sequences.end;
        self.messages += sequences.end - sequences.start;
    }
}
