//! Where and when a client is killed.

#![allow(unsafe_code)]

use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The places in a client's life.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Debug,
    Serialize,
    Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Point {
    Connecting,
    Declaring,
    Opening,
    Working,
    /// With half of a body written, or with a message that is received and unsettled.
    MidMessage,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Doom {
    /// So long after it reaches the point, whatever it is doing by then.
    After(Point, Duration),
    /// In the middle of a message, once it has handled so many.
    MidMessage(u32),
}

impl Doom {
    pub fn random(random: &mut Rng) -> Doom {
        let within_a_call = spread(random, Duration::from_micros(200));
        match random.u8(..8) {
            0 => Doom::After(Point::Connecting, within_a_call),
            1 => Doom::After(Point::Declaring, within_a_call),
            2 => Doom::After(Point::Opening, within_a_call),
            3..6 => Doom::After(Point::Working, spread(random, Duration::from_millis(100))),
            _ => Doom::MidMessage(random.u32(..1000) >> random.u8(..6)),
        }
    }
}

/// Up to `most`, and often much less, so that it suits quick machines and slow ones.
pub fn spread(random: &mut Rng, most: Duration) -> Duration {
    most.mul_f64(random.f64().powi(2))
}

pub fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("SIGKILL cannot be survived")
}

/// Has the kernel send SIGKILL. A thread that slept would be late on a busy machine.
pub fn die_after(delay: Duration) {
    // SAFETY: Zeroes are valid for these C structures, and each pointer is to a live local.
    unsafe {
        let (mut event, mut when, mut timer): (libc::sigevent, libc::itimerspec, libc::timer_t) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        // Zero would disarm it.
        (when.it_value.tv_sec, when.it_value.tv_nsec) = (delay.as_secs() as _, delay.subsec_nanos().max(1).into());
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &when, std::ptr::null_mut()), 0);
    }
}
