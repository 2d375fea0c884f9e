//! A line on stderr for each run. Nothing is written while one is being timed.

use super::{Measured, Point};
use crate::cli::output;
use anyhow::Result;
use std::io::{self, IsTerminal, Write};

pub struct Progress {
    done: usize,
    total: usize,
}

impl Progress {
    pub fn new(total: usize) -> Progress {
        Progress { done: 0, total }
    }

    pub fn show<T>(&mut self, point: Point, run: impl FnOnce() -> Result<(Measured, T)>) -> Result<(Measured, T)> {
        self.done += 1;
        let label = format!("[{}/{}] {point}", self.done, self.total);
        let draw = |text: &str| drop(io::stderr().is_terminal().then(|| io::stderr().write_all(text.as_bytes())));
        // The cursor goes back, so that whatever comes next takes the line's place.
        draw(&format!("{label}: running\r"));
        let outcome = run();
        draw("\x1b[K");
        if let Some((measured, _)) = outcome.as_ref().ok().filter(|_| self.total > 1) {
            output::report(&label, measured.summary(point));
        }
        outcome
    }
}
