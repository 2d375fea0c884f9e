//! Runs the real binary: a daemon on a socket of its own, and commands against it.

#![allow(dead_code, reason = "each test binary uses a part")]

use ringway_ipc::{ConnectOptions, Connection, Consumer, QueueCounts};
use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tempfile::{NamedTempFile, TempDir};

/// How long a test waits for what must happen. It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const BINARY: &str = env!("CARGO_BIN_EXE_ringway");

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// The binary, pointed at `socket` and at a data directory beside it, with no input.
pub fn ringway(socket: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.env("RINGWAY_SOCKET", socket).env("RINGWAY_DATA_DIR", socket.with_extension("data"));
    command.args(arguments).stdin(Stdio::null());
    command
}

/// A file to read `bytes` from, which leaves nothing behind.
pub fn input(bytes: impl AsRef<[u8]>) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file.rewind().unwrap();
    file
}

/// An output whose reader has gone. It is a socket, because the read end of a pipe can live on for a
/// moment in a process that another test is starting.
pub fn closed_output() -> Stdio {
    let (output, _reader) = UnixStream::pair().unwrap();
    output.shutdown(Shutdown::Write).unwrap();
    OwnedFd::from(output).into()
}

/// A child process that is killed when dropped.
pub struct Process {
    pub child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Captures stdout and stderr.
    pub fn spawn(command: &mut Command) -> Process {
        Process::spawn_with(command, |command| command)
    }

    /// `redirect` may send either stream elsewhere.
    pub fn spawn_with(command: &mut Command, redirect: impl FnOnce(&mut Command) -> &mut Command) -> Process {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Process { child: redirect(command).spawn().unwrap(), stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// SIGKILL, and waits until the process is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        eventually("the process exits", || !self.is_running());
        Outcome { status: self.child.wait().unwrap(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.child.id(), self.stderr());
        }
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    Process::spawn(command).finish()
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Checks for exit code 0, and returns stdout.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self.stdout
    }

    /// Checks for exit code 0 and a warning that mentions `parts`, and returns stdout.
    #[track_caller]
    pub fn warns(self, parts: &[&str]) -> String {
        assert_mentions(&self.stderr, &[&["warning: "], parts].concat());
        self.success()
    }

    /// Checks for exit code 1 and one error that mentions `parts`.
    #[track_caller]
    pub fn fails(self, parts: &[&str]) {
        assert_eq!(self.status.code(), Some(1), "{self:?}");
        let errors = Vec::from_iter(self.stderr.lines().filter(|line| line.starts_with("error: ")));
        assert_eq!(errors.len(), 1, "{self:?}");
        assert_mentions(errors[0], parts);
    }
}

/// A temporary directory with room for a socket.
#[derive(Clone)]
pub struct Place(Arc<TempDir>);

impl Place {
    pub fn new() -> Place {
        Place(Arc::new(TempDir::new().unwrap()))
    }

    pub fn socket(&self) -> PathBuf {
        self.0.path().join("ringway.sock")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.socket().with_extension("data")
    }

    /// Writes a file, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, contents).unwrap();
        path.to_str().unwrap().into()
    }

    /// `ringway serve`, unpinned so that daemons of parallel tests do not take each other's cores.
    pub fn serve(&self, flags: &[&str]) -> Command {
        ringway(&self.socket(), &[&["serve", "--cores", "none"], flags].concat())
    }
}

/// A running `ringway serve`.
pub struct Daemon {
    pub process: Process,
    pub place: Place,
}

impl Daemon {
    pub fn start(flags: &[&str]) -> Daemon {
        let place = Place::new();
        Daemon::launch(&place, &mut place.serve(flags))
    }

    pub fn with_routers(routers: usize, flags: &[&str]) -> Daemon {
        Daemon::start(&[&["--routers", &routers.to_string()], flags].concat())
    }

    /// Runs a command that serves on the socket of `place`, and waits until it is ready.
    pub fn launch(place: &Place, command: &mut Command) -> Daemon {
        let mut process = Process::spawn(command);
        eventually("the daemon is ready", || process.stdout().ends_with('\n') || !process.is_running());
        assert!(process.stdout().starts_with("ready"), "the daemon did not start");
        Daemon { process, place: place.clone() }
    }

    pub fn options(&self) -> ConnectOptions {
        Connection::options().socket(self.place.socket())
    }

    pub fn connect(&self) -> Connection {
        self.options().open().unwrap()
    }

    /// Connects, and declares `queues`.
    pub fn with_queues(&self, queues: &[&str]) -> Connection {
        let connection = self.connect();
        queues.iter().for_each(|queue| drop(connection.declare_queue(*queue).unwrap()));
        connection
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        ringway(&self.place.socket(), arguments)
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        run(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn run_with_input(&self, arguments: &[&str], bytes: impl AsRef<[u8]>) -> Outcome {
        run(self.command(arguments).stdin(input(bytes)))
    }

    /// Runs a command that prints JSON.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run(arguments).success()).unwrap()
    }
}

/// A queue's counts, having checked that they add up.
#[track_caller]
pub fn counts(connection: &Connection, queue: &str) -> QueueCounts {
    let counts = connection.queue(queue).unwrap().counts;
    assert_eq!(counts.routed, counts.settled + counts.ready + counts.in_flight + counts.dropped(), "{counts:?}");
    counts
}

#[track_caller]
pub fn receive(consumer: &mut Consumer) -> ringway_ipc::Delivery<'_> {
    consumer.recv_timeout(PATIENCE).unwrap().expect("a message should have come")
}

/// Takes every message of a queue that has no other consumer, and returns what `read` makes of each.
#[track_caller]
pub fn drain<T>(connection: &Connection, queue: &str, mut read: impl FnMut(ringway_ipc::Message<'_>) -> T) -> Vec<T> {
    let waiting = counts(connection, queue).messages();
    let mut consumer = connection.consume(queue).unwrap();
    let messages = Vec::from_iter((0..waiting).map(|_| read(receive(&mut consumer).message())));
    assert!(consumer.try_recv().unwrap().is_none(), "queue {queue:?} held more than it said");
    messages
}

/// The bodies of all messages in a queue.
#[track_caller]
pub fn drain_text(connection: &Connection, queue: &str) -> Vec<String> {
    drain(connection, queue, |message| String::from_utf8(message.body().into()).unwrap())
}

impl Place {
    /// The length of each file in the data directory.
    pub fn data_files(&self) -> std::collections::BTreeMap<String, u64> {
        let entries = self.data_dir().read_dir().unwrap().map(Result::unwrap);
        entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len())))
            .collect()
    }
}

impl Daemon {
    /// Ends it with SIGKILL, or cleanly with SIGTERM.
    #[track_caller]
    pub fn stop(mut self, signal: Signal) -> Place {
        self.process.signal(signal);
        let outcome = self.process.finish();
        assert!(signal == Signal::KILL || outcome.status.success(), "{outcome:?}");
        self.place
    }

    /// Ends it likewise, and starts another on the same socket and data directory.
    #[track_caller]
    pub fn restart(self, signal: Signal, flags: &[&str]) -> Daemon {
        let place = self.stop(signal);
        Daemon::launch(&place, &mut place.serve(flags))
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
        peak.trim().parse::<u64>().unwrap() << 10
    }
}
