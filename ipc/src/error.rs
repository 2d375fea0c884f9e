//! Everything that can go wrong. Names are shown quoted and escaped, so messages are safe to print.

use crate::client::{Returned, Tag};
use crate::reports::Blockage;
use crate::shm::frame::MAX_NAME_BYTES;
use rkyv::{Archive, Deserialize, Serialize};
use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, io};

/// The result of a client call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a client call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "no daemon is listening on {socket:?}: start one with `ringway serve`, or set RINGWAY_SOCKET to its socket"
    )]
    NoDaemon { socket: PathBuf },

    #[error("cannot use the socket {socket:?}: {cause}")]
    Socket { socket: PathBuf, cause: io::Error },

    #[error(
        "the daemon speaks protocol {daemon} and this client protocol {client}: use the same release of Ringway for \
         both, and restart the daemon after an upgrade"
    )]
    VersionMismatch { client: u32, daemon: u32 },

    #[error(
        "this program and the daemon lay out rkyv data differently: build both without rkyv's `unaligned`, \
         `big_endian` and `pointer_width_*` features"
    )]
    FormatMismatch,

    #[error("the daemon stopped, or closed this connection: check its log, then connect again")]
    Disconnected,

    /// With [`ConnectOptions::reconnect`](crate::ConnectOptions::reconnect): the daemon went away
    /// before it confirmed these messages. This comes once, and the publisher then goes on.
    #[error(
        "the daemon stopped before it confirmed messages {} to {}, which may be lost: publish them again",
        sequences.start, sequences.end - 1
    )]
    Unconfirmed { sequences: Range<u64> },

    /// The connection is back and works, but without some of what it had declared. This comes once.
    #[error(
        "reconnected, but {} of this connection's declarations could not be made again. The first: {}",
        refusals.len(), refusals.first().map(Refusal::to_string).unwrap_or_default()
    )]
    NotRestored { refusals: Vec<Refusal> },

    #[error("this handle was inherited through `fork`, and is the parent's: open a new connection in the child")]
    Forked,

    /// The daemon, or the client on its behalf, turned the request down. Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),

    /// A message that was published earlier was not accepted. It comes back whole, with its sequence
    /// number. If a publishing call gives this, the call's own message was not published.
    #[error("message {}, published earlier, was not accepted: {}", .0.sequence, .0.reason)]
    Rejected(Box<Returned>),

    /// From the `try_` methods. Nothing was published.
    #[error("the publisher's ring, or a queue that it feeds, is full: try again, or use the blocking call")]
    Full,

    /// A publisher's timeout ran out while these queues were full.
    #[error("timed out because {}", describe_blockages(queues))]
    Blocked { queues: Vec<Blockage> },

    /// The connection stays open, and what was asked may still take effect.
    #[error("timed out waiting for the daemon: check that it is not stopped or starved of CPU")]
    TimedOut,

    #[error("{bytes} bytes of returned messages are unread: call `take_returned` until it gives none")]
    ReturnsUnread { bytes: usize },

    #[error("queue {0:?} was deleted: declare it and consume again")]
    QueueDeleted(String),

    #[error("the consumer of queue {0:?} was cancelled, and has received all that it was given: consume again")]
    Cancelled(String),

    #[error("tag {0} is settled already, or is another consumer's: settle each message once, where it was received")]
    UnknownTag(Tag),

    #[error(
        "tag {0} is from before the daemon restarted, and settles nothing now: drop it, as its message is \
         delivered again if it was stored"
    )]
    StaleTag(Tag),

    #[error("no reply came within {0:?}: check that the request's queue has a consumer that replies, or wait longer")]
    NoReply(std::time::Duration),

    #[error("the message has no `reply_to` property, so a reply has nowhere to go: send it as a request")]
    NoReplyTo,

    #[error("the route was prepared on another connection: prepare it on the publisher's own")]
    ForeignRoute,

    #[error("the request was sent by another requester: wait for its reply there")]
    ForeignRequest,

    #[error("rkyv payload: {0}")]
    Payload(rkyv::rancor::BoxedError),

    #[error("the peer broke the protocol: {0}")]
    Protocol(String),

    #[error(transparent)]
    Io(#[from] io::Error),
}

