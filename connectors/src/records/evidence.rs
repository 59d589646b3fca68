//! What has been seen of an input's columns, and the shape of the batches that follows from it.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_null_array};
use arrow::buffer::Buffer;
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use millrun_engine::{Demand, Error, Misfit, Rest, Result, Spelling, TEXT, Usage, no_such_column};
use serde::{Deserialize, Serialize};

use super::column::{Chunk, Column};
use super::names::Names;
use super::options::Options;
use super::reading::{Reading, Role, Rule};
use super::seen::{IN_JSON, IN_TEXT, Seen};
use super::table::{Cell, Wanted};
use super::value::{Kind, Syntax, Value};

/// The columns of an input, in order, and the kinds of value that each has shown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evidence {
    pub(super) names: Names,
    pub(super) columns: Vec<Notes>,
    pub(super) rows: usize,
    /// Whether any row may bring a new column, as in JSON.
    pub(super) open: bool,
}

/// Whether rows may bring new columns, and of each column its name, whether it is outermost, and its [`Seen`].
type SavedEvidence = (bool, Vec<(String, bool, u32, u8, u8)>);

/// What is known of one column.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Notes {
    pub seen: Seen,
    /// Its types in typed files.
    #[serde(skip)]
    types: Vec<DataType>,
}

impl Notes {
    fn add(&mut self, seen: Seen, types: &[DataType]) {
        self.seen = self.seen.and(seen);
        for data_type in types {
            if !self.types.contains(data_type) {
                self.types.push(data_type.clone());
            }
        }
    }
}

/// The roles in which a column is read: as a column of the input, and as one that the job names.
fn roles(demand: &Demand, name: &str) -> [Option<Role>; 2] {
    let named = demand.usage(name).map(|usage| match usage {
        Usage::Presence | Usage::Key if demand.rest == Rest::Typed => Role::Stored,
        Usage::Presence => Role::Presence,
        Usage::Text => Role::Text,
        Usage::Number => Role::Number,
        Usage::Time => Role::Time,
        Usage::Quantity => Role::Quantity,
        Usage::Key => Role::Key,
        Usage::Kept => Role::Stored,
        Usage::Any => Role::Any,
    });
    match demand.rest {
        Rest::Dropped => [None, named],
        Rest::Typed => [named.or(Some(Role::Stored)), None],
        Rest::Spelled { kinds } => [Some(if kinds { Role::Kinds } else { Role::Spelled }), named],
    }
}

impl Evidence {
    /// The number of well-formed rows observed.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The form in which a checkpoint holds the evidence of text.
    pub(crate) fn encode(&self) -> SavedEvidence {
        let column = |(slot, name): (usize, &str)| {
            let Seen { facts, whole, places } = self.columns.get(slot).map(|notes| notes.seen).unwrap_or_default();
            (name.to_string(), self.names.is_outermost(slot), facts, whole, places)
        };
        (self.open, self.names.iter().enumerate().map(column).collect())
    }

    pub(crate) fn decode((open, columns): SavedEvidence) -> Evidence {
        let mut evidence = Evidence { open, ..Evidence::default() };
        for (name, is_outermost, facts, whole, places) in columns {
            let slot = evidence.names.add(&name, is_outermost);
            evidence.notes(slot).seen = Seen { facts, whole, places };
        }
        evidence
    }

    /// Adds what was seen elsewhere. Its new columns go last.
    pub fn merge(&mut self, other: &Evidence) {
        for (theirs, notes) in other.columns.iter().enumerate() {
            let slot = self.names.adopt(&other.names, theirs);
            self.notes(slot).add(notes.seen, &notes.types);
        }
        self.rows += other.rows;
        self.open |= other.open;
    }

    /// Adds a column of a typed file that is read along with the text.
    pub fn add_field(&mut self, field: &Field) {
        let slot = self.names.find_or_add(field.name(), true);
        let data_type = if field.data_type().is_string() { TEXT } else { field.data_type().clone() };
        self.notes(slot).add(Seen::of_type(&data_type), &[data_type]);
    }

    /// Adds one value of a column, such as that of a `key=value` folder.
    pub fn add_text(&mut self, name: &str, text: Option<&str>) {
        let slot = self.names.find_or_add(name, true);
        let seen = text.map(|text| Seen::of(&Value { text: text.into(), kind: Kind::Open }));
        self.notes(slot).add(seen.unwrap_or_default().and(IN_TEXT), &[]);
    }

