//! Plans filters and projections.

use millrun_engine::{Demand, Rest, Result, TEXT, Usage};
use millrun_operators::expr::{self, Filter, Item, Project};

use crate::plan::{Flow, Plan, Planner, Wants};
use crate::time::carried;

pub(crate) fn filter(condition: &str, input: &mut Plan, mut wants: Wants, planner: &mut Planner) -> Result<Flow> {
    let condition = expr::parse(condition)?;
    planner.context().identify("--where", &condition)?;
    condition.demand_as_filter(&mut wants.demand);
    wants.demand.words_only = false;
    let flow = input(wants, planner)?;
    let (detail, schema) = (format!("where {condition}"), flow.schema.clone());
    let mut filter = Filter::new(condition);
    filter.check(&schema)?;
    planner.compute(Flow { row_groups: false, ..flow }, detail, schema, move |batch| filter.apply(batch))
}

pub(crate) fn select(list: &str, input: &mut Plan, wants: Wants, planner: &mut Planner) -> Result<Flow> {
    let mut items = expr::parse_items(list)?;
    planner.context().identify("--select", list.trim())?;
    let has_all = items.contains(&Item::All);
    let mut demand = Demand {
        rest: wants.rest_without_twins(),
        misfit: wants.demand.misfit,
        ordered: wants.demand.ordered,
        ..Demand::default()
    };
    let (mut passed, mut shows_types) = (Vec::new(), wants.shows_types);
    for item in &items {
        let Item::One(named) = item else { continue };
        let usage = wants.demand.usage(&named.name).filter(|usage| *usage != Usage::Key);
        match (named.expr.as_column(), usage) {
            (Some(name), None) => passed.push(name.to_string()),
            _ => {
                named.expr.demand(usage.unwrap_or(Usage::Any), &mut demand);
                shows_types = true;
            }
        }
    }
    if has_all && demand.rest == Rest::Dropped {
        demand.rest = Rest::Typed;
    }
    let flow = input(Wants { demand, passed: (!has_all).then_some(passed), shows_types, ..wants }, planner)?;
    if !has_all {
        items.extend(carried::items(&flow.schema));
    }
    let mut project = Project::new(items);
    let schema = project.schema(&flow.schema)?;
    let plain = flow.plain && matches!(&schema.fields()[..], [only] if *only.data_type() == TEXT);
    let mut flow = Flow { plain, ..flow };
    let function = flow.sparing(move |batch| project.apply(batch));
    planner.counted_map(flow, format!("select {list}"), schema, function)
}
