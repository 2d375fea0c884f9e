//! Giving freed memory back to the system, which glibc by itself does not: after a burst it keeps
//! up to 64 MiB at the top of each thread's arena, and all that lies below a live block.
//!
//! This concerns the whole process, so it is the binary's business and not the library's.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::time::Duration;

/// Larger blocks are mapped singly, and no arena keeps more at its top. Setting it stops glibc from raising it.
const THRESHOLD_BYTES: libc::c_int = 4 << 20;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// To be called before there is a second thread.
pub fn fix_thresholds() {
    // Small blocks are merged as they are freed. Otherwise whoever comes next, perhaps a router, merges thousands at once.
    let no_fast_bins = (libc::M_MXFAST, 0);
    for (parameter, value) in
        [(libc::M_MMAP_THRESHOLD, THRESHOLD_BYTES), (libc::M_TRIM_THRESHOLD, THRESHOLD_BYTES), no_fast_bins]
    {
        // SAFETY: No other thread is allocating.
        unsafe { libc::mallopt(parameter, value) };
    }
}

/// Trims once whenever memory has changed and then stood still. Trimming locks each arena in turn, which
/// would delay a router that is working through a backlog.
pub async fn trim_when_calm(backlog_bytes: impl Fn() -> usize) -> Infallible {
    let look = || (backlog_bytes(), private_pages());
    let mut trimmed = None;
    loop {
        let before = look();
        tokio::time::sleep(LOOK_INTERVAL).await;
        if look() == before && trimmed != Some(before) {
            // SAFETY: It takes the allocator's own locks, and touches only free blocks.
            unsafe { libc::malloc_trim(0) };
            trimmed = Some(look());
        }
    }
}

fn private_pages() -> Option<usize> {
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let field = |index| statm.split(' ').nth(index)?.parse::<usize>().ok();
    let (resident, shared) = (field(1)?, field(2)?);
    resident.checked_sub(shared)
}
