//! Publishing bodies that do not go through the ring: loans, and those that are too large for it.

use super::progress::Progress;
use super::{Claim, Publisher};
use crate::client::envelope::Envelope;
use crate::client::loan::{Loan, Pool, PoolHandle, Stock, Unpublished};
use crate::client::wait::{Condition, Deadline};
use crate::control::Request;
use crate::error::Result;
use crate::shm::frame::kind;
use crate::shm::loans::{self, MAX_SLOTS, Place};
use crate::shm::memory::fill_and_freeze;
use crate::shm::ring::before;
use crate::shm::signals::SleepFlag;
use rkyv::util::AlignedVec;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// A shorter body is quicker to copy than to lend.
const MIN_LENT_BYTES: usize = 32 << 10;
/// A pool's address space, unless that is under `MIN_SLOTS`. Only the slots that are used take memory.
const POOL_BYTES: usize = 1 << 30;
const MIN_SLOTS: usize = 8;
/// The largest page size in use.
const MIN_SLOT_BYTES: usize = 64 << 10;
/// A publisher tries to keep no more than this out on loan, so that its buffers stay in the cache.
const WINDOW_BYTES: usize = 4 << 20;
const WINDOW_LOANS: (usize, usize) = (2, 24);
/// It waits for a buffer for as long as a new one, and a copy for the slow consumer, would take.
const PATIENCE: Duration = Duration::from_micros(100);
const PATIENCE_BYTES_PER_NS: usize = 1;

/// The pool that a publisher loans from now.
pub struct Lender {
    stock: Stock,
    /// The published loans that are expected back soon, oldest first: each one's slot, and the position after its frame.
    window: VecDeque<(u32, u64)>,
}

impl Lender {
    /// Whether as much is out on loan as should be, after taking in what has come back.
    fn is_stretched(&mut self, len: usize) -> bool {
        let free = self.stock.collect();
        self.window.retain(|(slot, _)| free & 1 << slot == 0);
        self.window.len() >= (WINDOW_BYTES / len.max(1)).clamp(WINDOW_LOANS.0, WINDOW_LOANS.1)
    }
}

impl Condition for Pool {
    fn holds(&self) -> bool {
        loans::has_come_back(&self.signals)
    }

    fn flags(&self) -> impl ExactSizeIterator<Item = &SleepFlag> {
        std::iter::once(&self.signals.writer_asleep.0)
    }
}

impl Publisher {
    /// A buffer of `len` bytes in shared memory, to fill and pass to [`Publisher::publish_loan`]. It reaches any
    /// number of consumers without a copy: see [`Message::body_in_place`](crate::Message::body_in_place).
    ///
    /// Several can be out at once, on any thread. While consumers hold a few megabytes of earlier loans, it waits
    /// about a millisecond a megabyte for one of those, and then takes more memory.
    pub fn loan(&mut self, len: usize) -> Result<Loan> {
        self.reconnecting(true, |this| {
            this.session.check_alive()?;
            this.check_size(len)?;
            this.wait_for_window(len)?;
            if let Some(loan) = this.lender.as_mut().and_then(|lender| lender.stock.loan(len)) {
                return Ok(loan);
            }
            // The old pool lasts as long as its loans do.
            let slot_bytes = len.max(MIN_SLOT_BYTES).next_power_of_two();
            let mut stock =
                Stock::open(&this.session, slot_bytes, (POOL_BYTES / slot_bytes).clamp(MIN_SLOTS, MAX_SLOTS))?;
            let loan = stock.loan(len).expect("a new pool has a slot of this size");
            this.lender = Some(Lender { stock, window: VecDeque::new() });
            Ok(loan)
        })
    }

