//! Where a message goes, and what travels with its body.

use super::Route;
use crate::properties::Properties;
use crate::shm::frame::flag;

#[derive(Clone, Copy, Debug)]
pub(super) enum Address<'a> {
    Named { exchange: &'a str, key: &'a str },
    Prepared(&'a Route),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum PropertySource<'a> {
    Encoded(&'a [u8]),
    Plain(&'a Properties),
}

/// All of a message but its body.
///
/// Publishing calls also take a bare `(exchange, routing_key)` or `&Route`. Build an envelope to
/// add properties, or to make the message mandatory or persistent.
#[derive(Clone, Copy, Debug)]
pub struct Envelope<'a> {
    pub(super) address: Address<'a>,
    pub(super) properties: PropertySource<'a>,
    pub(super) flags: u8,
}

impl<'a> Envelope<'a> {
    /// For `exchange`, with `routing_key`. The exchange `""` delivers to the queue that the key names.
    #[inline(always)]
    pub fn new(exchange: &'a str, routing_key: &'a str) -> Self {
        Envelope::to(Address::Named { exchange, key: routing_key })
    }

    #[inline(always)]
    fn to(address: Address<'a>) -> Self {
        Envelope { address, properties: PropertySource::Encoded(&[]), flags: 0 }
    }

    /// Adds properties and headers.
    #[inline(always)]
    pub fn properties(self, properties: &'a Properties) -> Self {
        Envelope { properties: PropertySource::Plain(properties), ..self }
    }

    /// Adds properties that are already encoded, by [`Properties::encode`] or in a received
    /// [`Message`](crate::Message::encoded_properties). That saves encoding them for each message.
    #[inline(always)]
    pub fn encoded_properties(self, encoded: &'a [u8]) -> Self {
        Envelope { properties: PropertySource::Encoded(encoded), ..self }
    }

    /// If the message reaches no queue, it comes back through
    /// [`Publisher::take_returned`](crate::Publisher::take_returned).
    #[inline(always)]
    pub fn mandatory(self) -> Self {
        Envelope { flags: self.flags | flag::MANDATORY, ..self }
    }

    /// A durable queue stores the message before it is confirmed, as for a `delivery_mode` of 2.
    #[inline(always)]
    pub fn persistent(self) -> Self {
        Envelope { flags: self.flags | flag::PERSISTENT, ..self }
    }
}

impl<'a, E: AsRef<str> + ?Sized, K: AsRef<str> + ?Sized> From<(&'a E, &'a K)> for Envelope<'a> {
    #[inline(always)]
    fn from((exchange, routing_key): (&'a E, &'a K)) -> Self {
        Envelope::new(exchange.as_ref(), routing_key.as_ref())
    }
}

impl<'a> From<&'a Route> for Envelope<'a> {
    #[inline(always)]
    fn from(route: &'a Route) -> Self {
        Envelope::to(Address::Prepared(route))
    }
}
