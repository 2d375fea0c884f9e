//! The parts of a message that routing reads.

use ringway_ipc::Refusal;
use ringway_ipc::properties::locate_headers;
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::table::{self, RawField};

const CC: &[u8] = b"CC";
pub const BCC: &[u8] = b"BCC";

/// A message whose key and properties have been checked.
#[derive(Clone, Copy, Default)]
pub struct Message<'a> {
    pub key: &'a [u8],
    /// The encoded table.
    pub headers: &'a [u8],
    /// Whether there is a `CC` or a `BCC` header.
    pub has_copies: bool,
    pub has_bcc: bool,
}

impl<'a> Message<'a> {
    #[inline(always)]
    pub fn check(metadata: Metadata<'a>) -> Result<Message<'a>, Box<Refusal>> {
        if !metadata.key.is_ascii() && str::from_utf8(metadata.key).is_err() {
            return Err(invalid("the routing key is not UTF-8: publish it as UTF-8 text"));
        }
        let mut message = Message { key: metadata.key, ..Message::default() };
        if !metadata.properties.is_empty() {
            message.read_headers(metadata.properties)?;
        }
        Ok(message)
    }

    fn read_headers(&mut self, properties: &'a [u8]) -> Result<(), Box<Refusal>> {
        let place = locate_headers(properties)
            .ok_or_else(|| invalid("the message's properties are malformed: encode them as AMQP 0-9-1 does"))?;
        self.headers = &properties[place];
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
        let copies = copy_fields(if self.has_copies { self.headers } else { &[] });
        let strings = copies.flat_map(|field| field.value.items()).filter(|item| item.tag == b'S');
        std::iter::once(self.key).chain(strings.map(|item| item.bytes))
    }
}

fn copy_fields(headers: &[u8]) -> impl Iterator<Item = RawField<'_>> {
    table::fields(headers).filter(|field| field.key == CC || field.key == BCC)
}

#[cold]
fn invalid(reason: &str) -> Box<Refusal> {
    Box::new(Refusal::Invalid(reason.into()))
}

/// Encoded properties as a consumer may see them. The headers table stays, even if it is now empty.
pub fn without_bcc(properties: &[u8]) -> Vec<u8> {
    let Some(place) = locate_headers(properties).filter(|place| !place.is_empty()) else { return properties.into() };
    let mut stripped = Vec::with_capacity(properties.len());
    stripped.extend_from_slice(&properties[..place.start]);
    for field in super::headers::visible(&properties[place.clone()]) {
        stripped.extend_from_slice(field.encoded);
    }
    let table_len = (stripped.len() - place.start) as u32;
    stripped[place.start - size_of::<u32>()..place.start].copy_from_slice(&table_len.to_be_bytes());
    stripped.extend_from_slice(&properties[place.end..]);
    stripped
}
