//! The client API.

mod connection;
mod consumer;
mod envelope;
mod inbox;
mod message;
mod publisher;
mod returns;
mod session;
mod wait;

pub use connection::{ConnectOptions, Connection};
pub use consumer::{Consumer, Delivery, wait_any};
pub use envelope::{Envelope, Route};
pub use message::{Message, Returned};
pub use publisher::{Batch, Claim, Publisher};
