//! `enqueue` and `publish`.

use std::{
    ffi::OsString,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use walq_admin::{Draft, Headers, Request, Sent, Time};

use crate::{
    context::Context,
    input::{self, Lines, verbatim},
    output::{Out, even_if_unread, note},
    parse,
    signals::Stop,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  walq enqueue jobs '{\"order\": 42}' --key order-42 --delay 5m
  walq enqueue images < cat.png
  tail -F readings.log | walq enqueue readings --lines")]
pub struct Args {
    /// The queue, which is created if it is missing
    queue: String,
    /// Take each non-empty line of standard input as a message, as it arrives
    #[arg(long, conflicts_with_all = ["body", "key"])]
    lines: bool,
    #[command(flatten)]
    message: Message,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  walq publish events order.paid '{\"order\": 42}'")]
pub struct Publish {
    /// The exchange
    exchange: String,
    /// The key that the exchange routes by
    routing_key: String,
    #[command(flatten)]
    message: Message,
}

#[derive(clap::Args)]
struct Message {
    /// The body [default: all of standard input]
    body: Option<OsString>,
    /// Your own name for the message; repeating it with the same body adds nothing
    #[arg(long)]
    key: Option<String>,
    /// Deliver no sooner than this from now
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    delay: Option<Duration>,
    /// Deliver no sooner than this time, such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "WHEN", conflicts_with = "delay")]
    at: Option<Time>,
    /// Let it die if it still waits this long after it became due
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    ttl: Option<Duration>,
    /// 0 to 255; higher goes first
    #[arg(long, value_name = "N", default_value_t = 0)]
    priority: u8,
    /// Messages of one group go out one at a time, in order
    #[arg(long)]
    group: Option<String>,
    /// Add a header (repeatable)
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse::header)]
    headers: Vec<(String, Vec<u8>)>,
}

impl Message {
    fn split(self) -> (Draft, Option<OsString>) {
        let Self { body, key, delay, at, ttl, priority, group, headers } = self;
        (Draft { key, group, priority, delay, due_at: at, ttl, headers: Headers(headers) }, body)
    }
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let (draft, body) = args.message.split();
    context.may_create();
    if args.lines {
        return lines(&args.queue, &draft, context);
    }
    let body = whole_body(body, context.max_body_bytes)?;
    let sent: Vec<Sent> = context.call(Request::Enqueue(args.queue, draft, vec![body]))?;
    print(&sent, &mut context.out, context.json)
}

pub fn publish(args: Publish, context: &mut Context) -> Result<()> {
    let (draft, body) = args.message.split();
    let body = whole_body(body, context.max_body_bytes)?;
    let request = Request::Publish(args.exchange, args.routing_key, draft, body);
    let sent: Vec<Sent> = context.call(request)?;
    print(&sent, &mut context.out, context.json)
}

fn whole_body(given: Option<OsString>, limit: u64) -> Result<Vec<u8>> {
    if let Some(body) = given {
        return Ok(body.into_vec());
    }
    let mut body = Vec::new();
    let read = io::stdin().take(limit.saturating_add(1)).read_to_end(&mut body);
    let size = read.context("cannot read standard input")? as u64;
    ensure!(size <= limit, "the body is larger than {limit} bytes; see --max-body-bytes");
    Ok(body)
}

fn lines(queue: &str, draft: &Draft, context: &mut Context) -> Result<()> {
    let request = |bodies| Request::Enqueue(queue.to_owned(), draft.clone(), bodies);
    let stop = Stop::install()?;
    // A store that cannot be reached fails the command before it has taken any of its input.
    context.call::<Vec<Sent>>(request(Vec::new()))?;
    let mut lines = Lines::read(input::stdin()?, context.max_body_bytes, stop, verbatim())?;
    while let Some(batch) = lines.next_batch()? {
        let bodies = batch.iter().map(|(_, line)| line.to_vec()).collect();
        let mut confirmed = 0;
        let result = context.client.stream(request(bodies), |sent: Vec<Sent>| {
            confirmed += sent.len();
            even_if_unread(print(&sent, &mut context.out, context.json))
        });
        match batch.number(confirmed) {
            Some(line) => result.with_context(|| format!("stopped at line {line}"))?,
            None => result?,
        }
    }
    Ok(())
}

fn print(sent: &[Sent], out: &mut Out, json: bool) -> Result<()> {
    for sent in sent {
        if json {
            out.json(sent)?;
            continue;
        }
        out.line(sent.id)?;
        if sent.duplicate {
            note(format!("nothing was added: the key belongs to message {}", sent.id));
        } else if sent.overflowed {
            note(format!("the queue is full, so message {} died as overflow", sent.id));
        }
    }
    out.flush()
}
