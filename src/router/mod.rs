//! The hot loop: rings in, routing, queues, rings out.
//!
//! A [`Router`] is a value. Each [`Router::turn`] does a bounded amount of work and never waits, for
//! a client or for another router. The control thread changes a router only by handing it a job,
//! which runs between batches.

mod agenda;
mod confirms;
mod dead_letters;
mod disowning;
mod divert;
mod doorbell;
mod inlet;
mod jobs;
mod laps;
mod link;
mod mailbox;
mod outlet;
mod pace;
mod pool;
mod queues;
mod replies;
mod returns;
mod rings;
mod run;
#[cfg(test)]
mod stepping;
mod switch;

pub use doorbell::{Doorbell, Porch};
pub use inlet::{Inlet, Origin};
pub use jobs::Holding;
pub use laps::{MAX_LAP_BYTES, MIN_LAP_BYTES};
pub use mailbox::Mailbox;
pub use outlet::Outlet;
pub use queues::Slot;
pub use rings::{INGRESS_LAP_BYTES, LARGE_INGRESS_LAP_BYTES, RingSizes};

use crate::queue::{Budget, Services};
use crate::routing::Tables;
use crate::settings::Settings;
use link::LinkIn;
use ringway_ipc::shm::ring::Corrupt;
use ringway_ipc::shm::signals::{Fence, notice};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use switch::Switch;
use tokio::sync::mpsc::UnboundedSender;

/// The most that one ring is served in one go: long enough to be one efficient copy, short enough
/// to stay in cache and to keep other rings waiting for only microseconds.
const BATCH_BYTES: usize = 32 << 10;
/// A publisher that has been silent for this many turns is no longer polled on every one.
const TURNS_UNTIL_COLD: u32 = 4096;
/// One job is often followed by another, which need not wait for a whole batch.
const SHORT_BATCHES_AFTER_A_JOB: u32 = 32;
const SHORT_BATCH_BYTES: usize = 4 << 10;
const COLD_VISITS_PER_TURN: usize = 2;

/// Names a connection. Never reused.
pub type ClientId = u64;
/// Names a publisher or a consumer. Never reused.
pub type HandleId = u64;

/// A client wrote junk into a ring, and must be disconnected.
#[derive(Debug)]
pub struct Fault {
    pub client: ClientId,
    pub corrupt: Corrupt,
}

/// One thread's share of the publishers and queues, with its own copy of the tables.
pub struct Router {
    /// The first `hot` are polled on every turn.
    #[allow(clippy::vec_box, reason = "they are large, and move between hot and cold")]
    inlets: Vec<Box<Inlet>>,
    hot: usize,
    next_cold: usize,
    links: Vec<LinkIn>,
    switch: Switch,
    dead_letters: dead_letters::DeadLetters,
    mailbox: Arc<Mailbox>,
    job: Option<mailbox::Job>,
    short_batches: u32,
    faults: UnboundedSender<Fault>,
    fence: Fence,
    /// Set when a consumer lags, which may be because it shares this thread's core.
    congested: bool,
    paused: bool,
    stopping: bool,
}

impl Router {
    /// Makes one router for each of `mailboxes` and `services`, all linked to each other. Each comes with its pool's descriptor.
    pub fn fleet(
        mailboxes: &[Arc<Mailbox>],
        services: Vec<Services>,
        Settings { limits, paging, .. }: &Settings,
        budget: &Arc<Budget>,
        fence: Fence,
        faults: &UnboundedSender<Fault>,
    ) -> std::io::Result<Vec<(Router, OwnedFd)>> {
        let sizes = RingSizes::new(limits, *paging);
        let mut incoming = Vec::from_iter(mailboxes.iter().map(|_| Vec::new()));
        let mut outgoing = Vec::from_iter(mailboxes.iter().map(|_| Vec::from_iter(mailboxes.iter().map(|_| None))));
        for (to, mailbox) in mailboxes.iter().enumerate() {
            for from in (0..mailboxes.len()).filter(|&from| from != to) {
                let (sender, receiver) = link::link(&sizes, mailbox.doorbell.clone(), fence)?;
                outgoing[from][to] = Some(sender);
                incoming[to].push(receiver);
            }
        }
        let routers = mailboxes.iter().zip(incoming).zip(outgoing).zip(services);
        let routers = routers.map(|(((mailbox, links), outgoing), services)| {
            let laps = laps::Laps::new(limits.max_ring_bytes / mailboxes.len());
            let (pool, descriptor) = pool::Pool::new()?;
            pool.region().hold(usize::MAX, *paging)?;
            let queues = queues::Queues::new(
                outgoing,
                outlet::Context { laps, pool, budget: budget.clone(), congested: false, faults: Vec::new() },
                services,
            );
            let router = Router {
                inlets: Vec::new(),
                hot: 0,
                next_cold: 0,
                links,
                switch: Switch::new(Tables::new(limits.max_topic_cache_bytes), queues, limits.max_message_bytes),
                dead_letters: Default::default(),
                mailbox: mailbox.clone(),
                job: None,
                short_batches: 0,
                faults: faults.clone(),
                fence,
                congested: false,
                paused: false,
                stopping: false,
            };
            Ok((router, descriptor))
        });
        routers.collect()
    }

    /// Serves the busy rings and a few of the quiet ones. Returns whether there was any work.
    #[inline]
    pub fn turn(&mut self) -> bool {
        self.turn_visiting(false)
    }

