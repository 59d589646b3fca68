//! What the tests of this module share.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use millrun_engine::{Context, Demand, Graph, Packet, Result, Route, Settings, Sink, Stage, Usage};
use parking_lot::Mutex;

use super::{Dataset, Input};

/// A temporary folder of files.
pub(crate) struct Folder(tempfile::TempDir);

impl Folder {
    pub fn with(files: &[(&str, impl AsRef<[u8]>)]) -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, bytes)| folder.write(name, bytes));
        folder
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A FIFO called `name`, which a thread writes to with `write`.
    pub fn fifo(&self, name: &str, write: impl FnOnce(std::fs::File) + Send + 'static) -> PathBuf {
        let path = self.path(name);
        assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
        let opened = path.clone();
        std::thread::spawn(move || write(std::fs::File::create(opened).unwrap()));
        path
    }
}

pub(crate) fn context(threads: usize, batch_bytes: Option<usize>) -> Context {
    Context::new(&Settings { threads: Some(threads), memory: Some(1 << 30), batch_bytes, ..Settings::default() })
        .unwrap()
}

struct Collect(Arc<Mutex<Vec<Packet>>>);

impl Sink for Collect {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.0.lock().push(packet);
        Ok(())
    }
}

/// Runs a job that only reads, and checks that each batch has the planned columns.
pub(crate) fn collect(dataset: &mut Dataset, demand: &Demand, context: &Context) -> Result<Vec<Packet>> {
    let mut graph = Graph::new(context);
    let (stage, schema) = dataset.plan(demand, &mut graph)?;
    let packets = Arc::new(Mutex::new(Vec::new()));
    let route = if demand.ordered { Route::Ordered } else { Route::Gather };
    graph.sink(Stage::new("sink", "").after(stage, route), Box::new(Collect(packets.clone())));
    millrun_engine::run(graph)?;
    let packets: Vec<Packet> = std::mem::take(&mut packets.lock());
    assert!(packets.iter().all(|packet| packet.batch.num_columns() == schema.fields().len()));
    Ok(packets)
}

/// The rows of a job that only reads.
pub(crate) fn read(input: &Input, demand: &Demand, context: &Context) -> Result<Vec<String>> {
    Ok(rows(&collect(&mut input.open(context)?, demand, context)?))
}

/// A demand for `columns`, in the order of the input.
pub(crate) fn demand(columns: &[(&str, Usage)]) -> Demand {
    let columns = columns.iter().map(|(name, usage)| (name.to_string(), *usage)).collect();
    Demand { columns, ordered: true, ..Demand::default() }
}

/// Each row, as its values joined by `|`.
pub(crate) fn rows(packets: &[Packet]) -> Vec<String> {
    let options = FormatOptions::new().with_null("~");
    let mut rows = Vec::new();
    for Packet { batch, .. } in packets {
        let columns: Vec<_> = batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &options).unwrap()).collect();
        let row = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
        rows.extend((0..batch.num_rows()).map(row));
    }
    rows
}
