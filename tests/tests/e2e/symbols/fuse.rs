//! A FUSE file system with one program, `app`, whose server can be made to stop answering.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const BATCH_FORGET: u32 = 42;
const KEEP_CACHE: u64 = 2;
const APP: u64 = 2;

#[derive(Default)]
struct Orders {
    hang: AtomicBool,
    stop: AtomicBool,
}

/// Dropping it ends every wait.
pub struct Fuse(Arc<Orders>, Option<JoinHandle<()>>);

/// Runs `work` on a thread that has a mount namespace of its own, which its children share.
pub fn in_private_mounts<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let private = || {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(private).join().unwrap())
}

/// The structures of `linux/fuse.h`, as words.
fn answer(request: &[u64], program: &[u8]) -> Result<Vec<u8>, i32> {
    let attributes = |node: u64| {
        let (size, mode) =
            if node == APP { (program.len() as u64, 0o100755) } else { (0, 0o40755) };
        [node, size, size / 512, 0, 0, 0, 0, mode << 32, 1, 0, 0]
    };
    let (node, body) = (request[2], &request[5..]);
    let words = match (request[0] >> 32) as u32 {
        INIT => vec![7 | 31 << 32, 128 << 10, 4096 << 32, 0, 0, 0, 0, 0],
        LOOKUP if body[0].to_le_bytes().starts_with(b"app\0") => {
            [&[APP, 0, 0, 0, 0][..], &attributes(APP)].concat()
        }
        LOOKUP => return Err(libc::ENOENT),
        GETATTR => [&[0, 0][..], &attributes(node)].concat(),
        OPEN => vec![0, KEEP_CACHE],
        READ => {
            let rest = program.get(body[1] as usize..).unwrap_or_default();
            return Ok(rest[..rest.len().min(body[2] as u32 as usize)].into());
        }
        STATFS => vec![0; 10],
        FLUSH | RELEASE => Vec::new(),
        _ => return Err(libc::ENOSYS),
    };
    Ok(bytemuck::cast_slice(&words).into())
}

fn serve(mut device: File, program: &[u8], orders: &Orders) {
    let (mut request, moment) = (vec![0_u64; 1 << 15], Timespec { tv_sec: 0, tv_nsec: 20_000_000 });
    while !orders.stop.load(SeqCst) {
        let is_ready = poll(&mut [PollFd::new(&device, PollFlags::IN)], Some(&moment)) == Ok(1);
        // A request that has been taken is the worst case: not even SIGKILL ends the wait for it.
        if !is_ready
            || device.read(bytemuck::cast_slice_mut(&mut request)).is_err()
            || [FORGET, BATCH_FORGET].contains(&((request[0] >> 32) as u32))
            || orders.hang.load(SeqCst)
        {
            continue;
        }
        let (error, body) =
            answer(&request, program).map_or_else(|error| (-error, Vec::new()), |body| (0, body));
        let head = [(16 + body.len() as u64) | u64::from(error as u32) << 32, request[1]];
        let _ = device.write(&[bytemuck::cast_slice(&head), &body[..]].concat());
    }
}

impl Fuse {
    /// Call it in [`in_private_mounts`].
    pub fn mount(place: &str, program: Vec<u8>) -> Self {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        rustix::io::ioctl_fionbio(&device, true).unwrap();
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
        let options = CString::new(options).unwrap();
        mount("test", place, "fuse", MountFlags::empty(), options.as_c_str()).unwrap();
        let orders = Arc::<Orders>::default();
        let given = orders.clone();
        Self(orders, Some(std::thread::spawn(move || serve(device, &program, &given))))
    }

    pub fn hang(&self) {
        self.0.hang.store(true, SeqCst);
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        self.0.stop.store(true, SeqCst);
        let _ = self.1.take().map(JoinHandle::join);
    }
}
