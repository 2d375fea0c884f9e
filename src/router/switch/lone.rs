//! Tight loops for messages that start no run, and whose queues are already known.

use super::memo::{Index, Probe, Queues};
use super::{Switch, allows, suits_a_memo};
use crate::router::{ClientId, Inlet};
use ringway_ipc::shm::frame::flag;
use ringway_ipc::shm::message_frame::MessageFrame;
use std::ops::Range;

const LOOK_UPS_AT_ONCE: usize = 16;

impl Switch {
    /// Routes the next frame, if its queues are known. The caller then commits.
    #[inline(always)]
    pub fn route_one(&mut self, inlet: &mut Inlet) -> bool {
        let Some(frame) = inlet.reader.message_ahead(0) else { return false };
        let header = frame.header();
        let delivered = if header.route() == 0 {
            let probe =
                self.memo.index(inlet.origin.vhost).and_then(|index| probe(&index, frame, self.max_inline_bytes));
            probe.is_some_and(|probe| self.deliver_remembered::<true>(frame, probe))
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
    fn deliver_prepared<const URGENT: bool>(&mut self, frame: MessageFrame<'_>, client: ClientId) -> bool {
        let header = frame.header();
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
    fn deliver_remembered<const URGENT: bool>(&mut self, frame: MessageFrame<'_>, probe: Probe) -> bool {
        let found = self.memo.find(probe, frame.padded_metadata(), self.tables.changes());
        let (header, Some((metadata, queues))) = (frame.header(), found) else { return false };
        match queues {
            Queues::One(queue) => self.queues.deliver_one::<URGENT>(header, None, metadata, frame.body(), &[queue]),
            Queues::Many(queues) => self.queues.deliver_out_of_line(header, None, metadata, frame.body(), queues),
        }
    }

    /// Routes frames for as long as `deliver_prepared` takes each and it starts no run. Whatever stops it is left for
    /// `route_batch`. Returns the bytes routed.
    #[inline(always)]
    pub(super) fn route_prepared(&mut self, inlet: &mut Inlet, max_bytes: usize) -> usize {
        let (reader, client) = (&inlet.reader, inlet.origin.client);
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        let mut next = reader.message_ahead(0);
        while let Some(frame) = next {
            let header = frame.header();
            let end = bytes + header.stride();
            next = if end < max_bytes { reader.message_ahead(end) } else { None };
            if next.is_some_and(|next| next.header() == header) || !self.deliver_prepared::<false>(frame, client) {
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
        let (mut bytes, mut count, mut clear) = (0, 0, 0);
        // The look-ups of a group are all started before any is needed, so that their cache misses overlap.
        let mut group = [None; LOOK_UPS_AT_ONCE];
        loop {
            let started = self.start_look_ups(inlet, bytes..max_bytes, &mut group);
            let (delivered, delivered_bytes, unobstructed) = self.deliver_group(&group[..started]);
            (bytes, count, clear) = (bytes + delivered_bytes, count + delivered, clear + unobstructed);
            if delivered < LOOK_UPS_AT_ONCE {
                break;
            }
        }
        inlet.reader.advance(bytes);
        inlet.note_routed(count, clear);
        self.memo.count_hits(count);
        self.together.note_remembered(count);
        bytes
    }

    /// For the frames that start within `ahead`. Returns how many it started.
    #[inline(never)]
    fn start_look_ups<'a>(
        &self,
        inlet: &'a Inlet,
        mut ahead: Range<usize>,
        group: &mut [LookUp<'a>; LOOK_UPS_AT_ONCE],
    ) -> usize {
        let Some(index) = self.memo.index(inlet.origin.vhost) else { return 0 };
        for (started, look_up) in group.iter_mut().enumerate() {
            let Some(frame) = inlet.reader.message_ahead(ahead.start).filter(|_| !ahead.is_empty()) else {
                return started;
            };
            let Some(probe) = probe(&index, frame, self.max_inline_bytes) else { return started };
            inlet.reader.read_ahead(ahead.start);
            (*look_up, ahead.start) = (Some((frame, probe)), ahead.start + frame.header().stride());
        }
        LOOK_UPS_AT_ONCE
    }

    /// Returns how many it delivered, their bytes, and how many of them came before any obstacle.
    #[inline(never)]
    fn deliver_group(&mut self, group: &[LookUp<'_>]) -> (usize, usize, usize) {
        let (mut delivered, mut bytes, mut clear) = (0, 0, 0);
        while let Some(&Some((frame, probe))) = group.get(delivered)
            && self.deliver_remembered::<false>(frame, probe)
        {
            (delivered, bytes) = (delivered + 1, bytes + frame.header().stride());
            clear = if self.queues.obstacles.is_empty() { delivered } else { clear };
        }
        (delivered, bytes, clear)
    }
}

type LookUp<'a> = Option<(MessageFrame<'a>, Probe)>;

#[inline(always)]
fn probe(index: &Index<'_>, frame: MessageFrame<'_>, max_inline_bytes: usize) -> Option<Probe> {
    if !suits_a_memo(frame.header(), max_inline_bytes) {
        return None;
    }
    index.probe(frame.header().metadata_len(), frame.padded_metadata())
}
