//! The file format: a magic string, a version, and one protobuf message in a checksummed zstd frame.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use prost::Message;

use super::{Snapshot, limits};

const MAGIC: &[u8; 8] = b"AGENTSNP";
const VERSION: u32 = 1;
/// The largest message, once unpacked.
const LIMIT: u64 = 1 << 30;
/// The default, 3, takes half as long again to save 6%.
const COMPRESSION: i32 = 2;

pub fn write(snapshot: &Snapshot, to: impl Write) -> Result<()> {
    let message = snapshot.encode_to_vec();
    ensure!(message.len() as u64 <= LIMIT, "the snapshot is past the limit of {} MiB", LIMIT >> 20);
    // A file that could not be read again would only seem to have saved it.
    limits::check_message(&message)
        .and_then(|()| snapshot.validate())
        .and_then(|()| snapshot.check_work())
        .context("the snapshot cannot be saved")?;
    pack(&message, to)
}

fn pack(message: &[u8], mut to: impl Write) -> Result<()> {
    to.write_all(MAGIC)?;
    to.write_all(&VERSION.to_le_bytes())?;
    let mut frame = zstd::Encoder::new(to, COMPRESSION)?;
    frame.include_checksum(true)?;
    frame.set_pledged_src_size(Some(message.len() as u64))?;
    frame.write_all(message)?;
    Ok(frame.finish()?.flush()?)
}

pub fn read(mut from: impl Read) -> Result<Snapshot> {
    const REMEDY: &str = "copy it again, or make a new one with `agent trace -o FILE`";
    let mut header = Vec::new();
    from.by_ref().take(12).read_to_end(&mut header)?;
    let version = match header.strip_prefix(MAGIC).map(<[u8; 4]>::try_from) {
        Some(Ok(version)) => u32::from_le_bytes(version),
        _ if header.is_empty() => bail!("it is empty; {REMEDY}"),
        _ if header.starts_with(MAGIC) || MAGIC.starts_with(&header) => {
            bail!("it is truncated; {REMEDY}")
        }
        _ => bail!("it is not a snapshot or a perf.data; `agent trace -o FILE` makes one"),
    };
    ensure!(
        version == VERSION,
        "it has format version {version}, and this agent reads {VERSION}; upgrade the agent"
    );

    let check_size = |size: u64| {
        ensure!(size <= LIMIT, "it unpacks to more than the limit of {} MiB", LIMIT >> 20);
        Ok(())
    };
    // The frame's header, of at most 18 bytes, need not tell the size.
    let mut start = Vec::new();
    from.by_ref().take(18).read_to_end(&mut start)?;
    check_size(zstd::zstd_safe::get_frame_content_size(&start).ok().flatten().unwrap_or(0))?;
    let mut message = Vec::new();
    zstd::Decoder::new(start.chain(from))?.take(LIMIT + 1).read_to_end(&mut message).map_err(
        |error| match error.kind() {
            io::ErrorKind::UnexpectedEof => anyhow!("it is truncated; {REMEDY}"),
            io::ErrorKind::OutOfMemory => error.into(),
            _ if error.raw_os_error().is_some() => error.into(),
            _ => anyhow!("it is corrupt ({error}); {REMEDY}"),
        },
    )?;
    check_size(message.len() as u64)?;
    limits::check_message(&message).context("it is past a limit")?;
    let snapshot = Snapshot::decode(message.as_slice()).context("it is corrupt")?;
    snapshot.validate().context("it is corrupt")?;
    snapshot.check_work().context("it is past a limit")?;
    Ok(snapshot)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::{Cgroup, Sample};

    fn bytes(snapshot: &Snapshot) -> Vec<u8> {
        let mut bytes = Vec::new();
        pack(&snapshot.encode_to_vec(), &mut bytes).unwrap();
        bytes
    }

    fn example() -> Snapshot {
        let cgroups = vec![Cgroup { path: "/a".into(), ..Cgroup::default() }];
        Snapshot { duration_ns: 5, host: "node".into(), cgroups, ..Snapshot::default() }
    }

    #[test]
    fn every_truncation_is_named() {
        let whole = bytes(&example());
        for length in 1..whole.len() {
            let error = read(&whole[..length]).unwrap_err().to_string();
            assert!(error.contains("truncated"), "{length}: {error}");
        }
    }

    #[test]
    fn no_flipped_bit_gives_another_snapshot() {
        let whole = bytes(&example());
        assert_eq!(read(whole.as_slice()).unwrap(), example());
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(
                read(damaged.as_slice()).ok().is_none_or(|read| read == example()),
                "bit {bit}"
            );
        }
    }

    #[test]
    fn an_index_out_of_range_is_refused() {
        let snapshot = Snapshot { samples: vec![Sample::default()], ..example() };
        assert!(
            format!("{:#}", read(bytes(&snapshot).as_slice()).unwrap_err()).contains("missing")
        );
    }
}
