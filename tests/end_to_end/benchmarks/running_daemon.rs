//! `--existing`.

use crate::common::{Daemon, Place, Process, counts, drain_text, eventually, ringway, run};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use serde_json::Value;
use std::time::{Duration, Instant};

/// Starts a run with no warm-up, and waits until its messages flow. `None` if it was over before they were seen.
fn under_way(daemon: &Daemon, flags: &str) -> Option<Process> {
    let arguments = format!("bench latency --existing --cores none --warmup 0 --json {flags}");
    let mut bench = Process::spawn(&mut daemon.command(&Vec::from_iter(arguments.split(' '))));
    let root = daemon.connect();
    let flows = |vhost: String| {
        let queues = daemon.options().vhost(vhost).open().and_then(|connection| connection.queues());
        queues.is_ok_and(|queues| queues.iter().any(|queue| queue.counts.routed > 0))
    };
    eventually("messages flow", || root.vhosts().unwrap().into_iter().any(flows) || !bench.is_running());
    if bench.is_running() {
        return Some(bench);
    }
    bench.finish().success();
    None
}

/// The figures of a run in which the daemon was stopped for 100 ms. `None` if this test was too slow to be sure of that.
fn stalled(path: &str, seconds: u64) -> Option<Value> {
    let (daemon, began) = (Daemon::start(&[]), Instant::now());
    let mut bench = under_way(&daemon, &format!("--path {path} --rate 10k --seconds {seconds}"))?;
    daemon.process.signal(Signal::STOP);
    waitid(WaitId::Pid(Pid::from_child(&daemon.process.child)), WaitIdOptions::STOPPED).unwrap();
    std::thread::sleep(Duration::from_millis(100));
    let in_time = began.elapsed() < Duration::from_secs(seconds);
    daemon.process.signal(Signal::CONT);
    let figures: Value = serde_json::from_str(&bench.finish().success()).unwrap();
    (in_time && figures["unsent"] == 0).then_some(figures)
}

#[test]
fn a_stall_of_100_ms_has_its_true_weight_in_the_percentiles() {
    // Large messages fill the ring, so that the publisher is held back too.
    for path in ["loop", "oneway --size 8KiB"] {
        let (seconds, figures) =
            [1, 4, 8].into_iter().find_map(|seconds| Some((seconds, stalled(path, seconds)?))).unwrap();
        assert_eq!(figures["samples"], seconds * 10_000);
        // The slowest hundredth of the messages waited at least as long as those due in the stall's first
        // hundredth of the run. In ping-pong, only the maximum would show it.
        for (percentile, share) in [("p99_ns", 0.01), ("p999_ns", 0.001), ("max_ns", 0.0)] {
            let least = 0.099 - share * seconds as f64;
            assert!(figures[percentile].as_f64().unwrap() / 1e9 >= least, "{percentile} is under {least} s: {figures}");
        }
    }
}

#[test]
fn the_daemons_own_queues_are_left_alone() {
    let daemon = Daemon::start(&[]);
    let names = ["bench-0", "bench-ping"];
    let connection = daemon.with_queues(&names);
    names.iter().for_each(|queue| drop(daemon.run(&["publish", "", queue, "mine"]).success()));
    let before = connection.export().unwrap();
    for benchmark in [&["throughput"][..], &["latency"], &["latency", "--path=oneway", "--exchange=topic"]] {
        daemon.run(&[&["bench"], benchmark, &["--existing", "--seconds=0.02"]].concat()).success();
    }
    assert_eq!(connection.export().unwrap(), before);
    for queue in names {
        assert_eq!((counts(&connection, queue).routed, drain_text(&connection, queue)), (1, vec!["mine".into()]));
    }
}

#[test]
fn a_killed_benchmark_takes_its_clients_and_its_virtual_host_along() {
    let daemon = Daemon::start(&[]);
    under_way(&daemon, "--path oneway --rate 100 --seconds 1000").unwrap().kill();
    let root = daemon.connect();
    eventually("only this test is left", || root.vhosts().unwrap() == ["/"] && root.clients().unwrap().len() == 1);
}

#[test]
fn a_daemon_that_is_missing_or_dies_is_one_error() {
    let place = Place::new();
    run(&mut ringway(&place.socket(), &["bench", "latency", "--existing"])).fails(&["ringway serve"]);
    let mut daemon = Daemon::start(&[]);
    let mut bench = under_way(&daemon, "--path oneway --rate 100 --seconds 1000").unwrap();
    daemon.process.kill();
    bench.finish().fails(&["daemon"]);
}
