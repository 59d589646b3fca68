//! Filters and projections of whole batches, which follow a schema that changes.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_engine::{Demand, Result, Spelling, find_column, same_name, unpin_batch};

use super::{Bound, Expr, Item, Named, bind};
use crate::batch::batch_of_own_types;

/// If fewer than one row in this many pass a filter, their text is copied.
const SPARSE: usize = 16;

/// What was bound to the schema of the last batch.
#[derive(Clone, Debug)]
struct Latest<T>(Option<(SchemaRef, T)>);

impl<T> Latest<T> {
    fn get(&mut self, batch: &RecordBatch, bind: impl FnOnce(&Schema) -> Result<T>) -> Result<&T> {
        let schema = batch.schema_ref();
        let bound = match self.0.take() {
            Some((last, bound)) if Arc::ptr_eq(&last, schema) || last == *schema => bound,
            _ => bind(schema)?,
        };
        Ok(&self.0.insert((schema.clone(), bound)).1)
    }
}

/// Keeps the rows in which a condition is true.
#[derive(Clone, Debug)]
pub struct Filter {
    condition: Expr,
    bound: Latest<Bound>,
}

impl Filter {
    /// A filter by `condition`.
    pub fn new(condition: Expr) -> Filter {
        Filter { condition, bound: Latest(None) }
    }

    /// Fails if the condition makes no sense for `schema`.
    pub fn check(&self, schema: &Schema) -> Result<()> {
        self.condition.bind_condition(schema).map(drop)
    }

    /// Which rows of `batch` pass. The result has no nulls.
    pub fn mask(&mut self, batch: &RecordBatch) -> Result<BooleanArray> {
        let bound = self.bound.get(batch, |schema| self.condition.bind_condition(schema))?;
        Ok(BooleanArray::new(bound.select(batch)?, None))
    }

    /// The rows of `batch` that pass.
    pub fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let passed = filter_record_batch(batch, &self.mask(batch)?)?;
        // A few rows that pinned all the text around them would fill a link.
        let is_sparse = passed.num_rows() < batch.num_rows() / SPARSE;
        if is_sparse && batch.column_by_name(Demand::RECORD).is_none() { unpin_batch(&passed) } else { Ok(passed) }
    }
}

/// Computes a select list. `*` and bare columns pass through as they are spelled, with their marks.
#[derive(Clone, Debug)]
pub struct Project {
    items: Vec<Item>,
    keys: usize,
    plan: Latest<(SchemaRef, Vec<Output>)>,
}

#[derive(Clone, Debug)]
enum Output {
    Passed(usize),
    Computed(Bound),
}

impl Project {
    /// A projection to `items`.
    pub fn new(items: Vec<Item>) -> Project {
        Project { items, keys: 0, plan: Latest(None) }
    }

    /// Says that the first `keys` columns are only grouped by, so that text in them may be a dictionary in any batch.
    pub fn with_keys(self, keys: usize) -> Project {
        Project { keys, ..self }
    }

    /// The schema of the results for batches of `input`. A name that is taken gets a suffix, as in `v_1`.
    pub fn schema(&self, input: &Schema) -> Result<SchemaRef> {
        Ok(plan(&self.items, input)?.0)
    }

    /// The selected columns of `batch`.
    pub fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (schema, outputs) = self.plan.get(batch, |input| plan(&self.items, input))?;
        let columns = outputs.iter().enumerate().map(|(place, output)| match output {
            Output::Passed(index) => Ok(batch.column(*index).clone()),
            Output::Computed(bound) if place < self.keys => bound.evaluate_key(batch),
            Output::Computed(bound) => bound.evaluate(batch),
        });
        batch_of_own_types(schema, columns.collect::<Result<_>>()?, batch.num_rows())
    }
}

fn is_twin(field: &Field) -> bool {
    Spelling::of(field) == Some(Spelling::Twin)
}

fn plan(items: &[Item], input: &Schema) -> Result<(SchemaRef, Vec<Output>)> {
    let (mut fields, mut outputs) = (Vec::<Field>::new(), Vec::new());
    for item in items {
        let columns = match item {
            Item::One(named) => vec![one(named, input)?],
            Item::All => (input.fields().iter().enumerate())
                .filter(|(_, field)| !is_twin(field) && field.name() != Demand::RECORD)
                .map(|(index, field)| (field.as_ref().clone(), Output::Passed(index)))
                .collect(),
        };
        let earlier = fields.len();
        for (field, output) in columns {
            let (mut name, mut suffix) = (field.name().clone(), 0);
            while fields[..earlier].iter().any(|other| same_name(other.name(), &name)) {
                suffix += 1;
                name = format!("{}_{suffix}", field.name());
            }
            fields.push(field.with_name(name));
            outputs.push(output);
        }
    }
    Ok((Arc::new(Schema::new(fields)), outputs))
}

fn one(named: &Named, input: &Schema) -> Result<(Field, Output)> {
    let bound = named.expr.bind_result(input)?;
    let Some(name) = named.expr.as_column() else {
        return Ok((Field::new(&named.name, bound.data_type().clone(), true), Output::Computed(bound)));
    };
    let (field, output) = match find_column(input, name) {
        Ok(found) => {
            // A column with a hidden name is there to be computed with, and any other to be shown.
            let twin = Some(input.field(found)).filter(|field| is_twin(field) && !named.name.starts_with('\0'));
            let spelled = |twin: &Field| input.fields()[..found].iter().rposition(|field| field.name() == twin.name());
            let index = twin.and_then(spelled).unwrap_or(found);
            (input.field(index).clone(), Output::Passed(index))
        }
        Err(_) => (bind::column(input, name)?.1, Output::Computed(bound)),
    };
    // A nested JSON field has a twin and no spelled column, so here the twin is the one to write.
    let field = if is_twin(&field) { Field::new(field.name(), field.data_type().clone(), true) } else { field };
    let renamed = named.aliased || named.name != name;
    Ok((if renamed { field.with_name(&named.name) } else { field }, output))
}
