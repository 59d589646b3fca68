//! Objects in S3. Only `client` needs the `s3` feature; the rest works on any [`Bucket`].

#[cfg(feature = "s3")]
mod client;
mod download;
mod listing;
#[cfg(test)]
pub(crate) mod memory;
mod upload;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use millrun_engine::{Context, Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::download::Download;
pub(crate) use self::listing::list;
pub(crate) use self::upload::{Uploaded, Uploads};

/// How many requests of one kind are under way at once.
pub(crate) const PARALLEL_REQUESTS: usize = 8;

const CANCEL_CHECK_PERIOD: Duration = Duration::from_millis(50);

/// The buckets that this process has used, so that their connections and credentials are used again.
static BUCKETS: LazyLock<Mutex<HashMap<String, Arc<dyn Bucket>>>> = LazyLock::new(Mutex::default);

/// Whether this process has opened any input or output in S3.
pub fn has_used_s3() -> bool {
    !BUCKETS.lock().is_empty()
}

/// One version of an object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Object {
    pub key: String,
    pub size: u64,
    /// The ETag, which changes with the contents.
    pub tag: Option<String>,
}

/// The requests that a job makes. Each starts at once, and retries what may be a passing failure.
pub(crate) trait Bucket: Send + Sync {
    /// The objects whose keys start with `folder` and a slash; all of them, if it is empty.
    fn list(&self, folder: &str) -> Pending<Vec<Object>>;
    fn head(&self, key: &str) -> Pending<Option<Object>>;
    /// Gives `None` if this version of the object is gone.
    fn get(&self, object: &Object, range: Range<u64>) -> Pending<Option<Bytes>>;
    fn put_empty(&self, key: &str) -> Pending<()>;
    fn delete(&self, key: &str) -> Pending<()>;
    /// Gives the id of a new multipart upload.
    fn begin(&self, key: &str) -> Pending<String>;
    /// Gives the part's tag.
    fn put_part(&self, key: &str, id: &str, index: usize, bytes: Bytes) -> Pending<String>;
    fn complete(&self, upload: &Uploaded) -> Pending<()>;
    fn abort(&self, upload: &Uploaded) -> Pending<()>;
}

/// The answer to a request that is under way.
pub(crate) struct Pending<T>(Receiver<io::Result<T>>);

impl<T> Pending<T> {
    pub fn wait(self) -> io::Result<T> {
        self.0.recv().unwrap_or_else(|_| Err(failure(io::ErrorKind::Other, "the request was dropped")))
    }

    /// As [`Pending::wait`], unless the job is cancelled first.
    pub fn wait_in(self, context: &Context) -> io::Result<T> {
        loop {
            match self.0.recv_timeout(CANCEL_CHECK_PERIOD) {
                Ok(answer) => return answer,
                Err(RecvTimeoutError::Disconnected) => return self.wait(),
                Err(RecvTimeoutError::Timeout) => context.check_cancelled().map_err(io::Error::other)?,
            }
        }
    }
}

/// Makes a request for each of `items`, several at a time.
pub(crate) fn for_each<T>(items: &[T], request: impl Fn(&T) -> Pending<()>) -> io::Result<()> {
    let some = |items: &[T]| Vec::from_iter(items.iter().map(&request)).into_iter().try_for_each(Pending::wait);
    items.chunks(PARALLEL_REQUESTS).try_for_each(some)
}

/// Why a request failed, told apart from damage in the bytes that it was to bring.
#[derive(Debug)]
struct Failure(String);

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

fn failure(kind: io::ErrorKind, message: impl Into<String>) -> io::Error {
    io::Error::new(kind, Failure(message.into()))
}

/// Whether `error` is that of a request.
pub(crate) fn is_failure(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Failure>())
}

/// What an `s3://` URL names. The key is as it was written, with no escapes.
#[derive(Clone)]
pub(crate) struct Location {
    pub bucket: Arc<dyn Bucket>,
    pub bucket_name: String,
    pub key: String,
}

impl Location {
    /// `None` if `path` is not in S3. This makes no request.
    pub fn parse(path: &Path) -> Result<Option<Location>> {
        let Some(url) = path.to_str() else { return Ok(None) };
        let Some(rest) = ["s3://", "s3a://"].iter().find_map(|scheme| url.strip_prefix(scheme)) else {
            return Ok(None);
        };
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        if rest.split_once('@').is_some_and(|(user, _)| user.contains(':')) && name.contains(':') {
            let advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
            return Err(Error::Usage(format!("an s3:// URL can't hold credentials; {advice}")));
        }
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)) {
            return Err(Error::Usage(format!("{url}: expected s3://BUCKET/PATH, with a bucket's plain name")));
        }
        let mut buckets = BUCKETS.lock();
        let bucket = match buckets.get(name) {
            Some(known) => known.clone(),
            None => connect(name).map_err(|cause| Error::Usage(format!("{url}: {cause}")))?,
        };
        buckets.insert(name.into(), bucket.clone());
        Ok(Some(Location { bucket, bucket_name: name.into(), key: key.into() }))
    }

    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket_name, self.key)
    }
}

#[cfg(feature = "s3")]
use self::client::connect;

#[cfg(not(feature = "s3"))]
fn connect(_: &str) -> Result<Arc<dyn Bucket>, &'static str> {
    Err("this build of millrun has no S3 support; build it with '--features s3'")
}

/// An object and its bucket.
#[derive(Clone)]
pub(crate) struct Stored {
    location: Location,
    pub object: Object,
}

impl Stored {
    /// An object in the bucket of `beside`.
    pub fn new(beside: &Location, object: Object) -> Stored {
        Stored { location: Location { key: object.key.clone(), ..beside.clone() }, object }
    }

    pub fn url(&self) -> String {
        self.location.url()
    }
}
