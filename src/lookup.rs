//! Plans a lookup: the small table is read first, by a job of its own, and shared by all lanes.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use millrun_connectors::Input;
use millrun_connectors::records::with_numbered_records;
use millrun_engine::{
    Context, Demand, Error, Misfit, Rest, Result, Settings, TEXT, Usage, find_column, find_spelled, same_name,
};
use millrun_operators::batch::{batch_of_own_types, data_bytes};
use millrun_operators::lookup::LookupTable;

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::{Job, Pipeline};

/// The table and its index may take this fraction of the memory limit.
const MEMORY_FRACTION: usize = 4;
const INDEX_BYTES_PER_ROW: usize = 48;

/// Splits `a, b = c` into the names on the pipeline's side and those on the table's.
fn key_names(on: &str) -> (Vec<&str>, Vec<&str>) {
    on.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, pair))).map(|(a, b)| (a.trim(), b.trim())).unzip()
}

fn load(table: &Input, demand: Demand, context: &Context) -> Result<RecordBatch> {
    let (limit, mut held) = (context.memory() / MEMORY_FRACTION, 0);
    let within_limit = move |batch: &RecordBatch| {
        held += 2 * data_bytes(batch) + INDEX_BYTES_PER_ROW * batch.num_rows();
        if held > limit {
            return Err(Error::Data("the --lookup table needs more than a quarter of --memory".into()));
        }
        Ok(vec![batch.clone()])
    };
    let wants = Wants { demand, ..Wants::default() };
    let job = Job::collecting(Pipeline::read(table.clone()), wants, within_limit);
    let settings = Settings { memory: Some(context.memory()), threads: Some(context.lanes()), ..Settings::default() };
    let collected = job.settings(settings).temp_dir(context.temp_dir()).run()?;
    Ok(concat_batches(&collected.schema, &collected.rows)?)
}

pub(crate) fn plan(table: &Input, on: &str, input: &mut Plan, wants: Wants, planner: &mut Planner) -> Result<Flow> {
    planner.context().identify("--on", on)?;
    let (left_keys, right_keys) = key_names(on);
    if table.clone().without_bad_rows().open(&planner.context())?.is_pipe() {
        return Err(Error::Usage(
            "the --lookup table is read more than once, so it can't be a pipe or a socket".into(),
        ));
    }
    let own_names = planner.column_names(input)?;
    let is_own = |name: &str| own_names.iter().any(|own| same_name(own, name));
    let table_names =
        Planner::new(&planner.context(), Vec::new()).column_names(&mut Pipeline::read(table.clone()).plan)?;
    // A column of the table whose name is taken gets a suffix.
    let added_name = |name: &str| if is_own(name) { format!("{name}_1") } else { name.to_string() };
    let is_key = |name: &str| right_keys.iter().any(|key| same_name(key, name));
    let in_table = |name: &str| table_names.iter().find(|own| !is_key(own) && same_name(&added_name(own), name));

    let rest = if wants.demand.rest == Rest::Dropped { Rest::Typed } else { wants.demand.rest };
    let mut right = Demand { rest, ordered: true, misfit: Misfit::Restart, ..Demand::default() };
    right_keys.iter().for_each(|key| right.add(key, Usage::Kept));
    for (name, usage) in &wants.demand.columns {
        if let Some(own) = in_table(name) {
            right.add(own, if *usage == Usage::Key { Usage::Kept } else { *usage });
        }
    }
    let rows = load(table, right, &planner.context())?;
    let keys = right_keys.iter().map(|key| Ok(rows.column(find_column(rows.schema_ref(), key)?).clone()));
    let keys = keys.collect::<Result<Vec<_>>>()?;

    let is_used = |name: &str| wants.demand.rest != Rest::Dropped || wants.demand.usage(&added_name(name)).is_some();
    let is_added = |name: &str| !is_key(name) && is_used(name);
    let added = Vec::from_iter((0..rows.num_columns()).filter(|&at| is_added(rows.schema_ref().field(at).name())));
    let rows = rows.project(&added)?;
    let rename =
        |field: &FieldRef| field.as_ref().clone().with_name(added_name(field.name())).with_nullable(true).into();
    let added: Vec<FieldRef> = rows.schema_ref().fields().iter().map(rename).collect();
    let coded = Vec::from_iter((0..added.len()).filter(|&at| wants.demand.takes_dictionary(added[at].name())));

    let mut left = Wants { shows_types: true, ..wants };
    left.demand.words_only = false;
    left.demand.columns.retain(|(name, _)| in_table(name).is_none());
    left.demand.constraints.retain(|constraint| in_table(&constraint.column).is_none());
    left.passed.iter_mut().for_each(|passed| passed.retain(|name| in_table(name).is_none()));
    for (name, key) in left_keys.iter().zip(&keys) {
        left.demand.add(name, if *key.data_type() == TEXT { Usage::Text } else { Usage::Kept });
    }
    let flow = input(left, planner)?;
    let probe = |(name, key): (&&str, &ArrayRef)| match *key.data_type() == TEXT {
        true => find_spelled(&flow.schema, name),
        false => find_column(&flow.schema, name),
    };
    let probes = left_keys.iter().zip(&keys).map(probe).collect::<Result<Vec<_>>>()?;
    let probe_types: Vec<_> = probes.iter().map(|&probe| flow.schema.field(probe).data_type().clone()).collect();

    let joined = move |left: &Schema| SchemaRef::new(Schema::new([&left.fields()[..], &added].concat()));
    let mut table = LookupTable::new(rows, &keys, &probe_types)?;
    coded.into_iter().try_for_each(|column| table.code(column))?;
    let (schema, table) = (joined(&flow.schema), Arc::new(table));
    planner.map(Flow { plain: false, ..flow }, format!("lookup on {on}"), schema, move |packet| {
        let keys: Vec<_> = probes.iter().map(|&probe| packet.batch.column(probe).clone()).collect();
        let batch = if table.repeats_rows() { with_numbered_records(packet)? } else { packet.batch.clone() };
        let columns = table.join(&batch, &keys)?;
        let rows = columns[0].len();
        batch_of_own_types(&joined(packet.batch.schema_ref()), columns, rows)
    })
}
