//! Key columns: their canonical form, their hash, and the numbering of their groups.

mod coder;
mod grouper;
mod hash;
mod interner;
mod stride;

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, make_array};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type, Float64Type, UInt8Type};
use arrow::row::{RowConverter, SortField};
use millrun_engine::{Result, as_bytes, raw};

pub use self::grouper::Grouper;
pub use self::hash::hash_rows;

/// `column` with one zero and one NaN, and with a dictionary's values in place of its codes.
pub fn canonical(column: &ArrayRef) -> Result<ArrayRef> {
    Ok(match column.data_type() {
        DataType::Float64 => {
            let floats = column.as_primitive::<Float64Type>();
            Arc::new(floats.unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 }))
        }
        DataType::Float32 => {
            let floats = column.as_primitive::<Float32Type>();
            Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + 0.0 }))
        }
        DataType::Float16 => cast(&canonical(&cast(column, &DataType::Float32)?)?, &DataType::Float16)?,
        DataType::Dictionary(_, values) if **values == DataType::Utf8 => cast(column, &DataType::Utf8View)?,
        DataType::Dictionary(_, values) => canonical(&cast(column, values)?)?,
        _ => column.clone(),
    })
}

/// The two forms that every key type is reduced to, so that hashing and grouping are written twice, not per type.
enum Form {
    /// Types of up to eight bytes, as their bits.
    Words { width: usize },
    /// Strings, as themselves; all else in Arrow's row format.
    Bytes(Option<RowConverter>),
}

impl Form {
    fn of(data_type: &DataType) -> Result<Form> {
        Ok(match (data_type, data_type.primitive_width()) {
            (DataType::Boolean, _) => Form::Words { width: 1 },
            (_, Some(width)) if width <= 8 => Form::Words { width },
            (DataType::Utf8View | DataType::BinaryView, _) => Form::Bytes(None),
            _ => Form::Bytes(Some(RowConverter::new(vec![SortField::new(data_type.clone())])?)),
        })
    }
}

fn to_words(column: &ArrayRef, width: usize) -> ScalarBuffer<u64> {
    if let Some(flags) = column.as_boolean_opt() {
        return flags.values().iter().map(u64::from).collect();
    }
    match width {
        1 => raw::<i8>(column).iter().map(|&value| value as u64).collect(),
        2 => raw::<i16>(column).iter().map(|&value| value as u64).collect(),
        4 => raw::<i32>(column).iter().map(|&value| value as u64).collect(),
        _ => raw(column),
    }
}

fn from_words(words: Vec<u64>, nulls: Option<NullBuffer>, data_type: &DataType, width: usize) -> Result<ArrayRef> {
    if *data_type == DataType::Boolean {
        let bytes = from_words(words, nulls, &DataType::UInt8, 1)?;
        return Ok(cast(bytes.as_primitive::<UInt8Type>(), data_type)?);
    }
    let builder = ArrayData::builder(data_type.clone()).len(words.len()).nulls(nulls);
    let values = match width {
        1 => Buffer::from_iter(words.iter().map(|&word| word as u8)),
        2 => Buffer::from_iter(words.iter().map(|&word| word as u16)),
        4 => Buffer::from_iter(words.iter().map(|&word| word as u32)),
        _ => Buffer::from_vec(words),
    };
    Ok(make_array(builder.add_buffer(values).build()?))
}

fn to_bytes(column: &ArrayRef, converter: Option<&RowConverter>) -> Result<BinaryViewArray> {
    Ok(match converter {
        Some(converter) => (&converter.convert_columns(std::slice::from_ref(column))?.try_into_binary()?).into(),
        None => as_bytes(column),
    })
}

/// `bytes` as a column of `data_type`, which is `Utf8View` or `BinaryView`.
///
/// # Safety
/// Every value must be a whole value of some column of that type.
pub(crate) unsafe fn from_bytes(bytes: BinaryViewArray, data_type: &DataType) -> ArrayRef {
    match data_type {
        // SAFETY: whole values of a text column are valid UTF-8.
        DataType::Utf8View => Arc::new(unsafe { bytes.to_string_view_unchecked() }),
        _ => Arc::new(bytes),
    }
}
