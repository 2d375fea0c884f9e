//! Prefaulting and locking, as the kernel's accounts of both processes show them.

use crate::common::{Daemon, Place, assert_mentions, eventually, receive, run};
use ringway::settings::Cores;
use ringway::{Embedded, Settings};
use ringway_ipc::{Connection, Paging};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

const MIB: u64 = 1 << 20;

/// What one process has of one shared region.
#[derive(Clone, Default, PartialEq, Debug)]
struct Pages {
    name: String,
    resident_bytes: u64,
    /// The resident ones in locked ranges.
    locked_bytes: u64,
}

/// By inode.
fn regions(pid: u32) -> BTreeMap<u64, Pages> {
    let smaps = std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let (mut regions, mut current, mut resident_bytes) = (BTreeMap::<u64, Pages>::new(), None, 0);
    for line in smaps.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            [_, _, _, _, inode, path, ..] if path.starts_with("/memfd:ringway-") => {
                current = Some((inode.parse().unwrap(), &path["/memfd:ringway-".len()..]));
            }
            ["Rss:", kibibytes, _] => resident_bytes = kibibytes.parse::<u64>().unwrap() << 10,
            ["VmFlags:", ref flags @ ..] => {
                let Some((inode, name)) = current.take() else { continue };
                let pages = regions.entry(inode).or_insert(Pages { name: name.into(), ..Pages::default() });
                pages.resident_bytes += resident_bytes;
                pages.locked_bytes += if flags.contains(&"lo") { resident_bytes } else { 0 };
            }
            _ => {}
        }
    }
    regions
}

/// The daemon's regions, and those of them that this process has. Other tests have theirs here too.
fn both_sides(daemon: &Daemon) -> [Vec<Pages>; 2] {
    let (theirs, mut ours) = (regions(daemon.process.child.id()), regions(std::process::id()));
    ours.retain(|inode, _| theirs.contains_key(inode));
    [theirs, ours].map(|side| side.into_values().collect())
}

fn named<'a>(side: &'a [Pages], name: &str) -> &'a Pages {
    side.iter().find(|pages| pages.name == name).unwrap()
}

/// Sends bursts that no consumer reads meanwhile, so that laps grow. Returns what `look` gave before and after.
fn around_traffic<T>(connection: &Connection, look: impl Fn() -> T) -> (T, T) {
    let queues = ["a", "b"];
    for queue in queues {
        connection.declare_queue(queue).unwrap();
        connection.bind(("amq.fanout", queue, "")).unwrap();
    }
    let (mut publisher, route) = (connection.publisher().unwrap(), connection.prepare("amq.fanout", "").unwrap());
    let mut in_order = connection.consume(queues[0]).unwrap();
    let mut explicit = connection.consume_explicit(queues[1], Default::default()).unwrap();
    let before = look();
    for _ in 0..3 {
        publisher.publish_many(&route, 500, 10_000, |body| body.fill(7)).unwrap();
        for _ in 0..10_000 {
            assert_eq!(receive(&mut in_order).body(), [7; 500]);
            explicit.recv().unwrap().ack();
        }
    }
    (before, look())
}

/// Whether daemons that this test starts may lock all their memory.
fn may_lock() -> bool {
    let outcome = run(&mut Place::new().serve(&["--mlock", "--routers", "0"]));
    !outcome.stderr.contains("cannot lock")
}

/// The command may lock only `bytes`, even as root.
fn limited(command: &mut Command, bytes: u64) -> &mut Command {
    let limit = Some(getrlimit(Resource::Memlock).maximum.unwrap_or(bytes).min(bytes));
    let restrict = move || {
        // Only root can, and only root needs to.
        let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
        Ok(setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })?)
    };
    #[allow(unsafe_code)]
    // SAFETY: It makes two system calls, and nothing else.
    unsafe {
        command.pre_exec(restrict)
    }
}

#[test]
fn traffic_touches_no_new_page_on_either_side_of_a_daemon_that_prefaults() {
    let daemon = Daemon::with_routers(2, &["--prefault"]);
    let (before, after) = around_traffic(&daemon.connect(), || both_sides(&daemon));
    assert_eq!(before, after);
    for side in &after {
        assert_eq!(["ingress", "delivery", "pool"].map(|name| named(side, name).resident_bytes / MIB), [1, 4, 16]);
        assert!(side.iter().all(|pages| pages.locked_bytes == 0));
    }

    let daemon = Daemon::with_routers(2, &[]);
    let (before, after) = around_traffic(&daemon.connect(), || both_sides(&daemon));
    assert!(before[0] != after[0] && before[1] != after[1], "this traffic does reach new pages");
}

