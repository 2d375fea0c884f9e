//! Further processes of this same program, which end with the one that started them.

use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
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

    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let written = self.child.stdin.as_mut().context("no pipe")?.write_all(format!("{line}\n").as_bytes());
        written.with_context(|| format!("process {} ended early", self.child.id()))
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
