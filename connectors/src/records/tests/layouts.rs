//! Separators, titles, headers, framing and malformed rows.

use millrun_engine::{Misfit, Spelling};

use super::*;

#[test]
fn a_table_reads_alike_in_all_its_forms() {
    let job = Job::csv(&[("city", Usage::Key), ("amount", Usage::Number)]);
    for input in [
        "city,amount\nRome,1.5\nOslo,2\n",
        "city,amount\r\nRome,1.5\r\nOslo,2",
        "city,amount\rRome,1.5\rOslo,2\r",
        "city,amount\r\nRome,1.5\n\n   \nOslo,2\r\r,\n,\n",
        "city\tamount\nRome\t1.5\nOslo\t2\n",
        "amount|note|city\n1.5|a,b|Rome\n2|c,d|Oslo\n",
        "city;amount\nRome;1,5\nOslo;2\n",
        "sep=:\ncity:amount\nRome:1.5\nOslo:2\n",
        "\"city\",\"amount\"\n\"Rome\",\"1.5\"\n\"\",\"\"\n\"Oslo\",\"2\"\n",
        "city, note, amount\nRome, \"a, b\", 1.5\nOslo, c, 2\n",
        "city ,amount \n Rome , 1.5 \nOslo,2\n",
        "city,amount,\nRome,1.5,\nOslo,2,\n",
        "city,amount\nRome,1.5,,\nOslo,2\n",
        ",city,amount\n0,Rome,1.5\n1,Oslo,2\n",
        "Sales\ncity,amount\nRome,1.5\nOslo,2\n",
        "Sales, 2024\n\ncity;amount\nRome;1,5\nOslo;2,0\n",
        "Sales report,\n,\ncity,amount\nRome,1.5\nOslo,2\n",
        "# Exported: today\n# By: a, b\ncity,amount\nRome,1.5\nOslo,2\n",
        "Details,,Values\ncity,note,amount\nRome,a,1.5\nOslo,b,2\n",
        "city,amount\nRome,1.5\ncity,amount\n\u{feff}city,amount\r\nOslo,2\n",
    ] {
        for step in [1, 7, 1000] {
            assert_eq!(
                job.clone().with(|job| job.step = step).read(input),
                "city|amount / Rome|1.5 / Oslo|2.0",
                "{input:?}"
            );
        }
    }
}

#[test]
fn no_data_is_taken_for_a_title_or_a_header() {
    for (input, expected) in [
        ("tags\na;b\nc;d\n", "tags / a;b / c;d"),
        ("a,b\na,b\nb,a\n", "a|b / a|b / b|a"),
        ("a,,c\nx,y,z\n", "a|column2|c / x|y|z"),
        ("a,A,a_1,\n1,2,3,4\n", "a|A_2|a_1|column4 / 1|2|3|4"),
        ("v\n1\n\n\"\"\n", "v / 1 / ∅ / "),
        ("Report\n\nv\n1\n2\n", "v / 1 / 2"),
        ("k,v\n5\" disk,\"Hi\" she said\n\"\",\n", "k|v / 5\" disk|\"Hi\" she said / |∅"),
        ("k,v\n", "k|v"),
        ("", ""),
    ] {
        assert_eq!(Job::spelled(Format::Csv).read(input), expected, "{input:?}");
    }
    assert_eq!(Job::spelled(Format::Tsv).read("name\nDoe,J\nRoe,R\n"), "name / Doe,J / Roe,R");
    let headless = Job::spelled(Format::Csv).with(|job| job.options.set_columns("a,b").unwrap());
    assert_eq!(headless.read("1,5;x\n2,5;y\n"), "a|b / 1,5|x / 2,5|y");
}

