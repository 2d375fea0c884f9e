//! The router threads, as the control thread sees them.

use super::StartError;
use super::cores::{self, Seat};
use super::host::{Ending, Host};
use super::pauses::{Pauses, timed};
use crate::queue::{Budget, Services};
use crate::router::{Doorbell, Fault, Mailbox, Porch, Router};
use crate::settings::Settings;
use crate::store;
use crossbeam::queue::ArrayQueue;
use ringway_ipc::shm::signals::Fence;
use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedSender;

/// A busy router gets to a job within about this long. Being woken would cost as much, and cost the router a system call.
const SPIN_FOR_A_JOB: Duration = Duration::from_micros(40);

struct Member {
    mailbox: Arc<Mailbox>,
    porch: Arc<Porch>,
    pool: OwnedFd,
    seat: Option<Seat>,
    ending: Ending<()>,
    pauses: RefCell<Pauses>,
}

pub struct Fleet {
    members: Vec<Member>,
    pub host: Rc<dyn Host>,
    /// How long to poll for a job's result before sleeping.
    spin: Duration,
    pub fence: Fence,
    pub budget: Arc<Budget>,
}

/// A job that a router may not have finished.
struct Pending<'a, T> {
    /// With the longest that the job took of any one turn.
    result: Arc<ArrayQueue<(T, Duration)>>,
    member: &'a Member,
}

impl<T> Pending<'_, T> {
    fn wait(self, fleet: &Fleet) -> T {
        let began = Instant::now();
        while self.result.is_empty() && began.elapsed() < fleet.spin {
            std::hint::spin_loop();
        }
        loop {
            if let Some((result, pause)) = self.result.pop() {
                self.member.pauses.borrow_mut().add(pause);
                return result;
            }
            fleet.host.park(None);
        }
    }
}

/// Where the routers will run and sleep. The store needs their doorbells before they exist.
pub struct Berths {
    seats: Vec<Option<Seat>>,
    porches: Vec<Arc<Porch>>,
    pub doorbells: Vec<Doorbell>,
}

impl Berths {
    pub fn choose(settings: &Settings) -> Result<Berths, StartError> {
        let seats = cores::choose(&settings.cores, settings.routers)?;
        let porches = io::Result::<Vec<_>>::from_iter(seats.iter().map(|_| Porch::new().map(Arc::new)))?;
        let doorbells = io::Result::from_iter(porches.iter().map(|porch| Doorbell::new(porch)))?;
        Ok(Berths { seats, porches, doorbells })
    }
}

impl Fleet {
    /// Starts a router in each berth, with one of `stores`.
    pub fn start(
        settings: &Settings,
        host: Rc<dyn Host>,
        Berths { seats, porches, doorbells }: Berths,
        stores: Vec<store::Client>,
        faults: &UnboundedSender<Fault>,
    ) -> Result<Fleet, StartError> {
        let mailboxes = Vec::from_iter(doorbells.into_iter().map(|doorbell| Arc::new(Mailbox::new(doorbell))));
        let (budget, clock) = (Budget::new(&settings.limits, stores[0].status().clone()), host.clock());
        let services = stores.into_iter().map(|store| Services::new(clock.clone(), store)).collect();
        let mut fleet = Fleet { members: Vec::new(), host, spin: Duration::ZERO, fence: Fence::available(), budget };
        let routers = Router::fleet(&mailboxes, services, settings, &fleet.budget, fleet.fence, faults)
            .map_err(StartError::Memory)?;
        for ((((router, pool), mailbox), porch), seat) in routers.into_iter().zip(mailboxes).zip(porches).zip(seats) {
            let core = seat.as_ref().map(|seat| seat.core);
            let ending = fleet.host.run_router(fleet.len(), router, porch.clone(), core)?;
            fleet.members.push(Member { mailbox, porch, pool, seat, ending, pauses: RefCell::default() });
        }
        Ok(fleet)
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn cores(&self) -> Vec<Option<usize>> {
        self.members.iter().map(|member| member.seat.as_ref().map(|seat| seat.core)).collect()
    }

    /// Keeps this thread off the routers' cores, if they are all pinned and leave it one.
    pub fn avoid_cores(&mut self) {
        if Option::<Vec<_>>::from_iter(self.cores()).is_some_and(|taken| cores::avoid(&taken)) {
            self.spin = SPIN_FOR_A_JOB;
        }
    }

    pub fn pauses(&self, router: usize) -> &RefCell<Pauses> {
        &self.members[router].pauses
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
        self.post(router, job).wait(self)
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
        pending.into_iter().map(|pending| pending.wait(self)).collect()
    }

    fn post<T: Send + 'static>(
        &self,
        router: usize,
        mut job: impl FnMut(&mut Router) -> Option<T> + Send + 'static,
    ) -> Pending<'_, T> {
        let (result, caller) = (Arc::new(ArrayQueue::new(1)), thread::current());
        let pending = Pending { result: result.clone(), member: &self.members[router] };
        let mut longest = Duration::ZERO;
        self.members[router].mailbox.post(Box::new(move |router| {
            let (outcome, pause) = timed(|| job(router));
            longest = longest.max(pause);
            let Some(outcome) = outcome else { return false };
            result.force_push((outcome, longest));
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
        self.members.drain(..).for_each(|member| (member.ending)());
    }
}