#[test]
fn a_client_can_prefault_its_own_side_alone() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.options().paging(Paging::Prefault).open().unwrap();
    let ([theirs, before], [_, after]) = around_traffic(&connection, || both_sides(&daemon));
    assert_eq!(before, after);
    assert!(named(&theirs, "delivery").resident_bytes < MIB);
}

#[test]
fn prefaulted_rings_stay_within_their_limit() {
    let daemon = Daemon::start(&["--prefault", "--max-ring-bytes", "5MiB"]);
    let connection = daemon.with_queues(&["q"]);
    let (consumer, _publisher) = (connection.consume("q").unwrap(), connection.publisher().unwrap());
    assert_mentions(connection.publisher().unwrap_err(), &["prefaulted", "--max-ring-bytes"]);
    assert_mentions(connection.consume("q").unwrap_err(), &["prefaulted", "--max-ring-bytes"]);
    assert!(connection.getter("q").unwrap().get().unwrap().is_none());
    drop(consumer);
    connection.consume("q").unwrap();
}

#[test]
fn what_is_used_is_locked_on_both_sides_and_loans_are_still_freed() {
    if !may_lock() {
        return run(&mut Place::new().serve(&["--mlock"])).fails(&["RLIMIT_MEMLOCK"]);
    }
    let daemon = Daemon::start(&["--mlock"]);
    let connection = daemon.options().paging(Paging::Lock).open().unwrap();
    for side in around_traffic(&connection, || both_sides(&daemon)).1 {
        assert!(side.iter().all(|pages| pages.locked_bytes == pages.resident_bytes), "{side:?}");
        assert_eq!(["ingress", "delivery", "pool"].map(|name| named(&side, name).locked_bytes / MIB), [1, 4, 16]);
    }
    let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", daemon.process.child.id())).unwrap();
    let heap = smaps.lines().skip_while(|line| !line.ends_with("[heap]")).find(|line| line.starts_with("VmFlags"));
    assert_mentions(heap.unwrap(), &[" lo "]);

    // The consumer's mapping would keep the closed pool's pages, unless the daemon punched them out.
    connection.purge("a").unwrap();
    let (mut consumer, mut publisher) = (connection.consume("a").unwrap(), connection.publisher().unwrap());
    let loans = [(); 2].map(|()| publisher.loan(MIB as usize).unwrap());
    loans.into_iter().for_each(|loan| publisher.publish_loan(("", "a"), loan).unwrap());
    assert_eq!(receive(&mut consumer).body().len() as u64, MIB);
    let held = receive(&mut consumer);
    assert_eq!(held.body().len() as u64, MIB);
    drop(publisher);
    eventually("the settled loan is freed", || named(&both_sides(&daemon)[1], "loans").resident_bytes <= MIB);
}

#[test]
fn an_embedded_daemon_and_its_own_connections_share_its_paging() {
    let place = Place::new();
    let (socket, data_dir, cores) = (place.socket(), Some(place.data_dir()), Cores::Unpinned);
    let started = Embedded::start(Settings { socket, data_dir, cores, paging: Paging::Lock, ..Settings::default() });
    if !may_lock() {
        return started.err().into_iter().for_each(|error| assert_mentions(error, &["RLIMIT_MEMLOCK"]));
    }
    let daemon = started.unwrap();
    let _publisher = daemon.options().open().unwrap().publisher().unwrap();
    let mapped = regions(std::process::id());
    // Two mappings of one ring.
    assert!(mapped.values().any(|pages| pages.name == "ingress" && pages.locked_bytes / MIB == 2), "{mapped:?}");
}

#[test]
fn a_refused_lock_names_the_limit_and_the_remedy() {
    let advice = ["cannot lock", "RLIMIT_MEMLOCK", "ulimit -l unlimited", "CAP_IPC_LOCK"];
    let place = Place::new();
    run(limited(&mut place.serve(&["--mlock"]), 8 * MIB)).fails(&advice);
    assert!(!place.socket().exists());

    let daemon = Daemon::start(&[]);
    let mut client = daemon.command(&["bench", "latency", "--existing", "--mlock", "--seconds", "0.01"]);
    run(limited(&mut client, 64 << 10)).fails(&advice);
    daemon.run(&["bench", "latency", "--existing", "--prefault", "--seconds", "0.01"]).success();
}
