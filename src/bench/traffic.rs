//! The topology of a run and the messages that fit it, both drawn from a fixed seed.
//!
//! The keyed workloads imitate market data: `region.venue.symbol.kind.account`. Four bindings share
//! each symbol and lead to the same group of queues, so a message may match several bindings but
//! reaches exactly one group. Six patterns in ten have a wildcard, and one in ten starts with `#`.

use anyhow::Result;
use foldhash::HashSet;
use ringway_ipc::{Binding, Connection, ExchangeType, Properties, Queue, Table};
use serde::{Deserialize, Serialize};

pub const EXCHANGE: &str = "bench";
/// Direct, topic and headers traffic is spread over this many groups of queues.
pub const KEYED_GROUPS: usize = 8;
const BINDINGS_PER_SYMBOL: usize = 4;
const FIELDS: [&str; 5] = ["region", "venue", "symbol", "kind", "account"];
/// A headers message has the first four fields.
const HEADER_FIELDS: usize = 4;
/// What a binding says about each field: `=` fixes it, `*` and `#` leave it open, and a space is part of a `#`.
const SHAPES: [&[u8; 5]; 10] =
    [b"# ==*", b"=====", b"**==*", b"=====", b"=*=# ", b"=====", b"===# ", b"*==*=", b"=====", b"**=# "];

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Direct,
    Topic,
    Fanout,
    Headers,
}

/// What the user asked for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Traffic {
    /// `None` is one prepared route.
    pub exchange: Option<Kind>,
    pub bindings: usize,
    pub keys: usize,
    /// The queues in each group.
    pub fanout: usize,
    pub key_bytes: Option<usize>,
    /// The exchanges that come before the one with the bindings.
    pub chain: usize,
    pub most_groups: usize,
    /// Whether the queues are.
    pub durable: bool,
}

/// One of the messages that the publisher picks from.
pub struct Sample {
    pub key: Box<str>,
    pub encoded_properties: Box<[u8]>,
    pub group: usize,
}

/// The five fields, drawn at random but for the symbol.
fn short_fields(binding: usize, random: &mut fastrand::Rng) -> [String; 5] {
    let region = ["emea", "amer", "apac", "latam"][random.usize(..4)];
    let kind = ["trade", "quote", "book", "status", "auction", "imbalance"][random.usize(..6)];
    let symbol = format!("SYM{}", binding / BINDINGS_PER_SYMBOL);
    [region.into(), format!("venue{}", random.usize(..16)), symbol, kind.into(), format!("a{}", random.usize(..1000))]
}

impl Traffic {
    /// The same, for `count` prepared routes. Each leads to a queue of its own while there are enough.
    pub fn of_routes(self, count: usize) -> Traffic {
        let bindings = if self.exchange.is_some() { self.bindings } else { count * BINDINGS_PER_SYMBOL };
        let (exchange, most_groups) = (self.exchange.or(Some(Kind::Direct)), self.most_groups.min(count));
        Traffic { exchange, bindings, keys: count, most_groups, ..self }
    }

    fn fields(&self, binding: usize, random: &mut fastrand::Rng) -> [String; 5] {
        let mut fields = short_fields(binding, random);
        let letters = self.key_bytes.map_or(0, |bytes| bytes - (FIELDS.len() - 1));
        for (index, field) in fields.iter_mut().enumerate() {
            let width = (letters + index) / FIELDS.len();
            field.extend(std::iter::repeat_n('_', width.saturating_sub(field.len())));
        }
        fields
    }

    fn kind(&self) -> ExchangeType {
        match self.exchange {
            Some(Kind::Direct) => ExchangeType::Direct,
            Some(Kind::Topic) => ExchangeType::Topic,
            Some(Kind::Headers) => ExchangeType::Headers,
            Some(Kind::Fanout) | None => ExchangeType::Fanout,
        }
    }

    /// Each message reaches every queue of one group.
    pub fn groups(&self) -> usize {
        match self.kind() {
            ExchangeType::Fanout => 1,
            _ => self.most_groups.min(self.bindings.div_ceil(BINDINGS_PER_SYMBOL)),
        }
    }

    /// The queues' names, group by group.
    pub fn queues(&self) -> Vec<String> {
        (0..self.groups() * self.fanout).map(|index| format!("bench-{index}")).collect()
    }

    fn group(&self, binding: usize) -> usize {
        binding / BINDINGS_PER_SYMBOL % self.groups()
    }

    /// The fields that a binding is made from, and which of them it fixes.
    fn binding(&self, index: usize) -> ([String; 5], &'static [u8; 5]) {
        let shape = if self.kind() == ExchangeType::Direct { b"=====" } else { SHAPES[index % SHAPES.len()] };
        (self.fields(index, &mut fastrand::Rng::with_seed(index as u64)), shape)
    }

