//! Plans sorts: of a table, of an aggregate's results, and ahead of a user's reducer.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Schema};
use millrun_engine::{Error, Misfit, Placement, Result, Route, Spelling, Stage, TEXT, Usage, find_column};
use millrun_operators::batch::{append_field, make_batch};
use millrun_operators::expr::{self, Expr, OrderKey};
use millrun_operators::partition::{Deliver, MAX_PARTS, Partition, Partitioner};
use millrun_operators::sequence::Sequencer;
use millrun_operators::sort::{ASCENDING, Exchange, MakeRuns, MergeRanges, Positions, SharedCutoff, SortPlan, Trim};

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::spark::{self, Cluster};

/// The weight of a sort's claim on memory.
const SORT_WEIGHT: usize = 4;
/// A row group is built from rows that wait on links, so it is sized as a link is.
const MAX_ROW_GROUP_BYTES: usize = 24 << 20;

/// An order of rows, and what to keep of them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sort {
    by: Option<String>,
    unique: bool,
    limit: Option<usize>,
    parts: usize,
}

impl Sort {
    /// By all columns, from the left; so lines go by their bytes.
    pub fn all() -> Sort {
        Sort { by: None, unique: false, limit: None, parts: 1 }
    }

    /// By a SQL order, such as `day, amount desc nulls first`. Nulls come last by default.
    pub fn by(order: impl Into<String>) -> Sort {
        Sort { by: Some(order.into()), ..Sort::all() }
    }

    /// Keeps only the first row of each key.
    pub fn unique(self) -> Sort {
        Sort { unique: true, ..self }
    }

    /// Keeps only the first `rows` rows.
    pub fn limit(self, rows: usize) -> Sort {
        Sort { limit: Some(rows), ..self }
    }

    /// Cuts the result into `parts` parts of equal size, in total order.
    pub fn parts(self, parts: usize) -> Sort {
        Sort { parts, ..self }
    }

    pub(crate) fn plan(&self, input: &mut Plan, wants: Wants, planner: &mut Planner) -> Result<Flow> {
        let reason = "a sort needs the end of its input, and a stream may be endless; sort the folder that the stream \
                      was written to, or order each window with aggregate --window --order-by";
        planner.bounded(reason, |planner| self.plan_bounded(input, wants, planner))
    }

