//! `aggregate`, `map` and `schema`: what they compute, and how a column's use decides how it is read.

use crate::common::Scratch;

const SALES: &str = "city,item,qty,price,day
Rome,tea,2,1.5,2026-01-05
Oslo,tea,1,4.0,2026-01-06
Rome,jam,5,2.5,2026-02-01
,jam,,8.0,
Rome,tea,3,0.5,2026-01-07
";

#[test]
fn every_aggregate_follows_sqls_rules() {
    let scratch = Scratch::new(&[("s.csv", SALES)]);
    for (aggregates, expected) in [
        (
            "count(*), count(qty), count(distinct item), approx_count_distinct(item)",
            "Oslo,1,1,1,1|Rome,3,3,2,2|,1,0,1,1",
        ),
        (
            "sum(qty), avg(price), min(day), max(item)",
            "Oslo,1,4.0,2026-01-06,tea|Rome,10,1.5,2026-01-05,tea|,,8.0,,jam",
        ),
        ("variance(price), stddev(price), round(corr(price, -price), 6)", "Oslo,,,NaN|Rome,1.0,1.0,-1.0|,,,NaN"),
        ("median(qty), quantile(price, 0.25)", "Oslo,1.0,4.0|Rome,3.0,1.0|,,8.0"),
        ("arg_min(day, price), arg_max(item, qty)", "Oslo,2026-01-06,tea|Rome,2026-01-07,jam|,,"),
        ("max(qty, 2), min(qty, 1)", "Oslo,[1],[1]|Rome,\"[5,3]\",[2]|,,"),
        ("arg_max(qty, price) filter (where qty < 5), count(*) filter (where qty > 2)", "Oslo,1,0|Rome,2,2|,,0"),
        ("median(day)", "Oslo,2026-01-06T00:00:00|Rome,2026-01-07T00:00:00|,"),
    ] {
        let script = format!("millrun aggregate s.csv --by city --order-by city --agg '{aggregates}' | tail -n +2");
        scratch.prints(&[(&script, expected)]);
    }
}

#[test]
fn groups_are_filtered_ordered_and_cut() {
    let scratch = Scratch::new(&[("s.csv", SALES), ("z.csv", "x\n0.0\n-0.0\nNaN\nnan\n")]);
    scratch.prints(&[
        ("millrun aggregate s.csv --by item --agg 'sum(qty) as qty' --having 'max(price) < 5'", "item,qty|tea,6"),
        (
            "millrun aggregate s.csv --by 'month(day) as m, item' --agg 'count(*) as n' --order-by 'n desc, 1' --limit 2",
            "m,item,n|1,tea,3|2,jam,1",
        ),
        ("millrun aggregate s.csv --where 'qty > 9' --agg 'count(*) as n, max(qty) as q'", "n,q|0,"),
        ("millrun map s.csv --select 'price::int as p'", "p|2|4|2|8|0"),
        ("millrun aggregate z.csv --by x --agg 'count(*) as n' --order-by x", "x,n|0.0,2|NaN,2"),
        ("millrun schema s.csv --rows 0 | tr -s ' ' | head -5", "city text|item text|qty int|price float|day date"),
    ]);
    scratch.refuses("millrun aggregate s.csv --by city --agg qty", 2, &["qty", "--by"]);
    scratch.refuses("millrun aggregate s.csv --by 1 --agg 'count(*)'", 2, &["--by 1", "name"]);
    scratch.refuses("millrun aggregate s.csv --agg 'sum(prise)'", 2, &["prise", "did you mean 'price'"]);
}

