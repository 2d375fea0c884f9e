//! The client's end of a ring that a router writes.
//!
//! This is where bytes in a ring become slices. That is sound because the router is the only party
//! that can write the ring, and it leaves a frame alone until the frame is released, in the pool too,
//! and also once the queue is deleted. Releasing
//! takes `&mut Inbox`, and a [`Message`] borrows the inbox, so no slice outlives its frame.

#![allow(unsafe_code)]

use super::message::{Message, RouteNames};
use super::session::Session;
use crate::error::{Error, Result};
use crate::shm::frame::{HEADER_BYTES, Header, PooledRun, kind};
use crate::shm::memory::{Access, Region, SignalsPage};
use crate::shm::ring::{Corrupt, Reader, Writer};
use crate::shm::signals::{Fence, Signals};
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Maps the next ring of a reply.
fn map(descriptors: &mut impl Iterator<Item = OwnedFd>, access: Access) -> Result<(Region, SignalsPage)> {
    let (Some(frames), Some(signals)) = (descriptors.next(), descriptors.next()) else {
        return Err(Error::Protocol("a ring's descriptors are missing".into()));
    };
    // SAFETY: The daemon made this ring for this one handle, and writes an ingress ring only where
    // it has not yet released it, which the writer never lends.
    let frames = unsafe { Region::open(frames, access) }?;
    if frames.size() < HEADER_BYTES {
        return Err(Error::Protocol("a ring is too small".into()));
    }
    Ok((frames, SignalsPage::open(signals)?))
}

/// Maps the ingress ring of a reply.
pub fn open_writer(descriptors: &mut impl Iterator<Item = OwnedFd>, lap_bytes: usize) -> Result<Writer> {
    let (frames, signals) = map(descriptors, Access::ReadWrite)?;
    frames.prefault(lap_bytes);
    Ok(Writer::new(frames, signals, lap_bytes))
}

pub struct Inbox {
    reader: Reader,
    routes: RouteNames,
    /// The router's pool, what is left of the run that is being read there, and whether the last message came from it.
    pool: Option<Arc<Region>>,
    pooled: PooledRun,
    in_pool: bool,
    /// Whether the reader has moved since it last released.
    unsettled: bool,
    fence: Fence,
    router: u32,
    pub session: Arc<Session>,
}

impl Inbox {
    /// Maps the next ring of a reply. A consumer's has its router's pool after it.
    pub fn open(
        session: Arc<Session>,
        router: u32,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
        prefault_bytes: usize,
    ) -> Result<Inbox> {
        let (frames, signals) = map(descriptors, Access::ReadOnly)?;
        frames.prefault(prefault_bytes);
        Ok(Inbox {
            reader: Reader::new(frames, signals),
            routes: RouteNames::default(),
            pool: descriptors.next().map(|descriptor| session.pool(router, descriptor)).transpose()?,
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

    pub fn position(&self) -> u64 {
        self.reader.position()
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.pooled.count > 0 || self.reader.has_frame()
    }

    /// Gives the router back all that has been read, which settles it.
    #[inline(always)]
    pub fn settle(&mut self) {
        if self.unsettled {
            self.unsettled = false;
            self.reader.release();
            self.fence.after_work();
            if self.signals().writer_asleep.0.take() {
                self.session.ring_doorbell(self.router);
            }
        }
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
        while self.pooled.count == 0 {
            match self.reader.peek()? {
                Some(header) if header.kind() != kind::MESSAGE => self.obey(header)?,
                found => return Ok(found),
            }
        }
        Ok(Some(self.pooled.header))
    }

    #[inline(never)]
    fn obey(&mut self, header: Header) -> Result<()> {
        match header.kind() {
            kind::POOLED => return self.enter_pool(header),
            kind::WRAP => self.reader.wrap(),
            kind::ROUTE => {
                let mut names = Vec::new();
                self.reader.frame(header).metadata().append_to(&mut names);
                self.routes.insert(header.route(), names.into());
                self.reader.advance(header.stride());
            }
            other => return Err(Error::Protocol(format!("unknown frame kind {other}"))),
        }
        self.unsettled = true;
        Ok(())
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
        // SAFETY: The message is committed and not released: see the top of this file.
        Message::new(header, unsafe { content.assume_stable() }, &self.routes)
    }

    /// Hands out the message that was just peeked at and some that follow it, `max` at most and 1
    /// at least, and moves past them. Returns their number.
    #[inline(always)]
    pub fn read_some(&mut self, max: usize, handle: &mut impl FnMut(Message<'_>)) -> usize {
        let mut progress = Progress { inbox: self, count: 0, bytes: 0 };
        let Progress { inbox, count, bytes } = &mut progress;
        if let (Some(pool), run @ PooledRun { count: 1.., header, .. }) = (&inbox.pool, inbox.pooled) {
            let wanted = run.count.min(max);
            // SAFETY: The run is committed and not released: see the top of this file.
            let contents = unsafe { pool.span(run.at, run.extent(wanted)).assume_stable() };
            while *count < wanted {
                let content = &contents[*count * run.step..][..run.extent(1)];
                (*count, *bytes) = (*count + 1, *bytes + header.stride());
                handle(Message::new(header, content, &inbox.routes));
            }
            return wanted;
        }
        while *count < max
            && let Some(frame) = inbox.reader.message_ahead(*bytes)
        {
            (*count, *bytes) = (*count + 1, *bytes + frame.header.stride());
            // SAFETY: The frame is committed and not released: see the top of this file.
            handle(Message::new(frame.header, unsafe { frame.content().assume_stable() }, &inbox.routes));
        }
        *count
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
