//! Parquet and Arrow, read through whole jobs.

use std::sync::Arc;

use arrow::array::types::{Int8Type, Int32Type};
use arrow::array::*;
use arrow::datatypes::{DataType, Field};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use millrun_engine::{Comparison, Constraint, Demand, Packet, Rest, TEXT, Usage, counter};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::file::properties::WriterProperties;

use super::super::Input;
use super::super::testing::{Folder, collect, context, demand, read, rows};

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

/// `batch` as a file with this extension, in row groups or record batches of `group_rows`.
pub(in super::super) fn stored(batch: &RecordBatch, extension: &str, group_rows: usize) -> Vec<u8> {
    let total = batch.num_rows();
    let groups = (0..total).step_by(group_rows).map(|start| batch.slice(start, group_rows.min(total - start)));
    let (mut bytes, schema) = (Vec::new(), batch.schema());
    match extension {
        "parquet" => {
            let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows)).build();
            let mut writer = ArrowWriter::try_new(&mut bytes, schema, Some(properties)).unwrap();
            writer.write(batch).unwrap();
            writer.close().unwrap();
        }
        "arrows" => {
            let mut writer = StreamWriter::try_new(&mut bytes, &schema).unwrap();
            groups.for_each(|group| writer.write(&group).unwrap());
            writer.finish().unwrap();
        }
        "arrow" | "feather" => {
            let packing = (extension == "feather").then_some(CompressionType::LZ4_FRAME);
            let options = IpcWriteOptions::default().try_with_compression(packing).unwrap();
            let mut writer = FileWriter::try_new_with_options(&mut bytes, &schema, options).unwrap();
            groups.for_each(|group| writer.write(&group).unwrap());
            writer.finish().unwrap();
        }
        packed => return zstd::encode_all(&stored(batch, &packed.replace(".zst", ""), group_rows)[..], 1).unwrap(),
    }
    bytes
}

fn varied(rows: i32) -> RecordBatch {
    let text = |row: i32| (row % 5 != 0).then(|| "text ".repeat(row as usize % 4));
    let list = (0..rows).map(|row| (row % 3 != 0).then(|| vec![Some(row); row as usize % 4]));
    let inner = Arc::new(LargeStringArray::from_iter((0..rows).map(text))) as ArrayRef;
    let labels = (0..rows).map(|row| ["x", "y"][row as usize % 2]);
    batch([
        ("view", Arc::new(StringViewArray::from_iter((0..rows).map(text)))),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(list))),
        ("n", Arc::new(Int32Array::from_iter_values(0..rows))),
        ("nested", Arc::new(StructArray::try_from(vec![("inner", inner)]).unwrap())),
        ("label", Arc::new(DictionaryArray::<Int8Type>::from_iter(labels))),
        ("bytes", Arc::new(BinaryArray::from_iter((0..rows).map(text)))),
        ("text", Arc::new(StringArray::from_iter((0..rows).map(text)))),
    ])
}

#[test]
fn long_text_that_repeats_comes_in_pieces_that_stay_small_when_copied() {
    let long = "x".repeat(10_000);
    let coded: ArrayRef = Arc::new(DictionaryArray::<Int8Type>::from_iter([&*long; 1000]));
    for text in [arrow::compute::cast(&coded, &TEXT).unwrap(), coded] {
        let whole = batch([("n", Arc::new(Int32Array::from_iter_values(0..1000))), ("text", text)]);
        let pieces = Vec::from_iter(super::pieces(whole.clone(), 1 << 20));
        assert!(pieces.iter().all(|piece| (25..=104).contains(&piece.num_rows())));
        assert_eq!(arrow::compute::concat_batches(whole.schema_ref(), &pieces).unwrap().column(0), whole.column(0));
    }
}

#[test]
fn any_columns_read_the_same_in_every_form() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..40 {
        let whole = varied(random.i32(0..200));
        let extension = random.choice(["parquet", "arrow", "arrows", "feather", "parquet.zst", "arrows.zst"]).unwrap();
        let bytes = stored(&whole, extension, random.usize(10..100));
        let folder = Folder::with(&[(&format!("a.{extension}"), &bytes)]);
        let mut columns: Vec<usize> = (0..whole.num_columns()).filter(|_| random.bool()).collect();
        random.shuffle(&mut columns);
        let expected = whole.project(&columns).unwrap();
        let mut demand = demand(&[]);
        for field in expected.schema().fields() {
            demand.add(&field.name().to_uppercase(), random.choice([Usage::Key, Usage::Any]).unwrap());
        }
        let context = context(random.usize(1..4), random.choice([None, Some(1), Some(500)]).unwrap());
        assert_eq!(read(&Input::new(folder.path("")), &demand, &context).unwrap(), rows(&[Packet::new(expected)]));
        assert_eq!(context.counter(counter::INPUT_ROWS).get(), whole.num_rows() as u64);
        assert_eq!(context.counter(counter::INPUT_BYTES).get(), bytes.len() as u64);
    }
}

#[test]
fn text_is_views_but_a_key_keeps_one_dictionary() {
    let folder = Folder::with(&[("a.parquet", stored(&varied(100), "parquet", 100))]);
    let (context, demand) = (context(1, Some(500)), demand(&[("text", Usage::Key), ("label", Usage::Any)]));
    let packets = collect(&mut Input::new(folder.path("")).open(&context).unwrap(), &demand, &context).unwrap();
    let dictionary = |index: usize| packets[index].batch.column(0).as_dictionary::<Int32Type>().values().to_data();
    assert!(dictionary(0).ptr_eq(&dictionary(1)) && *dictionary(0).data_type() == TEXT);
    assert_eq!(packets[0].batch.column(1).data_type(), &TEXT);
}

