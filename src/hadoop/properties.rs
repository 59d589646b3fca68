//! A job's properties, which have old names and current ones.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::Refusal;

pub const REDUCES: &str = "mapreduce.job.reduces";
pub const INPUT_FORMAT: &str = "mapred.input.format.class";
pub const OUTPUT_FORMAT: &str = "mapred.output.format.class";
pub const PARTITIONER: &str = "mapred.partitioner.class";

const OLD_AND_CURRENT: &[(&str, &str)] = &[
    ("fs.default.name", "fs.defaultFS"),
    ("key.value.separator.in.input.line", "mapreduce.input.keyvaluelinerecordreader.key.value.separator"),
    ("map.input.file", "mapreduce.map.input.file"),
    ("map.input.length", "mapreduce.map.input.length"),
    ("map.input.start", "mapreduce.map.input.start"),
    ("map.output.key.field.separator", "mapreduce.map.output.key.field.separator"),
    ("mapred.cache.archives", "mapreduce.job.cache.archives"),
    ("mapred.cache.files", "mapreduce.job.cache.files"),
    ("mapred.input.dir", "mapreduce.input.fileinputformat.inputdir"),
    ("mapred.input.dir.recursive", "mapreduce.input.fileinputformat.input.dir.recursive"),
    ("mapred.input.pathFilter.class", "mapreduce.input.pathFilter.class"),
    ("mapred.job.id", "mapreduce.job.id"),
    ("mapred.job.name", "mapreduce.job.name"),
    ("mapred.job.queue.name", "mapreduce.job.queuename"),
    ("mapred.line.input.format.linespermap", "mapreduce.input.lineinputformat.linespermap"),
    ("mapred.linerecordreader.maxlength", "mapreduce.input.linerecordreader.line.maxlength"),
    ("mapred.map.max.attempts", "mapreduce.map.maxattempts"),
    ("mapred.map.tasks", "mapreduce.job.maps"),
    ("mapred.min.split.size", "mapreduce.input.fileinputformat.split.minsize"),
    ("mapred.output.compress", "mapreduce.output.fileoutputformat.compress"),
    ("mapred.output.compression.codec", "mapreduce.output.fileoutputformat.compress.codec"),
    ("mapred.output.dir", "mapreduce.output.fileoutputformat.outputdir"),
    ("mapred.output.key.comparator.class", "mapreduce.job.output.key.comparator.class"),
    ("mapred.output.value.groupfn.class", "mapreduce.job.output.group.comparator.class"),
    ("mapred.reduce.max.attempts", "mapreduce.reduce.maxattempts"),
    ("mapred.reduce.tasks", REDUCES),
    ("mapred.task.id", "mapreduce.task.attempt.id"),
    ("mapred.task.is.map", "mapreduce.task.ismap"),
    ("mapred.task.partition", "mapreduce.task.partition"),
    ("mapred.task.timeout", "mapreduce.task.timeout"),
    ("mapred.text.key.comparator.options", "mapreduce.partition.keycomparator.options"),
    ("mapred.text.key.partitioner.options", "mapreduce.partition.keypartitioner.options"),
    ("mapred.textoutputformat.separator", "mapreduce.output.textoutputformat.separator"),
    ("mapred.tip.id", "mapreduce.task.id"),
];

/// Values by their current names.
#[derive(Clone, Debug, Default)]
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        let name = name.trim();
        let current = OLD_AND_CURRENT.iter().find(|(old, _)| *old == name).map_or(name, |(_, current)| current);
        self.0.insert(current.into(), value.into());
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<String>) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A separator, which is a tab by default.
    pub fn separator(&self, name: &str) -> Vec<u8> {
        self.get(name).unwrap_or("\t").into()
    }

    /// As in Hadoop, anything but `true` and `false` means the default.
    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.get(name).and_then(|value| value.trim().to_ascii_lowercase().parse().ok()).unwrap_or(default)
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Refusal> {
        let invalid = |value| Refusal::invalid(format!("{name} must be a whole number, 0 or more, and is '{value}'"));
        self.get(name).map(|value| value.trim().parse().map_err(|_| invalid(value))).transpose()
    }

    /// What goes with the class that the property `name` names, among the `known` classes of Hadoop.
    pub fn class<T: Copy>(&self, name: &str, known: &[(&str, T)]) -> Result<Option<T>, Refusal> {
        let Some(class) = self.get(name) else { return Ok(None) };
        let found = known.iter().find(|(known, _)| is_class(class, known)).map(|(_, meaning)| Some(*meaning));
        found.ok_or_else(|| {
            let names: Vec<&str> = known.iter().map(|(name, _)| *name).collect();
            Refusal::unsupported(format!(
                "the Java class {class} ({name}) is not supported; Hadoop's own {} can be used",
                names.join(", ")
            ))
        })
    }

    /// Each property, under every name that it has, as an environment variable.
    pub fn variables(&self) -> impl Iterator<Item = (String, &str)> {
        self.0.iter().flat_map(|(name, value)| {
            let old = OLD_AND_CURRENT.iter().find(|(_, current)| current == name).map(|(old, _)| *old);
            let names = old.into_iter().chain([name.as_str()]);
            names.map(|name| (name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"), value.as_str()))
        })
    }
}

/// Whether `name` is Hadoop's own `class`, with or without its package.
pub fn is_class(name: &str, class: &str) -> bool {
    let package = name.trim().strip_suffix(class);
    package.is_some_and(|start| start.is_empty() || start.starts_with("org.apache.hadoop.") && start.ends_with('.'))
}
