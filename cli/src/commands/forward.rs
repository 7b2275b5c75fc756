//! `walq forward`: drains a queue into a RabbitMQ cluster.

use walq_amqp::Forwarder;

use crate::context::Context;
use crate::signals::Stop;

#[derive(clap::Args)]
#[command(mut_arg("to", |to| to.required(true)))]
pub struct Args {
    /// The local queue
    queue: String,
    #[command(flatten)]
    destination: Destination,
    /// Stop when only dead letters are left
    #[arg(long)]
    until_empty: bool,
}

#[derive(clap::Args)]
pub struct Destination {
    /// The amqp:// or amqps:// URL to forward to. Keep one with a password in the environment
    #[arg(long, value_name = "URL", env = "WALQ_FORWARD_URL", hide_env_values = true)]
    to: Option<String>,
    /// Forward to this exchange instead of the default one
    #[arg(long, value_name = "NAME", requires = "to")]
    exchange: Option<String>,
    /// Forward under this key [default: the queue's name; with --exchange, each message's own]
    #[arg(long, value_name = "KEY", requires = "to")]
    routing_key: Option<String>,
}

impl Destination {
    pub fn forwarder(&self) -> anyhow::Result<Forwarder> {
        let forwarder = Forwarder::new(self.to.as_deref().unwrap_or_default())?
            .exchange(self.exchange.as_deref().unwrap_or_default());
        Ok(self.routing_key.iter().fold(forwarder, Forwarder::routing_key))
    }
}

pub fn run(args: Args, context: &mut Context) -> anyhow::Result<()> {
    let forwarder = args.destination.forwarder()?.until_empty(args.until_empty);
    crate::logging::to_stderr();
    let stop = Stop::install()?;
    let held = context.hold(false)?;
    let queue = walq_admin::find_queue(held.store(), &args.queue)?;
    let forwarded = forwarder.run(&queue, || stop.requested())?;
    held.close()?;
    context.out.line(forwarded)?;
    Ok(())
}
