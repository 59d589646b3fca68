//! Scripted streams through the time operators, against a model that takes one row at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Float64Type};
use millrun_engine::{
    Arrival, Context, Event, Graph, Operator, Origin, Outbox, Packet, Placement, Result, Route, Settings, Share, Sink,
    Source, Stage, Step, counter,
};
use parking_lot::Mutex;

use super::*;
use crate::aggregate::builtin;
use crate::fold::{Call, Fold, Table};
use crate::map::Map;
use crate::sort::ASCENDING;

/// Time, key and value. A negative value does not pass the filter.
type Row = (i64, i64, i64);
/// Start, end and key; then the sum and the state.
type Shown = ((i64, i64, i64), (i64, String));

#[derive(Clone, Default)]
struct Seen {
    late: Arc<Mutex<Vec<String>>>,
    shown: Arc<Mutex<Vec<Shown>>>,
}

impl Journal for Seen {
    fn describe(&self, packet: &Packet, rows: &[usize]) -> Result<Vec<String>> {
        Ok(rows.iter().map(|&row| integers(&packet.batch, packet.batch.num_columns() - 1)[row].to_string()).collect())
    }

    fn late(&self, described: &[&str]) -> Result<()> {
        self.late.lock().extend(described.iter().map(|text| text.to_string()));
        Ok(())
    }

    fn warn(&self, _: &str) {}
}

fn numbers(batch: &RecordBatch, column: usize) -> Vec<i64> {
    let column = cast(&cast(batch.column(column), &DataType::Int64).unwrap(), &DataType::Float64).unwrap();
    column.as_primitive::<Float64Type>().values().iter().map(|&number| number as i64).collect()
}

impl Sink for Seen {
    fn write(&mut self, Packet { batch, .. }: Packet) -> Result<()> {
        let [start, end, key, sum] = [0, 1, 2, 3].map(|column| numbers(&batch, column));
        let state = |row| batch.columns().get(5).map_or("", |states| states.as_string_view().value(row)).to_string();
        let rows = (0..batch.num_rows()).map(|row| ((start[row], end[row], key[row]), (sum[row], state(row))));
        self.shown.lock().extend(rows);
        Ok(())
    }
}

struct Script(VecDeque<Packet>);

impl Source for Script {
    fn poll(&mut self, out: &mut Outbox) -> Result<Step> {
        Ok(self.0.pop_front().map_or(Step::Done, |packet| {
            out.send(packet);
            Step::More
        }))
    }
}

fn batch_of(columns: Vec<ArrayRef>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|column| ("c", column, true))).unwrap()
}

