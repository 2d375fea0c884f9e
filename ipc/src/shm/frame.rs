//! The one frame layout of ingress rings, delivery rings, links between routers and backlogs.
//!
//! ```text
//! mark    u64   bits 0-3 kind, 4-31 stride / 16, 32-55 route id, 56-63 flags
//! detail  u64   bits 0-31 body length, 32-55 metadata length, 56-63 priority (reserved)
//! metadata      without a route id: exchange and routing key, each after a length byte;
//!               then AMQP's property flags and property list, or nothing
//! body          starts on a multiple of 16, as rkyv needs
//! ```
//!
//! The mark is never zero, so storing it commits the frame.

use super::memory::Span;

/// Frames and bodies start on multiples of this.
pub const ALIGN: usize = 16;
/// The size of the mark and the detail word.
pub const HEADER_BYTES: usize = 16;
/// The longest name or routing key: AMQP's short string.
pub const MAX_NAME_BYTES: usize = 255;
/// The most that a message's encoded properties and headers may take: RabbitMQ's default frame size.
pub const MAX_PROPERTIES_BYTES: usize = 128 << 10;
/// The longest metadata of a message.
pub const MAX_METADATA_BYTES: usize = 2 * (1 + MAX_NAME_BYTES) + MAX_PROPERTIES_BYTES;
/// The longest body in a ring. A longer one travels as a loan.
pub const MAX_INLINE_BYTES: usize = 16 << 20;
/// The longest body of a [`kind::PACKED`] frame.
pub const MAX_PACKED_BYTES: usize = 8 << 10;
/// Route ids lie in `1..=MAX_ROUTE_ID`. Zero means that exchange and key are in the metadata.
pub const MAX_ROUTE_ID: u32 = (1 << 24) - 1;

/// What a frame holds.
pub mod kind {
    /// A message.
    pub const MESSAGE: u8 = 1;
    /// The next frame is at the start of the ring.
    pub const WRAP: u8 = 2;
    /// Defines its route id, for the frames after it, as the exchange and key in its metadata.
    pub const ROUTE: u8 = 3;
    /// Between routers: the body lists the queues that the messages after it go to.
    pub const TARGETS: u8 = 4;
    /// Stands for a run of messages in the router's pool: see [`PooledRun`](super::PooledRun). Its
    /// stride is the run's size as frames, so positions count those messages as if they were here.
    pub const POOLED: u8 = 5;
    /// From a publisher: several messages on one route. The metadata is the length of each, as a
    /// `u32`, and the body is theirs, each padded to a multiple of 16.
    pub const PACKED: u8 = 6;
    /// To a router: a message whose body is a [`Place`](crate::shm::loans::Place), where its real body lies.
    /// To a consumer: the place of the next message's body or, if empty, the end of that loan.
    pub const LOAN: u8 = 7;
    /// A message in a delivery ring that a newer one has replaced. The router changes the kind of a
    /// committed frame to this, and nothing else in it.
    pub const SUPERSEDED: u8 = 8;
    /// In a delivery ring: the body is a `u64`, the number of messages that were replaced before they got there.
    pub const MISSED: u8 = 9;
    /// Between routers: the next run has a sender to reply to, for a queue that may refuse it.
    pub const SENDER: u8 = 10;
}

/// A message's flags. 8 is kept for a publish timestamp.
pub mod flag {
    /// Return the message if it reaches no queue.
    pub const MANDATORY: u8 = 1;
    /// A consumer may have seen the message before.
    pub const REDELIVERED: u8 = 2;
    /// A durable queue stores the message before it is confirmed. Set by the publisher, or by the
    /// router for a `delivery_mode` of 2.
    pub const PERSISTENT: u8 = 4;
    /// Set by the router: its properties have an `expiration`.
    pub const EXPIRES: u8 = 16;
    /// Set by the router: the metadata has a tail that is not for consumers. See [`split_hidden`](super::split_hidden).
    pub const HIDDEN_KEYS: u8 = 32;
    /// Set by the router: it has been dead-lettered, so its `x-death` header is the daemon's own.
    pub const HAS_DIED: u8 = 64;
    /// Only in a delivery ring: the body is where the [`LOAN`](super::kind::LOAN) frame before it says.
    pub const LOANED: u8 = 128;
}

/// The first two words of a frame.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Header {
    /// Stored last, and polled by the reader.
    pub mark: u64,
    /// The lengths.
    pub detail: u64,
}

