//! The commands: their flags, and the series of runs that those ask for.

mod compare;
mod flags;
mod hardship;
mod latency;
mod shape;
mod throughput;

pub use compare::Compare;
pub use latency::Latency;
pub use throughput::Throughput;

use super::cores::Layout;
use super::machine::Conditions;
use super::report::{Case, Format, Measured, Point, Progress, Report};
use crate::cli::{Target, output};
use anyhow::Result;
use flags::Common;
use serde::Serialize;
use std::path::PathBuf;

/// What throughput and latency share.
#[allow(private_interfaces, reason = "other modules only run a benchmark")]
pub(crate) trait Benchmark: Serialize {
    const NAME: &str;

    fn common(&self) -> &Common;
    /// The cases of the sweep: one at least.
    fn points(&self) -> Vec<Point>;
    fn layout(&self) -> Result<Layout>;
    /// One run, with processes of its own.
    fn measure(&self, point: Point, layout: &Layout, target: &Target) -> Result<(Measured, Conditions)>;

    /// The files that can be asked for.
    fn files(&self) -> Vec<(Format, &Option<PathBuf>)> {
        self.common().files()
    }

    /// Runs the first case once, and gives the result in a line.
    fn summary(&self, target: &Target) -> Result<String> {
        let point = self.points()[0];
        Ok(self.measure(point, &self.layout()?, target)?.0.summary(point))
    }

    /// Runs every case, and reports.
    fn run(&self, target: &Target) -> Result<()> {
        let (common, layout) = (self.common(), self.layout()?);
        let files =
            Vec::from_iter(self.files().into_iter().filter_map(|(format, path)| Some((format, path.as_ref()?))));
        files.iter().try_for_each(|(_, path)| super::report::check_writable(path))?;
        if target.socket.is_some() && !common.existing {
            output::warn("this measures a private daemon: add --existing to measure the one at --socket");
        }
        let mut cases = Vec::<Case>::new();
        for point in self.points() {
            if cases.iter().all(|case| case.point != point) {
                cases.push(Case { point, runs: Vec::new() });
            }
        }
        let mut progress = Progress::new(cases.len() * common.repeat);
        // The cases take turns, so that a change in the machine falls on them all.
        for _ in 0..common.repeat {
            for case in &mut cases {
                case.runs.push(progress.show(case.point, || self.measure(case.point, &layout, target))?);
            }
        }
        let mut options = serde_json::to_value(self)?;
        options["cores"] = layout.to_json();
        let report = Report::new(Self::NAME, options, cases);
        // A failure to write one loses none of the others.
        let mut outcomes = Vec::from_iter(files.into_iter().map(|(format, path)| report.write(format, path)));
        outcomes.push(if common.json {
            output::print_json(&report.to_json())
        } else {
            output::print(&report.to_text())
        });
        report.warnings.iter().for_each(output::warn);
        outcomes.into_iter().collect()
    }
}
