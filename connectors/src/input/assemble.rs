//! Matches the typed columns of many files by name, and gives each file's batches the columns of the whole table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use millrun_engine::{Demand, Error, Origin, Rest, Result, TEXT, fold_name, make_batch};

use super::columnar::{conform, widen};
use crate::records::numbered_records;

/// Column names, each with a place.
#[derive(Default)]
struct Places {
    names: Vec<String>,
    by_folded_name: HashMap<String, Vec<usize>>,
}

impl Places {
    /// The place of each column of one file, new ones last. No two share a place, and an exact match goes first.
    fn of(&mut self, schema: &Schema) -> Vec<usize> {
        let names = || schema.fields().iter().map(|field| field.name());
        if names().eq(&self.names) {
            return (0..self.names.len()).collect();
        }
        let mut is_taken = vec![false; self.names.len()];
        let mut places = vec![None; schema.fields().len()];
        for exact in [true, false] {
            for (name, place) in names().zip(&mut places).filter(|(_, place)| place.is_none()) {
                let mut alike = self.by_folded_name.get(&fold_name(name)).into_iter().flatten().copied();
                *place = alike.find(|&other| !is_taken[other] && (!exact || self.names[other] == *name));
                place.inspect(|&place| is_taken[place] = true);
            }
        }
        let mut add = |name: &String| {
            self.by_folded_name.entry(fold_name(name)).or_default().push(self.names.len());
            self.names.push(name.clone());
            self.names.len() - 1
        };
        names().zip(places).map(|(name, place)| place.unwrap_or_else(|| add(name))).collect()
    }
}

/// The columns of all the `files`, each with a type that holds its values in any of them.
pub(super) fn unite<'a>(files: impl Iterator<Item = (&'a str, &'a Schema)>, demand: &Demand) -> Result<Vec<Field>> {
    let mut places = Places::default();
    let mut columns: Vec<(Field, &str)> = Vec::new();
    for (file, schema) in files {
        for (field, place) in schema.fields().iter().zip(places.of(schema)) {
            let Some((known, known_file)) = columns.get_mut(place) else {
                columns.push((field.as_ref().clone(), file));
                continue;
            };
            let (name, had, has) = (field.name(), known.data_type(), field.data_type());
            match widen(had, has) {
                Some(wide) if wide != *had => (*known, *known_file) = (known.clone().with_data_type(wide), file),
                None if demand.rest != Rest::Dropped || demand.usage(name).is_some() => {
                    return Err(Error::Data(format!(
                        "column '{name}' is {had} in {known_file} but {has} in {file}, and no type holds both"
                    )));
                }
                _ => {}
            }
        }
    }
    Ok(columns.into_iter().map(|(field, _)| field).collect())
}

/// Where a column of the table comes from.
enum Fill {
    /// A column of the batch that was read, and whether it may stay a dictionary.
    Read(usize, bool),
    /// One value, as often as the longest batch so far needed it.
    Constant(ArrayRef),
    Null,
}

/// How to make batches of the table from those of one file.
pub(super) struct Assembly {
    schema: SchemaRef,
    fills: Vec<Fill>,
    /// The file's columns to read, ascending, each with its place in the table.
    reads: Vec<(usize, usize)>,
}

impl Assembly {
    /// `constants` has the one value of each column of `table` that the file's folders give.
    pub fn new(
        table: &SchemaRef,
        (name, file): (&str, &Schema),
        constants: Vec<Option<ArrayRef>>,
        demand: &Demand,
    ) -> Result<Assembly> {
        let mut fills: Vec<Fill> =
            constants.into_iter().map(|value| value.map_or(Fill::Null, Fill::Constant)).collect();
        let (mut places, mut reads) = (Places::default(), Vec::new());
        places.of(table);
        for (column, place) in places.of(file).into_iter().enumerate() {
            if let Some(fill @ Fill::Null) = fills.get_mut(place) {
                let field = table.field(place);
                let (own, target) = (file.field(column).data_type(), field.data_type());
                if !is_lossless(own, target) {
                    let column = field.name();
                    return Err(Error::Data(format!(
                        "{name}: column '{column}' is {own}, and can't be read as {target}"
                    )));
                }
                *fill = Fill::Read(reads.len(), demand.takes_dictionary(field.name()) && *field.data_type() == TEXT);
                reads.push((column, place));
            }
        }
        Ok(Assembly { schema: table.clone(), fills, reads })
    }

    /// The file's columns that [`Assembly::assemble`] takes, and whether each may come as a dictionary.
    pub fn columns(&self) -> Vec<(usize, bool)> {
        self.reads.iter().map(|&(column, place)| (column, matches!(self.fills[place], Fill::Read(_, true)))).collect()
    }

    /// The file's column that the table's column at `place` is read from.
    pub fn source_of(&self, place: usize) -> Option<usize> {
        self.reads.iter().find(|read| read.1 == place).map(|read| read.0)
    }

    pub fn assemble(&mut self, read: &[ArrayRef], rows: usize, origin: &Origin) -> Result<RecordBatch> {
        let fill = |(fill, field): (&mut Fill, &Arc<Field>)| match fill {
            Fill::Read(column, true) if is_text_dictionary(&read[*column]) => Ok(read[*column].clone()),
            Fill::Read(column, _) => conform(&read[*column], field.data_type())
                .map_err(|cause| Error::Data(format!("{}, column '{}': {cause}", origin.name, field.name()))),
            Fill::Constant(values) => {
                if values.len() < rows {
                    *values = take(values, &UInt32Array::from_value(0, rows), None)?;
                }
                Ok(values.slice(0, rows))
            }
            Fill::Null if field.name() == Demand::RECORD => Ok(numbered_records(origin, rows)),
            Fill::Null => Ok(new_null_array(field.data_type(), rows)),
        };
        let columns: Vec<ArrayRef> =
            self.fills.iter_mut().zip(self.schema.fields()).map(fill).collect::<Result<_>>()?;
        let mut schema = self.schema.clone();
        if columns.iter().any(is_text_dictionary) {
            let fields = schema.fields().iter().zip(&columns);
            let fields =
                fields.map(|(field, column)| field.as_ref().clone().with_data_type(column.data_type().clone()));
            schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        }
        make_batch(schema, columns, rows)
    }
}

/// Whether a cast keeps each value or else fails. A declared type, or one inferred from text, may be any.
fn is_lossless(own: &DataType, target: &DataType) -> bool {
    let is_checked = *own == TEXT || own.is_integer() && target.is_numeric();
    is_checked
        || *target == TEXT
        || own.is_nested() && target.is_nested()
        || widen(own, target).as_ref() == Some(target)
}

/// Whether `column` has the one form of dictionary that a [`Demand`] allows, with any nulls in its keys.
fn is_text_dictionary(column: &ArrayRef) -> bool {
    column.as_any_dictionary_opt().is_some_and(|dictionary| {
        let (keys, values) = (dictionary.keys(), dictionary.values());
        *keys.data_type() == DataType::Int32
            && [DataType::Utf8, TEXT].contains(values.data_type())
            && values.null_count() == 0
    })
}
