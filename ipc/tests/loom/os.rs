//! A model of futexes and of `membarrier`.

pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
struct Kernel {
    futexes: Mutex<()>,
    woken: Condvar,
    barriers: Mutex<()>,
}

loom::lazy_static! {
    static ref KERNEL: Kernel = Kernel::default();
}

/// Call before spawning: setting up a static orders the threads that share it.
pub fn boot() {
    let _: &Kernel = &KERNEL;
}

/// Of a light and a heavy barrier, one comes first, and all before it is seen after the other. A
/// lock says just that. A `SeqCst` fence would also pair with ordinary fences, and so hide a
/// missing heavy barrier.
pub fn light_barrier() {
    drop(KERNEL.barriers.lock());
}

pub fn heavy_barrier() -> bool {
    drop(KERNEL.barriers.lock());
    true
}

pub fn register_for_barriers() -> bool {
    true
}

/// Has no timeout, so loom reports a lost wake-up as a deadlock.
pub fn futex_wait(word: &AtomicU32, expected: u32) {
    let futexes = KERNEL.futexes.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(KERNEL.woken.wait(futexes));
    }
}

pub fn futex_wake(_word: &AtomicU32) {
    let _futexes = KERNEL.futexes.lock().unwrap();
    KERNEL.woken.notify_all();
}
