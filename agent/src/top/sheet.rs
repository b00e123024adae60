//! What each screen says, as rows of printable text.

use ratatui::style::Style;

use crate::analysis::annotate::{self, PercentType};
use crate::analysis::percent;
use crate::analysis::subtrees::{Extent, Part, Subtrees};
use crate::names::printable;
use crate::render::annotation::{self, HOT, SourceLine, WARM};
use crate::render::cgroups;
use crate::render::table::{count, file_name};
use crate::snapshot::Snapshot;

/// Indices change from one cut to the next, so a screen knows what it shows by name.
#[derive(Clone, PartialEq)]
pub enum Subject {
    Cgroups,
    Functions(Scope),
    Instructions(Scope, Symbol),
}

#[derive(Clone, PartialEq)]
pub struct Scope {
    path: String,
    extent: Extent,
}

#[derive(Clone, PartialEq)]
pub struct Symbol {
    pub name: String,
    object: String,
    address: u64,
}

impl Symbol {
    fn new(snapshot: &Snapshot, function: u32) -> Self {
        let function = &snapshot.functions[function as usize];
        let object = snapshot.objects[function.object as usize].path.clone();
        Self { name: function.name.clone(), object, address: function.address }
    }

    pub fn is(&self, snapshot: &Snapshot, function: u32) -> bool {
        snapshot.functions[function as usize].address == self.address
            && *self == Self::new(snapshot, function)
    }
}

/// What the user has chosen for all screens.
#[derive(Default)]
pub struct Choices {
    /// The title of a column of the cgroups, as columns can come and go.
    pub sort: Option<String>,
    pub is_reversed: bool,
    pub event: u32,
    pub percent: PercentType,
}

#[derive(Default)]
pub struct Row {
    pub figures: Vec<String>,
    pub texts: Vec<String>,
    pub style: Style,
    /// The cursor stays with it when rows change places.
    pub id: String,
    pub link: Option<Subject>,
    /// The share of an instruction that has samples.
    pub heat: Option<f64>,
}

#[derive(Default)]
pub struct Sheet {
    pub title: String,
    pub summary: String,
    /// The titles of the columns.
    pub figures: Vec<String>,
    pub texts: Vec<&'static str>,
    /// One of the figures.
    pub sorted_by: Option<usize>,
    pub rows: Vec<Row>,
    pub if_empty: &'static str,
}

impl Sheet {
    pub fn new(snapshot: &Snapshot, subject: &Subject, choices: &Choices) -> Self {
        let subtrees = Subtrees::new(snapshot);
        let part = |Scope { path, extent }: &Scope| {
            let mut list = subtrees.list.iter();
            let subtree = list.find(|it| it.path == path && it.extent == *extent);
            subtree.map(|subtree| subtrees.part(subtree, choices.event)).unwrap_or_default()
        };
        match subject {
            Subject::Cgroups => of_cgroups(snapshot, &subtrees, choices),
            Subject::Functions(scope) => of_functions(snapshot, scope, part(scope), choices),
            Subject::Instructions(scope, symbol) => Self {
                title: format!("{} > {}", scope.name(), printable(&symbol.name)),
                if_empty: "this function has no samples now",
                ..of_instructions(snapshot, symbol, part(scope), choices).unwrap_or_default()
            },
        }
    }
}

impl Scope {
    fn name(&self) -> String {
        cgroups::name(&self.path, self.extent)
    }
}

fn heat(share: f64) -> Style {
    match share {
        HOT.. => Style::new().red(),
        WARM.. => Style::new().green(),
        _ => Style::new(),
    }
}

