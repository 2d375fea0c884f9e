//! The real binary, real processes and the real client.

#![cfg(feature = "cli")]

/// Runs each of the named functions, which take a number of routers, with one and with three.
macro_rules! with_one_and_three_routers {
    ($($test:ident),* $(,)?) => {
        mod one_router {
            $(#[test] fn $test() { super::$test(1) })*
        }
        mod three_routers {
            $(#[test] fn $test() { super::$test(3) })*
        }
    };
}

#[path = "../common/mod.rs"]
mod common;

mod acknowledging;
mod back_pressure;
mod backlog;
mod behaviour;
mod benchmarks;
mod cli_messages;
mod cli_queues;
mod cli_topology;
mod conformance;
mod consuming;
mod daemon_death;
mod durability;
mod embedding;
mod errors;
mod fan_out;
mod forking;
mod full_queues;
mod junk;
mod loans;
mod memory;
mod newest;
mod paging;
mod placement;
mod promises;
mod publishing;
mod queue_rules;
mod reconnecting;
mod request_reply;
mod retained;
mod routing_caches;
mod serving;
