//! Imports users and their permissions. No message shows a password or a hash.

use super::file::{self, Object};
use super::import::Import;
use super::records::{Key, Section};
use crate::topology::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

/// RabbitMQ's password hashes, by their length with the four bytes of salt.
const ALGORITHMS: [(usize, &str); 3] = [
    (20, "rabbit_password_hashing_md5"),
    (36, "rabbit_password_hashing_sha256"),
    (68, "rabbit_password_hashing_sha512"),
];

const NOT_ENFORCED: &str = "are kept but not enforced (the socket's mode decides who may connect)";

impl Import<'_> {
    pub fn user(&mut self, mut entry: Object) -> Result<()> {
        let name = file::required(&entry, "name")?;
        let (key, subject) = (Key::new(Section::Users, None, &[name]), format!("user {name:?}"));
        self.warnings.add(&format!("users {NOT_ENFORCED}"), subject.clone());
        if file::optional(&entry, "password")?.is_none() {
            self.check_password_hash(&mut entry, &subject)?;
        } else if entry.shift_remove("password_hash").is_some() {
            self.warnings.add("skipped the password hash, as RabbitMQ refuses one beside a password", subject.clone());
        }
        // RabbitMQ refuses a user without this field.
        entry.entry("tags").or_insert(Json::Array(Vec::new()));
        self.keep(key, entry, subject);
        Ok(())
    }

    fn check_password_hash(&mut self, entry: &mut Object, subject: &str) -> Result<()> {
        let hash = BASE64_STANDARD.decode(file::optional(entry, "password_hash")?.unwrap_or("")).unwrap_or_default();
        match ALGORITHMS.iter().find(|(length, _)| *length == hash.len()) {
            // Old files leave the algorithm to their version number, which an export does not have.
            Some(&(_, algorithm)) => _ = entry.entry("hashing_algorithm").or_insert(algorithm.into()),
            None if hash.is_empty() => {
                // RabbitMQ refuses a whole file for one hash that is not base64.
                entry.insert("password_hash".into(), "".into());
                let problem = "unusable password hash (empty or not base64), so the user is kept without a password";
                self.warnings.add(problem, subject.into());
            }
            None => self.warnings.add("unusable password hash (not salted MD5, SHA-256 or SHA-512)", subject.into()),
        }
        Ok(())
    }

    pub fn permission(&mut self, entry: Object) -> Result<()> {
        self.grant(Section::Permissions, entry, "configure")
    }

    pub fn topic_permission(&mut self, entry: Object) -> Result<()> {
        self.grant(Section::TopicPermissions, entry, "exchange")
    }

    /// Both kinds have `read`, `write` and one field of their own.
    fn grant(&mut self, section: Section, mut entry: Object, own_field: &str) -> Result<()> {
        let vhost = self.fill_vhost(&mut entry)?;
        for field in ["read", "write", own_field] {
            file::required(&entry, field)?;
        }
        let (user, exchange) = (file::required(&entry, "user")?, file::optional(&entry, "exchange")?);
        let subject = format!("{} of {user:?}{}", section.name(), self.place(&vhost));
        if self.draft.records.get(&Key::new(Section::Users, None, &[user])).is_none() {
            self.warnings.add_line("skipped, as the user is not declared", subject);
        } else if self.draft.vhost_id(&vhost).is_err() {
            self.warnings.add_line("skipped, as the virtual host is not declared", subject);
        } else {
            self.warnings.add(&format!("permissions {NOT_ENFORCED}"), subject.clone());
            self.keep(Key::new(section, Some(&vhost), &[user, exchange.unwrap_or("")]), entry, subject);
        }
        Ok(())
    }
}
