//! Connections that go on after the daemon has restarted.

use crate::common::{Daemon, PATIENCE, Place, assert_mentions, drain_text, eventually, receive};
use crate::daemon_death::stop;
use crate::junk::{read_message, write_message};
use ringway_ipc::control::{self, Hello, Reply};
use ringway_ipc::{Binding, Connection, Envelope, Error, Exchange, ExchangeType, Queue, Refusal, wait_any};
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;

fn connect(daemon: &Daemon) -> Connection {
    daemon.options().reconnect(PATIENCE).open().unwrap()
}

fn restart(daemon: &mut Daemon) {
    daemon.process.kill();
    *daemon = Daemon::launch(&daemon.place, &mut daemon.place.serve(&[]));
}

/// Nothing here is durable, so whatever is there after a restart was declared again.
fn queue(name: &str) -> Queue {
    Queue::new(name).transient()
}

fn exchange(name: &str) -> Exchange {
    Exchange { durable: false, ..Exchange::new(name, ExchangeType::Direct) }
}

#[test]
fn publishers_routes_and_consumers_go_on_and_the_unconfirmed_are_reported_once() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    ringway.declare_exchange(exchange("x")).unwrap();
    ringway.declare_queue(queue("q")).unwrap();
    ringway.bind(("x", "q", "k")).unwrap();
    // A new daemon numbers routes in the order of their use, which is the reverse.
    let (nowhere, route) = (ringway.prepare("x", "nowhere").unwrap(), ringway.prepare("x", "k").unwrap());
    let (mut publisher, mut consumer) = (ringway.publisher().unwrap(), ringway.consume("q").unwrap());

    for round in 0..3 {
        publisher.publish(&route, "prepared").unwrap();
        publisher.publish(("x", "k"), "named").unwrap();
        publisher.publish(Envelope::from(&nowhere).mandatory(), "returned").unwrap();
        publisher.wait_for_confirms().unwrap();
        assert_eq!(publisher.take_returned().unwrap().unwrap().sequence, 5 * round + 3);
        assert_eq!(receive(&mut consumer).body(), b"prepared");
        assert_eq!(receive(&mut consumer).body(), b"named");

        stop(&daemon);
        publisher.publish_many(&route, 4, 2, |body| body.copy_from_slice(b"lost")).unwrap();
        restart(&mut daemon);
        let Err(Error::Unconfirmed { sequences }) = publisher.wait_for_confirms() else { panic!("it was not told") };
        assert_eq!(sequences, 5 * round + 4..5 * round + 6);
        publisher.wait_for_confirms().unwrap();
        assert!(publisher.unconfirmed().is_empty());
    }
}

#[test]
fn a_blocked_consumer_waits_through_a_restart_and_polls_do_not_block() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    ["waiting", "polling"].into_iter().for_each(|name| drop(ringway.declare_queue(queue(name)).unwrap()));
    let (mut waiting, mut polling) = (ringway.consume("waiting").unwrap(), [ringway.consume("polling").unwrap()]);
    let mut publisher = ringway.publisher().unwrap();
    let waiter = std::thread::spawn(move || receive(&mut waiting).body().to_vec());

    daemon.process.kill();
    assert!(matches!(publisher.try_publish(("amq.direct", ""), "early"), Err(Error::Full)));
    assert!(polling[0].try_recv().unwrap().is_none());
    assert!(polling[0].recv_timeout(Duration::from_millis(20)).unwrap().is_none());
    assert_eq!(wait_any(&mut polling, Duration::from_millis(20)).unwrap(), None);

    restart(&mut daemon);
    ["waiting", "polling"].into_iter().for_each(|name| publisher.publish(("", name), name).unwrap());
    assert_eq!(wait_any(&mut polling, PATIENCE).unwrap(), Some(0));
    assert_eq!(waiter.join().unwrap(), b"waiting");
}

