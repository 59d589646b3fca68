//! Our pages against those of the `parquet` crate, in both directions.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, Int64Array, RecordBatch, StringViewArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use bytes::Bytes;
use fastrand::Rng;
use millrun_engine::{Sieve, raw};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::statistics::Statistics;

use crate::{Outcome, Purpose, RowGroupReader, RowGroupWriter, SharedDictionaries, Sizes};

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn batch_of(column: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter([("a", column)]).unwrap()
}

fn random_batch(random: &mut Rng, rows: usize) -> RecordBatch {
    use DataType::*;
    let (null_odds, range) = (pick(random, &[0, 0, 2, 10, 100]), pick(random, &[0, 3, 500, 1 << 20]));
    let mut numbers: Vec<_> =
        (0..rows).map(|_| (random.usize(..100) >= null_odds).then(|| random.i64(-range..=range))).collect();
    numbers[..random.usize(..rows)].sort_unstable();
    let decimals = [9, 18, 25, 38].map(|digits| Decimal128(digits, 2));
    let others = [Int16, Int32, Int64, UInt64, Float32, Float64, Date32, Timestamp(TimeUnit::Microsecond, None)];
    let data_type = pick(random, &[&decimals[..], &others, &[Utf8View, Utf8View, Utf8View, BinaryView]].concat());
    let longest = pick(random, &[2, 9, 70]);
    let text = |number: i64| format!("é{number}").repeat(number.rem_euclid(longest) as usize);
    batch_of(match data_type {
        Utf8View | BinaryView => {
            cast(&numbers.iter().map(|number| number.map(text)).collect::<StringViewArray>(), &data_type).unwrap()
        }
        _ => cast(&Int64Array::from(numbers), &data_type).unwrap(),
    })
}

