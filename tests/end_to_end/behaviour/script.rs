//! Turns the AMQP methods of a script into calls of the client, and their results into AMQP's replies.

use super::channel::Channel;
use super::content::table;
use ringway_ipc::{Binding, ConnectOptions, Connection, DeleteIf, Error, Exchange, Outcome, Queue, Refusal};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// A field that is not here fails the test, so that no script is played in part by accident.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    pub op: String,
    pub expect: Value,
    conn: Option<String>,
    ch: Option<u16>,
    pub ms: u64,
    pub typed: bool,

    pub exchange: String,
    pub queue: String,
    source: String,
    destination: String,
    pub routing_key: String,
    #[serde(rename = "type")]
    kind: String,
    pub arguments: Map<String, Value>,
    pub passive: bool,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    pub exclusive: bool,
    if_unused: bool,
    if_empty: bool,
    nowait: bool,

    pub body: String,
    pub repeat_body: Option<usize>,
    pub properties: Map<String, Value>,
    pub mandatory: bool,

    pub consumer_tag: String,
    pub no_ack: bool,
    prefetch_count: u16,
    delivery_tag: usize,
    multiple: bool,
    requeue: bool,

    /// RabbitMQ ignores it.
    #[serde(rename = "no_local")]
    _no_local: bool,
    /// Only in the cases that are not played.
    #[serde(rename = "immediate", alias = "global_qos", alias = "prefetch_size", alias = "active")]
    wire_only: Option<Value>,
}

/// AMQP's reply code, and the client's words.
pub struct Closed(pub u16, pub String);

impl From<Refusal> for Closed {
    fn from(refusal: Refusal) -> Closed {
        let code = match refusal {
            Refusal::Reserved(_) | Refusal::InUse(_) | Refusal::InternalExchange(_) => 403,
            Refusal::NoSuchExchange(_) | Refusal::NoSuchQueue(_) => 404,
            Refusal::Locked(_) => 405,
            Refusal::Conflict(_) | Refusal::Invalid(_) => 406,
            _ => 541,
        };
        Closed(code, refusal.to_string())
    }
}

impl From<Error> for Closed {
    fn from(error: Error) -> Closed {
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::UnknownTag(_) => Closed(406, error.to_string()),
            _ => Closed(541, error.to_string()),
        }
    }
}

struct Peer {
    channels: BTreeMap<u16, Channel>,
    connection: Connection,
}

pub struct Script {
    options: ConnectOptions,
    /// What the times of queues are multiplied by.
    stretch: u32,
    peers: BTreeMap<String, Peer>,
    /// The names that the daemon made up. The scripts call them `amq.gen-$1` and so on.
    generated: Vec<String>,
}

impl Script {
    pub fn new(options: ConnectOptions, stretch: u32) -> Script {
        Script { options, stretch, peers: BTreeMap::new(), generated: Vec::new() }
    }

    /// The outcome in the form of `expect`, and the cause of an error.
    pub fn play(&mut self, step: &Step) -> (Value, String) {
        assert!(step.wire_only.is_none(), "{} has a field that only AMQP knows", step.op);
        let (peer, channel) = (step.conn.as_deref().unwrap_or("a"), step.ch.unwrap_or(1));
        let mut step = step.clone();
        for (stand_in, name) in self.stand_ins() {
            for field in [&mut step.queue, &mut step.routing_key] {
                *field = field.replace(&stand_in, name);
            }
        }
        for time in ["x-message-ttl", "x-expires"] {
            if let Some(ms) = step.arguments.get(time).and_then(Value::as_u64) {
                step.arguments[time] = (ms * u64::from(self.stretch)).into();
            }
        }
        let (outcome, cause) = match self.run(peer, channel, &step) {
            Ok(_) if step.nowait => (json!({"ok": true}), String::new()),
            Ok(mut reply) => {
                reply["ok"] = true.into();
                (reply, String::new())
            }
            Err(Closed(code, cause)) => {
                self.peers.get_mut(peer).unwrap().channels.remove(&channel);
                (json!({"error": code, "scope": "channel"}), cause)
            }
        };
        self.take_deliveries();
        let text = self.stand_ins().fold(outcome.to_string(), |text, (stand_in, name)| text.replace(name, &stand_in));
        (serde_json::from_str(&text).unwrap(), cause)
    }

    fn stand_ins(&self) -> impl Iterator<Item = (String, &String)> {
        (1..).map(|number| format!("amq.gen-${number}")).zip(&self.generated)
    }

