//! A client that writes nonsense into its own rings is dropped, and no other notices.

use crate::common::{Daemon, PATIENCE, counts, drain, eventually};
use ringway_ipc::control::{self, Hello, Reply, Request};
use ringway_ipc::shm::frame::{Header, flag, kind};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

/// Speaks the protocol by hand, so as to get at the descriptors of its rings.
struct RawClient {
    socket: UnixStream,
    doorbells: Vec<OwnedFd>,
}

impl RawClient {
    fn connect(daemon: &Daemon) -> RawClient {
        let mut socket = UnixStream::connect(daemon.place.socket()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&Hello::ours().0).unwrap();
        socket.read_exact(&mut [0; 16]).unwrap();
        let mut client = RawClient { socket, doorbells: Vec::new() };
        client.doorbells = client.call(&Request::Open { vhost: "/".into(), name: "raw".into(), membarrier: false });
        client
    }

    fn call(&mut self, request: &Request) -> Vec<OwnedFd> {
        let request = control::encode(request).unwrap();
        self.socket.write_all(&[&(request.len() as u32).to_le_bytes(), &request[..]].concat()).unwrap();
        let (mut len, mut descriptors, mut reply) = ([0; 4], Vec::new(), rkyv::util::AlignedVec::<16>::new());
        control::receive_with_descriptors(&self.socket, &mut len, &mut descriptors).unwrap();
        reply.resize(u32::from_le_bytes(len) as usize, 0);
        self.socket.read_exact(&mut reply).unwrap();
        assert!(!matches!(control::decode(&reply).unwrap(), Reply::Refused(_)));
        descriptors
    }

    fn write(&self, region: &OwnedFd, bytes: &[u8]) {
        // The mark goes last, as in a commit.
        rustix::io::pwrite(region, &bytes[8..], 8).unwrap();
        rustix::io::pwrite(region, &bytes[..8], 0).unwrap();
        rustix::io::write(&self.doorbells[0], &1u64.to_ne_bytes()).unwrap();
    }

    fn expect_to_be_dropped(mut self) {
        assert_eq!(self.socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn a_publisher_of_impossible_frames_is_dropped_alone() {
    let daemon = Daemon::start(&["--max-message-bytes", "1000"]);
    let connection = daemon.with_queues(&["q"]);
    let (mut publisher, route) = (connection.publisher().unwrap(), connection.prepare("", "q").unwrap());
    let to_q = |header: Header| [&header.to_bytes()[..], &[0, 1, b'q']].concat();
    let mut frames = vec![
        to_q(Header::new(kind::WRAP, 0, 0, 0, 0)),
        to_q(Header::new(kind::ROUTE, 0, 0, 3, 0)),
        to_q(Header::new(kind::POOLED, 0, 0, 3, 0)),
        to_q(Header::new(kind::MESSAGE, 0, flag::REDELIVERED, 3, 0)),
        to_q(Header::new(kind::MESSAGE, 0, 0, 3, 1001)),
        to_q(Header::new(kind::MESSAGE, 0, 0, 2, 0)),
        to_q(Header::new(kind::MESSAGE, 0, 0, 3, u32::MAX as usize)),
        // The other connection's route, and nobody's.
        to_q(Header::new(kind::MESSAGE, 1, 0, 0, 0)),
        to_q(Header::new(kind::MESSAGE, 99, 0, 0, 0)),
    ];
    for (len, total) in [(0u32, 32), (17, 48), (16, 0), (16, 1 << 20), (u32::MAX, 32), (1008, 1008)] {
        frames.push([&Header::new(kind::PACKED, 2, 0, 4, total).to_bytes()[..], &len.to_ne_bytes()].concat());
    }
    let mut random = fastrand::Rng::with_seed(1);
    frames.extend((0..50).map(|_| Vec::from_iter((0..4096).map(|_| random.u8(..)))));

    for frame in &frames {
        let mut client = RawClient::connect(&daemon);
        // This is route 2, as the one before has been given back.
        client.call(&Request::PrepareRoute { exchange: "".into(), key: "q".into(), dropped: Vec::new() });
        let rings = client.call(&Request::OpenPublisher);
        client.write(&rings[0], frame);
        client.expect_to_be_dropped();
        publisher.publish(&route, "sound").unwrap();
    }
    assert_eq!(drain(&connection, "q", |message| message.body() == b"sound"), vec![true; frames.len()]);
}

#[test]
fn a_false_position_forges_no_message_and_an_impossible_one_loses_none() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let mut publisher = connection.publisher().unwrap();
    // Read from its start, this body would pass for a frame.
    let body = [&Header::new(kind::MESSAGE, 0, 0, 2, 0).to_bytes()[..], &[0; 48]].concat();
    let mut publish = |count| (0..count).for_each(|_| publisher.publish(("", "q"), &body).unwrap());

    let mut client = RawClient::connect(&daemon);
    let rings = client.call(&Request::OpenConsumer {
        queue: "q".into(),
        options: Default::default(),
        mode: control::Mode::InOrder,
    });
    assert!(rustix::io::pwrite(&rings[0], &[1], 0).is_err() && rustix::io::pwrite(&rings[2], &[1], 0).is_err());
    publish(3);
    assert_eq!(counts(&connection, "q").in_flight, 3);
    client.write(&rings[1], &32u64.to_le_bytes());
    drop(client);
    eventually("the consumer is gone", || counts(&connection, "q").consumers == 0);
    // Giving up part of a message does not settle it.
    assert_eq!(drain(&connection, "q", |message| message.body() == body), [true; 3]);

    let mut client = RawClient::connect(&daemon);
    let rings = client.call(&Request::OpenConsumer {
        queue: "q".into(),
        options: Default::default(),
        mode: control::Mode::InOrder,
    });
    publish(3);
    client.write(&rings[1], &(1u64 << 40).to_le_bytes());
    publish(5000);
    client.expect_to_be_dropped();
    assert_eq!(drain(&connection, "q", |message| message.body() == body), [true; 5003]);
}

#[derive(rkyv::Archive, rkyv::Serialize)]
#[rkyv(serialize_bounds(__S: rkyv::ser::Writer), bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)))]
struct Chain(#[rkyv(omit_bounds)] Option<Box<Chain>>);

#[test]
fn an_archive_that_nests_too_deep_is_an_error_and_no_stack_overflow() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let mut publisher = connection.publisher().unwrap();
    for depth in [200, 300] {
        publisher
            .publish_archived(("", "q"), &(0..depth).fold(Chain(None), |rest, _| Chain(Some(Box::new(rest)))))
            .unwrap();
    }
    assert_eq!(drain(&connection, "q", |message| message.archived::<Chain>().is_ok()), [true, false]);
}
