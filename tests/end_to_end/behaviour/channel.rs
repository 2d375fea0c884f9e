//! An AMQP channel, as a publisher and some consumers of the client. It only numbers what they do.

use super::content::{describe, describe_received, properties};
use super::script::{Closed, Step};
use ringway_ipc::{
    Connection, ConsumeOptions, Consumer, Envelope, Error, ExplicitConsumer, Getter, Outcome, Properties, Publisher,
    Refusal, Tag,
};
use serde_json::{Value, json};

/// Where deliveries come from.
enum Source {
    InOrder(Consumer),
    Explicit(ExplicitConsumer),
    Getter(Getter),
}

impl Source {
    fn try_recv(&mut self) -> Result<Option<(Value, Option<Tag>)>, Error> {
        Ok(match self {
            Source::InOrder(consumer) => consumer.try_recv()?.map(|delivery| {
                let message = describe_received(delivery.message(), false);
                delivery.ack();
                (message, None)
            }),
            Source::Explicit(consumer) => {
                consumer.try_recv()?.map(|held| (describe_received(held.message(), false), Some(held.tag())))
            }
            Source::Getter(_) => None,
        })
    }

    fn settle(&mut self, tag: Tag, and_earlier: bool, outcome: Outcome) -> Result<(), Error> {
        match self {
            Source::Explicit(consumer) if and_earlier => consumer.settle_through(tag, outcome),
            Source::Explicit(consumer) => consumer.settle(tag, outcome),
            Source::Getter(getter) if and_earlier => getter.settle_through(tag, outcome),
            Source::Getter(getter) => getter.settle(tag, outcome),
            Source::InOrder(_) => unreachable!("it gives no tags"),
        }
    }
}

struct Delivered {
    source: usize,
    tag: Option<Tag>,
    settled: bool,
}

pub struct Channel {
    ringway: Connection,
    publisher: Option<Publisher>,
    pub confirming: bool,
    confirms: u64,
    pub prefetch: Option<u16>,
    /// Each with its consumer tag, for as long as it is subscribed.
    sources: Vec<(Option<String>, Source)>,
    /// By delivery tag, less one.
    delivered: Vec<Delivered>,
    pub events: Vec<Value>,
}

impl Channel {
    pub fn new(ringway: &Connection) -> Channel {
        let (publisher, confirming, confirms, prefetch, sources, delivered, events) = Default::default();
        Channel { ringway: ringway.clone(), publisher, confirming, confirms, prefetch, sources, delivered, events }
    }

    pub fn publish(&mut self, step: &Step) -> Result<(), Closed> {
        let publisher = self.publisher.get_or_insert_with(|| self.ringway.publisher().unwrap());
        publisher.set_collect_rejections(true);
        let properties = properties(&step.properties);
        let to = Envelope::new(&step.exchange, &step.routing_key).properties(&properties);
        let body = step.body.repeat(step.repeat_body.unwrap_or(1));
        publisher.publish(if step.mandatory { to.mandatory() } else { to }, body)?;
        publisher.wait_for_confirms()?;

        let mut confirm = "basic.ack";
        while let Some(back) = publisher.take_returned()? {
            match back.reason {
                Refusal::QueueFull(_) => confirm = "basic.nack",
                Refusal::Unroutable => {
                    let properties = Properties::decode(&back.encoded_properties).unwrap();
                    let mut event = describe(&back.exchange, &back.routing_key, properties, &back.body, false);
                    (event["method"], event["reply_code"]) = ("basic.return".into(), 312.into());
                    self.events.push(event);
                }
                other => return Err(other.into()),
            }
        }
        if self.confirming {
            self.confirms += 1;
            self.events.push(json!({"method": confirm, "delivery_tag": self.confirms}));
        }
        Ok(())
    }

    pub fn consume(&mut self, step: &Step) -> Result<Value, Closed> {
        let priority = step.arguments.get("x-priority").map_or(0, |priority| priority.as_i64().unwrap() as i32);
        let options = ConsumeOptions { prefetch: None, exclusive: step.exclusive, priority };
        let source = if step.no_ack {
            Source::InOrder(self.ringway.consume_with(&step.queue, options)?)
        } else {
            let options = ConsumeOptions { prefetch: self.prefetch, ..options };
            Source::Explicit(self.ringway.consume_explicit(&step.queue, options)?)
        };
        self.sources.push((Some(step.consumer_tag.clone()), source));
        Ok(json!({"consumer_tag": step.consumer_tag}))
    }