    /// Each consumer has a ring of its own, so the order among them is known only by looking after every step.
    fn take_deliveries(&mut self) {
        for peer in self.peers.values_mut().filter(|peer| peer.channels.values().any(Channel::is_consuming)) {
            // The call returns once the queues have acted on all that came before it.
            peer.connection.queues().unwrap();
            peer.channels.values_mut().for_each(Channel::take_deliveries);
        }
    }

    fn run(&mut self, name: &str, number: u16, step: &Step) -> Result<Value, Closed> {
        let open = || Peer { channels: BTreeMap::new(), connection: self.options.open().unwrap() };
        let Peer { channels, connection: ringway } = self.peers.entry(name.into()).or_insert_with(open);
        let channel = channels.entry(number).or_insert_with(|| Channel::new(ringway));
        let only_if = DeleteIf { unused: step.if_unused, empty: step.if_empty };
        let refusal = if step.requeue { Outcome::Requeue } else { Outcome::Reject };
        match &*step.op {
            "exchange.declare" => declare_exchange(ringway, step)?,
            "exchange.delete" => ringway.delete_exchange_if(&step.exchange, only_if)?,
            "exchange.bind" | "queue.bind" => ringway.bind(binding(step))?,
            "exchange.unbind" | "queue.unbind" => _ = ringway.unbind(binding(step))?,
            "queue.declare" => {
                let status = ringway.queue(&declare_queue(ringway, step)?)?;
                let (name, counts) = (status.queue.name, status.counts);
                self.generated.extend(step.queue.is_empty().then(|| name.clone()));
                return Ok(json!({"queue": name, "message_count": counts.ready, "consumer_count": counts.consumers}));
            }
            "queue.delete" => return Ok(json!({"message_count": ringway.delete_queue_if(&step.queue, only_if)?})),
            "queue.purge" => return Ok(json!({"message_count": ringway.purge(&step.queue)?})),
            "basic.publish" => channel.publish(step)?,
            "confirm.select" => channel.confirming = true,
            "basic.qos" => channel.prefetch = Some(step.prefetch_count),
            "basic.consume" => return channel.consume(step),
            "basic.cancel" => return channel.cancel(&step.consumer_tag),
            "basic.get" => return channel.get(step),
            "basic.ack" => channel.settle(step.delivery_tag, step.multiple, Outcome::Ack)?,
            "basic.nack" | "basic.reject" => channel.settle(step.delivery_tag, step.multiple, refusal)?,
            "basic.recover" if step.requeue => channel.settle(0, true, Outcome::Requeue)?,
            "drain" => return channel.drain(step),
            "events" => return Ok(json!({"events": std::mem::take(&mut channel.events)})),
            "channel.close" => drop(channels.remove(&number)),
            "connection.close" | "connection.drop" => drop(self.peers.remove(name)),
            other => panic!("cannot play {other}: teach the script, or list its case as AMQP's own"),
        }
        Ok(json!({}))
    }
}

fn declare_exchange(ringway: &Connection, step: &Step) -> Result<(), Error> {
    let Step { exchange: ref name, durable, auto_delete, internal, .. } = *step;
    if step.passive {
        let exists = ringway.exchanges()?.iter().any(|status| status.exchange.name == *name);
        return if exists { Ok(()) } else { Err(Refusal::NoSuchExchange(name.clone()).into()) };
    }
    let (kind, arguments) = (step.kind.parse()?, table(&step.arguments));
    ringway.declare_exchange(Exchange { name: name.clone(), kind, durable, auto_delete, internal, arguments })
}

/// Returns the queue's name.
fn declare_queue(ringway: &Connection, step: &Step) -> Result<String, Error> {
    let Step { queue: ref name, durable, auto_delete, exclusive, .. } = *step;
    if step.passive {
        // Anyone may look at an exclusive queue, but only its owner may open it.
        if ringway.queue(name)?.queue.exclusive {
            ringway.getter(name)?;
        }
        return Ok(name.clone());
    }
    let queue = Queue { name: name.clone(), durable, auto_delete, exclusive, arguments: table(&step.arguments) };
    Ok(ringway.declare_queue(queue)?.name)
}

fn binding(step: &Step) -> Binding {
    let binding = if step.op.starts_with("queue.") {
        Binding::to_queue(&step.exchange, &step.queue, &step.routing_key)
    } else {
        Binding::to_exchange(&step.source, &step.destination, &step.routing_key)
    };
    binding.with_arguments(table(&step.arguments))
}
