//! The functions: their names, what they take and what they give.

mod choice;
mod letter_case;
mod like;
mod number;
mod pattern;
mod runs;
mod search;
mod text;
mod time;
mod time_format;

use arrow::datatypes::DataType;
use millrun_engine::{Comparison, TEXT};

use super::node::Node;
use super::rows::{Outcome, excerpt};
use super::tree::Expr;
use super::{arithmetic, types};
use Kind::*;
pub(super) use choice::case;
pub(super) use like::like;
pub(super) use text::concatenate;

/// What a function takes or gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Text,
    Int,
    Float,
    /// A number that keeps its type.
    Number,
    Time,
    Interval,
    /// One of several values with a common type.
    Alike,
    Any,
}

/// Stands for any number of arguments, of the kind of the last parameter.
const MANY: usize = usize::MAX;

pub(super) struct Function {
    /// The name and its synonyms, with spaces between them.
    names: &'static str,
    parameters: &'static [Kind],
    /// How many parameters may be left out, or [`MANY`].
    optional: usize,
    pub(super) gives: Kind,
    bind: fn(&str, Vec<Node>) -> Outcome<Node>,
}

const fn function(
    names: &'static str,
    parameters: &'static [Kind],
    optional: usize,
    gives: Kind,
    bind: fn(&str, Vec<Node>) -> Outcome<Node>,
) -> Function {
    Function { names, parameters, optional, gives, bind }
}

const PARTS: &str = "year quarter month day hour minute second millisecond microsecond week weekofyear dayofweek \
                     weekday isodow dayofmonth dayofyear isoyear yearweek decade century millennium epoch";

static FUNCTIONS: &[Function] = &[
    function("coalesce ifnull", &[Alike], MANY, Alike, |_, a| choice::coalesce(a)),
    function("if", &[Any, Alike, Alike], 0, Alike, |_, a| case(a)),
    function("nullif", &[Alike, Alike], 0, Alike, |_, a| choice::null_if(a)),
    function("greatest", &[Alike], MANY, Alike, |_, a| choice::extreme(a, Comparison::Greater)),
    function("least", &[Alike], MANY, Alike, |_, a| choice::extreme(a, Comparison::Less)),
    function("abs", &[Number], 0, Number, |_, a| number::abs(a)),
    function("round", &[Number, Int], 1, Number, |_, a| number::round(a)),
    function("floor", &[Number], 0, Number, |_, a| number::whole(a, number::Toward::Below)),
    function("ceil ceiling", &[Number], 0, Number, |_, a| number::whole(a, number::Toward::Above)),
    function("trunc", &[Number], 0, Number, |_, a| number::whole(a, number::Toward::Zero)),
    function("mod", &[Number, Number], 0, Number, |_, a| number::remainder(a)),
    function("sign", &[Float], 0, Number, |_, a| Ok(number::sign(a))),
    function("sqrt", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::sqrt))),
    function("cbrt", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::cbrt))),
    function("exp", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::exp))),
    function("ln", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::ln))),
    function("log2", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::log2))),
    function("log10", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::log10))),
    function("log", &[Float, Float], 1, Number, |_, a| Ok(number::log(a))),
    function("pow power", &[Float, Float], 0, Number, |_, a| Ok(number::binary(a, f64::powf))),
    function("sin", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::sin))),
    function("cos", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::cos))),
    function("tan", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::tan))),
    function("asin", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::asin))),
    function("acos", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::acos))),
    function("atan", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::atan))),
    function("atan2", &[Float, Float], 0, Number, |_, a| Ok(number::binary(a, f64::atan2))),
    function("radians", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::to_radians))),
    function("degrees", &[Float], 0, Number, |_, a| Ok(number::unary(a, f64::to_degrees))),
    function("pi", &[], 0, Number, |_, _| Node::number("3.141592653589793e0")),
    function("isnan", &[Float], 0, Any, |_, a| Ok(number::test(a, f64::is_nan))),
    function("isinf", &[Float], 0, Any, |_, a| Ok(number::test(a, f64::is_infinite))),
    function("isfinite", &[Float], 0, Any, |_, a| Ok(number::test(a, f64::is_finite))),
    function("lower lcase", &[Text], 0, Text, |_, a| Ok(letter_case::LOWER.bind(a))),
    function("upper ucase", &[Text], 0, Text, |_, a| Ok(letter_case::UPPER.bind(a))),
    function("trim ltrim rtrim", &[Text, Text], 1, Text, |name, a| Ok(text::trim(a, name != "rtrim", name != "ltrim"))),
    function("length len char_length", &[Text], 0, Number, |_, a| Ok(text::measure(a, text::characters))),
    function("strlen", &[Text], 0, Number, |_, a| Ok(text::measure(a, str::len))),
    function("substr substring", &[Text, Int, Int], 1, Text, |_, a| Ok(text::substring(a))),
    function("left right", &[Text, Int], 0, Text, |name, a| Ok(text::end(a, name == "left"))),
    function("lpad rpad", &[Text, Int, Text], 0, Text, |name, a| Ok(text::pad(a, name == "lpad"))),
    function("concat", &[Text], MANY, Text, |_, a| Ok(text::concat(a))),
    function("concat_ws", &[Text, Text], MANY, Text, |_, a| Ok(text::concat_with(a))),
    function("replace", &[Text, Text, Text], 0, Text, |_, a| Ok(text::replace(a))),
    function("split_part", &[Text, Text, Int], 0, Text, |_, a| Ok(text::split_part(a))),
    function("strpos instr", &[Text, Text], 0, Number, |_, a| Ok(text::position(a))),
    function("contains", &[Text, Text], 0, Any, |_, a| Ok(text::test(a, |text, part| text.contains(part)))),
    function("starts_with prefix", &[Text, Text], 0, Any, |_, a| {
        Ok(text::test(a, |text, part| text.starts_with(part)))
    }),
    function("ends_with suffix", &[Text, Text], 0, Any, |_, a| Ok(text::test(a, |text, part| text.ends_with(part)))),
    function("regexp_matches", &[Text, Text, Text], 1, Any, |_, a| pattern::matches(a, false)),
    function("regexp_full_match", &[Text, Text, Text], 1, Any, |_, a| pattern::matches(a, true)),
    function("regexp_extract", &[Text, Text, Int, Text], 2, Text, |_, a| pattern::extract(a)),
    function("regexp_replace", &[Text, Text, Text, Text], 1, Text, |_, a| pattern::replace(a)),
    function("strptime try_strptime", &[Text, Text], 0, Time, |name, a| time_format::parse(a, name != "strptime")),
    function("strftime", &[Time, Text], 0, Text, |_, a| time_format::format(a)),
    function("dayname", &[Time], 0, Text, |_, a| time_format::format_as(a, "%A")),
    function("monthname", &[Time], 0, Text, |_, a| time_format::format_as(a, "%B")),
    function("date_trunc datetrunc", &[Text, Time], 0, Time, |_, a| time::truncate(a)),
    function("date_part datepart", &[Text, Time], 0, Number, |_, a| time::date_part(a)),
    function(PARTS, &[Time], 0, Number, time::extract),
    function("date_diff datediff", &[Text, Time, Time], 0, Number, |_, a| time::difference(a)),
    function("date", &[Time], 0, Time, |_, mut a| a.remove(0).cast(&DataType::Date32)),
    function("make_date", &[Int, Int, Int], 0, Time, |_, a| Ok(time::make_date(a))),
    function("to_timestamp", &[Float], 0, Time, |_, a| Ok(time::from_seconds(a))),
    function("epoch_ms", &[Any], 0, Any, |_, a| time::epoch_millis(a)),
    function("timezone", &[Text, Time], 0, Time, |_, a| time::in_zone(a)),
];

