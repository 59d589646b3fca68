//! The steps that need to see all rows in order.

use millrun_engine::{Counter, Operator, Outbox, Packet, Result, Saved, Snapshot};

use crate::batch::data_bytes;
use crate::sort::Trim;

/// Takes ordered packets as a single actor. It trims them, cuts them into even parts, and numbers them anew.
pub struct Sequencer {
    trim: Trim,
    columns: Option<usize>,
    even_parts: Option<(usize, Counter, u64)>,
    group_bytes: usize,
    rows_seen: u64,
    sequence: u64,
    open_bytes: Option<usize>,
}

impl Sequencer {
    /// Passes on what `trim` keeps, with a new sequence number for every `group_bytes`.
    pub fn new(trim: Trim, group_bytes: usize) -> Sequencer {
        Sequencer { trim, columns: None, even_parts: None, group_bytes, rows_seen: 0, sequence: 0, open_bytes: None }
    }

    /// Passes on only the first `columns` columns.
    pub fn showing(self, columns: usize) -> Sequencer {
        Sequencer { columns: Some(columns), ..self }
    }

    /// Cuts the input into `parts` of equal size, up to a `limit`. `rows` counts all of it by the time that the first
    /// row arrives.
    pub fn in_parts(self, parts: usize, rows: Counter, limit: Option<usize>) -> Sequencer {
        Sequencer { even_parts: Some((parts, rows, limit.map_or(u64::MAX, |limit| limit as u64))), ..self }
    }

    /// Takes it that `rows` rows, which others were given, come before its own.
    pub fn after(self, rows: u64) -> Sequencer {
        Sequencer { rows_seen: rows, ..self }
    }

    fn send(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let mut batch = self.trim.apply(packet.batch)?;
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if let Some(columns) = self.columns {
            batch = batch.project(&Vec::from_iter(0..columns))?;
        }
        let bytes = self.open_bytes.unwrap_or(0) + data_bytes(&batch);
        self.open_bytes = Some(bytes);
        out.send(Packet { batch, sequence: self.sequence, ..packet });
        if bytes >= self.group_bytes { self.end(out) } else { Ok(()) }
    }
}

impl Operator for Sequencer {
    fn push(&mut self, packet: Packet, out: &mut Outbox) -> Result<()> {
        let Some((parts, rows, limit)) = &self.even_parts else { return self.send(packet, out) };
        let (parts, total) = (*parts as u128, u128::from(rows.get().min(*limit).max(1)));
        let mut rest = packet.batch.clone();
        while rest.num_rows() > 0 {
            let part = (u128::from(self.rows_seen) * parts / total).min(parts - 1);
            let part_end = if part + 1 == parts { u64::MAX } else { ((part + 1) * total).div_ceil(parts) as u64 };
            let rows = (part_end - self.rows_seen).min(rest.num_rows() as u64) as usize;
            self.rows_seen += rows as u64;
            self.send(Packet { part: part as usize, ..packet.with(rest.slice(0, rows)) }, out)?;
            rest = rest.slice(rows, rest.num_rows() - rows);
        }
        Ok(())
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    fn watermark(&mut self, _: i64, out: &mut Outbox) -> Result<()> {
        self.end(out)
    }

    fn barrier(&mut self, _: u64, out: &mut Outbox) -> Result<()> {
        self.end(out)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        let left = *self.trim.rows_left();
        // Without a limit, it starts from the most that there can be.
        if left < usize::MAX / 2 { snapshot.set("rows left", left) } else { Ok(()) }
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        saved.get("rows left")?.into_iter().for_each(|rows| *self.trim.rows_left() = rows);
        Ok(())
    }

    fn end(&mut self, out: &mut Outbox) -> Result<()> {
        if self.open_bytes.take().is_some() {
            out.pass(self.sequence);
            self.sequence += 1;
        }
        Ok(())
    }
}
