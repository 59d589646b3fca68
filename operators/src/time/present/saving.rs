//! What a checkpoint holds of a [`Presenter`]. Rows come only with watermarks, so none waits at a barrier.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, UInt64Array};
use arrow::datatypes::{Schema, UInt64Type};
use millrun_engine::{Result, Saved, Snapshot};

use super::Presenter;
use crate::BATCH_ROWS;
use crate::batch::{conform, widest};
use crate::time::archive::{files_of, load};
use crate::time::integers;

/// The end and the start of a window, and the hash of a key in it. They are the first columns of both tables.
type Member = ((i64, i64), u64);
const MEMBER_COLUMNS: usize = 3;

fn batch_of(members: &[Member], ranks: Vec<ArrayRef>) -> Result<RecordBatch> {
    let own: [(String, ArrayRef, bool); MEMBER_COLUMNS] = [
        ("end".into(), Arc::new(Int64Array::from_iter_values(members.iter().map(|member| member.0.0))), false),
        ("start".into(), Arc::new(Int64Array::from_iter_values(members.iter().map(|member| member.0.1))), false),
        ("key hash".into(), Arc::new(UInt64Array::from_iter_values(members.iter().map(|member| member.1))), false),
    ];
    let ranks = ranks.into_iter().enumerate().map(|(index, column)| (format!("rank {index}"), column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(own.into_iter().chain(ranks))?)
}

fn members_of(batch: &RecordBatch) -> impl Iterator<Item = Member> {
    let bounds = integers(batch, 0).iter().copied().zip(integers(batch, 1).iter().copied());
    bounds.zip(batch.column(2).as_primitive::<UInt64Type>().values().iter().copied())
}

impl Presenter {
    pub(super) fn save_windows(&self, snapshot: &mut Snapshot) -> Result<()> {
        let (mut passed, mut top, parser) = (Vec::new(), Vec::new(), self.ranks.parser());
        for (&bounds, window) in &self.windows {
            passed.extend(window.passed.iter().map(|&key| (bounds, key)));
            top.extend(window.top.iter().map(|(rank, &key)| ((bounds, key), rank)));
        }
        let passed = passed.chunks(BATCH_ROWS).map(|members| batch_of(members, Vec::new()));
        files_of(passed.collect::<Result<_>>()?).iter().for_each(|file| snapshot.add("passed", file));
        // The bytes of a rank may differ in another release, so its columns are saved.
        let top = top.chunks(BATCH_ROWS).map(|rows| {
            let ranks = self.ranks.convert_rows(rows.iter().map(|(_, rank)| parser.parse(rank)))?;
            batch_of(&Vec::from_iter(rows.iter().map(|(member, _)| *member)), ranks)
        });
        files_of(top.collect::<Result<_>>()?).iter().for_each(|file| snapshot.add("top", file));
        Ok(())
    }

    pub(super) fn restore_windows(&mut self, saved: &Saved) -> Result<()> {
        load(saved, 0, "passed", |batch| {
            members_of(&batch).for_each(|(bounds, key)| _ = self.windows.entry(bounds).or_default().passed.insert(key));
            Ok(())
        })?;
        load(saved, 0, "top", |batch| {
            let ranks = batch.project(&Vec::from_iter(MEMBER_COLUMNS..batch.num_columns()))?;
            if ranks.num_columns() != self.order.len() {
                return Err(saved.misfit("it has another order"));
            }
            let mut fields = self.plan.schema.fields().to_vec();
            for (&(at, _), rank) in self.order.iter().zip(ranks.columns()) {
                fields[at] = Arc::new(fields[at].as_ref().clone().with_data_type(rank.data_type().clone()));
            }
            let schema = widest(&self.plan.schema, &Arc::new(Schema::new(fields)));
            if schema != self.plan.schema {
                self.widen(schema)?;
            }
            let wanted = self.plan.schema.project(&Vec::from_iter(self.order.iter().map(|key| key.0)))?;
            let ranks = self.ranks.convert_columns(conform(&ranks, &Arc::new(wanted))?.columns())?;
            for ((bounds, key), rank) in members_of(&batch).zip(&ranks) {
                self.windows.entry(bounds).or_default().admit(key, rank.data(), usize::MAX);
            }
            Ok(())
        })
    }
}
