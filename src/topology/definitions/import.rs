//! Applies a file to a draft of the topology, section by section.

use super::file::{self, BindingEntry, Entries, ExchangeEntry, File, Object, OtherFields, QueueEntry, Text};
use super::records::{Key, Section};
use super::warnings::Warnings;
use crate::topology::arguments::{self, QUEUE_TYPE};
use crate::topology::{Result, Topology, VhostId, is_retainer_name};
use ringway_ipc::{Binding, Destination, Exchange, ImportReport, Queue, Refusal};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::BTreeSet;

pub const VHOST_LIMITS: &str = "virtual host limits are kept but not enforced";

pub struct Import<'a> {
    pub draft: &'a mut Topology,
    pub warnings: Warnings,
    /// The virtual hosts whose policies the file changes.
    pub new_policies: BTreeSet<VhostId>,
    text: &'a str,
    default_vhost: &'a str,
    report: ImportReport,
}

impl<'a> Import<'a> {
    pub fn new(draft: &'a mut Topology, text: &'a str, default_vhost: &'a str) -> Import<'a> {
        let (warnings, new_policies, report) = Default::default();
        Import { draft, warnings, new_policies, text, default_vhost, report }
    }

    /// The sections come in the order in which they depend on each other, whatever the file's order.
    pub fn run(mut self, file: File<'a>) -> Result<ImportReport> {
        for section in file.other.keys().filter(|key| !file::PROVENANCE.contains(&key.as_str())) {
            self.warnings.add_line("skipped an unknown section", format!("{section:?}"));
        }
        self.single_vhost_settings(&file)?;
        self.each(Section::Vhosts.name(), file.vhosts, Self::vhost)?;
        self.each(Section::Policies.name(), file.policies, Self::policy)?;
        self.each(Section::Parameters.name(), file.parameters, Self::parameter)?;
        for vhost in std::mem::take(&mut self.new_policies) {
            self.draft.apply_policies(vhost)?;
        }
        self.each(Section::GlobalParameters.name(), file.global_parameters, Self::global_parameter)?;
        self.each("exchanges", file.exchanges, Self::exchange)?;
        self.each("queues", file.queues, Self::queue)?;
        self.each("bindings", file.bindings, Self::binding)?;
        self.each(Section::Users.name(), file.users, Self::user)?;
        self.each(Section::Permissions.name(), file.permissions, Self::permission)?;
        self.each(Section::TopicPermissions.name(), file.topic_permissions, Self::topic_permission)?;
        Ok(ImportReport { warnings: self.warnings.into_lines(), ..self.report })
    }

    fn each<T: Deserialize<'a>>(
        &mut self,
        section: &str,
        entries: Entries<'a>,
        apply: fn(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        entries.into_iter().flatten().enumerate().try_for_each(|(index, entry)| {
            let applied = file::parse_entry(entry).and_then(|entry| apply(self, entry));
            applied.map_err(|refusal| file::locate(refusal, self.text, section, index, entry))
        })
    }

    fn single_vhost_settings(&mut self, file: &File) -> Result<()> {
        let settings = [
            ("metadata", &file.metadata),
            ("description", &file.description),
            ("default_queue_type", &file.default_queue_type),
        ];
        let mut entry: Object =
            settings.into_iter().filter_map(|(key, value)| Some((key.into(), value.clone()?))).collect();
        if !entry.is_empty() {
            entry.insert("name".into(), self.default_vhost.into());
            self.vhost(entry)?;
        }
        // RabbitMQ writes the limits twice, and reads them from the parameters.
        if let Some(limits) = file.limits.as_ref().filter(|limits| !file::is_blank(limits)) {
            let fields = [("component", json!("vhost-limits")), ("name", json!("limits")), ("value", limits.clone())];
            self.parameter(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())?;
        }
        Ok(())
    }

    fn vhost(&mut self, entry: Object) -> Result<()> {
        let name = file::required(&entry, "name")?.to_owned();
        self.draft.declare_vhost(&name)?;
        let subject = || format!("vhost {name:?}");
        let metadata = entry.get("metadata").and_then(Json::as_object);
        let queue_type =
            [Some(&entry), metadata].into_iter().find_map(|fields| fields?.get("default_queue_type")?.as_str());
        // "undefined" is how some versions write that there is none.
        if let Some(problem) = queue_type.filter(|&kind| kind != "undefined").and_then(arguments::unenforced_queue_type)
        {
            self.warnings.add(&problem, subject());
        }
        if entry.get("limits").is_some_and(|limits| !file::is_blank(limits)) {
            self.warnings.add(VHOST_LIMITS, subject());
        }
        self.note_unknown_fields(Section::Vhosts, &entry, &subject());
        let mut record = self.draft.records.vhost(&name);
        record.extend(entry);
        self.draft.records.insert(Key::new(Section::Vhosts, Some(&name), &[]), record);
        Ok(())
    }

    fn exchange(&mut self, entry: ExchangeEntry<'a>) -> Result<()> {
        let (vhost, place) = self.enter_vhost(text_of(&entry.vhost))?;
        let subject = || format!("exchange {:?}{place}", entry.name);
        let exchange = Exchange {
            name: entry.name.to_string(),
            kind: entry.kind.0.parse()?,
            durable: entry.durable.unwrap_or(true),
            auto_delete: entry.auto_delete.unwrap_or(false),
            internal: entry.internal.unwrap_or(false),
            arguments: file::arguments(&entry.arguments)?,
        };
        let unenforced = Vec::from_iter(arguments::unenforced_on_exchange(&exchange.arguments));
        let outcome = self.draft.declare_exchange(vhost, exchange);
        self.report.exchanges += self.review(outcome, unenforced, &entry.other, &place, subject)?;
        Ok(())
    }

    fn queue(&mut self, entry: QueueEntry<'a>) -> Result<()> {
        let (vhost, place) = self.enter_vhost(text_of(&entry.vhost))?;
        let subject = || format!("queue {:?}{place}", entry.name);
        let queue = Queue {
            name: entry.name.to_string(),
            durable: entry.durable.unwrap_or(true),
            auto_delete: entry.auto_delete.unwrap_or(false),
            exclusive: false,
            arguments: file::arguments(&entry.arguments)?,
        };
        let mut unenforced = Vec::from_iter(arguments::unenforced_on_queue(&queue.arguments));
        let declared_type = queue.arguments.get(QUEUE_TYPE).unwrap_or("classic".into());
        if let Some(kind) = text_of(&entry.kind).filter(|&kind| Some(kind) != declared_type.as_str()) {
            unenforced.push(format!("skipped \"type\": {kind:?}, as only the argument {QUEUE_TYPE} sets the type"));
        }
        let outcome = self.draft.ensure_queue(vhost, &queue, None).map(drop);
        self.report.queues += self.review(outcome, unenforced, &entry.other, &place, subject)?;
        Ok(())
    }

    /// Warns about the declaration of an exchange or queue. Returns 1 if it exists now, and 0 if it was skipped.
    fn review(
        &mut self,
        outcome: Result<()>,
        unenforced: Vec<String>,
        other: &OtherFields,
        place: &str,
        subject: impl Fn() -> String,
    ) -> Result<u64> {
        match outcome {
            Ok(()) => {
                unenforced.iter().for_each(|problem| self.warnings.add(problem, subject()));
                self.skip_fields(other, subject);
            }
            Err(Refusal::Conflict(conflict)) => self.warnings.add_line(&format!("left as it is{place}"), conflict),
            Err(Refusal::Locked(_)) => {
                self.warnings.add_line("skipped, as a connection has an exclusive queue of that name", subject());
                return Ok(0);
            }
            Err(Refusal::Reserved(_)) => {
                self.warnings.add_line("skipped, as the name is reserved for the server", subject());
                return Ok(0);
            }
            Err(refusal) => return Err(refusal),
        }
        Ok(1)
    }

    fn binding(&mut self, entry: BindingEntry<'a>) -> Result<()> {
        let (vhost, place) = self.enter_vhost(text_of(&entry.vhost))?;
        let destination = match text_of(&entry.destination_type) {
            None | Some("queue") => Destination::Queue(entry.destination),
            Some("exchange") => Destination::Exchange(entry.destination),
            Some(other) => {
                return Err(Refusal::Invalid(format!("unknown destination_type {other:?}: use queue or exchange")));
            }
        };
        let (routing_key, arguments) = (entry.routing_key.unwrap_or_default(), file::arguments(&entry.arguments)?);
        let binding = Binding { source: entry.source, destination, routing_key, arguments };
        let Binding { source, destination, routing_key, .. } = &binding;
        let subject = || format!("binding from {source:?} to {destination} with key {routing_key:?}{place}");
        let problem = match self.draft.ensure_binding(vhost, &binding, None) {
            Ok(()) => {
                self.report.bindings += 1;
                self.skip_fields(&entry.other, subject);
                return Ok(());
            }
            Err(Refusal::NoSuchQueue(_)) => "skipped, as its queue is not declared",
            Err(Refusal::NoSuchExchange(name)) if name == *source => "skipped, as its source is not declared",
            Err(Refusal::NoSuchExchange(_)) => "skipped, as its destination is not declared",
            Err(Refusal::Locked(_)) => "skipped, as its queue is exclusive to a connection",
            Err(Refusal::Reserved(_)) if is_retainer_name(destination.name()) && !source.is_empty() => {
                "skipped, as a queue of retained messages takes no bindings"
            }
            Err(Refusal::Reserved(_)) => "skipped, as the default exchange takes no bindings",
            Err(refusal) => return Err(refusal),
        };
        self.warnings.add_line(problem, subject());
        Ok(())
    }

    fn skip_fields(&mut self, other: &OtherFields, subject: impl Fn() -> String) {
        other.keys().for_each(|field| self.warnings.add(&format!("skipped the unknown field {field:?}"), subject()));
    }

    /// Creates an entry's virtual host if need be. Returns it, and the words that place the entry in a warning.
    pub fn enter_vhost(&mut self, name: Option<&str>) -> Result<(VhostId, String)> {
        let name = name.unwrap_or(self.default_vhost);
        self.draft.declare_vhost(name)?;
        Ok((self.draft.vhost_id(name)?, self.place(name)))
    }

    pub fn place(&self, vhost: &str) -> String {
        if vhost == self.default_vhost { String::new() } else { format!(" in vhost {vhost:?}") }
    }

    /// The name of a record's virtual host, which is written into it if it has none.
    pub fn fill_vhost(&self, record: &mut Object) -> Result<String> {
        let name = file::optional(record, "vhost")?.unwrap_or(self.default_vhost).to_owned();
        record.insert("vhost".into(), name.as_str().into());
        Ok(name)
    }

    /// An import is the only way to change a record, so the later one wins.
    pub fn keep(&mut self, key: Key, record: Object, subject: String) {
        self.note_unknown_fields(key.section, &record, &subject);
        if self.draft.records.insert(key, record) {
            self.warnings.add("replaced an earlier definition", subject);
        }
    }

    fn note_unknown_fields(&mut self, section: Section, record: &Object, subject: &str) {
        for field in record.keys().filter(|field| !section.fields().contains(&field.as_str())) {
            self.warnings.add(&format!("the unknown field {field:?} is kept but has no effect"), subject.into());
        }
    }
}

fn text_of<'a>(text: &'a Option<Text>) -> Option<&'a str> {
    text.as_ref().map(|text| &*text.0)
}
