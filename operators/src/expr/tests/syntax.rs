//! Parsing, its limits, and what is read off the tree.

use millrun_engine::{Demand, Error, Usage};

use super::{evaluate, show, table};
use crate::expr::*;

#[test]
fn keywords_name_columns() {
    let words = "key value day time date user order end line count interval from select values left trim floor \
                 timestamp current_date desc position cast text with größe";
    for word in words.split(' ') {
        assert_eq!(parse(word).unwrap().as_column(), Some(word));
        for text in [format!("{word} - 1 > {word}"), format!("case when {word} is null then {word} else a.{word} end")]
        {
            assert_eq!(parse(&text).unwrap().to_string(), text);
        }
        assert_eq!(parse_order(&format!("{word} desc")).unwrap()[0].expr, Expr::column(word));
        assert_eq!(parse_named(&format!("x as {word}")).unwrap()[0].name, word);
        if !matches!(word, "select" | "with") {
            assert_eq!(parse(&format!("sum({word})")).unwrap().as_call().unwrap().arguments, [Expr::column(word)]);
            assert_eq!(parse(&format!("({word})")).unwrap(), Expr::column(word));
        }
    }
    assert_eq!(parse("\"unit price\" + `null`").unwrap().to_string(), "\"unit price\" + \"null\"");
}

#[test]
fn lists_have_names_and_orders() {
    let named = parse_named("COUNT(*), sum(v) as \"The total\", \"a b\", count(distinct x), (a+b)*2").unwrap();
    let names: Vec<_> = named.iter().map(|named| (named.name.as_str(), named.aliased)).collect();
    let expected = ["count(*)", "The total", "a b", "count(distinct x)", "(a + b) * 2"];
    assert_eq!(names, expected.map(|name| (name, name == "The total")));
    assert_eq!(named[0].expr.as_call(), Some(Call { name: "count", arguments: &[], distinct: false }));
    assert_eq!(parse_items("*, a").unwrap(), [Item::All, Item::One(Expr::column("a").into())]);
    let order = parse_order("a, b desc, c asc nulls first").unwrap();
    let options: Vec<_> = order.iter().map(|key| (key.options.descending, key.options.nulls_first)).collect();
    assert_eq!(options, [(false, false), (true, false), (false, true)]);
}

#[test]
fn mistakes_are_usage_errors_with_a_place() {
    for (text, part) in [("a b", "found b at character 3"), ("a +", "found the end"), ("'a", "character 1"), ("", "")] {
        let error = parse_named(text).unwrap_err();
        assert!(matches!(&error, Error::Usage(message) if message.contains(part)), "{error}");
    }
    assert!(!parse("a \x1b[2J").unwrap_err().to_string().contains('\x1b'));
}

#[test]
fn rewriting_replaces_from_the_top_and_ignores_case() {
    let target = parse("SUM(V)").unwrap();
    let rewritten =
        parse("sum(v) / (1 + v)").unwrap().rewrite(&mut |part| Ok((*part == target).then(|| Expr::column("s"))));
    assert_eq!(rewritten.unwrap().to_string(), "s / (1 + v)");
    assert_ne!(parse("'a'").unwrap(), parse("'A'").unwrap());
    let filtered = parse("count(*) filter (where v > 0)").unwrap();
    assert_eq!(filtered.to_string(), "count(case when v > 0 then 1 end)");
}

#[test]
fn literals_are_folded() {
    assert_eq!(show(&parse("-1 * 0.5").unwrap().as_literal().unwrap()), "-0.5");
    assert!(parse("a + 1").unwrap().as_literal().is_none());
}

#[test]
fn usage_follows_from_context() {
    for (text, whole, expected) in [
        ("a", Usage::Key, "Key"),
        ("coalesce(a, b)", Usage::Key, "Any Any"),
        ("coalesce(a, b)", Usage::Number, "Number Number"),
        ("coalesce(a, 0) = b", Usage::Any, "Number Number"),
        ("a * b + c > 0", Usage::Any, "Number Number Number"),
        ("a - b", Usage::Number, "Quantity Quantity"),
        ("a + 1", Usage::Any, "Quantity"),
        ("year(a + 1)", Usage::Any, "Time"),
        ("a - interval 1 day < b", Usage::Any, "Time Time"),
        ("a = '007' and b in ('x', '1') and c like 'x%'", Usage::Any, "Text Text Text"),
        ("a = '2026-01-13' or b < 'm' or c = d or e", Usage::Any, "Any Any Any Any Any"),
        ("a >= date '2026-01-13' and b between 1 and 2", Usage::Any, "Time Number"),
        ("a is not null and b::int > c::decimal", Usage::Any, "Presence Kept Text"),
        ("case when a then b else 'none' end", Usage::Key, "Any Text"),
        ("substr(a, b) || date_trunc('day', c)", Usage::Any, "Text Number Time"),
    ] {
        let mut demand = Demand::default();
        parse(text).unwrap().demand(whole, &mut demand);
        let usages: Vec<_> = demand.columns.iter().map(|(_, usage)| format!("{usage:?}")).collect();
        assert_eq!(usages.join(" "), expected, "{text}");
    }
}

#[test]
fn constraints_come_from_conjuncts_only() {
    let text =
        "1 < a and (b in (1, 2.5, null) and c between 'a' and x) and (d = 1 or e = 1) and f not in (1) and g = h";
    let constraints = parse(text).unwrap().constraints();
    let shown: Vec<_> =
        constraints.iter().map(|c| format!("{} {:?} {}", c.column, c.comparison, show(&c.values))).collect();
    assert_eq!(shown, ["a Greater 1", "b Equal 1.0|2.5", "c GreaterOrEqual a"]);
}

#[test]
fn long_chains_work_and_deep_nesting_is_refused() {
    let check = || {
        let numbers = || (1..=10_000).map(|n| n.to_string());
        let chain = numbers().map(|n| format!("i = {n}")).collect::<Vec<_>>().join(" or ");
        for text in [chain, format!("i in ({})", numbers().collect::<Vec<_>>().join(", "))] {
            assert_eq!(show(&evaluate(&text, &table()).unwrap()), "true|false|false|null");
        }
        let forms = [
            ("(", ")"),
            ("", " + m"),
            ("abs(", ")"),
            ("- ", ""),
            ("case when b then ", " end"),
            ("", "::int"),
            ("trim(", ")"),
        ];
        for (before, after) in forms {
            let nested = |depth: usize| format!("{}i{}", before.repeat(depth), after.repeat(depth));
            let deepest = parse(&nested(MAX_DEPTH - 2)).unwrap();
            deepest.demand(Usage::Any, &mut Demand::default());
            assert_eq!(deepest.rewrite(&mut |_| Ok(None)).unwrap(), deepest);
            deepest.bind(table().schema_ref()).unwrap().evaluate(&table()).unwrap();
            for depth in [MAX_DEPTH + 1, MAX_TOKENS / 5 - 1] {
                assert!(parse(&nested(depth)).unwrap_err().to_string().contains("levels deep"), "{before}{after}");
            }
        }
        assert!(parse(&format!("a{}", "+a".repeat(MAX_TOKENS / 2 - 1))).is_err());
        assert!(parse(&"a+".repeat(MAX_TOKENS)).unwrap_err().to_string().contains("tokens"));
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(check).unwrap().join().unwrap();
}
