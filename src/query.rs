//! Takes an aggregate query apart: what is computed from each row, the folds, and what is computed from each group.

use std::sync::Arc;

use millrun_engine::{Context, Demand, Error, Result, Usage, no_such_column, same_name};
use millrun_operators::aggregate::{Aggregate, builtin, is_builtin};
use millrun_operators::expr::{self, Expr, Item, Named, OrderKey};
use millrun_operators::fold::Call;
use millrun_operators::time::{WINDOW_BOUNDS, WINDOW_STATE};

use crate::sort::{ordinal, resolve_ordinal};

/// The SQL of an aggregate query, and the user's own functions.
#[derive(Clone, Default)]
pub(crate) struct QueryText {
    pub keys: String,
    pub aggregates: Vec<String>,
    pub having: Option<String>,
    pub order_by: Option<String>,
    pub functions: Vec<(String, Arc<dyn Aggregate>)>,
    pub windowed: bool,
}

#[derive(Default)]
pub(crate) struct Query {
    /// The bounds of the window, which lead the results as further keys would.
    pub bounds: Vec<Named>,
    pub keys: Vec<Named>,
    /// The aggregates' arguments. In the fold's rows, they follow the keys.
    pub arguments: Vec<Expr>,
    pub calls: Vec<Call>,
    /// The expression that each call came from.
    sources: Vec<Expr>,
    /// These three are expressions over the fold's results.
    pub outputs: Vec<Named>,
    pub having: Option<Expr>,
    pub order: Vec<OrderKey>,
    pub demand: Demand,
}

impl QueryText {
    /// [Identifies](Context::identify) it by what it parses to, so that spaces and the case of keywords don't count.
    pub fn identify(&self, context: &Context) -> Result<()> {
        let named = |named: &Named| match named.aliased {
            true => format!("{} as {}", named.expr, named.name),
            false => named.expr.to_string(),
        };
        for (flag, list) in [("--by", self.keys.clone()), ("--agg", self.aggregates.join(", "))] {
            if !list.trim().is_empty() {
                context.identify(flag, Vec::from_iter(expr::parse_named(&list)?.iter().map(named)).join(", "))?;
            }
        }
        self.having.iter().try_for_each(|condition| context.identify("--having", expr::parse(condition)?))?;
        self.order_by.iter().try_for_each(|order| context.identify("--order-by", order.trim()))
    }
}

impl Query {
    pub fn parse(text: &QueryText) -> Result<Query> {
        let keys = if text.keys.trim().is_empty() { Vec::new() } else { expr::parse_named(&text.keys)? };
        let bounds = WINDOW_BOUNDS.into_iter().filter(|_| text.windowed).map(|name| Expr::column(name).into());
        let mut query = Query { bounds: bounds.collect(), keys, ..Query::default() };
        let is_taken = |name: &str| WINDOW_BOUNDS.iter().chain([&WINDOW_STATE]).any(|own| same_name(own, name));
        if let Some(key) = query.keys.iter().find(|key| text.windowed && is_taken(&key.name)) {
            return Err(Error::Usage(format!("a window has its own '{}'; rename the key with 'as'", key.name)));
        }
        for key in &query.keys {
            if ordinal(&key.expr).is_some() && !key.aliased {
                return Err(Error::Usage(format!(
                    "--by {0} would group by the number {0}; give a column's name",
                    key.expr
                )));
            }
            key.expr.demand(Usage::Key, &mut query.demand);
        }
        for list in &text.aggregates {
            for named in expr::parse_named(list)? {
                let expr = query.over_groups(&named.expr, text, false)?;
                query.outputs.push(Named { expr, name: named.name, aliased: true });
            }
        }
        if query.keys.is_empty() && query.calls.is_empty() {
            return Err(Error::Usage("there is nothing to aggregate; give a function, such as count(*)".into()));
        }
        if let Some(condition) = &text.having {
            query.having = Some(query.over_groups(&expr::parse(condition)?, text, true)?);
        }
        let columns: Vec<Expr> = query
            .bounds
            .iter()
            .chain(&query.keys)
            .chain(&query.outputs)
            .map(|named| Expr::column(&named.name))
            .collect();
        for key in text.order_by.as_deref().map(expr::parse_order).transpose()?.unwrap_or_default() {
            let expr = query.over_groups(&resolve_ordinal(&key.expr, &columns)?, text, true)?;
            query.order.push(OrderKey { expr, ..key });
        }
        let is_argument =
            |name: &str| query.arguments.iter().filter_map(Expr::as_column).any(|own| same_name(own, name));
        let names = query.demand.columns.iter().map(|(name, _)| name);
        query.demand.coded = names.filter(|name| !is_argument(name)).cloned().collect();
        Ok(query)
    }

