//! Matching for all headers exchanges.
//!
//! Each *condition* that a binding sets, "this header is present" or "it has this value", gets a
//! label. An `all` binding is the path of its labels in ascending order, and an `any` binding is a
//! path of one step for each. A message lists the conditions that it meets, and visits just the
//! subsets of them that are in the trie. Bindings that share nothing with it cost nothing.

#[cfg(test)]
mod tests;

use super::byte_map::Key;
use super::interner::Interner;
use super::targets::{Targets, Union};
use super::trie::{Label, NodeId, ROOT, Trie};
use crate::topology::{Edge, ExchangeId};
use ringway_ipc::properties::BCC;
use ringway_ipc::table::{self, RawField, RawValue};
use ringway_ipc::{Table, Value};
use std::cmp::Reverse;

/// What a binding's arguments ask of a message.
pub struct Rule<'a> {
    /// Whether one condition is enough.
    pub any: bool,
    pub conditions: Vec<RawField<'a>>,
}

impl<'a> Rule<'a> {
    pub fn new(arguments: &'a Table) -> Rule<'a> {
        let mode = arguments.get("x-match");
        let mode = mode.as_ref().and_then(Value::as_str).unwrap_or("all");
        let counts = |key: &[u8]| if mode.ends_with("-with-x") { key != b"x-match" } else { !key.starts_with(b"x-") };
        let conditions = table::fields(arguments.encoded()).filter(|field| counts(field.key)).collect();
        Rule { any: mode.starts_with("any"), conditions }
    }
}

/// Whether a binding's value asks only that the header be there.
pub fn asks_presence(value: RawValue<'_>) -> bool {
    value.tag == b'V'
}

/// The headers that bindings can see.
pub fn visible(headers: &[u8]) -> impl Iterator<Item = RawField<'_>> {
    table::fields(headers).filter(|field| field.key != BCC)
}

/// Whose value it is. RabbitMQ reads a message's timestamps as milliseconds, but not a binding's.
#[derive(Clone, Copy)]
pub enum Side {
    Binding,
    Message,
}

/// Appends a form of `value` that is the same for just the values that match each other.
pub fn push_canonical(value: RawValue<'_>, side: Side, out: &mut Vec<u8>) {
    let mut push = |tag: u8, bytes: &[u8]| {
        out.push(tag);
        out.extend_from_slice(bytes);
    };
    // Adding zero makes -0.0 into 0.0.
    let float = |number: f64| (number + 0.0).to_le_bytes();
    match value.tag {
        b'S' | b'x' => push(b'S', value.bytes),
        b'A' | b'F' if value.bytes.is_empty() => push(b'A', &[]),
        b'A' | b'F' | b'D' => push(value.tag, value.bytes),
        _ => match value.decode() {
            Value::Bool(truth) => push(b't', &[truth.into()]),
            Value::F32(number) => push(b'd', &float(number.into())),
            Value::F64(number) => push(b'd', &float(number)),
            Value::Timestamp(seconds) => {
                let number = i128::from(seconds) * if matches!(side, Side::Message) { 1000 } else { 1 };
                match i64::try_from(number) {
                    Ok(number) => push(b'l', &number.to_le_bytes()),
                    Err(_) => push(b'T', &number.to_le_bytes()),
                }
            }
            other => match other.as_integer() {
                Some(number) => push(b'l', &number.to_le_bytes()),
                None => push(value.tag, value.bytes),
            },
        },
    }
}

/// The key under which "the header with id `name` has `value`" is interned.
fn value_key<'a>(name: u32, value: RawValue<'_>, side: Side, buffer: &'a mut Vec<u8>) -> Key<'a> {
    buffer.clear();
    buffer.extend_from_slice(&name.to_le_bytes());
    push_canonical(value, side, buffer);
    buffer[..].into()
}

fn presence_label(name: u32) -> Label {
    2 * name
}

fn value_label(value: u32) -> Label {
    2 * value + 1
}

/// A message's header whose name some binding mentions.
struct Mentioned {
    name: u32,
    position: usize,
    value: Option<u32>,
}

#[derive(Default)]
pub struct HeadersIndex {
    names: Interner,
    values: Interner,
    trie: Trie<()>,
    // Scratch space.
    buffer: Vec<u8>,
    mentioned: Vec<Mentioned>,
    met: Vec<Label>,
    /// Each with the index in `met` from which its children's labels can come.
    reached: Vec<(NodeId, usize)>,
    union: Union,
}

impl HeadersIndex {
    pub fn bind(&mut self, edge: &Edge) {
        for path in self.paths(edge, Interner::acquire) {
            self.trie.add(&path, edge.target);
        }
    }

    pub fn unbind(&mut self, edge: &Edge) {
        for path in self.paths(edge, Interner::release) {
            self.trie.remove(&path, edge.target);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.trie.is_empty()
    }

    fn paths(&mut self, edge: &Edge, id_of: fn(&mut Interner, Key<'_>) -> u32) -> Vec<Vec<Label>> {
        let rule = Rule::new(&edge.arguments);
        let mut labels = Vec::from_iter(rule.conditions.iter().map(|condition| {
            let name = id_of(&mut self.names, condition.key.into());
            if asks_presence(condition.value) {
                return presence_label(name);
            }
            value_label(id_of(&mut self.values, value_key(name, condition.value, Side::Binding, &mut self.buffer)))
        }));
        labels.sort_unstable();
        labels.dedup();
        if rule.any {
            labels.into_iter().map(|label| vec![edge.source.0, label]).collect()
        } else {
            vec![[&[edge.source.0], &labels[..]].concat()]
        }
    }

    pub fn targets(&mut self, exchange: ExchangeId, headers: &[u8]) -> Targets<'_> {
        let Some(top) = self.trie.child(ROOT, exchange.0) else { return Targets::default() };
        self.list_conditions_met(headers);
        self.reached.clear();
        self.reached.push((top, 0));
        let mut visited = 0;
        while let Some(&(node, first)) = self.reached.get(visited) {
            visited += 1;
            let children =
                (first..self.met.len()).filter_map(|at| Some((self.trie.child(node, self.met[at])?, at + 1)));
            self.reached.extend(children.take(self.trie[node].children as usize));
        }
        self.union.of(self.reached.iter().map(|&(node, _)| &self.trie[node].targets))
    }

    fn list_conditions_met(&mut self, headers: &[u8]) {
        self.mentioned.clear();
        for (position, header) in visible(headers).enumerate() {
            let Some(name) = self.names.get(header.key.into()) else { continue };
            let value = self.values.get(value_key(name, header.value, Side::Message, &mut self.buffer));
            self.mentioned.push(Mentioned { name, position, value });
        }
        // Of headers with one name, the last counts.
        self.mentioned.sort_unstable_by_key(|header| (header.name, Reverse(header.position)));
        self.mentioned.dedup_by_key(|header| header.name);
        self.met.clear();
        for header in &self.mentioned {
            self.met.push(presence_label(header.name));
            self.met.extend(header.value.map(value_label));
        }
        self.met.sort_unstable();
    }
}
