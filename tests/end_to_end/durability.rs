//! What survives a restart or a kill, and what the daemon does about a data directory that is torn, damaged or full.

use crate::backlog::{attempt, body, expect, number, publish, publish_until_blocked};
use crate::common::{BINARY, Daemon, PATIENCE, Place, Process, assert_mentions, counts, drain, eventually, run};
use ringway::settings::{Cores, Settings};
use ringway_ipc::{
    Binding, Connection, ConsumeOptions, Envelope, Error, Exchange, ExchangeType, Fullness, Properties, Publisher,
    Queue, Table,
};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::json;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// Runs each of the named functions with the signal for a clean stop, and with that for a crash.
macro_rules! with_a_stop_and_a_kill {
    ($($test:ident),* $(,)?) => {
        mod stop {
            $(#[test] fn $test() { super::$test(super::Signal::TERM) })*
        }
        mod kill {
            $(#[test] fn $test() { super::$test(super::Signal::KILL) })*
        }
    };
}

with_a_stop_and_a_kill!(
    the_durable_topology_survives_and_works,
    persistent_messages_survive_whole_with_any_number_of_routers,
    a_backlog_on_disk_keeps_only_its_persistent_messages,
    time_to_live_runs_while_the_daemon_is_down,
    what_was_settled_purged_or_deleted_stays_gone,
    whatever_a_consumer_may_have_seen_is_flagged,
    the_newest_messages_are_flagged_likewise,
    a_rejected_message_is_in_its_queue_or_dead_lettered,
    a_sound_directory_gives_no_warning,
);

const THREE_ROUTERS: [&str; 2] = ["--routers", "3"];

fn stored_in(queue: &str) -> Envelope<'_> {
    Envelope::new("", queue).persistent()
}

fn drain_numbers(ringway: &Connection, queue: &str) -> Vec<u64> {
    drain(ringway, queue, |message| number(message.body()))
}

fn prefetch(count: u16) -> ConsumeOptions {
    ConsumeOptions { prefetch: Some(count), ..ConsumeOptions::default() }
}

fn the_durable_topology_survives_and_works(signal: Signal) {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["short", "unbound", "deleted"]);
    let pdf = Table::new().with("format", "pdf").unwrap();
    ringway.declare_vhost("other").unwrap();
    ringway.declare_exchange(("front", ExchangeType::Topic)).unwrap();
    ringway.declare_exchange(Exchange { internal: true, ..Exchange::new("back", ExchangeType::Headers) }).unwrap();
    ringway.declare_queue(Queue::new("ruled").max_priority(4).dead_letter_exchange("front")).unwrap();
    ringway.bind(Binding::to_exchange("front", "back", "report.*")).unwrap();
    ringway.bind(Binding::to_queue("back", "short", "").with_arguments(pdf.clone())).unwrap();
    ["unbound", "deleted"].into_iter().for_each(|queue| ringway.bind(("front", queue, "#")).unwrap());
    ringway.unbind(("front", "unbound", "#")).unwrap();
    ringway.delete_queue("deleted").unwrap();
    let policy = json!({"name": "two", "pattern": "^short$", "apply-to": "queues", "definition": {"max-length": 2}});
    ringway.import(json!({"policies": [policy]}).to_string(), "/", true).unwrap();
    let durable = ringway.export().unwrap();

    ringway.declare_exchange(Exchange { durable: false, ..Exchange::new("brief", ExchangeType::Fanout) }).unwrap();
    ringway.declare_queue(Queue::new("brief").transient()).unwrap();
    ringway.declare_queue(Queue::new("mine").exclusive()).unwrap();
    for binding in [("brief", "short", ""), ("front", "brief", "#"), ("front", "mine", "#")] {
        ringway.bind(binding).unwrap();
    }
    publish(&ringway, stored_in("brief"), 0..3, 8);

    let daemon = daemon.restart(signal, &THREE_ROUTERS);
    let ringway = daemon.connect();
    assert_eq!(ringway.export().unwrap(), durable);
    let names = Vec::from_iter(ringway.queues().unwrap().into_iter().map(|status| status.queue.name));
    assert_eq!(names, ["ruled", "short", "unbound"]);
    let properties = Properties { headers: Some(pdf), ..Properties::default() };
    publish(&ringway, Envelope::new("front", "report.daily").properties(&properties), 0..5, 8);
    assert_eq!(drain_numbers(&ringway, "short"), [3, 4]);
    ringway.declare_queue("brief").unwrap();
    assert_eq!(["unbound", "brief"].map(|queue| counts(&ringway, queue).routed), [0, 0]);
}

