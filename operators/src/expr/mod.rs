//! SQL expressions: parsed into an [`Expr`], bound to a schema as a [`Bound`], and run a batch at a time.
//!
//! Results follow DuckDB's. `docs/expressions.md` lists the operators, the functions and the differences.

mod arithmetic;
mod batch;
mod bind;
mod cast;
mod clock;
mod coded;
mod compare;
mod demand;
mod functions;
mod node;
mod rows;
mod spelling;
mod syntax;
#[cfg(test)]
mod tests;
mod tree;
mod types;

use arrow::compute::SortOptions;

pub use batch::{Filter, Project};
pub use bind::Bound;
pub use syntax::{MAX_DEPTH, MAX_TOKENS, parse, parse_items, parse_named, parse_order};
pub use tree::{Call, Expr};

/// An expression, and the name of the column that it makes.
#[derive(Clone, Debug, PartialEq)]
pub struct Named {
    /// What is computed.
    pub expr: Expr,
    /// The name after `as`; else the name of a bare column; else the expression's text.
    pub name: String,
    /// Whether the name was given with `as`.
    pub aliased: bool,
}

impl From<Expr> for Named {
    fn from(expr: Expr) -> Named {
        let name = expr.as_column().map_or_else(|| expr.to_string(), str::to_string);
        Named { expr, name, aliased: false }
    }
}

/// One item of a select list.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// `*`: every column of the input.
    All,
    /// One column.
    One(Named),
}

/// One key of a sort order.
#[derive(Clone, Debug, PartialEq)]
pub struct OrderKey {
    /// What is sorted by.
    pub expr: Expr,
    /// The direction. Nulls come last unless `nulls first` was given.
    pub options: SortOptions,
}
