//! The `.deflate` files of Hadoop: zlib streams.
//!
//! Most readers stop after one stream, so the pieces that the lanes pack are joined into a single one. A piece is
//! deflate blocks that end on a byte, then the checksum and the length of their text.

use std::io::{self, BufRead, Read, Write};

use flate2::bufread::ZlibDecoder;

const HEADER: [u8; 2] = [0x78, 0x9c];
const EMPTY_LAST_BLOCK: [u8; 2] = [0x03, 0x00];
const ADLER_MODULUS: u64 = 65521;

/// `text` as a piece for [`Stream::append`].
pub(crate) fn pack(text: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(text)?;
    encoder.flush()?;
    let blocks_end = encoder.get_ref().len();
    let whole = encoder.finish()?;
    Ok([&whole[HEADER.len()..blocks_end], &whole[whole.len() - 4..], &(text.len() as u64).to_be_bytes()].concat())
}

/// A stream under way: the two sums of its Adler-32 checksum.
pub(crate) struct Stream {
    low: u64,
    high: u64,
}

impl Stream {
    pub fn begin(to: &mut dyn Write) -> io::Result<Stream> {
        to.write_all(&HEADER).map(|()| Stream { low: 1, high: 0 })
    }

    pub fn append(&mut self, piece: &[u8], to: &mut dyn Write) -> io::Result<()> {
        let (blocks, trailer) = piece.split_last_chunk::<12>().ok_or(io::ErrorKind::InvalidInput)?;
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        let (high, low, length) = (number(&trailer[..2]), number(&trailer[2..4]), number(&trailer[4..]));
        let carried = self.low + ADLER_MODULUS - 1;
        self.high = (self.high + high + length % ADLER_MODULUS * carried) % ADLER_MODULUS;
        self.low = (carried + low) % ADLER_MODULUS;
        to.write_all(blocks)
    }

    pub fn finish(self, to: &mut dyn Write) -> io::Result<()> {
        to.write_all(
            [EMPTY_LAST_BLOCK, (self.high as u16).to_be_bytes(), (self.low as u16).to_be_bytes()].as_flattened(),
        )
    }
}

/// Unpacks any number of streams that are laid end to end.
pub(crate) struct Decoder<R>(Option<ZlibDecoder<R>>);

impl<R: BufRead> Decoder<R> {
    pub fn new(packed: R) -> Self {
        Decoder(Some(ZlibDecoder::new(packed)))
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(stream) = &mut self.0 {
            let count = stream.read(buffer)?;
            if count > 0 || buffer.is_empty() || stream.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
            self.0 = self.0.take().map(|ended| ZlibDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_make_one_stream_and_every_stream_is_read() {
        let mut random = fastrand::Rng::with_seed(1);
        let texts = [0, 70_000, 1, 300].map(|length| (0..length).map(|_| random.u8(200..)).collect::<Vec<u8>>());
        let mut file = Vec::new();
        let mut stream = Stream::begin(&mut file).unwrap();
        texts.iter().for_each(|text| stream.append(&pack(text).unwrap(), &mut file).unwrap());
        stream.finish(&mut file).unwrap();

        let read = |reader: &mut dyn Read| {
            let mut text = Vec::new();
            reader.read_to_end(&mut text).map(|_| text)
        };
        assert_eq!(read(&mut ZlibDecoder::new(&file[..])).unwrap(), texts.concat());
        assert_eq!(read(&mut Decoder::new(&file.repeat(2)[..])).unwrap(), texts.concat().repeat(2));
        assert!(read(&mut Decoder::new(&file[..file.len() - 1])).is_err());
    }
}