pub(super) fn find(name: &str) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.names.split(' ').any(|known| known == name))
}

impl Function {
    pub(super) fn parameter(&self, index: usize) -> Kind {
        self.parameters.get(index).or(self.parameters.last()).copied().unwrap_or(Any)
    }

    /// The arguments that must have a common type.
    pub(super) fn alike<'a>(&self, arguments: &'a [Expr]) -> impl Iterator<Item = &'a Expr> {
        arguments.iter().enumerate().filter(|(index, _)| self.parameter(*index) == Alike).map(|(_, argument)| argument)
    }

    fn check_count(&self, name: &str, given: usize) -> Outcome<()> {
        let most = self.parameters.len();
        let expected = match self.optional {
            MANY if given < most => format!("at least {most}"),
            MANY => return Ok(()),
            optional if (most - optional..=most).contains(&given) => return Ok(()),
            0 => most.to_string(),
            optional => format!("{} to {most}", most - optional),
        };
        Err(format!("{name} takes {expected} argument{}, not {given}", if most == 1 { "" } else { "s" }))
    }
}

/// `node` as an argument of the given kind.
fn coerce(node: Node, kind: Kind) -> Outcome<Node> {
    match (kind, &node.data_type) {
        (Text, nested) if nested.is_nested() => Err(format!("a {} is not text without a cast", types::name(nested))),
        (Text, _) => node.cast(&TEXT),
        (Int, _) => arithmetic::number(node)?.cast(&DataType::Int64),
        (Float, _) => arithmetic::number(node)?.cast(&DataType::Float64),
        (Number, _) => arithmetic::number(node),
        (Time, DataType::Timestamp(..) | DataType::Interval(_) | DataType::Time64(_)) => Ok(node),
        (Time, _) => node.cast(&types::TIMESTAMP),
        _ => Ok(node),
    }
}

/// The text of an argument that has to be the same in every row.
fn setting<'a>(node: &'a Node, what: &str) -> Outcome<&'a str> {
    node.as_text().ok_or_else(|| format!("the {what} must be text in single quotes"))
}

fn no_such_function(name: &str) -> String {
    if crate::aggregate::is_builtin(name) {
        return format!("{name} is an aggregate, and can't be used here");
    }
    let likeness = |known: &&str| strsim::jaro_winkler(name, known);
    let known = FUNCTIONS.iter().flat_map(|function| function.names.split(' '));
    match known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|nearest| likeness(nearest) > 0.8) {
        Some(nearest) => format!("there is no function '{}'; did you mean '{nearest}'?", excerpt(name)),
        None => format!("there is no function '{}'", excerpt(name)),
    }
}

pub(super) fn call(name: &str, distinct: bool, arguments: Vec<Node>) -> Outcome<Node> {
    let function = find(name).ok_or_else(|| no_such_function(name))?;
    if distinct {
        return Err(format!("{name} is not an aggregate, so it takes no `distinct`"));
    }
    function.check_count(name, arguments.len())?;
    let arguments = arguments.into_iter().enumerate().map(|(index, node)| coerce(node, function.parameter(index)));
    (function.bind)(name, arguments.collect::<Outcome<_>>()?)
}
