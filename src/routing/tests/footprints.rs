//! What the router's caches may assume of changes and of properties.

use super::{Broker, keys, seeded, table};
use crate::routing::{Footprint, Tables};
use crate::topology::QueueId;
use proptest::prelude::*;
use proptest::{collection::vec, sample::select};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{Binding, ExchangeType, Properties};
use std::collections::BTreeSet;

const EXCHANGES: [&str; 6] = ["", "topic", "direct", "fanout", "headers", "fallback"];

fn key(words: &'static [&str]) -> impl Strategy<Value = String> {
    vec(select(words), 0..3).prop_map(|words| words.join("."))
}

fn binding() -> impl Strategy<Value = Binding> {
    let exchange = || select(&EXCHANGES[1..]);
    let to_queue = (exchange(), select(&["a", "b", "a.b", "c"][..]), key(&["a", "b", "c", "", "*", "#"]));
    let binding = prop_oneof![
        5 => to_queue.prop_map(|(source, queue, key)| Binding::to_queue(source, queue, &key)),
        1 => (exchange(), exchange(), key(&["a", "b", "#"])).prop_map(|(from, to, key)| Binding::to_exchange(from, to, &key)),
    ];
    (binding, any::<bool>()).prop_map(|(binding, asks)| binding.with_arguments(table(asks.then(|| ("h", 1.into())))))
}

fn properties() -> impl Strategy<Value = Vec<u8>> {
    let header = select(vec![None, Some(("h", 1.into())), Some(("CC", keys(&["c", "a.b"])))]);
    header.prop_map(|header| Properties::with_headers(table(header)).encode().unwrap())
}

fn set(queues: &[QueueId]) -> BTreeSet<QueueId> {
    queues.iter().copied().collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_answer_that_is_said_to_hold_does(
        toggles in vec(binding(), 1..30),
        messages in vec((select(&EXCHANGES[..]), key(&["a", "b", "c", "", "*"]), properties()), 12),
    ) {
        let mut broker = Broker::new();
        broker.declare("topic", ExchangeType::Topic, None);
        broker.declare("direct", ExchangeType::Direct, Some("fallback"));
        broker.declare("fanout", ExchangeType::Fanout, None);
        broker.declare("headers", ExchangeType::Headers, None);
        broker.declare("fallback", ExchangeType::Topic, None);
        let (vhost, mut cached) = (broker.vhost, vec![None::<(u64, Footprint, BTreeSet<QueueId>, bool)>; messages.len()]);
        // Each is bound, and then unbound.
        for (step, binding) in toggles.iter().chain(&toggles).enumerate() {
            match step < toggles.len() {
                true => broker.bind(binding.clone()),
                false => _ = broker.topology.unbind(vhost, binding.clone(), 0).unwrap(),
            }
            let tables = broker.tables();
            for ((exchange, key, properties), cached) in messages.iter().zip(&mut cached) {
                let metadata = Metadata { exchange: exchange.as_bytes(), key: key.as_bytes(), properties };
                let bare_queues = set(tables.resolve(vhost, Metadata { properties: &[], ..metadata }).unwrap().queues);
                let epoch = tables.changes().epoch();
                let resolution = tables.resolve(vhost, metadata).unwrap();
                let queues = set(resolution.queues);
                let fresh = (epoch, Footprint::of_message(metadata, &resolution), queues.clone(), resolution.may_read_headers);
                let kept = cached.take().filter(|&(then, footprint, ..)| tables.changes().spares(footprint, epoch - then));
                let (_, _, cached_queues, may_read_headers) = cached.insert(kept.unwrap_or(fresh));
                prop_assert_eq!(&*cached_queues, &queues);
                prop_assert!(Tables::flags_alone(properties, *may_read_headers).is_none() || bare_queues == queues);
            }
        }
    }
}
