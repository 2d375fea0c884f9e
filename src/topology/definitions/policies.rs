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
        let (name, pattern) = (file::required(&entry, "name")?, file::required(&entry, "pattern")?);
        let subject = format!("policy {name:?}{place}");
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
            let feature = match key {
                _ if key.starts_with("ha-") => " (mirroring)",
                _ if key.starts_with("federation-") => " (federation)",
                _ => "",
            };
            self.warnings.add(&format!("policy key {key:?}{feature} is kept but not enforced"), subject.clone());
        }
        self.draft.set_policy(vhost, name, policy)?;
        self.new_policies.insert(vhost);
        self.keep(Key::new(Section::Policies, Some(&vhost_name), &[name]), entry, subject);
        Ok(())
    }

    /// Warnings leave the value out, as its URIs may hold passwords.
    pub fn parameter(&mut self, mut entry: Object) -> Result<()> {
        let vhost = self.fill_vhost(&mut entry)?;
        let (_, place) = self.enter_vhost(Some(&vhost))?;
        let (component, name) = (file::required(&entry, "component")?, file::required(&entry, "name")?);
        let key = Key::new(Section::Parameters, Some(&vhost), &[component, name]);
        let subject = format!("parameter {name:?}{place}");
        let problem = match component {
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
