//! Atomics, futexes, barriers and threads. The loom tests swap this module for a model of it.

use rustix::thread::{self, MembarrierCommand, futex};
use rustix::time::{ClockId, Timespec, clock_gettime};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::JoinHandle;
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

/// How registering for barriers went. No lock guards it, as a forked child could inherit that held.
static REGISTRATION: AtomicU8 = AtomicU8::new(UNTRIED);
const UNTRIED: u8 = 2;

/// Subjects this process to others' [`heavy_barrier`]. Returns whether the kernel allows it.
pub fn register_for_barriers() -> bool {
    // ORDERING(registered): pairs with the Release store below.
    match REGISTRATION.load(Acquire) {
        UNTRIED => {
            let registered = thread::membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
            REGISTRATION.store(registered.into(), Release);
            registered
        }
        registered => registered != 0,
    }
}

/// For a forked child: Linux does not promise that it inherits the registration.
pub(super) fn forget_barrier_registration() {
    REGISTRATION.store(UNTRIED, Release);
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

/// Starts a thread that takes no signals, so that they go on reaching the program's own threads.
#[allow(unsafe_code)]
pub fn spawn_without_signals(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let [mut all, mut before] = [std::mem::MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: Both sets are valid to read and write. A new thread starts with its creator's mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = std::thread::Builder::new().name(name.into()).spawn(run);
    // SAFETY: The call above filled in `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned
}
