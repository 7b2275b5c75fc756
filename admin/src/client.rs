//! Reaching a store, whoever holds it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use walq::{Options, Store};

use crate::{
    Admin, Error, Reply, Request, Result,
    connection::{Connection, Ending},
    session::{Emit, Host, Session},
};

/// The least time that a holder gets to answer a greeting, however busy its machine.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that brings down every holder is not sent for ever.
const MAX_CUTS: u32 = 5;

/// Where a store is, and how to open it if nobody holds it.
#[derive(Clone)]
pub struct Opener {
    /// The store's directory.
    pub path: PathBuf,
    /// The options to open it with.
    pub options: Options,
    /// How long to wait for a holder that takes no requests.
    pub lock_timeout: Duration,
}

/// A store that this process holds and serves.
pub struct Held {
    _admin: Option<Admin>,
    host: Arc<Host>,
}

impl Held {
    fn new(store: &Store) -> Self {
        let host = Arc::new(Host::new(store));
        // A full disk may have no room for the socket, and is just when commands are needed.
        let admin = Admin::start(Arc::clone(&host))
            .inspect_err(|error| tracing::warn!(%error, "other commands cannot reach the store"));
        Self { _admin: admin.ok(), host }
    }

    /// The store.
    pub fn store(&self) -> &Store {
        &self.host.store
    }

    /// Sends the socket's clients on, then closes the store.
    ///
    /// # Errors
    ///
    /// As [`Store::close`].
    pub fn close(self) -> Result<()> {
        let store = self.store().clone();
        // The history reads the last of the log as it is dropped.
        drop(self);
        Ok(store.close()?)
    }
}

impl Opener {
    /// A store that must exist, with the default options.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let options = Options::new().create(false);
        Self { path: path.into(), options, lock_timeout: Duration::from_secs(2) }
    }

    /// Opens the store in this process and serves its socket.
    ///
    /// # Errors
    ///
    /// As [`Options::open`].
    pub fn hold(&self) -> Result<Held> {
        Ok(Held::new(&self.options.clone().lock_timeout(self.lock_timeout).open(&self.path)?))
    }

    /// Connects to the holder, or else gives what `alone` makes of the unlocked store.
    fn reach<T>(&self, alone: impl Fn(Options, &Path) -> walq::Result<T>) -> Result<Reached<T>> {
        let mut holder = (None, Instant::now());
        let mut pause = Duration::from_millis(1);
        loop {
            let cause = match Connection::open(&self.path, self.lock_timeout.max(GREETING_TIMEOUT))
            {
                Ok(Some(connection)) => return Ok(Reached::Holder(connection)),
                failed => failed.err(),
            };
            let pid = match alone(self.options.clone().lock_timeout(Duration::ZERO), &self.path) {
                Err(walq::Error::Locked { pid, .. }) => pid,
                result => return Ok(Reached::Alone(result?)),
            };
            // Short commands that take turns are not one holder that stays.
            if holder.0.is_some() && holder.0 != pid {
                holder.1 = Instant::now();
            }
            holder.0 = pid;
            if holder.1.elapsed() >= self.lock_timeout {
                return Err(Error::Unreachable { path: self.path.clone(), pid, cause });
            }
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
    }
}

fn one_page_only(_: Reply) -> Result<()> {
    Err(Error::refused("this reply comes in pages, which only `Client::stream` takes"))
}

enum Reached<T> {
    Holder(Connection),
    Alone(T),
}

enum Link {
    Remote(Connection),
    Local(Box<Session>, Held),
}

/// Runs requests on a store: through its holder's socket, or else by holding and serving the store
/// itself. When a holder goes away, the client finds the store again and goes on.
///
/// ```
/// use walq_admin::{Client, Opener, Request, Stats};
///
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path();
/// # walq::Store::open(path)?.queue("jobs")?.enqueue("hello")?;
/// let mut client = Client::new(Opener::new(path));
/// let stats: Stats = client.call(Request::Stats(Some("jobs".into())))?;
/// assert_eq!(stats.queues[0].ready, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Client {
    opener: Opener,
    link: Option<Link>,
}

