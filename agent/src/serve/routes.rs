//! What the daemon answers over HTTP.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::connections::Access;
use super::export::{self, Extract, Subject};
use super::scrape::Scrape;
use super::{CUT_TIMEOUT, Daemon, history};
use crate::render::{metrics, pprof};
use crate::snapshot::{Snapshot, file};

const DEFAULT_PROFILE: Duration = Duration::from_secs(30);
const LONGEST_PROFILE: Duration = Duration::from_secs(300);
/// What merging may add to the daemon's memory.
const MOST_BYTES: u64 = 128 << 20;
const INDEX: &str =
    "/metrics\n/healthz\n/debug/pprof/profile?seconds=N\n/snapshot?since=DURATION\n";

pub fn router(daemon: Arc<Daemon>) -> Router {
    Router::new()
        .route("/", get(INDEX))
        .route("/metrics", get(scrape))
        .route("/healthz", get(health))
        .route("/debug/pprof/profile", get(profile))
        .route("/snapshot", get(snapshot))
        .route("/unsaved", get(unsaved))
        .with_state(daemon)
}

struct Refusal(StatusCode, Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let is_absent = error.is::<export::NoMatch>();
        Self(if is_absent { StatusCode::NOT_FOUND } else { StatusCode::SERVICE_UNAVAILABLE }, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let scheme =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, scheme, format!("{error:#}\n")).into_response()
    }
}

async fn scrape(State(daemon): State<Arc<Daemon>>) -> impl IntoResponse {
    daemon.freshen().await;
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], Body::new(Scrape::new(daemon)))
}

async fn health(State(daemon): State<Arc<Daemon>>) -> Result<&'static str, Refusal> {
    daemon.check_health()?;
    Ok("ok\n")
}

#[derive(Deserialize)]
struct Wish {
    seconds: Option<NonZero<u64>>,
    since: Option<String>,
    cgroup: Option<String>,
    pod: Option<String>,
}

fn bad_request(error: Error) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, error)
}

impl Wish {
    fn extract(self) -> Result<Extract, Refusal> {
        match (self.cgroup, self.pod) {
            (Some(_), Some(_)) => Err(bad_request(anyhow!("give cgroup or pod, but not both"))),
            (cgroup, pod) => Ok(Extract::new(Subject { cgroup, pod }, MOST_BYTES)),
        }
    }
}

/// An answer with tenants' code in it, which keeps its turn until it has been sent.
struct Download {
    bytes: Vec<u8>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn admit(daemon: &Daemon, access: Access) -> Result<OwnedSemaphorePermit, Refusal> {
    let (status, reason) = match access {
        Access::Closed => (
            StatusCode::FORBIDDEN,
            "profiles and snapshots hold tenants' code, so the network gets them only with --token-file",
        ),
        Access::WrongToken => {
            (StatusCode::UNAUTHORIZED, "give the token as `Authorization: Bearer TOKEN`")
        }
        // The network cannot take the turns of `agent snapshot`.
        Access::Token | Access::Socket => {
            match daemon.turns[usize::from(access == Access::Socket)].clone().try_acquire_owned() {
                Ok(turn) => return Ok(turn),
                Err(_) => (
                    StatusCode::TOO_MANY_REQUESTS,
                    "too many profiles and snapshots are being made",
                ),
            }
        }
    };
    Err(Refusal(status, anyhow!(reason)))
}

/// The turn goes with the work, which a client cannot cancel by leaving.
async fn download(
    turn: OwnedSemaphorePermit,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()> + Send + 'static,
) -> Result<Response, Refusal> {
    let work = spawn_blocking(move || {
        let mut download = Download { bytes: Vec::new(), _turn: turn };
        write(&mut download.bytes).map(|()| Bytes::from_owner(download).into_response())
    });
    Ok(work.await.map_err(Error::from)??)
}

/// As in Go, the profile is of the seconds that follow the request.
async fn profile(
    State(daemon): State<Arc<Daemon>>,
    Extension(access): Extension<Access>,
    Query(wish): Query<Wish>,
) -> Result<Response, Refusal> {
    let turn = admit(&daemon, access)?;
    if wish.since.is_some() {
        let snapshot = past(&daemon, wish).await?;
        return download(turn, move |out| pprof::write(out, &snapshot()?)).await;
    }
    let length = wish.seconds.map_or(DEFAULT_PROFILE, |seconds| Duration::from_secs(seconds.get()));
    if length > LONGEST_PROFILE {
        return Err(bad_request(anyhow!(
            "seconds is at most {}; use since",
            LONGEST_PROFILE.as_secs()
        )));
    }
    let (mut extract, end) = (wish.extract()?, Instant::now() + length);
    let mut cuts = daemon.cut().await?;
    let mut until = None;
    loop {
        let deadline = if until.is_none() { end } else { end + CUT_TIMEOUT };
        let cut = match timeout_at(deadline, cuts.recv()).await {
            Ok(cut) => cut.context("the agent is too busy")?,
            Err(_) if until.is_none() => {
                until = Some(daemon.ask_for_cut());
                continue;
            }
            Err(_) => return Err(anyhow!("collection has stalled").into()),
        };
        let is_last = until.is_some_and(|until| cut.end >= until);
        let add = spawn_blocking(move || {
            extract.add(Arc::unwrap_or_clone(cut.snapshot)).map(|()| extract)
        });
        extract = add.await.map_err(Error::from)??;
        if is_last {
            break;
        }
    }
    download(turn, |out| pprof::write(out, &extract.finish()?)).await
}

/// The work of reading the history, up to this moment.
async fn past(
    daemon: &Daemon,
    wish: Wish,
) -> Result<impl FnOnce() -> Result<Snapshot> + use<>, Refusal> {
    if wish.seconds.is_some() {
        return Err(bad_request(anyhow!(
            "seconds is for a profile of the future, and since for the past"
        )));
    }
    let since = wish.since.as_deref().map_or(Ok(super::DEFAULT_SINCE), humantime::parse_duration);
    let since = history::ago(since.context("since is a time such as 10m").map_err(bad_request)?);
    let (extract, directory) = (wish.extract()?, daemon.state_dir.clone());
    let unsaved = daemon.unsaved().await?;
    Ok(move || export::history(&directory, unsaved.map(Arc::unwrap_or_clone), since, extract))
}

async fn snapshot(
    State(daemon): State<Arc<Daemon>>,
    Extension(access): Extension<Access>,
    Query(wish): Query<Wish>,
) -> Result<Response, Refusal> {
    let turn = admit(&daemon, access)?;
    let snapshot = past(&daemon, wish).await?;
    download(turn, move |out| file::write(&snapshot()?, out)).await
}

/// For `agent snapshot`, which reads the files itself, so that a long history costs the daemon nothing.
async fn unsaved(
    State(daemon): State<Arc<Daemon>>,
    Extension(access): Extension<Access>,
) -> Result<Response, Refusal> {
    if access != Access::Socket {
        return Ok(StatusCode::NOT_FOUND.into_response());
    }
    let turn = daemon.turns[1].clone().acquire_owned().await.map_err(Error::from)?;
    match daemon.unsaved().await? {
        Some(unsaved) => download(turn, move |out| file::write(&unsaved, out)).await,
        None => Ok(StatusCode::NO_CONTENT.into_response()),
    }
}
