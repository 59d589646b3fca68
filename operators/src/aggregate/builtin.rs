//! The built-in functions, by name.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use millrun_engine::{Error, Result};

use super::distinct::CountDistinct;
use super::extreme::{ArgExtreme, End, Extreme};
use super::moments::{CORRELATION, POPULATION_STDDEV, POPULATION_VARIANCE, STDDEV, VARIANCE};
use super::numbers::floats;
use super::quantile::Quantile;
use super::sketch::ApproxCountDistinct;
use super::sum::{Average, Sum};
use super::top::{LONGEST_LIST, Top};
use super::{Aggregate, count};

/// A function, as far as its name tells.
enum Function {
    Count,
    Extreme(End),
    Quantile,
    /// One with no parameter, and the number of its columns.
    Plain(Arc<dyn Aggregate>, usize),
}

fn function(name: &str) -> Option<Function> {
    fn plain(aggregate: impl Aggregate + 'static, columns: usize) -> Function {
        Function::Plain(Arc::new(aggregate), columns)
    }
    Some(match name {
        "count" => Function::Count,
        "min" => Function::Extreme(End::Min),
        "max" => Function::Extreme(End::Max),
        "quantile" | "quantile_cont" => Function::Quantile,
        "sum" => plain(Sum, 1),
        "avg" | "mean" => plain(Average, 1),
        "variance" | "var_samp" | "variance_samp" => plain(VARIANCE, 1),
        "stddev" | "stddev_samp" => plain(STDDEV, 1),
        "var_pop" => plain(POPULATION_VARIANCE, 1),
        "stddev_pop" => plain(POPULATION_STDDEV, 1),
        "corr" => plain(CORRELATION, 2),
        "median" => plain(Quantile { name: "median", fraction: 0.5 }, 1),
        "arg_min" | "min_by" => plain(ArgExtreme(End::Min), 2),
        "arg_max" | "max_by" => plain(ArgExtreme(End::Max), 2),
        "approx_count_distinct" => plain(ApproxCountDistinct, 1),
        _ => return None,
    })
}

/// Whether `name`, in lower case, is a built-in aggregate function.
pub fn is_builtin(name: &str) -> bool {
    function(name).is_some()
}

/// The function that a call names, and how many of its leading arguments are columns; the rest are parameters.
///
/// `name` is in lower case. `constants` has an entry for each argument, which for a literal is its value as an array
/// of one row. `count(*)` has no arguments.
pub fn builtin(name: &str, distinct: bool, constants: &[Option<ArrayRef>]) -> Result<(Arc<dyn Aggregate>, usize)> {
    let usage = |message: String| Err(Error::Usage(message));
    let Some(function) = function(name) else { return usage(format!("there is no aggregate function '{name}'")) };
    match (function, constants) {
        (Function::Count, [_]) if distinct => Ok((Arc::new(CountDistinct), 1)),
        (Function::Count, [] | [_]) if !distinct => Ok((count(), constants.len())),
        (Function::Count, _) => usage("count is written count(*), count(x) or count(distinct x)".to_string()),
        (Function::Extreme(end), [_]) => Ok((Arc::new(Extreme(end)), 1)),
        _ if distinct => usage(format!("{name} does not take 'distinct' here; count(distinct x) does")),
        (Function::Extreme(end), [_, length]) => match number(length) {
            Some(length) if length.fract() == 0.0 && (1.0..=f64::from(LONGEST_LIST)).contains(&length) => {
                Ok((Arc::new(Top { end, length: length as u32 }), 1))
            }
            _ => usage(format!("the n of {name}(x, n) must be a whole number from 1 to {LONGEST_LIST}")),
        },
        (Function::Extreme(_), _) => usage(format!("{name} is written {name}(x), or {name}(x, n) for a list of n")),
        (Function::Quantile, [_, fraction]) => match number(fraction) {
            Some(fraction) if (0.0..=1.0).contains(&fraction) => {
                Ok((Arc::new(Quantile { name: "quantile", fraction }), 1))
            }
            _ => usage(format!("the p of {name}(x, p) must be a number from 0 to 1, such as 0.95")),
        },
        (Function::Quantile, _) => usage(format!("{name} takes two arguments, as in {name}(x, 0.95)")),
        (Function::Plain(aggregate, columns), _) if columns == constants.len() => Ok((aggregate, columns)),
        (Function::Plain(_, 1), _) => usage(format!("{name} takes one argument, as in {name}(x)")),
        (Function::Plain(..), _) => usage(format!("{name} takes two arguments, as in {name}(x, y)")),
    }
}

/// The value of an argument, if it is a literal number.
fn number(constant: &Option<ArrayRef>) -> Option<f64> {
    let constant = constant.as_ref().filter(|array| array.data_type().is_numeric() && array.null_count() == 0)?;
    floats(constant).ok()?.first().copied()
}
