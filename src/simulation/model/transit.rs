//! Messages on their way to queues: where each must arrive, and in which order.

use super::Place;
use crate::router::HandleId;
use crate::simulation::letter::Letter;
use crate::simulation::plan::QUEUES;
use std::collections::BTreeMap;
use std::rc::Rc;

/// Whether something has to happen.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Due {
    No,
    /// It depends on a race.
    Maybe,
    Yes,
}

impl From<bool> for Due {
    fn from(is_due: bool) -> Due {
        if is_due { Due::Yes } else { Due::No }
    }
}

/// The messages of one source reach a queue in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Source {
    Publisher(HandleId),
    DeadLetters(usize),
}

/// Exchange, key and queue.
pub type Binding = (&'static str, &'static str, usize);

pub struct Trip {
    pub letter: Rc<Letter>,
    pub homes: Option<Vec<Place>>,
    /// For each queue.
    pub due: [Due; QUEUES.len()],
}

#[derive(Default)]
struct Stream {
    trips: Vec<Trip>,
    /// For each queue, the first trip that may still end there.
    next: [usize; QUEUES.len()],
}

#[derive(Default)]
pub struct Transit {
    /// A binding is `Maybe` during the call that adds or removes it.
    pub bindings: BTreeMap<Binding, Due>,
    /// One that comes with a policy, and so holds for all that the new rules drop.
    pub imported: Option<Binding>,
    streams: BTreeMap<Source, Stream>,
}

impl Transit {
    pub fn send(&mut self, source: Source, letter: Letter, homes: Option<Vec<Place>>) {
        let due = std::array::from_fn(|queue| {
            let binding = self.bindings.get(&(letter.exchange, letter.key, queue));
            binding.filter(|_| !letter.would_cycle(queue)).copied().unwrap_or(Due::No)
        });
        self.streams.entry(source).or_default().trips.push(Trip { letter: letter.into(), homes, due });
    }

    /// A call is about to change `binding`. What its `caller` has published goes by the old topology.
    pub fn unsettle(&mut self, binding @ (exchange, key, queue): Binding, caller: Option<Source>) {
        self.bindings.insert(binding, Due::Maybe);
        for (_, stream) in self.streams.iter_mut().filter(|(source, _)| Some(**source) != caller) {
            for Trip { letter, due, .. } in &mut stream.trips[stream.next[queue]..] {
                if (letter.exchange, letter.key) == (exchange, key) && !letter.would_cycle(queue) {
                    due[queue] = Due::Maybe;
                }
            }
        }
    }

    pub fn complete_import(&mut self) {
        self.bindings.extend(self.imported.take().map(|binding| (binding, Due::Yes)));
    }

    /// Fails unless `letter` is the next that `source` has for `queue`.
    pub fn arrive(&mut self, source: Source, letter: &Letter, queue: usize) -> &Trip {
        let Stream { trips, next } = self.streams.entry(source).or_default();
        for trip in &mut trips[next[queue]..] {
            next[queue] += 1;
            match std::mem::replace(&mut trip.due[queue], Due::No) {
                Due::Yes | Due::Maybe if *trip.letter == *letter => return trip,
                Due::Yes => panic!("{letter:?} came to {} in place of {:?}", QUEUES[queue], trip.letter),
                _ => {}
            }
        }
        panic!("{letter:?} came to {} unbidden, twice or out of order", QUEUES[queue])
    }

    pub fn trips(&self) -> impl Iterator<Item = &Trip> {
        self.streams.values().flat_map(|stream| &stream.trips)
    }

    /// Fails unless all that `publisher` sent, up to the letter `id`, has arrived.
    pub fn check_arrived(&self, publisher: HandleId, id: u32) {
        let trips = self.streams.get(&Source::Publisher(publisher)).into_iter().flat_map(|stream| &stream.trips);
        trips.take_while(|trip| trip.letter.id <= id).for_each(Trip::check_ended);
    }

    /// The routers have nothing left to do.
    pub fn rest(&mut self) {
        self.trips().for_each(Trip::check_ended);
        self.streams.clear();
    }

    pub fn remove_queue(&mut self, queue: usize) {
        self.bindings.retain(|&(.., bound), _| bound != queue);
        for trip in self.streams.values_mut().flat_map(|stream| &mut stream.trips) {
            let due = std::mem::replace(&mut trip.due[queue], Due::No);
            assert_ne!(due, Due::Yes, "a deletion overtook its caller's {:?}", trip.letter);
        }
    }
}

impl Trip {
    fn check_ended(&self) {
        assert!(!self.due.contains(&Due::Yes), "{:?} has not reached its queues: {:?}", self.letter, self.due);
    }
}
