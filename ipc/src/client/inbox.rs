//! The client's end of a ring that a router writes.
//!
//! This is where bytes in a ring become slices. That is sound because the router is the only party
//! that can write the ring, and it leaves a frame alone until the frame is released. Releasing
//! takes `&mut Inbox`, and a [`Message`] borrows the inbox, so no slice outlives its frame.

#![allow(unsafe_code)]

use super::message::{Message, RouteNames};
use super::session::Session;
use crate::error::{Error, Result};
use crate::shm::frame::{HEADER_BYTES, Header, kind};
use crate::shm::memory::{Access, Region, SignalsPage};
use crate::shm::ring::{Frame, Reader, Writer};
use crate::shm::signals::{Fence, Signals};
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Maps the next ring of a reply.
fn map(descriptors: &mut impl Iterator<Item = OwnedFd>, access: Access) -> Result<(Region, SignalsPage)> {
    let (Some(frames), Some(signals)) = (descriptors.next(), descriptors.next()) else {
        return Err(Error::Protocol("a ring's descriptors are missing".into()));
    };
    // SAFETY: The daemon made this ring for this one handle, and never writes an ingress ring's frames.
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
    /// Whether the reader has moved since it last released.
    unsettled: bool,
    fence: Fence,
    router: u32,
    pub session: Arc<Session>,
}

impl Inbox {
    pub fn open(
        session: Arc<Session>,
        router: u32,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
        prefault_bytes: usize,
    ) -> Result<Inbox> {
        let (frames, signals) = map(descriptors, Access::ReadOnly)?;
        frames.prefault(prefault_bytes);
        let reader = Reader::new(frames, signals);
        Ok(Inbox { reader, routes: RouteNames::default(), unsettled: false, fence: session.fence, router, session })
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
        self.reader.has_frame()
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
        loop {
            self.settle();
            match self.reader.peek()? {
                Some(header) if header.kind() != kind::MESSAGE => self.obey(header)?,
                found => return Ok(found),
            }
        }
    }

    /// Finds the next message, without moving past it or settling anything.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Header>> {
        loop {
            match self.reader.peek()? {
                Some(header) if header.kind() != kind::MESSAGE => self.obey(header)?,
                found => return Ok(found),
            }
        }
    }

    #[cold]
    fn obey(&mut self, header: Header) -> Result<()> {
        match header.kind() {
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

    /// Moves past the message that was just peeked at.
    #[inline(always)]
    pub fn advance(&mut self, header: Header) {
        self.reader.advance(header.stride());
        self.unsettled = true;
    }

    /// The message that was just advanced over, and is not yet settled.
    #[inline(always)]
    pub fn message(&self, header: Header) -> Message<'_> {
        let frame: Frame<'_> = self.reader.previous_frame(header);
        // SAFETY: The frame is committed and not released: see the top of this file.
        let (metadata, body) = unsafe { (frame.metadata().assume_stable(), frame.body().assume_stable()) };
        Message { header, metadata, body, routes: &self.routes }
    }
}
