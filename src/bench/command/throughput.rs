//! `bench throughput`.

use super::Benchmark;
use super::flags::{Common, count, size};
use super::hardship::Hardship;
use super::shape::Shape;
use crate::bench::cores::{Layout, on_core};
use crate::bench::flood::Flood;
use crate::bench::machine::Conditions;
use crate::bench::peer::{Peer, Role};
use crate::bench::report::{Measured, Point};
use crate::bench::throughput::{self, Load};
use crate::bench::traffic::Traffic;
use crate::bench::workers;
use crate::cli::Target;
use anyhow::Result;
use clap::{ArgGroup, Parser};
use serde::Serialize;

#[derive(Parser, Serialize)]
#[command(group = ArgGroup::new("one_to_one").multiple(true).args(["batch", "persistent", "loan", "workers"])
.args(["mixed_sizes", "routes", "message_ids", "churn", "delete_bindings", "pauses"])
.conflicts_with_all(["publishers", "consumers", "definitions"]))]
pub struct Throughput {
    #[command(flatten)]
    #[serde(flatten)]
    common: Common,
    #[command(flatten)]
    #[serde(flatten)]
    shape: Shape,
    /// The number of messages that are committed together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1_000_000))]
    batch: usize,
    /// Publish persistent messages to durable queues under $TMPDIR, and wait for their confirms
    #[arg(long, conflicts_with = "exchange")]
    persistent: bool,
    /// The most persistent messages that are unconfirmed at a time
    #[arg(long, value_name = "N", default_value_t = 1000, requires = "persistent", value_parser = count(1..=100_000_000))]
    in_flight: usize,
    /// Send the persistent messages to queues that are not durable, and so do not store them
    #[arg(long, requires = "persistent")]
    transient: bool,
    /// Write each body into a loaned buffer, and read it there
    #[arg(long, conflicts_with_all = ["exchange", "batch", "persistent", "workers"])]
    loan: bool,
    /// Share one queue among this many processes, which acknowledge each message explicitly
    #[arg(long, value_name = "N", conflicts_with_all = ["exchange", "fanout"], value_parser = count(1..=100))]
    workers: Option<usize>,
    /// Have each message draw one of these sizes. Results give their mean
    #[arg(long, value_name = "B,B", value_delimiter = ',', value_parser = size, conflicts_with = "size")]
    mixed_sizes: Vec<usize>,
    /// Have this many prepared routes take turns. They lead to up to 8 queues, by a direct exchange or by --exchange
    #[arg(long, value_name = "N", conflicts_with_all = ["keys", "persistent", "loan", "workers"], value_parser = count(1..=100_000))]
    routes: Option<usize>,
    /// Give each message an id of its own, of 16 bytes
    #[arg(long, conflicts_with_all = ["persistent", "loan", "workers"])]
    message_ids: bool,
    #[command(flatten)]
    #[serde(flatten)]
    hardship: Hardship,
}

impl Benchmark for Throughput {
    const NAME: &str = "throughput";

    fn common(&self) -> &Common {
        &self.common
    }

    fn points(&self) -> Vec<Point> {
        if let Some(size) = self.mixed_sizes.iter().sum::<usize>().checked_div(self.mixed_sizes.len()) {
            return vec![Point { size, rate: None }];
        }
        self.common.size.iter().map(|&size| Point { size, rate: None }).collect()
    }

    fn layout(&self) -> Result<Layout> {
        self.common.layout(self.shape.publishers, self.workers.unwrap_or(self.shape.consumers))
    }

    fn measure(&self, point: Point, layout: &Layout, target: &Target) -> Result<(Measured, Conditions)> {
        let mut stage = self.common.stage(layout, target, None)?;
        let _idlers = self.hardship.start_idlers(&stage.address)?;
        if self.shape.needs_crowd() {
            let routes = self.shape.routes(&mut stage.address, target)?;
            let flood = Flood::new(self.common.warm_up(), self.common.duration());
            return flood.measure(&self.shape.crowd(routes, point.size, layout, &stage.address));
        }
        let traffic = Traffic { durable: !self.transient, ..self.shape.traffic() };
        let routes = self.routes.or((self.message_ids && traffic.exchange.is_none()).then_some(1));
        let load = Load {
            traffic: routes.map_or(traffic, |count| traffic.of_routes(count)),
            size: point.size,
            mixed_sizes: self.mixed_sizes.clone(),
            prepared: routes.is_some(),
            message_ids: self.message_ids,
            batch: self.batch,
            warm_up: self.common.warm_up(),
            duration: self.common.duration(),
            loan: self.loan,
            in_flight: self.persistent.then_some(self.in_flight),
            last_messages: self.workers.unwrap_or(1),
        };
        let connection = stage.address.connect()?;
        load.traffic.declare(&connection)?;
        let (mut workers, mut consumers) = (Vec::new(), Vec::new());
        for queue in load.traffic.queues() {
            for index in 0..self.workers.unwrap_or(0) {
                workers.push(Peer::start(&stage.address, layout.consumer(index), Role::Work { queue: queue.clone() })?);
            }
            consumers.extend(workers.is_empty().then(|| connection.consume(&queue)).transpose()?);
        }
        let watch = self.hardship.watch(&stage.address, &load)?;
        Conditions::around(layout, || {
            let mut publisher = Peer::start(&stage.address, layout.publisher(0), Role::Publish(load.clone()))?;
            if let Some(watch) = watch {
                let measured = watch.around(&connection, &load, |timeline| {
                    on_core(layout.consumer(0), || throughput::consume_timed(&mut consumers, timeline))
                })?;
                return publisher.hear().map(|()| measured);
            }
            let deliveries_per_s = match self.workers {
                None => on_core(layout.consumer(0), || throughput::consume(&mut consumers, self.loan))?,
                Some(_) => workers::rate(&Result::<Vec<_>>::from_iter(workers.iter_mut().map(Peer::hear))?)?,
            };
            publisher.hear().map(|()| Measured::Throughput { deliveries_per_s, further: Vec::new() })
        })
    }
}
