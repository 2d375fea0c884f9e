//! The options of each benchmark, its processes and cores, and its report.

use super::helper::{Helper, PrivateDaemon};
use super::latency::{Player, QUEUES};
use super::payload;
use super::placement::{Court, Placement};
use super::throughput::{self, Load};
use super::traffic::Traffic;
use super::workers;
use crate::cli::output;
use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use ringway_ipc::{Connection, ExchangeType};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::path::Path;
use std::time::Duration;

fn count(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn seconds(text: &str) -> Result<f64> {
    Some(text.parse()?).filter(|seconds| (0.001..=1e6).contains(seconds)).context("it must be from 0.001 to 1000000")
}

/// What both benchmarks take.
#[derive(Args, Clone, Serialize, Deserialize)]
pub struct Common {
    /// Bytes in each message's body
    #[arg(long, value_name = "B", default_value_t = 32)]
    #[arg(value_parser = count(payload::MIN_BYTES as u64..=crate::settings::Limits::default().max_message_bytes as u64))]
    size: usize,
    /// How long to measure, after a warm-up of a quarter of that
    #[arg(long, value_name = "S", default_value_t = 2.0, value_parser = seconds)]
    seconds: f64,
    /// Print the result as JSON
    #[arg(long)]
    #[serde(skip)]
    pub json: bool,
}

/// `ringway bench throughput`.
#[derive(Parser, Clone, Serialize, Deserialize)]
pub struct Throughput {
    #[command(flatten)]
    #[serde(flatten)]
    pub(super) common: Common,
    /// The number of queues that each message reaches
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1000))]
    fanout: usize,
    /// The number of messages that are committed together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1_000_000))]
    batch: usize,
    /// Send a key or headers with each message, to an exchange of this type [default: one prepared route]
    #[arg(long, value_name = "TYPE", value_parser = ["direct", "topic", "fanout", "headers"])]
    exchange: Option<String>,
    /// The number of that exchange's bindings, which lead to 8 queues
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "exchange", value_parser = count(1..=10_000_000))]
    bindings: usize,
    /// The number of different keys, or sets of headers, to draw from
    #[arg(long, value_name = "N", default_value_t = 1024, requires = "exchange", value_parser = count(1..=10_000_000))]
    keys: usize,
    /// Publish persistent messages to durable queues under $TMPDIR, and wait for their confirms
    #[arg(long, conflicts_with = "exchange")]
    persistent: bool,
    /// The most persistent messages that are unconfirmed at a time
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "persistent", value_parser = count(1..=100_000_000))]
    in_flight: usize,
    /// Write each body into a loaned buffer, and read it there
    #[arg(long, conflicts_with_all = ["exchange", "batch", "persistent", "workers"])]
    loan: bool,
    /// Share one queue among this many processes, which acknowledge each message explicitly
    #[arg(long, value_name = "N", conflicts_with_all = ["exchange", "fanout"], value_parser = count(1..=100))]
    workers: Option<usize>,
    /// The cores of the publisher, the consumer and the router [default: the highest allowed ones]
    #[arg(long, value_name = "P,C,R", value_delimiter = ',')]
    cores: Vec<usize>,
}

/// The way that a timed message goes.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LatencyPath {
    /// One client, through the router on another core, back to its own queue: the whole trip
    Loop,
    /// Ping-pong between two unpinned clients through the daemon: half the round trip
    Relay,
}

/// `ringway bench latency`.
#[derive(Parser, Clone, Serialize, Deserialize)]
pub struct Latency {
    #[command(flatten)]
    #[serde(flatten)]
    pub(super) common: Common,
    /// The way that a message goes
    #[arg(long, value_enum, default_value_t = LatencyPath::Loop)]
    path: LatencyPath,
}

/// What a further client process does.
#[derive(Serialize, Deserialize)]
pub enum Role {
    Publish(Throughput),
    Work { queue: String, core: usize },
    Echo { size: usize },
}

/// The allowed cores, highest first.
fn allowed_cores() -> Result<Vec<usize>> {
    let cores =
        core_affinity::get_core_ids().filter(|cores| !cores.is_empty()).context("cannot list the allowed cores")?;
    Ok(cores.iter().rev().map(|core| core.id).collect())
}

fn pin(core: usize) -> Result<()> {
    ensure!(core_affinity::set_for_current(core_affinity::CoreId { id: core }), "cannot run on core {core}");
    Ok(())
}