#[test]
fn bad_rows_are_named() {
    let job = Job::csv(&[("amount", Usage::Number)]);
    for (input, parts) in [
        (&b"k,amount\n\"a\nb\",1\na,oops\n"[..], &["in, line 4", "amount", "oops", "--null", "--bad-rows"][..]),
        (b"k,amount\n1,2,3\n4,5,6\n", &["line 2", "3 fields, not 2"]),
        (b"k,amount\na,1\nb\nc,1,1\n", &["line 3", "1 field, not 2"]),
        (b"amount\n1,5\n2,25\n", &["line 2", "2 fields"]),
        (b"k,amount\na,1\n\"b,2\nc,3\n", &["line 3", "never closed"]),
        (b"k,amount\n\"a,1\nb,2\n\"c\",3\n", &["line 2", "quote"]),
        (b"k,amount\na,1\nb,2\nTotal,3\n", &["line 4", "totals"]),
        (b"k,amount\na,\xe9\n", &["line 2", "\\xE9", "--encoding"]),
        (b"k,amuont\na,1\n", &["'amount'", "did you mean 'amuont'"]),
        (b"{\"amount\":1}\n", &["--format jsonl"]),
    ] {
        assert_mentions(&job.read(input), parts);
    }
    assert_eq!(job.read(b"k,amount\n\xe9,1\nTotal,5\n"), "amount / 1 / 5");
    let (good, bad) = job.sift(b"k,amount\r\na,x\r\nb,1\r\n\"c,2\r\nd,3\r\ne");
    assert_eq!(good, [["1"], ["3"]]);
    assert_eq!(bad, [(2, "a,x".into()), (4, "\"c,2".into()), (6, "e".into())]);
}

#[test]
fn a_live_input_is_laid_out_from_its_first_lines() {
    let start = |format, head: &str| {
        Layout::sniff(format, "in", head.as_bytes(), Head::Live, &Options::default())
            .unwrap()
            .map(|layout| layout.body_start())
    };
    for (head, expected) in [
        ("", None),
        ("k,v", None),
        ("k,v\r", None),
        ("k,v\n", Some(4)),
        ("v\n", None),
        ("v\n1\n", Some(2)),
        ("A\n\nk;v\n", Some(7)),
    ] {
        assert_eq!(start(Format::Csv, head), expected, "{head:?}");
    }
    assert_eq!((start(Format::Jsonl, "{"), start(Format::Jsonl, "{\"a")), (None, Some(0)));
}

#[test]
fn json_is_read_in_any_framing() {
    for input in [
        "{\"a\":1,\"b\":{\"c\":\"}\\\"\"}}\n\n{ \"B\" : {}, \"\\u0061\": 2 } \r\n",
        "[{\"a\":1,\"b\":{\"c\":\"}\\\"\"}},{\"a\":2}]",
        "[\n  {\n    \"a\": 1,\n    \"b.c\": \"}\\\"\"\n  },\n  {\"a\": 2, \"b\": null}\n]\n",
        "{\n \"a\": 1,\n \"b\": {\"c\": \"}\\\"\"}\n}\n{\n \"a\": 2\n}\n",
    ] {
        for step in [1, 1000] {
            let job = Job::json(&[("a", Usage::Number), ("b.c", Usage::Any)]).with(|job| job.step = step);
            assert_eq!(job.read(input), "a|b.c / 1|}\" / 2|∅", "{input:?}");
        }
    }
    assert_eq!(Job::spelled(Format::Jsonl).read("{\n \"a\": [\n  1,\n  \" \"\n ]\n}"), "a / [1,\" \"]");
    assert_mentions(&Job::json(&[]).read("[{\"a\":1},\n{\"a\":"), &["line 2", "cut off"]);
    assert_mentions(&Job::json(&[]).read(format!("{{\"a\":{}", "[".repeat(100_000))), &["nested more than"]);
}

