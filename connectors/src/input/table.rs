//! The one table that all the inputs of a job make up.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use millrun_engine::{Demand, Error, Rest, Result, Spelling, TEXT, Usage, find_column, same_name};

use super::assemble::unite;
use super::entry::Entry;
use super::folders;
use super::lines::LINE;
use super::plan::Content;
use crate::records::{Evidence, Options, Shape};

/// What is known of the inputs, for one demand.
pub(super) struct Knowledge {
    /// The demand, as the inputs can serve it.
    pub demand: Demand,
    /// The columns of the columnar files or of plain text, unless there are only tables in text.
    pub typed: Option<Schema>,
    /// The columns of the tables in text, if there are any.
    pub evidence: Option<Evidence>,
    pub is_plain_text: bool,
    /// Whether the evidence is of all rows.
    pub is_whole: bool,
}

/// The columns of the batches, and how text is read into them.
pub(super) struct Table {
    pub schema: SchemaRef,
    pub shape: Shape,
}

/// The columns of the columnar files among `inputs`, if there are any.
pub(super) fn typed_columns(inputs: &[(Arc<Entry>, Content)], demand: &Demand) -> Result<Option<Schema>> {
    let mut files = (inputs.iter())
        .filter_map(|(entry, content)| match content {
            Content::Columns(file) => Some((&*entry.name, &file.schema)),
            Content::Lines | Content::Records(_) => None,
        })
        .peekable();
    files.peek().is_some().then(|| unite(files, demand).map(Schema::new)).transpose()
}

/// The one column of plain text.
pub(super) fn line_column() -> Schema {
    Schema::new(vec![Field::new(LINE, TEXT, true)])
}

/// `demand` as a table with the `typed` columns can serve it, which is `mixed` if it has tables in text as well.
pub(super) fn adapt(demand: &Demand, typed: &Schema, mixed: bool) -> Demand {
    let mut adapted = Demand { columns: Vec::new(), ..demand.clone() };
    let is_struct =
        |name| find_column(typed, name).is_ok_and(|at| matches!(typed.field(at).data_type(), DataType::Struct(_)));
    for (name, usage) in &demand.columns {
        let mut parents = name.rmatch_indices('.').map(|(dot, _)| &name[..dot]);
        match parents.find(|parent| is_struct(*parent)).filter(|_| find_column(typed, name).is_err()) {
            Some(parent) => adapted.add(parent, Usage::Any),
            // Text would give a stand-in that typed values can't be cast to.
            None => adapted.add(name, if *usage == Usage::Presence { Usage::Any } else { *usage }),
        }
    }
    adapted.coded.clone_from(&demand.coded);
    if mixed {
        // A typed file has only one reading of each column.
        adapted.uses.clear();
    }
    if mixed && demand.rest != Rest::Dropped {
        adapted.rest = Rest::Typed;
    }
    adapted
}

impl Knowledge {
    /// All the evidence, in the order of the table's columns: those of text, of typed files, and of folders.
    pub fn all_evidence(&self, entries: &[Arc<Entry>]) -> Evidence {
        let mut evidence = self.evidence.clone().unwrap_or_default();
        self.typed.iter().flat_map(Schema::fields).for_each(|field| evidence.add_field(field));
        folders::observe(entries, &mut evidence);
        evidence
    }

    pub fn table(&self, entries: &[Arc<Entry>], options: &Options) -> Result<Table> {
        match (&self.typed, &self.evidence) {
            (Some(typed), None) => self.typed_table(typed, entries, options),
            _ => {
                let shape = self.all_evidence(entries).shape(&self.demand, options)?;
                Ok(Table { schema: shape.schema(), shape })
            }
        }
    }

    /// Typed columns stay as they are, whatever the job does with them. Only those of folders are inferred.
    fn typed_table(&self, typed: &Schema, entries: &[Arc<Entry>], options: &Options) -> Result<Table> {
        let demand = &self.demand;
        let is_folder = |name: &str| entries.iter().any(|entry| entry.folders.get(name).is_some());
        let columns = demand.columns.iter().filter(|(name, _)| is_folder(name)).cloned().collect();
        let mut of_folders = Demand { columns, rest: Rest::Typed, ..Demand::default() };
        let is_only_folder = |name: &str| is_folder(name) && find_column(typed, name).is_err();
        of_folders.uses.extend(demand.uses.iter().filter(|(name, _)| is_only_folder(name)).cloned());
        if demand.rest != Rest::Dropped {
            let shown = of_folders.columns.iter().filter(|(name, _)| is_only_folder(name));
            of_folders.uses.extend(shown.map(|(name, _)| (name.clone(), Usage::Key)));
        }
        let shape = self.all_evidence(entries).shape(&of_folders, options)?;
        let inferred = shape.schema();

        let mut fields = Vec::new();
        for field in typed.fields() {
            let data_type = inferred.field(find_column(&inferred, field.name())?).data_type();
            // Names that differ only in case are one column to inference, which says nothing about either.
            let is_alone = || typed.fields().iter().filter(|other| same_name(other.name(), field.name())).count() == 1;
            let is_changed = data_type != field.data_type() && is_alone();
            fields.push(if is_changed {
                Field::new(field.name(), data_type.clone(), true)
            } else {
                Field::clone(field)
            });
        }
        let stays_lines = self.is_plain_text && matches!(demand.rest, Rest::Spelled { .. });
        let (mut sources, of_files) = (Vec::new(), fields.len());
        for (index, field) in inferred.fields().iter().enumerate() {
            let Some(source) = shape.source(index).filter(|source| is_only_folder(source)) else { continue };
            sources.push(source);
            fields.push(if stays_lines { Spelling::Twin.mark(Field::clone(field)) } else { Field::clone(field) });
        }

        let all = Schema::new(fields.clone());
        let named = demand.columns.iter().map(|(name, _)| match find_column(&all, name) {
            Ok(index) => Ok(all.field(index).clone()),
            Err(error) if self.is_plain_text => Err(Error::Usage(format!(
                "{error} (the input is read as plain text; --format or --pattern makes it a table)"
            ))),
            Err(error) => Err(error),
        });
        let named = named.collect::<Result<Vec<Field>>>()?;
        if demand.rest == Rest::Dropped {
            let readings = fields.split_off(of_files);
            // Plain text has its lines at no cost, and always first.
            fields.truncate(usize::from(self.is_plain_text));
            for field in named.into_iter().filter(|field| !self.is_plain_text || field.name() != LINE) {
                let of_folder = readings.iter().zip(&sources).filter(|(_, source)| same_name(source, field.name()));
                let of_folder: Vec<Field> = of_folder.map(|(reading, _)| reading.clone()).collect();
                fields.extend(if of_folder.is_empty() { vec![field] } else { of_folder });
            }
        }
        fields.extend(demand.records.then(|| Field::new(Demand::RECORD, TEXT, true)));
        Ok(Table { schema: Arc::new(Schema::new(fields)), shape })
    }
}
