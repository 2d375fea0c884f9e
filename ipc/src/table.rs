//! AMQP field tables: message headers, and the arguments of exchanges, queues and bindings.

use crate::error::{Error, Limit};
use crate::shm::frame::MAX_NAME_BYTES;
use std::fmt;

/// How deep tables and arrays may nest.
pub const MAX_NESTING: usize = 32;

/// A value in a [`Table`].
#[derive(Clone, PartialEq, Debug)]
#[allow(missing_docs)]
pub enum Value {
    /// No value. In a headers binding it means "the header is present".
    Void,
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    /// `value` divided by ten to the power of `scale`.
    Decimal {
        scale: u8,
        value: u32,
    },
    /// Seconds since 1970.
    Timestamp(u64),
    String(String),
    Bytes(Vec<u8>),
    Array(Vec<Value>),
    Table(Table),
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Value {
                Value::$variant(value.into())
            }
        }
    )*};
}
value_from!(bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64);
value_from!(f32 => F32, f64 => F64, &str => String, String => String, &[u8] => Bytes, Vec<Value> => Array, Table => Table);

impl Value {
    /// The number, if this is an integer of any width.
    pub fn as_integer(&self) -> Option<i64> {
        Some(match *self {
            Value::I8(n) => n.into(),
            Value::U8(n) => n.into(),
            Value::I16(n) => n.into(),
            Value::U16(n) => n.into(),
            Value::I32(n) => n.into(),
            Value::U32(n) => n.into(),
            Value::I64(n) => n,
            _ => return None,
        })
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = self { Some(text) } else { None }
    }

    fn encode(&self, out: &mut Vec<u8>, depth_left: usize) -> Result<(), Error> {
        let mut fixed = |tag: u8, bytes: &[u8]| {
            out.push(tag);
            out.extend_from_slice(bytes);
            Ok(())
        };
        match self {
            Value::Void => fixed(b'V', &[]),
            Value::Bool(value) => fixed(b't', &[(*value).into()]),
            Value::I8(n) => fixed(b'b', &n.to_be_bytes()),
            Value::U8(n) => fixed(b'B', &n.to_be_bytes()),
            Value::I16(n) => fixed(b's', &n.to_be_bytes()),
            Value::U16(n) => fixed(b'u', &n.to_be_bytes()),
            Value::I32(n) => fixed(b'I', &n.to_be_bytes()),
            Value::U32(n) => fixed(b'i', &n.to_be_bytes()),
            Value::I64(n) => fixed(b'l', &n.to_be_bytes()),
            Value::F32(n) => fixed(b'f', &n.to_be_bytes()),
            Value::F64(n) => fixed(b'd', &n.to_be_bytes()),
            Value::Timestamp(n) => fixed(b'T', &n.to_be_bytes()),
            Value::Decimal { scale, value } => fixed(b'D', &[&[*scale][..], &value.to_be_bytes()].concat()),
            Value::String(text) => encode_sized(b'S', text.as_bytes(), out),
            Value::Bytes(bytes) => encode_sized(b'x', bytes, out),
            Value::Array(values) if depth_left > 0 => {
                let mut items = Vec::new();
                values.iter().try_for_each(|value| value.encode(&mut items, depth_left - 1))?;
                encode_sized(b'A', &items, out)
            }
            Value::Table(table) if depth_left > 0 && is_valid(&table.0, depth_left - 1) => {
                encode_sized(b'F', &table.0, out)
            }
            Value::Array(_) | Value::Table(_) => {
                Err(Limit::fixed("table nesting", MAX_NESTING + 1, MAX_NESTING).into())
            }
        }
    }
}

fn encode_sized(tag: u8, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
    Limit::check_fixed("a table value's length", bytes.len(), u32::MAX as usize)?;
    RawValue { tag, bytes }.write_item(out);
    Ok(())
}

/// Named values in a given order, kept in AMQP's encoding.
///
/// ```
/// let headers = ringway_ipc::Table::new().with("format", "pdf")?.with("pages", 12)?;
/// assert_eq!(headers.get("pages").and_then(|pages| pages.as_integer()), Some(12));
/// # Ok::<(), ringway_ipc::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Table(Vec<u8>);

impl Table {
    /// An empty table.
    pub const fn new() -> Table {
        Table(Vec::new())
    }

    /// Takes AMQP's encoding of a table, without its leading length. `None` if it is malformed.
    pub fn from_encoded(bytes: &[u8]) -> Option<Table> {
        is_valid(bytes, MAX_NESTING).then(|| Table(bytes.into()))
    }

    /// AMQP's encoding, without its leading length.
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    /// Adds a field. If the key is already there, the later value is the one that counts.
    pub fn push(&mut self, key: &str, value: impl Into<Value>) -> Result<(), Error> {
        Limit::check_fixed("a table key's length", key.len(), MAX_NAME_BYTES)?;
        let start = self.0.len();
        self.0.push(key.len() as u8);
        self.0.extend_from_slice(key.as_bytes());
        value.into().encode(&mut self.0, MAX_NESTING).inspect_err(|_| self.0.truncate(start))
    }

