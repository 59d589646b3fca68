//! Reads columns whose decoders don't fit in memory together: one at a time, into a temporary file, and then side by
//! side from there.

use std::io::{BufReader, BufWriter, Seek};
use std::iter;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use millrun_engine::{Context, counter, unpin};

use super::super::positioned::Handle;
use super::parquet::Positioned;
use super::{Batches, Decoded, spelled_bytes};

const WRITE_BUFFER_BYTES: usize = 256 << 10;
const READ_BUFFER_BYTES: usize = 4 << 10;

/// Joins the batches of `columns`, which have one column each, and the same numbers of rows.
pub(super) fn side_by_side(columns: impl Iterator<Item = Decoded<Batches>>, context: &Context) -> Decoded<Batches> {
    let (file, mut starts) = (context.temp_file()?, Vec::new());
    let failed = |cause| context.temp_error(cause);
    let unwritten = |error| match error {
        arrow::error::ArrowError::IoError(_, cause) => failed(cause),
        other => other.into(),
    };
    for batches in columns {
        starts.push((&file).stream_position().map_err(failed)?);
        let mut writer = None;
        for batch in batches? {
            context.check_cancelled()?;
            let batch = batch?;
            let writer = match &mut writer {
                Some(writer) => writer,
                none => {
                    let buffered = BufWriter::with_capacity(WRITE_BUFFER_BYTES, &file);
                    none.insert(StreamWriter::try_new(buffered, batch.schema_ref()).map_err(unwritten)?)
                }
            };
            writer.write(&RecordBatch::try_new(batch.schema(), vec![compact(batch.column(0))?])?).map_err(unwritten)?;
        }
        writer.map(|mut writer| writer.finish().and_then(|()| writer.flush())).transpose().map_err(unwritten)?;
    }
    let size = (&file).stream_position().map_err(failed)?;
    context.counter(counter::SPILLED_BYTES).add(size as usize);

    let file = Arc::new(Handle::File(file));
    let open = |offset| {
        let column = Positioned { file: file.clone(), size, offset };
        StreamReader::try_new(BufReader::with_capacity(READ_BUFFER_BYTES, column), None)
    };
    let mut readers = starts.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let schema =
        Arc::new(Schema::new(Vec::from_iter(readers.iter().map(|reader| reader.schema().fields()[0].clone()))));
    Ok(Box::new(iter::from_fn(move || {
        let columns = readers.iter_mut().map(|reader| Some(reader.next()?.map(|batch| batch.column(0).clone())));
        let columns: Result<Vec<ArrayRef>, _> = columns.collect::<Option<_>>()?;
        Some(columns.and_then(|columns| RecordBatch::try_new(schema.clone(), columns)).map_err(Into::into))
    })))
}

/// `column` without the rest of the pages that its strings lie in, unless they repeat so much that those are smaller.
fn compact(column: &ArrayRef) -> Decoded<ArrayRef> {
    Ok(if spelled_bytes(column) > column.get_buffer_memory_size() { column.clone() } else { unpin(column.clone())? })
}
