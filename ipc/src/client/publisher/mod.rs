//! Publishing.

mod confirms;
mod lending;
mod progress;
mod reconnect;
mod uncommitted;

pub use uncommitted::{Batch, Claim};

use super::Route;
use super::dialer::Dialer;
use super::envelope::{Address, Envelope, PropertySource};
use super::inbox::{self, Inbox};
use super::returns::Returns;
use super::session::{Session, unexpected};
use super::wait::{Deadline, Waiter};
use crate::control::{Reply, Request};
use crate::error::{Error, Limit, Result};
use crate::properties;
use crate::shm::frame::{Header, MAX_INLINE_BYTES, MAX_PACKED_BYTES, Metadata, align, kind};
use crate::shm::memory::Paging;
use crate::shm::ring::{LARGE_FRAME_BYTES, Writer};
use crate::shm::signals::{Fence, notice};
use foldhash::HashSet;
use lending::Lender;
use progress::{Change, Progress};
use rkyv::api::high::HighSerializer;
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Long enough for any consumer that is making progress, short enough to expose a deadlock.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A ring starts this short, and grows to what the daemon allows once it has been found full.
const FIRST_LAP_BYTES: usize = 64 << 10;
/// Bounds the memory of a publisher that goes through short-lived exchanges.
const MAX_KNOWN_EXCHANGES: usize = 4096;

/// Writes messages into a ring of its own. They reach each queue in the order published.
///
/// Once a message is committed, it is routed even if this process dies the next instant. Only
/// [`Publisher::wait_for_confirms`] tells that the daemon was there to take it and accepted it.
///
/// A call blocks only while the ring is full, or a full queue that it feeds holds it back.
pub struct Publisher {
    writer: Writer,
    published: u64,
    /// The longest body in its ring.
    max_inline_bytes: usize,
    batching: bool,
    fence: Fence,
    /// The session's.
    stamp: u64,
    session: Arc<Session>,
    dialer: Arc<Dialer>,
    /// How many messages were published in earlier sessions.
    earlier: u64,
    /// Up to here, messages are confirmed or have been reported as [`Error::Unconfirmed`].
    written_off: u64,
    /// Up to here, messages are confirmed and all that came back of them is collected.
    accounted: u64,
    /// An exchange that existed when it was last used, and all others like it.
    last_exchange: String,
    known_exchanges: HashSet<String>,
    /// The routes of a batch's uncommitted frames, whose ids must not be reused yet, and the last one's id.
    batch_routes: Vec<Route>,
    last_batch_route: u32,
    encoded_properties: Vec<u8>,
    archive: AlignedVec,
    returns: Returns,
    lender: Option<Lender>,
    waiter: Waiter,
    timeout: Duration,
    /// For small frames, and for large ones.
    max_lap_bytes: [usize; 2],
    router: u32,
    id: u64,
}

/// What the daemon gives a publisher.
struct Rings {
    writer: Writer,
    returns: Inbox,
    id: u64,
    router: u32,
    max_lap_bytes: [usize; 2],
}

impl Rings {
    fn open(session: &Arc<Session>) -> Result<Rings> {
        let (reply, descriptors) = session.call_for_descriptors(&Request::OpenPublisher)?;
        let Reply::Publisher { id, router, lap_bytes, large_lap_bytes } = reply else { return Err(unexpected(&reply)) };
        let mut descriptors = descriptors.into_iter();
        let (writer, returns) = inbox::open_writer(session, &mut descriptors, FIRST_LAP_BYTES, lap_bytes as usize)
            .and_then(|writer| Ok((writer, Inbox::open(session.clone(), router, &mut descriptors, 0)?)))
            .inspect_err(|_| session.abandon(&reply))?;
        let large_lap_bytes = if session.paging == Paging::OnDemand { large_lap_bytes } else { lap_bytes };
        Ok(Rings { writer, returns, id, router, max_lap_bytes: [lap_bytes as usize, large_lap_bytes as usize] })
    }
}

impl Publisher {
    pub(super) fn open(dialer: &Arc<Dialer>) -> Result<Publisher> {
        let (Rings { writer, returns, id, router, max_lap_bytes }, session) =
            dialer.with_session(|session| Ok((Rings::open(session)?, session.clone())))?;
        Ok(Publisher {
            writer,
            published: 0,
            max_inline_bytes: session.max_inline_bytes(),
            batching: false,
            fence: session.fence,
            stamp: session.stamp,
            dialer: dialer.clone(),
            earlier: 0,
            written_off: 0,
            accounted: 0,
            last_exchange: String::new(),
            known_exchanges: HashSet::default(),
            batch_routes: Vec::new(),
            last_batch_route: 0,
            encoded_properties: Vec::new(),
            archive: AlignedVec::new(),
            returns: Returns::new(returns),
            lender: None,
            waiter: Waiter::new(&session),
            timeout: DEFAULT_TIMEOUT,
            max_lap_bytes,
            router,
            id,
            session,
        })
    }

