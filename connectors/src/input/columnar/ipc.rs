//! Arrow IPC, in its file and stream forms. Of each record batch, only the buffers of wanted columns are read.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, MutableArrayData, RecordBatch, layout, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::ipc::convert::try_fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow::ipc::{self, MetadataVersion, root_as_footer, root_as_message};
use millrun_engine::{make_batch, unpin};

use super::super::positioned::{Handle, append_at};
use super::{Batches, Decoded, Portion, Portions, Request, check_unchanged};

const MAGIC: &[u8] = b"ARROW1";
/// The file form ends with the length of its footer and [`MAGIC`].
const TRAILER_BYTES: usize = 10;
/// Comes before the length of a message, except in the oldest files.
const CONTINUATION: [u8; 4] = [0xff; 4];
/// Enough for any Arrow type.
const ALIGNMENT: usize = 16;

const CUT_OFF: &str = "the file is cut off, or is not Arrow";

#[derive(Clone)]
struct Stored {
    file: Arc<Handle>,
    size: u64,
}

/// One message's header, and where its body is.
struct Message {
    header: Vec<u8>,
    body: u64,
    end: u64,
}

impl Message {
    fn parse(&self) -> Decoded<ipc::Message<'_>> {
        Ok(root_as_message(&self.header).map_err(|_| "a message is damaged")?)
    }
}

type Messages = Box<dyn Iterator<Item = Decoded<Message>> + Send>;

impl Stored {
    fn read(&self, offset: u64, length: usize) -> Decoded<Vec<u8>> {
        if offset.saturating_add(length as u64) > self.size {
            return Err(CUT_OFF.into());
        }
        let mut bytes = Vec::new();
        append_at(&self.file, &mut bytes, offset, length)?;
        Ok(bytes)
    }

    fn array<const N: usize>(&self, offset: u64) -> Decoded<[u8; N]> {
        Ok(self.read(offset, N)?.as_slice().try_into()?)
    }

    /// The message at `offset`, unless the stream ends there.
    fn message(&self, mut offset: u64) -> Decoded<Option<Message>> {
        if offset == self.size {
            return Ok(None);
        }
        let mut length = self.array(offset)?;
        if length == CONTINUATION {
            offset += 4;
            length = self.array(offset)?;
        }
        let length = u32::from_le_bytes(length);
        if length == 0 {
            return Ok(None);
        }
        let body = offset + 4 + u64::from(length);
        let mut message = Message { header: self.read(offset + 4, length as usize)?, body, end: body };
        message.end = body.saturating_add(u64::try_from(message.parse()?.bodyLength())?);
        if message.end > self.size { Err(CUT_OFF.into()) } else { Ok(Some(message)) }
    }

    /// The schema, and the messages that follow, with each dictionary before the batches that use it.
    fn contents(self) -> Decoded<(Schema, Messages)> {
        if self.array::<6>(0)? == MAGIC { self.file_contents() } else { self.stream_contents() }
    }

    fn file_contents(self) -> Decoded<(Schema, Messages)> {
        let trailer = self.size.checked_sub(TRAILER_BYTES as u64).ok_or(CUT_OFF)?;
        let length = read_footer_length(self.array(trailer)?).map_err(|_| CUT_OFF)?;
        let footer = self.read(trailer.checked_sub(length as u64).ok_or(CUT_OFF)?, length)?;
        let footer = root_as_footer(&footer).map_err(|_| "its footer is damaged")?;
        let blocks = footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten();
        let offsets: Vec<u64> = blocks.map(|block| block.offset() as u64).collect();
        let messages = offsets.into_iter().map(move |offset| Ok(self.message(offset)?.ok_or(CUT_OFF)?));
        Ok((convert(footer.schema())?, Box::new(messages)))
    }