    /// With `all`, it serves every ring, so that no work means there is none anywhere.
    #[inline(always)]
    fn turn_visiting(&mut self, all: bool) -> bool {
        debug_assert!(self.switch.queues.obstacles.is_empty(), "they would hold back whoever is served next");
        let mut worked = false;
        if !self.paused {
            self.warm_up(if all { usize::MAX } else { COLD_VISITS_PER_TURN });
            for index in (0..self.hot).rev() {
                worked |= (all || !self.inlets[index].pace.is_resting()) && self.serve(index, all);
            }
        }
        for link in &mut self.links {
            worked |= link.reader.has_frame() && self.switch.drain_link(link) > 0;
        }
        worked |= self.switch.queues.attend(all);
        worked |= !self.paused && self.dead_letters.work(&mut self.switch);
        self.switch.queues.services.store.submit();
        if self.job.is_some() || self.mailbox.has_job() {
            worked |= self.work_on_job();
        }
        while let Some(fault) = self.switch.queues.context.faults.pop() {
            // If the control thread is gone, so is the client's connection.
            let _ = self.faults.send(fault);
        }
        worked
    }

    /// Looks at up to `visits` cold publishers, and makes those hot that have something to do.
    #[inline(always)]
    fn warm_up(&mut self, visits: usize) {
        let cold = self.inlets.len() - self.hot;
        if visits >= cold {
            self.next_cold = self.hot;
        }
        for _ in 0..visits.min(cold) {
            if !(self.hot..self.inlets.len()).contains(&self.next_cold) {
                self.next_cold = self.hot;
            }
            let inlet = &mut self.inlets[self.next_cold];
            let unblocked = inlet.owed && inlet.settle_up(&mut self.switch.queues);
            if unblocked || inlet.has_frames() {
                inlet.idle_turns = 0;
                self.inlets.swap(self.next_cold, self.hot);
                self.hot += 1;
            }
            self.next_cold += 1;
        }
    }

    /// Serves one hot publisher.
    #[inline(always)]
    fn serve(&mut self, index: usize, all: bool) -> bool {
        let inlet = &mut *self.inlets[index];
        if inlet.has_frames() {
            let was_idle = std::mem::take(&mut inlet.idle_turns) > 0 && inlet.obstacles.is_empty();
            return was_idle && self.route_first(index) || self.route_from(index);
        }
        // For one turn, an answer to its last message may go first.
        let worked = inlet.owed && (inlet.idle_turns == 0 && !all || inlet.settle_up(&mut self.switch.queues));
        inlet.pace.note_silence();
        inlet.idle_turns += 1;
        if inlet.idle_turns > TURNS_UNTIL_COLD {
            self.hot -= 1;
            self.inlets.swap(index, self.hot);
        }
        worked
    }

    /// Hurries the first message after a silence to its consumers, if its way is known. All else can wait.
    #[inline(never)]
    fn route_first(&mut self, index: usize) -> bool {
        let (inlet, switch) = (&mut *self.inlets[index], &mut self.switch);
        if !switch.route_one(inlet) {
            // It may have met a full queue before it found a link full. The next try notes that for this publisher.
            switch.queues.obstacles.clear();
            return false;
        }
        switch.queues.commit();
        inlet.swap_obstacles(&mut switch.queues);
        inlet.confirms.take_up_trail(&mut switch.queues);
        inlet.pace.note_first();
        if std::mem::replace(&mut inlet.owed, true) {
            inlet.settle_up(&mut switch.queues);
        }
        true
    }

    #[inline(never)]
    fn route_from(&mut self, index: usize) -> bool {
        let (inlet, switch) = (&mut *self.inlets[index], &mut self.switch);
        let (routed_before, spread_before) = (inlet.routed, switch.queues.spread_bytes);
        switch.queues.context.congested = false;
        if self.short_batches > 0 {
            self.short_batches -= 1;
            inlet.pace.batch_bytes = inlet.pace.batch_bytes.min(SHORT_BATCH_BYTES);
        }
        inlet.swap_obstacles(&mut switch.queues);
        let routed = switch.route_batch(inlet);
        switch.queues.commit();
        let (messages, bytes) = (inlet.routed - routed_before, routed.unwrap_or(0));
        if inlet.disowning.pays(messages, bytes, inlet.reader.signals()) {
            inlet.reader.disown_lines(bytes);
        }
        inlet.pace.note_batch(messages, bytes, switch.queues.spread_bytes.wrapping_sub(spread_before));
        inlet.swap_obstacles(&mut switch.queues);
        if switch.queues.context.congested {
            inlet.reader.signals().notify(notice::CONGESTED);
            self.congested = true;
        }
        inlet.settle_up(&mut switch.queues);
        routed.map(|bytes| bytes > 0).unwrap_or_else(|corrupt| {
            inlet.corrupt = true;
            switch.queues.context.faults.push(Fault { client: inlet.origin.client, corrupt });
            true
        })
    }

    #[inline(never)]
    fn work_on_job(&mut self) -> bool {
        let Some(mut job) = self.job.take().or_else(|| self.mailbox.take_job()) else { return false };
        // A job sees every message that another router had routed before the job was given.
        for link in &mut self.links {
            let start = link.reader.position();
            while !link.reader.is_a_ring_past(start) && self.switch.drain_link(link) > 0 {}
        }
        let done = job(self);
        self.job = (!done).then_some(job);
        self.short_batches = if done { SHORT_BATCHES_AFTER_A_JOB } else { 0 };
        done
    }
}
