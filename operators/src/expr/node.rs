//! The typed tree that a bound expression runs.
//!
//! `case`, `coalesce`, `and` and `or` must not fail on rows that they don't select. Rather than gather those rows,
//! every operand runs on the whole batch, and a kernel that fails is run again with the unwanted rows made null.
//!
//! Values may pass from kernel to kernel as a dictionary of the node's type: see [`super::coded`].

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BooleanArray, Decimal128Array, Float64Array, Int64Array,
    PrimitiveArray, RecordBatch, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{and_kleene, nullif, or_kleene};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int32Type, Int64Type};
use millrun_engine::vectorized;

use super::coded::{Coded, Memo, unpacked};
use super::rows::{self, Operand, Outcome, cause};
use super::types::MAX_DIGITS;

type Kernel = dyn Fn(&[ArrayRef]) -> Outcome + Send + Sync;

#[derive(Clone)]
pub(super) struct Node {
    pub(super) data_type: DataType,
    step: Step,
    operands: Vec<Node>,
}

#[derive(Clone)]
pub(super) enum Step {
    Column(usize),
    Constant(ArrayRef),
    Kernel(Arc<Kernel>, Memo),
    And,
    Or,
    /// Pairs of a condition and a result, then the last resort.
    Case,
    Coalesce,
}

impl Node {
    /// A node that is computed at once if its operands are constants. If that fails, it is left to fail on the
    /// first row that needs it.
    pub(super) fn new(data_type: DataType, step: Step, operands: Vec<Node>) -> Node {
        let foldable = !operands.is_empty() && operands.iter().all(|operand| operand.as_constant().is_some());
        let node = Node { data_type, step, operands };
        if foldable && let Ok(value) = node.evaluate(&[], &BooleanBuffer::new_set(1)) {
            return Node::constant(value);
        }
        node
    }

    pub(super) fn kernel(
        data_type: DataType,
        operands: impl Into<Vec<Node>>,
        kernel: impl Fn(&[ArrayRef]) -> Outcome + Send + Sync + 'static,
    ) -> Node {
        Node::new(data_type, Step::Kernel(Arc::new(kernel), Memo::default()), operands.into())
    }

    pub(super) fn constant(value: ArrayRef) -> Node {
        Node { data_type: value.data_type().clone(), step: Step::Constant(value), operands: Vec::new() }
    }

    /// The constant that `text` spells: an integer or a decimal if one holds it, else a float.
    pub(super) fn number(text: &str) -> Outcome<Node> {
        if let Ok(int) = text.parse::<i64>() {
            return Ok(Node::constant(Arc::new(Int64Array::from(vec![int]))));
        }
        let float = text.parse::<f64>().map_err(|_| format!("{text} is not a number"))?;
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let digits = whole.trim_start_matches(['-', '+']).len() + fraction.len();
        Ok(Node::constant(match format!("{whole}{fraction}").parse::<i128>() {
            Ok(unscaled) if digits <= MAX_DIGITS.into() => {
                let data_type = DataType::Decimal128(digits as u8, fraction.len() as i8);
                Arc::new(Decimal128Array::from(vec![unscaled]).with_data_type(data_type))
            }
            _ => Arc::new(Float64Array::from(vec![float])),
        }))
    }

    pub(super) fn as_constant(&self) -> Option<&ArrayRef> {
        if let Step::Constant(value) = &self.step { Some(value) } else { None }
    }

    /// The text, if this is a constant one.
    pub(super) fn as_text(&self) -> Option<&str> {
        self.as_constant()?.as_string_view_opt()?.iter().next()?
    }

    /// The integer, if this is a constant one.
    pub(super) fn as_int(&self) -> Option<i64> {
        self.as_constant()?.as_primitive_opt::<Int64Type>()?.iter().next()?
    }

    /// The value of each row, or one value for all. Those of the rows that are not `wanted` mean nothing.
    pub(super) fn evaluate(&self, columns: &[ArrayRef], wanted: &BooleanBuffer) -> Outcome {
        let values = self.evaluate_coded(columns, wanted)?;
        if *values.data_type() == self.data_type { Ok(values) } else { unpacked(values) }
    }

