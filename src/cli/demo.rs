//! `ringway demo`: a small topology, real processes, and the speed of this machine.

use super::Target;
use super::output::{self, print};
use crate::bench::{Benchmark, Helper, Latency, PrivateDaemon, Throughput};
use anyhow::Result;
use clap::Parser;
use ringway_ipc::{Binding, Connection, Exchange, ExchangeType, Table};
use std::ffi::OsStr;

/// Queue and pattern.
const BINDINGS: [(&str, &str); 3] = [("europe", "eu.#"), ("payments", "*.payment.*"), ("failures", "#.failed")];
const CATCH_ALL: &str = "unmatched";
const KEYS: [&str; 5] =
    ["eu.order.created", "eu.payment.failed", "us.payment.settled", "us.login.failed", "asia.order.created"];

pub fn run(target: &Target) -> Result<()> {
    print(&route_the_example()?)?;
    print("\nSpeed on this machine, with 32-byte messages between processes:\n")?;
    let report = |label: &str, summary: String| print(&format!("  {label:<27} {summary}\n"));
    let throughput =
        |options: &[&str]| Throughput::parse_from([&["", "--seconds=0.5"], options].concat()).summary(target);
    report("one prepared route", throughput(&[])?)?;
    report("topic, 1,000 bindings", throughput(&["--exchange=topic"])?)?;
    report("through the router", Latency::parse_from(["", "--seconds=0.5"]).summary(target)?)?;
    if cfg!(debug_assertions) {
        output::warn("this is a debug build, which is several times slower: use `cargo run --release -- demo`");
    }
    Ok(())
}

fn route_the_example() -> Result<String> {
    let daemon = PrivateDaemon::start(&Default::default())?;
    let connection = Connection::options().socket(&daemon.socket).open()?;
    let arguments = Table::new().with("alternate-exchange", CATCH_ALL)?;
    connection.declare_exchange(Exchange { arguments, ..Exchange::new("events", ExchangeType::Topic) })?;
    connection.declare_exchange((CATCH_ALL, ExchangeType::Fanout))?;
    let topic_bindings = BINDINGS.map(|(queue, pattern)| Binding::to_queue("events", queue, pattern));
    let bindings = [&topic_bindings[..], &[Binding::to_queue(CATCH_ALL, CATCH_ALL, "")]].concat();
    for binding in &bindings {
        connection.declare_queue(binding.destination.name())?;
        connection.bind(binding.clone())?;
    }

    let ringway = |arguments: &[&str]| {
        let socket = ["--socket".as_ref(), daemon.socket.as_os_str()];
        Helper::start(arguments.iter().map(OsStr::new).chain(socket))?.finish()
    };
    KEYS.iter().try_for_each(|key| ringway(&["publish", "events", key, key]).map(drop))?;
    let mut received = Vec::new();
    for queue in bindings.iter().map(|binding| binding.destination.name()) {
        received.push((queue, ringway(&["consume", queue, "--drain"])?));
    }

    let patterns = BINDINGS.iter().map(|(queue, pattern)| vec![format!("  {pattern}"), format!("-> {queue}")]);
    let catch_all = vec!["  (alternate exchange)".into(), format!("-> {CATCH_ALL}")];
    let arrivals = KEYS.iter().map(|&key| {
        let queues = received.iter().filter(|(_, bodies)| bodies.lines().any(|body| body == key));
        vec![format!("  {key}"), format!("-> {}", Vec::from_iter(queues.map(|&(queue, _)| queue)).join(", "))]
    });
    Ok(format!(
        "A private daemon has the topic exchange \"events\", bound to four queues:\n{}\n\
         Publisher processes sent five messages, and a consumer process for each queue found:\n{}",
        output::table(patterns.chain([catch_all])),
        output::table(arrivals),
    ))
}
