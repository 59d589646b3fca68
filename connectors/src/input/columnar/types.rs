//! The types that stored columns have between actors, and the type that holds the values of two.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericStringArray, ListArray, OffsetSizeTrait, RecordBatch, StringViewArray,
    StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use millrun_engine::{Error, TEXT, make_batch, same_name, views_of_spans};

/// `schema` without its encodings and metadata. Any column may be null, since another file may lack it.
pub(super) fn plain_schema(schema: &Schema) -> Schema {
    let fields = schema.fields().iter().map(|field| Field::new(field.name(), plain(field.data_type()), true));
    Schema::new(fields.collect::<Vec<_>>())
}

fn plain(data_type: &DataType) -> DataType {
    let inner = |field: &FieldRef| Arc::new(Field::new(field.name(), plain(field.data_type()), field.is_nullable()));
    match data_type {
        Utf8 | LargeUtf8 => TEXT,
        Binary | LargeBinary => BinaryView,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        Dictionary(_, values) => plain(values),
        RunEndEncoded(_, values) => plain(values.data_type()),
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => List(inner(item)),
        FixedSizeList(item, length) => FixedSizeList(inner(item), *length),
        Map(entries, sorted) => Map(inner(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

/// The narrowest type that holds the values of both `a` and `b`, if there is one.
pub(in super::super) fn widen(a: &DataType, b: &DataType) -> Option<DataType> {
    let is_bytes = |data_type: &DataType| matches!(data_type, Utf8View | BinaryView | FixedSizeBinary(_));
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_numeric() && b.is_numeric() => widen_numbers(a, b)?,
        (Date32 | Date64, Date32 | Date64) => Date64,
        (Date32 | Date64, time @ Timestamp(..)) | (time @ Timestamp(..), Date32 | Date64) => time.clone(),
        (Timestamp(a_unit, a_zone), Timestamp(b_unit, b_zone)) => {
            Timestamp(*a_unit.max(b_unit), if a_zone == b_zone { a_zone.clone() } else { Some("UTC".into()) })
        }
        (Time32(x) | Time64(x), Time32(y) | Time64(y)) | (Duration(x), Duration(y)) => {
            if x > y { a } else { b }.clone()
        }
        _ if is_bytes(a) && is_bytes(b) => BinaryView,
        (Utf8View, other) | (other, Utf8View) if !other.is_nested() => TEXT,
        (List(a) | FixedSizeList(a, _), List(b) | FixedSizeList(b, _)) => List(widen_fields(a, b)?),
        (Map(a, _), Map(b, _)) => Map(widen_fields(a, b)?, false),
        (Struct(a), Struct(b)) => {
            let nullable = |field: &FieldRef| Arc::new(field.as_ref().clone().with_nullable(true));
            let shared = a.iter().map(|field| match find(b, field.name()) {
                Some(index) => widen_fields(field, &b[index]),
                None => Some(nullable(field)),
            });
            let added = b.iter().filter(|field| find(a, field.name()).is_none()).map(|field| Some(nullable(field)));
            Struct(shared.chain(added).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

fn find(fields: &[FieldRef], name: &str) -> Option<usize> {
    let names = || fields.iter().map(|field| field.name());
    names().position(|other| other == name).or_else(|| names().position(|other| same_name(other, name)))
}

fn widen_fields(a: &Field, b: &Field) -> Option<FieldRef> {
    Some(Arc::new(Field::new(a.name(), widen(a.data_type(), b.data_type())?, a.is_nullable() || b.is_nullable())))
}

fn widen_numbers(a: &DataType, b: &DataType) -> Option<DataType> {
    if a.is_floating() || b.is_floating() {
        return Some(Float64);
    }
    if a.is_integer() && b.is_integer() {
        let (narrow, wide) = if a.primitive_width() < b.primitive_width() { (a, b) } else { (b, a) };
        let is_wider = narrow.primitive_width() < wide.primitive_width();
        if is_wider && (wide.is_signed_integer() || narrow.is_unsigned_integer()) {
            return Some(wide.clone());
        }
        if *a != UInt64 && *b != UInt64 {
            return Some(Int64);
        }
    }
    let ((a_whole, a_scale), (b_whole, b_scale)) = (digits(a), digits(b));
    let scale = a_scale.max(b_scale);
    let precision = u8::try_from(a_whole.max(b_whole) + i16::from(scale)).ok()?;
    match precision {
        ..=DECIMAL128_MAX_PRECISION => Some(Decimal128(precision, scale)),
        _ => (precision <= DECIMAL256_MAX_PRECISION).then_some(Decimal256(precision, scale)),
    }
}

/// The digits of an integer or decimal type, before and after the point.
fn digits(data_type: &DataType) -> (i16, i8) {
    match data_type {
        Decimal128(precision, scale) | Decimal256(precision, scale) => (i16::from(*precision) - *scale as i16, *scale),
        UInt64 => (20, 0),
        Int64 => (19, 0),
        _ => (10, 0),
    }
}

/// A `batch` of the user's input called `name`, cast to `schema`. A value that can't be cast is an error.
pub fn conform_batch(batch: &RecordBatch, schema: &SchemaRef, name: &str) -> Result<RecordBatch, Error> {
    let (has, wants) = (batch.num_columns(), schema.fields().len());
    if has != wants {
        return Err(Error::Data(format!("{name}: a batch has {has} columns, but the schema has {wants}")));
    }
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        conform(column, field.data_type())
            .map_err(|cause| Error::Data(format!("{name}, column '{}': {cause}", field.name())))
    });
    make_batch(schema.clone(), columns.collect::<Result<_, _>>()?, batch.num_rows())
}

/// `column` as `target`, which is its plain type or a wider one. A value that does not fit is an error.
pub(crate) fn conform(column: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    let cast = |column: &dyn Array, target: &DataType| {
        cast_with_options(column, target, &CastOptions { safe: false, ..CastOptions::default() })
    };
    match (column.data_type(), target) {
        (own, _) if own == target => Ok(column.clone()),
        (Utf8, Utf8View) => Ok(Arc::new(as_views(column.as_string::<i32>()))),
        (LargeUtf8, Utf8View) if column.as_string::<i64>().values().len() <= i32::MAX as usize => {
            Ok(Arc::new(as_views(column.as_string::<i64>())))
        }
        (Struct(own), Struct(fields)) => {
            let column = column.as_struct();
            let children = fields.iter().map(|field| match find(own, field.name()) {
                Some(index) => conform(column.column(index), field.data_type()),
                None => Ok(new_null_array(field.data_type(), column.len())),
            });
            let (children, nulls) = (children.collect::<Result<_, _>>()?, column.nulls().cloned());
            Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, column.len())?))
        }
        (List(_), List(item)) => {
            let (_, offsets, values, nulls) = column.as_list::<i32>().clone().into_parts();
            Ok(Arc::new(ListArray::try_new(item.clone(), offsets, conform(&values, item.data_type())?, nulls)?))
        }
        (LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _), List(_)) => {
            conform(&cast(column, &List(item.clone()))?, target)
        }
        _ => cast(column, target),
    }
}

/// Arrow's cast branches on the length of each value. `texts` has under 2 GiB.
fn as_views<O: OffsetSizeTrait>(texts: &GenericStringArray<O>) -> StringViewArray {
    let spans = Vec::from_iter(
        texts.value_offsets().windows(2).map(|pair| [pair[0].as_usize() as u32, pair[1].as_usize() as u32]),
    );
    let (views, buffers) = (views_of_spans(texts.values(), &spans), vec![texts.values().clone()]);
    // SAFETY: each view is of a value of `texts`, in its only buffer.
    unsafe { StringViewArray::new_unchecked(views.into(), buffers.into(), texts.nulls().cloned()) }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::TimeUnit::{Millisecond, Nanosecond};

    use super::*;

    #[test]
    fn two_types_widen_to_one_that_holds_both() {
        let utc = || Some("UTC".into());
        for (a, b, wide) in [
            (Int8, Int32, Some(Int32)),
            (UInt8, Int16, Some(Int16)),
            (UInt32, Int32, Some(Int64)),
            (UInt32, Int8, Some(Int64)),
            (UInt64, Int8, Some(Decimal128(20, 0))),
            (Int64, Float32, Some(Float64)),
            (Decimal128(5, 3), Decimal128(6, 1), Some(Decimal128(8, 3))),
            (Decimal128(38, 30), Int64, Some(Decimal256(49, 30))),
            (Timestamp(Millisecond, utc()), Timestamp(Nanosecond, None), Some(Timestamp(Nanosecond, utc()))),
            (Date32, Timestamp(Millisecond, None), Some(Timestamp(Millisecond, None))),
            (Null, Boolean, Some(Boolean)),
            (TEXT, Int32, Some(TEXT)),
            (Date32, Int32, None),
        ] {
            assert_eq!((widen(&a, &b), widen(&b, &a)), (wide.clone(), wide), "{a} and {b}");
        }
    }

    #[test]
    fn text_becomes_the_views_that_a_cast_gives() {
        let texts = GenericStringArray::<i64>::from_iter(
            (0..40).map(|length| (length % 7 > 0).then(|| "é".repeat(length / 2))),
        );
        let texts: ArrayRef = Arc::new(texts.slice(2, 37));
        let views = conform(&texts, &TEXT).unwrap();
        views.to_data().validate_full().unwrap();
        assert_eq!(&views, &arrow::compute::cast(&texts, &TEXT).unwrap());
    }
}