#[test]
fn a_column_with_several_uses_is_read_right_for_each() {
    let codes = "zip,v\n007,1.10\n7,2\n010,1.1\n";
    let scratch = Scratch::new(&[("c.csv", codes), ("names.csv", "zip,name\n007,Bond\n7,Seven\n")]);
    scratch.ok("millrun map c.csv -o parts --partition-by zip --output-format parquet; (echo zip; seq 99999; echo 007) > late.csv");
    scratch.prints(&[
        ("millrun aggregate c.csv --by zip --agg 'sum(zip) as s' --order-by zip", "zip,s|007,7|010,10|7,7"),
        ("millrun aggregate late.csv --by zip --where 'zip = 7' --agg 'count(*) as n' --order-by 1", "zip,n|007,1|7,1"),
        ("millrun aggregate parts --by zip --where 'zip < 8' --agg 'sum(zip) as s' --order-by 1", "zip,s|007,7|7,7"),
        ("millrun aggregate c.csv --by v --where \"v like '%0'\" --agg 'count(*) as n'", "v,n|1.1,1"),
        ("millrun map c.csv --select \"zip + 1 as a, zip || '!' as b\"", "a,b|8,007!|8,7!|11,010!"),
        ("millrun map c.csv --where \"zip > 0 and zip = '007'\"", "zip,v|007,1.10"),
        ("millrun map parts --where \"zip > 0 and zip <> '7'\" --select zip", "zip|007|010"),
        ("millrun map c.csv --where 'zip > 8' -o a.parquet; millrun map a.parquet", "zip,v|010,1.1"),
        ("millrun sort c.csv --by '-zip' --limit 2 -o b.parquet; millrun map b.parquet", "zip,v|010,1.1|007,1.1"),
        ("millrun map c.csv --lookup names.csv --on zip --where 'zip = 7' --select name", "name|Bond|Seven"),
    ]);
}

#[test]
fn keys_that_differ_stay_apart() {
    let scratch = Scratch::new(&[
        ("spaces.csv", "k,v\na,1\na ,1\n a,1\n"),
        ("aligned.csv", "k , v\na , 1\na, 1\n"),
        ("ids.csv", "k\n12345678901234567890\n12345678901234567891\n"),
        ("accents.csv", "k\n\u{e9}\ne\u{301}\n"),
    ]);
    let groups = |file, aggregate| format!("millrun aggregate {file} --by k --agg '{aggregate} as n' --order-by k");
    scratch.prints(&[
        (&groups("spaces.csv", "count(*)"), "k,n| a,1|a,1|a ,1"),
        (&groups("aligned.csv", "count(*)"), "k,n|a,2"),
        (&groups("ids.csv", "count(*)"), "k,n|12345678901234567890,1|12345678901234567891,1"),
        (&groups("accents.csv", "count(*)"), "k,n|\u{e9},2"),
        (&groups("accents.csv", "count(k)"), "k,n|\u{e9},2"),
    ]);
}

#[test]
fn a_difference_is_of_numbers_or_of_times() {
    let trips = "start,end,none\n2026-01-01 10:00,2026-01-02 11:30,\n2026-01-01 10:00:01,2026-01-01 10:00:00.5,\n";
    let scratch = Scratch::new(&[("s.csv", SALES), ("t.csv", trips), ("n.csv", "a,b\n5,2\nn/a,1\n9,1\n")]);
    scratch.refuses("millrun map n.csv --select 'a - b'", 1, &["n.csv", "line 3", "'a'", "n/a", "--null"]);
    scratch.prints(&[
        ("millrun aggregate n.csv --agg 'sum(a - b) as s' --bad-rows bad.csv; grep -c n/a bad.csv", "s|11|1"),
        ("millrun map s.csv --where 'qty = 5' --select 'day + 30 as due'", "due|2026-03-03"),
        ("millrun map t.csv --select 'end - start as d, end - none as e'", "d,e|1 day 01:30:00,|-00:00:00.5,"),
        (
            "millrun aggregate t.csv --agg 'avg(end - start) as a, avg(none) as b, median(none) as c'",
            "a,b,c|12:44:59.75,,",
        ),
        (
            "millrun map t.csv --select 'end - start as d' -o d.parquet; millrun map d.parquet",
            "d|1 day 01:30:00|-00:00:00.5",
        ),
    ]);
}

