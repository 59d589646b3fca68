//! Plans all that lies between a mapper and a reducer: combining, partitioning and sorting.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use millrun_engine::{Demand, Placement, Result, Route, Stage};
use millrun_operators::aggregate::Aggregate;
use millrun_operators::batch::{append_column, append_field, make_batch};
use millrun_operators::fold::{Call, Fold};
use millrun_operators::partition::{Deliver, Hash, Partition, Partitioner};
use millrun_operators::sort::{ASCENDING, Positions, ReduceParts, SortEach, SortKey, SortPlan, Sorter};

use super::datum::{Datum, columns_of};
use super::emitter::record_schema;
use super::reducer::{ReduceRecords, Reducer};
use super::windows::Gather;
use crate::plan::{Flow, Plan, Planner, Wants};
use crate::time::{ORDER_WEIGHT, Timing, carried};
use crate::{group, sort};

/// Makes something for one run of a job, and may leave a clean-up with the planner.
pub(super) type Prepare<T> = Box<dyn FnMut(&mut Planner) -> Result<Arc<T>> + Send>;

type Compute = dyn Fn(&RecordBatch) -> Result<Vec<ArrayRef>> + Send + Sync;

/// Columns that are computed from each key, to group or sort by.
#[derive(Clone)]
pub(super) struct DerivedKey {
    pub columns: Vec<(DataType, bool)>,
    pub compute: Arc<Compute>,
}

#[derive(Default)]
pub(super) struct Shuffle {
    pub combiner: Option<Prepare<dyn Aggregate>>,
    pub partition: Option<Prepare<dyn Partition>>,
    /// Whether the partitioner looks at values, and so must see them before they are combined.
    pub partition_sees_values: bool,
    pub parts: Option<usize>,
    pub group_key: Option<DerivedKey>,
    pub sort_key: Option<DerivedKey>,
    pub timing: Timing,
    /// Whether no reducer was given, so that records only pass through.
    pub is_identity: bool,
}

impl Shuffle {
    pub fn is_empty(&self) -> bool {
        let Shuffle { combiner, partition, parts, group_key, sort_key, timing, .. } = self;
        timing.window.is_none()
            && combiner.is_none()
            && partition.is_none()
            && parts.is_none()
            && group_key.is_none()
            && sort_key.is_none()
    }

