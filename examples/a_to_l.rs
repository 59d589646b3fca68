//! Counts words into two parts, those from A to L and the rest: `cargo run --example a_to_l -- INPUT OUTPUT_DIR`.

use millrun::{BoxError, Emitter, Input, Mapper, Output, Partitioner, Pipeline, Reducer, Values};

#[derive(Clone)]
struct SplitWords;

impl Mapper for SplitWords {
    type Input = String;
    type Key = String;
    type Value = i64;

    fn map(&mut self, line: &str, out: &mut Emitter<String, i64>) -> Result<(), BoxError> {
        line.to_lowercase().split_whitespace().for_each(|word| out.emit(word, 1_i64));
        Ok(())
    }
}

#[derive(Clone)]
struct AToL;

impl Partitioner<String, i64> for AToL {
    fn partition(&self, word: &str, _count: i64, _parts: usize) -> Result<usize, BoxError> {
        Ok(if word.starts_with(|first| matches!(first, 'a'..='l')) { 0 } else { 1 })
    }
}

#[derive(Clone)]
struct Sum;

impl Reducer<String, i64> for Sum {
    type Key = String;
    type Value = i64;

    fn reduce(
        &mut self,
        word: &str,
        counts: Values<String, i64>,
        out: &mut Emitter<String, i64>,
    ) -> Result<(), BoxError> {
        out.emit(word, counts.sum::<i64>());
        Ok(())
    }
}

fn main() -> Result<(), BoxError> {
    let [_, input, output] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: a_to_l INPUT OUTPUT_DIR".into());
    };
    let stats = Pipeline::read(Input::text(input))
        .map_with(SplitWords)
        .combine(|a, b| a + b)
        .partition_with(2, AToL)
        .reduce_with(Sum)
        .write(Output::dir(output))
        .run()?;
    eprint!("{stats}");
    Ok(())
}