    pub fn cancel(&mut self, consumer_tag: &str) -> Result<Value, Closed> {
        for (name, source) in &mut self.sources {
            match (name.take_if(|name| name == consumer_tag), source) {
                (Some(_), Source::InOrder(consumer)) => consumer.cancel()?,
                (Some(_), Source::Explicit(consumer)) => consumer.cancel()?,
                _ => {}
            }
        }
        Ok(json!({"consumer_tag": consumer_tag}))
    }

    pub fn is_consuming(&self) -> bool {
        self.sources.iter().any(|(name, _)| name.is_some())
    }

    /// Turns what has reached the consumers into events.
    pub fn take_deliveries(&mut self) {
        for (index, (name, source)) in self.sources.iter_mut().enumerate() {
            while let Some(consumer_tag) = name.clone() {
                let mut event = match source.try_recv() {
                    Ok(None) => break,
                    Ok(Some((mut event, tag))) => {
                        self.delivered.push(Delivered { source: index, tag, settled: tag.is_none() });
                        (event["method"], event["delivery_tag"]) =
                            ("basic.deliver".into(), self.delivered.len().into());
                        event
                    }
                    Err(Error::QueueDeleted(_)) => {
                        *name = None;
                        json!({"method": "basic.cancel"})
                    }
                    Err(error) => panic!("{error}"),
                };
                event["consumer_tag"] = consumer_tag.into();
                self.events.push(event);
            }
        }
    }

    pub fn get(&mut self, step: &Step) -> Result<Value, Closed> {
        let reads_it = |source: &Source| matches!(source, Source::Getter(getter) if getter.queue() == step.queue);
        let source = self.sources.iter().position(|(_, source)| reads_it(source)).unwrap_or(self.sources.len());
        if source == self.sources.len() {
            self.sources.push((None, Source::Getter(self.ringway.getter(&step.queue)?)));
        }
        let Source::Getter(getter) = &mut self.sources[source].1 else { unreachable!() };
        let Some(held) = getter.get()? else { return Ok(json!({"empty": true})) };
        let (mut reply, tag) = (describe_received(held.message(), step.typed), held.tag());
        if step.no_ack {
            held.ack();
        }
        self.delivered.push(Delivered { source, tag: Some(tag), settled: step.no_ack });
        (reply["delivery_tag"], reply["message_count"]) = (self.delivered.len().into(), getter.ready().into());
        Ok(reply)
    }

    pub fn drain(&mut self, step: &Step) -> Result<Value, Closed> {
        let mut messages = Vec::new();
        while let Some(message) = self.ringway.get(&step.queue)? {
            messages.push(describe_received(message.message(), step.typed));
        }
        Ok(json!({"messages": messages}))
    }

    /// With `multiple`, the delivery tag 0 stands for all. Whether a tag is still open is the client's to say.
    pub fn settle(&mut self, delivery_tag: usize, multiple: bool, outcome: Outcome) -> Result<(), Closed> {
        let end = if (delivery_tag, multiple) == (0, true) { self.delivered.len() } else { delivery_tag };
        let named = self.delivered.get(delivery_tag.wrapping_sub(1)).and_then(|named| Some((named.source, named.tag?)));
        if named.is_none() && (delivery_tag, multiple) != (0, true) {
            return Err(Closed(406, format!("the channel never gave the tag {delivery_tag}")));
        }
        let covered = &mut self.delivered[if multiple { 0 } else { end - 1 }..end];
        for (index, (_, source)) in self.sources.iter_mut().enumerate() {
            let last_open = covered.iter().rfind(|delivered| delivered.source == index && !delivered.settled);
            let named = named.filter(|&(source, _)| source == index).map(|(_, tag)| tag);
            if let Some(tag) = named.or(last_open.and_then(|delivered| delivered.tag)) {
                source.settle(tag, multiple, outcome)?;
            }
        }
        covered.iter_mut().for_each(|delivered| delivered.settled = true);
        Ok(())
    }
}
