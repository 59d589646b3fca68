//! The builder, with mappers, combiners, partitioners and reducers of a user's own.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};

use millrun::arrow::array::{AsArray, Int64Array, RecordBatch, StringArray};
use millrun::arrow::datatypes::Int64Type;
use millrun::{
    Aggregator, BoxError, Emitter, FirstLetter, Input, Mapper, Output, Packet, Pipeline, Records, Reducer, Result,
    Settings, Sink, Values, count, counter, key_ranges,
};

use crate::common::Scratch;

fn words(scratch: &Scratch, path: &str) -> Records<String, i64> {
    Pipeline::read(Input::text(scratch.path(path)))
        .flat_map(|line, out| line.split_whitespace().for_each(|word| out.emit(word, 1_i64)))
}

fn owned<V: Clone>(records: &[(&str, V)]) -> Vec<(String, V)> {
    records.iter().map(|(key, value)| (key.to_string(), value.clone())).collect()
}

/// Each part that `records` are written to, as text.
fn parts<K: millrun::Datum, V: millrun::Datum>(records: Records<K, V>) -> Vec<String> {
    let scratch = Scratch::new(&[]);
    records.write(Output::dir(scratch.path("out"))).run().unwrap();
    scratch.list("out")[1..].iter().map(|name| scratch.read(&format!("out/{name}"))).collect()
}

#[test]
fn counters_follow_the_records_through_every_stage() {
    let scratch = Scratch::new(&[("a.txt", "b a b\n\nc b\n")]);
    let sums = words(&scratch, "a.txt").combine(|a, b| a + b).reduce(|word, counts, out| {
        out.count("letters", word.len());
        out.emit(word, counts.sum::<i64>());
    });
    let result = sums.to_vec().threads(1).run().unwrap();
    assert_eq!(result.rows, owned(&[("a", 1), ("b", 3), ("c", 1)]));
    use counter::*;
    let names = [MAP_INPUT, MAP_OUTPUT, COMBINE_INPUT, COMBINE_OUTPUT, REDUCE_GROUPS, OUTPUT_ROWS, "letters"];
    assert_eq!(names.map(|name| result.stats.get(name)), [3, 5, 5, 3, 3, 3, 3]);
}

/// Emits nothing until its input has ended.
#[derive(Clone, Default)]
struct Longest(Option<i32>);

impl Mapper for Longest {
    type Input = String;
    type Key = ();
    type Value = i32;

    fn setup(&mut self, _: &mut Emitter<(), i32>) -> Result<(), BoxError> {
        self.0 = Some(0);
        Ok(())
    }

    fn map(&mut self, line: &str, _: &mut Emitter<(), i32>) -> Result<(), BoxError> {
        self.0 = Some(self.0.ok_or("not set up")?.max(line.len().try_into()?));
        Ok(())
    }

    fn cleanup(&mut self, out: &mut Emitter<(), i32>) -> Result<(), BoxError> {
        out.emit((), self.0.ok_or("not set up")?);
        Ok(())
    }
}

/// Puts a title above each part, and the number of its keys below.
#[derive(Clone)]
struct Framed(i64);

impl Reducer<String, i64> for Framed {
    type Key = String;
    type Value = i64;

    fn setup(&mut self, out: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        out.emit("part", out.part() as i64);
        Ok(())
    }

    fn reduce(&mut self, key: &str, all: Values<String, i64>, out: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        self.0 += 1;
        out.emit(key, all.sum::<i64>());
        Ok(())
    }

    fn cleanup(&mut self, out: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        out.emit("keys", self.0);
        Ok(())
    }
}

#[test]
fn traits_are_set_up_and_cleaned_up() {
    let scratch = Scratch::new(&[("a.txt", "z b\nzebra b\n")]);
    let longest = Pipeline::read(Input::text(scratch.path("a.txt"))).map_with(Longest::default());
    assert_eq!(longest.combine(i32::max).collect().unwrap(), [((), 7)]);

    let letters = FirstLetter::ranges(['a'..='f', 'g'..='l']);
    assert_eq!(
        parts(words(&scratch, "a.txt").partition(letters).reduce_with(Framed(0))),
        ["part\t0\nb\t2\nkeys\t1\n", "part\t1\nkeys\t0\n", "part\t2\nz\t1\nzebra\t1\nkeys\t2\n"]
    );
}

#[test]
fn a_mapper_knows_each_lines_file_and_offset_and_a_map_only_job_keeps_the_order() {
    let scratch = Scratch::new(&[("in/a", "é\r\n\na line that is longer than a view\rend"), ("in/b", "x\n")]);
    for batch_bytes in [Some(1), Some(9), None] {
        let places = Pipeline::read(Input::text(scratch.path("in"))).flat_map(|_, out| {
            out.emit(out.file().unwrap().rsplit('/').next().unwrap(), out.offset().unwrap() as i64);
        });
        let settings = Settings { threads: Some(3), batch_bytes, ..Settings::default() };
        let expected = owned(&[("a", 0), ("a", 4), ("a", 5), ("a", 39), ("b", 0)]);
        assert_eq!(places.to_vec().settings(settings).run().unwrap().rows, expected);
    }
    words(&scratch, "in/b").write(Output::dir(scratch.path("out"))).run().unwrap();
    assert_eq!(scratch.read("out/part-m-00000"), "x\t1\n");
}

