//! Routing is RabbitMQ's: every recorded case, through real rings.

use crate::common::{Daemon, drain};
use ringway::topology::json::table_from_json;
use ringway_ipc::{Envelope, Properties};
use serde::Deserialize;
use serde_json::{Map, Value};

with_one_and_three_routers!(every_message_reaches_the_queues_that_it_reached_in_rabbitmq);

#[derive(Deserialize)]
struct Case {
    name: String,
    definitions: Map<String, Value>,
    messages: Vec<Recorded>,
}

#[derive(Deserialize)]
struct Recorded {
    exchange: String,
    routing_key: String,
    headers: Option<Map<String, Value>>,
    queues: Vec<String>,
}

fn every_message_reaches_the_queues_that_it_reached_in_rabbitmq(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let cases = include_str!("../data/routing.jsonl").lines().map(|line| serde_json::from_str::<Case>(line).unwrap());
    let results = Vec::from_iter(cases.map(|case| mismatches(&daemon, case)));
    assert_eq!(results.len(), 209);
    assert!(results.iter().all(Vec::is_empty), "{}", results.concat().join("\n"));
}

/// Runs a case in a virtual host of its own: by name, by prepared route, and through `explain`.
fn mismatches(daemon: &Daemon, Case { name, mut definitions, messages }: Case) -> Vec<String> {
    for entry in definitions.values_mut().flat_map(|entries| entries.as_array_mut().unwrap()) {
        entry["vhost"] = name.as_str().into();
    }
    let root = daemon.connect();
    root.declare_vhost(&name).unwrap();
    root.import(Value::from(definitions).to_string(), &name, false).unwrap_or_else(|error| panic!("{name}: {error}"));

    let connection = daemon.options().vhost(&name).open().unwrap();
    let mut publisher = connection.publisher().unwrap();
    let mut explained = Vec::new();
    for (index, Recorded { exchange, routing_key, headers, .. }) in messages.iter().enumerate() {
        let headers = headers.as_ref().map(|headers| table_from_json(headers).unwrap());
        let properties = Properties { headers: headers.clone(), ..Properties::default() };
        let route = connection.prepare(exchange, routing_key).unwrap();
        for (way, to) in [Envelope::new(exchange, routing_key), Envelope::from(&route)].into_iter().enumerate() {
            publisher.publish(to.properties(&properties), format!("{way} {index}")).unwrap();
        }
        explained.push(connection.explain(exchange, routing_key, headers.unwrap_or_default()).unwrap().queues);
    }
    publisher.wait_for_confirms().unwrap_or_else(|error| panic!("{name}: {error}"));

    let mut reached = [vec![Vec::new(); messages.len()], vec![Vec::new(); messages.len()], explained];
    for status in connection.queues().unwrap() {
        drain(&connection, &status.queue.name, |message| {
            let (way, index) = str::from_utf8(message.body()).unwrap().split_once(' ').unwrap();
            let (way, index): (usize, usize) = (way.parse().unwrap(), index.parse().unwrap());
            let sent = &messages[index];
            assert_eq!((message.exchange(), message.routing_key()), (&*sent.exchange, &*sent.routing_key), "{name}");
            reached[way][index].push(status.queue.name.clone());
        });
    }
    let mut found = Vec::new();
    for (way, reached) in ["by name", "by route", "explained"].into_iter().zip(reached) {
        for (index, (queues, Recorded { queues: expected, .. })) in reached.iter().zip(&messages).enumerate() {
            if queues != expected {
                found.push(format!("{name}, message {index}, {way}: {queues:?}, and not {expected:?}"));
            }
        }
    }
    found
}
