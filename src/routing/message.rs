//! The parts of a message that routing reads.

use ringway_ipc::Refusal;
use ringway_ipc::properties::{self, BCC, MAX_TTL_MS};
use ringway_ipc::shm::frame::{Metadata, flag};
use ringway_ipc::table::{self, RawField};

pub const CC: &[u8] = b"CC";

/// In a dead letter, says that the keys in `CC` no longer apply. No publisher can send it, and no consumer sees it.
pub const COPIES_SPENT: &[u8] = b"\x03BCCV";

/// A message whose key and properties have been checked.
#[derive(Clone, Copy, Default)]
pub struct Message<'a> {
    pub key: &'a [u8],
    /// The encoded table.
    pub headers: &'a [u8],
    /// Whether there is a `CC` or a `BCC` header.
    pub has_copies: bool,
    pub has_bcc: bool,
    /// The frame flags that its properties call for.
    pub flags: u8,
}

impl<'a> Message<'a> {
    #[inline(always)]
    pub fn check(metadata: Metadata<'a>) -> Result<Message<'a>, Box<Refusal>> {
        if !metadata.key.is_ascii() && str::from_utf8(metadata.key).is_err() {
            return Err(invalid("the routing key is not UTF-8: publish it as UTF-8 text"));
        }
        let mut message = Message { key: metadata.key, ..Message::default() };
        if !metadata.properties.is_empty() {
            message.read_properties(metadata.properties)?;
        }
        Ok(message)
    }

    /// A message that is in a queue, and so was checked before. It may be a dead letter.
    pub fn queued(metadata: Metadata<'a>) -> Message<'a> {
        let headers = properties::outline(metadata.properties).unwrap_or_default().headers;
        let has_copies =
            copy_fields(headers).next().is_some() && copy_fields(headers).all(|field| field.encoded != COPIES_SPENT);
        let has_bcc = copy_fields(headers).any(|field| field.key == BCC);
        Message { key: metadata.key, headers, has_copies, has_bcc, flags: 0 }
    }

    fn read_properties(&mut self, encoded: &'a [u8]) -> Result<(), Box<Refusal>> {
        let outline = properties::outline(encoded)
            .ok_or_else(|| invalid("the message's properties are malformed: encode them as AMQP 0-9-1 does"))?;
        self.headers = outline.headers;
        self.flags = if outline.persistent { flag::PERSISTENT } else { 0 };
        if let Some(text) = outline.expiration {
            properties::parse_expiration(text).ok_or_else(|| bad_expiration(text))?;
            self.flags |= flag::EXPIRES;
        }
        for field in copy_fields(self.headers) {
            if field.value.tag != b'A' {
                let name = field.key.escape_ascii();
                return Err(invalid(&format!("the {name} header is not an array: make it an array of routing keys")));
            }
            self.has_copies = true;
            self.has_bcc |= field.key == BCC;
        }
        Ok(())
    }

    /// The routing key, then the strings in `CC` and `BCC`.
    pub fn keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.keys_of(|_| true)
    }

    /// The routing key, then the strings in `CC`.
    pub fn visible_keys(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.keys_of(|field| field.key == CC)
    }

    fn keys_of(&self, wanted: fn(&RawField<'a>) -> bool) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let copies = copy_fields(if self.has_copies { self.headers } else { &[] }).filter(wanted);
        let items = copies.filter(|field| field.value.tag == b'A').flat_map(|field| field.value.items());
        std::iter::once(self.key).chain(items.filter(|item| item.tag == b'S').map(|item| item.bytes))
    }
}

fn copy_fields(headers: &[u8]) -> impl Iterator<Item = RawField<'_>> {
    table::fields(headers).filter(|field| field.key == CC || field.key == BCC)
}

#[cold]
fn invalid(reason: &str) -> Box<Refusal> {
    Box::new(Refusal::Invalid(reason.into()))
}

#[cold]
fn bad_expiration(text: &[u8]) -> Box<Refusal> {
    let text = String::from_utf8_lossy(text);
    invalid(&format!("the expiration is {text:?}: make it a whole number of milliseconds from 0 to {MAX_TTL_MS}"))
}
