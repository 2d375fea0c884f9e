//! A message as the model knows it, and its bytes.

use super::plan::{EXCHANGES, KEYS, known, queue_named};
use crate::queue::Parcel;
use crate::routing::Death;
use crate::topology::DeadLettering;
use ringway_ipc::shm::frame::flag;
use ringway_ipc::{Properties, Value};

/// A body starts with its id.
pub const MIN_BODY_BYTES: usize = size_of::<u32>();

#[derive(Clone, PartialEq, Eq, Debug)]
pub struct Letter {
    /// Counts all that was published in a run. A dead letter keeps it.
    pub id: u32,
    pub len: usize,
    pub exchange: &'static str,
    pub key: &'static str,
    pub persistent: bool,
    pub priority: Option<u8>,
    pub ttl_ms: Option<u64>,
    /// Its `x-death`, the latest first: where, why and how often.
    pub deaths: Vec<(usize, Death, i64)>,
}

fn read_death(entry: &Value) -> Option<(usize, Death, i64)> {
    let Value::Table(entry) = entry else { return None };
    let death = match entry.get("reason")?.as_str()? {
        "rejected" => Death::Rejected,
        "expired" => Death::Expired,
        "maxlen" => Death::MaxLen,
        _ => return None,
    };
    Some((queue_named(entry.get("queue")?.as_str()?), death, entry.get("count")?.as_integer()?))
}

impl Letter {
    pub fn body(&self) -> Vec<u8> {
        let mut body = self.id.to_le_bytes().repeat(self.len.div_ceil(MIN_BODY_BYTES));
        body.truncate(self.len);
        body
    }

    pub fn properties(&self) -> Vec<u8> {
        let expiration = self.ttl_ms.map(|ms| ms.to_string());
        Properties { priority: self.priority, expiration, ..Properties::default() }.encode().unwrap()
    }

    /// The messages of `parcel`, whose bodies must be whole.
    pub fn read(parcel: Parcel<'_>) -> impl Iterator<Item = Letter> {
        let metadata = parcel.visible_metadata();
        let properties = Properties::decode(metadata.properties).expect("malformed properties");
        let deaths = match properties.headers.and_then(|headers| headers.get("x-death")) {
            Some(Value::Array(entries)) => entries.iter().map(|entry| read_death(entry).unwrap()).collect(),
            _ => Vec::new(),
        };
        (0..parcel.count()).map(move |index| {
            let mut body = Vec::new();
            parcel.run.body(index).append_to(&mut body);
            let letter = Letter {
                id: u32::from_le_bytes(*body.first_chunk().expect("a body is cut short")),
                len: body.len(),
                exchange: known(&EXCHANGES, metadata.exchange),
                key: known(&KEYS, metadata.key),
                persistent: parcel.has(flag::PERSISTENT),
                priority: properties.priority,
                ttl_ms: properties.expiration.as_ref().map(|text| text.parse().unwrap()),
                deaths: deaths.clone(),
            };
            assert!(body == letter.body(), "the body of {letter:?} is damaged");
            letter
        })
    }

    /// What it becomes by dying in `queue`.
    pub fn dead(&self, queue: usize, death: Death, to: &DeadLettering) -> Letter {
        let (same, mut deaths): (Vec<_>, _) =
            self.deaths.iter().copied().partition(|&(place, cause, _)| (place, cause) == (queue, death));
        deaths.insert(0, (queue, death, same.first().map_or(1, |&(.., count)| count + 1)));
        let key = to.routing_key.as_ref().map_or(self.key, |key| known(&KEYS, key.as_bytes()));
        Letter { exchange: known(&EXCHANGES, to.exchange.as_bytes()), key, ttl_ms: None, deaths, ..*self }
    }

    /// Whether going to `queue` would close a cycle that no rejection is part of.
    pub fn would_cycle(&self, queue: usize) -> bool {
        self.deaths.iter().take_while(|&&(_, death, _)| death != Death::Rejected).any(|&(place, ..)| place == queue)
    }
}
