//! The cost of writing frames to a ring and reading them back. Both ends share a thread, so this leaves out the
//! time that cache lines take between cores: `ringway bench` measures that.

use criterion::{Criterion, Throughput, criterion_main};
use ringway_ipc::shm::frame::{Header, kind};
use ringway_ipc::shm::memory::{Access, Region, SignalsPage};
use ringway_ipc::shm::ring::{Reader, Writer};
use std::hint::black_box;

const CAPACITY_BYTES: usize = 4 << 20;
const LAP_BYTES: usize = 1 << 20;

fn ring() -> (Writer, Reader) {
    let (frames, frames_fd) = Region::create("ringway-bench", CAPACITY_BYTES, Access::ReadOnly).unwrap();
    let (signals, signals_fd) = SignalsPage::create().unwrap();
    let reader = Reader::new(Region::open_read_only(frames_fd).unwrap(), SignalsPage::open(signals_fd).unwrap());
    (Writer::new(frames, signals, LAP_BYTES), reader)
}

fn write(writer: &mut Writer, body: &[u8], count: usize) {
    let header = Header::new(kind::MESSAGE, 1, 0, 0, body.len());
    for _ in 0..count {
        assert!(writer.room() >= header.stride() || writer.make_room(header.stride(), writer.released().unwrap()));
        writer.claim_body(header).copy_from_slice(body);
        writer.append(header);
    }
    writer.commit();
}

/// Copies the bodies of all committed frames to `bodies`.
fn read(reader: &mut Reader, bodies: &mut Vec<u8>) {
    while let Some(header) = reader.peek().unwrap() {
        if header.kind() == kind::WRAP {
            reader.wrap();
        } else {
            reader.frame(header).body().append_to(bodies);
            reader.advance(header.stride());
        }
    }
    reader.release();
}

fn benches() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("ring");
    for (body_bytes, batch) in [(32, 1), (32, 64), (1024, 1), (1024, 64)] {
        let (mut writer, mut reader) = ring();
        let (body, mut bodies) = (vec![7; body_bytes], Vec::new());
        group.throughput(Throughput::Elements(batch as u64));
        group.bench_function(format!("{body_bytes} bytes/batches of {batch}"), |bencher| {
            bencher.iter(|| {
                bodies.clear();
                write(&mut writer, black_box(&body), batch);
                read(&mut reader, &mut bodies);
                assert_eq!(black_box(&bodies).len(), batch * body_bytes);
            });
        });
    }
    group.finish();
}

criterion_main!(benches);