/// Runs `work` on a thread that is pinned to `core`, so that this one and its later children stay free.
fn on_core<T: Send>(core: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let outcome = std::thread::scope(|scope| scope.spawn(|| core.map_or(Ok(()), pin).and_then(|()| work())).join());
    outcome.ok().context("a message failed its check")?
}

/// Times a cache line between two cores. `None` if they are the same.
fn probe([first, second]: [usize; 2]) -> Option<Placement> {
    let court = &Court::default();
    let play = move |core: usize| {
        // The cores are known to be allowed, and a player that left would leave the other spinning.
        let _ = pin(core);
        court.probe(core == first, &mut 0)
    };
    (first != second).then(|| {
        std::thread::scope(|scope| {
            scope.spawn(move || play(second));
            scope.spawn(move || play(first)).join().ok()
        })
    })?
}

fn connect(socket: &Path) -> Result<Connection> {
    Ok(Connection::options().socket(socket).open()?)
}

fn start_peer(daemon: &PrivateDaemon, role: &Role) -> Result<Helper> {
    Helper::start(["bench".as_ref(), "peer".as_ref(), daemon.socket.as_os_str(), serde_json::to_string(role)?.as_ref()])
}

/// A further client process. It prints a line when it is about to start.
pub fn play(socket: &Path, role: Role) -> Result<()> {
    let (connection, ready) = (connect(socket)?, || output::print("ready\n"));
    let outcome = match role {
        Role::Publish(options) => pin(options.cores[0]).and_then(|()| options.load().publish(&connection, ready)),
        Role::Work { queue, core } => pin(core).and_then(|()| work(&connection, &queue, ready)),
        Role::Echo { size } => Player::new(&connection, QUEUES[1], QUEUES[0], size)
            .and_then(|mut player| ready().and_then(|()| player.pong())),
    };
    // If the daemon is gone, so is whoever wanted the result.
    outcome.or_else(|error| match error.downcast_ref() {
        Some(ringway_ipc::Error::Disconnected) => Ok(()),
        _ => Err(error),
    })
}

fn work(connection: &Connection, queue: &str, ready: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut consumer = connection.consume_explicit(queue, Default::default())?;
    ready()?;
    output::print(&(serde_json::to_string(&workers::work(&mut consumer)?)? + "\n"))
}

impl Throughput {
    fn load(&self) -> Load {
        let exchange = self.exchange.as_deref().and_then(|name| name.parse::<ExchangeType>().ok());
        let traffic = Traffic { exchange, bindings: self.bindings, keys: self.keys, fanout: self.fanout };
        Load {
            traffic,
            size: self.common.size,
            batch: self.batch,
            duration: Duration::from_secs_f64(self.common.seconds),
            loan: self.loan,
            in_flight: self.persistent.then_some(self.in_flight),
            last_messages: self.workers.unwrap_or(1),
        }
    }

    fn choose_cores(&self) -> Result<Vec<usize>> {
        let allowed = allowed_cores()?;
        if self.cores.is_empty() {
            return Ok(match allowed[..] {
                [router, consumer, publisher, ..] => vec![publisher, consumer, router],
                // A message then crosses between cores once, and not twice.
                [router, other] => vec![other, router, router],
                _ => vec![allowed[0]; 3],
            });
        }
        let valid = self.cores.len() == 3 && self.cores.iter().all(|core| allowed.contains(core));
        ensure!(
            valid,
            "--cores takes three of the allowed cores {allowed:?}: the publisher's, the consumer's and the router's"
        );
        Ok(self.cores.clone())
    }

