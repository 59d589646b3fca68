//! Files as they are really saved, and what we write read back.

use crate::common::Scratch;

#[test]
fn a_spreadsheets_habits_do_not_change_the_answer() {
    let scratch = Scratch::new(&[
        ("plain.csv", "city,amount\nRome,1.5\nOslo,1200\nRome,2\n"),
        ("excel.CSV", "\u{feff}Sales report;\r\n;\r\n City ;AMOUNT\r\nRome;1,5\r\nOslo;1.200,00\r\n;\r\nRome;2"),
        ("mac.csv", "amount|city\r1.5|Rome\r\r1200|Oslo\r2|Rome\r"),
        ("quoted.tsv", "\"city\"\t\"amount\"\n\"Rome\"\t\"1.5\"\n\"Oslo\"\t\"1,200.00\"\n\"Rome\"\t\"2\"\n"),
        (
            "array.json",
            "[\n {\"city\": \"Rome\",\n  \"amount\": 1.5},\n {\"amount\": 12e2, \"city\": \"Oslo\"}, {\"city\": \"Rome\", \"amount\": 2}\n]\n",
        ),
        ("mixed/city=Rome/a.csv", "amount\n1.5\n"),
        ("mixed/city=Rome/b.jsonl", "{\"Amount\":2}\n"),
        ("mixed/city=Oslo/a.csv", "note,amount\n5\" disk,1200\n"),
        ("mixed/_temporary/a.csv", "amount\n9\n"),
    ]);
    scratch.write(
        "wide.csv",
        "\u{feff}city,amount\nRome,3.5\nOslo,1200\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    for input in ["plain.csv", "excel.CSV", "mac.csv", "quoted.tsv", "array.json", "mixed", "wide.csv"] {
        let script = format!("millrun aggregate {input} --by 'city as c' --agg 'sum(amount) as s' --order-by s");
        scratch.prints(&[(&script, "c,s|Rome,3.5|Oslo,1200.0")]);
    }
}

#[test]
fn what_is_ambiguous_or_cut_off_is_refused_with_its_cause() {
    let scratch = Scratch::new(&[
        ("n.csv", "v\n\"1,234\"\n"),
        ("d.csv", "day\n01/02/2026\n"),
        ("between.json", "[{\"a\":[1]},\n{\"a\":[2]}"),
        ("after.json", "[{\"a\":[1]},\n"),
    ]);
    scratch.refuses("millrun aggregate n.csv --agg 'sum(v)'", 1, &["1,234", "--decimal-comma"]);
    scratch.refuses("millrun aggregate d.csv --agg 'max(day)'", 1, &["01/02/2026", "strptime"]);
    scratch.refuses("millrun map between.json", 1, &["between.json", "cut off"]);
    scratch.refuses("millrun aggregate after.json --agg 'count(*)'", 1, &["after.json", "cut off"]);
    scratch.refuses("echo '{\"a\":1}' | millrun map -", 2, &["--format jsonl"]);
    scratch.refuses(
        "millrun map n.csv -o n.parquet; truncate -s -9 n.parquet; millrun map n.parquet",
        1,
        &["n.parquet"],
    );
    scratch.prints(&[
        ("millrun aggregate n.csv --agg 'sum(v) as s' --decimal-comma", "s|1.234"),
        ("millrun aggregate n.csv --agg 'sum(v) as s' --types v:float", "s|1234.0"),
        ("(echo '['; seq -f '{\"a\":%g},' 60000; echo '{}]') > b.json; millrun aggregate b.json --agg 'count(*) as n'", "n|60001"),
    ]);
}

#[test]
fn every_format_reads_back_what_it_was_given() {
    let rows = r#"{"s":"007","n":1,"x":0.1,"b":true,"t":"2026-01-13T09:30:00.250Z","d":"2026-01-13"}
{"s":null,"n":null,"x":null,"b":null,"t":null,"d":null}
{"s":"","n":-9223372036854775808,"x":1e300,"b":false,"t":"1969-12-31T23:59:59Z","d":"0001-01-01"}
{"s":" a,\"b\"\r\n\t;é ","n":2,"x":-0.0,"b":null,"t":null,"d":null}
"#;
    let scratch = Scratch::new(&[("in.jsonl", rows)]);
    let expected = scratch.ok("millrun map in.jsonl -o in.parquet; millrun map in.parquet --output-format jsonl");
    assert_eq!(expected.replace("e+300", "e300"), rows);
    for output in ["a.csv", "a.tsv.gz", "a.jsonl.zst", "a.csv.bz2", "a.arrow", "a.arrows", "a.parquet", "folder"] {
        let script = format!(
            "millrun map in.parquet -o {output}; millrun map {output} -o back.parquet --overwrite
             millrun map back.parquet --output-format jsonl"
        );
        assert_eq!(scratch.ok(&script), expected, "{output}");
    }
}

#[test]
fn a_row_of_nulls_is_not_lost_as_a_blank_one() {
    let scratch = Scratch::new(&[("t.jsonl", "{\"a\":\"x\",\"b\":1}\n{}\n{\"a\":\"\"}\n")]);
    let script =
        "millrun map t.jsonl -o t.csv; millrun aggregate t.csv --agg 'count(*) as n, count(a) as a, count(b) as b'";
    scratch.prints(&[(script, "n,a,b|3,2,1")]);
    scratch.refuses("millrun map t.jsonl", 0, &["only nulls", "-o FILE"]);
}

