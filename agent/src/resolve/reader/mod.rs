//! Leaves each call that a file system may never answer to a process that can be left behind.
//!
//! A thread would not do. Not even SIGKILL ends a wait for a request that a FUSE server has taken,
//! and a process cannot exit while one of its threads waits. Closing such a file waits too, so the
//! agent holds only `O_PATH` descriptors of them, and each request opens the file anew.

mod child;
mod pages;
mod request;

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::process::Child;
use std::time::{Duration, Instant};

use self::child::Link;
pub use self::child::serve;
pub use self::pages::PAGE;
use self::pages::Pages;
pub use self::request::{Answer, LONGEST_READ, Request, Status, open_for_reading, read_fully};

/// For how long an account may keep the resolver waiting in each `PERIOD`.
const PATIENCE: Duration = Duration::from_secs(3);
const PERIOD: Duration = Duration::from_secs(60);
/// A root that has used up this many accounts gets no others.
const SPENT_IN_A_ROOT: usize = 3;
/// Processes that have been left waiting. Past this no more are started.
const MOST_STUCK: usize = 32;

pub const WHY_SILENT: &str = "its file system did not answer";

/// What a wait is charged to.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Account {
    pub root: (u64, u64),
    /// `None` for following a path, which may lead through any of them.
    pub mount: Option<u64>,
}

struct Balance {
    left: Duration,
    since: Instant,
    /// The process that used up the rest, until it has ended.
    stuck: Option<Child>,
}

#[derive(Default)]
struct State {
    link: Option<Link>,
    balances: HashMap<Account, Balance>,
    epoch: u32,
    refusals: u64,
    /// Those that a snapshot has been told of.
    noted: u64,
}

/// The default one makes its calls itself, and waits for as long as they take.
#[derive(Default)]
pub struct Reader {
    state: RefCell<Option<State>>,
    pub pages: Pages,
}

/// The file system was not asked, or did not answer.
pub struct Silent;

impl State {
    fn is_spent(&self, account: Account) -> bool {
        let spent = self.balances.iter().filter(|(_, balance)| balance.left.is_zero());
        let in_root: Vec<_> = spent.filter(|(other, _)| other.root == account.root).collect();
        in_root.len() >= SPENT_IN_A_ROOT
            || in_root.iter().any(|(other, _)| **other == account)
            || self.balances.values().filter(|it| it.stuck.is_some()).count() >= MOST_STUCK
    }

    /// The outer `None` is for a process that is stuck, has gone or could not be started.
    fn ask(
        &mut self,
        account: Account,
        place: BorrowedFd,
        request: Request,
    ) -> Option<Option<Answer>> {
        let link = self.link.take().or_else(Link::start)?;
        let before = self.balances.get(&account).map_or(PATIENCE, |balance| balance.left);
        let mut left = before;
        let (answer, mut stuck) = (link.ask(place, request, &mut left), None);
        match answer {
            Some(_) => self.link = Some(link),
            None if left.is_zero() => stuck = Some(link.abandon()),
            None => drop(link.abandon().wait()),
        }
        if left != before {
            let since = self.balances.get(&account).map_or_else(Instant::now, |it| it.since);
            self.balances.insert(account, Balance { left, since, stuck });
        }
        answer
    }
}

impl Reader {
    /// With `at_once` the process starts now, and is ready before the first short program has gone.
    pub fn with_process(at_once: bool) -> Self {
        let link = at_once.then(Link::start).flatten();
        Self { state: Some(State { link, ..State::default() }).into(), ..Self::default() }
    }

    pub fn has_process(&self) -> bool {
        self.state.borrow().is_some()
    }

    /// `None` if the call failed.
    pub fn ask(
        &self,
        account: Account,
        place: BorrowedFd,
        request: Request,
    ) -> Result<Option<Answer>, Silent> {
        let mut state = self.state.borrow_mut();
        if let Some(state) = state.as_mut() {
            // A service manager's SIGTERM ends the process too, while the last names are still due.
            let mut attempts = 0..2;
            let answer = attempts.find_map(|_| match state.is_spent(account) {
                true => None,
                false => state.ask(account, place, request),
            });
            if answer.is_some() || state.is_spent(account) {
                state.refusals += u64::from(answer.is_none());
                return answer.ok_or(Silent);
            }
            log::warn!(
                "cannot start a process to read files, so a hung file system can stall names"
            );
        }
        *state = None;
        Ok(request.perform(place))
    }

    /// Gives file systems their time again. One that still holds a process has not recovered.
    pub fn renew(&self) {
        self.pages.clear();
        let mut state = self.state.borrow_mut();
        let Some(State { balances, epoch, .. }) = state.as_mut() else { return };
        balances.retain(|_, Balance { left, since, stuck }| {
            stuck.take_if(|child| !matches!(child.try_wait(), Ok(None)));
            let stays = stuck.is_some() || since.elapsed() < PERIOD;
            *epoch += u32::from(!stays && left.is_zero());
            stays
        });
    }

    /// Changes whenever what was refused is worth another try.
    pub fn epoch(&self) -> u32 {
        self.state.borrow().as_ref().map_or(0, |state| state.epoch)
    }

    pub fn refusals(&self) -> u64 {
        self.state.borrow().as_ref().map_or(0, |state| state.refusals)
    }

    /// For a snapshot, if anything was refused since the last one.
    pub fn take_note(&self) -> Option<String> {
        let refusals = self.refusals();
        (std::mem::replace(&mut self.state.borrow_mut().as_mut()?.noted, refusals) != refusals)
            .then(|| {
                let seconds = PATIENCE.as_secs();
                format!(
                    "a file system did not answer for {seconds} s, so names or lines are missing"
                )
            })
    }
}
