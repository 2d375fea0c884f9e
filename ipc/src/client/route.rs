//! Prepared routes, which outlive the session that first numbered them.

use super::dialer::Dialer;
use super::lock;
use super::session::{Session, unexpected};
use crate::control::{Reply, Request};
use crate::error::{Error, Result};
use crate::shm::frame::MAX_ROUTE_ID;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// An exchange and routing key that the daemon knows by number: see
/// [`Connection::prepare`](crate::Connection::prepare). Any publisher of that connection can use it.
#[derive(Clone)]
pub struct Route(Arc<Registration>);

struct Registration {
    /// The id, and the stamp of the session that it is good for. It stands alone, so it needs no ordering.
    stamped_id: AtomicU64,
    /// The exchange and key, if the connection reconnects. Locked while they are registered again.
    names: Option<Mutex<(String, String)>>,
    dialer: Arc<Dialer>,
}

impl Route {
    pub(super) fn prepare(dialer: &Arc<Dialer>, exchange: &str, key: &str) -> Result<Route> {
        let stamped_id = dialer.with_session(|session| register(session, exchange, key))?.into();
        let names = dialer.reconnects().then(|| Mutex::new((exchange.into(), key.into())));
        Ok(Route(Arc::new(Registration { stamped_id, names, dialer: dialer.clone() })))
    }

    /// Its id, if it has one in the session with this stamp.
    #[inline(always)]
    pub(super) fn id(&self, stamp: u64) -> Option<u32> {
        self.0.id(stamp)
    }

    /// Its id in `session`, which is one of `dialer`'s. The first use in a new session registers it.
    pub(super) fn id_in(&self, dialer: &Arc<Dialer>, session: &Session) -> Result<u32> {
        if let Some(id) = self.id(session.stamp) {
            return Ok(id);
        }
        let names = self.0.names.as_ref().filter(|_| Arc::ptr_eq(dialer, &self.0.dialer));
        let names = lock(names.ok_or(Error::ForeignRoute)?);
        if self.0.stamped_id.load(Relaxed) < session.stamp {
            self.0.stamped_id.store(register(session, &names.0, &names.1)?, Relaxed);
        }
        // Otherwise another publisher has taken it on to a later session.
        self.id(session.stamp).ok_or(Error::Disconnected)
    }
}

fn register(session: &Session, exchange: &str, key: &str) -> Result<u64> {
    let dropped = std::mem::take(&mut *session.dropped_routes());
    match session.call(&Request::PrepareRoute { exchange: exchange.into(), key: key.into(), dropped })? {
        Reply::Route(id @ 1..=MAX_ROUTE_ID) => Ok(session.stamp | u64::from(id)),
        other => Err(unexpected(&other)),
    }
}

impl Registration {
    #[inline(always)]
    fn id(&self, stamp: u64) -> Option<u32> {
        let id = self.stamped_id.load(Relaxed) ^ stamp;
        (id <= MAX_ROUTE_ID.into()).then_some(id as u32)
    }
}

/// Gives the id back once no clone of the route is left.
impl Drop for Registration {
    fn drop(&mut self) {
        if let Ok(session) = self.dialer.session()
            && let Some(id) = self.id(session.stamp)
        {
            session.dropped_routes().push(id);
        }
    }
}

impl std::fmt::Debug for Route {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Route").field(&(self.0.stamped_id.load(Relaxed) as u32 & MAX_ROUTE_ID)).finish()
    }
}
