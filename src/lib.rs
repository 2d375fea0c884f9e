//! The Ringway daemon, as a library. Clients need only `ringway-ipc`.
//!
//! To host the daemon in an application, start at [`Embedded`].
//!
//! Dependencies point one way: front ends, `daemon`, `router`, then `queue`, then `routing` and `store`, then `topology`.

#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
pub mod cli;
pub mod daemon;
mod queue;
mod router;
pub mod routing;
pub mod settings;
#[cfg(test)]
mod simulation;
pub mod store;
pub mod topology;

pub use daemon::Embedded;
/// The client, in the version that this daemon speaks.
pub use ringway_ipc as ipc;
pub use settings::Settings;
