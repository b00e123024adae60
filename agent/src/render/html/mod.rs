//! One page that holds a whole snapshot.
//!
//! Every figure is worked out here, and stored in packed blocks of JSON that the script unpacks when
//! it comes to show them. `script/data.js` has their types. No name from the snapshot is in the markup.

mod code;
mod flame;
mod overview;
mod profile;

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::overview::Overview;
use self::profile::Profiles;
use crate::analysis::subtrees::{Part, Subtrees};
use crate::snapshot::Snapshot;

const STYLE: &str = include_str!("page.css");
const BODY: &str = include_str!("page.html");
const SCRIPT: &str = concat!(
    include_str!("script/data.js"),
    include_str!("script/elements.js"),
    include_str!("script/cgroups.js"),
    include_str!("script/flame.js"),
    include_str!("script/functions.js"),
    include_str!("script/code.js"),
    include_str!("script/main.js"),
);
/// A sample is in the profile of its cgroup and in that of each ancestor, so depth multiplies them.
const MOST_ROWS: usize = 50_000_000;

pub fn write(out: &mut dyn Write, snapshot: &Snapshot) -> Result<()> {
    let subtrees = Subtrees::new(snapshot);
    let (parts, by_subtree) = distinct_parts(snapshot, &subtrees);
    let mut rows = parts.iter().map(Part::records).sum();
    check_size(rows)?;

    let out = &mut BufWriter::new(out);
    let hash = |text| BASE64_STANDARD.encode(Sha256::digest(text));
    write!(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; base-uri 'none'; \
         form-action 'none'; img-src data:; style-src 'sha256-{}'; script-src 'sha256-{}'; \
         require-trusted-types-for 'script'\">\n<style>{STYLE}</style>\n{BODY}",
        hash(STYLE),
        hash(SCRIPT),
    )?;
    let profiles = Profiles::new(snapshot, |function, code| {
        write_block(out, &format!("code-{function}"), code)
    })?;
    for (index, part) in parts.into_iter().enumerate() {
        let profile = profiles.of(part);
        rows += profile.flame.frames();
        check_size(rows)?;
        write_block(out, &format!("profile-{index}"), &profile)?;
    }
    write_block(out, "overview", &Overview::new(snapshot, &subtrees, by_subtree, profiles.names)?)?;
    writeln!(out, "<script>{SCRIPT}</script>\n</html>")?;
    Ok(out.flush()?)
}

fn check_size(rows: usize) -> Result<()> {
    ensure!(
        rows <= MOST_ROWS,
        "the cgroups' profiles have more than the limit of {} million rows and frames; choose a part with --cgroup or --event",
        MOST_ROWS / 1_000_000
    );
    Ok(())
}

/// The parts that are not empty, and which of them each subtree has for each event. A cgroup whose
/// samples are all in one child shares that child's.
fn distinct_parts<'a>(
    snapshot: &Snapshot,
    subtrees: &'a Subtrees,
) -> (Vec<Part<'a>>, Vec<Vec<Option<usize>>>) {
    let (mut parts, mut known) = (Vec::new(), HashMap::default());
    let mut intern = |part: Part<'a>| {
        let key =
            (part.samples.as_ptr(), part.stacks.as_ptr(), part.edges.as_ptr(), part.records());
        (part.records() > 0).then(|| {
            *known.entry(key).or_insert_with(|| {
                parts.push(part);
                parts.len() - 1
            })
        })
    };
    let events = 0..snapshot.events.len() as u32;
    let of_subtree = |it| events.clone().map(|event| intern(subtrees.part(it, event))).collect();
    let by_subtree = subtrees.list.iter().map(of_subtree).collect();
    (parts, by_subtree)
}

fn write_block(out: &mut dyn Write, id: &str, value: &impl Serialize) -> Result<()> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::new(3));
    packed.write_all(&serde_json::to_vec(value)?)?;
    let text = BASE64_STANDARD.encode(packed.finish()?);
    Ok(writeln!(out, "<script type=\"application/gzip\" id=\"{id}\">{text}</script>")?)
}