    /// Like [`Table::push`], but drops any earlier field with this key.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<(), Error> {
        let others = fields(&self.0).filter(|field| field.key != key.as_bytes());
        *self = Table(others.flat_map(|field| field.encoded).copied().collect()).with(key, value)?;
        Ok(())
    }

    /// Like [`Table::push`], for chaining.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Result<Table, Error> {
        self.push(key, value)?;
        Ok(self)
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<Value> {
        fields(&self.0).filter(|field| field.key == key.as_bytes()).last().map(|field| field.value.decode())
    }

    /// The fields in order.
    pub fn iter(&self) -> impl Iterator<Item = (String, Value)> + '_ {
        fields(&self.0).map(|field| (String::from_utf8_lossy(field.key).into_owned(), field.value.decode()))
    }

    /// Whether it has no fields.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same fields, ordered by key.
    pub fn sorted(&self) -> Table {
        let mut sorted = Vec::from_iter(fields(&self.0));
        sorted.sort_by_key(|field| field.key);
        Table(sorted.iter().flat_map(|field| field.encoded).copied().collect())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

/// A number of any width up to 8 bytes, as AMQP writes it.
#[inline]
pub(crate) fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// A value that is still encoded.
#[derive(Clone, Copy)]
pub struct RawValue<'a> {
    /// AMQP's type letter.
    pub tag: u8,
    /// The content, without a leading length.
    pub bytes: &'a [u8],
}

impl<'a> RawValue<'a> {
    #[inline]
    fn split_from(input: &'a [u8]) -> Option<(RawValue<'a>, &'a [u8])> {
        let (&tag, mut rest) = input.split_first()?;
        let len = match tag {
            b'S' | b'x' | b'A' | b'F' => {
                let (len, content) = rest.split_first_chunk()?;
                rest = content;
                u32::from_be_bytes(*len) as usize
            }
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'd' | b'T' => 8,
            _ => return None,
        };
        let (bytes, rest) = rest.split_at_checked(len)?;
        Some((RawValue { tag, bytes }, rest))
    }

    /// Appends it to an encoded array. It is under 4 GiB.
    pub fn write_item(self, out: &mut Vec<u8>) {
        out.push(self.tag);
        if matches!(self.tag, b'S' | b'x' | b'A' | b'F') {
            out.extend_from_slice(&(self.bytes.len() as u32).to_be_bytes());
        }
        out.extend_from_slice(self.bytes);
    }

    /// Appends it to an encoded table, under a key of at most 255 bytes.
    pub fn write_field(self, key: &[u8], out: &mut Vec<u8>) {
        out.push(key.len() as u8);
        out.extend_from_slice(key);
        self.write_item(out);
    }

    /// The items of an array.
    pub fn items(self) -> impl Iterator<Item = RawValue<'a>> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || {
            let item;
            (item, rest) = RawValue::split_from(rest)?;
            Some(item)
        })
    }

    /// The value. A string that is not UTF-8 becomes bytes.
    pub fn decode(self) -> Value {
        self.decode_within(MAX_NESTING)
    }

    fn decode_within(self, depth_left: usize) -> Value {
        let number = || big_endian(self.bytes);
        match self.tag {
            b't' => Value::Bool(number() != 0),
            b'b' => Value::I8(number() as i8),
            b'B' => Value::U8(number() as u8),
            b's' => Value::I16(number() as i16),
            b'u' => Value::U16(number() as u16),
            b'I' => Value::I32(number() as i32),
            b'i' => Value::U32(number() as u32),
            b'l' => Value::I64(number() as i64),
            b'f' => Value::F32(f32::from_bits(number() as u32)),
            b'd' => Value::F64(f64::from_bits(number())),
            b'T' => Value::Timestamp(number()),
            b'D' => Value::Decimal { scale: (number() >> 32) as u8, value: number() as u32 },
            b'S' => str::from_utf8(self.bytes).map_or_else(|_| self.bytes.into(), Value::from),
            b'x' => self.bytes.into(),
            b'A' if depth_left > 0 => {
                Value::Array(self.items().map(|item| item.decode_within(depth_left - 1)).collect())
            }
            b'F' => Value::Table(Table(self.bytes.into())),
            _ => Value::Void,
        }
    }

    #[inline]
    fn is_valid(self, depth_left: usize) -> bool {
        match self.tag {
            b'A' | b'F' if depth_left == 0 => false,
            b'F' => is_valid(self.bytes, depth_left - 1),
            b'A' => {
                let mut rest = self.bytes;
                while let Some((item, after)) = RawValue::split_from(rest) {
                    if !item.is_valid(depth_left - 1) {
                        return false;
                    }
                    rest = after;
                }
                rest.is_empty()
            }
            _ => true,
        }
    }
}

/// A field that is still encoded.
#[derive(Clone, Copy)]
pub struct RawField<'a> {
    /// Its name.
    pub key: &'a [u8],
    /// Its value.
    pub value: RawValue<'a>,
    /// Both, as they lie in the table.
    pub encoded: &'a [u8],
}

/// The fields of an encoded table, up to the first malformed one.
#[inline]
pub fn fields(mut table: &[u8]) -> impl Iterator<Item = RawField<'_>> {
    std::iter::from_fn(move || {
        let (&len, rest) = table.split_first()?;
        let (key, rest) = rest.split_at_checked(len.into())?;
        let (value, rest) = RawValue::split_from(rest)?;
        let encoded = &table[..table.len() - rest.len()];
        table = rest;
        Some(RawField { key, value, encoded })
    })
}

/// Whether an encoded table is well formed, with at most `depth_left` levels inside it.
#[inline]
pub fn is_valid(table: &[u8], depth_left: usize) -> bool {
    let valid_fields = fields(table).take_while(|field| field.value.is_valid(depth_left));
    valid_fields.map(|field| field.encoded.len()).sum::<usize>() == table.len()
}
