//! The JSON of `diff`.

use std::io::{self, Write};

use serde::Serialize;

use super::{Each, Pairs, write_line};
use crate::analysis::diff::{Diff, Figure, Kind, Sides};

#[derive(Serialize)]
struct Side<'a> {
    host: &'a str,
    start_unix_ns: i64,
    duration_ns: u64,
}

#[derive(Serialize)]
struct Change {
    before: Option<f64>,
    after: Option<f64>,
    change: Option<f64>,
}

impl From<Figure> for Change {
    fn from(figure: Figure) -> Self {
        Self { before: figure.before, after: figure.after, change: figure.change() }
    }
}

#[derive(Serialize)]
struct Cgroup<'a> {
    path: &'a str,
    paths: Sides<Option<&'a str>>,
    counts: Pairs<'a, Change>,
    ratios: Pairs<'a, Change>,
    samples: Pairs<'a, Change>,
}

#[derive(Serialize)]
struct Function<'a> {
    event: &'a str,
    object: &'a str,
    symbol: Option<&'a str>,
    #[serde(flatten)]
    rates: Change,
    hits: Sides<u64>,
    noise: bool,
}

#[derive(Serialize)]
struct Comparison<'a, C, F> {
    before: Side<'a>,
    after: Side<'a>,
    cgroups: C,
    functions: F,
    notes: &'a [String],
}

pub fn diff(out: &mut dyn Write, diff: &Diff) -> io::Result<()> {
    let [before, after] = diff.snapshots.both().map(|snapshot| Side {
        host: &snapshot.host,
        start_unix_ns: snapshot.start_unix_ns,
        duration_ns: snapshot.duration_ns,
    });
    let cgroups = Each(diff.cgroups.iter().map(|cgroup| {
        let [counts, ratios, samples] = [Kind::Count, Kind::Ratio, Kind::Samples].map(|kind| {
            let figures = diff.columns.iter().zip(&cgroup.figures).filter(|it| it.0.kind == kind);
            Pairs(figures.map(|(column, figure)| (column.name, Change::from(*figure))).collect())
        });
        Cgroup { path: cgroup.path(), paths: cgroup.paths, counts, ratios, samples }
    }));
    let functions = Each(diff.functions.iter().map(|row| Function {
        event: diff.columns[row.column].name,
        object: row.object,
        symbol: row.symbol,
        rates: row.rates.into(),
        hits: row.hits,
        noise: row.is_noise(),
    }));
    write_line(out, &Comparison { before, after, cgroups, functions, notes: &diff.notes })
}
