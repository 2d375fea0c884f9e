//! The flags for the topology, and for the processes on either side of it.

use super::flags::count;
use crate::bench::cores::Layout;
use crate::bench::crowd::{Crowd, Routes};
use crate::bench::stage::Address;
use crate::bench::traffic::{KEYED_GROUPS, Kind, Traffic};
use crate::cli::values::{self, Field};
use crate::cli::{Target, definitions, output};
use anyhow::{Context, Result};
use clap::Args;
use serde::{Serialize, Serializer};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

fn path_as_text<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

fn fields_as_map<S: Serializer>(fields: &[Field], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|field| (&field.key, &field.value)))
}

#[derive(Args, Serialize)]
pub struct Shape {
    /// The number of queues that each message reaches
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1000), help_heading = "Routing")]
    fanout: usize,
    /// Send a key or headers with each message, to an exchange of this type [default: one prepared route]
    #[arg(long, value_name = "TYPE", help_heading = "Routing")]
    exchange: Option<Kind>,
    /// The number of that exchange's bindings, which lead to 8 queues
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "exchange", value_parser = count(1..=10_000_000), help_heading = "Routing")]
    bindings: usize,
    /// The number of different keys, or sets of headers, to draw from
    #[arg(long, value_name = "N", default_value_t = 1024, requires = "exchange", value_parser = count(1..=10_000_000), help_heading = "Routing")]
    keys: usize,
    /// Pad the five words of each key, and of each binding, so that a key has this many bytes
    #[arg(long, value_name = "N", requires = "exchange", value_parser = count(64..=255), help_heading = "Routing")]
    key_bytes: Option<usize>,
    /// The exchange-to-exchange bindings that each message crosses first
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=1000), help_heading = "Routing")]
    chain: usize,
    /// Route through this RabbitMQ definitions file, and consume every queue that the messages reach
    #[arg(long, value_name = "FILE", requires = "to", conflicts_with_all = ["exchange", "fanout", "chain", "existing"], help_heading = "Routing")]
    #[serde(serialize_with = "path_as_text")]
    definitions: Option<PathBuf>,
    /// The exchange of that file to publish to
    #[arg(long, value_name = "EXCHANGE", requires = "definitions", help_heading = "Routing")]
    to: Option<String>,
    /// A routing key for that exchange. With several, each message draws one
    #[arg(long, requires = "definitions", help_heading = "Routing")]
    key: Vec<String>,
    /// A header for each message to that exchange
    #[arg(long, value_name = "K=V", requires = "definitions", help_heading = "Routing")]
    #[serde(serialize_with = "fields_as_map")]
    header: Vec<Field>,
    /// The publishing processes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=256), help_heading = "Routing")]
    pub publishers: usize,
    /// The consuming processes, which share out the queues
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=256), help_heading = "Routing")]
    pub consumers: usize,
    /// The definitions are read once, as they may come from a pipe.
    #[arg(skip)]
    #[serde(skip)]
    definitions_text: OnceLock<String>,
}

impl Shape {
    pub fn traffic(&self) -> Traffic {
        let Shape { exchange, bindings, keys, fanout, key_bytes, chain, .. } = *self;
        Traffic { exchange, bindings, keys, fanout, key_bytes, chain, most_groups: KEYED_GROUPS, durable: true }
    }

    /// Whether it takes more than one publisher, one consumer and a generated topology.
    pub fn needs_crowd(&self) -> bool {
        self.publishers > 1 || self.consumers > 1 || self.definitions.is_some()
    }

    pub fn crowd<'a>(&self, routes: Routes, size: usize, layout: &'a Layout, address: &'a Address) -> Crowd<'a> {
        Crowd { address, layout, routes, size, publishers: self.publishers, consumers: self.consumers }
    }

    /// Declares the topology. With definitions, `address` moves to their virtual host.
    pub fn routes(&self, address: &mut Address, target: &Target) -> Result<Routes> {
        let connection = address.connect()?;
        let Some((file, exchange)) = self.definitions.as_ref().zip(self.to.as_ref()) else {
            return Routes::generate(&connection, self.traffic());
        };
        let (known, limit) = (self.definitions_text.get().cloned(), connection.max_request_bytes());
        let text = known.map_or_else(|| definitions::read(file, limit), Ok)?;
        let report = connection.import(text.clone(), &target.vhost, false);
        let report = report.with_context(|| definitions::cannot_import(file))?;
        if self.definitions_text.set(text).is_ok() {
            report.warnings.iter().for_each(output::warn);
        }
        address.vhost.clone_from(&target.vhost);
        let keys = if self.key.is_empty() { vec![String::new()] } else { self.key.clone() };
        Routes::follow(&address.connect()?, exchange, keys, values::table_of(&self.header)?)
    }
}
