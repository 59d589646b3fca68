//! From sqlparser's tree to our own, refusing whatever has no meaning here.

use millrun_engine::Comparison;
use sqlparser::ast::{self, BinaryOperator, Expr as Sql};
use sqlparser::parser::ParserError;

use super::{MAX_DEPTH, MAX_TOKENS, Parsed};
use crate::expr::tree::{Arithmetic, Expr, Op};
use crate::expr::types::{self, INTERVAL};

#[derive(Default)]
pub(super) struct Lowering {
    depth: usize,
    /// How many nodes the forms that repeat an operand have added.
    copied: usize,
}

fn unsupported<T>(what: impl std::fmt::Display) -> Parsed<T> {
    Err(ParserError::ParserError(format!("{what} is not supported")))
}

fn call(name: &str, arguments: impl Into<Vec<Expr>>) -> Expr {
    Op::Call { name: name.to_string(), distinct: false }.of(arguments)
}

fn text(value: impl Into<String>) -> Expr {
    Op::Text(value.into()).of([])
}

fn one() -> Expr {
    Op::Number("1".to_string()).of([])
}

fn negate_if(negated: bool, expr: Expr) -> Expr {
    if negated { Op::Not.of([expr]) } else { expr }
}

fn literal(value: &ast::Value) -> Parsed<Expr> {
    Ok(match value {
        ast::Value::Null => Op::Null.of([]),
        ast::Value::Boolean(value) => Op::Bool(*value).of([]),
        ast::Value::Number(digits, _) => Op::Number(digits.replace('_', "")).of([]),
        ast::Value::SingleQuotedString(value) => text(value),
        other => return unsupported(format!("the value {other}")),
    })
}

fn cast(operand: Expr, to: &ast::DataType, lenient: bool) -> Parsed<Expr> {
    let to = types::named(&to.to_string().to_lowercase()).map_err(ParserError::ParserError)?;
    Ok(Op::Cast { to, lenient }.of([operand]))
}

fn binary(operator: &BinaryOperator) -> Parsed<Op> {
    Ok(match operator {
        BinaryOperator::Plus => Op::Arithmetic(Arithmetic::Add),
        BinaryOperator::Minus => Op::Arithmetic(Arithmetic::Subtract),
        BinaryOperator::Multiply => Op::Arithmetic(Arithmetic::Multiply),
        BinaryOperator::Divide => Op::Arithmetic(Arithmetic::Divide),
        BinaryOperator::DuckIntegerDivide => Op::Arithmetic(Arithmetic::Quotient),
        BinaryOperator::Modulo => Op::Arithmetic(Arithmetic::Remainder),
        BinaryOperator::BitwiseXor => call("pow", []).op,
        BinaryOperator::StringConcat => Op::Concat,
        BinaryOperator::Eq => Op::Compare(Comparison::Equal),
        BinaryOperator::NotEq => Op::Compare(Comparison::NotEqual),
        BinaryOperator::Lt => Op::Compare(Comparison::Less),
        BinaryOperator::LtEq => Op::Compare(Comparison::LessOrEqual),
        BinaryOperator::Gt => Op::Compare(Comparison::Greater),
        BinaryOperator::GtEq => Op::Compare(Comparison::GreaterOrEqual),
        BinaryOperator::And => Op::And,
        BinaryOperator::Or => Op::Or,
        other => return unsupported(format!("the operator {other}")),
    })
}

impl Lowering {
    pub(super) fn lower(&mut self, sql: &Sql) -> Parsed<Expr> {
        if self.depth == MAX_DEPTH {
            return Err(ParserError::RecursionLimitExceeded);
        }
        self.depth += 1;
        let expr = self.form(sql);
        self.depth -= 1;
        expr
    }

