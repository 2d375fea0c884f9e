//! RabbitMQ's definitions files.

mod export;
mod file;
mod import;
mod policies;
mod records;
#[cfg(test)]
mod tests;
mod users;
mod warnings;

pub(super) use records::{Key as RecordKey, Records};

use super::{Result, Topology};
use ringway_ipc::{ImportReport, Refusal};

impl Topology {
    /// Adds what a definitions file declares: all of it, or nothing.
    ///
    /// Entries that name no virtual host go to `default_vhost`. With `strict`, a warning refuses the file.
    pub fn import(&mut self, json: &str, default_vhost: &str, strict: bool) -> Result<ImportReport> {
        let text = json.trim_start_matches('\u{feff}');
        let file = file::File::parse(text)?;
        let mut draft = self.clone();
        let report = import::Import::new(&mut draft, text, default_vhost).run(file)?;
        if strict && !report.warnings.is_empty() {
            return Err(Refusal::Invalid(format!(
                "a strict import allows no warnings: fix these, or import without --strict\n  {}",
                report.warnings.join("\n  ")
            )));
        }
        draft.store_records(&self.records);
        *self = draft;
        Ok(report)
    }
}
