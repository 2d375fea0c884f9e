//! The client API.

mod borrowed;
mod channel;
mod connection;
mod consumer;
mod declared;
mod dialer;
mod envelope;
mod explicit;
mod feed;
mod inbox;
mod loan;
mod message;
mod publisher;
mod requester;
mod returns;
mod route;
mod session;
mod subscription;
mod tags;
mod wait;
mod watch;

pub use connection::{ConnectOptions, Connection};
pub use consumer::{Consumer, Delivery};
pub use envelope::Envelope;
pub use explicit::{ExplicitConsumer, ExplicitDelivery, Getter};
pub use feed::{Waitable, wait_any};
pub use loan::{Loan, Unpublished};
pub use message::{Message, OwnedMessage, Returned};
pub use publisher::{Batch, Claim, Publisher};
pub use requester::{Pending, Requester};
pub use route::Route;
pub use tags::Tag;
pub use wait::HostedRouter;

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
