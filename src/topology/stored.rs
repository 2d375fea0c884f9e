//! The durable part of the topology, as the entries of a map from bytes to bytes. There is no I/O here.
//!
//! ```text
//! key                                                     value, after its format byte
//! 1  vhost
//! 2  identity, in JSON                                    the record, in JSON
//! 3  vhost, name                                          flags, type, arguments
//! 4  vhost, name                                          flags, store id (u64, little-endian), arguments
//! 5  vhost, source, "q" or "e", target, key, arguments
//! ```
//!
//! Names follow a length byte. JSON and arguments, which are an AMQP table, run to the end. In order of key, an entry
//! comes after all that it depends on. Every later release must read this: change it only under a new format byte.

use super::definitions::{RecordKey, Records};
use super::queues::QueueNode;
use super::{Edge, ExchangeId, QueueId, Result, Target, Topology, VhostId};
use crate::settings::Limits;
use ringway_ipc::{Binding, Exchange, Limit, Queue, Refusal, Table};
use std::sync::Arc;

const FORMAT: u8 = 1;

const VHOST: u8 = 1;
const RECORD: u8 = 2;
const EXCHANGE: u8 = 3;
const QUEUE: u8 = 4;
const BINDING: u8 = 5;

const AUTO_DELETE: u8 = 1;
const INTERNAL: u8 = 2;

/// A key, with the value to put under it, or `None` to delete it.
pub type Edit = (Vec<u8>, Option<Vec<u8>>);

/// The edits that have not been taken.
#[derive(Clone, Default)]
pub(super) struct Journal {
    edits: Vec<Edit>,
    /// Added after `edits`. They are encoded late, so that a large import has freed its text by then.
    new_bindings: Vec<Arc<Edge>>,
}

/// Whether something has just been added, or is about to be removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    Added,
    Removed,
}

impl Topology {
    /// The edits since the last call, to be applied in order. They pile up until they are taken.
    pub fn take_edits(&mut self) -> Vec<Edit> {
        self.encode_new_bindings();
        std::mem::take(&mut self.journal.edits)
    }

    /// The topology that edits have left in a map, from its `entries` in order of key.
    ///
    /// The changes that build it are waiting to be taken. If it is over a limit, it is refused whole.
    pub fn restore(limits: Limits, entries: Vec<(Vec<u8>, Vec<u8>)>) -> Result<Topology> {
        const ANY: usize = usize::MAX;
        let mut topology =
            Topology::new(Limits { max_vhosts: ANY, max_exchanges: ANY, max_queues: ANY, max_bindings: ANY, ..limits });
        for (key, value) in entries {
            topology.restore_entry(&key, &value).map_err(|cause| {
                Refusal::Invalid(format!(
                    "cannot read the stored entry \"{}\" ({cause}): run the release of Ringway that wrote it, or \
                     use another data directory",
                    key[..key.len().min(256)].escape_ascii()
                ))
            })?;
            topology.journal = Journal::default();
        }
        for vhost in Vec::from_iter(topology.vhost_ids.values().copied()) {
            topology.apply_policies(vhost)?;
        }
        for (what, count, limit, flag) in [
            ("virtual hosts", topology.vhosts.len(), limits.max_vhosts, "--max-vhosts"),
            ("exchanges", topology.declared_exchange_count(), limits.max_exchanges, "--max-exchanges"),
            ("queues", topology.queues.len(), limits.max_queues, "--max-queues"),
            ("bindings", topology.binding_count, limits.max_bindings, "--max-bindings"),
        ] {
            Limit::check(&format!("the number of stored {what}"), count, limit, flag)?;
        }
        Ok(Topology { limits, ..topology })
    }

    fn restore_entry(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let (mut key, mut value) = (Fields(key), Fields(value));
        let ([kind], [format]) = (key.fixed()?, value.fixed()?);
        if format != FORMAT || !(VHOST..=BINDING).contains(&kind) {
            return Err(Refusal::Invalid(format!("this release does not know kind {kind} in format {format}")));
        }
        match kind {
            VHOST => return self.declare_vhost(key.name()?),
            RECORD => return self.restore_record(key.0, value.0),
            _ => {}
        }
        let (vhost, name) = (self.vhost_id(key.name()?)?, key.name()?);
        match kind {
            EXCHANGE => {
                let ([flags], exchange) = (value.fixed()?, Exchange::new(name, value.name()?.parse()?));
                let (auto_delete, internal) = (flags & AUTO_DELETE != 0, flags & INTERNAL != 0);
                self.declare_exchange(vhost, Exchange { auto_delete, internal, arguments: value.table()?, ..exchange })
            }
            QUEUE => {
                let ([flags], store_id) = (value.fixed()?, u64::from_le_bytes(value.fixed()?));
                let queue = Queue { auto_delete: flags & AUTO_DELETE != 0, arguments: value.table()?, ..name.into() };
                let node = self.plan_queue(vhost, queue)?;
                self.add_queue(QueueNode { store_id, ..node });
                Ok(())
            }
            _ => {
                let binding = match key.name()? {
                    "q" => Binding::to_queue(name, key.name()?, key.name()?),
                    "e" => Binding::to_exchange(name, key.name()?, key.name()?),
                    _ => return Err(malformed()),
                };
                self.ensure_binding(vhost, &binding.with_arguments(key.table()?), None)
            }
        }
    }

