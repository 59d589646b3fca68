//! Numbers: quick readers of the plain spellings, and a thorough one for those that people write.

use std::borrow::Cow;

use super::table::{Cell, word};

const ONES: u64 = 0x0101_0101_0101_0101;
const POWERS: [u64; 16] = {
    let mut powers = [1; 16];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};
/// A float holds any decimal of this many digits.
const FLOAT_DIGITS: usize = 15;
/// No program needs more digits than this to print a float.
const PRINTED_DIGITS: usize = 19;
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];

/// The top bit of the first byte of `word` that is no digit, and perhaps of later bytes.
#[inline(always)]
pub(super) fn non_digits(word: u64) -> u64 {
    (word.wrapping_add(0x46 * ONES) | word.wrapping_sub(0x30 * ONES)) & (0x80 * ONES)
}

/// The value of the first `len` bytes of `word`, from 1 to 8, if they are all digits.
#[inline(always)]
fn eight_digits(word: u64, len: usize) -> Option<u64> {
    let digits = (word ^ (0x30 * ONES)) << (64 - 8 * len);
    if (digits.wrapping_add(0x76 * ONES) | digits) & (0x80 * ONES) != 0 {
        return None;
    }
    let pairs = (digits.wrapping_mul((10 << 8) + 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul((100 << 16) + 1) >> 16) & 0x0000_ffff_0000_ffff;
    Some(fours.wrapping_mul((10_000 << 32) + 1) >> 32)
}

/// The value of the `len` bytes at `at`, if they are 1 to 19 digits.
#[inline(always)]
fn digits(bytes: &[u8], at: usize, len: usize) -> Option<u64> {
    let part = |skip, len| eight_digits(word(bytes, at + skip), len);
    match len {
        1..=8 => part(0, len),
        9..=16 => Some(part(0, len - 8)? * POWERS[8] + part(len - 8, 8)?),
        17..=19 => Some((part(0, len - 16)? * POWERS[8] + part(len - 16, 8)?) * POWERS[8] + part(len - 8, 8)?),
        _ => None,
    }
}

/// Whether the cell starts with a minus sign, and the start and length of what follows.
#[inline(always)]
fn unsigned(bytes: &[u8], cell: Cell) -> (bool, usize, usize) {
    let negative = bytes.get(cell.start as usize) == Some(&b'-');
    (negative, cell.start as usize + usize::from(negative), cell.len().wrapping_sub(usize::from(negative)))
}

/// An integer in its one plain spelling: no plus sign, leading zero or `-0`.
#[inline(always)]
pub(super) fn plain_integer(bytes: &[u8], cell: Cell) -> Option<i64> {
    let (negative, at, len) = unsigned(bytes, cell);
    let value = i64::try_from(digits(bytes, at, len)?).ok()?;
    let padded = (word(bytes, at) as u8 == b'0') & (cell.len() > 1);
    (!padded).then_some(if negative { -value } else { value })
}

/// A decimal of up to 15 digits, with no exponent.
#[derive(Clone, Copy)]
pub(super) struct Short {
    negative: bool,
    digits: u64,
    pub places: usize,
}

impl Short {
    /// Reads digits with at most one `mark` between them, and no leading zero.
    #[inline(always)]
    pub fn new(bytes: &[u8], cell: Cell, mark: u8) -> Option<Short> {
        let (negative, at, len) = unsigned(bytes, cell);
        let first = word(bytes, at);
        let mut whole = non_digits(first).trailing_zeros() as usize / 8;
        if whole == 8 {
            whole += non_digits(word(bytes, at + 8)).trailing_zeros() as usize / 8;
        }
        let whole = whole.min(len);
        if len > FLOAT_DIGITS + usize::from(whole < len) || (first as u8 == b'0') & (whole > 1) {
            return None;
        }
        let value = digits(bytes, at, whole)?;
        if whole == len {
            return Some(Short { negative, digits: value, places: 0 });
        }
        let places = len - whole - 1;
        let fraction = digits(bytes, at + whole + 1, places)?;
        (bytes[at + whole] == mark).then(|| Short { negative, digits: value * POWERS[places % 16] + fraction, places })
    }

    /// Both operands are exact, so the quotient is correctly rounded.
    #[inline(always)]
    pub fn float(self) -> f64 {
        let size = self.digits as i64 as f64 / POWERS[self.places % 16] as i64 as f64;
        f64::from_bits(size.to_bits() | u64::from(self.negative) << 63)
    }

    /// The number times ten to the `scale`, if that is whole.
    #[inline(always)]
    pub fn scaled(self, scale: u8) -> Option<i128> {
        let size = i128::from(self.digits) * i128::from(*POWERS.get(usize::from(scale).checked_sub(self.places)?)?);
        Some(if self.negative { -size } else { size })
    }
}

/// A finite float with a decimal point or an exponent, of any length.
pub(super) fn long_float(text: &[u8]) -> Option<f64> {
    lexical_core::parse::<f64>(text).ok().filter(|value| value.is_finite())
}

/// A float in the shortest spelling that tells it from all others, as most programs write them.
pub(super) fn shortest_float(text: &[u8]) -> Option<f64> {
    long_float(text).filter(|&value| ryu::Buffer::new().format_finite(value).as_bytes() == text)
}

/// NaN or an infinity.
pub(super) fn non_finite(text: &str) -> Option<f64> {
    let name = text.strip_prefix(['-', '+']).unwrap_or(text);
    ["nan", "inf", "infinity"].iter().any(|known| name.eq_ignore_ascii_case(known)).then(|| text.parse().ok())?
}

/// A number as people write it, taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Numeral<'a> {
    pub negative: bool,
    whole: Cow<'a, str>,
    fraction: Option<&'a str>,
    exponent: Option<i32>,
    /// It has separators between thousands, a currency sign, or an accountant's or typographer's minus.
    pub dressed: bool,
    /// It is as likely to be a code: `007`, `+7`, `555 123 456`.
    pub code: bool,
}

