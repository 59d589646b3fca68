//! The flags that settle what a text table leaves open.

use std::collections::HashSet;
use std::str::FromStr;

use arrow::array::timezone::Tz;
use arrow::datatypes::DECIMAL128_MAX_PRECISION;
use millrun_engine::{Error, Result, same_name};

use super::names::fold;
use super::pattern::Pattern;

/// How to read text tables. The default finds everything out from the input.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whether numbers are written as `1.234,5`.
    pub decimal_comma: bool,
    /// Whether the first row is the header even if it looks like data.
    pub has_header: bool,
    /// The spellings of null, besides an empty field.
    pub nulls: Vec<String>,
    pub(super) delimiter: Option<u8>,
    pub(super) columns: Option<Vec<String>>,
    pub(super) types: Vec<(String, Declared)>,
    pub(super) pattern: Option<Pattern>,
    pub(super) time_zone: Option<Tz>,
}

impl Options {
    /// Sets the field separator: one ASCII character, `\t` or `tab`.
    pub fn set_delimiter(&mut self, delimiter: &str) -> Result<()> {
        self.delimiter = Some(match delimiter.as_bytes() {
            b"\\t" | b"tab" => b'\t',
            &[byte] if !matches!(byte, 0 | b'"' | b'\r' | b'\n') => byte,
            _ => {
                return Err(Error::Usage(format!(
                    "--delimiter takes one ASCII character other than a quote or a line end, or 'tab', not {delimiter:?}"
                )));
            }
        });
        Ok(())
    }

    /// Names the columns of input that has no header row, as in `a,b,c`.
    pub fn set_columns(&mut self, list: &str) -> Result<()> {
        let names: Vec<String> = list.split(',').map(|name| name.trim().to_string()).collect();
        let mut known = HashSet::new();
        if let Some(name) = names.iter().find(|name| name.is_empty() || !known.insert(fold(name))) {
            let problem = if name.is_empty() { "an empty name".to_string() } else { format!("'{name}' twice") };
            return Err(Error::Usage(format!("--columns has {problem}")));
        }
        self.columns = Some(names);
        Ok(())
    }

    /// Declares the types of some columns, as in `a:int,b:text,c:decimal(10,2)`.
    pub fn set_types(&mut self, list: &str) -> Result<()> {
        let mut in_brackets = false;
        let items = list.split(|c| {
            in_brackets = c == '(' || (in_brackets && c != ')');
            c == ',' && !in_brackets
        });
        for item in items {
            let (name, declared) = item
                .rsplit_once(':')
                .ok_or_else(|| Error::Usage(format!("--types takes NAME:TYPE, as in 'a:int,b:text', not '{item}'")))?;
            self.types.push((name.trim().to_string(), declared.parse()?));
        }
        Ok(())
    }

    /// Reads each line by a regular expression, whose named groups are the columns.
    pub fn set_pattern(&mut self, pattern: &str) -> Result<()> {
        self.pattern = Some(Pattern::new(pattern)?);
        Ok(())
    }

    /// Sets the zone of times that have no offset, in a column where others have one. It is UTC by default.
    pub fn set_time_zone(&mut self, name: &str) -> Result<()> {
        let unknown = |_| Error::Usage(format!("'{name}' is not a time zone; use a name such as Europe/Rome"));
        self.time_zone = Some(name.parse().map_err(unknown)?);
        Ok(())
    }

    /// Whether lines are read by a pattern, whatever their format.
    pub fn has_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    pub(super) fn declared(&self, column: &str) -> Option<Declared> {
        self.types.iter().rfind(|(name, _)| same_name(name, column)).map(|(_, declared)| *declared)
    }
}

/// A type that `--types` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Declared {
    Int,
    Float,
    /// With its precision and scale, unless the values are to tell.
    Decimal(Option<(u8, u8)>),
    Bool,
    Text,
    Date,
    Timestamp,
}

impl FromStr for Declared {
    type Err = Error;

    fn from_str(name: &str) -> Result<Declared> {
        let sized_decimal = |name: &str| {
            let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
            let (precision, scale) = (precision.trim().parse().ok()?, scale.trim().parse().ok()?);
            let fits = (1..=DECIMAL128_MAX_PRECISION).contains(&precision) && scale <= precision;
            fits.then_some(Declared::Decimal(Some((precision, scale))))
        };
        Ok(match name.trim().to_ascii_lowercase().as_str() {
            "int" => Declared::Int,
            "float" => Declared::Float,
            "decimal" => Declared::Decimal(None),
            "bool" => Declared::Bool,
            "text" => Declared::Text,
            "date" => Declared::Date,
            "timestamp" => Declared::Timestamp,
            other => sized_decimal(other).ok_or_else(|| {
                Error::Usage(format!(
                    "'{name}' is not a type; use int, float, decimal, decimal(DIGITS,PLACES) with up to \
                     {DECIMAL128_MAX_PRECISION} digits, bool, text, date or timestamp"
                ))
            })?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_parsed_or_refused() {
        let mut options = Options::default();
        options.set_types("a:INT, price (eur):decimal(10, 2),c:text").unwrap();
        assert_eq!(options.declared("A"), Some(Declared::Int));
        assert_eq!(options.declared("price (eur)"), Some(Declared::Decimal(Some((10, 2)))));
        options.set_delimiter("\\t").unwrap();
        assert_eq!(options.delimiter, Some(b'\t'));
        for refusal in [
            options.set_types("a"),
            options.set_types("a:number"),
            options.set_types("a:decimal(2,3)"),
            options.set_delimiter("é"),
            options.set_columns("a,A"),
            options.set_columns("a,,b"),
            options.set_pattern("(?<a>"),
            options.set_time_zone("Mars"),
        ] {
            assert!(matches!(refusal, Err(Error::Usage(_))));
        }
    }
}
