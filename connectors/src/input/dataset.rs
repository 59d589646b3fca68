//! The files of an input, what is known of them, and the stages that read them.

mod briefing;
mod splits;

use std::net::SocketAddr;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use millrun_engine::{Context, Counter, Demand, Error, Graph, Misfit, Rest, Result, Route, Stage, StageId, counter};

use self::briefing::Lessons;
pub use self::briefing::{Briefing, Findings};
pub use self::splits::Split;
use super::decode::Decode;
use super::entry::Entry;
use super::folders;
use super::plan::{Content, Plan, Reads};
use super::sample::{Sampler, trickles};
use super::survey::survey;
use super::table::{Knowledge, Table, adapt, line_column, typed_columns};
use crate::Format;
use crate::live::Live;
use crate::records::{Evidence, Options, Rejects};

/// An [`Input`](super::Input) whose files have been listed.
///
/// The types of text are inferred from a sample. If a later value does not fit, the job fails with
/// [`Error::Misfit`]; after [`Dataset::survey`], it can be planned and run again, even on a pipe.
pub struct Dataset {
    entries: Vec<Arc<Entry>>,
    /// What each entry holds, once it has been looked at.
    contents: Vec<Option<Content>>,
    format: Format,
    options: Options,
    rejects: Rejects,
    /// The bad rows that later stages have found.
    bad_after_decoding: Counter,
    context: Context,
    studied: Option<Study>,
    /// What a stream has in place of entries.
    live: Option<Live>,
    lessons: Lessons,
}

/// What was learned for one demand.
struct Study {
    asked: Demand,
    /// Whether the folders of each entry let it hold wanted rows.
    wanted: Vec<bool>,
    /// The entries that were looked at.
    inputs: Vec<(Arc<Entry>, Content)>,
    knowledge: Knowledge,
}

impl Dataset {
    /// `format` stands for the entries if there are none.
    pub(super) fn new(
        entries: Vec<Arc<Entry>>,
        format: Format,
        options: Options,
        rejects: Rejects,
        context: &Context,
    ) -> Result<Dataset> {
        check_alike(entries.iter().map(|entry| (&*entry.name, entry.format)))?;
        let formats = || entries.iter().map(|entry| entry.format);
        let format = formats().find(|format| format.is_columnar()).or(formats().next()).unwrap_or(format);
        let contents = vec![None; entries.len()];
        Ok(Dataset {
            entries,
            contents,
            format,
            options,
            rejects,
            bad_after_decoding: Counter::default(),
            context: context.clone(),
            studied: None,
            live: None,
            lessons: Lessons::default(),
        })
    }

    pub(super) fn live(self, live: Live) -> Dataset {
        Dataset { live: Some(live), ..self }
    }

