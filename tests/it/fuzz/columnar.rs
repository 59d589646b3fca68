//! Parquet and Arrow files.

use std::cell::Cell;
use std::panic;
use std::sync::Arc;

use fastrand::Rng;
use millrun::arrow::array::{ArrayRef, Int64Array, ListArray, RecordBatch, StringArray};
use millrun::arrow::compute::cast;
use millrun::arrow::datatypes::DataType::*;
use millrun::arrow::datatypes::{Int32Type, TimeUnit};
use millrun::arrow::ipc::CompressionType;
use millrun::arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use millrun::{BoxError, Error, Input, Output, Packet, Pipeline, Result, Sink};
use millrun_parquet::{RowGroupReader, Sizes};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterVersion};

use super::mutate::{fuzz, mutate, pick};
use super::{Bytes, accepted, validate};
use crate::common::Scratch;

const ROWS: i64 = 40;

fn column(random: &mut Rng) -> ArrayRef {
    let has_nulls = random.bool();
    let numbers = Int64Array::from_iter((0..ROWS).map(|row| (!has_nulls || row % 5 > 0).then_some(row % 11)));
    let texts = StringArray::from_iter(numbers.iter().map(|number| Some("é!".repeat(number? as usize))));
    let lists = numbers.iter().map(|number| Some(vec![Some(1); number? as usize % 3]));
    let [time, coded] = [Timestamp(TimeUnit::Millisecond, None), Dictionary(Box::new(Int32), Box::new(Utf8))];
    match pick(random, &[Int8, Int64, Float64, Boolean, Decimal128(38, 2), time, Utf8, Utf8View, coded, Null]) {
        Null => Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)),
        text @ (Utf8 | Utf8View | Dictionary(..)) => cast(&texts, &text).unwrap(),
        other => cast(&numbers, &other).unwrap(),
    }
}

fn batch(random: &mut Rng) -> RecordBatch {
    RecordBatch::try_from_iter([("a", column(random)), ("b", column(random))]).unwrap()
}

fn parquet(batch: &RecordBatch, random: &mut Rng) -> Vec<u8> {
    let codecs = [Compression::UNCOMPRESSED, Compression::UNCOMPRESSED, Compression::SNAPPY, Compression::LZ4_RAW];
    let properties = WriterProperties::builder()
        .set_writer_version(pick(random, &[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_compression(pick(random, &codecs))
        .set_dictionary_enabled(random.bool())
        .set_write_batch_size(15)
        .set_data_page_row_count_limit(15);
    write(batch, properties.build())
}

fn write(batch: &RecordBatch, properties: WriterProperties) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn arrow(batch: &RecordBatch, random: &mut Rng) -> Vec<u8> {
    let codec = pick(random, &[None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)]);
    let options = IpcWriteOptions::default().try_with_compression(codec).unwrap();
    if random.bool() {
        let mut writer = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
        writer.write(batch).and_then(|()| writer.into_inner()).unwrap()
    } else {
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
        writer.write(batch).and_then(|()| writer.into_inner()).unwrap()
    }
}

/// Takes this many more rows. A few bytes may soundly stand for any number of them.
struct Validator(usize);

impl Sink for Validator {
    fn write(&mut self, packet: Packet) -> Result<()> {
        validate(&packet.batch);
        self.0 = self.0.checked_sub(packet.batch.num_rows()).ok_or(Error::OutputClosed)?;
        Ok(())
    }
}

fn reads_or_refuses(name: &str, store: fn(&RecordBatch, &mut Rng) -> Vec<u8>) {
    let scratch = Scratch::new(&[]);
    fuzz(
        150,
        |random| Bytes(mutate(store(&batch(random), random), random)),
        |bytes| {
            scratch.write(name, &bytes.0);
            let rows = || Pipeline::read(Input::new(scratch.path(name)));
            let outcome = rows().sink(Validator(10_000)).threads(1).memory(8 << 30).run();
            if accepted(outcome).is_some() {
                let counts = rows().filter("a is not null").key_by("a, b").aggregate(["count(*)"]);
                accepted(
                    counts.write(Output::file(scratch.path("out.csv")).overwrite()).threads(1).memory(1 << 30).run(),
                );
            }
        },
    );
}

#[test]
fn damaged_parquet_is_read_or_refused() {
    reads_or_refuses("in.parquet", parquet);
}

#[test]
fn damaged_arrow_is_read_or_refused() {
    reads_or_refuses("in.arrow", arrow);
}

fn read_pages(file: bytes::Bytes, skipped: usize) -> Result<(), BoxError> {
    let footer = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new())?;
    let reader = RowGroupReader::new(
        file,
        &footer,
        (0, skipped..ROWS as usize),
        &[(0, skipped.is_multiple_of(2))],
        Sizes { whole_page: if skipped.is_multiple_of(3) { 0 } else { usize::MAX }, ..16.into() },
    )?;
    reader.collect::<Result<Vec<_>, _>>()?.iter().for_each(validate);
    Ok(())
}

#[test]
fn damaged_pages_give_valid_arrays_or_errors() {
    let make = |random: &mut Rng| {
        let mut file = parquet(&RecordBatch::try_from_iter([("a", column(random))]).unwrap(), random);
        let footer = u32::from_le_bytes(*file[file.len() - 8..].first_chunk().unwrap()) as usize;
        let pages = 4..file.len() - 8 - footer;
        let damaged = mutate(&file[pages.clone()], random);
        file[pages].iter_mut().zip(damaged).for_each(|(byte, new)| *byte = new);
        (random.usize(..ROWS as usize) * random.usize(..2), Bytes(file))
    };
    // The `parquet` crate panics on some damage, which a job reports as such. Only panics of our own count here.
    thread_local!(static IS_THEIRS: Cell<bool> = const { Cell::new(false) });
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_in = |folder| panic.location().is_some_and(|place| place.file().contains(folder));
        // Only they call `Bytes::slice`.
        let is_slice = is_in("/bytes-") && panic.payload_as_str().is_some_and(|text| text.starts_with("range "));
        IS_THEIRS.set(is_in("/parquet-") || is_slice);
        report(panic);
    }));
    fuzz(1000, make, |(skipped, file)| match panic::catch_unwind(|| _ = read_pages(file.0.clone().into(), *skipped)) {
        Err(panic) if !IS_THEIRS.get() => panic::resume_unwind(panic),
        _ => {}
    });
}

