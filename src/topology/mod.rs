//! What is declared, and the rules for declaring it.

mod change;

pub use change::{Change, Edge, ExchangeId, QueueId, Target, VhostId};