    /// The addresses that `listen://` inputs are bound to, until the job is planned. It tells what port 0 became.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.live.as_ref().map(Live::addresses).unwrap_or_default()
    }

    /// Where bad rows go, for later stages that find more of them.
    pub fn rejects(&self) -> Rejects {
        self.rejects.clone().also_counted(self.bad_after_decoding.clone())
    }

    /// The format of the files: a columnar one, if any is. Lines that a pattern splits are [`Format::Text`].
    pub fn format(&self) -> Format {
        self.format
    }

    /// Whether some input can be read only once.
    pub fn is_pipe(&self) -> bool {
        self.live.is_some() || self.entries.iter().any(|entry| entry.size().is_none())
    }

    /// Whether some input is a pipe that gives little and does not end. Finding out takes up to a few seconds.
    pub fn trickles(&self) -> Result<bool> {
        let mut pipes = self.entries.iter().filter(|entry| entry.size().is_none());
        pipes.try_fold(false, |any, pipe| Ok(any || trickles(pipe, &self.context)?))
    }

    /// Adds a source and a decoder on each lane, and gives the decoders' stage and the schema of their rows.
    ///
    /// Planning again takes back the bad rows and the input counts of the run before.
    ///
    /// A stream is read from its first plan on, and can be run once. For a table, this waits for its first good row, or its
    /// end. Every packet of a stream has an arrival, and events come as empty batches.
    pub fn plan(&mut self, demand: &Demand, graph: &mut Graph) -> Result<(StageId, SchemaRef)> {
        let lines =
            if self.live.is_some() && self.is_plain_text() { Some(self.resolve(demand)?.1.schema) } else { None };
        if let Some(live) = &mut self.live {
            return live.plan(demand, lines, (&self.options, &self.rejects), graph);
        }
        let (study, table) = self.resolve(demand)?;
        let keep = demand.misfit == Misfit::Restart && !study.is_settled(&table);
        let (inputs, demand) = (study.to_read(|_| true), study.knowledge.demand.clone());
        let reads = Arc::new(Reads { inputs, demand, keep, context: self.context.clone() });
        self.rejects.restart()?;
        self.bad_after_decoding.set(0);
        [counter::INPUT_BYTES, counter::INPUT_ROWS].iter().for_each(|name| self.context.counter(name).set(0));

        let plan = Arc::new(Plan { reads, table, rejects: self.rejects.clone() });
        let names = plan.table.schema.fields().iter().map(|field| field.name().as_str());
        let names: Vec<&str> = names.filter(|name| *name != Demand::RECORD).collect();
        let stage = Stage::new("decode", format!("{} ({})", self.format.name(), names.join(", ")));
        let stage = stage.after(plan.add_source(graph)?, Route::Lane);
        Ok((graph.operator(stage, |_| Ok(Decode::new(&plan)))?, plan.table.schema.clone()))
    }

    /// Whether the types of the demanded columns hold for all the input, so that no [`Error::Misfit`] can happen.
    pub fn is_settled(&mut self, demand: &Demand) -> Result<bool> {
        self.resolve(demand).map(|(study, table)| study.is_settled(&table))
    }

    /// Whether the types for the last demand come from all the rows, not from a sample.
    pub fn is_known_whole(&self) -> bool {
        self.studied.as_ref().is_some_and(|study| study.knowledge.is_whole)
    }

    /// Reads all the input, in parallel, to settle the types of the demanded columns.
    pub fn survey(&mut self, demand: &Demand) -> Result<()> {
        let mut study = self.take_study(demand)?;
        study.survey(&self.context)?;
        // Planning may ask for other columns before it comes back to these.
        self.remember(&study)?;
        self.studied = Some(study);
        Ok(())
    }

    /// Completes the counts, and closes the file of bad rows. Call it once, after the job has succeeded.
    pub fn finish(&mut self) -> Result<()> {
        if self.live.is_none() && self.studied.as_ref().is_some_and(|study| study.knowledge.evidence.is_some()) {
            // Decoders of tables count the rows that they give, and the rest were read too.
            let bad_rows = self.context.counter(counter::BAD_ROWS).get().saturating_sub(self.bad_after_decoding.get());
            self.context.counter(counter::INPUT_ROWS).add(bad_rows as usize);
        }
        self.rejects = Rejects::fail();
        Ok(())
    }

    /// Whether its rows are lines, not records with fields.
    pub fn is_plain_text(&self) -> bool {
        self.format == Format::Text && !self.options.has_pattern()
    }

    fn resolve(&mut self, demand: &Demand) -> Result<(&Study, Table)> {
        if let Some(study) = self.recall(demand)? {
            let table = study.knowledge.table(&self.entries, &self.options)?;
            return Ok((self.studied.insert(study), table));
        }
        let mut study = self.take_study(demand)?;
        let mut table = self.settle(&mut study);
        if matches!(table, Err(Error::Usage(_))) && study.inputs.len() < self.entries.len() {
            // A column that the wanted files lack may be in the others.
            study = self.study(demand, study.wanted, true)?;
            table = self.settle(&mut study);
        }
        if self.lessons.are_for_tasks {
            self.remember(&study)?;
        }
        Ok((self.studied.insert(study), table?))
    }

    /// Surveys first if the sample lacks what the job needs, and the input can be expected to end.
    fn settle(&self, study: &mut Study) -> Result<Table> {
        let knowledge = &study.knowledge;
        let may_be_endless = self.is_pipe() && knowledge.demand.misfit != Misfit::Restart;
        let is_open = !knowledge.is_whole && !may_be_endless;
        if is_open && knowledge.all_evidence(&self.entries).is_unsettled(&knowledge.demand, &self.options) {
            study.survey(&self.context)?;
        }
        study.knowledge.table(&self.entries, &self.options)
    }

    /// The last study, if it serves `demand`, or else a new one.
    fn take_study(&mut self, demand: &Demand) -> Result<Study> {
        let wanted = folders::wanted(&self.entries, demand, &self.options);
        let serves = |study: &Study| {
            (&study.asked.columns, &study.asked.uses) == (&demand.columns, &demand.uses)
                && study.asked.rest == demand.rest
                && study.wanted == wanted
        };
        let Some(mut study) = self.studied.take().filter(serves) else {
            let is_none_wanted = !wanted.contains(&true);
            return self.study(demand, wanted, is_none_wanted);
        };
        let adapted = &mut study.knowledge.demand;
        let (columns, uses) = (std::mem::take(&mut adapted.columns), std::mem::take(&mut adapted.uses));
        *adapted = Demand { columns, uses, rest: adapted.rest, ..demand.clone() };
        Ok(study)
    }

    /// Looks at the `wanted` entries, or at `all` that can be read.
    fn study(&mut self, asked: &Demand, wanted: Vec<bool>, all: bool) -> Result<Study> {
        let chosen = |entry: &&Arc<Entry>| all || wanted[entry.index];
        let (columnar, text): (Vec<_>, Vec<_>) =
            self.entries.iter().filter(chosen).cloned().partition(|entry| entry.format.is_columnar());
        let is_plain_text = self.is_plain_text();

        // The typed files go first, since they decide how the text is to be read.
        let (mut inputs, ..) = self.sample(&columnar, asked, &wanted)?;
        let typed = if is_plain_text { Some(line_column()) } else { typed_columns(&inputs, asked)? };
        let has_records = !is_plain_text && (typed.is_none() || !text.is_empty());
        let demand = typed.as_ref().map_or_else(|| asked.clone(), |typed| adapt(asked, typed, has_records));
        let (text_inputs, evidence, is_whole) = self.sample(&text, &demand, &wanted)?;
        inputs.extend(text_inputs);
        inputs.sort_by_key(|(entry, _)| entry.index);
        let knowledge = Knowledge { demand, typed, evidence: has_records.then_some(evidence), is_plain_text, is_whole };
        Ok(Study { asked: asked.clone(), wanted, inputs, knowledge })
    }

    fn sample(&mut self, entries: &[Arc<Entry>], demand: &Demand, wanted: &[bool]) -> Result<Sampled> {
        let known: Vec<_> = entries.iter().map(|entry| (entry, self.contents[entry.index].as_ref())).collect();
        let samples = Sampler { demand, options: &self.options, context: &self.context }.sample_all(&known)?;
        let (mut inputs, mut evidence, mut is_whole) = (Vec::new(), Evidence::default(), true);
        for (entry, sample) in entries.iter().zip(samples) {
            let sample = match sample {
                Err(Error::Data(_) | Error::Io { .. }) if !wanted[entry.index] => continue,
                sample => sample?,
            };
            evidence.merge(&sample.evidence);
            is_whole &= sample.is_whole;
            self.contents[entry.index] = Some(sample.content.clone());
            inputs.push((entry.clone(), sample.content));
        }
        Ok((inputs, evidence, is_whole))
    }
}

