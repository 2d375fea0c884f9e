//! How the control thread reaches a router.

use super::{Doorbell, Router};
use crossbeam::queue::ArrayQueue;

/// Runs on the router, between batches, on every turn until it returns true.
pub type Job = Box<dyn FnMut(&mut Router) -> bool + Send>;

/// Holds one job: the control thread waits for each before it gives the next.
pub struct Mailbox {
    jobs: ArrayQueue<Job>,
    pub(super) doorbell: Doorbell,
}

impl Mailbox {
    pub fn new(doorbell: Doorbell) -> Mailbox {
        Mailbox { jobs: ArrayQueue::new(1), doorbell }
    }

    pub fn post(&self, job: Job) {
        self.jobs.force_push(job);
        self.doorbell.ring();
    }

    /// Unlike `take_job`, this costs no fence.
    #[inline(always)]
    pub(super) fn has_job(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub(super) fn take_job(&self) -> Option<Job> {
        self.jobs.pop()
    }
}
