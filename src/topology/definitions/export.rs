//! Writes the topology as a definitions file, one entry to a line, so that `diff` and `grep` work on it.

use super::records::Section;
use crate::topology::json::table_to_json;
use crate::topology::{Target, Topology, is_predeclared, is_retainer_name};
use serde::Serialize;
use serde_json::json;

impl Topology {
    /// Every virtual host as a definitions file, without predeclared exchanges, exclusive queues and retainers.
    pub fn export(&self) -> String {
        let vhosts = || self.vhost_ids.iter().map(|(name, &id)| (name, id));
        let exchanges = vhosts().flat_map(|(vhost, id)| {
            let exchanges = self.exchanges(id).map(|(_, exchange)| exchange);
            exchanges.filter(|exchange| !is_predeclared(&exchange.name)).map(move |exchange| {
                json!({
                    "name": exchange.name, "vhost": vhost, "type": exchange.kind.as_str(),
                    "durable": exchange.durable, "auto_delete": exchange.auto_delete, "internal": exchange.internal,
                    "arguments": table_to_json(&exchange.arguments),
                })
            })
        });
        let queues = vhosts().flat_map(|(vhost, id)| {
            let queues = self.queues(id).filter(|(_, queue)| !queue.exclusive && !is_retainer_name(&queue.name));
            queues.map(move |(_, queue)| {
                json!({
                    "name": queue.name, "vhost": vhost, "durable": queue.durable, "auto_delete": queue.auto_delete,
                    "arguments": table_to_json(&queue.arguments),
                })
            })
        });
        let is_shared = |target| !matches!(target, Target::Queue(id) if self.queue_node(id).declared.exclusive);
        let bindings = vhosts().flat_map(|(vhost, id)| {
            self.sorted_bindings(id, is_shared).map(move |binding| {
                json!({
                    "source": binding.source, "vhost": vhost, "destination": binding.destination.name(),
                    "destination_type": binding.destination.type_name(), "routing_key": binding.routing_key,
                    "arguments": table_to_json(&binding.arguments),
                })
            })
        });

        let mut out = String::new();
        write_section(&mut out, Section::Vhosts.name(), vhosts().map(|(name, _)| self.records.vhost(name)));
        for section in [
            Section::Users,
            Section::Permissions,
            Section::TopicPermissions,
            Section::Parameters,
            Section::GlobalParameters,
            Section::Policies,
        ] {
            write_section(&mut out, section.name(), self.records.section(section));
        }
        write_section(&mut out, "exchanges", exchanges);
        write_section(&mut out, "queues", queues);
        write_section(&mut out, "bindings", bindings);
        out + "\n}\n"
    }
}

fn write_section(out: &mut String, name: &str, entries: impl Iterator<Item = impl Serialize>) {
    let opening = if out.is_empty() { '{' } else { ',' };
    out.push_str(&format!("{opening}\n  \"{name}\": ["));
    let mut is_empty = true;
    for entry in entries {
        out.push_str(if is_empty { "\n    " } else { ",\n    " });
        out.push_str(&serde_json::to_string(&entry).expect("a JSON value can always be written"));
        is_empty = false;
    }
    out.push_str(if is_empty { "]" } else { "\n  ]" });
}
