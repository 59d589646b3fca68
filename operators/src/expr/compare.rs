//! Comparisons, in SQL's order: zeros are equal, and NaN equals itself and is above every other float.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::cmp;
use arrow::compute::{and_kleene, or_kleene};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{ArrowNativeType, Decimal128Type, Float64Type, IntervalMonthDayNanoType};
use millrun_engine::{Comparison, raw, vectorized};
use wide::u8x16;

use super::clock;
use super::node::Node;
use super::rows::{self, Operand, Outcome, cause};
use super::types::{self, INTERVAL, MAX_DIGITS};

/// The longest `in` list that is compared item by item, rather than looked up in a set.
const SHORT_LIST: usize = 6;

/// `array` in a form that Arrow's kernels order as SQL does.
fn ordered(array: &ArrayRef) -> Outcome {
    Ok(match array.data_type() {
        Float32 => ordered(&arrow::compute::cast(array, &Float64).map_err(cause)?)?,
        Float64 => {
            let canonical = |float: f64| if float.is_nan() { f64::NAN } else { float + 0.0 };
            Arc::new(array.as_primitive::<Float64Type>().unary::<_, Float64Type>(canonical))
        }
        &INTERVAL => {
            Arc::new(array.as_primitive::<IntervalMonthDayNanoType>().unary::<_, Decimal128Type>(clock::length))
        }
        _ => array.clone(),
    })
}

/// Which of `values` pass `test`, in a form that compiles to vectors.
#[inline(always)]
fn bits<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    let (blocks, rest) = values.as_chunks::<64>();
    let mut words = vec![0_u64; blocks.len() + 1];
    vectorized(|| {
        for (word, block) in words.iter_mut().zip(blocks) {
            let mut flags = [0_u8; 64];
            flags.iter_mut().zip(block).for_each(|(flag, &value)| *flag = u8::from(test(value)).wrapping_neg());
            let sixteens = flags.as_chunks().0.iter().map(|&flags| u64::from(u8x16::from_array(flags).to_bitmask()));
            *word = sixteens.rfold(0, |high, bits| high << 16 | bits).to_le();
        }
    });
    words[blocks.len()] = rest.iter().rfold(0_u64, |word, &value| word << 1 | u64::from(test(value))).to_le();
    BooleanBuffer::new(words.into(), 0, values.len())
}

/// Compares numbers with one that is not NaN. What is neither below it nor equal to it is above, as a NaN must be.
fn with_number<T: ArrowNativeType>(comparison: Comparison, left: &ArrayRef, right: T) -> BooleanArray {
    use Comparison::*;
    let values = raw::<T>(left);
    let bits = match comparison {
        Equal | NotEqual => bits(&values, |value| value == right),
        Less | GreaterOrEqual => bits(&values, |value| value < right),
        LessOrEqual | Greater => bits(&values, |value| value <= right),
    };
    let is_opposite = matches!(comparison, NotEqual | GreaterOrEqual | Greater);
    BooleanArray::new(if is_opposite { !&bits } else { bits }, left.nulls().cloned())
}

/// Compares two arguments of one type.
pub(super) fn holds(comparison: Comparison, left: &ArrayRef, right: &ArrayRef) -> Outcome<BooleanArray> {
    match right.data_type() {
        _ if right.len() != 1 || right.is_null(0) => {}
        Int64 | Timestamp(..) => return Ok(with_number(comparison, left, raw::<i64>(right)[0])),
        Date32 => return Ok(with_number(comparison, left, raw::<i32>(right)[0])),
        Float64 if !raw::<f64>(right)[0].is_nan() => return Ok(with_number(comparison, left, raw::<f64>(right)[0])),
        _ => {}
    }
    let kernel = match comparison {
        Comparison::Equal => cmp::eq,
        Comparison::NotEqual => cmp::neq,
        Comparison::Less => cmp::lt,
        Comparison::LessOrEqual => cmp::lt_eq,
        Comparison::Greater => cmp::gt,
        Comparison::GreaterOrEqual => cmp::gt_eq,
    };
    kernel(&Operand(&ordered(left)?), &Operand(&ordered(right)?)).map_err(cause)
}

pub(super) fn check_comparable(data_type: &DataType) -> Outcome<()> {
    if data_type.is_nested() { Err(format!("a {} can't be compared", types::name(data_type))) } else { Ok(()) }
}