    /// How long a blocking call waits without progress before it fails with [`Error::Blocked`].
    /// A minute by default; `Duration::MAX` waits for ever.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Publishes `body` to `(exchange, routing_key)`, to a `&Route` or in an [`Envelope`].
    /// On an error, this message was not published.
    ///
    /// The first use of an exchange asks the daemon whether it exists.
    #[inline(always)]
    pub fn publish<'a>(&mut self, to: impl Into<Envelope<'a>>, body: impl AsRef<[u8]>) -> Result<()> {
        self.send(to.into(), body.as_ref(), true)
    }

    /// Like [`Publisher::publish`], but fails with [`Error::Full`] where that would block.
    #[inline(always)]
    pub fn try_publish<'a>(&mut self, to: impl Into<Envelope<'a>>, body: impl AsRef<[u8]>) -> Result<()> {
        self.send(to.into(), body.as_ref(), false)
    }

    #[inline(always)]
    fn send(&mut self, envelope: Envelope<'_>, body: &[u8], blocking: bool) -> Result<()> {
        if body.len() > MAX_INLINE_BYTES {
            return self.send_large(envelope, body, blocking);
        }
        self.reserve(kind::MESSAGE, envelope, body.len(), blocking).map(|claim| claim.fill(body))
    }

    /// Publishes `count` messages of `len` bytes each, as a batch. `fill` writes each body in place.
    /// Small ones on a prepared route, without properties, share one header on their way to the router,
    /// which is the quickest way to publish. After an error, [`Publisher::published`] tells how many went.
    #[inline(always)]
    pub fn publish_many<'a>(
        &mut self,
        to: impl Into<Envelope<'a>>,
        len: usize,
        count: usize,
        mut fill: impl FnMut(&mut [u8]),
    ) -> Result<()> {
        let (envelope, mut batch) = (to.into(), self.batch());
        if len > MAX_INLINE_BYTES {
            return batch.send_many_large(envelope, len, count, &mut fill);
        }
        let packable = (1..=MAX_PACKED_BYTES / 2).contains(&len);
        let (Address::Prepared(route), PropertySource::Encoded([]), true) =
            (envelope.address, envelope.properties, packable)
        else {
            for _ in 0..count {
                let mut claim = batch.claim(envelope, len)?;
                fill(claim.body());
                claim.commit();
            }
            return Ok(());
        };
        let (step, mut left) = (align(len), count);
        while left > 0 {
            let packed = if left.saturating_mul(step) <= MAX_PACKED_BYTES { left } else { MAX_PACKED_BYTES / step };
            let header = |id| Header::new(kind::PACKED, id, envelope.flags, size_of::<u32>(), packed * step);
            let header = header(batch.make_ready(Some(route), header(0).stride(), len, true)?);
            batch.writer.claim_metadata(header).copy_from_slice(&(len as u32).to_ne_bytes());
            batch.writer.claim_body(header).chunks_exact_mut(step).for_each(|body| fill(&mut body[..len]));
            batch.writer.append(header);
            batch.published += packed as u64;
            left -= packed;
        }
        Ok(())
    }

    /// Publishes `value` as an rkyv archive, which consumers read in place with
    /// [`Message::archived`](crate::Message::archived).
    pub fn publish_archived<'a, T>(&mut self, to: impl Into<Envelope<'a>>, value: &T) -> Result<()>
    where
        T: for<'s> rkyv::Serialize<HighSerializer<AlignedVec, ArenaHandle<'s>, BoxedError>>,
    {
        self.archive.clear();
        let archive = rkyv::api::high::to_bytes_in(value, std::mem::take(&mut self.archive)).map_err(Error::Payload)?;
        let outcome = self.publish(to, &archive[..]);
        self.archive = archive;
        outcome
    }

    /// Reserves `len` bytes in the ring, to write a body in place and then [`Claim::commit`].
    /// It takes up to 16 MiB. For more, or to save the copy to each consumer, use [`Publisher::loan`].
    #[inline(always)]
    pub fn claim<'a, 'e: 'a>(&'a mut self, to: impl Into<Envelope<'e>>, len: usize) -> Result<Claim<'a>> {
        self.reserve(kind::MESSAGE, to.into(), len, true)
    }

    /// Like [`Publisher::claim`], but fails with [`Error::Full`] where that would block.
    #[inline(always)]
    pub fn try_claim<'a, 'e: 'a>(&'a mut self, to: impl Into<Envelope<'e>>, len: usize) -> Result<Claim<'a>> {
        self.reserve(kind::MESSAGE, to.into(), len, false)
    }

    /// On a connection that turns an embedded daemon's router, gives that a turn, so that what was just published
    /// need not wait for the next. On any other, it does nothing.
    #[inline(always)]
    pub fn turn(&self) {
        self.waiter.turn();
    }

    /// Holds back the messages that are published through the batch, and hands them over together.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        // The claims of a batch do not look at the notices.
        if self.writer.signals().notices() != 0 {
            self.writer.restrict_room(0);
        }
        let nested = std::mem::replace(&mut self.batching, true);
        Batch { publisher: self, nested }
    }

    #[inline(always)]
    fn reserve(&mut self, kind: u8, envelope: Envelope<'_>, len: usize, blocking: bool) -> Result<Claim<'_>> {
        let properties_len = match envelope.properties {
            PropertySource::Encoded(encoded) => properties::check_len(encoded).map(|()| encoded.len())?,
            PropertySource::Plain(plain) => {
                plain.encode_into(&mut self.encoded_properties).map(|()| self.encoded_properties.len())?
            }
        };
        let (route, names_len) = match envelope.address {
            Address::Prepared(route) => (Some(route), 0),
            Address::Named { exchange, key } => {
                Limit::check_key(key)?;
                if exchange != self.last_exchange {
                    self.switch_exchange(exchange, blocking)?;
                }
                (None, 2 + exchange.len() + key.len())
            }
        };
        let header = |id| Header::new(kind, id, envelope.flags, names_len + properties_len, len);
        let header = header(self.make_ready(route, header(0).stride(), len, blocking)?);
        let properties = match envelope.properties {
            PropertySource::Encoded(encoded) => encoded,
            PropertySource::Plain(_) => &self.encoded_properties,
        };
        match envelope.address {
            Address::Prepared(_) if properties.is_empty() => {}
            Address::Prepared(_) => self.writer.claim_metadata(header).copy_from_slice(properties),
            Address::Named { exchange, key } => {
                Metadata { exchange: exchange.as_bytes(), key: key.as_bytes(), properties }
                    .encode_into(self.writer.claim_metadata(header));
            }
        }
        Ok(Claim { publisher: self, header })
    }

    #[inline(always)]
    fn fits(&self, bytes: usize, len: usize) -> bool {
        len <= self.max_inline_bytes && bytes <= self.writer.room()
    }

    /// Finds room for a frame of `bytes` with bodies of `len`. Returns the id of `route`, or 0 for none.
    #[inline(always)]
    fn make_ready(&mut self, route: Option<&Route>, bytes: usize, len: usize, blocking: bool) -> Result<u32> {
        let id = route.map_or(Some(0), |route| route.id(self.stamp));
        if let Some(id) = id
            && self.fits(bytes, len)
        {
            // The notices are read before the message is written, so that a call that fails has published nothing.
            let ready = match self.batching {
                true => route.is_none() || id == self.last_batch_route,
                false => self.writer.signals().notices() == 0,
            };
            if ready {
                return Ok(id);
            }
        }
        self.make_ready_slowly(route, bytes, len, blocking)
    }

    /// The slow path of a claim. Errors surface here, as one that is built inline keeps the
    /// compiler from carrying a header's constants through the `Result`.
    #[cold]
    fn make_ready_slowly(&mut self, route: Option<&Route>, bytes: usize, len: usize, blocking: bool) -> Result<u32> {
        let id = match route.and_then(|route| route.id(self.stamp)) {
            // A batch has only changed its route.
            Some(id) if self.batching && self.fits(bytes, len) => id,
            _ => self.reconnecting(blocking, |this| {
                this.session.check_alive()?;
                this.check_size(len)?;
                Limit::check_fixed("the size in bytes of a claim, unlike that of a loan,", len, MAX_INLINE_BYTES)?;
                let id = route.map_or(Ok(0), |route| route.id_in(&this.dialer, &this.session))?;
                this.make_room(bytes, blocking).map(|()| id)
            })?,
        };
        if let Some(route) = route.filter(|_| self.batching && id != self.last_batch_route) {
            self.last_batch_route = id;
            self.batch_routes.push(route.clone());
        }
        Ok(id)
    }

    fn check_size(&self, len: usize) -> Result<(), Limit> {
        Limit::check("the message's size in bytes", len, self.session.max_message_bytes, "--max-message-bytes")
    }

    fn switch_exchange(&mut self, exchange: &str, blocking: bool) -> Result<()> {
        if !self.known_exchanges.contains(exchange) {
            Limit::check_name(exchange)?;
            self.reconnecting(blocking, |this| this.session.call(&Request::CheckExchange(exchange.into())))?;
            if self.known_exchanges.len() >= MAX_KNOWN_EXCHANGES {
                self.known_exchanges.clear();
            }
            self.known_exchanges.insert(exchange.into());
        }
        exchange.clone_into(&mut self.last_exchange);
        Ok(())
    }

    fn make_room(&mut self, bytes: usize, blocking: bool) -> Result<()> {
        let mut deadline = Deadline::after(self.timeout);
        loop {
            self.writer.restrict_room(0);
            self.read_notices()?;
            // After the notices, or one that says `HELD_BACK` could be taken and not acted on.
            let progress = Progress::of(self);
            self.returns.check_rejected()?;
            self.returns.check_unread()?;
            let has_room = !progress.held_back && self.writer.make_room(bytes, progress.released?);
            // What a batch holds back may be what fills the ring.
            self.commit_batch();
            self.wake_router();
            if has_room {
                return Ok(());
            }
            let max_lap_bytes = self.max_lap_bytes[usize::from(bytes >= LARGE_FRAME_BYTES)];
            if !progress.held_back && self.writer.lap_bytes() < max_lap_bytes {
                self.writer.set_lap_bytes(max_lap_bytes.min(2 * self.writer.lap_bytes()));
                continue;
            }
            self.writer.signals().stalls.0.store(self.published, Relaxed);
            if !blocking {
                return Err(Error::Full);
            }
            self.wait_for(progress, &mut deadline)?;
        }
    }

    #[inline(always)]
    fn hand_over(&mut self) {
        self.commit_batch();
        self.after_commit();
    }

    #[inline(always)]
    fn commit_batch(&mut self) {
        self.writer.commit();
        // The last route stays, as it may be that of a frame that is being claimed.
        if let committed @ 1.. = self.batch_routes.len().saturating_sub(1) {
            self.batch_routes.drain(..committed);
        }
    }

    #[inline(always)]
    fn after_commit(&mut self) {
        self.fence.after_work();
        if self.writer.signals().attention.0.reader_asleep.is_raised() {
            self.wake_router();
        }
    }

    #[cold]
    fn wake_router(&mut self) {
        self.fence.after_work();
        if self.writer.signals().attention.0.reader_asleep.take() {
            self.session.ring_doorbell(self.router);
        }
    }

    /// Acts on the notices, and collects what has come back.
    fn read_notices(&mut self) -> Result<()> {
        let mut notices = self.writer.signals().notices();
        if notices != 0 {
            notices = self.writer.signals().take_notices();
            if notices & notice::CONGESTED != 0 {
                self.waiter.backoff.give_way();
            }
            // So that the next claim looks at whatever the notices were about.
            self.writer.restrict_room(0);
        }
        let confirmed = self.confirmed();
        self.collect_returns()?;
        if self.has_all_returns() {
            self.accounted = confirmed;
        }
        if notices & notice::CLOSED != 0 { Err(self.session.closed_error()) } else { Ok(()) }
    }

    /// Waits until the router has done something since `seen`.
    fn wait_for(&mut self, seen: Progress, deadline: &mut Deadline) -> Result<()> {
        let change = Change { writer: &self.writer, returns: &self.returns.inbox, seen };
        if self.waiter.wait(&change, deadline) {
            if Progress::of(self) != seen {
                *deadline = Deadline::after(self.timeout);
            }
            return Ok(());
        }
        match self.session.call_briefly(&Request::WhyBlocked(self.id))? {
            Reply::Blocked(queues) if !queues.is_empty() => Err(Error::Blocked { queues }),
            _ => Err(Error::TimedOut),
        }
    }
}

/// Returns once the daemon has routed all that was published, or has not answered for five seconds.
impl Drop for Publisher {
    fn drop(&mut self) {
        self.hand_over();
        self.session.close_handle(&Request::ClosePublisher(self.id));
    }
}

impl std::fmt::Debug for Publisher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Publisher").field("published", &self.published).finish_non_exhaustive()
    }
}
