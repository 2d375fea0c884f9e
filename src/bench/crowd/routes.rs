//! Where a run's messages go: a generated topology, the feed, or the user's own definitions.

use crate::bench::traffic::{EXCHANGE, Sample, Traffic};
use anyhow::{Result, ensure};
use ringway_ipc::{Connection, ExchangeType, Properties, Table};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The feed's consumers, and their patterns for keys of the form `region.symbol.kind`.
pub const FEED: [(&str, &str); 5] =
    [("archive", "#"), ("risk", "#.trade"), ("pricer", "*.*.quote"), ("desk", "emea.#"), ("watch", "*.SYM0.*")];

/// What a publisher draws its messages from.
#[derive(Clone, Serialize, Deserialize)]
pub enum Menu {
    Generated(Traffic),
    /// Each key is a group of its own.
    Keys {
        exchange: String,
        keys: Vec<String>,
        encoded_properties: Vec<u8>,
    },
}

impl Menu {
    /// The exchange, and messages of which the first are one for each group. With none, the route is prepared.
    pub fn samples(&self) -> Result<(String, Vec<Sample>)> {
        Ok(match self {
            Menu::Generated(Traffic { exchange: None, .. }) => (EXCHANGE.into(), Vec::new()),
            Menu::Generated(traffic) => (EXCHANGE.into(), traffic.samples()?),
            Menu::Keys { exchange, keys, encoded_properties } => {
                let sample = |(group, key): (usize, &String)| Sample {
                    key: key.as_str().into(),
                    encoded_properties: encoded_properties[..].into(),
                    group,
                };
                (exchange.clone(), keys.iter().enumerate().map(sample).collect())
            }
        })
    }

    pub fn groups(&self) -> usize {
        match self {
            Menu::Generated(traffic) => traffic.groups(),
            Menu::Keys { keys, .. } => keys.len(),
        }
    }
}

/// A topology that has been declared.
pub struct Routes {
    pub menu: Menu,
    /// For each queue, the groups of messages that reach it.
    pub queues: BTreeMap<String, Vec<usize>>,
}

impl Routes {
    pub fn generate(connection: &Connection, traffic: Traffic) -> Result<Routes> {
        traffic.declare(connection)?;
        let queues = traffic.queues().into_iter().enumerate().map(|(nth, queue)| (queue, vec![nth / traffic.fanout]));
        Ok(Routes { menu: Menu::Generated(traffic), queues: queues.collect() })
    }

    /// Market data for twenty symbols in three regions.
    pub fn feed(connection: &Connection) -> Result<Routes> {
        connection.declare_exchange((EXCHANGE, ExchangeType::Topic))?;
        for (queue, pattern) in FEED {
            connection.declare_queue(queue)?;
            connection.bind((EXCHANGE, queue, pattern))?;
        }
        let mut keys = Vec::new();
        for (symbol, region) in (0..20).zip(["emea", "amer", "apac"].iter().cycle()) {
            keys.extend(["trade", "quote", "book"].map(|kind| format!("{region}.SYM{symbol}.{kind}")));
        }
        Routes::follow(connection, EXCHANGE, keys, Table::new())
    }

    /// Asks the daemon which queues each key reaches.
    pub fn follow(connection: &Connection, exchange: &str, keys: Vec<String>, headers: Table) -> Result<Routes> {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for (group, key) in keys.iter().enumerate() {
            let reached = connection.explain(exchange, key, headers.clone())?.queues;
            ensure!(
                !reached.is_empty(),
                "the key {key:?} reaches no queue from exchange {exchange:?}: give --key or --header values that do"
            );
            reached.into_iter().for_each(|queue| queues.entry(queue).or_default().push(group));
        }
        let encoded_properties =
            if headers.is_empty() { Vec::new() } else { Properties::with_headers(headers).encode()? };
        Ok(Routes { menu: Menu::Keys { exchange: exchange.into(), keys, encoded_properties }, queues })
    }
}
