//! One consumer: what it has been given, read and settled.

use super::queue::Position;
use super::{Due, Item};
use crate::queue::Terms;
use crate::simulation::letter::Letter;
use ringway_ipc::control::Mode;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Standing {
    Subscribed,
    /// During the call that cancels or closes it.
    Leaving,
    /// A getter outside a get, or a consumer that is cancelled.
    Passive,
    Getting,
}

pub struct Holder {
    pub terms: Terms,
    pub standing: Standing,
    /// By tag, all that the router has not found to be settled.
    pub held: BTreeMap<u64, (Position, Item)>,
    /// The last tags that it was given, that it has read, and that it has released.
    pub given: u64,
    pub read: u64,
    pub released: u64,
    /// Whether it ends with no word on what it has read.
    pub is_killed: bool,
}

impl Holder {
    pub fn new(terms: Terms) -> Holder {
        let standing = if terms.mode == Mode::Getter { Standing::Passive } else { Standing::Subscribed };
        Holder { terms, standing, held: BTreeMap::new(), given: 0, read: 0, released: 0, is_killed: false }
    }

    /// Fails unless this is the next message in its ring. Returns the tag.
    pub fn read(&mut self, letter: &Letter, is_redelivered: bool, is_superseded: bool) -> u64 {
        self.read += 1;
        let (_, item) = self.held.get(&self.read).unwrap_or_else(|| panic!("{letter:?} was never dealt"));
        assert_eq!(*letter, *item.letter, "a consumer got the wrong message");
        assert_ne!(Due::from(!is_redelivered), item.redelivered, "{letter:?} has the wrong redelivered flag");
        assert_eq!(is_superseded, item.is_replaced, "whether {letter:?} is superseded");
        self.read
    }

    /// Whether it certainly has the credit for another message, if its ring is empty.
    pub fn has_credit(&self) -> bool {
        self.terms.mode == Mode::InOrder || self.held.len() < self.terms.options.prefetch.unwrap_or(1).into()
    }
}
