//! A bucket in memory, for tests.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{BUCKETS, Bucket, Object, Pending, Uploaded};

#[derive(Default)]
pub(crate) struct Memory(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each object's bytes, and the number of the write that made it.
    objects: BTreeMap<String, (Bytes, usize)>,
    uploads: HashMap<String, Vec<Bytes>>,
    writes: usize,
}

fn ready<T>(answer: T) -> Pending<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    sender.send(Ok(answer)).unwrap();
    Pending(receiver)
}

impl Memory {
    /// A new bucket, to which `s3://NAME` leads from now on.
    pub fn named(name: &str) -> Arc<Memory> {
        let bucket = Arc::new(Memory::default());
        BUCKETS.lock().insert(name.into(), bucket.clone());
        bucket
    }

    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        let state = &mut *self.0.lock();
        state.writes += 1;
        state.objects.insert(key.into(), (Bytes::copy_from_slice(bytes.as_ref()), state.writes));
    }

    pub fn bytes(&self, key: &str) -> Bytes {
        self.0.lock().objects[key].0.clone()
    }

    /// The keys, in the order in which they were written.
    pub fn keys(&self) -> Vec<String> {
        let state = self.0.lock();
        let by_write: BTreeMap<_, _> = state.objects.iter().map(|(key, (_, write))| (*write, key.clone())).collect();
        by_write.into_values().collect()
    }

    pub fn open_uploads(&self) -> usize {
        self.0.lock().uploads.len()
    }

    fn object(&self, key: &str) -> Option<Object> {
        let (bytes, write) = self.0.lock().objects.get(key)?.clone();
        Some(Object { key: key.into(), size: bytes.len() as u64, tag: Some(write.to_string()) })
    }
}

impl Bucket for Memory {
    fn list(&self, folder: &str) -> Pending<Vec<Object>> {
        let is_within = |key: &String| folder.is_empty() || key.starts_with(&format!("{folder}/"));
        ready(self.keys().into_iter().filter(is_within).filter_map(|key| self.object(&key)).collect())
    }

    fn head(&self, key: &str) -> Pending<Option<Object>> {
        ready(self.object(key))
    }

    fn get(&self, object: &Object, range: Range<u64>) -> Pending<Option<Bytes>> {
        let same = self.object(&object.key).filter(|now| now.tag == object.tag);
        ready(same.map(|_| self.bytes(&object.key).slice(range.start as usize..range.end as usize)))
    }

    fn put_empty(&self, key: &str) -> Pending<()> {
        self.put(key, "");
        ready(())
    }

    fn delete(&self, key: &str) -> Pending<()> {
        self.0.lock().objects.remove(key);
        ready(())
    }

    fn begin(&self, _: &str) -> Pending<String> {
        let state = &mut *self.0.lock();
        state.writes += 1;
        state.uploads.insert(state.writes.to_string(), Vec::new());
        ready(state.writes.to_string())
    }

    fn put_part(&self, _: &str, id: &str, index: usize, bytes: Bytes) -> Pending<String> {
        self.0.lock().uploads.get_mut(id).unwrap().push(bytes);
        ready(index.to_string())
    }

    fn complete(&self, upload: &Uploaded) -> Pending<()> {
        let parts = self.0.lock().uploads.remove(&upload.id).unwrap();
        assert_eq!(upload.tags, Vec::from_iter((0..parts.len()).map(|index| index.to_string())));
        self.put(&upload.key, parts.concat());
        ready(())
    }

    fn abort(&self, upload: &Uploaded) -> Pending<()> {
        self.0.lock().uploads.remove(&upload.id);
        ready(())
    }
}
