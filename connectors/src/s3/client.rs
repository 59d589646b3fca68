//! A bucket that is reached through `object_store`, as the `AWS_*` variables say.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{ClientConfigKey, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload};
use tokio::runtime::{Builder, Runtime};

use super::{Bucket, Object, Pending, Uploaded, failure};

/// A large part on a slow line takes longer than `object_store` allows by default.
const REQUEST_TIMEOUT: &str = "5m";

/// A failed job does not wait long to clean up.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);

const MOST_THREADS: usize = 8;

/// The variables whose values no message may repeat.
const SECRETS: [&str; 4] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN"];

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    Builder::new_multi_thread().worker_threads(threads).thread_name("millrun-s3").enable_all().build()
});

struct Client {
    store: AmazonS3,
    runtime: &'static Runtime,
}

pub(super) fn connect(bucket: &str) -> Result<Arc<dyn Bucket>, String> {
    let runtime = RUNTIME.as_ref().map_err(|cause| format!("starting threads: {cause}"))?;
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let endpoint = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    if let Some(endpoint) = endpoint.iter().find_map(|key| builder.get_config_value(key)) {
        // `object_store` panics at its first request to an endpoint that is not a URL.
        match url::Url::parse(&endpoint).as_ref().map(url::Url::scheme) {
            Ok("https") if !endpoint.contains(char::is_whitespace) => {}
            Ok("http") if !endpoint.contains(char::is_whitespace) => builder = builder.with_allow_http(true),
            _ => return Err("AWS_ENDPOINT_URL must be a URL that starts with https:// or http://".into()),
        }
    }
    let is_spoiled = |name: &&&str| std::env::var(name).is_ok_and(|value| value.contains(char::is_control));
    if let Some(name) = SECRETS.iter().find(is_spoiled) {
        return Err(format!("{name} holds a line end or another control character"));
    }
    if std::env::var_os("AWS_TIMEOUT").is_none() {
        builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT);
    }
    let store = builder.build().map_err(|cause| format!("the AWS_* variables: {}", explain(&cause)))?;
    Ok(Arc::new(Client { store, runtime }))
}

impl Client {
    fn request<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        key: &str,
        request: impl FnOnce(AmazonS3, Path) -> F,
    ) -> Pending<T> {
        let (sender, receiver) = std::sync::mpsc::channel();
        let request = Path::parse(key).map(|path| request(self.store.clone(), path));
        self.runtime.spawn(async move {
            let answer = async { request?.await }.await;
            // Nobody waits for bytes that were fetched ahead in vain.
            let _ = sender.send(answer.map_err(|cause| explain(&cause)));
        });
        Pending(receiver)
    }
}

fn object_of(meta: ObjectMeta) -> Object {
    Object { key: meta.location.into(), size: meta.size, tag: meta.e_tag }
}

impl Bucket for Client {
    fn list(&self, folder: &str) -> Pending<Vec<Object>> {
        self.request(folder, |store, path| store.list(Some(&path)).map_ok(object_of).try_collect())
    }

    fn head(&self, key: &str) -> Pending<Option<Object>> {
        self.request(key, |store, path| async move {
            match store.head(&path).await {
                Err(Error::NotFound { .. }) => Ok(None),
                meta => meta.map(object_of).map(Some),
            }
        })
    }

    fn get(&self, object: &Object, range: Range<u64>) -> Pending<Option<Bytes>> {
        let Object { size, tag, .. } = object.clone();
        self.request(&object.key, |store, path| async move {
            let options = GetOptions { if_match: tag.clone(), range: Some(range.into()), ..GetOptions::default() };
            let bare = |tag: &Option<String>| tag.as_ref().map(|tag| tag.trim_matches('"').to_string());
            let answer = match store.get_opts(&path, options).await {
                // Not every server heeds If-Match.
                Ok(found) if found.meta.size != size || tag.is_some() && bare(&found.meta.e_tag) != bare(&tag) => {
                    return Ok(None);
                }
                Ok(found) => found.bytes().await,
                Err(cause) => Err(cause),
            };
            match answer {
                Err(Error::Precondition { .. } | Error::NotFound { .. }) => Ok(None),
                answer => answer.map(Some),
            }
        })
    }

    fn put_empty(&self, key: &str) -> Pending<()> {
        self.request(key, |store, path| async move { store.put(&path, PutPayload::new()).await.map(drop) })
    }

    fn delete(&self, key: &str) -> Pending<()> {
        self.request(key, |store, path| async move { store.delete(&path).await })
    }

    fn begin(&self, key: &str) -> Pending<String> {
        self.request(key, |store, path| async move { store.create_multipart(&path).await })
    }

    fn put_part(&self, key: &str, id: &str, index: usize, bytes: Bytes) -> Pending<String> {
        let id = id.to_string();
        self.request(
            key,
            |store, path| async move { Ok(store.put_part(&path, &id, index, bytes.into()).await?.content_id) },
        )
    }

    fn complete(&self, upload: &Uploaded) -> Pending<()> {
        let Uploaded { id, tags, .. } = upload.clone();
        let parts = tags.into_iter().map(|content_id| PartId { content_id }).collect();
        self.request(
            &upload.key,
            |store, path| async move { store.complete_multipart(&path, &id, parts).await.map(drop) },
        )
    }

    fn abort(&self, upload: &Uploaded) -> Pending<()> {
        let id = upload.id.clone();
        self.request(&upload.key, |store, path| async move {
            let outcome = tokio::time::timeout(ABORT_TIMEOUT, store.abort_multipart(&path, &id)).await;
            outcome.map_err(|cause| Error::Generic { store: "S3", source: cause.into() })?
        })
    }
}

/// The cause of `error`, and what to do about it. S3's answers quote the signed request, with its key and token, so
/// only their code and message are kept.
fn explain(error: &Error) -> io::Error {
    let whole = error.to_string();
    let root = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
    let element = |name: &str| Some(whole.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let mut message = match (element("Code"), element("Message")) {
        (Some(code), Some(message)) => format!("{message} ({code})"),
        (Some(code), None) => code.to_string(),
        _ => root.map(ToString::to_string).unwrap_or_default().trim_end_matches([':', ' ']).to_string(),
    };
    for secret in SECRETS.iter().filter_map(|name| std::env::var(name).ok()).filter(|secret| !secret.is_empty()) {
        message = message.replace(&secret, "***");
    }
    let is_denied = matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. });
    let (kind, advice) = if is_denied || whole.contains("status code: 403") {
        (ErrorKind::PermissionDenied, "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do")
    } else if whole.contains("/latest/api/token") || whole.contains("/latest/meta-data/") {
        (ErrorKind::Other, "; found no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    } else if whole.contains("HTTP error") {
        (ErrorKind::Other, "; check the network, AWS_ENDPOINT_URL and AWS_REGION")
    } else {
        (ErrorKind::Other, "")
    };
    failure(kind, message + advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_cut_down_to_its_code_and_message() {
        let body = "status code: 403 Forbidden: <Error><Code>SignatureDoesNotMatch</Code><Message>No.</Message>\
                    <CanonicalRequest>x-amz-security-token:hush</CanonicalRequest></Error>";
        let message = explain(&Error::Generic { store: "S3", source: body.into() }).to_string();
        assert!(message.starts_with("No. (SignatureDoesNotMatch); check") && !message.contains("hush"), "{message}");
    }
}
