//! Takes over the terminal, and gives it back however the view ends.

use std::io::{self, IsTerminal};
use std::mem::ManuallyDrop;

use anyhow::{Context, Result, ensure};
use ratatui::crossterm::event::{self, Event, KeyEvent};
use ratatui::crossterm::{cursor, execute};
use ratatui::{DefaultTerminal, Frame};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub enum Input {
    Key(KeyEvent),
    Redraw,
    End,
}

pub fn require() -> Result<()> {
    const REMEDY: &str = "`agent trace -I 1s` and `agent report` print the same as text";
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal, and standard output is none; {REMEDY}"
    );
    ensure!(
        std::env::var_os("TERM").is_none_or(|name| name != "dumb"),
        "top needs a terminal that can move its cursor, and TERM is dumb; {REMEDY}"
    );
    Ok(())
}

struct Restorer;

impl Drop for Restorer {
    fn drop(&mut self) {
        // These fail when the terminal has gone, and then there is nobody to tell.
        let _ = ratatui::try_restore();
        let _ = execute!(io::stdout(), cursor::Show);
    }
}

pub struct Terminal {
    /// Its own `drop` panics when the terminal has gone.
    screen: ManuallyDrop<DefaultTerminal>,
    inputs: UnboundedReceiver<Input>,
    _restorer: Restorer,
}

impl Terminal {
    pub fn take_over() -> Result<Self> {
        let (sender, inputs) = unbounded_channel();
        let ends =
            [SignalKind::hangup, SignalKind::interrupt, SignalKind::quit, SignalKind::terminate];
        for kind in ends {
            let (mut signal, sender) = (signal(kind())?, sender.clone());
            tokio::spawn(async move { signal.recv().await.map(|()| sender.send(Input::End)) });
        }
        if io::stderr().is_terminal() {
            log::set_max_level(log::LevelFilter::Off);
        }
        let _restorer = Restorer;
        let screen = ManuallyDrop::new(ratatui::try_init().context("cannot use the terminal")?);
        let read = || match event::read() {
            Ok(Event::Key(key)) => Input::Key(key),
            Ok(_) => Input::Redraw,
            Err(_) => Input::End,
        };
        std::thread::Builder::new()
            .name("keys".into())
            .spawn(move || std::iter::repeat_with(read).try_for_each(|input| sender.send(input)))?;
        Ok(Self { screen, inputs, _restorer })
    }

    pub async fn next(&mut self) -> Input {
        self.inputs.recv().await.unwrap_or(Input::End)
    }

    /// False if the terminal has hung up, of which only its session's processes get a signal.
    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> Result<bool> {
        let drawn = self.screen.draw(draw);
        if !io::stdout().is_terminal() {
            return Ok(false);
        }
        drawn.map(|_| true).context("cannot draw on the terminal")
    }
}
