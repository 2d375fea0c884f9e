//! The topology of a run and the messages that fit it, both drawn from a fixed seed.
//!
//! The keyed workloads imitate market data: `region.venue.symbol.kind.account`. Four bindings share
//! each symbol and lead to the same group of queues, so a message may match several bindings but
//! reaches exactly one group. Six patterns in ten have a wildcard, and one in ten starts with `#`.

use anyhow::Result;
use foldhash::HashSet;
use ringway_ipc::{Binding, Connection, ExchangeType, Properties, Table};
use serde::{Deserialize, Serialize};

pub const EXCHANGE: &str = "bench";
/// Direct, topic and headers traffic is spread over this many groups of queues.
const KEYED_GROUPS: usize = 8;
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
}

/// One of the messages that the publisher picks from.
pub struct Sample {
    pub key: Box<str>,
    pub encoded_properties: Box<[u8]>,
    pub group: usize,
}

/// The five fields, drawn at random but for the symbol.
fn fields(binding: usize, random: &mut fastrand::Rng) -> [String; 5] {
    let region = ["emea", "amer", "apac", "latam"][random.usize(..4)];
    let kind = ["trade", "quote", "book", "status", "auction", "imbalance"][random.usize(..6)];
    let symbol = format!("SYM{}", binding / BINDINGS_PER_SYMBOL);
    [region.into(), format!("venue{}", random.usize(..16)), symbol, kind.into(), format!("a{}", random.usize(..1000))]
}

impl Traffic {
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
            _ => KEYED_GROUPS.min(self.bindings.div_ceil(BINDINGS_PER_SYMBOL)),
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
        (fields(index, &mut fastrand::Rng::with_seed(index as u64)), shape)
    }

    pub fn declare(&self, connection: &Connection) -> Result<()> {
        let queues = self.queues();
        connection.declare_exchange((EXCHANGE, self.kind()))?;
        queues.iter().try_for_each(|queue| connection.declare_queue(queue).map(drop))?;
        for index in 0..if self.kind() == ExchangeType::Fanout { 1 } else { self.bindings } {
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
            for queue in &queues[self.group(index) * self.fanout..][..self.fanout] {
                connection.bind(Binding::to_queue(EXCHANGE, queue, &key).with_arguments(arguments.clone()))?;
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
            let ((fixed, shape), mut fields) = (self.binding(index), fields(index, &mut random));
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
