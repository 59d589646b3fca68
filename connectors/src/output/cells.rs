//! The values of a column as text. Its type is looked at once a batch, and each value then costs one jump.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, BinaryViewBuilder, StringViewArray, StringViewBuilder};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Field, Float32Type, Float64Type, Int64Type, TimeUnit,
    UInt64Type,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::{Error, INLINE, Result, Spelling, TEXT};

use super::quoting::{self, view_holds};
use super::scalars;

/// What surrounds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Lines of text: nothing is quoted, and bytes are written as they are.
    Raw,
    /// A table cell or a folder's name: nothing is quoted, and bytes are spelled out.
    Plain,
    /// Fields between this separator.
    Delimited(u8),
    /// The only field of a delimited row.
    Sole,
    Json,
}

pub(super) struct Cells {
    values: Values,
    nulls: Option<NullBuffer>,
    json: bool,
}

#[repr(u8)]
enum Values {
    Raw(BinaryViewArray),
    Field(BinaryViewArray, u8),
    SoleField(BinaryViewArray),
    JsonString(BinaryViewArray),
    JsonScalar(BinaryViewArray),
    JsonValue(BinaryViewArray),
    Int(ScalarBuffer<i64>),
    Unsigned(ScalarBuffer<u64>),
    Float(ScalarBuffer<f64>),
    ShortFloat(ScalarBuffer<f32>),
    Decimal(ScalarBuffer<i128>, usize),
    Bool(BooleanBuffer),
    Date(ScalarBuffer<i32>),
    Timestamp {
        values: ScalarBuffer<i64>,
        unit: TimeUnit,
        zoned: bool,
    },
    List(Vec<Range<usize>>, Box<Cells>),
    /// Keys as plain text, and values.
    Map(Vec<Range<usize>>, Box<(Cells, Cells)>),
    Struct(Object),
}

impl Cells {
    pub fn new(field: &Field, array: &ArrayRef, dialect: Dialect) -> Result<Cells> {
        use DataType::*;
        let json = dialect == Dialect::Json;
        let as_type = |to: &DataType| Cells::new(field, &cast(array, to)?, dialect);
        let values = match array.data_type() {
            Utf8View => {
                let text = array.as_string_view();
                match (Spelling::of(field), json) {
                    (Some(Spelling::Json), true) => Values::JsonValue(text.clone().to_binary_view()),
                    (Some(Spelling::Scalar), true) => Values::JsonScalar(text.clone().to_binary_view()),
                    (Some(Spelling::Key), true) => {
                        Values::JsonValue(render(array, |row, out| quoting::put_json_key(text.value(row), out))?)
                    }
                    (Some(Spelling::Json), false) => {
                        let plain = plain_json(text)?;
                        let nulls = plain.nulls().cloned();
                        return Ok(Cells { values: Values::text(plain.to_binary_view(), dialect), nulls, json });
                    }
                    _ => Values::text(text.clone().to_binary_view(), dialect),
                }
            }
            Utf8 | LargeUtf8 | Null => return as_type(&TEXT),
            Binary | LargeBinary => return as_type(&BinaryView),
            FixedSizeBinary(_) => return as_type(&LargeBinary),
            Dictionary(_, values) if **values == Utf8 => return as_type(&TEXT),
            Dictionary(_, values) => return as_type(values),
            RunEndEncoded(_, values) => return as_type(values.data_type()),
            BinaryView if dialect == Dialect::Raw => Values::Raw(array.as_binary_view().clone()),
            BinaryView => {
                let bytes = array.as_binary_view();
                Values::text(render(array, |row, out| quoting::put_binary(bytes.value(row), out))?, dialect)
            }
            Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 => Values::Int(values_as::<Int64Type>(array)?),
            UInt64 => Values::Unsigned(values_as::<UInt64Type>(array)?),
            Float64 => Values::Float(values_as::<Float64Type>(array)?),
            Float16 | Float32 => Values::ShortFloat(values_as::<Float32Type>(array)?),
            Boolean => Values::Bool(array.as_boolean().values().clone()),
            Decimal32(precision, scale) | Decimal64(precision, scale) => {
                return as_type(&Decimal128(*precision, *scale));
            }
            Decimal128(_, scale @ 0..) => {
                Values::Decimal(array.as_primitive::<Decimal128Type>().values().clone(), *scale as usize)
            }
            Decimal128(..) | Decimal256(..) if json => Values::JsonScalar(displayed(array)?),
            Date32 | Date64 => Values::Date(values_as::<Date32Type>(array)?),
            Timestamp(unit, zone) => {
                Values::Timestamp { values: values_as::<Int64Type>(array)?, unit: *unit, zoned: zone.is_some() }
            }
            Duration(unit) => {
                let ticks = values_as::<Int64Type>(array)?;
                Values::text(render(array, |row, out| scalars::put_duration(ticks[row], *unit, out))?, dialect)
            }
            List(_) | LargeList(_) | ListView(_) | LargeListView(_) | FixedSizeList(..) | Map(..) | Struct(_)
                if !json =>
            {
                let nested = Cells::new(field, array, Dialect::Json)?;
                Values::text(render(array, |row, out| nested.put(row, out))?, dialect)
            }
            List(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
                return as_type(&LargeList(item.clone()));
            }
            LargeList(item) => {
                let lists = array.as_list::<i64>();
                let (ranges, used) = ranges(lists.value_offsets(), lists.values());
                Values::List(ranges, Box::new(Cells::new(item, &used, dialect)?))
            }
            Map(..) => {
                let maps = array.as_map();
                let (key, value) = maps.entries_fields();
                let keys = Cells::new(key, &ranges(maps.value_offsets(), maps.keys()).1, Dialect::Plain)?;
                let (ranges, values) = ranges(maps.value_offsets(), maps.values());
                Values::Map(ranges, Box::new((keys, Cells::new(value, &values, dialect)?)))
            }
            Struct(fields) => Values::Struct(Object::new(fields, array.as_struct().columns())?),
            _ => Values::text(displayed(array)?, dialect),
        };
        Ok(Cells { values, nulls: array.logical_nulls().filter(|nulls| nulls.null_count() > 0), json })
    }