    /// As [`Node::evaluate`], but the values may be a dictionary, in which only entries are null.
    pub(super) fn evaluate_coded(&self, columns: &[ArrayRef], wanted: &BooleanBuffer) -> Outcome {
        match &self.step {
            Step::Constant(value) => Ok(value.clone()),
            _ if wanted.set_indices().next().is_none() => Ok(new_null_array(&self.data_type, 1)),
            Step::Column(index) => Ok(columns[*index].clone()),
            Step::Kernel(kernel, memo) => {
                let mut arguments = Vec::with_capacity(self.operands.len());
                for operand in &self.operands {
                    arguments.push(operand.evaluate_coded(columns, wanted)?);
                }
                self.run(kernel.as_ref(), memo, arguments, wanted)
            }
            Step::And | Step::Or => self.connect(columns, wanted),
            Step::Case | Step::Coalesce => self.choose(columns, wanted),
        }
    }

    fn run(&self, kernel: &Kernel, memo: &Memo, arguments: Vec<ArrayRef>, wanted: &BooleanBuffer) -> Outcome {
        let varying = self.operands.iter().enumerate().filter(|(_, operand)| operand.as_constant().is_none());
        let coded = varying.map(|(place, operand)| {
            let nullable = matches!(operand.data_type, DataType::Dictionary(..));
            Some(Coded { place, array: arguments[place].as_dictionary_opt()?, nullable })
        });
        if let Some(results) = coded.collect::<Option<Vec<_>>>().and_then(|coded| memo.run(kernel, &arguments, &coded))
        {
            return Ok(results);
        }
        let arguments = arguments.into_iter().map(unpacked).collect::<Outcome<Vec<_>>>()?;
        kernel(&arguments).or_else(|_| kernel(&only(wanted, &arguments)?))
    }

    /// The rows of `batch` in which this condition is true. Unlike `and` as a value, it is done with a row at a null.
    pub(super) fn select(&self, batch: &RecordBatch) -> Outcome<BooleanBuffer> {
        let conditions = if let Step::And = self.step { &self.operands } else { std::slice::from_ref(self) };
        conditions.iter().try_fold(BooleanBuffer::new_set(batch.num_rows()), |wanted, condition| {
            Ok(&wanted & &rows_with(true, &condition.evaluate(batch.columns(), &wanted)?, wanted.len()))
        })
    }

    fn connect(&self, columns: &[ArrayRef], wanted: &BooleanBuffer) -> Outcome {
        let (rows, decisive) = (wanted.len(), matches!(self.step, Step::Or));
        let mut open = wanted.clone();
        let mut result = BooleanArray::new(BooleanBuffer::collect_bool(rows, |_| !decisive), None);
        for operand in &self.operands {
            let value = rows::spread(&operand.evaluate(columns, &open)?, rows)?;
            open = &open & &!&rows_with(decisive, &value, rows);
            let combine = if decisive { or_kleene } else { and_kleene };
            result = combine(&result, value.as_boolean()).map_err(cause)?;
        }
        Ok(Arc::new(result))
    }

    fn choose(&self, columns: &[ArrayRef], wanted: &BooleanBuffer) -> Outcome {
        let rows = wanted.len();
        let (arms, last) = self.operands.split_at(self.operands.len() - 1);
        let mut open = wanted.clone();
        let mut chosen = Vec::new();
        for arm in arms.chunks(if let Step::Case = self.step { 2 } else { 1 }) {
            let first = arm[0].evaluate(columns, &open)?;
            let (taken, value) = match arm {
                [_, result] => {
                    let taken = &open & &rows_with(true, &first, rows);
                    let value = result.evaluate(columns, &taken)?;
                    (taken, value)
                }
                _ => (&open & &rows::present(&first, rows), first),
            };
            if taken.set_indices().next().is_some() {
                open = &open & &!&taken;
                chosen.push((taken, value));
            }
        }
        let rest = last[0].evaluate(columns, &open)?;
        chosen.iter().try_fold(rest, |rest, (taken, value)| blend(taken, value, &rest))
    }
}

