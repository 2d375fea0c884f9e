//! What a clean stop tells the next run, and no later one: which messages no consumer has seen.

use super::block::{BlockFile, Fields, Scan};
use super::entry::{put_log, take_log};
use super::files::Files;
use super::{LogId, Result};
use std::collections::BTreeMap;

const NAME: &str = "seen";

/// For each log, the first message that no consumer has seen.
pub type Marks = BTreeMap<LogId, u64>;

pub fn save(files: &Files, marks: &Marks) -> Result<()> {
    let mut payload = Vec::new();
    for (&log, below) in marks {
        put_log(&mut payload, log);
        payload.extend(below.to_le_bytes());
    }
    BlockFile::replace(files, NAME, 1, [&payload[..]].into_iter()).map(drop)
}

/// Reads the marks and deletes them for good, which needs no space.
pub fn take(files: &Files) -> Result<Marks> {
    let Some(bytes) = files.read_start(NAME, u64::MAX)? else { return Ok(Marks::new()) };
    let scan = Scan::of(files, NAME, Some(&bytes), None)?;
    if !scan.damage.is_empty() {
        tracing::warn!("{:?} is damaged, so stored messages may be flagged as redelivered", files.path(NAME));
    }
    let mut fields = Fields(scan.blocks.first().map_or(&[], |block| block.payload));
    let marks = std::iter::from_fn(|| Some((take_log(&mut fields)?, fields.u64()?))).collect();
    files.remove(NAME)?;
    files.sync_directory()?;
    Ok(marks)
}
