//! Properties of merging and saving, over snapshots that are drawn from a few names, so that they
//! have much in common and yet no index means the same in two of them.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::subsequence;

use super::Merger;
use crate::analysis::narrow;
use crate::snapshot::builder::Builder;
use crate::snapshot::*;

const CGROUPS: [&str; 3] = ["/", "/a", "/b"];

/// One of six functions in three objects, or a place with no function.
fn place(builder: &mut Builder, number: u8) -> (Place, Option<u32>) {
    let object = builder.object(Object { path: format!("o{}", number % 3), ..Object::default() });
    let place = Place { object, function: None, offset: number.into() };
    if number >= 6 {
        return (place, None);
    }
    let source = builder.source(object, "s.c");
    let mut position = None;
    for (line, inlined) in [(u32::from(number), String::new()), (9, format!("i{number}"))] {
        builder.snapshot.sources[source as usize].lines.insert(line, format!("text {line}"));
        position = Some(builder.position(Position { source, line, inlined, caller: position }));
    }
    let function = builder.function(Function {
        object,
        name: format!("f{number}"),
        code: vec![number],
        lines: vec![Line { offset: 0, position }],
        references: [(8, format!("r{number}"))].into(),
        ..Function::default()
    });
    (Place { function: Some(function), ..place }, position)
}

prop_compose! {
    fn snapshots()(
        counters in subsequence(vec!["c0", "c1", "c2"], 1..=3).prop_shuffle(),
        events in subsequence(vec!["e0", "e1"], 1..=2).prop_shuffle(),
        (host, start_unix_ns, duration_ns) in (0..3_u8, 0..30_i64, 1..12_u64),
        // A cgroup, a choice of counter and event, a weight, and a stack.
        items in prop::collection::vec(
            (0..3_usize, 0..6_u32, 1..1_u64 << 50, prop::collection::vec(0..8_u8, 1..5)),
            0..8,
        ),
    ) -> Snapshot {
        let counter = |name: &&str| Counter { name: (*name).into(), ..Counter::default() };
        let mut builder = Builder::new(Snapshot {
            start_unix_ns,
            duration_ns,
            host: format!("h{host}"),
            counters: counters.iter().map(counter).collect(),
            events: events.iter().map(|name| (*name).into()).collect(),
            lost: [(format!("l{host}"), duration_ns)].into(),
            notes: vec![format!("n{host}")],
            ..Snapshot::default()
        });
        for (cgroup, choice, period, numbers) in items {
            let (path, hits) = (CGROUPS[cgroup], period % 100);
            let (cgroup, event) = (builder.cgroup(path), choice % events.len() as u32);
            let count = |index| Count::interval(period >> index, 10, 10);
            builder.add_counts(path, &Vec::from_iter((0..counters.len()).map(count)));
            builder.snapshot.cgroups[cgroup as usize].pod =
                (choice == 0).then(|| Pod { name: path.into(), ..Pod::default() });
            let counter = choice % counters.len() as u32;
            builder.add_tally(path, Tally { counter, bucket: Some(choice), count: hits, ..Tally::default() });
            let (mut caller, mut span) = (None, Span { event, cgroup, ..Span::default() });
            for number in numbers {
                let (place, position) = place(&mut builder, number);
                let site = builder.site(place);
                builder.snapshot.sites[site as usize].position = position;
                caller = Some(builder.frame(Frame { site, caller }));
                span.from = if span.to == Place::default() { place } else { span.to };
                span.to = place;
            }
            builder.add_stack(Stack { event, cgroup, frame: caller.unwrap(), hits, period });
            builder.add_sample(span.to, Sample { event, cgroup, hits, period, ..Sample::default() });
            builder.add_edge(span, Outcomes { taken: hits, cycles: period, ..Outcomes::default() });
            builder.add_run(span, Outcomes { taken: period, ..Outcomes::default() });
        }
        builder.finish()
    }
}

fn spell_position(snapshot: &Snapshot, position: Option<u32>) -> String {
    position.map_or_else(String::new, |index| {
        let Position { source, line, inlined, caller } = &snapshot.positions[index as usize];
        let Source { path, lines } = &snapshot.sources[*source as usize];
        format!("{inlined} {path}:{line} {} {}", lines[line], spell_position(snapshot, *caller))
    })
}