fn persistent_messages_survive_whole_with_any_number_of_routers(signal: Signal) {
    const QUEUES: [&str; 3] = ["a", "b", "c"];
    let properties = |n: u64| Properties {
        headers: Some(Table::new().with("n", n as i64).unwrap()),
        delivery_mode: Some(2),
        priority: Some(n as u8 % 3),
        expiration: Some("3600000".into()),
        timestamp: Some(n),
        ..Properties::default()
    };
    let mut daemon = Daemon::start(&[]);
    for queue in QUEUES {
        daemon.connect().declare_queue(Queue::new(queue).max_priority(2)).unwrap();
        daemon.connect().bind(("amq.topic", queue, "#")).unwrap();
    }
    // Each run gives the same route id another meaning.
    for (round, routers) in [(0, "3"), (1, "2"), (2, "1")] {
        let ringway = daemon.connect();
        let route = ringway.prepare("amq.topic", &format!("round.{round}")).unwrap();
        for n in round * 10..round * 10 + 10 {
            publish(&ringway, Envelope::from(&route).properties(&properties(n)), n..n + 1, 8 + 100 * n as usize);
        }
        publish(&ringway, &route, 100..110, 8);
        daemon = daemon.restart(signal, &["--routers", routers]);
    }

    let ringway = daemon.connect();
    let _same_id = ringway.prepare("amq.topic", "live").unwrap();
    let mut expected = Vec::from_iter(0..30);
    expected.sort_by_key(|n| 2 - n % 3);
    for queue in QUEUES {
        let found = drain(&ringway, queue, |message| {
            let n = number(message.body());
            assert_eq!((message.exchange(), message.routing_key()), ("amq.topic", &*format!("round.{}", n / 10)));
            assert_eq!((message.body().len(), message.properties()), (8 + 100 * n as usize, properties(n)));
            assert!(message.persistent());
            n
        });
        assert_eq!(found, expected);
    }
}

fn a_backlog_on_disk_keeps_only_its_persistent_messages(signal: Signal) {
    let daemon = Daemon::start(&["--max-backlog-bytes", "1MiB"]);
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    for n in 0..6_000 {
        let to = if n % 2 == 0 { stored_in("q") } else { Envelope::new("", "q") };
        publisher.publish(to, body(n, if n == 3_000 { 5 << 20 } else { 4096 })).unwrap();
    }
    publisher.wait_for_confirms().unwrap();
    let has_files = |place: &Place, kind: &str| place.data_files().keys().any(|name| name.ends_with(kind));
    assert!(has_files(&daemon.place, ".log") && has_files(&daemon.place, ".spill"));

    let daemon = daemon.restart(signal, &THREE_ROUTERS);
    assert!(!has_files(&daemon.place, ".spill"));
    let ringway = daemon.connect();
    publish(&ringway, ("", "q"), 6_000..6_001, 8);
    assert!(drain_numbers(&ringway, "q").into_iter().eq((0..=6_000).step_by(2)));
    eventually("the space is given back", || daemon.place.data_files().values().sum::<u64>() < 2 << 20);
}

