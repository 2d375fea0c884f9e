//! What a process holds of the machine.

use crate::common::{PATIENCE, Process};
use std::fs;
use std::time::{Duration, Instant};

/// Buffers that are kept for the next message, and what the allocator holds back.
const HEAP_KIB_PER_THREAD: usize = 8 << 10;
/// Each thread's allocator maps an arena, in two parts, when it is first needed.
const PRIVATE_MAPPINGS_PER_THREAD: usize = 4;
/// A router's pool and its links to other routers stay mapped, and keep the pages that they have touched.
const KIB_PER_SHARED_MAPPING: usize = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    descriptors: usize,
    threads: usize,
    shared_mappings: usize,
    private_mappings: usize,
    heap_kib: usize,
    shared_kib: usize,
}

impl Footprint {
    pub fn of(process: &Process) -> Footprint {
        let path = |name: &str| format!("/proc/{}/{name}", process.child.id());
        let (maps, status) = (fs::read_to_string(path("maps")).unwrap(), fs::read_to_string(path("status")).unwrap());
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            value.trim_end_matches("kB").trim().parse().unwrap()
        };
        let shared_mappings = maps.lines().filter(|line| line.contains("/memfd:")).count();
        Footprint {
            descriptors: fs::read_dir(path("fd")).unwrap().count(),
            threads: field("Threads:"),
            shared_mappings,
            private_mappings: maps.lines().count() - shared_mappings,
            heap_kib: field("RssAnon:"),
            shared_kib: field("RssShmem:"),
        }
    }

    /// Waits until the process holds no more than it did, and returns what it holds then.
    pub fn wait_for_return(self, process: &Process) -> Footprint {
        let began = Instant::now();
        loop {
            let now = Footprint::of(process);
            if now.descriptors <= self.descriptors
                && now.threads == self.threads
                && now.shared_mappings == self.shared_mappings
                && now.private_mappings <= self.private_mappings + PRIVATE_MAPPINGS_PER_THREAD * self.threads
                && now.heap_kib <= self.heap_kib + HEAP_KIB_PER_THREAD * self.threads
                && now.shared_kib <= KIB_PER_SHARED_MAPPING * self.shared_mappings
            {
                return now;
            }
            assert!(began.elapsed() < PATIENCE, "it began with {self:?}, and is left with {now:?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
