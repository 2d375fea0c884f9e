//! Routing the messages that queues send to their dead-letter exchanges.
//!
//! Dead-lettering never waits for a queue. A full one makes the queue that the message came from full
//! as well. A stored message is settled only once its dead letter is safe, so a crash in between
//! leaves two copies and not none.

use super::confirms::Confirms;
use super::divert::with_hidden_keys;
use super::replies::{Replies, Sender};
use super::switch::Switch;
use crate::queue::{Dying, Parcel};
use crate::store::LogId;
use ringway_ipc::shm::frame::{MAX_INLINE_BYTES, Metadata, Run, flag, kind};
use std::collections::VecDeque;

#[derive(Default)]
pub struct DeadLetters {
    routed: u64,
    pub confirms: Confirms,
    /// The stored originals: the number of each one's dead letter, its log and its sequence number there.
    unsettled: VecDeque<(u64, LogId, u64)>,
    replies: Replies,
    /// Whether the next is too large for a ring, and the system has no pool to give.
    is_stuck: bool,
}

impl DeadLetters {
    /// Routes those that are waiting, as far as the links have room. Returns whether it did anything.
    #[inline(always)]
    pub fn work(&mut self, switch: &mut Switch) -> bool {
        (!switch.queues.services.dying.is_empty() || self.confirms.is_waiting()) && self.route(switch, u64::MAX)
    }

    /// The number that the last of those that are waiting will have.
    pub fn last(&self, switch: &Switch) -> u64 {
        self.routed + switch.queues.services.dying.len() as u64
    }

    /// Routes those up to number `last` and no others. Returns whether their originals are settled, or cannot be.
    pub fn finish(&mut self, switch: &mut Switch, last: u64) -> bool {
        self.route(switch, last);
        let store = switch.queues.services.store.status();
        (self.routed == last || self.is_stuck) && (self.unsettled.is_empty() || store.is_stalled())
    }

    #[inline(never)]
    fn route(&mut self, switch: &mut Switch, last: u64) -> bool {
        let before = (self.routed, self.unsettled.len());
        // Those that these push out of their new queues wait for the next turn.
        for _ in self.routed..self.last(switch).min(last) {
            let Some(dying) = switch.queues.services.dying.pop_front() else { break };
            if !self.deliver(&dying, switch) {
                switch.queues.services.dying.push_front(dying);
                break;
            }
            self.routed += 1;
            self.unsettled.extend(dying.stored.map(|(log, sequence)| (self.routed, log, sequence)));
        }
        let queues = &mut switch.queues;
        queues.commit();
        let safe = self.confirms.advance(self.routed, queues);
        while let Some(&(_, log, sequence)) = self.unsettled.front().filter(|&&(number, ..)| number <= safe) {
            queues.services.store.settle(log, sequence..sequence + 1);
            self.unsettled.pop_front();
        }
        // A queue that refuses a dead letter counts that. There is nobody to send it back to.
        while self.replies.pop().is_some() {}
        (self.routed, self.unsettled.len()) != before
    }

    fn deliver(&mut self, dying: &Dying, switch: &mut Switch) -> bool {
        let Dying { queue, to, death, flags, metadata, body, .. } = dying;
        let (seconds, has_died) = (switch.queues.services.clock.now_ms() / 1000, flags & flag::HAS_DIED != 0);
        let original = Metadata::parse(metadata).unwrap_or_default();
        let letter = switch.tables.dead_letter(queue.vhost, &queue.name, to, *death, seconds, original, has_died);
        let mut flags = flags & flag::PERSISTENT | flag::HAS_DIED;
        let mut metadata = letter.metadata;
        if letter.has_bcc {
            metadata = with_hidden_keys(Metadata::parse(&metadata).unwrap_or_default());
            flags |= flag::HIDDEN_KEYS;
        }
        let run = Run::single(kind::MESSAGE, 0, flags, &metadata, body.as_slice().into());
        let is_large = body.len() > MAX_INLINE_BYTES;
        let loan = is_large.then(|| switch.queues.context.lend_copy(run.bodies)).flatten();
        self.is_stuck = is_large && loan.is_none();
        if self.is_stuck {
            return false;
        }
        let parcel = Parcel { loan: loan.as_ref(), ..Parcel::new(run, None) };
        let sender = || Sender { replies: self.replies.clone(), sequence: self.routed + 1, count: 1 };
        let delivered = switch.queues.deliver_from(sender, parcel, &letter.queues);
        if let Some((_, full)) = switch.queues.obstacles.drain(..).next() {
            queue.gauge.jam_behind(&full);
        }
        delivered
    }
}
