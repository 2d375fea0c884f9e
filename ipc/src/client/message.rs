//! Messages as they arrive.

use super::borrowed::Borrowed;
use crate::error::{Error, Refusal, Result};
use crate::properties::{self, Properties};
use crate::shm::frame::{Header, Metadata, align, flag, kind, split_hidden};
use crate::shm::memory::Span;
use foldhash::HashMap;
use rkyv::api::high::HighValidator;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::util::AlignedVec;
use rkyv::validation::{Validator, archive::ArchiveValidator, shared::SharedValidator};
use rkyv::{Archive, Deserialize, Serialize};
use std::num::NonZeroUsize;

/// Validation recurses, so without a limit a publisher could overflow its consumer's stack.
const MAX_ARCHIVE_DEPTH: usize = 256;

/// The encoded exchange and key of each route id that a ring has defined.
pub(super) type RouteNames = HashMap<u32, Box<[u8]>>;

/// A message that is still in its consumer's ring. Nothing is copied or decoded until asked for.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    header: Header,
    metadata: &'a [u8],
    body: &'a [u8],
    /// Where the body really is, if it is a loan.
    loan: Option<&'a Borrowed>,
    routes: &'a RouteNames,
    missed: u64,
}

impl<'a> Message<'a> {
    /// `content` starts with the padded metadata, and the body follows.
    #[inline(always)]
    pub(super) fn new(header: Header, content: &'a [u8], routes: &'a RouteNames) -> Message<'a> {
        let (metadata, body) = content.split_at(align(header.metadata_len()));
        Message::of_parts(header, &metadata[..header.metadata_len()], &body[..header.body_len()], routes)
    }

    #[inline(always)]
    pub(super) fn of_parts(header: Header, metadata: &'a [u8], body: &'a [u8], routes: &'a RouteNames) -> Message<'a> {
        Message { header, metadata, body, loan: None, routes, missed: 0 }
    }

    #[inline(always)]
    pub(super) fn after_missing(self, missed: u64) -> Message<'a> {
        Message { missed, ..self }
    }

    #[inline(always)]
    pub(super) fn on_loan(self, loan: Option<&'a Borrowed>) -> Message<'a> {
        Message { loan, ..self }
    }

    /// The body. It starts on a multiple of 16. A [loaned](crate::Publisher::loan) one is copied by the
    /// first call, so that its publisher cannot change it.
    #[inline(always)]
    pub fn body(&self) -> &'a [u8] {
        self.loan.map_or(self.body, Borrowed::stable)
    }

    /// The body, with no copy even if it is loaned.
    ///
    /// # Safety
    /// This trusts the publisher. One that writes to a buffer after publishing it, which safe Rust cannot do,
    /// changes the bytes under the slice. Whatever it does, and if it dies, they stay readable.
    #[allow(unsafe_code)]
    #[inline(always)]
    pub unsafe fn body_in_place(&self) -> &'a [u8] {
        // SAFETY: The daemon keeps the slot until the message is released, and the caller vouches for the publisher.
        unsafe { self.body_span().assume_stable() }
    }

    /// The length of the body, with no copy.
    #[inline(always)]
    pub fn body_len(&self) -> usize {
        self.body_span().size()
    }

    /// Whether the body lies in a pool of loans, and not in the consumer's ring.
    pub fn is_loaned(&self) -> bool {
        self.loan.is_some()
    }

    #[inline(always)]
    fn body_span(&self) -> Span<'a> {
        self.loan.map_or(self.body.into(), Borrowed::span)
    }

    /// The body as an rkyv archive of `T`, validated and read in place. It may nest 256 pointers deep.
    pub fn archived<T: Archive>(&self) -> Result<&'a T::Archived>
    where
        T::Archived: for<'v> CheckBytes<HighValidator<'v, BoxedError>>,
    {
        let archive = ArchiveValidator::with_max_depth(self.body(), NonZeroUsize::new(MAX_ARCHIVE_DEPTH));
        let mut validator = Validator::new(archive, SharedValidator::new());
        rkyv::api::access_with_context(self.body(), &mut validator).map_err(Error::Payload)
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> &'a str {
        str::from_utf8(self.parts().exchange).unwrap_or_default()
    }

    /// Its routing key.
    pub fn routing_key(&self) -> &'a str {
        str::from_utf8(self.parts().key).unwrap_or_default()
    }

    /// Its properties and headers, decoded.
    pub fn properties(&self) -> Properties {
        Properties::decode(self.encoded_properties()).unwrap_or_default()
    }

    /// Its properties and headers as AMQP encodes them, to pass on unchanged. Empty if it has none.
    pub fn encoded_properties(&self) -> &'a [u8] {
        self.parts().properties
    }

    /// Whether a consumer may have seen it before, and then requeued it or ended without settling it.
    #[inline]
    pub fn redelivered(&self) -> bool {
        self.header.flags() & flag::REDELIVERED != 0
    }

    /// Whether it was published as persistent, so that a durable queue keeps it on disk.
    #[inline]
    pub fn persistent(&self) -> bool {
        self.header.flags() & flag::PERSISTENT != 0
    }

    /// How many messages its consumer missed since the previous one, because the queue keeps only the newest.
    #[inline]
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// Its `correlation_id` property, without decoding the others.
    pub fn correlation_id(&self) -> Option<&'a [u8]> {
        properties::find(self.encoded_properties(), properties::CORRELATION_ID)
    }

    /// Its `reply_to` property, likewise.
    pub fn reply_to(&self) -> Option<&'a str> {
        str::from_utf8(properties::find(self.encoded_properties(), properties::REPLY_TO)?).ok()
    }

    /// A copy that outlives the next receive, and can go to another thread.
    pub fn to_owned(self) -> OwnedMessage {
        let (metadata, body) = (self.parts(), self.body());
        let flags = self.header.flags() & !(flag::HIDDEN_KEYS | flag::LOANED);
        let header = Header::new(kind::MESSAGE, 0, flags, metadata.encoded_len(), body.len());
        let mut content = AlignedVec::with_capacity(header.stride());
        content.resize(align(header.metadata_len()), 0);
        metadata.encode_into(&mut content[..header.metadata_len()]);
        content.extend_from_slice(body);
        OwnedMessage { header, content, no_routes: RouteNames::default(), missed: self.missed }
    }

    /// The router has checked the metadata, so the fallbacks here and above are never taken.
    fn parts(&self) -> Metadata<'a> {
        let (metadata, _) = split_hidden(self.metadata, self.header.flags());
        match self.header.route() {
            0 => Metadata::parse(metadata).unwrap_or_default(),
            route => {
                let names = self.routes.get(&route).and_then(|names| Metadata::parse(names));
                Metadata { properties: metadata, ..names.unwrap_or_default() }
            }
        }
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut message = formatter.debug_struct("Message");
        message.field("exchange", &self.exchange()).field("routing_key", &self.routing_key());
        message.field("body_len", &self.body_len()).finish_non_exhaustive()
    }
}

/// A copy of a received message: see [`Message::to_owned`].
#[derive(Clone)]
pub struct OwnedMessage {
    header: Header,
    content: AlignedVec,
    no_routes: RouteNames,
    missed: u64,
}

impl OwnedMessage {
    /// The whole message: exchange, routing key, properties and body.
    pub fn message(&self) -> Message<'_> {
        Message::new(self.header, &self.content, &self.no_routes).after_missing(self.missed)
    }

    /// The body. It starts on a multiple of 16.
    pub fn body(&self) -> &[u8] {
        self.message().body()
    }
}

impl std::fmt::Debug for OwnedMessage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.message().fmt(formatter)
    }
}

/// A message that the daemon sent back to its publisher.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Returned {
    /// Which of the publisher's messages it was, counting from 1.
    pub sequence: u64,
    /// Why it came back.
    pub reason: Refusal,
    /// The exchange that it was published to.
    pub exchange: String,
    /// Its routing key.
    pub routing_key: String,
    /// Its properties, for [`Properties::decode`].
    pub encoded_properties: Vec<u8>,
    /// Its body. That of a loan, or of over 16 MiB, is left out if the daemon's memory is at its ceiling.
    pub body: Vec<u8>,
}
