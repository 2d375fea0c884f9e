//! Requests and replies. Any change since the last release needs a new `PROTOCOL_VERSION`.

#![allow(missing_docs)]

use crate::consume_options::ConsumeOptions;
use crate::declarations::{Binding, DeleteIf, Exchange, Queue};
use crate::error::Refusal;
use crate::reports::{
    Blockage, ClientStatus, DeclaredQueue, ExchangeStatus, Explanation, ImportReport, QueueStatus, RouterStatus,
};
use crate::table::Table;
use rkyv::{Archive, Deserialize, Serialize};

/// What a client asks. Names are within the connection's virtual host.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub enum Request {
    /// Comes first. `membarrier` says whether the client has registered for it.
    Open {
        vhost: String,
        name: String,
        membarrier: bool,
    },
    DeclareVhost(String),
    DeleteVhost(String),
    DeclareExchange(Exchange),
    DeleteExchange(String, DeleteIf),
    /// Succeeds if messages may be published to the exchange.
    CheckExchange(String),
    DeclareQueue(Queue),
    DeleteQueue(String, DeleteIf),
    Purge(String),
    Bind(Binding),
    Unbind(Binding),
    /// `vhost` takes the entries that name none.
    Import {
        json: String,
        vhost: String,
        strict: bool,
    },
    DeletePolicy {
        name: String,
        operator: bool,
    },
    Export,
    ListVhosts,
    ListExchanges,
    /// One queue, or all.
    ListQueues(Option<String>),
    ListBindings,
    ListClients,
    ListRouters,
    Explain {
        exchange: String,
        key: String,
        headers: Table,
    },
    /// `dropped` lists earlier routes that the client is done with.
    PrepareRoute {
        exchange: String,
        key: String,
        dropped: Vec<u32>,
    },
    /// Chooses the router of the publishers that are opened from now on.
    PlacePublishers(u32),
    OpenPublisher,
    ClosePublisher(u64),
    WhyBlocked(u64),
    /// A pool for this connection's publishers to loan from.
    OpenPool {
        slot_bytes: u64,
        slots: u32,
    },
    /// A pool of one slot of this size, for one body that is too large for a ring.
    OpenSinglePool(u64),
    /// The client will neither write nor publish from the pool again.
    ClosePool(u64),
    /// Asks for a pool to read a loan in. The client has mapped those that are `known`.
    MapPool {
        id: u64,
        known: Vec<u64>,
    },
    OpenConsumer {
        queue: String,
        options: ConsumeOptions,
        mode: Mode,
    },
    /// Puts the next message into a getter's ring.
    Get(u64),
    /// Stops deliveries to a consumer. It keeps what it has, and can still settle that.
    Cancel(u64),
    /// The consumer has seen no frame from position `unseen_from` on.
    CloseConsumer {
        id: u64,
        unseen_from: Option<u64>,
    },
}

/// How a consumer gets and settles its messages.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Archive, Serialize, Deserialize)]
pub enum Mode {
    /// Releasing ring space settles.
    InOrder,
    /// Only verdicts settle.
    Explicit,
    /// Likewise, and it is given a message only for a [`Request::Get`]. It does not count as a consumer.
    Getter,
}

/// What the daemon answers.
#[derive(Debug, Archive, Serialize, Deserialize)]
pub enum Reply {
    Refused(Refusal),
    Done,
    /// Carries one doorbell for each router.
    Opened {
        max_message_bytes: u64,
        max_request_bytes: u64,
        membarrier: bool,
        /// The daemon prefaults its side of each ring, so the client's side costs only page tables.
        prefaults: bool,
    },
    Count(u64),
    Text(String),
    Names(Vec<String>),
    Declared(DeclaredQueue),
    /// The number of ready messages that are left, or `None` if there was none to get.
    Got(Option<u64>),
    Blocked(Vec<Blockage>),
    Imported(ImportReport),
    Exchanges(Vec<ExchangeStatus>),
    Queues(Vec<QueueStatus>),
    Bindings(Vec<Binding>),
    Clients(Vec<ClientStatus>),
    Routers(Vec<RouterStatus>),
    Explained(Explanation),
    Route(u32),
    /// Carries the frames and signals of the ingress ring, then those of the ring of returns.
    Publisher {
        id: u64,
        router: u32,
        lap_bytes: u64,
        /// Likewise for large frames.
        large_lap_bytes: u64,
    },
    /// Carries the pool's slots, then its signals unless it is for a single body.
    Pool(u64),
    /// Carries the pool's slots, read-only. No more is published from the pools that are `closed`, which may include this one.
    Mapped {
        slot_bytes: u64,
        closed: Vec<u64>,
    },
    /// Carries the frames and signals of the delivery ring, then the router's pool, then the ring of
    /// verdicts unless it settles in order.
    Consumer {
        id: u64,
        router: u32,
        lap_bytes: u64,
        max_lap_bytes: u64,
    },
}

impl Reply {
    /// The request that closes what this reply has opened.
    pub fn closing_request(&self) -> Option<Request> {
        match *self {
            Reply::Publisher { id, .. } => Some(Request::ClosePublisher(id)),
            Reply::Consumer { id, .. } => Some(Request::CloseConsumer { id, unseen_from: None }),
            Reply::Pool(id) => Some(Request::ClosePool(id)),
            _ => None,
        }
    }
}