    /// Whether the job would fail for want of something that the rest of the input may hold: a JSON field that it
    /// names, or a value that settles how `01/02/2024` or `1,234` is meant. If so, observe all the input that can be.
    pub fn is_unsettled(&self, demand: &Demand, options: &Options) -> bool {
        let unseen = demand.columns.iter().any(|(name, _)| self.names.find(name).is_none());
        let unsettled =
            |slot: usize| self.rules(slot, demand, options).any(|rule| rule.is_unsettled(self.columns[slot].seen));
        (unseen && self.open) || (0..self.names.len()).any(unsettled)
    }

    /// The shape of the batches that serve `demand`.
    ///
    /// A column that the job names must have been seen, unless it may yet appear in JSON that can't be read twice.
    pub fn shape(&self, demand: &Demand, options: &Options) -> Result<Shape> {
        let mut evidence = self.clone();
        // With no columns at all, as in an empty file, there is nothing to check a name against.
        let may_lack = (self.open && demand.misfit != Misfit::Restart) || self.names.len() == 0;
        let declared = options.types.iter().map(|(name, _)| name).filter(|_| !self.open);
        let named = demand.columns.iter().map(|(name, _)| name);
        for name in named.chain(declared).filter(|name| self.names.find(name).is_none()) {
            if !may_lack {
                return Err(no_such_column(name, self.names.iter()));
            }
            let slot = evidence.names.find_or_add(name, self.open && !name.contains('.'));
            evidence.notes(slot).add(if self.open { IN_JSON } else { IN_TEXT }.into(), &[]);
        }

        let output = |slot: usize, role, twin| {
            let (name, rule) = (evidence.names.name(slot), evidence.rule(slot, role, demand, options));
            Output { slot, twin, spelled: false, column: Column::new(name, rule, evidence.columns[slot].seen) }
        };
        let mut outputs: Vec<Output> = (0..evidence.names.len())
            .filter(|&slot| evidence.names.is_outermost(slot))
            .filter_map(|slot| Some(output(slot, roles(demand, evidence.names.name(slot))[0]?, false)))
            .collect();
        for (name, _) in &demand.columns {
            let (Some(slot), [whole, named]) = (evidence.names.find(name), roles(demand, name)) else { continue };
            if let Some(role) = named.or(whole.filter(|_| !evidence.names.is_outermost(slot))) {
                let used = output(slot, role, demand.rest != Rest::Dropped);
                // Numbers may yet widen, which a key can't. So it is read apart, and they are its twin.
                let is_key = demand.is_stream && demand.has_use(name, Usage::Key) && used.may_widen();
                outputs.extend(is_key.then(|| output(slot, Role::Key, used.twin)));
                outputs.push(Output { twin: used.twin || is_key, ..used });
            }
        }
        let second_readings: Vec<Output> =
            outputs.iter().flat_map(|output| output.second_readings(demand)).flatten().collect();
        outputs.extend(second_readings);
        Ok(Shape {
            schema: schema_of(&outputs, demand.records),
            outputs,
            names: evidence.names,
            wanted: Wanted::new(demand),
            misfit: demand.misfit,
            records: demand.records,
            open: self.open,
        })
    }

    pub(super) fn notes(&mut self, slot: usize) -> &mut Notes {
        self.columns.resize_with(self.columns.len().max(slot + 1), Notes::default);
        &mut self.columns[slot]
    }

    /// The rule of each role in which a column is read.
    pub(super) fn rules(&self, slot: usize, demand: &Demand, options: &Options) -> impl Iterator<Item = Rule> + use<> {
        let rule = |role: Option<Role>| Some(self.rule(slot, role?, demand, options));
        roles(demand, self.names.name(slot)).map(rule).into_iter().flatten()
    }

    fn rule(&self, slot: usize, role: Role, demand: &Demand, options: &Options) -> Rule {
        let name = self.names.name(slot);
        let is_key = demand.has_use(name, Usage::Key);
        let is_number = matches!(role, Role::Number | Role::Quantity);
        Rule {
            role,
            composes: role == Role::Key
                || (is_key && matches!(role, Role::Any | Role::Stored) && demand.rest == Rest::Dropped),
            keeps_codes: is_key
                && is_number
                && demand.misfit == Misfit::Restart
                && !matches!(demand.rest, Rest::Spelled { .. }),
            declared: options.declared(name),
            typed: if let [only] = &self.columns[slot].types[..] { Some(only.clone()) } else { None },
            misfit: demand.misfit,
            decimal_comma: options.decimal_comma,
            time_zone: options.time_zone,
        }
    }
}

