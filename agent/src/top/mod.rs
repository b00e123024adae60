//! `agent top`: cgroups, their functions and their instructions in a terminal.

mod draw;
mod live;
mod sheet;
mod state;
pub mod terminal;

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::MissedTickBehavior;

pub use self::live::Live;
use self::state::State;
use self::terminal::{Input, Terminal};
use crate::snapshot::Snapshot;

/// How often a view of a file looks whether its terminal is still there.
const IDLE_TICK: Duration = Duration::from_secs(1);

pub enum Source {
    Saved(Rc<Snapshot>),
    Live(Box<Live>),
}

impl Source {
    async fn changed(&mut self, is_paused: bool) -> Result<()> {
        match self {
            Self::Saved(_) => pending().await,
            Self::Live(live) => live.changed(is_paused).await,
        }
    }

    fn show(&mut self, state: &mut State) -> Result<()> {
        state.show(match self {
            Self::Saved(snapshot) => snapshot.clone(),
            Self::Live(live) => live.snapshot(state.subject())?,
        });
        Ok(())
    }
}

/// Returns when the user quits, a signal asks for it, or the terminal goes.
pub fn run(source: Source) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(interact(source))
}

async fn interact(mut source: Source) -> Result<()> {
    let mut terminal = Terminal::take_over()?;
    let mut state = State::new(matches!(source, Source::Live(_)));
    let mut tick = tokio::time::interval(IDLE_TICK);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    source.show(&mut state)?;
    while terminal.draw(|frame| draw::screen(frame, &mut state))? {
        tokio::select! {
            _ = tick.tick() => {}
            changed = source.changed(state.is_paused) => {
                changed?;
                source.show(&mut state)?;
            }
            input = terminal.next() => match input {
                Input::End => break,
                Input::Redraw => {}
                Input::Key(key) => {
                    let before = state.subject().clone();
                    if state.press(key).is_break() {
                        break;
                    }
                    if *state.subject() != before {
                        source.show(&mut state)?;
                    }
                }
            },
        }
    }
    Ok(())
}
