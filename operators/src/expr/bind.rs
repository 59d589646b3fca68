//! Resolves an expression's columns, functions and types against a schema.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, StringViewArray, new_empty_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{is_null, not, nullif};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use millrun_engine::{Demand, Error, Result, Spelling, TEXT, Usage, find_column, no_such_column};

use super::node::{Node, Step};
use super::rows::{self, Outcome, cause, excerpt};
use super::tree::{Expr, Op};
use super::{arithmetic, compare, functions, types};

/// An expression that is ready to run on batches of one schema.
#[derive(Clone)]
pub struct Bound {
    node: Node,
    text: String,
}

impl Expr {
    /// Prepares to run on batches of `schema`. A bare column keeps its type, whatever that is.
    pub fn bind(&self, schema: &Schema) -> Result<Bound> {
        let node = match self.as_column() {
            Some(name) => column(schema, name)?.0,
            None => operand(&self.with_spellings(Usage::Any, schema), schema)?,
        };
        Ok(Bound { node, text: excerpt(&self.to_string()).into_owned() })
    }

    /// As [`Expr::bind`], for a column of results. The time between two timestamps becomes a duration, which files
    /// can store and aggregates can add.
    pub(super) fn bind_result(&self, schema: &Schema) -> Result<Bound> {
        let Bound { mut node, text } = self.bind(schema)?;
        if node.data_type == types::INTERVAL && self.as_column().is_none() && !self.names_interval() {
            let is_fine = |field: &Arc<Field>| {
                matches!(
                    field.data_type(),
                    DataType::Timestamp(TimeUnit::Nanosecond, _) | DataType::Duration(TimeUnit::Nanosecond)
                )
            };
            node = node.duration(if schema.fields().iter().any(is_fine) {
                TimeUnit::Nanosecond
            } else {
                TimeUnit::Microsecond
            });
        }
        Ok(Bound { node, text })
    }

    /// Whether it has an interval of its own, which may be of months.
    fn names_interval(&self) -> bool {
        matches!(self.op, Op::Cast { to: types::INTERVAL, .. }) || self.operands.iter().any(Expr::names_interval)
    }

    /// As [`Expr::bind`], for an expression that must be true or false.
    pub(super) fn bind_condition(&self, schema: &Schema) -> Result<Bound> {
        let node = operand(&self.with_spellings(Usage::Any, schema), schema)?;
        let node = node.cast(&DataType::Boolean).map_err(|cause| misuse(self, cause))?;
        Ok(Bound { node, text: excerpt(&self.to_string()).into_owned() })
    }
}

impl Bound {
    /// The type of the results.
    pub fn data_type(&self) -> &DataType {
        &self.node.data_type
    }

    /// The value of each row of `batch`, which must have the schema that this was bound to.
    pub fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        self.values(batch, Node::evaluate)
    }

    /// As [`Bound::evaluate`], but text may be a dictionary.
    pub(super) fn evaluate_key(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        self.values(batch, if *self.data_type() == TEXT { Node::evaluate_coded } else { Node::evaluate })
    }

    fn values(&self, batch: &RecordBatch, run: fn(&Node, &[ArrayRef], &BooleanBuffer) -> Outcome) -> Result<ArrayRef> {
        let rows = batch.num_rows();
        if rows == 0 {
            return Ok(new_empty_array(self.data_type()));
        }
        let values = run(&self.node, batch.columns(), &BooleanBuffer::new_set(rows));
        values.and_then(|values| rows::spread(&values, rows)).map_err(|cause| self.failure(cause))
    }

    pub(super) fn select(&self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        self.node.select(batch).map_err(|cause| self.failure(cause))
    }

    pub(super) fn constant(&self) -> Option<ArrayRef> {
        self.node.as_constant().cloned()
    }

    fn failure(&self, cause: String) -> Error {
        Error::Data(format!("in `{}`: {cause}", self.text))
    }
}

impl fmt::Debug for Bound {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.text, self.data_type())
    }
}

fn misuse(expr: &Expr, cause: String) -> Error {
    Error::Usage(format!("in `{}`: {cause}", excerpt(&expr.to_string().replace(&Demand::spelled_name(""), ""))))
}