    /// Runs the benchmark.
    pub fn measure(&self) -> Result<Figures> {
        let options = Throughput { cores: self.choose_cores()?, ..self.clone() };
        let [publisher_core, consumer_core, router_core] = options.cores[..] else { unreachable!("three were chosen") };
        let crossing = [router_core, if publisher_core == router_core { consumer_core } else { publisher_core }];

        // Declared before the daemon, so that on an error they outlive the daemon and see it go.
        let mut publisher;
        let mut workers = Vec::new();
        let daemon = PrivateDaemon::start(Some(router_core))?;
        let (connection, traffic) = (connect(&daemon.socket)?, options.load().traffic);
        traffic.declare(&connection)?;
        let mut consumers = Vec::new();
        for queue in traffic.queues() {
            let role = Role::Work { queue: queue.clone(), core: consumer_core };
            for _ in 0..self.workers.unwrap_or(0) {
                workers.push(start_peer(&daemon, &role).and_then(|mut worker| worker.read_line().map(|_| worker))?);
            }
            consumers.extend(workers.is_empty().then(|| connection.consume(&queue)).transpose()?);
        }
        let before = probe(crossing);
        publisher = start_peer(&daemon, &Role::Publish(options.clone()))?;
        let rate = on_core(Some(consumer_core), || {
            publisher.read_line()?;
            if workers.is_empty() {
                return throughput::consume(&mut consumers, self.loan);
            }
            let tallies = workers.iter_mut().map(|worker| Ok(serde_json::from_str(&worker.read_line()?)?));
            workers::rate(&Result::<Vec<_>>::from_iter(tallies)?)
        })?;
        let after = probe(crossing);
        publisher.finish()?;

        let gigabytes = rate * self.common.size as f64 / 1e9;
        let summary = match rate / 1e6 {
            millions @ 1.0.. => format!("{millions:.1} million deliveries a second, {gigabytes:.2} GB/s"),
            _ => format!("{rate:.0} deliveries a second, {gigabytes:.2} GB/s"),
        };
        let results = json!({ "deliveries_per_s": rate.round() as u64, "gb_per_s": gigabytes });
        Figures::new(summary, results, &options, before.zip(after))
    }
}

impl Latency {
    /// Runs the benchmark.
    pub fn measure(&self) -> Result<Figures> {
        let allowed = allowed_cores()?;
        let crossing @ [router_core, client_core] = [allowed[0], allowed[1 % allowed.len()]];
        let relayed = self.path == LatencyPath::Relay;

        // Declared before the daemon, so that it outlives the daemon and sees it go.
        let mut echo = None;
        let daemon = PrivateDaemon::start(Some(router_core))?;
        let connection = connect(&daemon.socket)?;
        QUEUES.iter().try_for_each(|queue| connection.declare_queue(queue).map(drop))?;
        let mut player = Player::new(&connection, QUEUES[0], QUEUES[usize::from(relayed)], self.common.size)?;
        if relayed {
            echo.insert(start_peer(&daemon, &Role::Echo { size: self.common.size })?).read_line()?;
        }
        let before = probe(crossing);
        let duration = Duration::from_secs_f64(self.common.seconds);
        let trips = on_core((!relayed).then_some(client_core), || player.ping(duration))?;
        let after = probe(crossing);
        echo.map(Helper::finish).transpose()?;

        let [p50, p99, p999, max] =
            [0.5, 0.99, 0.999, 1.0].map(|quantile| trips.value_at_quantile(quantile) / if relayed { 2 } else { 1 });
        let summary = format!("one way: p50 {p50} ns, p99 {p99} ns, p99.9 {p999} ns, max {max} ns");
        let results = json!({ "p50_ns": p50, "p99_ns": p99, "p999_ns": p999, "max_ns": max, "samples": trips.len() });
        Figures::new(summary, results, self, before.zip(after))
    }
}

/// The result of a run.
pub struct Figures {
    /// The result in one line.
    pub summary: String,
    fields: Map<String, Value>,
    placement: Option<(Placement, Placement)>,
}

impl Figures {
    fn new(
        summary: String,
        results: Value,
        options: &impl Serialize,
        placement: Option<(Placement, Placement)>,
    ) -> Result<Figures> {
        let both = |figure: fn(Placement) -> f64| {
            [placement.map(|p| figure(p.0).round()), placement.map(|p| figure(p.1).round())]
        };
        let mut fields: Map<String, Value> = serde_json::from_value(results)?;
        fields.insert("floor_line_ns".into(), json!(both(|placement| placement.line_ns)));
        fields.insert("floor_block_ns".into(), json!(both(|placement| placement.block_ns)));
        fields.insert("placement".into(), json!(placement.map(|(before, after)| before.name_until(after))));
        fields.insert("options".into(), serde_json::to_value(options)?);
        Ok(Figures { summary, fields, placement })
    }

    pub(super) fn print(self, json: bool) -> Result<()> {
        if json {
            return output::print_json(&self.fields.into());
        }
        let floor = self.placement.map_or("everything ran on one core".into(), |(before, after)| {
            format!(
                "a bare cache line crossed the cores in {:.0} ns before and {:.0} ns after",
                before.line_ns, after.line_ns
            )
        });
        output::print(&format!("{}\n{floor}\n", self.summary))
    }
}