    pub fn has_nulls(&self) -> bool {
        self.nulls.is_some()
    }

    #[inline(always)]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// Appends the value of `row`. Outside JSON, null is nothing.
    #[inline(always)]
    pub fn put(&self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) {
            if self.json {
                out.extend_from_slice(b"null");
            }
            return;
        }
        match &self.values {
            Values::Raw(text) => match inline(text, row) {
                Some((view, len)) => put_inline(view, len, out),
                None => out.extend_from_slice(text.value(row)),
            },
            &Values::Field(ref text, separator) => match inline(text, row) {
                Some((view, len @ 1..)) if !view_holds(view, len, |block| quoting::breaks_field(block, separator)) => {
                    put_inline(view, len, out);
                }
                _ => quoting::put_field(text.value(row), separator, out),
            },
            Values::JsonString(text) => match inline(text, row) {
                Some((view, len)) if !view_holds(view, len, quoting::breaks_json) => {
                    out.push(b'"');
                    put_inline(view, len, out);
                    out.push(b'"');
                }
                _ => quoting::put_json_string(text.value(row), out),
            },
            Values::Int(values) => scalars::put_int(values[row], out),
            Values::Float(values) => scalars::put_double(values[row], self.json, out),
            _ => self.put_rarer(row, out),
        }
    }

    /// Appends the value of `row` as part of a key: then 0xFF, or 0xFE if it is null. Neither byte occurs in text.
    #[inline]
    pub fn put_delimited(&self, row: usize, out: &mut Vec<u8>) {
        self.put(row, out);
        out.push(if self.is_null(row) { 0xfe } else { 0xff });
    }

    /// Kept apart so that [`Cells::put`] stays small enough to be part of the row loop.
    #[inline(never)]
    fn put_rarer(&self, row: usize, out: &mut Vec<u8>) {
        let quote: &[u8] = if self.json { b"\"" } else { b"" };
        match &self.values {
            Values::SoleField(text) => quoting::put_telling_field(text.value(row), out),
            Values::JsonScalar(text) => quoting::put_json_scalar(text.value(row), out),
            Values::JsonValue(text) => quoting::put_json_value(text.value(row), out),
            Values::Unsigned(values) => out.extend_from_slice(itoa::Buffer::new().format(values[row]).as_bytes()),
            Values::ShortFloat(values) => scalars::put_float(values[row], self.json, out),
            Values::Decimal(values, scale) => scalars::put_decimal(values[row], *scale, out),
            Values::Bool(values) => out.extend_from_slice(if values.value(row) { b"true" } else { b"false" }),
            Values::Date(values) => {
                out.extend(quote.first());
                scalars::put_date(values[row].into(), out);
                out.extend(quote.first());
            }
            Values::Timestamp { values, unit, zoned } => {
                out.extend(quote.first());
                scalars::put_timestamp(values[row], *unit, out);
                out.extend(zoned.then_some(b'Z'));
                out.extend(quote.first());
            }
            Values::List(ranges, items) => put_each(*b"[]", &ranges[row], out, |item, out| items.put(item, out)),
            Values::Map(ranges, entries) => {
                let mut key = Vec::new();
                put_each(*b"{}", &ranges[row], out, |entry, out| {
                    key.clear();
                    entries.0.put(entry, &mut key);
                    quoting::put_json_string(&key, out);
                    out.push(b':');
                    entries.1.put(entry, out);
                });
            }
            Values::Struct(object) => object.put(row, out),
            Values::Raw(_) | Values::Field(..) | Values::JsonString(_) | Values::Int(_) | Values::Float(_) => {
                self.put(row, out);
            }
        }
    }
}

