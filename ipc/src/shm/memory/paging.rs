//! Bringing pages into memory before they are needed, and keeping them there.

use super::{Access, Region};
use crate::shm::frame::HEADER_BYTES;
use rustix::io::Errno;
use rustix::mm::{self, MlockAllFlags, MlockFlags};
use rustix::process::{Resource, getrlimit};
use std::io::{self, ErrorKind};

/// When a process gets the pages of its shared memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Paging {
    /// Mostly at their first use, so that a quiet ring takes little memory.
    #[default]
    OnDemand,
    /// When a ring or a router's pool is opened, as far as it can grow, so that messages meet no page fault.
    Prefault,
    /// Likewise, and they are locked against swapping. That counts toward `ulimit -l`.
    Lock,
}

impl Region {
    /// Treats the first `len` bytes as `paging` says, and the mark that may follow them. A refused lock
    /// is an [`ErrorKind::QuotaExceeded`].
    pub fn hold(&self, len: usize, paging: Paging) -> io::Result<()> {
        let len = self.size().min(len.saturating_add(HEADER_BYTES));
        if paging >= Paging::Prefault {
            match self.populate(0, len) {
                // Linux before 5.14.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    (0..len).step_by(rustix::param::page_size()).for_each(|at| _ = std::hint::black_box(self.load(at)));
                }
                outcome => outcome?,
            }
        }
        if paging == Paging::Lock {
            // SAFETY: The range is mapped, and locking changes none of it.
            unsafe { mm::mlock(self.map.as_mut_ptr().cast(), len) }
                .map_err(|cause| refusal(&format!("{} KiB of shared memory", len.div_ceil(1024)), cause))?;
        }
        Ok(())
    }
}

/// Locks all that this process has mapped into memory, and later mappings page by page as they are touched.
/// Call it before starting a daemon or opening a connection, whose sparse rings would be filled in whole.
///
/// It needs an unlimited `ulimit -l`, or `CAP_IPC_LOCK`: under any limit, an allocation would fail sooner or later.
pub fn lock_process_memory() -> io::Result<()> {
    let refused = |cause| refusal("the whole process", cause);
    if let Some(limit) = getrlimit(Resource::Memlock).current {
        // Only trying tells whether the capability counts: in a user namespace it does not.
        let (probe, _) = Region::create("ringway-probe", limit as usize + (1 << 20), Access::ReadOnly)?;
        // SAFETY: As in `hold`.
        unsafe { mm::mlock_with(probe.map.as_mut_ptr().cast(), probe.size(), MlockFlags::ONFAULT) }.map_err(refused)?;
    }
    mm::mlockall(MlockAllFlags::CURRENT).map_err(refused)?;
    mm::mlockall(MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT).map_err(refused)
}

fn refusal(what: &str, cause: Errno) -> io::Error {
    let advice = match getrlimit(Resource::Memlock).current.filter(|_| cause != Errno::AGAIN) {
        Some(limit) => format!(
            "RLIMIT_MEMLOCK is {} KiB: lift it with `ulimit -l unlimited` or systemd's LimitMEMLOCK=infinity, \
             or grant CAP_IPC_LOCK",
            limit / 1024
        ),
        None => format!("{cause}: free some memory, or do without locking"),
    };
    io::Error::new(ErrorKind::QuotaExceeded, format!("cannot lock {what}, as {advice}"))
}