impl Header {
    /// The caller has checked that the frame is under 4 GiB and its metadata under 16 MiB.
    #[inline(always)]
    pub fn new(kind: u8, route: u32, flags: u8, metadata_len: usize, body_len: usize) -> Header {
        // The narrowing lets the compiler see that the getters give these same numbers back.
        let (metadata_len, body_len) = (metadata_len & 0xff_ffff, body_len as u32);
        let stride = (HEADER_BYTES + align(metadata_len) + align(body_len as usize)) as u32;
        Header {
            mark: u64::from(kind) | u64::from(stride) | u64::from(route) << 32 | u64::from(flags) << 56,
            detail: u64::from(body_len) | (metadata_len as u64) << 32,
        }
    }

    /// One of [`kind`].
    #[inline(always)]
    pub fn kind(self) -> u8 {
        self.mark as u8 & 15
    }

    /// The distance to the next frame.
    #[inline(always)]
    pub fn stride(self) -> usize {
        (self.mark as u32 & !15) as usize
    }

    /// The route id, or zero.
    #[inline(always)]
    pub fn route(self) -> u32 {
        (self.mark >> 32) as u32 & MAX_ROUTE_ID
    }

    /// A set of [`flag`]s.
    #[inline(always)]
    pub fn flags(self) -> u8 {
        (self.mark >> 56) as u8
    }

    /// The same, with more [`flag`]s.
    #[inline(always)]
    pub fn with_flags(self, flags: u8) -> Header {
        Header { mark: self.mark | u64::from(flags) << 56, ..self }
    }

    /// The same, without some.
    #[inline(always)]
    pub fn without_flags(self, flags: u8) -> Header {
        Header { mark: self.mark & !(u64::from(flags) << 56), ..self }
    }

    /// That of a frame of `kind` for the same message, with a body of another length.
    #[inline(always)]
    pub fn recast(self, kind: u8, body_len: usize) -> Header {
        Header::new(kind, self.route(), self.flags(), self.metadata_len(), body_len)
    }

    /// The length of the metadata, which follows the header.
    #[inline(always)]
    pub fn metadata_len(self) -> usize {
        (self.detail >> 32) as usize & 0xff_ffff
    }

    /// Where the body starts in the frame.
    #[inline(always)]
    pub fn body_offset(self) -> usize {
        HEADER_BYTES + align(self.metadata_len())
    }

    /// The length of the body.
    #[inline(always)]
    pub fn body_len(self) -> usize {
        self.detail as u32 as usize
    }

    /// Whether the lengths add up to the stride.
    #[inline(always)]
    pub fn is_consistent(self) -> bool {
        self.body_offset() + align(self.body_len()) == self.stride()
    }

    /// The header as it lies in memory.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        (u128::from(self.mark) | u128::from(self.detail) << 64).to_le_bytes()
    }

    /// The inverse of [`Header::to_bytes`].
    #[inline(always)]
    pub fn from_bytes(bytes: [u8; HEADER_BYTES]) -> Header {
        let words = u128::from_le_bytes(bytes);
        Header { mark: words as u64, detail: (words >> 64) as u64 }
    }
}

/// Rounds up to a multiple of [`ALIGN`].
#[inline(always)]
pub const fn align(len: usize) -> usize {
    (len + ALIGN - 1) & !(ALIGN - 1)
}

/// A message's metadata, taken apart.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Metadata<'a> {
    /// The exchange that it was published to.
    pub exchange: &'a [u8],
    /// Its routing key.
    pub key: &'a [u8],
    /// Its properties and headers, as AMQP encodes them.
    pub properties: &'a [u8],
}

impl<'a> Metadata<'a> {
    /// Takes apart the metadata of a frame that has no route id.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Metadata<'a>> {
        let (&len, rest) = bytes.split_first()?;
        let (exchange, rest) = rest.split_at_checked(len.into())?;
        let (&len, rest) = rest.split_first()?;
        let (key, properties) = rest.split_at_checked(len.into())?;
        Some(Metadata { exchange, key, properties })
    }

    /// The length once encoded.
    #[inline(always)]
    pub fn encoded_len(&self) -> usize {
        2 + self.exchange.len() + self.key.len() + self.properties.len()
    }

    /// Fills `target`, which is [`Metadata::encoded_len`] long. Neither name exceeds [`MAX_NAME_BYTES`].
    #[inline(always)]
    pub fn encode_into(&self, mut target: &mut [u8]) {
        for name in [self.exchange, self.key] {
            target[0] = name.len() as u8;
            target[1..=name.len()].copy_from_slice(name);
            target = &mut target[1 + name.len()..];
        }
        if !self.properties.is_empty() {
            target.copy_from_slice(self.properties);
        }
    }

    /// The encoded metadata.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.encoded_len()];
        self.encode_into(&mut bytes);
        bytes
    }
}

