//! The files of an input, and the stages that read them.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use millrun_engine::{Context, Demand, Error, Graph, Rest, Result, Route, Stage, StageId, TEXT, find_column};

use super::Input;
use super::assemble::unite;
use super::columnar::Columnar;
use super::decode::Decode;
use super::entry::Entry;
use super::lines::LINE;
use super::plan::{Content, Plan};
use crate::Format;

/// An [`Input`] whose files have been listed.
pub struct Dataset {
    inputs: Vec<(Arc<Entry>, Content)>,
    context: Context,
}

impl Dataset {
    pub(super) fn new(input: &Input, entries: Vec<Arc<Entry>>, context: &Context) -> Result<Dataset> {
        let Input { delimiter, columns, types, decimal_comma, null, pattern, bad_rows, .. } = input;
        let for_tables = delimiter.is_some() || columns.is_some() || types.is_some() || *decimal_comma;
        let for_rows = null.is_some() || pattern.is_some() || bad_rows.is_some();
        if for_tables
            || for_rows
            || entries.iter().any(|entry| entry.format != Format::Text && !entry.format.is_columnar())
        {
            return Err(Error::Usage("only plain text, Parquet and Arrow can be read".into()));
        }
        let open = |entry: Arc<Entry>| match entry.format {
            Format::Text => Ok((entry, Content::Lines)),
            _ => Columnar::open(&entry, context).map(|file| (entry, Content::Columns(Arc::new(file)))),
        };
        Ok(Dataset { inputs: entries.into_iter().map(open).collect::<Result<_>>()?, context: context.clone() })
    }

    /// The format of the files: a columnar one, if any is.
    pub fn format(&self) -> Format {
        self.inputs.iter().map(|(entry, _)| entry.format).find(|format| format.is_columnar()).unwrap_or(Format::Text)
    }

    /// Whether some input can be read only once.
    pub fn is_pipe(&self) -> bool {
        self.inputs.iter().any(|(entry, _)| entry.size().is_none())
    }

    /// Adds a source and a decoder on each lane, and gives the decoders' stage and the schema of their rows.
    pub fn plan(&mut self, demand: &Demand, graph: &mut Graph) -> Result<(StageId, SchemaRef)> {
        let stored = self.inputs.iter().filter_map(|(entry, content)| match content {
            Content::Columns(file) => Some((&*entry.name, &file.schema)),
            Content::Lines => None,
        });
        let is_text = self.format() == Format::Text;
        let mut fields = if is_text { vec![Field::new(LINE, TEXT, true)] } else { unite(stored, demand)? };
        let all = Schema::new(fields.clone());
        let named = demand.columns.iter().map(|(name, _)| Ok(all.field(find_column(&all, name)?).clone()));
        let named = named.collect::<Result<_>>()?;
        if demand.rest == Rest::Dropped && !is_text {
            fields = named;
        }
        fields.extend((is_text && demand.records).then(|| Field::new(Demand::RECORD, TEXT, true)));
        let (inputs, schema) = (self.inputs.clone(), Arc::new(Schema::new(fields)));
        let plan = Arc::new(Plan { inputs, demand: demand.clone(), schema, context: self.context.clone() });
        let stage = Stage::new("decode", self.format().name()).after(plan.add_source(graph)?, Route::Lane);
        Ok((graph.operator(stage, |_| Ok(Decode::new(&plan)))?, plan.schema.clone()))
    }

    /// Whether the types of the demanded columns hold for all the input, so that no [`Error::Misfit`] can happen.
    pub fn is_settled(&mut self, _demand: &Demand) -> Result<bool> {
        Ok(true)
    }

    /// Reads all the input to settle the types of the demanded columns.
    pub fn survey(&mut self, _demand: &Demand) -> Result<()> {
        Ok(())
    }

    /// Publishes the file of bad rows, once the job has succeeded.
    pub fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
