//! Puts a sheet on the screen, in whatever room there is.

use std::ops::Range;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Cell, Paragraph, Row, Table, Wrap};

use super::sheet::{self, Sheet, Subject};
use super::state::State;
use crate::names::printable;
use crate::render::report::caveats;
use crate::render::table::{shorten, time};

const GAP: usize = 2;
const KEYS: [(&str, &str); 12] = [
    ("Up Down j k", "move; also PgUp, PgDn, Home and End"),
    ("Enter", "open a cgroup's functions, or a function's instructions"),
    ("Esc Backspace", "go back"),
    ("Left Right < >", "sort the cgroups by another column"),
    ("r", "reverse the order of the cgroups"),
    ("/", "search; Esc clears it"),
    ("n N", "go to the next or the previous match"),
    ("Tab Shift-Tab", "go to the next or the previous instruction with samples"),
    ("%", "change between local and global period and hits"),
    ("e", "show the next sampled event"),
    ("Space", "pause a live view, or go on"),
    ("q Ctrl-C", "quit"),
];

pub fn screen(frame: &mut Frame, state: &mut State) {
    let [one, rest] = [Constraint::Length(1), Constraint::Fill(1)];
    let [title, summary, body, footer] =
        Layout::vertical([one, one, rest, one]).areas(frame.area());
    let status = match state.snapshot.duration_ns {
        _ if state.is_paused => "paused".into(),
        0 if state.is_live => "measuring".into(),
        nanoseconds if state.is_live => format!("live, last {}", time(nanoseconds)),
        nanoseconds => format!("over {}", time(nanoseconds)),
    };
    let room = (title.width as usize).saturating_sub(status.len() + 2 * GAP);
    frame.render_widget(
        Line::from(format!(" {}", fit(&state.sheet.title, room))).bold().reversed(),
        title,
    );
    frame.render_widget(Line::from(status + " ").right_aligned(), title);

    let caveats = caveats(&state.snapshot);
    let warnings =
        caveats.iter().map(|(title, _)| format!("  [{}: see ?]", title.to_lowercase()).yellow());
    let line = [format!(" {}", state.sheet.summary).into()].into_iter().chain(warnings);
    frame.render_widget(Line::from_iter(line), summary);

    match state.help {
        Some(scroll) => frame.render_widget(help(&caveats).scroll((scroll, 0)), body),
        None if state.sheet.rows.is_empty() => {
            frame.render_widget(Paragraph::new(format!("\n {}", state.sheet.if_empty)).dim(), body);
        }
        None => table(frame, body, state),
    }
    frame.render_widget(hints(state), footer);
}

fn fit(text: &str, width: usize) -> String {
    shorten(text, width.max(1))
}