fn of_cgroups(snapshot: &Snapshot, subtrees: &Subtrees, choices: &Choices) -> Sheet {
    let columns = cgroups::columns(snapshot, subtrees);
    let chosen = columns.iter().position(|column| Some(&column.title) == choices.sort.as_ref());
    let sorted_by = chosen.or((!columns.is_empty()).then_some(0));
    let value = |row: usize| sorted_by.and_then(|column| columns[column].cells[row].1);
    let mut order =
        Vec::from_iter((0..subtrees.list.len()).filter(|_| !snapshot.cgroups.is_empty()));
    // What was not counted comes last in either direction.
    let rank =
        |row| value(row).map_or(f64::INFINITY, |it| if choices.is_reversed { it } else { -it });
    order.sort_by(|a, b| rank(*a).total_cmp(&rank(*b)));
    let row = |index: usize| {
        let subtree = &subtrees.list[index];
        let scope = Scope { path: subtree.path.into(), extent: subtree.extent };
        Row {
            figures: columns.iter().map(|column| column.cells[index].0.clone()).collect(),
            texts: vec![cgroups::pod(subtree), scope.name()],
            style: if value(index) > Some(0.0) { Style::new() } else { Style::new().dim() },
            id: scope.name(),
            link: Some(Subject::Functions(scope)),
            heat: None,
        }
    };
    Sheet {
        title: "cgroups".into(),
        summary: format!(
            "{} in all, each with its descendants",
            count(snapshot.cgroups.len() as u64)
        ),
        figures: columns.iter().map(|column| column.title.clone()).collect(),
        texts: vec!["pod", "cgroup"],
        sorted_by,
        rows: order.into_iter().map(row).collect(),
        if_empty: "no cgroup has been seen yet",
    }
}

fn of_functions(snapshot: &Snapshot, scope: &Scope, part: Part, choices: &Choices) -> Sheet {
    let Some(event) = snapshot.events.get(choices.event as usize) else {
        let if_empty = "nothing is sampled: leave out `--sample none`";
        return Sheet { title: scope.name(), if_empty, ..Sheet::default() };
    };
    let all = part.weight();
    let rows = part.functions().into_iter().map(|(place, weight)| {
        let object = &snapshot.objects[place.object as usize];
        let (name, share) = (annotation::name(snapshot, place), percent(weight.period, all.period));
        let link = |function| Subject::Instructions(scope.clone(), Symbol::new(snapshot, function));
        Row {
            figures: vec![format!("{share:.2}%"), count(weight.hits)],
            id: format!("{name} {} {:?}", object.path, snapshot.address(place)),
            texts: vec![printable(file_name(&object.path)), name],
            style: heat(share),
            link: place.function.map(link),
            heat: None,
        }
    });
    Sheet {
        title: scope.name(),
        summary: format!("{} samples of {}", count(all.hits), printable(event)),
        figures: vec!["share".into(), "samples".into()],
        texts: vec!["object", "function"],
        sorted_by: None,
        rows: rows.collect(),
        if_empty: "this cgroup has no samples",
    }
}

fn of_instructions(
    snapshot: &Snapshot,
    symbol: &Symbol,
    part: Part,
    choices: &Choices,
) -> Option<Sheet> {
    let mut histograms = annotate::histograms_in(snapshot, part).into_iter();
    let histogram = histograms.find(|histogram| symbol.is(snapshot, histogram.function))?;
    let (mut rows, mut shown) = (Vec::new(), None);
    for (instruction, mark) in histogram.rows(snapshot) {
        let offset = format!("{:#x}", instruction.offset);
        if let Some(line) = SourceLine::unless_shown(snapshot, &instruction, &mut shown) {
            let inlining = line.inlining.map(|note| format!("({note})")).unwrap_or_default();
            rows.push(Row {
                texts: vec![format!("{}  {}  {inlining}", line.place, line.text)],
                style: Style::new().blue(),
                id: format!("above {offset}"),
                ..Row::default()
            });
        }
        let share = (mark.weight.hits > 0).then(|| histogram.percent(mark.weight, choices.percent));
        let arrow = if instruction.is_jump_target { '>' } else { ' ' };
        let text = printable(&instruction.text.unwrap_or_default());
        rows.push(Row {
            figures: vec![share.map(|it| format!("{it:.2}")).unwrap_or_default(), offset.clone()],
            texts: vec![
                format!("{arrow} {text}"),
                annotation::branch_note(&mark).unwrap_or_default(),
            ],
            style: heat(share.unwrap_or(0.0)),
            id: offset,
            link: None,
            heat: share,
        });
    }
    let mut summary = annotation::summary(snapshot, &histogram, choices.percent);
    match snapshot.functions[histogram.function as usize].why_no_code.as_str() {
        "" => summary += &format!(", in {}", printable(file_name(&symbol.object))),
        reason => summary += &format!("; no code: {}", printable(reason)),
    }
    let figures = vec![choices.percent.to_string(), "offset".into()];
    Some(Sheet { summary, figures, texts: vec!["instruction", "branch"], rows, ..Sheet::default() })
}
