//! `import` and `export`, and the reading of definitions files.

use super::Target;
use super::output::{counted, print, warn};
use anyhow::{Context, Result, ensure};
use clap::Args;
use ringway_ipc::ImportReport;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

#[derive(Args)]
#[command(after_help = "Entries that name no virtual host go to --vhost. On an error, nothing is added.

Examples:
  ringway import definitions.json
  rabbitmqctl export_definitions - | ringway import -")]
pub struct Import {
    /// The definitions, or - for stdin
    file: PathBuf,
    /// Refuse the file if any of it would be skipped or not enforced
    #[arg(long)]
    strict: bool,
}

impl Import {
    pub fn run(self, target: &Target) -> Result<()> {
        let connection = target.connect_to_root()?;
        let json = read(&self.file, connection.max_request_bytes())?;
        let report = connection.import(json, &target.vhost, self.strict).with_context(|| cannot_import(&self.file))?;
        report.warnings.iter().for_each(warn);
        print(&summary(&report))
    }
}

pub fn export(target: &Target) -> Result<()> {
    print(&target.connect_to_root()?.export()?)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// What an error about the definitions in `path` starts with.
pub fn cannot_import(path: &Path) -> String {
    if is_stdin(path) { "cannot import stdin".into() } else { format!("cannot import {path:?}") }
}

pub fn read(path: &Path, max_bytes: usize) -> Result<String> {
    let read = || {
        let input: Box<dyn Read> = if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        input.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() <= max_bytes,
            "it is over the limit of {max_bytes} bytes: split it, or raise --max-request-bytes of `ringway serve`"
        );
        String::from_utf8(bytes).context("it must be saved as UTF-8")
    };
    read().with_context(|| cannot_import(path))
}

pub fn summary(report: &ImportReport) -> String {
    let (exchanges, queues) = (counted(report.exchanges, "exchange"), counted(report.queues, "queue"));
    format!("imported {exchanges}, {queues} and {}", counted(report.bindings, "binding"))
}