fn time_to_live_runs_while_the_daemon_is_down(signal: Signal) {
    const TTL: Duration = Duration::from_secs(1);
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["dead"]);
    for (queue, ttl) in [("brief", TTL), ("unwatched", TTL), ("lasting", 3600 * TTL)] {
        let ruled = Queue::new(queue).message_ttl(ttl).dead_letter_exchange("").dead_letter_routing_key("dead");
        ringway.declare_queue(ruled).unwrap();
        publish(&ringway, stored_in(queue), 0..3, 8);
    }
    let place = daemon.stop(signal);
    std::thread::sleep(TTL + Duration::from_millis(10));

    let daemon = Daemon::launch(&place, &mut place.serve(&[]));
    let ringway = daemon.connect();
    assert!(ringway.get("brief").unwrap().is_none());
    // A kill while they were being dead-lettered may leave two copies.
    eventually("all are dead-lettered", || counts(&ringway, "dead").ready >= 6);
    assert_eq!(drain_numbers(&ringway, "lasting"), [0, 1, 2]);
}

fn what_was_settled_purged_or_deleted_stays_gone(signal: Signal) {
    let daemon = Daemon::start(&THREE_ROUTERS);
    let ringway = daemon.with_queues(&["in order", "explicit", "purged", "deleted"]);
    ringway.declare_queue(Queue::new("limited").max_length(3)).unwrap();
    ringway.declare_queue(Queue::new("newest").keep_newest(3)).unwrap();
    let queues = ["in order", "explicit", "purged", "deleted", "limited", "newest"];
    queues.iter().for_each(|queue| publish(&ringway, stored_in(queue), 0..6, 8));

    expect(&ringway, "in order", 0..4);
    let mut explicit = ringway.consume_explicit("explicit", prefetch(6)).unwrap();
    let tags = [(); 6].map(|()| explicit.recv_timeout(PATIENCE).unwrap().unwrap().tag());
    explicit.ack(tags[4]).and(explicit.reject(tags[1])).and(explicit.requeue(tags[2])).unwrap();
    assert_eq!(counts(&ringway, "explicit").messages(), 4);
    ringway.purge("purged").unwrap();
    ringway.delete_queue("deleted").and(ringway.declare_queue("deleted")).unwrap();
    // A confirm says that all before it in that queue is stored too.
    queues.iter().for_each(|queue| publish(&ringway, stored_in(queue), 6..7, 8));

    let daemon = daemon.restart(signal, &[]);
    let ringway = daemon.connect();
    expect(&ringway, "newest", 4..7);
    let left = [&[4, 5, 6][..], &[0, 2, 3, 5, 6], &[6], &[6], &[4, 5, 6], &[]];
    assert_eq!(queues.map(|queue| drain_numbers(&ringway, queue)), left);
}

fn whatever_a_consumer_may_have_seen_is_flagged(signal: Signal) {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    publish(&ringway, stored_in("q"), 0..5, 8);
    let mut consumer = ringway.consume_explicit("q", prefetch(2)).unwrap();
    (0..2).for_each(|_| assert!(!consumer.recv_timeout(PATIENCE).unwrap().unwrap().redelivered()));

    let daemon = daemon.restart(signal, &[]).restart(Signal::TERM, &[]);
    let ringway = daemon.connect();
    publish(&ringway, stored_in("q"), 5..6, 8);
    let unknown = signal == Signal::KILL;
    assert_eq!(drain(&ringway, "q", |message| message.redelivered()), [true, true, unknown, unknown, unknown, false]);
}

fn the_newest_messages_are_flagged_likewise(signal: Signal) {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.connect();
    ringway.declare_queue(Queue::new("q").keep_newest(3)).unwrap();
    publish(&ringway, stored_in("q"), 0..5, 8);
    ringway.getter("q").unwrap().get().unwrap().unwrap().requeue();

    let daemon = daemon.restart(signal, &[]);
    let ringway = daemon.connect();
    eventually("it has read them", || counts(&ringway, "q").disk_bytes == 0);
    let unknown = signal == Signal::KILL;
    assert_eq!(drain(&ringway, "q", |message| message.redelivered()), [true, unknown, unknown]);
}