/// Parts a frame's metadata into what consumers see and, with [`flag::HIDDEN_KEYS`], the properties
/// as they were with their `BCC` header, by which a dead letter is routed. Those end in their length, a `u32`.
#[inline]
pub fn split_hidden(metadata: &[u8], flags: u8) -> (&[u8], Option<&[u8]>) {
    let split = || {
        let (rest, len) = metadata.split_last_chunk()?;
        rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?)
    };
    match (flags & flag::HIDDEN_KEYS != 0).then(split).flatten() {
        Some((visible, hidden)) => (visible, Some(hidden)),
        None => (metadata, None),
    }
}

/// What is left of a run whose metadata and bodies are in a router's pool.
///
/// In a ring it is a [`kind::POOLED`] frame. The detail word holds `at` and `step`, 32 bits each, and
/// the messages' header follows it.
#[derive(Clone, Copy, Default)]
pub struct PooledRun {
    /// The header of every message.
    pub header: Header,
    /// Where the next message is in the pool: its padded metadata, then its body.
    pub at: usize,
    /// The distance between bodies.
    pub step: usize,
    /// The number of messages.
    pub count: usize,
}

impl PooledRun {
    /// The bytes that the first `count` messages, at least 1, cover in the pool.
    #[inline(always)]
    pub fn extent(&self, count: usize) -> usize {
        align(self.header.metadata_len()) + (count - 1) * self.step + self.header.body_len()
    }

    /// Drops the first `count` messages.
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.at += count * self.step;
        self.count -= count;
    }
}

/// Neighbouring frames that differ only in their bodies, and so can be moved in one copy.
///
/// The header and metadata are private, checked values. Only the bodies are still where the
/// publisher can change them.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// The header of every frame.
    pub header: Header,
    /// Empty, unless the run is a single frame.
    pub metadata: &'a [u8],
    /// From the start of the first body to the end of the last.
    pub bodies: Span<'a>,
    /// The distance between bodies: the stride, or less if they were packed.
    pub step: usize,
    /// The number of frames: at least 1.
    pub count: usize,
}

impl<'a> Run<'a> {
    /// A run of one frame.
    #[inline(always)]
    pub fn single(kind: u8, route: u32, flags: u8, metadata: &'a [u8], body: Span<'a>) -> Run<'a> {
        Run::one(Header::new(kind, route, flags, metadata.len(), body.size()), metadata, body)
    }

    /// A run of the one frame that has this header.
    #[inline(always)]
    pub fn one(header: Header, metadata: &'a [u8], body: Span<'a>) -> Run<'a> {
        Run { header, metadata, bodies: body, step: header.stride(), count: 1 }
    }

    /// The messages of a [`kind::PACKED`] frame. `None` if its lengths do not fit.
    #[inline(always)]
    pub fn unpack(header: Header, metadata: &[u8], body: Span<'a>) -> Option<Run<'a>> {
        let len = u32::from_ne_bytes(metadata.try_into().ok()?) as usize;
        let (step, size) = (align(len), body.size());
        let count = (size as u32).checked_div(step.min(2 * MAX_PACKED_BYTES) as u32)? as usize;
        if count == 0 || count * step != size || size > MAX_PACKED_BYTES || header.route() == 0 {
            return None;
        }
        let header = Header::new(kind::MESSAGE, header.route(), header.flags(), 0, len);
        Some(Run { header, metadata: &[], bodies: body.slice(0, size - step + len), step, count })
    }

    /// The ring space that the run takes.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.count * self.header.stride()
    }

    /// The body of frame `index`.
    #[inline(always)]
    pub fn body(&self, index: usize) -> Span<'a> {
        self.bodies.slice(index * self.step, self.header.body_len())
    }

    /// `count` frames, at least 1, from frame `first` on.
    #[inline(always)]
    pub fn part(&self, first: usize, count: usize) -> Run<'a> {
        let bodies = self.bodies.slice(first * self.step, (count - 1) * self.step + self.header.body_len());
        Run { bodies, count, ..*self }
    }
}