impl Client {
    /// Touches nothing until the first request.
    pub fn new(opener: Opener) -> Self {
        Self { opener, link: None }
    }

    /// Runs a request that has one reply.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`] if the holder died while it had a change; else why the store
    /// could not be reached, or why it refused.
    pub fn call<T: TryFrom<Reply, Error = Error>>(&mut self, request: Request) -> Result<T> {
        self.run(request, &mut one_page_only)?.try_into()
    }

    /// Runs a request, and gives each page of its reply to `each`.
    ///
    /// # Errors
    ///
    /// As [`Client::call`], or the first error of `each`.
    pub fn stream<T: TryFrom<Reply, Error = Error>, E: From<Error>>(
        &mut self,
        request: Request,
        mut each: impl FnMut(T) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut failure = None;
        let result = self.run(request, &mut |reply| {
            each(reply.try_into()?).map_err(|error| {
                failure = Some(error);
                Error::Abandoned
            })
        });
        failure.map_or(Ok(()), Err)?;
        each(result?.try_into()?)
    }

    /// Asks the holder, or if there is none runs `alone`, which can read the store without opening
    /// it. Unlike [`Client::call`], this never makes the client the holder.
    ///
    /// # Errors
    ///
    /// As [`Client::call`], or the error of `alone`.
    pub fn ask_or<T: TryFrom<Reply, Error = Error>, U>(
        &mut self,
        request: Request,
        alone: impl Fn(Options, &Path) -> walq::Result<U>,
    ) -> Result<Result<T, U>> {
        Ok(match self.run_or(request, &mut one_page_only, alone)? {
            Ok(reply) => Ok(reply.try_into()?),
            Err((_, read)) => Err(read),
        })
    }

    /// Closes the store if this client holds it. A later request reaches it again.
    ///
    /// # Errors
    ///
    /// As [`Store::close`].
    pub fn let_go(&mut self) -> Result<()> {
        match self.link.take_if(|link| matches!(link, Link::Local(..))) {
            Some(Link::Local(session, held)) => {
                drop(session);
                held.close()
            }
            _ => Ok(()),
        }
    }

    fn run(&mut self, request: Request, emit: Emit<'_>) -> Result<Reply> {
        let open = |options: Options, path: &Path| options.open(path);
        let (request, store) = match self.run_or(request, emit, open)? {
            Ok(reply) => return Ok(reply),
            Err(unheld) => unheld,
        };
        let held = Held::new(&store);
        let mut session = Session::new(Arc::clone(&held.host), false);
        let result = session.run(request, emit);
        self.link = Some(Link::Local(Box::new(session), held));
        result
    }

    /// Runs the request, unless nobody holds the store: then gives back what is left of it, with
    /// the result of `alone`.
    fn run_or<T>(
        &mut self,
        mut request: Request,
        emit: Emit<'_>,
        alone: impl Fn(Options, &Path) -> walq::Result<T>,
    ) -> Result<Result<Reply, (Request, T)>> {
        if let Some(Link::Local(session, _)) = &mut self.link {
            return session.run(request, emit).map(Ok);
        }
        let mut cuts = 0;
        loop {
            let mut connection = match self.link.take() {
                Some(Link::Remote(connection)) => connection,
                _ => match self.opener.reach(&alone)? {
                    Reached::Holder(connection) => connection,
                    Reached::Alone(value) => return Ok(Err((request, value))),
                },
            };
            match connection.exchange(&mut request, emit)? {
                Ending::Answered(result) => {
                    self.link = Some(Link::Remote(connection));
                    return result.map(Ok);
                }
                Ending::NotRun => {}
                Ending::Cut if !request.is_repeatable() => return Err(Error::OutcomeUnknown),
                Ending::Cut if cuts < MAX_CUTS => cuts += 1,
                Ending::Cut => return Err(Error::refused("the store's holder keeps hanging up")),
            }
        }
    }
}
