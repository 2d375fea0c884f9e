//! The protocol on the Unix socket.
//!
//! Each side first sends a [`Hello`], whose layout never changes. After that the client sends a
//! [`Request`] and the daemon answers it, in turn. Each is a little-endian `u32` length and an rkyv
//! archive, which is copied out and validated. Descriptors travel with the first byte of a reply.

mod messages;
mod socket_path;
mod wire;

pub use messages::{Mode, Reply, Request};
pub use socket_path::{SOCKET_VARIABLE, check_private_directory, default_socket};
pub use wire::{
    Hello, MAX_DESCRIPTORS, PROTOCOL_VERSION, decode, encode, receive_some, receive_with_descriptors,
    send_with_descriptors,
};