    /// What makes the fold's rows from the input's.
    pub fn row_items(&self) -> Vec<Item> {
        let argument =
            |(index, expr): (usize, &Expr)| Named { expr: expr.clone(), name: format!("\0{index}"), aliased: true };
        self.keys.iter().cloned().chain(self.arguments.iter().enumerate().map(argument)).map(Item::One).collect()
    }

    /// `expr` with its aggregates and keys replaced by the fold's columns; and with `aliases`, the outputs' names too.
    fn over_groups(&mut self, expr: &Expr, text: &QueryText, aliases: bool) -> Result<Expr> {
        expr.rewrite(&mut |part| {
            let is_called = |named: &&Named| part.as_column().is_some_and(|name| same_name(name, &named.name));
            if let Some(output) = self.outputs.iter().find(is_called).filter(|_| aliases) {
                return Ok(Some(output.expr.clone()));
            }
            if let Some(key) = self.bounds.iter().chain(&self.keys).find(|key| key.expr == *part || is_called(key)) {
                return Ok(Some(Expr::column(&key.name)));
            }
            match part.as_column() {
                Some(name) if aliases => {
                    Err(no_such_column(name, self.keys.iter().chain(&self.outputs).map(|named| named.name.as_str())))
                }
                Some(name) => {
                    Err(Error::Usage(format!("'{name}' must be a key (--by), or be inside an aggregate function")))
                }
                None => self.call(part, text),
            }
        })
    }

    /// The column that holds the results of `expr`, if that calls an aggregate function.
    fn call(&mut self, expr: &Expr, text: &QueryText) -> Result<Option<Expr>> {
        let Some(call) = expr.as_call() else { return Ok(None) };
        if let Some(known) = self.sources.iter().position(|source| source == expr) {
            return Ok(Some(Expr::column(&self.calls[known].name)));
        }
        let (function, columns) = match text.functions.iter().find(|(name, _)| same_name(name, call.name)) {
            Some(_) if call.distinct => return Err(Error::Usage(format!("{} does not take 'distinct'", call.name))),
            Some((_, function)) => (function.clone(), call.arguments.len()),
            None if is_builtin(call.name) => {
                builtin(call.name, call.distinct, &call.arguments.iter().map(Expr::as_literal).collect::<Vec<_>>())?
            }
            None if call.arguments.iter().any(|argument| self.is_ungrouped(argument)) => {
                return Err(Error::Usage(format!("{expr}: '{}' is not an aggregate function", call.name)));
            }
            None => return Ok(None),
        };
        let mut arguments = Vec::new();
        for (index, argument) in call.arguments[..columns].iter().enumerate() {
            argument.demand(function.usage(index), &mut self.demand);
            let known = self.arguments.iter().position(|known| known == argument).unwrap_or_else(|| {
                self.arguments.push(argument.clone());
                self.arguments.len() - 1
            });
            arguments.push(self.keys.len() + known);
        }
        // Names ignore letter case, which must not merge the results of sum(a = 'x') and sum(a = 'X').
        let mut name = expr.to_string();
        while self
            .calls
            .iter()
            .map(|call| &call.name)
            .chain(self.keys.iter().map(|key| &key.name))
            .any(|taken| same_name(taken, &name))
        {
            name.push('_');
        }
        self.sources.push(expr.clone());
        self.calls.push(Call { function, arguments, name: name.clone() });
        Ok(Some(Expr::column(name)))
    }

    /// Whether `expr` is a column that groups have no value of.
    fn is_ungrouped(&self, expr: &Expr) -> bool {
        let is_known = |name| {
            self.bounds
                .iter()
                .chain(&self.keys)
                .chain(&self.outputs)
                .any(|named| named.expr == *expr || same_name(&named.name, name))
        };
        expr.as_column().is_some_and(|name| !is_known(name))
    }
}
