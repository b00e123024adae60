//! `-e`, and the options that belong to the `-e` before them.

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::event::Event;
use crate::event::compile::Query;
use crate::event::syntax::Parser;

const DEFAULT: &str = "cpu-clock,context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";

#[derive(Args)]
struct Declared {
    #[arg(short, long, value_name = "LIST")]
    #[arg(help = format!("Events to count, in perf's syntax; repeatable [default: {}]", DEFAULT.replace(',', ", ")))]
    event: Vec<String>,
    /// Count only the events of the preceding -e that pass this, as in 'ret < 0 && comm ~ "ng*"'
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    filter: Vec<String>,
    /// Break the preceding -e's counts down by these fields, or by comm, pid or cpu
    #[arg(long, value_name = "FIELDS")]
    by: Vec<String>,
    /// Make a power-of-two histogram of this field of the preceding -e
    #[arg(long, value_name = "FIELD")]
    hist: Vec<String>,
}

/// The name and value of each of those options, in the order in which they were given.
pub struct EventOptions(Vec<(&'static str, String)>);

impl Args for EventOptions {
    fn augment_args(command: Command) -> Command {
        Declared::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Declared::augment_args_for_update(command)
    }
}

impl FromArgMatches for EventOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Declared { event, filter, by, hist } = Declared::from_arg_matches(matches)?;
        let mut given = Vec::new();
        for (name, values) in [("event", event), ("filter", filter), ("by", by), ("hist", hist)] {
            given.extend(
                matches
                    .indices_of(name)
                    .into_iter()
                    .flatten()
                    .zip(values)
                    .map(|(at, value)| (at, name, value)),
            );
        }
        given.sort();
        Ok(Self(given.into_iter().map(|(_, name, value)| (name, value)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}

impl EventOptions {
    pub fn is_default(&self) -> bool {
        self.0.is_empty()
    }

    pub fn groups(&self, parser: &Parser) -> Result<Vec<Vec<Event>>> {
        if self.is_default() {
            return parser.list(DEFAULT);
        }
        let mut lists: Vec<(&str, Query)> = Vec::new();
        for (name, value) in &self.0 {
            if *name == "event" {
                lists.push((value, Query::default()));
                continue;
            }
            let (_, query) = lists
                .last_mut()
                .with_context(|| format!("--{name} must follow the -e that it is for"))?;
            match *name {
                "filter" => {
                    let both =
                        query.filter.take().map(|earlier| format!("({earlier}) && ({value})"));
                    query.filter = Some(both.unwrap_or_else(|| value.trim().into()));
                }
                "by" => query.by.extend(value.split(',').map(|field| field.trim().into())),
                _ => ensure!(
                    query.histogram.replace(value.trim().into()).is_none(),
                    "one -e takes one --hist"
                ),
            }
        }
        let mut groups = Vec::new();
        for (list, query) in lists {
            let parsed = parser.list_with(list, &query)?;
            let is_used = query == Query::default()
                || parsed.iter().flatten().any(|event| event.tracepoint.is_some());
            ensure!(
                is_used,
                "--filter, --by and --hist are for tracepoints, and `-e {list}` has none"
            );
            groups.extend(parsed);
        }
        Ok(groups)
    }
}
