//! AMQP's message properties, and their encoding in a frame.

use crate::error::{Error, Limit, Refusal};
use crate::shm::frame::{MAX_NAME_BYTES, MAX_PROPERTIES_BYTES};
use crate::table::{self, MAX_NESTING, Table, big_endian};
use std::ops::Range;

/// The properties of a message, as AMQP 0-9-1 defines them. Text is at most 255 bytes.
#[derive(Clone, Default, PartialEq, Eq, Debug)]
#[allow(missing_docs)]
pub struct Properties {
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    /// What headers exchanges match on. Arrays named `CC` and `BCC` add routing keys.
    pub headers: Option<Table>,
    /// 1 for transient, 2 for persistent.
    pub delivery_mode: Option<u8>,
    pub priority: Option<u8>,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    /// Milliseconds, in decimal digits.
    pub expiration: Option<String>,
    pub message_id: Option<String>,
    /// Seconds since 1970.
    pub timestamp: Option<u64>,
    /// AMQP's `type`.
    pub message_type: Option<String>,
    pub user_id: Option<String>,
    pub app_id: Option<String>,
    pub cluster_id: Option<String>,
}

const COUNT: usize = 14;
const HEADERS: usize = 2;
const DELIVERY_MODE: usize = 3;
const PRIORITY: usize = 4;
pub(crate) const CORRELATION_ID: usize = 5;
pub(crate) const REPLY_TO: usize = 6;
const EXPIRATION: usize = 7;
const TIMESTAMP: usize = 9;

/// The content of each property that is present.
type Parts<'a> = [Option<&'a [u8]>; COUNT];

/// The header whose routing keys consumers do not see.
pub const BCC: &[u8] = b"BCC";
/// The longest time to live of a message or a queue: ten years, as in RabbitMQ.
pub const MAX_TTL_MS: u64 = 315_360_000_000;

/// How a property is laid out: the width of its leading length, or else its own fixed width.
const fn widths(index: usize) -> (usize, usize) {
    match index {
        HEADERS => (4, 0),
        DELIVERY_MODE | PRIORITY => (0, 1),
        TIMESTAMP => (0, 8),
        _ => (1, 0),
    }
}

/// Calls `visit` with the index and the place of each property that is present. `None` if malformed.
#[inline]
fn walk(encoded: &[u8], mut visit: impl FnMut(usize, Range<usize>)) -> Option<()> {
    if encoded.is_empty() {
        return Some(());
    }
    let mut flags = u16::from_be_bytes(*encoded.first_chunk()?);
    let mut at = 2;
    while flags != 0 {
        let index = flags.leading_zeros() as usize;
        flags &= !(0x8000 >> index);
        let (prefix, fixed) = widths(index);
        let start = at + prefix;
        at = start + fixed + big_endian(encoded.get(at..start)?) as usize;
        if index >= COUNT || at > encoded.len() {
            return None;
        }
        visit(index, start..at);
    }
    (at == encoded.len()).then_some(())
}

#[inline]
fn split(encoded: &[u8]) -> Option<Parts<'_>> {
    let mut parts = [None; COUNT];
    walk(encoded, |index, place| parts[index] = Some(&encoded[place]))?;
    Some(parts)
}

/// Replaces the contents of `out`.
fn join(parts: Parts<'_>, out: &mut Vec<u8>) -> Result<(), Limit> {
    out.clear();
    out.extend([0, 0]);
    let mut flags = 0u16;
    for (index, bytes) in parts.into_iter().enumerate() {
        let Some(bytes) = bytes else { continue };
        flags |= 0x8000 >> index;
        match widths(index).0 {
            0 => {}
            1 => {
                Limit::check_fixed("a text property's length", bytes.len(), MAX_NAME_BYTES)?;
                out.push(bytes.len() as u8);
            }
            _ => out.extend((bytes.len() as u32).to_be_bytes()),
        }
        out.extend_from_slice(bytes);
    }
    out[..2].copy_from_slice(&flags.to_be_bytes());
    if flags == 0 {
        out.clear();
    }
    Ok(())
}

fn rejoin(parts: Parts<'_>) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(2 + parts.iter().flatten().map(|part| 4 + part.len()).sum::<usize>());
    join(parts, &mut encoded).expect("text that had a length byte fits one");
    encoded
}

/// The properties that the daemon acts on.
#[derive(Clone, Copy, Default)]
pub struct Outline<'a> {
    /// The encoded table, without its leading length. Empty if there is none.
    pub headers: &'a [u8],
    /// Whether the delivery mode is 2.
    pub persistent: bool,
    /// As it was written: see [`parse_expiration`].
    pub expiration: Option<&'a [u8]>,
}

/// Checks encoded properties throughout. `None` if they are malformed.
#[inline]
pub fn outline(encoded: &[u8]) -> Option<Outline<'_>> {
    let mut outline = Outline::default();
    walk(encoded, |index, place| match index {
        HEADERS => outline.headers = &encoded[place],
        DELIVERY_MODE => outline.persistent = encoded[place.start] == 2,
        EXPIRATION => outline.expiration = Some(&encoded[place]),
        _ => {}
    })?;
    table::is_valid(outline.headers, MAX_NESTING).then_some(outline)
}

/// The milliseconds in the text of an expiration, if it is a whole number up to [`MAX_TTL_MS`].
pub fn parse_expiration(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|&ms| ms <= MAX_TTL_MS)
}

