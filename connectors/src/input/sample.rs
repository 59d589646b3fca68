//! A first look at each input: the schema of a columnar file, and the layout and first rows of a table in text.

use std::io::Read;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use arrow::datatypes::Fields;
use millrun_engine::{Context, Counter, Demand, Error, IoContext, Misfit, Result};
use parking_lot::Mutex;

use super::columnar::Columnar;
use super::entry::Entry;
use super::feed::{Feed, Waiters};
use super::plan::Content;
use super::positioned::append_at;
use crate::Format;
use crate::records::{Evidence, Head, Layout, Options, has_totals_label};

/// The most text that types are inferred from, in one file and in all.
const FILE_SAMPLE_BYTES: usize = 256 << 10;
const TOTAL_SAMPLE_BYTES: usize = 4 << 20;

const PIECE_BYTES: usize = 64 << 10;

/// A file of up to this size is read whole if its last row, sought in this tail, is labelled as a total.
const MOST_SUMMED_BYTES: u64 = 32 << 20;
const TAIL_BYTES: usize = 2 << 10;

/// How long a job that can't start again waits for a pipe to fill its sample.
const PATIENCE: Duration = Duration::from_millis(100);

/// A pipe trickles, and may never end, if it takes this long to give this much. Past the bulk, it is taken to end.
const TRICKLE: (Duration, usize) = (Duration::from_secs(2), 1 << 20);
const BULK_BYTES: usize = 64 << 20;

/// A further thread pays for itself at about this many files.
const FILES_PER_THREAD: usize = 8;

/// How some files begin that are not text, and what to do with them.
const SIGNATURES: [(&[u8], &str); 5] = [
    (b"PAR1\x15", "Parquet; add --format parquet"),
    (b"ARROW1\0", "Arrow; add --format arrow"),
    (b"\xff\xff\xff\xff", "Arrow; add --format arrow"),
    (b"\x1f\x8b", "gzip; unpack it, or end its name with .gz"),
    (b"\x28\xb5\x2f\xfd", "zstd; unpack it, or end its name with .zst"),
];

/// What one input has shown.
pub(super) struct Sample {
    pub content: Content,
    pub evidence: Evidence,
    /// Whether the evidence is of all its rows.
    pub is_whole: bool,
}

pub(super) struct Sampler<'a> {
    pub demand: &'a Demand,
    pub options: &'a Options,
    pub context: &'a Context,
}

impl Sampler<'_> {
    /// Looks at each of `entries`, on several threads if they are many. Some are known to hold `Content`.
    pub fn sample_all(&self, entries: &[(&Arc<Entry>, Option<&Content>)]) -> Result<Vec<Result<Sample>>> {
        let mut left = TOTAL_SAMPLE_BYTES;
        let share = |(entry, _): &(&Arc<Entry>, _)| {
            let size = entry.size().filter(|_| entry.codec.is_none()).unwrap_or(u64::MAX);
            let share = if left > 0 { FILE_SAMPLE_BYTES } else { 0 };
            left = left.saturating_sub(if entry.format.is_columnar() { 0 } else { size.min(share as u64) as usize });
            share
        };
        let shares: Vec<usize> = entries.iter().map(share).collect();
        let next = AtomicUsize::new(0);
        let last_columns = Mutex::default();
        let work = || {
            let indexes = iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < entries.len());
            indexes.map(|index| (index, self.sample(entries[index], shares[index], &last_columns))).collect::<Vec<_>>()
        };
        let mut samples = std::thread::scope(|scope| {
            let helpers = 1..self.context.lanes().min(entries.len() / FILES_PER_THREAD);
            let helpers =
                helpers.map(|_| std::thread::Builder::new().spawn_scoped(scope, work).at("starting a thread"));
            let helpers = helpers.collect::<Result<Vec<_>>>()?;
            let mut samples = work();
            for helper in helpers {
                samples.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            Ok::<_, Error>(samples)
        })?;
        samples.sort_by_key(|(index, _)| *index);
        Ok(samples.into_iter().map(|(_, sample)| sample).collect())
    }

    fn sample(
        &self,
        (entry, known): (&Arc<Entry>, Option<&Content>),
        share: usize,
        last_columns: &Mutex<Fields>,
    ) -> Result<Sample> {
        self.context.check_cancelled()?;
        let content = match (known, entry.format) {
            (Some(known @ Content::Columns(_)), _) => known.clone(),
            (_, Format::Parquet | Format::Arrow) => {
                Content::Columns(Arc::new(Columnar::open(entry, last_columns, self.context)?))
            }
            (_, Format::Text) if !self.options.has_pattern() => Content::Lines,
            _ => return self.sample_text(entry, share),
        };
        Ok(Sample { content, evidence: Evidence::default(), is_whole: true })
    }

    /// Reads on until the layout is clear and, if the file has a `share` of the sample, there is a row to go by.
    fn sample_text(&self, entry: &Arc<Entry>, share: usize) -> Result<Sample> {
        let mut front = Front::new(entry, self.demand.misfit != Misfit::Restart)?;
        let mut wanted = share.max(PIECE_BYTES);
        if let Some(size) = entry.size().filter(|size| (wanted as u64..MOST_SUMMED_BYTES).contains(size))
            && may_end_in_totals(entry, size)?
        {
            // Only the whole file can show that the last row is the sum of the others.
            wanted = 2 * size as usize;
        }
        loop {
            let extent = front.extend(wanted, self.context)?;
            let head = &front.bytes[..];
            if let Some((_, advice)) = SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature)) {
                return Err(Error::Data(format!("{} is not text, but looks like {advice}", entry.name)));
            }
            let is_limit = head.len() > self.context.max_record_bytes();
            if let Some(layout) = Layout::sniff(entry.format, &entry.name, head, extent, self.options)? {
                layout.check_has_header(self.demand.columns.iter().map(|(name, _)| name))?;
                let body = &head[layout.body_start()..];
                let length = match extent {
                    _ if share == 0 => 0,
                    Head::Whole => body.len(),
                    Head::Partial | Head::Live => layout.cut(body).unwrap_or(0),
                };
                let mut evidence = Evidence::default();
                layout.observe(&body[..length], self.demand, &mut evidence)?;
                let is_enough = if extent == Head::Live { evidence.rows() > 0 } else { length > 0 };
                if is_enough || share == 0 || extent == Head::Whole || is_limit {
                    let is_whole = extent == Head::Whole && length == body.len();
                    return Ok(Sample { content: Content::Records(Arc::new(layout)), evidence, is_whole });
                }
            } else if is_limit {
                let (name, limit) = (&entry.name, self.context.max_record_bytes());
                return Err(Error::Data(format!("{name}: the first record is longer than the limit of {limit} bytes")));
            }
            wanted = wanted.max(2 * head.len()).min(self.context.max_record_bytes() + 1);
        }
    }
}

