//! The loops that kernels are made of. An argument of one row stands for that value in every row.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, ByteView, Datum, PrimitiveArray, StringViewArray,
    UInt32Array,
};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::error::ArrowError;
use millrun_engine::{INLINE, printable};

use crate::views::view_of;

/// Text is written to buffers of about this size, so that none is copied to grow or nears the 4 GiB of a view.
const BUFFER_BYTES: usize = 128 << 10;

/// How much of an expression or a value an error message shows.
const EXCERPT_CHARACTERS: usize = 200;

/// A result whose error is a cause alone: the caller knows which expression it belongs to.
pub(super) type Outcome<T = ArrayRef> = Result<T, String>;

pub(super) fn cause(error: ArrowError) -> String {
    error.to_string()
}

/// The start of `text`, safe to show on a terminal.
pub(super) fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(EXCERPT_CHARACTERS) {
        Some((end, _)) => format!("{}…", printable(&text[..end])).into(),
        None => printable(text),
    }
}

/// The number of rows that a kernel makes of `arguments`.
pub(super) fn count(arguments: &[ArrayRef]) -> usize {
    arguments.iter().map(|argument| argument.len()).max().unwrap_or(1)
}

/// The rows in which any argument is null.
pub(super) fn nulls(arguments: &[ArrayRef]) -> Option<NullBuffer> {
    let rows = count(arguments);
    arguments.iter().fold(None, |all, argument| match argument.logical_nulls() {
        Some(own) if own.null_count() == own.len() => Some(NullBuffer::new_null(rows)),
        Some(own) if own.null_count() > 0 => NullBuffer::union(all.as_ref(), Some(&own)),
        _ => all,
    })
}

/// `array` with `rows` rows.
pub(super) fn spread(array: &ArrayRef, rows: usize) -> Outcome {
    if array.len() == rows {
        return Ok(array.clone());
    }
    arrow::compute::take(array, &UInt32Array::from(vec![0; rows]), None).map_err(cause)
}

/// The rows that are not null.
pub(super) fn present(array: &ArrayRef, rows: usize) -> BooleanBuffer {
    match array.logical_nulls() {
        Some(nulls) if nulls.len() == rows => nulls.into_inner(),
        Some(nulls) if nulls.is_null(0) => BooleanBuffer::new_unset(rows),
        _ => BooleanBuffer::new_set(rows),
    }
}

/// An argument as Arrow's kernels take it.
pub(super) struct Operand<'a>(pub(super) &'a ArrayRef);

impl Datum for Operand<'_> {
    fn get(&self) -> (&dyn Array, bool) {
        (self.0.as_ref(), self.0.len() == 1)
    }
}

/// Reads an argument of numbers by row.
pub(super) struct Values<'a, T> {
    values: &'a [T],
    step: usize,
}

pub(super) fn values<T: ArrowPrimitiveType>(array: &ArrayRef) -> Values<'_, T::Native> {
    Values { values: array.as_primitive::<T>().values(), step: usize::from(array.len() != 1) }
}

impl<T: Copy> Values<'_, T> {
    #[inline]
    pub(super) fn at(&self, row: usize) -> T {
        self.values[row * self.step]
    }
}

/// Reads an argument of text by row.
pub(super) struct Texts<'a> {
    values: &'a StringViewArray,
    constant: Option<&'a str>,
}

pub(super) fn texts(array: &ArrayRef) -> Texts<'_> {
    let values = array.as_string_view();
    Texts { values, constant: (values.len() == 1).then(|| values.value(0)) }
}

impl<'a> Texts<'a> {
    #[inline(always)]
    pub(super) fn at(&self, row: usize) -> &'a str {
        self.constant.unwrap_or_else(|| self.values.value(row))
    }
}

fn is_null(nulls: &Option<NullBuffer>, row: usize) -> bool {
    nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
}

/// A value for each row in which no argument is null.
pub(super) fn map<T: ArrowPrimitiveType>(
    arguments: &[ArrayRef],
    mut value: impl FnMut(usize) -> Outcome<T::Native>,
) -> Outcome<PrimitiveArray<T>> {
    let nulls = nulls(arguments);
    let mut results = vec![T::Native::default(); count(arguments)];
    for (row, result) in results.iter_mut().enumerate() {
        if !is_null(&nulls, row) {
            *result = value(row)?;
        }
    }
    Ok(PrimitiveArray::new(results.into(), nulls))
}

/// A boolean for each row in which no argument is null.
pub(super) fn test(arguments: &[ArrayRef], mut holds: impl FnMut(usize) -> bool) -> ArrayRef {
    let nulls = nulls(arguments);
    let bits = BooleanBuffer::collect_bool(count(arguments), |row| !is_null(&nulls, row) && holds(row));
    Arc::new(BooleanArray::new(bits, nulls))
}

