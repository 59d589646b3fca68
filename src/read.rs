//! Plans the reading of an [`Input`], and decides what to do about types that a sample can't settle.

use millrun_connectors::{Dataset, Format, Input, LINE};
use millrun_engine::{Demand, Misfit, Rest, Result, Usage, same_name};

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
        let input = if planner.only_explains { input.without_bad_rows() } else { input };
        let dataset = spark::open(&input, planner)?;
        planner.inputs.push(Opened { dataset, demand: Demand::default() });
    }
    let Opened { dataset, demand } = &mut planner.inputs[planner.inputs_met];
    planner.inputs_met += 1;

    *demand = narrow(&wants, dataset.format());
    if !is_stream {
        keep_codes(demand, &wants);
    }
    planner.cluster.iter_mut().for_each(|cluster| cluster.reads(input, demand));
    // A later step may have to name a row, or set it aside whole. A line is its own record.
    demand.records &= !dataset.format().is_columnar();
    demand.records |= (is_stream || dataset.rejects().sets_aside()) && !dataset.is_plain_text();
    if !is_stream && demand.misfit == Misfit::Widen {
        // The output can't be taken back, so the types must be right the first time.
        if !dataset.is_settled(demand)? && !may_widen(dataset, demand, &wants)? {
            dataset.survey(demand)?;
        }
        // Types that are sure need no room to widen, and so are those that a file would get.
        if dataset.is_settled(demand)? && dataset.is_known_whole() {
            demand.misfit = Misfit::Restart;
        }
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
        _ => Usage::Kept,
    };
    passed.iter().for_each(|name| demand.add(name, usage));
    Demand { rest: Rest::Dropped, ..demand }
}

/// Notes which numbers also pass through with a type, where `007` must not become 7.
fn keep_codes(demand: &mut Demand, wants: &Wants) {
    let is_passed = |name: &str| wants.passed.as_ref().is_none_or(|all| all.iter().any(|own| same_name(own, name)));
    let numbers = demand.columns.iter().filter(|(_, usage)| matches!(usage, Usage::Number | Usage::Quantity));
    let shown = numbers.filter(|(name, _)| wants.demand.rest != Rest::Dropped && is_passed(name));
    demand.uses.extend(shown.map(|(name, _)| (name.clone(), Usage::Key)));
}

/// Whether all that can still happen is that integers turn out to be floats, where that does no harm; or else whether
/// the end of the input may never come.
fn may_widen(dataset: &mut Dataset, demand: &Demand, wants: &Wants) -> Result<bool> {
    let mut others = demand.clone();
    // A quantity may hold times, which a file is worth surveying for, and a pipe not worth holding up.
    others.columns.retain(|(_, usage)| *usage != Usage::Number && !(*usage == Usage::Quantity && dataset.is_pipe()));
    Ok((dataset.is_pipe() || !wants.shows_types) && dataset.is_settled(&others)? || dataset.trickles()?)
}
