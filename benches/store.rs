//! The store on the disk that holds `target`, turned by the calling thread.

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use ringway::store::{Catalog, Client, LogId, Opening, RealDisk, Record, Recovered, Store};
use ringway_ipc::shm::frame::{Run, kind};
use std::ops::Range;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const LOG: LogId = LogId { queue: 0, priority: 0 };

struct Rig {
    store: Store,
    client: Client,
    catalog: Catalog,
    recovered: Vec<Recovered>,
}

fn directory() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

impl Rig {
    fn open(directory: &TempDir) -> Rig {
        let mut opening = Opening::new(RealDisk::open(directory).unwrap(), 0).unwrap();
        let (catalog, _) = opening.catalog().unwrap();
        let (store, mut clients, recovered) = opening.finish(|_| true, vec![Box::new(|| {})], Box::new(|| {})).unwrap();
        Rig { store, client: clients.remove(0), catalog, recovered }
    }

    /// Each message is a record of its own, which is the worst case.
    fn append(&mut self, log: LogId, sequences: Range<u64>, durable: bool, body: &[u8]) {
        let (run, names) = (Run::single(kind::MESSAGE, 1, 0, &[], body.into()), Some(("", "work")));
        for sequence in sequences {
            self.client.append(log, Record { sequence, deadline: u64::MAX, durable, run, names });
        }
    }

    fn commit(&mut self) {
        self.client.submit();
        while self.store.turn() {}
        let status = self.client.status();
        assert_eq!((status.failure(), status.synced(0)), (None, status.submitted(0)));
    }

    /// Appends in batches of about 256 KiB.
    fn fill(&mut self, messages: u64, durable: bool, body: &[u8]) {
        let step = (256 << 10) / body.len();
        for start in (0..messages).step_by(step) {
            self.append(LOG, start..messages.min(start + step as u64), durable, body);
            self.commit();
        }
    }
}

/// One round appends what is in flight, settles the round before if there is a consumer, and syncs.
fn confirms(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("confirms");
    for (name, in_flight, queues, has_consumer) in [
        ("1 in flight", 1, 1, true),
        ("1000 in flight", 1000, 1, true),
        ("1000 in flight, no consumer", 1000, 1, false),
        ("1 in flight to 100 queues", 1, 100, true),
    ] {
        let directory = directory();
        let (mut rig, mut next) = (Rig::open(&directory), 0);
        group.throughput(Throughput::Elements(in_flight)).bench_function(name, |bencher| {
            bencher.iter(|| {
                for log in (0..queues).map(|queue| LogId { queue, priority: 0 }) {
                    rig.append(log, next..next + in_flight, true, &[7; 32]);
                    rig.client.settle(log, 0..if has_consumer { next } else { 0 });
                }
                next += in_flight;
                rig.commit();
            })
        });
    }
}

fn backlog(criterion: &mut Criterion) {
    const BYTES: u64 = 512 << 20;
    const BODY: &[u8] = &[7; 4096];
    let messages = BYTES / BODY.len() as u64;
    let spill_and_drain = || {
        let directory = directory();
        let (mut rig, mut next, start) = (Rig::open(&directory), 0, Instant::now());
        rig.fill(messages, false, BODY);
        let spilled = Instant::now();
        while next < messages {
            rig.client.load(LOG, 0, next, 1 << 20);
            rig.commit();
            next += rig.client.take_loaded().unwrap().records().count() as u64;
            rig.client.settle(LOG, 0..next);
        }
        [spilled - start, spilled.elapsed()]
    };
    let mut group = criterion.benchmark_group("backlog");
    group.throughput(Throughput::Bytes(BYTES)).sampling_mode(SamplingMode::Flat).sample_size(10);
    for (phase, name) in ["spill", "drain"].into_iter().enumerate() {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| spill_and_drain()[phase]).sum())
        });
    }
}

fn start_and_declare(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("start");
    group.sampling_mode(SamplingMode::Flat).sample_size(10).bench_function("a million messages", |bencher| {
        let directory = directory();
        Rig::open(&directory).fill(1_000_000, true, &[7; 100]);
        bencher.iter(|| assert_eq!(Rig::open(&directory).recovered[0].messages, 1_000_000));
    });
    group.finish();

    let mut group = criterion.benchmark_group("catalog");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, size) in [("100000 edits at once", 100_000), ("100000 edits singly", 1)] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let directory = directory();
                let mut rig = Rig::open(&directory);
                let _thread = rig.store.spawn().unwrap();
                for start in (0..100_000).step_by(size) {
                    let edit = |key| (format!("binding {key}").into_bytes(), Some(vec![7; 64]));
                    rig.catalog.apply((start..start + size).map(edit).collect()).unwrap();
                }
            })
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = confirms, backlog, start_and_declare
}
criterion_main!(benches);