    fn all<'a>(&mut self, operands: impl IntoIterator<Item = &'a Sql>) -> Parsed<Vec<Expr>> {
        operands.into_iter().map(|operand| self.lower(operand)).collect()
    }

    fn copy(&mut self, expr: &Expr) -> Parsed<Expr> {
        self.copied += expr.size();
        if self.copied > MAX_TOKENS {
            return Err(ParserError::ParserError(format!("it expands to more than {MAX_TOKENS} tokens")));
        }
        Ok(expr.clone())
    }

    fn form(&mut self, sql: &Sql) -> Parsed<Expr> {
        Ok(match sql {
            Sql::Identifier(name) => Expr::column(&name.value),
            Sql::CompoundIdentifier(path) => {
                Expr::column(path.iter().map(|part| part.value.as_str()).collect::<Vec<_>>().join("."))
            }
            Sql::Value(value) => literal(&value.value)?,
            Sql::TypedString(typed) => cast(literal(&typed.value.value)?, &typed.data_type, false)?,
            Sql::Interval(interval) => self.interval(interval)?,
            Sql::Nested(inner) | Sql::UnaryOp { op: ast::UnaryOperator::Plus, expr: inner } => self.lower(inner)?,
            Sql::UnaryOp { op: ast::UnaryOperator::Not, expr } => Op::Not.of([self.lower(expr)?]),
            Sql::UnaryOp { op: ast::UnaryOperator::Minus, expr } => match self.lower(expr)? {
                Expr { op: Op::Number(digits), .. } if !digits.starts_with('-') => {
                    Op::Number(format!("-{digits}")).of([])
                }
                operand => Op::Negate.of([operand]),
            },
            Sql::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } => self.chain(sql, op)?,
            Sql::BinaryOp { left, op, right } => binary(op)?.of(self.all([&**left, right])?),
            Sql::IsNull(operand) | Sql::IsNotNull(operand) => {
                negate_if(matches!(sql, Sql::IsNotNull(_)), Op::IsNull.of([self.lower(operand)?]))
            }
            Sql::IsDistinctFrom(a, b) | Sql::IsNotDistinctFrom(a, b) => {
                negate_if(matches!(sql, Sql::IsNotDistinctFrom(..)), Op::IsDistinct.of(self.all([&**a, b])?))
            }
            Sql::IsTrue(operand) | Sql::IsFalse(operand) | Sql::IsNotTrue(operand) | Sql::IsNotFalse(operand) => {
                let value = Op::Bool(matches!(sql, Sql::IsTrue(_) | Sql::IsNotTrue(_))).of([]);
                let differs = Op::IsDistinct.of([self.lower(operand)?, value]);
                negate_if(matches!(sql, Sql::IsTrue(_) | Sql::IsFalse(_)), differs)
            }
            Sql::In { expr, target: ast::InTarget::List(list), negated, .. } => {
                negate_if(*negated, Op::In.of(self.all([&**expr].into_iter().chain(list))?))
            }
            Sql::Between { expr, negated, low, high } => {
                negate_if(*negated, Op::Between.of(self.all([&**expr, low, high])?))
            }
            Sql::Like { negated, any: false, expr, pattern, escape_char }
            | Sql::ILike { negated, any: false, expr, pattern, escape_char } => {
                let escape = escape_char.as_deref().map(|escape| self.escape(escape)).transpose()?;
                let like = Op::Like { ignore_case: matches!(sql, Sql::ILike { .. }), escape };
                negate_if(*negated, like.of(self.all([&**expr, pattern])?))
            }
            Sql::Cast { kind, expr, data_type, format: None } => {
                cast(self.lower(expr)?, data_type, matches!(kind, ast::CastKind::TryCast | ast::CastKind::SafeCast))?
            }
            Sql::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())?
            }
            Sql::Function(function) => self.function(function)?,
            other => self.keyword_call(other)?,
        })
    }

    /// The functions that SQL gives a syntax of their own.
    fn keyword_call(&mut self, sql: &Sql) -> Parsed<Expr> {
        let plain = ast::CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime);
        Ok(match sql {
            Sql::Ceil { expr, field } if *field == plain => call("ceil", [self.lower(expr)?]),
            Sql::Floor { expr, field } if *field == plain => call("floor", [self.lower(expr)?]),
            Sql::Position { expr, r#in } => call("strpos", self.all([&**r#in, expr])?),
            Sql::AtTimeZone { timestamp, time_zone } => call("timezone", self.all([&**time_zone, timestamp])?),
            Sql::Extract { field, expr, .. } => {
                call("date_part", [text(field.to_string().trim_matches('\'').to_lowercase()), self.lower(expr)?])
            }
            Sql::Substring { expr, substring_from, substring_for, .. } => {
                let mut arguments = vec![self.lower(expr)?];
                arguments.push(substring_from.as_ref().map_or_else(|| Ok(one()), |from| self.lower(from))?);
                arguments.extend(self.all(substring_for.as_deref())?);
                call("substr", arguments)
            }
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(ast::TrimWhereField::Leading) => "ltrim",
                    Some(ast::TrimWhereField::Trailing) => "rtrim",
                    _ => "trim",
                };
                let characters = trim_what.as_deref().into_iter().chain(trim_characters.iter().flatten());
                call(name, self.all([&**expr].into_iter().chain(characters))?)
            }
            Sql::Subquery(_) | Sql::Exists { .. } => return unsupported("a subquery"),
            Sql::In { .. } => return unsupported("`in` without a list of values in parentheses"),
            Sql::Tuple(_) => return unsupported("a list in parentheses"),
            Sql::CompoundFieldAccess { .. } => return unsupported("a subscript, or a field of anything but a column,"),
            _ => return unsupported("this syntax"),
        })
    }

    /// Walks down the left edge of `a or b or …` without recursing.
    fn chain(&mut self, mut sql: &Sql, operator: &BinaryOperator) -> Parsed<Expr> {
        let mut links = Vec::new();
        while let Sql::BinaryOp { left, op, right } = sql
            && op == operator
        {
            links.push(&**right);
            sql = left;
        }
        links.push(sql);
        Ok(binary(operator)?.of(self.all(links.into_iter().rev())?))
    }

    fn escape(&mut self, sql: &Sql) -> Parsed<char> {
        match self.lower(sql)?.op {
            Op::Text(escape) => escape.parse().or_else(|_| unsupported("an escape that is not one character")),
            _ => unsupported("an escape that is not in single quotes"),
        }
    }

    fn case(&mut self, subject: Option<&Sql>, arms: &[ast::CaseWhen], otherwise: Option<&Sql>) -> Parsed<Expr> {
        let subject = subject.map(|subject| self.lower(subject)).transpose()?;
        let mut operands = Vec::new();
        for arm in arms {
            let condition = self.lower(&arm.condition)?;
            operands.push(match &subject {
                Some(subject) => Op::Compare(Comparison::Equal).of([self.copy(subject)?, condition]),
                None => condition,
            });
            operands.push(self.lower(&arm.result)?);
        }
        operands.push(otherwise.map_or_else(|| Ok(Op::Null.of([])), |otherwise| self.lower(otherwise))?);
        Ok(Op::Case.of(operands))
    }

    fn interval(&mut self, interval: &ast::Interval) -> Parsed<Expr> {
        if interval.last_field.is_some() || interval.leading_precision.is_some() {
            return unsupported("an interval with a precision or two units");
        }
        let of = |amount: Expr| Op::Cast { to: INTERVAL, lenient: false }.of([amount]);
        let amount = self.lower(&interval.value)?;
        let Some(unit) = &interval.leading_field else { return Ok(of(amount)) };
        let unit = unit.to_string().to_lowercase();
        Ok(match &amount.op {
            Op::Number(amount) | Op::Text(amount) => of(text(format!("{amount} {unit}"))),
            _ => Op::Arithmetic(Arithmetic::Multiply).of([amount, of(text(format!("1 {unit}")))]),
        })
    }

    fn function(&mut self, function: &ast::Function) -> Parsed<Expr> {
        let name = function.name.to_string().to_lowercase();
        let ast::FunctionArguments::List(list) = &function.args else {
            return unsupported(format!("{name} without a list of arguments"));
        };
        if function.over.is_some() {
            return unsupported(format!("`over` after {name}(…)"));
        }
        if !(function.within_group.is_empty() && list.clauses.is_empty() && function.null_treatment.is_none()) {
            return unsupported(format!("an order, a limit or a rule for nulls in {name}(…)"));
        }
        let mut arguments = Vec::new();
        for argument in &list.args {
            match argument {
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(sql)) => arguments.push(self.lower(sql)?),
                ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Wildcard)
                    if name == "count" && list.args.len() == 1 => {}
                _ => return unsupported(format!("`*` or a named argument in {name}(…)")),
            }
        }
        // Aggregates skip nulls, so a filter is the same as making the first argument null.
        if let Some(filter) = &function.filter {
            let first = if arguments.is_empty() { one() } else { arguments.remove(0) };
            arguments.insert(0, Op::Case.of([self.lower(filter)?, first, Op::Null.of([])]));
        }
        let distinct = list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        Ok(Op::Call { name, distinct }.of(arguments))
    }
}
