//! Processes, pinning and clean-up for one repetition of one case.

use crate::placement::Court;
use crate::workload::{self, Endpoint};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, io, mem, ptr, thread};

pub type Outcome = Result<Value, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Latency,
    FixedRate,
    Throughput,
    FanOut,
    /// A single process: an idle daemon, or memcpy.
    Solo,
}

/// `A` produces (or pings) and `B` consumes (or pongs).
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    A = 0,
    B = 1,
}

/// The tunable settings of a case; all of them are printed with its figures.
#[derive(Clone)]
pub struct Knobs(pub BTreeMap<String, String>);

impl Knobs {
    /// Parses `key=value key=value`; a later value wins.
    pub fn parse(text: &str) -> Self {
        let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        Knobs(pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn text(&self, key: &str) -> &str {
        &self.0[key]
    }

    /// A number with an optional binary `k` or `m` suffix.
    pub fn number(&self, key: &str) -> usize {
        let text = self.text(key);
        let shift = match text.chars().last() {
            Some('k') => 10,
            Some('m') => 20,
            _ => 0,
        };
        let digits = text.trim_end_matches(['k', 'm']);
        digits.parse::<usize>().unwrap_or_else(|_| panic!("{key}={text} is no number")) << shift
    }

    pub fn number_or(&self, key: &str, default: usize) -> usize {
        if self.0.contains_key(key) { self.number(key) } else { default }
    }
}

/// Zeroed, pre-faulted memory that processes forked later share.
pub struct Shared {
    pub base: *mut u8,
    len: usize,
}

impl Shared {
    pub fn new(len: usize) -> Self {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        assert!(base != libc::MAP_FAILED, "mmap: {}", io::Error::last_os_error());
        Shared { base: base.cast(), len }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}

/// A forked process. Dropping it ends it, as does the death of its parent.
pub struct Process(libc::pid_t);

impl Process {
    pub fn is_running(&self) -> bool {
        // Look without reaping, which is for `drop`.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        let flags = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG;
        unsafe { libc::waitid(libc::P_PID, self.0 as u32, &mut info, flags) == 0 && info.si_pid() == 0 }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, ptr::null_mut(), 0);
        }
    }
}

pub struct Run {
    pub shape: Shape,
    pub len: usize,
    pub knobs: Knobs,
    pub duration: Duration,
    /// The placement to wait up to a second for.
    wanted: Option<String>,
    /// A scratch directory in shared memory, removed afterwards.
    pub dir: PathBuf,
    arrivals: Shared,
}

impl Run {
    pub fn new(shape: Shape, len: usize, knobs: Knobs, duration: Duration, wanted: Option<String>) -> Self {
        let dir = PathBuf::from(format!("/dev/shm/ringway-peers-{}", std::process::id()));
        fs::create_dir(&dir).expect("scratch directory");
        let len = knobs.number_or("payload", len);
        Run { shape, len, knobs, duration, wanted, dir, arrivals: Shared::new(4096) }
    }

    pub fn subscribers(&self) -> usize {
        if self.shape == Shape::FanOut { 8 } else { 1 }
    }

    /// Whether A and B are pinned to different cores.
    fn on_two_cores(&self) -> bool {
        matches!(self.knobs.text("cores").as_bytes(), [a @ b'0'..=b'9', b @ b'0'..=b'9', ..] if a != b)
    }

    /// Whether A receives its own messages, and there is no B.
    pub fn loops_back(&self) -> bool {
        self.knobs.0.get("path").is_some_and(|path| path == "loop")
    }

    /// When a fixed rate's schedule began, on the shared clock. It is 0 until then.
    pub fn origin_ns(&self) -> &AtomicU64 {
        // SAFETY: the second word of a mapping that lives as long as `self`, and is only used atomically.
        unsafe { AtomicU64::from_ptr(self.arrivals.base.cast::<u64>().add(1)) }
    }

    /// The link that a side sends on. Link 0 goes from A to B, and link 1 comes back.
    pub fn sends_on(&self, side: Side) -> Option<usize> {
        (side == Side::A || self.shape == Shape::Latency).then_some(side as usize)
    }

    pub fn receives_on(&self, side: Side) -> Option<usize> {
        self.sends_on(if side == Side::A && !self.loops_back() { Side::B } else { Side::A })
    }

    /// Starts a third process, on the core that the third character of `cores` names.
    pub fn daemon(&self, body: impl FnOnce()) -> Process {
        self.fork(2, body)
    }

    /// Starts an unrelated, unpinned process that never yields, if the case asks for one.
    pub fn hog(&self) -> Option<Process> {
        (self.knobs.number_or("hog", 0) == 1).then(|| {
            self.bystander(|| {
                loop {
                    std::hint::black_box(())
                }
            })
        })
    }

    /// Starts a further process, unpinned.
    pub fn bystander(&self, body: impl FnOnce()) -> Process {
        self.fork(3, body)
    }