    fn plan_bounded(&self, input: &mut Plan, mut wants: Wants, planner: &mut Planner) -> Result<Flow> {
        let mut order = self.by.as_deref().map(expr::parse_order).transpose()?.unwrap_or_default();
        if order.is_empty() || order.iter().any(|key| ordinal(&key.expr).is_some()) {
            let columns: Vec<Expr> = planner.column_names(input)?.into_iter().map(Expr::column).collect();
            for key in &mut order {
                key.expr = resolve_ordinal(&key.expr, &columns)?;
            }
            if order.is_empty() {
                order = columns.into_iter().map(|expr| OrderKey { expr, options: ASCENDING }).collect();
            }
        }
        let row_groups = wants.row_groups;
        wants.demand.rest = wants.rest_without_twins();
        // A key that is grouped by later must not come as a dictionary.
        wants
            .demand
            .columns
            .iter_mut()
            .filter(|column| column.1 == Usage::Key)
            .for_each(|column| column.1 = Usage::Kept);
        wants.demand.uses.retain(|(_, usage)| *usage != Usage::Key);
        wants.demand.coded.clear();
        order.iter().for_each(|key| key.expr.demand(Usage::Any, &mut wants.demand));
        wants.demand.constraints.retain(|_| self.limit.is_none() && !self.unique);
        // A computed key may fail on a row, and so must see them all.
        let columns: Option<Vec<&str>> = order.iter().map(|key| key.expr.as_column()).collect();
        let (cutoff, first) = (SharedCutoff::default(), self.limit.and(columns).and_then(|all| all.first().copied()));
        wants.demand.constraints.extend(first.map(|column| cutoff.constraint(column)));
        wants.demand =
            millrun_engine::Demand { misfit: Misfit::Restart, ordered: true, words_only: false, ..wants.demand };
        let mut flow = input(wants, planner)?;
        if flow.shown_columns().is_empty() {
            return Ok(Flow { parts: checked_parts(self.parts)?, reduced: true, ..flow });
        }

        // Lines that are equal can't be told apart, so they need no positions to keep their order.
        let (is_lines, shown) = (flow.whole_lines && self.by.is_none(), flow.shown_columns());
        let mut fields: Vec<FieldRef> = flow.schema.project(&shown)?.fields().to_vec();
        let (mut keys, mut computed) = (Vec::new(), Vec::new());
        for OrderKey { expr, options } in &order {
            let bound = expr.bind(&flow.schema)?;
            let column = shown_as_typed(expr, &flow.schema, &fields).unwrap_or_else(|| {
                fields.push(Field::new(format!("key {}", keys.len()), bound.data_type().clone(), true).into());
                computed.push(bound);
                fields.len() - 1
            });
            keys.push((column, *options));
        }
        if is_lines {
            fields[0] = fields[0].as_ref().clone().with_nullable(false).into();
        }
        let unique = self.unique.then(|| keys.iter().map(|key| key.0).collect());
        let (mut schema, mut positions) = (Arc::new(Schema::new(fields)), (!is_lines).then(Positions::default));
        let (keyed, shown_count) = (schema.clone(), shown.len());
        if positions.is_some() {
            keys.push((schema.fields().len(), ASCENDING));
            schema = append_field(&schema, Positions::field());
        }
        let mut add_keys = flow.sparing(move |batch| {
            let passed = shown.iter().map(|&column| Ok(batch.column(column).clone()));
            let columns = passed.chain(computed.iter().map(|key| key.evaluate(batch))).collect::<Result<_>>()?;
            make_batch(keyed.clone(), columns, batch.num_rows())
        });
        let flow = planner.map(flow, "sort keys", schema.clone(), move |packet| {
            let batch = add_keys(packet)?;
            positions.as_mut().map_or(Ok(batch.clone()), |positions| positions.append(&packet.with(batch)))
        })?;
        let plan = SortPlan { shown: shown_count, unique, limit: self.limit, cutoff, ..SortPlan::new(schema, keys) };
        merge(flow, plan, self.parts, row_groups, planner)
    }
}

impl From<&str> for Sort {
    fn from(order: &str) -> Sort {
        Sort::by(order)
    }
}

/// The shown column that `key` is, if it can be sorted as it stands.
fn shown_as_typed(key: &Expr, input: &Schema, shown: &[FieldRef]) -> Option<usize> {
    let typed = input.field(find_column(input, key.as_column()?).ok()?);
    let index = shown.iter().rposition(|field| field.name() == typed.name())?;
    let is_plain_text = *typed.data_type() == TEXT && Spelling::of(&shown[index]).is_none();
    (Spelling::of(typed) != Some(Spelling::Twin) || is_plain_text).then_some(index)
}

pub(crate) fn ordinal(key: &Expr) -> Option<i64> {
    let literal = key.as_literal()?;
    Some(literal.as_any().downcast_ref::<arrow::array::Int64Array>()?.value(0))
}

/// `key`, or the column that it counts to if it is a number, as in `order by 2`.
pub(crate) fn resolve_ordinal(key: &Expr, columns: &[Expr]) -> Result<Expr> {
    let Some(number) = ordinal(key) else { return Ok(key.clone()) };
    let column = usize::try_from(number).ok().and_then(|number| columns.get(number.checked_sub(1)?));
    column.cloned().ok_or_else(|| Error::Usage(format!("can't order by column {number}: there are {}", columns.len())))
}

pub(crate) fn checked_parts(parts: usize) -> Result<usize> {
    match parts {
        1..=MAX_PARTS => Ok(parts),
        _ => Err(Error::Usage(format!("the number of parts (--reducers) must be from 1 to {MAX_PARTS}"))),
    }
}

