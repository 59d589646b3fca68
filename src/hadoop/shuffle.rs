//! The rows that the sorter sees between a mapper and a reducer.
//!
//! A record is one byte string: the order of its key fields, its key, and its value. So records with equal keys come
//! in the order of their values, whatever the number of lanes. Equal records are counted before they are sorted, and
//! repeated after, which spares most of the sort and the spill wherever a mapper prints `word<TAB>1`.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, Int64Array, RecordBatch, UInt32Array};
use arrow::buffer::{Buffer, ScalarBuffer};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef, UInt32Type};
use millrun_engine::{Context, Operator, Outbox, Packet, Result, Share, Step};
use millrun_operators::aggregate::count;
use millrun_operators::batch::append_column;
use millrun_operators::fold::{Call, Combiner, Fold};
use millrun_operators::partition::Partitioner;
use millrun_operators::process::CHUNK_BYTES;
use millrun_operators::sort::{ASCENDING, Cursor, SortPlan};

use super::fields::{END, ESCAPE, put_text};
use super::spec::Spec;
use super::text::{Join, Rows, lines_batch, lines_schema};

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let columns = [("record", DataType::BinaryView), ("count", DataType::Int64), ("key start", DataType::UInt32)];
    Arc::new(Schema::new(columns.map(|(name, data_type)| Field::new(name, data_type, false)).to_vec()))
});

pub fn sort_plan(parts: usize) -> SortPlan {
    SortPlan { parts, ..SortPlan::new(SCHEMA.clone(), vec![(0, ASCENDING)]) }
}

/// The sorter's rows for `lines`, and their size to Hadoop. They are a mapper's, or a combiner's for a given `part`.
pub fn encode(
    spec: &Spec,
    lines: &BinaryViewArray,
    counts: Option<&ArrayRef>,
    part: Option<usize>,
) -> Result<(RecordBatch, u64)> {
    let counts = counts.cloned().unwrap_or_else(|| Arc::new(Int64Array::from_value(1, lines.len())));
    let cut = if part.is_some() { &spec.reduce_output } else { &spec.map_output };
    let (mut records, mut starts, mut parts, mut bytes) =
        (Rows::like(lines), Vec::with_capacity(lines.len()), vec![], 0);
    for (line, &count) in lines.bytes_iter().zip(counts.as_primitive::<Int64Type>().values()) {
        let (key, value) = cut.apply(line);
        records.push(|out| {
            let start = out.len();
            spec.order.put_order(key, out);
            starts.push((out.len() - start) as u32);
            put_text(key, out);
            out.extend_from_slice(value);
        });
        if spec.parts > 1 {
            parts.push(part.map_or_else(|| spec.partitioner.part(key, spec.parts as u32), |part| part as u32));
        }
        bytes += serialized_bytes(key, value) * count as u64;
    }
    let columns: Vec<ArrayRef> = vec![Arc::new(records.finish()?), counts, Arc::new(UInt32Array::from(starts))];
    let mut batch = RecordBatch::try_new(SCHEMA.clone(), columns)?;
    if spec.parts > 1 {
        batch = append_column(&batch, Partitioner::part_field(), Arc::new(UInt32Array::from(parts)))?;
    }
    Ok((batch, bytes))
}

/// The size of a record as two `Text`s, each after its length.
fn serialized_bytes(key: &[u8], value: &[u8]) -> u64 {
    let size = |length: u64| length + if length < 128 { 1 } else { 2 + u64::from(length.ilog2() / 8) };
    size(key.len() as u64) + size(value.len() as u64)
}

/// Counts equal lines of a mapper, for as long as that pays, and gives the sorter's rows for them.
pub struct Tally {
    spec: Arc<Spec>,
    counter: Combiner,
    /// The size of the records that it has given.
    pub bytes: u64,
}

impl Tally {
    pub fn new(spec: &Arc<Spec>, share: &Share, context: &Context) -> Result<Tally> {
        let calls = vec![Call { function: count(), arguments: Vec::new(), name: "count".into() }];
        let fold = Arc::new(Fold { input: lines_schema(), keys: 1, calls });
        Ok(Tally { spec: spec.clone(), counter: Combiner::new(&fold, share.clone(), context)?, bytes: 0 })
    }

