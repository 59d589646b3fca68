//! The keys of a stream, which can't change their type when a column widens.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{FieldRef, Schema};
use arrow::util::display::array_value_to_string;
use millrun_engine::{Error, Result, Spelling, find_column, printable};
use millrun_operators::batch::make_batch;
use millrun_operators::expr::{self, Expr, OrderKey};
use millrun_operators::keys::canonical;
use millrun_operators::sort::ASCENDING;

use crate::query::Query;

/// `rows`, whose first columns are keys, with the `planned` types for those. It fails on a key that does not fit.
pub(crate) fn hold(rows: RecordBatch, planned: &[FieldRef]) -> Result<RecordBatch> {
    if planned.iter().zip(rows.columns()).all(|(field, column)| field.data_type() == column.data_type()) {
        return Ok(rows);
    }
    let (mut fields, mut columns) = (rows.schema_ref().fields().to_vec(), rows.columns().to_vec());
    let keys = planned.iter().zip(&mut fields).zip(&mut columns);
    for ((planned, field), column) in keys.filter(|((planned, _), _)| planned.data_type().is_numeric()) {
        let wide = canonical(column)?;
        let narrow = cast(&wide, planned.data_type())?;
        if let Some(row) = distinct(&cast(&narrow, wide.data_type())?, &wide)?.values().set_indices().next() {
            return Err(Error::Data(format!(
                "the key '{}' began with whole numbers, and can't take {}; declare its column a float with --types",
                printable(planned.name()),
                array_value_to_string(&wide, row)?
            )));
        }
        (*field, *column) = (planned.clone(), narrow);
    }
    make_batch(Arc::new(Schema::new(fields)), columns, rows.num_rows())
}

/// The order of `query`'s `results`, in which keys that are [numbers as text](Spelling::Key) go by their values: where
/// the order names them and, if they `break_ties`, at its end.
pub(crate) fn order_by_value(query: &Query, results: &Schema, break_ties: bool) -> Result<Vec<OrderKey>> {
    let is_spelled = |name: &str| {
        find_column(results, name).is_ok_and(|index| Spelling::of(results.field(index)) == Some(Spelling::Key))
    };
    let ties = query.bounds.iter().chain(&query.keys);
    let has_ties = break_ties && query.keys.iter().any(|key| is_spelled(&key.name));
    let ties = ties.filter(|_| has_ties).map(|key| OrderKey { expr: Expr::column(&key.name), options: ASCENDING });
    let mut order = Vec::new();
    for key in query.order.iter().cloned().chain(ties) {
        if key.expr.as_column().is_some_and(is_spelled) {
            let mut of_key = |part: &Expr| Ok(part.as_column().map(|_| key.expr.clone()));
            order.push(OrderKey { expr: expr::parse("try_cast(x as float)")?.rewrite(&mut of_key)?, ..key });
        }
        order.push(key);
    }
    Ok(order)
}
