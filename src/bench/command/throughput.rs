//! `bench throughput`.

use super::Benchmark;
use super::flags::{Common, count};
use super::shape::Shape;
use crate::bench::cores::{Layout, on_core};
use crate::bench::flood::Flood;
use crate::bench::machine::Conditions;
use crate::bench::peer::{Peer, Role};
use crate::bench::report::{Measured, Point};
use crate::bench::throughput::{self, Load};
use crate::bench::workers;
use crate::cli::Target;
use anyhow::Result;
use clap::{ArgGroup, Parser};
use serde::Serialize;

#[derive(Parser, Serialize)]
#[command(group = ArgGroup::new("one_to_one").multiple(true).args(["batch", "persistent", "loan", "workers"])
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
    /// Write each body into a loaned buffer, and read it there
    #[arg(long, conflicts_with_all = ["exchange", "batch", "persistent", "workers"])]
    loan: bool,
    /// Share one queue among this many processes, which acknowledge each message explicitly
    #[arg(long, value_name = "N", conflicts_with_all = ["exchange", "fanout"], value_parser = count(1..=100))]
    workers: Option<usize>,
}

impl Benchmark for Throughput {
    const NAME: &str = "throughput";

    fn common(&self) -> &Common {
        &self.common
    }

    fn points(&self) -> Vec<Point> {
        self.common.size.iter().map(|&size| Point { size, rate: None }).collect()
    }

    fn layout(&self) -> Result<Layout> {
        self.common.layout(self.shape.publishers, self.workers.unwrap_or(self.shape.consumers))
    }

    fn measure(&self, point: Point, layout: &Layout, target: &Target) -> Result<(Measured, Conditions)> {
        let mut stage = self.common.stage(layout, target, None)?;
        if self.shape.needs_crowd() {
            let routes = self.shape.routes(&mut stage.address, target)?;
            let flood = Flood::new(self.common.warm_up(), self.common.duration());
            return flood.measure(&self.shape.crowd(routes, point.size, layout, &stage.address));
        }
        let load = Load {
            traffic: self.shape.traffic(),
            size: point.size,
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
        Conditions::around(layout, || {
            let mut publisher = Peer::start(&stage.address, layout.publisher(0), Role::Publish(load))?;
            let deliveries_per_s = match self.workers {
                None => on_core(layout.consumer(0), || throughput::consume(&mut consumers, self.loan))?,
                Some(_) => workers::rate(&Result::<Vec<_>>::from_iter(workers.iter_mut().map(Peer::hear))?)?,
            };
            publisher.hear().map(|()| Measured::Throughput { deliveries_per_s })
        })
    }
}
