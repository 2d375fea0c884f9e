//! One client's socket. The connection lives exactly as long as the socket stays open.

use super::broker::Broker;
use super::clients::{Answer, out_of_resources};
use crate::router::ClientId;
use ringway_ipc::control::{self, Hello, Reply, Request};
use ringway_ipc::{Error, Limit};
use rkyv::util::AlignedVec;
use rustix::io::Errno;
use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::rc::Rc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::Notify;

/// Until it has opened, a connection counts against no limit, so it may not take long over that.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OPEN_BYTES: usize = 4096;
/// Most requests take one read.
const READ_BUFFER_BYTES: usize = 512;
/// A request's buffer grows by this much at a time, as its bytes really come.
const READ_STEP_BYTES: usize = 1 << 20;

/// Gives back all that a client holds, however its task ends.
struct Connected<'a> {
    broker: &'a RefCell<Broker>,
    id: ClientId,
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.broker.borrow_mut().disconnect(self.id);
    }
}

pub async fn serve(stream: UnixStream, broker: Rc<RefCell<Broker>>) {
    let mut stream = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
    let evicted = Rc::new(Notify::new());
    let outcome = tokio::select! {
        outcome = converse(&mut stream, &broker, &evicted) => outcome,
        () = evicted.notified() => Ok(()),
    };
    match outcome {
        Ok(()) | Err(Error::Io(_)) => {}
        Err(error) => tracing::warn!("dropping a client: {error}"),
    }
}

async fn converse(
    stream: &mut BufReader<UnixStream>,
    broker: &RefCell<Broker>,
    evicted: &Rc<Notify>,
) -> Result<(), Error> {
    let opening = tokio::time::timeout(OPEN_TIMEOUT, greet(stream)).await;
    let Request::Open { vhost, name, membarrier } = opening.map_err(io::Error::from)?? else {
        return Err(Error::Protocol("its first request does not open the connection".into()));
    };
    let pid =
        stream.get_ref().peer_cred().ok().and_then(|peer| peer.pid()).filter(|&pid| pid > 0).map(|pid| pid as u32);
    let opened = broker.borrow_mut().connect(&vhost, name, pid, membarrier, evicted.clone());
    let (id, answer) = match opened {
        Ok(opened) => opened,
        Err(refusal) => return send(stream, Reply::Refused(refusal).into()).await,
    };
    let _connected = Connected { broker, id };
    send(stream, answer).await?;
    let max_request_bytes = broker.borrow().limits.max_request_bytes;
    loop {
        let request = receive(stream, max_request_bytes).await?;
        let answer = broker.borrow_mut().handle(id, request);
        let answer = answer.unwrap_or_else(|refusal| Reply::Refused(refusal).into());
        let closing = answer.reply.closing_request();
        match send(stream, answer).await {
            // Other clients have left too many descriptors unread. Nothing was sent, and this one is not at fault.
            Err(Error::Io(error)) if Errno::from_io_error(&error) == Some(Errno::TOOMANYREFS) => {
                drop(closing.map(|closing| broker.borrow_mut().handle(id, closing)));
                send(stream, Reply::Refused(out_of_resources(error)).into()).await?;
            }
            sent => sent?,
        }
    }
}

async fn greet(stream: &mut BufReader<UnixStream>) -> Result<Request, Error> {
    let mut theirs = Hello([0; 16]);
    stream.read_exact(&mut theirs.0).await?;
    // The client compares the two greetings, and tells its user what to do.
    stream.write_all(&Hello::ours().0).await?;
    if theirs != Hello::ours() {
        return Err(Error::Protocol("it speaks another protocol, or another version of this one".into()));
    }
    receive(stream, MAX_OPEN_BYTES).await
}

async fn receive(stream: &mut BufReader<UnixStream>, max_bytes: usize) -> Result<Request, Error> {
    let len = stream.read_u32_le().await? as usize;
    Limit::check("its request's size in bytes", len, max_bytes, "--max-request-bytes")?;
    let mut bytes = AlignedVec::<16>::with_capacity(len);
    while bytes.len() < len {
        let start = bytes.len();
        bytes.resize(len.min(start + READ_STEP_BYTES), 0);
        stream.read_exact(&mut bytes[start..]).await?;
    }
    control::decode(&bytes)
}

async fn send(stream: &mut BufReader<UnixStream>, Answer { reply, mut descriptors }: Answer) -> Result<(), Error> {
    let bytes = control::encode(&reply)?;
    drop(reply);
    let len = (bytes.len() as u32).to_le_bytes();
    let mut parts = &mut [IoSlice::new(&len), IoSlice::new(&bytes)][..];
    while !parts.is_empty() {
        let write = || control::send_with_descriptors(stream.get_ref(), parts, &descriptors);
        let sent = stream.get_ref().async_io(Interest::WRITABLE, write).await?;
        IoSlice::advance_slices(&mut parts, sent);
        descriptors.clear();
    }
    Ok(())
}
