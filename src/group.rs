//! Plans aggregates: map, combiner, partitioner, reducer, and what is done with the results.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field};
use millrun_engine::{Misfit, Result, Route, Stage};
use millrun_operators::aggregate::Aggregate;
use millrun_operators::batch::{append_column, append_field};
use millrun_operators::expr::{Expr, Filter, Item, Named, Project};
use millrun_operators::fold::{Combiner, Fold, Reducer};
use millrun_operators::partition::{Deliver, Hash, Partition, Partitioner};
use millrun_operators::sort::{ASCENDING, SortKey, SortPlan};
use millrun_operators::time::{Presentation, WINDOW_STATE};

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::query::{Query, QueryText};
use crate::records::Typed;
use crate::time::{Reduce, Timing, carried, keys};
use crate::{Aggregator, Pipeline, Window, sort};

/// The weights of their claims on memory.
const COMBINER_WEIGHT: usize = 1;
pub(crate) const REDUCER_WEIGHT: usize = 4;

/// The number of rows in each group, as a column called `count`.
pub fn count() -> &'static str {
    "count(*) as count"
}

/// Rows in groups, from [`Pipeline::key_by`]. [`Grouped::aggregate`] comes last, after any of the other methods.
#[must_use]
pub struct Grouped {
    input: Pipeline,
    grouping: Grouping,
}

struct Grouping {
    text: QueryText,
    limit: Option<usize>,
    partition: Option<Arc<dyn Partition>>,
    parts: usize,
    timing: Timing,
}

impl Grouped {
    pub(crate) fn new(input: Pipeline, keys: String) -> Grouped {
        let text = QueryText { keys, ..QueryText::default() };
        Grouped {
            input,
            grouping: Grouping { text, limit: None, partition: None, parts: 1, timing: Timing::default() },
        }
    }

    /// Aggregates each window on its own. Results start with `window_start` and `window_end`; on a stream, they come
    /// as the windows close, and end with `window_state`. A [limit](Grouped::limit) then holds for each window.
    pub fn window(mut self, window: Window) -> Grouped {
        (self.grouping.timing.window, self.grouping.text.windowed) = (Some(window), true);
        self
    }

    /// How often a stream without a window gives the totals that have changed: every second by default.
    pub fn every(mut self, period: Duration) -> Grouped {
        self.grouping.timing.every = Some(period);
        self
    }

    /// Makes this many parts: by the hash of the key or, with [`Grouped::order_by`], of equal size and in total order.
    pub fn reducers(mut self, parts: usize) -> Grouped {
        self.grouping.parts = parts;
        self
    }

    /// Assigns groups to parts by their key. An order then holds within each part.
    pub fn partition(mut self, partition: impl Partition + 'static) -> Grouped {
        self.grouping.partition = Some(Arc::new(partition));
        self
    }

    /// Keeps the groups for which a SQL `condition` is true. It may use keys, results and other aggregates.
    pub fn having(mut self, condition: impl Into<String>) -> Grouped {
        self.grouping.text.having = Some(condition.into());
        self
    }

    /// Sorts the groups by a SQL order, and ties by their keys. Without this, they come in no fixed order.
    pub fn order_by(mut self, order: impl Into<String>) -> Grouped {
        self.grouping.text.order_by = Some(order.into());
        self
    }

    /// Keeps only the first `groups` groups.
    pub fn limit(mut self, groups: usize) -> Grouped {
        self.grouping.limit = Some(groups);
        self
    }

    /// Lets the SQL call an aggregate function of your own, which works row by row.
    pub fn function(self, name: impl Into<String>, function: impl Aggregator) -> Grouped {
        self.batch_function(name, Typed::new(function))
    }

    /// Lets the SQL call an aggregate function of your own, which works on Arrow batches.
    pub fn batch_function(mut self, name: impl Into<String>, function: impl Aggregate + 'static) -> Grouped {
        self.grouping.text.functions.push((name.into(), Arc::new(function)));
        self
    }

