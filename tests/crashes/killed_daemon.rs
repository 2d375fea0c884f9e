//! The daemon dies at random points under confirmed, persistent load, and its clients reconnect.

use crate::common::{Daemon, Place, Process, drain_text};
use crate::doom::spread;
use crate::rig::Rig;
use rustix::process::Signal;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Starts a daemon and kills it after `delay`. Returns whether that was before it was ready.
fn kill_while_starting(serve: &mut Command, delay: Duration) -> bool {
    let mut process = Process::spawn(serve);
    sleep(delay);
    process.kill();
    let outcome = process.finish();
    assert_eq!(outcome.status.signal(), Some(libc::SIGKILL), "{outcome:?}");
    outcome.stdout.is_empty()
}

fn no_confirmed_message_is_lost(routers: usize) {
    let mut rig = Rig::new(routers, true);
    let (mut under_load, mut starting, mut stopping, mut start_up) = (0, 0, 0, Duration::from_millis(10));
    rig.start_all();
    while under_load < crate::kills().div_ceil(10) {
        // Otherwise the clients are still reconnecting.
        let is_loaded = rig.random.u8(..5) > 0;
        if is_loaded {
            rig.wait_for_confirms();
        }
        sleep(spread(&mut rig.random, Duration::from_millis(200)));
        rig.catch_up();
        if rig.random.u8(..5) == 0 {
            rig.daemon.process.signal(Signal::TERM);
            sleep(spread(&mut rig.random, Duration::from_millis(100)));
            stopping += 1;
        } else {
            under_load += u64::from(is_loaded);
        }
        rig.daemon.process.kill();
        while rig.random.bool() {
            starting += u64::from(kill_while_starting(&mut rig.serve(), start_up.mul_f64(rig.random.f64())));
        }
        let began = Instant::now();
        rig.restart_daemon();
        start_up = began.elapsed();
    }
    rig.wait_for_confirms();
    rig.drain();
    println!("{routers} routers: {under_load} kills under load, {starting} while starting, {stopping} after SIGTERM");
    println!("{:?}", rig.audit.tally);

    rig.daemon.process.signal(Signal::TERM);
    rig.daemon.process.finish().success();
    rig.restart_daemon();
    let queues = rig.daemon.connect().queues().unwrap();
    assert!(queues.iter().all(|queue| queue.counts.routed == 0), "settled messages came back: {queues:?}");
}

#[test]
fn one_router_loses_no_confirmed_message() {
    no_confirmed_message_is_lost(1);
}

#[test]
fn three_routers_lose_no_confirmed_message() {
    no_confirmed_message_is_lost(3);
}

#[test]
fn a_kill_during_the_very_first_start_leaves_a_directory_that_works() {
    let (mut random, mut start_up) = (fastrand::Rng::with_seed(1), Duration::from_millis(10));
    for _ in 0..crate::kills().div_ceil(10) {
        let place = Place::new();
        kill_while_starting(&mut place.serve(&[]), start_up.mul_f64(random.f64()));
        let began = Instant::now();
        let mut daemon = Daemon::launch(&place, &mut place.serve(&[]));
        start_up = began.elapsed();
        daemon.with_queues(&["q"]);
        daemon.run(&["publish", "", "q", "kept", "--persistent"]).success();
        daemon.process.kill();
        assert_eq!(drain_text(&Daemon::launch(&place, &mut place.serve(&[])).connect(), "q"), ["kept"]);
    }
}
