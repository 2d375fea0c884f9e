//! The steps that fill or break the disk, and those that end the daemon and start it again.

use super::model::{Binding, Due, Ending};
use super::plan::{EXCHANGES, KEYS, known, one_in, pick, queue_named};
use super::survey::Survey;
use super::world::World;
use crate::daemon::Broker;
use crate::queue::witness::EVENTS;
use crate::store::{Disk, Fault, SimulatedDisk, StoreError};
use std::collections::BTreeSet;

impl World {
    pub fn trouble_disk(&mut self) {
        let (disk, calls) = (self.machine.disk.clone(), self.random.u64(..10));
        self.is_disk_troubled = true;
        match self.random.u8(..8) {
            0..3 => {
                let free_bytes = pick(&mut self.random, &[0, 300, 20_000, 200_000]);
                self.note(format!("the disk has {free_bytes} bytes left"));
                disk.set_capacity(disk.used_bytes() + free_bytes);
            }
            3..6 => {
                self.note("the disk has room".into());
                disk.set_capacity(u64::MAX);
            }
            _ => {
                let fault =
                    pick(&mut self.random, &[Fault::Sync, Fault::Sync, Fault::Write, Fault::Read, Fault::Crash]);
                self.note(format!("a {fault:?} fault is due after {calls} calls"));
                disk.fail_after(fault, calls);
            }
        }
    }

    pub fn start(&mut self) {
        let broker = Broker::start(&self.plan.settings, self.machine.clone(), &self.faults.0);
        self.broker = Some(broker.unwrap());
        self.identify_queues();
    }

    pub fn restart(&mut self) {
        let ending = pick(&mut self.random, &[Ending::Stop, Ending::Kill, Ending::PowerCut, Ending::PowerCut]);
        self.restart_after(ending);
    }

    pub fn restart_after(&mut self, ending: Ending) {
        self.note(format!("the daemon ends: {ending:?}"));
        let ending = self.end(ending);
        self.model.commons.reach(match ending {
            Ending::Stop => "stop",
            Ending::Kill => "kill",
            Ending::PowerCut => "power cut",
        });
        let survey = self.survey(&self.machine.disk.copy()).unwrap();
        let bindings = BTreeSet::from_iter(survey.bindings.iter().map(known_binding));
        if ending == Ending::Stop || ending == Ending::Kill && !self.is_disk_troubled {
            self.check_topology(&survey, &bindings);
        }
        self.model.recover(ending, ending == Ending::Stop && !self.is_disk_troubled, &survey, &self.plan.queues);
        self.model.commons.transit.bindings = bindings.into_iter().map(|binding| (binding, Due::Yes)).collect();
        self.note(format!("it starts with the queues {:?} and {} messages", survey.queues, survey.letters.len()));
        survey.letters.keys().for_each(|_| self.model.commons.reach("recovered"));
        self.is_disk_troubled = self.machine.disk.free_bytes().unwrap() < 1 << 20;
        self.is_disk_troubled.then(|| self.model.commons.reach("start on a full disk"));
        if self.random.bool() {
            self.advance_clock();
        }
        self.start();
    }

    /// Returns how it ended in fact.
    fn end(&mut self, mut ending: Ending) -> Ending {
        let (broker, disk) = (self.broker.take().unwrap(), self.machine.disk.clone());
        if ending == Ending::Stop {
            let stopped = broker.stop();
            assert!(stopped.is_ok() || self.is_disk_troubled, "{stopped:?}");
            ending = if stopped.is_ok() { Ending::Stop } else { Ending::Kill };
            self.follow();
            self.check_receipts();
        } else {
            self.machine.kill_store();
            drop(broker);
            EVENTS.take();
        }
        self.senders.clear();
        self.subscribers.clear();
        // What a clean stop has promised outlasts a power cut as well.
        let loses_power = ending == Ending::PowerCut || ending == Ending::Stop && self.random.bool();
        if loses_power {
            disk.power_cut()
        } else {
            disk.kill()
        }
        self.is_disk_troubled |= loses_power;
        if ending == Ending::PowerCut && one_in(&mut self.random, 4) {
            self.note("a start loses power too".into());
            disk.fail_after(Fault::Crash, self.random.u64(..20));
            drop(self.survey(&disk));
            disk.power_cut();
        }
        ending
    }

    fn survey(&self, disk: &SimulatedDisk) -> Result<Survey, StoreError> {
        Survey::take(self.machine.opening(disk, 0)?, self.plan.settings.limits)
    }

    fn check_topology(&self, survey: &Survey, bindings: &BTreeSet<Binding>) {
        let durable = self.model.queues.iter().filter(|(_, queue)| queue.durable);
        assert_eq!(survey.queues, durable.map(|(&index, queue)| (index, queue.store_id)).collect());
        let bound = self.model.commons.transit.bindings.keys().filter(|(.., queue)| survey.queues.contains_key(queue));
        assert_eq!(*bindings, bound.copied().collect());
    }
}

fn known_binding(binding: &ringway_ipc::Binding) -> Binding {
    let (exchange, key) = (binding.source.as_bytes(), binding.routing_key.as_bytes());
    (known(&EXCHANGES, exchange), known(&KEYS, key), queue_named(binding.destination.name()))
}
