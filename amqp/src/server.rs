//! Listens, gives each client a thread, and stops them all.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use walq::Store;

use crate::connection::Connection;
use crate::socket::{Doorbell, Socket, unless_blocked};
use crate::topology::Topology;
use crate::{Error, Tls, Users};

/// How often unused queues are looked for, and a failed `accept` is tried again.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

/// The settings of a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    pub(crate) users: Arc<Users>,
    pub(crate) handshake_timeout: Duration,
    tls: Option<Tls>,
    max_connections: usize,
}

impl ServerOptions {
    /// The default for [`Self::max_connections`].
    pub const DEFAULT_MAX_CONNECTIONS: usize = 1024;

    /// Plain TCP, for `guest` on loopback only.
    pub fn new() -> Self {
        Self {
            users: Arc::default(),
            handshake_timeout: Duration::from_secs(10),
            tls: None,
            max_connections: Self::DEFAULT_MAX_CONNECTIONS,
        }
    }

    /// Who may log in.
    pub fn users(self, users: Users) -> Self {
        Self { users: users.into(), ..self }
    }

    /// Speaks only TLS.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Connections past this many are closed at once. Each takes a thread and three descriptors.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// How long a client has from connecting to being logged in; 10 s by default.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { handshake_timeout, ..self }
    }

    /// Serves `store` on background threads. A store has one server at a time: starting one
    /// deletes the exclusive and non-durable queues and exchanges that the last left behind.
    ///
    /// # Errors
    /// If the address cannot be listened on, or the store cannot be written.
    pub fn start(self, store: &Store, address: impl ToSocketAddrs) -> Result<Server, Error> {
        let listen = || {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let (mut listener, poll) = (TcpListener::from_std(listener), Poll::new()?);
            poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
            Ok((listener.local_addr()?, Doorbell::new(&poll)?, listener, poll))
        };
        let (address, doorbell, listener, poll) = listen().map_err(Error::io("listen for AMQP"))?;
        let topology = Topology::recover(store)?;
        let sweeper =
            start_sweeper(topology.clone()).map_err(Error::io("start the AMQP thread"))?;
        let acceptor =
            Acceptor { topology, options: self, doorbell: doorbell.clone(), clients: Vec::new() };
        let thread = thread::Builder::new()
            .name("walq-amqp".into())
            .spawn(move || acceptor.run(listener, poll))
            .map_err(Error::io("start the AMQP thread"))?;
        Ok(Server {
            address,
            _sweeper: sweeper,
            _acceptor: Worker { doorbell, thread: Some(thread) },
        })
    }

    /// Plays `input` to a new connection from `peer`, without a socket, and returns the replies.
    /// It arrives in small pieces, so frames are split and deliveries fall between them. For tests
    /// and fuzzing.
    #[doc(hidden)]
    pub fn converse(&self, store: &Store, peer: IpAddr, input: &[u8]) -> Result<Vec<u8>, Error> {
        let topology = Topology::recover(store)?;
        let mut connection = Connection::new(topology, self, peer, Waker::noop().clone());
        let mut replies = Vec::new();
        let mut unused = Vec::new();
        for piece in input.chunks((input.len() / 256).max(24)) {
            unused.extend_from_slice(piece);
            unused.drain(..connection.turn(&unused, Instant::now()));
            let output = connection.output();
            replies.extend_from_slice(output.unsent());
            output.advance(output.unsent().len());
        }
        Ok(replies)
    }
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A running AMQP server. Dropping it closes every connection, releases their unacknowledged
/// messages without counting the attempt, and waits for its threads.
#[must_use = "the server stops when this is dropped"]
pub struct Server {
    address: SocketAddr,
    _sweeper: Worker,
    _acceptor: Worker,
}

impl Server {
    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// A thread that is stopped and joined when this is dropped.
struct Worker {
    doorbell: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.doorbell.stop();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("an AMQP thread panicked");
        }
    }
}

/// Deletes expired queues. That waits for the disk, which accepting a client must not.
fn start_sweeper(topology: Arc<Topology>) -> io::Result<Worker> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1));
    let doorbell = Doorbell::new(&poll)?;
    let bell = doorbell.clone();
    let thread = thread::Builder::new().name("walq-amqp-sweep".into()).spawn(move || {
        while !bell.answer() {
            topology.delete_expired_queues();
            if let Err(error) = unless_blocked(poll.poll(&mut events, Some(SWEEP_INTERVAL))) {
                tracing::error!(%error, "cannot wait to delete expired queues");
                break;
            }
        }
    })?;
    Ok(Worker { doorbell, thread: Some(thread) })
}

struct Acceptor {
    topology: Arc<Topology>,
    options: ServerOptions,
    doorbell: Arc<Doorbell>,
    clients: Vec<Worker>,
}

impl Acceptor {
    fn run(mut self, listener: TcpListener, mut poll: Poll) {
        let mut events = Events::with_capacity(2);
        while !self.doorbell.answer() {
            self.clients.retain(|c| c.thread.as_ref().is_some_and(|t| !t.is_finished()));
            let mut timeout = SWEEP_INTERVAL;
            match unless_blocked(listener.accept()) {
                Ok(Some((tcp, peer))) => {
                    timeout = Duration::ZERO;
                    if let Err(error) = self.admit(tcp, peer) {
                        tracing::warn!(%peer, %error, "turned an AMQP client away");
                    }
                }
                Ok(None) => {}
                Err(error) => tracing::warn!(%error, "cannot accept an AMQP client"),
            }
            if let Err(error) = unless_blocked(poll.poll(&mut events, Some(timeout))) {
                tracing::error!(%error, "cannot wait for AMQP clients");
                break;
            }
        }
        drop(listener);
        // All are told before any is joined, so that they say their goodbyes side by side.
        self.clients.iter().for_each(|client| client.doorbell.stop());
    }

    fn admit(&mut self, tcp: TcpStream, peer: SocketAddr) -> io::Result<()> {
        if self.clients.len() >= self.options.max_connections {
            return Err(io::Error::other("the limit on connections is reached"));
        }
        let socket = Socket::new(tcp, self.options.tls.as_ref())?;
        let doorbell = socket.doorbell.clone();
        let waker = doorbell.clone().into();
        let mut connection =
            Connection::new(self.topology.clone(), &self.options, peer.ip(), waker);
        let thread = thread::Builder::new().name("walq-amqp-client".into()).spawn(move || {
            if let Err(error) = socket.serve(&mut connection) {
                tracing::info!(%peer, %error, "lost an AMQP client");
            }
        })?;
        self.clients.push(Worker { doorbell, thread: Some(thread) });
        Ok(())
    }
}
