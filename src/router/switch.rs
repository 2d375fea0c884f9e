//! The data path: frames from a ring, through the tables, to queues.

use super::divert::divert;
use super::inlet::{Inlet, Origin};
use super::link::LinkIn;
use super::memo::{Memo, Probe};
use super::queues::Queues;
use super::{BATCH_BYTES, ClientId};
use crate::queue::loans::{Buffer, Lease, Pool};
use crate::queue::{Parcel, RouteName};
use crate::routing::{Resolution, Tables};
use crate::topology::{Change, ExchangeId, QueueId, VhostId};
use foldhash::HashMap;
use ringway_ipc::Refusal;
use ringway_ipc::shm::frame::{Header, MAX_INLINE_BYTES, MAX_METADATA_BYTES, Metadata, Run, flag, kind};
use ringway_ipc::shm::loans::Place;
use ringway_ipc::shm::ring::{CACHE_LINE_BYTES, Corrupt, Frame, Reader};
use std::sync::Arc;

const LARGE_BODY_BYTES: usize = 1024;
const LOOK_UPS_AT_ONCE: usize = 8;

/// A prepared route, and where it led when the tables last changed.
pub struct Route {
    name: Arc<RouteName>,
    owner: Origin,
    epoch: u64,
    exchange: ExchangeId,
    queues: Vec<QueueId>,
}

pub struct Switch {
    pub tables: Tables,
    /// Counts changes to the tables, from 1.
    epoch: u64,
    routes: Vec<Option<Route>>,
    /// For each exchange, the messages that reached no queue.
    unroutable: Vec<u64>,
    memo: Memo,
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
        let (routes, unroutable, memo, metadata, loan_pools) = Default::default();
        let max_inline_bytes = max_message_bytes.min(MAX_INLINE_BYTES);
        Switch {
            tables,
            epoch: 1,
            routes,
            unroutable,
            memo,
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
        self.memo.invalidate();
        self.epoch += 1;
    }

    pub fn unroutable(&self, exchange: ExchangeId) -> u64 {
        self.unroutable[exchange.0 as usize]
    }

    /// Defines a route id, or with `None` frees it.
    pub fn set_route(&mut self, id: u32, route: Option<(Arc<RouteName>, Origin)>) {
        self.routes.resize_with(self.routes.len().max(id as usize + 1), || None);
        self.routes[id as usize] =
            route.map(|(name, owner)| Route { name, owner, epoch: 0, exchange: ExchangeId(0), queues: Vec::new() });
    }

    /// Routes about [`BATCH_BYTES`] of a publisher's frames, at most. The caller then commits.
    /// Returns the bytes routed.
    #[inline]
    pub fn route_batch(&mut self, inlet: &mut Inlet) -> Result<usize, Corrupt> {
        let mut bytes = 0;
        while bytes < BATCH_BYTES {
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
                let remembered = self.route_remembered(inlet, BATCH_BYTES - bytes);
                bytes += remembered;
                if remembered > 0 {
                    continue;
                }
            } else if !inlet.sends_runs
                && let lone @ 1.. = self.route_prepared(inlet, header, BATCH_BYTES - bytes)
            {
                bytes += lone;
                continue;
            }
            if bytes > 0 && header.metadata_len() > 0 {
                inlet.reader.read_ahead(0);
            }
            let Some(len) = self.route_run(inlet, header, None)? else { break };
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
        let routed = self.route_run(inlet, header, Some(&loan))?;
        inlet.waiting_loan = routed.is_none().then_some(loan);
        Ok(routed)
    }

    /// Routes frames from that with `header` on, for as long as each is on a prepared route whose queues are known,
    /// has no properties, and starts no run. Whatever stops it is left for `route_batch`. Returns the bytes routed.
    #[inline(always)]
    fn route_prepared(&mut self, inlet: &mut Inlet, header: Header, max_bytes: usize) -> usize {
        let (reader, client) = (&inlet.reader, inlet.origin.client);
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        let mut next = (header.kind() == kind::MESSAGE).then(|| reader.frame(header));
        while let Some(frame @ Frame { header, .. }) = next
            && header.metadata_len() == 0
            && allows(header, flag::MANDATORY, self.max_inline_bytes)
            && let Some(Some(route)) = self.routes.get(header.route() as usize)
            && route.owner.client == client
            && route.epoch == self.epoch
            && !route.queues.is_empty()
        {
            let end = bytes + header.stride();
            next = if end < max_bytes { reader.message_ahead(end) } else { None };
            if next.is_some_and(|next| next.header == header)
                || !self.queues.deliver_one(header, Some(&route.name), &[], frame.body(), &route.queues)
            {
                break;
            }
            if count > 0 {
                reader.read_ahead(bytes);
            }
            (bytes, count) = (end, count + 1);
            clear += usize::from(self.queues.obstacles.is_empty());
        }
        inlet.reader.advance(bytes);
        inlet.note_routed(count, clear);
        bytes
    }