/// The column called `name`, or else the field of a struct that its dots lead to.
pub(super) fn column(schema: &Schema, name: &str) -> Result<(Node, Field)> {
    let found = |index: usize| {
        let field = schema.field(index);
        (Node::new(field.data_type().clone(), Step::Column(index), Vec::new()), field.clone())
    };
    if let Ok(index) = find_column(schema, name) {
        return Ok(found(index));
    }
    for (dot, _) in name.rmatch_indices('.') {
        let Ok(index) = find_column(schema, &name[..dot]) else { continue };
        let (parent, outer) = found(index);
        let DataType::Struct(fields) = outer.data_type() else { continue };
        let (inner, field) = column(&Schema::new(fields.clone()), &name[dot + 1..])?;
        let node = Node::kernel(inner.data_type.clone(), [parent], move |arguments| {
            let parent = &arguments[0];
            let values = inner.evaluate(parent.as_struct().columns(), &BooleanBuffer::new_set(parent.len()))?;
            match parent.null_count() {
                0 => Ok(values),
                _ => nullif(&values, &is_null(parent).map_err(cause)?).map_err(cause),
            }
        });
        let path = format!("{}.{}", outer.name(), field.name());
        return Ok((node, field.with_name(path).with_nullable(true)));
    }
    Err(no_such_column(name, schema.fields().iter().map(|field| field.name().as_str())))
}

/// A column in the form that kernels take: of a working type, and with JSON strings unquoted.
fn working_column(schema: &Schema, name: &str) -> Result<Node> {
    let (mut node, field) = column(schema, name)?;
    let to = types::working(&node.data_type);
    if to != node.data_type {
        node = Node::kernel(to.clone(), [node], move |arguments| super::cast::widen(&arguments[0], &to));
    }
    if Spelling::of(&field) == Some(Spelling::Json) && node.data_type == TEXT {
        node = Node::kernel(TEXT, [node], unquote_json);
    }
    Ok(node)
}

fn unquote_json(arguments: &[ArrayRef]) -> Outcome {
    let unquote = |json| match serde_json::from_str::<Option<&str>>(json) {
        Ok(plain) => plain.map(std::borrow::Cow::Borrowed),
        Err(_) => Some(serde_json::from_str::<String>(json).map_or(json.into(), Into::into)),
    };
    Ok(Arc::new(arguments[0].as_string_view().iter().map(|json| unquote(json?)).collect::<StringViewArray>()))
}

/// The recursion lives here, apart from [`apply`], to keep its frames small.
fn operand(expr: &Expr, schema: &Schema) -> Result<Node> {
    if let Some(name) = expr.as_column() {
        return working_column(schema, name);
    }
    let mut operands = Vec::with_capacity(expr.operands.len());
    for inner in &expr.operands {
        operands.push(operand(inner, schema)?);
    }
    apply(&expr.op, operands).map_err(|cause| misuse(expr, cause))
}

/// The operands of an operator whose syntax fixes their number.
pub(super) fn exactly<const N: usize>(operands: Vec<Node>) -> Outcome<[Node; N]> {
    operands.try_into().map_err(|_| format!("it takes {N} operands"))
}

fn apply(op: &Op, operands: Vec<Node>) -> Outcome<Node> {
    let conditions =
        |nodes: Vec<Node>| nodes.into_iter().map(|node| node.cast(&DataType::Boolean)).collect::<Outcome<Vec<_>>>();
    Ok(match op {
        Op::Column(name) => return Err(format!("the column {} takes no operands", name.0)),
        Op::Null => Node::constant(Arc::new(NullArray::new(1))),
        Op::Bool(value) => Node::constant(Arc::new(BooleanArray::from(vec![*value]))),
        Op::Number(digits) => Node::number(digits)?,
        Op::Text(text) => Node::constant(Arc::new(StringViewArray::from(vec![text.as_str()]))),
        Op::Call { name, distinct } => functions::call(name, *distinct, operands)?,
        Op::Cast { to, lenient } => {
            let [operand] = exactly(operands)?;
            if *lenient { operand.try_cast(to)? } else { operand.cast(to)? }
        }
        Op::Negate => arithmetic::negate(exactly(operands)?)?,
        Op::Arithmetic(operator) => arithmetic::bind(*operator, exactly(operands)?)?,
        Op::Concat => functions::concatenate(operands)?,
        Op::Compare(comparison) => compare::compare(*comparison, operands)?,
        Op::IsDistinct => compare::is_distinct(operands)?,
        Op::In => compare::is_in(operands)?,
        Op::Between => compare::between(operands)?,
        Op::Like { ignore_case, escape } => functions::like(operands, *ignore_case, *escape)?,
        Op::IsNull => {
            Node::kernel(DataType::Boolean, operands, |arguments| Ok(Arc::new(is_null(&arguments[0]).map_err(cause)?)))
        }
        Op::Not => Node::kernel(DataType::Boolean, conditions(operands)?, |arguments| {
            Ok(Arc::new(not(arguments[0].as_boolean()).map_err(cause)?))
        }),
        Op::And => Node::new(DataType::Boolean, Step::And, conditions(operands)?),
        Op::Or => Node::new(DataType::Boolean, Step::Or, conditions(operands)?),
        Op::Case => functions::case(operands)?,
    })
}
