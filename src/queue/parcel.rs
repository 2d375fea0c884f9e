//! Messages on their way through a router.

use super::loans::Lease;
use ringway_ipc::shm::frame::{Header, Metadata, PooledRun, Run, flag, kind, split_hidden};
use ringway_ipc::shm::memory::Span;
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
    /// Present if it is one message, whose body can be kept or passed on without a copy.
    pub loan: Option<&'a Arc<Lease>>,
}

impl<'a> Parcel<'a> {
    /// With no pooled copy and no loan.
    #[inline(always)]
    pub fn new(run: Run<'a>, route: Option<&'a Arc<RouteName>>) -> Parcel<'a> {
        Parcel { run, route, pooled: None, loan: None }
    }

    /// The message that `loan` is the body of. `header` is that of any frame that stands for it.
    pub fn loaned(header: Header, metadata: &'a [u8], route: Option<&'a Arc<RouteName>>, loan: &'a Arc<Lease>) -> Self {
        let body = loan.buffer.body();
        let header = header.recast(kind::MESSAGE, body.size()).without_flags(flag::LOANED);
        Parcel { loan: Some(loan), ..Parcel::new(Run::one(header, metadata, body), route) }
    }

    /// The bodies that whoever keeps the parcel has to copy.
    #[inline(always)]
    pub fn bodies_to_copy(&self) -> Span<'a> {
        if self.loan.is_some() { [].as_slice().into() } else { self.run.bodies }
    }

    /// The number of messages.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.run.count
    }

    /// `count` messages, at least 1, from message `first` on.
    #[inline(always)]
    pub fn part(&self, first: usize, count: usize) -> Parcel<'a> {
        Parcel { run: self.run.part(first, count), pooled: None, ..*self }
    }

    /// All but the first `count` messages, if any are left.
    #[inline(always)]
    pub fn after(&self, count: usize) -> Option<Parcel<'a>> {
        match count {
            0 => Some(*self),
            _ => (count < self.count()).then(|| self.part(count, self.count() - count)),
        }
    }

    /// The first `count` messages, at least 1.
    #[inline(always)]
    pub fn first(&self, count: usize) -> Parcel<'a> {
        if count < self.count() { self.part(0, count) } else { *self }
    }

    /// The same messages with more [`flag`](ringway_ipc::shm::frame::flag)s.
    #[inline(always)]
    pub fn flagged(&self, flags: u8) -> Parcel<'a> {
        Parcel { run: Run { header: self.run.header.with_flags(flags), ..self.run }, pooled: None, ..*self }
    }

    /// Whether the messages have any of `flags`.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.run.header.flags() & flags != 0
    }

    /// Exchange, key and properties, as consumers see them. All are empty if the metadata is cut short.
    #[inline]
    pub fn visible_metadata(&self) -> Metadata<'a> {
        let (visible, _) = split_hidden(self.run.metadata, self.run.header.flags());
        match self.route {
            Some(route) => route.with(visible),
            None => Metadata::parse(visible).unwrap_or_default(),
        }
    }

    /// The same as they were published, with any `BCC` header.
    #[inline]
    pub fn metadata(&self) -> Metadata<'a> {
        let (visible, (_, hidden)) =
            (self.visible_metadata(), split_hidden(self.run.metadata, self.run.header.flags()));
        Metadata { properties: hidden.unwrap_or(visible.properties), ..visible }
    }
}

/// A parcel with a copy of its own, or a lease.
pub struct Held {
    header: Header,
    route: Option<Arc<RouteName>>,
    /// The metadata, then the bodies.
    bytes: Vec<u8>,
    loan: Option<Arc<Lease>>,
    step: u32,
    count: u32,
}

impl Held {
    pub fn copy(parcel @ Parcel { run, route, loan, .. }: Parcel<'_>) -> Held {
        let mut bytes = Vec::with_capacity(run.metadata.len() + parcel.bodies_to_copy().size());
        bytes.extend_from_slice(run.metadata);
        parcel.bodies_to_copy().append_to(&mut bytes);
        let (step, count) = (run.step as u32, run.count as u32);
        Held { header: run.header, route: route.cloned(), bytes, loan: loan.cloned(), step, count }
    }

    #[inline]
    pub fn parcel(&self) -> Parcel<'_> {
        let (metadata, bodies) = self.bytes.split_at(self.header.metadata_len());
        if let Some(loan) = &self.loan {
            return Parcel::loaned(self.header, metadata, self.route.as_ref(), loan);
        }
        let (step, count) = (self.step as usize, self.count as usize);
        Parcel::new(Run { header: self.header, metadata, bodies: bodies.into(), step, count }, self.route.as_ref())
    }

    /// About the memory that it takes, with its entry in a map.
    pub fn footprint(&self) -> usize {
        2 * size_of::<Held>() + self.bytes.len()
    }
}

/// Where the first message of a run stands in its queue. Those after it have the next sequence numbers.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Stamp {
    /// Counts the queue's messages of this priority, and so is the position that a requeue returns to.
    pub sequence: u64,
    /// When it expires, by the [`Clock`](super::Clock), or [`NEVER`].
    pub deadline: u64,
    pub priority: u8,
}

/// The deadline of a message that has no time to live.
pub const NEVER: u64 = u64::MAX;

impl Stamp {
    /// That of the message `count` further on.
    #[inline(always)]
    pub fn after(self, count: usize) -> Stamp {
        Stamp { sequence: self.sequence + count as u64, ..self }
    }
}
