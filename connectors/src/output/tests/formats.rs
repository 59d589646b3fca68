//! What is written is read back the same, by other libraries.

use std::io::Read;

use arrow::array::*;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, Schema};
use arrow::ipc::reader::{FileReader, StreamReader};
use millrun_engine::Spelling;

use super::*;

fn random_text(random: &mut fastrand::Rng) -> Option<String> {
    let alphabet = ['a', 'b', '7', ' ', ',', '\t', '"', '\n', '\r', '\\', '\0', 'é', '語'];
    let letters = random.usize(1..=alphabet.len());
    (random.u8(..10) > 0).then(|| (0..random.usize(..30)).map(|_| alphabet[random.usize(..letters)]).collect())
}

/// A job that sends `rows` in batches of any size, empty ones too.
fn in_slices(rows: &RecordBatch, random: &mut fastrand::Rng) -> Job {
    let (mut job, mut start) = (Job::like(rows), 0);
    while start < rows.num_rows() {
        let len = (random.usize(..rows.num_rows()) >> random.u32(2..12)).min(rows.num_rows() - start);
        job = job.send(0, &rows.slice(start, len));
        start += len;
    }
    job
}

#[test]
fn any_text_and_float_survives_csv_tsv_and_json() {
    let mut random = fastrand::Rng::with_seed(3);
    let texts: Vec<_> = (0..3000).map(|_| random_text(&mut random)).collect();
    let floats: Vec<_> = (0..3000).map(|_| f64::from_bits(random.u64(..0x7ff << 52))).collect();
    let rows = table([
        ("a,\"b", Arc::new(StringViewArray::from(texts.clone()))),
        ("f", Arc::new(Float64Array::from(floats.clone()))),
    ]);
    for (name, separator) in [("x.csv", b','), ("x.TSV", b'\t')] {
        let text = in_slices(&rows, &mut random).text(name);
        let mut reader = csv::ReaderBuilder::new().delimiter(separator).from_reader(text.as_bytes());
        assert_eq!(reader.headers().unwrap(), vec!["a,\"b", "f"]);
        let read: Vec<(String, f64)> =
            reader.records().map(Result::unwrap).map(|row| (row[0].into(), row[1].parse().unwrap())).collect();
        assert!(read.into_iter().eq(texts.iter().map(|text| text.clone().unwrap_or_default()).zip(floats.clone())));
    }
    let lines = in_slices(&rows, &mut random).text("x.jsonl");
    let objects = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert!(objects.map(|object| object["a,\"b"].as_str().map(String::from)).eq(texts));
}

#[test]
fn null_and_empty_text_differ_and_a_lone_field_misleads_no_reader() {
    let text: ArrayRef = Arc::new(StringViewArray::from(vec![None, Some(""), Some("a;b"), Some(" ")]));
    let both = table([("k", text.clone()), ("n", Arc::new(Int32Array::from_iter_values(0..4)))]);
    assert_eq!(Job::of(&both).text("x.csv"), "k,n\n,0\n\"\",1\na;b,2\n ,3\n");
    assert_eq!(Job::of(&table([("k", text)])).text("x.csv"), "k\n\n\"\"\n\"a;b\"\n\" \"\n");
}