#[test]
fn a_type_that_widens_late_gives_the_right_answer_for_any_output() {
    let scratch = Scratch::new(&[]);
    scratch.ok("(echo v; seq 150000; echo 0.5) > v.csv; (echo v; seq 150000; echo x) > x.csv");
    scratch.prints(&[
        ("millrun aggregate - --agg 'sum(v) as s' < <(cat v.csv)", "s|11250075000.5"),
        ("millrun map v.csv --where 'v < 2'", "v|1|0.5"),
        ("millrun map v.csv -o v.parquet; millrun aggregate v.parquet --agg 'min(v) as m'", "m|0.5"),
        ("millrun map x.csv --where 'v < 2' --bad-rows bad.csv -o x.arrow; millrun schema x.arrow", "v  int||v|1"),
        ("wc -l < bad.csv", "2"),
    ]);
}

#[test]
fn a_word_for_null_does_not_make_numbers_sort_as_text() {
    let scratch = Scratch::new(&[("n.csv", "v,day\n9,01/02/2026\nNA,01/02/2026\n10,\n")]);
    scratch.refuses("millrun aggregate n.csv --agg 'max(v)'", 1, &["line 3", "NA", "--null"]);
    scratch.prints(&[
        ("millrun sort n.csv --by v --null NA | cut -d, -f1", "v|9|10|"),
        ("millrun aggregate n.csv --agg 'count(distinct v) as v, count(distinct day) as d'", "v,d|3,1"),
        ("millrun map n.csv --select 'day, v' -o n.parquet; millrun map n.parquet | tail -2", "01/02/2026,NA|,10"),
        ("(echo v; seq 99999; echo NA; seq 99999; echo x) > w.csv; millrun aggregate w.csv --agg 'max(v) as m'", "m|x"),
    ]);
}

#[test]
fn a_row_on_which_an_expression_fails_is_a_bad_row() {
    let rows = "id,day\n\n1,20260113\n9223372036854775807,never\n3,20260111\n";
    let (scratch, day) = (Scratch::new(&[("t.csv", rows)]), "\"strptime(day, '%Y%m%d')\"");
    scratch.refuses(
        "millrun map t.csv --where 'id > 1' --select 'day::int'",
        1,
        &["t.csv, line 4", "never", "--bad-rows"],
    );
    scratch.refuses("millrun map t.csv --select 'id + 1'", 1, &["t.csv", "out of range", "--bad-rows"]);
    scratch.prints(&[
        (&format!("millrun sort t.csv --by {day} --bad-rows bad.csv"), "id,day|3,20260111|1,20260113"),
        (
            "millrun aggregate t.csv --agg 'sum(id * 2)' --bad-rows bad.csv --stats 2>&1 | grep -E '^(8|input rows|bad)'",
            "8|input rows: 3|bad rows: 1",
        ),
        ("millrun aggregate bad.csv --by 'line, record' --agg 'count(*) as n'", "line,record,n|4,\"9223372036854775807,never\",2"),
    ]);
}

#[test]
fn standard_output_gets_the_types_that_a_file_would() {
    let scratch = Scratch::new(&[("t.csv", "until,price\n9999-12-31 23:59:59,1.25\n")]);
    let script = "millrun map t.csv --types price:decimal --select 'year(until) as y, price * 2 as p'";
    scratch.prints(&[(script, "y,p|9999,2.50")]);
    scratch.refuses("millrun map t.csv -o t.jsonl; millrun map t.jsonl --select prise", 2, &["did you mean 'price'"]);
}

