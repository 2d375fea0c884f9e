//! Seeded property tests of a ring in real shared memory.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_ipc::shm::frame::{HEADER_BYTES, Header, Run, kind};
use ringway_ipc::shm::memory::{Access, Region, SignalsPage, Span};
use ringway_ipc::shm::ring::{Reader, Writer};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

const CAPACITY: usize = 4096;

/// The writer's mappings of a new ring, and its reader.
fn ring() -> (Region, SignalsPage, Reader) {
    let (frames, frames_fd) = Region::create("test", CAPACITY, Access::ReadOnly).unwrap();
    let (signals, signals_fd) = SignalsPage::create().unwrap();
    (frames, signals, Reader::new(Region::open_read_only(frames_fd).unwrap(), SignalsPage::open(signals_fd).unwrap()))
}

fn copy(span: Span<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    span.append_to(&mut bytes);
    bytes
}

#[derive(Clone, Debug)]
enum Step {
    Write { metadata_len: usize, body_len: usize, commit: bool },
    WriteRun { count: usize, body_len: usize },
    AbandonClaim { body_len: usize },
    Commit,
    SetLap(usize),
    Read { max_bytes: usize },
    Release,
}

fn step() -> impl Strategy<Value = Step> {
    let metadata_len = prop_oneof![Just(0), 0..48usize];
    let body_len = prop_oneof![8 => 0..100usize, 1 => 0..=CAPACITY - 2 * HEADER_BYTES - 48];
    prop_oneof![
        4 => (metadata_len, body_len, any::<bool>())
            .prop_map(|(metadata_len, body_len, commit)| Step::Write { metadata_len, body_len, commit }),
        2 => (1..8usize, 0..100usize).prop_map(|(count, body_len)| Step::WriteRun { count, body_len }),
        1 => (0..500usize).prop_map(|body_len| Step::AbandonClaim { body_len }),
        1 => Just(Step::Commit),
        1 => (0..2 * CAPACITY).prop_map(Step::SetLap),
        4 => (0..500usize).prop_map(|max_bytes| Step::Read { max_bytes }),
        2 => Just(Step::Release),
    ]
}

#[derive(PartialEq, Debug)]
struct Message {
    header: Header,
    metadata: Vec<u8>,
    body: Vec<u8>,
}

/// A ring, and what it should hold.
struct Checked {
    writer: Writer,
    reader: Reader,
    written: usize,
    uncommitted: Vec<Message>,
    unread: VecDeque<Message>,
    /// With their positions.
    unreleased: Vec<(u64, Message)>,
}

impl Checked {
    fn new(lap_bytes: usize) -> Checked {
        let (frames, signals, reader) = ring();
        let writer = Writer::new(frames, signals, lap_bytes);
        Checked { writer, reader, written: 0, uncommitted: Vec::new(), unread: VecDeque::new(), unreleased: Vec::new() }
    }

