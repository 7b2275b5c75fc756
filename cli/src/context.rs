//! What every command is given: the way to the store, and the way out.

use std::{
    fmt,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use walq::{Durability, Options};
use walq_admin::{Client, Held, Opener, Reply, Request};

use crate::{
    output::{Out, escape},
    parse,
};

const OPENING: &str = "When this command opens the store itself";

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// The store's directory
    #[arg(short, long, global = true, env = "WALQ_STORE", value_name = "DIR")]
    #[arg(default_value = "./walq-data")]
    store: PathBuf,
    /// Print records as JSON, one object a line
    #[arg(long, global = true)]
    json: bool,
    /// How long to wait for a holder that takes no requests
    #[arg(long, global = true, env = "WALQ_LOCK_TIMEOUT", value_name = "TIME")]
    #[arg(value_parser = parse::duration, default_value = "2s", hide_short_help = true)]
    lock_timeout: Duration,
    /// The largest message body
    #[arg(long, global = true, env = "WALQ_MAX_BODY_BYTES", value_name = "SIZE")]
    #[arg(value_parser = parse::size, default_value = "16MiB", hide_short_help = true)]
    max_body_bytes: u64,
    /// What a confirmed change survives
    #[arg(long, global = true, env = "WALQ_DURABILITY", help_heading = OPENING)]
    #[arg(default_value = "power-loss", hide_short_help = true)]
    durability: Survives,
    /// The store's disk budget
    #[arg(long, global = true, env = "WALQ_MAX_DISK_BYTES", value_name = "SIZE")]
    #[arg(value_parser = parse::size, help_heading = OPENING, hide_short_help = true)]
    max_disk_bytes: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Survives {
    PowerLoss,
    ProcessCrash,
}

pub struct Context {
    pub client: Client,
    pub out: Out,
    pub json: bool,
    pub max_body_bytes: u64,
    opener: Opener,
}

impl Context {
    pub fn new(globals: Globals) -> Self {
        let body_bytes = usize::try_from(globals.max_body_bytes).unwrap_or(usize::MAX);
        let mut options = Options::new()
            .create(false)
            .lock_timeout(globals.lock_timeout)
            .max_body_bytes(body_bytes)
            .max_batch_bytes(body_bytes.saturating_add(48 << 20).clamp(64 << 20, 1 << 30))
            .durability(match globals.durability {
                Survives::PowerLoss => Durability::PowerLoss,
                Survives::ProcessCrash => Durability::ProcessCrash,
            });
        if let Some(budget) = globals.max_disk_bytes {
            options = options.max_disk_bytes(budget);
        }
        let opener = Opener { path: globals.store, options, lock_timeout: globals.lock_timeout };
        Self {
            client: Client::new(opener.clone()),
            out: Out::new(),
            json: globals.json,
            max_body_bytes: globals.max_body_bytes,
            opener,
        }
    }

    pub fn path(&self) -> &Path {
        &self.opener.path
    }

    pub fn options(&self) -> Options {
        self.opener.options.clone()
    }

    fn opener(&self, create: bool) -> Opener {
        Opener { options: self.options().create(create), ..self.opener.clone() }
    }

    /// Lets the first request create a missing store.
    pub fn may_create(&mut self) {
        self.client = Client::new(self.opener(true));
    }

    /// Opens the store in this process, and serves its operator socket.
    pub fn hold(&self, create: bool) -> Result<Held> {
        Ok(self.opener(create).hold()?)
    }

    pub fn call<T>(&mut self, request: Request) -> Result<T>
    where
        T: TryFrom<Reply, Error = walq_admin::Error>,
    {
        Ok(self.client.call(request)?)
    }

    /// Asks before something is deleted for good.
    pub fn confirm(&mut self, question: &str) -> Result<()> {
        if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
            return Err(
                Usage("this deletes for good, and no terminal can confirm it; add --yes").into()
            );
        }
        // The answer may be long in coming, and an application may want the store meanwhile.
        self.client.let_go()?;
        anstream::eprint!("{} [y/N] ", escape(question));
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(
            matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
            "nothing was deleted"
        );
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        // A reader may be slow to take the rest of the output; the store need not wait for it.
        let closed = self.client.let_go();
        let flushed = self.out.flush();
        closed?;
        flushed
    }
}

/// A mistake on the command line that only a command can notice.
#[derive(Debug)]
pub struct Usage(pub &'static str);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Usage {}