fn written_by_the_crate(batch: &RecordBatch, random: &mut Rng) -> Vec<u8> {
    let properties = WriterProperties::builder()
        .set_writer_version(pick(random, &[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_compression(pick(
            random,
            &[
                Compression::UNCOMPRESSED,
                Compression::SNAPPY,
                Compression::SNAPPY,
                Compression::GZIP(Default::default()),
                Compression::ZSTD(Default::default()),
            ],
        ))
        .set_write_page_header_statistics(random.bool())
        .set_encoding(Encoding::PLAIN)
        .set_dictionary_enabled(random.usize(..5) > 0)
        .set_dictionary_page_size_limit(pick(random, &[300, 1 << 20]))
        .set_write_batch_size(random.usize(20..200))
        .set_data_page_row_count_limit(random.usize(20..900));
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn written_here(batch: &RecordBatch, purpose: Purpose, random: &mut Rng) -> Vec<u8> {
    let (rows, step) = (batch.num_rows(), random.usize(1..=batch.num_rows()));
    let mut writer = RowGroupWriter::new(&batch.slice(0, pick(random, &[1, rows])), purpose).unwrap();
    (0..rows).step_by(step).for_each(|start| writer.write(&batch.slice(start, step.min(rows - start))).unwrap());
    let mut bytes = b"label".to_vec();
    writer.finish(&mut bytes).unwrap();
    bytes.strip_prefix(b"label").unwrap().to_vec()
}

fn footer(file: &Bytes, schema: SchemaRef) -> Outcome<ArrowReaderMetadata> {
    Ok(ArrowReaderMetadata::load(file, ArrowReaderOptions::new().with_schema(schema))?)
}

fn read_here(file: Bytes, like: &RecordBatch, skipped: usize, random: &mut Rng) -> Outcome<ArrayRef> {
    let (footer, rows) = (footer(&file, like.schema())?, skipped..like.num_rows());
    let mut pieces = Vec::new();
    let sizes = Sizes {
        whole_page: pick(random, &[0, 500, usize::MAX]),
        text_bytes: pick(random, &[1, 300, usize::MAX]),
        ..random.usize(1..400).into()
    };
    for batch in RowGroupReader::new(file, &footer, (0, rows), &[(0, random.bool())], sizes)? {
        let piece = batch?.column(0).clone();
        piece.to_data().validate_full().unwrap();
        pieces.push(cast(&piece, like.column(0).data_type())?);
    }
    Ok(concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

fn statistics(file: Vec<u8>, like: &RecordBatch) -> Statistics {
    footer(&file.into(), like.schema()).unwrap().metadata().row_group(0).column(0).statistics().unwrap().clone()
}

#[test]
fn the_crates_pages_read_back_from_any_row_in_batches_of_any_size() {
    let mut random = Rng::with_seed(6);
    for _ in 0..200 {
        let rows = random.usize(1..1500);
        let (batch, skipped) = (random_batch(&mut random, rows), random.usize(..rows) * random.usize(..2));
        let read = read_here(written_by_the_crate(&batch, &mut random).into(), &batch, skipped, &mut random).unwrap();
        assert_eq!(&read, &batch.column(0).slice(skipped, rows - skipped));
    }
}

#[test]
fn the_crate_reads_our_pages_and_finds_its_own_bounds() {
    let mut random = Rng::with_seed(7);
    for round in 0..150 {
        let rows = if round % 15 == 0 { 50_000 } else { random.usize(1..1500) };
        let (batch, purpose) = (random_batch(&mut random, rows), pick(&mut random, &[Purpose::Output, Purpose::Spill]));
        let file = Bytes::from(written_here(&batch, purpose, &mut random));
        let footer = footer(&file, batch.schema()).unwrap();
        let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), footer).with_batch_size(rows);
        assert_eq!(reader.build().unwrap().next().unwrap().unwrap().columns(), batch.columns());
        assert_eq!(&read_here(file.clone(), &batch, 0, &mut random).unwrap(), batch.column(0));
        if purpose == Purpose::Output {
            let [ours, theirs] =
                [file.into(), written_by_the_crate(&batch, &mut random)].map(|f| statistics(f, &batch));
            assert_eq!(ours.null_count_opt(), theirs.null_count_opt());
            assert!(!theirs.min_is_exact() || ours.min_bytes_opt() == theirs.min_bytes_opt(), "{ours} {theirs}");
            assert!(!theirs.max_is_exact() || ours.max_bytes_opt() == theirs.max_bytes_opt(), "{ours} {theirs}");
        }
    }
}

#[test]
fn bounds_leave_out_nans_and_hold_long_text() {
    let bounds = |column: ArrayRef| {
        let batch = batch_of(column);
        let statistics = statistics(written_here(&batch, Purpose::Output, &mut Rng::with_seed(1)), &batch);
        [statistics.min_bytes_opt(), statistics.max_bytes_opt()].map(|bound| bound.unwrap().to_vec())
    };
    let floats = Float64Array::from(vec![f64::NAN, 0.0, -0.0, 2.5, -f64::NAN]);
    assert_eq!(bounds(Arc::new(floats)), [(-0.0_f64).to_le_bytes(), 2.5_f64.to_le_bytes()]);
    let text = StringViewArray::from(vec!["日".repeat(30), format!("日{}", "\u{10ffff}".repeat(30))]);
    assert_eq!(bounds(Arc::new(text)), ["日".repeat(21).into_bytes(), "旦".into()]);
}

#[test]
fn damaged_pages_give_an_error_or_a_valid_array() {
    let mut random = Rng::with_seed(8);
    let mut errors = 0;
    for _ in 0..600 {
        let batch = random_batch(&mut random, 200);
        if matches!(batch.column(0).data_type(), DataType::Int16 | DataType::Decimal128(25, _)) {
            continue;
        }
        let mut bytes = written_by_the_crate(&batch, &mut random);
        let footer = u32::from_le_bytes(bytes[bytes.len() - 8..][..4].try_into().unwrap()) as usize;
        let at = random.usize(4..bytes.len() - 8 - footer);
        bytes[at] = random.u8(..);
        errors += usize::from(read_here(bytes.into(), &batch, 0, &mut random).is_err());
    }
    assert!(errors > 50);
}

#[test]
fn batches_after_those_that_a_sieve_stops_are_whole_and_in_place() {
    let (mut random, mut stopped) = (Rng::with_seed(9), 0);
    for _ in 0..100 {
        let (rows, every) = (random.usize(1..1500), random.i64(1..700));
        let (numbers, other) = (Int64Array::from_iter_values(0..rows as i64), random_batch(&mut random, rows));
        let whole = RecordBatch::try_from_iter([("a", other.column(0).clone()), ("n", Arc::new(numbers))]).unwrap();
        let file = Bytes::from(written_by_the_crate(&whole, &mut random));
        let footer = footer(&file, whole.schema()).unwrap();
        let sieve = Sieve(Arc::new(move |numbers| Some(raw::<i64>(numbers).iter().map(|n| n % every == 0).collect())));
        let reader = RowGroupReader::new(file, &footer, (0, 0..rows), &[(0, false), (1, false)], random.usize(1..100));
        let mut start = 0;
        for batch in reader.unwrap().sifting(vec![(1, sieve)]).map(Result::unwrap) {
            if batch.num_columns() == 0 {
                assert!((start..start + batch.num_rows()).all(|row| row as i64 % every != 0));
                stopped += 1;
            } else {
                assert_eq!(batch.columns(), whole.slice(start, batch.num_rows()).columns());
            }
            start += batch.num_rows();
        }
        assert_eq!(start, rows);
    }
    assert!(stopped > 100);
}

#[test]
fn parts_that_share_dictionaries_give_their_own_rows() {
    let mut random = Rng::with_seed(10);
    for _ in 0..60 {
        let columns = ["a", "b", "c"].map(|name| (name, random_batch(&mut random, 900).column(0).clone()));
        let whole = RecordBatch::try_from_iter(columns).unwrap();
        let file = Bytes::from(written_by_the_crate(&whole, &mut random));
        let (footer, shared) = (footer(&file, whole.schema()).unwrap(), SharedDictionaries::new(3));
        for part in [1, 2, 0] {
            let (start, columns) = (300 * part, [0, 1, 2].map(|column| (column, false)));
            let reader = RowGroupReader::new(file.clone(), &footer, (0, start..start + 300), &columns, 300).unwrap();
            let batch = reader.sharing(&shared, part, 2).next().unwrap().unwrap();
            assert_eq!(batch.columns(), whole.slice(start, 300).columns());
        }
    }
}

#[test]
fn a_huge_page_is_read_in_pieces_if_it_can_be_and_else_refused_by_name() {
    let texts = StringViewArray::from_iter_values((0..18).map(|row| row.to_string() + &"x".repeat(1 << 20)));
    let batch = batch_of(Arc::new(texts));
    let read = |encoding| {
        let properties = WriterProperties::builder().set_dictionary_enabled(false).set_encoding(encoding);
        let properties = properties.set_data_page_size_limit(usize::MAX).build();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
        writer.write(&batch).unwrap();
        let (file, sizes) = (
            Bytes::from(writer.into_inner().unwrap()),
            Sizes { batch_rows: 1, whole_page: 0, largest_page: 0, text_bytes: 1 },
        );
        let footer = footer(&file, batch.schema()).unwrap();
        RowGroupReader::new(file, &footer, (0, 17..18), &[(0, false)], sizes)?.next().unwrap()
    };
    let last = read(Encoding::PLAIN).unwrap();
    assert!(last.columns() == batch.slice(17, 1).columns() && last.get_array_memory_size() < 2 << 20);
    let error = read(Encoding::DELTA_LENGTH_BYTE_ARRAY).unwrap_err().to_string();
    assert!(error.contains("a page of 19 MiB is too large for --memory"), "{error}");
}

#[test]
fn a_run_of_long_values_comes_in_short_batches_with_the_other_columns_in_step() {
    let text = |row: usize| (row % 5 != 1).then(|| "x".repeat(if (300..400).contains(&row) { 10_000 } else { 1 }));
    let small = cast(&Int64Array::from_iter_values(0..1000), &DataType::Int16).unwrap();
    let texts = Arc::new(StringViewArray::from_iter((0..1000).map(text)));
    let whole = RecordBatch::try_from_iter([("small", small), ("text", texts)]).unwrap();
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), whole.schema(), Some(properties)).unwrap();
    writer.write(&whole).unwrap();
    let file = Bytes::from(writer.into_inner().unwrap());
    let (footer, sizes) =
        (footer(&file, whole.schema()).unwrap(), Sizes { whole_page: 0, text_bytes: 50_000, ..256.into() });
    let mut start = 350;
    for batch in RowGroupReader::new(file, &footer, (0, start..1000), &[(0, false), (1, false)], sizes).unwrap() {
        let batch = batch.unwrap();
        assert!(batch.column(1).get_buffer_memory_size() < 70_000);
        assert_eq!(batch.columns(), whole.slice(start, batch.num_rows()).columns());
        start += batch.num_rows();
    }
    assert_eq!(start, 1000);
}

#[test]
fn values_that_look_like_the_header_of_a_huge_page_are_read() {
    let value = i64::from_le_bytes([0x15, 0, 0x15, 0xff, 0xff, 0xff, 0xff, 0x07]);
    let (batch, mut random) = (batch_of(Arc::new(Int64Array::from(vec![value; 10]))), Rng::with_seed(1));
    let read = read_here(written_here(&batch, Purpose::Spill, &mut random).into(), &batch, 3, &mut random).unwrap();
    assert_eq!(&read, &batch.column(0).slice(3, 7));
}