fn spell(snapshot: &Snapshot, Place { object, function, offset }: Place) -> String {
    let function = function.map(|index| {
        let Function { object, name, code, lines, references, .. } =
            &snapshot.functions[index as usize];
        let position = spell_position(snapshot, lines[0].position);
        (&snapshot.objects[*object as usize].path, name, code, position, references)
    });
    format!("{} {function:?} {offset}", snapshot.objects[object as usize].path)
}

/// Every number that adds up, by a description of it that has no index.
fn sums<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>) -> BTreeMap<String, [u64; 2]> {
    let mut sums = BTreeMap::<_, [u64; 2]>::new();
    for it in snapshots {
        let mut add = |what: String, more: [u64; 2]| {
            let sum = sums.entry(what).or_default();
            *sum = [sum[0] + more[0], sum[1] + more[1]];
        };
        let path = |cgroup: u32| &it.cgroups[cgroup as usize].path;
        let owner = |event: u32, cgroup| format!("{} {}", path(cgroup), it.events[event as usize]);
        it.lost.iter().for_each(|(kind, lost)| add(kind.clone(), [*lost, 0]));
        for cgroup in &it.cgroups {
            for (counter, count) in it.counters.iter().zip(&cgroup.counts) {
                add(format!("{} {}", cgroup.path, counter.name), [count.value, count.running_ns]);
            }
        }
        for Tally { cgroup, counter, bucket, count, .. } in &it.tallies {
            let name = &it.counters[*counter as usize].name;
            add(format!("{} {name} {bucket:?}", path(*cgroup)), [*count, 0]);
        }
        for sample @ &Sample { event, cgroup, hits, period, .. } in &it.samples {
            add(format!("{} {}", owner(event, cgroup), spell(it, sample.place())), [hits, period]);
        }
        for &Stack { event, cgroup, frame, hits, period } in &it.stacks {
            let sites = it.sites_from(frame).map(|site| it.sites[site as usize]);
            let sites =
                sites.map(|site| (spell(it, site.place), spell_position(it, site.position)));
            add(format!("{} {:?}", owner(event, cgroup), Vec::from_iter(sites)), [hits, period]);
        }
        for (kind, flows) in [("edge", &it.edges), ("run", &it.runs)] {
            for Flow { span, outcomes } in flows {
                let ends = [spell(it, span.from), spell(it, span.to)];
                let what = format!("{} {kind} {ends:?}", owner(span.event, span.cgroup));
                add(what, [outcomes.taken, outcomes.cycles]);
            }
        }
    }
    sums.retain(|_, sum| *sum != [0; 2]);
    sums
}

/// All else that must not depend on the order.
fn facts(it: &Snapshot) -> Vec<String> {
    let mut facts = it.notes.clone();
    facts.push(format!("{} {} {} {:?}", it.host, it.start_unix_ns, it.duration_ns, it.windows));
    for Cgroup { path, counts, pod } in &it.cgroups {
        let counts = it.counters.iter().zip(counts);
        facts.extend(
            counts.map(|(counter, count)| format!("{path} {pod:?} {} {count:?}", counter.name)),
        );
    }
    let sizes = [it.objects.len(), it.functions.len(), it.positions.len(), it.frames.len()];
    facts.push(format!("{sizes:?}"));
    facts.sort();
    facts
}

