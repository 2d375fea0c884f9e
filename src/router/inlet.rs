//! The router's end of an ingress ring, and what it owes that publisher.
//!
//! Committed frames are always read. A publisher that feeds a full queue is held back only by not
//! being given ring space or confirms, so its control calls and its death never wait for a consumer.

use super::link::LinkOut;
use super::outlet::{Context, Outlet};
use super::pace::Pace;
use super::queues::{Obstacle, Queues};
use super::{BATCH_BYTES, ClientId, HandleId};
use crate::queue::{Parcel, Queue};
use crate::topology::{QueueId, VhostId};
use ringway_ipc::shm::frame::{Metadata, Run, kind};
use ringway_ipc::shm::ring::Reader;
use ringway_ipc::shm::signals::{Fence, notice};
use ringway_ipc::{Refusal, Returned};
use std::sync::atomic::Ordering::Release;

/// Who publishes on a ring.
#[derive(Clone, Copy)]
pub struct Origin {
    pub client: ClientId,
    pub vhost: VhostId,
}

/// The messages that go back to a publisher, through a queue of their own.
pub struct Returns {
    queue: Queue<Outlet>,
    posted: u64,
    /// How many of them came back for another reason than being unroutable.
    pub rejected: u64,
}

impl Returns {
    /// Sends back the messages of `run`, of which the first has the number `sequence`.
    #[cold]
    pub fn post(
        &mut self,
        run: &Run<'_>,
        metadata: Metadata<'_>,
        sequence: u64,
        reason: &Refusal,
        context: &mut Context,
    ) {
        for index in 0..run.count {
            let mut returned = Returned {
                sequence: sequence + index as u64,
                reason: reason.clone(),
                exchange: String::from_utf8_lossy(metadata.exchange).into(),
                routing_key: String::from_utf8_lossy(metadata.key).into(),
                encoded_properties: metadata.properties.into(),
                body: Vec::new(),
            };
            run.body(index).append_to(&mut returned.body);
            let body = ringway_ipc::control::encode(&returned).expect("a message is far below rkyv's 2 GiB");
            let run = Run::single(kind::MESSAGE, 0, 0, &[0, 0], body.as_slice().into());
            self.queue.enqueue(Parcel::new(run, None), context);
        }
        self.posted += run.count as u64;
        self.rejected += if *reason == Refusal::Unroutable { 0 } else { run.count as u64 };
    }
}

pub struct Inlet {
    pub reader: Reader,
    pub origin: Origin,
    /// The number of messages routed.
    pub routed: u64,
    /// The number of them that came before the first to meet a queue that is still full.
    unobstructed: u64,
    pub obstacles: Vec<Obstacle>,
    pub returns: Returns,
    /// Set while anything is owed that `settle_up` may now be able to give.
    pub owed: bool,
    /// Set once it has written junk. It is then ignored until it is closed.
    pub corrupt: bool,
    pub idle_turns: u32,
    /// The messages routed since the ring was last found empty.
    pub streak: u64,
    pub pace: Pace,
    pub released: u64,
    confirmed: u64,
    announced_returns: u64,
    /// Whether messages went over links since `awaited` was noted.
    crossed: bool,
    /// Confirming this many messages waits for the links to deliver up to these positions.
    awaited: Option<u64>,
    awaited_positions: Vec<u64>,
    fence: Fence,
    pub id: HandleId,
}

impl Inlet {
    pub fn new(reader: Reader, returns: Queue<Outlet>, origin: Origin, fence: Fence, id: HandleId) -> Inlet {
        Inlet {
            released: reader.position(),
            reader,
            origin,
            routed: 0,
            unobstructed: 0,
            obstacles: Vec::new(),
            returns: Returns { queue: returns, posted: 0, rejected: 0 },
            owed: false,
            corrupt: false,
            idle_turns: 0,
            streak: 0,
            pace: Pace::default(),
            confirmed: 0,
            announced_returns: 0,
            crossed: false,
            awaited: None,
            awaited_positions: Vec::new(),
            fence,
            id,
        }
    }

    /// Counts messages as routed, of which the first `clear` came before any obstacle.
    #[inline(always)]
    pub fn note_routed(&mut self, count: usize, clear: usize) {
        self.routed += count as u64;
        self.unobstructed += clear as u64;
    }