    fn message(&mut self, metadata_len: usize, body_len: usize) -> Message {
        self.written += 1;
        let bytes = |len: usize, salt: usize| (0..len).map(|at| (at + salt * self.written) as u8).collect();
        let header = Header::new(kind::MESSAGE, 1, 0, metadata_len, body_len);
        Message { header, metadata: bytes(metadata_len, 3), body: bytes(body_len, 7) }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Write { metadata_len, body_len, commit } => {
                let message = self.message(metadata_len, body_len);
                let header = message.header;
                self.make_room(header.stride());
                self.writer.claim_metadata(header).copy_from_slice(&message.metadata);
                self.writer.claim_body(header).copy_from_slice(&message.body);
                if commit && self.uncommitted.is_empty() {
                    self.writer.append_committed(header);
                    self.unread.push_back(message);
                } else {
                    self.writer.append(header);
                    self.uncommitted.push(message);
                }
            }
            Step::WriteRun { count, body_len } => {
                let messages = Vec::from_iter((0..count).map(|_| self.message(0, body_len)));
                let header = messages[0].header;
                let bodies = Vec::from_iter(messages.iter().map(|message| &message.body[..]));
                let source = bodies.join(&vec![0xee; header.stride() - body_len][..]);
                self.make_room(count * header.stride());
                self.writer.append_run(&Run {
                    header,
                    metadata: &[],
                    bodies: source[..].into(),
                    step: header.stride(),
                    count,
                });
                self.uncommitted.extend(messages);
            }
            Step::AbandonClaim { body_len } => {
                let header = Header::new(kind::MESSAGE, 1, 0, 0, body_len);
                self.make_room(header.stride());
                self.writer.claim_body(header).fill(0xee);
            }
            Step::Commit => self.commit(),
            Step::SetLap(bytes) => self.writer.set_lap_bytes(bytes),
            Step::Read { max_bytes } => self.read(max_bytes),
            Step::Release => self.release(),
        }
    }

    /// The reader may have to catch up twice: to let the writer wrap, and to pass that wrap.
    fn make_room(&mut self, bytes: usize) {
        for _ in 0..3 {
            let before = self.writer.position();
            let has_room = bytes <= self.writer.room() || self.writer.make_room(bytes, self.writer.released().unwrap());
            if self.writer.position() != before {
                self.unread.extend(self.uncommitted.drain(..));
            }
            if has_room {
                return;
            }
            self.drain();
        }
        panic!("an empty ring has no room for {bytes} bytes");
    }

    fn commit(&mut self) {
        self.writer.commit();
        self.unread.extend(self.uncommitted.drain(..));
    }

    fn read(&mut self, max_bytes: usize) {
        let Some(header) = self.reader.peek().unwrap() else {
            return assert!(self.unread.is_empty(), "a committed frame is invisible");
        };
        if header.kind() == kind::WRAP {
            return self.reader.wrap();
        }
        let metadata = copy(self.reader.frame(header).metadata());
        let run = self.reader.run(header, &metadata, max_bytes);
        for index in 0..run.count {
            let message = Message { header, metadata: metadata.clone(), body: copy(run.body(index)) };
            assert_eq!(Some(&message), self.unread.pop_front().as_ref());
            self.unreleased.push((self.reader.position().wrapping_add((index * header.stride()) as u64), message));
        }
        let bytes = run.bytes();
        self.reader.advance(bytes);
    }

    fn release(&mut self) {
        for (position, message) in self.unreleased.drain(..) {
            let (frame, _) = self.writer.frame_at(position);
            let kept = Message { header: frame.header, metadata: copy(frame.metadata()), body: copy(frame.body()) };
            assert_eq!(kept, message, "overwritten before its release");
        }
        self.reader.release();
    }

    fn drain(&mut self) {
        self.commit();
        while self.reader.has_frame() {
            self.read(CAPACITY);
        }
        self.release();
        assert!(self.unread.is_empty());
        assert_eq!(self.writer.released(), Ok(self.writer.position()));
    }
}

/// A header that is right, or has one bit wrong, or is noise. Noise alone would never get past the first check.
fn doubtful_header() -> impl Strategy<Value = Header> {
    let sound = (0..7u8, 0..40usize, prop_oneof![Just(0), 0..200usize, 0..2 * CAPACITY])
        .prop_map(|(kind, metadata_len, body_len)| Header::new(kind, 0, 0, metadata_len, body_len));
    let flip = |(header, bit): (Header, u32)| {
        Header::from_bytes((u128::from_le_bytes(header.to_bytes()) ^ 1 << bit).to_le_bytes())
    };
    prop_oneof![8 => sound.clone(), 2 => (sound, 0..128u32).prop_map(flip), 1 => any::<[u8; 16]>().prop_map(Header::from_bytes)]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_reader_gets_exactly_what_was_committed(lap_bytes in 0..CAPACITY, steps in vec(step(), 0..300)) {
        let mut ring = Checked::new(lap_bytes);
        steps.into_iter().for_each(|step| ring.take(step));
        ring.drain();
    }

    #[test]
    fn junk_never_takes_the_reader_outside_the_ring(headers in vec(doubtful_header(), 1..200)) {
        let (mut frames, _signals, mut reader) = ring();
        let mut offset = 0;
        for header in headers {
            frames.store(offset, header.mark, Relaxed);
            frames.store(offset + 8, header.detail, Relaxed);
            let Ok(Some(header)) = reader.peek() else { continue };
            if header.kind() == kind::WRAP {
                prop_assert!(offset > 0, "an empty lap would keep the reader busy for ever");
                reader.wrap();
                offset = 0;
                continue;
            }
            let mut bytes = header.stride();
            if header.kind() != kind::POOLED {
                let metadata = copy(reader.frame(header).metadata());
                let run = reader.run(header, &metadata, CAPACITY);
                prop_assert_eq!(copy(run.body(run.count - 1)).len(), header.body_len());
                bytes = run.bytes();
            }
            reader.advance(bytes);
            offset += bytes;
            prop_assert!(offset + HEADER_BYTES <= CAPACITY);
        }
    }

    #[test]
    fn a_released_position_that_was_never_written_is_corrupt(ahead in 1..u64::MAX - CAPACITY as u64) {
        let ring = Checked::new(CAPACITY);
        ring.reader.release_to(ring.writer.position().wrapping_add(ahead));
        prop_assert!(ring.writer.released().is_err());
    }
}
