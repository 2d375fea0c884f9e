//! The flags for prefaulting and locking memory.

use anyhow::Result;
use clap::Args;
use ringway_ipc::Paging;
use serde::{Deserialize, Serialize};

#[derive(Args, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PagingFlags {
    /// Bring each ring into memory when it opens, fully grown, so that messages meet no page fault
    #[arg(long)]
    prefault: bool,
    /// Prefault, and lock all memory that is in use against swapping. It needs `ulimit -l unlimited` or CAP_IPC_LOCK
    #[arg(long)]
    mlock: bool,
}

impl PagingFlags {
    pub fn paging(self) -> Paging {
        match self {
            PagingFlags { mlock: true, .. } => Paging::Lock,
            PagingFlags { prefault: true, .. } => Paging::Prefault,
            _ => Paging::OnDemand,
        }
    }

    /// The same, for a process that is about to start a daemon, having locked its other memory if need be.
    pub fn for_daemon(self) -> Result<Paging> {
        if self.mlock {
            ringway_ipc::lock_process_memory()?;
        }
        Ok(self.paging())
    }
}