/// Adds the stage that assigns rows to parts, by a key in the columns `keys`.
pub(crate) fn assign_parts(
    flow: Flow,
    partition: &Arc<dyn Partition>,
    keys: std::ops::Range<usize>,
    deliver: Deliver,
    planner: &mut Planner,
) -> Result<Flow> {
    let parts = checked_parts(partition.parts())?;
    if parts == 1 {
        return Ok(Flow { parts, ..flow });
    }
    let partitioner = Partitioner::new(partition.clone(), keys, deliver);
    planner
        .then(Flow { parts, ..flow }, Stage::new("partitioner", format!("{parts} parts")), |_| Ok(partitioner.clone()))
}

/// Adds the stage that sorts each lane's rows into runs. The stage after it takes them from the exchange.
pub(crate) fn make_runs(
    flow: Flow,
    plan: SortPlan,
    by_part: bool,
    planner: &mut Planner,
) -> Result<(Flow, Arc<Exchange>)> {
    let (flow, plan) = spark::before_sort(flow, plan, by_part, planner)?;
    let (exchange, context) = (Exchange::new(plan, planner.graph.share(SORT_WEIGHT)), planner.context());
    planner.cluster.iter().filter_map(Cluster::own_parts).for_each(|parts| exchange.keep_to(parts));
    let stage = Stage::new("sorter", "sorted runs, spilled to Parquet if need be");
    Ok((planner.then(flow, stage, |_| MakeRuns::new(&exchange, &context, by_part))?, exchange))
}

/// Adds a whole sort. The rows keep the parts of the `plan`, or are cut into `even_parts`.
pub(crate) fn merge(
    flow: Flow,
    plan: SortPlan,
    even_parts: usize,
    row_groups: bool,
    planner: &mut Planner,
) -> Result<Flow> {
    let (shown, trim, parts) = (plan.shown, plan.trim(), plan.parts.max(checked_parts(even_parts)?));
    let schema = Arc::new(plan.schema.project(&Vec::from_iter(0..shown))?);
    let needs_sequencer = plan.unique.is_some() || plan.limit.is_some() || even_parts > 1;
    let merged_columns = plan.unique.iter().flatten().map(|column| column + 1).fold(shown, usize::max);
    let limit = plan.limit;
    let (flow, exchange) = make_runs(flow, SortPlan { shown: merged_columns, ..plan }, false, planner)?;
    let large = row_groups && !needs_sequencer;
    let stage = Stage::new("merger", "ranges of keys").after(flow.stage, Route::Shuffle);
    let stage = planner.graph.operator(stage, |_| Ok(MergeRanges::new(&exchange, large)))?;
    let flow = Flow { stage, schema, ordered: true, row_groups: large, parts, reduced: true, ..flow };
    if !needs_sequencer {
        return Ok(flow);
    }
    let (before, rows) = planner.cluster.as_ref().and_then(Cluster::rows_around).unwrap_or((0, exchange.rows()));
    sequence(flow, trim, row_groups, planner, |sequencer| match even_parts {
        1 => sequencer.showing(shown),
        _ => sequencer.showing(shown).in_parts(even_parts, rows.clone(), limit).after(before),
    })
}

/// Adds the single actor that sees all rows in order.
pub(crate) fn sequence(
    flow: Flow,
    trim: Trim,
    row_groups: bool,
    planner: &mut Planner,
    configure: impl Fn(Sequencer) -> Sequencer,
) -> Result<Flow> {
    let context = planner.context();
    let group_bytes = if row_groups { (context.memory() / 16 / context.lanes()).min(MAX_ROW_GROUP_BYTES) } else { 0 };
    let stage = Stage::new("sequencer", "all rows in order").placed(Placement::Single).after(flow.stage, flow.gather());
    let stage = planner.graph.operator(stage, |_| Ok(configure(Sequencer::new(trim.clone(), group_bytes))))?;
    Ok(Flow { stage, ordered: true, row_groups, ..flow })
}
