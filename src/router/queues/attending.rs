//! Serving queues: after a batch, and when a consumer, the clock or the store has something for them.

use super::{Queues, Slot};
use crate::queue::{Lane, Queue};
use crate::router::link::LinkOut;
use crate::router::outlet::Outlet;
use crate::topology::QueueId;

/// Queues that wait for their consumers get this many looks a turn between them, however many they are.
const VISITS_PER_TURN: usize = 4;

impl Queues {
    /// Shows consumers, other routers and the store all that was delivered.
    #[inline(always)]
    pub fn commit(&mut self) {
        for index in 0..self.touched.len() {
            let id = self.touched[index];
            let Slot::Here(resident) = &mut self.slots[id.0 as usize] else { continue };
            resident.touched = false;
            // Waiting for its visit, a backlog that is one of many would fill faster than it drains.
            if resident.queue.is_stirred() {
                self.serve(id);
            } else {
                commit_outlets(&mut resident.queue);
            }
        }
        self.touched.clear();
        self.links.iter_mut().flatten().for_each(LinkOut::commit);
        self.services.store.submit();
    }

    /// Returns whether anything happened.
    #[inline(never)]
    pub(super) fn serve(&mut self, id: QueueId) -> bool {
        let Some(Slot::Here(resident)) = self.slots.get_mut(id.0 as usize) else { return false };
        let worked = resident.queue.serve(&mut self.context, &mut self.services);
        commit_outlets(&mut resident.queue);
        self.agenda.file(id, &mut resident.entry, &resident.queue);
        worked
    }

    /// Serves the queues that wait for a consumer (a few, or all), for the clock or for the store.
    /// Returns whether anything happened.
    #[inline(always)]
    pub fn attend(&mut self, all: bool) -> bool {
        let waiting = self.agenda.visited.len();
        let mut worked = false;
        for _ in 0..if all { waiting } else { waiting.min(VISITS_PER_TURN) } {
            worked |= self.visit();
        }
        if self.agenda.first_alarm().is_some() {
            worked |= self.ring_alarm();
        }
        if self.services.store.has_loaded() {
            worked |= self.take_loaded();
        }
        worked
    }

    fn visit(&mut self) -> bool {
        let id = self.agenda.next_visit();
        let worked = self.serve(id);
        if let Slot::Here(resident) = &mut self.slots[id.0 as usize]
            && !resident.queue.needs_visits()
        {
            self.agenda.end_visits(&mut resident.entry);
        }
        worked
    }

    #[inline(never)]
    fn ring_alarm(&mut self) -> bool {
        let now = self.services.clock.now_ms();
        let Some((_, id)) = self.agenda.first_alarm().filter(|&(due, _)| due <= now) else { return false };
        if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
            self.agenda.silence(id, &mut resident.entry);
        }
        self.serve(id);
        true
    }

    /// The milliseconds until a message may expire.
    pub fn until_alarm(&self) -> Option<u64> {
        self.agenda.first_alarm().map(|(due, _)| due.saturating_sub(self.services.clock.now_ms()))
    }

    #[inline(never)]
    fn take_loaded(&mut self) -> bool {
        let Some(loaded) = self.services.store.take_loaded() else { return false };
        self.with(Lane::reader_of(&loaded), |queue, context, services| queue.receive(&loaded, context, services));
        true
    }

    /// Asks the consumers that a queue waits for to ring the doorbell.
    pub fn set_router_asleep(&mut self, asleep: bool) {
        for id in &self.agenda.visited {
            if let Slot::Here(resident) = &mut self.slots[id.0 as usize] {
                resident.queue.consumers().iter().for_each(|consumer| consumer.outlet.set_router_asleep(asleep));
            }
        }
    }
}

#[inline(always)]
fn commit_outlets(queue: &mut Queue<Outlet>) {
    queue.consumers().iter_mut().for_each(|consumer| consumer.outlet.commit());
}