/// Each column has a value and a null.
fn every_type() -> RecordBatch {
    let mut map = MapBuilder::new(None, Int32Builder::new(), StringViewBuilder::new());
    map.keys().append_value(1);
    map.values().append_value("x");
    map.append(true).and_then(|()| map.append(false)).unwrap();
    let lists = [Some(vec![Some(9)]), Some(vec![Some(1), None]), None];
    let list = ListArray::from_iter_primitive::<Int64Type, _, _>(lists).slice(1, 2);
    let day: ArrayRef = Arc::new(Date32Array::from(vec![Some(20_466), None]));
    let members = vec![Field::new("d", DataType::Date32, true)].into();
    let decimal = Decimal128Array::from(vec![Some(-150), None]).with_precision_and_scale(9, 2).unwrap();
    table([
        ("bool", Arc::new(BooleanArray::from(vec![Some(true), None]))),
        ("u64", Arc::new(UInt64Array::from(vec![Some(u64::MAX), None]))),
        ("f32", Arc::new(Float32Array::from(vec![Some(0.1), None]))),
        ("wide", cast(&decimal, &DataType::Decimal256(50, 2)).unwrap()),
        ("decimal", Arc::new(decimal)),
        ("zoned", Arc::new(TimestampSecondArray::from(vec![Some(60), None]).with_timezone("Asia/Tokyo"))),
        ("local", Arc::new(TimestampMicrosecondArray::from(vec![Some(1000), None]))),
        ("time", Arc::new(Time32MillisecondArray::from(vec![Some(1500), None]))),
        ("bytes", Arc::new(BinaryArray::from(vec![Some(&b"a\x01"[..]), None]))),
        ("key", Arc::new(DictionaryArray::<Int32Type>::from_iter([Some("k"), None]))),
        ("null", Arc::new(NullArray::new(2))),
        ("list", Arc::new(list)),
        ("map", Arc::new(map.finish())),
        ("struct", Arc::new(StructArray::new(members, vec![day.clone()], day.nulls().cloned()))),
    ])
}

#[test]
fn every_type_has_a_spelling() {
    let csv = concat!(
        "true,18446744073709551615,0.1,-1.50,-1.50,1970-01-01T00:01:00Z,1970-01-01T00:00:00.001,00:00:01.500,",
        r#"a\x01,k,,"[1,null]","{""1"":""x""}","{""d"":""2026-01-13""}""#,
    );
    let nulls = ["\"\""; 14].join(",");
    assert_eq!(Job::of(&every_type()).text("x.csv").split_once('\n').unwrap().1, format!("{csv}\n{nulls}\n"));
    let json = concat!(
        r#"{"bool":true,"u64":18446744073709551615,"f32":0.1,"wide":-1.50,"decimal":-1.50,"#,
        r#""zoned":"1970-01-01T00:01:00Z","local":"1970-01-01T00:00:00.001","time":"00:00:01.500","bytes":"a\\x01","#,
        r#""key":"k","null":null,"list":[1,null],"map":{"1":"x"},"struct":{"d":"2026-01-13"}}"#
    );
    let written = Job::of(&every_type()).text("x.jsonl");
    assert_eq!(written.lines().next().unwrap(), json);
    assert_eq!(written.lines().nth(1).unwrap().matches(":null").count(), 14);
    assert_eq!(Job::of(&every_type().project(&[8, 9]).unwrap()).text("x.txt"), "a\x01\tk\n\t\n");
}

#[test]
fn every_type_survives_parquet_and_arrow_as_a_plain_type() {
    let folder = tempfile::tempdir().unwrap();
    let written = |name| {
        Job::of(&every_type()).send(0, &every_type()).run(&Output::path(folder.path().join(name))).unwrap();
        fs::File::open(folder.path().join(name)).unwrap()
    };
    let joined = |batches: Vec<RecordBatch>| concat_batches(batches[0].schema_ref(), &batches).unwrap();
    written("x.parquet");
    let files = [
        read_parquet(folder.path().join("x.parquet")),
        joined(FileReader::try_new(written("x.arrow"), None).unwrap().map(Result::unwrap).collect()),
        joined(StreamReader::try_new(written("x.arrows"), None).unwrap().map(Result::unwrap).collect()),
    ];
    let expected = Job::of(&every_type()).send(0, &every_type()).text("x.jsonl");
    for read_back in files {
        let types = format!("{:?}", read_back.schema().fields());
        assert!(!types.contains("View") && !types.contains("Dictionary") && types.contains("Tokyo"), "{types}");
        assert_eq!(Job::of(&read_back).text("x.jsonl"), expected);
    }
}

