//! The tokenizing map.

mod normalize;
mod scan;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray, UInt32Array};
use arrow::buffer::Buffer;
use arrow::compute::{cast, take};
use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_engine::{Error, Result, TEXT, vectorized, views_of_spans};
use unicode_segmentation::UnicodeSegmentation;

use self::normalize::Normalizer;

/// Views hold 32-bit offsets, and normalising can lengthen a text.
const MAX_BATCH_BYTES: usize = 1 << 30;
/// Room for the padding, and for a few words that normalising rewrites.
const SPARE_BYTES: usize = 512;

/// Splits text into words, in Unicode normal form C.
#[derive(Clone)]
pub struct Tokenizer {
    by_word_boundaries: bool,
    normalizer: Normalizer,
    edges: Vec<u32>,
}

impl Tokenizer {
    /// A tokenizer that splits at white space or, with `by_word_boundaries`, by UAX #29, dropping punctuation.
    pub fn new(lowercase: bool, by_word_boundaries: bool) -> Tokenizer {
        Tokenizer { by_word_boundaries, normalizer: Normalizer::new(lowercase), edges: Vec::new() }
    }

    /// The schema that [`Tokenizer::apply`] gives for `input`.
    pub fn schema(input: &Schema) -> SchemaRef {
        let word = Arc::new(Field::new("word", TEXT, false));
        Arc::new(Schema::new(std::iter::once(word).chain(input.fields().iter().skip(1).cloned()).collect::<Vec<_>>()))
    }

    /// One row for each word of the first column, with the other columns repeated.
    pub fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = cast(batch.column(0), &TEXT)?;
        let (text, row_ends) = vectorized(
            #[inline(always)]
            || self.join_rows(rows.as_string_view()),
        );
        if text.len() > MAX_BATCH_BYTES {
            return Err(Error::Data(format!("a text without white space is over {} GiB long", MAX_BATCH_BYTES >> 30)));
        }
        let mut columns: Vec<ArrayRef> = vec![Arc::new(self.split(text))];
        if batch.num_columns() > 1 {
            let mut row = 0;
            let rows = UInt32Array::from_iter_values(self.edges.iter().step_by(2).map(|&start| {
                row += row_ends[row..].iter().take_while(|&&end| end <= start as usize).count();
                row as u32
            }));
            for column in &batch.columns()[1..] {
                columns.push(take(column, &rows, None)?);
            }
        }
        Ok(RecordBatch::try_new(Self::schema(batch.schema_ref()), columns)?)
    }

    /// Puts all rows into one padded text, and gives the offset at which each ends.
    #[inline(always)]
    fn join_rows(&self, rows: &StringViewArray) -> (Vec<u8>, Vec<usize>) {
        let mut text =
            Vec::with_capacity(rows.lengths().map(|length| length as usize + 1).sum::<usize>() + SPARE_BYTES);
        let mut row_ends = Vec::with_capacity(rows.len());
        for row in rows.iter().map(Option::unwrap_or_default) {
            if !self.by_word_boundaries {
                self.normalizer.append(row, &mut text);
                text.push(b' ');
            } else {
                let mut append = |piece: &str| {
                    self.normalizer.append(piece, &mut text);
                    text.push(b' ');
                };
                for piece in row.split_ascii_whitespace() {
                    let is_plain = piece.bytes().all(|byte| byte.is_ascii_alphanumeric());
                    if is_plain { append(piece) } else { piece.unicode_words().for_each(&mut append) }
                }
            }
            row_ends.push(text.len());
        }
        scan::pad(&mut text);
        (text, row_ends)
    }

    fn split(&mut self, mut text: Vec<u8>) -> StringViewArray {
        let complex = vectorized(
            #[inline(always)]
            || self.normalizer.simplify(&mut text),
        );
        scan::find_edges(&text, &mut self.edges);
        let words = self.edges.as_chunks::<2>().0;
        let mut views = views_of_spans(&text, words);

        let mut next = 0;
        for offset in complex {
            if words.get(next).is_none_or(|&[start, _]| offset < start) {
                continue;
            }
            next += words[next..].partition_point(|&[_, end]| end <= offset);
            let [start, end] = words[next].map(|edge| edge as usize);
            let exact = self.normalizer.word(&String::from_utf8_lossy(&text[start..end]));
            views[next] = arrow::array::make_view(exact.as_bytes(), 0, text.len() as u32);
            text.extend_from_slice(exact.as_bytes());
            next += 1;
        }
        // SAFETY: each view is of bytes in `text` that lie between ASCII spaces of valid UTF-8, in which only whole
        // characters were replaced, or of a whole string. The tests validate the arrays in full.
        unsafe { StringViewArray::new_unchecked(views.into(), vec![Buffer::from_vec(text)].into(), None) }
    }
}

#[cfg(test)]
mod tests {
    use unicode_normalization::UnicodeNormalization;

    use super::*;

    fn words_of(tokenizer: &mut Tokenizer, rows: &[&str]) -> Vec<String> {
        let rows: ArrayRef = Arc::new(StringViewArray::from_iter_values(rows));
        let words = tokenizer.apply(&RecordBatch::try_from_iter([("line", rows)]).unwrap()).unwrap();
        words.column(0).to_data().validate_full().unwrap();
        words.column(0).as_string_view().iter().map(|word| word.unwrap().to_string()).collect()
    }

    fn check(tokenizer: &mut Tokenizer, lowercase: bool, text: &str) {
        let normal = |word: &str| if lowercase { word.to_lowercase().nfc().collect() } else { word.nfc().collect() };
        let expected: Vec<String> = text.split_whitespace().map(normal).collect();
        assert_eq!(words_of(tokenizer, &[text]), expected);
    }

    #[test]
    fn random_text_splits_as_the_standard_library_does() {
        let alphabet: Vec<char> =
            "aaeEZ.  \t\n\x0b\x1c\0éÉПпΣσİẞÅ\u{212b}\u{301}\u{323}\u{a0}\u{85}\u{2000}\u{3000}日\u{1100}\u{1161}\u{11a8}가\
             \u{9c7}\u{9be}\u{94d}\u{5b0}\u{5b1}😀𐐀"
                .chars()
                .collect();
        let mut random = fastrand::Rng::with_seed(7);
        for lowercase in [true, false] {
            let mut tokenizer = Tokenizer::new(lowercase, false);
            for _ in 0..1500 {
                let text: String = (0..random.usize(..200)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
                check(&mut tokenizer, lowercase, &text);
            }
        }
    }

    #[test]
    fn every_character_of_the_basic_plane_is_normalised() {
        let text: String = ('\u{80}'..='\u{ffff}').flat_map(|c| ['A', c, ' ']).collect();
        check(&mut Tokenizer::new(true, false), true, &text);
    }

    #[test]
    fn word_boundaries_drop_punctuation_and_rows_do_not_fuse() {
        let words = words_of(&mut Tokenizer::new(true, true), &["Don't stop, (3.5) now", "then—go!"]);
        assert_eq!(words, ["don't", "stop", "3.5", "now", "then", "go"]);
    }
}
