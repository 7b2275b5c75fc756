//! `walq forward`: drains a queue into a RabbitMQ cluster.

use walq_amqp::Forwarder;

use crate::context::Context;
use crate::signals::Stop;

#[derive(clap::Args)]
pub struct Args {
    /// The local queue
    queue: String,
    /// The broker's amqp:// or amqps:// URL. Keep one with a password in the environment
    #[arg(long, value_name = "URL", env = "WALQ_FORWARD_URL", hide_env_values = true)]
    to: String,
    /// Publish to this exchange instead of the default one
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,
    /// Publish under this key [default: QUEUE; with --exchange, each message's own]
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Stop when only dead letters are left
    #[arg(long)]
    until_empty: bool,
}

pub fn run(args: Args, context: &mut Context) -> anyhow::Result<()> {
    let mut forwarder = Forwarder::new(&args.to)?
        .exchange(args.exchange.unwrap_or_default())
        .until_empty(args.until_empty);
    if let Some(key) = args.routing_key {
        forwarder = forwarder.routing_key(key);
    }
    crate::logging::to_stderr();
    let stop = Stop::install()?;
    let held = context.hold(false)?;
    let queue = walq_admin::find_queue(held.store(), &args.queue)?;
    let forwarded = forwarder.run(&queue, || stop.requested())?;
    held.close()?;
    context.out.line(forwarded)?;
    Ok(())
}
