//! One socket to one daemon, with its doorbells. A connection that reconnects has several in turn.

use super::borrowed::MappedPools;
use super::channel::{Channel, Incoming};
use super::wait::{Deadline, HostedRouter};
use super::watch::Watch;
use super::{ConnectOptions, lock};
use crate::control::{self, Hello, Reply, Request};
use crate::error::{Error, Limit, Result};
use crate::shm::backoff::WaitStrategy;
use crate::shm::fork::Socket;
use crate::shm::frame::{MAX_INLINE_BYTES, MAX_ROUTE_ID};
use crate::shm::memory::{Paging, Region};
use crate::shm::signals::Fence;
use foldhash::HashMap;
use rkyv::util::AlignedVec;
use rustix::net::SocketAddrUnix;
use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The longest wait for a reply that the caller can do without.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
/// A call gets a second more for each this many bytes of its request. Imports run many times as fast.
const REQUEST_BYTES_PER_SECOND: usize = 256 << 10;

pub struct Session {
    pub watch: Watch,
    desk: Mutex<Desk>,
    channel_is_back: Condvar,
    timeout: Duration,
    /// An eventfd for each router.
    doorbells: Vec<OwnedFd>,
    /// The pool of each router that a consumer has been opened on.
    pools: Mutex<HashMap<u32, Arc<Region>>>,
    pub loan_pools: MappedPools,
    /// Routes to give back with the next one that is prepared.
    dropped_routes: Mutex<Vec<u32>>,
    /// Tells this session's route ids from all others': it is unique, rises, and leaves their bits free.
    pub stamp: u64,
    pub max_request_bytes: usize,
    pub max_message_bytes: usize,
    pub fence: Fence,
    pub wait: WaitStrategy,
    pub paging: Paging,
    pub hosted: Option<Arc<dyn HostedRouter>>,
}

/// Where callers take turns. Unlike a lock, it can be waited for with a timeout.
struct Desk {
    /// Out from a request to its reply.
    channel: Option<Channel>,
    /// Requests whose replies nobody waits for. They go when the channel comes back.
    posted: Vec<AlignedVec>,
    waiting: usize,
}

impl Session {
    pub fn open(options: &ConnectOptions) -> Result<Session> {
        static NEXT_STAMP: AtomicU64 = AtomicU64::new(0);
        let path = options.socket.clone().unwrap_or_else(control::default_socket);
        let mut session = Session {
            watch: Watch::new(greet(&path, options.timeout)?),
            desk: Mutex::new(Desk { channel: Some(Channel::default()), posted: Vec::new(), waiting: 0 }),
            channel_is_back: Condvar::new(),
            timeout: options.timeout,
            doorbells: Vec::new(),
            pools: Mutex::default(),
            loan_pools: MappedPools::default(),
            dropped_routes: Mutex::default(),
            stamp: NEXT_STAMP.fetch_add(u64::from(MAX_ROUTE_ID) + 1, Relaxed),
            max_request_bytes: u32::MAX as usize,
            max_message_bytes: 0,
            fence: Fence::available(),
            wait: options.wait,
            paging: options.paging,
            hosted: options.hosted.clone(),
        };
        Limit::check_name(&options.vhost)?;
        Limit::check_name(&options.name)?;
        let membarrier = session.fence == Fence::Asymmetric;
        let open = Request::Open { vhost: options.vhost.clone(), name: options.name.clone(), membarrier };
        let (reply, doorbells) = session.call_for_descriptors(&open)?;
        let Reply::Opened { max_message_bytes, max_request_bytes, membarrier, prefaults } = reply else {
            return Err(unexpected(&reply));
        };
        session.doorbells = doorbells;
        session.max_message_bytes = max_message_bytes as usize;
        session.max_request_bytes = max_request_bytes as usize;
        session.fence = Fence::asymmetric_if(membarrier);
        if prefaults {
            session.paging = session.paging.max(Paging::Prefault);
        }
        if let Some(router) = options.router {
            session.call(&Request::PlacePublishers(router))?;
        }
        Ok(session)
    }

