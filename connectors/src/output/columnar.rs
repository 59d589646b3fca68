//! The column types that Parquet and Arrow files are given.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use millrun_engine::{Error, Outbox, Packet, Result, Spelling, TEXT};

use super::cells::plain_json;
use super::encode::{Encode, check_width};
use crate::Format;

/// The schema that readers of a file see: no views, dictionaries or marks, and only types that the format has.
pub(super) fn stored_schema(schema: &Schema, format: Format) -> SchemaRef {
    plain_schema(schema, Simplify { parquet: format == Format::Parquet, views: true })
}

#[derive(Clone, Copy)]
struct Simplify {
    /// Whether to leave out the types that Parquet would store as bare integers.
    parquet: bool,
    views: bool,
}

fn plain_schema(schema: &Schema, simplify: Simplify) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| {
        let unmarked = Field::new(field.name(), simplify.apply(field.data_type()), true);
        if Spelling::of(field).is_some() { unmarked } else { unmarked.with_metadata(field.metadata().clone()) }
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

impl Simplify {
    fn apply(self, data_type: &DataType) -> DataType {
        use DataType::*;
        let child = |field: &FieldRef| Arc::new(Field::clone(field).with_data_type(self.apply(field.data_type())));
        match data_type {
            Utf8View if self.views => Utf8,
            BinaryView if self.views => Binary,
            Dictionary(_, values) if **values == Utf8 => self.apply(&TEXT),
            Dictionary(_, values) => self.apply(values),
            RunEndEncoded(_, values) => self.apply(values.data_type()),
            Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
            Timestamp(TimeUnit::Second, zone) if self.parquet => Timestamp(TimeUnit::Millisecond, zone.clone()),
            Time32(TimeUnit::Second) if self.parquet => Time32(TimeUnit::Millisecond),
            Date64 if self.parquet => Date32,
            List(item) | ListView(item) => List(child(item)),
            LargeList(item) | LargeListView(item) => LargeList(child(item)),
            FixedSizeList(item, size) => FixedSizeList(child(item), *size),
            Map(entries, sorted) => Map(child(entries), *sorted),
            Struct(fields) => Struct(fields.iter().map(child).collect()),
            other => other.clone(),
        }
    }
}

/// Gives batches the types of the file that they go to.
pub(super) struct Conformer {
    schema: SchemaRef,
    simplify: Simplify,
    /// Whether a batch of other types can start a new file.
    may_change: bool,
}

impl Conformer {
    pub fn new(planned: &Schema, format: Format, may_change: bool) -> Conformer {
        // Parquet's encoder reads views as they are, which saves a copy.
        let simplify = Simplify { parquet: format == Format::Parquet, views: format != Format::Parquet };
        Conformer { schema: plain_schema(planned, simplify), simplify, may_change }
    }

    pub fn conform(&mut self, packet: &Packet) -> Result<RecordBatch> {
        let given = packet.batch.schema_ref();
        if self.may_change {
            self.schema = plain_schema(given, self.simplify);
        }
        check_width(self.schema.fields().len(), packet)?;
        let columns = packet.batch.columns().iter().zip(given.fields()).zip(self.schema.fields());
        let columns = columns.map(|((column, given), wanted)| match column.as_string_view_opt() {
            Some(text) if Spelling::of(given) == Some(Spelling::Json) => {
                self.convert(&(Arc::new(plain_json(text)?) as ArrayRef), wanted)
            }
            _ => self.convert(column, wanted),
        });
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?)
    }

    fn convert(&self, column: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
        let (from, to) = (column.data_type(), wanted.data_type());
        if from == to {
            return Ok(column.clone());
        }
        let cast =
            |column: &ArrayRef, to| cast_with_options(column, to, &CastOptions { safe: false, ..Default::default() });
        let bare = Simplify { views: true, ..self.simplify };
        if *from == DataType::Null || bare.apply(from) == bare.apply(to) {
            return Ok(cast(column, to)?);
        }
        let is_lossless = |converted: &ArrayRef| cast(converted, from).is_ok_and(|back| &back == column);
        cast(column, to).ok().filter(is_lossless).ok_or_else(|| {
            let name = wanted.name();
            let mend = if from.is_floating() { format!("--types '{name}:float'") } else { "--types".to_string() };
            Error::Data(format!(
                "column '{name}' is being written as {to}, but now holds {from} values that don't fit; \
                 {mend} sets its type from the start"
            ))
        })
    }
}

/// An Arrow file holds batches as they lie in memory, so all the work is in giving them its types.
pub(super) struct ArrowEncoder(pub Conformer);

impl Encode for ArrowEncoder {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        out.send(packet.with(self.0.conform(&packet)?));
        Ok(())
    }
}
