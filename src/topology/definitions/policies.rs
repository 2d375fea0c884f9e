//! Imports policies and runtime parameters.

use super::file::{self, Object};
use super::import::{Import, VHOST_LIMITS};
use super::records::{Key, Section};
use crate::topology::policies::{Policy, PolicyText, Tier};
use crate::topology::{Result, Topology, VhostId};
use ringway_ipc::Refusal;
use serde_json::Value as Json;

const OPERATOR_POLICY: &str = "operator_policy";

/// The policy that a record sets, if it is a policy or the parameter of an operator policy.
pub fn policy_in(section: Section, record: &Object) -> Result<Option<Policy>> {
    let (tier, fields) = match section {
        Section::Policies => (Tier::Ordinary, record),
        Section::Parameters if file::required(record, "component")? == OPERATOR_POLICY => {
            (Tier::Operator, object(record, "value")?)
        }
        _ => return Ok(None),
    };
    let priority = fields.get("priority").map_or(Some(0), Json::as_i64);
    let text = PolicyText {
        name: file::required(record, "name")?,
        pattern: file::required(fields, "pattern")?,
        priority: priority.ok_or_else(|| Refusal::Invalid("\"priority\" must be a whole number".into()))?,
        apply_to: file::optional(fields, "apply-to")?.unwrap_or("all"),
        definition: object(fields, "definition")?,
    };
    Policy::new(tier, text).map(Some)
}

fn object<'a>(entry: &'a Object, field: &str) -> Result<&'a Object> {
    entry.get(field).and_then(Json::as_object).ok_or_else(|| Refusal::Invalid(format!("{field:?} must be an object")))
}

impl Topology {
    /// Deletes a policy or an `operator` policy, and matches what it covered afresh. Returns whether there was one.
    pub fn delete_policy(&mut self, vhost: VhostId, name: &str, operator: bool) -> Result<bool> {
        let place = Some(&*self.vhost(vhost).name);
        let (tier, key) = match operator {
            false => (Tier::Ordinary, Key::new(Section::Policies, place, &[name])),
            true => (Tier::Operator, Key::new(Section::Parameters, place, &[OPERATOR_POLICY, name])),
        };
        if self.records.get(&key).is_none() {
            return Ok(false);
        }
        let mut draft = self.clone();
        draft.vhost_mut(vhost).policies[tier as usize].remove(name);
        draft.apply_policies(vhost)?;
        draft.forget_records(|candidate| *candidate == key);
        *self = draft;
        Ok(true)
    }
}

impl Import<'_> {
    pub fn policy(&mut self, mut entry: Object) -> Result<()> {
        let vhost_name = self.fill_vhost(&mut entry)?;
        let (vhost, place) = self.enter_vhost(Some(&vhost_name))?;
        let subject = format!("policy {:?}{place}", file::required(&entry, "name")?);
        if !self.strip_mirroring(&mut entry, &subject) {
            return Ok(());
        }
        let key = Key::new(Section::Policies, Some(&vhost_name), &[file::required(&entry, "name")?]);
        self.keep_and_enforce(vhost, key, entry, subject)
    }

    /// Keeps a record, and puts any policy in it into effect.
    fn keep_and_enforce(&mut self, vhost: VhostId, key: Key, record: Object, subject: String) -> Result<()> {
        if let Some(policy) = policy_in(key.section, &record)? {
            for key in &policy.unenforced {
                self.warnings.add(&format!("policy key {key:?} is kept but not enforced"), subject.clone());
            }
            self.draft.set_policy(vhost, policy)?;
            self.new_policies.insert(vhost);
        }
        self.keep(key, record, subject);
        Ok(())
    }

    /// RabbitMQ 4 refuses a whole file for one `ha-` key or one empty policy. Says whether any key is left.
    fn strip_mirroring(&mut self, policy: &mut Object, subject: &str) -> bool {
        let Some(Json::Object(definition)) = policy.get_mut("definition") else { return true };
        if definition.keys().any(|key| key.starts_with("ha-")) {
            self.warnings.add("skipped the mirroring keys (ha-*), which RabbitMQ 4 also lacks", subject.into());
            definition.retain(|key, _| !key.starts_with("ha-"));
        }
        if definition.is_empty() {
            self.warnings.add_line("skipped, as it has no keys left", subject.into());
        }
        !definition.is_empty()
    }

    /// Warnings leave the value out, as its URIs may hold passwords.
    pub fn parameter(&mut self, mut entry: Object) -> Result<()> {
        let vhost = self.fill_vhost(&mut entry)?;
        let (id, place) = self.enter_vhost(Some(&vhost))?;
        let (component, name) = (file::required(&entry, "component")?.to_owned(), file::required(&entry, "name")?);
        let key = Key::new(Section::Parameters, Some(&vhost), &[&component, name]);
        if component == OPERATOR_POLICY {
            let subject = format!("operator policy {name:?}{place}");
            if let Some(Json::Object(policy)) = entry.get_mut("value")
                && !self.strip_mirroring(policy, &subject)
            {
                return Ok(());
            }
            return self.keep_and_enforce(id, key, entry, subject);
        }
        let subject = format!("parameter {name:?}{place}");
        let problem = match component.as_str() {
            "federation-upstream" | "federation-upstream-set" => "federation is kept but not run",
            "shovel" => "shovels are kept but not run",
            "vhost-limits" => VHOST_LIMITS,
            other => &format!("parameters of {other:?} are kept but not enforced"),
        };
        self.warnings.add(problem, subject.clone());
        self.keep(key, entry, subject);
        Ok(())
    }

    pub fn global_parameter(&mut self, entry: Object) -> Result<()> {
        let name = file::required(&entry, "name")?;
        let subject = format!("global parameter {name:?}");
        // These only label the server that wrote the file.
        if !matches!(name, "cluster_name" | "cluster_tags" | "internal_cluster_id") {
            self.warnings.add("global parameters are kept but not enforced", subject.clone());
        }
        self.keep(Key::new(Section::GlobalParameters, None, &[name]), entry, subject);
        Ok(())
    }
}
