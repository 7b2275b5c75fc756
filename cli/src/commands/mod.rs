//! The commands.

mod bench;
mod check;
mod dead;
mod declare;
mod enqueue;
mod exchange;
mod forward;
mod lease;
mod list;
mod log;
mod manage;
mod serve;
mod stats;
mod transfer;
mod work;

use std::path::PathBuf;

use anyhow::Result;
use clap::CommandFactory;
use walq_admin::{Request, Settlement};

use crate::context::Context;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a queue, or change some of its settings
    Declare(Box<declare::Args>),
    /// Show the settings of queues
    Queues {
        /// Only this queue
        queue: Option<String>,
    },
    /// Add messages to a queue, and print their ids once they are durable
    Enqueue(enqueue::Args),
    /// Send a message to an exchange, and print the ids of its copies
    Publish(enqueue::Publish),
    /// Run a command for each message
    Work(work::Args),
    /// Lease messages that are ready now, and print each as JSON with its token
    Lease(lease::Args),
    /// Settle leases as done
    Ack(lease::Settle),
    /// Settle leases as failed, to be tried again after the backoff
    Nack(lease::Settle),
    /// Settle leases as hopeless: the messages die at once
    Reject(lease::Settle),
    /// Give leases back without counting the attempt
    Release(lease::Release),
    /// Move the deadline of leases
    Extend(lease::Extend),
    /// Count the messages of each queue
    Stats(stats::Args),
    /// List the messages of a queue that are not dead, by id
    List(list::Args),
    /// Show one message, and why it is not being delivered
    Show {
        /// The message's id
        id: u64,
    },
    /// List, replay or purge dead letters
    #[command(subcommand)]
    Dead(dead::Command),
    /// Move waiting messages to another queue, and print how many
    Move(manage::Move),
    /// Delete waiting messages, and print how many
    Purge(manage::Purge),
    /// Delete waiting messages by id
    Cancel {
        /// The messages' ids
        #[arg(required = true, value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Stop handing out a queue's messages; it still takes new ones
    Pause {
        /// The queue
        queue: String,
    },
    /// Hand out a paused queue's messages again
    Resume {
        /// The queue
        queue: String,
    },
    /// Delete a queue, and print how many messages went with it
    Delete(manage::Delete),
    /// Declare, bind, list or delete exchanges
    #[command(subcommand)]
    Exchange(exchange::Command),
    /// Serve the store to AMQP 0-9-1 clients, as RabbitMQ would
    Serve(serve::Args),
    /// Send a queue's messages on to a RabbitMQ broker, and print how many
    Forward(forward::Args),
    /// Print the transitions that the log still holds
    Log(log::Args),
    /// Tell what happened to a message, even after it has gone
    History(log::History),
    /// Print every message as JSON Lines, dead letters included
    Export(transfer::Export),
    /// Add the messages of an export, and print how many
    Import(transfer::Import),
    /// Copy the store, consistently, while work goes on
    #[command(after_help = "Example:\n  walq backup /backups/queue-$(date +%F)")]
    Backup {
        /// A new or empty directory. The process that holds the store writes it
        dir: PathBuf,
    },
    /// Check every checksum; the status is 1 if anything is damaged
    Verify,
    /// Salvage all that can be read into a new store
    #[command(after_help = "Example:\n  walq repair -s data --to data.repaired")]
    Repair {
        /// A new or empty directory
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
    },
    /// Measure what a disk allows, and how close walq gets
    Bench(bench::Args),
    /// Print a completion script
    #[command(after_help = "Example:\n  source <(walq completions bash)")]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub fn run(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Declare(args) => declare::run(*args, context),
            Self::Queues { queue } => declare::queues(queue, context),
            Self::Enqueue(args) => enqueue::run(args, context),
            Self::Publish(args) => enqueue::publish(args, context),
            Self::Work(args) => work::run(args, context),
            Self::Lease(args) => lease::run(args, context),
            Self::Ack(args) => args.run(context, |_| Settlement::Ack),
            Self::Nack(args) => args.run(context, Settlement::Nack),
            Self::Reject(args) => args.run(context, Settlement::Reject),
            Self::Release(args) => args.run(context),
            Self::Extend(args) => args.run(context),
            Self::Stats(args) => stats::run(args, context),
            Self::List(args) => list::run(args, context),
            Self::Show { id } => list::show(id, context),
            Self::Dead(command) => dead::run(command, context),
            Self::Move(args) => args.run(context),
            Self::Purge(args) => args.run(context),
            Self::Cancel { ids } => manage::cancel(&ids, context),
            Self::Pause { queue } => context.call(Request::Pause(queue, true)),
            Self::Resume { queue } => context.call(Request::Pause(queue, false)),
            Self::Delete(args) => args.run(context),
            Self::Exchange(command) => exchange::run(command, context),
            Self::Serve(args) => serve::run(args, context),
            Self::Forward(args) => forward::run(args, context),
            Self::Log(args) => log::run(args, context),
            Self::History(args) => log::history(args, context),
            Self::Export(args) => args.run(context),
            Self::Import(args) => args.run(context),
            Self::Backup { dir } => context.call(Request::Backup(std::path::absolute(dir)?)),
            Self::Verify => check::verify(context),
            Self::Repair { to } => check::repair(&to, context),
            Self::Bench(args) => bench::run(args, context),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut crate::Cli::command(), "walq", &mut script);
                context.out.line(String::from_utf8(script)?.trim_end())
            }
        }
    }
}