#[test]
fn a_hosted_daemon_that_is_cancelled_does_not_take_its_clients_for_dead() {
    let place = Place::new();
    let settings = Settings {
        socket: place.socket(),
        data_dir: Some(place.data_dir()),
        cores: Cores::Unpinned,
        ..Settings::default()
    };
    let (hosted, socket) = (ringway::daemon::Daemon::bind(settings).unwrap(), place.socket());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime.spawn_blocking(move || {
        let ringway = Connection::options().socket(socket).open().unwrap();
        ringway.declare_queue(Queue::new("q").auto_delete()).unwrap();
        publish(&ringway, stored_in("q"), 0..1, 8);
        ringway.consume("q").unwrap()
    });
    let _consumer = runtime.block_on(async {
        tokio::select! {
            consumer = client => consumer.unwrap(),
            ended = hosted.serve(std::future::pending()) => panic!("{ended:?}"),
        }
    });
    let daemon = Daemon::launch(&place, &mut place.serve(&[]));
    assert_eq!(drain_numbers(&daemon.connect(), "q"), [0]);
}

fn a_rejected_message_is_in_its_queue_or_dead_lettered(signal: Signal) {
    const COUNT: u64 = 20_000;
    let mut daemon = Daemon::start(&THREE_ROUTERS);
    let ringway = daemon.with_queues(&["dead"]);
    ringway.declare_queue(Queue::new("q").dead_letter_exchange("").dead_letter_routing_key("dead")).unwrap();
    publish(&ringway, stored_in("q"), 0..COUNT, 100);
    for _ in 0..4 {
        let mut consumer = daemon.connect().consume_explicit("q", prefetch(1000)).unwrap();
        (0..COUNT / 5).for_each(|_| consumer.recv_timeout(PATIENCE).unwrap().unwrap().reject());
        daemon = daemon.restart(signal, &THREE_ROUTERS);
    }

    let ringway = daemon.connect();
    let mut found = drain(&ringway, "dead", |message| {
        assert_eq!(message.properties().headers.unwrap().get("x-first-death-reason"), Some("rejected".into()));
        number(message.body())
    });
    assert!(found.len() as u64 >= COUNT / 5);
    found.extend(drain_numbers(&ringway, "q"));
    found.sort_unstable();
    if signal == Signal::KILL {
        found.dedup();
    }
    assert!(found.iter().copied().eq(0..COUNT), "{} messages are left", found.len());
}

fn a_sound_directory_gives_no_warning(signal: Signal) {
    let mut daemon = Daemon::start(&[]);
    for round in 0..4 {
        assert!(!daemon.process.stderr().contains("WARN"), "start {round}");
        if round > 0 {
            publish(&daemon.with_queues(&["q"]), stored_in("q"), 0..3, 8);
        }
        daemon = daemon.restart(signal, &[]);
    }
}

/// A command with no data directory named, for a user whose home is `home`.
fn at_home<'a>(command: &'a mut Command, home: &Path) -> &'a mut Command {
    command.env_remove("RINGWAY_DATA_DIR").env_remove("XDG_STATE_HOME").env("HOME", home)
}