/// `arguments`, null in the rows that are not `wanted`.
fn only(wanted: &BooleanBuffer, arguments: &[ArrayRef]) -> Outcome<Vec<ArrayRef>> {
    let unwanted = BooleanArray::new(!wanted, None);
    let mask = |argument: &ArrayRef| match argument.len() {
        1 => Ok(argument.clone()),
        _ => nullif(argument, &unwanted).map_err(cause),
    };
    arguments.iter().map(mask).collect()
}

/// The rows in which `condition` is `value`, and not null.
fn rows_with(value: bool, condition: &ArrayRef, rows: usize) -> BooleanBuffer {
    let (bits, present) = (condition.as_boolean().values(), rows::present(condition, rows));
    match (bits.len() == rows, value) {
        (true, true) => &present & bits,
        (true, false) => &present & &!bits,
        (false, _) if bits.value(0) == value => present,
        (false, _) => BooleanBuffer::new_unset(rows),
    }
}

/// `yes` in the rows of `mask`, and `no` in the others.
pub(super) fn blend(mask: &BooleanBuffer, yes: &ArrayRef, no: &ArrayRef) -> Outcome {
    // Arrow's `zip` copies run by run, which is slow when the condition changes from row to row.
    fn numbers<T: ArrowPrimitiveType>(mask: &BooleanBuffer, yes: &ArrayRef, no: &ArrayRef) -> Outcome {
        let rows = mask.len();
        let present = &(mask & &rows::present(yes, rows)) | &(&!mask & &rows::present(no, rows));
        let nulls = Some(NullBuffer::new(present)).filter(|nulls| nulls.null_count() > 0);
        let ([yes_values, no_values], mut values) =
            ([yes, no].map(|side| side.as_primitive::<T>().values()), Vec::new());
        match no_values[..] {
            [one] => values.resize(rows, one),
            _ => values.extend_from_slice(no_values),
        }
        match yes_values[..] {
            [one] => overlay(mask, std::iter::repeat(&[one; 32][..]), &mut values),
            _ => overlay(mask, yes_values.chunks(32), &mut values),
        }
        Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls).with_data_type(yes.data_type().clone())))
    }
    match yes.data_type() {
        DataType::Null => Ok(yes.clone()),
        DataType::Int32 => numbers::<Int32Type>(mask, yes, no),
        DataType::Int64 => numbers::<Int64Type>(mask, yes, no),
        DataType::Float64 => numbers::<Float64Type>(mask, yes, no),
        DataType::Decimal128(..) => numbers::<Decimal128Type>(mask, yes, no),
        _ => zip(&BooleanArray::new(mask.clone(), None), &Operand(yes), &Operand(no)).map_err(cause),
    }
}

/// Sets the rows of `mask` from `blocks` of 32 values.
fn overlay<'a, T: Copy + 'a>(mask: &BooleanBuffer, blocks: impl Iterator<Item = &'a [T]>, values: &mut [T]) {
    let chunks = mask.bit_chunks();
    let words = chunks.iter_padded().flat_map(|word| [word as u32, (word >> 32) as u32]);
    for ((word, block), values) in words.zip(blocks).zip(values.chunks_mut(32)) {
        if let (Ok(block), Ok(values)) = (<&[T; 32]>::try_from(block), <&mut [T; 32]>::try_from(&mut *values)) {
            vectorized(|| overlay_block(word, block, values));
        } else {
            overlay_block(word, block, values);
        }
    }
}

#[inline(always)]
fn overlay_block<T: Copy>(word: u32, block: &[T], values: &mut [T]) {
    for (bit, (value, &new)) in values.iter_mut().zip(block).enumerate() {
        *value = std::hint::select_unpredictable(word >> bit & 1 != 0, new, *value);
    }
}
