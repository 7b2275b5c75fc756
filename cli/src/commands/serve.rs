//! `walq serve`: the AMQP front.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Context as _;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use walq::Store;
use walq_amqp::{Forwarder, ServerOptions, Tls, Users};

use super::forward::Destination;
use crate::context::Context;
use crate::output::note;
use crate::signals::Stop;

/// How often the store is checked for a failure.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Listen for AMQP 0-9-1 clients here
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5672")]
    amqp: SocketAddr,
    /// Serve Prometheus metrics at http://ADDR/metrics
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
    /// A file of name:password lines. Without it, only guest logs in, and only from loopback
    #[arg(long, value_name = "FILE", env = "WALQ_USERS_FILE")]
    users: Option<PathBuf>,
    /// Speak AMQP over TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key for --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Turn away clients past this many
    #[arg(long, value_name = "N", default_value_t = ServerOptions::DEFAULT_MAX_CONNECTIONS)]
    max_connections: usize,
    /// Also forward this queue to the broker that --to names. May be repeated
    #[arg(long, value_name = "QUEUE", requires = "to")]
    forward: Vec<String>,
    #[command(flatten)]
    destination: Destination,
}

pub fn run(args: Args, context: &mut Context) -> anyhow::Result<()> {
    let mut options = ServerOptions::new().max_connections(args.max_connections);
    if let Some(path) = &args.users {
        options = options.users(Users::read(path)?);
    }
    if let Some((chain, key)) = args.tls_cert.as_ref().zip(args.tls_key.as_ref()) {
        options = options.tls(Tls::read(chain, key)?);
    }
    let forwarders = args.forward.iter().map(|queue| Ok((queue, args.destination.forwarder()?)));
    let forwarders = forwarders.collect::<anyhow::Result<Vec<_>>>()?;
    // The usual soft limit, 1024, would let clients take the descriptors that the store needs.
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        note(format_args!("cannot raise the limit on open files: {error}"));
    }

    crate::logging::to_stderr();
    let stop = Stop::install()?;
    let held = context.hold(true)?;
    let server = options.start(held.store(), args.amqp).context(args.amqp)?;
    if let Some(address) = args.metrics {
        let address = crate::metrics::serve(held.store(), address)?;
        note(format_args!("serving metrics at http://{address}/metrics"));
    }
    if !args.amqp.ip().is_loopback() && args.users.is_none() {
        note("without --users, no client on another machine can log in");
    }
    let scheme = if args.tls_cert.is_some() { "amqps" } else { "amqp" };
    note(format_args!("listening at {scheme}://{}", server.address()));

    let (signal, signalled) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        stop.wait();
        signal.send(())
    })?;
    let (store, stopping) = (held.store(), AtomicBool::new(false));
    thread::scope(|threads| {
        for (queue, forwarder) in &forwarders {
            threads.spawn(|| {
                keep_forwarding(forwarder, store, queue, || stopping.load(Ordering::Relaxed))
            });
        }
        while !store.stats().failed && signalled.recv_timeout(WATCH_INTERVAL).is_err() {}
        stopping.store(true, Ordering::Relaxed);
    });
    drop(server);
    // Only reopening mends a failed store, and the status tells a supervisor to do that.
    anyhow::ensure!(
        !store.stats().failed,
        "a write to the store failed; start the server again to recover it"
    );
    Ok(held.close()?)
}

/// An outbox must go on taking messages, so nothing that stops its forwarder stops the server.
/// The queue may also be one that a client has yet to declare.
fn keep_forwarding(forwarder: &Forwarder, store: &Store, queue: &str, stop: impl Fn() -> bool) {
    let mut reported = String::new();
    while !stop() {
        let found = store.find_queue(queue).map_err(Into::into);
        if let Err(error) = found.and_then(|queue| forwarder.run(&queue, &stop)) {
            if reported != error.to_string() {
                reported = error.to_string();
                note(format_args!("cannot forward {queue:?} yet: {reported}"));
            }
            thread::sleep(Duration::from_secs(1));
        }
    }
}
