//! Routes on headers, and gets back the message that nobody wants.
//!
//! Start `ringway serve`, then run `cargo run --example headers_and_returns`.

use ringway_ipc::{Binding, Connection, Envelope, ExchangeType, Properties, Queue, Table};

fn main() -> ringway_ipc::Result<()> {
    let ringway = Connection::open()?;
    ringway.declare_exchange(("documents", ExchangeType::Headers))?;
    ringway.declare_queue(Queue { auto_delete: true, ..Queue::new("printer") })?;
    let wanted = Table::new().with("x-match", "all")?.with("format", "pdf")?.with("signed", true)?;
    ringway.bind(Binding::to_queue("documents", "printer", "").with_arguments(wanted))?;

    let mut publisher = ringway.publisher()?;
    for (name, signed) in [("contract", true), ("draft", false)] {
        let properties = Properties::with_headers(Table::new().with("format", "pdf")?.with("signed", signed)?);
        publisher.publish(Envelope::new("documents", "").properties(&properties).mandatory(), name)?;
    }
    publisher.wait_for_confirms()?;
    while let Some(returned) = publisher.take_returned()? {
        println!("{} came back: {}", returned.body.escape_ascii(), returned.reason);
    }

    let mut consumer = ringway.consume("printer")?;
    let delivery = consumer.recv()?;
    println!("{} arrived with {:?}", delivery.body().escape_ascii(), delivery.properties().headers.unwrap_or_default());
    delivery.ack();
    Ok(())
}
