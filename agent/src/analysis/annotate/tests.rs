use proptest::prelude::*;

use super::*;
use crate::snapshot::{Architecture, Function, Object, Sample};

fn snapshot() -> Snapshot {
    let function = |name: &str| Function {
        name: name.into(),
        address: 0x1000,
        size: 11,
        // dec %rdi; jne back; call 0x1100; ret
        code: vec![0x48, 0xff, 0xcf, 0x75, 0xfb, 0xe8, 0xf6, 0, 0, 0, 0xc3],
        references: [(0x100, "puts@plt".into())].into(),
        ..Function::default()
    };
    let sample = |(function, offset, hits, period)| Sample {
        function,
        offset,
        hits,
        period,
        ..Sample::default()
    };
    let samples =
        [(Some(0), 3, 1000, 656_092_000), (Some(0), 4, 60, 52), (Some(0), 0, 772, 478_559_456)];
    let others = [(Some(1), 0, 1000, 1_000_000_000), (None, 0, 908, 185_379_789)];
    Snapshot {
        events: vec!["cycles".into()],
        objects: vec![Object { architecture: Architecture::X86_64.into(), ..Object::default() }],
        functions: vec![function("shop::Cart::total(int)"), function("sum<shop::total>(int)")],
        samples: samples.into_iter().chain(others).map(sample).collect(),
        ..Snapshot::default()
    }
}

/// The sums are those of `compute_flag+0x10` in a recording of AutoFDO's, and the shares perf's.
#[test]
fn the_four_percentages_are_perfs() {
    let snapshot = snapshot();
    let mut histograms = histograms(&snapshot);
    keep_symbol(&snapshot, &mut histograms, "total").unwrap();
    let [histogram] = &histograms[..] else { panic!("one function is called total") };
    let jump = histogram.rows(&snapshot)[1].1.weight;
    let shares = ["local-hits", "hits-global", "Local_Period", "period-global"]
        .map(|kind| format!("{:.4}", histogram.percent(jump, kind.parse().unwrap())));
    assert_eq!(shares, ["57.8603", "28.3422", "57.8232", "28.2794"]);
}

#[test]
fn targets_are_offsets_or_names() {
    let snapshot = snapshot();
    let rows = histograms(&snapshot)[0].rows(&snapshot);
    let texts: Vec<_> =
        rows.iter().map(|(row, _)| (row.text.as_deref().unwrap(), row.is_jump_target)).collect();
    assert_eq!(
        texts,
        [("dec %rdi", true), ("jne 0x0", false), ("call puts@plt", false), ("ret", false)]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// The truth is counted straight from the samples, which may be anywhere in any code, or none.
    #[test]
    fn each_share_is_that_of_the_samples_in_the_instruction(
        code in prop::collection::vec(any::<u8>(), 0..40),
        samples in prop::collection::vec((0..2_u32, prop::option::of(0..2_u32), 0..48_u64, 1..1000_u64, 0..1_u64 << 40), 1..60),
    ) {
        let mut snapshot = snapshot();
        snapshot.events.push("page-faults".into());
        snapshot.functions[0].code = code;
        snapshot.functions[1].code.clear();
        let sample = |(event, function, offset, hits, period)| Sample { event, function, offset, hits, period, ..Sample::default() };
        snapshot.samples = samples.into_iter().map(sample).collect();
        let histograms = histograms(&snapshot);
        let named = snapshot.samples.iter().filter(|it| it.function.is_some());
        prop_assert_eq!(histograms.iter().map(|it| it.weight.hits).sum::<u64>(), named.map(|it| it.hits).sum::<u64>());
        for (histogram, kind) in histograms.iter().flat_map(|it| PercentType::ALL.map(|kind| (it, kind))) {
            let sum = |wanted: &dyn Fn(&Sample) -> bool| {
                let chosen = snapshot.samples.iter().filter(|it| it.event == histogram.event && wanted(it));
                chosen.map(|it| if kind.hits { it.hits } else { it.period }).sum::<u64>() as f64
            };
            let is_own = |sample: &Sample| sample.function == Some(histogram.function);
            let (whole, rows) = (sum(&|it| kind.global || is_own(it)), histogram.rows(&snapshot));
            for (index, (instruction, mark)) in rows.iter().enumerate() {
                let span = instruction.offset..rows.get(index + 1).map_or(u64::MAX, |next| next.0.offset);
                let part = sum(&|it| is_own(it) && span.contains(&it.offset));
                let truth = if part == 0.0 { 0.0 } else { part / whole * 100.0 };
                prop_assert!((histogram.percent(mark.weight, kind) - truth).abs() < 1e-9, "{}", kind);
            }
            prop_assert_eq!(rows.iter().map(|(_, mark)| mark.weight.hits).sum::<u64>(), histogram.weight.hits);
        }
    }
}

#[test]
fn a_target_is_demangled_and_a_long_one_is_cut() {
    let call = |name: &str| {
        let mut snapshot = snapshot();
        snapshot.functions[0].references = [(0x100, name.into())].into();
        listing(&snapshot, 0, []).swap_remove(2).text.unwrap()
    };
    assert_eq!(call("_ZN4shop4Cart5totalEi@plt"), "call shop::Cart::total(int)@plt");
    assert_eq!(call(&"é".repeat(3000)), format!("call {}…", "é".repeat(2048)));
}
