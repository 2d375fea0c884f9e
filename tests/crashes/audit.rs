//! Holds the journal against the promises.

use crate::body::MessageId;
use crate::client::{Plan, Role};
use crate::doom::Point;
use crate::journal::{Entry, Event};
use crate::rig::{DEAD_LETTERS, QUEUES, Readers};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;

/// Counts that show how much a test has put to the proof.
#[derive(Default, Debug)]
pub struct Tally {
    pub confirmed: u64,
    pub in_doubt: u64,
    pub deliveries: u64,
    pub flagged: u64,
    pub repeats: u64,
    pub loaned: u64,
    /// The different messages that came out of each queue.
    pub messages: [u64; QUEUES.len()],
    /// How far the clients had come when they were killed.
    pub deaths: BTreeMap<Point, u64>,
}

/// One publisher's highest sequence at each stage.
#[derive(Default)]
struct Progress {
    committing: u32,
    committed: u32,
    confirmed: u32,
}

/// What has become of one message in one queue.
#[derive(Default)]
struct Fate {
    came_unflagged: bool,
    settling: bool,
    settled: bool,
}

#[derive(Default)]
pub struct Audit {
    pub tally: Tally,
    publishers: HashMap<u32, Progress>,
    in_doubt: HashSet<MessageId>,
    fates: HashMap<(usize, MessageId), Fate>,
    /// By consumer and publisher: the last sequence that had to come in order.
    last_received: HashMap<(u32, u32), u32>,
    /// By queue and publisher.
    highest_seen: HashMap<(usize, u32), u32>,
    points: HashMap<u32, Point>,
}

impl Audit {
    pub fn take(&mut self, Entry { client, event }: Entry, plan: &Plan) {
        let progress = self.publishers.entry(client).or_default();
        match (event, plan.role) {
            (Event::Reached(point), _) => _ = self.points.insert(client, point),
            (Event::ReadLoan, _) => self.tally.loaned += 1,
            (Event::Committing(sequence), _) => progress.committing = sequence,
            (Event::Committed(sequence), _) => progress.committed = sequence,
            (Event::Confirmed(sequence), _) => progress.confirmed = sequence,
            (Event::InDoubt(sequence), _) => {
                assert!(sequence > progress.confirmed, "{plan:?} was told to doubt {sequence}, which was confirmed");
                self.in_doubt.insert(MessageId { publisher: client, sequence });
            }
            (Event::Received(id), Role::Consumer(queue)) => self.receive(plan, queue, id, false),
            (Event::Redelivered(id), Role::Consumer(queue)) => self.receive(plan, queue, id, true),
            (Event::Settling(id), Role::Consumer(queue)) => self.fates.get_mut(&(queue, id)).unwrap().settling = true,
            (Event::Settled(id), Role::Consumer(queue)) => self.fates.get_mut(&(queue, id)).unwrap().settled = true,
            _ => panic!("{event:?} from {plan:?}"),
        }
    }

    fn receive(&mut self, plan: &Plan, queue: usize, id: MessageId, flagged: bool) {
        let check = |holds: bool, fault: &str| assert!(holds, "{id:?} in {:?} {fault}: {plan:?}", QUEUES[queue].name);
        let committing = self.publishers.get(&id.publisher).map_or(0, |progress| progress.committing);
        check((1..=committing).contains(&id.sequence), "was never committed");

        let is_repeat = self.fates.contains_key(&(queue, id));
        let fate = self.fates.entry((queue, id)).or_default();
        self.tally.deliveries += 1;
        self.tally.flagged += u64::from(flagged);
        self.tally.repeats += u64::from(is_repeat);
        self.tally.messages[queue] += u64::from(!is_repeat);
        if !plan.daemon_dies {
            check(!fate.settled, "came again after it was settled");
            check(flagged || !is_repeat, "came again unflagged");
        } else if queue != DEAD_LETTERS {
            // A dead daemon's ring may be read after the next one has delivered the same message. And a
            // message that is rejected again makes a new dead letter.
            check(flagged || !fate.came_unflagged, "came unflagged twice");
        }
        fate.came_unflagged |= !flagged;

        if queue == DEAD_LETTERS {
            return;
        }
        let is_alone = QUEUES[queue].readers == Readers::One;
        if !flagged || is_alone && !plan.daemon_dies {
            let last = self.last_received.insert((plan.id, id.publisher), id.sequence);
            check(last < Some(id.sequence), "came after a later one");
        }
        if is_alone && !is_repeat {
            let highest = self.highest_seen.insert((queue, id.publisher), id.sequence);
            check(highest < Some(id.sequence), "was overtaken");
        }
    }

    /// Once every client has gone and the queues are empty: checks that nothing is lost, and starts afresh.
    pub fn close(&mut self, daemon_dies: bool) {
        let Audit { mut tally, publishers, in_doubt, fates, points, .. } = std::mem::take(self);
        for (&(queue, id), fate) in &fates {
            let may_be_lost =
                daemon_dies && id.sequence > publishers[&id.publisher].confirmed || in_doubt.contains(&id);
            assert!(fate.settling || may_be_lost, "{id:?} left {:?} unsettled", QUEUES[queue].name);
        }
        for (&publisher, progress) in &publishers {
            let owed = if daemon_dies { progress.confirmed } else { progress.committed };
            for id in (1..=owed).map(|sequence| MessageId { publisher, sequence }).filter(|id| !in_doubt.contains(id)) {
                let missing = (0..QUEUES.len()).find(|&queue| !fates.contains_key(&(queue, id)));
                assert_eq!(missing.map(|queue| QUEUES[queue].name), None, "{id:?} is lost, of {owed} that were owed");
                tally.confirmed += u64::from(id.sequence <= progress.confirmed);
            }
        }
        tally.in_doubt += in_doubt.len() as u64;
        points.into_values().for_each(|point| *tally.deaths.entry(point).or_default() += 1);
        self.tally = tally;
    }

    /// The highest sequence that a publisher may have committed.
    pub fn begun(&self, publisher: u32) -> u32 {
        self.publishers.get(&publisher).map_or(0, |progress| progress.committing)
    }

    /// The highest sequence that a publisher has had confirmed.
    pub fn confirmed(&self, publisher: u32) -> u32 {
        self.publishers.get(&publisher).map_or(0, |progress| progress.confirmed)
    }
}
