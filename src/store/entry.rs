//! What the journal's blocks hold.

use super::LogId;
use super::block::{Fields, put_counted};
use std::ops::Range;

const RECORDS: u8 = 1;
const SETTLED: u8 = 2;
const DELETED: u8 = 3;
const RELEASED: u8 = 4;
const STATE: u8 = 5;

/// A change to one log's durable stream.
pub enum Entry<'a> {
    Records(&'a [u8]),
    Settled(Range<u64>),
    Deleted,
    /// The segment with this id is no longer needed.
    Released(u64),
    /// In a snapshot, after the records of the tail: the id and length of each segment, and the start
    /// and end of each live range.
    State {
        next: u64,
        segments: Vec<(u64, u64)>,
        live: Vec<(u64, u64)>,
    },
}

impl<'a> Entry<'a> {
    pub fn encode(&self, log: LogId, target: &mut Vec<u8>) {
        let mut begin = |kind: u8, numbers: &[u64]| {
            target.push(kind);
            put_log(target, log);
            numbers.iter().for_each(|number| target.extend(number.to_le_bytes()));
        };
        match self {
            Entry::Records(records) => {
                begin(RECORDS, &[]);
                put_counted(target, records);
            }
            Entry::Settled(range) => begin(SETTLED, &[range.start, range.end]),
            Entry::Deleted => begin(DELETED, &[]),
            Entry::Released(segment) => begin(RELEASED, &[*segment]),
            Entry::State { next, segments, live } => {
                begin(STATE, &[*next]);
                for pairs in [segments, live] {
                    target.extend((pairs.len() as u32).to_le_bytes());
                    target.extend(pairs.iter().flat_map(|&(first, second)| [first, second]).flat_map(u64::to_le_bytes));
                }
            }
        }
    }

    /// The entries of a block. `None` if any is malformed.
    pub fn parse_all(payload: &'a [u8]) -> Option<Vec<(LogId, Entry<'a>)>> {
        let (mut fields, mut entries) = (Fields(payload), Vec::new());
        let pairs = |fields: &mut Fields| {
            (0..fields.u32()?).map(|_| Some((fields.u64()?, fields.u64()?))).collect::<Option<_>>()
        };
        while let Some(kind) = fields.u8() {
            let log = take_log(&mut fields)?;
            let entry = match kind {
                RECORDS => Entry::Records(fields.counted()?),
                SETTLED => Entry::Settled(fields.u64()?..fields.u64()?),
                DELETED => Entry::Deleted,
                RELEASED => Entry::Released(fields.u64()?),
                STATE => Entry::State { next: fields.u64()?, segments: pairs(&mut fields)?, live: pairs(&mut fields)? },
                _ => return None,
            };
            entries.push((log, entry));
        }
        Some(entries)
    }
}

pub fn put_log(target: &mut Vec<u8>, log: LogId) {
    target.extend(log.queue.to_le_bytes());
    target.push(log.priority);
}

pub fn take_log(fields: &mut Fields) -> Option<LogId> {
    Some(LogId { queue: fields.u64()?, priority: fields.u8()? })
}
