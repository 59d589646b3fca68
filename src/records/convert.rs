//! Between tables and records, and several flows of records into one.

use arrow::array::Array;
use arrow::datatypes::{FieldRef, Schema};
use millrun_engine::{Demand, Error, Operator, Outbox, Packet, Result, Route, Stage, TEXT};
use millrun_operators::batch::make_batch;
use millrun_operators::expr::{self, Item, Named, Project};

use super::aggregator::{cast_to, usage_of};
use super::datum::{Datum, columns_of};
use super::emitter::record_schema;
use crate::plan::{Flow, Plan, Planner, Wants};
use crate::time::carried;

/// The bits of a sequence number below those that tell the branch of a union.
const BRANCH_SHIFT: u32 = 26;

/// What a step that makes records passes on of what is wanted of it.
pub(super) fn wants_of_records(wants: &Wants) -> Wants {
    let demand = Demand { ordered: wants.demand.ordered, misfit: wants.demand.misfit, ..Demand::default() };
    Wants { demand, ..Wants::default() }
}

/// Plans `input` and makes records of these SQL lists.
pub(super) fn to_records<K: Datum, V: Datum>(
    lists: [&str; 2],
    input: &mut Plan,
    wants: &Wants,
    planner: &mut Planner,
) -> Result<Flow> {
    let mut wants = wants_of_records(wants);
    let mut items: Vec<Named> = Vec::new();
    for (list, columns) in lists.into_iter().zip([columns_of::<K>(), columns_of::<V>()]) {
        let named = if list.trim().is_empty() { Vec::new() } else { expr::parse_named(list)? };
        if named.len() != columns.len() {
            return Err(Error::Usage(format!(
                "'{list}' has {} columns, but its type has {}",
                named.len(),
                columns.len()
            )));
        }
        named.iter().zip(&columns).for_each(|(named, (to, _))| named.expr.demand(usage_of(to), &mut wants.demand));
        items.extend(named);
    }
    let flow = input(wants, planner)?;
    for (named, (to, _)) in items.iter_mut().zip(columns_of::<(K, V)>()) {
        named.expr = named.expr.with_spellings(usage_of(&to), &flow.schema);
    }
    let (width, schema) = (items.len(), carried::after(&record_schema::<K, V>(), &flow.schema));
    let mut project = Project::new(items.into_iter().map(Item::One).chain(carried::items(&flow.schema)).collect());
    let selected = project.schema(&flow.schema)?;
    if flow.whole_lines
        && selected.fields() == flow.schema.fields()
        && lists[0].is_empty()
        && *schema.field(0).data_type() == TEXT
    {
        return Ok(Flow { schema, ..flow });
    }
    planner.compute(Flow { plain: true, ..flow }, "records", schema.clone(), move |batch| {
        let batch = project.apply(batch)?;
        let (record, carried) = batch.columns().split_at(width);
        if let Some(at) = record.iter().position(|column| column.logical_null_count() > 0) {
            let name = batch.schema_ref().field(at).name();
            return Err(Error::Data(format!(
                "'{name}' has a null, which a record can't hold; filter it, or use coalesce"
            )));
        }
        make_batch(schema.clone(), [&cast_to::<(K, V)>(record)?, carried].concat(), batch.num_rows())
    })
}

/// Gives the columns of `flow` these names.
pub(super) fn rename(flow: Flow, names: &[String], planner: &mut Planner) -> Result<Flow> {
    let count = flow.shown_columns().len();
    if names.len() != count {
        return Err(Error::Usage(format!("the records have {count} columns, but {} names were given", names.len())));
    }
    let rename = |(field, name): (&FieldRef, &String)| field.as_ref().clone().with_name(name);
    let named = Schema::new(flow.schema.fields().iter().zip(names).map(rename).collect::<Vec<_>>());
    let schema = carried::after(&named, &flow.schema);
    planner.map(Flow { plain: false, ..flow }, "names", schema.clone(), move |packet| {
        make_batch(schema.clone(), packet.batch.columns().to_vec(), packet.batch.num_rows())
    })
}

/// Plans both `inputs`, into one flow.
pub(super) fn union(inputs: [&mut Plan; 2], wants: &Wants, planner: &mut Planner) -> Result<Flow> {
    let [first, second] = inputs.map(|input| {
        let reason = "a union can't take a stream; give one Input all the addresses instead";
        let flow = planner.bounded(reason, |planner| input(wants_of_records(wants), planner))?;
        let branch = planner.branches;
        planner.branches += 1;
        planner.then(flow, Stage::new("map", format!("branch {}", branch + 1)), |_| Ok(Branch(branch)))
    });
    let (first, second) = (first?, second?);
    if first.schema.fields().len() != second.schema.fields().len() {
        return Err(Error::Usage("both sides of a union must have an event time or a window, or neither".into()));
    }
    let stage = Stage::new("map", "union").after(first.stage, Route::Lane).after(second.stage, Route::Lane);
    let stage = planner.graph.operator(stage, |_| Ok(Branch(0)))?;
    Ok(Flow { stage, ordered: false, row_groups: false, parts: 1, ..first })
}

/// Numbers a branch's packets after those of earlier branches, so that a reducer gets its values in that order.
struct Branch(u64);

impl Operator for Branch {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let is_numbered = packet.sequence >> BRANCH_SHIFT != 0;
        let sequence = if is_numbered { packet.sequence } else { packet.sequence | (self.0 + 1) << BRANCH_SHIFT };
        out.send(Packet { sequence, part: 0, ..packet });
        Ok(())
    }
}
