//! Publishers and consumers die at random points, and others take their places.

use crate::client::Role;
use crate::common::eventually;
use crate::doom::Doom;
use crate::footprint::Footprint;
use crate::rig::{Rig, roles};
use rustix::process::Signal;
use std::time::Duration;

/// After so many, the queues are drained, and the daemon must be as it began.
const KILLS_PER_ROUND: u64 = 100;

fn start_doomed(rig: &mut Rig, role: Role) {
    let doom = Doom::random(&mut rig.random);
    rig.start(role, Some(doom));
}

fn replace_the_dead(rig: &mut Rig) -> u64 {
    let dead = Vec::from_iter(rig.clients.extract_if(.., |client| client.was_killed()));
    dead.iter().for_each(|client| start_doomed(rig, client.plan.role));
    dead.len() as u64
}

fn nothing_is_lost_or_left_behind(routers: usize) {
    let mut rig = Rig::new(routers, false);
    let observer = rig.daemon.connect();
    eventually("the daemon has one client", || observer.clients().unwrap().len() == 1);
    let began = Footprint::of(&rig.daemon.process);
    println!("at first: {began:?}");
    let mut kills = 0;
    while kills < crate::kills() {
        let goal = crate::kills().min(kills + KILLS_PER_ROUND);
        roles().into_iter().for_each(|role| start_doomed(&mut rig, role));
        while kills < goal || rig.audit.tally.repeats == 0 || rig.audit.tally.loaned == 0 {
            if rig.random.u8(..4) == 0 {
                // The daemon then finds a death together with frames and verdicts that it has not read.
                rig.daemon.process.signal(Signal::STOP);
                std::thread::sleep(Duration::from_millis(20));
                rig.daemon.process.signal(Signal::CONT);
            }
            let before = kills;
            rig.wait_until("a client dies", |rig| {
                kills += replace_the_dead(rig);
                kills > before
            });
        }
        rig.drain();
        println!("after {kills} kills: {:?}", began.wait_for_return(&rig.daemon.process));
    }
    println!("{kills} kills with {routers} routers: {:?}", rig.audit.tally);
}

#[test]
fn one_router_loses_nothing_and_keeps_nothing() {
    nothing_is_lost_or_left_behind(1);
}

#[test]
fn three_routers_lose_nothing_and_keep_nothing() {
    nothing_is_lost_or_left_behind(3);
}
