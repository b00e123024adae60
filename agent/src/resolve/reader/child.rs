//! The process that makes the calls, and the messages to and from it.

use std::ffi::OsStr;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};
use rustix::process::Signal;

use super::request::{Answer, LONGEST_READ, Request, Status};

/// How often a process that has not answered is looked at.
const SLICE: Duration = Duration::from_millis(20);
const LONGEST_PATH: usize = 4096;

/// A path follows it in a request, and the bytes that were read in an answer.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Head {
    status: Status,
    number: u64,
    length: u32,
    /// Which request it is, or whether it succeeded.
    kind: u32,
}

fn send(socket: BorrowedFd, head: Head, bytes: &[u8], place: Option<BorrowedFd>) -> Option<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(place.as_slice()));
    let parts = [IoSlice::new(bytemuck::bytes_of(&head)), IoSlice::new(bytes)];
    retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, net::SendFlags::NOSIGNAL)).ok()?;
    Some(())
}

/// `None` once the other end has closed.
fn receive(socket: BorrowedFd, longest: usize) -> Option<(Head, Vec<u8>, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let (mut head, mut bytes) = (Head::default(), vec![0; longest]);
    let mut parts =
        [IoSliceMut::new(bytemuck::bytes_of_mut(&mut head)), IoSliceMut::new(&mut bytes)];
    let flags = net::RecvFlags::CMSG_CLOEXEC;
    let length =
        retry_on_intr(|| net::recvmsg(socket, &mut parts, &mut control, flags)).ok()?.bytes;
    bytes.truncate(length.checked_sub(size_of::<Head>())?);
    let place = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut places) => places.next(),
        _ => None,
    });
    Some((head, bytes, place))
}

/// All that the process does: it answers the requests on its standard input, until that is closed.
pub fn serve() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"agent-files")?;
    let input = std::io::stdin();
    let socket = input.as_fd();
    net::sockopt::socket_type(socket).context("this command is for the agent's own use")?;
    while let Some((Head { kind, number, length, .. }, path, place)) = receive(socket, LONGEST_PATH)
    {
        let request = match kind {
            0 => Request::Follow(OsStr::from_bytes(&path).as_ref()),
            1 => Request::Inspect,
            2 => Request::Read { offset: number, length: length as usize },
            _ => Request::Map,
        };
        let answer = place.and_then(|place| request.perform(place.as_fd()));
        let kind = answer.is_some().into();
        let Answer { place, status, number, bytes, .. } = answer.unwrap_or_default();
        let head = Head { status, number, kind, length: 0 };
        send(socket, head, &bytes, place.as_ref().map(AsFd::as_fd));
    }
    Ok(())
}

pub struct Link {
    child: Child,
    socket: OwnedFd,
}

impl Link {
    pub fn start() -> Option<Self> {
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::SEQPACKET);
        let (socket, theirs) =
            net::socketpair(family, kind, net::SocketFlags::CLOEXEC, None).ok()?;
        // The default size is a sysctl's to lower.
        let _ = net::sockopt::set_socket_send_buffer_size(&theirs, 2 * LONGEST_READ);
        let mut command = Command::new("/proc/self/exe");
        // It must hold no pipe that someone waits on, and Ctrl-C is not meant for it.
        command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Some(Self { child: command.arg0("agent").arg("read-files").spawn().ok()?, socket })
    }

    /// Time for which the process only lacks a CPU is no fault of a file system.
    fn is_waiting(&self) -> bool {
        let process = procfs::process::Process::new(self.child.id() as i32);
        !process.and_then(|process| process.stat()).is_ok_and(|stat| stat.state == 'R')
    }

    /// Takes the wait out of `patience`. The outer `None` is for a process that is of no more use,
    /// and the inner for a call that failed.
    pub fn ask(
        &self,
        place: BorrowedFd,
        request: Request,
        patience: &mut Duration,
    ) -> Option<Option<Answer>> {
        let (kind, path, number, length) = match request {
            Request::Follow(path) if path.as_os_str().len() >= LONGEST_PATH => return Some(None),
            Request::Follow(path) => (0, path.as_os_str().as_bytes(), 0, 0),
            Request::Inspect => (1, &[][..], 0, 0),
            Request::Read { offset, length } => (2, &[][..], offset, length.min(LONGEST_READ)),
            Request::Map => (3, &[][..], 0, 0),
        };
        let head = Head { kind, number, length: length as u32, ..Head::default() };
        send(self.socket.as_fd(), head, path, Some(place))?;
        let (mut ready, slice) =
            ([PollFd::new(&self.socket, PollFlags::IN)], SLICE.try_into().ok()?);
        while let Ok(0) | Err(Errno::INTR) = poll(&mut ready, Some(&slice)) {
            if self.is_waiting() {
                *patience = patience.saturating_sub(SLICE);
                (!patience.is_zero()).then_some(())?;
            }
        }
        let (Head { status, number, kind, .. }, bytes, place) =
            receive(self.socket.as_fd(), length)?;
        Some((kind != 0).then_some(Answer { place, status, number, pid: self.child.id(), bytes }))
    }

    /// Returns the process, which may take for ever to end.
    pub fn abandon(mut self) -> Child {
        let _ = self.child.kill();
        self.child
    }
}
