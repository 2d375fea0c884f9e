//! The entries that are stored as they came, so that an export has them.

use super::file::Object;
use super::policies::policy_in;
use crate::topology::stored::malformed;
use crate::topology::{Result, Topology};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The lists of a definitions file whose entries are kept as records.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    Vhosts,
    Users,
    Permissions,
    TopicPermissions,
    Parameters,
    GlobalParameters,
    Policies,
}

impl Section {
    pub fn name(self) -> &'static str {
        match self {
            Section::Vhosts => "vhosts",
            Section::Users => "users",
            Section::Permissions => "permissions",
            Section::TopicPermissions => "topic_permissions",
            Section::Parameters => "parameters",
            Section::GlobalParameters => "global_parameters",
            Section::Policies => "policies",
        }
    }

    /// The fields that RabbitMQ writes in such an entry.
    pub fn fields(self) -> &'static [&'static str] {
        match self {
            Section::Vhosts => &["name", "description", "tags", "metadata", "default_queue_type", "limits"],
            Section::Users => &["name", "password", "password_hash", "hashing_algorithm", "tags", "limits"],
            Section::Permissions => &["user", "vhost", "configure", "write", "read"],
            Section::TopicPermissions => &["user", "vhost", "exchange", "write", "read"],
            Section::Parameters => &["name", "vhost", "component", "value"],
            Section::GlobalParameters => &["name", "value"],
            Section::Policies => &["name", "vhost", "pattern", "apply-to", "priority", "definition"],
        }
    }
}

/// What tells one record from all others. Its JSON is part of the stored format.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub section: Section,
    vhost: Option<String>,
    names: Vec<String>,
}

impl Key {
    pub fn new(section: Section, vhost: Option<&str>, names: &[&str]) -> Key {
        Key { section, vhost: vhost.map(String::from), names: names.iter().map(|&name| name.into()).collect() }
    }

    pub fn is_in(&self, vhost: &str) -> bool {
        self.vhost.as_deref() == Some(vhost)
    }
}

#[derive(Clone, Default)]
pub struct Records(BTreeMap<Key, Object>);

impl Records {
    pub(super) fn get(&self, key: &Key) -> Option<&Object> {
        self.0.get(key)
    }

    /// Says whether this replaced a different record.
    pub(super) fn insert(&mut self, key: Key, mut record: Object) -> bool {
        record.sort_keys();
        record.values_mut().for_each(serde_json::Value::sort_all_objects);
        let differs = self.get(&key).is_some_and(|old| *old != record);
        self.0.insert(key, record);
        differs
    }

    pub(super) fn section(&self, section: Section) -> impl Iterator<Item = &Object> {
        self.0.iter().filter(move |(key, _)| key.section == section).map(|(_, record)| record)
    }

    /// A virtual host's name and whatever settings were imported for it.
    pub(super) fn vhost(&self, name: &str) -> Object {
        let record = self.get(&Key::new(Section::Vhosts, Some(name), &[])).cloned();
        record.unwrap_or_else(|| Object::from_iter([("name".into(), name.into())]))
    }

    /// Returns the keys of the records that it drops, as JSON.
    pub fn forget(&mut self, is_doomed: impl Fn(&Key) -> bool) -> Vec<Vec<u8>> {
        self.0.extract_if(.., |key, _| is_doomed(key)).map(|(key, _)| to_json(&key)).collect()
    }

    /// Each record that is new or different since `earlier`, after its key, as JSON.
    pub fn encode_changes(&self, earlier: &Records) -> Vec<(Vec<u8>, Vec<u8>)> {
        let changed = self.0.iter().filter(|&(key, record)| earlier.get(key) != Some(record));
        changed.map(|(key, record)| (to_json(key), to_json(record))).collect()
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("a JSON value can always be written")
}

impl Topology {
    /// Takes back a record from [`Records::encode_changes`], with any policy that it sets.
    pub(in crate::topology) fn restore_record(&mut self, key: &[u8], record: &[u8]) -> Result<()> {
        let key: Key = serde_json::from_slice(key).map_err(|_| malformed())?;
        let record = serde_json::from_slice(record).map_err(|_| malformed())?;
        if let (Some(vhost), Some(policy)) = (&key.vhost, policy_in(key.section, &record)?) {
            self.set_policy(self.vhost_id(vhost)?, policy)?;
        }
        self.records.insert(key, record);
        Ok(())
    }
}
