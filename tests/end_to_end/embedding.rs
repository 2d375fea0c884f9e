//! The daemon inside this process, with the binary as the other process.

use crate::common::{Daemon, PATIENCE, Place, Process, counts, drain_text, eventually, input, receive, ringway, run};
use crate::forking::{expect_success, finish_child, fork, if_in_own_process, start_own_process};
use ringway::daemon::StartError;
use ringway::settings::Cores;
use ringway::{Embedded, Settings};
use ringway_ipc::{Connection, Envelope, Error, ExchangeType, HostedRouter, Overflow, Queue, WaitStrategy};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

fn settings(place: &Place, routers: usize) -> Settings {
    let (socket, data_dir) = (place.socket(), Some(place.data_dir()));
    Settings { socket, data_dir, routers, cores: Cores::Unpinned, ..Settings::default() }
}

/// A daemon, and a connection that turns it and has declared the queue `q`.
fn host(place: &Place, routers: usize) -> (Embedded, Connection) {
    with_queue(Embedded::start(settings(place, routers)).unwrap())
}

fn with_queue(daemon: Embedded) -> (Embedded, Connection) {
    let connection = daemon.turning_options().open().unwrap();
    connection.declare_queue("q").unwrap();
    (daemon, connection)
}

/// Turns until this thread has routed a message itself, which shows that it has the router.
fn take_the_router(daemon: &Embedded, connection: &Connection) {
    // They are dealt out among the routers, and only the first is turned.
    let mut publishers = [(); 3].map(|()| connection.publisher().unwrap());
    let began = Instant::now();
    loop {
        publishers.iter_mut().for_each(|publisher| publisher.publish(("amq.fanout", ""), "").unwrap());
        if daemon.turn() {
            // Closing them would hand the router back.
            return std::mem::forget(publishers);
        }
        assert!(began.elapsed() < PATIENCE, "this thread never got to route");
        std::thread::yield_now();
    }
}

with_one_and_three_routers!(
    it_serves_other_processes_with_no_turns,
    a_loop_of_turns_and_polls_gets_every_message_in_order,
    no_call_on_the_turning_thread_waits_for_itself,
    others_are_served_when_the_turns_stop,
    a_drop_during_a_panic_is_a_clean_stop,
    it_stops_while_other_threads_turn,
);

#[test]
fn a_publishers_turn_routes_what_it_has_published() {
    let place = Place::new();
    let (daemon, connection) = host(&place, 1);
    let (mut publisher, mut consumer) = (connection.publisher().unwrap(), connection.consume("q").unwrap());
    // A thread that is descheduled loses the router, which then routes by itself. So it may take some tries.
    eventually("a message waits for the turn, and no longer", || {
        while consumer.try_recv().unwrap().is_some() {}
        take_the_router(&daemon, &connection);
        publisher.publish(("", "q"), "now").unwrap();
        let waited = consumer.try_recv().unwrap().is_none();
        (0..100).for_each(|_| publisher.turn());
        waited && consumer.try_recv().unwrap().is_some()
    });
}

fn it_serves_other_processes_with_no_turns(routers: usize) {
    let place = Place::new();
    let daemon = Embedded::start(settings(&place, routers)).unwrap();
    run(&mut ringway(&place.socket(), &["declare", "queue", "q"])).success();
    run(&mut ringway(&place.socket(), &["publish", "", "q", "hello"])).success();
    let connection = daemon.options().open().unwrap();
    assert_eq!(drain_text(&connection, "q"), ["hello"]);

    assert!(daemon.is_running());
    daemon.stop().unwrap();
    assert!(!place.socket().exists());
    assert!(matches!(connection.queues(), Err(Error::Disconnected)));
}

fn a_loop_of_turns_and_polls_gets_every_message_in_order(routers: usize) {
    const COUNT: usize = 100_000;
    let place = Place::new();
    let (daemon, connection) = host(&place, routers);
    let mut consumer = connection.consume("q").unwrap();
    let lines = String::from_iter(
        (0..COUNT).map(|number| format!("{{\"exchange\": \"\", \"routing_key\": \"q\", \"body\": \"{number}\"}}\n")),
    );
    let mut publisher = Process::spawn(ringway(&place.socket(), &["publish", "--jsonl"]).stdin(input(lines)));
    let (began, mut next) = (Instant::now(), 0);
    while next < COUNT {
        // The pauses move the router back and forth between the threads.
        if next % 10_000 == 1 {
            daemon.stand_aside();
            std::thread::sleep(Duration::from_millis(1));
        }
        daemon.turn();
        if let Some(delivery) = consumer.try_recv().unwrap() {
            assert_eq!(delivery.body(), next.to_string().as_bytes());
            next += 1;
        }
        assert!(began.elapsed() < PATIENCE, "only {next} came");
    }
    publisher.finish().success();
}

