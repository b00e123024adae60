//! Where the user is, and what each key does.

use std::ops::ControlFlow;
use std::rc::Rc;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::sheet::{Choices, Row, Sheet, Subject};
use crate::analysis::annotate::PercentType;
use crate::snapshot::Snapshot;

pub struct Screen {
    subject: Subject,
    pub search: String,
    /// Among the rows that are listed.
    pub cursor: usize,
    /// The first of those on the screen.
    pub scroll: usize,
    /// The id of the row that the user has moved to.
    followed: Option<String>,
}

impl Screen {
    fn new(subject: Subject) -> Self {
        Self { subject, search: String::new(), cursor: 0, scroll: 0, followed: None }
    }
}

pub struct State {
    pub snapshot: Rc<Snapshot>,
    pub sheet: Sheet,
    /// The rows of the sheet that the search leaves.
    pub listed: Vec<usize>,
    pub screen: Screen,
    /// Those that Esc leads back to.
    earlier: Vec<Screen>,
    pub choices: Choices,
    pub is_live: bool,
    pub is_paused: bool,
    pub is_typing: bool,
    /// How far the help is scrolled, while it is shown.
    pub help: Option<u16>,
    /// An answer to the last key.
    pub message: &'static str,
    /// The rows that fit on the screen.
    pub page: usize,
}

impl State {
    pub fn new(is_live: bool) -> Self {
        Self {
            snapshot: Rc::default(),
            sheet: Sheet::default(),
            listed: Vec::new(),
            screen: Screen::new(Subject::Cgroups),
            earlier: Vec::new(),
            choices: Choices::default(),
            is_live,
            is_paused: false,
            is_typing: false,
            help: None,
            message: "",
            page: 1,
        }
    }

    pub fn subject(&self) -> &Subject {
        &self.screen.subject
    }

    pub fn show(&mut self, snapshot: Rc<Snapshot>) {
        self.snapshot = snapshot;
        self.rebuild();
    }

    fn rebuild(&mut self) {
        self.sheet = Sheet::new(&self.snapshot, self.subject(), &self.choices);
        self.list();
    }

    fn is_code(&self) -> bool {
        matches!(self.subject(), Subject::Instructions(..))
    }

    pub fn is_match(&self, row: &Row) -> bool {
        let wanted = self.screen.search.trim().to_lowercase();
        row.texts.iter().any(|text| text.to_lowercase().contains(&wanted))
    }

    /// A search narrows cgroups and functions. Instructions mean little without their neighbours.
    fn list(&mut self) {
        let (rows, keeps_all) = (&self.sheet.rows, self.is_code() || self.screen.search.is_empty());
        self.listed =
            (0..rows.len()).filter(|row| keeps_all || self.is_match(&rows[*row])).collect();
        let position = |id: &String| self.listed.iter().position(|row| rows[*row].id == *id);
        let heat = |row: &usize| rows[*row].heat.unwrap_or(0.0);
        let hottest = (0..rows.len()).rev().max_by(|a, b| heat(a).total_cmp(&heat(b)));
        match &self.screen.followed {
            Some(id) => {
                let near = self.screen.cursor.min(self.listed.len().saturating_sub(1));
                self.screen.cursor = position(id).unwrap_or(near);
            }
            None if self.is_code() => self.jump(hottest.unwrap_or(0)),
            None => self.screen.cursor = 0,
        }
    }

    fn row(&self) -> Option<&Row> {
        self.listed.get(self.screen.cursor).map(|row| &self.sheet.rows[*row])
    }

    fn go(&mut self, cursor: usize) {
        self.screen.cursor = cursor.min(self.listed.len().saturating_sub(1));
        self.screen.followed = self.row().map(|row| row.id.clone());
    }

    fn jump(&mut self, cursor: usize) {
        self.go(cursor);
        self.screen.scroll = cursor.saturating_sub(self.page / 2);
    }

    /// Goes to the nearest row that is `wanted`, from `first` rows on and around the end.
    fn seek(&mut self, first: usize, is_forward: bool, wanted: fn(&Self, &Row) -> bool) {
        let (all, cursor) = (self.listed.len(), self.screen.cursor);
        let step = |by: usize| (if is_forward { cursor + by } else { cursor + all - by }) % all;
        let mut rows = (first..first + all).map(step);
        match rows.find(|row| wanted(self, &self.sheet.rows[self.listed[*row]])) {
            Some(row) => self.jump(row),
            None => self.message = "there is none",
        }
    }

