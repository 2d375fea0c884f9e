//! A daemon with one queue of each kind on a fanout exchange, its clients, and their audit.

use crate::audit::Audit;
use crate::client::{self, Plan, Role};
use crate::common::{Daemon, Place, Process, counts, eventually};
use crate::doom::Doom;
use crate::journal;
use fastrand::Rng;
use ringway_ipc::{Connection, ExchangeType, Queue};
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

pub const EXCHANGE: &str = "everyone";

/// Who consumes a queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    /// One at a time, which never requeues.
    One,
    Competing,
    /// They compete, and reject every message.
    Rejecting,
}

pub struct QueueKind {
    pub name: &'static str,
    pub readers: Readers,
    /// All are, if the daemon is to die.
    durable: bool,
}

pub const QUEUES: [QueueKind; 6] = [
    QueueKind { name: "plain", readers: Readers::One, durable: false },
    QueueKind { name: "durable", readers: Readers::One, durable: true },
    QueueKind { name: "plain jobs", readers: Readers::Competing, durable: false },
    QueueKind { name: "durable jobs", readers: Readers::Competing, durable: true },
    QueueKind { name: "rejected", readers: Readers::Rejecting, durable: true },
    QueueKind { name: "dead letters", readers: Readers::One, durable: true },
];
/// The one queue that is not bound. It gets every message all the same, as a dead letter.
pub const DEAD_LETTERS: usize = 5;

/// Two publishers, and the consumers of every queue.
pub fn roles() -> Vec<Role> {
    let consumers = QUEUES.iter().enumerate().flat_map(|(place, queue)| {
        std::iter::repeat_n(Role::Consumer(place), if queue.readers == Readers::Competing { 2 } else { 1 })
    });
    consumers.chain([Role::Publisher; 2]).collect()
}

pub struct Client {
    pub plan: Plan,
    pub process: Process,
}

impl Client {
    /// Fails if it has ended in any other way.
    pub fn was_killed(&mut self) -> bool {
        let status = self.process.child.try_wait().unwrap();
        status.inspect(|status| assert_eq!(status.signal(), Some(libc::SIGKILL), "{:?}", self.plan)).is_some()
    }
}

pub struct Rig {
    pub clients: Vec<Client>,
    pub daemon: Daemon,
    pub random: Rng,
    pub audit: Audit,
    /// Makes the command that runs this binary.
    pub launcher: fn() -> Command,
    routers: usize,
    daemon_dies: bool,
    plans: Vec<Plan>,
    journal_path: String,
    journal: File,
}

impl Rig {
    pub fn new(routers: usize, daemon_dies: bool) -> Rig {
        let place = Place::new();
        let journal_path = place.file("journal", "");
        let rig = Rig {
            clients: Vec::new(),
            daemon: Daemon::launch(&place, &mut serve(&place, routers)),
            random: Rng::with_seed(crate::setting("RINGWAY_SEED", 1) << 8 | routers as u64),
            audit: Audit::default(),
            launcher: || Command::new(std::env::current_exe().unwrap()),
            routers,
            daemon_dies,
            plans: Vec::new(),
            journal: File::open(&journal_path).unwrap(),
            journal_path,
        };
        let ringway = rig.daemon.connect();
        ringway.declare_exchange((EXCHANGE, ExchangeType::Fanout)).unwrap();
        for (place, &QueueKind { name, readers, durable }) in QUEUES.iter().enumerate() {
            let mut queue = Queue { durable: durable || daemon_dies, ..Queue::new(name) };
            if readers == Readers::Rejecting {
                queue = queue.dead_letter_exchange("").dead_letter_routing_key(QUEUES[DEAD_LETTERS].name);
            }
            ringway.declare_queue(queue).unwrap();
            if place != DEAD_LETTERS {
                ringway.bind((EXCHANGE, name, "")).unwrap();
            }
        }
        rig
    }

    /// The command that starts another daemon in the place of this one.
    pub fn serve(&self) -> Command {
        serve(&self.daemon.place, self.routers)
    }

    pub fn restart_daemon(&mut self) {
        self.daemon = Daemon::launch(&self.daemon.place, &mut self.serve());
    }