#[test]
fn partitioners_pick_the_parts() {
    let records = || Records::from_iter([("pear", 1_i64), ("Fig", 20), ("apple", 3), ("pear", 40), ("pear", 2)]);
    let sums = || records().combine(|a, b| a + b);
    assert_eq!(parts(sums().partition(key_ranges(["b", "q"]))), ["Fig\t20\napple\t3\n", "pear\t43\n", ""]);
    assert_eq!(parts(sums().partition(FirstLetter::ranges(['e'..='g']))), ["Fig\t20\n", "apple\t3\npear\t43\n"]);
    let by_value = sums().partition_by(2, |_, value| usize::from(value >= 10));
    assert_eq!(parts(by_value), ["apple\t3\npear\t3\n", "Fig\t20\npear\t40\n"]);

    let hashed = parts(Records::from_iter((0..900).map(|n| (n % 300, ()))).combine(|(), ()| ()).reducers(3));
    let keys: Vec<Vec<i32>> =
        hashed.iter().map(|part| part.lines().map(|key| key.parse().unwrap()).collect()).collect();
    assert!(keys.iter().all(|keys| keys.len() > 60 && keys.is_sorted()) && keys.concat().len() == 300, "{keys:?}");

    let error = records().partition_by(2, |_, _| 2).collect().unwrap_err();
    assert!(error.to_string().contains("part 2"), "{error}");
}

#[test]
fn every_type_of_key_comes_in_its_own_order() {
    fn check<K: millrun::Datum + PartialEq + std::fmt::Debug>(ascending: Vec<K>) {
        let twice: Vec<_> = ascending.iter().rev().chain(&ascending).map(|key| (key.clone(), key.clone())).collect();
        let sizes = Records::from_iter(twice).reduce(|key, values, out| out.emit(K::own(key), values.count() as i32));
        assert_eq!(sizes.collect().unwrap(), Vec::from_iter(ascending.into_iter().map(|key| (key, 2))));
    }
    check(vec![()]);
    check(vec![false, true]);
    check(vec![i32::MIN, -1, 0, i32::MAX]);
    check(vec![i64::MIN, -1, 0, i64::MAX]);
    check(vec![f32::NEG_INFINITY, -0.5, 0.0, 1e30]);
    check(vec![-1e300, 0.0, 1e-300, f64::INFINITY]);
    check(["", "\0", "B", "a", "a string of more than twelve bytes", "é"].map(String::from).to_vec());
    check(vec![vec![], vec![0_u8], vec![0, 0], vec![0xff]]);
    check([("a", 2), ("a", 1), ("ab", 3)].map(|(text, n)| (text.to_string(), Reverse(n))).to_vec());
}

#[test]
fn stages_chain_and_mix_with_columns() {
    let scratch = Scratch::new(&[("a.txt", "a b c a b d a\n"), ("t.csv", "k,v\n007,1\n7,2\n007,3\n")]);
    let by_frequency = words(&scratch, "a.txt")
        .combine(|a, b| a + b)
        .flat_map(|word, count, out| out.emit(count, word))
        .reduce(|count, words, out| out.emit(count, words.collect::<Vec<_>>().join("+")));
    assert_eq!(by_frequency.collect().unwrap(), [(1, "c+d".into()), (2, "b".into()), (3, "a".into())]);

    let table = words(&scratch, "a.txt").combine(|a, b| a + b).columns(["word", "n"]).filter("word <> 'b'");
    let sizes = table.key_by("n").order_by("n desc").aggregate([count()]).records::<i64, i64>("n", "count");
    assert_eq!(sizes.collect().unwrap(), [(3, 1), (1, 2)]);

    let read = || Pipeline::read(Input::new(scratch.path("t.csv")));
    assert_eq!(read().records::<String, i64>("k", "k").collect().unwrap(), owned(&[("007", 7), ("7", 7), ("007", 7)]));
    let doubled = read().select("v").map_batches(|batch| {
        let doubles: Int64Array = batch.column(0).as_primitive::<Int64Type>().unary(|v| v * 2);
        Ok(RecordBatch::try_from_iter([("twice", Arc::new(doubles) as _)])?)
    });
    assert_eq!(doubled.key_by("").aggregate(["sum(twice) as s"]).records("", "s").collect().unwrap(), [((), 12_i64)]);
}

