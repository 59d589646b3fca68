//! The second actor of each lane of a stream, which turns chunks into rows and lets events through.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use millrun_engine::{Arrival, Event, Operator, Outbox, Packet, Result};

use super::intake::Content;
use super::judge::{Judge, check_header};
use super::queue::Note;
use super::sample::Table;
use super::source::Notes;
use crate::input::decode_lines;
use crate::records::{Decoder, Layout};

/// A decoder keeps buffers several times the size of a chunk, so a lane can't have one for each connection.
const MOST_DECODERS: usize = 4;

/// What the chunks of a stream become.
#[derive(Clone)]
pub(super) enum Columns {
    Lines { words_only: bool },
    Table(Arc<Table>),
}

pub(super) struct Decode {
    notes: Notes,
    columns: Columns,
    /// No rows, in the schema of the latest batch.
    empty: RecordBatch,
    /// The newest first.
    decoders: VecDeque<(Arc<Layout>, Decoder)>,
    judge: Judge,
}

impl Decode {
    pub fn new(notes: Notes, columns: Columns, schema: &SchemaRef, judge: Judge) -> Decode {
        Decode { notes, columns, empty: RecordBatch::new_empty(schema.clone()), decoders: VecDeque::new(), judge }
    }

    /// Sends the good rows of `packet`, and says whether there were any.
    fn decode(&mut self, packet: &Packet, content: Content, out: &mut Outbox) -> Result<bool> {
        let Decode { columns, empty, decoders, judge, .. } = self;
        let mut has_rows = false;
        match (content, &*columns) {
            (Content::Lines(count), &Columns::Lines { words_only }) => {
                let outcome = decode_lines(packet, words_only, &judge.rejects, |lines, origin| {
                    // A line is its own record.
                    let batch = RecordBatch::try_new(empty.schema(), vec![lines; empty.num_columns()])?;
                    out.send(Packet { origin: Some(origin), ..packet.with(batch) });
                    judge.rejects.note_good_row();
                    has_rows = true;
                    Ok(())
                });
                judge.count(|_| count as usize);
                outcome?;
            }
            (Content::Header(layout), Columns::Table(table)) => {
                check_header(&layout, &table.names).or_else(|error| judge.refuse_lines(packet, &error.to_string()))?;
            }
            (Content::Records(layout), Columns::Table(table)) => {
                let known = decoders.iter().position(|(known, _)| Arc::ptr_eq(known, &layout));
                if known.is_none() {
                    if let Err(error) = check_header(&layout, &table.names) {
                        return judge.refuse_lines(packet, &error.to_string()).map(|()| false);
                    }
                    decoders.truncate(MOST_DECODERS - 1);
                    decoders.push_front((layout.clone(), layout.decoder(&table.shape)));
                }
                let batch = judge.decode(&mut decoders[known.unwrap_or(0)].1, packet)?;
                has_rows = batch.num_rows() > 0;
                if has_rows {
                    if batch.schema_ref() != empty.schema_ref() {
                        *empty = RecordBatch::new_empty(batch.schema());
                    }
                    out.send(packet.with(batch));
                }
            }
            (content, _) => judge.refuse_if_bad(packet, &content)?,
        }
        Ok(has_rows)
    }
}

impl Operator for Decode {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let Note { content, voice } = self.notes.lock().pop_front().unwrap_or_default();
        match packet.arrival {
            Some(Arrival { event: Event::Rows, time }) if self.decode(&packet, content, out)? => {
                voice.inspect(|voice| voice.spoke_at(time));
            }
            // Bad rows alone don't break an input's silence.
            Some(Arrival { event: Event::Rows, time }) => {
                let arrival = Some(Arrival { event: Event::Tick, time });
                out.send(Packet { origin: None, arrival, ..packet.with(self.empty.clone()) });
            }
            _ => out.send(packet.with(self.empty.clone())),
        }
        Ok(())
    }
}