#[test]
fn json_fields_may_come_late_and_differ_in_case() {
    let all = Job::spelled(Format::Jsonl).with(|job| job.step = 9);
    let input = "{\"a\":1}\n{\"A\":\"x\",\"b\":[2]}\n";
    assert_eq!(all.read(input), "a|b / 1|∅ / \"x\"|[2]");
    assert_mentions(&all.clone().with(|job| job.demand.misfit = Misfit::Reject).read(input), &["line 2", "'b'"]);
    assert_eq!(all.read("{\"e\":1}\n{\"e\":2,\"E\":3,\"e\":4}\n"), "e|E / 1|∅ / 4|3");
    assert_eq!(Job::json(&[("E", Usage::Any)]).read("{\"e\":2,\"E\":3}\n{\"e\":1}\n"), "E / 3 / ∅");

    let late = Job::json(&[("b", Usage::Number)]).with(|job| job.step = 9);
    assert_eq!(late.column("{\"a\":1}\n{\"b\":2.5}\n"), "Float64: ∅ 2.5");
    assert_eq!(
        late.clone().with(|job| job.demand.misfit = Misfit::Widen).column("{\"a\":1}\n{\"b\":2.5}\n"),
        "Float64: ∅ 2.5"
    );
    assert_mentions(&late.read("{\"a\":1}\n{\"b\":oops\n"), &["no column 'b'"]);
}

#[test]
fn spelled_columns_have_typed_twins_and_whole_records() {
    let job = Job::new(Format::Csv, Rest::Spelled { kinds: true }, &[("n", Usage::Number)])
        .with(|job| job.demand.records = true);
    let batches = job.batches(b"n,zip,ok\n1.10,007,TRUE\r\n.5,7,false").unwrap();
    assert_eq!(
        rows(&batches),
        [["1.10", "007", "true", "1.1", "1.10,007,TRUE"], ["0.5", "7", "false", "0.5", ".5,7,false"]]
    );
    let marks: Vec<_> = batches[0].schema_ref().fields().iter().map(|field| Spelling::of(field)).collect();
    assert_eq!(marks, [Some(Spelling::Scalar), None, None, Some(Spelling::Twin), None]);
}

#[test]
fn a_pattern_makes_columns_of_its_groups() {
    let job = Job::new(Format::Text, Rest::Typed, &[])
        .with(|job| job.options.set_pattern(r"^(?<ip>\S+) (GET|PUT) (?<status>\d+)(?<slow>!)?$").unwrap());
    assert_eq!(job.read("é GET 200\r\n\nb PUT 503!"), "ip|status|slow / é|200|∅ / b|503|!");
    assert_mentions(&job.read("a GET 200\nnoise\n"), &["line 2", "noise", "--pattern"]);
}

#[test]
fn files_folders_and_typed_siblings_share_a_shape() {
    let (job, mut evidence) = (Job::new(Format::Csv, Rest::Typed, &[]), Evidence::default());
    let files: [&[u8]; 2] = [b"k,v,w\nx,1,1\n", b"V,K\n2.5,y\n"];
    let layouts = files.map(|file| Layout::sniff(Format::Csv, "in", file, Head::Whole, &job.options).unwrap().unwrap());
    let body = |index: usize| &files[index][layouts[index].body_start()..];
    (0..2).for_each(|index| layouts[index].observe(body(index), &job.demand, &mut evidence).unwrap());
    evidence.add_field(&arrow::datatypes::Field::new("w", arrow::datatypes::DataType::Float32, true));
    evidence.add_text("year", Some("2024"));
    let shape = evidence.shape(&job.demand, &job.options).unwrap();
    let batches = [0, 1].map(|index| {
        let mut decoder = layouts[index].decoder(&shape).with_constants(&[("year".into(), Some("2024".into()))]);
        decoder
            .decode(body(index).into(), &Origin { name: "in".into(), input: index, offset: 0, line: 2 }, &job.rejects)
            .unwrap()
    });
    assert_eq!(rows(&batches), [["x", "1.0", "1.0", "2024"], ["y", "2.5", "∅", "2024"]]);
    assert!(batches[0].column(3).data_type().is_integer() && !shape.is_certain());
}
