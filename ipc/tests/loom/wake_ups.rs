//! No wake-up is lost, in either direction, whoever pays for the fence.

use crate::frame::{Header, kind};
use crate::os;
use crate::ring::Writer;
use crate::signals::{self, Fence, SleepFlag, Sleeper};
use std::time::Duration;

const FENCES: [Fence; 2] = [Fence::Symmetric, Fence::Asymmetric];

struct Waiting<'a, F> {
    flag: &'a SleepFlag,
    ready: F,
}

impl<F: Fn() -> bool> Sleeper for Waiting<'_, F> {
    fn set_flags(&mut self, raised: bool) {
        self.flag.set(raised);
    }

    fn poll(&mut self) -> bool {
        (self.ready)()
    }

    /// A nap ends at once. Any other sleep ends only by a wake-up.
    fn block(&mut self, limit: Duration) -> bool {
        if limit == Duration::MAX {
            os::futex_wait(&self.flag.0, SleepFlag::RAISED);
        }
        !self.flag.is_raised()
    }
}

fn sleep_until(flag: &SleepFlag, fence: Fence, ready: impl Fn() -> bool) {
    while !ready() {
        signals::sleep(&mut Waiting { flag, ready: &ready }, fence, Duration::MAX);
    }
}

fn write(writer: &mut Writer, body_len: usize) -> Header {
    let header = Header::new(kind::MESSAGE, 1, 0, 0, body_len);
    assert!(writer.make_room(header.stride(), writer.released().unwrap()));
    writer.append_committed(header);
    header
}

#[test]
fn a_commit_wakes_a_sleeping_reader() {
    for fence in FENCES {
        loom::model(move || {
            os::boot();
            let (mut writer, reader) = crate::small_ring();
            let reading = loom::thread::spawn(move || {
                sleep_until(&reader.signals().attention.0.reader_asleep, fence, || reader.has_frame());
                reader.peek()
            });
            let header = write(&mut writer, 0);
            fence.after_work();
            writer.signals().attention.0.reader_asleep.wake();
            assert_eq!(reading.join().unwrap(), Ok(Some(header)));
        });
    }
}

#[test]
fn a_release_wakes_a_sleeping_writer() {
    for fence in FENCES {
        loom::model(move || {
            os::boot();
            let (mut writer, mut reader) = crate::small_ring();
            let header = write(&mut writer, 128);
            let seen = writer.released();
            assert!(!writer.make_room(32, seen.unwrap()));
            let writing = loom::thread::spawn(move || {
                sleep_until(&writer.signals().writer_asleep.0, fence, || writer.released() != seen);
                writer.make_room(32, writer.released().unwrap())
            });
            reader.advance(header.stride());
            reader.release();
            fence.after_work();
            reader.signals().writer_asleep.0.wake();
            assert!(writing.join().unwrap());
        });
    }
}
