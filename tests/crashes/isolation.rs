//! Clients in other namespaces, and of other users. Where the machine allows neither, the tests say so and pass.

use crate::common::{BINARY, Daemon, Outcome, Place, assert_mentions, drain_text, run};
use crate::rig::{Rig, roles};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

#[expect(clippy::explicit_write, reason = "the harness would hide what eprintln says")]
fn skip(test: &str, reason: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "SKIPPED the test of {test}, as this machine does not allow it: {reason}").unwrap();
}

/// Empties /tmp and /dev/shm, mounts the socket's directory in a new place, and runs `$0`.
const CONTAINER: &str = r#"set -e
exec 3<"$0"
cd "${RINGWAY_SOCKET%/*}"
mount -t tmpfs none /tmp
mount -t tmpfs -o size=4k none /dev/shm
mkdir /tmp/shared
mount --no-canonicalize --bind . /tmp/shared
cd /
RINGWAY_SOCKET=/tmp/shared/ringway.sock exec /proc/self/fd/3 "$@""#;

/// Runs this binary in a container.
fn in_container() -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--mount", "--pid", "--ipc", "--net", "--kill-child", "--mount-proc", "sh", "-c", CONTAINER]);
    command.arg(std::env::current_exe().unwrap());
    command
}

#[test]
fn clients_that_share_only_the_sockets_directory_work_across_restarts() {
    let mut rig = Rig::new(1, true);
    match in_container().arg("--list").env("RINGWAY_SOCKET", rig.daemon.place.socket()).output() {
        Ok(probe) if probe.status.success() => {}
        Ok(probe) => return skip("namespaces", String::from_utf8_lossy(&probe.stderr).trim()),
        Err(error) => return skip("namespaces", format!("unshare: {error}")),
    }
    rig.launcher = in_container;
    rig.start_all();
    for restarts in 0..3 {
        if restarts > 0 {
            rig.daemon.process.kill();
            rig.restart_daemon();
        }
        let ringway = rig.daemon.connect();
        rig.wait_for_confirms();
        rig.wait_until("all are connected", |_| ringway.clients().unwrap().len() == roles().len() + 1);
        let pids = ringway.clients().unwrap().into_iter().map(|client| client.pid.unwrap());
        pids.filter(|&pid| pid != std::process::id()).for_each(assert_contained);
    }
    rig.drain();
}

fn assert_contained(pid: u32) {
    for namespace in ["pid", "mnt", "ipc", "net"] {
        let [theirs, ours] = [pid, std::process::id()].map(|pid| fs::read_link(format!("/proc/{pid}/ns/{namespace}")));
        assert_ne!(theirs.unwrap(), ours.unwrap());
    }
    let list = |directory: &str| {
        let files = fs::read_dir(format!("/proc/{pid}/root{directory}")).unwrap();
        Vec::from_iter(files.map(|file| file.unwrap().file_name()))
    };
    assert_eq!((list("/tmp"), list("/dev/shm")), (vec!["shared".into()], vec![]));
}

const STRANGER: u32 = 54_321;
const ADMITTED_GROUP: u32 = 54_322;

/// Starts the binary through a descriptor, as the stranger may have no right to its directory.
fn stranger(binary: &File, group: u32) -> Command {
    let mut command = Command::new(format!("/proc/self/fd/{}", binary.as_raw_fd()));
    command.uid(STRANGER).gid(group);
    command
}

/// Serves under a umask that would keep others out of the directories that the daemon makes.
fn serve(place: &Place, socket: &Path, flags: &[&str]) -> Daemon {
    let mut command = Command::new("sh");
    command.args(["-c", r#"umask 077; exec "$0" "$@""#, BINARY, "serve", "--cores", "none"]).args(flags);
    Daemon::launch(place, command.env("RINGWAY_SOCKET", socket).env("RINGWAY_DATA_DIR", place.data_dir()))
}

#[test]
fn another_user_is_refused_unless_the_sockets_group_admits_them() {
    let binary = File::open(BINARY).unwrap();
    if let Err(error) = stranger(&binary, STRANGER).arg("--help").output() {
        return skip("other users", format!("cannot become user {STRANGER}: {error}"));
    }
    let run_as = |group, socket: &Path, arguments: &[&str]| -> Outcome {
        run(stranger(&binary, group).env("RINGWAY_SOCKET", socket).args(arguments))
    };
    let refused = |group, socket: &Path| run_as(group, socket, &["list", "queues"]).fails(&["permission denied"]);
    let place = Place::new();
    let (socket, with_group) = (place.socket(), ["--socket-group", &ADMITTED_GROUP.to_string()]);
    let directory = socket.parent().unwrap();
    fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
    if let Some(closed) = directory.ancestors().find(|path| fs::metadata(path).unwrap().permissions().mode() & 1 == 0) {
        return skip("other users", format!("they cannot enter {closed:?}"));
    }

    let daemon = serve(&place, &socket, &[]);
    [STRANGER, ADMITTED_GROUP].into_iter().for_each(|group| refused(group, &socket));
    drop(daemon);

    for socket in [socket.clone(), directory.join("made/by/the/daemon.sock")] {
        let daemon = serve(&place, &socket, &with_group);
        let ringway = daemon.options().socket(&socket).open().unwrap();
        ringway.declare_queue("q").unwrap();
        refused(STRANGER, &socket);
        ringway.publisher().unwrap().publish(("", "q"), "for a member").unwrap();
        assert_eq!(run_as(ADMITTED_GROUP, &socket, &["consume", "q", "--count", "1"]).success(), "for a member\n");
        run_as(ADMITTED_GROUP, &socket, &["publish", "", "q", "from a member"]).success();
        assert_eq!(drain_text(&ringway, "q"), ["from a member"]);
        assert!(!daemon.process.stderr().contains("cannot enter"));
    }

    // A daemon without a group leaves a private directory behind.
    let socket = directory.join("private/daemon.sock");
    drop(serve(&place, &socket, &[]));
    let daemon = serve(&place, &socket, &with_group);
    refused(ADMITTED_GROUP, &socket);
    assert_mentions(daemon.process.stderr(), &["cannot enter", "private", "--socket"]);
}