#[test]
fn a_batch_that_does_not_fit_its_schema_fails_the_job() {
    let (number, word) = (Arc::new(Int64Array::from(vec![1])), Arc::new(StringArray::from(vec!["one"])));
    let schema = RecordBatch::try_from_iter_with_nullable([("n", number.clone() as _, true)]).unwrap().schema();
    let wrong_type = RecordBatch::try_from_iter([("n", word as _)]).unwrap();
    let too_wide = RecordBatch::try_from_iter([("n", number.clone() as _), ("m", number as _)]).unwrap();
    for (batch, cause) in [(wrong_type, "column 'n'"), (too_wide, "has 2 columns")] {
        let error = Pipeline::from_batches(schema.clone(), [Ok(batch)]).collect().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_secondary_sort_orders_each_groups_values() {
    let readings = [("b", 2), ("a", 1), ("b", 9), ("a", 5), ("b", 4)].map(|key| (key, key.1));
    let lists = Records::from_iter(readings)
        .group_by_key(|(station, _)| station.to_string())
        .sort_by_key(|(_, hour)| Reverse(hour))
        .reducers(3)
        .reduce(|(station, _), hours, out| out.emit(station, format!("{:?}", hours.collect::<Vec<_>>())));
    let mut lists = lists.collect().unwrap();
    lists.sort();
    assert_eq!(lists, owned(&[("a", "[5, 1]".to_string()), ("b", "[9, 4, 2]".to_string())]));

    let by_length = Records::from_iter([("ccc", 1), ("b", 2), ("aa", 3), ("b", 4)]).sort_by_key(|key| key.len() as i32);
    assert_eq!(by_length.collect().unwrap(), owned(&[("b", 2), ("b", 4), ("aa", 3), ("ccc", 1)]));
}

#[test]
fn several_inputs_meet_in_one_reducer_in_their_order() {
    let scratch = Scratch::new(&[("names.csv", "id,name\n2,Oslo\n1,Rome\n"), ("notes.txt", "1 x\n3 y\n1 z\n")]);
    let names = Pipeline::read(Input::new(scratch.path("names.csv"))).records::<i32, String>("id", "name");
    let notes = Pipeline::read(Input::new(scratch.path("notes.txt"))).flat_map(|line, out| {
        out.emit(line[..1].parse::<i32>()?, &line[2..]);
        Ok(())
    });
    let all = names.union(notes.union(Records::from_iter([(1, "!")])));
    let joined = all.reduce(|id, values, out| out.emit(id, values.collect::<String>()));
    assert_eq!(joined.collect().unwrap(), [(1, "Romexz!".into()), (2, "Oslo".into()), (3, "y".into())]);
}

/// The mean of values, each with a weight.
#[derive(Clone)]
struct WeightedMean;

impl Aggregator for WeightedMean {
    type Input = (f64, f64);
    type State = (f64, f64);
    type Output = f64;

    fn update(&mut self, state: &mut (f64, f64), (value, weight): (f64, f64)) -> Result<(), BoxError> {
        self.merge(state, (value * weight, weight))
    }

    fn merge(&mut self, state: &mut (f64, f64), other: (f64, f64)) -> Result<(), BoxError> {
        *state = (state.0 + other.0, state.1 + other.1);
        Ok(())
    }

    fn finish(&mut self, state: &(f64, f64)) -> Result<f64, BoxError> {
        Ok(state.0 / state.1)
    }
}

#[test]
fn sql_calls_a_users_aggregate() {
    let scratch = Scratch::new(&[("t.csv", "k,v,w\na,1,3\nb,8,1\na,5,1\na,,9\n")]);
    let grouped = Pipeline::read(Input::new(scratch.path("t.csv"))).key_by("k").function("wmean", WeightedMean);
    let means = grouped.order_by("k").aggregate(["wmean(v, w) * 10 as mean"]).records::<String, f64>("k", "mean");
    let settings = Settings { threads: Some(3), batch_bytes: Some(6), ..Settings::default() };
    assert_eq!(means.to_vec().settings(settings).run().unwrap().rows, owned(&[("a", 20.0), ("b", 80.0)]));
}

/// Notes each call.
struct Journal(Arc<Mutex<Vec<String>>>);

impl Sink for Journal {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.0.lock().unwrap().push(format!("{} by {}", packet.batch.num_rows(), packet.batch.num_columns()));
        Ok(())
    }

    fn prepare(&mut self) -> Result<()> {
        self.0.lock().unwrap().push("prepare".into());
        Ok(())
    }

    fn commit(self: Box<Self>) -> Result<()> {
        self.0.lock().unwrap().push("commit".into());
        Ok(())
    }
}

#[test]
fn a_users_sink_gets_the_columns_then_prepares_and_commits() {
    let (scratch, calls) = (Scratch::new(&[("t.csv", "k,v\na,1\nb,20\nc,21\n")]), Arc::default());
    let rows = Pipeline::read(Input::new(scratch.path("t.csv"))).filter("v > 1 and v like '2%'");
    rows.sink(Journal(Arc::clone(&calls))).run().unwrap();
    assert_eq!(*calls.lock().unwrap(), ["2 by 2", "prepare", "commit"]);
}
