//! A router's copy of the topology, and a message's way from exchange to exchange.

use super::byte_map::{ByteMap, Key, Short};
use super::footprint::{ChangeLog, Footprint};
use super::matchers::{Indexes, Matcher};
use super::message::Message;
use super::targets::Union;
use crate::topology::{Change, Edge, ExchangeId, QueueId, Target, VhostId, is_retainer_name};
use ringway_ipc::shm::frame::Metadata;
use ringway_ipc::{ExchangeType, Refusal, Table};
use std::sync::Arc;

/// Where a message goes.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Resolution<'a> {
    /// The exchange that it was published to.
    pub exchange: ExchangeId,
    /// The queues that it reaches, each once.
    pub queues: &'a [QueueId],
    /// Whether its properties have a `BCC` header, which consumers must not see.
    pub has_bcc: bool,
    /// The frame flags that its properties call for: `PERSISTENT` and `EXPIRES`.
    pub flags: u8,
    /// Whether that exchange has no alternate, retainer or binding to another.
    pub is_one_hop: bool,
    /// Whether any header, even one that is no `CC` or `BCC`, could have changed its queues.
    pub may_read_headers: bool,
}

/// A message whose look-up is part of a batch: see [`Tables::start_batch`].
#[derive(Clone, Copy)]
pub struct Ticket {
    exchange: ExchangeId,
    flags: u8,
    number: u32,
}

/// The way that a message would take, for [`explain`](super::explain()).
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct Trace {
    pub(super) vhost: VhostId,
    pub(super) visits: Vec<Visit>,
    pub(super) queues: Vec<QueueId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) struct Visit {
    pub exchange: ExchangeId,
    /// The alternate exchange, if it took the message.
    pub alternate: Option<ExchangeId>,
}

struct Exchange {
    vhost: VhostId,
    name: Arc<str>,
    internal: bool,
    alternate: Option<Arc<str>>,
    retainer: Option<QueueId>,
    /// Its bindings that lead to exchanges, and its retainer: with any, one look at its matcher is not enough.
    detours: u32,
    matcher: Matcher,
}

impl Exchange {
    /// Whether its own bindings to queues are all that matters.
    #[inline(always)]
    fn is_the_only_hop(&self) -> bool {
        self.detours == 0 && self.alternate.is_none()
    }
}

struct Vhost {
    exchanges: ByteMap<ExchangeId>,
    /// The default exchange's bindings. They are kept here, as queues may come before it does.
    queues: Matcher,
}

/// Vhosts and exchanges, by id.
#[derive(Default)]
struct Directory {
    vhosts: Vec<Vhost>,
    exchanges: Vec<Option<Exchange>>,
}

/// Everything that one router needs to route.
pub struct Tables {
    directory: Directory,
    indexes: Indexes,
    /// The last exchange that was published to, as the next is usually the same.
    last_entry: Option<(VhostId, Short, ExchangeId)>,
    reached: Union,
    changes: ChangeLog,
}

impl Tables {
    /// Empty tables. The budget is shared by all topic exchanges.
    pub fn new(max_topic_cache_bytes: usize) -> Tables {
        Tables {
            directory: Directory::default(),
            indexes: Indexes::new(max_topic_cache_bytes),
            last_entry: None,
            reached: Union::default(),
            changes: ChangeLog::default(),
        }
    }

    /// Follows one change. Changes come in the order in which the topology made them.
    pub fn apply(&mut self, change: &Change) {
        self.changes.note(self.directory.footprint(change));
        let Tables { directory, indexes, .. } = self;
        match change {
            Change::AddExchange { id, vhost, name, kind, internal } => {
                directory.vhost_mut(*vhost).exchanges.insert((**name).into(), *id);
                *slot(&mut directory.exchanges, id.0, || None) = Some(Exchange {
                    vhost: *vhost,
                    name: name.clone(),
                    internal: *internal,
                    alternate: None,
                    retainer: None,
                    detours: 0,
                    matcher: Matcher::new(*id, *kind),
                });
            }
            Change::SetAlternate { id, alternate } => directory.exchange_mut(*id).alternate = alternate.clone(),
            Change::SetRetainer { id, queue } => {
                let exchange = directory.exchange_mut(*id);
                exchange.retainer = Some(*queue);
                exchange.detours += 1;
            }
            Change::RemoveExchange(id) => {
                let exchange = directory.exchanges[id.0 as usize].take().expect(ADDED_FIRST);
                directory.vhost_mut(exchange.vhost).exchanges.remove((*exchange.name).into());
                self.last_entry = None;
            }
            Change::SetQueueRules { .. } => {}
            Change::AddQueue { name, .. } | Change::RemoveQueue { name, .. } if is_retainer_name(name) => {}
            Change::AddQueue { id, vhost, name, .. } => {
                directory.vhost_mut(*vhost).queues.bind(indexes, &default_binding(*id, name));
            }
            Change::RemoveQueue { id, vhost, name } => {
                directory.vhost_mut(*vhost).queues.unbind(indexes, &default_binding(*id, name));
            }
            Change::Bind(edge) => {
                let source = directory.exchange_mut(edge.source);
                source.detours += u32::from(matches!(edge.target, Target::Exchange(_)));
                source.matcher.bind(indexes, edge);
            }
            Change::Unbind(edge) => {
                let source = directory.exchange_mut(edge.source);
                source.detours -= u32::from(matches!(edge.target, Target::Exchange(_)));
                source.matcher.unbind(indexes, edge);
            }
        }
    }

