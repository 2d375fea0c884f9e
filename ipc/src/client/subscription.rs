//! What a consumer asked for, so that it can ask a restarted daemon again.

use super::declared::QueueKey;
use super::dialer::{ATTEMPT_INTERVAL, Dialer, GRACE};
use super::inbox::Inbox;
use super::session::{Session, unexpected};
use super::wait::Deadline;
use crate::consume_options::ConsumeOptions;
use crate::control::{Mode, Reply, Request};
use crate::error::{Error, Refusal, Result};
use std::sync::Arc;
use std::time::Instant;

pub struct Subscription {
    pub dialer: Arc<Dialer>,
    pub queue: String,
    options: ConsumeOptions,
    mode: Mode,
    /// If the connection remembers the queue.
    key: Option<QueueKey>,
    /// When a new daemon first and last did not have the queue.
    missing: Option<(Instant, Instant)>,
}

impl Subscription {
    /// Gives the ring and its id too.
    pub fn open(dialer: &Arc<Dialer>, queue: &str, options: ConsumeOptions, mode: Mode) -> Result<(Self, Inbox, u64)> {
        let mut subscription =
            Subscription { dialer: dialer.clone(), queue: queue.into(), options, mode, key: None, missing: None };
        // The name may change between the two tries.
        let key = dialer.declared(|declared| declared.key_of(queue)).flatten();
        let (inbox, id) = dialer.with_session(|session| subscription.open_ring(session, key.as_ref()))?;
        if let Some(key) = key.as_ref().filter(|_| mode != Mode::Getter) {
            dialer.declared(|declared| declared.add_consumer(key));
        }
        subscription.key = key;
        Ok((subscription, inbox, id))
    }

    /// A ring in the session that follows `over`. `None` if there is none yet at the deadline.
    pub fn reopen(&mut self, over: &Session, deadline: &mut Deadline) -> Result<Option<(Inbox, u64)>> {
        let Some(session) = self.dialer.successor(over, deadline)? else { return Ok(None) };
        let now = Instant::now();
        if self.missing.is_some_and(|(first, last)| now < last + ATTEMPT_INTERVAL && now < first + GRACE) {
            return Ok(None);
        }
        let first = self.missing.take().map_or(now, |(first, _)| first);
        match self.open_ring(&session, self.key.clone().as_ref()) {
            Err(Error::Disconnected) => Ok(None),
            // Another client may be about to declare it again.
            Err(Error::Refused(Refusal::NoSuchQueue(_))) if now < first + GRACE => {
                self.missing = Some((first, now));
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// Tells the connection that the queue has one consumer fewer.
    pub fn end(&mut self) {
        if let Some(key) = self.key.take().filter(|_| self.mode != Mode::Getter) {
            self.dialer.declared(|declared| declared.remove_consumer(&key));
        }
    }

    fn open_ring(&mut self, session: &Arc<Session>, key: Option<&QueueKey>) -> Result<(Inbox, u64)> {
        if let Some(name) = key.and_then(|key| self.dialer.declared(|declared| declared.name_of(key))?) {
            self.queue = name;
        }
        let request = Request::OpenConsumer { queue: self.queue.clone(), options: self.options, mode: self.mode };
        let (reply, descriptors) = session.call_for_descriptors(&request)?;
        let Reply::Consumer { id, router, lap_bytes, max_lap_bytes } = reply else { return Err(unexpected(&reply)) };
        let prefault_bytes = if self.mode == Mode::Getter {
            0
        } else {
            session.prefault_bytes(lap_bytes as usize, max_lap_bytes as usize)
        };
        let inbox = Inbox::open(session.clone(), router, &mut descriptors.into_iter(), prefault_bytes)
            .inspect_err(|_| session.abandon(&reply))?;
        Ok((inbox, id))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.end();
    }
}
