//! `bench latency`.

use super::Benchmark;
use super::flags::{Common, count, number};
use super::shape::Shape;
use crate::bench::cores::{Layout, on_core};
use crate::bench::crowd::{FEED, Routes};
use crate::bench::latency::{Player, QUEUES};
use crate::bench::machine::Conditions;
use crate::bench::open_loop::{OpenLoop, Schedule, parse_rate};
use crate::bench::peer::{Peer, Role};
use crate::bench::report::{Format, Interval, Measured, Point};
use crate::bench::samples::Samples;
use crate::bench::stage::Address;
use crate::cli::Target;
use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{Parser, ValueEnum};
use serde::Serialize;
use std::path::PathBuf;
use std::time::SystemTime;

const EXAMPLES: &str = "Examples:
  ringway bench latency
  ringway bench latency --rate 10k,100k,1M,5M --repeat 3 --html report.html
  ringway bench latency --scenario feed --seconds 10
  ringway bench latency --definitions definitions.json --to orders --key eu.created";
const DEFAULT_RATE: u64 = 100_000;
/// The gaps are then several times as long as it takes routers and consumers to fall asleep.
const SPARSE_RATE: u64 = 100;
const FEED_RATE: u64 = 20_000;
const DEFAULT_BURST: usize = 100;

/// The way that a timed message goes.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum LatencyPath {
    /// Ping-pong between two processes, one of which turns the router on its own thread: half the round trip
    Embedded,
    /// One client, through the router on another core, back to its own queue: the whole trip
    Loop,
    /// Ping-pong between two unpinned clients through the daemon: half the round trip
    Relay,
    /// Publisher, router and consumer as three processes, at a fixed rate, timed by the shared clock
    Oneway,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Rhythm {
    /// Evenly spaced
    Steady,
    /// --burst messages at once, at the same average rate
    Bursty,
    /// Irregular, and by default 100 a second, so that each finds the router asleep
    Sparse,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Scenario {
    /// One topic feed, five consumer processes, and a quiet second before each busy one
    Feed,
}

fn rate(text: &str) -> Result<u64> {
    parse_rate(text).context("give messages a second from 1 to 1000M, such as 500, 20k or 1.5M")
}

#[derive(Parser, Serialize)]
#[command(after_help = EXAMPLES)]
pub struct Latency {
    /// The way that a message goes [default: loop, or oneway if there are several clients]
    #[arg(long)]
    path: Option<LatencyPath>,
    #[command(flatten)]
    #[serde(flatten)]
    common: Common,
    /// Send this many messages a second, and time each from when it was due. A list, such as 10k,1M, is a sweep
    /// [default: one message in flight, or 100k if another flag needs a rate]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = rate, help_heading = "Fixed rate")]
    #[serde(skip)]
    rate: Vec<u64>,
    /// How the messages are spaced [default: steady]
    #[arg(long, value_name = "HOW", help_heading = "Fixed rate")]
    traffic: Option<Rhythm>,
    /// The messages in each burst of bursty traffic [default: 100]
    #[arg(long, value_name = "N", value_parser = count(1..=1_000_000), help_heading = "Fixed rate")]
    burst: Option<usize>,
    /// Stay quiet this long before each measured second, and report the first message after that
    #[arg(long, value_name = "S", value_parser = number(0.001..=3600.0), help_heading = "Fixed rate")]
    pause: Option<f64>,
    /// A workload like real use
    #[arg(long, conflicts_with_all = ["exchange", "fanout", "consumers", "definitions"], help_heading = "Fixed rate")]
    scenario: Option<Scenario>,
    #[command(flatten)]
    #[serde(flatten)]
    shape: Shape,
    /// Write the percentiles, in microseconds, as HdrHistogram's plotter reads them. A sweep writes a file for each case
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    hgrm: Option<PathBuf>,
    /// Write an HdrHistogram interval log, in nanoseconds
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    hlog: Option<PathBuf>,
}

fn refuse(message: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}

impl Latency {
    /// Fills in the defaults that depend on other flags. Exits if the flags contradict each other.
    pub fn settled(mut self) -> Latency {
        if self.scenario.is_some() {
            (self.shape.consumers, self.pause) = (FEED.len(), self.pause.or(Some(1.0)));
        }
        let several = self.shape.publishers > 1 || self.shape.consumers > 1;
        let path = *self.path.get_or_insert(if several { LatencyPath::Oneway } else { LatencyPath::Loop });
        if several && path != LatencyPath::Oneway {
            refuse("--publishers, --consumers and --scenario need --path oneway");
        }
        if path == LatencyPath::Embedded && (self.common.existing || self.common.routers > 1) {
            refuse("--path embedded hosts one router of its own: leave out --existing and --routers");
        }
        let traffic = self.shape.traffic();
        let routed = traffic.exchange.is_some() || traffic.fanout > 1 || traffic.chain > 0 || self.shape.needs_crowd();
        let timed = !self.rate.is_empty() || self.traffic.is_some() || self.burst.is_some() || self.pause.is_some();
        if !(routed || timed || path == LatencyPath::Oneway) {
            return self;
        }
        if !matches!(path, LatencyPath::Loop | LatencyPath::Oneway) {
            refuse("this path is ping-pong on one queue: for a fixed rate or other routing, use --path loop or oneway");
        }
        let rhythm = *self.traffic.get_or_insert(if self.burst.is_some() { Rhythm::Bursty } else { Rhythm::Steady });
        if rhythm == Rhythm::Bursty {
            self.burst.get_or_insert(DEFAULT_BURST);
        } else if self.burst.is_some() {
            refuse("--burst needs --traffic bursty");
        }
        if self.rate.is_empty() {
            self.rate.push(match (rhythm, self.scenario) {
                (Rhythm::Sparse, _) => SPARSE_RATE,
                (_, Some(Scenario::Feed)) => FEED_RATE,
                (_, None) => DEFAULT_RATE,
            });
        }
        self
    }

    fn ping_pong(&self, size: usize, layout: &Layout, address: &Address) -> Result<(Measured, Conditions)> {
        let (connection, relayed) = (address.connect()?, self.path == Some(LatencyPath::Relay));
        let echoed = relayed || self.path == Some(LatencyPath::Embedded);
        QUEUES.iter().try_for_each(|queue| connection.declare_queue(queue).map(drop))?;
        let mut player = Player::new(&connection, QUEUES[0], QUEUES[usize::from(echoed)], size)?;
        let _echo = relayed.then(|| Peer::start(address, layout.consumer(0), Role::Echo { size })).transpose()?;
        Conditions::around(layout, || {
            let (warm_up, length) = (self.common.warm_up(), self.common.duration());
            let began = SystemTime::now() + warm_up;
            let trips = Samples::of(&on_core(layout.publisher(0), || player.ping(warm_up, length))?);
            let samples = if echoed { trips.halved() } else { trips };
            Ok(Measured::Latency { intervals: vec![Interval { began, length, samples }], pace: None })
        })
    }

    fn schedule(&self, rate: u64) -> Schedule {
        Schedule {
            irregular: self.traffic == Some(Rhythm::Sparse),
            pause_ns: self.pause.map_or(0, |seconds| (seconds * 1e9) as u64),
            ..Schedule::new(rate, self.burst.unwrap_or(1) as u64, self.common.warm_up(), self.common.duration())
        }
    }
}

impl Benchmark for Latency {
    const NAME: &str = "latency";

    fn common(&self) -> &Common {
        &self.common
    }

    fn points(&self) -> Vec<Point> {
        let rates = if self.rate.is_empty() { vec![None] } else { self.rate.iter().copied().map(Some).collect() };
        self.common.size.iter().flat_map(|&size| rates.iter().map(move |&rate| Point { size, rate })).collect()
    }

    fn layout(&self) -> Result<Layout> {
        let alone = matches!(self.path, None | Some(LatencyPath::Loop | LatencyPath::Embedded));
        let mut layout = self.common.layout(self.shape.publishers, if alone { 0 } else { self.shape.consumers })?;
        if self.path == Some(LatencyPath::Relay) && self.common.cores.is_empty() {
            (layout.publishers, layout.consumers) = Default::default();
        }
        Ok(layout)
    }

    fn files(&self) -> Vec<(Format, &Option<PathBuf>)> {
        [self.common.files(), vec![(Format::Percentiles, &self.hgrm), (Format::Log, &self.hlog)]].concat()
    }

    fn measure(&self, Point { size, rate }: Point, layout: &Layout, target: &Target) -> Result<(Measured, Conditions)> {
        let echo_size = (self.path == Some(LatencyPath::Embedded)).then_some(size);
        let mut stage = self.common.stage(layout, target, echo_size)?;
        let Some(rate) = rate else { return self.ping_pong(size, layout, &stage.address) };
        let routes = match self.scenario {
            Some(Scenario::Feed) => Routes::feed(&stage.address.connect()?)?,
            None => self.shape.routes(&mut stage.address, target)?,
        };
        let run =
            OpenLoop { crowd: self.shape.crowd(routes, size, layout, &stage.address), schedule: self.schedule(rate) };
        if self.path == Some(LatencyPath::Oneway) { run.between_processes() } else { run.in_one_client() }
    }
}
