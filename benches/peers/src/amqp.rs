//! A minimal AMQP 0-9-1 client: messages from ready-made frames, confirms, multiple acks, and binding.

use crate::harness::{Run, Side};
use crate::workload::{Endpoint, Reader, fill, is_readable};
use std::collections::VecDeque;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const FRAME_END: u8 = 0xce;
/// Type, channel and length.
const FRAME_START_BYTES: usize = 7;
const FRAME_MAX_BYTES: u32 = 128 << 10;

/// A class and a method, as they go on the wire.
type Method = [u8; 4];
const CONNECTION_START: Method = [0, 10, 0, 10];
const CONNECTION_START_OK: Method = [0, 10, 0, 11];
const CONNECTION_TUNE: Method = [0, 10, 0, 30];
const CONNECTION_TUNE_OK: Method = [0, 10, 0, 31];
const CONNECTION_OPEN: Method = [0, 10, 0, 40];
const CHANNEL_OPEN: Method = [0, 20, 0, 10];
const EXCHANGE_DECLARE: Method = [0, 40, 0, 10];
const QUEUE_DECLARE: Method = [0, 50, 0, 10];
const QUEUE_BIND: Method = [0, 50, 0, 20];
const BASIC_QOS: Method = [0, 60, 0, 10];
const BASIC_CONSUME: Method = [0, 60, 0, 20];
const BASIC_PUBLISH: Method = [0, 60, 0, 40];
const BASIC_DELIVER: Method = [0, 60, 0, 60];
const BASIC_ACK: Method = [0, 60, 0, 80];
const CONFIRM_SELECT: Method = [0, 85, 0, 10];

const RESERVED: &[u8] = &[0; 2];
const EMPTY_STRING: &[u8] = &[0];
const EMPTY_TABLE: &[u8] = &[0; 4];
const NO_FLAGS: &[u8] = &[0];
const NO_ACK: &[u8] = &[2];
const QUEUE: &[u8] = b"\x01q";
const CONSUMER_TAG: &[u8] = b"\x01c";

fn frame(kind: u8, channel: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind, 0, channel][..], &(payload.len() as u32).to_be_bytes(), payload, &[FRAME_END]].concat()
}

fn method_frame(method: Method, arguments: &[&[u8]]) -> Vec<u8> {
    let channel = u8::from(method[..2] != CONNECTION_START[..2]);
    frame(METHOD, channel, &[&method[..], &arguments.concat()].concat())
}

/// A message through the default exchange, which is the quickest way to a queue.
fn message_frames(len: usize, persistent: bool) -> Vec<u8> {
    let (class_and_weight, delivery_mode_2, no_properties) = ([0, 60, 0, 0], [0x10, 0, 2], [0, 0]);
    let properties = if persistent { &delivery_mode_2[..] } else { &no_properties };
    [
        method_frame(BASIC_PUBLISH, &[RESERVED, EMPTY_STRING, QUEUE, NO_FLAGS]),
        frame(HEADER, 1, &[&class_and_weight[..], &(len as u64).to_be_bytes(), properties].concat()),
        frame(BODY, 1, &vec![0; len]),
    ]
    .concat()
}

fn delivery_tag(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(*bytes.first_chunk().unwrap())
}

/// A connection with one channel.
struct Wire {
    stream: BufReader<TcpStream>,
    frame: Vec<u8>,
}

impl Wire {
    fn open(port: u16) -> Self {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut this = Wire { stream: BufReader::with_capacity(1 << 20, stream), frame: Vec::new() };
        this.write(b"AMQP\0\0\x09\x01");
        this.method(CONNECTION_START);
        this.send(CONNECTION_START_OK, &[EMPTY_TABLE, b"\x05PLAIN", b"\0\0\0\x0c\0guest\0guest", b"\x05en_US"]);
        this.method(CONNECTION_TUNE);
        let (one_channel, no_heartbeat) = ([0, 1], [0, 0]);
        this.send(CONNECTION_TUNE_OK, &[&one_channel, &FRAME_MAX_BYTES.to_be_bytes(), &no_heartbeat]);
        this.call(CONNECTION_OPEN, &[b"\x01/", EMPTY_STRING, NO_FLAGS]);
        this.call(CHANNEL_OPEN, &[EMPTY_STRING]);
        this
    }

    fn write(&mut self, bytes: &[u8]) {
        self.stream.get_mut().write_all(bytes).unwrap();
    }

    fn send(&mut self, method: Method, arguments: &[&[u8]]) {
        self.write(&method_frame(method, arguments));
    }

    /// Sends a method and waits for its `-ok`, which has the next number.
    fn call(&mut self, mut method: Method, arguments: &[&[u8]]) {
        self.send(method, arguments);
        method[3] += 1;
        self.method(method);
    }

    /// The payload of the next frame, which must be of this kind and begin with `prefix`.
    fn read(&mut self, kind: u8, prefix: &[u8]) -> &[u8] {
        let mut start = [0; FRAME_START_BYTES];
        self.stream.read_exact(&mut start).expect("the broker closed the connection");
        self.frame.resize(u32::from_be_bytes(*start.last_chunk().unwrap()) as usize + 1, 0);
        self.stream.read_exact(&mut self.frame).expect("the broker closed the connection");
        let payload = self.frame.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(&[FRAME_END]));
        payload.filter(|_| start[0] == kind).unwrap_or_else(|| panic!("the broker sent {}", self.frame.escape_ascii()))
    }

    /// The arguments of the next method, which must be this one: a nack or a close fails the case.
    fn method(&mut self, method: Method) -> &[u8] {
        self.read(METHOD, &method)
    }

    fn has_input(&self) -> bool {
        !self.stream.buffer().is_empty()
    }
}

