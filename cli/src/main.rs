//! The `walq` command.

mod commands;
mod context;
mod filter;
mod input;
mod logging;
mod metrics;
mod output;
mod parse;
mod signals;
mod table;

use std::process::ExitCode;

use clap::Parser;

use crate::{
    commands::Command,
    context::{Context, Globals, Usage},
    output::{PipeClosed, note},
};

/// A durable message queue in one directory.
///
/// A command works through the operator socket of the process that holds the store, and opens the
/// store itself if there is none. Exit status: 0 done, 1 failed, 2 wrong usage.
#[derive(Parser)]
#[command(name = "walq", version, max_term_width = 100)]
#[command(after_help = "\
Examples:
  walq enqueue jobs 'resize cat.png'
  walq work jobs --until-empty -- ./handle.sh
  walq stats --watch
  walq dead list jobs
  walq dead replay jobs --error timeout")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

fn main() -> ExitCode {
    let Cli { command, globals } = Cli::parse();
    let mut context = Context::new(globals);
    let result = command.run(&mut context);
    let finished = context.finish();
    let mut errors = [result, finished].into_iter().filter_map(Result::err);
    match errors.find(|error| !error.is::<PipeClosed>()) {
        None => ExitCode::SUCCESS,
        Some(error) => {
            note(describe(&error));
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}

/// An error and its causes, leaving out those that the text so far already quotes.
fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| match text.contains(&cause) {
        true => text,
        false => format!("{text}: {cause}"),
    })
}
