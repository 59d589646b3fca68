//! The numbers in a page's header, which the `parquet` crate keeps to itself.

use std::collections::HashMap;
use std::io::{self, Read};

/// A field by its Thrift id, after that of the struct that it is in.
pub(super) type Id = [i64; 2];

pub(super) const UNPACKED_BYTES: Id = [0, 2];
pub(super) const STORED_BYTES: Id = [0, 3];
pub(super) const CHECKSUM: Id = [0, 4];
pub(super) const V1_ROWS: Id = [5, 1];
pub(super) const V1_ENCODING: Id = [5, 2];
pub(super) const V1_LEVEL_ENCODING: Id = [5, 3];
pub(super) const DICTIONARY_ENTRIES: Id = [7, 1];
pub(super) const V2_ROWS: Id = [8, 1];
pub(super) const V2_ENCODING: Id = [8, 4];
pub(super) const V2_DEFINITION_BYTES: Id = [8, 5];
pub(super) const V2_REPETITION_BYTES: Id = [8, 6];
pub(super) const V2_IS_COMPRESSED: Id = [8, 7];

/// A header holds that of its kind of page, which holds the statistics.
const MAX_DEPTH: usize = 3;

pub(super) struct Header {
    numbers: HashMap<Id, i64>,
    /// The bytes that it takes.
    pub length: u64,
}

impl Header {
    /// Reads Thrift's compact protocol. `None` if it has a type of field that no known header has.
    pub fn read(bytes: impl Read) -> Option<Header> {
        let (mut bytes, mut numbers) = (bytes.take(u64::MAX), HashMap::new());
        // The id of the latest field of each open struct.
        let mut path = vec![0_i64];
        while let Some(id) = path.last_mut() {
            let tag = byte(&mut bytes)?;
            if tag == 0 {
                path.pop();
                continue;
            }
            *id = if tag >> 4 == 0 { signed(&mut bytes)? } else { id.checked_add((tag >> 4).into())? };
            let number = match tag & 0xf {
                1 => 1,
                2 => 0,
                4..=6 => signed(&mut bytes)?,
                8 => {
                    let length = unsigned(&mut bytes)?;
                    io::copy(&mut bytes.by_ref().take(length), &mut io::sink()).ok()?;
                    continue;
                }
                12 if path.len() < MAX_DEPTH => {
                    path.push(0);
                    continue;
                }
                _ => return None,
            };
            match path[..] {
                [id] => numbers.insert([0, id], number),
                [outer, id] => numbers.insert([outer, id], number),
                _ => None,
            };
        }
        Some(Header { numbers, length: u64::MAX - bytes.limit() })
    }

    /// The bits of a field, all of which have 32.
    pub fn get(&self, id: Id) -> Option<u32> {
        self.numbers.get(&id).map(|&number| number as u32)
    }
}

fn byte(bytes: &mut impl Read) -> Option<u8> {
    let mut byte = [0];
    bytes.read_exact(&mut byte).ok().map(|()| byte[0])
}

fn unsigned(bytes: &mut impl Read) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = byte(bytes)?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn signed(bytes: &mut impl Read) -> Option<i64> {
    unsigned(bytes).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}
