//! Bytes and descriptors on the socket.

use crate::error::Error;
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Archived, Deserialize, Serialize};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

/// Covers the control messages and the layout of rings and frames.
pub const PROTOCOL_VERSION: u32 = 1;
/// The most descriptors in one reply.
pub const MAX_DESCRIPTORS: usize = 64;

const MAGIC: [u8; 8] = *b"RINGWAY\0";

/// The first bytes that each side sends.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Hello(pub [u8; 16]);

impl Hello {
    /// The magic word, the protocol version and a fingerprint of rkyv's format features, which
    /// any crate in the same program can switch.
    pub fn ours() -> Hello {
        let little_endian = rkyv::to_bytes::<BoxedError>(&1u16).is_ok_and(|bytes| bytes[0] == 1);
        let format = [align_of::<Archived<u64>>() as u8, size_of::<Archived<usize>>() as u8, little_endian.into(), 0];
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..12].copy_from_slice(&PROTOCOL_VERSION.to_le_bytes());
        bytes[12..].copy_from_slice(&format);
        Hello(bytes)
    }

    /// Says how the daemon's greeting differs from ours.
    pub fn check(self) -> Result<(), Error> {
        let version = u32::from_le_bytes([self.0[8], self.0[9], self.0[10], self.0[11]]);
        if !self.0.starts_with(&MAGIC) {
            Err(Error::Protocol("it is not a Ringway daemon, so check the socket's path".into()))
        } else if version != PROTOCOL_VERSION {
            Err(Error::VersionMismatch { client: PROTOCOL_VERSION, daemon: version })
        } else if self != Hello::ours() {
            Err(Error::FormatMismatch)
        } else {
            Ok(())
        }
    }
}

/// Archives a message.
pub fn encode<T>(message: &T) -> Result<AlignedVec, Error>
where
    T: for<'a> Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, BoxedError>>,
{
    rkyv::to_bytes(message).map_err(|error: BoxedError| Error::Protocol(error.to_string()))
}

/// Validates and unpacks a message. `bytes` start on a multiple of 16 and hold still.
pub fn decode<T>(bytes: &[u8]) -> Result<T, Error>
where
    T: Archive,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>> + Deserialize<T, HighDeserializer<BoxedError>>,
{
    rkyv::from_bytes(bytes).map_err(|error: BoxedError| Error::Protocol(error.to_string()))
}

/// One `sendmsg`, which never raises SIGPIPE. Returns how many bytes went.
pub fn send_with_descriptors(socket: impl AsFd, parts: &[IoSlice<'_>], descriptors: &[OwnedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    let borrowed = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
    if !borrowed.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(&borrowed)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let send = || rustix::net::sendmsg(&socket, parts, &mut ancillary, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(send)?)
}

/// Fills `buffer`, and adds the descriptors that come with it. Returns false if some of them were
/// lost, because this process may open no more.
pub fn receive_with_descriptors(
    socket: impl AsFd,
    mut buffer: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<bool> {
    let mut complete = true;
    while !buffer.is_empty() {
        let (received, whole) = receive_some(&socket, buffer, descriptors)?;
        complete &= whole;
        buffer = &mut buffer[received..];
    }
    Ok(complete)
}

/// One `recvmsg`. Returns how many bytes came, which is never none, and whether all descriptors did.
pub fn receive_some(socket: impl AsFd, buffer: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<(usize, bool)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    })?;
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((received.bytes, !received.flags.contains(ReturnFlags::CTRUNC)))
}
