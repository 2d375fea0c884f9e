//! A connection's current session, and replacing it after the daemon has restarted.
//!
//! Nothing happens in the background: whichever call first finds the session over makes the attempts.

use super::declared::Declared;
use super::session::{Session, unexpected};
use super::wait::Deadline;
use super::{ConnectOptions, lock};
use crate::control::{Reply, Request};
use crate::error::{Error, Refusal, Result};
use crate::shm::fork::Generation;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, TryLockError};
use std::time::{Duration, Instant};

/// The pause between two attempts to reconnect.
pub const ATTEMPT_INTERVAL: Duration = Duration::from_millis(50);
/// How long a binding or a consumer waits for what another client has yet to declare again.
pub const GRACE: Duration = Duration::from_secs(5);

pub struct Dialer {
    generation: Generation,
    current: Mutex<Arc<Session>>,
    recovery: Option<Recovery>,
    pub max_message_bytes: AtomicUsize,
    pub max_request_bytes: AtomicUsize,
}

struct Recovery {
    options: ConnectOptions,
    timeout: Duration,
    /// Locked for an attempt, and from a change's request until it is noted, so that no attempt misses one.
    outage: Mutex<Option<Outage>>,
    /// Never locked while the daemon is waited for.
    declared: Mutex<Declared>,
}

struct Outage {
    began: Instant,
    next_attempt: Instant,
    candidate: Option<Candidate>,
}

/// A new session, which is not used until all is declared on it.
struct Candidate {
    session: Arc<Session>,
    opened: Instant,
    /// What is left to declare.
    requests: Vec<Request>,
}

impl Dialer {
    pub fn open(options: &ConnectOptions) -> Result<Dialer> {
        let session = Session::open(options)?;
        let recovery = options.reconnect.map(|timeout| Recovery {
            options: options.clone(),
            timeout,
            outage: Mutex::default(),
            declared: Mutex::default(),
        });
        Ok(Dialer {
            generation: Generation::current(),
            max_message_bytes: session.max_message_bytes.into(),
            max_request_bytes: session.max_request_bytes.into(),
            current: Mutex::new(Arc::new(session)),
            recovery,
        })
    }

    pub fn reconnects(&self) -> bool {
        self.recovery.is_some()
    }

    /// The latest session, which may be over.
    pub fn session(&self) -> Result<Arc<Session>> {
        self.check_process()?;
        Ok(lock(&self.current).clone())
    }

