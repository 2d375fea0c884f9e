//! The daemon, its clients and the model, and the choice of the next step.

use super::Reached;
use super::consuming::Subscriber;
use super::machine::Machine;
use super::model::Model;
use super::plan::{Plan, one_in, pick};
use super::publishing::Sender;
use crate::daemon::Broker;
use crate::queue::witness::EVENTS;
use crate::router::{ClientId, Fault, HandleId};
use crate::store::SimulatedDisk;
use crate::topology::DEFAULT_VHOST;
use fastrand::Rng;
use ringway_ipc::Refusal;
use ringway_ipc::control::{Reply, Request};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use tokio::sync::mpsc;

const PHASES: usize = 8;
const STEPS_PER_PHASE: usize = 80;
const STEPS_SHOWN: usize = 40;

/// Does nothing if it has nothing to act on.
type Step = fn(&mut World);

/// Each with its usual weight.
const STEPS: [(u32, Step); 20] = [
    (300, World::turn),
    (200, World::publish),
    (2, World::flood),
    (150, World::receive),
    (120, World::settle),
    (30, World::take_returns),
    (30, World::advance_clock),
    (25, World::rest),
    (25, World::attach),
    (20, World::get),
    (12, World::close_consumer),
    (4, World::cancel),
    (6, World::close_publisher),
    (12, World::bind_or_unbind),
    (12, World::declare_queue),
    (10, World::set_policy),
    (3, World::purge),
    (2, World::delete_queue),
    (8, World::trouble_disk),
    (4, World::restart),
];

pub struct World {
    pub plan: Plan,
    pub random: Rng,
    pub machine: Rc<Machine>,
    pub broker: Option<Broker>,
    pub faults: (mpsc::UnboundedSender<Fault>, mpsc::UnboundedReceiver<Fault>),
    pub senders: BTreeMap<HandleId, Sender>,
    pub subscribers: BTreeMap<HandleId, Subscriber>,
    pub model: Model,
    /// Whether the disk has been made to fill up or fail since the start.
    pub is_disk_troubled: bool,
    log: Vec<String>,
}

impl World {
    pub fn new(mut plan: Plan) -> World {
        let mut random = plan.random.fork();
        // The daemon draws its queues' ids and its files' tags from this thread's generator.
        fastrand::seed(random.u64(..));
        let machine = Rc::new(Machine::new(SimulatedDisk::new(random.u64(..)), random.fork(), plan.has_tiny_files));
        let (broker, senders, subscribers, model, is_disk_troubled, log) = Default::default();
        let faults = mpsc::unbounded_channel();
        World { plan, random, machine, broker, faults, senders, subscribers, model, is_disk_troubled, log }
    }

    /// Returns the steps, and what they reached.
    pub fn run(mut self) -> (Vec<String>, Reached) {
        self.take(World::start);
        for _ in 0..self.plan.queues.len() {
            self.take(World::declare_queue);
        }
        for _ in 0..PHASES {
            // Backlogs build up only while some kinds of step are left out.
            let weights = STEPS.map(|(weight, step)| (weight * pick(&mut self.random, &[0, 1, 1, 1, 3]), step));
            let steps = Vec::from_iter(weights.into_iter().flat_map(|(weight, step)| vec![step; weight as usize]));
            self.machine.laggard.set(self.random.bool().then(|| self.random.usize(..=self.plan.settings.routers)));
            for _ in 0..STEPS_PER_PHASE {
                let step = self.random.choice(&steps).copied().unwrap_or(World::turn);
                // A real daemon stops soon after its store has failed.
                let gives_up = self.model.commons.has_store_failed && one_in(&mut self.random, 15);
                self.take(if gives_up { World::restart } else { step });
            }
        }
        self.take(World::drain);
        (std::mem::take(&mut self.log), std::mem::take(&mut self.model.commons.reached))
    }

    fn take(&mut self, step: Step) {
        self.machine.turns.set(0);
        step(self);
        self.check();
    }

    pub fn note(&mut self, step: String) {
        let (events, disk) = (self.model.events, &self.machine.disk);
        self.log.push(format!("[{events} events, {} syncs] {step}", disk.syncs()));
    }

    pub fn broker(&mut self) -> &mut Broker {
        self.broker.as_mut().unwrap()
    }

    /// Tells the model what the routers have done.
    pub fn follow(&mut self) {
        self.model.commons.now_ms = self.machine.now_ms.load(Relaxed);
        self.model.follow(EVENTS.take());
    }

    /// A new client, and its doorbell for each router.
    pub fn connect(&mut self) -> (ClientId, Vec<OwnedFd>) {
        let (client, answer) = self.broker().connect(DEFAULT_VHOST, String::new(), None, false, Rc::default()).unwrap();
        (client, answer.descriptors)
    }

    pub fn try_call(&mut self, client: ClientId, request: Request) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        self.note(format!("client {client}: {request:?}"));
        self.broker().handle(client, request).map(|answer| (answer.reply, answer.descriptors))
    }

    pub fn call(&mut self, client: ClientId, request: Request) -> Reply {
        self.try_call(client, request).unwrap().0
    }

    fn turn(&mut self) {
        let turns = self.random.usize(1..6);
        self.note(format!("{turns} turns"));
        for _ in 0..turns {
            self.machine.turn_any();
            self.check();
        }
    }

    pub fn advance_clock(&mut self) {
        let ms = pick(&mut self.random, &[1, 1, 4, 5, 50, 100, 1000]);
        self.note(format!("{ms} ms pass"));
        self.machine.now_ms.fetch_add(ms, Relaxed);
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Stopping it would turn the routers again.
            std::mem::forget(self.broker.take());
            let Plan { settings, queues, .. } = &self.plan;
            eprintln!("{} routers, {:?}", settings.routers, settings.limits);
            queues.iter().for_each(|queue| eprintln!("{queue:?}"));
            eprintln!("{}", self.log[self.log.len().saturating_sub(STEPS_SHOWN)..].join("\n"));
        }
    }
}
