//! Runs contestants in turn, and prints how they compare.

/// A name, and a run that gives one figure for each column.
pub type Contestant<'a, const N: usize> = (&'a str, &'a dyn Fn() -> [f64; N]);

/// How the figures of the other rows relate to those of the first.
#[derive(Clone, Copy)]
pub enum Compare {
    /// The first is a peer.
    Ratio,
    /// The first is the workload alone, and the second a peer: what each adds, and its ratio.
    Added,
    /// The same by each row's lowest figure, for costs that are smaller than a neighbour's noise.
    LeastAdded,
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
}

fn added(figure: &dyn Fn(usize) -> f64, row: usize) -> String {
    let added = |row| figure(row) - figure(0);
    format!(
        "{:+.0} ({:+.1}%), {:.2} of the second's",
        added(row),
        100.0 * added(row) / figure(0),
        added(row) / added(1)
    )
}

pub fn race<const N: usize>(
    title: &str,
    columns: [&str; N],
    rounds: usize,
    compare: Compare,
    contestants: &[Contestant<N>],
) {
    let mut results = vec![[const { Vec::new() }; N]; contestants.len()];
    for _ in 0..rounds {
        for ((_, run), columns) in contestants.iter().zip(&mut results) {
            columns.iter_mut().zip(run()).for_each(|(column, figure)| column.push(figure));
        }
    }
    results.iter_mut().flatten().for_each(|column| column.sort_by(f64::total_cmp));
    println!("\n{title}, {rounds} rounds");
    for (column, unit) in columns.iter().enumerate() {
        let middle = |row: usize| median(&results[row][column]);
        for (row, (name, _)) in contestants.iter().enumerate() {
            let comparison = match compare {
                _ if row == 0 => String::new(),
                Compare::Ratio => format!("{:.3} of the first", middle(row) / middle(0)),
                Compare::Added => added(&middle, row),
                Compare::LeastAdded => {
                    format!("lowest {}", added(&|row| results[row][column][0], row))
                }
            };
            let spread =
                format!("[{:.1} {:.1}]", results[row][column][0], results[row][column][rounds - 1]);
            println!("  {name:44}{:>10.1} {unit:12}{spread:22}{comparison}", middle(row));
        }
    }
}
