//! The syntax tree of an expression.

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Schema};
use millrun_engine::{Comparison, Result, same_name};

/// A parsed expression. It displays as SQL, and equality ignores the letter case of names.
#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    pub(super) op: Op,
    pub(super) operands: Vec<Expr>,
}

/// A call of a function, which need not exist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call<'a> {
    /// The function's name, in lower case.
    pub name: &'a str,
    /// The arguments; `count(*)` has none.
    pub arguments: &'a [Expr],
    /// Whether `distinct` came before the arguments.
    pub distinct: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Op {
    Column(Name),
    Null,
    Bool(bool),
    /// A number, as it was spelled.
    Number(String),
    Text(String),
    Call {
        name: String,
        distinct: bool,
    },
    Cast {
        to: DataType,
        lenient: bool,
    },
    Negate,
    Arithmetic(Arithmetic),
    Concat,
    Compare(Comparison),
    IsNull,
    IsDistinct,
    /// The subject, then the list.
    In,
    /// The subject, then both bounds.
    Between,
    Like {
        ignore_case: bool,
        escape: Option<char>,
    },
    Not,
    /// Any number of operands, so that a long chain is not a deep tree.
    And,
    Or,
    /// Pairs of a condition and a result, then the `else` result.
    Case,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Quotient,
    Remainder,
}

impl Arithmetic {
    pub(super) fn symbol(self) -> &'static str {
        match self {
            Arithmetic::Add => "+",
            Arithmetic::Subtract => "-",
            Arithmetic::Multiply => "*",
            Arithmetic::Divide => "/",
            Arithmetic::Quotient => "//",
            Arithmetic::Remainder => "%",
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Name(pub(super) String);

impl PartialEq for Name {
    fn eq(&self, other: &Name) -> bool {
        same_name(&self.0, &other.0)
    }
}

impl Op {
    pub(super) fn of(self, operands: impl Into<Vec<Expr>>) -> Expr {
        Expr { op: self, operands: operands.into() }
    }
}

impl Expr {
    /// The column called `name`.
    pub fn column(name: impl Into<String>) -> Expr {
        Op::Column(Name(name.into())).of([])
    }

    /// The column's name, if this is a bare column.
    pub fn as_column(&self) -> Option<&str> {
        match &self.op {
            Op::Column(name) => Some(&name.0),
            _ => None,
        }
    }

    /// The value as an array of one row, if it depends on no column. As in SQL, `0.5` is a decimal.
    pub fn as_literal(&self) -> Option<ArrayRef> {
        self.bind(&Schema::empty()).ok()?.constant()
    }

    /// The function and its arguments, if this is a call.
    pub fn as_call(&self) -> Option<Call<'_>> {
        match &self.op {
            Op::Call { name, distinct } => Some(Call { name, arguments: &self.operands, distinct: *distinct }),
            _ => None,
        }
    }

    /// A copy in which each part that `replace` has an answer for is replaced, from the top down.
    pub fn rewrite(&self, replace: &mut dyn FnMut(&Expr) -> Result<Option<Expr>>) -> Result<Expr> {
        if let Some(replacement) = replace(self)? {
            return Ok(replacement);
        }
        let mut operands = Vec::with_capacity(self.operands.len());
        for operand in &self.operands {
            operands.push(operand.rewrite(replace)?);
        }
        Ok(self.op.clone().of(operands))
    }

    /// The number of nodes.
    pub(super) fn size(&self) -> usize {
        1 + self.operands.iter().map(Expr::size).sum::<usize>()
    }
}
