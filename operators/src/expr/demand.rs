//! What an expression asks of the input, worked out before any column has a type.

use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use millrun_engine::{Comparison, Constraint, Demand, Sieve, Usage, find_spelled};

use super::functions::{self, Kind};
use super::tree::{Arithmetic, Expr, Op};
use super::{spelling, types};

/// What the syntax alone says of an expression's type.
fn kind(expr: &Expr) -> Kind {
    match &expr.op {
        Op::Number(_) | Op::Negate => Kind::Number,
        Op::Text(text) if spelling::instant(text).is_some() => Kind::Any,
        Op::Text(_) | Op::Concat => Kind::Text,
        Op::Cast { to, .. } => match to {
            DataType::Utf8View => Kind::Text,
            DataType::Interval(_) => Kind::Interval,
            _ if types::is_instant(to) => Kind::Time,
            _ if to.is_numeric() => Kind::Number,
            _ => Kind::Any,
        },
        Op::Arithmetic(operator) => match (operator, kind(&expr.operands[0]), kind(&expr.operands[1])) {
            (Arithmetic::Add | Arithmetic::Subtract, Kind::Interval, Kind::Interval) => Kind::Interval,
            (Arithmetic::Add | Arithmetic::Subtract, Kind::Interval, _)
            | (Arithmetic::Add | Arithmetic::Subtract, _, Kind::Interval)
            | (Arithmetic::Add | Arithmetic::Subtract, Kind::Time, Kind::Number)
            | (Arithmetic::Add, Kind::Time, _)
            | (Arithmetic::Add, _, Kind::Time) => Kind::Time,
            (Arithmetic::Add | Arithmetic::Subtract, Kind::Any, Kind::Number) => Kind::Number,
            (Arithmetic::Subtract, Kind::Any | Kind::Time, _) => Kind::Any,
            (_, Kind::Interval, _) | (_, _, Kind::Interval) => Kind::Interval,
            _ => Kind::Number,
        },
        Op::Case => shared_kind(results(&expr.operands)),
        Op::Call { name, .. } => match functions::find(name) {
            Some(function) if function.gives == Kind::Alike => shared_kind(function.alike(&expr.operands)),
            Some(function) => function.gives,
            None => Kind::Any,
        },
        _ => Kind::Any,
    }
}

/// The kind of expressions that must have one type. Text in quotes yields to any other.
fn shared_kind<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> Kind {
    exprs.into_iter().map(kind).fold(Kind::Any, |shared, kind| match (shared, kind) {
        (_, Kind::Any) => shared,
        (Kind::Any | Kind::Text, _) => kind,
        _ => shared,
    })
}

fn results(case: &[Expr]) -> impl Iterator<Item = &Expr> {
    case.chunks(2).filter_map(<[Expr]>::last)
}

fn usage_of(kind: Kind) -> Usage {
    match kind {
        Kind::Text => Usage::Text,
        Kind::Int | Kind::Float | Kind::Number => Usage::Number,
        Kind::Time => Usage::Time,
        _ => Usage::Any,
    }
}

/// The usage of alternatives of the `shared` kind, one of which is the value of a whole that is used as `whole`.
fn usage_of_alternatives(shared: Kind, whole: Usage) -> Usage {
    match (usage_of(shared), whole) {
        (Usage::Any | Usage::Text, Usage::Number | Usage::Time | Usage::Quantity) | (Usage::Any, Usage::Text) => whole,
        (own, _) => own,
    }
}