/// `operands` with one type. Text that meets another type is read as that type, with room for a fraction.
fn comparable(operands: Vec<Node>) -> Outcome<Vec<Node>> {
    let with_text = |to| if matches!(to, Int64 | Decimal128(..)) { Decimal128(MAX_DIGITS, 18) } else { to };
    let operands = types::unify(operands, with_text)?;
    check_comparable(&operands[0].data_type)?;
    operands.into_iter().map(|node| if node.data_type == Null { node.cast(&Boolean) } else { Ok(node) }).collect()
}

fn test(operands: Vec<Node>, kernel: impl Fn(&[ArrayRef]) -> Outcome<BooleanArray> + Send + Sync + 'static) -> Node {
    Node::kernel(Boolean, operands, move |arguments| Ok(Arc::new(kernel(arguments)?)))
}

/// Compares the first argument with `other`, with `rows` results even if both are constants.
fn against(comparison: Comparison, arguments: &[ArrayRef], other: &ArrayRef, rows: usize) -> Outcome<BooleanArray> {
    let result: ArrayRef = Arc::new(holds(comparison, &arguments[0], other)?);
    Ok(rows::spread(&result, rows)?.as_boolean().clone())
}

pub(super) fn compare(comparison: Comparison, operands: Vec<Node>) -> Outcome<Node> {
    Ok(test(comparable(operands)?, move |arguments| holds(comparison, &arguments[0], &arguments[1])))
}

pub(super) fn is_distinct(operands: Vec<Node>) -> Outcome<Node> {
    Ok(test(comparable(operands)?, |arguments| {
        cmp::distinct(&Operand(&ordered(&arguments[0])?), &Operand(&ordered(&arguments[1])?)).map_err(cause)
    }))
}

pub(super) fn between(operands: Vec<Node>) -> Outcome<Node> {
    Ok(test(comparable(operands)?, |arguments| {
        let rows = rows::count(arguments);
        let above = against(Comparison::GreaterOrEqual, arguments, &arguments[1], rows)?;
        and_kleene(&above, &against(Comparison::LessOrEqual, arguments, &arguments[2], rows)?).map_err(cause)
    }))
}

pub(super) fn is_in(operands: Vec<Node>) -> Outcome<Node> {
    let mut operands = comparable(operands)?;
    let constants: Option<Vec<&ArrayRef>> = operands[1..].iter().map(Node::as_constant).collect();
    let hashable = operands[0].data_type == Utf8View || operands[0].data_type.is_primitive();
    if let Some(list) = constants.filter(|list| hashable && list.len() > SHORT_LIST) {
        let set = Set::new(&list)?;
        operands.truncate(1);
        return Ok(test(operands, move |arguments| Ok(set.look_up(&ordered(&arguments[0])?))));
    }
    Ok(test(operands, |arguments| {
        let rows = rows::count(arguments);
        arguments[1..].iter().try_fold(BooleanArray::from(vec![false; rows]), |found, item| {
            or_kleene(&found, &against(Comparison::Equal, arguments, item, rows)?).map_err(cause)
        })
    }))
}

/// The items of an `in` list, by their bytes.
struct Set {
    items: hashbrown::HashSet<Box<[u8]>>,
    has_null: bool,
}

/// Asks `question` about the bytes of each value of a text or fixed-width array.
fn ask(array: &ArrayRef, mut question: impl FnMut(&[u8]) -> bool) -> BooleanArray {
    let arguments = std::slice::from_ref(array);
    let answers = match array.data_type().primitive_width() {
        Some(width) => {
            let data = array.to_data();
            let bytes = &data.buffers()[0][data.offset() * width..];
            rows::test(arguments, |row| question(&bytes[row * width..][..width]))
        }
        None => {
            let texts = rows::texts(array);
            rows::test(arguments, |row| question(texts.at(row).as_bytes()))
        }
    };
    answers.as_boolean().clone()
}

impl Set {
    fn new(list: &[&ArrayRef]) -> Outcome<Set> {
        let mut items = hashbrown::HashSet::new();
        for item in list {
            ask(&ordered(item)?, |bytes| items.insert(bytes.into()));
        }
        Ok(Set { items, has_null: list.iter().any(|item| item.is_null(0)) })
    }

    fn look_up(&self, array: &ArrayRef) -> BooleanArray {
        let found = ask(array, |bytes| self.items.contains(bytes));
        // With a null in the list, what is not found is unknown.
        let known = NullBuffer::new(found.values().clone());
        if self.has_null { BooleanArray::new(found.values().clone(), Some(known)) } else { found }
    }
}
