//! The client's end of a ring that a router writes.
//!
//! This is where bytes in a ring become slices. That is sound because the router is the only party
//! that can write the ring, and it leaves a frame alone until the frame is released, in the pool too,
//! and also once the queue is deleted. It may supersede a frame, but that changes only the mark, which
//! no slice covers. Releasing takes `&mut Inbox`, and a [`Message`] borrows the inbox,
//! so no slice outlives its frame. A slice that is held across `fork` reads as zeroes in the child.

#![allow(unsafe_code)]

use super::borrowed::Borrowed;
use super::message::{Message, RouteNames};
use super::session::Session;
use super::tags::{OpenTags, Tag};
use crate::error::{Error, Result};
use crate::shm::frame::{HEADER_BYTES, Header, PooledRun, kind};
use crate::shm::loans::Place;
use crate::shm::memory::{Access, Region, SignalsPage};
use crate::shm::message_frame::MessageFrame;
use crate::shm::ring::{Corrupt, Reader, Writer};
use crate::shm::signals::{Fence, Signals, notice};
use crate::shm::verdicts::{Outcome, Verdict, Verdicts};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Maps the next ring of a reply.
fn map(
    session: &Session,
    descriptors: &mut impl Iterator<Item = OwnedFd>,
    access: Access,
    prefault_bytes: usize,
) -> Result<(Region, SignalsPage)> {
    let (Some(frames), Some(signals)) = (descriptors.next(), descriptors.next()) else {
        return Err(Error::Protocol("a ring's descriptors are missing".into()));
    };
    // SAFETY: The daemon made this ring for this one handle, and writes an ingress ring only where
    // it has not yet released it, which the writer never lends.
    let frames = unsafe { Region::open(frames, access) }?;
    if frames.size() < HEADER_BYTES {
        return Err(Error::Protocol("a ring is too small".into()));
    }
    let signals = SignalsPage::open(signals)?;
    frames.prefault(prefault_bytes);
    frames.hold(prefault_bytes, session.paging)?;
    signals.hold(session.paging)?;
    session.watch.add(&signals)?;
    Ok((frames, signals))
}

/// Maps the ingress ring of a reply.
pub fn open_writer(
    session: &Session,
    descriptors: &mut impl Iterator<Item = OwnedFd>,
    lap_bytes: usize,
    max_lap_bytes: usize,
) -> Result<Writer> {
    let (frames, signals) =
        map(session, descriptors, Access::ReadWrite, session.prefault_bytes(lap_bytes, max_lap_bytes))?;
    Ok(Writer::new(frames, signals, lap_bytes))
}

/// The messages that were superseded before they could be received.
#[derive(Default)]
struct Missed {
    total: u64,
    /// Those of them that had a frame.
    skipped: u64,
    /// The number in the latest gap between two messages, and the position where that gap ends.
    in_gap: u64,
    gap_end: u64,
    /// Whether a frame in that gap was skipped, and its replacement has not been waited for.
    replacement_due: bool,
}

pub struct Inbox {
    reader: Reader,
    routes: RouteNames,
    /// The body of the one message between a pair of `LOAN` frames.
    loan: Option<Borrowed>,
    /// Set at a loan that can never be read, because the daemon has gone. The ring ends there.
    severed: bool,
    /// The router's pool, what is left of the run that is being read there, and whether the last message came from it.
    pool: Option<Arc<Region>>,
    pooled: PooledRun,
    in_pool: bool,
    /// Whether the reader has moved since it last released.
    unsettled: bool,
    fence: Fence,
    router: u32,
    pub session: Arc<Session>,
    missed: Missed,
    /// Only with explicit acknowledgements.
    verdicts: Option<Verdicts>,
    tags: OpenTags,
}

impl Inbox {
    /// Maps the next ring of a reply. A consumer's has its router's pool after it, and then perhaps its verdicts.
    pub fn open(
        session: Arc<Session>,
        router: u32,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
        prefault_bytes: usize,
    ) -> Result<Inbox> {
        let (frames, signals) = map(&session, descriptors, Access::ReadOnly, prefault_bytes)?;
        Ok(Inbox {
            reader: Reader::new(frames, signals),
            routes: RouteNames::default(),
            loan: None,
            severed: false,
            pool: descriptors.next().map(|descriptor| session.pool(router, descriptor)).transpose()?,
            verdicts: descriptors.next().map(|descriptor| Verdicts::open(descriptor, session.paging)).transpose()?,
            tags: OpenTags::new(),
            missed: Missed::default(),
            pooled: PooledRun::default(),
            in_pool: false,
            unsettled: false,
            fence: session.fence,
            router,
            session,
        })
    }

