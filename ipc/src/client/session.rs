//! The socket and doorbells that a connection shares with its publishers, consumers and routes.

use super::ConnectOptions;
use crate::control::{self, Hello, Reply, Request};
use crate::error::{Error, Limit, Result};
use crate::shm::backoff::WaitStrategy;
use crate::shm::memory::Region;
use crate::shm::signals::Fence;
use foldhash::HashMap;
use rkyv::util::AlignedVec;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Something else may be listening on the socket, and never answer.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Session {
    socket: UnixStream,
    /// Held from a request to its reply. Set once the two may be out of step.
    broken: Mutex<bool>,
    /// An eventfd for each router.
    doorbells: Vec<OwnedFd>,
    /// The pool of each router that a consumer has been opened on.
    pools: Mutex<HashMap<u32, Arc<Region>>>,
    /// Routes to give back with the next one that is prepared.
    dropped_routes: Mutex<Vec<u32>>,
    pub max_request_bytes: usize,
    pub max_message_bytes: usize,
    pub fence: Fence,
    pub wait: WaitStrategy,
}

impl Session {
    pub fn open(options: &ConnectOptions) -> Result<Session> {
        let path = options.socket.clone().unwrap_or_else(control::default_socket);
        let mut session = Session {
            socket: greet(&path)?,
            broken: Mutex::default(),
            doorbells: Vec::new(),
            pools: Mutex::default(),
            dropped_routes: Mutex::default(),
            max_request_bytes: u32::MAX as usize,
            max_message_bytes: 0,
            fence: Fence::available(),
            wait: options.wait,
        };
        Limit::check_name(&options.vhost)?;
        Limit::check_name(&options.name)?;
        let membarrier = session.fence == Fence::Asymmetric;
        let open = Request::Open { vhost: options.vhost.clone(), name: options.name.clone(), membarrier };
        let (reply, doorbells) = session.call_for_descriptors(&open)?;
        let Reply::Opened { max_message_bytes, max_request_bytes, membarrier } = reply else {
            return Err(unexpected(&reply));
        };
        session.doorbells = doorbells;
        session.max_message_bytes = max_message_bytes as usize;
        session.max_request_bytes = max_request_bytes as usize;
        session.fence = Fence::asymmetric_if(membarrier);
        Ok(session)
    }

    pub fn call(&self, request: &Request) -> Result<Reply> {
        Ok(self.call_for_descriptors(request)?.0)
    }

    pub fn call_for_descriptors(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
        let request = control::encode(request)?;
        self.check_request_size(request.len())?;
        let mut descriptors = Vec::new();
        let (reply, complete) = {
            // The socket stays open even so: its closing tells the daemon that no ring is being read.
            let mut broken = lock(&self.broken);
            let exchanged = (!*broken).then(|| self.exchange(&request, &mut descriptors).ok()).flatten();
            *broken = exchanged.is_none();
            exchanged.ok_or(Error::Disconnected)?
        };
        match control::decode(&reply)? {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply if complete => Ok((reply, descriptors)),
            reply => {
                self.abandon(&reply);
                Err(io::Error::other("this process may open no more files: raise `ulimit -n`").into())
            }
        }
    }

    /// Closes the ring that `reply` opened, so that no messages go to a consumer that does not exist.
    pub fn abandon(&self, reply: &Reply) {
        let _ = match *reply {
            Reply::Publisher { id, .. } => self.call(&Request::ClosePublisher(id)),
            Reply::Consumer { id, .. } => self.call(&Request::CloseConsumer { id, unseen_from: None }),
            _ => return,
        };
    }

    pub fn check_request_size(&self, bytes: usize) -> Result<(), Limit> {
        Limit::check("the request's size in bytes", bytes, self.max_request_bytes, "--max-request-bytes")
    }

    fn exchange(&self, request: &[u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<(AlignedVec, bool)> {
        let mut len = (request.len() as u32).to_le_bytes();
        send_all(&self.socket, &mut [IoSlice::new(&len), IoSlice::new(request)])?;
        let complete = control::receive_with_descriptors(&self.socket, &mut len, descriptors)?;
        let mut reply = AlignedVec::new();
        reply.resize(u32::from_le_bytes(len) as usize, 0);
        control::receive_with_descriptors(&self.socket, &mut reply, descriptors)?;
        Ok((reply, complete))
    }

    /// A router's pool, which is mapped once however many consumers use it.
    pub fn pool(&self, router: u32, descriptor: OwnedFd) -> io::Result<Arc<Region>> {
        match lock(&self.pools).entry(router) {
            Entry::Occupied(pool) => Ok(pool.get().clone()),
            Entry::Vacant(place) => Ok(place.insert(Arc::new(Region::open_read_only(descriptor)?)).clone()),
        }
    }

    /// Wakes a router.
    #[cold]
    pub fn ring_doorbell(&self, router: u32) {
        if let Some(doorbell) = self.doorbells.get(router as usize) {
            let _ = rustix::io::write(doorbell, &1u64.to_ne_bytes());
        }
    }

    /// Fails once the daemon has closed the socket, which it also does by dying.
    pub fn check_alive(&self) -> Result<()> {
        let mut socket = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        match rustix::event::poll(&mut socket, Some(&Timespec::default())) {
            Ok(1..) => Err(Error::Disconnected),
            _ => Ok(()),
        }
    }

    pub fn dropped_routes(&self) -> MutexGuard<'_, Vec<u32>> {
        lock(&self.dropped_routes)
    }
}

pub fn unexpected(reply: &Reply) -> Error {
    Error::Protocol(format!("unexpected reply {reply:?}"))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn send_all(socket: &UnixStream, mut parts: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !parts.is_empty() {
        let sent = control::send_with_descriptors(socket, parts, &[])?;
        IoSlice::advance_slices(&mut parts, sent);
    }
    Ok(())
}

fn greet(path: &Path) -> Result<UnixStream> {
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
    let socket = UnixStream::connect(path).map_err(explain)?;
    socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
    send_all(&socket, &mut [IoSlice::new(&Hello::ours().0)]).map_err(explain)?;
    let mut theirs = Hello([0; 16]);
    control::receive_with_descriptors(&socket, &mut theirs.0, &mut Vec::new()).map_err(explain)?;
    theirs.check()?;
    socket.set_read_timeout(None)?;
    Ok(socket)
}