/// A column of the batches.
#[derive(Clone, Debug)]
pub(super) struct Output {
    /// The input's column that it is read from.
    pub slot: usize,
    /// Whether it is there only for expressions.
    twin: bool,
    /// Whether it is the twin that holds a typed column as it is spelled.
    spelled: bool,
    pub column: Column,
}

impl Output {
    fn may_widen(&self) -> bool {
        let is_whole = matches!(self.column.reading, Reading::Int(_) | Reading::Decimal { places: 0, .. });
        is_whole && self.column.rule.declared.is_none()
    }

    /// The twins for the uses of this column that its reading does not serve.
    fn second_readings(&self, demand: &Demand) -> [Option<Output>; 2] {
        let Column { name, rule, seen, reading } = &self.column;
        let twin = |role, spelled| {
            let rule = Rule { role, composes: false, keeps_codes: false, ..rule.clone() };
            Output { slot: self.slot, twin: true, spelled, column: Column::new(name, rule, *seen) }
        };
        let is_inferred = rule.declared.is_none() && !matches!(rule.role, Role::Spelled | Role::Kinds);
        let has_codes = is_inferred && rule.keeps_codes && *reading == Reading::Text;
        let is_respelled = is_inferred && (has_codes || rule.composes || reading.data_type() != TEXT);
        [
            has_codes.then(|| twin(rule.role, false)),
            (is_respelled && demand.has_use(name, Usage::Text)).then(|| twin(Role::Text, true)),
        ]
    }

    /// An array of `rows` times one value.
    pub fn repeat(&self, text: Option<&str>, rows: usize) -> Result<ArrayRef> {
        let Some(text) = text else { return Ok(new_null_array(&self.column.reading.data_type(), rows)) };
        let field = Buffer::from_vec(format!("\"{}\"", text.replace('"', "\"\"")).into_bytes());
        let (mut column, mut problems) = (self.column.clone(), Vec::new());
        if column.rule.misfit == Misfit::Widen {
            column.rule.misfit = Misfit::Reject;
        }
        let value = column
            .decode(&Chunk::new(&field, Syntax::Csv, true), &field, &[Cell::new(0, field.len())], &mut problems)
            .map_err(|misfit| Error::Misfit(misfit.reason))?;
        match problems.pop() {
            Some(problem) => Err(Error::Data(format!("in a folder's name, {}", problem.reason))),
            None => Ok(take(&value, &UInt32Array::from_value(0, rows), None)?),
        }
    }
}

pub(super) fn schema_of(outputs: &[Output], records: bool) -> SchemaRef {
    let fields = outputs.iter().map(|Output { twin, spelled, column, .. }| {
        let field =
            column.reading.field(&if *spelled { Demand::spelled_name(&column.name) } else { column.name.clone() });
        if *twin { Spelling::Twin.mark(field) } else { field }
    });
    let record = records.then(|| Field::new(Demand::RECORD, TEXT, true));
    Arc::new(Schema::new(fields.chain(record).collect::<Vec<_>>()))
}

/// The columns that all files of an input are decoded to.
#[derive(Clone, Debug)]
pub struct Shape {
    pub(super) schema: SchemaRef,
    pub(super) outputs: Vec<Output>,
    pub(super) names: Names,
    pub(super) wanted: Wanted,
    pub(super) misfit: Misfit,
    pub(super) records: bool,
    open: bool,
}

impl Shape {
    /// The schema of the batches, until a column widens.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// Whether no value can be a misfit, in files whose headers were observed.
    pub fn is_certain(&self) -> bool {
        let is_final = |Output { column, .. }: &Output| column.rule.is_final(column.seen);
        !(self.open && self.wanted.all) && self.outputs.iter().all(is_final)
    }

    /// The name of the input's column that the one at `index` of the schema is read from.
    pub(crate) fn source(&self, index: usize) -> Option<&str> {
        self.outputs.get(index).map(|output| output.column.name.as_str())
    }

    /// The column at `index` of the schema, for `rows` rows that all have the value `text`.
    pub fn repeat(&self, index: usize, text: Option<&str>, rows: usize) -> Result<ArrayRef> {
        self.outputs.get(index).map_or_else(|| Ok(new_null_array(&TEXT, rows)), |output| output.repeat(text, rows))
    }
}
