//! Moves one connection's bytes, on a thread of its own.
//!
//! The thread calls the store directly, so a publish is read, logged, synced and confirmed without
//! changing threads, and whatever arrives during one sync makes up the next batch.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Instant;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::Tls;
use crate::connection::{Connection, FRAME_MAX};

const TCP: Token = Token(0);
const DOORBELL: Token = Token(1);
const FIRST_BUFFER_BYTES: usize = 4 << 10;
const LARGEST_BUFFER_BYTES: usize = 2 * FRAME_MAX;

/// Wakes a socket's thread, with one system call however often it is rung meanwhile.
pub(crate) struct Doorbell {
    rung: AtomicBool,
    stopping: AtomicBool,
    waker: mio::Waker,
}

impl Doorbell {
    pub fn new(poll: &Poll) -> io::Result<Arc<Self>> {
        let waker = mio::Waker::new(poll.registry(), DOORBELL)?;
        Ok(Arc::new(Self { rung: false.into(), stopping: false.into(), waker }))
    }

    pub fn stop(self: &Arc<Self>) {
        self.stopping.store(true, Ordering::SeqCst);
        self.wake_by_ref();
    }

    /// Lets it ring again, and says whether the thread was asked to stop.
    pub fn answer(&self) -> bool {
        self.rung.store(false, Ordering::SeqCst);
        self.stopping.load(Ordering::SeqCst)
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.rung.swap(true, Ordering::SeqCst)
            && let Err(error) = self.waker.wake()
        {
            tracing::error!(%error, "cannot wake an AMQP thread");
        }
    }
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub(crate) struct Socket {
    stream: Box<dyn Stream>,
    poll: Poll,
    pub doorbell: Arc<Doorbell>,
    input: Vec<u8>,
    filled: usize,
    /// Readiness is reported once, so it is remembered until a read finds nothing.
    readable: bool,
    /// On plain TCP a short read has emptied the socket, which saves asking again. That does not
    /// hold for TLS, nor once the end of the stream waits behind the data.
    short_read_drains: bool,
}

impl Socket {
    pub fn new(mut tcp: TcpStream, tls: Option<&Tls>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let poll = Poll::new()?;
        poll.registry().register(&mut tcp, TCP, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            stream: match tls {
                Some(tls) => Box::new(tls.accept(tcp)?),
                None => Box::new(tcp),
            },
            doorbell: Doorbell::new(&poll)?,
            poll,
            input: vec![0; FIRST_BUFFER_BYTES],
            filled: 0,
            readable: true,
            short_read_drains: tls.is_none(),
        })
    }

    /// Serves `connection` until either side ends it.
    pub fn serve(mut self, connection: &mut Connection) -> io::Result<()> {
        let mut events = Events::with_capacity(2);
        loop {
            if self.doorbell.answer() {
                connection.shut_down();
            }
            if self.readable && connection.wants_input() && !self.read(connection)? {
                return Ok(());
            }
            let used = connection.turn(&self.input[..self.filled], Instant::now());
            self.input.copy_within(used..self.filled, 0);
            self.filled -= used;

            let flushed = self.write(connection)?;
            if connection.is_over(flushed) {
                return Ok(());
            }
            let timeout = if self.readable && connection.wants_input() {
                Default::default()
            } else {
                connection.idle_time()
            };
            unless_blocked(self.poll.poll(&mut events, Some(timeout)))?;
            for event in events.iter().filter(|event| event.token() == TCP) {
                // No read will come across the error while input is paused.
                if event.is_error() && !connection.wants_input() {
                    return Ok(());
                }
                let ended = event.is_read_closed() || event.is_error();
                self.readable |= event.is_readable() || ended;
                self.short_read_drains &= !ended;
            }
        }
    }

    /// Reads once. False at the end of the stream.
    fn read(&mut self, connection: &mut Connection) -> io::Result<bool> {
        let room = &mut self.input[self.filled..];
        if room.is_empty() {
            return Ok(true);
        }
        match unless_blocked(self.stream.read(room))? {
            None => self.readable = false,
            Some(0) => return Ok(false),
            Some(count) => {
                connection.heard_from_peer();
                self.filled += count;
                if self.filled == self.input.len() {
                    self.input.resize(LARGEST_BUFFER_BYTES.min(4 * self.filled), 0);
                } else if self.short_read_drains {
                    self.readable = false;
                }
            }
        }
        Ok(true)
    }

    /// Writes what the socket will take. True if that was everything.
    fn write(&mut self, connection: &mut Connection) -> io::Result<bool> {
        let output = connection.output();
        while !output.unsent().is_empty() {
            match unless_blocked(self.stream.write(output.unsent()))? {
                Some(0) | None => return Ok(false),
                Some(count) => output.advance(count),
            }
        }
        Ok(unless_blocked(self.stream.flush())?.is_some())
    }
}

/// `None` if the call would have blocked. Of the calls made here only a poll sleeps, so only a
/// poll can be interrupted, and it is simply made again.
pub(crate) fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        other => other.map(Some),
    }
}
