//! The JSON outputs, each one object on one line. docs/json.md is their contract.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Serialize, Serializer};

use crate::analysis::annotate::{Histogram, PercentType, Row};
use crate::analysis::{branches, breakdowns, counters, functions};
use crate::snapshot::{BranchKind, Datum, Flow, Place, Position, Snapshot};

pub fn write_line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    // The serializer writes a few bytes at a time, which is too slow through a trait object.
    let mut out = io::BufWriter::with_capacity(1 << 16, out);
    serde_json::to_writer(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// An array that is made as it is written.
struct Each<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// An object whose keys keep their order.
struct Pairs<'a, T>(Vec<(&'a str, T)>);

impl<T: Serialize> Serialize for Pairs<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Serialize)]
struct Figure<T> {
    #[serde(rename = "self")]
    own: Option<T>,
    total: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    running: Option<f64>,
}

#[derive(Serialize)]
struct Cgroup<'a> {
    path: &'a str,
    counts: Pairs<'a, Figure<u64>>,
    ratios: Pairs<'a, Figure<f64>>,
}

fn cgroup<'a>(snapshot: &'a Snapshot, row: &counters::Row<'a>) -> Cgroup<'a> {
    let counts = snapshot.counters.iter().zip(row.own.iter().zip(&row.total)).map(
        |(counter, (own, total))| {
            (
                counter.name.as_str(),
                Figure {
                    own: own.estimate(),
                    total: total.estimate(),
                    running: Some(total.running()),
                },
            )
        },
    );
    let ratios = snapshot.ratios.iter().map(|ratio| {
        let [own, total] = [row.own, &row.total].map(|counts| counters::quotient(ratio, counts));
        (ratio.name.as_str(), Figure { own, total, running: None })
    });
    Cgroup { path: row.path, counts: Pairs(counts.collect()), ratios: Pairs(ratios.collect()) }
}

#[derive(Serialize)]
struct Function<'a> {
    cgroup: &'a str,
    event: &'a str,
    object: &'a str,
    symbol: Option<&'a str>,
    hits: u64,
    period: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
}

#[derive(Serialize)]
struct Bucket {
    min: i128,
    max: i128,
    count: u64,
}

#[derive(Serialize)]
struct Breakdown<'a> {
    cgroup: &'a str,
    event: &'a str,
    key: Pairs<'a, &'a Option<Datum>>,
    names: Pairs<'a, &'a str>,
    count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<Bucket>,
}

fn breakdown<'a>(snapshot: &'a Snapshot, row: &breakdowns::Breakdown<'a>) -> Breakdown<'a> {
    let counter = &snapshot.counters[row.counter];
    let values = counter.by.iter().map(String::as_str).zip(row.values);
    let named = values.clone().filter(|(_, value)| !value.label.is_empty());
    Breakdown {
        cgroup: row.cgroup,
        event: &counter.name,
        key: Pairs(values.map(|(field, value)| (field, &value.datum)).collect()),
        names: Pairs(named.map(|(field, value)| (field, value.label.as_str())).collect()),
        count: row.count,
        field: None,
        buckets: Vec::new(),
    }
}

fn histogram<'a>(snapshot: &'a Snapshot, row: &breakdowns::Breakdown<'a>) -> Breakdown<'a> {
    let buckets = row
        .buckets
        .iter()
        .map(|(bucket, count)| (agent_common::probe::bucket_range(*bucket), *count));
    Breakdown {
        field: Some(&snapshot.counters[row.counter].histogram),
        buckets: buckets.map(|((min, max), count)| Bucket { min, max, count }).collect(),
        ..breakdown(snapshot, row)
    }
}

#[derive(Serialize)]
struct End<'a> {
    object: &'a str,
    symbol: Option<&'a str>,
    offset: u64,
}

#[derive(Serialize)]
struct Branch<'a> {
    cgroup: &'a str,
    event: &'a str,
    kind: BranchKind,
    taken: u64,
    mispredicted: Option<u64>,
    cycles: Option<f64>,
    probed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    executed: Option<u64>,
    from: End<'a>,
    to: End<'a>,
}

fn branch<'a>(snapshot: &'a Snapshot, Flow { span, outcomes }: &Flow) -> Branch<'a> {
    let end = |Place { object, function, offset }| End {
        object: &snapshot.objects[object as usize].path,
        symbol: function.map(|function| snapshot.functions[function as usize].name.as_str()),
        offset,
    };
    Branch {
        cgroup: &snapshot.cgroups[span.cgroup as usize].path,
        event: &snapshot.events[span.event as usize],
        kind: span.kind(),
        taken: outcomes.taken,
        mispredicted: outcomes.known_mispredicted(),
        cycles: outcomes.mean_cycles(),
        probed: outcomes.probed > 0,
        executed: (outcomes.probed > 0).then_some(outcomes.probed),
        from: end(span.from),
        to: end(span.to),
    }
}

#[derive(Serialize)]
struct NotMeasured<'a> {
    event: &'a str,
    reason: &'a str,
}

#[derive(Serialize)]
struct Report<'a, C, F> {
    host: &'a str,
    kernel: &'a str,
    start_unix_ns: i64,
    duration_ns: u64,
    cgroups: C,
    functions: F,
    breakdowns: Vec<Breakdown<'a>>,
    histograms: Vec<Breakdown<'a>>,
    branches: Vec<Branch<'a>>,
    not_measured: Vec<NotMeasured<'a>>,
    lost: &'a BTreeMap<String, u64>,
    notes: &'a [String],
}

