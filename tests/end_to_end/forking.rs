//! Children of `fork`. Each test runs again in a process of its own, which forks, as a child of the
//! test harness would inherit other tests' locks and descriptors.

#![allow(unsafe_code)]

use crate::common::{Daemon, Place, Process, counts, drain_text, eventually, receive};
use ringway_ipc::{Connection, Error};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const ROLE: &str = "RINGWAY_TEST_FORKS";

/// In a test's own process, runs `body` and exits.
pub fn if_in_own_process(body: impl FnOnce()) {
    if std::env::var_os(ROLE).is_some() {
        body();
        std::process::exit(0);
    }
}

/// Starts a test's own process, pointed at the socket of `place`.
pub fn start_own_process(test: &str, place: &Place) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture", "--test-threads=1"]);
    Process::spawn(command.env(ROLE, "1").env("RINGWAY_SOCKET", place.socket()).stdin(Stdio::piped()))
}

/// In the test's own process, runs `parent` and exits. In the harness, starts that process, with a daemon.
fn in_own_process(test: &str, parent: impl FnOnce()) -> (Daemon, Process) {
    if_in_own_process(parent);
    let daemon = Daemon::start(&[]);
    let process = start_own_process(&format!("forking::{test}"), &daemon.place);
    (daemon, process)
}

/// The child's id in the parent, and `None` in the child.
pub fn fork() -> Option<Pid> {
    // SAFETY: The child uses only the allocator, which the C library keeps usable, and the client.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    Pid::from_raw(pid)
}

pub fn finish_child(run: impl FnOnce()) -> ! {
    let failed = catch_unwind(AssertUnwindSafe(run)).is_err();
    // SAFETY: It only ends the process.
    unsafe { libc::_exit(failed.into()) }
}