    /// What changes have left to be freed, which takes too long for a router.
    pub fn take_litter(&mut self) -> Vec<Box<dyn Send>> {
        std::mem::take(&mut self.indexes.litter)
    }

    /// The latest changes.
    #[inline(always)]
    pub fn changes(&self) -> &ChangeLog {
        &self.changes
    }

    /// Checks a message's properties. If it goes where it would without them, returns the flags that they call for.
    #[inline]
    pub fn flags_alone(properties: &[u8], may_read_headers: bool) -> Option<u8> {
        let message = Message::check(Metadata { properties, ..Metadata::default() }).ok()?;
        (message.headers.is_empty() || !may_read_headers && !message.has_copies).then_some(message.flags)
    }

    /// Finds the queues for a message. `metadata` may be anything that a client sent.
    #[inline]
    pub fn resolve(&mut self, vhost: VhostId, metadata: Metadata<'_>) -> Result<Resolution<'_>, Box<Refusal>> {
        let id = self.entry(vhost, metadata.exchange)?;
        let message = Message::check(metadata)?;
        let Tables { directory, indexes, reached, .. } = self;
        let exchange = directory.exchange(id);
        let is_one_hop = exchange.is_the_only_hop();
        let queues = if is_one_hop && !message.has_copies {
            directory.matcher(exchange).targets(indexes, message.key, message.headers).queues
        } else {
            directory.walk(id, &message, indexes, reached, |_| {})
        };
        let may_read_headers = !is_one_hop || matches!(exchange.matcher, Matcher::Headers(_));
        Ok(Resolution {
            exchange: id,
            queues,
            has_bcc: message.has_bcc,
            flags: message.flags,
            is_one_hop,
            may_read_headers,
        })
    }

    /// Starts a batch, which is the quickest way through a topic exchange: [`Tables::add_to_batch`] for each message, [`Tables::finish_batch`], and [`Tables::redeem`] for
    /// each ticket. Any other change or look-up voids the tickets.
    #[inline(always)]
    pub fn start_batch(&mut self) {
        self.indexes.topic.start_batch();
    }

    /// `None` unless the message is sound, and one topic exchange decides by one key where it goes.
    #[inline(always)]
    pub fn add_to_batch(&mut self, vhost: VhostId, metadata: Metadata<'_>) -> Option<Ticket> {
        let id = self.entry(vhost, metadata.exchange).ok()?;
        let (exchange, message) = (self.directory.exchange(id), Message::check(metadata).ok()?);
        if !matches!(exchange.matcher, Matcher::Topic(_)) || !exchange.is_the_only_hop() || message.has_copies {
            return None;
        }
        Some(Ticket { exchange: id, flags: message.flags, number: self.indexes.topic.add_to_batch(id, message.key) })
    }

    /// Completes the batch's look-ups.
    #[inline(always)]
    pub fn finish_batch(&mut self) {
        self.indexes.topic.finish_batch();
    }

    /// Where a message of the finished batch goes.
    #[inline(always)]
    pub fn redeem(&mut self, Ticket { exchange, flags, number }: Ticket) -> Resolution<'_> {
        Resolution {
            exchange,
            queues: self.indexes.topic.found(number).queues,
            has_bcc: false,
            flags,
            is_one_hop: true,
            may_read_headers: false,
        }
    }

    /// Like [`Tables::resolve`], but records the way.
    pub fn trace(&mut self, vhost: VhostId, metadata: Metadata<'_>) -> Result<Trace, Box<Refusal>> {
        let id = self.entry(vhost, metadata.exchange)?;
        let message = Message::check(metadata)?;
        let mut visits = Vec::new();
        let queues =
            self.directory.walk(id, &message, &mut self.indexes, &mut self.reached, |visit| visits.push(visit));
        Ok(Trace { vhost, queues: queues.into(), visits })
    }

    /// The queues that a message reaches from any exchange, even an internal one. None if it is missing.
    pub(super) fn reach(&mut self, vhost: VhostId, exchange: &str, message: &Message<'_>) -> &[QueueId] {
        let Some(id) = self.directory.find(vhost, exchange.into()) else { return &[] };
        self.directory.walk(id, message, &mut self.indexes, &mut self.reached, |_| {})
    }

    /// Whether one of the exchange's own bindings takes a message to `queue`.
    pub(super) fn binds(&mut self, exchange: ExchangeId, queue: QueueId, message: &Message<'_>) -> bool {
        self.reached.clear();
        self.directory.exchange(exchange).matcher.collect(&mut self.indexes, message, &mut self.reached);
        self.reached.view().queues.contains(&queue)
    }