/// A text, appended to a buffer, for each of `rows` rows but the `nulls`.
pub(super) fn write_rows(
    rows: usize,
    nulls: Option<NullBuffer>,
    mut write: impl FnMut(usize, &mut String) -> Outcome<()>,
) -> Outcome {
    let (mut views, mut buffers, mut buffer) = (vec![0; rows], Vec::new(), String::new());
    for (row, view) in views.iter_mut().enumerate().filter(|(row, _)| !is_null(&nulls, *row)) {
        if buffer.len() > BUFFER_BYTES - BUFFER_BYTES / 16 {
            buffers
                .push(Buffer::from(std::mem::replace(&mut buffer, String::with_capacity(BUFFER_BYTES)).into_bytes()));
        }
        let start = buffer.len();
        write(row, &mut buffer)?;
        if buffer.len() > i32::MAX as usize {
            return Err("a text is longer than 2 GiB".to_string());
        }
        *view = (buffer.len() - start) as u128 | (buffers.len() as u128) << 64 | (start as u128) << 96;
    }
    buffers.push(buffer.into_bytes().into());
    // Reading a text just after it was written would stall until its pieces are stored.
    let mut longest = 0;
    for view in &mut views {
        let ByteView { length, buffer_index, offset, .. } = ByteView::from(*view);
        *view = view_of(&buffers[buffer_index as usize][offset as usize..][..length as usize], buffer_index, offset);
        longest = longest.max(length as usize);
    }
    if longest <= INLINE {
        buffers.clear();
    }
    // SAFETY: each view is of text that is within it, or that was appended to its buffer and left there.
    Ok(Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), buffers.into(), nulls) }))
}

/// A text, appended to a buffer, for each row in which no argument is null.
pub(super) fn write(arguments: &[ArrayRef], write: impl FnMut(usize, &mut String) -> Outcome<()>) -> Outcome {
    write_rows(count(arguments), nulls(arguments), write)
}

/// A part of the first argument, for each row in which no argument is null. Long ones are not copied.
pub(super) fn slice(arguments: &[ArrayRef], mut part: impl FnMut(usize, &str) -> &str) -> Outcome {
    let (rows, nulls) = (count(arguments), nulls(arguments));
    let wholes = spread(&arguments[0], rows)?;
    let (wholes, mut views) = (wholes.as_string_view(), vec![0; rows]);
    for (row, view) in views.iter_mut().enumerate().filter(|(row, _)| !is_null(&nulls, *row)) {
        let (whole, place) = (wholes.value(row), wholes.views()[row]);
        let part = part(row, whole);
        let start = part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr());
        assert!(part.len() <= INLINE || whole.len().checked_sub(start).is_some_and(|rest| part.len() <= rest));
        *view = view_of(part.as_bytes(), (place >> 64) as u32, ((place >> 96) as u32).wrapping_add(start as u32));
    }
    // SAFETY: each view is of text that is within it, or that was just checked to lie within a value of these buffers.
    Ok(Arc::new(unsafe { StringViewArray::new_unchecked(views.into(), wholes.data_buffers().to_vec().into(), nulls) }))
}

/// Runs `operation` over two arguments, null rows included, so that the loop has no exit and can be vectorized.
/// It returns a result and whether it failed. The error is the first row that failed and is not null.
#[inline]
pub(super) fn pairwise<T: ArrowPrimitiveType>(
    arguments: &[ArrayRef],
    operation: impl Fn(T::Native, T::Native) -> (T::Native, bool),
) -> Result<PrimitiveArray<T>, usize> {
    let (left, right) = (values::<T>(&arguments[0]), values::<T>(&arguments[1]));
    let mut failed = false;
    let mut run = |a, b| {
        let (result, failure) = operation(a, b);
        // A branch that is never taken costs less than a store for each row.
        if failure {
            failed = true;
        }
        result
    };
    let results: Vec<T::Native> = match (left.values, right.values) {
        (left, &[b]) => left.iter().map(|&a| run(a, b)).collect(),
        (&[a], right) => right.iter().map(|&b| run(a, b)).collect(),
        (left, right) => left.iter().zip(right).map(|(&a, &b)| run(a, b)).collect(),
    };
    let nulls = nulls(arguments);
    let fails = |row: &usize| !is_null(&nulls, *row) && operation(left.at(*row), right.at(*row)).1;
    if failed && let Some(row) = (0..results.len()).find(fails) {
        return Err(row);
    }
    Ok(PrimitiveArray::new(results.into(), nulls))
}