    /// One row for each group: its keys, then these SQL expressions, such as `max(price) - min(price) as spread`.
    pub fn aggregate(self, aggregates: impl IntoIterator<Item = impl Into<String>>) -> Pipeline {
        let Grouped { input, mut grouping } = self;
        grouping.text.aggregates = aggregates.into_iter().map(Into::into).collect();
        input.then(move |input, wants, planner| grouping.plan(input, &wants, planner))
    }
}

impl Grouping {
    fn plan(&self, input: &mut Plan, wants: &Wants, planner: &mut Planner) -> Result<Flow> {
        let query = Query::parse(&self.text)?;
        self.text.identify(&planner.context())?;
        self.limit.iter().try_for_each(|limit| planner.context().identify("a limit of", limit))?;
        let demand = millrun_engine::Demand { misfit: Misfit::Restart, ..query.demand.clone() };
        let (flow, reduce) = self.timing.plan_input(input, Wants { demand, ..Wants::default() }, planner)?;

        let input = Project::new(query.row_items()).schema(&flow.schema)?;
        let fold = Arc::new(Fold { input, keys: query.keys.len(), calls: query.calls.clone() });
        let times = if self.text.windowed { carried::items(&flow.schema) } else { Vec::new() };
        let mut project = Project::new([query.row_items(), times].concat()).with_keys(query.keys.len());
        let rows = project.schema(&flow.schema)?;
        let plain = flow.plain && flow.schema.fields().first().is_some_and(|field| field.name() == "word");
        let (keys, on_stream) = (fold.input.fields()[..fold.keys].to_vec(), flow.stream.is_some());
        let held = if on_stream && keys.iter().any(|key| key.data_type().is_numeric()) { keys } else { Vec::new() };
        let flow = match rows.fields() == flow.schema.fields() && held.is_empty() {
            true => flow,
            false => planner
                .compute(flow, "keys and arguments", rows, move |batch| keys::hold(project.apply(batch)?, &held))?,
        };
        let Some(reduce) = reduce else {
            let flow = plan_fold(Flow { plain, ..flow }, &fold, true, planner)?;
            return self.plan_results(flow, &query, None, wants.row_groups, planner);
        };
        let flow = reduce.fold(Flow { plain, ..flow }, &fold, planner)?;
        let flow = self.plan_results(flow, &query, Some(reduce), wants.row_groups, planner)?;
        let mut flow = reduce.concluded(flow, query.keys.len());
        if let Some(limit) = self.limit {
            let first = query.order.first().zip(query.outputs.first());
            flow.limit_totals(
                limit,
                first.is_some_and(|(key, total)| key.expr == total.expr && key.options.descending),
            );
        }
        reduce.pass_time_on(flow, planner)
    }

