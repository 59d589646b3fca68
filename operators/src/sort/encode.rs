//! Writes the key columns of each row as bytes that compare as the rows do.
//!
//! Arrow's row format pads text to blocks. These keys are shorter, so a radix sort has fewer passes to make.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringViewArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use arrow::row::{RowConverter, Rows, SortField};
use millrun_engine::{Error, INLINE, Result, mapped, raw};

/// Text is raised by this much, which UTF-8 has room for. That frees the two lowest bytes for a null and for its end.
const RAISE: u8 = 2;
const END: u8 = 1;
/// It stands before a number that might have been null.
const PRESENT: u8 = 1;
const EACH_BYTE: u64 = u64::from_ne_bytes([1; 8]);
const SIGN: u64 = 1 << 63;
/// Values are written in this many bytes, and then cut to their length.
const CHUNK: usize = 16;

/// How one key column is written.
pub(super) struct Part {
    options: SortOptions,
    is_nullable: bool,
    form: Form,
}

enum Form {
    Text,
    /// A function to words that compare as the values do, and how many of their high bytes are used.
    Number(fn(&ArrayRef) -> Vec<u64>, usize),
    Other(RowConverter),
}

impl Part {
    pub fn new(field: &Field, options: SortOptions) -> Result<Part> {
        use DataType::*;
        let form = match field.data_type() {
            Utf8View => Form::Text,
            UInt64 => Form::Number(|column| raw::<u64>(column).to_vec(), 8),
            Int64 | Timestamp(..) => Form::Number(|column| mapped(&raw(column), |bits: u64| bits ^ SIGN), 8),
            Int32 | Date32 => Form::Number(|column| mapped(&raw(column), |bits: u32| u64::from(bits) << 32 ^ SIGN), 4),
            Float64 => {
                Form::Number(|column| mapped(&raw(column), |bits: i64| (bits ^ bits >> 63 & i64::MAX) as u64 ^ SIGN), 8)
            }
            other => Form::Other(RowConverter::new(vec![SortField::new_with_options(other.clone(), options)])?),
        };
        Ok(Part { options, is_nullable: field.is_nullable(), form })
    }

    fn read<'a>(&self, column: &'a ArrayRef) -> Result<Column<'a>> {
        let mut nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
        let values = match &self.form {
            Form::Text => Values::Text(column.as_string_view()),
            Form::Number(words, width) => {
                Values::Number { words: words(column), width: *width, is_marked: self.is_nullable }
            }
            Form::Other(converter) => {
                nulls = None;
                Values::Other(converter.convert_columns(std::slice::from_ref(column))?)
            }
        };
        let null = if self.options.nulls_first { 0 } else { u8::MAX };
        let flip = if self.options.descending { u64::MAX } else { 0 };
        Ok(Column { values, nulls, null, flip })
    }
}

struct Column<'a> {
    values: Values<'a>,
    nulls: Option<&'a NullBuffer>,
    /// The one byte of a null.
    null: u8,
    /// The bits to turn over in a value.
    flip: u64,
}

enum Values<'a> {
    Text(&'a StringViewArray),
    Number { words: Vec<u64>, width: usize, is_marked: bool },
    Other(Rows),
}

impl Column<'_> {
    /// At least the bytes of all its rows.
    fn room(&self) -> usize {
        match &self.values {
            Values::Text(text) => text.lengths().map(|length| length as usize + 1).sum(),
            Values::Number { words, width, is_marked } => words.len() * (width + usize::from(*is_marked)),
            Values::Other(rows) => rows.lengths().sum(),
        }
    }

    /// Writes `row` at the front of `out`, which has a chunk to spare, and gives its length.
    #[inline(always)]
    fn write(&self, row: usize, out: &mut [u8]) -> usize {
        if self.nulls.is_some_and(|nulls| nulls.is_null(row)) {
            out[0] = self.null;
            return 1;
        }
        match &self.values {
            Values::Text(text) => {
                let view = text.views()[row];
                let (length, flip) = (view as u32 as usize, self.flip);
                if length <= INLINE {
                    let raised = |word: u64| (word.wrapping_add(EACH_BYTE * u64::from(RAISE)) ^ flip).to_le_bytes();
                    out[..8].copy_from_slice(&raised((view >> 32) as u64));
                    out[8..CHUNK].copy_from_slice(&raised((view >> 96) as u64));
                } else {
                    let bytes = text.value(row).as_bytes();
                    out.iter_mut().zip(bytes).for_each(|(slot, &byte)| *slot = (byte + RAISE) ^ flip as u8);
                }
                out[length] = END ^ flip as u8;
                length + 1
            }
            Values::Number { words, width, is_marked } => {
                let (start, word) = (usize::from(*is_marked), words[row] ^ self.flip);
                out[0] = PRESENT;
                out[start..][..8].copy_from_slice(&word.to_be_bytes());
                start + width
            }
            Values::Other(rows) => {
                let bytes = rows.row(row).data();
                out[..bytes.len()].copy_from_slice(bytes);
                bytes.len()
            }
        }
    }
}