#[test]
fn what_was_deleted_or_auto_deleted_does_not_come_back() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    for declared in [exchange("kept"), exchange("deleted"), Exchange { auto_delete: true, ..exchange("auto") }] {
        ringway.declare_exchange(declared).unwrap();
    }
    for declared in [queue("kept"), queue("deleted"), queue("auto").auto_delete(), queue("used").auto_delete()] {
        ringway.declare_queue(declared).unwrap();
    }
    for binding in [
        ("kept", "kept", "k"),
        ("kept", "kept", "unbound"),
        ("kept", "deleted", ""),
        ("deleted", "kept", ""),
        ("auto", "auto", ""),
    ] {
        ringway.bind(binding).unwrap();
    }
    ringway.unbind(("kept", "kept", "unbound")).unwrap();
    ringway.delete_exchange("deleted").unwrap();
    ringway.delete_queue("deleted").unwrap();
    let _in_use = ringway.consume("used").unwrap();
    drop((ringway.consume("auto").unwrap(), ringway.consume("used").unwrap()));
    let before = ringway.export().unwrap();

    restart(&mut daemon);
    assert_eq!(ringway.bindings().unwrap(), [Binding::to_queue("kept", "kept", "k")]);
    assert_eq!(Vec::from_iter(ringway.queues().unwrap().into_iter().map(|status| status.queue.name)), ["kept", "used"]);
    assert!(ringway.exchanges().unwrap().iter().all(|status| !["auto", "deleted"].contains(&&*status.exchange.name)));
    assert_eq!(ringway.export().unwrap(), before);
}

#[test]
fn what_others_deleted_is_forgotten_once_there_is_much_of_it() {
    let mut daemon = Daemon::start(&[]);
    let (ringway, other) = (connect(&daemon), daemon.connect());
    for number in 0..1030 {
        other.delete_queue(&ringway.declare_queue(queue(&number.to_string())).unwrap().name).unwrap();
    }
    restart(&mut daemon);
    assert_eq!(ringway.queues().unwrap().len(), 7);
}

#[test]
fn a_binding_and_a_consumer_wait_for_what_another_client_declares() {
    let mut daemon = Daemon::start(&[]);
    let (owner, ringway) = (connect(&daemon), connect(&daemon));
    owner.declare_queue(queue("theirs")).unwrap();
    ringway.bind(("amq.direct", "theirs", "k")).unwrap();
    let mut consumer = ringway.consume("theirs").unwrap();

    restart(&mut daemon);
    let observer = daemon.connect();
    eventually("the consumer has tried", || {
        consumer.try_recv().unwrap().is_none() && observer.clients().unwrap().len() == 2
    });
    owner.queues().unwrap();
    ringway.publisher().unwrap().publish(("amq.direct", "k"), "bound").unwrap();
    assert_eq!(receive(&mut consumer).body(), b"bound");
}

#[test]
fn calls_fail_once_the_time_has_run_out_and_what_cannot_be_declared_is_reported_once() {
    let mut daemon = Daemon::start(&[]);
    let ringway = daemon.options().reconnect(Duration::from_millis(100)).open().unwrap();
    ["changed", "q"].into_iter().for_each(|name| drop(ringway.declare_queue(queue(name)).unwrap()));
    let mut consumer = ringway.consume("q").unwrap();
    daemon.process.kill();
    assert!(matches!(consumer.recv(), Err(Error::Disconnected)));
    assert!(matches!(ringway.queues(), Err(Error::Disconnected)));

    restart(&mut daemon);
    daemon.connect().declare_queue(queue("changed").auto_delete()).unwrap();
    eventually("it tries again", || match ringway.queues().unwrap_err() {
        Error::Disconnected => false,
        error => {
            assert_mentions(&error, &["reconnected", "\"changed\""]);
            assert!(matches!(error, Error::NotRestored { refusals } if matches!(refusals[..], [Refusal::Conflict(_)])));
            true
        }
    });
    ringway.publisher().unwrap().publish(("", "q"), "back").unwrap();
    assert_eq!(receive(&mut consumer).body(), b"back");
}

#[test]
fn a_confirmed_persistent_message_that_was_unsettled_comes_again() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    ringway.declare_queue("durable").unwrap();
    let (mut publisher, route) = (ringway.publisher().unwrap(), ringway.prepare("", "durable").unwrap());
    publisher.publish(&route, "transient").unwrap();
    publisher.publish_many(Envelope::from(&route).persistent(), 6, 2, |body| body.copy_from_slice(b"stored")).unwrap();
    publisher.wait_for_confirms().unwrap();
    let mut consumer = ringway.consume_explicit("durable", Default::default()).unwrap();
    let mut next_body = || consumer.recv_timeout(PATIENCE).unwrap().unwrap().body().to_vec();
    assert_eq!([next_body(), next_body(), next_body()], [&b"transient"[..], b"stored", b"stored"]);
    restart(&mut daemon);
    assert_eq!([next_body(), next_body()], [b"stored"; 2]);
}

