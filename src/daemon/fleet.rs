//! The router threads, as the control thread sees them.

use super::StartError;
use super::cores::{self, Seat};
use crate::queue::Budget;
use crate::router::{Doorbell, Fault, Mailbox, Porch, Router};
use crate::settings::Settings;
use crossbeam::queue::ArrayQueue;
use ringway_ipc::shm::signals::Fence;
use std::io;
use std::os::fd::OwnedFd;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use tokio::sync::mpsc::UnboundedSender;

struct Member {
    mailbox: Arc<Mailbox>,
    porch: Arc<Porch>,
    pool: OwnedFd,
    seat: Option<Seat>,
    thread: JoinHandle<()>,
}

pub struct Fleet {
    members: Vec<Member>,
    pub fence: Fence,
    pub budget: Arc<Budget>,
}

/// The result of a job that a router may not have finished.
struct Pending<T>(Arc<ArrayQueue<T>>);

impl<T> Pending<T> {
    fn wait(self) -> T {
        loop {
            match self.0.pop() {
                Some(result) => return result,
                None => thread::park(),
            }
        }
    }
}

impl Fleet {
    pub fn start(settings: &Settings, faults: &UnboundedSender<Fault>) -> Result<Fleet, StartError> {
        let seats = cores::choose(&settings.cores, settings.routers)?;
        let porches = io::Result::<Vec<_>>::from_iter(seats.iter().map(|_| Porch::new().map(Arc::new)))?;
        let mailboxes = porches.iter().map(|porch| Ok(Arc::new(Mailbox::new(Doorbell::new(porch)?))));
        let mailboxes = io::Result::<Vec<_>>::from_iter(mailboxes)?;
        let mut fleet = Fleet { members: Vec::new(), fence: Fence::available(), budget: Budget::new(&settings.limits) };
        let routers = Router::fleet(&mailboxes, &settings.limits, &fleet.budget, fleet.fence, faults)?;
        for ((((router, pool), mailbox), porch), seat) in routers.into_iter().zip(mailboxes).zip(porches).zip(seats) {
            let (core, wait, own_porch) = (seat.as_ref().map(|seat| seat.core), settings.wait, porch.clone());
            let thread = thread::Builder::new().name(format!("router-{}", fleet.len())).spawn(move || {
                if let Some(id) = core.filter(|&id| !core_affinity::set_for_current(core_affinity::CoreId { id })) {
                    tracing::warn!("a router could not be pinned to core {id}, and runs unpinned");
                }
                // Without one of its routers, a daemon would look alive and route nothing.
                if std::panic::catch_unwind(AssertUnwindSafe(|| router.run(&own_porch, wait))).is_err() {
                    std::process::abort();
                }
            })?;
            fleet.members.push(Member { mailbox, porch, pool, seat, thread });
        }
        Ok(fleet)
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn cores(&self) -> Vec<Option<usize>> {
        self.members.iter().map(|member| member.seat.as_ref().map(|seat| seat.core)).collect()
    }

    /// A new doorbell for each router, to give to a client.
    pub fn doorbells(&self) -> io::Result<Vec<OwnedFd>> {
        self.members.iter().map(|member| member.porch.add_doorbell()).collect()
    }

    /// A descriptor of a router's pool, to give to a consumer.
    pub fn pool(&self, router: usize) -> io::Result<OwnedFd> {
        self.members[router].pool.try_clone()
    }

    /// Has one router run `job` on each turn until it gives a result.
    pub fn poll<T: Send + 'static>(
        &self,
        router: usize,
        job: impl FnMut(&mut Router) -> Option<T> + Send + 'static,
    ) -> T {
        self.post(router, job).wait()
    }

    /// Has one router run `job`.
    pub fn on<T: Send + 'static>(&self, router: usize, job: impl FnOnce(&mut Router) -> T + Send + 'static) -> T {
        self.poll(router, once(job))
    }

    /// Has every router run the job that `job_for` makes from its index, all at the same time.
    pub fn on_each<T: Send + 'static, J>(&self, mut job_for: impl FnMut(usize) -> J) -> Vec<T>
    where
        J: FnOnce(&mut Router) -> T + Send + 'static,
    {
        let pending = Vec::from_iter((0..self.len()).map(|router| self.post(router, once(job_for(router)))));
        pending.into_iter().map(Pending::wait).collect()
    }

    fn post<T: Send + 'static>(
        &self,
        router: usize,
        mut job: impl FnMut(&mut Router) -> Option<T> + Send + 'static,
    ) -> Pending<T> {
        let (result, caller) = (Arc::new(ArrayQueue::new(1)), thread::current());
        let pending = Pending(result.clone());
        self.members[router].mailbox.post(Box::new(move |router| {
            let Some(outcome) = job(router) else { return false };
            result.force_push(outcome);
            caller.unpark();
            true
        }));
        pending
    }
}

fn once<T>(job: impl FnOnce(&mut Router) -> T) -> impl FnMut(&mut Router) -> Option<T> {
    let mut job = Some(job);
    move |router| job.take().map(|job| job(router))
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.on_each(|_| Router::stop);
        self.members.drain(..).for_each(|member| drop(member.thread.join()));
    }
}
