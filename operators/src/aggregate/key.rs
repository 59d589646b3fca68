//! Values of any type as one of three kinds of key, which order and compare as SQL does.

use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BinaryViewArray, Decimal128Array, Float64Array, Int64Array, LargeBinaryArray, UInt64Array,
};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use millrun_engine::{Error, Result, mapped};

use super::numbers::{conform, floats, from_integers, integers, is_wide, relabel, wide_integers};

/// The kind of [`Key`] that holds the values of a type.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `i64`
    Word,
    /// `i128`
    Wide,
    /// [`Bytes`]
    Bytes,
}

/// Evaluates `$body` with `$key` as the [`Key`] type of `$codec`.
macro_rules! with_key {
    ($codec:expr, $key:ident => $body:expr) => {
        match $codec.form {
            $crate::aggregate::key::Form::Word => {
                type $key = i64;
                $body
            }
            $crate::aggregate::key::Form::Wide => {
                type $key = i128;
                $body
            }
            $crate::aggregate::key::Form::Bytes => {
                type $key = $crate::aggregate::key::Bytes;
                $body
            }
        }
    };
}
pub(super) use with_key;

/// Turns arrays of one type into keys, and back.
pub(super) struct Codec {
    pub data_type: DataType,
    pub form: Form,
    one_zero: bool,
    /// For types with no simpler form, such as lists. Rows are never exported, as their format may change.
    rows: Option<RowConverter>,
}

impl Codec {
    /// The codec of `data_type`, or the error for giving that type to `function`.
    pub fn new(function: &str, data_type: DataType) -> Result<Codec> {
        use DataType::*;
        let (form, rows) = match &data_type {
            other if is_wide(other) => (Form::Wide, None),
            Null | Boolean => (Form::Word, None),
            other if other.primitive_width().is_some_and(|width| width <= 8) && !matches!(other, Interval(_)) => {
                (Form::Word, None)
            }
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => (Form::Bytes, None),
            other => {
                let rows = RowConverter::new(vec![SortField::new(other.clone())])
                    .map_err(|_| Error::Usage(format!("{function} can't compare values of type {other}")))?;
                (Form::Bytes, Some(rows))
            }
        };
        Ok(Codec { data_type, form, one_zero: false, rows })
    }

    /// Reads -0.0 as 0.0, where otherwise it comes just before.
    pub fn with_one_zero(self) -> Codec {
        Codec { one_zero: true, ..self }
    }

    /// Has [`Bytes`] for keys, whatever the type.
    pub fn into_bytes(self) -> Result<Codec> {
        if self.form == Form::Bytes {
            return Ok(self);
        }
        let rows = RowConverter::new(vec![SortField::new(self.data_type.clone())])?;
        Ok(Codec { form: Form::Bytes, rows: Some(rows), ..self })
    }

    /// The keys of `array`, and which of them stand for nulls.
    pub fn read<K: Key>(&self, array: &ArrayRef) -> Result<(K::Column, Option<NullBuffer>)> {
        Ok((K::encode(self, &conform(array, &self.data_type)?)?, array.logical_nulls()))
    }

    /// The values of `keys`.
    pub fn write<'a, K: Key>(&self, keys: impl Iterator<Item = Option<&'a K>>) -> Result<ArrayRef> {
        let (keys, valid): (Vec<K>, Vec<bool>) =
            keys.map(|key| (key.cloned().unwrap_or_default(), key.is_some())).unzip();
        K::decode(self, keys, valid.contains(&false).then(|| valid.into()))
    }

    /// The values that these views of [`Bytes`] stand for.
    pub fn write_bytes<'a>(&self, values: impl Iterator<Item = Option<&'a [u8]>>) -> Result<ArrayRef> {
        if let Some(rows) = &self.rows {
            let null = rows.convert_columns(&[arrow::array::new_null_array(&self.data_type, 1)])?;
            let parser = rows.parser();
            let columns = rows.convert_rows(values.map(|value| value.map_or(null.row(0), |row| parser.parse(row))))?;
            return conform(&columns[0], &self.data_type);
        }
        let array: ArrayRef = match self.data_type {
            DataType::Utf8View => Arc::new(values.collect::<BinaryViewArray>().to_string_view()?),
            DataType::BinaryView => Arc::new(values.collect::<BinaryViewArray>()),
            _ => Arc::new(values.collect::<LargeBinaryArray>()),
        };
        conform(&array, &self.data_type)
    }
}

