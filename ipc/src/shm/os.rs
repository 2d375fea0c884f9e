//! Atomics, futexes and barriers. The loom tests swap this module for a model of it.

use rustix::thread::{self, MembarrierCommand, futex};
use rustix::time::{ClockId, Timespec, clock_gettime};
use std::sync::OnceLock;
use std::time::Duration;

pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// The waker's half of an asymmetric fence. It costs nothing at run time.
#[inline(always)]
pub fn light_barrier() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// The sleeper's half of an asymmetric fence: every running thread of a registered process
/// executes a full fence. That interrupts them, so it must stay rare. Returns whether it worked.
pub fn heavy_barrier() -> bool {
    thread::membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}

/// Subjects this process to others' [`heavy_barrier`]. Returns whether the kernel allows it.
pub fn register_for_barriers() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| thread::membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok())
}

/// Sleeps while `word` holds `expected`, for at most `timeout`. May return early.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), expected, Timespec::try_from(timeout).ok().as_ref());
}

/// Sleeps while all of `words` hold `expected`, for at most `timeout`. May return early.
pub fn futex_wait_any<'a>(words: impl Iterator<Item = &'a AtomicU32>, expected: u32, timeout: Duration) {
    let wait_on = |word: &AtomicU32| {
        let mut wait = futex::Wait::new();
        wait.val = expected.into();
        wait.uaddr = futex::WaitPtr::new(word.as_ptr().cast());
        wait.flags = futex::WaitFlags::SIZE_U32;
        wait
    };
    let waits = Vec::from_iter(words.map(wait_on));
    let deadline = Timespec::try_from(timeout).ok().and_then(|t| clock_gettime(ClockId::Monotonic).checked_add(t));
    let outcome = futex::waitv(&waits, futex::WaitvFlags::empty(), deadline.as_ref(), ClockId::Monotonic);
    // Linux before 5.16 lacks the call, and none takes over 128 words: the caller then polls.
    if matches!(outcome, Err(rustix::io::Errno::NOSYS | rustix::io::Errno::INVAL | rustix::io::Errno::PERM)) {
        std::thread::sleep(timeout.min(Duration::from_millis(1)));
    }
}

/// Wakes the thread, of any process, that sleeps on `word`.
pub fn futex_wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), 1);
}

/// A clock that ticks every few milliseconds and takes a fifth of the time of `Instant::now`.
#[inline]
pub fn coarse_millis() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}