    /// Takes `lines`, or with `None` gives all that it holds.
    pub fn push(
        &mut self,
        lines: Option<BinaryViewArray>,
        mut send: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let mut out = Outbox::detached();
        match lines {
            Some(lines) => self.counter.push(Packet::new(lines_batch(lines)?), &mut out)?,
            None => self.counter.end(&mut out)?,
        }
        loop {
            let step = self.counter.resume(&mut out)?;
            for (_, Packet { batch, .. }) in out.take() {
                let (rows, bytes) = encode(&self.spec, batch.column(0).as_binary_view(), batch.columns().get(1), None)?;
                self.bytes += bytes;
                send(rows)?;
            }
            if step != Step::More {
                return Ok(());
            }
        }
    }
}

/// A record, and how often it occurs.
pub struct Record<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub count: u64,
    pub starts_group: bool,
}

/// What has been read of a part.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub groups: u64,
    pub records: u64,
    pub bytes: u64,
}

/// The records of one part, in order.
pub struct Sorted {
    cursor: Cursor,
    records: BinaryViewArray,
    counts: ScalarBuffer<i64>,
    key_starts: ScalarBuffer<u32>,
    row: usize,
    key: Vec<u8>,
    unescaped: Vec<u8>,
    pub read: Progress,
}

impl Sorted {
    pub fn new(cursor: Cursor) -> Sorted {
        let (records, counts, key_starts) = (BinaryViewArray::new_null(0), vec![].into(), vec![].into());
        Sorted {
            cursor,
            records,
            counts,
            key_starts,
            row: 0,
            key: vec![],
            unescaped: vec![],
            read: Progress::default(),
        }
    }

    #[inline]
    pub fn next(&mut self) -> Result<Option<Record<'_>>> {
        if self.row == self.counts.len() {
            let Some(batch) = self.cursor.next_batch()? else { return Ok(None) };
            self.records = batch.column(0).as_binary_view().clone();
            self.counts = batch.column(1).as_primitive::<Int64Type>().values().clone();
            self.key_starts = batch.column(2).as_primitive::<UInt32Type>().values().clone();
            self.row = 0;
        }
        let record = &self.records.value(self.row)[self.key_starts[self.row] as usize..];
        let count = self.counts[self.row] as u64;
        self.row += 1;

        let mut end = memchr::memchr2(END, ESCAPE, record).unwrap_or(record.len());
        let mut key = &record[..end];
        if record[end] == ESCAPE {
            self.unescaped.clear();
            self.unescaped.extend_from_slice(key);
            while record[end] != END {
                let is_escape = record[end] == ESCAPE;
                self.unescaped.push(if is_escape { record[end + 1] - 1 } else { record[end] });
                end += 1 + usize::from(is_escape);
            }
            key = &self.unescaped;
        }
        let value = &record[end + 1..];
        let starts_group = self.read.groups == 0 || key != self.key;
        if starts_group {
            key.clone_into(&mut self.key);
        }
        self.read.groups += u64::from(starts_group);
        self.read.records += count;
        self.read.bytes += serialized_bytes(key, value) * count;
        Ok(Some(Record { key, value, count, starts_group }))
    }
}

/// The standard input of a combiner or a reducer.
pub struct Feed<'a> {
    pub sorted: Sorted,
    join: &'a Join,
    /// A line that is still to be given this many times.
    line: Vec<u8>,
    repeats: usize,
}

impl<'a> Feed<'a> {
    pub fn new(cursor: Cursor, join: &'a Join) -> Self {
        Feed { sorted: Sorted::new(cursor), join, line: Vec::new(), repeats: 0 }
    }

    pub fn next(&mut self) -> Result<Option<Buffer>> {
        let mut text = Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 16);
        while text.len() < CHUNK_BYTES {
            let start = text.len();
            if self.repeats > 0 {
                let copies = self.repeats.min((CHUNK_BYTES - start).div_ceil(self.line.len()));
                let end = start + copies * self.line.len();
                text.extend_from_slice(&self.line);
                while text.len() < end {
                    text.extend_from_within(start..text.len().min(start + end - text.len()));
                }
                self.repeats -= copies;
                continue;
            }
            let Some(record) = self.sorted.next()? else { break };
            self.join.put(record.key, record.value, &mut text);
            text.push(b'\n');
            self.repeats = record.count as usize - 1;
            if self.repeats > 0 {
                text[start..].clone_into(&mut self.line);
            }
        }
        Ok((!text.is_empty()).then(|| Buffer::from_vec(text)))
    }
}