    pub fn plan<K: Datum, V: Datum, R: Reducer<K, V>>(
        &mut self,
        reducer: &R,
        input: &mut Plan,
        planner: &mut Planner,
    ) -> Result<Flow> {
        let demand = Demand { ordered: self.combiner.is_none(), ..Demand::default() };
        let (mut flow, reduce) = self.timing.plan_input(input, Wants { demand, ..Wants::default() }, planner)?;
        // Records that only pass through a stream are sorted at each watermark, and need no state.
        let folds = reduce.filter(|reduce| reduce.is_windowed() || self.combiner.is_some() || !self.is_identity);
        if !folds.is_some_and(|reduce| reduce.is_windowed()) {
            flow = carried::strip(flow, planner)?;
        }
        let records = record_schema::<K, V>();
        let partition = match &mut self.partition {
            Some(prepare) => prepare(planner)?,
            None => Arc::new(Hash(self.parts.unwrap_or(1))),
        };
        let key_columns = columns_of::<K>();
        let has_parts = self.partition_sees_values && partition.parts() > 1;
        if has_parts {
            flow = sort::assign_parts(flow, &partition, 0..key_columns.len(), Deliver::AsColumn, planner)?;
        }
        let combiner = self.combiner.as_mut().map(|prepare| prepare(planner)).transpose()?;
        if let Some(reduce) = folds {
            if has_parts {
                flow.schema = append_field(&flow.schema, Partitioner::part_field());
            }
            let (records, key_columns, group_key) = (records.clone(), key_columns.len(), self.group_key.clone());
            flow = Gather { records, key_columns, has_parts, group_key, combiner }.plan(flow, reduce, planner)?;
        } else if let Some(function) = combiner {
            flow = combine(flow, &records, key_columns.len(), has_parts, function, planner)?;
        }

        // The sorter's rows: the record, derived keys, carried columns, the position, and last the part.
        let mut schema = records.clone();
        let mut add = |derived: &Option<DerivedKey>| {
            let start = schema.fields().len();
            let columns = &derived.as_ref()?.columns;
            columns.iter().for_each(|(data_type, _)| {
                schema = append_field(&schema, Field::new("derived", data_type.clone(), false))
            });
            Some(sort_keys(start, columns))
        };
        let (group_keys, sort_keys_within) = (add(&self.group_key), add(&self.sort_key));
        let own_keys = sort_keys(0, &key_columns);
        let groups = group_keys.unwrap_or_else(|| own_keys.clone());
        // With no grouping of its own, a sort order is the order of the keys, and equal keys must stay together.
        let mut keys = match (&self.group_key, sort_keys_within) {
            (Some(_), within) => [groups.clone(), within.unwrap_or(own_keys)].concat(),
            (None, order) => [order.unwrap_or_default(), own_keys].concat(),
        };
        let (inputs_carried, results) = (carried::columns(&flow.schema), record_schema::<R::Key, R::Value>());
        let (result_keys, results) = (columns_of::<R::Key>().len(), carried::after(&results, &flow.schema));
        schema = carried::after(&schema, &flow.schema);
        let window = [carried::WINDOW[1], carried::WINDOW[0]].map(|name| schema.index_of(name).ok());
        keys.splice(0..0, window.into_iter().flatten().map(|column| (column, ASCENDING)));
        let (shown, is_collected) = (schema.fields().len(), folds.is_some() && self.combiner.is_none());
        let mut positions = (self.combiner.is_none() || keys.is_empty()).then(Positions::default);
        if positions.is_some() {
            keys.push((shown, ASCENDING));
            schema = append_field(&schema, Positions::field());
        }
        let derived: Vec<DerivedKey> = self.group_key.iter().chain(&self.sort_key).cloned().collect();
        let (width, keyed) = (records.fields().len(), Arc::new(schema.project(&Vec::from_iter(0..shown))?));
        flow = planner.map(flow, "sort keys", schema.clone(), move |packet| {
            let mut columns = packet.batch.columns()[..width].to_vec();
            derived.iter().try_for_each(|key| (key.compute)(&packet.batch).map(|more| columns.extend(more)))?;
            columns.extend(inputs_carried.iter().map(|&column| packet.batch.column(column).clone()));
            let mut batch = make_batch(keyed.clone(), columns, packet.batch.num_rows())?;
            if is_collected {
                batch = append_column(
                    &batch,
                    Positions::field(),
                    packet.batch.column(width + usize::from(has_parts)).clone(),
                )?;
            } else if let Some(positions) = &mut positions {
                batch = positions.append(&packet.with(batch))?;
            }
            match packet.batch.columns().get(width).filter(|_| has_parts) {
                Some(parts) => append_column(&batch, Partitioner::part_field(), parts.clone()),
                None => Ok(batch),
            }
        })?;
        let mut group_columns: Vec<usize> = groups.iter().map(|key| key.0).collect();
        if !has_parts {
            let start = group_columns.first().copied().unwrap_or(0);
            flow = sort::assign_parts(flow, &partition, start..start + groups.len(), Deliver::AsColumn, planner)?;
        }

        let (parts, context) = (partition.parts(), planner.context());
        group_columns.extend(window.into_iter().flatten());
        let make = || ReduceRecords::new(reducer.clone(), group_columns.clone(), &context);
        let make = || if folds.is_some() { make().of_fired(carried::columns(&schema)) } else { make() };
        let plan = SortPlan { shown, parts, ..SortPlan::new(schema.clone(), keys) };
        let stage = Stage::new("reducer", "records");
        let stage = if flow.stream.is_some() {
            let share = planner.graph.share(ORDER_WEIGHT);
            planner.graph.operator(stage.placed(Placement::Single).after(flow.stage, Route::Gather), |_| {
                Ok(SortEach::new(Sorter::new(plan.clone(), share.clone(), &context)?, make()))
            })?
        } else {
            let (runs, exchange) = sort::make_runs(flow.clone(), plan, true, planner)?;
            let stage = stage.placed(Placement::Threads).after(runs.stage, Route::Shuffle);
            planner.graph.operator(stage, |_| Ok(ReduceParts::new(&exchange, make())))?
        };
        let flow = Flow {
            stage,
            schema: results,
            ordered: true,
            row_groups: false,
            parts,
            reduced: true,
            plain: true,
            ..flow
        };
        Ok(match folds {
            Some(reduce) => reduce.concluded(flow, result_keys),
            None => flow,
        })
    }
}

fn sort_keys(start: usize, columns: &[(DataType, bool)]) -> Vec<SortKey> {
    let key = |(index, &(_, descending)): (usize, &(DataType, bool))| {
        (start + index, SortOptions { descending, ..ASCENDING })
    };
    columns.iter().enumerate().map(key).collect()
}

/// Folds the values of each key, and of each part if the rows have that as a last column, to one.
fn combine(
    mut flow: Flow,
    records: &SchemaRef,
    keys: usize,
    has_parts: bool,
    function: Arc<dyn Aggregate>,
    planner: &mut Planner,
) -> Result<Flow> {
    let width = records.fields().len();
    let output = if has_parts { append_field(records, Partitioner::part_field()) } else { records.clone() };
    let order: Vec<usize> = (0..keys).chain(has_parts.then_some(width)).chain(keys..width).collect();
    let (input, fold_keys): (Arc<Schema>, _) = (Arc::new(output.project(&order)?), keys + usize::from(has_parts));
    if has_parts {
        flow = planner.map(flow, "part as a key", input.clone(), move |packet| Ok(packet.batch.project(&order)?))?;
    }
    let call = Call { function, arguments: (fold_keys..input.fields().len()).collect(), name: "combine".into() };
    let flow = group::plan_fold(flow, &Arc::new(Fold { input, keys: fold_keys, calls: vec![call] }), false, planner)?;
    planner.map(flow, "combined records", output.clone(), move |packet| {
        let (columns, value) = (packet.batch.columns(), packet.batch.column(fold_keys));
        let values = value.as_struct_opt().map_or(std::slice::from_ref(value), |tuple| tuple.columns());
        make_batch(output.clone(), [&columns[..keys], values, &columns[keys..fold_keys]].concat(), value.len())
    })
}
