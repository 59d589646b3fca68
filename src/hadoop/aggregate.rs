//! `-reducer aggregate`: Hadoop's value aggregators, with Java's arithmetic and its way of printing numbers.

use std::collections::BTreeMap;

use millrun_engine::{Error, Result};

const NAMES: &str = "LongValueSum, LongValueMax, LongValueMin, DoubleValueSum, StringValueMax, StringValueMin, \
                     UniqValueCount or ValueHistogram";

enum State {
    Sum(i64),
    Max(i64),
    Min(i64),
    DoubleSum(f64),
    StringMax(Option<String>),
    StringMin(Option<String>),
    /// The number of distinct values, and the last one.
    Distinct(u64, Vec<u8>),
    Histogram(BTreeMap<Vec<u8>, i64>),
}

/// The values of one key, `Function:id`. They must be added in order.
pub struct Group {
    key: Vec<u8>,
    colon: usize,
    state: State,
}

impl Group {
    pub fn new(key: &[u8]) -> Result<Group> {
        let colon = memchr::memchr(b':', key).unwrap_or(0);
        let state = match key[..colon].to_ascii_lowercase().as_slice() {
            b"longvaluesum" => State::Sum(0),
            b"longvaluemax" => State::Max(i64::MIN),
            b"longvaluemin" => State::Min(i64::MAX),
            b"doublevaluesum" => State::DoubleSum(0.0),
            b"stringvaluemax" => State::StringMax(None),
            b"stringvaluemin" => State::StringMin(None),
            b"uniqvaluecount" => State::Distinct(0, Vec::new()),
            b"valuehistogram" => State::Histogram(BTreeMap::new()),
            _ => {
                let key = String::from_utf8_lossy(key);
                return Err(Error::Data(format!("aggregate: the key '{key:.200}' must start with {NAMES}, and ':'")));
            }
        };
        Ok(Group { key: key.into(), colon, state })
    }

    pub fn id(&self) -> &[u8] {
        &self.key[self.colon + 1..]
    }

    /// Adds `value`, `count` times.
    pub fn add(&mut self, value: &[u8], count: u64) -> Result<()> {
        let bad = |kind: &str| {
            let (key, value) = (String::from_utf8_lossy(&self.key), String::from_utf8_lossy(value));
            Error::Data(format!("aggregate: the key '{key:.200}' has the value '{value:.200}', which is not {kind}"))
        };
        let long = |text: &[u8]| String::from_utf8_lossy(text).parse::<i64>().map_err(|_| bad("a 64-bit integer"));
        let text = || String::from_utf8_lossy(value);
        // Java compares strings by their UTF-16 units.
        let order = |best: &String| text().encode_utf16().cmp(best.encode_utf16());
        match &mut self.state {
            State::Sum(sum) => *sum = sum.wrapping_add(long(value)?.wrapping_mul(count as i64)),
            State::Max(max) => *max = long(value)?.max(*max),
            State::Min(min) => *min = long(value)?.min(*min),
            State::DoubleSum(sum) => {
                let number = parse_double(&text()).ok_or_else(|| bad("a number"))?;
                (0..count).for_each(|_| *sum += number);
            }
            State::StringMax(best) if best.as_ref().is_none_or(|best| order(best).is_gt()) => {
                *best = Some(text().into())
            }
            State::StringMin(best) if best.as_ref().is_none_or(|best| order(best).is_lt()) => {
                *best = Some(text().into())
            }
            State::Distinct(distinct, last) if *distinct == 0 || last != value => {
                *distinct += 1;
                value.clone_into(last);
            }
            State::StringMax(_) | State::StringMin(_) | State::Distinct(..) => {}
            State::Histogram(frequencies) => {
                let (item, times) = match memchr::memrchr(b'\t', value) {
                    Some(tab) => (&value[..tab], long(&value[tab + 1..])?),
                    None => (value, 1),
                };
                let frequency = frequencies.entry(item.into()).or_default();
                *frequency = frequency.wrapping_add(times.wrapping_mul(count as i64));
            }
        }
        Ok(())
    }

    pub fn report(&self) -> Vec<u8> {
        let text = match &self.state {
            State::Sum(number) | State::Max(number) | State::Min(number) => number.to_string(),
            State::DoubleSum(sum) => java_double(*sum),
            State::StringMax(best) | State::StringMin(best) => best.clone().unwrap_or_default(),
            State::Distinct(distinct, _) => distinct.to_string(),
            State::Histogram(frequencies) => describe(frequencies.values().copied().collect()),
        };
        text.into_bytes()
    }
}

/// The number of `frequencies`, then their minimum, upper median, maximum, mean and deviation.
fn describe(mut frequencies: Vec<i64>) -> String {
    frequencies.sort_unstable();
    let count = frequencies.len();
    let (Some(min), Some(max)) = (frequencies.first(), frequencies.last()) else { return "0".into() };
    let mean = frequencies.iter().fold(0_i64, |sum, &next| sum.wrapping_add(next)) as f64 / count as f64;
    let squares: f64 = frequencies.iter().map(|&frequency| frequency as f64 - mean).map(|off| off * off).sum();
    let (mean, deviation) = (java_double(mean), java_double((squares / count as f64).sqrt()));
    format!("{count}\t{min}\t{}\t{max}\t{mean}\t{deviation}", frequencies[count / 2])
}

fn parse_double(text: &str) -> Option<f64> {
    let text = text.trim_matches(|c| c <= ' ');
    if matches!(text.trim_start_matches(['+', '-']), "NaN" | "Infinity") {
        return text.parse().ok();
    }
    let number = text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text);
    number.parse().ok().filter(|_| number.contains(|c: char| c.is_ascii_digit()))
}

fn java_double(number: f64) -> String {
    let with_point = |digits: &str| if digits.contains('.') { digits.into() } else { format!("{digits}.0") };
    match format!("{number:e}").split_once('e') {
        Some(_) if number == 0.0 || (1e-3..1e7).contains(&number.abs()) => with_point(&number.to_string()),
        Some((digits, exponent)) => format!("{}E{exponent}", with_point(digits)),
        None => number.to_string().replace("inf", "Infinity"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_are_read_and_printed_as_in_java() {
        let texts = ["3", " 0.001\t", "9e-4", "9999999.5d", "1e7", "-12345678.9", "-0", "-Infinity", "NaN"];
        let printed = texts.map(|text| java_double(parse_double(text).unwrap()));
        assert_eq!(
            printed,
            ["3.0", "0.001", "9.0E-4", "9999999.5", "1.0E7", "-1.23456789E7", "-0.0", "-Infinity", "NaN"]
        );
        assert_eq!(["", "inf", "nan", "1,5"].map(parse_double), [None; 4]);
    }
}