fn describe_blockages(queues: &[Blockage]) -> String {
    let first = queues.first().map(Blockage::to_string).unwrap_or_default();
    match queues.len() {
        0 | 1 => first,
        all => format!("{all} queues are full. Of them, {first}"),
    }
}

impl From<Limit> for Error {
    fn from(limit: Limit) -> Error {
        Error::Refused(limit.into())
    }
}

impl From<crate::shm::ring::Corrupt> for Error {
    fn from(corrupt: crate::shm::ring::Corrupt) -> Error {
        Error::Protocol(corrupt.to_string())
    }
}

/// Why a request or a message was turned down.
#[derive(Clone, PartialEq, Eq, Debug, thiserror::Error, Archive, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("there is no virtual host {0:?}: create it with `ringway declare vhost`")]
    NoSuchVhost(String),

    #[error("there is no exchange {0:?} in this virtual host: declare it first, or see `ringway list exchanges`")]
    NoSuchExchange(String),

    #[error("there is no queue {0:?} in this virtual host: declare it first, or see `ringway list queues`")]
    NoSuchQueue(String),

    #[error("exchange {0:?} is internal: publish to an exchange that is bound to it")]
    InternalExchange(String),

    /// A mandatory message that no binding matched.
    #[error("it reached no queue: `ringway explain` shows why")]
    Unroutable,

    /// The name belongs to the daemon. AMQP's 403.
    #[error("{0}")]
    Reserved(String),

    /// It exists with other settings, is in use, or is not empty. AMQP's 406.
    #[error("{0}")]
    Conflict(String),

    /// The queue is exclusive to another connection. AMQP's 405.
    #[error("{0}")]
    Locked(String),

    /// An exclusive consumer stands in the way, or others stand in the way of one. AMQP's 403.
    #[error("{0}")]
    InUse(String),

    /// A queue whose overflow is `reject-publish` did not take the message. Its other queues did.
    #[error("queue {0:?} is at its length limit, and rejects what is published: consume from it, or raise the limit")]
    QueueFull(String),

    /// An argument, header or definitions file makes no sense.
    #[error("{0}")]
    Invalid(String),

    #[error(transparent)]
    Limit(#[from] Limit),

    /// The daemon ran out of something that the operating system gives.
    #[error("{0}")]
    Resources(String),
}

/// A size or count that is over its limit.
#[derive(Clone, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub struct Limit {
    /// What was measured.
    pub what: String,
    /// What it came to.
    pub actual: u64,
    /// The most that is allowed.
    pub limit: u64,
    /// The flag of `ringway serve` that raises the limit. `None` if the protocol fixes it.
    pub setting: Option<String>,
}

impl Limit {
    /// A limit that no setting raises.
    #[cold]
    pub fn fixed(what: &str, actual: usize, limit: usize) -> Limit {
        Limit { what: what.into(), actual: actual as u64, limit: limit as u64, setting: None }
    }

    /// Fails if `actual` is over a limit that no setting raises.
    #[inline(always)]
    pub fn check_fixed(what: &str, actual: usize, limit: usize) -> Result<(), Limit> {
        if actual > limit { Err(Limit::fixed(what, actual, limit)) } else { Ok(()) }
    }

    /// Fails if `actual` is over a limit that `setting` raises.
    #[inline(always)]
    pub fn check(what: &str, actual: usize, limit: usize, setting: &str) -> Result<(), Limit> {
        Limit::check_fixed(what, actual, limit).map_err(|over| Limit { setting: Some(setting.into()), ..over })
    }

    /// Fails if a name is too long.
    #[inline(always)]
    pub fn check_name(name: &str) -> Result<(), Limit> {
        Limit::check_fixed("a name's length in bytes", name.len(), MAX_NAME_BYTES)
    }

    /// Fails if a routing key is too long.
    #[inline(always)]
    pub fn check_key(key: &str) -> Result<(), Limit> {
        Limit::check_fixed("a routing key's length in bytes", key.len(), MAX_NAME_BYTES)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} comes to {}, over the limit of {}: ", self.what, self.actual, self.limit)?;
        match &self.setting {
            Some(setting) => write!(formatter, "reduce it, or raise {setting} of `ringway serve`"),
            None => write!(formatter, "reduce it, as the protocol allows no more"),
        }
    }
}

impl std::error::Error for Limit {}
