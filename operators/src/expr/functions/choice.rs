//! Functions that give one of their arguments.

use std::sync::Arc;

use arrow::array::{AsArray, Int32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat, nullif};
use arrow::datatypes::{DataType, Int32Type};
use millrun_engine::{Comparison, TEXT};

use crate::expr::coded::{dictionary, unpacked};
use crate::expr::compare::{self, check_comparable, holds};
use crate::expr::node::{Node, Step, blend};
use crate::expr::rows::{self, Outcome, cause};
use crate::expr::types;

/// The alternatives with one type, which is text if any of them is text that is not in quotes.
fn alike(alternatives: Vec<Node>) -> Outcome<(DataType, Vec<Node>)> {
    let alternatives = types::unify(alternatives, |_| TEXT)?;
    Ok((alternatives[0].data_type.clone(), alternatives))
}

pub(super) fn coalesce(arguments: Vec<Node>) -> Outcome<Node> {
    let (data_type, arguments) = alike(arguments)?;
    Ok(Node::new(data_type, Step::Coalesce, arguments))
}

/// Binds pairs of a condition and a result, followed by the last resort.
pub(in crate::expr) fn case(operands: Vec<Node>) -> Outcome<Node> {
    let (mut conditions, mut results) = (Vec::new(), Vec::new());
    let last = operands.len() - 1;
    for (index, operand) in operands.into_iter().enumerate() {
        if index % 2 == 1 || index == last {
            results.push(operand);
        } else {
            conditions.push(operand.cast(&DataType::Boolean)?);
        }
    }
    let (data_type, results) = alike(results)?;
    let constants: Option<Vec<_>> = results.iter().map(|result| Some(result.as_constant()?.as_ref())).collect();
    let Some(labels) = constants.filter(|_| data_type == TEXT) else { return Ok(arms(conditions, results)) };
    // Labels are chosen by their number, and stay a dictionary.
    let labels = concat(&labels).map_err(cause)?;
    let numbers = (0..labels.len() as i32).map(|number| Node::constant(Arc::new(Int32Array::from(vec![number]))));
    Ok(Node::kernel(TEXT, [arms(conditions, numbers.collect())], move |arguments| {
        // A row that is not wanted may have a null, over some number.
        let codes = Int32Array::new(arguments[0].as_primitive::<Int32Type>().values().clone(), None);
        let chosen = dictionary(codes, labels.clone());
        if chosen.len() == 1 { unpacked(chosen) } else { Ok(chosen) }
    }))
}

fn arms(conditions: Vec<Node>, results: Vec<Node>) -> Node {
    let (data_type, mut conditions) = (results[0].data_type.clone(), conditions.into_iter());
    let operands = results.into_iter().flat_map(|result| conditions.next().into_iter().chain([result]));
    Node::new(data_type, Step::Case, operands.collect())
}

pub(super) fn null_if(arguments: Vec<Node>) -> Outcome<Node> {
    // The comparison is bound apart, over the two values, so that the first is computed once and keeps its type.
    let stand_in = |(index, node): (usize, &Node)| match node.as_constant() {
        Some(_) => node.clone(),
        None => Node::new(node.data_type.clone(), Step::Column(index), Vec::new()),
    };
    let equal = compare::compare(Comparison::Equal, arguments.iter().enumerate().map(stand_in).collect())?;
    Ok(Node::kernel(arguments[0].data_type.clone(), arguments, move |arguments| {
        let rows = rows::count(arguments);
        let equal = rows::spread(&equal.evaluate(arguments, &BooleanBuffer::new_set(rows))?, rows)?;
        nullif(&rows::spread(&arguments[0], rows)?, equal.as_boolean()).map_err(cause)
    }))
}

/// The argument that `beats` all the others. Nulls are passed over.
pub(super) fn extreme(arguments: Vec<Node>, beats: Comparison) -> Outcome<Node> {
    let (data_type, mut arguments) = alike(arguments)?;
    check_comparable(&data_type)?;
    if data_type == DataType::Null {
        return Ok(arguments.swap_remove(0));
    }
    Ok(Node::kernel(data_type, arguments, move |arguments| {
        let rows = rows::count(arguments);
        arguments[1..].iter().try_fold(rows::spread(&arguments[0], rows)?, |best, next| {
            let better = holds(beats, next, &best)?;
            let taken = &rows::present(next, rows) & &(better.values() | &!&rows::present(&best, rows));
            blend(&taken, next, &best)
        })
    }))
}
