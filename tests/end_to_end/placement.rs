//! Choosing the routers of queues and publishers, and what calls cost a router.

use crate::common::{Daemon, assert_mentions, drain_text};
use ringway_ipc::{Connection, Envelope, Queue};
use rustix::process::Signal;
use serde_json::json;
use std::time::Duration;

fn routers_of<const N: usize>(connection: &Connection, queues: [&str; N]) -> [u32; N] {
    queues.map(|queue| connection.queue(queue).unwrap().router)
}

#[test]
fn a_placed_queue_keeps_its_router_and_its_messages_whatever_the_number_of_routers() {
    let mut daemon = Daemon::with_routers(3, &[]);
    daemon.run(&["declare", "queue", "a", "--router", "2"]).success();
    let connection = daemon.connect();
    assert!(connection.declare_queue(Queue::new("b").router(2)).unwrap().warnings.is_empty());
    daemon.run(&["declare", "queue", "c", "--router", "4"]).warns(&["on router 1, not 4", "--routers"]);
    daemon.run(&["declare", "queue", "a", "--router", "1"]).fails(&["x-router 2, not 1"]);
    daemon.run(&["declare", "queue", "d", "--router", "64"]).fails(&["x-router", "from 0 to 63"]);
    assert_eq!(routers_of(&connection, ["a", "b", "c"]), [2, 2, 1]);
    assert_mentions(daemon.run(&["list", "queues"]).success(), &["ROUTER"]);

    for (routers, expected) in [("2", [0, 0, 0]), ("5", [2, 2, 4])] {
        let mut publisher = daemon.connect().publisher().unwrap();
        publisher.publish(Envelope::new("", "c").persistent(), routers).unwrap();
        publisher.wait_for_confirms().unwrap();
        daemon = daemon.restart(Signal::KILL, &["--routers", routers]);
        assert_eq!(routers_of(&daemon.connect(), ["a", "b", "c"]), expected);
    }
    assert_eq!(drain_text(&daemon.connect(), "c"), ["2", "5"]);
}

#[test]
fn a_policy_places_new_queues_at_once_and_old_ones_at_the_next_start() {
    let daemon = Daemon::with_routers(4, &[]);
    let connection = daemon.with_queues(&["old"]);
    connection.publisher().unwrap().publish(("", "old"), "before").unwrap();
    let definitions = json!({
        "queues": [{"name": "imported", "durable": true, "auto_delete": false, "arguments": {}}],
        "policies": [{"name": "fast", "pattern": "", "apply-to": "queues", "definition": {"router": 3}}],
    });
    connection.import(definitions.to_string(), "/", true).unwrap();
    connection.declare_queue("new").unwrap();
    connection.declare_queue(Queue::new("own").router(1)).unwrap();
    assert_eq!(routers_of(&connection, ["old", "imported", "new", "own"]), [0, 3, 3, 1]);
    assert_mentions(&connection.declare_queue("old").unwrap().warnings[0], &["on router 0, not 3", "restart"]);
    assert_eq!(drain_text(&connection, "old"), ["before"]);

    let daemon = daemon.restart(Signal::TERM, &["--routers", "4"]);
    assert_eq!(routers_of(&daemon.connect(), ["old", "imported", "new", "own"]), [3, 3, 3, 1]);
}

#[test]
fn a_connection_chooses_the_router_of_its_publishers() {
    let daemon = Daemon::with_routers(3, &[]);
    let connection = daemon.options().router(5).open().unwrap();
    connection.declare_queue(Queue::new("jobs").router(0)).unwrap();
    let mut publishers = [(); 2].map(|()| connection.publisher().unwrap());
    assert_eq!(daemon.json(&["list", "clients", "--json"])[0]["publisher_routers"], json!([2, 2]));
    let routers = daemon.json(&["list", "routers", "--json"]);
    assert_eq!([0, 1, 2].map(|index| routers[index]["publishers"].as_u64().unwrap()), [0, 0, 2]);
    publishers[1].publish(("", "jobs"), "crosses").unwrap();
    publishers[1].wait_for_confirms().unwrap();
    assert_eq!(drain_text(&connection, "jobs"), ["crosses"]);
}

#[test]
fn each_connection_is_told_of_the_pauses_since_it_last_asked() {
    let daemon = Daemon::start(&[]);
    let (first, second) = (daemon.connect(), daemon.connect());
    let look = |connection: &Connection| connection.routers().unwrap().remove(0);
    look(&first);
    assert_eq!(look(&first).recent_pause, Duration::ZERO);
    first.declare_queue("jobs").unwrap();
    assert_eq!(look(&second).recent_pause, look(&second).longest_pause);
    assert!(look(&first).recent_pause > Duration::ZERO);
}
