//! Accepts clients, and keeps slow, idle and numerous ones from costing more than a fixed amount.

use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::http::{HeaderMap, Request, header};
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt::set_ipv6_v6only;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixSocket};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};

use super::history;

const MOST_CONNECTIONS: usize = 128;
/// Connections that wait in the kernel. With [`GRACE`], the last has its turn in two seconds.
const BACKLOG: u32 = 1024;
/// When no more may be open, one that is this old makes way for the next.
const GRACE: Duration = Duration::from_millis(250);
/// For the one request of a connection, and its answer.
const LIFETIME: Duration = Duration::from_secs(30);
const TRUSTED_LIFETIME: Duration = Duration::from_secs(600);
/// Bytes of a request's headers, and of an answer that wait in the agent.
const BUFFER: usize = 16 << 10;
/// The kernel would let each grow to megabytes, and charge them to the agent.
const SOCKET_BUFFER: u32 = 128 << 10;

/// How far a request may go. Each handler gets it as an extension.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Access {
    /// Over the network, to a daemon that has no token.
    Closed,
    WrongToken,
    Token,
    Socket,
}

/// Who may come in by a listener.
#[derive(Clone)]
pub enum Gate {
    Network(Option<Arc<[u8]>>),
    Socket,
}

impl Gate {
    fn access(&self, headers: &HeaderMap) -> Access {
        let token = match self {
            Self::Socket => return Access::Socket,
            Self::Network(None) => return Access::Closed,
            Self::Network(Some(token)) => token,
        };
        let given = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let is_right = given.split_at_checked(7).is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case(b"bearer ") && given.trim_ascii().ct_eq(token).into()
        });
        if is_right { Access::Token } else { Access::WrongToken }
    }
}

pub fn read_token(path: &std::path::Path) -> Result<Arc<[u8]>> {
    let mut contents = Vec::new();
    io::Read::read_to_end(&mut io::Read::take(File::open(path)?, 4097), &mut contents)?;
    let token = contents.trim_ascii();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(
        contents.len() <= 4096 && token.iter().all(u8::is_ascii_graphic),
        "a token is one word of at most 4,096 ASCII characters"
    );
    Ok(token.into())
}

pub fn bind_network(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            // On a kernel without IPv6, every address is every IPv4 address.
            Err(_) if address.ip().is_unspecified() => {
                return bind_network((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket.and_then(|it| Ok(set_ipv6_v6only(&it, false).map(|()| it)?))?,
        },
    };
    socket.set_reuseaddr(true)?;
    // Each connection inherits these.
    socket.set_send_buffer_size(SOCKET_BUFFER)?;
    socket.set_recv_buffer_size(BUFFER as u32)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The caller has the directory's lock, so a socket that is there was left by a dead daemon.
pub fn bind_socket(directory: &File) -> io::Result<UnixListener> {
    let path = history::socket_path(directory);
    let _ = fs::remove_file(&path);
    // Nobody can connect before it listens, by when only its owner may.
    let socket = UnixSocket::new_stream()?;
    socket.bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)
}

struct Connection {
    task: JoinHandle<()>,
    opened: Instant,
    is_trusted: Arc<AtomicBool>,
}

pub async fn accept(mut listener: impl Listener, gate: Gate, router: Router) {
    let mut open = VecDeque::<Connection>::new();
    loop {
        let (stream, _) = listener.accept().await;
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= MOST_CONNECTIONS {
            let stranger = open.iter().position(|connection| !connection.is_trusted.load(Relaxed));
            if let Some(mut oldest) = open.remove(stranger.unwrap_or(0)) {
                tokio::select! {
                    _ = &mut oldest.task => {}
                    () = sleep_until(oldest.opened + GRACE) => oldest.task.abort(),
                }
            }
        }

        let is_trusted = Arc::new(AtomicBool::new(false));
        let (gate, trust) = (gate.clone(), is_trusted.clone());
        let routes = TowerToHyperService::new(router.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            let access = gate.access(request.headers());
            trust.store(matches!(access, Access::Token | Access::Socket), Relaxed);
            request.extensions_mut().insert(access);
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        let mut connection = http
            .keep_alive(false)
            .max_buf_size(BUFFER)
            .serve_connection(TokioIo::new(stream), service);
        let trust = is_trusted.clone();
        let task = tokio::spawn(async move {
            if timeout(LIFETIME, &mut connection).await.is_err() && trust.load(Relaxed) {
                let _ = timeout(TRUSTED_LIFETIME, connection).await;
            }
        });
        open.push_back(Connection { task, opened: Instant::now(), is_trusted });
    }
}
