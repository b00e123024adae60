//! The body of `/metrics`. It is written as the client reads, so a slow one holds only a piece.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame};

use super::Daemon;
use super::series::FAMILIES;

const PIECE: usize = 32 << 10;

pub struct Scrape {
    daemon: Arc<Daemon>,
    /// The index of the family that is being written. The agent's own metrics follow the last.
    family: usize,
    /// The last path that has been written in it.
    after: Option<String>,
}

impl Scrape {
    pub fn new(daemon: Arc<Daemon>) -> Self {
        daemon.series().scrapes += 1;
        Self { daemon, family: 0, after: None }
    }

    fn next_piece(&mut self) -> Option<String> {
        let (mut out, series) = (String::with_capacity(PIECE + 4096), self.daemon.series());
        if let Some(&family) = FAMILIES.get(self.family) {
            if self.after.is_none() {
                family.0.write_heading(&mut out);
            }
            let after = self.after.as_deref().unwrap_or_default();
            self.after = series.write_some(&mut out, family, after, PIECE);
        } else if self.family == FAMILIES.len() {
            series.write_summary(&mut out);
            self.daemon.keeper.write_metrics(&mut out);
            self.daemon.cost.write(&mut out);
        } else {
            return None;
        }
        self.family += usize::from(self.after.is_none());
        Some(out)
    }
}

impl Body for Scrape {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.next_piece().map(|piece| Ok(Frame::data(piece.into()))))
    }
}
