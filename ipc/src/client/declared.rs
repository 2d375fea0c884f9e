//! What a connection that reconnects has declared, and has not seen go.

use crate::control::{Reply, Request};
use crate::declarations::{Binding, Destination, Exchange, Queue};
use foldhash::{HashMap, HashSet};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Below this many entries, it is not worth asking the daemon which of them still exist.
const MIN_ENTRIES_TO_CHECK: usize = 1024;

type BindingIndex<K> = BTreeMap<K, BTreeSet<Arc<Binding>>>;

#[derive(Default)]
pub struct Declared {
    exchanges: BTreeMap<String, Exchange>,
    /// By their present names.
    queues: BTreeMap<String, KeptQueue>,
    /// The present name of each queue, by its first.
    names: HashMap<String, String>,
    by_source: BindingIndex<String>,
    by_destination: BindingIndex<Destination>,
    bindings: usize,
    last_serial: u64,
    entries_at_last_check: usize,
}

struct KeptQueue {
    /// Without a name if the daemon chose it.
    declaration: Queue,
    key: QueueKey,
    consumers: usize,
}

/// Stands for one queue whatever its name becomes, and not for a later one of the same name.
#[derive(Clone, PartialEq)]
pub struct QueueKey {
    first_name: String,
    serial: u64,
}

impl Declared {
    /// Takes in a request that succeeded. Returns whether it is time for [`Declared::keep_only`].
    pub fn note(&mut self, request: &Request, reply: &Reply) -> bool {
        match (request, reply) {
            (Request::DeclareExchange(exchange), _) => {
                _ = self.exchanges.insert(exchange.name.clone(), exchange.clone())
            }
            (Request::DeclareQueue(queue), Reply::Declared(declared)) => self.add_queue(queue, &declared.name),
            (Request::Bind(binding), _) => self.add_binding(binding.clone()),
            (Request::Unbind(binding), _) => self.unbind(binding),
            (Request::DeleteExchange(name, _), _) => self.remove(Destination::Exchange(name.clone())),
            (Request::DeleteQueue(name, _), _) => self.remove(Destination::Queue(name.clone())),
            _ => {}
        }
        self.entries() >= MIN_ENTRIES_TO_CHECK.max(2 * self.entries_at_last_check)
    }

    fn entries(&self) -> usize {
        self.exchanges.len() + self.queues.len() + self.bindings
    }

    /// Drops all that concerns other names than these: it has expired, or others have deleted it.
    pub fn keep_only(&mut self, exchanges: &HashSet<&str>, queues: &HashSet<&str>) {
        let known = (self.exchanges.keys().chain(self.by_source.keys()).cloned().map(Destination::Exchange))
            .chain(self.queues.keys().cloned().map(Destination::Queue))
            .chain(self.by_destination.keys().cloned());
        let gone = Vec::from_iter(known.filter(|known| match known {
            Destination::Exchange(name) => !exchanges.contains(&**name),
            Destination::Queue(name) => !queues.contains(&**name),
        }));
        gone.into_iter().for_each(|gone| self.remove(gone));
        self.entries_at_last_check = self.entries();
    }

    /// What declares it all again, apart from the server-named queues.
    pub fn requests(&self) -> Vec<Request> {
        let named = self.queues.values().map(|kept| &kept.declaration).filter(|queue| !queue.name.is_empty());
        (self.exchanges.values().cloned().map(Request::DeclareExchange))
            .chain(named.cloned().map(Request::DeclareQueue))
            .chain(self.by_source.values().flatten().map(|binding| Request::Bind(Binding::clone(binding))))
            .collect()
    }

    /// Gives up on one of [`Declared::requests`].
    pub fn forget(&mut self, request: &Request) {
        match request {
            Request::DeclareExchange(exchange) => _ = self.exchanges.remove(&exchange.name),
            Request::DeclareQueue(queue) => self.remove_queue(&queue.name),
            Request::Bind(binding) => _ = self.remove_binding(binding),
            _ => {}
        }
    }

    /// The present name and the declaration of each queue that the daemon named.
    pub fn server_named(&self) -> Vec<(String, Queue)> {
        let unnamed = self.queues.iter().filter(|(_, kept)| kept.declaration.name.is_empty());
        unnamed.map(|(name, kept)| (name.clone(), kept.declaration.clone())).collect()
    }

    /// Moves a queue and its bindings to a new name.
    pub fn rename(&mut self, old: &str, new: &str) {
        let Some(kept) = self.queues.remove(old) else { return };
        self.names.insert(kept.key.first_name.clone(), new.into());
        self.queues.insert(new.into(), kept);
        for binding in self.by_destination.remove(&Destination::Queue(old.into())).unwrap_or_default() {
            self.remove_binding(&binding);
            self.add_binding(Binding { destination: Destination::Queue(new.into()), ..Binding::clone(&binding) });
        }
    }

    /// What the queue that was declared as `first_name` is called now.
    pub fn present_name(&self, first_name: &str) -> Option<String> {
        self.names.get(first_name).cloned()
    }

    /// Likewise.
    pub fn name_of(&self, key: &QueueKey) -> Option<String> {
        self.present_name(&key.first_name)
    }

    /// `None` if this connection has not declared the queue.
    pub fn key_of(&self, queue: &str) -> Option<QueueKey> {
        self.queues.get(queue).map(|kept| kept.key.clone())
    }