fn may_end_in_totals(entry: &Entry, size: u64) -> Result<bool> {
    if !matches!(entry.format, Format::Csv | Format::Tsv) || entry.codec.is_some() || entry.object().is_some() {
        return Ok(false);
    }
    let mut tail = Vec::new();
    append_at(&*entry.open()?, &mut tail, size - TAIL_BYTES as u64, TAIL_BYTES).at(&entry.name)?;
    Ok(has_totals_label(&tail))
}

enum Supply {
    File(Box<dyn Iterator<Item = Result<Vec<u8>>>>),
    Pipe { feed: Feed<Vec<u8>>, is_live: bool },
}

/// The first bytes of an input's text.
struct Front {
    supply: Supply,
    bytes: Vec<u8>,
}

impl Front {
    fn new(entry: &Arc<Entry>, is_live: bool) -> Result<Front> {
        let supply = match entry.size() {
            Some(_) => Supply::File(Box::new(pieces(entry.clone()))),
            None => Supply::Pipe { feed: Feed::start(pieces(entry.clone()), &Waiters::default())?, is_live },
        };
        Ok(Front { supply, bytes: Vec::new() })
    }

    /// Reads until there are `wanted` bytes or, from a live pipe, until more have come and patience has run out.
    fn extend(&mut self, wanted: usize, context: &Context) -> Result<Head> {
        let mut first_came = None;
        while self.bytes.len() < wanted {
            let piece = match &mut self.supply {
                Supply::File(pieces) => Poll::Ready(pieces.next().transpose()?),
                Supply::Pipe { is_live: true, .. } if first_came.is_some_and(|at: Instant| at.elapsed() > PATIENCE) => {
                    return Ok(Head::Live);
                }
                Supply::Pipe { feed, .. } => feed.wait(context)?,
            };
            match piece {
                Poll::Ready(Some(piece)) => {
                    self.bytes.extend(piece);
                    first_came.get_or_insert_with(Instant::now);
                }
                Poll::Ready(None) => return Ok(Head::Whole),
                Poll::Pending => {}
            }
        }
        Ok(Head::Partial)
    }
}

/// Whether a pipe is too slow to be worth reading to its end before any output, as that of `tail -f` is.
pub(super) fn trickles(pipe: &Arc<Entry>, context: &Context) -> Result<bool> {
    let feed = Feed::start(pieces(pipe.clone()), &Waiters::default())?;
    let (mut bytes, mut mark) = (0, (Instant::now(), 0));
    while bytes < BULK_BYTES {
        match feed.wait(context)? {
            Poll::Ready(Some(piece)) => bytes += piece.len(),
            Poll::Ready(None) => break,
            Poll::Pending => {}
        }
        if bytes - mark.1 >= TRICKLE.1 {
            mark = (Instant::now(), bytes);
        } else if mark.0.elapsed() >= TRICKLE.0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The text of `entry`, as it comes. A pipe keeps what it gives.
fn pieces(entry: Arc<Entry>) -> impl Iterator<Item = Result<Vec<u8>>> + Send {
    let (mut opened, mut buffer) = (None, vec![0; entry.buffer_bytes(PIECE_BYTES)]);
    let mut next = move || {
        let reader = match &mut opened {
            Some(reader) => reader,
            None => opened.insert(entry.text(Counter::default(), true)?.0),
        };
        let count = reader.read(&mut buffer).map_err(|cause| entry.read_error(cause))?;
        Ok((count > 0).then(|| buffer[..count].to_vec()))
    };
    iter::from_fn(move || next().transpose())
}
