//! Frames arrive whole, in order and in whole batches, and none is overwritten before its release.

use crate::frame::{HEADER_BYTES, Header, Run, kind};
use crate::ring::{Reader, Writer};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Frames that are committed together: their number, and the length of each body.
type Batch = (usize, usize);
/// A way to write and commit frames that have one header and these bodies.
type Write = fn(&mut Writer, Header, &[Vec<u8>]);

fn bodies(index: usize, (count, len): Batch) -> Vec<Vec<u8>> {
    (0..count).map(|frame| vec![(16 * index + frame + 1) as u8; len]).collect()
}

struct Sender {
    writer: Writer,
    write: Write,
    batches: &'static [Batch],
    sent: usize,
}

impl Sender {
    /// Writes batches until the ring is full.
    fn send(&mut self) {
        while let Some(&(count, len)) = self.batches.get(self.sent) {
            let header = Header::new(kind::MESSAGE, 1, 0, 0, len);
            let bytes = count * header.stride();
            if bytes > self.writer.room() && !self.writer.make_room(bytes, self.writer.released().unwrap()) {
                return;
            }
            (self.write)(&mut self.writer, header, &bodies(self.sent, (count, len)));
            self.sent += 1;
        }
    }
}

struct Receiver {
    reader: Reader,
    batches: &'static [Batch],
    received: usize,
}

impl Receiver {
    /// Checks and releases batches until the ring is empty.
    fn receive(&mut self) {
        while let Some(first) = self.reader.peek().unwrap() {
            if first.kind() == kind::WRAP {
                self.reader.wrap();
            } else {
                self.receive_batch(first);
            }
            self.reader.release();
        }
    }

    fn receive_batch(&mut self, first: Header) {
        let expected = bodies(self.received, self.batches[self.received]);
        let run = self.reader.run(first, &[], expected.len() * first.stride());
        assert_eq!(Vec::from_iter((0..run.count).map(|index| run.body(index).to_vec())), expected);
        let bytes = run.bytes();
        self.reader.advance(bytes);
        self.reader.disown_lines(bytes);
        self.received += 1;
    }
}

/// Fills the ring, races the two sides, and then lets them finish in turn. Neither waits in the
/// race, which keeps it finite.
fn check(write: Write, batches: &'static [Batch]) {
    let raced_through_a_wrap = Arc::new(AtomicBool::new(false));
    let witness = raced_through_a_wrap.clone();
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (writer, reader) = crate::small_ring();
        let mut sender = Sender { writer, write, batches, sent: 0 };
        let mut receiver = Receiver { reader, batches, received: 0 };
        sender.send();
        let first_lap = sender.sent;

        let sending = loom::thread::spawn(move || {
            sender.send();
            sender
        });
        receiver.receive();
        witness.fetch_or(receiver.received > first_lap, Relaxed);

        let mut sender = sending.join().unwrap();
        for _ in batches {
            receiver.receive();
            sender.send();
        }
        assert_eq!(receiver.received, batches.len());
    });
    assert!(raced_through_a_wrap.load(Relaxed), "the race never reached the second lap");
}

/// Sizes differ between laps, so that new marks fall on old bodies.
const SINGLES: &[Batch] = &[(1, 48), (1, 48), (1, 16), (1, 32)];
const BATCHES: &[Batch] = &[(1, 96), (1, 16), (2, 16), (2, 8)];

#[test]
fn single_frames_cross_a_wrap_whole_and_in_order() {
    let write: Write = |writer, header, bodies| {
        writer.claim_body(header).copy_from_slice(&bodies[0]);
        writer.append_committed(header);
    };
    check(write, SINGLES);
}

#[test]
fn a_batch_becomes_visible_at_once() {
    let write: Write = |writer, header, bodies| {
        for body in bodies {
            writer.claim_body(header).copy_from_slice(body);
            writer.append(header);
        }
        writer.commit();
    };
    check(write, BATCHES);
}

#[test]
fn a_run_becomes_visible_at_once_with_its_own_headers() {
    let write: Write = |writer, header, bodies| {
        let gap = header.stride() - header.body_len();
        let source = bodies.join(&[0xee; 2 * HEADER_BYTES][..gap]);
        writer.append_run(&Run {
            header,
            metadata: &[],
            bodies: source[..].into(),
            step: header.stride(),
            count: bodies.len(),
        });
        writer.commit();
    };
    check(write, BATCHES);
}