    pub(super) fn queue_named(&mut self, vhost: VhostId, name: &[u8]) -> Option<QueueId> {
        let queues = &self.directory.vhosts.get(vhost.0 as usize)?.queues;
        queues.targets(&mut self.indexes, name, &[]).queues.first().copied()
    }

    /// The exchange of that name, if clients may publish to it.
    #[inline(always)]
    fn entry(&mut self, vhost: VhostId, name: &[u8]) -> Result<ExchangeId, Box<Refusal>> {
        match self.last_entry {
            Some((last_vhost, last_name, id)) if last_vhost == vhost && Short::new(name) == Some(last_name) => Ok(id),
            _ => self.look_up_entry(vhost, name),
        }
    }

    fn look_up_entry(&mut self, vhost: VhostId, name: &[u8]) -> Result<ExchangeId, Box<Refusal>> {
        let text = || String::from_utf8_lossy(name).into_owned();
        let id = self.directory.find(vhost, name.into()).ok_or_else(|| Refusal::NoSuchExchange(text()))?;
        if self.directory.exchange(id).internal {
            return Err(Refusal::InternalExchange(text()).into());
        }
        self.last_entry = Short::new(name).map(|name| (vhost, name, id));
        Ok(id)
    }
}

const ADDED_FIRST: &str = "an exchange is added before it is used";

impl Directory {
    #[inline(always)]
    fn exchange(&self, id: ExchangeId) -> &Exchange {
        self.exchanges[id.0 as usize].as_ref().expect(ADDED_FIRST)
    }

    fn exchange_mut(&mut self, id: ExchangeId) -> &mut Exchange {
        self.exchanges[id.0 as usize].as_mut().expect(ADDED_FIRST)
    }

    fn vhost_mut(&mut self, id: VhostId) -> &mut Vhost {
        let empty = || Vhost { exchanges: ByteMap::default(), queues: Matcher::new(UNREAD, ExchangeType::Direct) };
        slot(&mut self.vhosts, id.0, empty)
    }

    fn find(&self, vhost: VhostId, name: Key<'_>) -> Option<ExchangeId> {
        self.vhosts.get(vhost.0 as usize)?.exchanges.get(name).copied()
    }

    #[inline(always)]
    fn matcher<'a>(&'a self, exchange: &'a Exchange) -> &'a Matcher {
        if exchange.name.is_empty() { &self.vhosts[exchange.vhost.0 as usize].queues } else { &exchange.matcher }
    }

    /// That of a change which has yet to be made.
    fn footprint(&self, change: &Change) -> Footprint {
        match change {
            Change::Bind(edge) | Change::Unbind(edge) => {
                let reads_key = matches!(self.exchange(edge.source).matcher, Matcher::Direct(_) | Matcher::Topic(_));
                let key = if reads_key { edge.key.as_bytes() } else { &[] };
                let queue = match (change, edge.target) {
                    (Change::Unbind(_), Target::Queue(queue)) => Footprint::of_queue(queue),
                    _ => Footprint::default(),
                };
                Footprint::of_exchange(edge.source) | Footprint::of_words(key) | queue
            }
            Change::AddQueue { name, .. } | Change::RemoveQueue { name, .. } => Footprint::of_words(name.as_bytes()),
            _ => Footprint::default(),
        }
    }

    /// Visits each exchange that the message reaches once, breadth first, and returns the queues.
    #[inline(never)]
    fn walk<'a>(
        &self,
        entry: ExchangeId,
        message: &Message<'_>,
        indexes: &mut Indexes,
        reached: &'a mut Union,
        mut observe: impl FnMut(Visit),
    ) -> &'a [QueueId] {
        reached.clear();
        reached.add_exchange(entry);
        let mut visited = 0;
        while let Some(&id) = reached.view().exchanges.get(visited) {
            visited += 1;
            let exchange = self.exchange(id);
            let matched = self.matcher(exchange).collect(indexes, message, reached);
            if let Some(retainer) = exchange.retainer {
                reached.add_queue(retainer);
            }
            let alternate_name = exchange.alternate.as_deref().filter(|_| !matched);
            let alternate = alternate_name.and_then(|name| self.find(exchange.vhost, name.into()));
            if let Some(alternate) = alternate {
                reached.add_exchange(alternate);
            }
            observe(Visit { exchange: id, alternate });
        }
        reached.view().queues
    }
}

/// A direct matcher never reads its exchange's id.
const UNREAD: ExchangeId = ExchangeId(0);

pub(super) fn default_binding(queue: QueueId, name: &str) -> Edge {
    Edge { source: UNREAD, target: Target::Queue(queue), key: name.into(), arguments: Table::new() }
}

/// The item at `index`, for which the list grows if need be.
fn slot<T>(list: &mut Vec<T>, index: u32, vacant: impl FnMut() -> T) -> &mut T {
    list.resize_with(list.len().max(index as usize + 1), vacant);
    &mut list[index as usize]
}