impl<'a> Numeral<'a> {
    /// Reads `text`, given that `mark`, a point or a comma, starts the fraction and the other may separate thousands.
    pub fn new(text: &'a str, mark: char) -> Option<Numeral<'a>> {
        let (negative, plus, bare) = undress(text);
        let (mantissa, exponent) = match bare.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, Some(exponent.parse::<i16>().ok()?.into())),
            None => (bare, None),
        };
        let (grouped, fraction) = mantissa.split_once(mark).map_or((mantissa, None), |(a, b)| (a, Some(b)));
        if !fraction.is_none_or(all_digits) || grouped.len() + fraction.map_or(0, str::len) == 0 {
            return None;
        }
        let whole = if all_digits(grouped) { Cow::Borrowed(grouped) } else { Cow::Owned(ungroup(grouped)?) };
        let dressed = whole.len() < grouped.len() || bare != text.strip_prefix(['-', '+']).unwrap_or(text);
        let code = plus || (whole.len() > 1 && whole.starts_with('0')) || (grouped.contains(' ') && fraction.is_none());
        Some(Numeral { negative, whole, fraction, exponent, dressed, code })
    }

    /// Whether it is written without a fraction or an exponent.
    pub fn is_integer(&self) -> bool {
        self.fraction.is_none() && self.exponent.is_none()
    }

    pub fn has_fraction(&self) -> bool {
        self.fraction.is_some()
    }

    /// How many digits it needs before and after the decimal mark.
    pub fn size(&self) -> (usize, usize) {
        let (exponent, places) = (self.exponent.unwrap_or(0) as isize, self.fraction.map_or(0, str::len));
        (self.whole.len().saturating_add_signed(exponent), places.saturating_add_signed(-exponent))
    }

    fn digits(&self) -> impl DoubleEndedIterator<Item = u8> {
        self.whole.bytes().chain(self.fraction.unwrap_or("").bytes())
    }

    /// The number times ten to the `scale`, if that is whole and fits.
    pub fn scaled(&self, scale: u8) -> Option<i128> {
        let places = self.fraction.map_or(0, str::len);
        let shift = self.exponent.unwrap_or(0) as isize + isize::from(scale) - places as isize;
        let kept = (self.whole.len() + places).saturating_add_signed(shift.min(0));
        if self.digits().skip(kept).any(|digit| digit != b'0') {
            return None;
        }
        let append = |value: i128, digit: u8| value.checked_mul(10)?.checked_add((digit - b'0').into());
        let size = self.digits().take(kept).try_fold(0, append)?;
        let size = size.checked_mul(10_i128.checked_pow(shift.max(0) as u32)?)?;
        Some(if self.negative { -size } else { size })
    }

    /// Its spelling in JSON.
    pub fn plain(&self) -> String {
        let whole = self.whole.trim_start_matches('0');
        let mut text = [if self.negative { "-" } else { "" }, if whole.is_empty() { "0" } else { whole }].concat();
        if let Some(fraction) = self.fraction.filter(|fraction| !fraction.is_empty()) {
            text.extend([".", fraction]);
        }
        if let Some(exponent) = self.exponent {
            text.extend(["e", itoa::Buffer::new().format(exponent)]);
        }
        text
    }

    /// The nearest float, unless it is too large.
    pub fn float(&self) -> Option<f64> {
        long_float(self.plain().as_bytes())
    }

    /// Whether a float holds it: printed again, it has the same digits.
    pub fn fits_float(&self) -> bool {
        let Some(value) = self.float() else { return false };
        let digits = String::from_iter(self.digits().map(char::from));
        let digits = digits.trim_matches('0');
        let printed_as = |printed: String| {
            printed.bytes().take_while(|&byte| byte != b'e').filter(u8::is_ascii_digit).eq(digits.bytes())
        };
        match digits.len() {
            0 => true,
            1..=FLOAT_DIGITS if value.is_normal() => true,
            len => {
                len <= PRINTED_DIGITS
                    && (printed_as(format!("{value:e}")) || printed_as(format!("{value:.*e}", len - 1)))
            }
        }
    }
}