#[test]
fn the_default_directory_is_private_and_has_one_daemon_at_a_time() {
    let home = TempDir::new().unwrap();
    let (first, second) = (Place::new(), Place::new());
    let daemon = Daemon::launch(&first, at_home(&mut first.serve(&[]), home.path()));
    publish(&daemon.with_queues(&["q"]), stored_in("q"), 0..3_000, 4096);
    let directory = home.path().join(".local/state/ringway");
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let modes = Vec::from_iter(directory.read_dir().unwrap().map(|entry| mode(&entry.unwrap().path())));
    assert!(mode(&directory) == 0o700 && modes.len() > 4 && modes.iter().all(|&mode| mode == 0o600), "{modes:?}");

    let refused = run(at_home(&mut second.serve(&[]), home.path()));
    refused.fails(&["another daemon", directory.to_str().unwrap(), "--data-dir"]);
    assert!(!second.socket().exists());

    let state = home.path().join("elsewhere");
    let beside = Daemon::launch(&second, at_home(&mut second.serve(&[]), home.path()).env("XDG_STATE_HOME", &state));
    assert!(beside.connect().queues().unwrap().is_empty() && state.join("ringway/catalog").exists());

    drop((daemon, beside));
    let heir = Daemon::launch(&second, at_home(&mut second.serve(&[]), home.path()));
    expect(&heir.connect(), "q", 0..3_000);
}

#[test]
fn a_directory_that_cannot_be_made_is_named() {
    let place = Place::new();
    let directory = place.file("a file", "") + "/data";
    run(&mut place.serve(&["--data-dir", &directory])).fails(&[&directory, "--data-dir"]);
}

#[test]
fn the_demo_and_the_benchmarks_leave_no_data() {
    for arguments in ["demo", "bench throughput --persistent --seconds 0.05"] {
        let home = TempDir::new().unwrap();
        let mut command = Command::new(BINARY);
        at_home(&mut command, home.path()).env("TMPDIR", home.path()).env("RINGWAY_DATA_DIR", home.path().join("data"));
        run(command.args(arguments.split(' '))).success();
        assert_eq!(home.path().read_dir().unwrap().count(), 0, "{arguments}");
    }
}

/// Changes the one file of the data directory that holds `wanted`, from there on. Returns its path.
fn tamper(place: &Place, wanted: &[u8], change: impl Fn(&mut [u8])) -> String {
    let mut changed = Vec::from_iter(place.data_files().keys().filter_map(|name| {
        let path = place.data_dir().join(name);
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(wanted.len()).position(|window| window == wanted)?;
        change(&mut bytes[at..]);
        fs::write(&path, bytes).unwrap();
        path.to_str().map(String::from)
    }));
    assert_eq!(changed.len(), 1, "{changed:?}");
    changed.remove(0)
}

#[test]
fn a_torn_tail_is_cut_once() {
    let daemon = Daemon::start(&[]);
    let ringway = daemon.with_queues(&["q"]);
    (1..=3).for_each(|n| publish(&ringway, stored_in("q"), n..n + 1, 2000));
    let place = daemon.stop(Signal::KILL);
    let file = tamper(&place, &body(3, 2000), |rest| rest[1000..].fill(0));

    let daemon = Daemon::launch(&place, &mut place.serve(&[]));
    assert_mentions(daemon.process.stderr(), &["cut an unfinished write", &file]);
    publish(&daemon.connect(), stored_in("q"), 4..5, 8);
    let daemon = daemon.restart(Signal::KILL, &[]);
    assert!(!daemon.process.stderr().contains("WARN"));
    assert_eq!(drain_numbers(&daemon.connect(), "q"), [1, 2, 4]);
}

#[test]
fn damage_stops_the_start_and_salvage_keeps_the_rest() {
    // A message of 3 MiB goes straight to a segment.
    for (wanted, name, left) in [
        (body(2, 64), ".log", &[1, 3, 4, 5][..]),
        (body(4, 64), "journal-", &[1, 2, 3, 5]),
        (b"a doomed queue".to_vec(), "catalog", &[1, 2, 3, 4, 5]),
    ] {
        let daemon = Daemon::start(&[]);
        let ringway = daemon.with_queues(&["q", "a doomed queue", "later"]);
        (1..=5).for_each(|n| publish(&ringway, stored_in("q"), n..n + 1, if n < 3 { 3 << 20 } else { 100 }));
        let place = daemon.stop(Signal::TERM);
        let file = tamper(&place, &wanted, |rest| rest[9] ^= 1);
        let damaged = fs::read(&file).unwrap();
        run(&mut place.serve(&[])).fails(&[name, &file, "damaged at byte", "--salvage"]);

        let daemon = Daemon::launch(&place, &mut place.serve(&["--salvage"]));
        assert_mentions(daemon.process.stderr(), &["salvage: lost", &file]);
        assert!(fs::read(format!("{file}.saved-1")).unwrap() == damaged);
        let daemon = daemon.restart(Signal::KILL, &[]);
        let ringway = daemon.connect();
        assert_eq!(drain_numbers(&ringway, "q"), left, "{name}");
        assert_eq!(ringway.queues().unwrap().len(), if name == "catalog" { 2 } else { 3 });
    }
}

