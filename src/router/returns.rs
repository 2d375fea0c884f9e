//! The messages that go back to a publisher, through a ring and a backlog of their own.

use super::BATCH_BYTES;
use super::outlet::{Context, Outlet};
use crate::queue::{Backlog, Outlet as _, Parcel, Stamp};
use ringway_ipc::shm::frame::{Run, kind};
use ringway_ipc::{Refusal, Returned};

/// A publisher that leaves more than this unread gets no more ring space.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

pub struct Returns {
    pub outlet: Outlet,
    backlog: Backlog,
    pub posted: u64,
    /// How many of them came back for a reason that no binding or queue limit chose.
    pub rejected: u64,
}

impl Returns {
    pub fn new(outlet: Outlet) -> Returns {
        Returns { outlet, backlog: Backlog::default(), posted: 0, rejected: 0 }
    }

    #[cold]
    pub fn post(&mut self, returned: &Returned, context: &mut Context) {
        let body = ringway_ipc::control::encode(returned).expect("a message is far below rkyv's 2 GiB");
        let parcel = Parcel::new(Run::single(kind::MESSAGE, 0, 0, &[0, 0], body.as_slice().into()), None);
        if self.has_backlog() || self.outlet.offer(parcel, context) == 0 {
            self.change_backlog(context, |backlog| backlog.push(parcel, Stamp::default()));
        }
        self.posted += 1;
        self.rejected += u64::from(!matches!(returned.reason, Refusal::Unroutable | Refusal::QueueFull(_)));
    }

    fn change_backlog(&mut self, context: &Context, change: impl FnOnce(&mut Backlog)) {
        let before = self.backlog.bytes();
        change(&mut self.backlog);
        context.budget.charge(self.backlog.bytes(), before);
    }

    /// Its publisher has gone.
    pub fn close(&mut self, context: &mut Context) {
        self.outlet.close(0, context);
        context.budget.charge(0, self.backlog.bytes());
    }

    #[inline(always)]
    fn has_backlog(&self) -> bool {
        self.backlog.count() > 0
    }

    /// Whether there is more to do once the publisher has read some.
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.has_backlog() || self.outlet.has_loans()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.backlog.bytes() > MAX_BACKLOG_BYTES
    }

    /// Commits what was posted, and as much of the backlog as fits. Returns whether any of that did.
    pub fn send(&mut self, context: &mut Context) -> bool {
        let mut bytes = 0;
        self.outlet.return_loans(context);
        while bytes < BATCH_BYTES
            && let Some((parcel, _)) = self.backlog.front()
            && self.outlet.offer(parcel, context) > 0
        {
            bytes += parcel.run.bytes();
            self.change_backlog(context, |backlog| backlog.pop(1));
        }
        self.outlet.commit();
        bytes > 0
    }
}