/// A value that an accumulator owns.
pub(super) trait Key: Clone + Default + Send + 'static {
    /// What is compared and hashed, whether it lies in a key or in a batch.
    type View: ?Sized + Ord + Hash;
    /// The keys of a batch.
    type Column;

    fn encode(codec: &Codec, array: &ArrayRef) -> Result<Self::Column>;
    fn decode(codec: &Codec, keys: Vec<Self>, nulls: Option<NullBuffer>) -> Result<ArrayRef>;
    fn at(column: &Self::Column, row: usize) -> &Self::View;
    fn new(view: &Self::View) -> Self;
    fn view(&self) -> &Self::View;

    /// The bytes that it holds beyond its own size.
    fn heap(&self) -> usize {
        0
    }
}

/// Turns the bits of a float into an integer of the same order, and back.
fn flip_negative(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

/// The float that a key stands for.
pub(super) fn float_of(key: i64) -> f64 {
    f64::from_bits(flip_negative(key) as u64)
}

macro_rules! integer_key {
    () => {
        type View = Self;
        type Column = ScalarBuffer<Self>;

        #[inline]
        fn at(column: &Self::Column, row: usize) -> &Self {
            &column[row]
        }

        fn new(view: &Self) -> Self {
            *view
        }

        fn view(&self) -> &Self {
            self
        }
    };
}

impl Key for i64 {
    integer_key!();

    fn encode(codec: &Codec, array: &ArrayRef) -> Result<Self::Column> {
        if !codec.data_type.is_floating() {
            return integers(array);
        }
        // Adding 0.0 changes only -0.0, and adding -0.0 changes nothing.
        let zero = if codec.one_zero { 0.0 } else { -0.0 };
        let key =
            move |value: f64| flip_negative(if value.is_nan() { f64::NAN } else { value + zero }.to_bits() as i64);
        Ok(mapped(&floats(array)?, key).into())
    }

    fn decode(codec: &Codec, mut keys: Vec<i64>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        if !codec.data_type.is_floating() {
            return from_integers(Int64Array::new(keys.into(), nulls), &codec.data_type);
        }
        keys.iter_mut().for_each(|key| *key = flip_negative(*key));
        Ok(cast(&Float64Array::new(ScalarBuffer::from(keys).into_inner().into(), nulls), &codec.data_type)?)
    }
}

impl Key for i128 {
    integer_key!();

    fn encode(_: &Codec, array: &ArrayRef) -> Result<Self::Column> {
        Ok(wide_integers(array))
    }

    fn decode(codec: &Codec, keys: Vec<i128>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        match codec.data_type {
            DataType::UInt64 => Ok(Arc::new(UInt64Array::new(keys.iter().map(|&key| key as u64).collect(), nulls))),
            _ => relabel(&Decimal128Array::new(keys.into(), nulls), &codec.data_type),
        }
    }
}

const INLINE_BYTES: usize = 22;
/// The counts of an `Arc`, and about what an allocator rounds up by.
const SHARED_OVERHEAD: usize = 24;

/// A copy of a string. Short ones need no allocation, and clones of a long one share theirs.
#[derive(Clone)]
pub(super) enum Bytes {
    Inline(u8, [u8; INLINE_BYTES]),
    Shared(Arc<[u8]>),
}

impl Default for Bytes {
    fn default() -> Self {
        Bytes::Inline(0, [0; INLINE_BYTES])
    }
}

impl Key for Bytes {
    type View = [u8];
    type Column = BinaryViewArray;

    fn encode(codec: &Codec, array: &ArrayRef) -> Result<BinaryViewArray> {
        Ok(if let Some(rows) = &codec.rows {
            BinaryViewArray::from_iter_values(rows.convert_columns(std::slice::from_ref(array))?.iter())
        } else if codec.data_type.is_string() {
            conform(array, &DataType::Utf8View)?.as_string_view().clone().to_binary_view()
        } else {
            conform(array, &DataType::BinaryView)?.as_binary_view().clone()
        })
    }

    fn decode(codec: &Codec, keys: Vec<Bytes>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        let values = keys.iter().enumerate().map(|(row, key)| is_valid(row).then(|| key.view()));
        codec.write_bytes(values)
    }

    #[inline]
    fn at(column: &BinaryViewArray, row: usize) -> &[u8] {
        column.value(row)
    }

    fn new(view: &[u8]) -> Self {
        if view.len() > INLINE_BYTES {
            return Bytes::Shared(view.into());
        }
        let mut bytes = [0; INLINE_BYTES];
        bytes[..view.len()].copy_from_slice(view);
        Bytes::Inline(view.len() as u8, bytes)
    }

    #[inline]
    fn view(&self) -> &[u8] {
        match self {
            Bytes::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Bytes::Shared(bytes) => bytes,
        }
    }

    fn heap(&self) -> usize {
        match self {
            Bytes::Inline(..) => 0,
            Bytes::Shared(bytes) => bytes.len() + SHARED_OVERHEAD,
        }
    }
}