/// Dates can be added to and subtracted too, so `+` and `-` need evidence before they call a column a number.
fn usages_of_terms(operator: Arithmetic, left: Kind, right: Kind, whole: Usage) -> [Usage; 2] {
    use Arithmetic::{Add, Subtract};
    match (operator, left, right) {
        (Add | Subtract, _, Kind::Interval) | (Add, Kind::Interval, _) | (Subtract, _, Kind::Time) => [Usage::Time; 2],
        (Add | Subtract, _, Kind::Number) if whole == Usage::Time => [Usage::Time, Usage::Number],
        (Add, Kind::Number, _) if whole == Usage::Time => [Usage::Number, Usage::Time],
        (Add | Subtract, Kind::Time, _) | (Add, _, Kind::Time) => [Usage::Any; 2],
        (Add, ..) if whole == Usage::Time => [Usage::Any; 2],
        (Subtract, Kind::Any, Kind::Any) => [Usage::Quantity; 2],
        (Add | Subtract, Kind::Any, Kind::Number) if whole != Usage::Number => [Usage::Quantity, Usage::Number],
        _ => [Usage::Number; 2],
    }
}

impl Expr {
    /// Notes in `demand` how each column is used, given the `usage` of the whole expression.
    pub fn demand(&self, usage: Usage, demand: &mut Demand) {
        if let Some(name) = self.as_column() {
            return demand.add(name, usage);
        }
        // These fail on a value that decoding let through, and the message should name its line.
        demand.records |= match &self.op {
            Op::Cast { to, lenient } => {
                !lenient && *to != DataType::Utf8View && self.operands[0].as_literal().is_none()
            }
            Op::Call { name, .. } => name == "strptime",
            _ => false,
        };
        for (operand, usage) in self.operands.iter().zip(self.usages(usage)) {
            operand.demand(usage, demand);
        }
    }

    /// Notes in `demand` what a filter by this condition uses, and which rows it can do without.
    pub fn demand_as_filter(&self, demand: &mut Demand) {
        let (mut coded, known) = (std::mem::take(&mut demand.coded), demand.columns.len());
        self.demand(Usage::Any, demand);
        if !coded.is_empty() {
            coded.extend(demand.columns[known..].iter().map(|(name, _)| name.clone()));
        }
        demand.coded = coded;
        // Whether a row on which this fails is met must not depend on timing.
        demand.constraints.retain(|constraint| !constraint.is_tightening());
        demand.constraints.extend(self.constraints());
    }

    /// A copy that reads each column that it uses as text from the spelled twin of it, where `schema` has one.
    pub fn with_spellings(&self, usage: Usage, schema: &Schema) -> Expr {
        let prefix = Demand::spelled_name("");
        let is_twin = |name: &&String| name.starts_with(&prefix);
        if !schema.fields().iter().any(|field| is_twin(&field.name())) {
            return self.clone();
        }
        if let (Some(name), Usage::Text) = (self.as_column(), usage) {
            let found = find_spelled(schema, name).ok().map(|index| schema.field(index).name());
            return found.filter(is_twin).map_or_else(|| self.clone(), Expr::column);
        }
        let operands = self.operands.iter().zip(self.usages(usage));
        self.op.clone().of(operands.map(|(operand, usage)| operand.with_spellings(usage, schema)).collect::<Vec<_>>())
    }

