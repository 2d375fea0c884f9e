//! One file to which every client appends what it does. It outlives them, and puts their steps in one order.

use crate::body::MessageId;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

/// It divides a page, and a kill cuts a write only between pages.
const ENTRY_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Event {
    /// The publisher is about to commit the messages up to this one.
    Committing(u32),
    Committed(u32),
    /// All up to this one are confirmed, but for those in doubt.
    Confirmed(u32),
    /// The daemon died before it confirmed this one.
    InDoubt(u32),
    Received(MessageId),
    Redelivered(MessageId),
    ReadLoan,
    Torn,
    /// The consumer is about to acknowledge or reject it.
    Settling(MessageId),
    Settled(MessageId),
    Reached(crate::doom::Point),
}

#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Entry {
    pub client: u32,
    pub event: Event,
}
const _: () = assert!(size_of::<ArchivedEntry>() == ENTRY_BYTES);

/// A client's end. It is the process's standard input, so it needs no path.
pub struct Journal {
    file: File,
    client: u32,
}

impl Journal {
    pub fn inherited(client: u32) -> Journal {
        Journal { file: std::io::stdin().as_fd().try_clone_to_owned().unwrap().into(), client }
    }

    pub fn note(&self, events: impl IntoIterator<Item = Event>) {
        let append = |bytes, event| {
            rkyv::api::high::to_bytes_in::<_, rkyv::rancor::Panic>(&Entry { client: self.client, event }, bytes)
                .unwrap()
        };
        (&self.file).write_all(&events.into_iter().fold(Vec::new(), append)).unwrap();
    }
}

/// The entries that have come since `file` was last read.
pub fn read_on(file: &mut File) -> Vec<Entry> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    let decode = |entry| rkyv::from_bytes::<Entry, rkyv::rancor::Panic>(entry).unwrap();
    bytes.chunks(ENTRY_BYTES).map(decode).collect()
}