/// The key of each of the `rows` rows of `columns`.
pub(super) fn keys(parts: &[Part], columns: &[ArrayRef], rows: usize) -> Result<BinaryArray> {
    let columns = parts.iter().zip(columns).map(|(part, column)| part.read(column)).collect::<Result<Vec<_>>>()?;
    let room = columns.iter().map(Column::room).sum::<usize>() + CHUNK;
    i32::try_from(room).map_err(|_| Error::Data("a batch has 2 GiB of keys to sort by".into()))?;
    let (mut bytes, mut ends, mut end) = (vec![0; room], vec![0; rows + 1], 0);
    for (row, slot) in ends[1..].iter_mut().enumerate() {
        for column in &columns {
            end += column.write(row, &mut bytes[end..]);
        }
        *slot = end as i32;
    }
    Ok(BinaryArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), None)?)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int64Array};
    use arrow::compute::cast;
    use arrow::datatypes::TimeUnit;

    use super::*;

    const ROWS: usize = 60;

    fn column(random: &mut fastrand::Rng, is_nullable: bool) -> ArrayRef {
        use DataType::*;
        let picks =
            Vec::from_iter((0..ROWS).map(|_| Some(random.usize(..8)).filter(|_| !is_nullable || random.u8(..) > 40)));
        let texts = ["", "\0", "\0\0", "a", "twelve bytes", "twelve bytes\0", "twelve bytes and more", "\u{10ffff}"];
        let floats = [f64::NEG_INFINITY, -1.5, -1e-300, 0.0, 1e-300, 2.0, f64::INFINITY, f64::NAN];
        let kinds = [
            Utf8View,
            Utf8View,
            BinaryView,
            Float64,
            Int64,
            Int32,
            Date32,
            UInt64,
            Decimal128(30, 2),
            Boolean,
            Timestamp(TimeUnit::Second, None),
        ];
        let kind = random.choice(kinds).unwrap();
        let integers = match kind {
            UInt64 => [0, 1, 2, 255, 256, 1 << 32, 1 << 56, i64::MAX],
            Int64 => [i64::MIN, -256, -1, 0, 1, 255, 1 << 40, i64::MAX],
            _ => [i32::MIN.into(), -256, -1, 0, 1, 255, 256, i32::MAX.into()],
        };
        let values: ArrayRef = match kind {
            Utf8View | BinaryView => {
                Arc::new(StringViewArray::from_iter(picks.iter().map(|pick| pick.map(|pick| texts[pick]))))
            }
            Float64 => Arc::new(Float64Array::from_iter(picks.iter().map(|pick| pick.map(|pick| floats[pick])))),
            _ => Arc::new(Int64Array::from_iter(picks.iter().map(|pick| pick.map(|pick| integers[pick])))),
        };
        cast(&values, &kind).unwrap().slice(1, ROWS - 1)
    }

    #[test]
    fn keys_compare_as_arrows_rows_do() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..300 {
            let (mut columns, mut parts, mut fields) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..random.usize(1..4) {
                let (is_nullable, options) = (random.bool(), SortOptions::new(random.bool(), random.bool()));
                let column = column(&mut random, is_nullable);
                parts.push(Part::new(&Field::new("", column.data_type().clone(), is_nullable), options).unwrap());
                fields.push(SortField::new_with_options(column.data_type().clone(), options));
                columns.push(column);
            }
            let own = keys(&parts, &columns, ROWS - 1).unwrap();
            let expected = RowConverter::new(fields).unwrap().convert_columns(&columns).unwrap();
            for (a, b) in (0..own.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
                assert_eq!(own.value(a).cmp(own.value(b)), expected.row(a).cmp(&expected.row(b)), "{columns:?}");
            }
        }
    }
}
