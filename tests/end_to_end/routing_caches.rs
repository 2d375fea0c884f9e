//! Traffic that takes a router through each of its caches and past it, while the bindings change.

use crate::common::{Daemon, drain};
use ringway_ipc::{Binding, Envelope, ExchangeType, Properties, Table, Value};

with_one_and_three_routers!(messages_that_never_repeat_follow_their_keys_headers_and_bindings);

/// Enough for most patterns to be shelved.
const SYMBOLS: usize = 600;
/// The memo gives up after about 150,000.
const MESSAGES: usize = 240_000;
const QUEUES: [&str; 3] = ["a", "b", "c"];

fn messages_that_never_repeat_follow_their_keys_headers_and_bindings(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&QUEUES);
    ringway.declare_exchange(("topic", ExchangeType::Topic)).unwrap();
    ringway.declare_exchange(("headers", ExchangeType::Headers)).unwrap();
    let header = |name: &str, value: Value| Table::new().with(name, value).unwrap();
    for queue in QUEUES {
        ringway.bind(Binding::to_queue("headers", queue, "").with_arguments(header("to", queue.into()))).unwrap();
    }
    let binding = |symbol: usize, queue: usize| Binding::to_queue("topic", QUEUES[queue], &format!("*.s{symbol}.#"));
    let mut homes = Vec::from_iter((0..SYMBOLS).map(|symbol| symbol % 3));
    homes.iter().enumerate().for_each(|(symbol, &queue)| ringway.bind(binding(symbol, queue)).unwrap());

    let (mut publisher, mut random) = (ringway.publisher().unwrap(), fastrand::Rng::with_seed(1));
    let mut expected = QUEUES.map(|_| Vec::new());
    for number in 0..MESSAGES {
        let (symbol, other) = (random.usize(..SYMBOLS), random.usize(..SYMBOLS));
        if number % 1000 == 0 {
            assert!(ringway.unbind(binding(symbol, homes[symbol])).unwrap());
            homes[symbol] = (homes[symbol] + 1) % 3;
            ringway.bind(binding(symbol, homes[symbol])).unwrap();
        }
        let key = |symbol: usize| format!("eu.s{symbol}.trade");
        let (exchange, headers, reached) = match random.usize(..100) {
            0 => ("topic", header("CC", Value::Array(vec![key(other).as_str().into()])), [homes[symbol], homes[other]]),
            1..5 => ("headers", header("to", QUEUES[other % 3].into()), [other % 3; 2]),
            _ => ("topic", header("to", "nobody".into()), [homes[symbol]; 2]),
        };
        let properties = Properties { message_id: Some(number.to_string()), ..Properties::with_headers(headers) };
        publisher.publish(Envelope::new(exchange, &key(symbol)).properties(&properties), number.to_string()).unwrap();
        (0..3).filter(|queue| reached.contains(queue)).for_each(|queue| expected[queue].push(number));
    }
    publisher.wait_for_confirms().unwrap();

    for (queue, expected) in QUEUES.iter().zip(expected) {
        let numbers = drain(&ringway, queue, |message| {
            let id = message.properties().message_id.unwrap();
            assert_eq!(id.as_bytes(), message.body());
            id.parse::<usize>().unwrap()
        });
        assert!(
            numbers == expected,
            "queue {queue} has {} messages, and should have {}",
            numbers.len(),
            expected.len()
        );
    }
}
