//! Further processes of this same program, which end with the one that started them.

use crate::daemon::Daemon;
use crate::settings::{Cores, Settings};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

/// A child that is told to end by its standard input closing, which also happens if its parent is killed.
pub struct Helper {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Helper {
    /// Runs this program with `arguments`, out of reach of the terminal's Ctrl-C so that it can tidy up.
    pub fn start(arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Result<Helper> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().context("cannot start a second process")?;
        Ok(Helper { output: BufReader::new(child.stdout.take().context("no pipe")?), child })
    }

    /// Its next line of output. It fails if the process has ended, having said why on stderr.
    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "process {} ended early", self.child.id());
        Ok(line.trim_end_matches('\n').into())
    }

    /// Waits for it to end by itself, and returns the rest of its output.
    pub fn finish(mut self) -> Result<String> {
        let mut output = String::new();
        self.output.read_to_string(&mut output)?;
        let status = self.child.wait()?;
        ensure!(status.success(), "process {} failed: {status}", self.child.id());
        Ok(output)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // This closes its standard input first.
        let _ = self.child.wait();
    }
}

/// A daemon of this run's own, in another process.
pub struct PrivateDaemon {
    pub socket: PathBuf,
    _process: Helper,
}

impl PrivateDaemon {
    /// Without `core`, its router takes the one that `ringway serve` would.
    pub fn start(core: Option<usize>) -> Result<PrivateDaemon> {
        let core = core.map(|core| core.to_string());
        let mut process = Helper::start(["bench", "daemon"].into_iter().chain(core.as_deref()))?;
        Ok(PrivateDaemon { socket: process.read_line()?.into(), _process: process })
    }

    /// The other side of `start`: default settings, in a temporary directory, until standard input closes.
    pub fn serve(core: Option<usize>) -> Result<()> {
        let directory = tempfile::Builder::new().prefix("ringway-").tempdir()?;
        let socket = directory.path().join("socket");
        let cores = core.map_or(Cores::Automatic, |core| Cores::Listed(vec![core]));
        let data_dir = Some(directory.path().join("data"));
        let daemon = Daemon::bind(Settings { socket: socket.clone(), data_dir, cores, ..Settings::default() })?;
        crate::cli::output::print(&format!("{}\n", socket.display()))?;
        let parent_gone = async {
            let _ = tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink())).await;
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(daemon.serve(parent_gone))?)
    }
}