fn no_call_on_the_turning_thread_waits_for_itself(routers: usize) {
    let place = Place::new();
    let (daemon, turning) = host(&place, routers);
    let spinning = daemon.turning_options().wait_strategy(WaitStrategy::Spin).open().unwrap();
    for connection in [turning.clone(), spinning, daemon.options().open().unwrap()] {
        let take = || take_the_router(&daemon, &turning);
        take();
        connection.declare_exchange(("x", ExchangeType::Direct)).unwrap();
        take();
        connection.bind(("x", "q", "k")).unwrap();
        let mut publisher = connection.publisher().unwrap();

        // Many times what a ring holds.
        take();
        (0..2000u32).for_each(|number| publisher.publish(("x", "k"), number.to_le_bytes().repeat(1024)).unwrap());
        take();
        for number in 0..20 {
            let mut loan = publisher.loan(1 << 20).unwrap();
            loan.fill(number);
            publisher.publish_loan(("x", "k"), loan).unwrap();
        }
        take();
        publisher.publish(Envelope::new("x", "k").persistent(), "kept").unwrap();
        publisher.wait_for_confirms().unwrap();

        let mut consumer = connection.consume("q").unwrap();
        take();
        (0..2000u32).for_each(|number| assert!(receive(&mut consumer).body() == number.to_le_bytes().repeat(1024)));
        (0..20).for_each(|number| assert!(receive(&mut consumer).body() == vec![number; 1 << 20]));
        assert_eq!(receive(&mut consumer).body(), b"kept");
        consumer.ack();
        take();
        drop((consumer, publisher));
        assert_eq!(counts(&connection, "q").messages(), 0);
    }
}

fn others_are_served_when_the_turns_stop(routers: usize) {
    let place = Place::new();
    let (daemon, connection) = host(&place, routers);
    take_the_router(&daemon, &connection);
    run(&mut ringway(&place.socket(), &["publish", "", "q", "hello"])).success();
    take_the_router(&daemon, &connection);
    assert_eq!(run(&mut ringway(&place.socket(), &["consume", "q", "--drain"])).success(), "hello\n");
}

fn a_drop_during_a_panic_is_a_clean_stop(routers: usize) {
    let place = Place::new();
    let application = || {
        let (daemon, connection) = host(&place, routers);
        let mut publisher = connection.publisher().unwrap();
        take_the_router(&daemon, &connection);
        publisher.publish(Envelope::new("", "q").persistent(), "neither routed nor confirmed").unwrap();
        std::mem::forget(publisher);
        std::panic::resume_unwind(Box::new("the application fails"));
    };
    assert!(std::thread::scope(|scope| scope.spawn(application).join()).unwrap_err().is::<&str>());
    assert!(!place.socket().exists());

    let daemon = Daemon::launch(&place, &mut place.serve(&[]));
    let mut consumer = daemon.connect().consume("q").unwrap();
    let delivery = receive(&mut consumer);
    // After a crash, it would be flagged.
    assert_eq!((delivery.body(), delivery.redelivered()), (&b"neither routed nor confirmed"[..], false));
}

fn it_stops_while_other_threads_turn(routers: usize) {
    let place = Place::new();
    let (daemon, connection) = host(&place, routers);
    let spinning = daemon.turning_options().wait_strategy(WaitStrategy::Spin).open().unwrap();
    let waiters = [&connection, &spinning].map(|connection| {
        let mut consumer = connection.consume("q").unwrap();
        std::thread::spawn(move || consumer.recv_timeout(PATIENCE).map(drop))
    });
    run(&mut ringway(&place.socket(), &["declare", "queue", "other"])).success();
    daemon.stop().unwrap();
    waiters.into_iter().for_each(|waiter| assert!(matches!(waiter.join().unwrap(), Err(Error::Disconnected))));
}

