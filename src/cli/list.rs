//! `list`. Each row is a JSON object, of which the table shows the main fields.

use super::Target;
use super::laggards::Watched;
use super::output::{print, print_json, table};
use crate::topology::json::table_to_json;
use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use ringway_ipc::{Binding, Blockage, ClientStatus, ConsumerStatus, ExchangeStatus, QueueStatus, RouterStatus};
use serde_json::{Value, json};

/// The columns that a table has only if they say something.
const OCCASIONAL: [&str; 3] = ["full", "laggards", "policy"];
/// Those that it has only if the daemon has several routers.
const PLACEMENT: [&str; 2] = ["router", "publisher_routers"];
const NOTHING: &str = "-";

#[derive(Args)]
#[command(
    after_help = "Examples:\n  ringway list queues\n  ringway list consumers\n  ringway list bindings --vhost staging --json"
)]
pub struct List {
    /// Clients, routers and virtual hosts are those of the whole daemon
    what: Listing,
    /// Print a JSON array, which has more fields than the table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Listing {
    Exchanges,
    Queues,
    Consumers,
    Bindings,
    Clients,
    Routers,
    Vhosts,
}

impl Listing {
    fn rows(self, target: &Target) -> Result<Vec<Value>> {
        Ok(match self {
            Listing::Exchanges => target.connect()?.exchanges()?.iter().map(exchange_json).collect(),
            Listing::Queues => {
                let watched = Watched::look(&target.connect()?)?;
                watched.queues.iter().map(|status| queue_json(&watched, status)).collect()
            }
            Listing::Consumers => {
                let watched = Watched::look(&target.connect()?)?;
                let pairs = watched.queues.iter().flat_map(|status| std::iter::repeat(status).zip(&status.consumers));
                pairs.map(|(status, consumer)| consumer_json(&watched, status, consumer)).collect()
            }
            Listing::Bindings => target.connect()?.bindings()?.iter().map(binding_json).collect(),
            Listing::Clients => target.connect_to_root()?.clients()?.iter().map(client_json).collect(),
            Listing::Routers => target.connect_to_root()?.routers()?.iter().enumerate().map(router_json).collect(),
            Listing::Vhosts => target.connect_to_root()?.vhosts()?.iter().map(|name| json!({"name": name})).collect(),
        })
    }

    fn columns(self) -> &'static [&'static str] {
        match self {
            Listing::Exchanges => &["name", "type", "bindings", "unroutable", "internal", "auto_delete", "arguments"],
            Listing::Queues => &[
                "name",
                "messages",
                "ready",
                "in_flight",
                "consumers",
                "dropped",
                "backlog",
                "full",
                "laggards",
                "router",
                "policy",
                "arguments",
            ],
            Listing::Consumers => {
                &["queue", "client", "name", "pid", "in_flight", "settled", "lagging", "active", "prefetch", "priority"]
            }
            Listing::Bindings => &["source", "destination", "destination_type", "routing_key", "arguments"],
            Listing::Clients => {
                &["id", "name", "pid", "vhost", "publishers", "publisher_routers", "consuming", "blocked_by"]
            }
            Listing::Routers => &["router", "core", "publishers", "longest_pause_ns"],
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
        let shows_placement = matches!(self.what, Listing::Routers) || target.connect_to_root()?.routers()?.len() > 1;
        let is_used = |column: &&str| match OCCASIONAL.contains(column) {
            true => rows.iter().any(|row| cell(row, column) != NOTHING),
            false => shows_placement || !PLACEMENT.contains(column),
        };
        let columns = Vec::from_iter(self.what.columns().iter().copied().filter(is_used));
        let headings = columns.iter().map(|column| column.to_uppercase()).collect();
        let cells = rows.iter().map(|row| columns.iter().map(|column| cell(row, column)).collect());
        print(&table(std::iter::once(headings).chain(cells)))
    }
}

