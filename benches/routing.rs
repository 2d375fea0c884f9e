//! The cost of finding a message's queues, with no ring or queue involved.

use criterion::{Bencher, Criterion, criterion_main};
use ringway::routing::Tables;
use ringway::settings::Limits;
use ringway::topology::{Change, Edge, ExchangeId, QueueId, Target, VhostId};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{ExchangeType, Properties, Table};
use std::hint::black_box;
use std::sync::Arc;

const VHOST: VhostId = VhostId(0);
const EXCHANGE: ExchangeId = ExchangeId(0);
const EXCHANGE_NAME: &str = "events";
/// Numbers of bindings, and of distinct messages.
const SIZES: [(u32, u32); 2] = [(1_000, 1_024), (100_000, 1_000_000)];
const MESSAGES_PER_BATCH: usize = 64;
const MESSAGES_PER_CHANGE: usize = 100;

/// An exchange type's `n`th binding, and a message that matches it. `id` makes that message distinct where it can.
struct Workload {
    kind: ExchangeType,
    binding: fn(n: u32) -> (String, Table),
    message: fn(n: u32, id: u32) -> (String, Table),
}

const DIRECT: Workload = Workload {
    kind: ExchangeType::Direct,
    binding: |n| (format!("orders.{n}"), Table::new()),
    message: |n, _| (format!("orders.{n}"), Table::new()),
};

const TOPIC: Workload = Workload {
    kind: ExchangeType::Topic,
    binding: |n| {
        let (region, shop) = (n % 100, n / 100);
        let pattern = match n % 3 {
            0 => format!("r{region}.s{shop}.*.paid"),
            1 => format!("r{region}.s{shop}.#"),
            _ => format!("r{region}.s{shop}.#.paid"),
        };
        (pattern, Table::new())
    },
    message: |n, id| (format!("r{}.s{}.{id}.paid", n % 100, n / 100), Table::new()),
};

const HEADERS: Workload = Workload {
    kind: ExchangeType::Headers,
    binding: |n| (String::new(), table(&[("region", n % 100), ("shop", n / 100)])),
    message: |n, id| (String::new(), table(&[("id", id), ("region", n % 100), ("shop", n / 100)])),
};

fn table(fields: &[(&str, u32)]) -> Table {
    fields.iter().fold(Table::new(), |table, &(name, value)| table.with(name, value).unwrap())
}

struct Fixture {
    tables: Tables,
    edges: Vec<Arc<Edge>>,
    /// Encoded metadata, in random order.
    messages: Vec<Vec<u8>>,
    /// Of the next message. It carries over between samples, so that all messages are used.
    turn: usize,
}

impl Fixture {
    /// Routes each message once, which warms the cache and checks where it goes.
    fn new(workload: &Workload, (bindings, messages): (u32, u32)) -> Fixture {
        let mut tables = Tables::new(Limits::default().max_topic_cache_bytes);
        let (name, kind) = (EXCHANGE_NAME.into(), workload.kind);
        tables.apply(&Change::AddExchange { id: EXCHANGE, vhost: VHOST, name, kind, internal: false });
        let edges = Vec::from_iter((0..bindings).map(|n| {
            let (key, arguments) = (workload.binding)(n);
            Arc::new(Edge { source: EXCHANGE, target: Target::Queue(QueueId(n)), key: key.into(), arguments })
        }));
        edges.iter().for_each(|edge| tables.apply(&Change::Bind(edge.clone())));
        let mut ids = Vec::from_iter(0..messages);
        fastrand::Rng::with_seed(1).shuffle(&mut ids);
        let messages = Vec::from_iter(ids.into_iter().map(|id| {
            let (key, headers) = (workload.message)(id % bindings, id);
            let properties =
                if headers.is_empty() { Vec::new() } else { Properties::with_headers(headers).encode().unwrap() };
            let metadata =
                Metadata { exchange: EXCHANGE_NAME.as_bytes(), key: key.as_bytes(), properties: &properties };
            assert_eq!(tables.resolve(VHOST, metadata).unwrap().queues, [QueueId(id % bindings)]);
            metadata.to_vec()
        }));
        Fixture { tables, edges, messages, turn: 0 }
    }

    fn route_next(&mut self) {
        let metadata = Metadata::parse(&self.messages[self.turn]).unwrap();
        black_box(self.tables.resolve(VHOST, metadata).unwrap().queues);
        self.turn = if self.turn + 1 == self.messages.len() { 0 } else { self.turn + 1 };
    }

    fn steady(&mut self, bencher: &mut Bencher<'_>) {
        bencher.iter(|| self.route_next());
    }

    /// As a router takes a stream of topic keys. The time is that of one message.
    fn in_batches(&mut self, bencher: &mut Bencher<'_>) {
        let mut tickets = Vec::new();
        bencher.iter(|| {
            if tickets.is_empty() {
                self.tables.start_batch();
                for _ in 0..MESSAGES_PER_BATCH {
                    self.turn = (self.turn + 1) % self.messages.len();
                    tickets.push(self.tables.add_to_batch(VHOST, Metadata::parse(&self.messages[self.turn]).unwrap()));
                }
                self.tables.finish_batch();
            }
            black_box(self.tables.redeem(tickets.pop().flatten().unwrap()).queues);
        });
    }

    /// The time for a message includes its share of removing and restoring bindings that are in use.
    fn under_churn(&mut self, bencher: &mut Bencher<'_>) {
        bencher.iter(|| {
            if self.turn.is_multiple_of(MESSAGES_PER_CHANGE) {
                let edge = &self.edges[fastrand::usize(..self.edges.len())];
                self.tables.apply(&Change::Unbind(edge.clone()));
                self.tables.apply(&Change::Bind(edge.clone()));
            }
            self.route_next();
        });
    }
}

fn benches() {
    let mut criterion = Criterion::default().configure_from_args();
    fastrand::seed(1);
    for (workload, size) in
        [&DIRECT, &TOPIC, &HEADERS].into_iter().flat_map(|workload| SIZES.map(|size| (workload, size)))
    {
        // Built on first use, so that a filter skips the large ones.
        let (mut fixture, build) = (None, || Fixture::new(workload, size));
        let name = format!("{}/{} bindings/{} messages", workload.kind, size.0, size.1);
        criterion.bench_function(&name, |bencher| fixture.get_or_insert_with(build).steady(bencher));
        if workload.kind == ExchangeType::Topic {
            let name = format!("{name}/batches");
            criterion.bench_function(&name, |bencher| fixture.get_or_insert_with(build).in_batches(bencher));
        }
        criterion.bench_function(&(name + "/churn"), |bencher| fixture.get_or_insert_with(build).under_churn(bencher));
    }
}

criterion_main!(benches);
