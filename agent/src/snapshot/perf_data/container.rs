//! The framing of perf.data, in file and in pipe mode. It is read in one pass, and never seeks.
//!
//! The linux-perf-data crate allocates whatever size a damaged header names, and cannot read the
//! sound part of a truncated file.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Buf;
use zstd::stream::raw::{Decoder, Operation};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const BIG_ENDIAN_MAGIC: &[u8; 8] = b"2ELIFREP";
/// The most that is held of what comes before or after the records.
const LARGEST_HEADER: u64 = 1 << 30;

// perf's own kinds of record, from tools/lib/perf/include/perf/event.h.
const HEADER_ATTR: u32 = 64;
const HEADER_TRACING_DATA: u32 = 66;
const AUXTRACE: u32 = 71;
const HEADER_FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

/// Takes the parts of a perf.data in the order in which they come.
pub trait Sink {
    fn attr(&mut self, attr: &[u8], ids: &[u8]) -> Result<()>;
    fn feature(&mut self, number: u64, data: &[u8]) -> Result<()>;
    fn record(&mut self, kind: u32, misc: u16, body: &[u8]) -> Result<()>;
}

/// An error after the header leaves the sink with all that came before it.
pub enum Outcome {
    Whole,
    Partial(anyhow::Error),
}

/// The start of the input, which grows as more of it is needed.
struct Prefix<R>(Vec<u8>, R);

impl<R: Read> Prefix<R> {
    fn section(&mut self, offset: u64, size: u64) -> Result<&[u8]> {
        let end = offset
            .checked_add(size)
            .filter(|end| *end <= LARGEST_HEADER)
            .context("its header is damaged, or is past the limit of 1 GiB")?;
        (&mut self.1).take(end.saturating_sub(self.0.len() as u64)).read_to_end(&mut self.0)?;
        self.0.get(offset as usize..end as usize).context("it is truncated")
    }

    fn words<const N: usize>(&mut self, offset: u64) -> Result<[u64; N]> {
        let mut bytes = self.section(offset, 8 * N as u64)?;
        Ok(std::array::from_fn(|_| bytes.get_u64_le()))
    }
}

pub fn read(input: impl Read, sink: &mut impl Sink) -> Result<Outcome> {
    let mut prefix = Prefix(Vec::new(), input);
    let [_, header_size] = prefix.words(0)?;
    let result = if header_size == 16 { records(&mut prefix.1, sink) } else { file(prefix, sink)? };
    Ok(result.map_or_else(Outcome::Partial, |()| Outcome::Whole))
}

/// The outer result is that of the header, and the inner that of the rest.
fn file(mut prefix: Prefix<impl Read>, sink: &mut impl Sink) -> Result<Result<()>> {
    let [attr_size, attrs, attrs_size, data, data_size, _, _, features @ ..] =
        prefix.words::<11>(16)?;
    ensure!((80..=4096).contains(&attr_size), "its header is damaged");
    for entry in prefix.section(attrs, attrs_size)?.to_vec().chunks_exact(attr_size as usize) {
        let (attr, mut ids) = entry.split_at(entry.len() - 16);
        sink.attr(attr, prefix.section(ids.get_u64_le(), ids.get_u64_le())?)?;
    }
    prefix.section(data, 0)?;
    let mut rest = Read::chain(Cursor::new(prefix.0.split_off(data as usize)), prefix.1);
    if data_size == 0 {
        return Ok(records(&mut rest, sink).and_then(|()| bail!("perf did not finish writing it")));
    }
    let mut data_section = (&mut rest).take(data_size);
    let damage = records(&mut data_section, sink);
    // The build ids at the end are worth having even if a record was damaged.
    let _ = io::copy(&mut data_section, &mut io::sink());
    let damage = if data_section.limit() > 0 { Err(anyhow!("it is truncated")) } else { damage };
    let (mut tail, tail_start) = (Prefix(Vec::new(), rest), data.saturating_add(data_size));
    let numbers =
        (0..256).filter(|number| features[*number as usize / 64] >> (number % 64) & 1 == 1);
    let features = numbers.zip(0..).try_for_each(|(number, index)| {
        let [offset, size] = tail.words(16 * index)?;
        sink.feature(
            number,
            tail.section(offset.checked_sub(tail_start).context("its header is damaged")?, size)?,
        )
    });
    Ok(damage.and(features))
}

fn records(input: &mut impl Read, sink: &mut impl Sink) -> Result<()> {
    let (mut body, mut unpacker) =
        (vec![0; 1 << 16], Unpacker { decoder: Decoder::new()?, unpacked: Vec::new() });
    let input = &mut BufReader::with_capacity(1 << 17, input);
    let cut_short = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => anyhow!("it is truncated"),
        _ => error.into(),
    };
    loop {
        if input.fill_buf()?.is_empty() {
            return Ok(());
        }
        let mut header = [0; 8];
        input.read_exact(&mut header).map_err(cut_short)?;
        let (kind, misc, size) = split_header(&header)?;
        let body = &mut body[..size - 8];
        input.read_exact(body).map_err(cut_short)?;
        let mut body = &*body;
        match kind {
            HEADER_ATTR => {
                let size = body.get(4..).unwrap_or_default().try_get_u32_le()? as usize;
                let (attr, ids) =
                    body.split_at_checked(size).context("an event's description is damaged")?;
                sink.attr(attr, ids)?;
            }
            HEADER_FEATURE => sink.feature(body.try_get_u64_le()?, body)?,
            // These are followed by data that their size leaves out.
            HEADER_TRACING_DATA | AUXTRACE => {
                let size = body.try_get_uint_le(if kind == AUXTRACE { 8 } else { 4 })?;
                io::copy(&mut input.take(size), &mut io::sink())?;
            }
            COMPRESSED => unpacker.unpack(body, sink)?,
            COMPRESSED2 => {
                let size = body.try_get_u64_le()? as usize;
                unpacker
                    .unpack(body.get(..size).context("a compressed record is damaged")?, sink)?;
            }
            _ => sink.record(kind, misc, body)?,
        }
    }
}

fn split_header(mut header: &[u8]) -> Result<(u32, u16, usize)> {
    let (kind, misc, size) = (header.get_u32_le(), header.get_u16_le(), header.get_u16_le());
    ensure!(size >= 8 && kind < 1024, "a record is damaged");
    Ok((kind, misc, size.into()))
}

/// All compressed records form one zstd stream, in which a record may span two of them.
struct Unpacker {
    decoder: Decoder<'static>,
    unpacked: Vec<u8>,
}

impl Unpacker {
    fn unpack(&mut self, mut packed: &[u8], sink: &mut impl Sink) -> Result<()> {
        let mut part = [0; 1 << 16];
        loop {
            let status = self
                .decoder
                .run_on_buffers(packed, &mut part)
                .context("a compressed record is damaged")?;
            packed = &packed[status.bytes_read..];
            self.unpacked.extend(&part[..status.bytes_written]);
            let mut rest = self.unpacked.as_slice();
            while let Some((kind, misc, size)) = rest.get(..8).map(split_header).transpose()?
                && let Some(record) = rest.split_off(..size)
            {
                sink.record(kind, misc, &record[8..])?;
            }
            self.unpacked.drain(..self.unpacked.len() - rest.len());
            if packed.is_empty() && status.bytes_written < part.len() {
                return Ok(());
            }
        }
    }
}