#[test]
fn row_groups_from_all_lanes_make_one_file() {
    let mut random = fastrand::Rng::with_seed(4);
    let words: Vec<String> = (0..40_000).map(|_| (0..200).map(|_| random.alphanumeric()).collect()).collect();
    let rows = counts(&words.iter().map(String::as_str).zip(0..).collect::<Vec<_>>());
    for ordered in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let job = in_slices(&rows, &mut random).with(|results| (results.ordered, results.parts) = (ordered, 2));
        job.run(&Output::dir(folder.path()).format(Format::Parquet)).unwrap();
        let file = read_parquet(folder.path().join("part-r-00000.parquet"));
        let mut numbers = ints(&file, 1);
        let texts = file.column(0).as_string::<i32>();
        assert!(numbers.iter().zip(texts).all(|(&number, text)| text == Some(&words[number as usize])));
        if !ordered {
            numbers.sort_unstable();
        }
        assert_eq!(numbers, ints(&rows, 1));
        assert_eq!(read_parquet(folder.path().join("part-r-00001.parquet")), file.slice(0, 0));
    }
}

#[test]
fn spellings_are_kept_and_their_marks_are_not() {
    let text = |name| Field::new(name, DataType::Utf8View, true);
    let twin = Spelling::Twin.mark(Field::new("n", DataType::Int64, true));
    let schema = Schema::new(vec![Spelling::Scalar.mark(text("n")), Spelling::Json.mark(text("j")), twin]);
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringViewArray::from(vec!["1.10", "+7", "1E5"])),
        Arc::new(StringViewArray::from(vec![r#""\u00e9""#, "[1, 2]", "null"])),
        Arc::new(Int64Array::from(vec![1, 7, 0])),
    ];
    let rows = RecordBatch::try_new(Arc::new(schema), columns).unwrap();
    assert_eq!(Job::of(&rows).text("x.csv"), "n,j\n1.10,é\n+7,\"[1, 2]\"\n1E5,\n");
    let json = "{\"n\":1.10,\"j\":\"\\u00e9\"}\n{\"n\":7,\"j\":[1, 2]}\n{\"n\":1E5,\"j\":null}\n";
    assert_eq!(Job::of(&rows).text("x.jsonl"), json);

    let folder = tempfile::tempdir().unwrap();
    Job::of(&rows).run(&Output::path(folder.path().join("x.parquet"))).unwrap();
    let plain = ["n", "j"].map(|name| Arc::new(Field::new(name, DataType::Utf8, true)));
    assert_eq!(**read_parquet(folder.path().join("x.parquet")).schema().fields(), plain);
}

#[test]
fn a_widened_column_is_stored_only_if_nothing_is_lost() {
    let floats = |value: f64| table([("v", Arc::new(Float64Array::from(vec![value])))]);
    let job = |value| Job::of(&table([("v", Arc::new(Int64Array::from(vec![1])))])).send(0, &floats(value));
    assert_eq!(job(1.5).text("x.csv"), "v\n1\n1.5\n");
    let folder = tempfile::tempdir().unwrap();
    let output = Output::path(folder.path().join("x.parquet"));
    assert!(job(1.5).refusal(&output).contains("--types 'v:float'"));
    job(2.0).run(&output).unwrap();
    assert_eq!(ints(&read_parquet(folder.path().join("x.parquet")), 0), [1, 2]);
}

#[test]
fn compressed_files_are_valid_with_rows_or_without() {
    let folder = tempfile::tempdir().unwrap();
    let rows = counts(&[("a", 1)]);
    for extension in ["gz", "zst", "bz2"] {
        let unpacked = |job: Job, name: &str| {
            let path = folder.path().join(format!("{name}.{extension}"));
            job.run(&Output::path(&path)).unwrap();
            let file = fs::File::open(path).unwrap();
            assert!(file.metadata().unwrap().len() > 0);
            let reader: Box<dyn Read> = match extension {
                "gz" => Box::new(flate2::read::MultiGzDecoder::new(file)),
                "zst" => Box::new(zstd::Decoder::new(file).unwrap()),
                _ => Box::new(bzip2::read::MultiBzDecoder::new(file)),
            };
            std::io::read_to_string(reader).unwrap()
        };
        assert_eq!(unpacked(Job::of(&rows).send(0, &counts(&[("b", 2)])), "x.csv"), "word,n\na,1\nb,2\n");
        assert_eq!(unpacked(Job::like(&rows), "empty"), "");
    }
    assert!(Output::path("x.parquet.gz").check().is_err());
}