#[test]
fn a_publisher_that_a_full_queue_holds_back_goes_on_when_another_process_consumes() {
    const COUNT: usize = 200_000;
    let place = Place::new();
    let (_daemon, connection) = host(&place, 1);
    connection.declare_queue(Queue::new("narrow").max_length(100).overflow(Overflow::Block)).unwrap();
    let mut publisher = connection.publisher().unwrap();
    let mut consumer =
        Process::spawn(&mut ringway(&place.socket(), &["consume", "narrow", "--count", &COUNT.to_string()]));
    (0..COUNT).for_each(|number| publisher.publish(("", "narrow"), number.to_string()).unwrap());
    publisher.wait_for_confirms().unwrap();
    assert!(consumer.finish().success() == String::from_iter((0..COUNT).map(|number| format!("{number}\n"))));
}

/// Notes what a connection asks of its router.
#[derive(Debug, Default)]
struct Witness {
    turned: AtomicBool,
    stood_aside: AtomicBool,
}

impl HostedRouter for Witness {
    fn turn(&self) -> bool {
        self.turned.store(true, Relaxed);
        false
    }

    fn stand_aside(&self) {
        self.stood_aside.store(true, Relaxed);
    }
}

/// The router's own thread would take over without either, so no other test would miss them.
#[test]
fn a_turning_connection_turns_while_it_waits_and_stands_aside_before_it_blocks() {
    let (daemon, witness) = (Daemon::start(&[]), Arc::new(Witness::default()));
    daemon.with_queues(&["q"]);
    let mut consumer = daemon.options().turning(witness.clone()).open().unwrap().consume("q").unwrap();
    assert!(witness.stood_aside.swap(false, Relaxed) && !witness.turned.load(Relaxed));
    eventually("a wait ends in sleep", || {
        assert!(!consumer.wait(Duration::from_millis(20)).unwrap());
        witness.stood_aside.load(Relaxed)
    });
    assert!(witness.turned.load(Relaxed));
}

#[test]
fn a_second_daemon_on_the_socket_is_refused() {
    let place = Place::new();
    let (_daemon, connection) = host(&place, 1);
    assert!(matches!(Embedded::start(settings(&place, 1)), Err(StartError::AlreadyRunning(_))));
    assert!(matches!(Embedded::start(settings(&Place::new(), 0)), Err(StartError::Setting(_))));
    connection.queue("q").unwrap();
}

/// For each thread of a process: its state, and how often it has left a core.
fn activity(process: &Process) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
    let statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).ok());
    let wanted = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches");
    statuses.map(|status| status.lines().filter(wanted).collect()).collect()
}

#[test]
fn an_idle_application_sleeps_until_another_process_wakes_it() {
    if_in_own_process(|| {
        let (_daemon, connection) = host_in_own_process();
        let (mut requests, mut publisher) = (connection.consume("q").unwrap(), connection.publisher().unwrap());
        println!("ready");
        loop {
            let request = requests.recv().unwrap();
            publisher.reply(request.message(), request.body().to_ascii_uppercase()).unwrap();
        }
    });
    let place = Place::new();
    let application = start_own_process("embedding::an_idle_application_sleeps_until_another_process_wakes_it", &place);
    eventually("the application is ready", || application.stdout().ends_with("ready\n"));
    for _ in 0..3 {
        eventually("none of its threads runs for a while", || {
            let before = activity(&application);
            std::thread::sleep(Duration::from_millis(100));
            before.iter().all(|thread| thread.contains("sleeping")) && activity(&application) == before
        });
        let reply = run(&mut ringway(&place.socket(), &["request", "", "q", "hello", "--timeout", "60"])).success();
        assert_eq!(reply, "HELLO\n");
    }
}

#[test]
fn a_forked_child_neither_turns_nor_stops_its_parents_daemon() {
    if_in_own_process(|| {
        let (daemon, connection) = host_in_own_process();
        let mut publisher = connection.publisher().unwrap();
        take_the_router(&daemon, &connection);
        publisher.publish(("", "q"), "once").unwrap();
        let Some(child) = fork() else {
            finish_child(|| {
                assert!(!daemon.turn() && !daemon.is_running());
                daemon.stop().unwrap();
            })
        };
        expect_success(child);
        publisher.wait_for_confirms().unwrap();
        assert_eq!(drain_text(&daemon.options().open().unwrap(), "q"), ["once"]);
    });
    let place = Place::new();
    let mut application =
        start_own_process("embedding::a_forked_child_neither_turns_nor_stops_its_parents_daemon", &place);
    application.finish().success();
}

/// Like [`host`], on the socket that the environment names.
fn host_in_own_process() -> (Embedded, Connection) {
    let defaults = Settings::default();
    let data_dir = Some(defaults.socket.with_extension("data"));
    with_queue(Embedded::start(Settings { data_dir, cores: Cores::Unpinned, ..defaults }).unwrap())
}