#[test]
fn a_large_row_group_is_shared_among_the_lanes() {
    let numbers = batch([("n", Arc::new(Int32Array::from_iter_values(0..600_001)))]);
    let folder = Folder::with(&[("a.parquet", stored(&numbers, "parquet", 1 << 20))]);
    let (context, demand) = (context(2, None), demand(&[("n", Usage::Number)]));
    let packets = collect(&mut Input::new(folder.path("")).open(&context).unwrap(), &demand, &context).unwrap();
    assert_eq!(packets.last().unwrap().sequence, 1);
    let read = packets.iter().flat_map(|packet| packet.batch.column(0).as_primitive::<Int32Type>().values());
    assert!(read.copied().eq(0..600_001));
}

#[test]
fn row_groups_that_a_filter_rules_out_are_skipped() {
    let folder = Folder::with(&[("a.parquet", stored(&varied(30), "parquet", 10))]);
    let values = Arc::new(Int64Array::from(vec![3, 25]));
    let constraints = vec![Constraint { column: "N".into(), comparison: Comparison::Equal, values, sieve: None }];
    let demand = Demand { constraints, ..demand(&[("n", Usage::Number)]) };
    let expected: Vec<String> = (0..10).chain(20..30).map(|n| n.to_string()).collect();
    assert_eq!(read(&Input::new(folder.path("")), &demand, &context(2, None)).unwrap(), expected);
}

#[test]
fn files_are_matched_by_name_and_their_types_widen() {
    let nested = |name: &str| -> ArrayRef {
        let field = Arc::new(Field::new(name, DataType::Int8, false));
        Arc::new(StructArray::from(vec![(field, Arc::new(Int8Array::from(vec![7])) as ArrayRef)]))
    };
    let (one, day) = (Arc::new(Int32Array::from(vec![1])), Arc::new(Date32Array::from(vec![1])));
    let first = batch([("v", one.clone()), ("s", nested("a")), ("only", one.clone())]);
    let second = batch([("s", nested("b")), (" V", Arc::new(Float64Array::from(vec![1.5])))]);
    let folder = Folder::with(&[("1.parquet", stored(&first, "parquet", 9)), ("2.arrow", stored(&second, "arrow", 9))]);
    let (input, context) = (Input::new(folder.path("")), context(2, None));
    let all = Demand { rest: Rest::Typed, ..demand(&[]) };
    assert_eq!(read(&input, &all, &context).unwrap(), ["1.0|{a: 7, b: ~}|1", "1.5|{a: ~, b: 7}|~"]);
    assert!(read(&input, &demand(&[("olny", Usage::Any)]), &context).unwrap_err().to_string().contains("'only'"));

    folder.write("3.parquet", stored(&batch([("only", day)]), "parquet", 9));
    let error = read(&input, &all, &context).unwrap_err().to_string();
    assert!(error.contains("1.parquet") && error.contains("3.parquet") && error.contains("'only'"), "{error}");
    assert_eq!(read(&input, &demand(&[("v", Usage::Number)]), &context).unwrap(), ["1.0", "1.5", "~"]);
}

#[test]
fn a_cut_off_or_damaged_file_is_named() {
    let mut random = fastrand::Rng::with_seed(5);
    for extension in ["parquet", "arrow", "arrows"] {
        let (name, whole) = (format!("bad.{extension}"), stored(&varied(20), extension, 10));
        let read = |bytes: &[u8]| {
            let (folder, all) = (Folder::with(&[(&name, bytes)]), Demand { rest: Rest::Typed, ..demand(&[]) });
            let context = context(1, None);
            let packets =
                Input::new(folder.path("")).open(&context).and_then(|mut set| collect(&mut set, &all, &context));
            packets.err().inspect(|error| assert!(error.to_string().contains(&name), "{error}"))
        };
        for length in [0, 5, whole.len() / 2 + 1, whole.len() - 9] {
            assert!(read(&whole[..length]).is_some(), "{length} bytes of {name}");
        }
        for _ in 0..20 {
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] ^= 1 << random.u8(..8);
            read(&damaged);
        }
    }
}

#[test]
fn a_codec_in_the_name_may_be_that_of_the_pages() {
    let folder = Folder::with(&[("a.parquet.gz", stored(&varied(2), "parquet", 9))]);
    assert_eq!(
        read(&Input::new(folder.path("")), &demand(&[("n", Usage::Any)]), &context(1, None)).unwrap(),
        ["0", "1"]
    );
}

#[test]
fn months_of_an_interval_are_not_dropped_in_silence() {
    let (months, mut bytes) = (batch([("i", Arc::new(IntervalYearMonthArray::from(vec![0, 2])))]), Vec::new());
    let options = ArrowWriterOptions::new().with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(&mut bytes, months.schema(), options).unwrap();
    writer.write(&months).unwrap();
    writer.close().unwrap();
    let folder = Folder::with(&[("a.parquet", bytes)]);
    let error = read(&Input::new(folder.path("")), &demand(&[("i", Usage::Any)]), &context(1, None)).unwrap_err();
    assert!(error.to_string().contains("months"), "{error}");
}

#[test]
fn a_pipe_is_copied_first() {
    let (folder, bytes) = (Folder::with(&[("a", "")]), stored(&varied(2), "parquet", 9));
    let fifo = folder.fifo("pipe", move |mut pipe| std::io::Write::write_all(&mut pipe, &bytes).unwrap());
    assert_eq!(read(&Input::parquet(fifo), &demand(&[("n", Usage::Any)]), &context(2, None)).unwrap(), ["0", "1"]);
}
