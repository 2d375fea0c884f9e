//! `list`. Each row is a JSON object, of which the table shows the main fields.

use super::Target;
use super::output::{print, print_json, table};
use crate::topology::json::table_to_json;
use anyhow::Result;
use clap::{Args, ValueEnum};
use ringway_ipc::{Binding, ClientStatus, ExchangeStatus, QueueStatus};
use serde_json::{Value, json};

#[derive(Args)]
#[command(after_help = "Examples:\n  ringway list queues\n  ringway list bindings --vhost staging --json")]
pub struct List {
    /// Clients and virtual hosts are those of the whole daemon
    what: Listing,
    /// Print a JSON array, which has more fields than the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Listing {
    Exchanges,
    Queues,
    Bindings,
    Clients,
    Vhosts,
}

impl Listing {
    fn rows(self, target: &Target) -> Result<Vec<Value>> {
        Ok(match self {
            Listing::Exchanges => target.connect()?.exchanges()?.iter().map(exchange_json).collect(),
            Listing::Queues => target.connect()?.queues()?.iter().map(queue_json).collect(),
            Listing::Bindings => target.connect()?.bindings()?.iter().map(binding_json).collect(),
            Listing::Clients => target.connect_to_root()?.clients()?.iter().map(client_json).collect(),
            Listing::Vhosts => target.connect_to_root()?.vhosts()?.iter().map(|name| json!({"name": name})).collect(),
        })
    }

    fn columns(self) -> &'static [&'static str] {
        match self {
            Listing::Exchanges => &["name", "type", "bindings", "unroutable", "internal", "auto_delete", "arguments"],
            Listing::Queues => &["name", "messages", "ready", "in_flight", "consumers", "full", "arguments"],
            Listing::Bindings => &["source", "destination", "destination_type", "routing_key", "arguments"],
            Listing::Clients => &["id", "name", "pid", "vhost", "publishers", "consuming", "blocked_by"],
            Listing::Vhosts => &["name"],
        }
    }
}

impl List {
    pub fn run(self, target: &Target) -> Result<()> {
        let rows = self.what.rows(target)?;
        if self.json {
            return print_json(&rows.into());
        }
        let columns = self.what.columns();
        let headings = columns.iter().map(|column| column.to_uppercase()).collect();
        let cells = rows.into_iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect());
        print(&table(std::iter::once(headings).chain(cells)))
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() && text.trim() == text => text.clone(),
        Value::Bool(true) => "yes".into(),
        Value::Bool(false) | Value::Null => "-".into(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Object(fields) if fields.is_empty() => "-".into(),
        other => other.to_string(),
    }
}

fn exchange_json(ExchangeStatus { exchange, bindings, unroutable }: &ExchangeStatus) -> Value {
    json!({
        "name": exchange.name,
        "type": exchange.kind.as_str(),
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": table_to_json(&exchange.arguments),
        "bindings": bindings,
        "unroutable": unroutable,
    })
}

fn queue_json(QueueStatus { queue, router, counts, .. }: &QueueStatus) -> Value {
    json!({
        "name": queue.name,
        "durable": queue.durable,
        "auto_delete": queue.auto_delete,
        "arguments": table_to_json(&queue.arguments),
        "messages": counts.messages(),
        "consumers": counts.consumers,
        "ready": counts.ready,
        "in_flight": counts.in_flight,
        "routed": counts.routed,
        "settled": counts.settled,
        "purged": counts.purged,
        "backlog_bytes": counts.backlog_bytes,
        "full": counts.full.is_some(),
        "router": router,
    })
}

pub fn binding_json(binding: &Binding) -> Value {
    json!({
        "source": binding.source,
        "destination": binding.destination.name(),
        "destination_type": binding.destination.type_name(),
        "routing_key": binding.routing_key,
        "arguments": table_to_json(&binding.arguments),
    })
}

fn client_json(client: &ClientStatus) -> Value {
    json!({
        "id": client.id,
        "name": client.name,
        "pid": client.pid,
        "vhost": client.vhost,
        "publishers": client.publishers,
        "consuming": client.consuming,
        "blocked_by": Vec::from_iter(client.blocked_by.iter().map(|blockage| &blockage.queue)),
    })
}