    /// Routes frames for as long as the memo knows them. Whatever stops it is left for `route_batch`. Returns the bytes routed.
    #[inline(never)]
    fn route_remembered(&mut self, inlet: &mut Inlet, max_bytes: usize) -> usize {
        let (reader, vhost) = (&inlet.reader, inlet.origin.vhost);
        let Some(first) = self.probe(reader, 0, vhost) else { return 0 };
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        // The look-ups of a group are all started before any is needed, so that their cache misses overlap.
        let (mut group, mut len, mut end) = ([first; LOOK_UPS_AT_ONCE], 1, first.0.header.stride());
        'groups: while len > 0 {
            for &(frame, probe) in &group[..len] {
                let Some((metadata, queues)) = self.memo.find(probe, frame.content()) else { break 'groups };
                if !self.queues.deliver_one(frame.header, None, metadata, frame.body(), queues) {
                    break 'groups;
                }
                (bytes, count) = (bytes + frame.header.stride(), count + 1);
                clear += usize::from(self.queues.obstacles.is_empty());
            }
            len = 0;
            while len < LOOK_UPS_AT_ONCE
                && end < max_bytes
                && let Some(next) = self.probe(reader, end, vhost)
            {
                reader.read_ahead(end);
                (group[len], len, end) = (next, len + 1, end + next.0.header.stride());
            }
        }
        inlet.reader.advance(bytes);
        inlet.note_routed(count, clear);
        bytes
    }

    #[inline(always)]
    fn probe<'a>(&self, reader: &'a Reader, distance: usize, vhost: VhostId) -> Option<(Frame<'a>, Probe)> {
        let frame = reader.message_ahead(distance).filter(|frame| {
            frame.header.route() == 0 && allows(frame.header, flag::MANDATORY, self.max_inline_bytes)
        })?;
        Some((frame, self.memo.probe(vhost, frame.header.metadata_len(), frame.content())?))
    }

    /// Routes the run that starts with `header`, moves past it, and returns its bytes. `None` if a link has no room.
    #[inline(always)]
    fn route_run(
        &mut self,
        inlet: &mut Inlet,
        header: Header,
        loan: Option<&Arc<Lease>>,
    ) -> Result<Option<usize>, Corrupt> {
        let Inlet { reader, origin, routed, returns, replies, .. } = inlet;
        if header.metadata_len() > MAX_METADATA_BYTES {
            return Err(Corrupt("a frame's metadata is too long"));
        }
        let mut run = private_run(reader, header, &mut self.metadata, if loan.is_some() { 0 } else { BATCH_BYTES });
        let mut len = run.bytes();
        if let Some(loan) = loan {
            run = Parcel::loaned(header, run.metadata, None, loan).run;
        } else if header.kind() == kind::PACKED {
            len = header.stride();
            run =
                Run::unpack(header, run.metadata, run.body(0)).ok_or(Corrupt("a packed frame's lengths do not fit"))?;
        }
        // Finding a run of small frames has fetched it already, and large bodies copy at full speed.
        if run.count > 1 && header.stride() > CACHE_LINE_BYTES && run.step < LARGE_BODY_BYTES {
            reader.fetch(len);
        }
        let max_bytes = if loan.is_some() { self.max_message_bytes } else { self.max_inline_bytes };
        if !allows(run.header, flag::MANDATORY | flag::PERSISTENT, max_bytes) {
            return Err(Corrupt("a frame's flags or size are not allowed"));
        }
        let (route, resolution) = match header.route() {
            0 => {
                let metadata = Metadata::parse(run.metadata).ok_or(Corrupt("a frame's names are cut short"))?;
                let resolution = self.tables.resolve(origin.vhost, metadata);
                if let Ok(resolution) = &resolution
                    && resolution.flags == 0
                    && !self.queues.may_reply(resolution.queues)
                {
                    self.memo.remember(origin.vhost, run.metadata, resolution);
                }
                (None, resolution)
            }
            id => {
                let route = self.routes.get_mut(id as usize).and_then(Option::as_mut);
                let route = route.filter(|route| route.owner.client == origin.client);
                let route = route.ok_or(Corrupt("a frame has a route id that is not its connection's"))?;
                let (name, resolution) = route.resolve(run.metadata, &mut self.tables, self.epoch);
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

impl Route {
    /// Without properties, only a change to the tables can change where a route leads.
    #[inline(always)]
    fn resolve<'a>(
        &'a mut self,
        properties: &[u8],
        tables: &'a mut Tables,
        epoch: u64,
    ) -> (&'a Arc<RouteName>, Result<Resolution<'a>, Box<Refusal>>) {
        if !properties.is_empty() {
            return (&self.name, tables.resolve(self.owner.vhost, self.name.with(properties)));
        }
        if self.epoch != epoch {
            match tables.resolve(self.owner.vhost, self.name.with(&[])) {
                Ok(resolution) => {
                    resolution.queues.clone_into(&mut self.queues);
                    (self.exchange, self.epoch) = (resolution.exchange, epoch);
                }
                Err(refusal) => return (&self.name, Err(refusal)),
            }
        }
        (&self.name, Ok(Resolution { exchange: self.exchange, queues: &self.queues, has_bcc: false, flags: 0 }))
    }
}

#[inline(always)]
fn allows(header: Header, flags: u8, max_message_bytes: usize) -> bool {
    header.flags() & !flags == 0 && header.body_len() <= max_message_bytes
}

/// The run that starts with `header`, with its metadata copied to where the publisher cannot change it.
#[inline(always)]
fn private_run<'a>(reader: &'a Reader, header: Header, metadata: &'a mut Vec<u8>, max_bytes: usize) -> Run<'a> {
    metadata.clear();
    reader.frame(header).metadata().append_to(metadata);
    reader.run(header, metadata, max_bytes)
}
