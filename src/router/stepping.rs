//! What [`Router::run`] does, in steps that a simulation can take one by one.

use super::run::Asleep;
use super::{Porch, Router};
use crate::queue::Identity;
use ringway_ipc::QueueCounts;
use ringway_ipc::shm::signals::Sleeper;
use std::sync::Arc;

impl Router {
    /// A turn in which no ring rests, as rests go by the real clock.
    pub fn turn_without_rests(&mut self) -> bool {
        self.inlets.iter_mut().for_each(|inlet| inlet.pace = Default::default());
        self.turn()
    }

    /// Asks to be woken, and looks for work a last time. Returns whether it found any, and whether it may now sleep.
    pub fn doze(&mut self, porch: &Porch) -> (bool, bool) {
        let mut asleep = Asleep { router: self, porch, worked: false };
        asleep.set_flags(true);
        let is_up = asleep.poll();
        (asleep.worked, !is_up)
    }

    pub fn get_up(&mut self, porch: &Porch) {
        Asleep { router: self, porch, worked: false }.set_flags(false);
    }

    /// Whether its sleep has ended by now, though nobody rang.
    pub fn is_alarmed(&self) -> bool {
        self.switch.queues.until_alarm() == Some(0)
    }

    /// Unlike [`Router::inspect`], this gives no queue the chance to catch up.
    pub fn tallies(&mut self) -> Vec<(Arc<Identity>, QueueCounts)> {
        self.switch.queues.residents().0.map(|queue| (queue.identity().clone(), queue.tally())).collect()
    }
}
