//! The client API.

mod connection;
mod consumer;
mod envelope;
mod explicit;
mod feed;
mod inbox;
mod message;
mod publisher;
mod requester;
mod returns;
mod session;
mod tags;
mod wait;

pub use connection::{ConnectOptions, Connection};
pub use consumer::{Consumer, Delivery};
pub use envelope::{Envelope, Route};
pub use explicit::{ExplicitConsumer, ExplicitDelivery, Getter};
pub use feed::{Waitable, wait_any};
pub use message::{Message, OwnedMessage, Returned};
pub use publisher::{Batch, Claim, Publisher};
pub use requester::{Pending, Requester};
pub use tags::Tag;
