//! The far end of `--path embedded`: a process that hosts the daemon, and echoes on the thread that routes.

use super::cores::pin;
use super::latency::{Player, QUEUES};
use super::stage::Routers;
use crate::Embedded;
use anyhow::{Context, Result};
use std::sync::mpsc;
use std::thread;

/// Prints its socket, then echoes messages of `size` bytes on the first router's core, until standard input closes.
pub fn host(routers: Routers, size: usize) -> Result<()> {
    let (_directory, settings) = routers.settings()?;
    let (socket, core) = (settings.socket.clone(), routers.cores.and_then(|cores| cores.first().copied()));
    let daemon = Embedded::start(settings)?;
    let connection = daemon.turning_options().wait_strategy(routers.wait.into()).open()?;
    QUEUES.iter().try_for_each(|queue| connection.declare_queue(queue).map(drop))?;
    let mut player = Player::new(&connection, QUEUES[1], QUEUES[0], size)?;
    let echo = thread::spawn(move || {
        pin(core)?;
        crate::cli::output::print(&format!("{}\n", socket.display()))?;
        player.pong()
    });

    // A failed echo stops the daemon, so that the timing side does not wait for it.
    let (end, ended) = mpsc::channel();
    let fail = end.clone();
    thread::spawn(move || {
        let echoed = echo.join().ok().context("a message failed its check").flatten();
        echoed.or_else(|error| fail.send(Err(error)))
    });
    thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        end.send(Ok(()))
    });
    ended.recv()??;
    Ok(daemon.stop()?)
}
