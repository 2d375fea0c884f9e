//! A process that changes the busy exchange's bindings while the traffic runs. No message matches any of them.

use super::machine::now_ns;
use super::samples;
use super::traffic::Traffic;
use anyhow::{Result, ensure};
use ringway_ipc::Connection;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Duration;

const QUEUE: &str = "bench-churn";
/// A binding goes once this many later ones have come.
const LIFETIME: usize = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Upset {
    /// Binds and unbinds by turns, with at most this many calls a second.
    Rebind { calls_per_s: u64 },
    /// Deletes a queue that has this many bindings, when the warm-up ends.
    Delete { bindings: usize },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Churn {
    pub upset: Upset,
    pub traffic: Traffic,
    pub warm_up: Duration,
    pub duration: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Churned {
    Rebound { calls_per_s: f64, p50_ns: u64 },
    Deleted { during_ns: Range<u64> },
}

impl Churn {
    /// Gets ready, and learns from `origin_ns` when the warm-up began.
    pub fn run(self, connection: &Connection, origin_ns: impl FnOnce() -> Result<u64>) -> Result<Churned> {
        connection.declare_queue(QUEUE)?;
        let bindings = if let Upset::Delete { bindings } = self.upset { bindings } else { LIFETIME };
        for nth in 0..bindings {
            connection.bind(self.traffic.spare_binding(nth, QUEUE)?)?;
        }
        let origin_ns = origin_ns()?;
        let start_ns = origin_ns + self.warm_up.as_nanos() as u64;
        let measured_ns = start_ns..start_ns + self.duration.as_nanos() as u64;
        if let Upset::Rebind { calls_per_s } = self.upset {
            let churned = self.rebind(connection, calls_per_s, origin_ns, measured_ns)?;
            return delete(connection).map(|_| churned);
        }
        sleep_until(start_ns);
        delete(connection)
    }

    fn rebind(self, connection: &Connection, rate: u64, origin_ns: u64, measured_ns: Range<u64>) -> Result<Churned> {
        let (mut times, mut ended_ns) = (samples::histogram(), origin_ns);
        for call in 0usize.. {
            let binds = call % 2 == 0;
            let binding = self.traffic.spare_binding(call / 2 + if binds { LIFETIME } else { 0 }, QUEUE)?;
            sleep_until(origin_ns + (call as f64 * 1e9 / rate as f64) as u64);
            let began_ns = now_ns();
            if began_ns >= measured_ns.end && !times.is_empty() {
                break;
            }
            match binds {
                true => connection.bind(binding)?,
                false => ensure!(connection.unbind(binding)?, "a binding was lost"),
            }
            ended_ns = now_ns();
            if began_ns >= measured_ns.start {
                times.saturating_record(ended_ns - began_ns);
            }
        }
        let calls_per_s = times.len() as f64 * 1e9 / (ended_ns.max(measured_ns.end) - measured_ns.start) as f64;
        Ok(Churned::Rebound { calls_per_s, p50_ns: times.value_at_quantile(0.5) })
    }
}

fn delete(connection: &Connection) -> Result<Churned> {
    let began_ns = now_ns();
    ensure!(connection.delete_queue(QUEUE)? == 0, "a message reached a queue that it does not match");
    Ok(Churned::Deleted { during_ns: began_ns..now_ns() })
}

fn sleep_until(due_ns: u64) {
    if let Some(left_ns @ 1..) = due_ns.checked_sub(now_ns()) {
        std::thread::sleep(Duration::from_nanos(left_ns));
    }
}
