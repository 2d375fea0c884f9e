//! Checks the real ring and wake-up code under loom, which tries the interleavings and the stale
//! loads that the memory model allows. Only `memory` and `os` are models.

#[allow(dead_code, clippy::wrong_self_convention)]
#[path = "../../src/shm/frame.rs"]
mod frame;
#[allow(dead_code)]
#[path = "../../src/shm/message_frame.rs"]
mod message_frame;
#[allow(dead_code)]
#[path = "../../src/shm/ring.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../../src/shm/signals.rs"]
mod signals;

mod memory;
mod os;

mod delivery;
mod wake_ups;

use memory::{Region, SignalsPage};

/// A ring of two and a half cache lines, so that a few small frames wrap it.
fn small_ring() -> (ring::Writer, ring::Reader) {
    const CAPACITY: usize = 160;
    let (frames, signals) = (Region::new(CAPACITY), SignalsPage::default());
    (ring::Writer::new(frames.clone(), signals.clone(), CAPACITY), ring::Reader::new(frames, signals))
}