#[test]
fn parquet_that_is_sifted_or_left_as_codes_gives_what_csv_does() {
    let row = |n: usize| format!("{n},{},{}\n", ["Rome", "Oslo", ""][n % 3], ["tea", "jam"][n / 7 % 2]);
    let rows = String::from_iter(["n,city,item\n".to_string()].into_iter().chain((0..30_000).map(row)));
    let scratch = Scratch::new(&[("s.csv", &rows), ("t.csv", "n,kind,size\n5,a,1\n6,,2\n29999,b,3\n")]);
    scratch.ok("millrun map s.csv -o s.parquet");
    for query in [
        "map --where 'n in (3, 25001) and length(item) = 3'",
        "aggregate --where \"item = 'jam' and n > 20000\" --by 'upper(city) || item' --agg 'max(item)' --order-by 1",
        "aggregate --where 'n < 9' --lookup t.csv --on n --by 'kind, lower(city)' --agg 'sum(n)' --order-by 1,2",
    ] {
        assert_eq!(scratch.ok(&format!("millrun {query} s.parquet")), scratch.ok(&format!("millrun {query} s.csv")));
    }
    let last = "millrun map s.parquet --where 'n = 29999'";
    scratch.prints(&[(&format!("{last} --stats 2>&1 | grep '^input rows'"), "input rows: 30000")]);
    let failing = "millrun map s.parquet --where 'n = 29999 and item::int > 0' --bad-rows bad.jsonl > /dev/null";
    scratch.prints(&[(&format!("{failing}; millrun map bad.jsonl --select line"), "line|30000")]);
    let later = "millrun map s.parquet --where 'n = 29998' --select item::int --bad-rows later.jsonl > /dev/null";
    scratch.prints(&[(&format!("{later}; millrun map later.jsonl --select line"), "line|29999")]);
}

#[test]
fn a_lookup_is_a_left_join() {
    let towns = "name,country,qty\nRome,IT,1\nRome,US,2\nLima,PE,3\n";
    let scratch = Scratch::new(&[("s.csv", SALES), ("towns.csv", towns)]);
    scratch.prints(&[
        (
            "millrun aggregate s.csv --lookup towns.csv --on city=name --by country --agg 'sum(qty_1) as q' --order-by 1",
            "country,q|IT,3|US,6|,",
        ),
        ("millrun map s.csv --lookup towns.csv --on 'city=name,qty' --select country", "country|US||||"),
    ]);
    scratch.refuses("cat towns.csv | millrun map s.csv --lookup - --on city=name", 2, &["--lookup", "pipe"]);
    scratch.write("a.csv", "name,s\nRome,1\nRome,1\nRome,x\nLima,a longer text\n");
    let repeated = "millrun map a.csv --lookup towns.csv --on name --select s::int --bad-rows e.csv > /dev/null";
    let expected = "line,record|4,\"Rome,x\"|4,\"Rome,x\"|5,\"Lima,a longer text\"";
    scratch.prints(&[(&format!("{repeated}; millrun map e.csv --select line,record"), expected)]);
}

#[test]
fn bad_rows_are_named_or_set_aside_and_counted() {
    let log = "10.0.0.1 200\nrebooting\n10.0.0.2 503\n";
    let scratch = Scratch::new(&[("a.log", log), ("r.csv", "k,v,unused\na,1,\u{1}\nb,2\nc,x,\nd,4,\n")]);
    let errors = r"millrun map a.log --pattern '^(?<ip>\S+) (?<status>\d+)$' --where 'status >= 500'";
    scratch.refuses(errors, 1, &["a.log", "line 2", "rebooting", "--bad-rows"]);
    let sum = "millrun aggregate r.csv --agg 'sum(v) as s' --bad-rows bad.jsonl";
    scratch.prints(&[
        (&format!("{sum} --explain > /dev/null; ls"), "a.log|r.csv"),
        (&format!("{errors} --bad-rows missed.csv"), "ip,status|10.0.0.2,503"),
        (&format!("{sum} --stats 2>&1 | grep -E '^(5|input rows|bad rows)'"), "5|input rows: 4|bad rows: 2"),
        (&format!("{sum} --explain --overwrite > /dev/null; wc -l < bad.jsonl"), "2"),
        ("millrun map bad.jsonl --select 'line, record'", "line,record|3,\"b,2\"|4,\"c,x,\""),
    ]);
}
