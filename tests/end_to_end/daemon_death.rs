//! A daemon that is killed or stopped under its clients.

use crate::common::{Daemon, Process, drain_text, eventually, receive};
use ringway_ipc::{Connection, Error, Overflow, Publisher, Queue, wait_any};
use rustix::process::Signal;
use std::fs;
use std::time::{Duration, Instant};

/// Returns once every thread of the daemon stands still.
pub fn stop(daemon: &Daemon) {
    daemon.process.signal(Signal::STOP);
    eventually("the daemon has stopped", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", daemon.process.child.id())).unwrap();
        threads.all(|thread| {
            fs::read_to_string(thread.unwrap().path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        })
    });
}

/// A publisher that has room in its ring and no cause to look at the socket.
fn warm_publisher(ringway: &Connection) -> Publisher {
    let mut publisher = ringway.publisher().unwrap();
    publisher.publish(("", "q"), "warm").unwrap();
    publisher.wait_for_confirms().unwrap();
    publisher
}

#[test]
fn the_first_call_of_any_kind_fails_a_second_after_the_daemon_was_killed() {
    let mut daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q", "empty"]);
    let route = ringway.prepare("", "q").unwrap();
    let mut publishers = [(); 8].map(|()| warm_publisher(&ringway));
    let mut consumer = ringway.consume("empty").unwrap();
    daemon.process.kill();
    std::thread::sleep(Duration::from_secs(1));

    let [named, prepared, trying, claiming, batching, many, polling, taking] = &mut publishers;
    let outcomes = [
        named.publish(("", "q"), "late"),
        prepared.publish(&route, "late"),
        trying.try_publish(&route, "late"),
        claiming.claim(&route, 4).map(drop),
        batching.batch().publish(("", "q"), "late"),
        many.publish_many(&route, 4, 2, |_| {}),
        polling.poll_confirms().map(drop),
        taking.take_returned().map(drop),
        consumer.try_recv().map(drop),
    ];
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Disconnected))), "{outcomes:?}");
    assert!(publishers.iter().all(|publisher| publisher.published() == 1 && publisher.unconfirmed().is_empty()));
}

/// Waits or polls, and gives `Ok` to be called again.
type Call = Box<dyn FnMut() -> ringway_ipc::Result<()> + Send>;

fn one_call_on_each_kind_of_handle(ringway: &Connection) -> Vec<(&'static str, Call)> {
    fn on<H: Send + 'static>(mut handle: H, call: fn(&mut H) -> ringway_ipc::Result<()>) -> Call {
        Box::new(move || call(&mut handle))
    }
    let in_order = || ringway.consume("empty").unwrap();
    let explicit = || ringway.consume_explicit("empty", Default::default()).unwrap();
    let (publisher, requester) = (|| ringway.publisher().unwrap(), || ringway.requester().unwrap());
    vec![
        ("recv", on(in_order(), |consumer| consumer.recv().map(drop))),
        ("try_recv", on(in_order(), |consumer| consumer.try_recv().map(drop))),
        ("try_recv_many", on(in_order(), |consumer| consumer.try_recv_many(9, |_| {}).map(drop))),
        ("wait_any", on([in_order(), in_order()], |consumers| wait_any(consumers, Duration::MAX).map(drop))),
        ("explicit recv", on(explicit(), |consumer| consumer.recv().map(drop))),
        ("explicit try_recv", on(explicit(), |consumer| consumer.try_recv().map(drop))),
        ("get", on(ringway.getter("empty").unwrap(), |getter| getter.get().map(drop))),
        ("request", on(requester(), |requester| requester.request(("", "q"), "?", Duration::MAX).map(drop))),
        ("publish", on(publisher(), |publisher| publisher.publish(("amq.direct", ""), "unroutable"))),
        ("blocked publish", on(publisher(), |publisher| publisher.publish(("", "full"), [0; 8192]))),
        ("poll_confirms", on(publisher(), |publisher| publisher.poll_confirms().map(drop))),
        (
            "wait_for_confirms",
            on(publisher(), |publisher| {
                publisher.publish(("", "full"), "").and_then(|()| publisher.wait_for_confirms())
            }),
        ),
        ("queues", on(ringway.clone(), |ringway| ringway.queues().map(drop))),
    ]
}

/// With `--nocapture` it prints how soon.
#[test]
fn every_kind_of_handle_learns_of_a_kill_while_it_waits_or_polls() {
    let mut daemon = Daemon::with_routers(2, &[]);
    let observer = daemon.with_queues(&["q", "empty"]);
    observer.declare_queue(Queue::new("full").max_length(1).overflow(Overflow::Block)).unwrap();
    let kinds = one_call_on_each_kind_of_handle(&observer).len();
    // Each has a connection of its own, so that none learns it from another.
    let threads = Vec::from_iter((0..kinds).map(|kind| {
        let (name, mut call) = one_call_on_each_kind_of_handle(&daemon.connect()).swap_remove(kind);
        let thread = std::thread::spawn(move || {
            loop {
                match call() {
                    Ok(()) => std::thread::sleep(Duration::from_millis(1)),
                    Err(error) => return (error, Instant::now()),
                }
            }
        });
        (name, thread)
    }));
    eventually("two publishers are blocked", || {
        observer.clients().unwrap().iter().filter(|client| !client.blocked_by.is_empty()).count() == 2
    });
    // Long enough for those that wait to fall asleep.
    std::thread::sleep(Duration::from_millis(100));
    let killed = Instant::now();
    daemon.process.kill();
    for (name, thread) in threads {
        eventually(&format!("{name} fails"), || thread.is_finished());
        let (error, when) = thread.join().unwrap();
        assert!(matches!(error, Error::Disconnected) && when > killed, "{name}: {error:?}");
        println!("{name}: {:?}", when - killed);
    }
}

