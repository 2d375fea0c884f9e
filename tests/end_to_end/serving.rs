//! The daemon as a process: its socket, its cores, its size and its end.

use crate::common::{
    BINARY, Daemon, PATIENCE, Place, Process, closed_output, counts, eventually, receive, ringway, run,
};
use ringway_ipc::Error;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

/// A field of a process's or thread's `status` file.
fn status_field(directory: impl AsRef<Path>, name: &str) -> String {
    let status = fs::read_to_string(directory.as_ref().join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim().into()
}

fn proc_directory(daemon: &Daemon) -> String {
    format!("/proc/{}", daemon.process.child.id())
}

/// The cores that each of the daemon's threads may run on.
fn thread_affinities(daemon: &Daemon) -> Vec<String> {
    let threads = fs::read_dir(proc_directory(daemon) + "/task").unwrap();
    threads.map(|thread| status_field(thread.unwrap().path(), "Cpus_allowed_list")).collect()
}

fn allowed_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}

/// A daemon with one router, and the core that it says it has taken.
fn start_pinned(flags: &[&str]) -> (Daemon, Option<String>) {
    let place = Place::new();
    let daemon = Daemon::launch(&place, &mut ringway(&place.socket(), &[&["serve"], flags].concat()));
    let core = daemon.process.stdout().split_once("routers: core ").map(|(_, core)| core.trim().to_owned());
    if let Some(core) = &core {
        eventually("a thread is pinned to that core", || thread_affinities(&daemon).contains(core));
    }
    (daemon, core)
}

/// One test, as its parts would otherwise take each other's cores.
#[test]
fn routers_take_allowed_cores_that_no_other_daemon_has() {
    let cores = allowed_cores();
    let lowest = cores[0].to_string();
    {
        let (first, second) = (start_pinned(&[]), start_pinned(&[]));
        // A daemon outside this test may hold a core, and then one of ours finds none left.
        assert!(first.1.is_none() || first.1 != second.1, "both took core {:?}", first.1);
    }
    let (daemon, core) = start_pinned(&["--cores", &lowest]);
    assert_eq!(core.as_ref(), Some(&lowest));
    let control_thread = sched_getaffinity(Some(rustix::process::Pid::from_child(&daemon.process.child))).unwrap();
    assert_eq!(control_thread.is_set(cores[0]), cores.len() == 1, "the control thread keeps off the router's core");
    drop(daemon);

    // A process inherits the cores of the thread that starts it.
    let restricted = std::thread::spawn(move || {
        let mut only_lowest = CpuSet::new();
        only_lowest.set(cores[0]);
        sched_setaffinity(None, &only_lowest).unwrap();
        let (daemon, core) = start_pinned(&[]);
        assert!(core.is_none_or(|core| core == lowest));
        assert!(thread_affinities(&daemon).iter().all(|allowed| *allowed == lowest));
        let outside = (cores[0] + 1).to_string();
        run(&mut ringway(&Place::new().socket(), &["serve", "--cores", &outside])).fails(&["core", &outside]);
    });
    restricted.join().unwrap();
}

#[test]
fn a_second_daemon_is_refused_and_a_dead_ones_socket_is_taken_over() {
    let mut first = Daemon::start(&[]);
    let place = first.place.clone();
    run(&mut place.serve(&[])).fails(&["ringway.sock"]);
    first.run(&["declare", "queue", "q"]).success();

    first.process.kill();
    assert!(place.socket().exists());
    assert!(matches!(first.options().open(), Err(Error::NoDaemon { .. })));
    let second = Daemon::launch(&place, &mut place.serve(&[]));
    assert_eq!(counts(&second.connect(), "q").routed, 0);
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let place = Place::new();
    let path = place.file("ringway.sock", "precious");
    run(&mut place.serve(&[])).fails(&["ringway.sock"]);
    assert_eq!(fs::read_to_string(path).unwrap(), "precious");
}

#[test]
fn the_socket_is_its_owners_alone_unless_a_group_is_named() {
    let access = |flags: &[&str]| {
        let socket = fs::metadata(Daemon::start(flags).place.socket()).unwrap();
        (socket.mode() & 0o777, socket.gid())
    };
    let group = rustix::process::getegid().as_raw();
    assert_eq!(access(&[]).0, 0o600);
    assert_eq!(access(&["--socket-group", &group.to_string()]), (0o660, group));
}

#[test]
fn clients_learn_that_the_daemon_has_ended_however_it_ends() {
    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        let mut daemon = Daemon::with_routers(2, &[]);
        let ringway = daemon.with_queues(&["q"]);
        let mut publisher = ringway.publisher().unwrap();
        let (mut polling, mut sleeping) = (ringway.consume("q").unwrap(), ringway.consume("q").unwrap());
        let sleeper = std::thread::spawn(move || sleeping.recv_timeout(PATIENCE).map(drop));
        let mut command = Process::spawn(&mut daemon.command(&["consume", "q"]));
        eventually("the command consumes", || counts(&ringway, "q").consumers == 3);

        daemon.process.signal(signal);
        let outcome = daemon.process.finish();
        if signal != Signal::KILL {
            outcome.success();
            assert!(!daemon.place.socket().exists());
        }
        assert!(matches!(sleeper.join().unwrap(), Err(Error::Disconnected)));
        eventually("polling fails", || matches!(polling.try_recv(), Err(Error::Disconnected)));
        let confirmed = publisher.publish(("", "q"), "lost").and_then(|()| publisher.wait_for_confirms());
        assert!(matches!(confirmed, Err(Error::Disconnected)));
        assert!(matches!(ringway.queues(), Err(Error::Disconnected)));
        command.finish().fails(&["the daemon stopped"]);
    }
}

