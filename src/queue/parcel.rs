//! Messages on their way through a router.

use ringway_ipc::shm::frame::{Metadata, PooledRun, Run};
use std::sync::Arc;

/// What a route id stands for.
#[derive(Debug)]
pub struct RouteName {
    /// The exchange.
    pub exchange: String,
    /// The routing key.
    pub key: String,
}

impl RouteName {
    /// The whole metadata of a message on this route.
    #[inline(always)]
    pub fn with<'a>(&'a self, properties: &'a [u8]) -> Metadata<'a> {
        Metadata { exchange: self.exchange.as_bytes(), key: self.key.as_bytes(), properties }
    }
}

/// A copy of a run that any consumer can read.
pub struct Pooled {
    /// Where it is in the router's pool.
    pub place: PooledRun,
    /// Keeps it there.
    pub lease: Arc<()>,
}

/// A run of checked messages, with the meaning of their route id if they have one.
#[derive(Clone, Copy)]
pub struct Parcel<'a> {
    /// The frames.
    pub run: Run<'a>,
    /// Present exactly if the frames have a route id.
    pub route: Option<&'a Arc<RouteName>>,
    /// A copy of exactly these frames.
    pub pooled: Option<&'a Pooled>,
}

impl<'a> Parcel<'a> {
    /// With no pooled copy.
    #[inline(always)]
    pub fn new(run: Run<'a>, route: Option<&'a Arc<RouteName>>) -> Parcel<'a> {
        Parcel { run, route, pooled: None }
    }

    /// The number of messages.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.run.count
    }

    /// `count` messages, at least 1, from message `first` on.
    #[inline(always)]
    pub fn part(&self, first: usize, count: usize) -> Parcel<'a> {
        Parcel::new(self.run.part(first, count), self.route)
    }

    /// Exchange, key and properties. `None` if the metadata is cut short.
    #[inline(always)]
    pub fn metadata(&self) -> Option<Metadata<'a>> {
        match self.route {
            Some(route) => Some(route.with(self.run.metadata)),
            None => Metadata::parse(self.run.metadata),
        }
    }
}
