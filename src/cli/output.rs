//! Writing to stdout and stderr. Nothing here panics when a stream is closed, and users' text never
//! reaches a terminal as control characters.

use anyhow::{Context, Result};
use std::fmt::{Display, Write as _};
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use unicode_width::UnicodeWidthStr;

/// Whoever read stdout has had enough, as `head` does. The command ends without a word.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
pub struct ReaderGone;

/// Standard output with no buffer: once a write returns, the operating system has the bytes.
pub struct Stdout(File);

impl Stdout {
    pub fn open() -> Result<Stdout> {
        Ok(Stdout(io::stdout().as_fd().try_clone_to_owned().context("cannot use stdout")?.into()))
    }

    pub fn is_terminal(&self) -> bool {
        self.0.is_terminal()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self.0.write_all(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
            outcome => outcome.context("cannot write to stdout"),
        }
    }
}

/// Prints `text` on stdout, line by line, with control characters escaped.
pub fn print(text: &str) -> Result<()> {
    let escaped = String::from_iter(text.lines().map(|line| escape(line) + "\n"));
    Stdout::open()?.write(escaped.as_bytes())
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    print(&format!("{value:#}"))
}

pub fn warn(message: impl Display) {
    report("warning", message);
}

/// Writes one line to stderr, if there still is one.
pub fn report(label: &str, message: impl Display) {
    let _ = io::stderr().write_all(format!("{label}: {}\n", escape(&message.to_string())).as_bytes());
}

/// Spells out the characters that move the cursor or reorder text. The escapes are JSON's, so a line
/// of JSON keeps its meaning.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                let _ = write!(escaped, "\\u{:04x}", u32::from(character));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

/// `1 queue`, `2 queues`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lays out rows, the first being the headings, in columns that line up on a terminal.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows = Vec::from_iter(rows.into_iter().map(|row| Vec::from_iter(row.iter().map(|cell| escape(cell)))));
    let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
    for row in &rows {
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.width().max(*width));
    }
    let mut text = String::new();
    for row in &rows {
        let mut padding = 0;
        for (cell, width) in row.iter().zip(&widths) {
            if !cell.is_empty() {
                text.extend(std::iter::repeat_n(' ', std::mem::take(&mut padding)));
                text.push_str(cell);
            }
            padding += width - cell.width() + 2;
        }
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width() {
        let rows = [["NAME", "N", "NOTE"], ["注文", "1", ""], ["a\tb", "", "x"]];
        let text = table(rows.map(|row| row.map(String::from).to_vec()));
        assert_eq!(text, "NAME  N  NOTE\n注文  1\na\\tb     x\n");
    }

    #[test]
    fn escaping_a_line_of_json_keeps_its_meaning() {
        let text = "\x1b[2J\u{9b}\x7f\u{202e}é\n";
        let escaped = escape(&serde_json::to_string(text).unwrap());
        assert_eq!(escaped, r#""\u001b[2J\u009b\u007f\u202eé\n""#);
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), text);
    }
}