fn cell(row: &Value, column: &str) -> String {
    let each = |describe: fn(&Value) -> String| row[column].as_array().into_iter().flatten().map(describe).collect();
    let parts: Vec<String> = match column {
        "backlog" => [("backlog_bytes", ""), ("disk_bytes", " on disk")]
            .into_iter()
            .filter_map(|(field, place)| {
                Some(format!("{}{place}", ByteSize(row[field].as_u64().filter(|&bytes| bytes > 0)?)))
            })
            .collect(),
        "policy" => {
            [&row["policy"], &row["operator_policy"]].into_iter().filter(|name| !name.is_null()).map(text).collect()
        }
        "laggards" => each(|consumer| format!("{} (pid {})", text(&consumer["name"]), text(&consumer["pid"]))),
        "blocked_by" => each(|blockage| text(&blockage["explanation"])),
        "full" => return text(&row["full_reason"]),
        _ => return text(&row[column]),
    };
    match &parts[..] {
        [] => NOTHING.into(),
        [first, _, _, ..] => format!("{first} and {} more", parts.len() - 1),
        few => few.join(", "),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() && text.trim() == text => text.clone(),
        Value::Bool(true) => "yes".into(),
        Value::Bool(false) | Value::Null => NOTHING.into(),
        Value::Array(items) if items.is_empty() => NOTHING.into(),
        Value::Object(fields) if fields.is_empty() => NOTHING.into(),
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

fn queue_json(watched: &Watched, status: &QueueStatus) -> Value {
    let QueueStatus { queue, policy, operator_policy, router, counts, consumers } = status;
    let laggards = consumers.iter().filter(|consumer| watched.lags(status, consumer));
    json!({
        "name": queue.name,
        "durable": queue.durable,
        "auto_delete": queue.auto_delete,
        "exclusive": queue.exclusive,
        "arguments": table_to_json(&queue.arguments),
        "policy": policy,
        "operator_policy": operator_policy,
        "messages": counts.messages(),
        "consumers": counts.consumers,
        "ready": counts.ready,
        "in_flight": counts.in_flight,
        "routed": counts.routed,
        "settled": counts.settled,
        "dropped": counts.dropped(),
        "purged": counts.purged,
        "expired": counts.expired,
        "overflowed": counts.overflowed,
        "rejected": counts.rejected,
        "superseded": counts.superseded,
        "refused": counts.refused,
        "backlog_bytes": counts.backlog_bytes,
        "disk_bytes": counts.disk_bytes,
        "full": counts.full.is_some(),
        "full_reason": counts.full.map(|reason| reason.as_str()),
        "laggards": Vec::from_iter(laggards.map(|consumer| consumer_json(watched, status, consumer))),
        "router": router,
    })
}

fn consumer_json(watched: &Watched, status: &QueueStatus, consumer: &ConsumerStatus) -> Value {
    json!({
        "queue": status.queue.name,
        "client": consumer.client,
        "name": consumer.name,
        "pid": consumer.pid,
        "prefetch": consumer.options.prefetch,
        "exclusive": consumer.options.exclusive,
        "priority": consumer.options.priority,
        "active": consumer.active,
        "in_flight": consumer.in_flight,
        "settled": consumer.settled,
        "lagging": watched.lags(status, consumer),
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
        "publisher_routers": client.publisher_routers,
        "consuming": client.consuming,
        "blocked_by": Vec::from_iter(client.blocked_by.iter().map(blockage_json)),
    })
}

fn router_json((index, router): (usize, &RouterStatus)) -> Value {
    json!({
        "router": index,
        "core": router.core,
        "publishers": router.publishers,
        "longest_pause_ns": router.longest_pause.as_nanos() as u64,
    })
}

fn blockage_json(blockage: &Blockage) -> Value {
    json!({"queue": blockage.queue, "reason": blockage.reason.as_str(), "explanation": blockage.to_string()})
}
