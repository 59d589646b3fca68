//! The checkpoint folder: one manifest, which a rename replaces, and the state files that it names.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde_core::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::identity::Fact;
use super::{Gathered, LastCheckpoint, Snapshot, StateFile};
use crate::{Error, IoContext, Result, printable};

/// The version of the checkpoint format that this release reads and writes.
pub const CHECKPOINT_FORMAT: u64 = 1;

const MANIFEST: &str = "checkpoint.json";
const NEXT_MANIFEST: &str = "checkpoint.json.next";
const BUFFER_BYTES: usize = 256 << 10;

/// A process that was just killed holds its lock until the system has cleared it away.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// A state file on disk.
#[derive(Clone, Debug)]
pub(super) struct Written {
    pub name: String,
    bytes: u64,
    checksum: String,
}

/// What one lane saved.
#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub values: BTreeMap<String, Value>,
    pub tables: BTreeMap<String, Vec<Written>>,
}

pub(super) type Slots = BTreeMap<String, Vec<Part>>;

#[derive(Default)]
pub(super) struct Manifest {
    pub job: String,
    /// 0 before the first checkpoint.
    pub number: u64,
    unix_millis: u64,
    pub identity: Vec<Fact>,
    pub slots: Slots,
}

impl Manifest {
    pub fn last(&self) -> Option<LastCheckpoint> {
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.unix_millis))?;
        let bytes = self.files().map(|file| file.bytes).sum();
        (self.number > 0).then_some(LastCheckpoint { number: self.number, time, bytes, took: Duration::ZERO })
    }

    fn files(&self) -> impl Iterator<Item = &Written> {
        self.slots.values().flatten().flat_map(|part| part.tables.values().flatten())
    }

    fn encode(&self) -> String {
        let file = |file: &Written| json!({"name": file.name, "bytes": file.bytes, "xxh3": file.checksum});
        let part = |Part { values, tables }: &Part| {
            let tables = tables.iter().map(|(name, files)| (name, Value::from_iter(files.iter().map(file))));
            json!({"values": values, "tables": Value::from_iter(tables)})
        };
        let slots = self.slots.iter().map(|(name, parts)| (name, Value::from_iter(parts.iter().map(part))));
        let Manifest { job, number, unix_millis, identity, .. } = self;
        let state = Value::from_iter(slots);
        let body =
            json!({"job": job, "number": number, "unix_millis": unix_millis, "identity": identity, "state": state});
        let body = body.to_string();
        let checksum = hex(xxh3_64(body.as_bytes()));
        format!("{{\"format\":{CHECKPOINT_FORMAT},\"xxh3\":\"{checksum}\",\"checkpoint\":{body}}}\n")
    }

    fn decode(body: &str) -> serde_json::Result<Manifest> {
        fn field<T: DeserializeOwned>(object: &Value, key: &str) -> serde_json::Result<T> {
            T::deserialize(&object[key])
        }
        let file = |file: &Value| {
            Ok(Written { name: field(file, "name")?, bytes: field(file, "bytes")?, checksum: field(file, "xxh3")? })
        };
        let part =
            |part: &Value| Ok(Part { values: field(part, "values")?, tables: lists(field(part, "tables")?, file)? });
        let body: Value = serde_json::from_str(body)?;
        Ok(Manifest {
            job: field(&body, "job")?,
            number: field(&body, "number")?,
            unix_millis: field(&body, "unix_millis")?,
            identity: field(&body, "identity")?,
            slots: lists(field(&body, "state")?, part)?,
        })
    }
}

