//! Plans the reading of an [`Input`], and decides what to do about types that a sample can't settle.

use millrun_connectors::{Dataset, Format, Input, LINE};
use millrun_engine::{Demand, Misfit, Rest, Result, Usage};

use crate::plan::{Flow, Opened, Planner, Wants};
use crate::{spark, time};

pub(crate) fn plan(input: &Input, wants: Wants, planner: &mut Planner) -> Result<Flow> {
    let is_stream = input.is_stream();
    if is_stream {
        planner.expect_stream()?;
    }
    if planner.inputs_met == planner.inputs.len() {
        let input = planner.rejects_folder.iter().fold(input.clone().idle(planner.ahead.idle()), Input::rejects_folder);
        let input = planner.written.iter().fold(input, Input::written);
        let dataset = spark::open(&input, planner)?;
        planner.inputs.push(Opened { dataset, demand: Demand::default() });
    }
    let Opened { dataset, demand } = &mut planner.inputs[planner.inputs_met];
    planner.inputs_met += 1;

    *demand = narrow(&wants, dataset.format());
    planner.cluster.iter_mut().for_each(|cluster| cluster.reads(input, demand));
    // Any later step may have to set a stream's row aside whole. A line is its own record.
    demand.records |= is_stream && !dataset.is_plain_text();
    if !is_stream
        && demand.misfit == Misfit::Widen
        && !dataset.is_settled(demand)?
        && !may_widen(dataset, demand, &wants)?
    {
        // The output can't be taken back, so the types must be right the first time.
        dataset.survey(demand)?;
    }
    let (stage, schema) = dataset.plan(demand, &mut planner.graph)?;
    let plain = dataset.format() == Format::Text && schema.fields().first().is_some_and(|field| field.name() == LINE);
    let (ordered, rejects) = (demand.ordered, dataset.rejects());
    let flow = Flow { plain, whole_lines: plain, ordered, rejects, ..Flow::new(stage, schema) };
    if is_stream { time::begin_stream(flow, planner) } else { Ok(flow) }
}

/// Names the columns that are passed through, where that spares reading the rest and loses no spelling.
fn narrow(wants: &Wants, format: Format) -> Demand {
    let mut demand = wants.demand.clone();
    let Some(passed) = &wants.passed else { return demand };
    let usage = match demand.rest {
        Rest::Spelled { kinds } if !format.is_columnar() => {
            if kinds || passed.iter().any(|name| demand.usage(name).is_some()) {
                // A nested field has no spelled column of its own.
                passed.iter().filter(|name| name.contains('.')).for_each(|name| demand.add(name, Usage::Any));
                return demand;
            }
            Usage::Text
        }
        _ => Usage::Any,
    };
    passed.iter().for_each(|name| demand.add(name, usage));
    Demand { rest: Rest::Dropped, ..demand }
}

/// Whether all that can still happen is that integers turn out to be floats, where that does no harm; or else whether
/// the end of the input may never come.
fn may_widen(dataset: &mut Dataset, demand: &Demand, wants: &Wants) -> Result<bool> {
    let mut others = demand.clone();
    others.columns.retain(|(_, usage)| *usage != Usage::Number);
    Ok((dataset.is_pipe() || !wants.shows_types) && dataset.is_settled(&others)? || dataset.trickles()?)
}
