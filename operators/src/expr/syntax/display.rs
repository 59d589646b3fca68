//! Expressions as SQL text that parses back to the same tree.

use std::fmt::{Display, Formatter, Result};

use millrun_engine::Comparison;
use sqlparser::dialect::Dialect;

use super::dialect::{Expressions, RESERVED};
use crate::expr::tree::{Arithmetic, Expr, Op};
use crate::expr::types::{self, INTERVAL};

/// How tightly an expression holds together; an operand that is looser than its place needs gets parentheses.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Grip {
    Or,
    And,
    Not,
    Test,
    Concat,
    Sum,
    Product,
    Sign,
    Atom,
}

/// The test that `not` is written inside of, as in `a is not null`.
fn negated_test(expr: &Expr) -> Option<&Expr> {
    let operand = expr.operands.first().filter(|_| expr.op == Op::Not)?;
    matches!(operand.op, Op::IsNull | Op::IsDistinct | Op::In | Op::Between | Op::Like { .. }).then_some(operand)
}

fn grip(expr: &Expr) -> Grip {
    match &expr.op {
        Op::Or => Grip::Or,
        Op::And => Grip::And,
        Op::Not => Grip::Not,
        Op::Compare(_) | Op::IsNull | Op::IsDistinct | Op::In | Op::Between | Op::Like { .. } => Grip::Test,
        Op::Concat => Grip::Concat,
        Op::Arithmetic(Arithmetic::Add | Arithmetic::Subtract) => Grip::Sum,
        Op::Arithmetic(_) => Grip::Product,
        Op::Negate => Grip::Sign,
        Op::Number(digits) if digits.starts_with('-') => Grip::Sign,
        _ => Grip::Atom,
    }
}

/// Expressions with a separator between them, each in parentheses unless it is tighter than a given grip.
struct Joined<'a>(&'a [Expr], &'a str, Option<Grip>);

impl Display for Joined<'_> {
    fn fmt(&self, f: &mut Formatter) -> Result {
        for (index, expr) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { self.1 })?;
            if Some(grip(expr)) > self.2 { expr.fmt(f)? } else { write!(f, "({expr})")? }
        }
        Ok(())
    }
}

fn column(name: &str, f: &mut Formatter) -> Result {
    let is_word = |part: &str| {
        part.starts_with(|c| Expressions.is_identifier_start(c))
            && part.chars().all(|c| Expressions.is_identifier_part(c))
            && !RESERVED.iter().any(|reserved| part.eq_ignore_ascii_case(reserved))
    };
    if name.split('.').all(is_word) { f.write_str(name) } else { write!(f, "\"{}\"", name.replace('"', "\"\"")) }
}

fn symbol(comparison: Comparison) -> &'static str {
    match comparison {
        Comparison::Equal => " = ",
        Comparison::NotEqual => " <> ",
        Comparison::Less => " < ",
        Comparison::LessOrEqual => " <= ",
        Comparison::Greater => " > ",
        Comparison::GreaterOrEqual => " >= ",
    }
}

fn test(expr: &Expr, not: &str, f: &mut Formatter) -> Result {
    let (subject, rest) = expr.operands.split_at(1);
    let (subject, others) = (Joined(subject, "", Some(Grip::Test)), Joined(rest, " and ", Some(Grip::Test)));
    match &expr.op {
        Op::Compare(comparison) => write!(f, "{subject}{}{others}", symbol(*comparison)),
        Op::IsDistinct => write!(f, "{subject} is {not}distinct from {others}"),
        Op::In => write!(f, "{subject} {not}in ({})", Joined(rest, ", ", None)),
        Op::Between => write!(f, "{subject} {not}between {others}"),
        Op::Like { ignore_case, escape } => {
            write!(f, "{subject} {not}{} {others}", if *ignore_case { "ilike" } else { "like" })?;
            escape.map_or(Ok(()), |escape| write!(f, " escape {}", Op::Text(escape.into()).of([])))
        }
        _ => write!(f, "{subject} is {not}null"),
    }
}

fn infix(expr: &Expr, symbol: &str, f: &mut Formatter) -> Result {
    let (left, right) = expr.operands.split_at(1);
    let own = Some(grip(expr));
    let left = Joined(left, "", own.filter(|own| grip(&left[0]) != *own));
    write!(f, "{left} {symbol} {}", Joined(right, "", own))
}

fn case(operands: &[Expr], f: &mut Formatter) -> Result {
    f.write_str("case")?;
    for arm in operands.chunks(2) {
        match arm {
            [condition, result] => write!(f, " when {condition} then {result}")?,
            [otherwise] if otherwise.op != Op::Null => write!(f, " else {otherwise}")?,
            _ => {}
        }
    }
    f.write_str(" end")
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter) -> Result {
        if let Some(operand) = negated_test(self) {
            return test(operand, "not ", f);
        }
        let list = Joined(&self.operands, ", ", None);
        let joined = |separator| Joined(&self.operands, separator, Some(grip(self)));
        match &self.op {
            Op::Column(name) => column(&name.0, f),
            Op::Null => f.write_str("null"),
            Op::Bool(value) => value.fmt(f),
            Op::Number(digits) => f.write_str(digits),
            Op::Text(text) => write!(f, "'{}'", text.replace('\'', "''")),
            Op::Call { name, .. } if name == "count" && self.operands.is_empty() => f.write_str("count(*)"),
            Op::Call { name, distinct } => write!(f, "{name}({}{list})", if *distinct { "distinct " } else { "" }),
            Op::Cast { to, lenient: false }
                if matches!(self.operands[0].op, Op::Text(_)) && (types::is_instant(to) || *to == INTERVAL) =>
            {
                write!(f, "{} {list}", types::name(to))
            }
            Op::Cast { to, lenient } => {
                write!(f, "{}cast({list} as {})", if *lenient { "try_" } else { "" }, types::name(to))
            }
            Op::Negate => write!(f, "-{}", joined("")),
            Op::Not => write!(f, "not {}", joined("")),
            Op::And => joined(" and ").fmt(f),
            Op::Or => joined(" or ").fmt(f),
            Op::Arithmetic(operator) => infix(self, operator.symbol(), f),
            Op::Concat => infix(self, "||", f),
            Op::Case => case(&self.operands, f),
            Op::Compare(_) | Op::IsNull | Op::IsDistinct | Op::In | Op::Between | Op::Like { .. } => test(self, "", f),
        }
    }
}
