//! The commands that run a pipeline.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use millrun::{Error, FirstLetter, Format, Grouped, Hash, Input, Pipeline, Result, Words, count};

use super::options::{JobOptions, with};
use super::run::run;
use super::time::TimeOptions;

/// Count words
#[derive(Args)]
#[command(after_help = "Examples:
  millrun wordcount books/ --top 20
  millrun wordcount 'inputs/*' --partition a-l -o out
  millrun wordcount reviews.csv --column text --words unicode
  millrun wordcount tcp://127.0.0.1:9999")]
pub struct Wordcount {
    /// Only the N most frequent words
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// Don't lower-case words
    #[arg(long)]
    keep_case: bool,
    /// Split at Unicode white space, or at the word boundaries of UAX #29, dropping punctuation
    #[arg(long, value_enum, value_name = "RULE", default_value_t)]
    words: WordRule,
    /// Count the words of this column of a table
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// One part for each range of first letters, such as a-f,g-l, and a last one for all other words
    #[arg(long, value_name = "RANGES", conflicts_with = "reducers")]
    partition: Option<FirstLetter>,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    time: TimeOptions,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum WordRule {
    #[default]
    Whitespace,
    Unicode,
}

impl Wordcount {
    pub fn run(self) -> Result<()> {
        let mut words = if self.keep_case { Words::keep_case() } else { Words::lowercase() };
        if self.words == WordRule::Unicode {
            words = words.unicode();
        }
        let input = self.time.input(self.job.input());
        let input = if self.column.is_some() { input } else { input.lines_unless_columnar() };
        let lines = self.time.stamp(Pipeline::read(input), self.job.output.overwrite);
        let grouped = self.time.fire(lines.map(with(words, self.column, Words::of_column)).key_by("word"));
        let grouped = match self.partition {
            Some(letters) => grouped.partition(letters),
            None => grouped.partition(Hash(self.job.output.reducers)),
        };
        let grouped = match self.top {
            Some(top) => grouped.order_by("count desc").limit(top),
            None if self.time.is_windowed() => grouped.order_by("window_end, window_start, word"),
            None => grouped.order_by("word"),
        };
        run(grouped.aggregate([count()]), &self.job)
    }
}

/// The flags that pick and extend the rows of a table.
#[derive(Args)]
struct Rows {
    /// Keep only the rows for which this SQL condition is true
    #[arg(long = "where", value_name = "CONDITION", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Add the columns of this smaller table to each row (a left join)
    #[arg(long, value_name = "FILE", requires = "on")]
    lookup: Option<PathBuf>,
    /// The key of the lookup, such as 'id' or 'customer=id,day'
    #[arg(long, value_name = "COLUMNS", requires = "lookup")]
    on: Option<String>,
}

impl Rows {
    fn read(self, input: Input) -> Pipeline {
        self.read_with(input, |rows| rows)
    }

    /// `stamp` comes after the lookup, whose columns it may use, and before the filter.
    fn read_with(self, input: Input, stamp: impl FnOnce(Pipeline) -> Pipeline) -> Pipeline {
        let lookup = |pipeline: Pipeline, (table, on)| pipeline.lookup(Input::new(table), on);
        with(stamp(with(Pipeline::read(input), self.lookup.zip(self.on), lookup)), self.condition, Pipeline::filter)
    }
}

/// Group a table's rows and aggregate them
#[derive(Args)]
#[command(after_help = r"Examples:
  millrun aggregate sales/ --by city \
      --agg 'count(*) as n, avg(amount) as mean' --order-by 'n desc'
  millrun aggregate trips.parquet --where 'fare > 0' \
      --agg 'median(fare), quantile(fare, 0.99)'
  millrun aggregate listen://127.0.0.1:9000 --format jsonl --by page \
      --agg 'count(*)' --time ts --window 1m")]
pub struct Aggregate {
    /// The aggregates, in SQL, such as 'count(*) as n, sum(amount)'
    #[arg(long, required = true, value_name = "LIST", allow_hyphen_values = true)]
    agg: Vec<String>,
    /// The keys, in SQL, such as 'city, year(time) as year'
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    by: Vec<String>,
    #[command(flatten)]
    rows: Rows,
    /// Keep only the groups for which this SQL condition is true
    #[arg(long, value_name = "CONDITION", allow_hyphen_values = true)]
    having: Option<String>,
    /// The order of the groups, such as 'n desc, city' [default: none]
    #[arg(long, value_name = "ORDER", allow_hyphen_values = true)]
    order_by: Option<String>,
    /// Only the first N groups
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    time: TimeOptions,
}

impl Aggregate {
    pub fn run(self) -> Result<()> {
        let stamp = |rows| self.time.stamp(rows, self.job.output.overwrite);
        let rows = self.rows.read_with(self.time.input(self.job.input()), stamp);
        let mut grouped = self.time.fire(rows.key_by(self.by.join(", ")));
        grouped = with(grouped, self.having, Grouped::having);
        grouped = with(grouped, self.order_by, Grouped::order_by);
        grouped = with(grouped, self.limit, Grouped::limit);
        run(grouped.reducers(self.job.output.reducers).aggregate(self.agg), &self.job)
    }
}

/// Sort lines or a table, of any size
#[derive(Args)]
#[command(after_help = r"Examples:
  millrun sort words.txt --unique
  millrun sort huge.parquet --by 'day, amount desc' --memory 256MiB \
      -o sorted.parquet")]
pub struct Sort {
    /// The order, in SQL, such as 'day, amount desc nulls first' [default: lines by their bytes, tables by all columns]
    #[arg(long, value_name = "ORDER", allow_hyphen_values = true)]
    by: Option<String>,
    /// Keep only the first row of each key
    #[arg(long)]
    unique: bool,
    /// Only the first N rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    job: JobOptions,
}

impl Sort {
    pub fn run(self) -> Result<()> {
        let (input, mut order) = match self.by {
            Some(order) => (self.job.input(), millrun::Sort::by(order)),
            None => (self.job.input().default_format(Format::Text), millrun::Sort::all()),
        };
        order = with(order, self.limit, millrun::Sort::limit).parts(self.job.output.reducers);
        run(self.rows.read(input).sort(if self.unique { order.unique() } else { order }), &self.job)
    }
}

/// Filter and compute a table's rows, in order, or convert it to another format
#[derive(Args)]
#[command(after_help = r"Examples:
  millrun map sales.csv -o sales.parquet
  millrun map sales.csv --select 'city, price * quantity as total' \
      --where 'quantity > 0'
  millrun map access.log --pattern '^(?<ip>\S+) .* (?<status>\d{3}) \d+$' \
      --where 'status >= 500'")]
pub struct Map {
    /// The columns to give, in SQL, such as '*, price * quantity as total' [default: all]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    select: Vec<String>,
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    job: JobOptions,
}

impl Map {
    pub fn run(self) -> Result<()> {
        if self.job.output.reducers != 1 {
            return Err(Error::Usage("map has no reducers; it writes one part, or use --partition-by".into()));
        }
        let list = (!self.select.is_empty()).then(|| self.select.join(", "));
        run(with(self.rows.read(self.job.input()), list, Pipeline::select), &self.job)
    }
}