    fn stream_contents(self) -> Decoded<(Schema, Messages)> {
        let first = self.message(0)?.ok_or(CUT_OFF)?;
        let mut next = Some(first.end);
        let messages = iter::from_fn(move || {
            let offset = next.take()?;
            match self.message(offset) {
                Ok(Some(message)) => {
                    next = Some(message.end);
                    Some(Ok(message))
                }
                Ok(None) if self.size - offset > 8 => Some(Err("more bytes follow the end of the stream".into())),
                other => other.transpose(),
            }
        });
        Ok((convert(first.parse()?.header_as_schema())?, Box::new(messages)))
    }
}

fn convert(schema: Option<ipc::Schema<'_>>) -> Decoded<Schema> {
    let schema = schema.ok_or("it has no schema")?;
    if !schema.endianness().equals_to_target_endianness() {
        return Err("it was written with another byte order".into());
    }
    Ok(try_fb_to_schema(schema)?)
}

pub(super) fn schema(file: Arc<Handle>, size: u64) -> Decoded<Schema> {
    Ok(Stored { file, size }.contents()?.0)
}

pub(super) fn portions(file: Arc<Handle>, size: u64, planned: &Schema, request: Request) -> Decoded<Portions> {
    let stored = Stored { file, size };
    let (schema, messages) = stored.clone().contents()?;
    check_unchanged(&schema, planned)?;
    let columns = request.columns.iter().map(|column| column.0).collect();
    let reader = Arc::new(Reader { stored, schema: Arc::new(schema), columns, request });
    let (mut dictionaries, mut rows_before) = (Arc::new(HashMap::new()), 0);
    let mut take = move |message: Message| -> Decoded<Option<Portion>> {
        let (parsed, bytes) = (message.parse()?, message.end - message.body);
        if let Some(dictionary) = parsed.header_as_dictionary_batch() {
            let body = Buffer::from_vec(reader.stored.read(message.body, bytes as usize)?);
            read_dictionary(&body, dictionary, &reader.schema, Arc::make_mut(&mut dictionaries), &parsed.version())?;
            return Ok(None);
        }
        let start = rows_before;
        rows_before += u64::try_from(batch_header(&parsed)?.length())?;
        let (reader, dictionaries) = (reader.clone(), dictionaries.clone());
        Ok(Some(Portion { start, bytes, open: Box::new(move || reader.read(message, start == 0, &dictionaries)) }))
    };
    Ok(Box::new(messages.filter_map(move |message| message.and_then(&mut take).transpose())))
}

fn batch_header<'a>(message: &ipc::Message<'a>) -> Decoded<ipc::RecordBatch<'a>> {
    Ok(message.header_as_record_batch().ok_or("a message is not a record batch")?)
}

struct Reader {
    stored: Stored,
    schema: SchemaRef,
    columns: Vec<usize>,
    request: Request,
}

impl Reader {
    fn read(&self, mut message: Message, is_first: bool, dictionaries: &HashMap<i64, ArrayRef>) -> Decoded<Batches> {
        let body = self.gather(&mut message, is_first)?;
        let (parsed, schema) = (message.parse()?, self.schema.clone());
        let (header, version) = (batch_header(&parsed)?, parsed.version());
        let batch = read_record_batch(&body, header, schema, dictionaries, Some(&self.columns), &version)?;
        let (rows, columns) = (batch.num_rows(), batch.columns().iter());
        let is_shared = |column: &&ArrayRef| column.as_any_dictionary_opt().is_some();
        let own = columns.filter(|column| !is_shared(column)).map(|column| column.to_data().get_slice_memory_size());
        let step = self.request.batch_rows(own.sum::<Result<usize, _>>()? / rows.max(1));
        Ok(Box::new((0..rows).step_by(step).map(move |start| match rows <= step {
            true => Ok(batch.clone()),
            false => copy_rows(&batch, start, step.min(rows - start)),
        })))
    }