#[test]
fn a_failed_write_stops_the_daemon_and_confirms_nothing() {
    const LIMIT: u64 = 256 << 10;
    let place = Place::new();
    // With the signal ignored, a write beyond the limit fails.
    let mut command = Command::new("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh", BINARY, "serve", "--cores", "none"]);
    command.arg("--socket").arg(place.socket()).arg("--data-dir").arg(place.data_dir());
    let mut daemon = Daemon::launch(&place, &mut command);
    let mut publisher = daemon.with_queues(&["q"]).publisher().unwrap();
    // Only now, as the limit holds for rings too.
    let limit = Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) };
    prlimit(Some(Pid::from_child(&daemon.process.child)), Resource::Fsize, limit).unwrap();

    let mut store = |n| publisher.publish(stored_in("q"), body(n, 4096)).and_then(|()| publisher.wait_for_confirms());
    let error = (0..LIMIT / 4096).find_map(|n| store(n).err());
    assert!(matches!(error, Some(Error::Disconnected)), "{error:?}");
    daemon.process.finish().fails(&["cannot write", "journal-", "too large"]);

    let confirmed = publisher.confirmed();
    assert!(confirmed > 0 && confirmed < publisher.published());
    expect(&Daemon::launch(&place, &mut place.serve(&[])).connect(), "q", 0..confirmed);
}

/// A file system of 48 MiB, two thirds of it taken by a file of ballast.
struct SmallDisk {
    /// The file system lasts as long as this process, and is reached through it.
    _holder: Process,
    root: PathBuf,
    place: Place,
}

impl SmallDisk {
    /// `None` where a user may not have a mount namespace.
    fn mount() -> Option<SmallDisk> {
        let place = Place::new();
        fs::create_dir(place.data_dir()).unwrap();
        let script = "exec unshare -Urm sh -c 'mount -t tmpfs -o size=48m small \"$0\" && echo mounted && cat' \"$0\"";
        let mut holder =
            Process::spawn(Command::new("sh").args(["-c", script]).arg(place.data_dir()).stdin(Stdio::piped()));
        eventually("it is mounted or refused", || !holder.stdout().is_empty() || !holder.is_running());
        let root = PathBuf::from(format!("/proc/{}/root{}", holder.child.id(), place.data_dir().display()));
        if holder.stdout().is_empty() || fs::write(root.join("ballast"), vec![1; 32 << 20]).is_err() {
            eprintln!("skipped, as no file system can be mounted: {}", holder.stderr());
            return None;
        }
        Some(SmallDisk { _holder: holder, root, place })
    }

    fn serve(&self, reserve: &str) -> Daemon {
        let mut command = self.place.serve(&["--max-backlog-bytes", "1MiB", "--min-free-disk-bytes", reserve]);
        Daemon::launch(&self.place, command.arg("--data-dir").arg(self.root.join("data")))
    }

    fn free_bytes(&self) -> u64 {
        let space = rustix::fs::statvfs(&self.root).unwrap();
        space.f_bavail * space.f_frsize
    }

    fn make_room(&self) {
        fs::remove_file(self.root.join("ballast")).unwrap();
    }
}