    pub(super) fn store_vhost(&mut self, id: VhostId, event: Event) {
        self.edit(encode(&[VHOST], &[&self.vhost(id).name], &[]), event, vec![FORMAT]);
    }

    /// Stores how the records differ from `earlier` ones.
    pub(super) fn store_records(&mut self, earlier: &Records) {
        for (identity, record) in self.records.encode_changes(earlier) {
            self.edit(encode(&[RECORD], &[], &identity), Event::Added, encode(&[FORMAT], &[], &record));
        }
    }

    /// Drops the records that `is_doomed` picks.
    pub(super) fn forget_records(&mut self, is_doomed: impl Fn(&RecordKey) -> bool) {
        for identity in self.records.forget(is_doomed) {
            self.edit(encode(&[RECORD], &[], &identity), Event::Removed, Vec::new());
        }
    }

    pub(super) fn store_exchange(&mut self, id: ExchangeId, event: Event) {
        let node = self.exchange_node(id);
        let Exchange { name, kind, durable, auto_delete, internal, arguments } = &node.declared;
        // Predeclared exchanges come with their virtual host.
        if *durable && !super::is_predeclared(name) {
            let flags = (u8::from(*auto_delete) * AUTO_DELETE) | (u8::from(*internal) * INTERNAL);
            let value = encode(&[FORMAT, flags], &[kind.as_str()], arguments.encoded());
            self.edit(encode(&[EXCHANGE], &[&self.vhost(node.vhost).name, name], &[]), event, value);
        }
    }

    pub(super) fn store_queue(&mut self, id: QueueId, event: Event) {
        let QueueNode { vhost, declared, store_id, .. } = self.queue_node(id);
        if declared.durable {
            let start = [FORMAT, u8::from(declared.auto_delete) * AUTO_DELETE];
            let value = [&start[..], &store_id.to_le_bytes(), declared.arguments.encoded()].concat();
            self.edit(encode(&[QUEUE], &[&self.vhost(*vhost).name, &declared.name], &[]), event, value);
        }
    }

    pub(super) fn store_binding(&mut self, edge: &Arc<Edge>, event: Event) {
        if !self.exchange_node(edge.source).declared.durable || !self.target_of(edge).2 {
            return;
        }
        match event {
            Event::Added => self.journal.new_bindings.push(edge.clone()),
            Event::Removed => self.edit(self.binding_key(edge), event, Vec::new()),
        }
    }

    /// The type of a binding's target, its name, and whether it is durable.
    fn target_of(&self, edge: &Edge) -> (&str, &str, bool) {
        match edge.target {
            Target::Queue(id) => {
                let Queue { name, durable, .. } = &self.queue_node(id).declared;
                ("q", name, *durable)
            }
            Target::Exchange(id) => {
                let Exchange { name, durable, .. } = &self.exchange_node(id).declared;
                ("e", name, *durable)
            }
        }
    }

    fn binding_key(&self, edge: &Edge) -> Vec<u8> {
        let (source, (kind, target, _)) = (self.exchange_node(edge.source), self.target_of(edge));
        let names = [&self.vhost(source.vhost).name, &source.declared.name, kind, target, &edge.key];
        encode(&[BINDING], &names, edge.arguments.encoded())
    }

    fn edit(&mut self, key: Vec<u8>, event: Event, value: Vec<u8>) {
        self.encode_new_bindings();
        self.journal.edits.push((key, (event == Event::Added).then_some(value)));
    }

    /// Their ends still exist, as removing a binding is an edit, and so comes through here first.
    fn encode_new_bindings(&mut self) {
        self.journal.edits.reserve(self.journal.new_bindings.len());
        for edge in std::mem::take(&mut self.journal.new_bindings) {
            self.journal.edits.push((self.binding_key(&edge), Some(vec![FORMAT])));
        }
    }
}

fn encode(start: &[u8], names: &[&str], rest: &[u8]) -> Vec<u8> {
    let names_len = names.iter().map(|name| 1 + name.len()).sum::<usize>();
    let mut bytes = Vec::with_capacity(start.len() + names_len + rest.len());
    bytes.extend_from_slice(start);
    for name in names {
        bytes.push(name.len().try_into().expect("a name's length was checked when it was declared"));
        bytes.extend_from_slice(name.as_bytes());
    }
    bytes.extend_from_slice(rest);
    bytes
}

/// What is left to read of a key or a value.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let field;
        (field, self.0) = self.0.split_first_chunk().ok_or_else(malformed)?;
        Ok(*field)
    }

    fn name(&mut self) -> Result<&'a str> {
        let [len] = self.fixed()?;
        let name = self.0.split_off(..usize::from(len)).ok_or_else(malformed)?;
        str::from_utf8(name).map_err(|_| malformed())
    }

    fn table(self) -> Result<Table> {
        Table::from_encoded(self.0).ok_or_else(malformed)
    }
}

pub(super) fn malformed() -> Refusal {
    Refusal::Invalid("it is malformed".into())
}
