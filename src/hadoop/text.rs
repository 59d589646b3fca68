//! Keys and values as the lines that programs read and print.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, BinaryViewArray, RecordBatch, make_view};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use memchr::{memchr, memmem};
use millrun_connectors::LINE;
use millrun_engine::{INLINE, Result};

/// How a line is cut into a key and a value.
#[derive(Clone, PartialEq)]
pub enum Cut {
    /// The line is the key, and there is no value.
    KeyOnly,
    /// The key is this many fields. With too few separators, it is the whole line, and the value is empty.
    After { separator: Vec<u8>, fields: usize },
}

impl Cut {
    #[inline]
    pub fn apply<'a>(&self, line: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        let Cut::After { separator, fields } = self else { return (line, b"") };
        let mut start = 0;
        for _ in 0..(*fields).max(1) {
            let Some(at) = find(&line[start..], separator) else { return (line, b"") };
            start += at + separator.len();
        }
        (&line[..start - separator.len()], &line[start..])
    }

    /// Cuts each of `lines`, and puts it together again by `join`.
    pub fn rejoin(&self, lines: &BinaryViewArray, join: &Join) -> Result<RecordBatch> {
        let mut rows = Rows::like(lines);
        for line in lines.bytes_iter() {
            let (key, value) = self.apply(line);
            rows.push(|out| join.put(key, value, out));
        }
        lines_batch(rows.finish()?)
    }
}

#[inline]
pub fn find(bytes: &[u8], separator: &[u8]) -> Option<usize> {
    if let [only] = separator { memchr(*only, bytes) } else { memmem::find(bytes, separator) }
}

/// How a key and a value make a line.
#[derive(Clone, PartialEq)]
pub enum Join {
    Key,
    Value,
    /// With this between them, even if one is empty.
    Both(Vec<u8>),
}

impl Join {
    #[inline]
    pub fn put(&self, key: &[u8], value: &[u8], out: &mut Vec<u8>) {
        match self {
            Join::Key => out.extend_from_slice(key),
            Join::Value => out.extend_from_slice(value),
            Join::Both(separator) => {
                out.extend_from_slice(key);
                if let [only] = separator[..] {
                    out.push(only)
                } else {
                    out.extend_from_slice(separator)
                }
                out.extend_from_slice(value);
            }
        }
    }
}

/// Builds a column of byte strings in place.
#[derive(Default)]
pub struct Rows {
    views: Vec<u128>,
    data: Vec<u8>,
}

impl Rows {
    /// With room for rows that are a little longer than `others`.
    pub fn like(others: &BinaryViewArray) -> Rows {
        let data = Vec::with_capacity(others.total_buffer_bytes_used() + 2 * others.len());
        Rows { views: Vec::with_capacity(others.len()), data }
    }

    /// Adds the row that `write` appends.
    #[inline]
    pub fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.data.len();
        write(&mut self.data);
        self.views.push(make_view(&self.data[start..], 0, start as u32));
        if self.data.len() - start <= INLINE {
            self.data.truncate(start);
        }
    }

    pub fn finish(mut self) -> Result<BinaryViewArray> {
        if self.data.capacity() > self.data.len() + self.data.len() / 4 {
            self.data.shrink_to_fit();
        }
        Ok(BinaryViewArray::try_new(self.views.into(), vec![Buffer::from_vec(self.data)], None)?)
    }

    pub fn bytes(&self) -> usize {
        self.data.len() + size_of_val(self.views.as_slice())
    }
}

/// The schema of lines that need not be UTF-8.
pub fn lines_schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> =
        LazyLock::new(|| Arc::new(Schema::new(vec![Field::new(LINE, DataType::BinaryView, false)])));
    SCHEMA.clone()
}

pub fn lines_batch(lines: BinaryViewArray) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new(lines_schema(), vec![Arc::new(lines)])?)
}
