//! The flags for what goes on beside a throughput run, and the figures that they add.

use super::flags::count;
use crate::bench::churn::{Churn, Churned, Upset};
use crate::bench::idlers::Idlers;
use crate::bench::machine::now_ns;
use crate::bench::peer::{Peer, Role};
use crate::bench::report::Measured;
use crate::bench::stage::Address;
use crate::bench::throughput::Load;
use crate::bench::timeline::Timeline;
use crate::bench::traffic::Kind;
use anyhow::{Result, ensure};
use clap::Args;
use ringway_ipc::Connection;
use serde::Serialize;

/// No daemon answers this many calls a second, so it stands for `max`.
const MAX_CALLS_PER_S: u64 = 1_000_000_000;

fn calls_per_s(text: &str) -> Result<u64> {
    let rate = if text == "max" { MAX_CALLS_PER_S } else { text.parse().unwrap_or(0) };
    ensure!((1..=MAX_CALLS_PER_S).contains(&rate), "it must be `max`, or a number from 1 to {MAX_CALLS_PER_S}");
    Ok(rate)
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Beside the traffic")]
pub struct Hardship {
    /// Further publishers, which have each sent one message
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=4000))]
    idle_publishers: usize,
    /// Further consumers, which each wait on a queue of their own
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = count(0..=4000))]
    idle_consumers: usize,
    /// Bind and unbind on the busy exchange, one call at a time, at this many calls a second
    #[arg(long, value_name = "N|max", requires = "exchange", value_parser = calls_per_s)]
    churn: Option<u64>,
    /// Delete a queue that has this many bindings to the busy exchange, as the measured time begins
    #[arg(long, value_name = "N", requires = "exchange", conflicts_with = "churn", value_parser = count(1..=5_000_000))]
    delete_bindings: Option<usize>,
    /// Report the routers' longest pause and the consumer's longest gap, as the two flags above do
    #[arg(long, conflicts_with_all = ["workers", "loan"])]
    pauses: bool,
}

impl Hardship {
    /// They last as long as the result.
    pub fn start_idlers(&self, address: &Address) -> Result<Option<Peer>> {
        let idlers = Idlers { publishers: self.idle_publishers, consumers: self.idle_consumers };
        (idlers.publishers + idlers.consumers > 0).then(|| Peer::start(address, None, Role::Idle(idlers))).transpose()
    }

    /// `None` if there are no further figures to report.
    pub fn watch(&self, address: &Address, load: &Load) -> Result<Option<Watch>> {
        let rebind = self.churn.map(|calls_per_s| Upset::Rebind { calls_per_s });
        let Some(upset) = rebind.or(self.delete_bindings.map(|bindings| Upset::Delete { bindings })) else {
            return Ok(self.pauses.then_some(Watch { churner: None }));
        };
        ensure!(
            !matches!(load.traffic.exchange, Some(Kind::Fanout)),
            "every binding of a fanout exchange would get the messages: choose another --exchange"
        );
        let churn = Churn { upset, traffic: load.traffic, warm_up: load.warm_up, duration: load.duration };
        Ok(Some(Watch { churner: Some(Peer::start(address, None, Role::Churn(churn))?) }))
    }
}

pub struct Watch {
    churner: Option<Peer>,
}

impl Watch {
    /// Runs `consume`, for a publisher that has just begun its warm-up.
    pub fn around(
        mut self,
        connection: &Connection,
        load: &Load,
        consume: impl FnOnce(&mut Timeline) -> Result<f64>,
    ) -> Result<Measured> {
        // Recent pauses count from here.
        connection.routers()?;
        let origin_ns = now_ns();
        self.churner.iter_mut().try_for_each(|churner| churner.tell(&origin_ns))?;
        let mut timeline = Timeline::measuring_from(origin_ns + load.warm_up.as_nanos() as u64);
        let deliveries_per_s = consume(&mut timeline)?;
        let mut further = match self.churner.as_mut().map(Peer::hear).transpose()? {
            None => Vec::new(),
            Some(Churned::Rebound { calls_per_s, p50_ns }) => {
                vec![("binds_per_s", calls_per_s), ("bind_p50_ns", p50_ns as f64)]
            }
            Some(Churned::Deleted { during_ns }) => {
                let rate = timeline.rate(&during_ns).map(|rate| ("deliveries_per_s_in_delete", rate));
                [("delete_ns", (during_ns.end - during_ns.start) as f64)].into_iter().chain(rate).collect()
            }
        };
        let pause = connection.routers()?.iter().map(|router| router.recent_pause).max().unwrap_or_default();
        further.push(("router_pause_ns", pause.as_nanos() as f64));
        further.push(("consumer_gap_ns", timeline.longest_gap_ns as f64));
        Ok(Measured::Throughput { deliveries_per_s, further })
    }
}
