//! The words that a ring's two sides exchange besides frames, and how one wakes the other.
//!
//! A wake-up is never lost: the waker publishes its work and then reads the sleeper's flag, the
//! sleeper raises its flag and then looks for work, and a fence between each pair means that at
//! least one of them sees the other. A fence on every commit would halve the message rate, so where
//! the kernel allows it the sleeper pays for both: see [`Fence`].
//!
//! A client can write all of these words. The daemon checks what it reads here, and no two clients
//! share a word, so junk harms only its author.

use super::os::{self, AtomicU32, AtomicU64, fence};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

/// Keeps words with different writers on different cache lines, and off each other's prefetch pair.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// Everything about one ring that is not a frame.
#[derive(Default)]
#[repr(C)]
pub struct Signals {
    /// The position before which the writer may reuse the ring. Stored by the reader alone.
    pub released: Line<AtomicU64>,
    /// Read on every commit, and rarely written.
    pub attention: Line<Attention>,
    /// Raised by a writer that waits for room or for confirms.
    pub writer_asleep: Line<SleepFlag>,
    /// Stored by the router alone, on ingress rings.
    pub receipts: Line<Receipts>,
    /// How many superseded messages a consumer has skipped. Stored by it alone, before it settles them.
    pub skipped: Line<AtomicU64>,
    /// Changed by a publisher whenever it finds its ring full. It only steers, so it needs no ordering.
    pub stalls: Line<AtomicU64>,
}

/// The reasons to leave the fast path after a commit.
#[derive(Default)]
#[repr(C)]
pub struct Attention {
    /// Raised by a reader that waits for frames.
    pub reader_asleep: SleepFlag,
    /// [`notice`] bits, set by the daemon and cleared by the client.
    pub notices: AtomicU32,
}

/// What became of a publisher's messages.
#[derive(Default)]
#[repr(C)]
pub struct Receipts {
    /// This many messages are in their queues, or are counted in `returned`.
    pub confirmed: AtomicU64,
    /// This many messages have been sent back.
    pub returned: AtomicU64,
    /// Not zero while a full queue holds the publisher back. It only steers, so it needs no ordering.
    pub held_back: AtomicU64,
}

/// The bits of [`Attention::notices`].
pub mod notice {
    /// A consumer is falling behind. If it shares the publisher's core, a yield lets it catch up.
    pub const CONGESTED: u32 = 1;
    /// There are returned messages to collect.
    pub const RETURNS: u32 = 2;
    /// The daemon no longer serves this ring.
    pub const CLOSED: u32 = 4;
    /// With `CLOSED`: because the consumer's queue was deleted.
    pub const QUEUE_DELETED: u32 = 8;
    /// [`Receipts::held_back`](super::Receipts::held_back) was raised.
    pub const HELD_BACK: u32 = 16;
}

impl Signals {
    /// Sets [`notice`] bits. The caller then wakes the client.
    pub fn notify(&self, bits: u32) {
        // ORDERING(notice): pairs with the Acquire loads in `notices` and `take_notices`.
        self.attention.0.notices.fetch_or(bits, Release);
    }

    /// The notices that are set.
    #[inline(always)]
    pub fn notices(&self) -> u32 {
        // ORDERING(notice): pairs with the Release in `notify`.
        self.attention.0.notices.load(Acquire)
    }

    /// The notices that were set. All are cleared, except that a closed ring stays closed.
    pub fn take_notices(&self) -> u32 {
        // ORDERING(notice): pairs with the Release in `notify`.
        self.attention.0.notices.fetch_and(notice::CLOSED | notice::QUEUE_DELETED, Acquire)
    }
}

/// Who pays for the ordering between a waker and a sleeper. The handshake chooses.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fence {
    /// The sleeper alone, with `membarrier`. Both processes must have registered for it.
    Asymmetric,
    /// Both, with a full fence each.
    Symmetric,
}

impl Fence {
    /// The best that this process can do.
    pub fn available() -> Fence {
        Fence::asymmetric_if(os::register_for_barriers())
    }

    /// `Asymmetric` if `supported`.
    pub fn asymmetric_if(supported: bool) -> Fence {
        if supported { Fence::Asymmetric } else { Fence::Symmetric }
    }

    /// Goes between publishing work and looking at a [`SleepFlag`].
    #[inline(always)]
    pub fn after_work(self) {
        // ORDERING(wake): pairs with the fence and the heavy barrier in `sleep`.
        match self {
            Fence::Asymmetric => os::light_barrier(),
            Fence::Symmetric => fence(SeqCst),
        }
    }
}

/// Says that one side of a ring needs a wake-up. For a client it is also the futex word.
#[derive(Default)]
#[repr(transparent)]
pub struct SleepFlag(pub AtomicU32);

impl SleepFlag {
    /// The value of a raised flag.
    pub const RAISED: u32 = 1;

    /// Called by the sleeper. [`sleep`] supplies the ordering.
    pub fn set(&self, raised: bool) {
        self.0.store(raised.into(), Relaxed);
    }

    /// Called by the waker, after [`Fence::after_work`].
    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Lowers a raised flag, so that one sleep costs one wake-up. The caller owes that wake-up.
    #[inline(always)]
    pub fn take(&self) -> bool {
        // ORDERING(woken): a wake-up goes through the kernel, which orders it before the sleeper's next poll.
        self.is_raised() && self.0.swap(0, Relaxed) != 0
    }

    /// Wakes the client that sleeps on this flag, if one does.
    #[inline(always)]
    pub fn wake(&self) {
        if self.take() {
            os::futex_wake(&self.0);
        }
    }
}

/// A thread that is about to sleep.
pub trait Sleeper {
    /// Raises or lowers the flag of everything that it waits for.
    fn set_flags(&mut self, raised: bool);
    /// Looks for work without blocking.
    fn poll(&mut self) -> bool;
    /// Blocks for at most `limit`. Returns true if it was woken or has another reason to get up.
    fn block(&mut self, limit: Duration) -> bool;
}

/// The first sleep, which relies on time alone. Most sleeps end within it and need no heavy barrier.
const NAP: Duration = Duration::from_millis(5);

/// Sleeps until there may be work. With `Duration::MAX` as `tick` it never wakes by itself;
/// otherwise [`Sleeper::block`] gets to run that often.
pub fn sleep(sleeper: &mut impl Sleeper, fence_kind: Fence, tick: Duration) {
    sleeper.set_flags(true);
    // ORDERING(wake): pairs with `Fence::after_work`.
    fence(SeqCst);
    let mut up = sleeper.poll();
    let mut tick = tick;
    if !up && fence_kind == Fence::Asymmetric {
        // A waker that missed the flag may still have its work in its store buffer. The second
        // poll all but always finds it; the barrier makes certain.
        up = sleeper.poll() || sleeper.block(NAP) || sleeper.poll();
        if !up {
            // ORDERING(wake): pairs with the light barrier in `Fence::after_work`.
            if !os::heavy_barrier() {
                tick = NAP;
            }
            up = sleeper.poll();
        }
    }
    while !up {
        up = sleeper.block(tick) || sleeper.poll();
    }
    sleeper.set_flags(false);
}