    /// Whether there are frames to route.
    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.reader.has_frame() && !self.corrupt
    }

    /// The full queues that hold it back.
    pub fn blocked_by(&self) -> impl Iterator<Item = QueueId> {
        self.obstacles.iter().map(|&(id, _)| id)
    }

    /// Whether a confirm waits for another router, which rings no doorbell for that.
    pub fn awaits_links(&self) -> bool {
        self.awaited.is_some()
    }

    /// Gives the publisher the returns, confirms and ring space that it is due. Everything routed is
    /// committed. Returns whether there was any.
    #[inline]
    pub fn settle_up(&mut self, queues: &mut Queues) -> bool {
        let returned = (self.returns.posted != self.announced_returns || self.returns.queue.has_backlog())
            && self.send_returns(&mut queues.context);
        self.obstacles.retain(|(_, gauge)| gauge.is_full());
        let held_back =
            !self.obstacles.is_empty() || self.returns.queue.has_backlog() && self.returns.queue.gauge().is_full();
        if self.obstacles.is_empty() {
            self.unobstructed = self.routed;
        }
        self.crossed |= std::mem::take(&mut queues.crossed);
        let confirmed =
            if self.crossed || self.awaits_links() { self.delivered(&queues.links) } else { self.unobstructed };
        let released = if held_back { self.released } else { self.reader.position() };
        self.owed = held_back || self.awaits_links() || self.returns.queue.has_backlog();
        if (confirmed, released) == (self.confirmed, self.released) {
            return returned;
        }
        (self.confirmed, self.released) = (confirmed, released);
        // ORDERING(receipts): pairs with the publisher's Acquire loads of `confirmed`.
        self.reader.signals().receipts.0.confirmed.store(confirmed, Release);
        self.reader.release_to(released);
        self.wake();
        true
    }

    #[cold]
    fn send_returns(&mut self, context: &mut Context) -> bool {
        let moved = self.returns.queue.drain(BATCH_BYTES, context) > 0;
        self.returns.queue.outlets().iter_mut().for_each(Outlet::commit);
        let posted = std::mem::replace(&mut self.announced_returns, self.returns.posted) != self.returns.posted;
        if moved || posted {
            // ORDERING(receipts): pairs with the publisher's Acquire load of `returned`.
            self.reader.signals().receipts.0.returned.store(self.returns.posted, Release);
            self.reader.signals().notify(notice::RETURNS);
        }
        moved || posted
    }

    /// How many messages are in their queues, on whichever router.
    fn delivered(&mut self, links: &[Option<LinkOut>]) -> u64 {
        let mut delivered = self.confirmed;
        if let Some(awaited) = self.awaited {
            if !links.iter().flatten().zip(&self.awaited_positions).all(|(link, &at)| link.has_delivered(at)) {
                return delivered;
            }
            (delivered, self.awaited) = (awaited, None);
        }
        if !std::mem::take(&mut self.crossed) {
            return self.unobstructed;
        }
        self.awaited = Some(self.unobstructed);
        self.awaited_positions.clear();
        self.awaited_positions.extend(links.iter().flatten().map(LinkOut::position));
        delivered
    }

    #[inline(always)]
    fn wake(&self) {
        self.fence.after_work();
        self.reader.signals().writer_asleep.0.wake();
    }

    /// Asks the publisher to ring the doorbell when it commits, or makes room for waiting returns.
    pub fn set_router_asleep(&mut self, asleep: bool) {
        self.reader.signals().attention.0.reader_asleep.set(asleep);
        if self.returns.queue.has_backlog() {
            self.returns.queue.outlets().iter().for_each(|outlet| outlet.set_router_asleep(asleep));
        }
    }

    /// Gives back its share of ring memory.
    pub fn close(&mut self, context: &mut Context) {
        self.returns.queue.outlets().iter_mut().for_each(|outlet| outlet.close(0, context));
    }
}

/// A publisher must not write to a ring that nobody reads any more.
impl Drop for Inlet {
    fn drop(&mut self) {
        self.reader.signals().notify(notice::CLOSED);
        self.wake();
    }
}