    /// Publishes a loan as the body of a message, and hands over any batch. On an error, it gives the loan back.
    pub fn publish_loan<'a>(&mut self, to: impl Into<Envelope<'a>>, loan: Loan) -> Result<(), Unpublished> {
        self.send_loan(to.into(), loan, true)
    }

    /// Like [`Publisher::publish_loan`], but fails with [`Error::Full`](crate::Error::Full) where that would block.
    pub fn try_publish_loan<'a>(&mut self, to: impl Into<Envelope<'a>>, loan: Loan) -> Result<(), Unpublished> {
        self.send_loan(to.into(), loan, false)
    }

    fn send_loan(&mut self, envelope: Envelope<'_>, mut loan: Loan, blocking: bool) -> Result<(), Unpublished> {
        self.lend_or_copy(envelope, &mut loan, blocking).map_err(|error| Unpublished { error, loan })
    }

    fn lend_or_copy(&mut self, envelope: Envelope<'_>, loan: &mut Loan, blocking: bool) -> Result<()> {
        let is_own = |publisher: &Publisher| Arc::ptr_eq(&publisher.session, &loan.pool.handle.session);
        if loan.len() >= MIN_LENT_BYTES && is_own(self) {
            let claim = self.reserve(kind::LOAN, envelope, Place::BYTES, blocking)?;
            // It may have reconnected.
            if is_own(claim.publisher) {
                let place = loan.hand_over();
                commit(claim, place);
                if let Some(lender) = self.lender.as_mut().filter(|lender| Arc::ptr_eq(&lender.stock.pool, &loan.pool))
                {
                    lender.window.push_back((place.slot, self.writer.position()));
                }
                return Ok(());
            }
        }
        self.send(envelope, loan, blocking).map(|()| self.hand_over())
    }

    /// Publishes a body in a pool of its own, whose memory goes back as soon as the message is settled.
    /// The pool is frozen, so consumers need no copy to be safe.
    #[cold]
    pub(super) fn send_large(&mut self, envelope: Envelope<'_>, body: &[u8], blocking: bool) -> Result<()> {
        self.reconnecting(blocking, |this| {
            let claim = this.reserve(kind::LOAN, envelope, Place::BYTES, blocking)?;
            let (pool, [file]) =
                PoolHandle::open(&claim.publisher.session, &Request::OpenSinglePool(body.len() as u64))?;
            fill_and_freeze(file, body.into())?;
            commit(claim, Place { pool: pool.id, slot: 0, len: body.len() as u32 });
            Ok(())
        })
    }

    #[cold]
    pub(super) fn send_many_large(
        &mut self,
        envelope: Envelope<'_>,
        len: usize,
        count: usize,
        fill: &mut dyn FnMut(&mut [u8]),
    ) -> Result<()> {
        self.check_size(len)?;
        let mut body = AlignedVec::<16>::with_capacity(len);
        body.resize(len, 0);
        (0..count).try_for_each(|_| {
            fill(&mut body);
            self.send_large(envelope, &body, true)
        })
    }

    /// Waits for a loan to come back while too many are out. One that is overdue no longer counts, so a
    /// consumer that has stopped costs a short wait for each that it holds, and no more.
    fn wait_for_window(&mut self, len: usize) -> Result<()> {
        let patience = PATIENCE + Duration::from_nanos((len / PATIENCE_BYTES_PER_NS) as u64);
        while let Some(lender) = &mut self.lender
            && lender.is_stretched(len)
        {
            if !self.waiter.wait(&*lender.stock.pool, &mut Deadline::after(patience))
                && let Some((_, position)) = lender.window.pop_front()
            {
                self.wait_until_routed(position)?;
            }
        }
        Ok(())
    }

    /// As with a full ring, a publisher does not outrun its router.
    fn wait_until_routed(&mut self, position: u64) -> Result<()> {
        let mut deadline = Deadline::after(self.timeout);
        loop {
            self.read_notices()?;
            let progress = Progress::of(self);
            if progress.held_back || !before(progress.released?, position) {
                return Ok(());
            }
            self.wait_for(progress, &mut deadline)?;
        }
    }
}

/// Commits the frame that stands for a body at `place`. No batch holds it back, as its pool may close next.
fn commit(Claim { publisher, header }: Claim<'_>, place: Place) {
    Claim { publisher, header }.fill(&place.to_bytes());
    publisher.hand_over();
}
