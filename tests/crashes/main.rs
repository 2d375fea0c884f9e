//! Real processes that are killed, stopped or walled off, and an audit of what became of each message.
//!
//! `RINGWAY_KILLS=1000 cargo test --test crashes -- --nocapture` is the long form: so many kills of clients
//! in each test, a tenth as many of the daemon, and a stop of over a minute. `RINGWAY_SEED` changes the
//! points at which they die. How the processes interleave is up to the kernel.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod audit;
mod body;
mod client;
mod doom;
mod footprint;
mod journal;
mod rig;

mod isolation;
mod killed_clients;
mod killed_daemon;
mod stopped_clients;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn kills() -> u64 {
    setting("RINGWAY_KILLS", 100)
}