#[track_caller]
pub fn expect_success(child: Pid) {
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

#[track_caller]
fn assert_forked<T: std::fmt::Debug>(outcome: ringway_ipc::Result<T>) {
    assert!(matches!(outcome, Err(Error::Forked)), "{outcome:?}");
}

#[test]
fn inherited_handles_fail_and_leave_the_parents_alone() {
    let (daemon, mut parent) = in_own_process("inherited_handles_fail_and_leave_the_parents_alone", || {
        let ringway = Connection::open().unwrap();
        ["in", "out", "child"].into_iter().for_each(|queue| drop(ringway.declare_queue(queue).unwrap()));
        let (mut publisher, route) = (ringway.publisher().unwrap(), ringway.prepare("", "out").unwrap());
        let mut consumer = ringway.consume("in").unwrap();
        ["first", "second"].into_iter().for_each(|body| publisher.publish(("", "in"), body).unwrap());
        publisher.wait_for_confirms().unwrap();
        let delivery = receive(&mut consumer);
        let mut claim = publisher.claim(&route, 6).unwrap();
        claim.body().copy_from_slice(b"parent");

        let Some(child) = fork() else {
            claim.body().copy_from_slice(b"child!");
            claim.commit();
            let blank = delivery.body() == [0; 5] && delivery.routing_key().is_empty();
            delivery.ack();
            finish_child(|| {
                assert!(blank);
                assert_forked(publisher.publish(&route, "child"));
                assert_forked(publisher.publish(("amq.direct", ""), "child"));
                assert_forked(publisher.wait_for_confirms());
                assert_forked(consumer.recv());
                assert_forked(ringway.purge("in"));
                assert_forked(ringway.publisher());

                // Its descriptors take the numbers that the inherited ones had.
                let own = Connection::open().unwrap();
                let (mut own_publisher, mut own_consumer) = (own.publisher().unwrap(), own.consume("child").unwrap());
                assert!(matches!(own_publisher.publish(&route, "child"), Err(Error::ForeignRoute)));
                drop((publisher, consumer, route, ringway));
                own_publisher.publish(("", "child"), "its own").unwrap();
                assert_eq!(receive(&mut own_consumer).body(), b"its own");
                assert_eq!(counts(&own, "in").in_flight, 2);
            })
        };
        expect_success(child);
        assert_eq!((counts(&ringway, "in").settled, counts(&ringway, "out").routed), (0, 0));
        assert_eq!(delivery.body(), b"first");
        claim.commit();
        publisher.wait_for_confirms().unwrap();
        assert_eq!(receive(&mut consumer).body(), b"second");
    });
    parent.finish().success();
    assert_eq!(drain_text(&daemon.connect(), "out"), ["parent"]);
}

#[test]
fn a_childs_verdicts_and_requests_change_nothing_for_its_parent() {
    let (daemon, mut parent) = in_own_process("a_childs_verdicts_and_requests_change_nothing_for_its_parent", || {
        let ringway = Connection::open().unwrap();
        ringway.declare_queue("q").unwrap();
        let mut publisher = ringway.publisher().unwrap();
        ["got", "held", "borrowed"].into_iter().for_each(|body| publisher.publish(("", "q"), body).unwrap());
        let (mut getter, mut requester) = (ringway.getter("q").unwrap(), ringway.requester().unwrap());
        let got = getter.get().unwrap().unwrap().tag();
        let mut consumer = ringway.consume_explicit("q", Default::default()).unwrap();
        let held = consumer.recv().unwrap().tag();
        let borrowed = consumer.recv().unwrap();

        let Some(child) = fork() else {
            borrowed.reject();
            finish_child(|| {
                assert_forked(consumer.ack(held));
                assert_forked(consumer.try_recv());
                assert_forked(consumer.cancel());
                assert_forked(getter.ack(got));
                assert_forked(getter.get());
                assert_forked(requester.request(("", "q"), "child", Duration::MAX));
                drop((consumer, getter, requester));
            })
        };
        expect_success(child);
        let after = counts(&ringway, "q");
        assert_eq!((after.routed, after.in_flight, after.consumers), (3, 3, 1));
        ringway.queue(requester.reply_queue()).unwrap();
        borrowed.ack();
        getter.ack(got).unwrap();
    });
    parent.finish().success();
    assert_eq!(drain_text(&daemon.connect(), "q"), ["held"]);
}

#[test]
fn a_child_can_neither_change_nor_publish_its_parents_loans() {
    const LEN: usize = 1 << 20;
    let (daemon, mut parent) = in_own_process("a_child_can_neither_change_nor_publish_its_parents_loans", || {
        let ringway = Connection::open().unwrap();
        ringway.declare_queue("q").unwrap();
        let (mut publisher, mut consumer) = (ringway.publisher().unwrap(), ringway.consume("q").unwrap());
        let [mut sent, mut kept] = [(); 2].map(|()| publisher.loan(LEN).unwrap());
        sent.fill(1);
        kept.fill(2);
        publisher.publish_loan(("", "q"), sent).unwrap();
        let delivery = receive(&mut consumer);
        assert!(delivery.message().is_loaned());

        let Some(child) = fork() else {
            let blank = delivery.body() == [0; LEN];
            finish_child(|| {
                assert!(blank);
                kept.fill(3);
                assert_forked(publisher.publish_loan(("", "q"), kept).map_err(|unpublished| unpublished.error));
                assert_forked(publisher.loan(LEN).map(drop));
                drop((publisher, consumer, ringway));
            })
        };
        expect_success(child);
        assert!(delivery.body() == [1; LEN]);
        publisher.publish_loan(("", "q"), kept).unwrap();
        assert!(receive(&mut consumer).body() == [2; LEN]);
    });
    parent.finish().success();
    assert_eq!(counts(&daemon.connect(), "q").routed, 2);
}

#[test]
fn a_child_does_not_go_on_with_a_run_of_fanned_out_messages() {
    let (daemon, mut parent) = in_own_process("a_child_does_not_go_on_with_a_run_of_fanned_out_messages", || {
        let ringway = Connection::open().unwrap();
        let mut consumers = Vec::from_iter((0..4).map(|number| {
            let queue = ringway.declare_queue(&number.to_string()).unwrap().name;
            ringway.bind(("amq.fanout", &*queue, "")).unwrap();
            ringway.consume(&queue).unwrap()
        }));
        let route = ringway.prepare("amq.fanout", "").unwrap();
        ringway.publisher().unwrap().publish_many(&route, 256, 20, |body| body.fill(7)).unwrap();
        receive(&mut consumers[0]).ack();
        let Some(child) = fork() else { finish_child(|| assert_forked(consumers[0].try_recv())) };
        expect_success(child);
        assert_eq!(receive(&mut consumers[0]).body(), [7; 256]);
    });
    parent.finish().success();
    assert_eq!(counts(&daemon.connect(), "0").settled, 1);
}

#[test]
fn a_child_does_not_keep_its_dead_parents_connection_alive() {
    let (daemon, mut parent) = in_own_process("a_child_does_not_keep_its_dead_parents_connection_alive", || {
        let ringway = Connection::open().unwrap();
        ringway.declare_queue("q").unwrap();
        ringway.publisher().unwrap().publish(("", "q"), "held").unwrap();
        let mut consumer = ringway.consume("q").unwrap();
        let _held = receive(&mut consumer);
        if fork().is_none() {
            // It lives until the test closes its input.
            finish_child(|| drop(std::io::stdin().read(&mut [0])));
        }
        kill_process(getpid(), Signal::KILL).unwrap();
    });
    let _keeps_the_child = parent.child.stdin.take();
    assert_eq!(parent.finish().status.code(), None);
    let ringway = daemon.connect();
    let mut consumer = ringway.consume("q").unwrap();
    assert!(receive(&mut consumer).redelivered());
    eventually("the parent's connection is gone", || ringway.clients().unwrap().len() == 1);
}

#[test]
fn a_child_needs_no_lock_that_another_thread_held() {
    let (daemon, mut parent) = in_own_process("a_child_needs_no_lock_that_another_thread_held", || {
        static DONE: AtomicBool = AtomicBool::new(false);
        let ringway = Connection::options().reconnect(Duration::MAX).open().unwrap();
        ringway.declare_queue("q").unwrap();
        let (consumer, route) = (ringway.consume("q").unwrap(), ringway.prepare("", "q").unwrap());
        let busy = ringway.clone();
        let thread = std::thread::spawn(move || {
            while !DONE.load(Relaxed) {
                busy.declare_queue("other").unwrap();
                drop((busy.consume("other").unwrap(), busy.prepare("", "other").unwrap()));
            }
        });
        for _ in 0..30 {
            let Some(child) = fork() else {
                finish_child(|| {
                    assert_forked(ringway.declare_queue("q"));
                    drop((consumer, route, ringway));
                    Connection::open().unwrap().publisher().unwrap().publish(("", "q"), "child").unwrap();
                })
            };
            expect_success(child);
        }
        DONE.store(true, Relaxed);
        thread.join().unwrap();
    });
    parent.finish().success();
    assert_eq!(counts(&daemon.connect(), "q").routed, 30);
}