pub fn report(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    let (rows, sums) = (counters::rows(snapshot), functions::by_cgroup(snapshot));
    let functions = sums.iter().map(|sum| {
        let object = &snapshot.objects[sum.object as usize];
        Function {
            cgroup: &snapshot.cgroups[sum.cgroup as usize].path,
            event: &snapshot.events[sum.event as usize],
            object: &object.path,
            symbol: sum
                .function
                .map(|function| snapshot.functions[function as usize].name.as_str()),
            hits: sum.hits,
            period: sum.period,
            reason: sum.function.is_none().then_some(&object.why_unnamed),
        }
    });
    let (not_measured, keyed) = (counters::not_measured(snapshot), breakdowns::all(snapshot));
    let report = Report {
        host: &snapshot.host,
        kernel: &snapshot.kernel,
        start_unix_ns: snapshot.start_unix_ns,
        duration_ns: snapshot.duration_ns,
        cgroups: Each(rows.iter().map(|row| cgroup(snapshot, row))),
        functions: Each(functions),
        breakdowns: keyed
            .iter()
            .filter(|row| !row.values.is_empty())
            .map(|row| breakdown(snapshot, row))
            .collect(),
        histograms: keyed
            .iter()
            .filter(|row| !row.buckets.is_empty())
            .map(|row| histogram(snapshot, row))
            .collect(),
        branches: branches::hottest(snapshot)
            .into_iter()
            .map(|edge| branch(snapshot, edge))
            .collect(),
        not_measured: not_measured
            .iter()
            .map(|it| NotMeasured { event: &it.event, reason: &it.reason })
            .collect(),
        lost: &snapshot.lost,
        notes: &snapshot.notes,
    };
    write_line(out, &report)
}

#[derive(Serialize)]
struct Interval<C> {
    elapsed_ns: u64,
    duration_ns: u64,
    cgroups: C,
}

pub fn interval(out: &mut dyn Write, snapshot: &Snapshot, elapsed_ns: u64) -> io::Result<()> {
    let rows = counters::rows(snapshot);
    let cgroups = Each(rows.iter().map(|row| cgroup(snapshot, row)));
    write_line(out, &Interval { elapsed_ns, duration_ns: snapshot.duration_ns, cgroups })
}

#[derive(Serialize)]
struct Percent {
    local_hits: f64,
    global_hits: f64,
    local_period: f64,
    global_period: f64,
}

#[derive(Serialize)]
struct Inlined<'a> {
    function: &'a str,
    call_file: Option<&'a str>,
    call_line: Option<u32>,
}

#[derive(Serialize)]
struct Instruction<'a> {
    offset: u64,
    text: Option<String>,
    file: Option<&'a str>,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<&'a String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inlined: Vec<Inlined<'a>>,
    hits: u64,
    period: u64,
    percent: Percent,
    #[serde(skip_serializing_if = "Option::is_none")]
    branch: Option<BranchFigures>,
}

#[derive(Serialize)]
struct BranchFigures {
    executed: Option<u64>,
    taken: u64,
    mispredicted: Option<u64>,
    cycles: Option<f64>,
    ipc: Option<f64>,
    probed: bool,
}

fn instruction<'a>(snapshot: &'a Snapshot, histogram: &Histogram, row: Row) -> Instruction<'a> {
    let position = row.position.map(|position| &snapshot.positions[position as usize]);
    let source = |position: &Position| &snapshot.sources[position.source as usize];
    let file = |position| Some(source(position).path.as_str()).filter(|path| !path.is_empty());
    let line = |position: &Position| Some(position.line).filter(|line| *line != 0);
    let inlining = position.into_iter().flat_map(|position| snapshot.inlining(position));
    let percent = |global, hits| histogram.percent(row.weight, PercentType { global, hits });
    Instruction {
        offset: row.offset,
        file: position.and_then(file),
        line: position.and_then(line),
        source: position.and_then(|position| source(position).lines.get(&position.line)),
        inlined: inlining
            .map(|(function, call)| Inlined {
                function,
                call_file: file(call),
                call_line: line(call),
            })
            .collect(),
        hits: row.weight.hits,
        period: row.weight.period,
        percent: Percent {
            local_hits: percent(false, true),
            global_hits: percent(true, true),
            local_period: percent(false, false),
            global_period: percent(true, false),
        },
        branch: row.branch.map(|branch| BranchFigures {
            executed: branch.executed,
            taken: branch.outcomes.taken,
            mispredicted: branch.outcomes.known_mispredicted(),
            cycles: branch.cycles,
            ipc: row.ipc,
            probed: branch.outcomes.probed > 0,
        }),
        text: row.text,
    }
}

#[derive(Serialize)]
struct Symbol<'a> {
    symbol: &'a str,
    object: &'a str,
    event: &'a str,
    hits: u64,
    period: u64,
    #[serde(skip_serializing_if = "str::is_empty")]
    no_code: &'a str,
    instructions: Vec<Instruction<'a>>,
}

pub fn annotations(
    out: &mut dyn Write,
    snapshot: &Snapshot,
    histograms: &[Histogram],
) -> io::Result<()> {
    let symbols = histograms.iter().map(|histogram| {
        let function = &snapshot.functions[histogram.function as usize];
        Symbol {
            symbol: &function.name,
            object: &snapshot.objects[function.object as usize].path,
            event: &snapshot.events[histogram.event as usize],
            hits: histogram.weight.hits,
            period: histogram.weight.period,
            no_code: &function.why_no_code,
            instructions: histogram
                .rows(snapshot)
                .into_iter()
                .map(|row| instruction(snapshot, histogram, row))
                .collect(),
        }
    });
    write_line(out, &Pairs(vec![("symbols", Each(symbols))]))
}
