mod catalog;
mod damage;
mod histories;
mod promises;

use super::*;
use ringway_ipc::shm::frame::{Header, Run, kind};
use std::collections::BTreeMap;
use std::ops::Range;

const LOG: LogId = LogId { queue: 1, priority: 0 };

#[derive(Clone, PartialEq, Debug, Default)]
struct Message {
    durable: bool,
    deadline: u64,
    route: u32,
    flags: u8,
    names: Option<(String, String)>,
    metadata: Vec<u8>,
    body: Vec<u8>,
}

impl Message {
    /// A message whose body tells its number.
    fn numbered(sequence: u64, durable: bool, len: usize) -> Message {
        let body = sequence.to_le_bytes().into_iter().cycle().take(len).collect();
        Message { durable, deadline: u64::MAX, metadata: b"\0\x01k".to_vec(), body, ..Message::default() }
    }

    fn header(&self) -> Header {
        Header::new(kind::MESSAGE, self.route, self.flags, self.metadata.len(), self.body.len())
    }
}

type Messages = BTreeMap<u64, Message>;

/// Appends messages that differ only in their bodies as one run, with `gap` bytes between those.
fn append_run(client: &mut Client, log: LogId, sequence: u64, messages: &[Message], gap: usize) {
    let bodies = Vec::from_iter(messages.iter().map(|message| &message.body[..])).join(&vec![0xee; gap][..]);
    let first = &messages[0];
    let (header, step) = (first.header(), first.body.len() + gap);
    let run = Run { header, metadata: &first.metadata, bodies: bodies[..].into(), step, count: messages.len() };
    let names = first.names.as_ref().map(|(exchange, key)| (&exchange[..], &key[..]));
    client.append(log, Record { sequence, deadline: first.deadline, durable: first.durable, run, names });
}

fn unpack(loaded: &Loaded) -> Vec<(u64, Message)> {
    let messages = |Record { sequence, deadline, durable, run, names }: Record| {
        let names = names.map(|(exchange, key)| (exchange.into(), key.into()));
        let (route, flags, metadata) = (run.header.route(), run.header.flags(), run.metadata.to_vec());
        let blank = Message { durable, deadline, route, flags, names, metadata, body: Vec::new() };
        Vec::from_iter((0..run.count).map(|index| {
            let mut message = blank.clone();
            run.body(index).append_to(&mut message.body);
            (sequence + index as u64, message)
        }))
    };
    loaded.records().flat_map(messages).collect()
}

fn quiet() -> Callback {
    Box::new(|| {})
}

/// A store with one client, turned by the test.
struct Rig {
    store: Store,
    client: Client,
    catalog: Catalog,
    entries: Vec<CatalogEntry>,
    recovered: Vec<Recovered>,
}

impl Rig {
    fn finish(mut opening: Opening, keep: impl Fn(u64) -> bool) -> Result<Rig> {
        let (catalog, entries) = opening.catalog()?;
        let (store, mut clients, recovered) = opening.finish(keep, vec![quiet()], quiet())?;
        Ok(Rig { store, client: clients.remove(0), catalog, entries, recovered })
    }

    fn tiny(disk: &SimulatedDisk) -> Rig {
        Rig::finish(Opening::new(disk.clone(), 0).unwrap().tiny(), |_| true).unwrap()
    }

    fn normal(disk: impl Disk) -> Rig {
        Rig::finish(Opening::new(disk, 0).unwrap(), |_| true).unwrap()
    }

    fn append(&mut self, log: LogId, sequences: impl IntoIterator<Item = u64>, durable: bool, len: usize) {
        for sequence in sequences {
            append_run(&mut self.client, log, sequence, &[Message::numbered(sequence, durable, len)], 0);
        }
    }

    fn run(&mut self) {
        self.client.submit();
        while self.store.turn() {}
    }

    fn settle(&mut self, log: LogId, sequences: Range<u64>) {
        self.client.settle(log, sequences);
        self.run();
    }

    fn is_synced(&self) -> bool {
        self.client.status().synced(0) == self.client.status().submitted(0)
    }

    fn load_all(&mut self, log: LogId) -> Messages {
        self.client.load(log, 0, 0, usize::MAX);
        self.run();
        unpack(&self.client.take_loaded().unwrap()).into_iter().collect()
    }
}

fn numbered(sequences: impl IntoIterator<Item = u64>, durable: bool, len: usize) -> Messages {
    sequences.into_iter().map(|sequence| (sequence, Message::numbered(sequence, durable, len))).collect()
}

fn segments(disk: &impl Disk) -> Vec<String> {
    let mut names = Vec::from_iter(disk.list().unwrap().iter().filter_map(|name| segment::SegmentName::parse(name)));
    names.sort();
    names.iter().map(ToString::to_string).collect()
}