#[test]
fn sizes_that_a_page_overstates_are_refused() {
    let scratch = Scratch::new(&[]);
    let texts = Arc::new(StringArray::from_iter_values((0..ROWS).map(|row| row.to_string()))) as ArrayRef;
    let small = cast(&texts, &Int8).unwrap();
    let plain = || WriterProperties::builder().set_dictionary_enabled(false);
    let delta = || plain().set_encoding(Encoding::DELTA_BYTE_ARRAY);
    // The unpacked size in a header; a dictionary's entries; the length of each list of deltas.
    for (column, properties, before, nth) in [
        (&texts, plain().set_compression(Compression::SNAPPY), &b"PAR1\x15\x00\x15"[..], 0),
        (&small, WriterProperties::builder(), b"\x4c\x15", 0),
        (&texts, delta(), b"\x80\x01\x04", 0),
        (&texts, delta(), b"\x80\x01\x04", 1),
    ] {
        let mut file = write(&RecordBatch::try_from_iter([("a", column.clone())]).unwrap(), properties.build());
        let at = memchr::memmem::find_iter(&file, before).nth(nth).unwrap() + before.len();
        let length = 1 + file[at..].iter().position(|&byte| byte < 0x80).unwrap();
        file.splice(at..at + length, *b"\xfe\xff\xff\xff\x0f");
        scratch.write("in.parquet", file);
        scratch.refuses("millrun map in.parquet", 1, &["in.parquet", "than it can hold"]);
    }
}

#[test]
fn rows_are_not_skipped_without_end_where_their_levels_run_out() {
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>((0..ROWS).map(|_| Some([Some(1)])));
    let batch = RecordBatch::try_from_iter([("a", Arc::new(lists) as ArrayRef)]).unwrap();
    let mut file = write(&batch, WriterProperties::builder().set_dictionary_enabled(false).build());
    // Two bytes of repetition levels: one run of as many zeros as there are rows.
    let run = memchr::memmem::find(&file, &[2, 0, 0, 0, 2 * ROWS as u8, 0]).unwrap() + 4;
    file[run] = 2;
    assert!(read_pages(file.into(), 30).unwrap_err().to_string().contains("than it can hold"));
}