fn lists<T>(
    lists: BTreeMap<String, Vec<Value>>,
    item: impl Fn(&Value) -> serde_json::Result<T>,
) -> serde_json::Result<BTreeMap<String, Vec<T>>> {
    lists.into_iter().map(|(name, list)| Ok((name, list.iter().map(&item).collect::<Result<_, _>>()?))).collect()
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

fn is_state_file(name: &str) -> bool {
    let numbers = name.strip_prefix("state-").and_then(|name| name.strip_suffix(".parquet"));
    numbers.is_some_and(|numbers| numbers.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-'))
}

fn refusal(folder: &Path, reason: String) -> Error {
    Error::Data(format!("the checkpoint in {} {reason}", folder.display()))
}

pub(super) fn other_job(folder: &Path, difference: &str) -> Error {
    let advice = "give --checkpoint another folder, or remove this one to start over";
    refusal(folder, format!("is of a different job: {}; {advice}", printable(difference)))
}

/// Waits until the file or the list of the folder at `path` is on disk.
pub fn sync_path(path: &Path) -> io::Result<()> {
    File::open(if path.as_os_str().is_empty() { Path::new(".") } else { path })?.sync_all()
}

/// A checkpoint folder, locked for as long as this lives.
pub(super) struct Store {
    folder: PathBuf,
    handle: File,
    manifest: Manifest,
    files_written: u64,
}

impl Store {
    /// Opens or makes `folder`, and checks all that is in it.
    pub fn open(folder: &Path) -> Result<Store> {
        let place = format!("the checkpoint folder {}", folder.display());
        let missing = folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).count();
        fs::create_dir_all(folder).at(&place)?;
        folder.ancestors().skip(1).take(missing).try_for_each(sync_path).at(&place)?;
        let (handle, asked) = (File::open(folder).at(&place)?, Instant::now());
        while let Err(error) = handle.try_lock() {
            match error {
                TryLockError::Error(cause) => return Err(cause).at(format!("locking {place}")),
                _ if asked.elapsed() < LOCK_PATIENCE => std::thread::sleep(LOCK_PATIENCE / 100),
                _ => return Err(refusal(folder, "is in use by another job that is still running".into())),
            }
        }
        let mut store = Store { folder: folder.into(), handle, manifest: Manifest::default(), files_written: 0 };
        match fs::read(folder.join(MANIFEST)) {
            Ok(bytes) => store.load(&bytes)?,
            Err(cause) if cause.kind() == ErrorKind::NotFound => store.start()?,
            Err(cause) => return Err(cause).at(folder.join(MANIFEST).display()),
        }
        Ok(store)
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn damaged(&self, file: &str, how: &str) -> Error {
        let advice = "restore the folder from a copy, or remove it to start over";
        refusal(&self.folder, format!("is damaged: {} {how}; {advice}", printable(file)))
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(&self.folder).and_then(|entries| entries.map(name).collect()).at(self.folder.display())
    }

    fn start(&mut self) -> Result<()> {
        let names = self.names()?;
        if names.iter().any(|name| is_state_file(name)) {
            return Err(self.damaged(MANIFEST, "is missing"));
        }
        // A volume of its own has `lost+found`.
        let is_harmless = |name: &&String| name.starts_with('.') || [NEXT_MANIFEST, "lost+found"].contains(&&***name);
        if let Some(name) = names.iter().find(|name| !is_harmless(name)) {
            return Err(Error::Data(format!(
                "{} holds {} but no {MANIFEST}, so it is not a checkpoint folder; give --checkpoint a new or empty one",
                self.folder.display(),
                printable(name)
            )));
        }
        self.manifest.job = hex(RandomState::new().hash_one(SystemTime::now()));
        self.write_manifest()
    }

    fn load(&mut self, bytes: &[u8]) -> Result<()> {
        let unreadable = |cause| self.damaged(MANIFEST, &format!("can't be read ({cause})"));
        let outer: BTreeMap<String, &RawValue> = serde_json::from_slice(bytes).map_err(unreadable)?;
        let field = |key: &str| outer.get(key).map_or("", |raw| raw.get());
        let format: u64 = field("format").parse().map_err(|_| self.damaged(MANIFEST, "names no format"))?;
        if format != CHECKPOINT_FORMAT {
            let reason = format!("has format version {format}, and this millrun reads version {CHECKPOINT_FORMAT}");
            return Err(refusal(&self.folder, reason));
        }
        if field("xxh3").trim_matches('"') != hex(xxh3_64(field("checkpoint").as_bytes())) {
            return Err(self.damaged(MANIFEST, "does not match its checksum"));
        }
        self.manifest = Manifest::decode(field("checkpoint")).map_err(unreadable)?;
        self.manifest.files().try_for_each(|file| self.verify(file))?;
        self.remove_unused()
    }

    fn verify(&self, Written { name, bytes, checksum }: &Written) -> Result<()> {
        let path = self.folder.join(name);
        if !is_state_file(name) || !path.exists() {
            return Err(self.damaged(name, "is missing"));
        }
        let mut summed = BufWriter::with_capacity(BUFFER_BYTES, Summed::new(io::sink()));
        File::open(&path).and_then(|mut file| io::copy(&mut file, &mut summed)).at(path.display())?;
        summed.flush().at(path.display())?;
        match summed.get_ref() {
            found if found.bytes != *bytes => {
                Err(self.damaged(name, &format!("has {} bytes, not {bytes}", found.bytes)))
            }
            found if hex(found.hasher.digest()) != *checksum => Err(self.damaged(name, "does not match its checksum")),
            _ => Ok(()),
        }
    }

    /// Replaces the slots that were `gathered`, durably and in one step. With an `identity`, it is a new checkpoint.
    pub fn commit(&mut self, gathered: Gathered, identity: Option<Vec<Fact>>) -> Result<()> {
        if let Some(identity) = identity {
            (self.manifest.identity, self.manifest.number) = (identity, self.manifest.number + 1);
        }
        let (mut publish, written_before) = (Vec::new(), self.files_written);
        for (name, snapshots) in gathered {
            let mut parts = Vec::new();
            for Snapshot { values, tables, before_commit, after_commit } in snapshots {
                before_commit.into_iter().try_for_each(|task| task())?;
                publish.extend(after_commit);
                let mut part = Part { values, ..Part::default() };
                for (table, files) in tables {
                    part.tables.insert(table, files.iter().map(|file| self.write_file(file)).collect::<Result<_>>()?);
                }
                parts.push(part);
            }
            match parts.iter().all(|part| part.values.is_empty() && part.tables.is_empty()) {
                true => self.manifest.slots.remove(&name),
                false => self.manifest.slots.insert(name, parts),
            };
        }
        if self.files_written > written_before {
            self.handle.sync_all().at(self.folder.display())?;
        }
        self.write_manifest()?;
        publish.into_iter().try_for_each(|task| task())?;
        self.remove_unused()
    }

    fn write_file(&mut self, file: &StateFile) -> Result<Written> {
        let (fill, written) = &mut *file.0.lock();
        if let Some(fill) = fill.take() {
            self.files_written += 1;
            let name = format!("state-{}-{}.parquet", self.manifest.number, self.files_written);
            let place = format!("writing {}", self.folder.join(&name).display());
            let file = File::create_new(self.folder.join(&name)).at(&place)?;
            let mut buffered = BufWriter::with_capacity(BUFFER_BYTES, Summed::new(file));
            fill(&mut buffered).map_err(|cause| Error::Data(format!("{place}: {cause}")))?;
            buffered.flush().at(&place)?;
            let Summed { inner, bytes, hasher } = buffered.get_ref();
            inner.sync_all().at(&place)?;
            *written = Some(Written { name, bytes: *bytes, checksum: hex(hasher.digest()) });
        }
        written.clone().ok_or(Error::Cancelled)
    }

    fn write_manifest(&mut self) -> Result<()> {
        self.manifest.unix_millis = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        let (next, path) = (self.folder.join(NEXT_MANIFEST), self.folder.join(MANIFEST));
        let write = || {
            let mut file = File::create(&next)?;
            file.write_all(self.manifest.encode().as_bytes())?;
            file.sync_all()?;
            fs::rename(&next, &path)?;
            self.handle.sync_all()
        };
        write().at(format!("writing {}", path.display()))
    }

    /// Removes the state of older checkpoints, and of one that was never committed.
    fn remove_unused(&self) -> Result<()> {
        let used: HashSet<&str> = self.manifest.files().map(|file| file.name.as_str()).collect();
        let mut unused = self.names()?.into_iter().filter(|name| is_state_file(name) && !used.contains(name.as_str()));
        unused.try_for_each(|name| fs::remove_file(self.folder.join(&name)).at(self.folder.join(&name).display()))
    }
}

/// Counts and hashes what is written.
struct Summed<W> {
    inner: W,
    bytes: u64,
    hasher: Xxh3Default,
}

impl<W> Summed<W> {
    fn new(inner: W) -> Summed<W> {
        Summed { inner, bytes: 0, hasher: Xxh3Default::new() }
    }
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.bytes += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
