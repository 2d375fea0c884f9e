//! Scratch space on a real disk, and the floor for confirmed messages: one write and one sync a batch.

use crate::harness::{Outcome, Run};
use crate::payload::{fill, warm_up};
use serde_json::json;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, io, mem};

/// A directory whose syncs reach a device, removed afterwards.
pub struct Disk {
    pub dir: PathBuf,
}

impl Disk {
    pub fn new() -> Result<Self, String> {
        // Unlike /tmp, /var/tmp is seldom in memory.
        let parent = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let explain = |error: io::Error| format!("{}: {error}; set TMPDIR to a directory on a disk", parent.display());
        if is_in_memory(&File::open(&parent).map_err(explain)?) {
            return Err(explain(io::Error::other("it is in memory, where a sync does nothing")));
        }
        let dir = parent.canonicalize().map_err(explain)?.join(format!("ringway-peers-{}", std::process::id()));
        fs::DirBuilder::new().mode(0o700).create(&dir).map_err(explain)?;
        Ok(Disk { dir })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

fn is_in_memory(file: &File) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    let mut system: libc::statfs = unsafe { mem::zeroed() };
    assert_eq!(unsafe { libc::fstatfs(file.as_raw_fd(), &mut system) }, 0, "{}", io::Error::last_os_error());
    [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&system.f_type)
}

/// Appends to a file or, with `prewritten` bytes, goes round those, so that a sync has no metadata to commit.
pub fn floor(run: &Run) -> Outcome {
    let disk = Disk::new()?;
    run.solo(|| {
        let (in_flight, prewritten) = (run.knobs.number("in-flight"), run.knobs.number("prewritten"));
        let mut batch = vec![0; in_flight * run.len];
        let file = File::create(disk.dir.join("log")).unwrap();
        // In small writes: after one large one, the page cache would track dirt in large pieces.
        (0..prewritten).step_by(4096).for_each(|offset| file.write_all_at(&[0; 4096], offset as u64).unwrap());
        file.sync_all().unwrap();

        let (mut seq, mut offset) = (0, 0);
        let mut syncs_per_s = |duration: Duration| {
            let (from, mut syncs) = (Instant::now(), 0.0);
            while from.elapsed() < duration {
                for message in batch.chunks_mut(run.len) {
                    seq += 1;
                    fill(message, seq);
                }
                if prewritten > 0 && offset + batch.len() > prewritten {
                    offset = 0;
                }
                file.write_all_at(&batch, offset as u64).unwrap();
                file.sync_data().unwrap();
                offset += batch.len();
                syncs += 1.0;
            }
            syncs / from.elapsed().as_secs_f64()
        };
        syncs_per_s(warm_up(run.duration));
        let rate = syncs_per_s(run.duration);
        json!({ "deliveries_per_s": (rate * in_flight as f64).round(), "us_per_sync": 1e6 / rate })
    })
}