fn merge<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>) -> Snapshot {
    let mut merger = Merger::default();
    snapshots.into_iter().for_each(|snapshot| merger.add(snapshot).unwrap());
    let merged = merger.finish();
    merged.validate().unwrap();
    merged
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn totals_are_exact_in_any_order_and_grouping(
        (parts, shuffled) in prop::collection::vec(snapshots(), 1..6)
            .prop_flat_map(|parts| (Just(parts.clone()), Just(parts).prop_shuffle())),
        group in 1..4_usize,
    ) {
        let (flat, grouped) = (merge(&parts), merge(&Vec::from_iter(shuffled.chunks(group).map(merge))));
        prop_assert_eq!(sums([&flat]), sums(&parts));
        prop_assert_eq!(sums([&grouped]), sums(&parts));
        prop_assert_eq!(facts(&flat), facts(&grouped));
    }

    #[test]
    fn each_moment_counts_once(parts in prop::collection::vec(snapshots(), 1..6)) {
        let (undated, dated): (Vec<_>, Vec<_>) = parts.iter().partition(|it| it.start_unix_ns == 0);
        let has = |it: &&Snapshot, time: i64| (0..it.duration_ns as i64).contains(&(time - it.start_unix_ns));
        let moments = (0..50).filter(|time| dated.iter().any(|it| has(it, *time))).count() as u64;
        let undated: u64 = undated.iter().map(|it| it.duration_ns).sum();
        prop_assert_eq!(merge(&parts).duration_ns, moments + undated);
    }

    #[test]
    fn a_merged_part_has_only_what_it_refers_to(mut part in snapshots()) {
        if narrow::to_cgroup(&mut part, "/a").is_ok() {
            let (merged, needed) = (merge([&part]), sums([&part]));
            prop_assert_eq!(&sums([&merged]), &needed);
            let mut names = Vec::from_iter(merged.functions.iter().map(|it| &it.name));
            names.extend(merged.objects.iter().map(|it| &it.path));
            names.extend(merged.positions.iter().map(|it| &it.inlined));
            names.extend(merged.sources.iter().flat_map(|it| it.lines.values()));
            prop_assert!(names.iter().all(|name| needed.keys().any(|it| it.contains(*name))));
        }
    }

    #[test]
    fn a_saved_snapshot_is_read_as_it_was(parts in prop::collection::vec(snapshots(), 1..3)) {
        for snapshot in [&parts[0], &merge(&parts)] {
            let mut bytes = Vec::new();
            file::write(snapshot, &mut bytes).unwrap();
            prop_assert_eq!(&file::read(bytes.as_slice()).unwrap(), snapshot);
        }
    }

    #[test]
    fn an_overflow_is_refused_and_changes_nothing(whole in snapshots(), kind in 0..5) {
        prop_assume!(!whole.samples.is_empty());
        let mut huge = whole.clone();
        *match kind {
            0 => &mut huge.samples[0].period,
            1 => &mut huge.stacks[0].period,
            2 => &mut huge.cgroups[0].counts[0].value,
            3 => &mut huge.runs[0].outcomes.taken,
            _ => huge.lost.values_mut().next().unwrap(),
        } = u64::MAX;
        let mut merger = Merger::default();
        merger.add(&whole).unwrap();
        prop_assert!(merger.add(&huge).is_err());
        prop_assert_eq!(sums([&merger.finish()]), sums([&whole]));
    }
}

#[test]
fn breakdowns_by_different_fields_leave_the_totals() {
    let by = |field: &str| {
        let counter =
            Counter { name: "close".into(), by: vec![field.into()], ..Counter::default() };
        let mut builder = Builder::new(Snapshot { counters: vec![counter], ..Snapshot::default() });
        builder.add_counts("/", &[Count::interval(3, 1, 1)]);
        builder
            .add_tally("/", Tally { values: vec![Value::default()], count: 3, ..Tally::default() });
        builder.finish()
    };
    assert_eq!(merge(&[by("fd"), by("fd")]).tallies[0].count, 6);
    let mixed = merge(&[merge(&[by("fd"), by("ret")]), by("fd")]);
    assert_eq!((mixed.tallies.len(), mixed.cgroups[0].counts[0].value), (0, 9));
    assert!(mixed.notes[0].contains("totals only"));
}

#[test]
fn other_code_is_another_function_except_in_the_kernel() {
    for (is_kernel, functions) in [(false, 2), (true, 1)] {
        let with = |code| Snapshot {
            cgroups: vec![Cgroup { path: "/".into(), ..Cgroup::default() }],
            events: vec!["cycles".into()],
            objects: vec![Object { is_kernel, ..Object::default() }],
            functions: vec![Function { code: vec![code], ..Function::default() }],
            samples: vec![Sample { function: Some(0), ..Sample::default() }],
            ..Snapshot::default()
        };
        assert_eq!(merge(&[with(1), with(2), with(1)]).functions.len(), functions);
    }
}