    pub fn add_consumer(&mut self, key: &QueueKey) {
        if let Some(kept) = self.queue_mut(key) {
            kept.consumers += 1;
        }
    }

    /// An auto-delete queue goes with the last consumer that this connection has on it.
    pub fn remove_consumer(&mut self, key: &QueueKey) {
        let (Some(name), Some(kept)) = (self.name_of(key), self.queue_mut(key)) else { return };
        kept.consumers -= 1;
        if kept.consumers == 0 && kept.declaration.auto_delete {
            self.remove(Destination::Queue(name));
        }
    }

    fn queue_mut(&mut self, key: &QueueKey) -> Option<&mut KeptQueue> {
        self.queues.get_mut(self.names.get(&key.first_name)?).filter(|kept| kept.key == *key)
    }

    fn add_queue(&mut self, declaration: &Queue, name: &str) {
        if !self.queues.contains_key(name) {
            self.last_serial += 1;
            let key = QueueKey { first_name: name.into(), serial: self.last_serial };
            self.queues.insert(name.into(), KeptQueue { declaration: declaration.clone(), key, consumers: 0 });
            self.names.insert(name.into(), name.into());
        } else if let Some(kept) = self.queues.get_mut(name).filter(|kept| !kept.declaration.name.is_empty()) {
            // Another client may have deleted it, and this may be a new queue with other settings.
            kept.declaration = declaration.clone();
        }
    }

    fn remove_queue(&mut self, name: &str) {
        if let Some(kept) = self.queues.remove(name) {
            self.names.remove(&kept.key.first_name);
        }
    }

    fn add_binding(&mut self, binding: Binding) {
        let binding = Arc::new(binding);
        self.by_destination.entry(binding.destination.clone()).or_default().insert(binding.clone());
        self.bindings += usize::from(self.by_source.entry(binding.source.clone()).or_default().insert(binding));
    }

    /// Returns the binding's source, if that is auto-deleted with it.
    fn remove_binding(&mut self, binding: &Binding) -> Option<Destination> {
        remove_from(&mut self.by_destination, &binding.destination, binding);
        let removed = remove_from(&mut self.by_source, &binding.source, binding);
        self.bindings -= usize::from(removed);
        let was_last = removed && !self.by_source.contains_key(&binding.source);
        let source = self.exchanges.get(&binding.source).filter(|source| was_last && source.auto_delete)?;
        Some(Destination::Exchange(source.name.clone()))
    }

    fn unbind(&mut self, binding: &Binding) {
        if let Some(source) = self.remove_binding(binding) {
            self.remove(source);
        }
    }

    /// Removes an exchange or a queue with its bindings, and the exchanges that are auto-deleted in turn.
    fn remove(&mut self, first: Destination) {
        let mut doomed = vec![first];
        while let Some(next) = doomed.pop() {
            let mut bindings = self.by_destination.remove(&next).unwrap_or_default();
            match &next {
                Destination::Queue(name) => self.remove_queue(name),
                Destination::Exchange(name) => {
                    self.exchanges.remove(name);
                    bindings.extend(self.by_source.get(name).into_iter().flatten().cloned());
                }
            }
            doomed.extend(bindings.iter().filter_map(|binding| self.remove_binding(binding)));
        }
    }
}

/// Returns whether it was there.
fn remove_from<K: Ord>(index: &mut BindingIndex<K>, key: &K, binding: &Binding) -> bool {
    let Some(bindings) = index.get_mut(key) else { return false };
    let removed = bindings.remove(binding);
    if bindings.is_empty() {
        index.remove(key);
    }
    removed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeclaredQueue, ExchangeType};

    /// Declares an auto-delete exchange, a queue and a binding. Returns whether a check is due.
    fn declare_all(declared: &mut Declared, name: &str) -> bool {
        let exchange = Exchange { auto_delete: true, ..Exchange::new(name, ExchangeType::Fanout) };
        let reply = Reply::Declared(DeclaredQueue { name: name.into(), warnings: Vec::new() });
        declared.note(&Request::DeclareExchange(exchange), &Reply::Done);
        declared.note(&Request::DeclareQueue(Queue::new(name)), &reply);
        declared.note(&Request::Bind((name, name, "").into()), &Reply::Done)
    }

    fn is_empty(declared: &Declared) -> bool {
        let Declared { names, by_source, by_destination, .. } = declared;
        declared.entries() + names.len() + by_source.len() + by_destination.len() == 0
    }

    #[test]
    fn a_deleted_queue_leaves_nothing_behind_even_after_a_new_name() {
        let mut declared = Declared::default();
        declare_all(&mut declared, "a");
        declared.rename("a", "b");
        assert_eq!((declared.entries(), declared.present_name("a")), (3, Some("b".into())));
        declared.note(&Request::DeleteQueue("b".into(), Default::default()), &Reply::Count(0));
        assert!(is_empty(&declared));
    }

    #[test]
    fn what_others_delete_does_not_pile_up() {
        let mut declared = Declared::default();
        for number in 0..5000 {
            if declare_all(&mut declared, &number.to_string()) {
                declared.keep_only(&HashSet::default(), &HashSet::default());
                assert!(is_empty(&declared));
            }
            assert!(declared.entries() < MIN_ENTRIES_TO_CHECK);
        }
    }
}
