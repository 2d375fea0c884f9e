//! The further client processes of a run. Parent and peer talk in lines of JSON, outside the timed part.
//!
//! A peer is told its role, says when it is ready, and later says its result. It may say an error in place of either.

use super::churn::Churn;
use super::cores::pin;
use super::crowd::{Incoming, Outgoing, Sink, Source};
use super::flood::Flood;
use super::helper::Helper;
use super::idlers::Idlers;
use super::latency::{Player, QUEUES};
use super::open_loop::{Receiver, Receiving, Sender, Sending};
use super::stage::Address;
use super::throughput::Load;
use super::workers;
use crate::cli::output;
use anyhow::{Context, Error, Result};
use ringway_ipc::{Connection, Refusal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long the clients of a virtual host get to leave it.
const LEAVING: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub enum Role {
    /// Creates a virtual host, and deletes it when the parent is done or gone.
    KeepVhost(String),
    Publish(Load),
    Idle(Idlers),
    Churn(Churn),
    Work {
        queue: String,
    },
    Echo {
        size: usize,
    },
    Pour(Flood, Outgoing),
    Drain(Flood, Incoming),
    Send(Sending),
    Receive(Receiving),
}

pub struct Peer {
    pub process: Helper,
}

impl Peer {
    /// Returns once it is ready.
    pub fn start(address: &Address, core: Option<usize>, role: Role) -> Result<Peer> {
        let mut peer = Peer { process: Helper::start(["bench", "peer"])? };
        peer.tell(&(address, core, role))?;
        peer.hear().map(|()| peer)
    }

    pub fn tell(&mut self, value: &impl Serialize) -> Result<()> {
        self.process.write_line(&serde_json::to_string(value)?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_str::<Result<T, String>>(&self.process.read_line()?)?.map_err(Error::msg)
    }
}

fn say(outcome: Result<impl Serialize>) -> Result<()> {
    output::print(&serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?)
}

/// The peer's side.
pub fn play() -> Result<()> {
    let (address, core, role) = serde_json::from_str(&io::stdin().lines().next().context("no role was given")??)?;
    perform(&address, core, role).or_else(|error| say(Err::<(), _>(error)))
}

fn perform(address: &Address, core: Option<usize>, role: Role) -> Result<()> {
    let (connection, ready) = (address.connect()?, || say(Ok(())));
    let told = (!matches!(role, Role::KeepVhost(_))).then(follow_parent);
    let origin_ns = || -> Result<u64> {
        ready()?;
        Ok(told.context("nobody listens to the parent")?.recv()?.parse()?)
    };
    pin(core)?;
    match role {
        Role::KeepVhost(vhost) => {
            connection.declare_vhost(&vhost)?;
            let _ = ready().map(|()| io::copy(&mut io::stdin(), &mut io::sink()));
            // Nobody listens any more.
            remove(&connection, &vhost).unwrap_or_else(|error| {
                output::warn(format_args!("{error}: remove what is left with `ringway delete vhost {vhost}`"));
            });
            Ok(())
        }
        Role::Publish(load) => say(load.publish(&connection, ready)),
        Role::Idle(idlers) => idlers.idle(address, ready),
        Role::Churn(churn) => say(churn.run(&connection, origin_ns)),
        Role::Work { queue } => {
            let mut consumer = connection.consume_explicit(&queue, Default::default())?;
            ready()?;
            say(Ok(workers::work(&mut consumer)?))
        }
        Role::Echo { size } => {
            let mut player = Player::new(&connection, QUEUES[1], QUEUES[0], size)?;
            ready()?;
            say(player.pong())
        }
        Role::Pour(flood, outgoing) => say(flood.pour(Source::new(&connection, &outgoing)?, &outgoing, origin_ns()?)),
        Role::Drain(flood, incoming) => say(flood.drain(Sink::new(&connection, &incoming)?, origin_ns()?)),
        Role::Send(sending) => say(Sender::new(&connection, sending)?.run(origin_ns()?)),
        Role::Receive(receiving) => say(Receiver::new(&connection, receiving)?.run(origin_ns()?)),
    }
}

/// The daemon refuses while the run's other processes are still on their way out.
fn remove(connection: &Connection, vhost: &str) -> ringway_ipc::Result<()> {
    let began = Instant::now();
    loop {
        match connection.delete_vhost(vhost) {
            Err(ringway_ipc::Error::Refused(Refusal::Conflict(_))) if began.elapsed() < LEAVING => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// Passes on the parent's lines, and ends this process when the parent is done or gone.
fn follow_parent() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).for_each(|line| drop(sender.send(line)));
        std::process::exit(0)
    });
    lines
}