fn help(caveats: &[(&'static str, Vec<String>)]) -> Paragraph<'static> {
    let key = |(keys, effect): (&str, &'static str)| {
        Line::from(vec![format!(" {keys:16}").bold(), effect.into()])
    };
    let mut lines = Vec::from_iter(KEYS.map(key));
    for (title, texts) in caveats {
        lines.extend([Line::default(), Line::from(format!(" {title}")).bold()]);
        lines.extend(texts.iter().map(|text| format!("   {}", printable(text)).into()));
    }
    Paragraph::new(lines).wrap(Wrap { trim: false })
}

fn hints(state: &State) -> Line<'static> {
    let search = match printable(&state.screen.search) {
        text if state.is_typing => format!(" /{text}_ "),
        text if text.is_empty() => text,
        text => format!(" /{text} "),
    };
    let keys = match state.subject() {
        _ if state.help.is_some() => "Up Down scroll  Esc back  q quit",
        _ if state.is_typing => "Enter keep  Esc clear",
        Subject::Cgroups => "Enter functions  < > sort  r reverse  / search  ? help  q quit",
        Subject::Functions(_) => "Enter instructions  Esc back  e event  / search  ? help  q quit",
        Subject::Instructions(..) => {
            "Tab next sample  % percentages  Esc back  / search  ? help  q quit"
        }
    };
    let answer = if state.message.is_empty() { keys.dim() } else { state.message.yellow() };
    Line::from(vec![search.bold(), " ".into(), answer])
}

/// For each column, the width of its widest cell.
fn widths(sheet: &Sheet, columns: usize, cells: fn(&sheet::Row) -> &[String]) -> Vec<usize> {
    let mut widths = vec![0; columns];
    for row in &sheet.rows {
        for (width, cell) in widths.iter_mut().zip(cells(row)) {
            *width = Span::raw(cell).width().max(*width);
        }
    }
    widths
}

/// The neighbouring columns that fit in `room`, as far left as they can be with `kept` among them.
fn window(widths: &[usize], kept: usize, room: usize) -> Range<usize> {
    let fits =
        |columns: Range<usize>| widths[columns].iter().map(|it| it + GAP).sum::<usize>() <= room;
    let start = (0..kept).find(|start| fits(*start..kept + 1)).unwrap_or(kept);
    let end = (kept + 1..=widths.len()).take_while(|end| fits(start..*end)).last();
    start..end.unwrap_or((kept + 1).min(widths.len()))
}

/// Narrow columns get what they need, and the others equal parts of the rest.
fn share_out(widths: &mut [usize], mut room: usize) {
    let mut narrowest_last = Vec::from_iter(widths.iter_mut().filter(|width| **width > 0));
    narrowest_last.sort_by_key(|width| std::cmp::Reverse(**width));
    while let Some(width) = narrowest_last.pop() {
        *width = (room / (narrowest_last.len() + 1)).saturating_sub(GAP).min(*width);
        room = room.saturating_sub(*width + GAP);
    }
}

fn table(frame: &mut Frame, area: Rect, state: &mut State) {
    state.page = (area.height as usize).saturating_sub(1).max(1);
    let (cursor, last_page) = (state.screen.cursor, state.listed.len().saturating_sub(state.page));
    state.screen.scroll =
        state.screen.scroll.min(last_page).clamp((cursor + 1).saturating_sub(state.page), cursor);

    let (sheet, room) = (&state.sheet, area.width as usize);
    let mut titles = sheet.figures.clone();
    let arrow = if state.choices.is_reversed { '▲' } else { '▼' };
    sheet.sorted_by.into_iter().for_each(|column| titles[column].insert(0, arrow));
    let mut figures = widths(sheet, titles.len(), |row| &row.figures);
    figures
        .iter_mut()
        .zip(&titles)
        .for_each(|(width, it)| *width = Span::raw(it).width().max(*width));
    let mut texts = widths(sheet, sheet.texts.len(), |row| &row.texts);
    for (width, title) in texts.iter_mut().zip(&sheet.texts).filter(|(width, _)| **width > 0) {
        *width = title.len().max(*width);
    }
    let reserved = texts.iter().sum::<usize>().min(room / 2);
    let shown = window(&figures, sheet.sorted_by.unwrap_or(0), room - reserved);
    let used: usize = figures[shown.clone()].iter().map(|width| width + GAP).sum();
    share_out(&mut texts, (room + GAP).saturating_sub(used));

    let cells = |numbers: &[String], words: &[String]| {
        let at = |cells: &[String], column: usize| cells.get(column).cloned().unwrap_or_default();
        let numbers = shown.clone().map(|column| Line::from(at(numbers, column)).right_aligned());
        let columns = texts.iter().enumerate().filter(|(_, width)| **width > 0);
        let words = columns.map(|(column, width)| fit(at(words, column).trim_end(), *width).into());
        Row::new(numbers.chain(words).map(Cell::from))
    };
    let marks_matches =
        matches!(state.subject(), Subject::Instructions(..)) && !state.screen.search.is_empty();
    let rows = state.listed.iter().enumerate().skip(state.screen.scroll).take(state.page);
    let rows = rows.map(|(index, row)| {
        let row = &sheet.rows[*row];
        let style =
            if marks_matches && state.is_match(row) { row.style.underlined() } else { row.style };
        cells(&row.figures, &row.texts).style(if index == cursor {
            style.reversed()
        } else {
            style
        })
    });
    let header = cells(&titles, &Vec::from_iter(sheet.texts.iter().map(|title| title.to_string())));
    let widths = figures[shown.clone()].iter().chain(texts.iter().filter(|width| **width > 0));
    let widths = widths.map(|width| Constraint::Length(*width.min(&room) as u16));
    let table = Table::new(rows, widths).header(header.style(Style::new().bold()));
    frame.render_widget(table.column_spacing(GAP as u16), area);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sorted_column_stays_in_sight() {
        let windows =
            [(0, 20), (2, 20), (3, 20), (3, 0)].map(|(kept, room)| window(&[8; 4], kept, room));
        assert_eq!(windows, [0..2, 1..3, 2..4, 3..4]);
        assert!(window(&[], 0, 80).is_empty());
    }
}