    /// Reads the wanted buffers side by side, and rewrites their offsets in the header to match.
    fn gather(&self, message: &mut Message, is_first: bool) -> Decoded<Buffer> {
        let parsed = message.parse()?;
        let header = batch_header(&parsed)?;
        let buffers = header.buffers().ok_or("a record batch lists no buffers")?;
        let mut data_counts = header.variadicBufferCounts().into_iter().flatten();
        let (mut wanted, mut next) = (Vec::new(), 0_usize);
        for (column, field) in self.schema.fields().iter().enumerate() {
            let end = next.saturating_add(count_buffers(field.data_type(), parsed.version(), &mut data_counts));
            if end > buffers.len() {
                return Err("a record batch has too few buffers".into());
            }
            for index in (next..end).filter(|_| self.columns.contains(&column)) {
                let (offset, length) = (buffers.get(index).offset(), buffers.get(index).length());
                let (start, length) = (message.body + u64::try_from(offset)?, usize::try_from(length)?);
                if start.saturating_add(length as u64) > message.end {
                    return Err("a buffer lies outside its record batch".into());
                }
                wanted.push((index, start, length));
            }
            next = end;
        }
        let size: usize = wanted.iter().map(|(.., length)| length.next_multiple_of(ALIGNMENT)).sum();
        let mut needed = size as u64;
        for &(_, start, _) in wanted.iter().filter(|(.., length)| header.compression().is_some() && *length >= 8) {
            // A packed buffer starts with its unpacked length.
            needed = needed.saturating_add(i64::from_le_bytes(self.stored.array(start)?).max(0) as u64);
        }
        // Any lane may be reading one of the other batches.
        let factor = 2 * if is_first { 1 } else { self.request.context.lanes() as u64 };
        if needed > self.request.context.memory() as u64 / factor {
            let advice = if factor > 2 { ", or fewer --threads" } else { "" };
            return Err(
                format!("a record batch of {needed} bytes needs a --memory of {factor} times that{advice}").into()
            );
        }
        let list = buffers.bytes().as_ptr() as usize - message.header.as_ptr() as usize;
        let mut body = Vec::with_capacity(size);
        for (index, start, length) in wanted {
            let entry = list + index * size_of::<ipc::Buffer>();
            let moved = ipc::Buffer::new(body.len() as i64, length as i64);
            message.header[entry..entry + moved.0.len()].copy_from_slice(&moved.0);
            append_at(&self.stored.file, &mut body, start, length)?;
            body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
        }
        Ok(Buffer::from_vec(body))
    }
}

/// The number of buffers that a column has in a record batch. `data_counts` gives those of each view type in turn.
fn count_buffers(data_type: &DataType, version: MetadataVersion, data_counts: &mut dyn Iterator<Item = i64>) -> usize {
    use DataType::*;
    let own = layout(data_type);
    let has_nulls = own.can_contain_null_mask || matches!(data_type, Union(..)) && version < MetadataVersion::V5;
    let data = if own.variadic { data_counts.next().unwrap_or(0) as usize } else { 0 };
    let children = match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => vec![item],
        FixedSizeList(item, _) | Map(item, _) => vec![item],
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(ends, values) => vec![ends, values],
        _ => Vec::new(),
    };
    let nested = children.into_iter().map(|child| count_buffers(child.data_type(), version, data_counts));
    nested.chain([own.buffers.len(), usize::from(has_nulls), data]).fold(0, usize::saturating_add)
}

/// A slice would keep all of a large batch alive, and be charged for it by every actor that holds it.
fn copy_rows(batch: &RecordBatch, start: usize, rows: usize) -> Decoded<RecordBatch> {
    let copy = |column: &ArrayRef| -> Decoded<ArrayRef> {
        let slice = column.slice(start, rows);
        Ok(match slice.data_type() {
            DataType::Utf8View | DataType::BinaryView => unpin(slice)?,
            DataType::Dictionary(..) | DataType::RunEndEncoded(..) => slice,
            _ => {
                let data = slice.to_data();
                let mut copy = MutableArrayData::new(vec![&data], false, rows);
                copy.try_extend(0, 0, rows)?;
                make_array(copy.freeze())
            }
        })
    };
    let columns = batch.columns().iter().map(copy).collect::<Decoded<_>>()?;
    Ok(make_batch(batch.schema(), columns, rows)?)
}
