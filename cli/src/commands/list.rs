//! `list` and `show`.

use std::time::SystemTime;

use anyhow::Result;
use walq::State;
use walq_admin::{Record, Request, Scope, Selection, Shown, Text, Time};

use crate::{
    context::Context,
    filter::Conditions,
    output::{BOLD, age, escape, or_dash, shorten, span},
    parse,
    table::Table,
};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  walq list jobs --state delayed --limit 20
  walq list jobs --key order-42 --json")]
pub struct Args {
    /// The queue
    queue: String,
    /// Only those in this state
    #[arg(long, value_parser = parse::one_of(&State::ALL, State::as_str))]
    state: Option<State>,
    #[command(flatten)]
    conditions: Conditions,
}

pub fn run(args: Args, context: &mut Context) -> Result<()> {
    let Context { client, out, json, .. } = context;
    let chosen = args.conditions.select(args.queue, Scope::Listed);
    let chosen = Selection { state: args.state.map(Text), ..chosen };
    let mut table = Table::new(&[">ID", "STATE", ">ATTEMPTS", ">AGE", "KEY", "BODY"]);
    client.stream(Request::List(chosen), |page: Vec<Record>| {
        page.iter().try_for_each(|record| {
            if *json {
                return out.json(record);
            }
            let cells = [
                record.id.to_string(),
                or_dash(record.state),
                record.attempt.to_string(),
                or_dash(record.enqueued_at.map(age_of)),
                or_dash(record.key.as_ref()),
                preview(record),
            ];
            table.row(out, cells)
        })
    })?;
    table.finish(out)
}

pub fn age_of(time: Time) -> String {
    age(Time::from(SystemTime::now()).0.saturating_sub(time.0))
}

/// The start of a body, for a cell.
pub fn preview(record: &Record) -> String {
    match &record.body {
        _ if record.damaged => "(damaged)".to_owned(),
        Some(text) => shorten(text, 60),
        None => format!("({} binary bytes)", record.bytes().len()),
    }
}

pub fn show(id: u64, context: &mut Context) -> Result<()> {
    let shown: Box<Shown> = context.call(Request::Show(id))?;
    let out = &mut context.out;
    if context.json {
        return out.json(&shown);
    }
    let bold = out.style(BOLD);
    for (name, value) in fields(*shown) {
        out.line(format_args!("{bold}{name:<12}{bold:#} {}", escape(&value)))?;
    }
    Ok(())
}

fn fields(Shown { record, why }: Shown) -> impl Iterator<Item = (&'static str, String)> {
    let when = |time: Time| format!("{time} ({} ago)", age_of(time));
    let named = |name: String| Some(name).filter(|name| !name.is_empty());
    let mut fields = vec![
        ("id", Some(record.id.to_string())),
        ("queue", Some(record.queue)),
        ("state", record.state.map(|state| state.to_string())),
        ("why", Some(why)),
        ("attempts", Some(record.attempt.to_string())),
        ("reason", record.reason.map(|reason| reason.to_string())),
        ("last error", record.error),
        ("key", record.key),
        ("group", record.group),
        ("priority", (record.priority > 0).then(|| record.priority.to_string())),
        ("ttl", record.ttl_ms.map(span)),
        ("exchange", named(record.exchange)),
        ("routing key", named(record.routing_key)),
        ("enqueued", record.enqueued_at.map(when)),
        ("died", record.died_at.map(when)),
    ];
    fields.extend(record.deaths.iter().map(|death| {
        let (count, reason, queue) = (death.count, death.reason, &death.queue);
        ("death", Some(format!("{count} × {reason} in {queue:?}, first at {}", death.time)))
    }));
    fields.extend(record.headers.0.iter().map(|(name, value)| {
        ("header", Some(format!("{name}={}", String::from_utf8_lossy(value))))
    }));
    fields.extend([
        ("damaged", record.damaged.then(|| "its stored bytes fail their checksum".to_owned())),
        ("body", record.body),
        ("body, base64", record.body_base64.map(|bytes| bytes.to_string())),
    ]);
    fields.into_iter().filter_map(|(name, value)| Some((name, value?)))
}
