//! `exchange`.

use anyhow::Result;
use serde_json::json;
use walq::ExchangeKind;
use walq_admin::{Exchange, Request, Text};

use crate::{context::Context, output::or_dash, parse, table::Table};

#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  walq exchange declare events --kind topic
  walq exchange bind events billing 'order.*'
  walq publish events order.paid '{\"order\": 42}'")]
pub enum Command {
    /// Create an exchange
    Declare {
        /// The exchange
        exchange: String,
        /// How it matches routing keys against bindings
        #[arg(long, default_value = "direct")]
        #[arg(value_parser = parse::one_of(&ExchangeKind::ALL, ExchangeKind::as_str))]
        kind: ExchangeKind,
    },
    /// Have an exchange copy matching messages to a queue
    Bind(Binding),
    /// Remove a binding
    Unbind(Binding),
    /// List the exchanges and their bindings
    List,
    /// Delete an exchange and its bindings
    Delete {
        /// The exchange
        exchange: String,
    },
}

#[derive(clap::Args)]
pub struct Binding {
    /// The exchange
    exchange: String,
    /// The queue
    queue: String,
    /// The routing key; on a topic exchange, * stands for one word and # for any number
    #[arg(default_value = "")]
    key: String,
}

pub fn run(command: Command, context: &mut Context) -> Result<()> {
    let request = match command {
        Command::Declare { exchange, kind } => Request::DeclareExchange(exchange, Text(kind)),
        Command::Bind(Binding { exchange, queue, key }) => Request::Bind(exchange, queue, key),
        Command::Unbind(Binding { exchange, queue, key }) => Request::Unbind(exchange, queue, key),
        Command::Delete { exchange } => Request::DeleteExchange(exchange),
        Command::List => return list(context),
    };
    context.call(request)
}

fn list(context: &mut Context) -> Result<()> {
    let exchanges: Vec<Exchange> = context.call(Request::Exchanges)?;
    let out = &mut context.out;
    let mut table = Table::new(&["EXCHANGE", "KIND", "QUEUE", "KEY"]);
    for Exchange { name, kind, bindings } in exchanges {
        if context.json {
            let bindings =
                bindings.iter().map(|(queue, key)| json!({ "queue": queue, "key": key }));
            out.json(
                &json!({ "exchange": name, "kind": kind, "bindings": Vec::from_iter(bindings) }),
            )?;
            continue;
        }
        // An exchange without bindings still gets a row.
        for index in 0..bindings.len().max(1) {
            let (queue, key) = bindings.get(index).cloned().unzip();
            table.row(out, [name.clone(), kind.to_string(), or_dash(queue), or_dash(key)])?;
        }
    }
    table.finish(out)
}