    pub fn call(&self, request: &Request) -> Result<Reply> {
        Ok(self.call_for_descriptors(request)?.0)
    }

    pub fn call_for_descriptors(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
        let request = control::encode(request)?;
        self.check_request_size(request.len())?;
        let allowance = Duration::from_secs((request.len() / REQUEST_BYTES_PER_SECOND) as u64);
        self.exchange(&mut Some(request), self.timeout.saturating_add(allowance))
    }

    /// A call whose answer is not worth a long wait.
    pub fn call_briefly(&self, request: &Request) -> Result<Reply> {
        Ok(self.exchange(&mut Some(control::encode(request)?), self.timeout.min(BRIEF_TIMEOUT))?.0)
    }

    /// Closes a handle. If the daemon is slow to answer, it finds the request when it goes on.
    pub fn close_handle(&self, request: &Request) {
        let (Ok(()), Ok(request)) = (self.check_alive(), control::encode(request)) else { return };
        let mut unsent = Some(request);
        // Many handles may be dropped in a row, and one timeout is enough.
        if !lock(&self.desk).channel.as_ref().is_some_and(Channel::is_behind) {
            let _ = self.exchange(&mut unsent, self.timeout.min(BRIEF_TIMEOUT));
        }
        if let Some(request) = unsent {
            self.post(request);
        }
    }

    /// Closes the ring that `reply` opened, so that no messages go to a consumer that does not exist.
    pub fn abandon(&self, reply: &Reply) {
        reply.closing_request().inspect(|request| self.close_handle(request));
    }

    /// The longest body that may go through a ring.
    pub fn max_inline_bytes(&self) -> usize {
        self.max_message_bytes.min(MAX_INLINE_BYTES)
    }

    pub fn check_request_size(&self, bytes: usize) -> Result<(), Limit> {
        Limit::check("the request's size in bytes", bytes, self.max_request_bytes, "--max-request-bytes")
    }

    /// Takes `request` once it is its turn to be sent.
    fn exchange(&self, request: &mut Option<AlignedVec>, timeout: Duration) -> Result<(Reply, Vec<OwnedFd>)> {
        self.check_alive()?;
        let (socket, mut deadline) = (self.watch.socket()?, Deadline::after(timeout));
        self.hosted.iter().for_each(|router| router.stand_aside());
        let mut channel = self.take_channel(&mut deadline)?;
        let outcome = self.converse(&mut channel, socket, request, &mut deadline);
        let mut desk = lock(&self.desk);
        desk.channel = Some(channel);
        self.send_posted(&mut desk);
        if desk.waiting > 0 {
            self.channel_is_back.notify_one();
        }
        drop(desk);
        let Ok(incoming) = outcome else {
            self.watch.close();
            return Err(Error::Disconnected);
        };
        let incoming = incoming.ok_or(Error::TimedOut)?;
        match control::decode(&incoming.bytes)? {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply if incoming.truncated => {
                self.abandon(&reply);
                Err(io::Error::other("this process may open no more files: raise `ulimit -n`").into())
            }
            reply => Ok((reply, incoming.descriptors)),
        }
    }

    fn take_channel(&self, deadline: &mut Deadline) -> Result<Channel> {
        let (mut desk, remaining) = (lock(&self.desk), deadline.remaining(Instant::now()));
        desk.waiting += 1;
        let waited = self.channel_is_back.wait_timeout_while(desk, remaining, |desk| desk.channel.is_none());
        let (mut desk, _) = waited.unwrap_or_else(PoisonError::into_inner);
        desk.waiting -= 1;
        desk.channel.take().ok_or(Error::TimedOut)
    }

    /// `None` at the deadline.
    fn converse(
        &self,
        channel: &mut Channel,
        socket: &UnixStream,
        request: &mut Option<AlignedVec>,
        deadline: &mut Deadline,
    ) -> io::Result<Option<Incoming>> {
        while channel.is_behind() {
            let Some(late) = channel.receive(socket, deadline)? else { return Ok(None) };
            // Its caller gave up, so nobody owns what it opened.
            let Ok(reply) = control::decode(&late.bytes) else { continue };
            if let Reply::Route(id) = reply {
                self.dropped_routes().push(id);
            } else if let Some(Ok(closing)) = reply.closing_request().as_ref().map(control::encode) {
                channel.send(socket, closing)?;
            }
        }
        channel.send(socket, request.take().unwrap_or_default())?;
        channel.receive(socket, deadline)
    }