    /// The usage of each operand.
    fn usages(&self, whole: Usage) -> Vec<Usage> {
        let operands = &self.operands;
        let all = |usage| vec![usage; operands.len()];
        match &self.op {
            Op::IsNull if operands[0].as_column().is_some() => all(Usage::Presence),
            // A float's half rounds to even and a text's away from zero, so the column needs its own type.
            Op::Cast { to: DataType::Int64, lenient: false } if operands[0].as_column().is_some() => all(Usage::Kept),
            Op::Cast { .. } if operands[0].as_column().is_some() => all(Usage::Text),
            Op::Concat | Op::Like { .. } => all(Usage::Text),
            Op::Negate => all(Usage::Number),
            Op::Arithmetic(operator) => {
                usages_of_terms(*operator, kind(&operands[0]), kind(&operands[1]), whole).to_vec()
            }
            Op::Compare(Comparison::Equal | Comparison::NotEqual) | Op::IsDistinct | Op::In => {
                all(usage_of(shared_kind(operands)))
            }
            // In `zip < '100'` the order depends on the column's own type.
            Op::Compare(_) | Op::Between => {
                all(usage_of(shared_kind(operands.iter().filter(|operand| !matches!(operand.op, Op::Text(_))))))
            }
            Op::Case => {
                let result = usage_of_alternatives(shared_kind(results(operands)), whole);
                let is_result = |index: usize| index % 2 == 1 || index + 1 == operands.len();
                (0..operands.len()).map(|index| if is_result(index) { result } else { Usage::Any }).collect()
            }
            Op::Call { name, .. } => {
                let Some(function) = functions::find(name) else { return all(Usage::Any) };
                let alike = usage_of_alternatives(shared_kind(function.alike(operands)), whole);
                let usage = |kind| if kind == Kind::Alike { alike } else { usage_of(kind) };
                (0..operands.len()).map(|index| usage(function.parameter(index))).collect()
            }
            _ => all(Usage::Any),
        }
    }

    /// The comparisons of a column with constants that hold in every row in which this condition is true.
    pub fn constraints(&self) -> Vec<Constraint> {
        let mut constraints: Vec<Constraint> = match (&self.op, self.operands.as_slice()) {
            (Op::And, conditions) => return conditions.iter().flat_map(Expr::constraints).collect(),
            (Op::Compare(comparison), [left, right]) => constraint(left, *comparison, [right])
                .or_else(|| constraint(right, mirrored(*comparison), [left]))
                .into_iter()
                .collect(),
            (Op::In, [subject, list @ ..]) => constraint(subject, Comparison::Equal, list).into_iter().collect(),
            (Op::Between, [subject, low, high]) => [(Comparison::GreaterOrEqual, low), (Comparison::LessOrEqual, high)]
                .into_iter()
                .filter_map(|(comparison, bound)| constraint(subject, comparison, [bound]))
                .collect(),
            _ => Vec::new(),
        };
        if let Some(first) = constraints.first_mut() {
            first.sieve = Some(self.sieve(first.column.clone()));
        }
        constraints
    }

    /// This condition as a test of `column`. Where it fails or needs another column, that is left to the filter.
    fn sieve(&self, column: String) -> Sieve {
        let (condition, bound) = (self.clone(), OnceLock::new());
        Sieve(Arc::new(move |values| {
            let batch = RecordBatch::try_from_iter_with_nullable([(&column, values.clone(), true)]).ok()?;
            let bind = || (values.data_type().clone(), condition.bind_condition(batch.schema_ref()).ok());
            let (data_type, bound) = bound.get_or_init(bind);
            bound.as_ref().filter(|_| data_type == values.data_type())?.select(&batch).ok()
        }))
    }
}

fn mirrored(comparison: Comparison) -> Comparison {
    match comparison {
        Comparison::Less => Comparison::Greater,
        Comparison::LessOrEqual => Comparison::GreaterOrEqual,
        Comparison::Greater => Comparison::Less,
        Comparison::GreaterOrEqual => Comparison::LessOrEqual,
        symmetric => symmetric,
    }
}

fn constraint<'a>(
    subject: &Expr,
    comparison: Comparison,
    values: impl IntoIterator<Item = &'a Expr>,
) -> Option<Constraint> {
    let column = subject.as_column()?.to_string();

    let mut values: Vec<ArrayRef> = values.into_iter().map(Expr::as_literal).collect::<Option<_>>()?;
    values.retain(|value| value.logical_null_count() == 0);
    let to = values.iter().try_fold(DataType::Null, |to, value| types::common(&to, value.data_type())).ok()?;
    let values: Vec<ArrayRef> =
        values.iter().map(|value| super::cast::strict(value, &to).ok()).collect::<Option<_>>()?;
    let values = arrow::compute::concat(&values.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()?;
    Some(Constraint { column, comparison, values, sieve: None })
}
