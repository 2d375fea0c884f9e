//! The shared-memory transport that the daemon and its clients are both built on.
//!
//! Applications have no need of it, and it changes with the protocol version.

pub mod backoff;
pub mod fork;
pub mod frame;
pub mod loans;
pub mod memory;
pub mod message_frame;
pub mod os;
pub mod ring;
pub mod signals;
pub mod verdicts;