fn all_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Takes off one sign and one currency sign. Returns whether the sign was a minus, whether a plus, and the rest.
fn undress(text: &str) -> (bool, bool, &str) {
    fn signed(text: &str) -> Option<(bool, &str)> {
        let minus = text.strip_prefix(['-', '\u{2212}']).or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
        minus.map(|rest| (true, rest)).or_else(|| Some((false, text.strip_prefix('+')?)))
    }
    fn unpriced(text: &str) -> &str {
        text.strip_prefix(CURRENCIES).or_else(|| text.strip_suffix(CURRENCIES)).map_or(text, str::trim)
    }
    match signed(text).map(|(minus, rest)| (minus, unpriced(rest))).or_else(|| signed(unpriced(text))) {
        Some((minus, rest)) => (minus, !minus, rest),
        None => (false, false, unpriced(text)),
    }
}

/// The digits of `1,234,567`, with any one separator, or of the Indian `12,34,567`.
fn ungroup(grouped: &str) -> Option<String> {
    let separator = grouped.chars().find(|c| !c.is_ascii_digit())?;
    if !matches!(separator, ',' | '.' | ' ' | '\'' | '\u{2019}' | '\u{a0}' | '\u{202f}' | '\u{2009}') {
        return None;
    }
    let mut groups = grouped.split(separator);
    let (first, last) = (groups.next()?, groups.next_back()?);
    let regular = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && last.len() == 3
        && groups.all(|group| group.len() == 3 || (group.len() == 2 && separator == ','));
    regular.then(|| grouped.replace(separator, "")).filter(|digits| all_digits(digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_readers_agree_with_the_standard_library() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut integers, mut floats) = (0, 0);
        for _ in 0..60_000 {
            let alphabet: &[u8] = if random.bool() { b"0123456789" } else { b"01234567890123456789..--+e/: \xb5" };
            let mut bytes: Vec<u8> = (0..30).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let cell = Cell::new(2, 2 + random.usize(..22));
            bytes.truncate(cell.end as usize + random.usize(..4));
            let text = String::from_utf8_lossy(cell.of(&bytes));
            let plain = text.parse::<i64>().ok().filter(|value| value.to_string() == text);
            assert_eq!(plain_integer(&bytes, cell), plain, "{text}");
            integers += usize::from(plain.is_some());
            if let Some(short) = Short::new(&bytes, cell, b'.') {
                assert_eq!(short.float().to_bits(), text.parse::<f64>().unwrap().to_bits(), "{text}");
                assert_eq!(short.scaled(15), Numeral::new(&text, '.').unwrap().scaled(15), "{text}");
                floats += usize::from(short.places > 0);
            }
        }
        assert!(integers > 10_000 && floats > 100);
    }

    #[test]
    fn dressed_numbers_are_read() {
        for (text, mark, plain) in [
            ("1,234.5", '.', Some("1234.5")),
            ("12,34,567", '.', Some("1234567")),
            ("1.234,5 €", ',', Some("1234.5")),
            ("1\u{a0}234,5", ',', Some("1234.5")),
            ("-$5", '.', Some("-5")),
            ("$-5", '.', Some("-5")),
            ("($1,000)", '.', Some("-1000")),
            ("\u{2212}.5E+2", '.', Some("-0.5e2")),
            ("+007", '.', Some("7")),
            ("1,5", '.', None),
            ("0,123", '.', None),
            ("1.5", ',', None),
            ("--5", '.', None),
            ("5%", '.', None),
            (".", '.', None),
            ("1e", '.', None),
        ] {
            assert_eq!(Numeral::new(text, mark).map(|numeral| numeral.plain()).as_deref(), plain, "{text}");
        }
    }

    #[test]
    fn exactness_is_judged() {
        let numeral = |text| Numeral::new(text, '.').unwrap();
        assert_eq!(numeral("1.50e1").scaled(0), Some(15));
        assert_eq!(numeral("-1.5").scaled(3), Some(-1500));
        assert_eq!(numeral("1.55").scaled(1), None);
        assert_eq!(numeral("1e40").scaled(0), None);
        for text in ["0.30000000000000004", "0.10000000000000001", "1.000000000000000056e-01", "5e-324", "0.0"] {
            assert!(numeral(text).fits_float(), "{text}");
        }
        for text in ["9007199254740993.0", "0.12345678901234567890123", "1e999", "1e-999"] {
            assert!(!numeral(text).fits_float(), "{text}");
        }
    }
}
