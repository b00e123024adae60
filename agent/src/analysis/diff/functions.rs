//! The rates of each function over all cgroups, before and after.
//!
//! Addresses and build ids change with every build, so functions are matched by name.

use foldhash::{HashMap, HashSet};

use super::{Column, Figure, Kind, Sides, per_second};
use crate::analysis::functions::Weight;
use crate::snapshot::{Object, Snapshot};

pub struct Function<'a> {
    /// The index of its event among the columns.
    pub column: usize,
    /// The path after, if it was sampled then.
    pub object: &'a str,
    pub symbol: Option<&'a str>,
    pub hits: Sides<u64>,
    pub rates: Figure,
}

impl Function<'_> {
    /// Whether the change is within three standard deviations of what sampling alone would give.
    /// With two, some of every hundred functions would pass by chance.
    pub fn is_noise(&self) -> bool {
        let sides = self.rates.both().into_iter().zip(self.hits.both());
        let variances = sides.map(|(rate, hits)| rate.unwrap_or(0.0).powi(2) / hits.max(1) as f64);
        self.rates.distance() <= 3.0 * variances.sum::<f64>().sqrt()
    }
}

/// Without the suffixes of a compiler's copies and parts, which come and go between builds.
pub fn plain_name(name: &str) -> &str {
    let mut name = name.split(" [clone .").next().unwrap_or(name);
    loop {
        let unnumbered = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let suffixes =
            [".constprop.", ".isra.", ".llvm.", ".lto_priv.", ".part.", ".cold.", ".cold"];
        match suffixes.iter().find_map(|suffix| unnumbered.strip_suffix(suffix)) {
            Some(shorter) => name = shorter,
            None => return name,
        }
    }
}

fn file_name(object: &Object) -> &str {
    object.path.rsplit('/').next().unwrap_or_default()
}

pub fn compare<'a>(snapshots: Sides<&'a Snapshot>, columns: &[Column]) -> Vec<Function<'a>> {
    let files = snapshots.map(|snapshot| {
        let sampled: HashSet<_> = snapshot.samples.iter().map(|sample| sample.object).collect();
        HashSet::from_iter(sampled.into_iter().map(|it| file_name(&snapshot.objects[it as usize])))
    });
    let (mut rows, mut known) = (Vec::<(Function, Sides<u64>)>::new(), HashMap::default());
    for (side, snapshot) in snapshots.both().into_iter().enumerate() {
        let sampled = columns.iter().enumerate().filter(|(_, it)| it.kind == Kind::Samples);
        let column_of: HashMap<_, _> =
            sampled.map(|(at, it)| (it.index.both()[side], at)).collect();
        let mut sums: HashMap<_, Weight> = HashMap::default();
        for sample in &snapshot.samples {
            let Some(&column) = column_of.get(&(sample.event as usize)) else { continue };
            *sums.entry((column, sample.object, sample.function)).or_default() += sample;
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by_key(|(key, _)| *key);
        for ((column, object, function), weight) in sums {
            let object = &snapshot.objects[object as usize];
            let symbol = function.map(|it| plain_name(&snapshot.functions[it as usize].name));
            // A file that only one side has may be the other's `app-v1` or `libc-2.31.so`.
            let file = Some(file_name(object)).filter(|file| {
                symbol.is_none() || files.before.contains(file) && files.after.contains(file)
            });
            let index = *known.entry((column, file, symbol)).or_insert(rows.len());
            if index == rows.len() {
                let (hits, rates) = Default::default();
                rows.push((Function { column, object: "", symbol, hits, rates }, Sides::default()));
            }
            let (row, periods) = &mut rows[index];
            row.object = &object.path;
            *row.hits.both_mut()[side] += weight.hits;
            *periods.both_mut()[side] += weight.period;
        }
    }
    let with_rates = |(row, periods): (Function<'a>, Sides<u64>)| {
        let before = Some(per_second(periods.before, snapshots.before));
        let after = Some(per_second(periods.after, snapshots.after));
        Function { rates: Sides { before, after }, ..row }
    };
    let mut rows: Vec<_> = rows.into_iter().map(with_rates).collect();
    rows.sort_by(|a, b| {
        a.column.cmp(&b.column).then(b.rates.distance().total_cmp(&a.rates.distance()))
    });
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_compilers_suffixes_are_dropped() {
        for name in
            ["f.isra.0", "f.part.0.cold", "f.constprop.0.isra.0", "f [clone .cold]", "f.cold"]
        {
            assert_eq!(plain_name(name), "f");
        }
        assert_eq!(plain_name("mime.part.Read"), "mime.part.Read");
    }
}
