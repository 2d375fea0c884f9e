//! A client that writes nonsense into its own rings is dropped, and no other notices.

use crate::common::{Daemon, PATIENCE, counts, drain, eventually, receive};
use ringway_ipc::control::{self, Hello, Mode, Reply, Request};
use ringway_ipc::shm::frame::{Header, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::{Connection, Envelope, Queue};
use rkyv::util::AlignedVec;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

const SLOT_BYTES: u32 = 64 << 10;

pub fn write_message(socket: &mut UnixStream, message: &[u8]) {
    socket.write_all(&[&(message.len() as u32).to_le_bytes(), message].concat()).unwrap();
}

pub fn read_message(socket: &mut UnixStream) -> (AlignedVec, Vec<OwnedFd>) {
    let (mut len, mut descriptors, mut message) = ([0; 4], Vec::new(), AlignedVec::new());
    control::receive_with_descriptors(&*socket, &mut len, &mut descriptors).unwrap();
    message.resize(u32::from_le_bytes(len) as usize, 0);
    socket.read_exact(&mut message).unwrap();
    (message, descriptors)
}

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
        self.exchange(request).1
    }

    fn exchange(&mut self, request: &Request) -> (Reply, Vec<OwnedFd>) {
        write_message(&mut self.socket, &control::encode(request).unwrap());
        let (reply, descriptors) = read_message(&mut self.socket);
        let reply = control::decode(&reply).unwrap();
        assert!(!matches!(reply, Reply::Refused(_)), "{reply:?}");
        (reply, descriptors)
    }

    /// The id of a pool with two slots, and its regions.
    fn open_pool(&mut self) -> (u64, Vec<OwnedFd>) {
        let (reply, regions) = self.exchange(&Request::OpenPool { slot_bytes: SLOT_BYTES.into(), slots: 2 });
        let Reply::Pool(id) = reply else { panic!("{reply:?}") };
        (id, regions)
    }

    fn write(&self, region: &OwnedFd, bytes: &[u8]) {
        // The mark goes last, as in a commit.
        rustix::io::pwrite(region, &bytes[8..], 8).unwrap();
        rustix::io::pwrite(region, &bytes[..8], 0).unwrap();
        self.doorbells.iter().for_each(|doorbell| _ = rustix::io::write(doorbell, &1u64.to_ne_bytes()).unwrap());
    }

    /// Overwrites the start of a region with words from `junk`.
    fn scribble(&self, region: &OwnedFd, junk: impl FnMut() -> u64) {
        let words = (rustix::fs::fstat(region).unwrap().st_size as usize).min(64 << 10) / 8;
        self.write(region, &Vec::from_iter(std::iter::repeat_with(junk).take(words).flat_map(u64::to_ne_bytes)));
    }

    fn consume(&mut self, queue: &str, mode: Mode) -> Vec<OwnedFd> {
        self.call(&Request::OpenConsumer { queue: queue.into(), options: Default::default(), mode })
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
    let rings = client.consume("q", Mode::InOrder);
    assert!(rustix::io::pwrite(&rings[0], &[1], 0).is_err() && rustix::io::pwrite(&rings[2], &[1], 0).is_err());
    publish(3);
    assert_eq!(counts(&connection, "q").in_flight, 3);
    client.write(&rings[1], &32u64.to_le_bytes());
    drop(client);
    eventually("the consumer is gone", || counts(&connection, "q").consumers == 0);
    // Giving up part of a message does not settle it.
    assert_eq!(drain(&connection, "q", |message| message.body() == body), [true; 3]);

    let mut client = RawClient::connect(&daemon);
    let rings = client.consume("q", Mode::InOrder);
    publish(3);
    client.write(&rings[1], &(1u64 << 40).to_le_bytes());
    publish(5000);
    client.expect_to_be_dropped();
    assert_eq!(drain(&connection, "q", |message| message.body() == body), [true; 5003]);
}

#[test]
fn a_publisher_of_impossible_loans_is_dropped_alone_and_its_sound_one_stays_readable() {
    let daemon = Daemon::start(&[]);
    let mut consumer = daemon.with_queues(&["q"]).consume("q").unwrap();
    let mut other = RawClient::connect(&daemon);
    let (foreign, _) = other.open_pool();
    let frame = |place: Place| {
        let header = Header::new(kind::LOAN, 0, 0, 3, Place::BYTES);
        [&header.to_bytes()[..], &[0, 1, b'q'], &[0; 13], &place.to_bytes()].concat()
    };
    let spoilers: [&dyn Fn(Place) -> Place; 6] = [
        &|same| same,
        &|place| Place { slot: 2, ..place },
        &|place| Place { slot: u32::MAX, ..place },
        &|place| Place { slot: 1, len: SLOT_BYTES + 1, ..place },
        &|place| Place { pool: foreign, ..place },
        &|place| Place { pool: u64::MAX, ..place },
    ];
    for spoil in spoilers {
        let mut client = RawClient::connect(&daemon);
        let (rings, (pool, regions)) = (client.call(&Request::OpenPublisher), client.open_pool());
        client.scribble(&regions[0], || u64::from_ne_bytes([7; 8]));
        client.scribble(&regions[1], || u64::MAX);
        let sound = Place { pool, slot: 0, len: SLOT_BYTES };
        client.write(&rings[0], &[frame(sound), frame(spoil(sound))].concat());
        client.expect_to_be_dropped();
        // A reader of a region that had shrunk would get SIGBUS.
        assert!(rustix::fs::ftruncate(&regions[0], 0).is_err());
        assert!(receive(&mut consumer).body() == [7; SLOT_BYTES as usize]);
        assert!(consumer.try_recv().unwrap().is_none());
    }
    other.call(&Request::ListQueues(None));
}

