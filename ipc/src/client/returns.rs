//! The messages that came back to a publisher.

use super::inbox::Inbox;
use super::message::Returned;
use crate::control;
use crate::error::{Error, Refusal, Result};
use std::collections::VecDeque;

/// Publishing fails while more than this lies unread, so that ignoring returns is not a leak.
const MAX_UNREAD_BYTES: usize = 64 << 20;

pub struct Returns {
    pub inbox: Inbox,
    /// How many have been taken out of the ring.
    pub collected: u64,
    /// How many messages were published before the first that this ring knows of.
    earlier: u64,
    /// What waits to be taken, and its size.
    unread: VecDeque<Returned>,
    unread_bytes: usize,
    /// What waits to be reported as errors. Nothing is published while there is any, which bounds it.
    rejected: VecDeque<Returned>,
    collects_rejections: bool,
}

fn footprint(returned: &Returned) -> usize {
    let Returned { exchange, routing_key, encoded_properties, body, .. } = returned;
    size_of::<Returned>() + exchange.len() + routing_key.len() + encoded_properties.len() + body.len()
}

impl Returns {
    pub fn new(inbox: Inbox) -> Returns {
        Returns {
            inbox,
            collected: 0,
            earlier: 0,
            unread: VecDeque::new(),
            unread_bytes: 0,
            rejected: VecDeque::new(),
            collects_rejections: false,
        }
    }

    /// Goes on with the ring of a new session.
    pub fn move_to(&mut self, inbox: Inbox, earlier: u64) {
        (self.inbox, self.collected, self.earlier) = (inbox, 0, earlier);
    }

    pub fn set_collect_rejections(&mut self, collect: bool) {
        self.collects_rejections = collect;
        std::mem::take(&mut self.rejected).into_iter().for_each(|rejected| self.keep(rejected));
    }

    /// Empties the ring, so that the router is never held up by it. `distrust` is given each exchange
    /// that has turned out to take no messages.
    pub fn collect(&mut self, mut distrust: impl FnMut(&str)) -> Result<()> {
        while let Some(header) = self.inbox.settle_and_peek()? {
            self.inbox.advance(1, header.stride());
            self.collected += 1;
            let mut returned: Returned = control::decode(self.inbox.message(header).body())?;
            returned.sequence += self.earlier;
            if matches!(returned.reason, Refusal::NoSuchExchange(_) | Refusal::InternalExchange(_)) {
                distrust(&returned.exchange);
            }
            self.keep(returned);
        }
        Ok(())
    }

    fn keep(&mut self, returned: Returned) {
        if self.collects_rejections || returned.reason == Refusal::Unroutable {
            self.unread_bytes += footprint(&returned);
            self.unread.push_back(returned);
        } else {
            self.rejected.push_back(returned);
        }
    }

    #[inline]
    pub fn take(&mut self) -> Option<Returned> {
        self.unread.pop_front().inspect(|returned| self.unread_bytes -= footprint(returned))
    }

    /// Reports the oldest rejected message, once.
    pub fn check_rejected(&mut self) -> Result<()> {
        self.rejected.pop_front().map_or(Ok(()), |rejected| Err(Error::Rejected(Box::new(rejected))))
    }

    pub fn check_unread(&self) -> Result<()> {
        match self.unread_bytes {
            bytes if bytes > MAX_UNREAD_BYTES => Err(Error::ReturnsUnread { bytes }),
            _ => Ok(()),
        }
    }
}
