//! The client for Ringway, a routing daemon over shared memory with RabbitMQ's exchanges and bindings.
//!
//! ```no_run
//! use ringway_ipc::{Connection, ExchangeType};
//!
//! let ringway = Connection::open()?;
//! ringway.declare_exchange(("logs", ExchangeType::Topic))?;
//! ringway.declare_queue("errors")?;
//! ringway.bind(("logs", "errors", "#.error"))?;
//!
//! ringway.publisher()?.publish(("logs", "db.error"), "disk full")?;
//!
//! let mut consumer = ringway.consume("errors")?;
//! let delivery = consumer.recv()?;
//! assert_eq!(delivery.body(), b"disk full");
//! delivery.ack();
//! # Ok::<(), ringway_ipc::Error>(())
//! ```
//!
//! Start at [`Connection`], then see [`Publisher`] and [`Consumer`].

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("Ringway needs 64-bit, little-endian Linux");

mod client;
mod consume_options;
mod declarations;
mod error;
mod reports;

// Public for the daemon's sake.
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod properties;
#[doc(hidden)]
pub mod shm;
#[doc(hidden)]
pub mod table;
#[doc(hidden)]
pub use client::HostedRouter;

pub use client::{
    Batch, Claim, ConnectOptions, Connection, Consumer, Delivery, Envelope, ExplicitConsumer, ExplicitDelivery, Getter,
    Loan, Message, OwnedMessage, Pending, Publisher, Requester, Returned, Route, Tag, Unpublished, Waitable, wait_any,
};
pub use consume_options::ConsumeOptions;
pub use declarations::{Binding, DeleteIf, Destination, Exchange, ExchangeType, Overflow, Queue};
pub use error::{Error, Limit, Refusal, Result};
#[doc(inline)]
pub use properties::Properties;
pub use reports::{
    Blockage, ClientStatus, ConsumerStatus, DeclaredQueue, ExchangeStatus, Explanation, Fullness, Hop, ImportReport,
    NearMiss, QueueCounts, QueueStatus, RouterStatus,
};
pub use rkyv;
#[doc(inline)]
pub use shm::backoff::WaitStrategy;
#[doc(inline)]
pub use shm::memory::{Paging, lock_process_memory};
#[doc(inline)]
pub use shm::verdicts::Outcome;
#[doc(inline)]
pub use table::{Table, Value};