#[test]
fn a_call_outlives_two_daemons_in_a_row() {
    let (daemon, front) = (Daemon::start(&[]), Place::new());
    let (listener, socket) = (UnixListener::bind(front.socket()).unwrap(), daemon.place.socket());
    // Two daemons let the client open its connection, and die at its first call. The third is real.
    let doomed = std::thread::spawn({
        let front = front.socket();
        move || {
            for is_last in [false, true] {
                let mut client = listener.accept().unwrap().0;
                if is_last {
                    std::fs::remove_file(&front).unwrap();
                    std::os::unix::fs::symlink(&socket, &front).unwrap();
                }
                client.read_exact(&mut [0; 16]).unwrap();
                client.write_all(&Hello::ours().0).unwrap();
                let opened = Reply::Opened {
                    max_message_bytes: 1,
                    max_request_bytes: 4096,
                    membarrier: false,
                    prefaults: false,
                };
                read_message(&mut client);
                write_message(&mut client, &control::encode(&opened).unwrap());
                read_message(&mut client);
            }
        }
    });
    let ringway = daemon.options().socket(front.socket()).reconnect(PATIENCE).open().unwrap();
    ringway.declare_queue(queue("q")).unwrap();
    doomed.join().unwrap();
    daemon.connect().queue("q").unwrap();
}

#[test]
fn without_the_option_nothing_reconnects() {
    let mut daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    ringway.declare_queue(queue("q")).unwrap();
    restart(&mut daemon);
    assert!(matches!(ringway.queues(), Err(Error::Disconnected)));
    assert!(daemon.connect().queues().unwrap().is_empty());
}

#[test]
fn a_server_named_queue_gets_a_new_name_and_its_binding_and_consumer_follow() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    let mut names = vec![ringway.declare_queue(Queue::temporary()).unwrap().name];
    ringway.bind(("amq.direct", &*names[0], "k")).unwrap();
    let mut consumer = ringway.consume(&names[0]).unwrap();
    for _ in 0..2 {
        restart(&mut daemon);
        ringway.publisher().unwrap().publish(("amq.direct", "k"), "followed").unwrap();
        assert_eq!(receive(&mut consumer).body(), b"followed");
        let name = ringway.present_queue_name(&names[0]);
        assert!(consumer.queue() == name && !names.contains(&name));
        names.push(name);
    }
}

#[test]
fn a_request_after_a_restart_names_the_new_queue_of_replies() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    ringway.declare_queue(queue("service")).unwrap();
    let (mut requester, mut service) = (ringway.requester().unwrap(), ringway.consume("service").unwrap());
    restart(&mut daemon);
    let mut replier = ringway.publisher().unwrap();
    let pending = requester.send(("", "service"), "ping", PATIENCE).unwrap();
    replier.reply(receive(&mut service).message(), "pong").unwrap();
    assert_eq!(requester.wait(pending, PATIENCE).unwrap().body(), b"pong");
}

#[test]
fn a_tag_from_before_a_restart_settles_nothing() {
    let mut daemon = Daemon::start(&[]);
    let ringway = connect(&daemon);
    ringway.declare_queue(queue("q")).unwrap();
    let mut consumer = ringway.consume_explicit("q", Default::default()).unwrap();
    let mut tags = Vec::new();
    for body in ["old", "new"] {
        restart(&mut daemon);
        ringway.publisher().unwrap().publish(("", "q"), body).unwrap();
        tags.push(consumer.recv_timeout(PATIENCE).unwrap().unwrap().tag());
    }
    assert_eq!(tags[0].number(), tags[1].number());
    assert!(matches!(consumer.ack(tags[0]), Err(Error::StaleTag(_))));
    drop(consumer);
    assert_eq!(drain_text(&ringway, "q"), ["new"]);
}
