//! Requests and replies on a socket, with no wait longer than the caller allows.
//!
//! A caller that gives up leaves its exchange where it stands. The next one finishes it first, so
//! a connection outlives a daemon that was stopped for a while.

use super::wait::Deadline;
use crate::control;
use rkyv::util::AlignedVec;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

const LENGTH_BYTES: usize = size_of::<u32>();

/// A reply, or as much of it as has come.
#[derive(Default)]
pub struct Incoming {
    length: [u8; LENGTH_BYTES],
    /// Counts the length too.
    received: usize,
    pub bytes: AlignedVec,
    pub descriptors: Vec<OwnedFd>,
    /// Whether descriptors were lost, because this process may open no more.
    pub truncated: bool,
}

/// The state of the conversation on a socket that does not block.
#[derive(Default)]
pub struct Channel {
    unsent: VecDeque<AlignedVec>,
    /// How much of the first has gone, counting its length.
    sent: usize,
    unanswered: usize,
    incoming: Incoming,
}

impl Channel {
    /// Whether a reply is still to come.
    pub fn is_behind(&self) -> bool {
        self.unanswered > 0
    }

    /// Sends what the socket takes of a request now, and keeps the rest.
    pub fn send(&mut self, socket: &UnixStream, request: AlignedVec) -> io::Result<()> {
        self.unsent.push_back(request);
        self.unanswered += 1;
        unless_it_would_block(self.flush(socket)).map(drop)
    }

    /// The oldest reply that is to come, or `None` at the deadline.
    pub fn receive(&mut self, socket: &UnixStream, deadline: &mut Deadline) -> io::Result<Option<Incoming>> {
        loop {
            let remaining = deadline.remaining(Instant::now());
            let events = if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            match rustix::event::poll(&mut [PollFd::new(socket, events)], Timespec::try_from(remaining).ok().as_ref()) {
                Ok(0) => return Ok(None),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            unless_it_would_block(self.flush(socket))?;
            if unless_it_would_block(self.incoming.fill(socket))? {
                self.unanswered -= 1;
                return Ok(Some(std::mem::take(&mut self.incoming)));
            }
        }
    }

    fn flush(&mut self, socket: &UnixStream) -> io::Result<()> {
        while let Some(request) = self.unsent.front() {
            let length = (request.len() as u32).to_le_bytes();
            let mut parts = &mut [IoSlice::new(&length), IoSlice::new(request)][..];
            IoSlice::advance_slices(&mut parts, self.sent);
            self.sent += control::send_with_descriptors(socket, parts, &[])?;
            if self.sent == LENGTH_BYTES + request.len() {
                self.unsent.pop_front();
                self.sent = 0;
            }
        }
        Ok(())
    }
}

impl Incoming {
    fn fill(&mut self, socket: &UnixStream) -> io::Result<()> {
        loop {
            let missing = match self.received.checked_sub(LENGTH_BYTES) {
                None => &mut self.length[self.received..],
                Some(filled) => {
                    self.bytes.resize(u32::from_le_bytes(self.length) as usize, 0);
                    &mut self.bytes[filled..]
                }
            };
            if missing.is_empty() {
                return Ok(());
            }
            let (received, complete) = control::receive_some(socket, missing, &mut self.descriptors)?;
            self.received += received;
            self.truncated |= !complete;
        }
    }
}

/// Returns whether the work was finished.
fn unless_it_would_block(outcome: io::Result<()>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