    pub fn start(&mut self, role: Role, doom: Option<Doom>) {
        let (id, seed) = (self.plans.len() as u32, self.random.u64(..));
        let plan = Plan { id, role, seed, doom, daemon_dies: self.daemon_dies };
        let mut command = (self.launcher)();
        command.args(client::ARGUMENTS).env(client::PLAN_VARIABLE, serde_json::to_string(&plan).unwrap());
        command.env("RINGWAY_SOCKET", self.daemon.place.socket());
        command.stdin(File::options().append(true).open(&self.journal_path).unwrap());
        self.plans.push(plan);
        self.clients.push(Client { plan, process: Process::spawn(&mut command) });
    }

    /// Starts a client in each role, none of which is to die.
    pub fn start_all(&mut self) {
        roles().into_iter().for_each(|role| self.start(role, None));
    }

    /// Audits the journal as far as it goes, and checks that no process has failed.
    pub fn catch_up(&mut self) {
        for entry in journal::read_on(&mut self.journal) {
            let plan = &self.plans[entry.client as usize];
            self.audit.take(entry, plan);
        }
        assert!(self.daemon.process.is_running(), "the daemon has ended");
        for client in self.clients.iter_mut().filter(|client| client.plan.doom.is_none()) {
            assert!(!client.was_killed());
        }
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&mut Rig) -> bool) {
        eventually(what, || {
            self.catch_up();
            condition(self)
        });
    }

    /// Waits until each publisher has had a message confirmed that it published after this call began.
    #[track_caller]
    pub fn wait_for_confirms(&mut self) {
        self.catch_up();
        let publishers = self.clients.iter().map(|client| client.plan).filter(|plan| plan.role == Role::Publisher);
        let begun = Vec::from_iter(publishers.map(|plan| (plan.id, self.audit.begun(plan.id))));
        self.wait_until("publishers go on", |rig| begun.iter().all(|&(id, last)| rig.audit.confirmed(id) > last));
    }

    /// Kills the clients that `chosen` picks, and waits until the daemon has let them go.
    fn dismiss(&mut self, ringway: &Connection, chosen: impl Fn(&Plan) -> bool) {
        self.clients.extract_if(.., |client| chosen(&client.plan)).for_each(|mut client| _ = client.was_killed());
        self.wait_until("the dead are disconnected", |rig| {
            let is_alive = |id: u32| rig.clients.iter().any(|client| client.plan.id == id);
            ringway.clients().unwrap().iter().filter_map(|client| client.name.parse().ok()).all(is_alive)
        });
    }

    /// Stops the publishers, empties the queues, ends every client and closes the audit.
    pub fn drain(&mut self) {
        let ringway = self.daemon.connect();
        self.dismiss(&ringway, |plan| plan.role == Role::Publisher || plan.doom.is_some());
        for role in (0..QUEUES.len()).map(Role::Consumer) {
            if self.clients.iter().all(|client| client.plan.role != role) {
                self.start(role, None);
            }
        }
        for queue in &QUEUES {
            self.wait_until(&format!("{:?} is empty", queue.name), |_| {
                let counts = counts(&ringway, queue.name);
                counts.messages() == 0 && counts.consumers > 0
            });
        }
        // A dead letter may be on its way between two routers.
        self.wait_until("the last dead letter is settled", |_| {
            let [rejecting, dead] = [DEAD_LETTERS - 1, DEAD_LETTERS].map(|queue| counts(&ringway, QUEUES[queue].name));
            dead.messages() == 0 && dead.routed >= rejecting.rejected
        });
        self.dismiss(&ringway, |_| true);
        self.catch_up();
        self.audit.close(self.daemon_dies);

        assert_eq!(ringway.queues().unwrap().len(), QUEUES.len(), "a dead client's queue is left");
        for (queue, seen) in QUEUES.iter().zip(self.audit.tally.messages) {
            let counts = counts(&ringway, queue.name);
            assert_eq!((counts.backlog_bytes, counts.disk_bytes, counts.consumers, counts.full), (0, 0, 0, None));
            if !self.daemon_dies {
                assert_eq!((counts.routed, counts.settled + counts.rejected), (seen, seen), "in {:?}", queue.name);
                assert_eq!(seen, self.audit.tally.messages[0], "{:?} differs from the first queue", queue.name);
            }
        }
    }
}

/// The limits are low, so that backlogs go to disk and queues fill.
fn serve(place: &Place, routers: usize) -> Command {
    let limits = ["--max-backlog-bytes", "8MiB", "--max-queue-bytes", "32MiB", "--min-free-disk-bytes", "1MiB"];
    place.serve(&[&["--routers", &routers.to_string()], &limits[..]].concat())
}
