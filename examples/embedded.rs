//! Hosts the daemon, and answers requests on the thread that routes them.
//!
//! Run `cargo run --example embedded` in place of `ringway serve`, then `ringway request "" shout hello`.

use ringway::{Embedded, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let daemon = Embedded::start(Settings::default())?;
    let ringway = daemon.turning_options().open()?;
    ringway.declare_queue("shout")?;

    let (mut requests, mut publisher) = (ringway.consume("shout")?, ringway.publisher()?);
    println!("ready");
    loop {
        // This turns the router while it waits, so a request and its reply each cross cores once.
        let request = requests.recv()?;
        publisher.reply(request.message(), request.body().to_ascii_uppercase())?;
    }
}
