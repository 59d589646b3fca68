//! Orders the results of each watermark, and picks those that are shown.

mod saving;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{SchemaRef, TimestampMicrosecondType};
use arrow::row::{RowConverter, Rows, SortField};
use foldhash::{HashMap, HashSet};
use millrun_engine::{Context, Operator, Outbox, Packet, Result, Saved, Share, Snapshot, Step};

use crate::batch::{conform, widest};
use crate::keys::{canonical, hash_rows};
use crate::sort::{ASCENDING, Cursor, SortKey, SortPlan, Sorter};

/// What a [`Presenter`] is to do.
#[derive(Clone, Debug)]
pub struct Presentation {
    /// The schema of the results.
    pub schema: SchemaRef,
    /// How many leading columns are shown.
    pub shown: usize,
    /// Whether the first two columns are the bounds of a window. If not, all rows are of one window.
    pub windowed: bool,
    /// The columns that tell the rows of a window apart. They settle ties in the order.
    pub keys: Vec<usize>,
    /// The order within a window.
    pub order: Vec<SortKey>,
    /// The column that says whether a row meets the condition, if there is one.
    pub condition: Option<usize>,
    /// How many rows of each window pass.
    pub limit: Option<usize>,
    /// For how long after a window's end its rows may be revised.
    pub grace: i64,
}

/// A single actor that gives each watermark's results in the order of their windows, and numbers them.
///
/// A row is shown if it passes the condition and the limit, or if the row that it revises did.
pub struct Presenter {
    plan: Presentation,
    sorter: Sorter,
    has_rows: bool,
    sorted: Option<Cursor>,
    /// The order within a window, the keys included.
    order: Vec<SortKey>,
    ranks: Arc<RowConverter>,
    /// By their end and start.
    windows: BTreeMap<(i64, i64), Window>,
    watermark: i64,
    sequence: u64,
}

/// What has passed in one window. Keys are known by their hash.
#[derive(Default)]
struct Window {
    /// The keys whose last row passed.
    passed: HashSet<u64>,
    /// The best rows, up to the limit, by their rank.
    top: BTreeMap<Box<[u8]>, u64>,
    rank_of: HashMap<u64, Box<[u8]>>,
    /// The rows that have passed, where none can be revised.
    count: usize,
}

impl Window {
    /// Takes a row into the top if it is one of the best `limit`.
    fn admit(&mut self, key: u64, rank: &[u8], limit: usize) -> bool {
        if self.top.len() >= limit {
            let Some(worst) = self.top.last_entry().filter(|worst| rank < &**worst.key()) else { return false };
            self.rank_of.remove(&worst.remove());
        }
        self.top.insert(rank.into(), key);
        self.rank_of.insert(key, rank.into());
        true
    }
}

fn rank_converter(schema: &SchemaRef, order: &[SortKey]) -> Result<Arc<RowConverter>> {
    let field = |&(at, options): &SortKey| SortField::new_with_options(schema.field(at).data_type().clone(), options);
    Ok(Arc::new(RowConverter::new(order.iter().map(field).collect())?))
}

impl Presenter {
    /// A presenter that sorts within `share`.
    pub fn new(plan: Presentation, share: Share, context: &Context) -> Result<Presenter> {
        let mut order = Vec::from_iter(plan.order.iter().copied().chain(plan.keys.iter().map(|&key| (key, ASCENDING))));
        if order.is_empty() {
            order.push((0, ASCENDING));
        }
        let bounds = if plan.windowed { vec![(1, ASCENDING), (0, ASCENDING)] } else { Vec::new() };
        let sorter = Sorter::new(SortPlan::new(plan.schema.clone(), [bounds, order.clone()].concat()), share, context)?;
        let (ranks, windows) = (rank_converter(&plan.schema, &order)?, BTreeMap::new());
        Ok(Presenter {
            plan,
            sorter,
            has_rows: false,
            sorted: None,
            order,
            ranks,
            windows,
            watermark: i64::MIN,
            sequence: 0,
        })
    }

    fn remembers_ranks(&self) -> bool {
        self.plan.limit.is_some() && self.plan.grace > 0
    }

    fn windows_of(&self, batch: &RecordBatch) -> Vec<(i64, i64)> {
        if !self.plan.windowed {
            return vec![(i64::MAX, 0); batch.num_rows()];
        }
        let times = |column| batch.column(column).as_primitive::<TimestampMicrosecondType>().values().iter().copied();
        times(1).zip(times(0)).collect()
    }

    fn keys_of(&self, batch: &RecordBatch) -> Result<Vec<u64>> {
        hash_rows(&Vec::from_iter(self.plan.keys.iter().map(|&key| batch.column(key).clone())), batch.num_rows(), 0)
    }

