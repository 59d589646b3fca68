//! Sorts rows into `key=value` folders.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use foldhash::HashMap;
use millrun_engine::{Error, Outbox, Packet, Result, Share, Step, batch_bytes, find_column, printable};

use super::cells::Dialect;
use super::encode::{Address, Encode};
use super::lines::cells_of;
use crate::input::NULL_VALUE;

/// The longest name that file systems take.
const MOST_NAME_BYTES: usize = 255;

const MOST_HELD_BYTES: usize = 256 << 20;

/// The rows that go to the encoder at once.
const BATCH_ROWS: usize = 8192;

/// About what a folder costs beyond its name and rows.
const FOLDER_BYTES: usize = 256;

/// The indexes of the columns called `names`, and the schema of the others.
pub(super) fn split_schema(schema: &SchemaRef, names: &[String]) -> Result<(Vec<usize>, SchemaRef)> {
    let mut keys = Vec::new();
    for name in names {
        let key = find_column(schema, name)?;
        if keys.contains(&key) {
            return Err(Error::Usage(format!("--partition-by names '{name}' twice")));
        }
        keys.push(key);
    }
    let rest = others(schema, &keys);
    if rest.is_empty() && !keys.is_empty() {
        return Err(Error::Usage("--partition-by names every column, which leaves none for the files".into()));
    }
    Ok((keys, Arc::new(schema.project(&rest)?)))
}

fn others(schema: &Schema, keys: &[usize]) -> Vec<usize> {
    (0..schema.fields().len()).filter(|column| !keys.contains(column)).collect()
}

/// Holds rows as long as memory allows, so that each folder gets few, large pieces.
pub(super) struct Partitioner {
    keys: Vec<usize>,
    encoder: Box<dyn Encode>,
    share: Share,
    batches: Vec<RecordBatch>,
    /// The index in `folders` of each part and key values that have been seen.
    known: HashMap<Box<[u8]>, usize>,
    /// Each folder's rows, as (batch, row).
    folders: Vec<(Address, Vec<(usize, usize)>)>,
    sequence: u64,
    held_bytes: usize,
    emptying: bool,
}

impl Partitioner {
    pub fn new(keys: Vec<usize>, encoder: Box<dyn Encode>, share: Share) -> Self {
        let (batches, known, folders) = Default::default();
        Partitioner { keys, encoder, share, batches, known, folders, sequence: 0, held_bytes: 0, emptying: false }
    }

    /// The index of the folder whose `identity` is this `part` and then the values of the `keys`.
    fn folder_of(&mut self, identity: &[u8], keys: &Schema, part: usize) -> Result<usize> {
        if let Some(&folder) = self.known.get(identity) {
            return Ok(folder);
        }
        let path = folder_path(keys, &identity[size_of::<usize>()..])?;
        self.held_bytes += FOLDER_BYTES + 2 * path.len();
        self.known.insert(identity.into(), self.folders.len());
        self.folders.push((Address { folder: Some(path.into()), part }, Vec::new()));
        Ok(self.folders.len() - 1)
    }
}

impl Encode for Partitioner {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let rest = packet.batch.project(&others(packet.batch.schema_ref(), &self.keys))?;
        if self.batches.first().is_some_and(|held| held.schema_ref() != rest.schema_ref()) {
            self.flush_at_once(out)?;
        }
        let keys = packet.batch.project(&self.keys)?;
        let cells = cells_of(&keys, Dialect::Plain)?;
        // Within a batch, equal views are equal text, so a lone key of text is spelled out once for each.
        let views =
            keys.column(0).as_string_view_opt().filter(|text| keys.num_columns() == 1 && text.null_count() == 0);
        let (mut by_view, mut identity) = (HashMap::default(), Vec::new());
        for row in 0..rest.num_rows() {
            let view = views.map(|text| text.views()[row]);
            let folder = match view.and_then(|view| by_view.get(&view)) {
                Some(&folder) => folder,
                None => {
                    identity.clear();
                    identity.extend_from_slice(&packet.part.to_le_bytes());
                    cells.iter().for_each(|cells| cells.put_delimited(row, &mut identity));
                    let folder = self.folder_of(&identity, keys.schema_ref(), packet.part)?;
                    by_view.extend(view.map(|view| (view, folder)));
                    folder
                }
            };
            self.folders[folder].1.push((self.batches.len(), row));
        }
        self.held_bytes += batch_bytes(&rest) + 2 * rest.num_rows() * size_of::<(usize, usize)>();
        self.batches.push(rest);
        self.sequence = packet.sequence;
        // The encoded pieces need room too.
        if self.held_bytes >= (self.share.bytes() / 2).min(MOST_HELD_BYTES) { self.flush(out) } else { Ok(()) }
    }

    fn flush(&mut self, _: &mut Outbox) -> Result<()> {
        self.emptying = true;
        Ok(())
    }

    /// One folder at a time: the pieces of many small ones take far more memory than their rows.
    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        if !self.emptying {
            return Ok(Step::Done);
        }
        let Some((address, mut rows)) = self.folders.pop() else {
            self.batches.clear();
            self.known.clear();
            (self.held_bytes, self.emptying) = (0, false);
            return Ok(Step::Done);
        };
        for rows in rows.chunks_mut(BATCH_ROWS) {
            // Gathering costs a little for each batch that it is shown, so show it only those that it needs.
            let (mut sources, mut last) = (Vec::new(), None);
            for (batch, _) in rows.iter_mut() {
                if last.replace(*batch) != Some(*batch) {
                    sources.push(&self.batches[*batch]);
                }
                *batch = sources.len() - 1;
            }
            let batch = interleave_record_batch(&sources, rows)?;
            self.encoder.push(address.clone().packet(self.sequence, batch), out)?;
        }
        self.encoder.flush_at_once(out)?;
        Ok(Step::More)
    }
}

/// The folders for `values`, which are [delimited](super::cells::Cells::put_delimited).
fn folder_path(keys: &Schema, values: &[u8]) -> Result<String> {
    let mut levels = Vec::new();
    for (field, value) in keys.fields().iter().zip(values.split_inclusive(|&byte| byte >= 0xfe)) {
        // Readers skip names that start with `_` or `.`.
        let name = escaped(field.name(), field.name().starts_with(['_', '.']));
        let level = match value {
            [text @ .., 0xff] => {
                let text = String::from_utf8_lossy(text);
                format!("{name}={}", escaped(&text, text == NULL_VALUE))
            }
            _ => format!("{name}={NULL_VALUE}"),
        };
        if level.len() > MOST_NAME_BYTES {
            return Err(Error::Data(format!(
                "--partition-by: the folder {:.60}… would have a name of more than {MOST_NAME_BYTES} bytes",
                printable(&level)
            )));
        }
        levels.push(level);
    }
    Ok(levels.join("/"))
}

/// `text` with all but letters, digits and `-_.` percent-encoded, and its first character too if `disguise` is set.
fn escaped(text: &str, disguise: bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (index, c) in text.chars().enumerate() {
        if (c.is_alphanumeric() || matches!(c, '-' | '_' | '.')) && !(disguise && index == 0) {
            escaped.push(c);
        } else {
            escaped.extend(c.encode_utf8(&mut [0; 4]).bytes().map(percent_encoding::percent_encode_byte));
        }
    }
    escaped
}
