//! The data path: frames from a ring, through the tables, to queues.

mod by_names;
mod lone;
mod memo;
mod route;
mod together;

use super::divert::divert;
use super::inlet::{Inlet, Origin};
use super::link::LinkIn;
use super::queues::Queues;
use super::{BATCH_BYTES, ClientId};
use crate::queue::loans::{Buffer, Lease, Pool};
use crate::queue::{Parcel, RouteName};
use crate::routing::{Footprint, Resolution, Tables, Ticket};
use crate::topology::{Change, ExchangeId};
use by_names::ByNames;
use foldhash::HashMap;
use memo::Memo;
use ringway_ipc::shm::frame::{Header, MAX_INLINE_BYTES, MAX_METADATA_BYTES, Metadata, Run, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::ring::{Corrupt, LARGE_FRAME_BYTES, Reader};
use route::Route;
use std::sync::Arc;
use together::Together;

/// What is already known of a frame.
#[derive(Clone, Copy)]
enum Known<'a> {
    Nothing,
    Loan(&'a Arc<Lease>),
    /// Where its metadata starts in the private copy, and its look-up.
    Ticket(usize, Ticket),
}

pub struct Switch {
    pub tables: Tables,
    routes: Vec<Option<Route>>,
    /// For each exchange, the messages that reached no queue.
    unroutable: Vec<u64>,
    memo: Memo,
    by_names: ByNames,
    together: Together,
    /// The private copy of the metadata in hand.
    metadata: Vec<u8>,
    max_message_bytes: usize,
    max_inline_bytes: usize,
    /// The open pools of loans, each with its client.
    pub loan_pools: HashMap<u64, (ClientId, Arc<Pool>)>,
    pub queues: Queues,
}

impl Switch {
    pub fn new(tables: Tables, queues: Queues, max_message_bytes: usize) -> Switch {
        let (routes, unroutable, memo, by_names, together, metadata, loan_pools) = Default::default();
        let max_inline_bytes = max_message_bytes.min(MAX_INLINE_BYTES);
        Switch {
            tables,
            routes,
            unroutable,
            memo,
            by_names,
            together,
            metadata,
            max_message_bytes,
            max_inline_bytes,
            loan_pools,
            queues,
        }
    }

    pub fn apply(&mut self, change: &Change) {
        if let Change::AddExchange { id, .. } = *change {
            self.unroutable.resize(self.unroutable.len().max(id.0 as usize + 1), 0);
            self.unroutable[id.0 as usize] = 0;
        }
        if let Change::AddQueue { id, rules, .. } | Change::SetQueueRules { id, rules } = change {
            self.queues.set_rules(*id, rules);
        }
        self.tables.apply(change);
        self.memo.note_change(self.tables.changes());
        self.by_names.memo.note_change(self.tables.changes());
    }

    pub fn unroutable(&self, exchange: ExchangeId) -> u64 {
        self.unroutable[exchange.0 as usize]
    }

    /// Defines a route id, or with `None` frees it.
    pub fn set_route(&mut self, id: u32, route: Option<(Arc<RouteName>, Origin)>) {
        self.routes.resize_with(self.routes.len().max(id as usize + 1), || None);
        self.routes[id as usize] = route.map(|(name, owner)| Route::new(name, owner));
    }

    /// Routes about one batch of a publisher's frames, at most. The caller then commits. Returns the bytes routed.
    #[inline]
    pub fn route_batch(&mut self, inlet: &mut Inlet) -> Result<usize, Corrupt> {
        let (mut bytes, max_bytes) = (0, inlet.pace.batch_bytes);
        while bytes < max_bytes {
            let Some(header) = inlet.reader.peek()? else { break };
            if header.kind() == kind::WRAP {
                inlet.reader.wrap();
                if inlet.reader.is_a_ring_past(inlet.released) {
                    return Err(Corrupt("it wrote past the space that it was given"));
                }
                bytes += header.stride();
                continue;
            }
            if !matches!(header.kind(), kind::MESSAGE | kind::PACKED) {
                // A loan may cost as much as many batches, and the budget hears of that only at the commit.
                return Ok(bytes + self.route_loan(inlet, header)?.unwrap_or(0));
            }
            if header.route() == 0 {
                let mut named = match self.memo.is_off() {
                    false => self.route_remembered(inlet, max_bytes - bytes),
                    true => self.route_by_names(inlet, max_bytes - bytes),
                };
                if named == 0 {
                    named = self.route_together(inlet, max_bytes - bytes)?;
                }
                if named > 0 {
                    bytes += named;
                    continue;
                }
            } else if !inlet.sends_runs
                && let lone @ 1.. = self.route_prepared(inlet, max_bytes - bytes)
            {
                bytes += lone;
                continue;
            }
            if bytes > 0 && header.metadata_len() > 0 {
                inlet.reader.read_ahead(0);
            }
            let Some(len) = self.route_run(inlet, header, Known::Nothing)? else { break };
            bytes += len;
        }
        Ok(bytes)
    }

    /// Routes the frame with `header`, which can only be a loan, and returns its bytes. `None` if a link has no room.
    #[inline(never)]
    fn route_loan(&mut self, inlet: &mut Inlet, header: Header) -> Result<Option<usize>, Corrupt> {
        if header.kind() != kind::LOAN {
            return Err(Corrupt("a frame is of a kind that only routers write"));
        }
        let loan = inlet.waiting_loan.take().map(Ok).unwrap_or_else(|| {
            let place = Place::read(inlet.reader.frame(header).body()).ok_or(Corrupt("a loan is cut short"))?;
            let pool = self.loan_pools.get(&place.pool).filter(|(client, _)| *client == inlet.origin.client);
            let (_, pool) = pool.ok_or(Corrupt("a loan is from a pool that is not its connection's"))?;
            Buffer::at(place, pool, &self.queues.context.budget).map(Lease::new)
        })?;
        let routed = self.route_run(inlet, header, Known::Loan(&loan))?;
        inlet.waiting_loan = routed.is_none().then_some(loan);
        Ok(routed)
    }

    /// Routes the run that starts with `header`, moves past it, and returns its bytes. `None` if a link has no room.
    #[inline(always)]
    fn route_run(&mut self, inlet: &mut Inlet, header: Header, known: Known<'_>) -> Result<Option<usize>, Corrupt> {
        let Inlet { reader, origin, routed, returns, replies, pace, .. } = inlet;
        if header.metadata_len() > MAX_METADATA_BYTES {
            return Err(Corrupt("a frame's metadata is too long"));
        }
        let (mut run, loan) = match known {
            Known::Nothing => (private_run(reader, header, &mut self.metadata, pace.batch_bytes), None),
            Known::Loan(loan) => (private_run(reader, header, &mut self.metadata, 0), Some(loan)),
            Known::Ticket(at, _) => {
                (Run::one(header, &self.metadata[at..][..header.metadata_len()], reader.frame(header).body()), None)
            }
        };
        let mut len = run.bytes();
        if let Some(loan) = loan {
            run = Parcel::loaned(header, run.metadata, None, loan).run;
        } else if header.kind() == kind::PACKED {
            len = header.stride();
            run =
                Run::unpack(header, run.metadata, run.body(0)).ok_or(Corrupt("a packed frame's lengths do not fit"))?;
            if run.count > 1 && run.step < LARGE_FRAME_BYTES {
                reader.fetch(len);
            }
        }
        let max_bytes = if loan.is_some() { self.max_message_bytes } else { self.max_inline_bytes };
        if !allows(run.header, flag::MANDATORY | flag::PERSISTENT, max_bytes) {
            return Err(Corrupt("a frame's flags or size are not allowed"));
        }
        let epoch = self.tables.changes().epoch();
        let (route, resolution) = match header.route() {
            0 => {
                let metadata = || Metadata::parse(run.metadata).ok_or(Corrupt("a frame's names are cut short"));
                let resolution = match known {
                    Known::Ticket(_, ticket) => Ok(self.tables.redeem(ticket)),
                    _ => self.tables.resolve(origin.vhost, metadata()?),
                };
                if let Ok(resolution) = &resolution
                    && !self.queues.may_reply(resolution.queues)
                {
                    if self.memo.wants(run.metadata, resolution) {
                        let footprint = Footprint::of_message(metadata()?, resolution);
                        self.memo.remember(origin.vhost, run.metadata, resolution.queues, epoch, footprint);
                    } else if self.memo.is_off() && !metadata()?.properties.is_empty() {
                        self.by_names.remember(origin.vhost, run.metadata, resolution, epoch);
                    }
                }
                (None, resolution)
            }
            id => {
                let route = self.routes.get_mut(id as usize).and_then(Option::as_mut);
                let route = route.filter(|route| route.owner.client == origin.client);
                let route = route.ok_or(Corrupt("a frame has a route id that is not its connection's"))?;
                let (name, resolution) = route.resolve(run.metadata, &mut self.tables);
                (Some(name), resolution)
            }
        };
        let parcel = Parcel { loan, ..Parcel::new(run, route) };
        let delivered = match resolution {
            Ok(Resolution { queues: queues @ [_, ..], has_bcc: false, flags: 0, .. })
                if loan.is_none() && self.queues.deliver_plain(run, route, queues) =>
            {
                true
            }
            _ => divert(parcel, resolution, &mut self.queues, &mut self.unroutable, returns, replies, *routed + 1),
        };
        if !delivered {
            return Ok(None);
        }
        let count = run.count;
        inlet.sends_runs = count > 1;
        inlet.reader.advance(len);
        inlet.note_routed(count, if self.queues.obstacles.is_empty() { count } else { 0 });
        Ok(Some(len))
    }

    /// Delivers about [`BATCH_BYTES`] of what another router has sent, at most. Returns the bytes.
    pub fn drain_link(&mut self, link: &mut LinkIn) -> usize {
        let mut bytes = 0;
        while bytes < BATCH_BYTES {
            let Some(header) = link.reader.peek().expect("only routers write a link") else { break };
            let loan = link.take_loan(header);
            if header.kind() != kind::MESSAGE && loan.is_none() {
                link.obey(header);
                bytes += header.stride();
                continue;
            }
            let max_bytes = if loan.is_some() { 0 } else { link.max_run_bytes(header) };
            let run = private_run(&link.reader, header, &mut self.metadata, max_bytes);
            // A route is freed only after the links are drained of it.
            let route = self.routes.get(header.route() as usize).and_then(Option::as_ref).map(|route| &route.name);
            let parcel =
                loan.as_ref().map_or(Parcel::new(run, route), |loan| Parcel::loaned(header, run.metadata, route, loan));
            self.queues.replying_to(link.sender.take(), parcel, |queues| queues.deliver_here(parcel, &link.targets));
            let run_bytes = run.bytes();
            link.reader.advance(run_bytes);
            bytes += run_bytes;
        }
        if bytes > 0 {
            self.queues.commit();
            // The router that these came from follows them up.
            self.queues.obstacles.clear();
            self.queues.take_trail();
            link.reader.release();
        }
        bytes
    }
}

#[inline(always)]
fn allows(header: Header, flags: u8, max_message_bytes: usize) -> bool {
    header.flags() & !flags == 0 && header.body_len() <= max_message_bytes
}

/// Whether a message names its exchange and key, and needs nothing but delivering.
#[inline(always)]
fn suits_a_memo(header: Header, max_inline_bytes: usize) -> bool {
    header.route() == 0 && allows(header, flag::MANDATORY, max_inline_bytes)
}

/// The run that starts with `header`, with its metadata copied to where the publisher cannot change it.
#[inline(always)]
fn private_run<'a>(reader: &'a Reader, header: Header, metadata: &'a mut Vec<u8>, max_bytes: usize) -> Run<'a> {
    metadata.clear();
    reader.frame(header).metadata().append_to(metadata);
    reader.run(header, metadata, max_bytes)
}
