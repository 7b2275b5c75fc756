//! `dead list`, `dead replay` and `dead purge`.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use serde_json::json;
use walq_admin::{Record, Request, Selection};

use super::list::{age_of, preview};
use crate::{
    context::Context,
    filter::{Deletion, Letters, Pace},
    output::{Out, or_dash, shorten},
    table::Table,
};

/// Errors that quote an id are all different; beyond this many, they are counted together.
const MAX_CAUSES: usize = 10_000;
/// The causes in the summary under a listing.
const TOP_CAUSES: usize = 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, oldest death first, with a summary by reason and error
    #[command(after_help = "\
Examples:
  walq dead list jobs --summary
  walq dead list jobs --reason rejected --since 1h --json")]
    List {
        #[command(flatten)]
        letters: Letters,
        /// Print only the summary, in full
        #[arg(long)]
        summary: bool,
    },
    /// Make dead letters ready again, as attempt 1, and print how many
    #[command(after_help = "\
Examples:
  walq dead replay jobs --key order-42
  walq dead replay jobs --error 'status 503' --rate 50")]
    Replay {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        pace: Pace,
    },
    /// Delete dead letters, and print how many
    #[command(after_help = "Example:\n  walq dead purge jobs --older-than 30d --yes")]
    Purge {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        purge: Deletion,
    },
}

pub fn run(command: Command, context: &mut Context) -> Result<()> {
    match command {
        Command::List { letters, summary } => list(letters.select(), summary, context),
        Command::Replay { letters, pace } => pace.run(context, letters.select(), Request::Replay),
        Command::Purge { letters, purge } => purge.run(context, letters.select(), "dead letter"),
    }
}

fn list(chosen: Selection, only_summary: bool, context: &mut Context) -> Result<()> {
    let Context { client, out, json, .. } = context;
    let mut table = Table::new(&[">ID", ">DIED", "REASON", ">ATTEMPTS", "KEY", "ERROR", "BODY"]);
    let mut summary = Summary::default();
    client.stream(Request::List(chosen), |page: Vec<Record>| {
        page.iter().try_for_each(|letter| {
            summary.count(letter);
            match (only_summary, *json) {
                (true, _) => Ok(()),
                (false, true) => out.json(letter),
                (false, false) => table.row(out, cells(letter)),
            }
        })
    })?;
    table.finish(out)?;
    if only_summary {
        summary.print(out, *json, usize::MAX)
    } else if *json || summary.0.is_empty() {
        Ok(())
    } else {
        out.line("")?;
        summary.print(out, false, TOP_CAUSES)
    }
}

fn cells(letter: &Record) -> [String; 7] {
    [
        letter.id.to_string(),
        or_dash(letter.died_at.map(|time| format!("{} ago", age_of(time)))),
        or_dash(letter.reason),
        letter.attempt.to_string(),
        or_dash(letter.key.as_ref()),
        or_dash(letter.error.as_ref().map(|error| shorten(error, 50))),
        preview(letter),
    ]
}

/// How many letters have each reason and error.
#[derive(Default)]
struct Summary(BTreeMap<(String, Option<String>), u64>);

impl Summary {
    fn count(&mut self, letter: &Record) {
        let mut cause = (or_dash(letter.reason), letter.error.clone());
        if self.0.len() >= MAX_CAUSES && !self.0.contains_key(&cause) {
            cause.1 = Some("(other errors)".to_owned());
        }
        *self.0.entry(cause).or_default() += 1;
    }

    fn print(self, out: &mut Out, json: bool, limit: usize) -> Result<()> {
        let mut causes = Vec::from_iter(self.0);
        causes.sort_by_key(|&(_, count)| Reverse(count));
        let left_out = causes.len().saturating_sub(limit);
        let mut table = Table::new(&[">LETTERS", "REASON", "ERROR"]);
        for ((reason, error), count) in causes.into_iter().take(limit) {
            if json {
                out.json(&json!({ "count": count, "reason": reason, "error": error }))?;
            } else {
                let error = or_dash(error.map(|error| shorten(&error, 200)));
                table.row(out, [count.to_string(), reason, error])?;
            }
        }
        table.finish(out)?;
        if left_out > 0 {
            out.line(format_args!("and {left_out} more; --summary lists them all"))?;
        }
        Ok(())
    }
}
