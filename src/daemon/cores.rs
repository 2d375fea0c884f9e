//! Choosing a core for each router.

use super::StartError;
use crate::settings::Cores;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// A core for a router.
pub struct Seat {
    pub core: usize,
    /// Keeps other daemons off the core. An abstract socket's name is seen by every user, needs no
    /// file, and is freed however its holder ends.
    _claim: Option<UnixDatagram>,
}

fn claim(core: usize) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("ringway-core-{core}")).ok()?).ok()
}

/// Takes the `taken` cores from those that this thread may use, unless none would be left. Returns whether it did.
pub fn avoid(taken: &[usize]) -> bool {
    let Ok(mut allowed) = sched_getaffinity(None) else { return false };
    taken.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| allowed.unset(core));
    sched_setaffinity(None, &allowed).is_ok()
}

/// One entry for each router: `None` leaves it to the scheduler.
pub fn choose(cores: &Cores, routers: usize) -> Result<Vec<Option<Seat>>, StartError> {
    let allowed = Vec::from_iter(core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id));
    let seats: Box<dyn Iterator<Item = Seat>> = match cores {
        Cores::Unpinned => Box::new(std::iter::empty()),
        // From the top, as interrupts and other programs favour the low cores.
        Cores::Automatic => {
            Box::new(allowed.iter().rev().filter_map(|&core| Some(Seat { core, _claim: Some(claim(core)?) })))
        }
        Cores::Listed(listed) => {
            if let Some(core) = listed.iter().find(|core| !allowed.contains(core)) {
                return Err(StartError::Setting(format!(
                    "--cores names core {core}, but this process may use only {allowed:?}"
                )));
            }
            Box::new(listed.iter().cycle().map(|&core| Seat { core, _claim: claim(core) }))
        }
    };
    Ok(seats.map(Some).chain(std::iter::repeat_with(|| None)).take(routers).collect())
}
