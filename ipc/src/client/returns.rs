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
    unroutable: VecDeque<Returned>,
    unroutable_bytes: usize,
    rejected: VecDeque<Returned>,
}

fn footprint(returned: &Returned) -> usize {
    let Returned { exchange, routing_key, encoded_properties, body, .. } = returned;
    size_of::<Returned>() + exchange.len() + routing_key.len() + encoded_properties.len() + body.len()
}

impl Returns {
    pub fn new(inbox: Inbox) -> Returns {
        Returns { inbox, collected: 0, unroutable: VecDeque::new(), unroutable_bytes: 0, rejected: VecDeque::new() }
    }

    /// Empties the ring, so that the router is never held up by it.
    pub fn collect(&mut self) -> Result<()> {
        while let Some(header) = self.inbox.settle_and_peek()? {
            self.inbox.advance(1, header.stride());
            self.collected += 1;
            let returned: Returned = control::decode(self.inbox.message(header).body())?;
            if returned.reason == Refusal::Unroutable {
                self.unroutable_bytes += footprint(&returned);
                self.unroutable.push_back(returned);
            } else {
                self.rejected.push_back(returned);
            }
        }
        Ok(())
    }

    pub fn take_unroutable(&mut self) -> Option<Returned> {
        self.unroutable.pop_front().inspect(|returned| self.unroutable_bytes -= footprint(returned))
    }

    /// Reports the oldest rejected message, once.
    pub fn check_rejected(&mut self) -> Result<()> {
        self.rejected.pop_front().map_or(Ok(()), |rejected| Err(Error::Rejected(Box::new(rejected))))
    }

    pub fn check_unread(&self) -> Result<()> {
        match self.unroutable_bytes {
            bytes if bytes > MAX_UNREAD_BYTES => Err(Error::ReturnsUnread { bytes }),
            _ => Ok(()),
        }
    }
}