pub struct Client {
    wire: Wire,
    len: usize,
    /// A batch of ready-made messages, of which `queued` bytes have their payloads.
    frames: Vec<u8>,
    message_len: usize,
    queued: usize,
    published: u64,
    /// Delivery tags, in order.
    unconfirmed: VecDeque<u64>,
    /// The most that are unconfirmed. With 0, messages are transient, and neither confirmed nor acknowledged.
    in_flight: usize,
    acknowledged: u64,
    /// The fewest deliveries that one ack covers.
    ack: u64,
}

impl Client {
    pub fn open(run: &Run, side: Side, port: u16) -> Self {
        let mut wire = Wire::open(port);
        let (durable, classic) = ([2], b"\0\0\0\x19\x0cx-queue-typeS\0\0\0\x07classic");
        wire.call(QUEUE_DECLARE, &[RESERVED, QUEUE, &durable, classic]);
        let in_flight = run.knobs.number("in-flight");
        if side == Side::A && in_flight > 0 {
            wire.call(CONFIRM_SELECT, &[NO_FLAGS]);
        }
        if run.receives_on(side).is_some() {
            let prefetch = u16::try_from(run.knobs.number("prefetch")).expect("prefetch is at most 65535");
            wire.call(BASIC_QOS, &[&0u32.to_be_bytes(), &prefetch.to_be_bytes(), NO_FLAGS]);
            let flags = if in_flight > 0 { NO_FLAGS } else { NO_ACK };
            wire.call(BASIC_CONSUME, &[RESERVED, QUEUE, CONSUMER_TAG, flags, EMPTY_TABLE]);
        }
        let message = message_frames(run.len, in_flight > 0);
        Client {
            wire,
            len: run.len,
            frames: message.repeat(run.knobs.number("batch")),
            message_len: message.len(),
            queued: 0,
            published: 0,
            unconfirmed: VecDeque::new(),
            in_flight,
            acknowledged: 0,
            ack: run.knobs.number("ack") as u64,
        }
    }

    fn write_queued(&mut self) {
        self.wire.write(&self.frames[..self.queued]);
        self.queued = 0;
    }

    /// Waits until at most `most` messages are unconfirmed, and takes any further confirms that came with those.
    fn wait_for_confirms(&mut self, most: usize) {
        self.write_queued();
        while self.unconfirmed.len() > most || self.wire.has_input() {
            let arguments = self.wire.method(BASIC_ACK);
            let index = self.unconfirmed.binary_search(&delivery_tag(arguments)).expect("a confirm for no message");
            let multiple = arguments[8] & 1 == 1;
            self.unconfirmed.drain(if multiple { 0 } else { index }..=index);
        }
    }
}

impl Endpoint for Client {
    fn send(&mut self, word: u64) {
        if self.in_flight > 0 {
            if self.unconfirmed.len() == self.in_flight {
                self.wait_for_confirms(self.in_flight - 1);
            }
            self.published += 1;
            self.unconfirmed.push_back(self.published);
        }
        self.queued += self.message_len;
        fill(&mut self.frames[self.queued - 1 - self.len..self.queued - 1], word);
        if self.queued == self.frames.len() {
            self.write_queued();
        }
    }

    fn flush(&mut self) {
        if self.in_flight > 0 { self.wait_for_confirms(0) } else { self.write_queued() }
    }

    fn has_input(&self) -> bool {
        self.wire.has_input() || is_readable(self.wire.stream.get_ref())
    }

    fn poll<R: Reader>(&mut self, readers: &mut [R]) {
        let tag = delivery_tag(&self.wire.method(BASIC_DELIVER)[CONSUMER_TAG.len()..]);
        self.wire.read(HEADER, &[]);
        let body = self.wire.read(BODY, &[]);
        assert_eq!(body.len(), self.len, "a body must fit one frame");
        readers[0].message(body);
        let due = readers[0].done() || (tag - self.acknowledged >= self.ack && !self.wire.has_input());
        if due && self.in_flight > 0 {
            let multiple = [1];
            self.wire.send(BASIC_ACK, &[&tag.to_be_bytes(), &multiple]);
            self.acknowledged = tag;
        }
    }
}

/// A connection that binds a queue of its own to a topic exchange. Both are transient, which is the quickest.
pub struct Binder {
    wire: Wire,
    bound: u64,
}

impl Binder {
    const EXCHANGE: &[u8] = b"\x01t";
    const QUEUE: &[u8] = b"\x01b";

    pub fn open(port: u16) -> Self {
        let (mut wire, exclusive) = (Wire::open(port), [4]);
        wire.call(EXCHANGE_DECLARE, &[RESERVED, Self::EXCHANGE, b"\x05topic", NO_FLAGS, EMPTY_TABLE]);
        wire.call(QUEUE_DECLARE, &[RESERVED, Self::QUEUE, &exclusive, EMPTY_TABLE]);
        Binder { wire, bound: 0 }
    }

    /// Adds a new binding, and waits for the answer.
    pub fn bind(&mut self) {
        self.bound += 1;
        let key = format!("churn.{}.*", self.bound);
        let key = [&[key.len() as u8], key.as_bytes()].concat();
        self.wire.call(QUEUE_BIND, &[RESERVED, Self::QUEUE, Self::EXCHANGE, &key, NO_FLAGS, EMPTY_TABLE]);
    }
}
