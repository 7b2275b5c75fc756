//! `lease`, and the commands that settle its tokens.

use std::{num::NonZeroUsize, time::Duration};

use anyhow::{Result, ensure};
use walq::Token;
use walq_admin::{Record, Request, Settlement, Stats, Text};

use crate::{
    context::Context,
    input::{self, Lines, verbatim},
    output::{note, shorten},
    parse,
    signals::Stop,
};

/// The leases taken by one request, which bounds the holder's memory.
const STEP: usize = 256;

#[derive(clap::Args)]
#[command(after_help = "\
The leases outlive this command: settle each with ack, nack, reject or release.

Example:
  walq lease jobs -n 10 --lease 5m > batch.jsonl && ./handle batch.jsonl && walq ack < batch.jsonl")]
pub struct Args {
    /// The queue
    queue: String,
    /// Lease at most this many
    #[arg(short = 'n', long, value_name = "N", default_value = "1")]
    count: NonZeroUsize,
    /// How long the leases last [default: the queue's lease time]
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    lease: Option<Duration>,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    // Without this bound, a reader that releases what it is given would be fed for ever.
    let stats: Stats = context.call(Request::Stats(Some(args.queue.clone())))?;
    let ready: u64 = stats.queues.iter().map(|queue| queue.ready).sum();
    let mut wanted = args.count.get().min(usize::try_from(ready).unwrap_or(usize::MAX));
    while wanted > 0 {
        let before = wanted;
        let request = Request::Lease(args.queue.clone(), wanted.min(STEP), args.lease);
        context.client.stream(request, |page: Vec<Record>| {
            wanted = wanted.saturating_sub(page.len());
            page.iter().try_for_each(|record| context.out.json(record))
        })?;
        context.out.flush()?;
        if wanted == before {
            break;
        }
    }
    Ok(())
}

#[derive(clap::Args)]
#[command(after_help = "\
A lease that has ended is named and makes the status 1; the others are settled.

Example:
  walq lease jobs | walq nack --error 'upstream is down'")]
pub struct Settle {
    #[command(flatten)]
    tokens: Tokens,
    /// What went wrong; only nack and reject keep it
    #[arg(long, value_name = "TEXT", default_value = "failed from the command line")]
    #[arg(hide_default_value = true)]
    error: String,
}

impl Settle {
    pub fn run(self, context: &mut Context, how: impl Fn(String) -> Settlement) -> Result<()> {
        self.tokens.settle(context, &how(self.error))
    }
}

#[derive(clap::Args)]
pub struct Release {
    #[command(flatten)]
    settle: Settle,
    /// Keep the messages back for this long
    #[arg(long, value_name = "TIME", value_parser = parse::duration, default_value = "0s")]
    delay: Duration,
}

impl Release {
    pub fn run(self, context: &mut Context) -> Result<()> {
        self.settle.run(context, |_| Settlement::Release(self.delay))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  walq extend --lease 10m < batch.jsonl")]
pub struct Extend {
    #[command(flatten)]
    tokens: Tokens,
    /// The new deadline, counted from now
    #[arg(long, value_name = "TIME", value_parser = parse::positive_duration)]
    lease: Duration,
}

impl Extend {
    pub fn run(self, context: &mut Context) -> Result<()> {
        self.tokens.settle(context, &Settlement::Extend(self.lease))
    }
}

#[derive(clap::Args)]
struct Tokens {
    /// Tokens from `walq lease` [default: standard input, a token or a line of `lease` on each line]
    #[arg(value_name = "TOKEN")]
    tokens: Vec<Token>,
}

impl Tokens {
    fn settle(self, context: &mut Context, how: &Settlement) -> Result<()> {
        let max_line_bytes = super::transfer::max_json_bytes(context);
        let mut send = |tokens: Vec<Token>| {
            let request = Request::Settle(tokens.into_iter().map(Text).collect(), how.clone());
            let lost: Vec<Text<Token>> = context.call(request)?;
            for token in &lost {
                note(format!("the lease {token} on message {} is lost", token.0.id()));
            }
            anyhow::Ok(lost.len())
        };
        let from_input = self.tokens.is_empty();
        // Even with no token, this finds a mistyped store before any input is taken.
        let mut failures = send(self.tokens)?;
        if from_input {
            let mut lines =
                Lines::read(input::stdin()?, max_line_bytes, Stop::install()?, verbatim())?;
            while let Some(batch) = lines.next_batch()? {
                let mut tokens = Vec::new();
                for (number, line) in batch.iter() {
                    let line = String::from_utf8_lossy(line.trim_ascii());
                    if let Some(token) = token_in(&line) {
                        tokens.push(token);
                    } else if !line.is_empty() {
                        note(format!("line {number} holds no token: {}", shorten(&line, 60)));
                        failures += 1;
                    }
                }
                failures += send(tokens)?;
            }
        }
        ensure!(failures == 0, "{failures} failed; any others were done");
        Ok(())
    }
}

fn token_in(line: &str) -> Option<Token> {
    #[derive(serde::Deserialize)]
    struct Leased {
        token: Text<Token>,
    }
    let bare = line.trim_matches('"').parse().ok();
    bare.or_else(|| Some(serde_json::from_str::<Leased>(line).ok()?.token.0))
}