    fn ranks_of(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns = self.order.iter().map(|&(column, _)| canonical(batch.column(column)));
        Ok(self.ranks.convert_columns(&columns.collect::<Result<Vec<_>>>()?)?)
    }

    /// Encodes the remembered ranks again, since they change with their types.
    fn widen(&mut self, schema: SchemaRef) -> Result<()> {
        let narrow = std::mem::replace(&mut self.ranks, rank_converter(&schema, &self.order)?);
        for window in self.windows.values_mut().filter(|window| !window.top.is_empty()) {
            let (top, parser) = (std::mem::take(&mut window.top), narrow.parser());
            let columns = narrow.convert_rows(top.keys().map(|rank| parser.parse(rank)))?;
            let wide =
                columns.iter().zip(&self.order).map(|(column, &(at, _))| cast(column, schema.field(at).data_type()));
            let ranks = self.ranks.convert_columns(&wide.collect::<Result<Vec<ArrayRef>, _>>()?)?;
            top.values().zip(&ranks).for_each(|(&key, rank)| _ = window.admit(key, rank.data(), usize::MAX));
        }
        self.plan.schema = schema;
        Ok(())
    }

    /// The rows of a sorted batch that are shown.
    fn pick(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let Presentation { condition, limit, grace, .. } = self.plan;
        if condition.is_none() && limit.is_none() {
            return Ok(batch);
        }
        let meets = condition.map(|column| batch.column(column).as_boolean());
        let keys = self.keys_of(&batch)?;
        let ranks = self.remembers_ranks().then(|| self.ranks_of(&batch)).transpose()?;
        let mut shown = Vec::with_capacity(batch.num_rows());
        for run in self.windows_of(&batch).chunk_by(|a, b| a == b) {
            if grace == 0 {
                self.windows.retain(|bounds, _| *bounds == run[0]);
            }
            let window = self.windows.entry(run[0]).or_default();
            for (row, &key) in keys.iter().enumerate().skip(shown.len()).take(run.len()) {
                let meets = meets.is_none_or(|meets| meets.value(row));
                let mut is_in_top = |(limit, ranks): (usize, &Rows)| window.admit(key, ranks.row(row).data(), limit);
                shown.push(if grace == 0 {
                    window.count += usize::from(meets);
                    meets && limit.is_none_or(|limit| window.count <= limit)
                } else if meets && limit.zip(ranks.as_ref()).is_none_or(&mut is_in_top) {
                    window.passed.insert(key);
                    true
                } else {
                    window.passed.remove(&key)
                });
            }
        }
        Ok(filter_record_batch(&batch, &BooleanArray::from(shown))?)
    }
}

impl Operator for Presenter {
    fn push(&mut self, Packet { batch, .. }: Packet, _: &mut Outbox) -> Result<()> {
        let schema = widest(&self.plan.schema, batch.schema_ref());
        if schema != self.plan.schema {
            self.widen(schema)?;
        }
        if self.remembers_ranks() {
            // A revision competes with the other rows of its window, and not with the row that it replaces.
            for (bounds, key) in self.windows_of(&batch).iter().zip(self.keys_of(&batch)?) {
                if let Some(window) = self.windows.get_mut(bounds)
                    && let Some(rank) = window.rank_of.remove(&key)
                {
                    window.top.remove(&rank);
                }
            }
        }
        self.has_rows |= batch.num_rows() > 0;
        self.sorter.push(conform(&batch, &self.plan.schema)?)
    }

    fn passed(&mut self, _: u64, _: &mut Outbox) -> Result<()> {
        Ok(())
    }

    fn watermark(&mut self, time: i64, out: &mut Outbox) -> Result<()> {
        self.watermark = time;
        self.end(out)
    }

    fn save(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.save_windows(snapshot)
    }

    fn restore(&mut self, saved: &Saved) -> Result<()> {
        self.restore_windows(saved)
    }

    fn end(&mut self, _: &mut Outbox) -> Result<()> {
        self.sorted = std::mem::take(&mut self.has_rows).then(|| self.sorter.take_cursor()).transpose()?;
        Ok(())
    }

    fn resume(&mut self, out: &mut Outbox) -> Result<Step> {
        let Some(batch) = self.sorted.as_mut().map(Cursor::next_batch).transpose()?.flatten() else {
            self.sorted = None;
            let expired = self.watermark.saturating_sub(self.plan.grace);
            while let Some(window) = self.windows.first_entry().filter(|window| window.key().0 <= expired) {
                window.remove();
            }
            return Ok(Step::Done);
        };
        let batch = self.pick(batch)?.project(&Vec::from_iter(0..self.plan.shown))?;
        if batch.num_rows() > 0 {
            out.send(Packet { sequence: self.sequence, ..Packet::new(batch) });
            out.pass(self.sequence);
            self.sequence += 1;
        }
        Ok(Step::More)
    }
}
