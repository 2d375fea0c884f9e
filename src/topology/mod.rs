//! What is declared, and the rules for declaring it. The rules are RabbitMQ's.

mod arguments;
mod bindings;
mod change;
mod definitions;
mod exchanges;
pub mod json;
mod policies;
mod queues;
mod retainers;
mod rules;
mod stored;
#[cfg(test)]
mod tests;
mod vhosts;

pub use arguments::{ALTERNATE_EXCHANGE, DEAD_LETTER_EXCHANGE, MAX_ARGUMENT_BYTES, unenforced_on_exchange};
pub use change::{Change, Edge, ExchangeId, QueueId, Target, VhostId};
pub use queues::Declared;
pub(crate) use retainers::is_retainer_name;
pub use ringway_ipc::Overflow;
pub use rules::{DeadLettering, QueueRules};
pub use stored::Edit;

use crate::settings::Limits;
use ringway_ipc::{Limit, Refusal};
use slab::Slab;
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

type Result<T> = std::result::Result<T, Refusal>;

/// The virtual host that always exists.
pub const DEFAULT_VHOST: &str = "/";

/// Every virtual host, exchange, queue and binding.
///
/// A call that fails changes nothing. One that succeeds records [`Change`]s for the routers, and [`Edit`]s for the
/// store. A [`VhostId`] must be that of a virtual host that still exists, or the call panics.
#[derive(Clone)]
pub struct Topology {
    limits: Limits,
    vhost_ids: BTreeMap<String, VhostId>,
    vhosts: Slab<vhosts::Vhost>,
    exchanges: Slab<exchanges::ExchangeNode>,
    queues: Slab<queues::QueueNode>,
    /// The exclusive queues, by the connection that owns them.
    owned: BTreeSet<(u64, QueueId)>,
    binding_count: usize,
    records: definitions::Records,
    changes: Vec<Change>,
    journal: stored::Journal,
}

impl Topology {
    /// A topology with only the virtual host `/`. The changes that add it are waiting to be taken.
    pub fn new(limits: Limits) -> Topology {
        let mut topology = Topology {
            limits,
            vhost_ids: Default::default(),
            vhosts: Slab::new(),
            exchanges: Slab::new(),
            queues: Slab::new(),
            owned: BTreeSet::new(),
            binding_count: 0,
            records: Default::default(),
            changes: Vec::new(),
            journal: Default::default(),
        };
        topology.add_vhost(DEFAULT_VHOST);
        topology
    }

    /// The changes since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

/// The name of an exchange or queue as it is stored: without line breaks.
fn clean_name(name: &str) -> Result<Cow<'_, str>> {
    const LINE_BREAKS: [char; 2] = ['\r', '\n'];
    Limit::check_name(name)?;
    Ok(if name.contains(LINE_BREAKS) { name.replace(LINE_BREAKS, "").into() } else { name.into() })
}

fn is_reserved(name: &str) -> bool {
    name.starts_with("amq.")
}

/// Whether an exchange of this name, if there is one, came with its virtual host.
fn is_predeclared(name: &str) -> bool {
    name.is_empty() || is_reserved(name)
}

fn check_not_reserved(name: &str) -> Result<()> {
    if is_reserved(name) {
        return Err(Refusal::Reserved(format!("{name:?} is reserved: use a name that does not start with \"amq.\"")));
    }
    Ok(())
}

/// Fails if a redeclaration has a difference from what exists.
fn check_same(what: &str, name: &str, difference: Option<String>) -> Result<()> {
    difference.map_or(Ok(()), |difference| {
        Err(Refusal::Conflict(format!(
            "{what} {name:?} exists with {difference}: declare it with the same settings, or delete it first"
        )))
    })
}