    fn plan_results(
        &self,
        flow: Flow,
        query: &Query,
        reduce: Option<Reduce>,
        row_groups: bool,
        planner: &mut Planner,
    ) -> Result<Flow> {
        let keys = query.bounds.iter().chain(&query.keys).map(|key| Named::from(Expr::column(&key.name)));
        let state = reduce.is_some_and(|reduce| reduce.shows_state()).then(|| Expr::column(WINDOW_STATE).into());
        let mut columns: Vec<Named> = keys.chain(query.outputs.iter().cloned()).chain(state).collect();
        let (shown, key) = (columns.len(), query.bounds.len()..query.bounds.len() + query.keys.len());
        let mut order: Vec<SortKey> = Vec::new();
        let is_sorted = !query.order.is_empty() || self.limit.is_some();
        for key in keys::order_by_value(query, &flow.schema, is_sorted)? {
            let column = columns.iter().position(|named| named.expr == key.expr).unwrap_or_else(|| {
                columns.push(Named { expr: key.expr.clone(), name: format!("\0{}", columns.len()), aliased: true });
                columns.len() - 1
            });
            order.push((column, key.options));
        }
        let ranked = order.len();
        // With the keys to break ties, a limit keeps the same groups in every run.
        for key in 0..key.end.max(1) {
            if !order.iter().any(|(column, _)| *column == key) {
                order.push((key, ASCENDING));
            }
        }

        let mut filter = query.having.clone().map(Filter::new);
        filter.iter().try_for_each(|filter| filter.check(&flow.schema))?;
        let mut project = Project::new(columns.into_iter().map(Item::One).collect());
        let schema = project.schema(&flow.schema)?;
        // A row that fails the condition is still shown if it replaces one that passed.
        let condition =
            (filter.is_some() && reduce.is_some_and(|reduce| reduce.grace() > 0)).then_some(schema.fields().len());
        let meets = || Field::new("\0meets", DataType::Boolean, false);
        let schema = if condition.is_some() { append_field(&schema, meets()) } else { schema };
        let flow = planner.compute(flow, "results", schema.clone(), move |batch| match &mut filter {
            Some(filter) if condition.is_some() => {
                append_column(&project.apply(batch)?, meets(), Arc::new(filter.mask(batch)?))
            }
            Some(filter) => project.apply(&filter.apply(batch)?),
            None => project.apply(batch),
        })?;

        let by_key = self.partition.clone().unwrap_or_else(|| Arc::new(Hash(self.parts)));
        let is_presented = |reduce: &Reduce| match reduce.is_stream() {
            true => reduce.is_windowed() || is_sorted || condition.is_some(),
            false => self.limit.is_some(),
        };
        if let Some(reduce) = reduce.filter(is_presented) {
            let (windowed, keys, limit, grace) =
                (reduce.is_windowed(), key.clone().collect(), self.limit, reduce.grace());
            // The presenter adds the bounds and the keys to the order.
            order.truncate(ranked);
            let plan = Presentation { schema, shown, windowed, keys, order, condition, limit, grace };
            let flow = reduce.present(flow, plan, planner)?;
            return sort::assign_parts(flow, &by_key, key, Deliver::AsPart, planner);
        }
        let plan = SortPlan { shown, limit: self.limit, ..SortPlan::new(schema, order) };
        match (&self.partition, is_sorted) {
            (None, true) => sort::merge(flow, plan, self.parts, row_groups, planner),
            (Some(partition), true) if self.limit.is_none() => {
                let flow = sort::assign_parts(flow, partition, key, Deliver::AsColumn, planner)?;
                sort::merge(flow.clone(), SortPlan { parts: flow.parts, ..plan }, 1, row_groups, planner)
            }
            _ => {
                let flow = if is_sorted { sort::merge(flow, plan, 1, row_groups, planner)? } else { flow };
                sort::assign_parts(flow, &by_key, key, Deliver::AsPart, planner)
            }
        }
    }
}

/// Adds the combiner, the partitioner and the reducer of `fold`. `is_final` says that no user's reducer follows.
pub(crate) fn plan_fold(flow: Flow, fold: &Arc<Fold>, is_final: bool, planner: &mut Planner) -> Result<Flow> {
    let (context, schema) = (planner.context(), fold.output()?);
    let (flow, reducing) = (plan_shuffle(flow, fold, 0, planner)?, planner.graph.share(REDUCER_WEIGHT));
    let stage =
        planner.graph.operator(Stage::new("reducer", names(fold)).after(flow.stage, Route::Shuffle), |lane| {
            let reducer = Reducer::new(fold, reducing.clone(), &context)?;
            Ok(if is_final { reducer.of_job(lane) } else { reducer })
        })?;
    Ok(Flow { stage, schema, ordered: false, row_groups: false, parts: 1, reduced: true, ..flow })
}

/// Adds the combiner of `fold`, and the partitioner, which picks a lane by the keys from `first_key` on.
pub(crate) fn plan_shuffle(flow: Flow, fold: &Arc<Fold>, first_key: usize, planner: &mut Planner) -> Result<Flow> {
    let (context, share) = (planner.context(), planner.graph.share(COMBINER_WEIGHT));
    let flow =
        planner.then(flow, Stage::new("combiner", names(fold)), |_| Combiner::new(fold, share.clone(), &context))?;
    let flow = crate::spark::before_reduce(flow, first_key..fold.keys, planner)?;
    let shuffle = Partitioner::new(Arc::new(Hash(context.lanes())), first_key..fold.keys, Deliver::ToLane);
    planner.then(flow, Stage::new("partitioner", "a lane for each key, by its hash"), |_| Ok(shuffle.clone()))
}

fn names(fold: &Fold) -> String {
    fold.calls.iter().map(|call| call.name.as_str()).collect::<Vec<_>>().join(", ")
}
