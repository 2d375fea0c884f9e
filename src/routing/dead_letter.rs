//! Dead-lettering: the record of a death in a message's headers, and where the message goes next.
//!
//! RabbitMQ keeps some of this state beside the message. Here it lies in `BCC` fields, which consumers never see.
//! Those that are not arrays are the daemon's own notes, as a publisher that sends one is refused.

use super::Tables;
use super::message::{CC, COPIES_SPENT, Message};
use crate::topology::{DeadLettering, QueueId, VhostId};
use ringway_ipc::properties::{self, BCC};
use ringway_ipc::shm::frame::{MAX_PROPERTIES_BYTES, Metadata};
use ringway_ipc::table::{self, RawField, RawValue};
use std::borrow::Cow;

/// How far a dead letter's properties may exceed `MAX_PROPERTIES_BYTES`. One death with the longest names fits.
pub const DEATH_ALLOWANCE_BYTES: usize = 3 << 10;

/// A cycle cannot be seen in entries that were trimmed, so this many of them with no rejection count as one.
const MAX_FORGOTTEN: u64 = 100;
/// The property flags, the lengths of the headers and of `x-death`, and the note of forgotten entries.
const FRAMING_BYTES: usize = 32;
/// The type letter and length of an item in an array.
const ITEM_BYTES: usize = 5;

const X_DEATH: &[u8] = b"x-death";
const FIRST_DEATH: [&[u8]; 3] = [b"x-first-death-exchange", b"x-first-death-queue", b"x-first-death-reason"];
const LAST_DEATH: [&[u8]; 3] = [b"x-last-death-exchange", b"x-last-death-queue", b"x-last-death-reason"];

/// Why a message leaves its queue without being acknowledged.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Death {
    /// A consumer turned it down, and did not ask for it to be requeued.
    Rejected,
    /// Its time to live ran out.
    Expired,
    /// The queue was at a length limit.
    MaxLen,
}

impl Death {
    fn reason(self) -> &'static [u8] {
        match self {
            Death::Rejected => b"rejected",
            Death::Expired => b"expired",
            Death::MaxLen => b"maxlen",
        }
    }
}

/// A message on its way to a dead-letter exchange.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct DeadLetter {
    /// Its new exchange, key and properties, encoded.
    pub metadata: Vec<u8>,
    /// The queues that it reaches, each once.
    pub queues: Vec<QueueId>,
    /// Whether its properties have a `BCC` header, which consumers must not see. The message need not have had one.
    pub has_bcc: bool,
}

impl Tables {
    /// Records a death in the queue `queue_name`, and routes the message on, except round a cycle with no rejection.
    ///
    /// `has_died` says that `message` came from this function. Otherwise any deaths in its headers are the
    /// publisher's, and are replaced.
    #[expect(clippy::too_many_arguments)]
    pub fn dead_letter(
        &mut self,
        vhost: VhostId,
        queue_name: &str,
        to: &DeadLettering,
        death: Death,
        unix_seconds: u64,
        message: Metadata<'_>,
        has_died: bool,
    ) -> DeadLetter {
        let parsed = Message::queued(message);
        let event = Event { queue: queue_name.as_bytes(), death, unix_seconds, metadata: message, message: parsed };
        let mut headers = event.other_headers(has_died, to.routing_key.is_some());
        let others_len = message.properties.len() - parsed.headers.len() + headers.len();
        let room = (MAX_PROPERTIES_BYTES + DEATH_ALLOWANCE_BYTES).saturating_sub(others_len + FRAMING_BYTES);
        let mut history = if has_died { History::read(parsed.headers) } else { History::default() };
        history.record(&event, room);
        let mut cycle = Vec::from_iter(history.queues_since_rejection().flat_map(|name| self.queue_named(vhost, name)));
        cycle.sort_unstable();
        history.trim(room);
        history.write(&mut headers);

        let properties = properties::for_dead_letter(message.properties, &headers);
        let key = to.routing_key.as_deref().map_or(message.key, str::as_bytes);
        let metadata = Metadata { exchange: to.exchange.as_bytes(), key, properties: &properties };
        let letter = Message::queued(metadata);
        let reached = if history.forgotten < MAX_FORGOTTEN { self.reach(vhost, &to.exchange, &letter) } else { &[] };
        let queues = reached.iter().copied().filter(|queue| cycle.binary_search(queue).is_err()).collect();
        DeadLetter { metadata: metadata.to_vec(), queues, has_bcc: letter.has_bcc }
    }
}

/// One death of one message.
struct Event<'a> {
    queue: &'a [u8],
    death: Death,
    unix_seconds: u64,
    metadata: Metadata<'a>,
    message: Message<'a>,
}