/// Publishes messages that are numbered from 0.
fn publish_numbered(ringway: &Connection, count: u8) {
    let mut publisher = ringway.publisher().unwrap();
    (0..count)
        .for_each(|number| publisher.publish(Envelope::new("amq.fanout", "").persistent(), [number; 300]).unwrap());
    publisher.wait_for_confirms().unwrap();
}

fn a_client_that_fills_its_regions_with_junk_is_dropped_alone_and_its_messages_come_again(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.with_queues(&["other", "q"]);
    ["other", "q"].into_iter().for_each(|queue| ringway.bind(("amq.fanout", queue, "")).unwrap());
    let (mut bystander, mut random) = (ringway.consume("other").unwrap(), fastrand::Rng::with_seed(2));
    // The places are among a publisher's four regions and then a consumer's.
    let (ingress, positions, verdicts) = (0, 5, 7);
    for (mode, places) in [
        (Mode::InOrder, &[ingress][..]),
        (Mode::InOrder, &[positions]),
        (Mode::InOrder, &[1, 3, positions, ingress]),
        (Mode::Explicit, &[ingress]),
        (Mode::Explicit, &[verdicts]),
        (Mode::Explicit, &[1, 3, positions, verdicts, ingress]),
    ] {
        for is_constant in [false, true] {
            let mut client = RawClient::connect(&daemon);
            let mut regions = client.call(&Request::OpenPublisher);
            regions.extend(client.consume("q", mode));
            publish_numbered(&ringway, 20);
            assert_eq!(counts(&ringway, "q").in_flight, 20);
            for &place in places {
                // Not all ones: positions wrap, so that one would be possible.
                client.scribble(&regions[place], || if is_constant { u64::MAX >> 1 } else { random.u64(..) });
            }
            eventually("the client is dropped", || counts(&ringway, "q").consumers == 0);
            client.expect_to_be_dropped();
            let again = drain(&ringway, "q", |message| (message.body().to_vec(), message.redelivered()));
            assert_eq!(again, Vec::from_iter((0..20).map(|number| (vec![number; 300], true))), "{mode:?} {places:?}");
            (0..20).for_each(|number| assert_eq!(receive(&mut bystander).body(), [number; 300]));
        }
    }
}

/// Small numbers pass for positions, counts and verdicts, so they reach code that noise does not.
fn plausible_junk_harms_no_other_client_and_the_counts_still_add_up(routers: usize) {
    let daemon = Daemon::with_routers(routers, &[]);
    let ringway = daemon.connect();
    let queues = [
        Queue::new("durable"),
        Queue::new("plain").transient(),
        Queue::new("newest").keep_newest(5),
        Queue::new("rules").max_priority(3).max_length(30).dead_letter_exchange("amq.direct"),
    ];
    for queue in queues.iter().cloned().chain([Queue::new("other")]) {
        ringway.bind(("amq.fanout", &*ringway.declare_queue(queue).unwrap().name, "")).unwrap();
    }
    let (mut bystander, mut random) = (ringway.consume("other").unwrap(), fastrand::Rng::with_seed(3));
    for _ in 0..60 {
        let (mut client, queue) = (RawClient::connect(&daemon), random.choice(&queues).unwrap());
        let regions = client.consume(&queue.name, random.choice([Mode::InOrder, Mode::Explicit]).unwrap());
        for _ in 0..4 {
            let count = random.u8(..);
            publish_numbered(&ringway, count);
            (0..count).for_each(|number| assert_eq!(receive(&mut bystander).body(), [number; 300]));
            let most = 1 << random.u8(4..17);
            client.scribble(&regions[1], || random.u64(..most));
            regions.get(3).inspect(|verdicts| client.scribble(verdicts, || random.u64(..256) | random.u64(1..4)));
            counts(&ringway, &queue.name);
        }
        drop(client);
        eventually("the client has gone", || counts(&ringway, &queue.name).consumers == 0);
        let is_whole = |body: &[u8]| body == [body[0]; 300];
        assert!(drain(&ringway, &queue.name, |message| is_whole(message.body())).into_iter().all(|whole| whole));
    }
}

with_one_and_three_routers!(
    a_client_that_fills_its_regions_with_junk_is_dropped_alone_and_its_messages_come_again,
    plausible_junk_harms_no_other_client_and_the_counts_still_add_up,
);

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

#[test]
fn a_large_message_that_hides_most_of_its_memory_is_junk() {
    let daemon = Daemon::start(&[]);
    let connection = daemon.with_queues(&["q"]);
    let mut client = RawClient::connect(&daemon);
    let (Reply::Pool(pool), _) = client.exchange(&Request::OpenSinglePool(32 << 20)) else { panic!("no pool") };
    let header = Header::new(kind::LOAN, 0, 0, 3, Place::BYTES).to_bytes();
    let frame = [&header[..], &[0, 1, b'q'], &[0; 13], &Place { pool, slot: 0, len: 1 }.to_bytes()].concat();
    let rings = client.call(&Request::OpenPublisher);
    client.write(&rings[0], &frame);
    client.expect_to_be_dropped();
    assert_eq!(counts(&connection, "q").routed, 0);
}