/// Fails if some of the named `inputs` are plain text and others are tables.
pub(crate) fn check_alike<'a>(inputs: impl Iterator<Item = (&'a str, Format)> + Clone) -> Result<()> {
    let find = |is_text: bool| inputs.clone().find(|(_, format)| (*format == Format::Text) == is_text);
    let (Some((text, _)), Some((table, _))) = (find(true), find(false)) else { return Ok(()) };
    let advice = "pick one kind with a glob, or read them alike with --format";
    Err(Error::Usage(format!("{text} is plain text but {table} is a table; {advice}")))
}

/// What each input holds, the evidence of those in text, and whether that is of all their rows.
type Sampled = (Vec<(Arc<Entry>, Content)>, Evidence, bool);

impl Study {
    fn is_settled(&self, table: &Table) -> bool {
        self.knowledge.is_whole || table.shape.is_certain()
    }

    fn to_read(&self, is_chosen: impl Fn(&Content) -> bool) -> Vec<(Arc<Entry>, Content)> {
        self.inputs.iter().filter(|(entry, content)| self.wanted[entry.index] && is_chosen(content)).cloned().collect()
    }

    fn survey(&mut self, context: &Context) -> Result<()> {
        let inputs = self.to_read(|content| matches!(content, Content::Records(_)));
        let Knowledge { demand, evidence: Some(evidence), is_whole: is_whole @ false, .. } = &mut self.knowledge else {
            return Ok(());
        };
        let demand = Demand { ordered: demand.rest != Rest::Dropped, ..demand.clone() };
        evidence.merge(&survey(Reads { inputs, demand, keep: true, context: context.clone() })?);
        *is_whole = true;
        Ok(())
    }
}
