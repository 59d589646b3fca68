//! Filters and projections.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, Schema};
use millrun_engine::{Demand, Spelling, TEXT};

use super::{column, show, table};
use crate::expr::*;

fn batch(columns: &[(&str, &str, DataType, Option<Spelling>)]) -> RecordBatch {
    let (fields, arrays): (Vec<_>, Vec<_>) = (columns.iter().cloned())
        .map(|(name, values, data_type, mark)| {
            let field = Field::new(name, data_type.clone(), true);
            (mark.into_iter().fold(field, |field, mark| mark.mark(field)), column(values, data_type))
        })
        .unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).unwrap()
}

#[test]
fn a_filter_follows_a_column_that_widens() {
    let mut filter = Filter::new(parse("v > 1").unwrap());
    for (values, data_type, kept) in [("1|2|null", Int64, "2"), ("1.5|0.5", Float64, "1.5"), ("1", Int64, "")] {
        assert_eq!(show(filter.apply(&batch(&[("v", values, data_type, None)])).unwrap().column(0)), kept);
    }
    assert!(Filter::new(parse("d").unwrap()).check(table().schema_ref()).is_err());
}

#[test]
fn a_filter_is_done_with_a_row_at_a_null() {
    let rows = batch(&[("a", "null|1", Int64, None), ("b", "0|1", Int64, None)]);
    assert_eq!(Filter::new(parse("a > 0 and 1 // b = 1").unwrap()).apply(&rows).unwrap().num_rows(), 1);
}

#[test]
fn a_projection_passes_spellings_and_computes_with_twins() {
    let input = batch(&[
        ("Qty", "+7", TEXT, Some(Spelling::Scalar)),
        ("note", r#""a\nb""#, TEXT, Some(Spelling::Json)),
        ("Qty", "7", Int64, Some(Spelling::Twin)),
        ("a.b", "1", Int64, Some(Spelling::Twin)),
        (Demand::RECORD, "whole", TEXT, None),
    ]);
    let mut project = Project::new(parse_items("*, qty, qty as n, qty * 2, a.b, length(note) as size").unwrap());
    let output = project.apply(&input).unwrap();
    assert_eq!(project.schema(input.schema_ref()).unwrap(), output.schema());
    let shown: Vec<_> = (output.schema_ref().fields().iter().zip(output.columns()))
        .map(|(field, values)| format!("{}={} {:?}", field.name(), show(values), Spelling::of(field)))
        .collect();
    let expected = [
        "Qty=+7 Some(Scalar)",
        r#"note="a\nb" Some(Json)"#,
        "Qty_1=+7 Some(Scalar)",
        "n=+7 Some(Scalar)",
        "qty * 2=14 None",
        "a.b=1 None",
        "size=3 None",
    ];
    assert_eq!(shown, expected);
}

#[test]
fn a_projection_follows_text_that_becomes_a_dictionary() {
    let mut project = Project::new(parse_items("k, upper(k)").unwrap());
    for data_type in [TEXT, Dictionary(Box::new(Int32), Box::new(Utf8))] {
        let output = project.apply(&batch(&[("k", "a|null", data_type.clone(), None)])).unwrap();
        assert_eq!((output.column(0).data_type(), show(output.column(1)).as_str()), (&data_type, "A|null"));
    }
}
