//! The flags that throughput and latency share.

use crate::bench::cores::{Cast, Layout};
use crate::bench::payload;
use crate::bench::report::Format;
use crate::bench::stage::{Routers, Stage, Wait};
use crate::cli::{PagingFlags, Target, values};
use crate::settings::{Cores, Limits, MAX_ROUTERS};
use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub fn number(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.with_context(|| format!("it must be a number from {} to {}", range.start(), range.end()))
    }
}

pub fn size(text: &str) -> Result<usize> {
    let (bytes, most) = (values::size(text)?.as_u64() as usize, Limits::default().max_message_bytes);
    ensure!((payload::MIN_BYTES..=most).contains(&bytes), "it must be from {} to {most} bytes", payload::MIN_BYTES);
    Ok(bytes)
}

#[derive(Args, Serialize)]
pub struct Common {
    /// Bytes in each message's body. A list, such as 32,1KiB,1MiB, is a sweep
    #[arg(long, value_name = "B", default_value = "32", value_delimiter = ',', value_parser = size)]
    #[serde(skip)]
    pub size: Vec<usize>,
    /// How long to measure in each run
    #[arg(long, value_name = "S", default_value_t = 2.0, value_parser = number(0.001..=1e6))]
    pub seconds: f64,
    /// How long to run before that [default: a quarter of --seconds]
    #[arg(long, value_name = "S", value_parser = number(0.0..=1e6))]
    warmup: Option<f64>,
    /// The runs of each case, each with new processes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=1000))]
    pub repeat: usize,
    /// The cores of the publishers, the consumers and the routers: each a core, a range or `none` [default: the highest allowed ones]
    #[arg(long, value_name = "P,C,R", value_delimiter = ',', value_parser = values::cores, help_heading = "Daemon and cores")]
    #[serde(skip)]
    pub cores: Vec<Cores>,
    /// The number of router threads
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=MAX_ROUTERS as u64), help_heading = "Daemon and cores")]
    pub routers: usize,
    /// How routers and clients wait
    #[arg(long, value_name = "HOW", default_value = "adaptive", help_heading = "Daemon and cores")]
    pub wait: Wait,
    #[command(flatten)]
    #[serde(flatten)]
    paging: PagingFlags,
    /// Measure the daemon that is running at --socket, in a temporary virtual host
    #[arg(long, conflicts_with = "routers", help_heading = "Daemon and cores")]
    pub existing: bool,
    /// Print the result as JSON
    #[arg(long, help_heading = "Output")]
    #[serde(skip)]
    pub json: bool,
    /// Write that JSON to a file, with the machine and the warnings, for `bench compare`
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    save: Option<PathBuf>,
    /// Write a report with plots, as one self-contained page
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    #[serde(skip)]
    html: Option<PathBuf>,
}

impl Common {
    pub fn files(&self) -> Vec<(Format, &Option<PathBuf>)> {
        vec![(Format::Saved, &self.save), (Format::Html, &self.html)]
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    pub fn warm_up(&self) -> Duration {
        self.warmup.map_or(payload::warm_up(self.duration()), Duration::from_secs_f64)
    }

    pub fn layout(&self, publishers: usize, consumers: usize) -> Result<Layout> {
        Layout::new(&self.cores, Cast { publishers, consumers, routers: self.routers })
    }

    pub fn stage(&self, layout: &Layout, target: &Target, echo_size: Option<usize>) -> Result<Stage> {
        if self.existing {
            return Stage::within(target.socket(), self.wait, self.paging);
        }
        Stage::private(
            &Routers {
                count: Some(self.routers),
                cores: Some(layout.routers.clone()),
                wait: self.wait,
                paging: self.paging,
            },
            echo_size,
        )
    }
}
