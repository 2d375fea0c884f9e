//! A client that is stopped is alive, however long that lasts.

use crate::client::Role;
use crate::common::counts;
use crate::doom::spread;
use crate::rig::{QUEUES, Rig};
use rustix::process::Signal;
use std::thread::sleep;
use std::time::Duration;

#[test]
fn stopped_clients_resume_and_lose_nothing() {
    let mut rig = Rig::new(3, false);
    rig.start_all();
    // These stops catch clients in their set-up too.
    for _ in 0..50 {
        let process = &rig.clients[rig.random.usize(..rig.clients.len())].process;
        process.signal(Signal::STOP);
        sleep(spread(&mut rig.random, Duration::from_millis(20)));
        process.signal(Signal::CONT);
    }
    rig.wait_for_confirms();
    rig.wait_until("every queue flows", |rig| rig.audit.tally.messages.iter().all(|&count| count > 0));

    let roles = [Role::Publisher, Role::Consumer(0), Role::Consumer(1), Role::Consumer(3)];
    let stopped = roles.map(|role| rig.clients.iter().position(|client| client.plan.role == role).unwrap());
    stopped.iter().for_each(|&client| rig.clients[client].process.signal(Signal::STOP));
    let ringway = rig.daemon.connect();
    rig.wait_until("the other publisher has sent a backlog to disk", |_| {
        QUEUES[..2].iter().all(|queue| counts(&ringway, queue.name).disk_bytes > 0)
    });
    // The long form outlasts every timeout that the client or the daemon has.
    sleep(Duration::from_millis(70 * crate::kills().min(1000)));
    stopped.iter().for_each(|&client| rig.clients[client].process.signal(Signal::CONT));

    rig.wait_for_confirms();
    rig.drain();
    println!("{:?}", rig.audit.tally);
}
