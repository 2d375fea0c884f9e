//! Which process runs on which core.

use super::placement::{Court, Placement};
use crate::settings::Cores;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// How many threads of each kind are busy in a run.
#[derive(Clone, Copy)]
pub struct Cast {
    pub publishers: usize,
    pub consumers: usize,
    pub routers: usize,
}

/// The cores that each kind takes in turn. A kind that has none is not pinned.
pub struct Layout {
    pub publishers: Vec<usize>,
    pub consumers: Vec<usize>,
    pub routers: Vec<usize>,
    /// Highest first.
    allowed: Vec<usize>,
    cast: Cast,
}

impl Layout {
    /// `wanted` is the value of `--cores`, which may be empty.
    pub fn new(wanted: &[Cores], cast: Cast) -> Result<Layout> {
        let allowed = core_affinity::get_core_ids().filter(|cores| !cores.is_empty());
        let allowed = allowed.context("cannot list the allowed cores")?;
        Layout::among(allowed.iter().rev().map(|core| core.id).collect(), wanted, cast)
    }

    fn among(allowed: Vec<usize>, wanted: &[Cores], cast: Cast) -> Result<Layout> {
        let listed = |cores: &Cores| if let Cores::Listed(cores) = cores { cores.clone() } else { Vec::new() };
        let valid = wanted.iter().flat_map(listed).all(|core| allowed.contains(&core));
        let [publishers, consumers, routers] = match wanted {
            [] => share_out(&allowed, cast),
            [Cores::Unpinned] => Default::default(),
            [publishers, consumers, routers] if valid => [publishers, consumers, routers].map(listed),
            _ => bail!(
                "--cores takes three of the allowed cores {allowed:?}: the publisher's, the consumer's and the router's"
            ),
        };
        Ok(Layout { publishers, consumers, routers, allowed, cast })
    }

    pub fn publisher(&self, index: usize) -> Option<usize> {
        self.publishers.iter().copied().cycle().nth(index)
    }

    pub fn consumer(&self, index: usize) -> Option<usize> {
        self.consumers.iter().copied().cycle().nth(index)
    }

    /// The core of each busy thread, publishers first.
    fn seats(&self) -> Vec<Option<usize>> {
        let routers = (0..self.cast.routers).map(|index| self.routers.iter().copied().cycle().nth(index));
        let consumers = (0..self.cast.consumers).map(|index| self.consumer(index));
        (0..self.cast.publishers).map(|index| self.publisher(index)).chain(consumers).chain(routers).collect()
    }

    /// The cores that the run may use.
    pub fn used(&self) -> BTreeSet<usize> {
        Option::from_iter(self.seats()).unwrap_or_else(|| self.allowed.iter().copied().collect())
    }

    pub fn busy_threads(&self) -> usize {
        self.seats().len()
    }

    /// Whether a publisher that spins could keep another of the run's threads waiting.
    pub fn is_crowded(&self, publisher: usize) -> bool {
        let (seats, own) = (self.seats(), self.publisher(publisher));
        match seats.contains(&None) {
            true => seats.len() > self.allowed.len(),
            false => seats.iter().filter(|seat| **seat == own).count() > 1,
        }
    }

    /// Times a cache line between the router's core and a client's. `None` if there is only one.
    pub fn probe(&self) -> Option<Placement> {
        let first = self.routers.first().copied().unwrap_or(self.allowed[0]);
        let second =
            self.seats().into_iter().flatten().chain(self.used().into_iter().rev()).find(|&core| core != first)?;
        let court = &Court::default();
        let play = move |core: usize| {
            // The cores are known to be allowed, and a player that left would leave the other spinning.
            let _ = pin(Some(core));
            court.probe(core == first, &mut 0)
        };
        std::thread::scope(|scope| {
            scope.spawn(move || play(second));
            scope.spawn(move || play(first)).join().ok()
        })
    }

    /// In the order of `--cores`: for each kind a core, a list of them, or null.
    pub fn to_json(&self) -> Value {
        json!([&self.publishers, &self.consumers, &self.routers].map(|cores| match cores[..] {
            [] => Value::Null,
            [core] => json!(core),
            _ => json!(cores),
        }))
    }
}

/// Routers choose first, and a publisher keeps a core. Consumers that find none left join the routers,
/// since a message then crosses between cores once, and not twice.
fn share_out(allowed: &[usize], cast: Cast) -> [Vec<usize>; 3] {
    let (routers, rest) = allowed.split_at(cast.routers.min(allowed.len() - 1).max(1));
    let (consumers, rest) = rest.split_at(cast.consumers.min(rest.len().saturating_sub(cast.publishers)));
    let publishers = &rest[..cast.publishers.min(rest.len())];
    let or_routers = |cores: &[usize]| if cores.is_empty() { routers.to_vec() } else { cores.to_vec() };
    [or_routers(publishers), if cast.consumers == 0 { Vec::new() } else { or_routers(consumers) }, routers.to_vec()]
}

pub fn pin(core: Option<usize>) -> Result<()> {
    match core {
        Some(id) if !core_affinity::set_for_current(core_affinity::CoreId { id }) => bail!("cannot run on core {id}"),
        _ => Ok(()),
    }
}

/// Runs `work` on a thread that is pinned to `core`, so that this one and its later children stay free.
pub fn on_core<T: Send>(core: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let outcome = std::thread::scope(|scope| scope.spawn(|| pin(core).and_then(|()| work())).join());
    outcome.ok().context("a message failed its check")?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(cores: usize, [publishers, consumers, routers]: [usize; 3]) -> Layout {
        Layout::among((0..cores).rev().collect(), &[], Cast { publishers, consumers, routers }).unwrap()
    }

    #[test]
    fn each_thread_gets_a_core_while_there_are_enough() {
        assert_eq!(layout(8, [2, 3, 2]).to_json(), json!([[2, 1], [5, 4, 3], [7, 6]]));
        assert_eq!(layout(3, [1, 1, 1]).to_json(), json!([0, 1, 2]));
        assert_eq!(layout(4, [1, 0, 1]).to_json(), json!([2, null, 3]));
        assert_eq!(layout(2, [1, 5, 2]).to_json(), json!([0, 1, 1]));
        assert_eq!(layout(1, [1, 1, 1]).to_json(), json!([0, 0, 0]));
    }

    #[test]
    fn a_publisher_is_crowded_only_if_it_shares_its_own_core() {
        assert!(!layout(2, [1, 5, 1]).is_crowded(0));
        assert!(layout(2, [2, 1, 1]).is_crowded(0) && layout(1, [1, 0, 1]).is_crowded(0));
    }
}