    fn post(&self, request: AlignedVec) {
        let mut desk = lock(&self.desk);
        desk.posted.push(request);
        self.send_posted(&mut desk);
    }

    fn send_posted(&self, desk: &mut Desk) {
        if let (Some(channel), Ok(socket)) = (&mut desk.channel, self.watch.socket()) {
            // If the socket has failed, the next call finds out.
            let _ = desk.posted.drain(..).try_for_each(|request| channel.send(socket, request));
        }
    }

    /// A router's pool, which is mapped once however many consumers use it.
    pub fn pool(&self, router: u32, descriptor: OwnedFd) -> io::Result<Arc<Region>> {
        match lock(&self.pools).entry(router) {
            Entry::Occupied(pool) => Ok(pool.get().clone()),
            Entry::Vacant(place) => {
                let pool = Region::open_read_only(descriptor)?;
                pool.hold(usize::MAX, self.paging)?;
                Ok(place.insert(Arc::new(pool)).clone())
            }
        }
    }

    /// How much to prefault of a ring whose lap can grow.
    pub fn prefault_bytes(&self, first_lap_bytes: usize, max_lap_bytes: usize) -> usize {
        if self.paging == Paging::OnDemand { first_lap_bytes } else { max_lap_bytes }
    }

    /// Wakes a router.
    #[cold]
    pub fn ring_doorbell(&self, router: u32) {
        if let Some(doorbell) = self.doorbells.get(router as usize) {
            let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
        }
    }

    /// Fails once the daemon is known to have gone, and in a forked child.
    pub fn check_alive(&self) -> Result<()> {
        self.watch.socket()?;
        if self.watch.is_closed() { Err(Error::Disconnected) } else { Ok(()) }
    }

    /// Why one of its rings is marked closed.
    #[cold]
    pub fn closed_error(&self) -> Error {
        self.watch.socket().err().unwrap_or(Error::Disconnected)
    }

    /// Not for a forked child.
    pub fn dropped_routes(&self) -> MutexGuard<'_, Vec<u32>> {
        lock(&self.dropped_routes)
    }
}

pub fn unexpected(reply: &Reply) -> Error {
    Error::Protocol(format!("unexpected reply {reply:?}"))
}

/// Connects and compares versions. Something else may be listening on the socket, and never answer.
fn greet(path: &Path, timeout: Duration) -> Result<Socket> {
    let explain = |cause: io::Error| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NoDaemon { socket: path.into() },
        ErrorKind::PermissionDenied => Error::Socket {
            socket: path.into(),
            cause: io::Error::new(
                cause.kind(),
                "permission denied: run as the daemon's user, or in its --socket-group",
            ),
        },
        ErrorKind::WouldBlock => Error::TimedOut,
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::Disconnected,
        _ => Error::Socket { socket: path.into(), cause },
    };
    control::check_private_directory(path).map_err(explain)?;
    let socket = Socket::new()?;
    let stream = socket.get().ok_or(Error::Forked)?;
    // To a socket, zero means no timeout. The one for writing also covers connecting.
    let timeout = Some(timeout.max(Duration::from_micros(1)));
    stream.set_write_timeout(timeout)?;
    stream.set_read_timeout(timeout)?;
    SocketAddrUnix::new(path)
        .and_then(|address| rustix::io::retry_on_intr(|| rustix::net::connect(stream, &address)))
        .map_err(|cause| explain(cause.into()))?;
    // An empty socket takes so few bytes whole.
    control::send_with_descriptors(stream, &[IoSlice::new(&Hello::ours().0)], &[]).map_err(explain)?;
    let mut theirs = Hello([0; 16]);
    control::receive_with_descriptors(stream, &mut theirs.0, &mut Vec::new()).map_err(explain)?;
    theirs.check()?;
    stream.set_nonblocking(true)?;
    Ok(socket)
}