fn column(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

fn packet(input: usize, event: Event, time: i64, rows: &[Row], floats: bool) -> Packet {
    let values = column(rows.iter().map(|row| row.2));
    let batch = batch_of(vec![
        column(rows.iter().map(|row| row.1)),
        if floats { cast(&values, &DataType::Float64).unwrap() } else { values },
        Arc::new(BooleanArray::from(Vec::from_iter(rows.iter().map(|row| row.2 >= 0)))),
        column(rows.iter().map(|row| row.0)),
    ]);
    let origin = Origin { name: format!("input {input}").into(), input, offset: 0, line: 1 };
    Packet { origin: Some(origin), arrival: Some(Arrival { event, time }), ..Packet::new(batch) }
}

/// The sum and the median of the last of `keys + 1` columns.
fn fold(keys: usize) -> Arc<Fold> {
    let call = |name: &str| Call {
        function: builtin(name, false, &[None]).unwrap().0,
        arguments: vec![keys],
        name: name.into(),
    };
    let input = batch_of(vec![column([]); keys + 1]).schema();
    Arc::new(Fold { input, keys, calls: vec![call("sum"), call("median")] })
}

fn context() -> Context {
    Context::new(&Settings { threads: Some(1), ..Settings::default() }).unwrap()
}

/// Runs `script` as a stream or, without a `disorder`, as a file.
fn run(trigger: Trigger, disorder: Option<Disorder>, script: Vec<Packet>, memory: usize, context: &Context) -> Seen {
    let (seen, backoff, mut graph) = (Seen::default(), Backoff::new(1), Graph::new(context));
    let journal: Arc<dyn Journal> = Arc::new(seen.clone());
    let after = |stage| Stage::new("test", "").after(stage, Route::Lane);
    let mut stage = graph.source(Stage::new("source", ""), |_| Ok(Script(script.clone().into()))).unwrap();
    if disorder.is_some() {
        let keeper = |_| Ok(Timekeeper::new(trigger, disorder, journal.clone(), backoff.clone(), context));
        stage = graph.operator(after(stage), keeper).unwrap();
    }
    let assign = move |Packet { batch, .. }: &Packet| {
        let mut columns = filter_record_batch(batch, batch.column(2).as_boolean())?.columns().to_vec();
        columns.remove(2);
        if let Trigger::Windows { grid, .. } = trigger {
            let times = columns.remove(2);
            columns.insert(0, Arc::new(grid.panes(times.as_primitive::<Int64Type>().values())));
        }
        Ok(batch_of(columns))
    };
    stage = graph.operator(after(stage), |_| Ok(Map::new(assign))).unwrap();
    let share = || Share::fixed(memory);
    let reducer = match trigger {
        Trigger::Windows { grid, grace } => graph.operator(after(stage), |_| {
            WindowReducer::new(&fold(2), grid, disorder.map(|_| grace), share(), backoff.stopwatch(0), context)
        }),
        Trigger::Sessions(gap) | Trigger::Every(gap) => graph.operator(after(stage), |_| {
            SessionReducer::new(
                &fold(1),
                gap,
                disorder.map(|_| journal.clone()),
                share(),
                backoff.stopwatch(0),
                context,
            )
        }),
    };
    graph.sink(after(reducer.unwrap()).placed(Placement::Single), Box::new(seen.clone()));
    millrun_engine::run(graph).unwrap();
    seen
}

fn random_stream(random: &mut fastrand::Rng) -> (Vec<Row>, Vec<Packet>) {
    let (keys, disorder) = (random.i64(1..30), [1, 10, 150][random.usize(..3)]);
    let rows =
        (-200..200).map(|at| (at - random.i64(..).rem_euclid(disorder), random.i64(0..keys), random.i64(-9..99)));
    let rows: Vec<Row> = rows.collect();
    let floats_from = random.usize(..20);
    let chunks = rows.chunks(random.usize(9..200)).enumerate();
    let script = chunks.map(|(at, rows)| packet(0, Event::Rows, at as i64 * SECOND / 9, rows, at >= floats_from));
    (rows.clone(), script.collect())
}

fn watermarks(rows: &[Row], delay: i64) -> impl Iterator<Item = (Row, i64)> {
    let rows = rows.iter().scan(i64::MIN, move |at, &row| Some((row, std::mem::replace(at, (*at).max(row.0 - delay)))));
    rows.filter(|(row, _)| row.2 >= 0)
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort();
    items
}

#[test]
fn windows_close_and_are_revised_as_the_model_says() {
    let (mut random, context) = (fastrand::Rng::with_seed(1), context());
    for round in 0..20 {
        let (rows, script) = random_stream(&mut random);
        let (size, slide) = [(10, 10), (30, 10), (25, 7)][round % 3];
        let (grace, delay) = ([0, 17, 1000][random.usize(..3)], random.i64(0..9));
        let is_file = round % 5 == 0;
        let (mut closed, mut last, mut late) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for ((time, key, value), at) in watermarks(&rows, if is_file { 1 << 40 } else { delay }) {
            let starts = (time - size + 1..=time).filter(|start| start % slide == 0 && start + size + grace > at);
            if starts.clone().count() == 0 {
                late.push(time.to_string());
            }
            for start in starts {
                *last.entry((start, start + size, key)).or_insert(0) += value;
                if start + size > at && !is_file {
                    *closed.entry((start, start + size, key)).or_insert(0) += value;
                }
            }
        }
        let trigger = Trigger::Windows { grid: Grid::new(size, slide, Tz::UTC).unwrap(), grace };
        let disorder = (!is_file).then_some(Disorder { delay, idle: None });
        let seen = run(trigger, disorder, script, [1 << 14, 1 << 26][random.usize(..2)], &context);
        let shown = seen.shown.lock();
        let sums = |(window, (sum, _)): &Shown| (*window, *sum);
        assert_eq!(sorted(shown.iter().filter(|row| row.1.1 == "closed").map(sums)), Vec::from_iter(closed));
        assert_eq!(BTreeMap::from_iter(shown.iter().map(sums)), last);
        assert_eq!(*seen.late.lock(), late);
        assert!(grace > 0 || shown.len() == last.len());
    }
    assert!(context.counter(counter::SPILLED_BYTES).get() > 0);
}

#[test]
fn sessions_merge_and_close_as_the_model_says() {
    let (mut random, context) = (fastrand::Rng::with_seed(2), context());
    for round in 0..28 {
        let (rows, script) = random_stream(&mut random);
        let (gap, delay, is_file) = (random.i64(1..40), [0, 5, 99][random.usize(..3)], round % 4 == 0);
        let (mut sessions, mut late) = (Vec::<((i64, i64, i64), i64)>::new(), Vec::new());
        for ((time, key, mut sum), at) in watermarks(&rows, if is_file { 1 << 40 } else { delay }) {
            let (mut start, mut end) = (time, time + gap);
            let touches = |((from, to, of), _): &mut ((i64, i64, i64), i64)| {
                *of == key && *to >= at && *from <= time + gap && time <= *to
            };
            for ((from, to, _), part) in sessions.extract_if(.., touches) {
                (start, end, sum) = (start.min(from), end.max(to), sum + part);
            }
            if end < at { late.push(time.to_string()) } else { sessions.push(((start, end, key), sum)) }
        }
        let disorder = (!is_file).then_some(Disorder { delay, idle: None });
        let memory = [1 << 12, 1 << 16, 1 << 26][random.usize(..3)];
        let seen = run(Trigger::Sessions(gap), disorder, script, memory, &context);
        assert_eq!(sorted(seen.shown.lock().iter().map(|(window, (sum, _))| (*window, *sum))), sorted(sessions));
        assert_eq!(sorted(seen.late.lock().clone()), sorted(late));
    }
    assert!(context.counter(counter::SPILLED_BYTES).get() > 0);
}

/// The start, in seconds, and the state of the one-second windows that a stream shows if it is stopped after `events`.
/// Each has an input, what happened, the clock, and the time of a row.
fn states_after(events: &[(usize, Event, i64, i64)], context: &Context) -> Vec<(i64, String)> {
    let script = events.iter().map(|&(input, event, now, time)| {
        packet(input, event, now * SECOND, &[(time * SECOND, 0, 1)][..usize::from(event == Event::Rows)], false)
    });
    context.stop();
    let trigger = Trigger::Windows { grid: Grid::new(SECOND, SECOND, Tz::UTC).unwrap(), grace: 0 };
    let seen = run(trigger, Some(Disorder { delay: 0, idle: Some(5 * SECOND) }), script.collect(), 1 << 26, context);
    sorted(seen.shown.lock().iter().map(|((start, ..), (_, state))| (start / SECOND, state.clone())))
}

fn closed_after(events: &[(usize, Event, i64, i64)]) -> Vec<i64> {
    states_after(events, &context())
        .into_iter()
        .filter(|(_, state)| state == "closed")
        .map(|(start, _)| start)
        .collect()
}

#[test]
fn the_slowest_input_holds_the_watermark_until_it_is_silent() {
    use Event::*;
    let events = [(1, Opened, 0, 0), (0, Rows, 0, 1), (0, Rows, 0, 9), (1, Rows, 0, 1), (0, Tick, 1, 0)];
    let context = context();
    assert_eq!(states_after(&events, &context), [(1, "partial".into()), (9, "partial".into())]);
    assert_eq!(context.pace().holder().as_deref(), Some("input 1"));
    let then = |more: &[_]| closed_after(&[&events, more].concat());
    assert_eq!(then(&[(1, Silent, 5, 0)]), [1]);
    assert_eq!(then(&[(1, Silent, 5, 0), (0, Interrupted, 5, 0), (0, Tick, 50, 0)]), [1]);
    assert_eq!(then(&[(1, Silent, 5, 0), (0, Silent, 5, 0)]), [1, 9]);
}

#[test]
fn a_future_time_counts_once_the_clock_gets_there() {
    use Event::*;
    let events = [(0, Rows, 0, 1), (0, Rows, 0, 61), (0, Tick, 60, 0), (0, Tick, 61, 0)];
    assert_eq!((closed_after(&events[..3]), closed_after(&events)), (vec![], vec![1]));
}

#[test]
fn an_input_far_ahead_is_paused_until_the_other_catches_up() {
    let context = Context::new(&Settings { memory: Some(32 << 20), ..Settings::default() }).unwrap();
    let (disorder, journal) = (Some(Disorder { delay: 0, idle: None }), Arc::new(Seen::default()));
    let mut keeper = Timekeeper::new(Trigger::Sessions(SECOND), disorder, journal, Backoff::new(1), &context);
    let mut is_paused_after = |input, time, rows| {
        keeper.push(packet(input, Event::Rows, 0, &vec![(time, 0, 0); rows], false), &mut Outbox::detached()).unwrap();
        context.pace().is_paused(1)
    };
    assert!(!is_paused_after(0, 0, 100_000) && !is_paused_after(1, 50 * SECOND, 1));
    assert!(is_paused_after(1, 50 * SECOND, 100_000) && !is_paused_after(0, 49 * SECOND, 1));
}

fn at_watermark(operator: &mut impl Operator, batch: RecordBatch) -> Vec<(i64, i64)> {
    let mut out = Outbox::detached();
    operator.push(Packet::new(batch), &mut out).unwrap();
    operator.watermark(0, &mut out).unwrap();
    while operator.resume(&mut out).unwrap() == Step::More {}
    let pairs = |(_, Packet { batch, .. }): (usize, Packet)| numbers(&batch, 0).into_iter().zip(numbers(&batch, 1));
    out.take().into_iter().flat_map(pairs).collect()
}

#[test]
fn running_totals_give_the_keys_that_changed_in_any_memory() {
    let (mut random, context) = (fastrand::Rng::with_seed(3), context());
    for memory in [1 << 15, 1 << 26] {
        let mut reducer =
            TotalsReducer::new(&fold(1), Share::fixed(memory), Backoff::new(1).stopwatch(0), &context).unwrap();
        let mut totals = BTreeMap::new();
        for period in 0..30 {
            let rows: Vec<Row> = (0..random.usize(..300)).map(|_| (0, random.i64(0..900), random.i64(0..9))).collect();
            rows.iter().for_each(|row| *totals.entry(row.1).or_insert(0) += row.2);
            let changed = BTreeMap::from_iter(rows.iter().map(|row| (row.1, totals[&row.1])));
            let batch = packet(0, Event::Rows, 0, &rows, period > 20).batch.project(&[0, 1]).unwrap();
            assert_eq!(sorted(at_watermark(&mut reducer, batch)), Vec::from_iter(changed));
        }
    }
    assert!(context.counter(counter::SPILLED_BYTES).get() > 0);
}

#[test]
fn a_revision_is_shown_if_it_or_the_row_that_it_replaces_passes() {
    let results = |rows: &[(i64, f64)], floats: bool| {
        let totals: ArrayRef = Arc::new(Float64Array::from_iter_values(rows.iter().map(|row| row.1)));
        let meets = BooleanArray::from(Vec::from_iter(rows.iter().map(|row| row.1 < 100.0)));
        let totals = if floats { totals } else { cast(&totals, &DataType::Int64).unwrap() };
        batch_of(vec![column(rows.iter().map(|row| row.0)), totals, Arc::new(meets)])
    };
    let plan = Presentation {
        schema: results(&[], false).schema(),
        shown: 2,
        windowed: false,
        keys: vec![0],
        order: vec![(1, ASCENDING.desc())],
        condition: Some(2),
        limit: Some(2),
        grace: i64::MAX,
    };
    let mut presenter = Presenter::new(plan, Share::fixed(1 << 24), &context()).unwrap();
    let mut shown = |rows, floats| at_watermark(&mut presenter, results(rows, floats));
    assert_eq!(shown(&[(1, 5.0), (2, 9.0), (3, 7.0), (4, 500.0)], false), [(2, 9), (3, 7)]);
    assert_eq!(shown(&[(1, 6.5)], true), []);
    assert_eq!(shown(&[(1, 8.0)], true), [(1, 8)]);
    assert_eq!(shown(&[(2, 200.0), (4, 600.0)], true), [(2, 200)]);
    assert_eq!(shown(&[(2, 300.0)], true), []);
}

#[test]
fn collected_rows_come_back_whole() {
    let rows = batch_of(vec![column([7, 8, 7]), Arc::new(StringViewArray::from(vec![Some("a"), Some("b"), None]))]);
    let calls = vec![Call { function: collect(), arguments: vec![1], name: "c".into() }];
    let mut table = Table::new(&Arc::new(Fold { input: rows.schema(), keys: 1, calls })).unwrap();
    table.add(&rows).unwrap();
    let state = table.export(&[1]).unwrap();
    table.add(&state).unwrap();
    let values = Arc::new(StringViewArray::from(vec![Some("a"), None, Some("b"), Some("b")]));
    assert_eq!(explode(&table.finish(&[0, 1]).unwrap(), 1..2).unwrap(), batch_of(vec![column([7, 7, 8, 8]), values]));
}
