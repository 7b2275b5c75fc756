//! `verify` and `repair`. Neither writes to the store.

use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde_json::json;
use walq_admin::{Damage, Request, Verdict};

use crate::{
    context::Context,
    output::{Out, RED, counted, escape, even_if_unread},
};

pub fn verify(context: &mut Context) -> Result<()> {
    let verdict = context.client.ask_or(Request::Verify, |options, path| options.verify(path))?;
    let verdict: Verdict = verdict.unwrap_or_else(Into::into);
    let out = &mut context.out;
    even_if_unread(if context.json { out.json(&verdict) } else { print(&verdict, out) })?;
    ensure!(
        verdict.damage.is_empty(),
        "the store is damaged; `walq repair --to DIR` salvages what can be read"
    );
    Ok(())
}

fn print(verdict: &Verdict, out: &mut Out) -> Result<()> {
    print_places("damaged", &verdict.damage, out)?;
    print_places("torn", verdict.torn_tail.as_slice(), out)?;
    let (files, messages) = (counted(verdict.files, "file"), counted(verdict.messages, "message"));
    let result = if verdict.damage.is_empty() { "ok" } else { "not ok" };
    out.line(format_args!("{result}: {files}, {}, {messages}", ByteSize(verdict.bytes)))
}

fn print_places(label: &str, places: &[Damage], out: &mut Out) -> Result<()> {
    let red = out.style(RED);
    places.iter().try_for_each(|Damage { path, offset, detail }| {
        let (path, detail) = (escape(path), escape(detail));
        out.line(format_args!("{red}{label}{red:#}: {path} at offset {offset}: {detail}"))
    })
}

pub fn repair(to: &Path, context: &mut Context) -> Result<()> {
    let walq::Repaired { queues, messages, damage, lost, .. } =
        context.options().repair(context.path(), to)?;
    let damage: Vec<Damage> = damage.into_iter().map(Into::into).collect();
    let out = &mut context.out;
    if context.json {
        let lost = lost.iter().map(|(queue, id)| json!({ "queue": queue, "id": id.get() }));
        let lost = Vec::from_iter(lost);
        return out.json(
            &json!({ "queues": queues, "messages": messages, "damage": damage, "lost": lost }),
        );
    }
    print_places("damaged", &damage, out)?;
    for (queue, id) in &lost {
        out.line(format_args!("lost: message {id} of {}", escape(queue)))?;
    }
    let (messages, queues) = (counted(messages, "message"), counted(queues, "queue"));
    let to = to.to_string_lossy();
    out.line(format_args!("salvaged {messages} of {queues} into {}", escape(&to)))
}