    /// The exchange that is this many hops from the publisher's.
    fn hop(hops: usize) -> String {
        if hops == 0 { EXCHANGE.into() } else { format!("{EXCHANGE}-hop-{hops}") }
    }

    fn binding_to(&self, index: usize, queue: &str) -> Result<Binding> {
        let (fields, shape) = self.binding(index);
        let words = fields.iter().zip(shape).filter_map(|(field, rule)| match rule {
            b'=' => Some(field.as_str()),
            b'*' => Some("*"),
            b'#' => Some("#"),
            _ => None,
        });
        let (key, arguments) = match self.kind() {
            ExchangeType::Headers => (String::new(), headers(&fields, shape)?),
            _ => (Vec::from_iter(words).join("."), Table::new()),
        };
        Ok(Binding::to_queue(&Traffic::hop(self.chain), queue, &key).with_arguments(arguments))
    }

    /// One of an endless series of bindings like the others, each for a symbol of its own that no message has.
    pub fn spare_binding(&self, nth: usize, queue: &str) -> Result<Binding> {
        // It passes a whole symbol, and meets every shape.
        let step = 2 * BINDINGS_PER_SYMBOL - 1;
        self.binding_to(self.bindings.next_multiple_of(BINDINGS_PER_SYMBOL) + nth * step, queue)
    }

    pub fn declare(&self, connection: &Connection) -> Result<()> {
        connection.declare_exchange((Traffic::hop(self.chain).as_str(), self.kind()))?;
        for hop in (0..self.chain).rev() {
            // A direct exchange has no binding that passes everything on.
            let kind = if self.kind() == ExchangeType::Direct { ExchangeType::Fanout } else { self.kind() };
            connection.declare_exchange((Traffic::hop(hop).as_str(), kind))?;
            connection.bind(Binding::to_exchange(&Traffic::hop(hop), &Traffic::hop(hop + 1), "#"))?;
        }
        let queues = self.queues();
        for queue in &queues {
            connection.declare_queue(Queue { durable: self.durable, ..Queue::new(queue) })?;
        }
        for index in 0..if self.kind() == ExchangeType::Fanout { 1 } else { self.bindings } {
            for queue in &queues[self.group(index) * self.fanout..][..self.fanout] {
                connection.bind(self.binding_to(index, queue)?)?;
            }
        }
        Ok(())
    }

    /// `keys` messages, all different if the bindings allow that many. Every group has one at least.
    pub fn samples(&self) -> Result<Vec<Sample>> {
        let (mut random, mut seen, mut samples) = (fastrand::Rng::with_seed(0), HashSet::default(), Vec::new());
        for attempt in 0..self.keys.saturating_mul(20).max(self.groups()) {
            let index =
                if attempt < self.groups() { attempt * BINDINGS_PER_SYMBOL } else { random.usize(..self.bindings) };
            let ((fixed, shape), mut fields) = (self.binding(index), self.fields(index, &mut random));
            for ((field, fixed), rule) in fields.iter_mut().zip(fixed).zip(shape) {
                if *rule == b'=' {
                    *field = fixed;
                }
            }
            let (key, properties) = match self.kind() {
                ExchangeType::Headers => {
                    (String::new(), Properties::with_headers(headers(&fields, b"=====")?).encode()?)
                }
                _ => (fields.join("."), Vec::new()),
            };
            if seen.insert((key.clone(), properties.clone())) {
                samples.push(Sample {
                    key: key.into(),
                    encoded_properties: properties.into(),
                    group: self.group(index),
                });
            }
            if samples.len() >= self.keys.max(self.groups()) {
                break;
            }
        }
        Ok(samples)
    }
}

fn headers(fields: &[String; 5], shape: &[u8; 5]) -> ringway_ipc::Result<Table> {
    let mut fixed = (0..HEADER_FIELDS).filter(|&index| shape[index] == b'=');
    fixed.try_fold(Table::new(), |table, index| table.with(FIELDS[index], fields[index].as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padded_keys_have_exactly_the_length_that_was_asked_for() {
        for bytes in [64, 101, 255] {
            let (exchange, key_bytes) = (Some(Kind::Topic), Some(bytes));
            let traffic = Traffic {
                exchange,
                bindings: 99,
                keys: 99,
                fanout: 1,
                key_bytes,
                chain: 0,
                most_groups: 8,
                durable: true,
            };
            assert_eq!(Vec::from_iter(traffic.samples().unwrap().iter().map(|sample| sample.key.len())), [bytes; 99]);
        }
    }
}