impl Event<'_> {
    /// The new headers, but for those that [`History`] writes.
    fn other_headers(&self, has_died: bool, has_new_key: bool) -> Vec<u8> {
        let is_replaced = |field: &RawField<'_>| match field.key {
            X_DEATH => true,
            BCC => has_new_key || is_forgotten_count(field),
            key => LAST_DEATH.contains(&key) || !has_died && FIRST_DEATH.contains(&key),
        };
        let mut headers = Vec::with_capacity(self.message.headers.len() + 512);
        for field in table::fields(self.message.headers).filter(|field| !is_replaced(field)) {
            headers.extend_from_slice(field.encoded);
        }
        if has_new_key && table::fields(self.message.headers).any(|field| field.key == CC) {
            headers.extend_from_slice(COPIES_SPENT);
        }
        for keys in (!has_died).then_some(FIRST_DEATH).into_iter().chain([LAST_DEATH]) {
            for (key, value) in keys.into_iter().zip([self.metadata.exchange, self.queue, self.death.reason()]) {
                text(value).write_field(key, &mut headers);
            }
        }
        headers
    }

    /// Its entry in `x-death`, with as many of the `CC` keys as fit in `room`.
    fn entry(&self, room: usize) -> Vec<u8> {
        const KEYS: &[u8] = b"routing-keys";
        let mut entry = Vec::with_capacity(256);
        if let Some(ms) = properties::expiration_ms(self.metadata.properties) {
            text(ms.to_string().as_bytes()).write_field(b"original-expiration", &mut entry);
        }
        write_number(b'l', 1, b"count", &mut entry);
        text(self.death.reason()).write_field(b"reason", &mut entry);
        text(self.queue).write_field(b"queue", &mut entry);
        write_number(b'T', self.unix_seconds, b"time", &mut entry);
        text(self.metadata.exchange).write_field(b"exchange", &mut entry);
        let room = room.saturating_sub(ITEM_BYTES + entry.len() + 1 + KEYS.len() + ITEM_BYTES);
        let mut keys = Vec::new();
        for key in self.message.visible_keys() {
            if keys.len() + ITEM_BYTES + key.len() <= room {
                text(key).write_item(&mut keys);
            }
        }
        RawValue { tag: b'A', bytes: &keys }.write_field(KEYS, &mut entry);
        entry
    }
}

/// A message's deaths.
#[derive(Default)]
struct History<'a> {
    /// An encoded table for each queue and reason, the most recent first.
    entries: Vec<Cow<'a, [u8]>>,
    /// How many were trimmed since the last rejection.
    forgotten: u64,
}

impl<'a> History<'a> {
    fn read(headers: &'a [u8]) -> History<'a> {
        let entries = find(headers, X_DEATH).into_iter().flat_map(RawValue::items).map(|entry| entry.bytes.into());
        let forgotten = table::fields(headers).find(is_forgotten_count).map_or(0, |field| number(field.value));
        History { entries: entries.collect(), forgotten }
    }

    /// A death that has happened before keeps its first time and keys.
    fn record(&mut self, event: &Event<'_>, room: usize) {
        let is_same =
            |entry: &[u8]| text_of(entry, b"queue") == event.queue && text_of(entry, b"reason") == event.death.reason();
        let earlier = self.entries.iter().position(|entry| is_same(entry)).map(|place| self.entries.remove(place));
        let count = earlier.as_deref().and_then(|entry| find(entry, b"count")).map_or(0, number);
        let entry =
            earlier.filter(|entry| ITEM_BYTES + entry.len() <= room).unwrap_or_else(|| event.entry(room).into());
        let mut counted = Vec::with_capacity(entry.len());
        for field in table::fields(&entry) {
            match field.key {
                b"count" => write_number(b'l', count + 1, field.key, &mut counted),
                _ => counted.extend_from_slice(field.encoded),
            }
        }
        self.entries.insert(0, counted.into());
        if event.death == Death::Rejected {
            self.forgotten = 0;
        }
    }

    fn queues_since_rejection(&self) -> impl Iterator<Item = &[u8]> {
        let automatic = self.entries.iter().take_while(|entry| text_of(entry, b"reason") != Death::Rejected.reason());
        automatic.map(|entry| text_of(entry, b"queue"))
    }

    /// Drops the oldest entries until the rest fit in `room`.
    fn trim(&mut self, room: usize) {
        let mut bytes = 0;
        let fitting = self.entries.iter().take_while(|entry| {
            bytes += ITEM_BYTES + entry.len();
            bytes <= room
        });
        let kept = fitting.count();
        if kept < self.entries.len() {
            self.forgotten += self.queues_since_rejection().count().saturating_sub(kept) as u64;
            self.entries.truncate(kept);
        }
    }

    fn write(&self, headers: &mut Vec<u8>) {
        let mut items = Vec::new();
        self.entries.iter().for_each(|entry| RawValue { tag: b'F', bytes: entry }.write_item(&mut items));
        RawValue { tag: b'A', bytes: &items }.write_field(X_DEATH, headers);
        if self.forgotten > 0 {
            write_number(b'l', self.forgotten, BCC, headers);
        }
    }
}

fn is_forgotten_count(field: &RawField<'_>) -> bool {
    field.key == BCC && field.value.tag == b'l'
}

fn find<'a>(table: &'a [u8], key: &[u8]) -> Option<RawValue<'a>> {
    table::fields(table).find(|field| field.key == key).map(|field| field.value)
}

fn text_of<'a>(table: &'a [u8], key: &[u8]) -> &'a [u8] {
    find(table, key).map_or(&[], |value| value.bytes)
}

fn number(value: RawValue<'_>) -> u64 {
    value.decode().as_integer().map_or(0, i64::unsigned_abs)
}

fn text(bytes: &[u8]) -> RawValue<'_> {
    RawValue { tag: b'S', bytes }
}

fn write_number(tag: u8, number: u64, key: &[u8], table: &mut Vec<u8>) {
    RawValue { tag, bytes: &number.to_be_bytes() }.write_field(key, table);
}