#[test]
fn partition_folders_read_back_and_are_skipped_by_filters() {
    let scratch = Scratch::new(&[("t.csv", "k,v\na/b,1\n,2\nnull,3\na/b,4\n")]);
    scratch.prints(&[
        ("millrun map t.csv -o out --partition-by k; ls out", "_SUCCESS|k=__HIVE_DEFAULT_PARTITION__|k=a%2Fb|k=null"),
        ("millrun sort out --by v", "v,k|1,a/b|2,|3,null|4,a/b"),
        ("echo junk > out/k=null/x.parquet; millrun map out --where \"k = 'a/b'\" --select v", "v|1|4"),
    ]);
}

#[test]
fn skipping_row_groups_loses_no_row() {
    let scratch = Scratch::new(&[("t.csv", "r,m,d,t\n0.1,0.10,2026-01-13,2026-01-13T09:30:00.5Z\n")]);
    scratch.ok("millrun map t.csv --select 'r::real as r, m::decimal(5,2) as m, d, t' -o t.parquet");
    let rows_read = |condition: &str| {
        let ran = scratch.run(&format!("millrun map t.parquet --where \"{condition}\" --stats"));
        (ran.stdout.lines().count() - 1, !ran.stderr.contains("\ninput rows: 0\n"))
    };
    for condition in [
        "r = 0.1 and r <= 0.1 and r >= 0.1 and r in (0.1, 7)",
        "m = 0.1 and m < 0.101 and m > 0.099 and m = 1e-1 and m <> 0 and m = '0.100'",
        "d = '2026-01-13' and d < timestamp '2026-01-13 00:00:01' and d >= '2026/1/13' and d = '2026-01-13 00:00'",
        "t > date '2026-01-13' and t > '2026-01-13 09:30' and t = '2026-01-13T10:30:00.5+01:00'",
    ] {
        assert_eq!(rows_read(condition), (1, true), "{condition}");
    }
    for condition in ["r < 0", "m > 0.1", "d > date '2026-01-13'", "t < '2025-01-01'"] {
        assert_eq!(rows_read(condition), (0, false), "{condition}");
    }
}

#[test]
fn the_few_rows_that_a_filter_leaves_reach_parquet_in_order() {
    Scratch::new(&[]).ok("(echo n; seq 600000) > all.csv; millrun map all.csv -o all.parquet
        millrun map all.parquet --where 'n % 997 = 0 or n between 100000 and 120000' -o some.parquet
        cmp <(millrun map some.parquet) <(awk 'NR == 1 || $1 % 997 == 0 || $1 >= 100000 && $1 <= 120000' all.csv)");
}

#[test]
fn output_is_replaced_only_when_asked_and_only_if_it_is_ours() {
    let scratch = Scratch::new(&[("t.csv", "k\n1\n2\n3\n4\n5\n6\n"), ("mine/notes.txt", "keep\n")]);
    let job = "millrun aggregate t.csv --by k --agg 'count(*) as n' -o out";
    scratch.prints(&[(&format!("{job} --reducers 2; head -qn1 out/part-r-0000[01].csv"), "k,n|k,n")]);
    scratch.refuses(job, 1, &["out", "--overwrite"]);
    scratch.prints(&[(&format!("{job} --overwrite; ls -A out"), "_SUCCESS|part-r-00000.csv")]);
    scratch.refuses("millrun map t.csv -o mine --overwrite", 1, &["notes.txt"]);
    scratch.prints(&[("seq 200000 > n.txt; millrun map n.txt 2> log | head -1; cat log", "1")]);
}

#[test]
fn a_first_row_of_data_is_not_taken_for_a_header() {
    let scratch = Scratch::new(&[("parts/1.csv", "k,v\na,1\n"), ("parts/2.csv", "b,2\nc,3\n")]);
    let count =
        |rows: &str| format!("printf '{}\\n' | millrun aggregate - --agg 'count(*) as n'", rows.replace('|', "\\n"));
    for rows in ["1,2,3|4,5,6", "5|6", "7,8", "Rome,1.5|Oslo,2", "2026-01-13,a|2026-01-14,b", "Rome,2020|Oslo,2021"] {
        scratch.refuses(&count(rows), 1, &["line 1", "row of data", "--columns", "--header"]);
    }
    scratch.refuses(&format!("{} --every 1h", count("1,2|3,4")), 1, &["row of data"]);
    scratch.refuses("millrun aggregate parts --agg 'sum(v)'", 1, &["2.csv, line 1", "'b,2'"]);
    for rows in ["2020,2021|1,2", "0,1,2|4,5,6", "name,1,2|a,5,6", "land,2026-01-13|Italy,5", "n,0.5|1,0.7"] {
        scratch.prints(&[(&count(rows), "n|1")]);
    }
    scratch.prints(&[
        (&format!("{} --header", count("5,10|1,2")), "n|1"),
        ("printf 'size,0.5,0.9\\nS,1,2\\n' | millrun map - --select size", "size|S"),
    ]);
}

#[test]
fn a_row_of_totals_is_noticed_beyond_the_sample() {
    let rows = format!("k,v\n{}", format!("{},2\n", "a".repeat(100)).repeat(4000));
    let scratch =
        Scratch::new(&[("sum.csv", &format!("{rows}Total,8000\n")), ("name.csv", &format!("{rows}Total,1\n"))]);
    scratch.refuses("millrun aggregate sum.csv --agg 'sum(v)'", 1, &["line 4002", "totals"]);
    scratch.prints(&[("millrun aggregate name.csv --agg 'sum(v) as s'", "s|8001")]);
}
