//! Routes one message through a topic exchange.
//!
//! Start `ringway serve`, then run `cargo run --example quickstart`.

use ringway_ipc::{Connection, ExchangeType};

fn main() -> ringway_ipc::Result<()> {
    let ringway = Connection::open()?;
    ringway.declare_exchange(("logs", ExchangeType::Topic))?;
    ringway.declare_queue("errors")?;
    ringway.bind(("logs", "errors", "#.error"))?;

    let mut publisher = ringway.publisher()?;
    publisher.publish(("logs", "db.info"), "checkpoint done")?;
    publisher.publish(("logs", "db.error"), "disk full")?;

    let mut consumer = ringway.consume("errors")?;
    let delivery = consumer.recv()?;
    println!("{}: {}", delivery.routing_key(), delivery.body().escape_ascii());
    delivery.ack();
    Ok(())
}