/// The priority in encoded properties, or 0.
#[inline]
pub fn priority(encoded: &[u8]) -> u8 {
    find(encoded, PRIORITY).map_or(0, |byte| byte[0])
}

/// The expiration in encoded properties, if they have a valid one.
#[inline]
pub fn expiration_ms(encoded: &[u8]) -> Option<u64> {
    parse_expiration(find(encoded, EXPIRATION)?)
}

/// Encoded properties as a consumer may see them. The headers table stays, even if it is now empty.
pub fn without_bcc(encoded: &[u8]) -> Vec<u8> {
    let Some(mut parts) = split(encoded) else { return encoded.into() };
    let visible = |headers| table::fields(headers).filter(|field| field.key != BCC).map(|field| field.encoded);
    let headers = parts[HEADERS].map(|headers| Vec::from_iter(visible(headers)).concat());
    parts[HEADERS] = headers.as_deref();
    rejoin(parts)
}

/// Encoded properties as a dead letter has them: with these encoded headers, and no expiration.
pub fn for_dead_letter(encoded: &[u8], headers: &[u8]) -> Vec<u8> {
    let mut parts = split(encoded).unwrap_or_default();
    (parts[HEADERS], parts[EXPIRATION]) = (Some(headers), None);
    rejoin(parts)
}

/// The bytes of one property.
pub(crate) fn find(encoded: &[u8], index: usize) -> Option<&[u8]> {
    split(encoded)?[index]
}

/// Replaces the contents of `out` with `encoded`, to which it adds whichever of the two is given.
pub(crate) fn correlate(
    encoded: &[u8],
    correlation_id: Option<&[u8]>,
    reply_to: Option<&[u8]>,
    out: &mut Vec<u8>,
) -> Result<(), Error> {
    let malformed = || Refusal::Invalid("the encoded properties are malformed: use `Properties::encode`".into());
    let mut parts = split(encoded).ok_or_else(malformed)?;
    parts[CORRELATION_ID] = correlation_id.or(parts[CORRELATION_ID]);
    parts[REPLY_TO] = reply_to.or(parts[REPLY_TO]);
    Ok(join(parts, out)?)
}

/// The properties of a plain reply, encoded without allocating. `id` is from a message, so it fits.
pub(crate) fn only_correlation_id<'a>(id: Option<&[u8]>, buffer: &'a mut [u8; 3 + MAX_NAME_BYTES]) -> &'a [u8] {
    let Some(id) = id else { return &[] };
    let [high, low] = (0x8000u16 >> CORRELATION_ID).to_be_bytes();
    buffer[..3].copy_from_slice(&[high, low, id.len() as u8]);
    buffer[3..][..id.len()].copy_from_slice(id);
    &buffer[..3 + id.len()]
}

impl Properties {
    /// Properties that hold nothing but `headers`.
    pub fn with_headers(headers: Table) -> Properties {
        Properties { headers: Some(headers), ..Properties::default() }
    }

    /// AMQP's encoding, for [`Envelope::encoded_properties`](crate::Envelope::encoded_properties).
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let mut encoded = Vec::new();
        self.encode_into(&mut encoded)?;
        Ok(encoded)
    }

    /// Replaces the contents of `out`. With no property set, the encoding is empty.
    pub(crate) fn encode_into(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        fn text(property: &Option<String>) -> Option<&[u8]> {
            property.as_deref().map(str::as_bytes)
        }
        let timestamp = self.timestamp.map(u64::to_be_bytes);
        let parts: Parts<'_> = [
            text(&self.content_type),
            text(&self.content_encoding),
            self.headers.as_ref().map(Table::encoded),
            self.delivery_mode.as_ref().map(std::slice::from_ref),
            self.priority.as_ref().map(std::slice::from_ref),
            text(&self.correlation_id),
            text(&self.reply_to),
            text(&self.expiration),
            text(&self.message_id),
            timestamp.as_ref().map(|bytes| &bytes[..]),
            text(&self.message_type),
            text(&self.user_id),
            text(&self.app_id),
            text(&self.cluster_id),
        ];
        join(parts, out)?;
        Ok(check_len(out)?)
    }

    /// The inverse of [`Properties::encode`]. `None` if the bytes are malformed.
    pub fn decode(encoded: &[u8]) -> Option<Properties> {
        let found = split(encoded)?;
        let text = |index: usize| found[index].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        let number = |index: usize| found[index].map(big_endian);
        Some(Properties {
            content_type: text(0),
            content_encoding: text(1),
            headers: match found[HEADERS] {
                Some(bytes) => Some(Table::from_encoded(bytes)?),
                None => None,
            },
            delivery_mode: number(DELIVERY_MODE).map(|mode| mode as u8),
            priority: number(PRIORITY).map(|priority| priority as u8),
            correlation_id: text(CORRELATION_ID),
            reply_to: text(REPLY_TO),
            expiration: text(EXPIRATION),
            message_id: text(8),
            timestamp: number(TIMESTAMP),
            message_type: text(10),
            user_id: text(11),
            app_id: text(12),
            cluster_id: text(13),
        })
    }
}

/// Refuses encoded properties that are too long for a frame.
#[inline(always)]
pub fn check_len(encoded: &[u8]) -> Result<(), Limit> {
    Limit::check_fixed("the size of properties and headers", encoded.len(), MAX_PROPERTIES_BYTES)
}