    /// A forked child takes no lock, as a thread that it lacks may hold it.
    fn check_process(&self) -> Result<()> {
        if self.generation.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Does `work`, and again on a new session if the daemon has gone. All repeats share one time for
    /// reconnecting, as it may be the work that ends each daemon.
    pub fn with_session<T>(&self, mut work: impl FnMut(&Arc<Session>) -> Result<T>) -> Result<T> {
        let (mut session, mut first_failure) = (self.session()?, None);
        let has_time = |since: Instant| self.recovery.as_ref().is_some_and(|to| since.elapsed() < to.timeout);
        loop {
            match work(&session) {
                Err(Error::Disconnected) if first_failure.is_none_or(has_time) => {
                    first_failure.get_or_insert_with(Instant::now);
                    let successor = self.successor(&session, &mut Deadline::after(Duration::MAX))?;
                    session = successor.ok_or(Error::Disconnected)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Makes a call. A connection that reconnects remembers what it changed.
    pub fn call(&self, request: &Request) -> Result<Reply> {
        self.with_session(|session| {
            let Some(recovery) = &self.recovery else { return session.call(request) };
            let _no_attempt = lock(&recovery.outage);
            let reply = session.call(request)?;
            if lock(&recovery.declared).note(request, &reply)
                && let Ok(Reply::Exchanges(exchanges)) = session.call(&Request::ListExchanges)
                && let Ok(Reply::Queues(queues)) = session.call(&Request::ListQueues(None))
            {
                let exchanges = exchanges.iter().map(|status| &*status.exchange.name).collect();
                let queues = queues.iter().map(|status| &*status.queue.name).collect();
                lock(&recovery.declared).keep_only(&exchanges, &queues);
            }
            Ok(reply)
        })
    }

    /// Looks at what is remembered. `None` if nothing is.
    pub fn declared<T>(&self, look: impl FnOnce(&mut Declared) -> T) -> Option<T> {
        let recovery = self.recovery.as_ref().filter(|_| self.generation.is_current())?;
        Some(look(&mut lock(&recovery.declared)))
    }

    /// The session that follows `over`. `None` if there is none by the caller's deadline, and an
    /// error if the connection does not reconnect, or the time for that has run out.
    #[cold]
    pub fn successor(&self, over: &Session, deadline: &mut Deadline) -> Result<Option<Arc<Session>>> {
        self.check_process()?;
        let recovery = self.recovery.as_ref().ok_or(Error::Disconnected)?;
        over.watch.close();
        loop {
            let outage = match recovery.outage.try_lock() {
                Ok(outage) => Some(outage),
                Err(TryLockError::Poisoned(outage)) => Some(outage.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            };
            let session = self.session()?;
            if !session.watch.is_closed() {
                return Ok(Some(session));
            }
            if let Some(mut outage) = outage
                && self.attempt(recovery, &mut outage)?
            {
                continue;
            }
            if !deadline.pause(ATTEMPT_INTERVAL) {
                return Ok(None);
            }
        }
    }

    /// Returns whether there is a new session.
    fn attempt(&self, recovery: &Recovery, state: &mut Option<Outage>) -> Result<bool> {
        let now = Instant::now();
        let outage = state.get_or_insert(Outage { began: now, next_attempt: now, candidate: None });
        let out_of_time = now - outage.began >= recovery.timeout;
        if now >= outage.next_attempt {
            outage.next_attempt = now + ATTEMPT_INTERVAL;
            match recovery.restore(&mut outage.candidate) {
                Ok((session, refusals, opened)) if refusals.is_empty() || out_of_time || opened.elapsed() >= GRACE => {
                    self.max_message_bytes.store(session.max_message_bytes, Relaxed);
                    self.max_request_bytes.store(session.max_request_bytes, Relaxed);
                    *lock(&self.current) = session;
                    let refused = state.take().and_then(|outage| outage.candidate).map(|candidate| candidate.requests);
                    refused.iter().flatten().for_each(|request| lock(&recovery.declared).forget(request));
                    return if refusals.is_empty() { Ok(true) } else { Err(Error::NotRestored { refusals }) };
                }
                Ok(_) => {}
                Err(error) => {
                    outage.candidate = None;
                    let daemon_is_away = matches!(error, Error::NoDaemon { .. } | Error::Disconnected);
                    if out_of_time && !daemon_is_away {
                        return Err(error);
                    }
                }
            }
        }
        if out_of_time { Err(Error::Disconnected) } else { Ok(false) }
    }
}

impl Recovery {
    /// Connects unless there is a candidate, and declares what is left. What is refused stays left.
    fn restore(&self, candidate: &mut Option<Candidate>) -> Result<(Arc<Session>, Vec<Refusal>, Instant)> {
        let candidate = match candidate {
            Some(candidate) => candidate,
            None => {
                let session = Arc::new(Session::open(&self.options)?);
                self.rename_queues(&session)?;
                let requests = lock(&self.declared).requests();
                candidate.insert(Candidate { session, opened: Instant::now(), requests })
            }
        };
        let mut refusals = Vec::new();
        for request in std::mem::take(&mut candidate.requests) {
            if let Err(refusal) = refusable(candidate.session.call(&request))? {
                refusals.push(refusal);
                candidate.requests.push(request);
            }
        }
        Ok((candidate.session.clone(), refusals, candidate.opened))
    }

    /// Replaces each server-named queue that did not survive.
    fn rename_queues(&self, session: &Session) -> Result<()> {
        let server_named = lock(&self.declared).server_named();
        for (name, queue) in server_named {
            let found = refusable(session.call(&Request::ListQueues(Some(name.clone()))))?;
            if !matches!(found, Ok(Reply::Queues(queues)) if !queues.is_empty()) {
                match session.call(&Request::DeclareQueue(queue))? {
                    Reply::Declared(declared) => lock(&self.declared).rename(&name, &declared.name),
                    other => return Err(unexpected(&other)),
                }
            }
        }
        Ok(())
    }
}

/// Sets a refusal apart from the errors that end an attempt.
fn refusable(outcome: Result<Reply>) -> Result<Result<Reply, Refusal>> {
    match outcome {
        Err(Error::Refused(refusal)) => Ok(Err(refusal)),
        outcome => outcome.map(Ok),
    }
}
