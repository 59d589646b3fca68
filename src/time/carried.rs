//! Hidden columns, which tell later steps about a row: its time, its window, and the record that it was read from.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use millrun_engine::{Demand, Result};
use millrun_operators::expr::{Expr, Item};
use millrun_operators::time::Timekeeper;

use crate::plan::{Flow, Planner};

/// The row's time, in microseconds.
pub const TIME: &str = "\0time";
/// The bounds and the state of the window that a user's reducer made the row for.
pub const WINDOW: [&str; 3] = ["\0window_start", "\0window_end", "\0window_state"];

pub fn time_field() -> Field {
    Field::new(TIME, DataType::Int64, false)
}

pub fn time_column(times: Vec<i64>) -> ArrayRef {
    Arc::new(Int64Array::from(times))
}

/// Whether a step that makes new rows must give them this column of the rows that they came from.
fn is_carried(name: &str) -> bool {
    name == TIME || WINDOW.contains(&name) || Timekeeper::SESSION_COLUMNS.contains(&name)
}

pub fn is_hidden(name: &str) -> bool {
    name == Demand::RECORD || is_carried(name)
}

/// The indexes of the carried columns.
pub fn columns(schema: &Schema) -> Vec<usize> {
    (0..schema.fields().len()).filter(|&column| is_carried(schema.field(column).name())).collect()
}

/// `schema` with these `fields` after its own.
pub fn with_fields(schema: &Schema, fields: &[FieldRef]) -> SchemaRef {
    Arc::new(Schema::new([&schema.fields()[..], fields].concat()))
}

/// `schema`, and then the carried columns of `input`.
pub fn after(schema: &Schema, input: &Schema) -> SchemaRef {
    with_fields(schema, &Vec::from_iter(columns(input).into_iter().map(|column| input.fields()[column].clone())))
}

/// The select list that passes the carried columns on.
pub fn items(schema: &Schema) -> Vec<Item> {
    columns(schema).into_iter().map(|column| Item::One(Expr::column(schema.field(column).name()).into())).collect()
}

/// `flow` without its hidden columns.
pub fn strip(flow: Flow, planner: &mut Planner) -> Result<Flow> {
    let all = 0..flow.schema.fields().len();
    let kept = Vec::from_iter(all.clone().filter(|&column| !is_hidden(flow.schema.field(column).name())));
    if kept.len() == all.len() {
        return Ok(flow);
    }
    let schema = Arc::new(flow.schema.project(&kept)?);
    planner.map(flow, "shown columns", schema, move |packet| Ok(packet.batch.project(&kept)?))
}
