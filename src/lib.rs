//! The Ringway daemon, as a library. Clients need only `ringway-ipc`.

pub mod settings;
pub mod topology;