    pub fn press(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent) -> ControlFlow<()> {
        self.message = "";
        match (code, self.help) {
            (KeyCode::Char('c'), _) if modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            // Terminals that send Ctrl-H for Backspace.
            (KeyCode::Char('h'), _) if modifiers == KeyModifiers::CONTROL => {
                return self.press(KeyCode::Backspace.into());
            }
            _ if modifiers.contains(KeyModifiers::CONTROL) => {}
            _ if self.is_typing => self.edit_search(code),
            (KeyCode::Char('q'), _) => return ControlFlow::Break(()),
            (KeyCode::Down, Some(lines)) => self.help = Some(lines.saturating_add(1)),
            (KeyCode::Up, Some(lines)) => self.help = Some(lines.saturating_sub(1)),
            (_, Some(_)) => self.help = None,
            (_, None) => self.obey(code),
        }
        ControlFlow::Continue(())
    }

    fn edit_search(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(character) => self.screen.search.push(character),
            KeyCode::Backspace => self.is_typing = self.screen.search.pop().is_some(),
            KeyCode::Esc => (self.screen.search, self.is_typing) = Default::default(),
            KeyCode::Enter => return self.is_typing = false,
            _ => return self.obey(code),
        }
        if self.is_code() {
            self.seek(0, true, Self::is_match);
        } else {
            self.screen.followed = None;
            self.list();
        }
    }

    fn obey(&mut self, code: KeyCode) {
        let (cursor, is_cgroups) = (self.screen.cursor, *self.subject() == Subject::Cgroups);
        match code {
            KeyCode::Down | KeyCode::Char('j') => self.go(cursor + 1),
            KeyCode::Up | KeyCode::Char('k') => self.go(cursor.saturating_sub(1)),
            KeyCode::PageDown => self.go(cursor + self.page),
            KeyCode::PageUp => self.go(cursor.saturating_sub(self.page)),
            KeyCode::Home | KeyCode::Char('g') => self.go(0),
            KeyCode::End | KeyCode::Char('G') => self.go(usize::MAX),
            KeyCode::Enter => self.open(),
            KeyCode::Esc if !self.screen.search.is_empty() => {
                self.screen.search.clear();
                self.list();
            }
            KeyCode::Esc | KeyCode::Backspace => {
                self.earlier.pop().into_iter().for_each(|screen| self.screen = screen);
            }
            KeyCode::Char('/') => {
                (self.screen.search, self.is_typing) = (String::new(), true);
                self.list();
            }
            KeyCode::Char(key @ ('n' | 'N')) => self.seek(1, key == 'n', Self::is_match),
            KeyCode::Tab | KeyCode::BackTab if self.is_code() => {
                self.seek(1, code == KeyCode::Tab, |_, row| row.heat.is_some());
            }
            KeyCode::Right | KeyCode::Char('>') if is_cgroups => self.sort_by_neighbour(1),
            KeyCode::Left | KeyCode::Char('<') if is_cgroups => self.sort_by_neighbour(-1),
            KeyCode::Char('r') if is_cgroups => {
                self.choices.is_reversed ^= true;
                self.sort_by_neighbour(0);
            }
            KeyCode::Char('e') if self.snapshot.events.len() < 2 => {
                self.message = "no other event is sampled; --sample takes several";
            }
            KeyCode::Char('e') => {
                self.choices.event = (self.choices.event + 1) % self.snapshot.events.len() as u32;
                self.rebuild();
            }
            KeyCode::Char('%' | 'p') if self.is_code() => {
                let mut kinds = PercentType::ALL.into_iter();
                kinds.find(|kind| *kind == self.choices.percent);
                self.choices.percent = kinds.next().unwrap_or_default();
                self.rebuild();
            }
            KeyCode::Char(' ') => self.is_paused ^= self.is_live,
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.help = Some(0),
            _ => {}
        }
    }

    fn open(&mut self) {
        self.go(self.screen.cursor);
        match self.row().map(|row| row.link.clone()) {
            Some(Some(subject)) => {
                self.earlier.push(std::mem::replace(&mut self.screen, Screen::new(subject)));
            }
            Some(None) if !self.is_code() => self.message = "unnamed samples have no instructions",
            _ => {}
        }
    }

    fn sort_by_neighbour(&mut self, step: isize) {
        let Sheet { sorted_by: Some(column), figures, .. } = &self.sheet else { return };
        let column = (*column as isize + step).rem_euclid(figures.len() as isize);
        self.choices.sort = Some(figures[column as usize].clone());
        self.screen.followed = None;
        self.rebuild();
    }
}