impl Values {
    fn text(text: BinaryViewArray, dialect: Dialect) -> Values {
        match dialect {
            Dialect::Raw | Dialect::Plain => Values::Raw(text),
            Dialect::Delimited(separator) => Values::Field(text, separator),
            Dialect::Sole => Values::SoleField(text),
            Dialect::Json => Values::JsonString(text),
        }
    }
}

/// Columns whose rows are written as JSON objects. Each comes with the text that leads up to its value.
pub(super) struct Object(Vec<(Vec<u8>, Cells)>);

impl Object {
    pub fn new(fields: &arrow::datatypes::Fields, columns: &[ArrayRef]) -> Result<Object> {
        let members = fields.iter().zip(columns).enumerate().map(|(index, (field, column))| {
            let mut lead = if index == 0 { Vec::new() } else { vec![b','] };
            quoting::put_json_string(field.name().as_bytes(), &mut lead);
            lead.push(b':');
            Ok((lead, Cells::new(field, column, Dialect::Json)?))
        });
        members.collect::<Result<_>>().map(Object)
    }

    #[inline]
    pub fn put(&self, row: usize, out: &mut Vec<u8>) {
        out.push(b'{');
        for (lead, cells) in &self.0 {
            out.extend_from_slice(lead);
            cells.put(row, out);
        }
        out.push(b'}');
    }
}

/// The view and the length of a value that lies within its view.
#[inline(always)]
fn inline(text: &BinaryViewArray, row: usize) -> Option<(&u128, usize)> {
    let view = &text.views()[row];
    Some((view, *view as u32 as usize)).filter(|(_, len)| *len <= INLINE)
}

#[inline(always)]
fn put_inline(view: &u128, len: usize, out: &mut Vec<u8>) {
    scalars::put_prefix((view >> 32).to_le_bytes(), len, out);
}

fn put_each(brackets: [u8; 2], items: &Range<usize>, out: &mut Vec<u8>, mut put: impl FnMut(usize, &mut Vec<u8>)) {
    out.push(brackets[0]);
    for item in items.clone() {
        if item > items.start {
            out.push(b',');
        }
        put(item, out);
    }
    out.push(brackets[1]);
}

/// The stretch of `items` that `offsets` cover, which is little of it in a slice, and each row's range in that.
fn ranges<O: arrow::array::OffsetSizeTrait>(offsets: &[O], items: &ArrayRef) -> (Vec<Range<usize>>, ArrayRef) {
    let at = |offset: Option<&O>| offset.map_or(0, |offset| offset.as_usize());
    let (start, end) = (at(offsets.first()), at(offsets.last()));
    let ranges = offsets.windows(2).map(|pair| pair[0].as_usize() - start..pair[1].as_usize() - start);
    (ranges.collect(), items.slice(start, end - start))
}

fn values_as<T: ArrowPrimitiveType>(array: &ArrayRef) -> Result<ScalarBuffer<T::Native>> {
    Ok(cast(array, &T::DATA_TYPE)?.as_primitive::<T>().values().clone())
}

fn render(array: &ArrayRef, mut put: impl FnMut(usize, &mut Vec<u8>)) -> Result<BinaryViewArray> {
    let (mut rendered, mut text) = (BinaryViewBuilder::with_capacity(array.len()), Vec::new());
    for row in 0..array.len() {
        text.clear();
        if array.is_valid(row) {
            put(row, &mut text);
        }
        rendered.try_append_value(&text)?;
    }
    Ok(rendered.finish())
}

/// Arrow's own spelling, for times of day, intervals and the like.
fn displayed(array: &ArrayRef) -> Result<BinaryViewArray> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_display_error(false))?;
    let (mut rendered, mut text) = (BinaryViewBuilder::with_capacity(array.len()), String::new());
    for row in 0..array.len() {
        text.clear();
        formatter.value(row).write(&mut text)?;
        rendered.try_append_value(&text)?;
    }
    Ok(rendered.finish())
}

/// JSON values as what they stand for: strings without their quotes and escapes, and `null` as null.
pub(super) fn plain_json(values: &StringViewArray) -> Result<StringViewArray> {
    let mut plain = StringViewBuilder::with_capacity(values.len());
    for value in values {
        let quoted = value.and_then(|value| value.strip_prefix('"')?.strip_suffix('"'));
        match (value, quoted) {
            (None | Some("null"), _) => plain.append_null(),
            (Some(value), Some(inner)) if inner.contains('\\') => {
                let unusable = |cause| Error::Data(format!("the JSON string {value:.60} is not text: {cause}"));
                plain.try_append_value(serde_json::from_str::<String>(value).map_err(unusable)?)?;
            }
            (Some(value), inner) => plain.try_append_value(inner.unwrap_or(value))?,
        }
    }
    Ok(plain.finish())
}
