//! Imports policies and runtime parameters.

use super::file::{self, Object};
use super::import::{Import, VHOST_LIMITS};
use super::records::{Key, Section};
use crate::topology::Result;
use crate::topology::arguments::ALTERNATE_EXCHANGE;
use crate::topology::policies::Policy;
use ringway_ipc::{Limit, Refusal};
use serde_json::Value as Json;

impl Import<'_> {
    pub fn policy(&mut self, mut entry: Object) -> Result<()> {
        let vhost_name = self.fill_vhost(&mut entry)?;
        let (vhost, place) = self.enter_vhost(Some(&vhost_name))?;
        let subject = format!("policy {:?}{place}", file::required(&entry, "name")?);
        if !self.strip_mirroring(&mut entry, &subject) {
            return Ok(());
        }
        let (name, pattern) = (file::required(&entry, "name")?, file::required(&entry, "pattern")?);
        let priority = entry.get("priority").map_or(Some(0), Json::as_i64);
        let priority = priority.ok_or_else(|| Refusal::Invalid("\"priority\" must be a whole number".into()))?;
        let definition = entry.get("definition").and_then(Json::as_object);
        let definition = definition.ok_or_else(|| Refusal::Invalid("\"definition\" must be an object".into()))?;
        let alternate = file::optional(definition, ALTERNATE_EXCHANGE)?;
        alternate.map(Limit::check_name).transpose()?;

        let policy = match file::optional(&entry, "apply-to")?.unwrap_or("all") {
            "all" | "exchanges" => Some(Policy::new(pattern, priority, alternate)?),
            "queues" | "classic_queues" | "quorum_queues" | "streams" => None,
            other => {
                return Err(Refusal::Invalid(format!(
                    "unknown apply-to {other:?}: use all, exchanges, queues, classic_queues, quorum_queues or streams"
                )));
            }
        };
        for key in definition.keys().filter(|&key| key != ALTERNATE_EXCHANGE || policy.is_none()) {
            self.warnings.add(&format!("policy key {key:?} is kept but not enforced"), subject.clone());
        }
        self.draft.set_policy(vhost, name, policy)?;
        self.new_policies.insert(vhost);
        self.keep(Key::new(Section::Policies, Some(&vhost_name), &[name]), entry, subject);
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
        let (_, place) = self.enter_vhost(Some(&vhost))?;
        let (component, name) = (file::required(&entry, "component")?.to_owned(), file::required(&entry, "name")?);
        let key = Key::new(Section::Parameters, Some(&vhost), &[&component, name]);
        let subject = format!("parameter {name:?}{place}");
        if component == "operator_policy"
            && let Some(Json::Object(policy)) = entry.get_mut("value")
            && !self.strip_mirroring(policy, &subject)
        {
            return Ok(());
        }
        let problem = match component.as_str() {
            "federation-upstream" | "federation-upstream-set" => "federation is kept but not run",
            "shovel" => "shovels are kept but not run",
            "operator_policy" => "operator policies are kept but not enforced",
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