    /// Runs the scenario between two new processes, each of which opens its own endpoint.
    pub fn pair<E: Endpoint>(&self, open: impl Fn(Side) -> E) -> Outcome {
        if self.loops_back() {
            return self.solo(|| workload::play(self, Side::A, &mut open(Side::A)).unwrap());
        }
        let court = Shared::new(size_of::<Court>());
        let sides = [Side::A, Side::B].map(|side| {
            self.fork(side as usize, || {
                let mut end = open(side);
                // Twice, so that each side gets to see the other one fully set up.
                self.barrier(1, || end.idle());
                self.barrier(2, || end.idle());
                let court = unsafe { &*court.base.cast::<Court>() };
                let mut count = 0;
                let mut probe = || self.on_two_cores().then(|| court.probe(side == Side::A, &mut count));
                let mut before = probe();
                // Cores that sleep may wake up somewhere else.
                for _ in 0..100 {
                    match (&self.wanted, before) {
                        (Some(wanted), Some(now)) if wanted != now.name() => {}
                        _ => break,
                    }
                    end.idle();
                    thread::sleep(Duration::from_millis(10));
                    before = probe();
                }
                let figures = workload::play(self, side, &mut end);
                self.barrier(3, || end.idle());
                let after = probe();
                if let Some(mut figures) = figures {
                    if let (Some(before), Some(after)) = (before, after) {
                        figures["floor_line_ns"] = ((before.line_ns + after.line_ns) / 2.0).round().into();
                        figures["floor_block_ns"] = ((before.block_ns + after.block_ns) / 2.0).round().into();
                        figures["placement"] = before.name_until(after).into();
                    }
                    self.report(figures);
                }
            })
        });
        self.collect(sides.into())
    }

    pub fn solo(&self, body: impl FnOnce() -> Value) -> Outcome {
        self.collect(vec![self.fork(0, || self.report(body()))])
    }

    /// CPU use, as a percentage of one core, and resident memory of a daemon with no clients.
    pub fn idle(&self, daemon: &Process) -> Outcome {
        let pid = daemon.0;
        let cpu_seconds = || unsafe {
            let (mut clock, mut time) = (0, mem::zeroed::<libc::timespec>());
            libc::clock_getcpuclockid(pid, &mut clock);
            libc::clock_gettime(clock, &mut time);
            time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
        };
        thread::sleep(Duration::from_millis(500));
        let (before, from) = (cpu_seconds(), Instant::now());
        thread::sleep(self.duration);
        let percent = 100.0 * (cpu_seconds() - before) / from.elapsed().as_secs_f64();
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let rss = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kib: f64 = rss.ok_or("the daemon died")?.trim_end_matches("kB").trim().parse().unwrap();
        Ok(json!({ "cpu_percent": percent, "rss_mib": kib / 1024.0 }))
    }

    fn fork(&self, role: usize, body: impl FnOnce()) -> Process {
        // SAFETY: the parent never has a second thread, so the child may do anything.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0, "fork: {}", io::Error::last_os_error());
            if pid > 0 {
                return Process(pid);
            }
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            // A fixed rate that is out of reach runs on, and its backlog must drain.
            libc::alarm(4 * self.duration.as_secs() as u32 + 15);
            libc::dup2(2, 1);
            // Any character but a digit leaves the process to the scheduler.
            if let Some(core) = self.knobs.0.get("cores").and_then(|cores| cores.chars().nth(role)?.to_digit(10)) {
                let mut set = mem::zeroed();
                libc::CPU_SET(core as usize, &mut set);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0, "no core {core}");
            }
            body();
            libc::_exit(0)
        }
    }

    fn barrier(&self, round: usize, mut idle: impl FnMut()) {
        let arrivals = unsafe { AtomicUsize::from_ptr(self.arrivals.base.cast()) };
        idle();
        arrivals.fetch_add(1, SeqCst);
        while arrivals.load(SeqCst) < 2 * round {
            idle();
            thread::yield_now();
        }
    }

    fn report(&self, figures: Value) {
        fs::write(self.dir.join("figures"), figures.to_string()).unwrap();
    }

    fn collect(&self, mut running: Vec<Process>) -> Outcome {
        while !running.is_empty() {
            // Look without reaping: a daemon that died is reaped by its own `Process`.
            let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
            unsafe { libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOWAIT) };
            let (pid, status) = unsafe { (info.si_pid(), info.si_status()) };
            if status == libc::SIGALRM {
                return Err("timed out".into());
            }
            match running.iter().position(|process| process.0 == pid) {
                Some(index) if status == 0 => drop(running.remove(index)),
                _ => return Err(format!("a process ended early (status or signal {status})")),
            }
        }
        let text = fs::read_to_string(self.dir.join("figures")).map_err(|e| e.to_string())?;
        serde_json::from_str(&text).map_err(|e| e.to_string())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}
