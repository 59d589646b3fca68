//! Plans aggregates: map, combiner, partitioner, reducer, and what is done with the results.

use std::sync::Arc;

use millrun_engine::{Misfit, Result, Route, Stage};
use millrun_operators::aggregate::Aggregate;
use millrun_operators::expr::{Expr, Filter, Item, Named, Project};
use millrun_operators::fold::{Combiner, Fold, Reducer};
use millrun_operators::partition::{Deliver, Hash, Partition, Partitioner};
use millrun_operators::sort::{ASCENDING, SortKey, SortPlan};

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::query::{Query, QueryText};
use crate::records::Typed;
use crate::{Aggregator, Pipeline, sort};

/// The weights of their claims on memory.
const COMBINER_WEIGHT: usize = 1;
const REDUCER_WEIGHT: usize = 4;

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
}

impl Grouped {
    pub(crate) fn new(input: Pipeline, keys: String) -> Grouped {
        let text = QueryText { keys, ..QueryText::default() };
        Grouped { input, grouping: Grouping { text, limit: None, partition: None, parts: 1 } }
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
        let demand = millrun_engine::Demand { misfit: Misfit::Restart, ..query.demand.clone() };
        let flow = input(Wants { demand, ..Wants::default() }, planner)?;

        let mut project = Project::new(query.row_items());
        let rows = project.schema(&flow.schema)?;
        let is_words = flow.plain && flow.schema.fields().first().is_some_and(|field| field.name() == "word");
        let flow = match rows.fields() == flow.schema.fields() {
            true => flow,
            false => {
                planner.map(flow, "keys and arguments", rows.clone(), move |packet| project.apply(&packet.batch))?
            }
        };
        let fold = Arc::new(Fold { input: rows, keys: query.keys.len(), calls: query.calls.clone() });
        let flow = plan_fold(Flow { plain: is_words, ..flow }, &fold, true, planner)?;
        self.plan_results(flow, &query, wants.row_groups, planner)
    }

    fn plan_results(&self, flow: Flow, query: &Query, row_groups: bool, planner: &mut Planner) -> Result<Flow> {
        let keys = query.keys.iter().map(|key| Named::from(Expr::column(&key.name)));
        let mut columns: Vec<Named> = keys.chain(query.outputs.iter().cloned()).collect();
        let shown = columns.len();
        let mut order: Vec<SortKey> = Vec::new();
        for key in &query.order {
            let column = columns.iter().position(|named| named.expr == key.expr).unwrap_or_else(|| {
                columns.push(Named { expr: key.expr.clone(), name: format!("\0{}", columns.len()), aliased: true });
                columns.len() - 1
            });
            order.push((column, key.options));
        }
        let is_sorted = !order.is_empty() || self.limit.is_some();
        // With the keys to break ties, a limit keeps the same groups in every run.
        for key in 0..query.keys.len().max(1) {
            if !order.iter().any(|(column, _)| *column == key) {
                order.push((key, ASCENDING));
            }
        }

        let mut filter = query.having.clone().map(Filter::new);
        filter.iter().try_for_each(|filter| filter.check(&flow.schema))?;
        let mut project = Project::new(columns.into_iter().map(Item::One).collect());
        let schema = project.schema(&flow.schema)?;
        let flow = planner.map(flow, "results", schema.clone(), move |packet| match &mut filter {
            Some(filter) => project.apply(&filter.apply(&packet.batch)?),
            None => project.apply(&packet.batch),
        })?;

        let key = 0..query.keys.len();
        let plan = SortPlan { shown, limit: self.limit, ..SortPlan::new(schema, order) };
        match (&self.partition, is_sorted) {
            (None, true) => sort::merge(flow, plan, self.parts, row_groups, planner),
            (Some(partition), true) if self.limit.is_none() => {
                let flow = sort::assign_parts(flow, partition, key, Deliver::AsColumn, planner)?;
                sort::merge(flow.clone(), SortPlan { parts: flow.parts, ..plan }, 1, row_groups, planner)
            }
            (partition, _) => {
                let flow = if is_sorted { sort::merge(flow, plan, 1, row_groups, planner)? } else { flow };
                let partition = partition.clone().unwrap_or_else(|| Arc::new(Hash(self.parts)));
                sort::assign_parts(flow, &partition, key, Deliver::AsPart, planner)
            }
        }
    }
}

/// Adds the combiner, the partitioner and the reducer of `fold`. `is_final` says that no user's reducer follows.
pub(crate) fn plan_fold(flow: Flow, fold: &Arc<Fold>, is_final: bool, planner: &mut Planner) -> Result<Flow> {
    let (context, schema) = (planner.context(), fold.output()?);
    let names = fold.calls.iter().map(|call| call.name.as_str()).collect::<Vec<_>>().join(", ");
    let [combining, reducing] = [COMBINER_WEIGHT, REDUCER_WEIGHT].map(|weight| planner.graph.share(weight));
    let flow =
        planner.then(flow, Stage::new("combiner", &names), |_| Combiner::new(fold, combining.clone(), &context))?;
    let shuffle = Partitioner::new(Arc::new(Hash(context.lanes())), 0..fold.keys, Deliver::ToLane);
    let flow =
        planner.then(flow, Stage::new("partitioner", "a lane for each key, by its hash"), |_| Ok(shuffle.clone()))?;
    let stage = planner.graph.operator(Stage::new("reducer", names).after(flow.stage, Route::Shuffle), |lane| {
        let reducer = Reducer::new(fold, reducing.clone(), &context)?;
        Ok(if is_final { reducer.of_job(lane) } else { reducer })
    })?;
    Ok(Flow { stage, schema, ordered: false, row_groups: false, parts: 1, reduced: true, ..flow })
}
