//! Tight loops for messages that start no run, and whose queues are already known.

use super::memo::Probe;
use super::{Switch, allows};
use crate::router::{ClientId, Inlet};
use crate::topology::VhostId;
use ringway_ipc::shm::frame::{Header, flag, kind};
use ringway_ipc::shm::ring::{Frame, Reader};

const LOOK_UPS_AT_ONCE: usize = 8;

impl Switch {
    /// Routes the next frame, if its queues are known. The caller then commits.
    #[inline(always)]
    pub fn route_one(&mut self, inlet: &mut Inlet) -> bool {
        let Some(frame @ Frame { header, .. }) = inlet.reader.message_ahead(0) else { return false };
        let delivered = if header.route() == 0 {
            let probe = self.probe(&inlet.reader, 0, inlet.origin.vhost);
            probe.is_some_and(|(frame, probe)| self.deliver_remembered::<true>(frame, probe))
        } else {
            self.deliver_prepared::<true>(frame, inlet.origin.client)
        };
        if delivered {
            inlet.reader.advance(header.stride());
            inlet.note_routed(1, self.queues.obstacles.is_empty().into());
            self.memo.count_hits((header.route() == 0).into());
        }
        delivered
    }

    /// For a message without properties, on a prepared route whose queues are known.
    #[inline(always)]
    fn deliver_prepared<const URGENT: bool>(&mut self, frame: Frame<'_>, client: ClientId) -> bool {
        let header = frame.header;
        if header.metadata_len() == 0
            && allows(header, flag::MANDATORY, self.max_inline_bytes)
            && let Some(Some(route)) = self.routes.get(header.route() as usize)
            && route.owner.client == client
            && route.epoch == self.tables.changes().epoch()
            && !route.queues.is_empty()
        {
            return self.queues.deliver_one::<URGENT>(header, Some(&route.name), &[], frame.body(), &route.queues);
        }
        false
    }

    #[inline(always)]
    fn deliver_remembered<const URGENT: bool>(&mut self, frame: Frame<'_>, probe: Probe) -> bool {
        let Some((metadata, queues)) = self.memo.find(probe, frame.content(), self.tables.changes()) else {
            return false;
        };
        self.queues.deliver_one::<URGENT>(frame.header, None, metadata, frame.body(), queues.as_slice())
    }

    /// Routes frames from that with `header` on, for as long as `deliver_prepared` takes each
    /// and it starts no run. Whatever stops it is left for `route_batch`. Returns the bytes routed.
    #[inline(always)]
    pub(super) fn route_prepared(&mut self, inlet: &mut Inlet, header: Header, max_bytes: usize) -> usize {
        let (reader, client) = (&inlet.reader, inlet.origin.client);
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        let mut next = (header.kind() == kind::MESSAGE).then(|| reader.frame(header));
        while let Some(frame @ Frame { header, .. }) = next {
            let end = bytes + header.stride();
            next = if end < max_bytes { reader.message_ahead(end) } else { None };
            if next.is_some_and(|next| next.header == header) || !self.deliver_prepared::<false>(frame, client) {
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
    pub(super) fn route_remembered(&mut self, inlet: &mut Inlet, max_bytes: usize) -> usize {
        let (reader, vhost) = (&inlet.reader, inlet.origin.vhost);
        let Some(first) = self.probe(reader, 0, vhost) else { return 0 };
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        // The look-ups of a group are all started before any is needed, so that their cache misses overlap.
        let (mut group, mut len, mut end) = ([first; LOOK_UPS_AT_ONCE], 1, first.0.header.stride());
        'groups: while len > 0 {
            for &(frame, probe) in &group[..len] {
                if !self.deliver_remembered::<false>(frame, probe) {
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
        self.memo.count_hits(count);
        self.together.note_remembered(count);
        bytes
    }

    #[inline(always)]
    fn probe<'a>(&self, reader: &'a Reader, distance: usize, vhost: VhostId) -> Option<(Frame<'a>, Probe)> {
        let frame = reader.message_ahead(distance).filter(|frame| {
            frame.header.route() == 0 && allows(frame.header, flag::MANDATORY, self.max_inline_bytes)
        })?;
        Some((frame, self.memo.probe(vhost, frame.header.metadata_len(), frame.content())?))
    }
}
