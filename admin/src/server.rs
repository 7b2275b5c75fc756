//! The holder's end of the socket.
//!
//! Each client has a thread, which holds nothing of the store's while it reads or writes. So a
//! client that stalls holds up only itself.

use std::{
    fmt,
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags};
use walq::Store;

use crate::{
    Error, Request,
    session::{Host, Session},
    socket::{self, SocketFile},
    wire::{Answer, Framer, GREETING},
};

/// Bounds the threads and file descriptors that clients can take from the application.
const MAX_CLIENTS: usize = 128;
/// How long a client may take to greet.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a holder that is leaving waits for a client that does not read.
const PATIENCE: Duration = Duration::from_millis(500);

/// Serves operator requests on the socket `admin.sock` in the store's directory, from threads of
/// its own, until the result is dropped. Only the directory's owner and root can connect.
///
/// Bind the result to a name such as `_admin`: a bare `_` drops it at once.
///
/// # Errors
///
/// [`walq::Error::Io`] if the socket or its thread cannot be made.
pub fn serve(store: &Store) -> walq::Result<Admin> {
    if store.is_closed() {
        return Err(walq::Error::Closed);
    }
    Admin::start(Arc::new(Host::new(store))).map_err(|source| walq::Error::Io {
        action: "serve",
        path: store.path().join(socket::NAME),
        source: source.into(),
    })
}

/// Keeps the operator socket served, and the store open.
///
/// Dropping it lets the changes under way finish, and tells each client to find the store again.
#[must_use = "the socket is served only until this is dropped"]
pub struct Admin {
    host: Arc<Host>,
    leaving: Arc<AtomicBool>,
    /// Shutting this down wakes the acceptor.
    alarm: UnixStream,
    acceptor: Option<JoinHandle<()>>,
}

impl Admin {
    pub(crate) fn start(host: Arc<Host>) -> io::Result<Self> {
        let (listener, file) = socket::listen(host.store.path())?;
        let (alarm, bell) = UnixStream::pair()?;
        let leaving = Arc::<AtomicBool>::default();
        let server = Server { host: Arc::clone(&host), leaving: Arc::clone(&leaving) };
        let acceptor = named_thread().spawn(move || server.accept(listener, file, &bell))?;
        Ok(Self { host, leaving, alarm, acceptor: Some(acceptor) })
    }

    /// Records what happens to each message, for `walq history`, until `retention` after it has
    /// left the store. The history is the folder `history` in the store's directory, and from now
    /// on every holder with this feature keeps it up.
    ///
    /// # Errors
    ///
    /// If the history cannot be opened. The store is not affected.
    #[cfg(feature = "history")]
    pub fn keep_history(&self, retention: Duration) -> crate::Result<()> {
        self.host.history.keep(retention)
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Admin").field(&self.host.store.path()).finish()
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        self.leaving.store(true, Ordering::SeqCst);
        let _ = self.alarm.shutdown(Shutdown::Both);
        if let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
    }
}

fn named_thread() -> thread::Builder {
    thread::Builder::new().name("walq-admin".to_owned())
}

#[derive(Clone)]
struct Server {
    host: Arc<Host>,
    leaving: Arc<AtomicBool>,
}

impl Server {
    fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::SeqCst) || self.host.store.is_closed()
    }

    fn accept(&self, listener: UnixListener, file: SocketFile, bell: &UnixStream) {
        let mut clients: Vec<(Weak<UnixStream>, JoinHandle<()>)> = Vec::new();
        loop {
            let mut waits =
                [PollFd::new(&listener, PollFlags::IN), PollFd::new(bell, PollFlags::IN)];
            let _ = rustix::event::poll(&mut waits, None);
            if self.is_leaving() {
                break;
            }
            clients.retain(|(_, thread)| !thread.is_finished());
            let admitted = listener.accept().and_then(|(stream, _)| {
                if clients.len() < MAX_CLIENTS {
                    let (server, stream) = (self.clone(), Arc::new(stream));
                    let handle = Arc::downgrade(&stream);
                    clients.push((handle, named_thread().spawn(move || server.attend(&stream))?));
                }
                Ok(())
            });
            if let Some(error) = admitted.err().filter(|e| e.kind() != io::ErrorKind::WouldBlock) {
                tracing::warn!(%error, "cannot take an operator's connection");
                // Descriptors or threads have run out; trying again at once would spin.
                thread::sleep(Duration::from_millis(100));
            }
        }
        drop((file, listener));
        for stream in clients.iter().filter_map(|(stream, _)| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Read);
        }
        for (_, thread) in clients {
            let _ = thread.join();
        }
    }

    fn attend(&self, stream: &UnixStream) {
        let mut session = Session::new(Arc::clone(&self.host), true);
        if let Err(error) = greet(stream).and_then(|()| self.converse(stream, &mut session)) {
            tracing::debug!(%error, "an operator's connection ended");
        }
        if !self.is_leaving() {
            session.abandon();
        }
    }

    fn converse(&self, stream: &UnixStream, session: &mut Session) -> io::Result<()> {
        let mut framer = Framer::default();
        let mut out = Patient { stream, server: self };
        loop {
            let request = framer.receive::<Request>(stream);
            if self.is_leaving() {
                return framer.send(out, &Answer::Leaving);
            }
            let request = request?;
            let listing = matches!(request, Request::List(_) | Request::Export(..));
            let result = match request {
                // Else the owner of a store could have root, who holds it, write anywhere.
                Request::Backup(_) if !socket::has_our_rights(stream) => Err(Error::refused(
                    "another user holds the store and would write the backup; run this as that user",
                )),
                request => session.run(request, &mut |reply| {
                    if listing && self.is_leaving() {
                        return Err(walq::Error::Closed.into());
                    }
                    framer.send(&mut out, &Answer::Page(reply)).map_err(|_| Error::Abandoned)
                }),
            };
            let last = match result {
                Ok(reply) => Answer::Done(reply),
                Err(Error::Store(walq::Error::Closed)) if listing => Answer::Leaving,
                // How far it got is not known. Hanging up says just that.
                Err(Error::Store(walq::Error::Closed) | Error::Abandoned) => return Ok(()),
                Err(error) => Answer::Failed(error.to_string()),
            };
            framer.send(&mut out, &last)?;
        }
    }
}

fn greet(mut stream: &UnixStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
    stream.write_all(&GREETING)?;
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting)?;
    if greeting != GREETING {
        return Err(io::ErrorKind::InvalidData.into());
    }
    stream.set_read_timeout(None)
}

/// Waits for a slow reader, such as a pager, for as long as the holder stays.
struct Patient<'a> {
    stream: &'a UnixStream,
    server: &'a Server,
}

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.stream.write(bytes) {
                Err(e) if e.kind() == io::ErrorKind::WouldBlock && !self.server.is_leaving() => {}
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