#[test]
fn the_daemon_serves_when_nobody_reads_its_output() {
    let place = Place::new();
    let mut serve = place.serve(&["--log-level", "trace"]);
    let process = Process::spawn_with(&mut serve, |serve| serve.stdout(closed_output()).stderr(closed_output()));
    let mut daemon = Daemon { process, place };
    eventually("it listens", || daemon.options().open().is_ok());
    daemon.run(&["declare", "queue", "q"]).success();
    daemon.process.signal(Signal::TERM);
    daemon.process.finish().success();
}

#[test]
fn definitions_are_loaded_before_ready_and_bad_ones_stop_the_start() {
    let place = Place::new();
    let broken = place.file("broken.json", "{\n\"queues\": [{\"name\": \"q\"},]}");
    let outcome = run(&mut place.serve(&["--definitions", &broken]));
    assert_eq!(outcome.stdout, "");
    outcome.fails(&["broken.json", "line 2"]);
    assert!(!place.socket().exists());

    let good = place.file("good.json", r#"{"queues": [{"name": "q"}]}"#);
    let daemon = Daemon::launch(&place, &mut place.serve(&["--definitions", &good]));
    assert_eq!(counts(&daemon.connect(), "q").routed, 0);
}

#[test]
fn ten_thousand_queues_and_three_hundred_clients_fit_a_soft_limit_of_1024_files() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let place = Place::new();
    let mut serve = Command::new("sh");
    serve.args(["-c", r#"ulimit -Sn 1024 && exec "$@""#, "sh", BINARY, "serve", "--cores", "none", "--routers", "3"]);
    let daemon =
        Daemon::launch(&place, serve.arg("--socket").arg(place.socket()).arg("--data-dir").arg(place.data_dir()));

    let admin = daemon.connect();
    for queue in (0..10_000).map(|number| format!("q{number}")) {
        admin.declare_queue(&queue).unwrap();
        admin.bind(("amq.fanout", &*queue, "")).unwrap();
    }
    let mut clients = Vec::from_iter((0..300).map(|number| {
        let connection = daemon.connect();
        (connection.publisher().unwrap(), connection.consume(&format!("q{number}")).unwrap())
    }));
    assert_eq!(admin.clients().unwrap().len(), 301);
    for (number, (publisher, _)) in clients.iter_mut().enumerate() {
        publisher.publish(("", &format!("q{}", (number + 1) % 300)), "from a neighbour").unwrap();
        publisher.wait_for_confirms().unwrap();
    }
    admin.publisher().unwrap().publish(("amq.fanout", ""), "to all").unwrap();
    for (_, consumer) in &mut clients {
        assert_eq!(receive(consumer).body(), b"from a neighbour");
        assert_eq!(receive(consumer).body(), b"to all");
    }
    assert_eq!(admin.queues().unwrap().iter().map(|status| status.counts.routed).sum::<u64>(), 10_300);
}

#[test]
fn a_hundred_thousand_bindings_import_within_100_mib() {
    let queues = (0..1000).map(|queue| json!({"name": format!("q{queue}"), "vhost": "/", "durable": true}));
    let bindings = (0..100_000).map(|number| {
        json!({
            "source": "amq.topic", "vhost": "/", "destination": format!("q{}", number % 1000),
            "destination_type": "queue", "routing_key": format!("md.venue{}.symbol{number}.*", number % 50), "arguments": {},
        })
    });
    let definitions = json!({"queues": Value::from_iter(queues), "bindings": Value::from_iter(bindings)});
    let daemon = Daemon::start(&[]);
    let summary = daemon.run_with_input(&["import", "-"], definitions.to_string()).success();
    assert_eq!(summary, "imported 0 exchanges, 1000 queues and 100000 bindings\n");
    daemon.run(&["publish", "amq.topic", "md.venue49.symbol99999.bid", "m"]).success();
    assert_eq!(counts(&daemon.connect(), "q999").ready, 1);

    let peak = status_field(proc_directory(&daemon), "VmHWM");
    assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 100 << 10, "{peak}");
}

#[test]
fn spinning_routers_and_clients_deliver_time_out_and_notice_the_daemons_death() {
    use std::time::Duration;

    let mut daemon = Daemon::start(&["--wait", "spin"]);
    let connection = daemon.options().wait_strategy(ringway_ipc::WaitStrategy::Spin).open().unwrap();
    connection.declare_queue("q").unwrap();
    let (mut publisher, mut consumer) = (connection.publisher().unwrap(), connection.consume("q").unwrap());
    publisher.publish(("", "q"), "spun").unwrap();
    publisher.wait_for_confirms().unwrap();
    assert_eq!(crate::common::receive(&mut consumer).body(), b"spun");
    assert!(consumer.recv_timeout(Duration::from_millis(20)).unwrap().is_none());
    daemon.process.kill();
    assert!(matches!(consumer.recv_timeout(crate::common::PATIENCE), Err(Error::Disconnected)));
}
