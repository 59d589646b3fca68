//! A file or a folder of parts in S3. Objects are uploaded as the job runs, and completed when it commits.

use std::io;
use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use millrun_engine::{Context, Error, Packet, Result, Sink};

use super::encode::Address;
use super::frame::{Frame, Layout};
use super::parts::{PartNames, SUCCESS, is_part};
use super::target::Place;
use super::{Handover, Results};
use crate::s3::{self, Location, Uploaded, Uploads};

pub(super) struct ObjectTarget {
    location: Location,
    place: Place,
    is_folder: bool,
    /// A start of part names to recognise beside the usual ones.
    pub own_prefix: Option<String>,
    pub overwrite: bool,
    pub empty_parts: bool,
    pub handover: Option<Handover>,
}

impl ObjectTarget {
    pub fn new(mut location: Location, is_folder: bool) -> Result<ObjectTarget> {
        location.key.truncate(location.key.trim_end_matches('/').len());
        if location.key.is_empty() && !is_folder {
            return Err(Error::Usage(format!("{} is a bucket, not an object", location.url())));
        }
        let place = Place { given: location.url().into(), real: PathBuf::new() };
        Ok(ObjectTarget {
            location,
            place,
            is_folder,
            own_prefix: None,
            overwrite: false,
            empty_parts: false,
            handover: None,
        })
    }

    fn key_of(&self, name: &str) -> String {
        if self.location.key.is_empty() { name.into() } else { format!("{}/{name}", self.location.key) }
    }

    /// Fails unless the output is missing or may be replaced, and gives the keys of an earlier job's parts.
    pub fn check(&self) -> Result<Vec<String>> {
        let Location { bucket, key, .. } = &self.location;
        if self.handover.as_ref().is_some_and(Handover::is_task) {
            return Ok(Vec::new());
        }
        if !self.is_folder {
            let exists =
                !self.overwrite && bucket.head(key).wait().map_err(|cause| self.place.failed(cause))?.is_some();
            return if exists { Err(self.place.taken()) } else { Ok(Vec::new()) };
        }
        let (mut parts, prefix) = (Vec::new(), self.key_of(""));
        for object in bucket.list(key).wait().map_err(|cause| self.place.failed(cause))? {
            // An empty object that has a folder's name only marks the folder.
            let Some(path) = object.key.strip_prefix(&prefix) else { continue };
            let mut names = path.rsplit('/');
            let name = names.next().unwrap_or_default();
            if !names.all(|folder| folder.contains('=')) {
                return Err(self.place.holds_foreign(path));
            } else if is_part(name, self.own_prefix.as_deref()) {
                parts.push(object.key);
            } else if object.size > 0 || !name.contains('=') {
                return Err(self.place.holds_foreign(path));
            }
        }
        if parts.is_empty() || self.overwrite { Ok(parts) } else { Err(self.place.taken()) }
    }
}

pub(super) struct ObjectSink {
    target: ObjectTarget,
    names: PartNames,
    layout: Layout,
    parts: usize,
    uploads: Uploads,
    /// The number of each file's upload, and the file under way.
    files: HashMap<Address, (usize, Frame)>,
}

impl ObjectSink {
    pub fn new(
        target: ObjectTarget,
        names: PartNames,
        layout: Layout,
        results: &Results,
        context: &Context,
    ) -> Result<ObjectSink> {
        if results.stream {
            let advice = "write to a local folder, and copy its parts as they appear";
            return Err(Error::Usage(format!("{}: a stream can't write to S3; {advice}", target.location.url())));
        }
        target.handover.iter().for_each(|handover| handover.open_s3(target.is_folder.then_some(results.parts.max(1))));
        let uploads = Uploads::new(target.location.bucket.clone(), context);
        Ok(ObjectSink { target, names, layout, parts: results.parts.max(1), uploads, files: HashMap::default() })
    }

    fn key_of(&self, address: &Address) -> String {
        let name = self.names.name(address.part, None);
        match &address.folder {
            _ if !self.target.is_folder => self.target.location.key.clone(),
            Some(folder) => self.target.key_of(&format!("{folder}/{name}")),
            None => self.target.key_of(&name),
        }
    }

    fn begin(&mut self, address: Address, first: Option<&Packet>) -> io::Result<()> {
        let upload = self.uploads.add(self.key_of(&address));
        let frame = self.layout.begin(first, &mut self.uploads.writer(upload))?;
        self.files.insert(address, (upload, frame));
        Ok(())
    }

    fn append(&mut self, piece: &Packet) -> io::Result<()> {
        if self.target.handover.as_ref().is_some_and(|handover| !handover.is_task()) {
            let receipt: Vec<Uploaded> = serde_json::from_slice(&piece.bytes().map_err(io::Error::other)?)?;
            receipt.into_iter().for_each(|uploaded| self.uploads.adopt(uploaded));
            return Ok(());
        }
        let address = if self.target.is_folder { Address::of(piece) } else { Address { folder: None, part: 0 } };
        if !self.files.contains_key(&address) {
            self.begin(address.clone(), Some(piece))?;
        }
        let Some((upload, frame)) = self.files.get_mut(&address) else { return Ok(()) };
        frame.append(piece, &mut self.uploads.writer(*upload)).map(drop)
    }

    fn finish(&mut self) -> io::Result<()> {
        let owed = if self.target.is_folder { usize::from(self.target.empty_parts) * self.parts } else { 1 };
        let written: HashSet<String> = self.uploads.keys().map(Into::into).collect();
        for address in (0..owed).map(|part| Address { folder: None, part }) {
            if !written.contains(&self.key_of(&address)) {
                self.begin(address, None)?;
            }
        }
        for (_, (upload, frame)) in self.files.drain() {
            frame.finish(&mut self.uploads.writer(upload))?;
        }
        self.uploads.finish()
    }

    /// Puts the new parts in the place of the `old`. There is no `_SUCCESS` while the folder holds some of both.
    fn replace(&mut self, mut old: Vec<String>) -> io::Result<()> {
        let (bucket, success) = (&self.target.location.bucket, self.target.key_of(SUCCESS));
        if old.contains(&success) {
            bucket.delete(&success).wait()?;
        }
        let kept: HashSet<&str> = self.uploads.keys().chain([success.as_str()]).collect();
        old.retain(|key| !kept.contains(key.as_str()));
        self.uploads.complete()?;
        s3::for_each(&old, |key| bucket.delete(key))?;
        if self.target.is_folder { bucket.put_empty(&success).wait() } else { Ok(()) }
    }
}

impl Sink for ObjectSink {
    fn write(&mut self, packet: Packet) -> Result<()> {
        self.append(&packet).map_err(|cause| self.target.place.failed(cause))
    }

    fn prepare(&mut self) -> Result<()> {
        self.finish().map_err(|cause| self.target.place.failed(cause))
    }

    fn commit(mut self: Box<Self>) -> Result<()> {
        if let Some(handover) = self.target.handover.as_ref().filter(|handover| handover.is_task()) {
            let receipt = serde_json::to_vec(&self.uploads.release()).map_err(|cause| Error::User(cause.into()))?;
            *handover.receipt.lock() = receipt;
            return Ok(());
        }
        // The job may have run for hours since the first check.
        let old = self.target.check()?;
        self.replace(old).map_err(|cause| self.target.place.failed(cause))
    }
}
