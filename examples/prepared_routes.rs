//! Sends quotes by prepared route, in batches, as rkyv archives that the consumer reads in place.
//!
//! Start `ringway serve`, then run `cargo run --release --example prepared_routes`.

use ringway_ipc::{Connection, ExchangeType, Queue, Result, rkyv};

const BATCHES: u64 = 10_000;
const BATCH_LEN: u64 = 100;

#[derive(rkyv::Archive, rkyv::Serialize)]
#[rkyv(crate = ringway_ipc::rkyv)]
struct Quote {
    bid: u64,
    ask: u64,
}

fn main() -> Result<()> {
    let ringway = Connection::open()?;
    ringway.declare_exchange(("quotes", ExchangeType::Topic))?;
    ringway.declare_queue(Queue { auto_delete: true, ..Queue::new("fx") })?;
    ringway.bind(("quotes", "fx", "fx.*"))?;
    let mut consumer = ringway.consume("fx")?;

    let feed = std::thread::spawn(move || publish_quotes(&ringway));
    let mut total_spread = 0;
    for _ in 0..BATCHES * BATCH_LEN {
        // Each receive settles the message before it.
        let delivery = consumer.recv()?;
        let quote = delivery.archived::<Quote>()?;
        total_spread += quote.ask - quote.bid;
    }
    consumer.ack();
    println!("{} quotes, with a mean spread of {}", BATCHES * BATCH_LEN, total_spread / (BATCHES * BATCH_LEN));
    feed.join().expect("the feed panicked")
}

fn publish_quotes(ringway: &Connection) -> Result<()> {
    let route = ringway.prepare("quotes", "fx.eurusd")?;
    let mut publisher = ringway.publisher()?;
    for _ in 0..BATCHES {
        let mut batch = publisher.batch();
        for bid in 10_800..10_800 + BATCH_LEN {
            batch.publish_archived(&route, &Quote { bid, ask: bid + 2 })?;
        }
        batch.commit();
    }
    publisher.wait_for_confirms()
}
