//! The text of `--by` and `--hist`.

use std::io::{self, Write};

use agent_common::probe::bucket_range;

use super::HEADING;
use super::table::{self, count, shorten};
use crate::analysis::breakdowns::{self, Breakdown};
use crate::names::printable;
use crate::snapshot::{Counter, Datum, Snapshot, Value};

const BAR: u64 = 40;

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, top: usize) -> io::Result<()> {
    for rows in breakdowns::all(snapshot).chunk_by(|a, b| a.counter == b.counter) {
        let Counter { name, by, histogram, .. } = &snapshot.counters[rows[0].counter];
        if !by.is_empty() {
            writeln!(
                out,
                "\n{HEADING}{}{HEADING:#}",
                printable(&format!("{name} by {}", by.join(", ")))
            )?;
            let titles: Vec<_> = ["count".into(), "<cgroup".into()]
                .into_iter()
                .chain(by.iter().map(|field| format!("<{field}")))
                .collect();
            let cells = |row: &Breakdown| {
                [count(row.count), shorten(row.cgroup, 48)]
                    .into_iter()
                    .chain(row.values.iter().map(text))
                    .collect()
            };
            table::write(out, &titles, rows.iter().take(top).map(cells))?;
        }
        for row in rows.iter().take(top).filter(|row| !row.buckets.is_empty()) {
            let key: String = by
                .iter()
                .zip(row.values)
                .map(|(field, value)| format!(", {field} {}", text(value)))
                .collect();
            writeln!(
                out,
                "\n{HEADING}{}{HEADING:#}",
                printable(&format!("{name} in {}{key}", row.cgroup))
            )?;
            write_histogram(out, histogram, row)?;
        }
        table::more(out, rows.len(), top)?;
    }
    Ok(())
}

fn text(value: &Value) -> String {
    match &value.datum {
        Some(Datum::Text(text)) => text.clone(),
        Some(Datum::Signed(number)) if value.label.is_empty() => number.to_string(),
        Some(Datum::Unsigned(number)) if value.label.is_empty() => number.to_string(),
        _ => value.label.clone(),
    }
}

fn write_histogram(
    out: &mut dyn Write,
    field: &str,
    Breakdown { buckets, .. }: &Breakdown,
) -> io::Result<()> {
    let most = buckets.values().max().map_or(1, |most| u128::from(*most).max(1));
    let (first, last) =
        (buckets.keys().min().map_or(0, |it| *it), buckets.keys().max().map_or(0, |it| *it));
    let line = |bucket| {
        let number = buckets.get(&bucket).copied().unwrap_or(0);
        let range = match bucket_range(bucket) {
            (..0, _) => "below 0".into(),
            (low, high) if low == high => count(low as u64),
            (low, high) => format!("{} to {}", count(low as u64), count(high as u64)),
        };
        vec![
            range,
            count(number),
            "#".repeat((u128::from(number) * u128::from(BAR)).div_ceil(most) as usize),
        ]
    };
    table::write(out, &[field.into(), "count".into(), "<".into()], (first..=last).map(line))
}
