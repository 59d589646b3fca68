//! HTTP, within limits, so that no client can take much from the job.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::oneshot;
use futures::stream::FuturesUnordered;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::report::{Report, SAMPLE_PERIOD};
use super::{Shown, json, metrics};

/// Further clients wait to be accepted.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// A connection serves one request, and has this long to send it and take the answer.
const DEADLINE: Duration = Duration::from_secs(5);

const PAGE: &str = include_str!("page.html");
const TEXT: &str = "text/plain; charset=utf-8";

/// The page may load nothing but its data, and may not turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

pub(super) struct Site {
    pub shown: Shown,
    /// The host as the user wrote it, if it is this machine's loopback.
    pub private_name: Option<String>,
}

/// Serves on a new thread until `ended` is ready.
pub(super) fn start(
    listener: std::net::TcpListener,
    site: Site,
    ended: oneshot::Receiver<()>,
) -> io::Result<JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    std::thread::Builder::new().name("millrun-status".into()).spawn(move || runtime.block_on(site.run(listener, ended)))
}

impl Site {
    async fn run(&self, listener: TcpListener, mut ended: oneshot::Receiver<()>) {
        let (mut clients, mut samples, mut is_resting) = (FuturesUnordered::new(), interval(SAMPLE_PERIOD), false);
        samples.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = &mut ended => return,
                accepted = listener.accept(), if !is_resting && clients.len() < MAX_CONNECTIONS => match accepted {
                    Ok((socket, _)) => clients.push(self.serve(socket)),
                    // Most likely there is no file descriptor to be had for now.
                    Err(_) => is_resting = true,
                },
                Some(()) = clients.next() => {}
                _ = samples.tick() => {
                    is_resting = false;
                    self.shown.lock().iter_mut().for_each(|watch| watch.sample());
                }
            }
        }
    }

    async fn serve(&self, socket: TcpStream) {
        let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(self.answer(&request))));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_header_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        // A slow or malformed request harms only its sender.
        let _ = timeout(DEADLINE, connection).await;
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        if !self.is_addressed_by(request) {
            return respond(StatusCode::MISDIRECTED_REQUEST, TEXT, "ask for this page by its address\n".into());
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this server is read-only\n".into());
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let (kind, render): (_, fn(Report) -> String) = match request.uri().path() {
            "/" => return respond(StatusCode::OK, "text/html; charset=utf-8", PAGE.into()),
            "/status.json" => ("application/json", json::render),
            "/metrics" => (metrics::CONTENT_TYPE, metrics::render),
            _ => return respond(StatusCode::NOT_FOUND, TEXT, "there are /, /status.json and /metrics\n".into()),
        };
        let report = self.shown.lock().as_ref().map(|watch| watch.report());
        match report {
            Some(report) => respond(StatusCode::OK, kind, render(report)),
            None => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, "no job has started yet\n".into()),
        }
    }

    /// A web site can point a name of its own at the loopback, and so have a browser read a private page for it.
    fn is_addressed_by<B>(&self, request: &Request<B>) -> bool {
        let (Some(name), Some(host)) = (&self.private_name, request.headers().get(header::HOST)) else { return true };
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let host = authority.host();
            host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || ["localhost", name].iter().any(|known| known.eq_ignore_ascii_case(host))
        })
    }
}

fn respond(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