    #[inline(always)]
    pub fn signals(&self) -> &Signals {
        self.reader.signals()
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.signals().notices() & notice::CLOSED != 0
    }

    /// Takes the place of the ring of a session that is over.
    pub fn succeed(&mut self, old: &Inbox) {
        self.missed.total = old.missed.total;
    }

    pub fn position(&self) -> u64 {
        self.reader.position()
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.pooled.count > 0 || self.reader.has_frame() && !self.severed
    }

    /// Gives the router back all that has been read, which settles it unless that takes a verdict.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.unsettled {
            self.unsettled = false;
            self.reader.release();
            self.wake_router();
        }
    }

    /// Opens the tag of the next message.
    #[inline(always)]
    pub fn issue_tag(&mut self) -> Tag {
        self.tags.issue()
    }

    pub fn has_issued(&self, tag: Tag) -> bool {
        self.tags.has_issued(tag)
    }

    pub fn open_tags(&self) -> usize {
        self.tags.count()
    }

    /// Gives the router a verdict. False, and it is told nothing, unless the tag is open.
    #[inline(always)]
    pub fn judge(&mut self, tag: Tag, and_earlier: bool, outcome: Outcome) -> bool {
        let Some(verdicts) = self.verdicts.as_mut().filter(|_| self.tags.close(tag, and_earlier)) else { return false };
        verdicts.write(Verdict { tag: tag.number(), and_earlier, outcome });
        self.wake_router();
        true
    }

    #[inline(always)]
    fn wake_router(&self) {
        self.fence.after_work();
        if self.signals().writer_asleep.0.take() {
            self.session.ring_doorbell(self.router);
        }
    }

    pub fn missed(&self) -> u64 {
        self.missed.total
    }

    /// How many were missed right before the message at `position`.
    #[inline(always)]
    fn missed_before(&self, position: u64) -> u64 {
        if position == self.missed.gap_end { self.missed.in_gap } else { 0 }
    }

    /// Whether superseded frames were skipped since the last message.
    #[inline(always)]
    pub fn replacement_is_due(&self) -> bool {
        self.missed.replacement_due && self.missed.gap_end == self.position()
    }

    pub fn forget_replacement(&mut self) {
        self.missed.replacement_due = false;
    }

    /// Settles, then finds the next message, without moving past it.
    #[inline(always)]
    pub fn settle_and_peek(&mut self) -> Result<Option<Header>> {
        self.settle();
        let found = self.peek();
        // The router may be waiting for the space of a wrap or a route that this passed.
        self.settle();
        found
    }

    /// Finds the next message, without moving past it or settling anything.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Header>> {
        self.peek_for(|kind| kind == kind::MESSAGE)
    }

    /// Likewise, but takes a superseded message for a message.
    pub fn peek_even_superseded(&mut self) -> Result<Option<Header>> {
        self.peek_for(|kind| kind == kind::MESSAGE || kind == kind::SUPERSEDED)
    }

    #[inline(always)]
    fn peek_for(&mut self, is_wanted: impl Fn(u8) -> bool) -> Result<Option<Header>> {
        while self.pooled.count == 0 {
            match self.reader.peek()? {
                Some(header) if !is_wanted(header.kind()) => match self.obey(header) {
                    Err(Error::Disconnected) => return Ok(None),
                    obeyed => obeyed?,
                },
                found => return Ok(found),
            }
        }
        // A forked child finds its ring empty, but not the run that its parent was in the middle of.
        if self.is_closed() {
            self.session.watch.socket()?;
        }
        Ok(Some(self.pooled.header))
    }

    #[inline(never)]
    fn obey(&mut self, header: Header) -> Result<()> {
        if header.kind() == kind::POOLED {
            return self.enter_pool(header);
        }
        if self.missed.gap_end != self.position() {
            (self.missed.in_gap, self.missed.replacement_due) = (0, false);
        }
        match header.kind() {
            kind::WRAP => self.reader.wrap(),
            kind::ROUTE => {
                let mut names = Vec::new();
                self.reader.frame(header).metadata().append_to(&mut names);
                self.routes.insert(header.route(), names.into());
                self.reader.advance(header.stride());
            }
            kind::LOAN => {
                let place = Place::read(self.reader.frame(header).body());
                let loan = place.map(|place| Borrowed::at(place, &self.session)).transpose();
                self.severed = matches!(loan, Err(Error::Disconnected));
                self.loan = loan?;
                self.reader.advance(header.stride());
            }
            kind::SUPERSEDED => self.skip(header),
            kind::MISSED => {
                let count = self.reader.frame(header).content().chunks().next();
                self.miss(count.ok_or(Corrupt("a count of missed messages is empty"))? as u64, header);
            }
            other => return Err(Error::Protocol(format!("unknown frame kind {other}"))),
        }
        self.missed.gap_end = self.position();
        self.unsettled = true;
        Ok(())
    }

    fn skip(&mut self, header: Header) {
        self.miss(1, header);
        self.missed.replacement_due = true;
        self.missed.skipped += 1;
        // The Release store of the position or verdict that settles the frame publishes this too.
        self.signals().skipped.0.store(self.missed.skipped, Relaxed);
        if self.verdicts.is_some() {
            let tag = self.issue_tag();
            self.judge(tag, false, Outcome::Ack);
        }
    }

    fn miss(&mut self, count: u64, header: Header) {
        self.missed.total += count;
        self.missed.in_gap += count;
        self.reader.advance(header.stride());
    }

    fn enter_pool(&mut self, header: Header) -> Result<()> {
        let run = self.pool.as_ref().and_then(|pool| self.reader.frame(header).pooled_run(pool.size()));
        self.pooled = run.ok_or(Corrupt("a run lies outside the pool"))?;
        Ok(())
    }

    /// Moves past `count` messages that take `bytes` as frames, from the one that was just peeked at.
    #[inline(always)]
    pub fn advance(&mut self, count: usize, bytes: usize) {
        self.in_pool = self.pooled.count > 0;
        if self.in_pool {
            self.pooled.skip(count);
        }
        self.reader.advance(bytes);
        self.unsettled = true;
    }

    /// The message that was just advanced over, and is not yet settled.
    #[inline(always)]
    pub fn message(&self, header: Header) -> Message<'_> {
        let content = match &self.pool {
            Some(pool) if self.in_pool => pool.span(self.pooled.at - self.pooled.step, self.pooled.extent(1)),
            _ => self.reader.behind(header.stride() - HEADER_BYTES),
        };
        let missed = self.missed_before(self.position().wrapping_sub(header.stride() as u64));
        // SAFETY: The message is committed and not released: see the top of this file.
        Message::new(header, unsafe { content.assume_stable() }, &self.routes)
            .after_missing(missed)
            .on_loan(self.loan.as_ref())
    }

    /// Hands out the message that was just peeked at, as `first`, and some that follow it, `max` at
    /// most and 1 at least, and moves past them. Returns their number.
    #[inline(always)]
    pub fn read_some(&mut self, first: Header, max: usize, handle: &mut impl FnMut(Message<'_>)) -> usize {
        // A loan or a gap is only ever the first's, so the loops need not look for one.
        if self.missed_before(self.position()) > 0 || self.loan.is_some() {
            self.advance(1, first.stride());
            handle(self.message(first));
            return 1;
        }
        if self.pooled.count > 0 {
            return self.read_pooled(max, handle);
        }
        let mut progress = Progress { inbox: self, count: 0, bytes: 0 };
        let Progress { inbox, count, bytes } = &mut progress;
        // A second look at the first might find it superseded.
        let mut next = Some(MessageFrame::new(first, inbox.reader.frame(first).bytes, 0).expect("it was peeked at"));
        while let Some(frame) = next {
            (*count, *bytes) = (*count + 1, *bytes + frame.header().stride());
            // SAFETY: The frame is committed and not released: see the top of this file.
            let (metadata, body) = unsafe { (frame.metadata().assume_stable(), frame.body().assume_stable()) };
            handle(Message::of_parts(frame.header(), metadata, body, &inbox.routes));
            next = if *count < max { inbox.reader.message_ahead(*bytes) } else { None };
        }
        *count
    }

    #[inline(always)]
    fn read_pooled(&mut self, max: usize, handle: &mut impl FnMut(Message<'_>)) -> usize {
        let run @ PooledRun { header, .. } = self.pooled;
        let (wanted, mut progress) = (run.count.min(max), PooledProgress { inbox: self, count: 0 });
        let PooledProgress { inbox, count } = &mut progress;
        let pool = inbox.pool.as_ref().expect("a run in the pool was checked against it");
        for content in pool.span(run.at, run.extent(wanted)).strided(run.extent(1), run.step, wanted) {
            *count += 1;
            // SAFETY: The run is committed and not released: see the top of this file.
            handle(Message::new(header, unsafe { content.assume_stable() }, &inbox.routes));
        }
        wanted
    }
}

/// Moves past what was handed out, also if the handler panics.
struct Progress<'a> {
    inbox: &'a mut Inbox,
    count: usize,
    bytes: usize,
}

impl Drop for Progress<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.inbox.advance(self.count, self.bytes);
    }
}

/// Likewise in the pool, where all have one size.
struct PooledProgress<'a> {
    inbox: &'a mut Inbox,
    count: usize,
}

impl Drop for PooledProgress<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.inbox.advance(self.count, self.count * self.inbox.pooled.header.stride());
    }
}
