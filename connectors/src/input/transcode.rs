//! Turns bytes in any encoding into UTF-8.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use super::cut::Block;

const BUFFER_BYTES: usize = 32 << 10;
const MARKS: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

/// Stands for bytes that can't be decoded. It is not UTF-8 either, so the decoder of the format refuses its row.
const MALFORMED: u8 = 0xff;

/// A reader of UTF-8, and the length of the byte-order mark that was left out. A mark overrides `encoding`.
pub(super) fn to_utf8(
    mut reader: Box<dyn Read + Send>,
    encoding: &'static Encoding,
) -> io::Result<(Box<dyn Read + Send>, u64)> {
    // A live pipe must not be asked for more than it takes to tell.
    let mut head = Vec::new();
    while may_become_mark(&head) {
        if reader.by_ref().take(1).read_to_end(&mut head)? == 0 {
            break;
        }
    }
    let (encoding, mark) = Encoding::for_bom(&head).unwrap_or((encoding, 0));
    let reader = Cursor::new(head.split_off(mark)).chain(reader);
    if encoding == UTF_8 {
        return Ok((Box::new(reader), mark as u64));
    }
    let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    let decoder = Some(encoding.new_decoder_without_bom_handling());
    Ok((Box::new(Transcoder { reader, decoder, decoded: Cursor::default() }), 0))
}

fn may_become_mark(head: &[u8]) -> bool {
    MARKS.iter().any(|mark| mark.len() > head.len() && mark.starts_with(head))
}

/// Appends the UTF-8 of `input` to `text`.
fn decode(decoder: &mut Decoder, mut input: &[u8], last: bool, text: &mut Vec<u8>) {
    let mut end = text.len();
    loop {
        text.resize(text.len().max(end + BUFFER_BYTES.min(3 * input.len() + 16)), 0);
        let (result, read, written) = decoder.decode_to_utf8_without_replacement(input, &mut text[end..], last);
        (input, end) = (&input[read..], end + written);
        match result {
            DecoderResult::InputEmpty => return text.truncate(end),
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(..) => {
                text.resize(text.len().max(end + 1), 0);
                (text[end], end) = (MALFORMED, end + 1);
            }
        }
    }
}

/// As [`to_utf8`], for bytes that are handed over as they arrive.
pub(crate) enum Transcoding {
    /// The first bytes, while they may be the start of a mark.
    Undecided(Vec<u8>, &'static Encoding),
    Utf8,
    Other(Box<Decoder>),
}

impl Transcoding {
    pub fn new(encoding: &'static Encoding) -> Transcoding {
        Transcoding::Undecided(Vec::new(), encoding)
    }

    /// The text that `block` completes.
    pub fn push(&mut self, block: Block, last: bool) -> Block {
        match self {
            Transcoding::Utf8 => block,
            Transcoding::Other(decoder) => {
                let mut text = Vec::new();
                decode(decoder, block.bytes(), last, &mut text);
                Block::copy_of(&text)
            }
            Transcoding::Undecided(head, encoding) => {
                head.extend_from_slice(block.bytes());
                if may_become_mark(head) && !last {
                    return Block::empty(0);
                }
                let (encoding, mark) = Encoding::for_bom(head).unwrap_or((encoding, 0));
                let rest = Block::copy_of(&head[mark..]);
                *self = match encoding == UTF_8 {
                    true => Transcoding::Utf8,
                    false => Transcoding::Other(Box::new(encoding.new_decoder_without_bom_handling())),
                };
                self.push(rest, last)
            }
        }
    }
}

struct Transcoder<R> {
    reader: BufReader<R>,
    /// Gone once the input has ended.
    decoder: Option<Decoder>,
    decoded: Cursor<Vec<u8>>,
}

impl<R: Read> Read for Transcoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.decoded.read(buffer)?;
            let Some(decoder) = self.decoder.as_mut().filter(|_| count == 0 && !buffer.is_empty()) else {
                return Ok(count);
            };
            let input = self.reader.fill_buf()?;
            let last = input.is_empty();
            self.decoded.set_position(0);
            self.decoded.get_mut().clear();
            decode(decoder, input, last, self.decoded.get_mut());
            let read = input.len();
            self.reader.consume(read);
            if last {
                self.decoder = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1252};

    use super::*;

    fn decode(bytes: &[u8], encoding: &'static Encoding) -> Vec<u8> {
        let mut text = Vec::new();
        to_utf8(Box::new(Cursor::new(bytes.to_vec())), encoding).unwrap().0.read_to_end(&mut text).unwrap();
        text
    }

    #[test]
    fn a_mark_wins_over_the_label() {
        assert_eq!(decode(b"caf\xe9", WINDOWS_1252), "café".as_bytes());
        assert_eq!(decode(b"\xef\xbb\xbfcaf\xc3\xa9", WINDOWS_1252), "café".as_bytes());
        assert_eq!(decode(b"\xfe\xff\0h\0i", UTF_8), b"hi");
        assert_eq!(decode(b"\xef\xbb", UTF_8), b"\xef\xbb");
        let long = "𝄞 é\n".repeat(20_000);
        let utf16: Vec<u8> = format!("\u{feff}{long}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(decode(&utf16, UTF_8) == long.as_bytes());
    }

    #[test]
    fn what_cannot_be_decoded_stays_invalid() {
        assert_eq!(decode(b"\xff\xfeh\0i", UTF_8), b"h\xff");
        assert_eq!(decode(b"a\x81\nb", SHIFT_JIS), b"a\xff\nb");
    }
}
