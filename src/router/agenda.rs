//! Which queues to serve when no message arrives for them.

use super::outlet::Outlet;
use crate::queue::{NEVER, Queue};
use crate::topology::QueueId;
use std::collections::BTreeSet;

/// What the agenda holds for one queue.
pub struct Entry {
    pub visited: bool,
    alarm: u64,
}

impl Default for Entry {
    fn default() -> Entry {
        Entry { visited: false, alarm: NEVER }
    }
}

#[derive(Default)]
pub struct Agenda {
    /// Those that wait for a consumer to do something. They are visited in turn.
    pub visited: Vec<QueueId>,
    last_visit: usize,
    /// When each that has a message with a deadline at its head must be served, at the latest.
    alarms: BTreeSet<(u64, QueueId)>,
}

impl Agenda {
    /// Notes what a queue needs, after it has been served.
    #[inline]
    pub fn file(&mut self, id: QueueId, entry: &mut Entry, queue: &Queue<Outlet>) {
        if !entry.visited && queue.needs_visits() {
            entry.visited = true;
            self.visited.push(id);
        }
        // An alarm that is too early only costs a look.
        let deadline = queue.next_deadline();
        if deadline < entry.alarm {
            self.alarms.remove(&(entry.alarm, id));
            self.alarms.insert((deadline, id));
            entry.alarm = deadline;
        }
    }

    pub fn forget(&mut self, id: QueueId, entry: &mut Entry) {
        self.silence(id, entry);
        if std::mem::take(&mut entry.visited) {
            self.visited.retain(|&visited| visited != id);
        }
    }

    /// The next queue to visit. There is one.
    pub fn next_visit(&mut self) -> QueueId {
        // Going backwards, a removal moves only entries that have had their visit.
        let index = self.last_visit.checked_sub(1).filter(|&index| index < self.visited.len());
        self.last_visit = index.unwrap_or(self.visited.len() - 1);
        self.visited[self.last_visit]
    }

    /// Takes the queue that was just visited off the round.
    pub fn end_visits(&mut self, entry: &mut Entry) {
        entry.visited = false;
        self.visited.remove(self.last_visit);
    }

    #[inline(always)]
    pub fn first_alarm(&self) -> Option<(u64, QueueId)> {
        if self.alarms.is_empty() { None } else { self.alarms.first().copied() }
    }

    pub fn silence(&mut self, id: QueueId, entry: &mut Entry) {
        self.alarms.remove(&(std::mem::replace(&mut entry.alarm, NEVER), id));
    }
}
