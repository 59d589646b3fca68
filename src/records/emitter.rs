//! What a mapper or a reducer writes to.

use std::cell::OnceCell;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_connectors::line_offsets;
use millrun_engine::{BoxError, Context, Counter, Error, Packet, Result};
use millrun_operators::BATCH_ROWS;
use millrun_operators::batch::{make_batch, take_rows};

use super::datum::{Datum, Emit, columns_of};
use super::windows::WindowSpan;
use crate::time::carried::with_fields;

const BATCH_BYTES: usize = 1 << 20;

/// What a closure may return: nothing, or a `Result`, which lets it use `?`.
pub trait Outcome {
    /// It as a `Result`.
    fn into_result(self) -> Result<(), BoxError>;
}

impl Outcome for () {
    #[inline]
    fn into_result(self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl Outcome for Result<(), BoxError> {
    #[inline]
    fn into_result(self) -> Result<(), BoxError> {
        self
    }
}

/// The columns of records: `key` and `value`, or `key_1`, `key_2` and so on for tuples.
pub(crate) fn record_schema<K: Datum, V: Datum>() -> SchemaRef {
    let fields = [("key", columns_of::<K>()), ("value", columns_of::<V>())].into_iter().flat_map(|(side, columns)| {
        let is_single = columns.len() == 1;
        columns.into_iter().enumerate().map(move |(index, (data_type, _))| {
            Field::new(if is_single { side.to_string() } else { format!("{side}_{}", index + 1) }, data_type, false)
        })
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// Takes the records that a mapper or a reducer makes, and tells it about its task.
pub struct Emitter<'a, K: Datum, V: Datum> {
    builder: <(K, V) as Datum>::Builder,
    rows: usize,
    bytes: usize,
    schema: SchemaRef,
    send: &'a mut dyn FnMut(RecordBatch) -> Result<()>,
    /// `emit` returns nothing, so a failure waits here until the user's code returns.
    failure: Option<Error>,
    context: &'a Context,
    counters: Vec<(String, Counter)>,
    pub(super) part: usize,
    pub(super) input: Option<&'a Packet>,
    pub(super) input_is_lines: bool,
    /// Set by the `cleanup` of a mapper that defines none.
    pub(super) lacks_cleanup: bool,
    input_row: usize,
    offsets: OnceCell<Vec<u64>>,
    carry: Option<Carry>,
}

/// Gives each record the carried columns of the row that it was made from.
struct Carry {
    columns: RecordBatch,
    /// The row that is being mapped or reduced.
    row: usize,
    /// The row of each record so far, but for those of that row.
    sources: Vec<u32>,
}

impl Carry {
    fn append_to(&mut self, records: RecordBatch) -> Result<RecordBatch> {
        self.sources.resize(records.num_rows(), self.row as u32);
        if self.columns.num_rows() == 0 && records.num_rows() > 0 {
            return Err(Error::Usage("in a job with windows, a mapper's setup and cleanup can't emit records".into()));
        }
        let carried = take_rows(&self.columns, std::mem::take(&mut self.sources))?;
        let schema = with_fields(records.schema_ref(), carried.schema_ref().fields());
        make_batch(schema, [records.columns(), carried.columns()].concat(), records.num_rows())
    }
}

impl<'a, K: Datum, V: Datum> Emitter<'a, K, V> {
    pub(super) fn new(context: &'a Context, send: &'a mut dyn FnMut(RecordBatch) -> Result<()>) -> Self {
        Emitter {
            builder: Default::default(),
            rows: 0,
            bytes: 0,
            schema: record_schema::<K, V>(),
            send,
            failure: None,
            context,
            counters: Vec::new(),
            part: 0,
            input: None,
            input_is_lines: false,
            lacks_cleanup: false,
            input_row: 0,
            offsets: OnceCell::new(),
            carry: None,
        }
    }

    /// Emits one record. Strings and bytes may be borrowed.
    #[inline(always)]
    pub fn emit(&mut self, key: impl Emit<Datum = K>, value: impl Emit<Datum = V>) {
        self.emit_record((key.as_datum(), value.as_datum()));
    }

    #[inline(always)]
    pub(super) fn emit_record<'r>(&mut self, record: (K::Ref<'r>, V::Ref<'r>)) {
        <(K, V)>::append(&mut self.builder, record);
        self.rows += 1;
        self.bytes += <(K, V)>::heap_bytes(record);
        if self.rows >= BATCH_ROWS || self.bytes >= BATCH_BYTES {
            self.send_batch();
        }
    }

    /// Adds to a counter of your own, which shows in the job's [`Stats`](crate::Stats).
    pub fn count(&mut self, name: &str, amount: usize) {
        let known = self.counters.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.counters.push((name.to_string(), self.context.counter(name)));
            self.counters.len() - 1
        });
        self.counters[known].1.add(amount);
    }

    /// In a mapper, the file that the record was read from.
    pub fn file(&self) -> Option<&'a str> {
        Some(&self.input?.origin.as_ref()?.name)
    }

    /// In a mapper of the lines of a text, the line's byte offset in its file, after any unpacking or decoding.
    pub fn offset(&self) -> Option<u64> {
        let packet = self.input.filter(|_| self.input_is_lines)?;
        let lines = packet.batch.column(0).as_string_view_opt()?;
        Some(
            packet.origin.as_ref()?.offset
                + self.offsets.get_or_init(|| line_offsets(lines).collect()).get(self.input_row)?,
        )
    }

    /// In a reducer, the number of its part.
    pub fn part(&self) -> usize {
        self.part
    }

    /// In a reducer of [windows](crate::Records::window), the one that it is called for. Later mappers see it too.
    pub fn window(&self) -> Option<WindowSpan> {
        let carry = self.carry.as_ref().filter(|carry| carry.row < carry.columns.num_rows())?;
        WindowSpan::of(&carry.columns, carry.row)
    }

    /// Gives the records from now on the carried `columns`, if there are any, of `row`. None may wait to be sent.
    pub(super) fn carry(&mut self, columns: RecordBatch, row: usize) {
        self.carry = (columns.num_columns() > 0).then(|| Carry { columns, row, sources: Vec::new() });
    }

    /// Says which row the records from now on are made from.
    #[inline]
    pub(super) fn move_to(&mut self, row: usize) {
        self.input_row = row;
        if let Some(carry) = &mut self.carry {
            carry.sources.resize(self.rows, std::mem::replace(&mut carry.row, row) as u32);
        }
    }

    #[cold]
    fn send_batch(&mut self) {
        let mut columns = Vec::new();
        <(K, V)>::finish(&mut self.builder, &mut columns);
        let rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
        if self.failure.is_none() {
            let mut records = make_batch(self.schema.clone(), columns, rows);
            if let Some(carry) = &mut self.carry {
                records = records.and_then(|records| carry.append_to(records));
            }
            self.failure = records.and_then(&mut self.send).err();
        }
    }

    /// Sends what there is, even if that is nothing, and reports any failure.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.send_batch();
        self.failure.take().map_or(Ok(()), Err)
    }
}
