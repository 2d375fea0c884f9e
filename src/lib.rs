//! The Ringway daemon, as a library. Clients need only `ringway-ipc`.

#[cfg(feature = "cli")]
pub mod cli;
pub mod settings;
pub mod topology;
