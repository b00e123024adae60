//! The JSON of `trace` and `report`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::{Each, Pairs, stacks, write_line};
use crate::analysis::calls::Calls;
use crate::analysis::{branches, breakdowns, counters, functions};
use crate::render::report::pods_by_path;
use crate::snapshot::{BranchKind, Datum, Flow, Place, Pod, Snapshot};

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
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    container: Option<&'a str>,
    counts: Pairs<'a, Figure<u64>>,
    ratios: Pairs<'a, Figure<f64>>,
}

fn cgroup<'a>(snapshot: &'a Snapshot, pod: Option<&'a Pod>, row: &counters::Row<'a>) -> Cgroup<'a> {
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
    Cgroup {
        path: row.path,
        namespace: pod.map(|pod| pod.namespace.as_str()),
        pod: pod.map(|pod| pod.name.as_str()),
        container: pod.map(|pod| pod.container.as_str()).filter(|name| !name.is_empty()),
        counts: Pairs(counts.collect()),
        ratios: Pairs(ratios.collect()),
    }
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
    #[serde(flatten)]
    stacks: Option<stacks::Stacks<'a>>,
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
    let pods = pods_by_path(snapshot);
    let calls = Calls::new(snapshot);
    let report = Report {
        host: &snapshot.host,
        kernel: &snapshot.kernel,
        start_unix_ns: snapshot.start_unix_ns,
        duration_ns: snapshot.duration_ns,
        cgroups: Each(rows.iter().map(|row| cgroup(snapshot, pods.get(row.path).copied(), row))),
        functions: Each(functions),
        stacks: stacks::summary(snapshot, &calls),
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
    let (rows, pods) = (counters::rows(snapshot), pods_by_path(snapshot));
    let cgroups = Each(rows.iter().map(|row| cgroup(snapshot, pods.get(row.path).copied(), row)));
    write_line(out, &Interval { elapsed_ns, duration_ns: snapshot.duration_ns, cgroups })
}
