//! What a start finds on a disk.

use super::letter::Letter;
use super::model::Place;
use super::plan::queue_named;
use crate::queue::{Parcel, RouteName};
use crate::settings::Limits;
use crate::store::{Opening, Recovered, StoreError};
use crate::topology::{Change, DEFAULT_VHOST, Topology};
use ringway_ipc::Binding;
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct Survey {
    /// The store's id of each queue.
    pub queues: BTreeMap<usize, u64>,
    pub bindings: Vec<Binding>,
    pub logs: Vec<Recovered>,
    pub letters: BTreeMap<Place, Letter>,
}

impl Survey {
    pub fn take(mut opening: Opening, limits: Limits) -> Result<Survey, StoreError> {
        let mut topology = Topology::restore(limits, opening.catalog()?.1).unwrap();
        let queues = BTreeMap::from_iter(topology.take_changes().into_iter().filter_map(|change| match change {
            Change::AddQueue { name, store_id, .. } => Some((queue_named(&name), store_id)),
            _ => None,
        }));
        let is_kept = |store_id| queues.values().any(|&kept| kept == store_id);
        let (mut store, mut clients, logs) = opening.finish(is_kept, vec![Box::new(|| {})], Box::new(|| {}))?;
        let (client, mut letters) = (&mut clients[0], BTreeMap::new());
        logs.iter().for_each(|found| client.load(found.log, 0, 0, usize::MAX));
        client.submit();
        while store.turn() {}
        while let Some(loaded) = client.take_loaded() {
            for record in loaded.records() {
                let name = |(exchange, key): (&str, &str)| RouteName { exchange: exchange.into(), key: key.into() };
                let route = record.names.map(name).map(Arc::new);
                let places = (record.sequence..).map(|sequence| (loaded.log, sequence));
                letters.extend(places.zip(Letter::read(Parcel::new(record.run, route.as_ref()))));
            }
        }
        let bindings = topology.bindings(topology.vhost_id(DEFAULT_VHOST).unwrap());
        Ok(Survey { queues, bindings, logs, letters })
    }
}