#[test]
fn a_publisher_tells_what_a_dead_daemon_never_confirmed() {
    let mut daemon = Daemon::start(&[]);
    let mut publisher = warm_publisher(&daemon.with_queues(&["q"]));
    stop(&daemon);
    (0..3).for_each(|_| publisher.publish(("", "q"), "lost").unwrap());
    publisher.wait_for_confirms_up_to(1).unwrap();
    assert_eq!(publisher.poll_confirms().unwrap(), 1);
    daemon.process.kill();
    assert!(matches!(publisher.wait_for_confirms_up_to(2), Err(Error::Disconnected)));
    assert_eq!(publisher.unconfirmed(), 2..5);
}

#[test]
fn calls_to_a_stopped_daemon_time_out_and_the_connection_outlives_that() {
    let daemon = Daemon::start(&[]);
    let observer = daemon.with_queues(&["q", "dropped"]);
    // Any call may time out on a loaded machine, so those that must succeed are repeated.
    fn patiently<T>(mut call: impl FnMut() -> ringway_ipc::Result<T>) -> T {
        let mut outcome = None;
        eventually("the daemon answers", || {
            outcome = Some(call()).filter(|outcome| !matches!(outcome, Err(Error::TimedOut)));
            outcome.is_some()
        });
        outcome.unwrap().unwrap()
    }
    let ringway = patiently(|| daemon.options().timeout(Duration::from_millis(200)).open());
    let (mut kept, dropped) = (patiently(|| ringway.consume("q")), patiently(|| ringway.consume("dropped")));

    stop(&daemon);
    assert!(matches!(ringway.consume("dropped"), Err(Error::TimedOut)));
    assert!(matches!(ringway.declare_queue("never sent"), Err(Error::TimedOut)));
    assert!(matches!(daemon.options().timeout(Duration::from_millis(50)).open(), Err(Error::TimedOut)));
    drop(dropped);
    daemon.process.signal(Signal::CONT);

    let names = Vec::from_iter(patiently(|| ringway.queues()).into_iter().map(|status| status.queue.name));
    assert_eq!(names, ["dropped", "q"]);
    // Neither the consumer that was dropped nor the one that opened too late takes a turn.
    let mut publisher = observer.publisher().unwrap();
    publisher.publish(("", "dropped"), "kept").unwrap();
    publisher.publish(("", "q"), "still served").unwrap();
    assert_eq!(drain_text(&observer, "dropped"), ["kept"]);
    assert_eq!(receive(&mut kept).body(), b"still served");
}

#[test]
fn a_request_that_a_stopped_daemon_took_half_of_is_finished_later() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.options().timeout(Duration::from_secs(1)).open().unwrap();
    stop(&daemon);
    let json = r#"{"queues": [{"name": "imported"}]}"#.to_owned() + &" ".repeat(250 << 10);
    assert!(matches!(ringway.import(json, "/", false), Err(Error::TimedOut)));
    daemon.process.signal(Signal::CONT);
    eventually("the import has taken effect", || ringway.queue("imported").is_ok());
}

#[test]
fn dropping_a_handle_does_not_wait_for_another_threads_call() {
    let daemon = Daemon::start(&[]);
    let observer = daemon.with_queues(&["q"]);
    let ringway = daemon.options().timeout(Duration::MAX).open().unwrap();
    let consumer = ringway.consume("q").unwrap();
    stop(&daemon);
    let caller = std::thread::spawn(move || (ringway.queues().map(drop), ringway));
    let dropper = std::thread::spawn(move || {
        // Most likely after the call has begun. Either order must work.
        std::thread::sleep(Duration::from_millis(50));
        drop(consumer);
    });
    eventually("the drop returns", || dropper.is_finished());
    daemon.process.signal(Signal::CONT);
    let (outcome, _still_open) = caller.join().unwrap();
    outcome.unwrap();
    eventually("the consumer is closed", || observer.queue("q").unwrap().consumers.is_empty());
}

#[test]
fn the_watcher_sleeps_takes_no_signals_and_wakes_an_idle_consumer() {
    let mut daemon = Daemon::start(&[]);
    daemon.with_queues(&["q"]);
    let mut client = Process::spawn(&mut daemon.command(&["consume", "q"]));
    let tasks = format!("/proc/{}/task", client.child.id());
    let statuses = || {
        let threads = fs::read_dir(&tasks).unwrap();
        Vec::from_iter(threads.filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).ok()))
    };
    let watcher = || statuses().into_iter().find(|status| status.contains("ringway-watch"));
    eventually("the watcher sleeps undisturbed", || {
        let before = watcher();
        std::thread::sleep(Duration::from_millis(300));
        let switches = |status: &str| status.split_once("voluntary_ctxt_switches").unwrap().1.to_owned();
        before.zip(watcher()).is_some_and(|(before, after)| switches(&before) == switches(&after))
    });
    let status = watcher().unwrap();
    let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
    let blocked = u64::from_str_radix(blocked, 16).unwrap();
    assert!([Signal::INT, Signal::TERM, Signal::USR1].iter().all(|signal| blocked >> (signal.as_raw() - 1) & 1 == 1));
    daemon.process.kill();
    client.finish().fails(&["the daemon stopped"]);
}