/// Returns a publisher whose last messages cannot be stored.
fn fill(ringway: &Connection) -> Publisher {
    let mut publisher = ringway.publisher().unwrap();
    for _ in 0..100 {
        let blockage = publish_until_blocked(&mut publisher, stored_in("q"));
        assert_eq!(blockage.reason, Fullness::DiskSpace);
        // The journal gives up its spare room first.
        if (0..3).all(|_| attempt(&mut publisher, Publisher::wait_for_confirms).is_some()) {
            return publisher;
        }
    }
    panic!("the disk never filled");
}

#[test]
fn a_full_disk_confirms_only_what_it_holds_and_can_be_drained_after_a_kill() {
    let Some(disk) = SmallDisk::mount() else { return };
    let daemon = disk.serve("0");
    let publisher = fill(&daemon.with_queues(&["q"]));
    drop(daemon);
    assert!(publisher.confirmed() > 1000);

    let daemon = disk.serve("0");
    let ringway = daemon.connect();
    let found = drain_numbers(&ringway, "q");
    assert!(found.len() as u64 >= publisher.confirmed() && found.iter().copied().eq(0..found.len() as u64));
    publish(&ringway, stored_in("q"), 0..3_000, 1024);
    drop(daemon);
    assert!(drain_numbers(&disk.serve("0").connect(), "q").into_iter().eq(0..3_000));
}

#[test]
fn a_full_disk_confirms_the_rest_once_there_is_room() {
    let Some(disk) = SmallDisk::mount() else { return };
    let daemon = disk.serve("0");
    let ringway = daemon.with_queues(&["q", "other"]);
    let mut publisher = fill(&ringway);
    publish(&ringway, ("", "other"), 0..10, 8);
    expect(&ringway, "other", 0..10);

    disk.make_room();
    publisher.wait_for_confirms().unwrap();
    drop(daemon);
    expect(&disk.serve("0").connect(), "q", 0..publisher.published());
}

#[test]
fn a_backlog_stops_at_the_reserve_and_goes_on_once_there_is_room() {
    let Some(disk) = SmallDisk::mount() else { return };
    let daemon = disk.serve("12MiB");
    let ringway = daemon.with_queues(&["q"]);
    let mut publisher = ringway.publisher().unwrap();
    // With a wait after each message, little is on its way to the disk when the reserve is reached.
    let blockage = (0..1000).find_map(|n| {
        let published = attempt(&mut publisher, |publisher| publisher.publish(stored_in("q"), body(n, 64 << 10)));
        published.or_else(|| attempt(&mut publisher, Publisher::wait_for_confirms))
    });
    assert_eq!(blockage.unwrap().reason, Fullness::DiskSpace);
    assert!((4 << 20..13 << 20).contains(&disk.free_bytes()), "{} bytes are free", disk.free_bytes());

    disk.make_room();
    publisher.wait_for_confirms().unwrap();
    expect(&ringway, "q", 0..publisher.published());
}

#[test]
#[ignore = "a measurement: run it with --release and --nocapture"]
fn a_million_stored_messages_reopen() {
    const COUNT: u64 = 1_000_000;
    for len in [32, 1024] {
        let daemon = Daemon::start(&[]);
        let mut publisher = daemon.with_queues(&["q"]).publisher().unwrap();
        for n in 0..COUNT {
            // Each is a record of its own, which is the worst case.
            let properties = Properties { message_id: Some(n.to_string()), ..Properties::default() };
            publisher.publish(stored_in("q").properties(&properties), body(n, len)).unwrap();
        }
        publisher.wait_for_confirms().unwrap();
        let place = daemon.stop(Signal::KILL);

        let began = Instant::now();
        let daemon = Daemon::launch(&place, &mut place.serve(&[]));
        let ringway = daemon.connect();
        expect(&ringway, "q", 0..1);
        println!("{COUNT} messages of {len} bytes: {:.2?} from the start to the first delivery", began.elapsed());
        expect(&ringway, "q", 1..COUNT);
    }
}
