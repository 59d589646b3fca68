//! Numbers, dates and times as text.

use arrow::datatypes::TimeUnit;

const SECONDS_PER_DAY: i64 = 86_400;

/// Appends the first `len` of `bytes`. Copying a fixed size is a move or two, where any other is a call.
#[inline(always)]
pub(super) fn put_prefix<const N: usize>(bytes: [u8; N], len: usize, out: &mut Vec<u8>) {
    let end = out.len() + len;
    out.extend_from_slice(&bytes);
    out.truncate(end);
}

#[inline(always)]
pub(super) fn put_int(value: i64, out: &mut Vec<u8>) {
    if !(0..100_000_000).contains(&value) {
        return out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
    }
    let digits = eight_digits(value as u64);
    let zeros = (digits.trailing_zeros() / 8).min(7);
    put_prefix(((digits | 0x3030_3030_3030_3030) >> (8 * zeros)).to_le_bytes(), 8 - zeros as usize, out);
}

/// The digits of `value`, one a byte and the first lowest. Each step halves every field at once, without a branch.
#[inline(always)]
fn eight_digits(value: u64) -> u64 {
    let fours = (value / 10_000) | ((value % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | ((fours - hundreds * 100) << 16);
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | ((twos - tens * 10) << 8)
}

/// The shortest text that reads back the same. JSON has no number that is not finite, so those become strings there.
#[inline]
pub(super) fn put_float<F: ryu::Float + Into<f64>>(value: F, json: bool, out: &mut Vec<u8>) {
    let mut buffer = ryu::Buffer::new();
    let text = match buffer.format(value) {
        text if !json || value.into().is_finite() => text,
        "inf" => "\"Infinity\"",
        "-inf" => "\"-Infinity\"",
        _ => "\"NaN\"",
    };
    out.extend_from_slice(text.as_bytes());
}

/// As [`put_float`], but quicker for the usual numbers, which have a few decimal places.
#[inline]
pub(super) fn put_double(value: f64, json: bool, out: &mut Vec<u8>) {
    const MILLION: u64 = 1_000_000;
    let millionths = (value.abs() * MILLION as f64 + 0.5) as i64 as u64;
    // No two decimals of up to 15 digits are the same float, so one that reads back the same is the shortest.
    if !(100..100_000_000 * MILLION).contains(&millionths) || millionths as i64 as f64 / MILLION as f64 != value.abs() {
        return put_float(value, json, out);
    }
    put_prefix([b'-'], usize::from(value < 0.0), out);
    put_int((millionths / MILLION) as i64, out);
    let places = eight_digits(millionths % MILLION) >> 16;
    let count = (8 - places.leading_zeros() as usize / 8).max(1);
    put_prefix(((places | 0x3030_3030_3030) << 8 | u64::from(b'.')).to_le_bytes(), 1 + count, out);
}

pub(super) fn put_decimal(value: i128, scale: usize, out: &mut Vec<u8>) {
    if value < 0 {
        out.push(b'-');
    }
    let mut buffer = itoa::Buffer::new();
    let digits = match u64::try_from(value.unsigned_abs()) {
        Ok(small) => buffer.format(small),
        Err(_) => buffer.format(value.unsigned_abs()),
    };
    let (whole, fraction) = digits.as_bytes().split_at(digits.len().saturating_sub(scale));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.resize(out.len() + scale - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}

/// The day that is `days` after 1970-01-01. Unlike a calendar library, this has no range to fall out of.
pub(super) fn put_date(days: i64, out: &mut Vec<u8>) {
    // Counted from a 1 March, leap days come last in their year, and the calendar repeats every 146,097 days.
    let quarter_days = 4 * (days + 719_468) + 3;
    let (century, in_century) = (quarter_days.div_euclid(146_097), quarter_days.rem_euclid(146_097) as u32 | 3);
    let (year, day_of_year) = (100 * century + i64::from(in_century / 1461), in_century % 1461 / 4);
    let fifth_days = 5 * day_of_year + 2;
    let (month, day) = (fifth_days / 153 + 3, fifth_days % 153 / 5 + 1);
    let (year, month) = if month > 12 { (year + 1, month - 12) } else { (year, month) };
    if (0..10_000).contains(&year) {
        out.extend_from_slice([pair(year as u32 / 100), pair(year as u32 % 100)].as_flattened());
    } else {
        out.extend_from_slice(format!("{year:+05}").as_bytes());
    }
    let (month, day) = (pair(month), pair(day));
    out.extend_from_slice(&[b'-', month[0], month[1], b'-', day[0], day[1]]);
}

/// RFC 3339 without the zone, with 0, 3, 6 or 9 fractional digits.
pub(super) fn put_timestamp(value: i64, unit: TimeUnit, out: &mut Vec<u8>) {
    let split =
        |per_second: i64| (value.div_euclid(per_second), value.rem_euclid(per_second) * (1_000_000_000 / per_second));
    let (seconds, nanos) = match unit {
        TimeUnit::Second => split(1),
        TimeUnit::Millisecond => split(1_000),
        TimeUnit::Microsecond => split(1_000_000),
        TimeUnit::Nanosecond => split(1_000_000_000),
    };
    put_date(seconds.div_euclid(SECONDS_PER_DAY), out);
    let time = seconds.rem_euclid(SECONDS_PER_DAY) as u32;
    let (hour, minute, second) = (pair(time / 3600), pair(time / 60 % 60), pair(time % 60));
    out.extend_from_slice(&[b'T', hour[0], hour[1], b':', minute[0], minute[1], b':', second[0], second[1]]);
    let mut rest = nanos as u32;
    if rest > 0 {
        out.push(b'.');
    }
    while rest > 0 {
        let group = rest / 1_000_000;
        let last = pair(group % 100);
        out.extend_from_slice(&[b'0' + (group / 100) as u8, last[0], last[1]]);
        rest = rest % 1_000_000 * 1000;
    }
}

/// A length of time as DuckDB spells it, such as `2 days 01:30:00.5`.
pub(super) fn put_duration(value: i64, unit: TimeUnit, out: &mut Vec<u8>) {
    let places = match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    };
    let (sign, per_second) = (if value < 0 { "-" } else { "" }, 10_u64.pow(places as u32));
    let (seconds, fraction) = (value.unsigned_abs() / per_second, value.unsigned_abs() % per_second);
    let (days, time) = (seconds / SECONDS_PER_DAY as u64, seconds % SECONDS_PER_DAY as u64);
    let mut pieces =
        Vec::from_iter((days > 0).then(|| format!("{sign}{days} day{}", if days == 1 { "" } else { "s" })));
    if days == 0 || time > 0 || fraction > 0 {
        let fraction = format!(".{fraction:0places$}");
        let fraction = fraction.trim_end_matches(['0', '.']);
        pieces.push(format!("{sign}{:02}:{:02}:{:02}{fraction}", time / 3600, time / 60 % 60, time % 60));
    }
    out.extend_from_slice(pieces.join(" ").as_bytes());
}

fn pair(value: u32) -> [u8; 2] {
    [b'0' + (value / 10) as u8, b'0' + (value % 10) as u8]
}

#[cfg(test)]
mod tests {
    use chrono::{DateTime, SecondsFormat};

    use super::*;

    fn text(put: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        put(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn integers_agree_with_the_standard_library() {
        let mut random = fastrand::Rng::with_seed(1);
        let any = (0..50_000).map(|_| random.i64(..) >> random.u32(..64));
        for value in (0..10_000).map(|n| n * 10_001).chain(0..10_001).chain([100_000_000, i64::MIN]).chain(any) {
            assert_eq!(text(|out| put_int(value, out)), value.to_string());
        }
    }

    #[test]
    fn times_agree_with_chrono() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let micros = random.i64(-(1 << 62)..1 << 62) >> random.u32(..20);
            let micros = micros - micros % 10_i64.pow(random.u32(..8));
            let expected =
                DateTime::from_timestamp_micros(micros).unwrap().to_rfc3339_opts(SecondsFormat::AutoSi, true);
            assert_eq!(text(|out| put_timestamp(micros, TimeUnit::Microsecond, out)) + "Z", expected);
        }
        assert_eq!(text(|out| put_timestamp(-1, TimeUnit::Nanosecond, out)), "1969-12-31T23:59:59.999999999");
        assert_eq!(text(|out| put_timestamp(i64::MAX, TimeUnit::Second, out)), "+292277026596-12-04T15:30:07");
    }

    #[test]
    fn decimals_keep_their_scale_and_floats_their_point() {
        for (value, scale, expected) in [(0, 2, "0.00"), (-5, 3, "-0.005"), (1250, 2, "12.50"), (7, 0, "7")] {
            assert_eq!(text(|out| put_decimal(value, scale, out)), expected);
        }
        assert_eq!(text(|out| put_decimal(i128::MIN, 0, out)), i128::MIN.to_string());
        assert_eq!(text(|out| put_float(2.0_f64, false, out)), "2.0");
        assert_eq!(text(|out| put_float(0.1_f32, true, out)), "0.1");
        assert_eq!(text(|out| put_float(f64::NEG_INFINITY, true, out)), "\"-Infinity\"");
    }

    #[test]
    fn the_quick_way_spells_floats_as_the_general_one_does() {
        let mut random = fastrand::Rng::with_seed(5);
        let decimal = |_| (random.i64(..) >> random.u32(10..64)) as f64 / 10_f64.powi(random.i32(0..9));
        for value in (0..50_000).map(decimal).chain([-0.0, 1e-4, 9.9e-5, 1e8, f64::NAN, f64::INFINITY, 0.1 + 0.2]) {
            let (mut quick, mut general) = (Vec::new(), Vec::new());
            put_double(value, true, &mut quick);
            put_float(value, true, &mut general);
            assert_eq!(quick, general, "{value}");
        }
    }
}
